"""Examine a boundary: two neighbouring inputs, of which one fails and the other passes.

At a boundary the firmware's output may jump, and a walk then finds the instruction. It may start to fall behind the
reference's, as at a limit. Or its error may only creep past the tolerance, as rounding does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from harness.calling.values import Array
from harness.checks.formatting import digits_apart
from harness.checks.why import limits, neighbours, reaches, wording
from harness.checks.why.alignment import Alignment
from harness.checks.why.findings import OVERFLOWS, Cause, Clue, Unclear
from harness.checks.why.formulas import OperationKind
from harness.checks.why.neighbours import Judge, TriedInput
from harness.checks.why.pairs import size_of
from harness.checks.why.places import place_of
from harness.checks.why.runs import TracedRun
from harness.checks.why.tracer import Tracer
from harness.target.listening import Batch

MOST_TRACED = 30_000_000  # instructions; once so many are traced, no further attempt is begun

_SMALL_STEP = 2  # of an integer output; rounding moves one by no more
_SMALL_RATIO = 1e-4  # the same for a float, as a share of its value
_GROWTH = 4  # an error that gets so many times larger on other inputs is not just noise
_LONG_WAY = 60  # instructions; over more, a jump may have been spread too thin to follow
_DOUBLINGS = [2.0**power for power in range(33)]  # the distances at which further inputs are tried, in steps


class Boundary:
    """Two neighbouring inputs, seen in the element of an output that is most wrong in the failing one.

    `reported` is the input that the failure's message shows, which may be neither of them.
    """

    def __init__(self, judge: Judge, tracer: Tracer, failing: TriedInput, passing: TriedInput, reported: Batch) -> None:
        self.failing = failing
        self.passing = passing
        self._judge = judge
        self._tracer = tracer
        if judge.threshold is None:
            self._contrast = wording.still_passes(failing.case, passing.case, reported, judge.trial.stream)
        else:
            self._contrast = "this was found between a passing input and the worst input seen"
        assert failing.ruling.culprit is not None
        self._output, self._element = failing.ruling.culprit(failing.row)
        self._raws = self._raw(failing), self._raw(passing)
        self._firmware_step = size_of(self._real(failing) - self._real(passing))
        self._reference_step = size_of(self._expected(failing) - self._expected(passing))
        after, before = (raw.item() for raw in self._raws)
        small = _SMALL_RATIO * abs(before) if isinstance(before, float) else _SMALL_STEP
        # Whether the output takes a larger step than rounding could, and the error goes with it.
        self.is_large = size_of(after - before) > small and self._error(failing) > 2 * self._error(passing)

    @cached_property
    def beyond(self) -> list[TriedInput]:
        """Inputs that go on in the direction from the passing one to the failing one, nearest first."""
        further = neighbours.along(self._judge, self.passing.case, self.failing.case, _DOUBLINGS[1::2])
        return [tried for tried in further if len(tried.case[0]) == len(self.failing.case[0])]

    @cached_property
    def error_grows(self) -> bool:
        """Whether other inputs have a much larger error than there is at the boundary."""
        if self._judge.trial.largest_error > self._large_error:
            return True
        return any(self._error(tried) > self._large_error for tried in self.beyond)

    def jump(self) -> Clue | None:
        """Return the cause of a jump of the firmware's output. None if it makes no jump that the reference lacks."""
        is_outrun = self._firmware_step < self._reference_step and not self.is_large and self._error(self.passing)
        if not self._firmware_step or is_outrun:
            return None
        failing_run = self._failing_run
        passing_run = self._run(self.passing)
        walk = self._tracer.walk(Alignment(failing_run, passing_run), self._output, self._element, self._raws)
        clue = _choose(failing_run, walk.clues, self.is_large)
        if not (clue and clue.cause in OVERFLOWS) and len(walk.path) > _LONG_WAY:
            lone = reaches.first_lone_overflow(failing_run, passing_run)
            if lone and (clue is None or lone.moment < clue.moment):
                clue = lone
        if clue:
            return self._weighed_against_the_reference(clue)
        if self.is_large and not (walk.is_complete and math.isfinite(self._real(self.failing))):
            after, before = self._raws
            raise Unclear(f"the output jumps from {before} to {after}, but not at any one line; {self._contrast}")
        return None

    def limit(self) -> Clue | None:
        """Return the place at which a value saturates, or None if none is seen to."""
        far = [tried for tried in self.beyond if self._error(tried) > self._large_error]
        is_stalled = any(have_equal_bits(self._raw(tried), self._raws[0]) for tried in far)
        for earlier in self._before_the_error():
            if clue := limits.find(Alignment(self._failing_run, self._run(earlier)), is_stalled):
                return clue
            if self._tracer.instructions > MOST_TRACED:
                break
        return None

    def describe(self, clue: Clue) -> list[str]:
        """Return the lines that tell the user of a clue from this boundary."""
        return wording.describe(self._failing_run, clue, self._contrast)

    def describe_creep(self) -> str:
        """Say how the error passes the tolerance, where no instruction is to blame."""
        before = self._error(self.passing)
        after = self._error(self.failing)
        if not math.isfinite(self._expected(self.failing)):
            return f"the reference is not finite here; {self._contrast}"
        if self._reference_step > 2 * self._firmware_step and after > self._large_error:
            start, end = (wording.number(self._expected(tried)) for tried in (self.passing, self.failing))
            raise Unclear(
                f"the reference goes from {start} to {end} and the firmware does not follow, so look for "
                f"a case that it lacks or a threshold that is off; {self._contrast}"
            )
        if self.is_large:
            raise Unclear(
                f"the error goes from {before:.4g} to {after:.4g} in one step, and no overflow or branch "
                f"accounts for that, so check the scales; {self._contrast}"
            )
        digits = digits_apart(before, after) - 3
        text = f"the error only creeps past the tolerance, from {before:.{digits}g} to {after:.{digits}g}"
        if self.error_grows:
            advice = "Other inputs are far worse, so look for rounding that adds up, a wrong scale or a missing limit"
            return f"no jump: {text}; {self._contrast}. {advice}"
        return f"rounding, and no jump: {text}; {self._contrast}"

    @cached_property
    def _large_error(self) -> float:
        """An error above this is more than the noise at the boundary."""
        return _GROWTH * max(self._error(self.passing), self._resolution())

    @cached_property
    def _failing_run(self) -> TracedRun:
        return self._run(self.failing)

    def _weighed_against_the_reference(self, clue: Clue) -> Clue:
        """Return the clue, changed to allow for a jump that the reference makes too."""
        is_shared = self._reference_step >= max(self._firmware_step / _GROWTH, self._resolution())
        if clue.cause is Cause.BRANCH and clue.source is not None and is_shared:
            return replace(clue, cause=Cause.CHOICE, moment=clue.source, source=clue.moment)
        if clue.cause in OVERFLOWS and self._firmware_step < self._reference_step * 2:
            return replace(clue, is_sure=False)  # the reference may wrap on purpose, as an angle does
        return clue

    def _before_the_error(self) -> list[TriedInput]:
        """Return a few passing inputs from where the error has not begun to grow, nearest first."""
        judge = self._judge
        case = self.failing.case
        earlier = neighbours.along(judge, case, self.passing.case, _DOUBLINGS)
        earlier += neighbours.along(judge, case, judge.simplest(case), [1 / factor for factor in _DOUBLINGS[:0:-2]])
        passing = [tried for tried in earlier if not tried.fails]
        error = self._error(self.failing)
        noise = max(error / 4, min(self._resolution(), error / 2))
        highest = min(map(self._error, passing), default=0) + noise
        calm = [tried for tried in passing if self._error(tried) <= highest]
        return calm[1:8:3] or calm  # each needs a trace, so three at different distances must do

    def _run(self, tried: TriedInput) -> TracedRun:
        return self._tracer.run(tried.case, tried.instructions())

    def _pick(self, outputs: Sequence[Array], tried: TriedInput) -> Array:
        return np.ravel(outputs[self._output][tried.row])[self._element, ...]

    def _raw(self, tried: TriedInput) -> Array:
        return self._pick(tried.ruling.results.outputs, tried)

    def _real(self, tried: TriedInput) -> float:
        return self._pick(tried.ruling.sides[0], tried).item()  # type: ignore[no-any-return]

    def _expected(self, tried: TriedInput) -> float:
        return self._pick(tried.ruling.sides[1], tried).item()  # type: ignore[no-any-return]

    def _error(self, tried: TriedInput) -> float:
        return size_of(self._real(tried) - self._expected(tried))

    def _resolution(self) -> float:
        """Return what one step of the raw output is worth, in the units of the error."""
        raw = self._raws[0]
        if raw.dtype.kind == "f":
            return float(np.spacing(abs(raw)))
        if self._judge.trial.rule.raw:
            return 1
        spec = self._judge.outputs[self._output]
        zeros = np.zeros(spec.shape, raw.dtype)
        return float(np.max(abs(spec.real(np.ones_like(zeros)) - spec.real(zeros))))


