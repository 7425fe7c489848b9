"""Compile C into an image, with a cache that several processes can share."""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import platformdirs
from elftools.elf.elffile import ELFFile
from filelock import FileLock

from harness.errors import HarnessError
from harness.files import cache_folder, is_writable
from harness.firmware.boards import TARGETS, Platform, platform_named
from harness.isa import avr
from harness.isa.cores import Core, core_named
from harness.isa.sets import traits_of

PathLike = str | os.PathLike[str]

DEFAULT_CORE = "cortex-m0plus"

# There is no -ffreestanding, which would make a call of every small memcpy and every sqrtf.
_FLAGS = ["-O2", "-g", "-fno-math-errno", "-ffunction-sections", "-fdata-sections"]
# Zig turns on UBSan, frame pointers, unwind tables and NDEBUG by itself; GCC does none of that.
_ZIG_FLAGS = ["-fno-sanitize=undefined", "-fomit-frame-pointer", "-fno-unwind-tables", "-UNDEBUG"]
# Zig also implies -ffreestanding. Without it, Clang would replace loops and exp2f by routines that Zig's runtime lacks
# (wcslen, ldexpf), or that take three times as long as the loop (memcpy on Cortex-M0+).
_ZIG_FLAGS += ["-fhosted", "-mllvm", "-disable-loop-idiom-all"]
_ZIG_FLAGS += ["-Xclang", "-fno-builtin-exp2f", "-Xclang", "-fno-builtin-exp2"]
_LOOPS_STAY_LOOPS = "-fno-tree-loop-distribute-patterns"  # GCC would replace some by calls of the next four
_LOOP_ROUTINES = {"memcpy", "memmove", "memset", "strlen"}
_ZIG_FPUS = {"fpv4-sp-d16": "+vfp4d16sp", "fpv5-sp-d16": "+fp_armv8d16sp", "fpv5-d16": "+fp_armv8d16"}

_EMBEDDING = re.compile(rb"\.(incbin|include)\b", re.IGNORECASE)
_LIBRARY = re.compile(r"-l.+")


