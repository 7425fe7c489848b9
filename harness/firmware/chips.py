"""Chips: read from their folders, fitted to an image, and set up as its firmware sets them.

A chip is a core with its memory. Each is described by a `chip.toml` in a folder of its name under `targets/`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError
from harness.firmware.chip_file import RISCV_SUFFIX, read_chips
from harness.isa.cores import Core, core_named
from harness.isa.memory import Chip, Region

if TYPE_CHECKING:  # naming a chip or a board should not cost the import of pyelftools
    from harness.firmware.image import Image

_PACKAGE = Path(__file__).parents[1]
# A wheel has the folder inside the package, and a checkout has it beside the package.
TARGETS = _PACKAGE / "targets" if (_PACKAGE / "targets").is_dir() else _PACKAGE.parent / "targets"

_NAME_WITH_CLOCK = re.compile(r"(?P<chip>.+?)(?:-(?P<mhz>\d+(?:\.\d+)?)mhz)?")

_Range = tuple[int, int]  # the first address, and the one after the last


@cache
def chips() -> dict[str, Chip]:
    """Return every chip by its name. One that also has RISC-V cores is listed again for those, as CHIP-riscv."""
    return {chip.name: chip for file in sorted(TARGETS.glob("*/chip.toml")) for chip in read_chips(file)}


def chip_named(name: str, clock_hz: int | None = None) -> Core | None:
    """Return a chip's core with its flash, or None if the name is no chip's.

    The clock is `clock_hz`, or else the one in a name such as `stm32f407-48mhz`, or else the chip's top clock.
    """
    parts = _NAME_WITH_CLOCK.fullmatch(name.lower())
    chip = chips().get(parts["chip"]) if parts else None
    if parts is None or chip is None:
        return None
    if clock_hz is None:
        clock_hz = round(float(parts["mhz"]) * 1e6) if parts["mhz"] else chip.top_clock_hz
    if not 0 < clock_hz <= chip.top_clock_hz:
        raise HarnessError(f"{chip.name} runs at up to {chip.top_clock_hz / 1e6:g} MHz, not at {clock_hz / 1e6:g} MHz")
    flash = replace(chip.flash, wait_states=chip.wait_states_at(clock_hz))
    return replace(core_named(chip.core), chip=chip, flash=flash, clock_hz=clock_hz)


def chips_with(core: Core) -> list[str]:
    """Return the names of the chips that have this kind of core, with or without its options."""
    return [name for name, chip in chips().items() if core_named(chip.core).cpu == core.cpu]


def fitted(core: Core, image: "Image") -> Core:
    """Return a chip's core as it runs this image, or raise if the chip cannot hold it. A bare core stays as it is."""
    chip = core.chip
    if chip is None:
        return core
    riscv_variant = chips().get(chip.name + RISCV_SUFFIX)
    if riscv_variant and image.architecture.runs_on(core_named(riscv_variant.core)):
        chip = riscv_variant
        core = replace(core_named(chip.core), chip=chip, flash=core.flash, clock_hz=core.clock_hz)
    image.architecture.check_core(core)
    if reason := _misfit(chip, image):
        raise HarnessError(
            f"{image.path.name} does not fit {chip.name}: {reason}; correct the chip or the linker script"
        )
    return replace(core, ram=chip.ram_regions) if _uses_slow_ram(chip, image) else core


def registers_at_reset(core: Core) -> dict[int, int]:
    """Return the reset values of the registers that set up the flash and the caches, by address, where not 0."""
    values: dict[int, int] = {}
    for field in core.chip.fields if core.chip else ():
        if field.at_reset:
            values[field.address] = values.get(field.address, 0) | field.at_reset << field.bit
    return values


def as_set_up(core: Core, registers: Mapping[int, int]) -> Core:
    """Return the core with the flash that these registers, given by address, have set up.

    While all of them are as at reset, the firmware is taken not to have reached its set-up, and the core is unchanged.
    """
    chip = core.chip
    if chip is None:
        return core
    at_reset = registers_at_reset(core)
    values = {}
    for field in chip.fields:
        register = registers.get(field.address, at_reset.get(field.address, 0))
        values[field] = (register >> field.bit) % (1 << field.width)
    if all(value == field.at_reset for field, value in values.items()):
        return core
    flash = core.flash
    for field, value in values.items():
        if field.setting == "wait_states":
            flash = replace(flash, wait_states=chip.wait_states(value))
        elif not value:
            flash = replace(flash, **{field.setting: field.when_clear})  # type: ignore[arg-type]
    return replace(core, flash=flash)


def suggested(image: "Image") -> list[str]:
    """Return the chips that an image names in its paths and symbols, if they have its core and can hold it."""
    text = image.path.read_bytes().lower()
    return [
        name
        for name, chip in chips().items()
        if image.architecture.suits(core_named(chip.core))
        and any(mark.encode() in text for mark in chip.marks)
        and not _misfit(chip, image)
    ]


def _uses_slow_ram(chip: Chip, image: "Image") -> bool:
    if chip.ram_regions[0].wait_states:  # every address outside the regions, such as a buffer's, counts as there
        return True
    used = _in_ram(image)
    if top := _stack_top(image):  # the heap and the stack may use all that lies between the data and there
        last_data = max((start for start, _ in used if start < top), default=top - 1)
        used.append((last_data, top))
    slow = [region for region in chip.ram_regions if region.wait_states]
    return any(start < region.end and region.start < end for region in slow for start, end in used)


def _misfit(chip: Chip, image: "Image") -> str | None:
    """Say why the chip cannot hold the image, or return None if it can."""
    in_ram = _in_ram(image)
    stored = [(address, address + len(data)) for address, data in image.stored]
    in_flash = [span for span in stored if span not in in_ram]
    if image.vectors is None:  # an image without start-up code was linked for no chip, so only its sizes count
        return _too_large("flash", in_flash, chip.flash_regions) or _too_large("RAM", in_ram, chip.ram_regions)
    regions = (*chip.flash_regions, *chip.ram_regions)
    listed = ", ".join(f"{region.name} at {region.start:#x}..{region.end:#x}" for region in regions)
    for start, end in in_flash + in_ram:
        if not _covers(regions, start, end):
            return f"it uses {start:#x}..{end:#x}, and the chip has {listed}"
    top = _stack_top(image)
    if top and not _covers(chip.ram_regions, top - 1, top):
        return f"its stack starts at {top:#x}, and the chip has {listed}"
    return None


def _too_large(memory: str, used: list[_Range], regions: Sequence[Region]) -> str | None:
    needed = sum(end - start for start, end in used)
    room = sum(region.size for region in regions if not region.is_alias)
    return f"it needs {needed:,} bytes of {memory}, and the chip has {room:,}" if needed > room else None


def _covers(regions: Sequence[Region], start: int, end: int) -> bool:
    """Whether one region, or several that adjoin, hold a range of addresses."""
    for region in sorted(regions, key=lambda each: each.start):
        if start in region:
            start = region.end
    return start >= end


def _in_ram(image: "Image") -> list[_Range]:
    return [(section.address, section.end) for section in image.sections if section.in_ram]


def _stack_top(image: "Image") -> int:
    """Return the first stack pointer, or 0 if the image does not tell it."""
    return image.vectors.stack_top if image.vectors else 0
