"""Which lines come closest to overflowing?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.reference import by_element
from harness.checks.run import run_check
from harness.checks.sample import Sample
from harness.checks.trial import Rule, Ruling, check_model
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Margin, Results

_MOST_GOALS = 128  # output elements whose extremes a search climbs to
_MOST_ROWS = 500
_MOST_INSTRUCTIONS = 10_000_000  # that are traced


class Headroom(list[Margin]):
    """Lines, with the tightest first. It prints as a table."""

    left_out: Sequence[str] = ()  # the lines, as file:line, that wrap or work on 64 bits

    def __repr__(self) -> str:
        rest = [f"not measured, as they wrap or work on 64 bits: {', '.join(self.left_out)}"] * bool(self.left_out)
        return "\n".join([*map(str, self), *rest]) or "no line computes an integer from the input"


def find_headroom(model: Model, *, lines: int = 10, **options: Any) -> Headroom:
    """Search for extreme outputs, and list the `lines` that then have the fewest bits to spare.

    The options are those that every check has. Only a fault fails.
    """
    check_model(model)
    if not (isinstance(lines, int) and lines > 0):
        raise HarnessError(f"lines must be a whole number of at least 1, got {lines!r}")
    rule = _Extremes(model)
    run_check(model, rule, **options)
    return rule.rows.headroom(options.get("stream", False), _MOST_INSTRUCTIONS, lines)


class ExtremeRows:
    """Keeps the rows that drive each output furthest, and a sample of the others."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sample = Sample(model)
        self._stride = -(-sum(spec.size for spec in model.outputs) // _MOST_GOALS)
        self._best: dict[int, tuple[float, Batch]] = {}  # by goal: its height, and the row that reaches it
        self._furthest: tuple[float, Batch] = -np.inf, ()  # the same for all goals, with that row's whole batch

    def heights(self, results: Results) -> Array:
        """How far each row has gone towards each goal."""
        values = by_element(results.outputs, self._stride) if results.outputs else results.counts[None]
        values = np.nan_to_num(values.astype(np.float64))
        return np.vstack([values, -values])

    def add(self, batch: Batch, results: Results) -> None:
        self._sample.add(batch, results, None)
        heights = self.heights(results)
        for goal, row in enumerate(heights.argmax(1).tolist()):
            if goal not in self._best or heights[goal, row] > self._best[goal][0]:
                self._best[goal] = heights[goal, row], tuple(array[row : row + 1].copy() for array in batch)
        if heights.max() > self._furthest[0]:
            self._furthest = heights.max(), batch

    def headroom(self, stream: bool, most_instructions: int, lines: int) -> Headroom:
        """Rows are traced until they have run `most_instructions`, but at least two are."""
        from harness.checks.why import margins
        from harness.checks.why.runs import Unclear

        model = self._model
        if model.rehearsal is None:
            raise HarnessError(f"{model.name} is reached through its own protocol, so it cannot be traced for headroom")
        best = [row for _, row in sorted(self._best.values(), key=lambda each: -each[0])]
        rows = tuple(map(np.concatenate, zip(*best, self._sample.rows(_MOST_ROWS), strict=True)))
        # One row often reaches many goals, and only different rows show what depends on the input.
        firsts = {b"".join(array[row].tobytes() for array in rows): row for row in reversed(range(len(rows[0])))}
        rows = tuple(array[sorted(firsts.values())] for array in rows)
        try:
            with model.rehearsal.traceable() as rehearsal:
                tightest, left_out = margins.measure(
                    rehearsal, self._furthest[1] if stream else rows, stream, most_instructions, lines
                )
        except Unclear as error:
            raise HarnessError(f"cannot measure the headroom of {model.name}: {error}") from None
        headroom = Headroom(tightest)
        headroom.left_out = list(map(str, left_out))
        return headroom


class _Extremes(Rule):
    """It requires nothing, and leads a search to extreme outputs."""

    name = "headroom"
    call = "harness.find_headroom(model"

    def __init__(self, model: Model) -> None:
        self.rows = ExtremeRows(model)

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        if counts:
            self.rows.add(batch, results)

        def goals() -> list[Array]:
            heights = self.rows.heights(results)
            return [heights.max(0), heights]

        return Ruling(results, np.zeros(len(batch[0]), bool), lambda _: ("", []), goals)
