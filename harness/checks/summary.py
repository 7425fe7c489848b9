"""The figures that a check returns when it passes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from harness.target.results import Tally


@dataclass(repr=False)
class Summary(Tally):
    """What a check that passed has seen: the cycles and memory of its rows, and how they compared with a reference."""

    cycle_source: str = ""
    worst_input: Any = None  # where the error was largest
    slowest_input: Any = None
    changed_decisions: int | None = None  # None unless a decision was compared
    classes_reached: Counter[Any] = field(default_factory=Counter)  # the firmware's decisions, with their counts
    covered_all: bool = False  # every possible input was tried
    seed: int | None = None  # None if nothing was drawn
    inputs_skipped: int = 0  # by `where=`

    def __repr__(self) -> str:
        inputs = f"{self.inputs_tried:,} inputs"
        if self.covered_all:
            inputs = f"all {inputs}"
        if self.inputs_skipped:
            inputs += f" that meet where= ({self.inputs_skipped:,} did not)"
        parts = [inputs]
        if self.worst_error is not None:
            parts.append(f"worst error {self.worst_error:.4g}")
        if self.changed_decisions is not None:
            parts.append(f"{self.changed_decisions:,} changed decisions")
        if self.classes_reached:
            parts.append(f"classes reached {sorted(self.classes_reached)}")
        if self.histogram and self.unit:
            least, _, most = self.spread()
            source = f" ({self.cycle_source})" if self.unit == "cycles" else ""
            parts.append(f"{least:,} to {most:,} {self.unit}{source}")
            parts.append(f"{self.stack_bytes:,} bytes of stack")
        if self.seed is not None:
            parts.append(f"seed {self.seed}")
        return ", ".join(parts)
