"""Find the lines of source that come closest to overflowing.

A search drives the outputs to their extremes, and `why.margins` then traces the rows that went furthest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.arguments import require_model, require_whole_number
from harness.checks.reference import by_element
from harness.checks.rule import Rule, Ruling
from harness.checks.run import run_check
from harness.checks.sample import Sample
from harness.checks.why.findings import Unclear
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Margin, Results

_MOST_SAMPLED_ROWS = 500  # that are traced after the extreme ones
_MOST_INSTRUCTIONS = 10_000_000  # that are traced in all


class Headroom(list[Margin]):
    """The lines that have the fewest bits to spare, the tightest first. It prints as a table."""

    left_out: Sequence[str] = ()  # the lines, as file:line, that wrap or work on 64 bits

    def __repr__(self) -> str:
        lines = [str(margin) for margin in self]
        if self.left_out:
            lines.append(f"not measured, as they wrap or work on 64 bits: {', '.join(self.left_out)}")
        return "\n".join(lines) or "no line computes an integer from the input"


def find_headroom(model: Model, *, lines: int = 10, **options: Any) -> Headroom:
    """Search for extreme outputs, and list the `lines` that then have the fewest bits to spare.

    The options are those that every check has. Only a fault fails.
    """
    require_model(model)
    require_whole_number("lines", lines, 1)
    rule = _Extremes(model)
    run_check(model, rule, **options)
    return rule.rows.headroom(options.get("stream", False), _MOST_INSTRUCTIONS, lines)


class _Record(NamedTuple):
    """The greatest height of a goal so far, and the rows that reached it."""

    height: float
    rows: Batch


class ExtremeRows:
    """Keeps the rows that drive each element of the outputs highest and lowest, and a sample of the others."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sample = Sample(model)
        self._records: dict[int, _Record] = {}  # by goal, each with one row
        self._furthest = _Record(-np.inf, ())  # over all goals, with the whole batch, which a stream needs

    def add(self, batch: Batch, results: Results) -> None:
        self._sample.add(batch, results, None)
        heights = _heights(results)
        for goal, row in enumerate(heights.argmax(1).tolist()):
            if goal not in self._records or heights[goal, row] > self._records[goal].height:
                self._records[goal] = _Record(heights[goal, row], tuple(array[row : row + 1].copy() for array in batch))
        if heights.max() > self._furthest.height:
            self._furthest = _Record(heights.max(), batch)

    def headroom(self, stream: bool, most_instructions: int, lines: int) -> Headroom:
        """Trace the kept rows until they have run `most_instructions`, but at least two, and return their headroom."""
        from harness.checks.why import margins  # a run that asks for no headroom need not load the tracer

        model = self._model
        if model.rehearsal is None:
            raise HarnessError(f"{model.name} is reached through its own protocol, so it cannot be traced for headroom")
        rows = self._furthest.rows if stream else self._distinct_rows()
        try:
            with model.rehearsal.traceable() as rehearsal:
                tightest, left_out = margins.measure(rehearsal, rows, stream, most_instructions, lines)
        except Unclear as error:
            raise HarnessError(f"cannot measure the headroom of {model.name}: {error}") from None
        headroom = Headroom(tightest)
        headroom.left_out = list(map(str, left_out))
        return headroom

    def _distinct_rows(self) -> Batch:
        """Return the kept rows, the most extreme first.

        One row often reaches many goals. Its repeats are left out, as only different rows show what depends on the
        input.
        """
        extreme = [record.rows for record in sorted(self._records.values(), key=lambda record: -record.height)]
        rows = tuple(map(np.concatenate, zip(*extreme, self._sample.rows(_MOST_SAMPLED_ROWS), strict=True)))
        first_with: dict[bytes, int] = {}
        for row in range(len(rows[0])):
            first_with.setdefault(b"".join(array[row].tobytes() for array in rows), row)
        return tuple(array[list(first_with.values())] for array in rows)


def _heights(results: Results) -> Array:
    """Return the goals of a batch: each element of the outputs, or else the cycles, and then their negatives."""
    values = by_element(results.outputs) if results.outputs else results.counts[None]
    values = np.nan_to_num(values.astype(np.float64))
    return np.vstack([values, -values])


class _Extremes(Rule):
    """Fails no row, and leads a search to extreme outputs."""

    name = "headroom"
    call = "harness.find_headroom(model"

    def __init__(self, model: Model) -> None:
        self.rows = ExtremeRows(model)

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        if counts:
            self.rows.add(batch, results)

        def goals() -> list[Array]:
            heights = _heights(results)
            return [heights.max(0), heights]

        return Ruling(results, failed=np.zeros(len(batch[0]), bool), own_goals=goals)
