"""What checks and reports know of the place where a model runs, even if there is no image of its firmware."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from harness.calling.layers import Tap
from harness.errors import HarnessError
from harness.target.capability import Capability
from harness.target.profile import Profile
from harness.target.results import LayerResults, Tally


@dataclass(frozen=True)
class Costs:
    """What a target's work takes, in nominal seconds, by which checks decide how many rows to run.

    They are constants and never measured, so that one seed gives the same search on any machine.
    """

    per_cycle: float = 2.5e-9
    per_byte: float = 0  # of inputs and outputs, on a line
    per_run: float = 0  # of one batch: the round trip


class Device:
    """What checks and reports know of the place where a model runs."""

    def __init__(self, firmware: str, name: str, cycle_source: str, has: set[Capability], costs: Costs) -> None:
        self.firmware = firmware  # the image's name
        self.name = name  # as --mcu-target spells it
        self.cycle_source = cycle_source
        self.has = frozenset(has)
        self.unit = next((unit.value for unit in (Capability.CYCLES, Capability.INSTRUCTIONS) if unit in has), None)
        self.costs = costs
        self.searching = False  # while it is set, one host core runs all rows and fills in `Results.new_branches`
        self.tallies: dict[str, Tally] = {}  # by function

    def tally(self, function: str) -> Tally:
        """Return the running totals of a function, which pytest's closing table shows."""
        if function not in self.tallies:
            self.tallies[function] = Tally(unit=self.unit, guesses={*self.guesses()})
        return self.tallies[function]

    def guesses(self) -> list[str]:
        """What start-up has had to guess about the chip, as lines of text."""
        return []

    def forget_branches(self) -> None:
        """Count every branch as new again. A target that cannot see branches has nothing to do."""

    def branch_constants(self) -> set[int]:
        """The numbers in the code that has run since `forget_branches`, which inputs may be compared with."""
        return set()

    def profile(self) -> AbstractContextManager[Profile]:
        """Find where the cycles go of all that runs inside the with block."""
        raise self.needs_emulator("profile")

    def tapping(self, taps: Sequence[Tap], layers: Sequence[LayerResults]) -> AbstractContextManager[None]:
        """Record each layer's counts and outputs in `layers`, for the one batch that runs inside the with block."""
        raise self.needs_emulator("layers=True")

    def needs_emulator(self, method: str) -> HarnessError:
        """The error for a feature that this target lacks."""
        return HarnessError(f"{method} needs the emulator, not {self.name}; mark the test mcu_needs('emulator')")

    def __str__(self) -> str:
        return f"{self.firmware} on {self.name}"

    def __repr__(self) -> str:
        return f"<{self}>"
