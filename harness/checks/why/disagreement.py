"""Say why firmware disagrees with its reference on an input.

This module chooses which boundaries between passing and failing inputs to look at, and `boundary` examines each.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import Trial
from harness.checks.why import neighbours, reaches, wording
from harness.checks.why.boundary import MOST_TRACED, Boundary, have_equal_bits
from harness.checks.why.findings import Cause, Unclear
from harness.checks.why.neighbours import Judge, TriedInput
from harness.checks.why.tracer import Tracer
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

_MOST_INSTRUCTIONS = 1_000_000_000  # once so many have run, no further boundary is sought
_FEWEST_PASSING_ROWS = 4


def explain(trial: Trial, rehearsal: Rehearsal, case: Batch, outputs: list[Array], layer: int | None) -> list[str]:
    """Return the lines that explain why a case gives `outputs`, as it did on the check's own target.

    With `layer`, the index of the first wrong one of the model's `layer_outputs`, only that layer is looked at.
    """
    judge = Judge(trial, rehearsal, layer)
    reported = judge.try_one(case)
    if not (reported and reported.fails and all(map(have_equal_bits, reported.ruling.results.outputs, outputs))):
        raise Unclear("the emulator does not give the same wrong output")
    tracer = Tracer(rehearsal, trial.stream)
    if layer is not None:
        tracer.keep_to_layer(trial.model.layers, layer)
    inquiry = _Inquiry(judge, tracer, reported)
    try:
        return inquiry.by_neighbours()
    except neighbours.NoAnswer:
        if not trial.stream and layer is None and (lines := inquiry.by_own_rows()):
            return lines
        raise


class _Inquiry:
    """The search for the cause of one reported failure."""

    def __init__(self, judge: Judge, tracer: Tracer, reported: TriedInput) -> None:
        self._judge = judge
        self._tracer = tracer
        self._reported = reported

    def by_neighbours(self) -> list[str]:
        """Explain the failure by a jump, or else by a limit, or else by how the error creeps."""
        origins = neighbours.passing_inputs(self._judge, self._reported.case)
        origin = next(origins, None)
        if origin is None:
            raise Unclear("no input that passes was found to compare this one with; check the scales and the reference")
        boundary = self._between(self._reported, origin)
        if jump := boundary.jump():
            if jump.cause in (Cause.BRANCH, Cause.CHOICE):  # it may only lead to the code that overflows
                for other in self._behind_the_branch(boundary):
                    with contextlib.suppress(Unclear):
                        overflow = other.jump() if other.is_large else None
                        if overflow and overflow.is_sure:
                            return other.describe(overflow)
            return boundary.describe(jump)
        if boundary.error_grows:
            if limit := boundary.limit():
                return boundary.describe(limit)
            for other in self._other_boundaries(boundary, [origin, *itertools.islice(origins, 1)]):
                if other.is_large and (jump := other.jump()):
                    return other.describe(jump)
        return [boundary.describe_creep()]

    def by_own_rows(self) -> list[str]:
        """Explain the failure by an overflow that no passing row has. Without neighbours, nothing else can be seen."""
        passing = neighbours.passing_rows(self._judge, max(2 * self._judge.at_once, _FEWEST_PASSING_ROWS))
        if not passing:
            return []
        failing_run = self._tracer.run(self._reported.case, self._reported.instructions())
        counts = np.concatenate([tried.instructions() for tried in passing])
        passing_run = self._tracer.run(neighbours.joined([tried.case for tried in passing]), counts)
        clue = reaches.first_lone_overflow(failing_run, passing_run)
        return wording.describe(failing_run, clue, f"none of {len(passing)} passing rows has that") if clue else []

    def _between(self, failing: TriedInput, passing: TriedInput) -> Boundary:
        failing, passing = neighbours.find(self._judge, failing, passing)
        return Boundary(self._judge, self._tracer, failing, passing, self._reported.case)

    def _behind_the_branch(self, boundary: Boundary) -> Iterator[Boundary]:
        """Yield boundaries that stay on the failing side of a branch, or pass over a single value that it tests for."""
        judge = self._judge
        if judge.trial.stream or self._tracer.instructions > MOST_TRACED // 3:
            return
        # The element that decides the branch keeps its failing value, and all others become simple.
        case = boundary.failing.case
        parts = zip(case, boundary.passing.case, judge.simplest(case), strict=True)
        held = judge.try_one(tuple(np.where(failing != passing, failing, simple) for failing, passing, simple in parts))
        if held and not held.fails:
            yield self._between(boundary.failing, held)
        if boundary.beyond and boundary.beyond[0].fails:
            yield Boundary(judge, self._tracer, boundary.beyond[0], boundary.passing, self._reported.case)

    def _other_boundaries(self, first: Boundary, origins: list[TriedInput]) -> Iterator[Boundary]:
        """Yield further boundaries, at which an error that only creeps at the first may jump. `origins` pass."""
        judge = self._judge
        ends = [(self._worst(), origins[0])]
        ends += [(first.failing, tried) for tried in first.beyond if not tried.fails][:1]
        ends += [(self._reported, origin) for origin in origins[1:]]
        for failing, passing in ends:
            if judge.instructions > _MOST_INSTRUCTIONS:
                return
            # On the way to the worst input, the boundary is where the error reaches half of its worst.
            errors = failing.ruling.errors
            judge.threshold = errors[failing.row] / 2 if errors is not None and passing is origins[0] else None
            yield self._between(failing, passing)

    def _worst(self) -> TriedInput:
        """Return the input with the largest error that the check has seen, if it can stand in for the reported one."""
        case = self._judge.trial.worst_case
        worst = self._judge.try_one(case) if case else None
        if worst and worst.fails and len(worst.case[0]) == len(self._reported.case[0]):
            return worst
        return self._reported
