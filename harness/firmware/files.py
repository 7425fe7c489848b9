"""Read the files that make up a firmware: an ELF file, and perhaps a release file that was made from it."""

import os
from pathlib import Path

from harness.errors import HarnessError

MAX_FILE_BYTES = 512 << 20
_ELF_MAGIC = b"\x7fELF"
_RELEASE_SUFFIXES = (".hex", ".ihex", ".srec", ".s19", ".bin")


def read_firmware(path: object, symbols: object = None) -> tuple[Path, bytes, bytes | None]:
    """Return the ELF's path and contents, and the contents of `path` if that is a release file and not the ELF."""
    given, contents = _read(path)
    if contents.startswith(_ELF_MAGIC) and symbols is None:
        return given, contents, None
    if given.suffix.lower() not in _RELEASE_SUFFIXES:
        if contents.startswith(_ELF_MAGIC):
            raise HarnessError(f"symbols= is for a .hex or .bin file, but {given} is an ELF; pass the one with symbols")
        raise _not_an_elf(given, contents)
    if symbols is None and not given.with_suffix(".elf").is_file():
        raise HarnessError(f"{given} has no symbols; put {given.stem}.elf beside it, or name its ELF with symbols=")
    elf, elf_contents = _read(given.with_suffix(".elf") if symbols is None else symbols)
    if not elf_contents.startswith(_ELF_MAGIC):
        raise _not_an_elf(elf, elf_contents)
    return elf, elf_contents, contents


def _read(given: object) -> tuple[Path, bytes]:
    if not isinstance(given, str | os.PathLike):
        raise HarnessError(f"expected the path of an ELF file, got {given!r:.60}")
    path = Path(given)
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise HarnessError(f"{path} has {size:,} bytes; a firmware file may have {MAX_FILE_BYTES:,} at most")
        return path, path.read_bytes()
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}; build the firmware or correct the path") from None


def _not_an_elf(path: Path, contents: bytes) -> HarnessError:
    seen = f"starts with {contents[:8]!r}" if contents else "is empty"
    return HarnessError(f"{path} is not an ELF file (it {seen}); pass the linker's .elf")
