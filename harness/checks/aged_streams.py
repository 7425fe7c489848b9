"""Set the counters forward in a stream, whose outputs are meant to depend on the predictions before.

At a turn, which `turns` defines, the stream must not break down, and at an early one it is held to the reference.

A *window* is a short run of predictions at the ages around a counter's overflow. Its *control* is the same run a
quarter of the counter's range later, where only the two highest bits differ. If both give the same, the overflow is
harmless, as that of a ring's masked index is. Otherwise a real stream up to the overflow is held to the reference.
Where that would take too long, the window is compared with the start of a real stream instead.

An output that follows the counter all along, such as a sequence number or a total, is expected to wrap with it.
"""

from dataclasses import replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.ageing import (
    FEWEST_LEAD_IN_ROWS,
    FIRST_HISTORY_SECONDS,
    MOST_HISTORY_ROWS,
    MOST_HISTORY_SECONDS,
    Ageing,
    Repetition,
    ages_near,
    window_at,
)
from harness.checks.counters import WARM_UP_ROWS, GrowingInteger
from harness.checks.failure import confirmed_failure
from harness.checks.rerun import Problem, Reruns, Symptom, rows_with_other_bits
from harness.checks.rule import Ruling
from harness.errors import Fault
from harness.target.listening import Source
from harness.target.results import Results

_OLDEST_AGE = 7 * 24 * 3600 * 1000  # a week at 1,000 predictions a second
_LEAD_IN_ROWS = 64  # of a window, before the overflow
_ROWS_FROM_TURN = 16  # of a window, from its turn or its overflow on
_OPTION = "pass reset_every=ROWS"


