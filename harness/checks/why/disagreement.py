"""Say why firmware disagrees with its reference on an input."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.failure import digits_apart
from harness.checks.trial import Trial
from harness.checks.why import limits, margins, neighbours, wording
from harness.checks.why.findings import OVERFLOWS, Cause, Explanation
from harness.checks.why.formulas import OperationKind
from harness.checks.why.neighbours import Judge, TriedInput
from harness.checks.why.places import place_of
from harness.checks.why.replay import Tracer
from harness.checks.why.runs import Alignment, TracedRun, Unclear
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

_SMALL_STEP = 2  # of an integer output; rounding moves one by no more
_SMALL_RATIO = 1e-4  # the same for a float, as a share of its value
_GROWTH = 4  # an error that gets so many times larger on other inputs is not just noise
_MOST_INSTRUCTIONS, _MOST_TRACED = 1_000_000_000, 30_000_000  # after so many, no further attempt is begun
_LONG_WAY = 60  # instructions; over more, a jump may have been spread too thin to follow
_BACK = [2.0**power for power in range(0, 33)]


class _Element(NamedTuple):
    output: int
    element: int


def explain(trial: Trial, rehearsal: Rehearsal, case: Batch, outputs: list[Array], layer: int | None) -> list[str]:
    """`outputs` are those that the check's own target gave.

    With `layer`, the number of the first wrong one of the model's `layer_outputs`, only that is looked at.
    """
    judge = Judge(trial, rehearsal, layer)
    reported = judge.point(case)
    if not (reported and reported.fails and all(map(_are_equal, reported.verdict.results.outputs, outputs))):
        raise Unclear("the emulator does not give the same wrong output")
    replay = Tracer(rehearsal, trial.stream)
    if layer is not None:
        replay.keep_to_layer(trial.model.layers, layer)
    try:
        return _by_neighbours(judge, replay, reported)
    except neighbours.NoAnswer:
        if trial.stream or layer is not None or not (lines := _by_own_rows(judge, replay, reported)):
            raise
        return lines


def _by_own_rows(judge: Judge, replay: Tracer, reported: TriedInput) -> list[str]:
    """Without neighbours, all that can be seen is an overflow that no passing row has."""
    passing = neighbours.passing_rows(judge, max(2 * judge.width, 4))
    if not passing:
        return []
    run = replay.run(reported.case, reported.instructions())
    rows = tuple(map(np.concatenate, zip(*(point.case for point in passing), strict=True)))
    lone = margins.first_lone_overflow(
        run, replay.run(rows, np.concatenate([point.instructions() for point in passing]))
    )
    return wording.describe(run, lone, f"none of {len(passing)} passing rows has that") if lone else []


def _by_neighbours(judge: Judge, replay: Tracer, reported: TriedInput) -> list[str]:
    case = reported.case
    origins = neighbours.passing_inputs(judge, case)
    if (origin := next(origins, None)) is None:
        raise Unclear("no input that passes was found to compare this one with; check the scales and the reference")
    pair = _Pair(judge, replay, *neighbours.find(judge, reported, origin), case)
    if jump := pair.jump():
        if jump.cause in (Cause.BRANCH, Cause.CHOICE):  # it may only lead to the code that overflows
            for other in pair.behind_the_branch(reported):
                with contextlib.suppress(Unclear):
                    if other.is_large and (overflow := other.jump()) and overflow.is_sure:
                        return other.describe(overflow)
        return pair.describe(jump)
    if pair.grows:
        if limit := pair.limit():
            return pair.describe(limit)
        for other in _other_edges(judge, replay, pair, reported, [origin, *itertools.islice(origins, 1)]):
            if other.is_large and (jump := other.jump()):
                return other.describe(jump)
    return [pair.creep()]


def _other_edges(
    judge: Judge, replay: Tracer, first: "_Pair", reported: TriedInput, origins: list[TriedInput]
) -> Iterator["_Pair"]:
    """The error creeps at one edge of the failing inputs, and is far worse elsewhere. It may jump at another edge."""
    worst = judge.point(judge.trial.worst_case) if judge.trial.worst_case else None
    worst = worst if worst and worst.fails and len(worst.case[0]) == len(reported.case[0]) else reported
    beyond = [point for point in first.beyond if not point.fails]
    ends = [(first.failing, point) for point in beyond[:1]] + [(reported, origin) for origin in origins[1:]]
    for failing, passing in [(worst, origins[0]), *ends]:
        if judge.instructions > _MOST_INSTRUCTIONS:
            return
        errors = failing.verdict.errors
        judge.threshold = errors[failing.row] / 2 if errors is not None and passing is origins[0] else None
        yield _Pair(judge, replay, *neighbours.find(judge, failing, passing), reported.case)


class _Pair:
    """Two neighbouring inputs, and the element of an output that is most wrong in the failing one."""

    def __init__(self, judge: Judge, replay: Tracer, failing: TriedInput, passing: TriedInput, reported: Batch) -> None:
        self._judge = judge
        self._replay = replay
        self.failing = failing
        self._passing = passing
        self._passes = wording.still_passes(failing.case, passing.case, reported, judge.trial.stream)
        if judge.threshold is not None:
            self._passes = "that is on the way to the worst input seen"
        assert failing.verdict.culprit is not None
        self._element = _Element(*failing.verdict.culprit(failing.row))
        self._raws = self._raw(failing), self._raw(passing)
        self._real_step, self._reference_step = map(_distance, self._sides(failing), self._sides(passing))
        small = _SMALL_RATIO * abs(self._raws[1].item()) if self._raws[0].dtype.kind == "f" else _SMALL_STEP
        has_stepped = _distance(self._raws[0].item(), self._raws[1].item()) > small
        self.is_large = has_stepped and self._error(failing) > 2 * self._error(passing)

    def describe(self, finding: Explanation) -> list[str]:
        return wording.describe(self._failing_run, finding, self._passes)

    def behind_the_branch(self, reported: TriedInput) -> Iterator["_Pair"]:
        """Pairs that stay on the failing side of a branch, or that pass over a single value which it tests for."""
        judge, case = self._judge, self.failing.case
        if judge.trial.stream or self._replay.instructions > _MOST_TRACED // 3:
            return
        simplest = next(judge.others(case))[0]
        held = judge.point(
            tuple(np.where(f != p, f, s) for f, p, s in zip(case, self._passing.case, simplest, strict=True))
        )
        if held and not held.fails:
            yield _Pair(judge, self._replay, *neighbours.find(judge, self.failing, held), reported.case)
        for point in self.beyond[:1]:
            if point.fails:
                yield _Pair(judge, self._replay, point, self._passing, reported.case)

    def jump(self) -> Explanation | None:
        """None if the firmware's output makes no jump that the reference lacks."""
        sides = self._sides(self.failing), self._sides(self._passing)
        if not self._real_step or (
            self._real_step < self._reference_step and not self.is_large and self._error(self._passing)
        ):
            return None
        run = self._failing_run
        alignment = Alignment(run, self._run(self._passing))
        walk = self._replay.walk(alignment, *self._element, self._raws)
        finding = _choose(run, walk.findings, self.is_large)
        if not (finding and finding.cause in OVERFLOWS) and len(walk.path) > _LONG_WAY:
            lone = margins.first_lone_overflow(run, alignment.runs[1])
            finding = lone if lone and (finding is None or lone.moment < finding.moment) else finding
        is_shared = self._reference_step >= self._real_step / _GROWTH and self._reference_step >= self._unit()
        if finding and finding.cause is Cause.BRANCH and finding.source is not None and is_shared:
            finding = replace(finding, cause=Cause.CHOICE, moment=finding.source, source=finding.moment)
        elif finding and finding.cause in OVERFLOWS and self._real_step < self._reference_step * 2:
            finding = replace(finding, is_sure=False)  # the reference may wrap on purpose, as an angle does
        if finding:
            return finding
        if self.is_large and not (walk.is_complete and math.isfinite(sides[0][0])):
            before, after = self._raws[::-1]
            raise Unclear(f"the output jumps from {before} to {after}, but not at any one line; {self._passes}")
        return None

    def limit(self) -> Explanation | None:
        """None if nothing is seen to saturate."""
        far = [point for point in self.beyond if self._error(point) > self._enough]
        is_stalled = any(_are_equal(self._raw(point), self._raws[0]) for point in far)
        for earlier in self._before_the_error():
            if finding := limits.find(Alignment(self._failing_run, self._run(earlier)), is_stalled):
                return finding
            if self._replay.instructions > _MOST_TRACED:
                break
        return None

    def creep(self) -> str:
        errors = self._error(self._passing), self._error(self.failing)
        if not math.isfinite(self._sides(self.failing)[1]):
            return f"the reference is not finite here; {self._passes}"
        if self._reference_step > 2 * self._real_step and errors[1] > self._enough:
            before, after = (wording.number(self._sides(point)[1]) for point in (self._passing, self.failing))
            raise Unclear(
                f"the reference goes from {before} to {after} and the firmware does not follow, so look for "
                f"a case that it lacks or a threshold that is off; {self._passes}"
            )
        if self.is_large:
            raise Unclear(
                f"the error goes from {errors[0]:.4g} to {errors[1]:.4g} in one step, and no overflow or branch "
                f"accounts for that, so check the scales; {self._passes}"
            )
        digits = digits_apart(*errors) - 3
        text = f"the error only creeps past the tolerance, from {errors[0]:.{digits}g} to {errors[1]:.{digits}g}"
        if self.grows:
            advice = "Other inputs are far worse, so look for rounding that adds up, a wrong scale or a missing limit"
            return f"no jump: {text}; {self._passes}. {advice}"
        return f"rounding, and no jump: {text}; {self._passes}"

    @cached_property
    def grows(self) -> bool:
        """Whether the error gets much larger than it is at the edge."""
        largest = self._judge.trial.largest_error
        return largest > self._enough or any(self._error(point) > self._enough for point in self.beyond)

    @cached_property
    def beyond(self) -> list[TriedInput]:
        """Inputs that go on in the direction from the passing one to the failing one."""
        points = neighbours.along(self._judge, self._passing.case, self.failing.case, _BACK[1::2])
        return [point for point in points if len(point.case[0]) == len(self.failing.case[0])]

    @cached_property
    def _enough(self) -> float:
        return _GROWTH * max(self._error(self._passing), self._unit())

    @cached_property
    def _failing_run(self) -> TracedRun:
        return self._run(self.failing)

    def _before_the_error(self) -> list[TriedInput]:
        """Passing inputs, nearest first, from where the error has not begun to grow."""
        case = self.failing.case
        points = neighbours.along(self._judge, case, self._passing.case, _BACK)
        simplest = next(self._judge.others(case))[0]
        points += neighbours.along(self._judge, case, simplest, [1 / factor for factor in _BACK[:0:-2]])
        points = [point for point in points if not point.fails]
        error = self._error(self.failing)
        low = min(map(self._error, points), default=0) + max(error / 4, min(self._unit(), error / 2))
        nearest = [point for point in points if self._error(point) <= low]
        return nearest[1:8:3] or nearest

    def _run(self, point: TriedInput) -> TracedRun:
        return self._replay.run(point.case, point.instructions())

    def _raw(self, point: TriedInput) -> Array:
        return np.ravel(point.verdict.results.outputs[self._element.output][point.row])[self._element.element, ...]

    def _sides(self, point: TriedInput) -> tuple[float, float]:
        """The firmware's real value, and the reference's."""
        output, index = self._element
        real, expected = (np.ravel(side[output][point.row])[index].item() for side in point.verdict.sides)
        return real, expected

    def _error(self, point: TriedInput) -> float:
        return _distance(*self._sides(point))

    def _unit(self) -> float:
        """What one step of the output is worth."""
        spec = self._judge.outputs[self._element.output]
        raw = self._raw(self.failing)
        if raw.dtype.kind == "f":
            return float(np.spacing(abs(raw)))
        if self._judge.trial.rule.raw:
            return 1
        return float(
            np.max(abs(spec.real(np.ones(spec.shape, raw.dtype)) - spec.real(np.zeros(spec.shape, raw.dtype))))
        )


