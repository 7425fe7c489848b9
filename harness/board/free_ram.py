"""Work out which RAM below a board's stack pointer is free, and so may be painted."""

from typing import NamedTuple

from harness.board.spans import EMPTY, Span, between
from harness.errors import HarnessError
from harness.firmware.image import Image

MOST_PAINT_BYTES = 64 << 10  # of stack, unless the user names a figure
BANK_BYTES = 16 << 20  # vendors start flash and each RAM at least this far apart

_ALLOCATORS = ("malloc", "_sbrk", "pvPortMalloc")


class FreeRam(NamedTuple):
    """The RAM that holds neither the firmware's data nor the agent's."""

    stack: Span  # the part of the stack that every frame paints
    unused: Span  # what else is known to be free, which only an audit paints


def free_stack_floor(image: Image, top: int, paint_bytes: int | None) -> tuple[int, bool]:
    """Return the lowest address below `top` that can only be stack, and whether the variables end there."""
    if paint_bytes is None and any(image.address_of(name) is not None for name in _ALLOCATORS):
        raise HarnessError(  # paint would destroy the heap, whose end no symbol gives
            f"{image.path.name} has a heap, so the free stack below {top:#x} is unknown; "
            "pass paint_bytes= (to selftest, --paint-bytes), the bytes of stack that the agent may paint"
        )
    base = image.traits.ram_offset
    data_end = image.stack_floor(base + top) - base
    bank_start = (top - 1) & -BANK_BYTES
    if paint_bytes:
        return max(data_end, bank_start, top - paint_bytes), False
    return max(data_end, bank_start), data_end > bank_start


def free_ram_below(image: Image, top: int, paint_bytes: int | None) -> FreeRam:
    """Share out the free RAM below the first byte that a called function finds on its stack."""
    lowest, ends_at_variables = free_stack_floor(image, top, paint_bytes)
    floor = max(lowest, top - (paint_bytes or MOST_PAINT_BYTES))
    floor += -floor % image.word_bytes
    stack = between(floor, top - top % image.word_bytes)
    return FreeRam(stack, between(lowest, floor) if ends_at_variables else EMPTY)