def build(
    sources: PathLike | Iterable[PathLike],
    board: Platform | str = DEFAULT_CORE,
    *,
    flags: Sequence[str] = (),
    compiler: PathLike | None = None,
    linker_script: PathLike | None = None,
    name: str | None = None,
) -> Path:
    """Compile and link `sources` for `board` and return the path of the ELF.

    `board` is the fixture, a core or a board. A board adds its start-up code, its port and the agent.
    `flags` follow the defaults, so they win. `compiler` names a GCC to use in place of Zig's Clang.
    `name` is the image's name in reports, by default that of the first source.
    """
    files = [Path(source).absolute() for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not files:
        raise HarnessError("build got no sources; pass one C file or a list of them")
    if isinstance(flags, str):
        raise HarnessError(f"flags is a list with one item per flag; pass {flags.split()!r}")
    recipe = _recipe(platform_named(board), files, list(map(str, flags)), compiler, linker_script)
    if missing := [file for file in [*files, *recipe.extras, *recipe.scripts] if not file.is_file()]:
        raise HarnessError(f"cannot build: there is no file {missing[0]}; correct the path")
    file_name = f"{Path(name or files[0].stem).name}.elf"

    folder = _build_folder(_digest(repr([recipe, file_name, Path.cwd() if flags else None]).encode()))

    # The manifest lists what the last build read. An image lies in a folder named after those contents, so a path
    # that was handed out never changes under its user.
    manifest = folder / "manifest.json"
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory(dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        started_ns = scratch.stat().st_mtime_ns  # by the file system's own clock
        if manifest.exists():
            last = _Inputs(*json.loads(manifest.read_bytes()))
            image = folder / _fingerprint(last) / file_name
            if image.exists() and _embeds_the_same(recipe, last, scratch):
                return image
        inputs = _compile_and_link(recipe, scratch)
        edit_times = [os.stat(file).st_mtime_ns for file in inputs.files if os.path.isfile(file)]
        edited_meanwhile = any(started_ns < edited_ns <= time.time_ns() for edited_ns in edit_times)
        image = folder / (f"edited-{scratch.name}" if edited_meanwhile else _fingerprint(inputs)) / file_name
        image.parent.mkdir(exist_ok=True)
        (scratch / "image.elf").replace(image)
        (scratch / manifest.name).write_text(json.dumps(inputs))
        (scratch / manifest.name).replace(manifest)
    return image


class _Inputs(NamedTuple):
    """What went into an image."""

    files: list[str]
    # Compilers do not report the files that `.incbin` and `.include` read. A source with either is compiled at every
    # build, and this holds the digest of its object file, by the source's path.
    embedding: dict[str, str]


@dataclass
class _Recipe:
    """All that decides how an image is built, but for the contents of its files."""

    command: list[str]
    version: str
    link_flags: list[str]
    sources: list[Path] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    extras: list[Path] = field(default_factory=list)  # the agent, the port and start-up code
    extra_flags: list[str] = field(default_factory=list)
    scripts: list[Path] = field(default_factory=list)
    is_zig: bool = False


def _recipe(
    platform: Platform, files: list[Path], flags: list[str], compiler: PathLike | None, script: PathLike | None
) -> _Recipe:
    folder, core = platform.folder, platform.core or DEFAULT_CORE
    if folder is None and platform.kind.has_line:
        raise HarnessError(f"{platform} is a bare core, which has no serial port to build for; name a board instead")
    traits = traits_of(core)
    is_avr = traits is avr.TRAITS
    extensions = "" if is_avr else core_named(core).extensions
    shared = TARGETS / traits.folder
    if is_avr:
        recipe = _gcc(compiler or "avr-gcc", [f"-mmcu={core}", "-gdwarf-4", "-std=gnu11"], ["-lm"])
    elif compiler and extensions:  # the older specification has Zicsr in I, so GCC finds the libraries for -march
        recipe = _gcc(compiler, ["-misa-spec=2.2", f"-march=rv32{extensions}", "-mabi=ilp32"], ["-nostartfiles", "-lm"])
        if not os.path.isabs(_run(recipe, [*flags, "-print-file-name=libm.a"], "the image")):
            recipe.link_flags = ["-nostdlib", "-lgcc"]  # Debian's comes without a C library
            recipe.command += ["-ffreestanding", "-fbuiltin", _LOOPS_STAY_LOOPS]
    elif compiler:
        fpu = core_named(core).fpu
        floats = ["-mfloat-abi=hard", f"-mfpu={fpu}"] if fpu else ["-mfloat-abi=soft"]
        recipe = _gcc(compiler, ["-mthumb", f"-mcpu={core}", *floats], ["-nostartfiles", "-lm"])
    else:
        recipe = _zig(core_named(core))
    if script or not is_avr:
        recipe.scripts = [Path(script or (folder.path if folder else TARGETS / "bare") / "link.ld").absolute()]
    if not is_avr:  # avr-gcc's own script could not tell the user's functions from the rest, so there all stay
        recipe.link_flags += ["-Wl,--gc-sections", "-Wl,-e,0"]
        recipe.scripts.append(TARGETS / "common" / "sections.ld")
    recipe.sources = files
    recipe.command += _FLAGS
    if folder:
        recipe.extras = [TARGETS / "agent" / "mcu_agent.c", shared / "startup.c", folder.path / "port.c"]
        recipe.command += [f"-I{TARGETS / 'agent'}", f"-I{shared}", f"-DMCU_AGENT_BUFFER_BYTES={folder.buffer_bytes}"]
        recipe.command += [f"-DMCU_CLOCK_HZ={folder.clock_hz}UL", f"-DMCU_BAUD={folder.baud}UL"]
        # The user's macros and options are not meant for our files, but those that choose the machine must match.
        machine = [flag for flag in flags if flag.startswith(("-m", "-DMCU_")) and flag != "-mllvm"]
        recipe.extra_flags = ["-Os", "-ffreestanding", *machine]
    recipe.flags = flags
    return recipe


def _zig(core: Core) -> _Recipe:
    try:
        version = importlib.metadata.version("ziglang")
    except importlib.metadata.PackageNotFoundError:
        raise HarnessError(
            'there is no C compiler; install mcu-harness with its "build" extra, or pass compiler="arm-none-eabi-gcc"'
        ) from None
    if core.is_riscv:
        cpu = "+".join(["generic_rv32", *core.extensions[1:], "zicsr", "zifencei"])
        target = ["-target", "riscv32-freestanding-none", f"-mcpu={cpu}"]
    else:  # the hard-float ABI alone still computes in software: the FPU must be named too
        abi, features = ("eabihf", _ZIG_FPUS[core.fpu]) if core.fpu else ("eabi", "")
        cpu = core.cpu.replace("-", "_") + features + ("+dsp" if core.cpu == "cortex-m33" else "")
        target = ["-target", f"thumb-freestanding-{abi}", f"-mcpu={cpu}"]
    return _Recipe([sys.executable, "-m", "ziglang", "cc", *target, *_ZIG_FLAGS], version, [], is_zig=True)


def _gcc(compiler: PathLike, target: list[str], link_flags: list[str]) -> _Recipe:
    program = shutil.which(compiler)
    if program is None:
        packages = " (on Debian: gcc-avr and avr-libc)" if compiler == "avr-gcc" else ""
        raise HarnessError(f"cannot find the compiler {str(compiler)!r}; install it{packages} or pass its full path")
    status = os.stat(program)
    return _Recipe([program, *target], f"{status.st_size} {status.st_mtime_ns}", link_flags)


def _compile_and_link(recipe: _Recipe, scratch: Path) -> _Inputs:
    """Build `image.elf` in `scratch`."""
    files = {str(file) for file in [*recipe.sources, *recipe.extras, *recipe.scripts]} | _linker_inputs(recipe)
    embedding: dict[str, str] = {}
    objects: list[Path] = []
    kept: set[str] = set()
    for number, source in enumerate([*recipe.sources, *recipe.extras]):
        if source.suffix in (".a", ".o"):
            objects.append(source)
            continue
        ours = number >= len(recipe.sources)
        output = scratch / (f"{number}.o" if ours else f"{number}.kept.o")
        read = _compile(recipe, source, output, recipe.extra_flags if ours else recipe.flags)
        files |= read
        objects.append(output)
        if ours:
            continue
        if any(_EMBEDDING.search(Path(file).read_bytes()) for file in read if os.path.isfile(file)):
            embedding[str(source)] = _object_digest(recipe, source, scratch)
            _compile(recipe, source, output, recipe.flags)  # after the digest, so that an edit between them is seen
        defined = _global_symbols(output)
        if defined & _LOOP_ROUTINES and not recipe.is_zig:  # or the user's own memset would call itself
            _compile(recipe, source, output, [_LOOPS_STAY_LOOPS, *recipe.flags])
        kept |= defined

    arguments = [flag for flag in recipe.flags if not _LIBRARY.fullmatch(flag)] + [str(file) for file in objects]
    arguments += filter(_LIBRARY.fullmatch, recipe.flags)  # a library serves only the objects before it
    if recipe.scripts:  # Zig gives its linker no search path, so the shared script is named in full
        shared = b'INCLUDE "%s"' % bytes(recipe.scripts[-1])
        script = recipe.scripts[0].read_bytes().replace(b"INCLUDE sections.ld", shared)
        # A test may use any function or variable, though nothing in the firmware does.
        script += "".join(f'\nEXTERN("{name}")' for name in sorted(kept)).encode()
        (scratch / "link.ld").write_bytes(script)
        arguments += ["-T", str(scratch / "link.ld")]
    _run(recipe, [*arguments, *recipe.link_flags, "-o", str(scratch / "image.elf")], "the image")
    return _Inputs(sorted(files), embedding)


def _compile(recipe: _Recipe, source: Path, output: Path, flags: list[str]) -> set[str]:
    """Compile one source, and return it and its headers."""
    rule = output.with_suffix(".d")
    arguments = [*flags, "-c", str(source), "-o", str(output), "-MD", "-MF", str(rule), "-MT", "inputs"]
    _run(recipe, arguments, source.name)
    if not rule.exists():  # assembly that is not preprocessed leaves none
        return {str(source)}
    words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rule.read_bytes()).split(": ", 1)[1].replace("\\\n", " "))
    return {os.path.abspath(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words}


def _object_digest(recipe: _Recipe, source: Path, scratch: Path) -> str:
    """Link-time optimisation is turned off here, as it would leave `.incbin` to the link."""
    _compile(recipe, source, scratch / "probe.o", [*recipe.flags, "-fno-lto"])
    return _digest((scratch / "probe.o").read_bytes())


def _embeds_the_same(recipe: _Recipe, last: _Inputs, scratch: Path) -> bool:
    return all(_object_digest(recipe, Path(source), scratch) == digest for source, digest in last.embedding.items())


def _global_symbols(object_file: Path) -> set[str]:
    with object_file.open("rb") as file:
        if file.read(4) != b"\x7fELF":  # Clang's bitcode, under -flto
            return set()
        symbols = [symbol for table in ELFFile(file).iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols()]
    return {s.name for s in symbols if s["st_info"]["bind"] != "STB_LOCAL" and s["st_shndx"] != "SHN_UNDEF"}


def _linker_inputs(recipe: _Recipe) -> set[str]:
    """The libraries and scripts that the flags or the linker script name, in each folder where they may be found."""
    words = [word for flag in recipe.flags for word in re.split("[,=]", flag)]
    folders = ["", *(word[2:] or following for word, following in pairwise([*words, ""]) if word.startswith("-L"))]
    names = [re.sub("^(@|-T|-l:)", "", word) for word in words]
    names += [f"lib{word[2:]}.a" for word in words if _LIBRARY.fullmatch(word)]
    found: set[str] = set()
    scripts = recipe.scripts[:1]
    while names or scripts:
        for script in scripts:
            for named in re.findall(r'INCLUDE\s+("[^"]*"|\S+)', script.read_text(errors="replace")):
                names.append(named.strip('"'))
        paths = {os.path.abspath(os.path.join(folder, name)) for folder in folders for name in names}
        new = set(filter(os.path.isfile, paths)) - found
        found |= new
        names = []
        scripts = [Path(path) for path in new if path.endswith((".ld", ".lds", ".x"))]
    return found


def _run(recipe: _Recipe, arguments: list[str], subject: str) -> str:
    environment = dict(os.environ)
    usual = platformdirs.user_cache_path("mcu-harness")
    if recipe.is_zig and "ZIG_GLOBAL_CACHE_DIR" not in environment and not is_writable(usual):
        environment["ZIG_GLOBAL_CACHE_DIR"] = str(_build_folder("zig"))
    command = [*recipe.command, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        raise HarnessError(f"cannot build {subject}:\n{(done.stderr + done.stdout).strip()}")
    return done.stdout.strip()


def _build_folder(name: str) -> Path:
    folder = cache_folder(name)
    if not is_writable(folder):
        raise HarnessError(f"cannot write to the build cache {folder}; set MCU_HARNESS_CACHE to a writable folder")
    return folder


def _fingerprint(inputs: _Inputs) -> str:
    contents = [(file, os.path.isfile(file) and _digest(Path(file).read_bytes())) for file in inputs.files]
    return _digest(repr([contents, inputs.embedding]).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
