"""Read the files that make up a firmware."""

import os
from pathlib import Path

from harness.errors import HarnessError

MAX_FILE_BYTES = 512 << 20
_RELEASES = (".hex", ".ihex", ".srec", ".s19", ".bin")


def read_firmware(path: object, symbols: object = None) -> tuple[Path, bytes, bytes | None]:
    """The ELF's path and contents, and the contents of `path` if that is a release file."""
    first, contents = _read(path)
    if contents.startswith(b"\x7fELF") and symbols is None:
        return first, contents, None
    if first.suffix.lower() not in _RELEASES:
        if contents.startswith(b"\x7fELF"):
            raise HarnessError(f"symbols= is for a .hex or .bin file, but {first} is an ELF; pass the one with symbols")
        raise _not_an_elf(first, contents)
    if symbols is None and not first.with_suffix(".elf").is_file():
        raise HarnessError(f"{first} has no symbols; put {first.stem}.elf beside it, or name its ELF with symbols=")
    elf, elf_contents = _read(first.with_suffix(".elf") if symbols is None else symbols)
    if not elf_contents.startswith(b"\x7fELF"):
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