def _choose(run: TracedRun, findings: list[Explanation], is_large: bool) -> Explanation | None:
    """An overflow that is sure; or else a doubtful one, or the place where the difference grows most."""
    overflows = [finding for finding in findings if finding.cause in OVERFLOWS]
    if sure := [finding for finding in overflows if finding.is_sure]:
        return sure[0]
    steps = [finding for finding in reversed(findings) if finding.cause not in (*OVERFLOWS, Cause.ROUNDING)]
    largest = max(steps, key=lambda finding: finding.weight, default=None)
    if not is_large:  # a class, a flag or a count can be wrong by one, where a branch has chosen a constant
        chosen = [f for f in steps if f.cause is Cause.BRANCH and _gives_constant(run, f)]
        return max(chosen, key=lambda finding: finding.weight, default=None)
    for overflow in reversed(overflows):
        # Compilers test a range by a subtraction that wraps on purpose, and give it the line of the test.
        is_test = (
            largest
            and overflow.kind in (OperationKind.SUM, OperationKind.DIFFERENCE, OperationKind.SHIFT, None)
            and overflow.reader is not None
        )
        is_test = is_test and place_of(run, overflow.moment).line == place_of(run, overflow.reader or 0).line
        if overflow.weight > 1 and not is_test:
            return overflow
    if largest and largest.weight > _SMALL_STEP:
        return largest
    roundings = [finding for finding in findings if finding.cause is Cause.ROUNDING]
    return next(iter(overflows or roundings), largest)


def _gives_constant(run: TracedRun, finding: Explanation) -> bool:
    if finding.limit is None:
        return False
    return finding.source is None or all(isinstance(r, int) for r in run.site(finding.source).results.values())


def _distance(first: float, second: float) -> float:
    distance = abs(first - second)
    return math.inf if distance != distance else distance


def _are_equal(first: Array, second: Array) -> bool:
    return first.tobytes() == second.tobytes()
