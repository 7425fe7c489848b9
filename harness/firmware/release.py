"""A release's .hex or .bin file, checked against the ELF that gives its symbols."""

from collections.abc import Callable
from pathlib import Path

import bincopy
import numpy as np

from harness.errors import HarnessError

Segment = tuple[int, bytes]  # a load address and what lies there


def further_bytes(
    path: Path, contents: bytes, elf: Path, stored: list[Segment], name_at: Callable[[int], str]
) -> list[Segment]:
    """What the release holds beyond the ELF, such as a bootloader or a checksum. All else must be equal."""
    release = bincopy.BinFile()
    if path.suffix.lower() == ".bin":
        # It has no addresses. It starts with the ELF's first byte, unless something was put in front.
        first, data = min(stored)
        release.add_binary(contents, first - min(max(contents.find(data[:256]), 0), first))
    else:
        try:
            release.add(contents.decode("utf-8-sig").strip())
        except (bincopy.Error, ValueError) as error:
            seen = str(error) or "its first line is not a record"
            raise HarnessError(
                f"{path} is no valid Intel HEX or S-record file ({seen:.100}); export it again"
            ) from None

    segments = [(segment.address, np.frombuffer(segment.data, np.uint8)) for segment in release.segments]
    for address, data in stored:
        seen_bytes = np.full(len(data), -1)
        for start, held in segments:
            low, high = max(start, address), min(start + len(held), address + len(data))
            if low < high:
                seen_bytes[low - address : high - address] = held[low - start : high - start]
        if (wrong := np.flatnonzero(seen_bytes != np.frombuffer(data, np.uint8))).size:
            at = int(wrong[0])
            has = "nothing" if seen_bytes[at] < 0 else f"{seen_bytes[at]:#04x}"
            raise HarnessError(
                f"{path} was not made from {elf}: {wrong.size:,} byte(s) differ, the first at {address + at:#010x} "
                f"({name_at(address + at)}), where it has {has} for {data[at]:#04x}; pass the ELF of the same build"
            )
    del segments
    for address, data in stored:
        release.exclude(address, address + len(data))
    return [(segment.address, bytes(segment.data)) for segment in release.segments]
