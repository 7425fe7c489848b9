"""Work out a chip's flash, RAM and stack from an image, unless the user gives them."""

import enum
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from harness.emulator.pages import PAGE
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.isa.cores import Core
from harness.isa.instruction_set import InstructionSet
from harness.isa.sets import instruction_set_of

Extent = tuple[int, int]  # start and end

MAX_MEMORY_BYTES = 256 << 20
SPARE_STACK_BYTES = 128 << 10  # for an image that does not say where its stack is
HARNESS_BYTES = 256 << 20

_STACK_SYMBOLS = ("_estack", "__StackTop", "__stack_top", "_stack_top", "__stack")
_PICO_STARTS = (0x1000_0000, 0x2000_0000)
_BLOCK_MARKER = (0xFFFF_DED3).to_bytes(4, "little")
_PICO_ROM, _RISCV_ROM = (0x10, 0x800), (0x10, 0x8000)  # what we use of it; a null pointer still faults
_BANK_BYTES = 16 << 20  # vendors start separate RAMs at least this far apart


class Pico(enum.Enum):
    """Raspberry Pi's chips, whose boot ROM and basic peripherals are modelled."""

    RP2040 = enum.auto()
    RP2350 = enum.auto()


@dataclass(frozen=True)
class MemoryMap:
    isa: InstructionSet
    flash: list[Extent]
    ram: list[Extent]
    stack_top: int
    harness_base: int  # unused addresses for the harness: the return address, then a spare stack, then buffers
    pico: Pico | None = None

    def stack_floor(self, image: Image, pointer: int) -> int:
        """How far a stack at `pointer` can fall before it meets a variable or the start of its RAM."""
        floors = [start for start, end in self.ram if start < pointer <= end]
        if not floors:
            raise HarnessError(f"the stack of {image.path.name} at {pointer:#x} is outside its RAM; correct ram=")
        return max(*floors, image.stack_floor(pointer))


def memory_map(image: Image, core: Core, flash: object, ram: object) -> MemoryMap:
    stored = [(address, address + len(data)) for address, data in image.stored]
    variables = [(s.address, s.end) for s in image.sections if s.in_ram]
    stored = [span for span in stored if span not in variables]
    named_tops = [image.vectors and image.vectors[0], *map(image.address_of, _STACK_SYMBOLS)]
    top = next(filter(None, named_tops), None)

    flash_regions = stored if flash is None else _given(flash, "flash", stored)
    ram_regions = list(variables) if ram is None else _given(ram, "ram", variables)
    if ram is not None:
        top = top or ram_regions[0][1]
    elif top:
        # All that lies between the variables and the stack is RAM: the heap grows there.
        below = [start for start, _ in variables if top - _BANK_BYTES <= start < top]
        ram_regions.append((min(below, default=(top - 1) & -_BANK_BYTES), top))

    if ram is None and core.chip and image.vectors:  # RAM at address 0 is left out, so that a null pointer faults
        ram_regions += [(each.start, each.end) for each in core.chip.ram_regions if each.start and not each.is_alias]
    zephyr_start, zephyr_kib = image.address_of("CONFIG_SRAM_BASE_ADDRESS"), image.address_of("CONFIG_SRAM_SIZE")
    if ram is None and zephyr_start and zephyr_kib and zephyr_kib << 10 <= _BANK_BYTES:
        ram_regions.append((zephyr_start, zephyr_start + (zephyr_kib << 10)))  # its stacks lie low, and its heap above

    taken = flash_regions + ram_regions
    if (total := sum(end - start for start, end in _rounded(taken))) > MAX_MEMORY_BYTES:
        raise HarnessError(f"{image.path.name} needs {total:,} bytes of memory; the limit is {MAX_MEMORY_BYTES:,}")
    bases = (0x3000_0000, 0x7000_0000, 0x8000_0000, 0xA000_0000, 0xB000_0000)
    free = [w for w in bases if not any(start < w + HARNESS_BYTES and w < end for start, end in taken)]
    if not free:
        raise HarnessError(f"{image.path.name} leaves no addresses free for arguments; give narrower flash= and ram=")
    if top is None:
        top = free[0] + 4 * SPARE_STACK_BYTES
        ram_regions.append((top - SPARE_STACK_BYTES, top))
    # A page has one kind. Code that shares a page with variables is in an image that runs from RAM.
    flash_regions = _rounded(flash_regions)
    for start, end in flash_regions[:]:
        if any(start // PAGE <= (high - 1) // PAGE and low // PAGE <= (end - 1) // PAGE for low, high in ram_regions):
            flash_regions.remove((start, end))
            ram_regions.append((start, end))
    if pico := pico_of(image):
        flash_regions.insert(0, _RISCV_ROM if image.architecture.is_riscv else _PICO_ROM)
    return MemoryMap(instruction_set_of(core), flash_regions, _rounded(ram_regions), top, free[0], pico)


def pico_of(image: Image) -> Pico | None:
    """Each boot ROM demands a mark at the start of the flash: the RP2040's a boot stage, the RP2350's a block."""
    first = next(section for section in image.sections if section.data)
    if first.address not in _PICO_STARTS:
        return None
    start = b"".join(s.data for s in image.sections if s.address < first.address + PAGE)[:PAGE]
    if _BLOCK_MARKER in start:
        return Pico.RP2350
    return Pico.RP2040 if first.name == ".boot2" or image.address_of("__boot2_start__") else None


def _given(regions: Any, name: str, needed: list[Extent]) -> list[Extent]:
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


def _rounded(spans: Iterable[Extent]) -> list[Extent]:
    """Chips have memory in whole KiB. A page belongs to one region, so those that share a page are joined."""
    return _merged(((start & -1024, end + -end % 1024) for start, end in spans), PAGE)


def _merged(spans: Iterable[Extent], page: int = 1) -> list[Extent]:
    merged: list[Extent] = []
    for start, end in sorted(spans):
        if merged and (start <= merged[-1][1] or start // page == (merged[-1][1] - 1) // page):
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
