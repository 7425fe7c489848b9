"""Turn a budget in seconds into one in cycles.

Such a budget is a claim about a chip at a clock. It is refused where the counts cannot back it, which is mostly where
the flash would need wait states that were not counted.
"""

from fractions import Fraction
from typing import NamedTuple

from harness.errors import HarnessError
from harness.firmware.chips import chips, chips_with
from harness.isa.cores import Core
from harness.target.device import Device
from harness.target.target import Target
from harness.timing.accuracy import error_of

_INSTANT_FLASH_HZ = 24e6  # most microcontrollers' flash needs wait states above this


class Deadline(NamedTuple):
    """A budget in seconds, as cycles of a clock."""

    clock_hz: float
    cycles: int  # a prediction that takes more is late
    margin: float  # the share of those that must be left over
    is_own_margin: bool  # whether the test has given it; otherwise it is the cycle model's error

    @property
    def sure_cycles(self) -> int:
        """The most cycles that a prediction may take and still leave the margin."""
        return int(self.cycles * (1 - Fraction(str(self.margin))))


def deadline_on(
    device: Device, seconds: float, clock_hz: float | None, margin: float | None, wait_states: int | None
) -> Deadline:
    """Return the deadline that these arguments of `assert_budget` set on a device, or raise if it cannot be judged."""
    core = None  # whose cycle model gives the counts
    counted_at_hz = None  # the clock of a board that counts
    if isinstance(device, Target):
        core = device.modelled
        counted_at_hz = None if core else device.counted_at_hz
    if wait_states not in (None, 0):
        raise HarnessError(f"wait_states can only state that there are none, got {wait_states!r}; name a chip instead")
    if margin is not None and margin >= 1:
        raise HarnessError(f"margin is the share of the time to leave over, such as 0.05; got {margin!r}")
    if clock_hz is None and core and core.chip:
        clock_hz = core.clock_hz
    if clock_hz is None:
        raise HarnessError("a budget in seconds needs the core's clock; pass clock_hz=, such as 48e6, or name a chip")
    if core and core.chip:
        _check_chip(core, clock_hz)
    elif core and clock_hz > max(_INSTANT_FLASH_HZ, core.clock_hz or 0) and (wait_states is None or core.may_wait):
        raise _unknown_memory(core, clock_hz)
    elif counted_at_hz and clock_hz > max(_INSTANT_FLASH_HZ, counted_at_hz) and wait_states is None:
        raise HarnessError(
            f"{device.name} counts cycles at {counted_at_hz / 1e6:g} MHz, and its flash may be slower at "
            f"{clock_hz / 1e6:g} MHz; run the board at that clock, or pass wait_states=0 if its memory keeps up"
        )
    cycles = int(Fraction(str(seconds)) * Fraction(str(clock_hz)))  # in decimal, or 0.29 s at 100 Hz would come to 28
    if margin is not None:
        return Deadline(clock_hz, cycles, margin, is_own_margin=True)
    return Deadline(clock_hz, cycles, error_of(core) if core else 0, is_own_margin=False)


def _check_chip(core: Core, clock_hz: float) -> None:
    """Refuse a clock that the chip cannot reach, or at which its flash needs more wait states than are counted."""
    chip = core.chip
    assert chip is not None
    asked = f"{clock_hz / 1e6:g} MHz"
    if clock_hz > chip.top_clock_hz:
        raise HarnessError(
            f"{chip.name} runs at up to {chip.top_clock_hz / 1e6:g} MHz, not at {asked}; correct clock_hz"
        )
    needed = chip.wait_states_at(clock_hz)
    if core.flash.wait_states >= needed:
        return
    if core.flash.wait_states == chip.wait_states_at(core.clock_hz or clock_hz):
        advice = f'name the chip as "{chip.name}-{clock_hz / 1e6:g}mhz"'
    else:
        advice = "the firmware has set those, so run its clock set-up first, with boot= or run_to, or correct clock_hz"
    raise HarnessError(
        f"at {asked} the flash of {chip.name} needs {needed} wait states, "
        f"but cycles are counted with {core.flash.wait_states}; {advice}"
    )


def _unknown_memory(core: Core, clock_hz: float) -> HarnessError:
    """Return the error for a clock at which nothing says how long the memory takes."""
    asked = f"{clock_hz / 1e6:g} MHz"
    if core.clock_hz:
        return HarnessError(
            f"the board's flash is described for {core.clock_hz / 1e6:g} MHz, and may be slower at {asked}; "
            "correct clock_hz, or describe the flash at that clock in board.toml"
        )
    return HarnessError(
        f"at {asked} most chips wait for their flash, which can add a third to the cycles of a bare {core.cpu}, so a "
        "budget in seconds needs to know the memory. Do one of these:\n"
        f"  name the chip, with core= or --mcu-target: {', '.join(chips_with(core) or chips())}\n"
        "  describe another chip's flash in the [flash] table of a board.toml\n"
        "  pass wait_states=0 to assert_budget, if code and data lie in memory that has none at this clock"
    )
