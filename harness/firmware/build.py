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
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.errors import HarnessError
from harness.firmware.boards import TARGETS, Platform, platform_named
from harness.firmware.cores import Core, core_named

PathLike = str | os.PathLike[str]

DEFAULT_CORE = "cortex-m0plus"

_FLAGS = ["-O2", "-g", "-ffreestanding", "-fno-math-errno", "-ffunction-sections", "-fdata-sections"]
# Zig turns on UBSan, frame pointers, unwind tables and NDEBUG by itself; GCC does none of that.
_ZIG_FLAGS = ["-fno-sanitize=undefined", "-fomit-frame-pointer", "-fno-unwind-tables", "-UNDEBUG"]
_ZIG_FPUS = {"fpv4-sp-d16": "+vfp4d16sp", "fpv5-sp-d16": "+fp_armv8d16sp", "fpv5-d16": "+fp_armv8d16"}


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

    cache = os.environ.get("MCU_HARNESS_CACHE") or platformdirs.user_cache_dir("mcu-harness")
    folder = Path(cache).absolute() / _digest(repr([recipe, file_name, Path.cwd() if flags else None]).encode())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HarnessError(f"cannot make the build cache {folder}: {error.strerror}; set MCU_HARNESS_CACHE") from None

    # The manifest lists the files that the last build read. An image lies in a folder named after their contents,
    # so a path that was handed out never changes under its user.
    manifest = folder / "inputs.json"
    with FileLock(folder / "lock"):
        if manifest.exists():
            image = folder / _fingerprint(json.loads(manifest.read_bytes())) / file_name
            if image.exists():
                return image
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            started_ns = manifest.parent.stat().st_mtime_ns  # the file system's own clock, just set by the new folder
            inputs = _compile(recipe, Path(scratch))
            edited_meanwhile = any(started_ns < os.stat(file).st_mtime_ns <= time.time_ns() for file in inputs)
            image = folder / (f"edited-{Path(scratch).name}" if edited_meanwhile else _fingerprint(inputs)) / file_name
            image.parent.mkdir(exist_ok=True)
            Path(scratch, "image.elf").replace(image)
            Path(scratch, "inputs.json").write_text(json.dumps(inputs))
            Path(scratch, "inputs.json").replace(manifest)
    return image


@dataclass
class _Recipe:
    command: list[str]
    version: str
    link_flags: list[str]
    sources: list[Path] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    extras: list[Path] = field(default_factory=list)  # the agent, the port and start-up code
    extra_flags: list[str] = field(default_factory=list)
    scripts: list[Path] = field(default_factory=list)


def _recipe(
    platform: Platform, files: list[Path], flags: list[str], compiler: PathLike | None, script: PathLike | None
) -> _Recipe:
    folder, core = platform.folder, platform.core or DEFAULT_CORE
    if folder is None and platform.where != "emulator":
        raise HarnessError(f"{platform} is a bare core, which has no serial port to build for; name a board instead")
    is_avr = core.startswith("atmega")
    extensions = "" if is_avr else core_named(core).extensions
    shared = TARGETS / ("avr" if is_avr else "riscv" if extensions else "cortex-m")
    if is_avr:
        recipe = _gcc(compiler or "avr-gcc", [f"-mmcu={core}", "-gdwarf-4", "-std=gnu11"], ["-lm"])
    elif compiler and extensions:  # the older specification has Zicsr in I, so GCC finds the libraries for -march
        recipe = _gcc(compiler, ["-misa-spec=2.2", f"-march=rv32{extensions}", "-mabi=ilp32"], ["-nostartfiles", "-lm"])
        if not os.path.isabs(_run([*recipe.command, *flags, "-print-file-name=libm.a"], "the image")):
            recipe.link_flags = ["-nostdlib", "-lgcc"]  # Debian's comes without a C library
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
        recipe.extra_flags = ["-Os", *(flag for flag in flags if flag.startswith(("-m", "-DMCU_")))]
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
    return _Recipe([sys.executable, "-m", "ziglang", "cc", *target, *_ZIG_FLAGS], version, [])


def _gcc(compiler: PathLike, target: list[str], link_flags: list[str]) -> _Recipe:
    program = shutil.which(compiler)
    if program is None:
        packages = " (on Debian: gcc-avr and avr-libc)" if compiler == "avr-gcc" else ""
        raise HarnessError(f"cannot find the compiler {str(compiler)!r}; install it{packages} or pass its full path")
    status = os.stat(program)
    return _Recipe([program, *target], f"{status.st_size} {status.st_mtime_ns}", link_flags)


def _compile(recipe: _Recipe, scratch: Path) -> list[str]:
    """Build `image.elf` in `scratch`, and return every file that went into it."""
    inputs = {str(file) for file in [*recipe.sources, *recipe.extras, *recipe.scripts]}
    objects = []
    for number, file in enumerate([*recipe.sources, *recipe.extras]):
        if file.suffix in (".a", ".o"):
            objects.append(str(file))
            continue
        ours = number >= len(recipe.sources)
        rule, output = scratch / f"{number}.d", scratch / (f"{number}.o" if ours else f"{number}.kept.o")
        command = [*recipe.command, *(recipe.extra_flags if ours else recipe.flags), "-c", str(file), "-o", str(output)]
        _run([*command, "-MD", "-MF", str(rule), "-MT", "inputs"], file.name)
        objects.append(str(output))
        if rule.exists():  # assembly that is not preprocessed leaves none
            inputs.update(_prerequisites(os.fsdecode(rule.read_bytes())))
    if recipe.scripts:  # Zig gives its linker no search path, so the shared script is named in full
        text = (
            recipe.scripts[0].read_bytes().replace(b"INCLUDE sections.ld", b'INCLUDE "%s"' % bytes(recipe.scripts[-1]))
        )
        (scratch / "link.ld").write_bytes(text)
        objects += ["-T", str(scratch / "link.ld")]
    _run([*recipe.command, *recipe.flags, *objects, *recipe.link_flags, "-o", str(scratch / "image.elf")], "the image")
    return sorted(inputs)


def _prerequisites(rule: str) -> list[str]:
    words = re.findall(r"(?:\\[ #]|\S)+", rule.split(": ", 1)[1].replace("\\\n", " "))
    return [os.path.abspath(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words]


def _run(command: list[str], subject: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise HarnessError(f"cannot build {subject}:\n{(done.stderr + done.stdout).strip()}")
    return done.stdout.strip()


def _fingerprint(files: list[str]) -> str:
    return _digest(repr([(file, os.path.isfile(file) and _digest(Path(file).read_bytes())) for file in files]).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
