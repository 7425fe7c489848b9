"""How far the model's counts may lie from a chip's. docs/cycles.md gives the measurements behind these figures."""

from harness.isa.cores import Core
from harness.timing import timing_for

_WITH_ANY_FLASH = 0.11  # the largest error on any flash with wait states that has been measured
_UNMEASURED_CHIP = 0.15


def error_of(core: Core) -> float:
    """Return the error to allow for in the counts of a core and its memory, as a share of the chip's cycles."""
    pipeline_error = timing_for(core).error
    if not (core.flash.is_slow or core.ram):
        return pipeline_error
    if core.chip is None:
        return _WITH_ANY_FLASH
    if core.chip.error is None:
        return _UNMEASURED_CHIP
    return max(core.chip.error, pipeline_error)
