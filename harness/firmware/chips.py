"""Chips: read from their folders, fitted to an image, and set up as its firmware sets them."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError
from harness.isa.cores import Core, core_named
from harness.isa.memory import Chip, Flash, Region, RegisterField

if TYPE_CHECKING:
    from harness.firmware.image import Image

_PACKAGE = Path(__file__).parents[1]
TARGETS = _PACKAGE / "targets" if (_PACKAGE / "targets").is_dir() else _PACKAGE.parent / "targets"  # wheel, checkout

_NAME_WITH_CLOCK = re.compile(r"(.+?)(?:-(\d+(?:\.\d+)?)mhz)?")
_RISCV_SUFFIX = "-riscv"


@cache
def chips() -> dict[str, Chip]:
    """By name. A chip with cores of two architectures has a second name for its RISC-V."""
    found = {}
    for file in sorted(TARGETS.glob("*/chip.toml")):
        table = tomllib.loads(file.read_text("utf-8"))
        riscv_core = table.pop("riscv_core", None)
        latencies = tuple((int(mhz * 1e6), latency) for mhz, latency in table.pop("latencies"))
        chip = found[file.parent.name] = Chip(
            name=file.parent.name,
            top_clock_hz=latencies[-1][0],
            latencies=latencies,
            flash=Flash(**table.pop("flash")),
            flash_regions=tuple(Region(**region) for region in table.pop("flash_regions")),
            ram_regions=tuple(Region(**region) for region in table.pop("ram_regions")),
            fields=tuple(RegisterField(**field) for field in table.pop("fields", ())),
            marks=tuple(table.pop("marks")),
            unconfirmed=tuple(table.pop("unconfirmed")),
            **table,
        )
        if riscv_core:
            found[chip.name + _RISCV_SUFFIX] = replace(chip, name=chip.name + _RISCV_SUFFIX, core=riscv_core)
    return found


def chip_named(name: str, clock_hz: int | None = None) -> Core | None:
    """The core of CHIP at `clock_hz` or else its top clock, or of CHIP-48mhz at that one. None if it is no chip."""
    named = _NAME_WITH_CLOCK.fullmatch(name.lower())
    if not named or not (chip := chips().get(named[1])):
        return None
    clock_hz = clock_hz or (round(float(named[2]) * 1e6) if named[2] else chip.top_clock_hz)
    if not 0 < clock_hz <= chip.top_clock_hz:
        raise HarnessError(f"{chip.name} runs at up to {chip.top_clock_hz / 1e6:g} MHz, not at {clock_hz / 1e6:g} MHz")
    flash = replace(chip.flash, wait_states=chip.wait_states_at(clock_hz))
    return replace(core_named(chip.core), chip=chip, flash=flash, clock_hz=clock_hz)


def chips_with(core: Core) -> list[str]:
    return [name for name, chip in chips().items() if core_named(chip.core).cpu == core.cpu]


def fitted(core: Core, image: "Image") -> Core:
    """The chip's core as it runs this image, which is refused if the chip cannot hold it."""
    if (chip := core.chip) is None:
        return core
    if image.architecture.is_riscv and (riscv := chips().get(chip.name + _RISCV_SUFFIX)):
        chip = riscv
        core = replace(core_named(chip.core), chip=chip, flash=core.flash, clock_hz=core.clock_hz)
    image.architecture.check_core(core)
    if reason := _misfit(chip, image):
        raise HarnessError(
            f"{image.path.name} does not fit {chip.name}: {reason}; correct the chip or the linker script"
        )
    used = _in_ram(image)
    if top := _stack_top(image):  # the heap and the stack may use all that lies between
        used.append((max((start for start, _ in used if start < top), default=top - 1), top))
    slow = [region for region in chip.ram_regions if region.wait_states]
    uses_slow = any(start < region.end and region.start < end for region in slow for start, end in used)
    return replace(core, ram=chip.ram_regions) if uses_slow or chip.ram_regions[0].wait_states else core


def registers_at_reset(core: Core) -> dict[int, int]:
    """By address, the registers of the flash controller and the caches, where we follow bits that start as 1."""
    values: dict[int, int] = {}
    for field in core.chip.fields if core.chip else ():
        if field.at_reset:
            values[field.address] = values.get(field.address, 0) | field.at_reset << field.bit
    return values


def as_set_up(core: Core, registers: Mapping[int, int]) -> Core:
    """The core with the flash that these registers, given by address, have set up.

    While all are as at reset, the firmware has not come to that yet, and the core stays as it is.
    """
    chip = core.chip
    if chip is None:
        return core
    at_reset = registers_at_reset(core)
    values = {
        field: registers.get(field.address, at_reset.get(field.address, 0)) >> field.bit & (1 << field.width) - 1
        for field in chip.fields
    }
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
    """The chips that an image names in its paths and symbols, and that can hold it."""
    text = image.path.read_bytes().lower()
    family = image.architecture.family()
    return [
        name
        for name, chip in chips().items()
        if (core := core_named(chip.core)).is_riscv == image.architecture.is_riscv
        and (core.is_riscv or core.cpu.removesuffix("plus") == str(family).removesuffix("plus"))
        and any(mark.encode() in text for mark in chip.marks)
        and not _misfit(chip, image)
    ]


def _misfit(chip: Chip, image: "Image") -> str | None:
    """Why the chip cannot hold the image. One without start-up code was linked for no chip, so only its sizes count."""
    in_ram = _in_ram(image)
    stored = [span for address, data in image.stored if (span := (address, address + len(data))) not in in_ram]
    if image.vectors is None:
        for kind, spans, regions in (("flash", stored, chip.flash_regions), ("RAM", in_ram, chip.ram_regions)):
            room = sum(region.size for region in regions if not region.is_alias)
            if (needed := sum(end - start for start, end in spans)) > room:
                return f"it needs {needed:,} bytes of {kind}, and the chip has {room:,}"
        return None
    regions = (*chip.flash_regions, *chip.ram_regions)
    listed = ", ".join(f"{region.name} at {region.start:#x}..{region.end:#x}" for region in regions)
    for start, end in stored + in_ram:
        if not _holds(regions, start, end):
            return f"it uses {start:#x}..{end:#x}, and the chip has {listed}"
    if (top := _stack_top(image)) and not _holds(chip.ram_regions, top - 1, top):
        return f"its stack starts at {top:#x}, and the chip has {listed}"
    return None


def _holds(regions: Sequence[Region], start: int, end: int) -> bool:
    for region in sorted(regions, key=lambda each: each.start):
        start = region.end if start in region else start
    return start >= end


def _in_ram(image: "Image") -> list[tuple[int, int]]:
    return [(section.address, section.end) for section in image.sections if section.in_ram]


def _stack_top(image: "Image") -> int:
    return image.vectors[0] if image.vectors else 0
