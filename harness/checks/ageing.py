"""Reach the predictions that lie beyond any history that can be run, by setting the firmware's counters forward.

`counters` defines a counter and a prediction's age, and `turns` the ages at which the firmware acts on a counter. What
looks like a counter may also be an index that is set back before it gets far, and would break if it were set forward.
So an integer is given up as soon as it leaves its course.

`Ageing` is what all checks share. `aged_rows` and `aged_streams` decide what counts as going wrong.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.blame import failure_for
from harness.checks.counter_search import find_counters
from harness.checks.counters import WARM_UP_ROWS, GrowingInteger, run_watching
from harness.checks.formatting import MessageLines
from harness.checks.rerun import Attempt, Problem, Reruns
from harness.checks.second_opinion import in_emulator
from harness.checks.turns import find_turns
from harness.errors import CheckFailed, Fault
from harness.target.capability import Capability
from harness.target.results import Results

# Real histories, in rows and in nominal seconds: the first that a counter must follow, and the longest.
FIRST_HISTORY_ROWS = 300
FIRST_HISTORY_SECONDS = 0.002
MOST_HISTORY_ROWS = 1 << 18
MOST_HISTORY_SECONDS = 5
_MOST_HISTORY_BYTES = 32 << 20

# A lead-in is the rows just before an age, in which a variable that follows a counter from time to time can catch up.
FEWEST_LEAD_IN_ROWS = 8
_MOST_LEAD_IN_ROWS = 4096
_SECOND_LOOK_SECONDS = 2  # for each attempt to explain away a problem that no real history reaches


class _Astray(Exception):
    """Some counters have left their course, and so are no counters."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class Repetition(NamedTuple):
    """Rows that are to run over and over, and what they move."""

    picks: Array  # rows of the sample, in their order
    counters: list[GrowingInteger]
    turns: set[int]


def ages_near(stops: set[int], oldest: int) -> list[int]:
    """Return these ages and their neighbours in order, from the end of the warm-up to the oldest."""
    ages = {stop + offset for stop in stops for offset in (-1, 0, 1)}
    return sorted(age for age in ages if WARM_UP_ROWS <= age <= oldest)


def window_at(age: int, lead_in: int, rows: int = 1) -> Array:
    """Return the ages of the warm-up, of a lead-in to this age, and of so many rows from it on."""
    return np.array([*range(WARM_UP_ROWS), *range(max(age - lead_in, WARM_UP_ROWS), age + rows)])


