"""The [flash] table, in which `board.toml` and `chip.toml` describe a flash and its caches."""

from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from harness.errors import HarnessError
from harness.firmware.toml_files import Table
from harness.isa.memory import Flash

Cycles = Annotated[int, Meta(ge=0, le=255)]
_Lines = Annotated[int, Meta(ge=0, le=4096)]
_Ways = Annotated[int, Meta(gt=0, le=64)]

_ONLY_WITH_SETS = ("burst_saving", "data_cache_ways", "refill_cycles", "shared_cache")


class FlashTable(Table):
    """The keys that boards and chips share, with their limits. `Flash` has their meanings and defaults."""

    line_bytes: Annotated[int, Meta(gt=0, le=256)] | None = None
    prefetch: bool | None = None
    cache_lines: _Lines | None = None
    data_cache_lines: _Lines | None = None
    cache_ways: _Ways | None = None
    data_cache_ways: _Ways | None = None
    shared_cache: bool | None = None
    refill_cycles: Cycles | None = None
    burst_saving: Cycles | None = None

    def as_flash(self, wait_states: int, where: str) -> Flash:
        """Return the flash that the table describes, or raise if its keys contradict each other."""
        given = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        flash = replace(Flash(**given), wait_states=wait_states)
        if flash.line_bytes < 4 or flash.line_bytes.bit_count() != 1:
            raise HarnessError(f"{where}: line_bytes must be 4, 8, 16 or a higher power of two, got {flash.line_bytes}")
        if flash.cache_ways:
            _check_sets(flash.cache_lines, flash.cache_ways, where)
            _check_sets(flash.data_cache_lines, flash.data_cache_ways, where)
        elif needing_sets := [key for key in _ONLY_WITH_SETS if key in given]:
            raise HarnessError(f"{where}: {needing_sets[0]} describes a cache with sets; give its cache_ways too")
        if flash.shared_cache and flash.data_cache_lines:
            raise HarnessError(f"{where}: a shared cache holds the data too; remove data_cache_lines")
        if flash.burst_saving > flash.wait_states + flash.refill_cycles:
            raise HarnessError(f"{where}: burst_saving is more than a whole miss takes")
        return flash


def _check_sets(lines: int, ways: int, where: str) -> None:
    if lines and (lines % ways or (lines // ways).bit_count() != 1):
        raise HarnessError(f"{where}: {lines} lines in {ways} ways must make a number of sets that is a power of two")
