"""Set the counters forward in a check that is no stream, where no prediction may depend on its age.

A counter that affects no output, status or budget passes at any age. A problem is reported only if a real history
repeats it, or if no index could have caused it.
"""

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
from harness.target.results import Results

_OLDEST_AGE = (1 << 32) + 1  # a week at 7,000 predictions a second, and enough to wrap 32 bits
_WAYPOINTS = [1 << bits for bits in range(8, 33, 4)]  # ages on the way there, at which an index would go astray
_LEAD_IN_ROWS = 8  # that must pass just before a problem


class AgedRow(Ageing):
    """Repeats one row, which must give the same outputs at every age."""

    def examine(self) -> None:
        self._run_history(self._affordable(FIRST_HISTORY_ROWS, FIRST_HISTORY_SECONDS))
        wraps = {wrap for counter in self._counters for wrap in counter.wraps()}
        stops = wraps | {waypoint for waypoint in _WAYPOINTS if waypoint < max(wraps)}
        near_stops = {stop + offset for stop in stops for offset in (-1, 0, 1)} | self._ages_near_turns()
        ages = sorted(age for age in near_stops if WARM_UP_ROWS <= age <= _OLDEST_AGE)
        age = self._youngest_failing(ages)
        if age is None:
            return

        longest = self._affordable(min(age + 1, MOST_HISTORY_ROWS), MOST_HISTORY_SECONDS)
        for rows in self._growing_lengths(longest):
            self._run_history(rows)
        if age >= longest:  # otherwise, a real history has shown that nothing goes wrong there
            self._fail_if_no_index_explains(age)

    def _problem_in(self, outcome: Results | Fault) -> Problem | None:
        problem = self._reruns.assess(self._attempt_of(outcome), outcome)
        return problem if isinstance(problem, Problem) else None

    def _run_history(self, rows: int) -> None:
        """Repeat the row with no counter set. A problem here is a real one."""
        outcome, values = self._run_for_real(rows)
        if problem := self._problem_in(outcome):
            raise blamed_failure(self._reruns, problem)
        self._follow(values)

    def _fail_if_no_index_explains(self, age: int) -> None:
        """Raise for a problem at an age that no real history reaches, if that is a wrap or a turn, or is out of RAM.

        An index that was set forward too far fails once it leaves its array, which is at a smaller age than RAM has
        bytes, and for no reason that its type or the code gives.
        """
        image = self._reruns.rehearsal.target.image
        ram_bytes = sum(section.size for section in image.sections if section.in_ram)
        wrapping = [counter for counter in self._counters if {age - 1, age} & set(counter.wraps())]
        if not wrapping and age not in self._ages_near_turns() and age <= max(ram_bytes, MOST_HISTORY_ROWS):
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