class AgedStream(Ageing):
    """Repeats one row or the whole sample, and requires that nothing breaks at a turn or an overflow."""

    @classmethod
    def _repetitions(cls, reruns: Reruns, single_rows: list[Repetition]) -> list[Repetition]:
        """A repeated row makes sums grow, but only rows that differ show a ring that is written out of order."""
        if single_rows and len(reruns) > 1:
            return [single_rows[0]._replace(picks=np.arange(len(reruns))), *single_rows]
        return single_rows

    @classmethod
    def _examine_those_on_course(cls, reruns: Reruns, conditions: Conditions, repetition: Repetition) -> None:
        if len(repetition.picks) > 1:
            cls(reruns, conditions, repetition).judge_early_turns()
        super()._examine_those_on_course(reruns, conditions, repetition)

    def examine(self) -> None:
        lead_in = max(self._affordable(_LEAD_IN_ROWS, FIRST_HISTORY_SECONDS), FEWEST_LEAD_IN_ROWS)
        oldest = self._oldest_age()
        outcome, values = self._run_for_real(min(lead_in, oldest))
        if self._problem_in(outcome):
            return  # the sample's order is new, so it may be no valid sequence
        self._follow(values)
        self._pass_turns(oldest)

        readings = [reading for counter in self._counters for reading in counter.readings()]
        for counter in sorted(readings, key=GrowingInteger.overflow):
            overflow = counter.overflow()
            if not WARM_UP_ROWS <= overflow < oldest:
                continue
            if self._matters(counter, window_at(overflow, lead_in, _ROWS_FROM_TURN)):
                is_decided = self._judge_real_stream(counter, min(overflow + _ROWS_FROM_TURN, oldest))
                if not is_decided:
                    self._judge_window(counter)

    def _oldest_age(self) -> int:
        return min(self._reruns.trial.reset_every or _OLDEST_AGE, _OLDEST_AGE)

    def judge_early_turns(self) -> None:
        """Raise if a real stream leaves its reference just at one of the first turns, as where a ring starts again.

        Outside a search, the sample's order may be no valid sequence, so all of it must have passed before the turn.
        """
        trial = self._reruns.trial
        passed = {Source.SEARCH: 0, Source.STRATEGY: len(self._picks), Source.GIVEN: trial.summary.inputs_tried}
        longest = min(self._long_lead_in() + _ROWS_FROM_TURN, self._oldest_age())
        turns = [turn for turn in self._turns if passed[trial.source] < turn < longest]
        if not turns or trial.rule.reference is None:
            return
        outcome = self._reruns.run(self._attempt(min(max(turns) + _ROWS_FROM_TURN, longest)))
        ruling = None if isinstance(outcome, Fault) else self._ruling_on(outcome)
        if ruling is None or not ruling.failed.any():
            return
        row = int(ruling.failed.argmax())
        if any(0 <= row - turn < _ROWS_FROM_TURN and not self._follows_counter(ruling, turn) for turn in turns):
            raise self._real_failure(row)

    def _pass_turns(self, oldest: int) -> None:
        """Raise if the stream breaks down at a turn, or at the oldest age, as with an index that nothing sets back.

        Outputs may change at a turn, since that is what it is for.
        """
        ages = ages_near(self._turns | self._multiples() | {oldest}, oldest - 1)
        if len(self._picks) == 1:  # sound firmware may refuse a sensor that is stuck, so this only looks for indices
            self._problem_at(ages)
            return
        age = self._youngest_failing(ages)
        if age is None:
            return
        longest = self._affordable(min(age + 1, MOST_HISTORY_ROWS), MOST_HISTORY_SECONDS)
        self._real_stream(longest)
        if age >= longest and not self._may_be_an_index(age):
            self._fail_unless_a_jump_explains(age, self._counters, _OPTION)

    def _problem_in(self, outcome: Results | Fault) -> Problem | None:
        """A stream *breaks down* by a fault, an error status or a broken budget."""
        return self._reruns.first_problem_besides_outputs(self._attempt_of(outcome), outcome)

    def _matters(self, counter: GrowingInteger, ages: Array) -> bool:
        """Return whether a window breaks down, or gives other outputs than its control."""
        outcome, values = self._run_at(ages)
        if isinstance(outcome, Fault):
            return True
        # This spares a long real stream where a counter stops or starts again before it overflows.
        self._require_on_course(ages[: len(ages) - _ROWS_FROM_TURN + 1], values)
        if self._problem_in(outcome):
            return True
        if self._reruns.trial.rule.reference is None:
            return False
        control, _ = self._run_at(np.where(ages < WARM_UP_ROWS, ages, ages + counter.quarter_turn()))
        return isinstance(control, Fault) or bool(self._differences(outcome, control))

    def _differences(self, first: Results, second: Results) -> dict[int, Array]:
        """Return which rows differ, for each steady output that has any."""
        rows = {n: rows_with_other_bits(first.outputs[n], second.outputs[n]) for n in self._reruns.steady}
        return {number: differs for number, differs in rows.items() if differs.any()}

    def _real_stream(self, longest: int, overflow: int | None = None) -> Results | None:
        """Run a real stream, and return its results. Raise if it breaks down, unless its rows may be to blame.

        Sound firmware may refuse a sensor that is stuck, so one repeated row counts only from the overflow on.
        """
        for rows in self._growing_lengths(longest):
            outcome, values = self._run_for_real(rows)
            if problem := self._problem_in(outcome):
                if len(self._picks) > 1 or (overflow is not None and problem.row >= overflow):
                    raise self._real_failure(problem.row)
                return None
            self._follow(values)
        assert not isinstance(outcome, Fault)
        return outcome

    def _judge_real_stream(self, counter: GrowingInteger, rows: int) -> bool:
        """Raise if a real stream leaves its reference at the overflow. Return False if it cannot tell."""
        if rows > self._affordable(MOST_HISTORY_ROWS, MOST_HISTORY_SECONDS):
            return False
        overflow = counter.overflow()
        results = self._real_stream(rows, overflow)
        if results is None or self._reruns.trial.rule.reference is None:
            return True
        ruling = self._ruling_on(results)
        if ruling is None:
            return False
        if not ruling.failed.any():
            return True
        row = int(ruling.failed.argmax())
        if row < overflow or self._follows_counter(ruling, overflow):
            return False
        raise self._real_failure(row, counter)

    def _ruling_on(self, results: Results) -> Ruling | None:
        """Hold a real stream to the reference. Return None if that cannot say which of its rows are wrong."""
        try:
            ruling = self._reruns.trial.rule.judge(self._reruns.batch(self._attempt_of(results).picks), results, False)
        except Exception:  # a reference may know only the test's own sequence
            return None
        return ruling if ruling.culprit else None  # statistics judge no single row

    def _follows_counter(self, ruling: Ruling, age: int) -> bool:
        """Return whether the first wrong output has left, by an age, the range that it had up to half of that age."""
        assert ruling.culprit is not None
        number, element = ruling.culprit(int(ruling.failed.argmax()))
        output = ruling.results.outputs[number].reshape(len(ruling.failed), -1)[:, element]
        return not output[: age // 2].min() <= output[age - 1] <= output[: age // 2].max()

    def _judge_window(self, counter: GrowingInteger) -> None:
        """Raise if a long window gives what the start of a real stream gives, but only up to the overflow."""
        ages = window_at(counter.overflow(), self._long_lead_in(), _ROWS_FROM_TURN)
        wrap_row = len(ages) - _ROWS_FROM_TURN
        young = self._real_stream(len(ages))
        if young is None:
            return
        up_to_wrap, values = self._run_at(ages[: wrap_row + 1])
        if isinstance(up_to_wrap, Fault) and up_to_wrap.row:  # a fault hides what the rows before it did
            up_to_wrap, values = self._run_at(ages[: up_to_wrap.row])
        if not isinstance(up_to_wrap, Fault):
            self._require_on_course(ages[: len(up_to_wrap.counts)], values)

        old, _ = self._run_at(ages)
        problem = self._problem_in(old)
        if problem is None and not isinstance(old, Fault):
            problem = self._first_new_difference(young, old, wrap_row)
        if problem and problem.row >= wrap_row:  # an earlier one may come from the jump in age
            self._look_for_limits(counter.overflow())
            raise self._failure_at(ages, problem, [counter], _OPTION)

    def _first_new_difference(self, young: Results, old: Results, wrap_row: int) -> Problem | None:
        """Return the first output that differs from row `wrap_row` on, of those that had settled to being equal."""
        problems = [
            Problem(
                self._attempt(len(differs)), wrap_row + int(differs[wrap_row:].argmax()), Symptom.OUTPUT, old, number
            )
            for number, differs in self._differences(young, old).items()
            if differs[wrap_row:].any() and not differs[wrap_row // 2 : wrap_row].any()
        ]
        first = min(problems, key=lambda problem: problem.row, default=None)
        return first and replace(first, clean=young.outputs[first.output][first.row])

    def _real_failure(self, row: int, suspect: GrowingInteger | None = None) -> Exception:
        trial = self._reruns.trial
        case = self._reruns.batch(self._attempt(row + 1).picks)
        found = f"at prediction {row + 1:,}, with rows of the check repeated as one long sequence"
        advice = self._advice([suspect] if suspect else self._counters, _OPTION)
        return confirmed_failure(trial, case, found, trial.again, cause=advice)
