"""Work out a chip's flash, RAM and stack from an image, unless the user gives them."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from harness.emulator.isa import Isa, isa_of
from harness.errors import HarnessError
from harness.firmware.image import Image

Span = tuple[int, int]  # start and end

MAX_MEMORY_BYTES = 256 << 20
SPARE_STACK_BYTES = 128 << 10  # for an image that does not say where its stack is
WINDOW_BYTES = 256 << 20

_STACK_SYMBOLS = ("_estack", "__StackTop", "__stack_top", "_stack_top", "__stack")
_BANK_BYTES = 16 << 20  # vendors start separate RAMs at least this far apart


@dataclass(frozen=True)
class MemoryMap:
    isa: Isa
    flash: list[Span]
    ram: list[Span]
    stack_top: int
    window: int  # unused addresses for the harness: the return address, then a spare stack, then buffers

    def stack_floor(self, image: Image, pointer: int) -> int:
        """How far a stack at `pointer` can fall before it meets a variable or the start of its RAM."""
        floors = [start for start, end in self.ram if start < pointer <= end]
        if not floors:
            raise HarnessError(f"the stack of {image.path.name} at {pointer:#x} is outside its RAM; correct ram=")
        return max(*floors, image.stack_floor(pointer))


def memory_map(image: Image, flash: object, ram: object) -> MemoryMap:
    stored = [(address, address + len(data)) for address, data in image.stored]
    variables = [(s.address, s.end) for s in image.sections if s.in_ram]
    stored = [span for span in stored if span not in variables]
    isa, named_tops = isa_of(image), [image.vectors and image.vectors[0], *map(image.address_of, _STACK_SYMBOLS)]
    top = next(filter(None, named_tops), None)

    flash_spans = stored if flash is None else _given(flash, "flash", stored)
    ram_spans = list(variables) if ram is None else _given(ram, "ram", variables)
    if ram is not None:
        top = top or ram_spans[0][1]
    elif top:
        # All that lies between the variables and the stack is RAM: the heap grows there.
        below = [start for start, _ in variables if top - _BANK_BYTES <= start < top]
        ram_spans.append((min(below, default=(top - 1) & -_BANK_BYTES), top))

    taken = flash_spans + ram_spans
    if (total := sum(end - start for start, end in _pages(taken, isa.page))) > MAX_MEMORY_BYTES:
        raise HarnessError(f"{image.path.name} needs {total:,} bytes of memory; the limit is {MAX_MEMORY_BYTES:,}")
    windows = (0x3000_0000, 0x7000_0000, 0x8000_0000, 0xA000_0000, 0xB000_0000)
    free = [w for w in windows if not any(start < w + WINDOW_BYTES and w < end for start, end in taken)]
    if not free:
        raise HarnessError(f"{image.path.name} leaves no addresses free for arguments; give narrower flash= and ram=")
    if top is None:
        top = free[0] + 4 * SPARE_STACK_BYTES
        ram_spans.append((top - SPARE_STACK_BYTES, top))
    return MemoryMap(isa, _pages(flash_spans, isa.page), _pages(ram_spans, isa.page), top, free[0])


def _given(regions: Any, name: str, needed: list[Span]) -> list[Span]:
    def valid(region: Any) -> bool:
        pair = isinstance(region, tuple | list) and len(region) == 2
        whole = pair and all(isinstance(number, numbers.Integral) for number in region)
        return whole and 0 <= region[0] < region[0] + region[1] <= 1 << 32

    listed = [regions] if valid(regions) else regions
    if not (isinstance(listed, tuple | list) and listed and all(map(valid, listed))):
        raise HarnessError(f"{name}= takes (origin, length) in bytes, or a list of such pairs; got {regions!r}")
    spans = [(int(origin), int(origin + length)) for origin, length in listed]
    for start, end in needed:
        if not any(low <= start and end <= high for low, high in _merged(spans)):
            raise HarnessError(
                f"the image uses {start:#x}..{end:#x}, which is outside the given {name}; correct {name}="
            )
    return spans


def _pages(spans: Iterable[Span], page: int) -> list[Span]:
    return _merged((start & -page, end + -end % page) for start, end in spans)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