def have_equal_bits(first: Array, second: Array) -> bool:
    """Compare two arrays in a way in which NaN equals itself."""
    return first.tobytes() == second.tobytes()


def _choose(run: TracedRun, clues: list[Clue], is_large: bool) -> Clue | None:
    """Return an overflow that is sure, or else a doubtful one, or else the place where the difference grows most."""
    overflows = [clue for clue in clues if clue.cause in OVERFLOWS]
    if sure := [clue for clue in overflows if clue.is_sure]:
        return sure[0]
    others = [clue for clue in reversed(clues) if clue.cause not in (*OVERFLOWS, Cause.ROUNDING)]
    if not is_large:  # a class, a flag or a count can be wrong by one, where a branch has chosen a constant
        return _heaviest([clue for clue in others if clue.cause is Cause.BRANCH and _gives_constant(run, clue)])
    heaviest = _heaviest(others)
    for overflow in reversed(overflows):
        if overflow.weight > 1 and not (heaviest and _is_range_test(run, overflow)):
            return overflow
    if heaviest and heaviest.weight > _SMALL_STEP:
        return heaviest
    roundings = [clue for clue in clues if clue.cause is Cause.ROUNDING]
    return next(iter(overflows or roundings), heaviest)


def _heaviest(clues: list[Clue]) -> Clue | None:
    return max(clues, key=lambda clue: clue.weight, default=None)


def _is_range_test(run: TracedRun, overflow: Clue) -> bool:
    """Compilers test a range by a subtraction that wraps on purpose, and give it the line of the test."""
    if overflow.kind not in (OperationKind.SUM, OperationKind.DIFFERENCE, OperationKind.SHIFT, None):
        return False
    return overflow.reader is not None and place_of(run, overflow.moment).line == place_of(run, overflow.reader).line


def _gives_constant(run: TracedRun, branch: Clue) -> bool:
    """Return whether a branch compares with a constant, and leads to a constant as the result."""
    if branch.limit is None:
        return False
    return branch.source is None or all(isinstance(each, int) for each in run.site(branch.source).results.values())
