"""Set the counters forward in a check that is no stream, where no prediction may depend on its age.

A counter that affects no output, status or budget passes at any age. A problem is reported only if a real history
repeats it, or if no index could have caused it.
"""

from collections.abc import Sequence

import numpy as np

from harness.checks.ageing import (
    FIRST_HISTORY_ROWS,
    FIRST_HISTORY_SECONDS,
    LONG_LEAD_IN_ROWS,
    MOST_HISTORY_ROWS,
    MOST_HISTORY_SECONDS,
    SECOND_LOOK_SECONDS,
    Ageing,
)
from harness.checks.blame import blamed_failure
from harness.checks.counters import WARM_UP_ROWS, GrowingInteger
from harness.checks.rerun import Problem
from harness.errors import Fault

_OLDEST_AGE = (1 << 32) + 1  # a week at 7,000 predictions a second, and enough to wrap 32 bits
_WAYPOINTS = [1 << bits for bits in range(8, 33, 4)]  # ages on the way there, at which an index would go astray
_LEAD_IN_ROWS = 8  # that must pass just before a problem


class AgedRow(Ageing):
    """Repeats one row, which must give the same outputs at every age."""

    def examine(self) -> None:
        self._run_history(self._affordable(FIRST_HISTORY_ROWS, FIRST_HISTORY_SECONDS))
        wraps = {wrap for counter in self._counters for wrap in counter.wraps()}
        stops = wraps | {waypoint for waypoint in _WAYPOINTS if waypoint < max(wraps)}
        near_stops = {stop + offset for stop in stops for offset in (-1, 0, 1)}
        ages = sorted(age for age in near_stops if WARM_UP_ROWS <= age <= _OLDEST_AGE)
        problem = self._problem_at(ages)
        if problem is None or problem.row < WARM_UP_ROWS:
            return
        index = problem.row - WARM_UP_ROWS
        age = self._youngest_failing(ages[index - 1] if index else WARM_UP_ROWS - 1, ages[index])

        longest = self._affordable(min(age + 1, MOST_HISTORY_ROWS), MOST_HISTORY_SECONDS)
        for rows in self._growing_lengths(longest):
            self._run_history(rows)
        if age >= longest:  # otherwise, a real history has shown that nothing goes wrong there
            self._fail_if_no_index_explains(age)

    def _run_history(self, rows: int) -> None:
        """Repeat the row with no counter set. A problem here is a real one."""
        outcome, values = self._run_for_real(rows)
        problem = self._reruns.assess(self._attempt(rows), outcome)
        if isinstance(problem, Problem):
            raise blamed_failure(self._reruns, problem)
        self._follow(values)

    def _problem_at(self, later_ages: Sequence[int]) -> Problem | None:
        """Run the warm-up and then these ages, and return the first problem."""
        ages = np.array([*range(WARM_UP_ROWS), *later_ages])
        outcome, values = self._run_at(ages)
        problem = self._reruns.assess(self._attempt(len(ages)), outcome)
        if not isinstance(problem, Problem):
            self._require_on_course(ages, values)
            return None
        if not isinstance(outcome, Fault):
            # The row that goes wrong may itself set a counter back. That only excuses it if it follows a jump in age.
            follows_jump = problem.row > 0 and ages[problem.row] - ages[problem.row - 1] > 1
            self._require_on_course(ages[: problem.row + 1 if follows_jump else problem.row], values)
        elif problem.row > WARM_UP_ROWS:  # a fault hides what the rows before it did
            return self._problem_at(later_ages[: problem.row - WARM_UP_ROWS]) or problem
        return problem

    def _youngest_failing(self, passing: int, failing: int) -> int:
        """Halve the way between an age that passes and one that fails, down to neighbours."""
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if self._problem_at([middle]):
                failing = middle
            else:
                passing = middle
        return failing

    def _fail_if_no_index_explains(self, age: int) -> None:
        """Raise for a problem at an age that no real history reaches, if a counter wraps there or it is out of RAM.

        An index that was set forward too far fails once it leaves its array, which is at a smaller age than RAM has
        bytes, and for no reason of its type.
        """
        image = self._reruns.rehearsal.target.image
        ram_bytes = sum(section.size for section in image.sections if section.in_ram)
        wrapping = [counter for counter in self._counters if {age - 1, age} & set(counter.wraps())]
        if not wrapping and age <= max(ram_bytes, MOST_HISTORY_ROWS):
            return
        lead_in = range(max(age - _LEAD_IN_ROWS, WARM_UP_ROWS), age + 1)
        problem = self._problem_at(lead_in)
        if problem is None or problem.row != WARM_UP_ROWS + len(lead_in) - 1:
            return
        self._look_for_limits(age)
        rows = self._affordable(LONG_LEAD_IN_ROWS, SECOND_LOOK_SECONDS)
        if rows > _LEAD_IN_ROWS and not self._problem_at(range(max(age - rows, WARM_UP_ROWS), age + 1)):
            return

        suspects = wrapping or self._counters
        ages = np.array([*range(WARM_UP_ROWS), *lead_in])
        raise self._failure_at(ages, problem, suspects, self._state_option(suspects))

    def _state_option(self, suspects: list[GrowingInteger]) -> str:
        """Say how a test promises that other code sets these counters back."""
        if not all(counter.state for counter in suspects):
            return "name it in the model's state=, as in 'filter->count'"
        pieces = self._reruns.rehearsal.bound.layout.pieces
        state = [variable.name for variable in self._conditions.restored]
        state += [pieces[number].form.name for number in sorted(self._conditions.renewed)]
        state += [str(counter.state) for counter in suspects]
        return f"make the model with state={list(dict.fromkeys(state))}"
