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
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.errors import HarnessError
from harness.firmware.cores import Core, Platform, core_named

PathLike = str | os.PathLike[str]

DEFAULT_CORE = "cortex-m0plus"

_PACKAGE = Path(__file__).parents[1]
_TARGETS = _PACKAGE / "targets" if (_PACKAGE / "targets").is_dir() else _PACKAGE.parent / "targets"  # wheel, checkout

_FLAGS = ["-O2", "-g", "-ffreestanding", "-fno-math-errno", "-ffunction-sections", "-fdata-sections"]
# Zig turns on UBSan, frame pointers, unwind tables and NDEBUG by itself; GCC does none of that.
_ZIG_FLAGS = ["-fno-sanitize=undefined", "-fomit-frame-pointer", "-fno-unwind-tables", "-UNDEBUG"]


def build(
    sources: PathLike | Iterable[PathLike],
    board: Platform | str = DEFAULT_CORE,
    *,
    flags: Sequence[str] = (),
    compiler: PathLike | None = None,
    linker_script: PathLike | None = None,
    name: str | None = None,
) -> Path:
    """Compile and link `sources` for `board` (the fixture, or a core's name) and return the path of the ELF.

    `flags` follow the defaults, so they win. `compiler` names a GCC to use in place of Zig's Clang.
    `name` is the image's name in reports, by default that of the first source.
    """
    files = [Path(source).absolute() for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    script = Path(linker_script or _TARGETS / "bare" / "link.ld").absolute()
    if not files:
        raise HarnessError("build got no sources; pass one C file or a list of them")
    if missing := [file for file in [*files, script] if not file.is_file()]:
        raise HarnessError(f"cannot build: there is no file {missing[0]}; correct the path")
    if isinstance(flags, str):
        raise HarnessError(f"flags is a list with one item per flag; pass {flags.split()!r}")
    core = core_named((board.core or DEFAULT_CORE) if isinstance(board, Platform) else board)
    command, libraries, version = _gcc(core, compiler) if compiler else _zig(core)
    command += [*_FLAGS, *map(str, flags)]
    file_name = f"{Path(name or files[0].stem).name}.elf"

    recipe = [version, command, libraries, files, script, file_name, Path.cwd() if flags else None]
    cache = os.environ.get("MCU_HARNESS_CACHE") or platformdirs.user_cache_dir("mcu-harness")
    folder = Path(cache).absolute() / _digest(repr(recipe).encode())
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
            inputs = _compile(command, libraries, files, script, Path(scratch))
            edited_meanwhile = any(started_ns < os.stat(file).st_mtime_ns <= time.time_ns() for file in inputs)
            image = folder / (f"edited-{Path(scratch).name}" if edited_meanwhile else _fingerprint(inputs)) / file_name
            image.parent.mkdir(exist_ok=True)
            Path(scratch, "image.elf").replace(image)
            Path(scratch, "inputs.json").write_text(json.dumps(inputs))
            Path(scratch, "inputs.json").replace(manifest)
    return image


def _zig(core: Core) -> tuple[list[str], list[str], str]:
    try:
        version = importlib.metadata.version("ziglang")
    except importlib.metadata.PackageNotFoundError:
        raise HarnessError(
            'there is no C compiler; install mcu-harness with its "build" extra, or pass compiler="arm-none-eabi-gcc"'
        ) from None
    # The hard-float ABI alone still computes in software: the FPU must be named too.
    abi, features = ("eabihf", "+vfp4d16sp") if core.fpu else ("eabi", "")
    cpu = core.family.replace("-", "_") + features
    target = ["-target", f"thumb-freestanding-{abi}", f"-mcpu={cpu}"]
    return [sys.executable, "-m", "ziglang", "cc", *target, *_ZIG_FLAGS], [], version


def _gcc(core: Core, compiler: PathLike) -> tuple[list[str], list[str], str]:
    program = shutil.which(compiler)
    if program is None:
        raise HarnessError(f"cannot find the compiler {str(compiler)!r}; install it or pass its full path")
    floats = ["-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"] if core.fpu else ["-mfloat-abi=soft"]
    status = os.stat(program)
    version = f"{status.st_size} {status.st_mtime_ns}"
    return [program, "-mthumb", f"-mcpu={core.name}", *floats], ["-nostartfiles", "-lm"], version


def _compile(command: list[str], libraries: list[str], files: list[Path], script: Path, scratch: Path) -> list[str]:
    """Build `image.elf` in `scratch`, and return every file that went into it."""
    inputs = {str(file) for file in [*files, script]}
    objects = []
    for number, file in enumerate(files):
        if file.suffix in (".a", ".o"):
            objects.append(str(file))
            continue
        rule, output = scratch / f"{number}.d", scratch / f"{number}.kept.o"
        _run([*command, "-c", str(file), "-MD", "-MF", str(rule), "-MT", "inputs", "-o", str(output)], file.name)
        objects.append(str(output))
        if rule.exists():  # assembly that is not preprocessed leaves none
            inputs.update(_prerequisites(os.fsdecode(rule.read_bytes())))
    link = ["-Wl,--gc-sections", "-Wl,-e,0", "-T", str(script), *objects, *libraries]
    _run([*command, *link, "-o", str(scratch / "image.elf")], "the image")
    return sorted(inputs)


def _prerequisites(rule: str) -> list[str]:
    words = re.findall(r"(?:\\[ #]|\S)+", rule.split(": ", 1)[1].replace("\\\n", " "))
    return [os.path.abspath(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words]


def _run(command: list[str], subject: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise HarnessError(f"cannot build {subject}:\n{(done.stderr + done.stdout).strip()}")


def _fingerprint(files: list[str]) -> str:
    return _digest(repr([(file, os.path.isfile(file) and _digest(Path(file).read_bytes())) for file in files]).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
