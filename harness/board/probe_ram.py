"""Find RAM for a probe's loop and buffers in a release that has set none aside."""

import numbers
from typing import Any, NamedTuple

from harness.board.free_ram import BANK_BYTES, MOST_PAINT_BYTES, free_stack_floor
from harness.board.spans import EMPTY, Span, between
from harness.errors import HarnessError
from harness.firmware.image import Image

MOAT_BYTES = 32  # the *moat* lies below the painted stack, and a change there shows that the stack has overflowed

_LEAST_BYTES = 3072  # for the loop and its workspace
_MOST_BYTES = 64 << 10  # that are taken unasked, since every frame paints them
_LEAST_STACK_BYTES = 512
# Of a Cortex-M's banks of addresses, these are for peripherals, and from the last on for the core's own registers.
_PERIPHERAL_BANKS = range(0x40, 0x60)
_FIRST_SYSTEM_BANK = 0xE0


class ProbeRam(NamedTuple):
    """How a probe uses the RAM that the firmware does not."""

    home: Span  # of the loop and its workspace
    stack_floor: int  # the lowest painted address
    unused: Span  # what else is known to be free

    @property
    def moat(self) -> Span:
        return Span(self.stack_floor - MOAT_BYTES, MOAT_BYTES)


def checked_ram(image: Image, free_ram: Any) -> Span | None:
    """Return the user's `free_ram=`, cut to multiples of 8. Refuse it unless it could be free RAM."""
    if free_ram is None:
        return None
    is_pair = isinstance(free_ram, tuple | list) and len(free_ram) == 2
    if not (is_pair and all(isinstance(n, numbers.Integral) for n in free_ram) and free_ram[0] >= 0 < free_ram[1]):
        raise HarnessError(f"free_ram= takes (origin, length) in bytes, got {free_ram!r}")
    given = Span(int(free_ram[0]), int(free_ram[1]))
    ram = between(_round_up(given.address), _round_down(given.end))
    named = f"free_ram={ram.address:#x}..{ram.end:#x}"
    if ram.size < _LEAST_BYTES:
        raise HarnessError(f"{named} is too small; a probe needs {_LEAST_BYTES:,} bytes")
    for section in image.sections:
        if section.address < ram.end and ram.address < section.end:
            raise HarnessError(f"{named} overlaps the section {section.name} of {image.name}; name RAM that is free")
    ram_banks = {section.address // BANK_BYTES for section in image.sections if section.in_ram}
    flash_banks = {address // BANK_BYTES for address, _ in image.stored} - ram_banks
    for bank in range(ram.address // BANK_BYTES, (ram.end - 1) // BANK_BYTES + 1):
        if bank in flash_banks or bank in _PERIPHERAL_BANKS or bank >= _FIRST_SYSTEM_BANK:
            raise HarnessError(f"{named} lies with the flash or the peripherals; name RAM that is free")
    return ram


def share_out_ram(image: Image, top: int, free_ram: Span | None, paint_bytes: int | None) -> ProbeRam:
    """Place the loop in `free_ram`, or else in the lowest third of the stack that is free below the pointer `top`."""
    floor, ends_at_variables = free_stack_floor(image, top, paint_bytes)
    floor = _round_up(floor)
    deepest_paint = _round_down(top - (paint_bytes or MOST_PAINT_BYTES))
    if free_ram is None:
        size = _round_down(min(max((top - floor) // 3, _LEAST_BYTES), _MOST_BYTES))
        stack_floor = max(floor + size + MOAT_BYTES, deepest_paint)
        home = Span(stack_floor - MOAT_BYTES - size, size)
        unused = between(floor, home.address) if ends_at_variables else EMPTY
    else:
        home = free_ram
        first_pointer = image.vectors.stack_top if image.vectors else top
        if home.address < max(first_pointer, top + 8) and top < home.end:
            raise HarnessError(f"free_ram= overlaps the stack that is in use above {top:#x}; name RAM that is free")
        if home.address < top:
            floor = max(floor, home.end)
        stack_floor = max(floor + MOAT_BYTES, deepest_paint)
        unused = EMPTY
    if top - stack_floor < _LEAST_STACK_BYTES:
        raise HarnessError(
            f"{image.name} has {max(top - floor, 0):,} bytes of stack free below {top:#x}, which is too little for a "
            f"probe; it needs {_LEAST_STACK_BYTES}, and {_LEAST_BYTES:,} more unless free_ram=(origin, length) names "
            "other RAM"
        )
    return ProbeRam(home, stack_floor, unused)


def _round_up(address: int) -> int:
    return address + -address % 8


def _round_down(address: int) -> int:
    return address - address % 8
