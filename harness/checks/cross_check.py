"""The check that the emulator and a board compute the same, which also measures the error of the modelled cycles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.checks.formatting import show
from harness.checks.rerun import rows_with_other_bits
from harness.checks.rule import Explanation, Rule, Ruling
from harness.checks.run import run_check
from harness.errors import HarnessError
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results


@dataclass(repr=False)
class CountComparison:
    """How far the emulator's counts are from a board's. An error is their difference, as a share of the board's."""

    inputs_tried: int
    unit: str  # "cycles", or "instructions" where the board counts those
    mean_error: float  # whatever its sign
    worst_error: float  # positive if the emulator counts too many
    source: str  # the board, and where its cycles come from

    def __repr__(self) -> str:
        return (
            f"equal outputs on {self.inputs_tried:,} inputs; the emulator's {self.unit} are off by "
            f"{self.mean_error:.2%} on average and {self.worst_error:+.2%} at worst, against {self.source}"
        )


def cross_check(emulated: Model, on_board: Model, *, stream: bool = False, **options: Any) -> CountComparison:
    """Require the same raw outputs from both models. The options are those that every check has."""
    if not (isinstance(emulated, Model) and isinstance(on_board, Model) and Capability.PROFILES in emulated.target.has):
        raise HarnessError("cross_check takes a model in the emulator, then the same model on a board")
    if repr([emulated.inputs, emulated.outputs]) != repr([on_board.inputs, on_board.outputs]) or not emulated.outputs:
        raise HarnessError("the two models need the same Inputs, and the same Outputs or a return value")
    unit = on_board.target.unit
    if unit is None:
        raise HarnessError(f"{on_board.target.name} counts nothing; compare its outputs with assert_agrees")
    rule = _SameOutputs(emulated, on_board, unit, stream)
    tried = run_check(on_board, rule, stream=stream, **options).inputs_tried
    source = f"{on_board.target.name}, whose cycles are {on_board.target.cycle_source}"
    return CountComparison(tried, unit, rule.total_error / tried, rule.worst_error, source)


@dataclass
class _SameOutputs(Rule):
    """Requires equal bytes from both targets, and adds up how far their counts differ."""

    emulated: Model
    on_board: Model
    unit: str
    stream: bool
    total_error: float = 0
    worst_error: float = 0
    name: str = "cross-check"
    call: str = "harness.cross_check(emulated, on_board"

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        emulated = self.emulated.stream(*batch) if self.stream else self.emulated.run(*batch)
        differs = np.any(list(map(rows_with_other_bits, emulated.outputs, results.outputs)), axis=0)
        errors = getattr(emulated, self.unit) / results.counts - 1
        if counts:
            self.total_error += float(abs(errors).sum())
            self.worst_error = max(self.worst_error, float(errors.min()), float(errors.max()), key=abs)

        def explain(row: int) -> Explanation:
            lines = [
                (label, "; ".join(show(output[row]) for output in side.outputs))
                for label, side in (("emulator", emulated), ("board", results))
            ]
            return f"{self.on_board.name} gives other outputs than on {self.emulated.target.name}", lines

        return Ruling(results, differs, explain, lambda: [abs(errors)])
