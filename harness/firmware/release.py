"""A release's .hex or .bin file, checked against the ELF that gives its symbols."""

from collections.abc import Callable
from pathlib import Path

import bincopy
import numpy as np
from numpy.typing import NDArray

from harness.errors import HarnessError
from harness.text import counted

Segment = tuple[int, bytes]  # a load address and what lies there

_MISSING = -1  # in place of a byte that the release does not have
_BYTES_TO_RECOGNISE = 256  # of the ELF's start, by which it is found in a .bin file


def further_bytes(
    path: Path, contents: bytes, elf: Path, stored: list[Segment], name_at: Callable[[int], str]
) -> list[Segment]:
    """Return what a release holds beyond the ELF's `stored` bytes, such as a bootloader or a checksum.

    It is an error if any of the ELF's own bytes is missing or different. `name_at` names an address for that message.
    """
    release = _parse(path, contents, stored)
    for address, data in stored:
        seen = _bytes_at(release, address, len(data))
        wrong = np.flatnonzero(seen != np.frombuffer(data, np.uint8))
        if wrong.size:
            at = int(wrong[0])
            has = "nothing" if seen[at] == _MISSING else f"{seen[at]:#04x}"
            raise HarnessError(
                f"{path} was not made from {elf}: they differ in {counted(wrong.size, 'byte')}, the first at "
                f"{address + at:#010x} ({name_at(address + at)}), where it has {has} for {data[at]:#04x}; "
                "pass the ELF of the same build"
            )
    for address, data in stored:
        release.exclude(address, address + len(data))
    return [(segment.address, bytes(segment.data)) for segment in release.segments]


def _parse(path: Path, contents: bytes, stored: list[Segment]) -> bincopy.BinFile:
    release = bincopy.BinFile()
    if path.suffix.lower() == ".bin":
        # It has no addresses. It starts with the ELF's first byte, unless something was put in front.
        first_address, first_data = min(stored)
        bytes_in_front = max(contents.find(first_data[:_BYTES_TO_RECOGNISE]), 0)
        release.add_binary(contents, max(first_address - bytes_in_front, 0))
        return release
    try:
        release.add(contents.decode("utf-8-sig").strip())
    except (bincopy.Error, ValueError) as error:
        seen = str(error) or "its first line is not a record"
        raise HarnessError(f"{path} is no valid Intel HEX or S-record file ({seen:.100}); export it again") from None
    return release


def _bytes_at(release: bincopy.BinFile, address: int, size: int) -> NDArray[np.int16]:
    found = np.full(size, _MISSING, np.int16)
    for segment in release.segments:
        start = max(segment.address, address)
        end = min(segment.address + len(segment.data), address + size)
        if start < end:
            found[start - address : end - address] = np.frombuffer(
                segment.data, np.uint8, end - start, start - segment.address
            )
    return found
