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
HARNESS_BYTES = 256 << 20  # of addresses, from `MemoryMap.harness_base` on

_STACK_SYMBOLS = ("_estack", "__StackTop", "__stack_top", "_stack_top", "__stack")
_HARNESS_BASES = (0x3000_0000, 0x7000_0000, 0x8000_0000, 0xA000_0000, 0xB000_0000)  # the first free one is taken
_PICO_STARTS = (0x1000_0000, 0x2000_0000)  # of an image that runs from flash, and of one that runs from RAM
_BLOCK_MARKER = (0xFFFF_DED3).to_bytes(4, "little")
# What is used of a Pico's boot ROM. Its first bytes are left out, so that a null pointer still faults.
_ARM_ROM = (0x10, 0x800)
_RISCV_ROM = (0x10, 0x8000)
_BANK_BYTES = 16 << 20  # vendors start separate RAMs at least this far apart


class Pico(enum.Enum):
    """Raspberry Pi's chips, whose boot ROM and basic peripherals are modelled."""

    RP2040 = enum.auto()
    RP2350 = enum.auto()


@dataclass(frozen=True)
class MemoryMap:
    """Where a chip has memory. No two regions share a page."""

    isa: InstructionSet
    flash: list[Extent]
    ram: list[Extent]
    stack_top: int
    harness_base: int  # unused addresses for the harness: the return address, then a spare stack, then buffers
    pico: Pico | None = None

    def stack_floor(self, image: Image, pointer: int) -> int:
        """Return the address at which a stack that falls from `pointer` meets a variable or the start of its RAM."""
        floors = [start for start, end in self.ram if start < pointer <= end]
        if not floors:
            raise HarnessError(f"the stack of {image.path.name} at {pointer:#x} is outside its RAM; correct ram=")
        return max(*floors, image.stack_floor(pointer))


def memory_map(image: Image, core: Core, flash: object, ram: object) -> MemoryMap:
    """Return the memory for an image. `flash` and `ram` are the user's options, or None."""
    variables = [(section.address, section.end) for section in image.sections if section.in_ram]
    stored = [(address, address + len(data)) for address, data in image.stored]
    stored = [span for span in stored if span not in variables]
    named_tops = [image.vectors and image.vectors.stack_top, *map(image.address_of, _STACK_SYMBOLS)]
    top = next(filter(None, named_tops), None)

    flash_regions = stored if flash is None else _given(flash, "flash", stored)
    if ram is None:
        ram_regions = _inferred_ram(image, core, variables, top)
    else:
        ram_regions = _given(ram, "ram", variables)
        top = top or ram_regions[0][1]
    base = _harness_base(image, flash_regions + ram_regions)
    if top is None:
        top = base + 4 * SPARE_STACK_BYTES
        ram_regions.append((top - SPARE_STACK_BYTES, top))

    # A page has one kind. Code that shares a page with variables is in an image that runs from RAM.
    flash_regions = _rounded(flash_regions)
    for region in flash_regions[:]:
        if any(_share_a_page(region, other) for other in ram_regions):
            flash_regions.remove(region)
            ram_regions.append(region)
    if pico := pico_of(image):
        flash_regions.insert(0, _RISCV_ROM if image.architecture.is_riscv else _ARM_ROM)
    return MemoryMap(instruction_set_of(core), flash_regions, _rounded(ram_regions), top, base, pico)


def _inferred_ram(image: Image, core: Core, variables: list[Extent], stack_top: int | None) -> list[Extent]:
    regions = list(variables)
    if stack_top:  # all that lies between the variables and the stack is RAM: the heap grows there
        below = [start for start, _ in variables if stack_top - _BANK_BYTES <= start < stack_top]
        regions.append((min(below, default=(stack_top - 1) & -_BANK_BYTES), stack_top))
    if core.chip and image.vectors:  # RAM at address 0 is left out, so that a null pointer faults
        regions += [(each.start, each.end) for each in core.chip.ram_regions if each.start and not each.is_alias]
    # Zephyr's stacks lie low, and its heap above them, but it names the whole RAM.
    zephyr_start = image.address_of("CONFIG_SRAM_BASE_ADDRESS")
    zephyr_bytes = 1024 * (image.address_of("CONFIG_SRAM_SIZE") or 0)
    if zephyr_start and 0 < zephyr_bytes <= _BANK_BYTES:
        regions.append((zephyr_start, zephyr_start + zephyr_bytes))
    return regions


def _harness_base(image: Image, taken: list[Extent]) -> int:
    """Return the start of addresses that the chip does not use, or raise if its memory is too large or too wide."""
    total = sum(end - start for start, end in _rounded(taken))
    if total > MAX_MEMORY_BYTES:
        raise HarnessError(f"{image.path.name} needs {total:,} bytes of memory; the limit is {MAX_MEMORY_BYTES:,}")
    for base in _HARNESS_BASES:
        if not any(start < base + HARNESS_BYTES and base < end for start, end in taken):
            return base
    raise HarnessError(f"{image.path.name} leaves no addresses free for arguments; give narrower flash= and ram=")


def _share_a_page(first: Extent, second: Extent) -> bool:
    return first[0] // PAGE <= (second[1] - 1) // PAGE and second[0] // PAGE <= (first[1] - 1) // PAGE


def pico_of(image: Image) -> Pico | None:
    """Return the Raspberry Pi chip that an image is for, if any.

    Each boot ROM demands a mark at the start of the flash: the RP2040's a boot stage, and the RP2350's a block.
    """
    first = next(section for section in image.sections if section.data)
    if first.address not in _PICO_STARTS:
        return None
    start = b"".join(s.data for s in image.sections if s.address < first.address + PAGE)[:PAGE]
    if _BLOCK_MARKER in start:
        return Pico.RP2350
    return Pico.RP2040 if first.name == ".boot2" or image.address_of("__boot2_start__") else None


def _given(regions: Any, name: str, needed: list[Extent]) -> list[Extent]:
    """Return the regions of the option `flash=` or `ram=`, which must cover all that is `needed`."""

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
    """Round regions out to whole KiB, as chips have them, and join those that share a page."""
    return _merged(((start & -1024, end + -end % 1024) for start, end in spans), PAGE)


def _merged(spans: Iterable[Extent], page: int = 1) -> list[Extent]:
    """Sort regions, and join those that touch or that share a page of this size."""
    merged: list[Extent] = []
    for start, end in sorted(spans):
        if merged and (start <= merged[-1][1] or start // page == (merged[-1][1] - 1) // page):
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
