"""The format of `chip.toml`. The records in `harness.isa.memory` say what each key means."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from harness.errors import HarnessError
from harness.firmware.flash_table import Cycles, FlashTable
from harness.firmware.toml_files import Count, Positive, Table, load_toml
from harness.isa.cores import CORES
from harness.isa.memory import Chip, Flash, Region, RegisterField

RISCV_SUFFIX = "-riscv"

_NOT_EMPTY = Meta(min_length=1)
_Megahertz = Annotated[float, Meta(gt=0)]


class _Region(Table):
    """An item of `flash_regions` or `ram_regions`."""

    name: str
    start: Count
    size: Positive
    wait_states: Cycles = 0
    is_alias: bool = False


class _RegisterField(Table):
    """An item of `fields`."""

    setting: Literal["wait_states", "prefetch", "cache_lines", "data_cache_lines", "cache_ways"]
    address: Count
    bit: Annotated[int, Meta(ge=0, le=31)]
    width: Positive = 1
    at_reset: Count = 0
    when_clear: Count = 0


class _ChipFile(Table):
    """The keys of `chip.toml`. Each latency follows the highest clock, in MHz, for which it is enough."""

    core: str
    latencies: Annotated[tuple[tuple[_Megahertz, Cycles], ...], _NOT_EMPTY]
    flash: FlashTable
    flash_regions: Annotated[tuple[_Region, ...], _NOT_EMPTY]
    ram_regions: Annotated[tuple[_Region, ...], _NOT_EMPTY]
    marks: tuple[str, ...]
    unconfirmed: tuple[str, ...]
    fields: tuple[_RegisterField, ...] = ()
    riscv_core: str | None = None  # of a chip that has cores of both architectures
    flash_clock_divider: Positive = 1
    caches_ram: bool = False
    error: Annotated[float, Meta(ge=0, le=1)] | None = None


def read_chips(file: Path) -> list[Chip]:
    """Return the chip that a file describes, which is named after its folder, and its RISC-V variant if it has one."""
    table = load_toml(file, _ChipFile)
    for core in filter(None, (table.core, table.riscv_core)):
        if core not in CORES:
            raise HarnessError(f"{file}: there is no core named {core!r}; choose one of {', '.join(CORES)}")
    if list(table.latencies) != sorted(table.latencies):
        raise HarnessError(f"{file}: the latencies are out of order; list them by rising clock")
    latencies = tuple((round(mhz * 1e6), latency) for mhz, latency in table.latencies)
    chip = Chip(
        name=file.parent.name.lower(),
        core=table.core,
        top_clock_hz=latencies[-1][0],
        latencies=latencies,
        flash=Flash(),
        flash_regions=tuple(Region(**asdict(region)) for region in table.flash_regions),
        ram_regions=tuple(Region(**asdict(region)) for region in table.ram_regions),
        fields=tuple(RegisterField(**asdict(field)) for field in table.fields),
        flash_clock_divider=table.flash_clock_divider,
        caches_ram=table.caches_ram,
        error=table.error,
        marks=tuple(mark.lower() for mark in table.marks),
        unconfirmed=table.unconfirmed,
    )
    # The table is checked at the top clock. The wait states are filled in when a test names its clock.
    flash = table.flash.as_flash(chip.wait_states_at(chip.top_clock_hz), f"[flash] in {file}")
    chip = replace(chip, flash=replace(flash, wait_states=0))
    if table.riscv_core is None:
        return [chip]
    return [chip, replace(chip, name=chip.name + RISCV_SUFFIX, core=table.riscv_core)]