class Ageing(ABC):
    """Repeats some rows, with all of their counters set forward together, since firmware may compare them."""

    def __init__(self, reruns: Reruns, conditions: Conditions, repetition: Repetition) -> None:
        self._reruns = reruns
        self._conditions = conditions
        self._picks, self._counters, self._turns = repetition

    @classmethod
    def check(cls, reruns: Reruns, conditions: Conditions, extremes: Sequence[int]) -> None:
        """Raise if the model would go wrong once the counters have grown that these rows of the sample move.

        `conditions` are those of the history. A board leaves this to its emulator, as reading all its RAM for each row
        would take too long, and an index that is set forward could write to its peripherals.
        """
        target = reruns.rehearsal.target
        with target.lock:
            if Capability.TRACES not in target.has:
                in_emulator(reruns, partial(cls.check, conditions=conditions, extremes=extremes))
                return
            present = target.save_state()
            try:
                single_rows = [
                    Repetition(np.array([pick]), counters, find_turns(reruns, conditions, pick, counters))
                    for pick, counters in find_counters(reruns, conditions, extremes).items()
                    if counters
                ]
                for repetition in cls._repetitions(reruns, single_rows):
                    cls._examine_those_on_course(reruns, conditions, repetition)
            finally:
                target.load_state(present)  # a fault resets the target, also one that is then put down to an index

    @classmethod
    def _repetitions(cls, reruns: Reruns, single_rows: list[Repetition]) -> list[Repetition]:
        """Return all that is to be repeated, given the single rows that move any counter."""
        return single_rows

    @classmethod
    def _examine_those_on_course(cls, reruns: Reruns, conditions: Conditions, repetition: Repetition) -> None:
        """Examine some counters, and start again without any that turn out to be none."""
        counters = repetition.counters
        while counters:
            try:
                cls(reruns, conditions, repetition._replace(counters=counters)).examine()
                return
            except _Astray as astray:
                counters = [counter for counter in counters if counter.name not in astray.names]

    @abstractmethod
    def examine(self) -> None:
        """Raise a failure if a prediction goes wrong at some age, or `_Astray` if some counters are none."""

    @abstractmethod
    def _problem_in(self, outcome: Results | Fault) -> Problem | None:
        """Return the first thing that has gone wrong in a run of the repeated rows."""

    def _youngest_failing(self, ages: list[int]) -> int | None:
        """Return the age at which the first problem among these ages begins, which may lie between two of them."""
        problem = self._problem_at(ages) if ages else None
        if problem is None or problem.row < WARM_UP_ROWS:
            return None
        passing, failing = [WARM_UP_ROWS - 1, *ages][problem.row - WARM_UP_ROWS :][:2]
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if self._problem_at([middle]):
                failing = middle
            else:
                passing = middle
        return failing

    def _problem_at(self, later_ages: Sequence[int]) -> Problem | None:
        """Run the warm-up and then these ages, and return the first problem. Until then, counters must keep course."""
        ages = np.array([*range(WARM_UP_ROWS), *later_ages])
        outcome, values = self._run_at(ages)
        problem = self._problem_in(outcome)
        if isinstance(outcome, Fault):  # which hides what the rows before it did
            earlier = later_ages[: max(outcome.row - WARM_UP_ROWS, 0)]
            return (self._problem_at(earlier) if earlier else None) or problem
        if problem is None:
            self._report_costs(ages, outcome, values)
        # The row that goes wrong may itself set a counter back.
        self._require_on_course(ages[: problem.row] if problem else ages, values)
        return problem

    def _report_costs(self, ages: Array, results: Results, values: list[Array]) -> None:
        """Add to the summary what the turns cost, as far as a chip would pay that too.

        Firmware may have to catch up after a jump in age, so a row counts only if the one just before it was usual.
        """
        pairs = zip(self._counters, values, strict=True)
        is_on_course = np.all([after == counter.at(ages + 1) for counter, after in pairs], axis=0)
        is_usual = results.counts <= max(self._reruns.trial.summary.histogram, default=0)
        leads_on = (np.logical_and.accumulate(is_on_course) & is_usual)[:-1]
        is_real = np.r_[False, leads_on] & np.isin(ages, [turn + late for turn in self._turns for late in (0, 1)])
        real = replace(results, cycles=results.counts * is_real, stack_depths=results.stack_depths * is_real)
        self._reruns.add_to_summary(self._attempt(len(ages)), real)

    def _multiples(self) -> set[int]:
        """Return the ages at which code would act that tests for a remainder of zero."""
        return {age for counter in self._counters for age in counter.ages_at_multiples()}

    def _affordable(self, rows: int, seconds: float) -> int:
        by_time = int(seconds / self._reruns.trial.seconds_per_further_row())
        plan = self._reruns.rehearsal.bound.plan
        return max(min(rows, by_time, _MOST_HISTORY_BYTES // (plan.row_bytes + plan.result.itemsize)), WARM_UP_ROWS)

    def _growing_lengths(self, longest: int) -> Iterator[int]:
        """Yield the lengths of real histories up to the longest, so that an index is soon seen to be set back."""
        rows = 16 * FIRST_HISTORY_ROWS
        while rows < longest:
            yield rows
            rows *= 16
        yield longest

    def _attempt(self, rows: int) -> Attempt:
        return Attempt(np.resize(self._picks, rows), self._conditions, True)

    def _attempt_of(self, outcome: Results | Fault) -> Attempt:
        return self._attempt(outcome.row + 1 if isinstance(outcome, Fault) else len(outcome.counts))

    def _run_for_real(self, rows: int) -> tuple[Results | Fault, list[Array]]:
        """Run with no counter set, and return the outcome and each counter's values after each prediction."""
        return run_watching(self._reruns, self._attempt(rows), [counter.region for counter in self._counters])

    def _follow(self, values: list[Array]) -> None:
        """Learn from a real history where each counter starts, and require that it has kept its course."""
        self._counters = [
            counter._replace(origin=int(after[0]) - counter.step)
            for counter, after in zip(self._counters, values, strict=True)
        ]
        self._require_on_course(np.arange(len(values[0])), values)

    def _run_at(self, ages: Array) -> tuple[Results | Fault, list[Array]]:
        """Run one prediction at each age, and return what `_run_for_real` does."""
        before = [counter.at(ages) for counter in self._counters]
        for values, counter in zip(before, self._counters, strict=True):
            values[0] = self._first_value(counter)
        regions = [counter.region for counter in self._counters]
        return run_watching(self._reruns, self._attempt(len(ages)), regions, before)

    def _first_value(self, counter: GrowingInteger) -> int:
        """Return what a counter holds in the model's own state, which its first prediction may treat specially."""
        rehearsal = self._reruns.rehearsal
        (piece, start), dtype, _ = counter.region
        if piece is not None:
            return int.from_bytes(rehearsal.bound.layout.pieces[piece].data[start : start + dtype.itemsize], "little")
        rehearsal.target.load_state(rehearsal.setup.start)
        return int.from_bytes(rehearsal.target.read_memory(start, dtype.itemsize), "little")

    def _require_on_course(self, ages: Array, values: list[Array]) -> None:
        astray = {
            counter.name
            for counter, after in zip(self._counters, values, strict=True)
            if not np.array_equal(after[: len(ages)], counter.at(ages + 1))
        }
        if astray:
            raise _Astray(astray)

    def _may_be_an_index(self, age: int) -> bool:
        """Return whether a problem at this age could come from an index that was set forward too far.

        That fails once it leaves its array, which is at a smaller age than RAM has bytes, and at no turn.
        """
        image = self._reruns.rehearsal.target.image
        ram_bytes = sum(section.size for section in image.sections if section.in_ram)
        return age <= max(ram_bytes, MOST_HISTORY_ROWS) and age not in ages_near(self._turns, age)

    def _long_lead_in(self) -> int:
        return max(self._affordable(_MOST_LEAD_IN_ROWS, _SECOND_LOOK_SECONDS), FEWEST_LEAD_IN_ROWS)

    def _fail_unless_a_jump_explains(self, age: int, suspects: list[GrowingInteger], option: str) -> None:
        """Raise if a short lead-in goes wrong just at this age, and a long one does not cure that."""
        ages = window_at(age, FEWEST_LEAD_IN_ROWS)
        problem = self._problem_at(ages[WARM_UP_ROWS:].tolist())
        if problem is None or ages[problem.row] != age:
            return
        self._look_for_limits(age)
        longer = window_at(age, self._long_lead_in())
        outcome, _ = self._run_at(longer)
        if isinstance(outcome, Fault):  # work at each multiple may hang on the backlog that the jump has made
            is_cured = longer[outcome.row] < age and age in ages_near(self._multiples(), age)
        else:
            is_cured = not self._problem_in(_last_row(outcome))
        if not is_cured:
            raise self._failure_at(ages, problem, suspects, option)

    def _look_for_limits(self, failing: int) -> None:
        """Raise `_Astray` if a counter starts again at a round number, which a jump in age has passed unseen.

        No other change excuses it, as an index that has left its array may write over the counter.
        """
        round_ages = {age for counter in self._counters for age in counter.round_ages()}
        ages = [*range(WARM_UP_ROWS), *sorted(age for age in round_ages if WARM_UP_ROWS <= age < failing)]
        tried = np.array(ages[: self._affordable(len(ages), _SECOND_LOOK_SECONDS)])
        outcome, values = self._run_at(tried)
        if isinstance(outcome, Fault):
            return
        astray = set()
        for counter, after in zip(self._counters, values, strict=True):
            starts = [0, counter.step, counter.origin]
            if np.isin(after[after != counter.at(tried + 1)], starts).any():
                astray.add(counter.name)
        if astray:
            raise _Astray(astray)

    def _advice(self, suspects: list[GrowingInteger], option: str) -> MessageLines:
        """Return the lines of a message that say what grows. `option` is how a test promises a timely reset."""
        advice = [("grows", f"{counter.name} by {counter.step:,} with each prediction") for counter in suspects]
        advice += [
            ("type", f"no debug information describes {counter.name}, so it was taken as signed")
            for counter in suspects
            if counter.is_signed and not counter.has_type
        ]
        return [*advice, ("remedy", f"mend what happens at that count; if other code sets it back in time, {option}")]

    def _failure_at(self, ages: Array, problem: Problem, suspects: list[GrowingInteger], option: str) -> CheckFailed:
        """Return the exception for a problem that `_run_at` has shown."""
        names = " or ".join(counter.name for counter in suspects)
        cause = f"how many predictions came before, through the variable {names}"
        number = ages[problem.row] + 1
        found = f"at prediction {number:,} of this input repeated, with the counting variables set forward to there"
        advice = self._advice(suspects, option)
        return failure_for(self._reruns, problem, self._picks, cause, advice, found, partial(self._run_at, ages))


def _last_row(results: Results) -> Results:
    arrays: dict[str, Any] = {
        name: value[-1:] for name, value in vars(results).items() if isinstance(value, np.ndarray)
    }
    return replace(results, outputs=[output[-1:] for output in results.outputs], **arrays)
