"""Set the counters forward in a check that is no stream, where no prediction may depend on its age.

A counter that affects no output, status or budget passes at any age. A problem is reported only if a real history
repeats it, or if no index could have caused it.
"""

from harness.checks.ageing import (
    FIRST_HISTORY_ROWS,
    FIRST_HISTORY_SECONDS,
    MOST_HISTORY_ROWS,
    MOST_HISTORY_SECONDS,
    Ageing,
    ages_near,
)
from harness.checks.blame import blamed_failure
from harness.checks.counters import GrowingInteger
from harness.checks.rerun import Problem
from harness.errors import Fault
from harness.target.results import Results

_OLDEST_AGE = (1 << 32) + 1  # a week at 7,000 predictions a second, and enough to wrap 32 bits
_WAYPOINTS = [1 << bits for bits in range(8, 33, 4)]  # ages on the way there, at which an index would go astray


class AgedRow(Ageing):
    """Repeats one row, which must give the same outputs at every age."""

    def examine(self) -> None:
        self._run_history(self._affordable(FIRST_HISTORY_ROWS, FIRST_HISTORY_SECONDS))
        wraps = {wrap for counter in self._counters for wrap in counter.wraps()}
        stops = wraps | {waypoint for waypoint in _WAYPOINTS if waypoint < max(wraps)}
        self._examine_near(stops | self._turns)
        self._examine_near(self._multiples())  # apart, as a problem there that is explained away would hide a wrap

    def _examine_near(self, stops: set[int]) -> None:
        age = self._youngest_failing(ages_near(stops, _OLDEST_AGE))
        if age is None:
            return

        longest = self._affordable(min(age + 1, MOST_HISTORY_ROWS), MOST_HISTORY_SECONDS)
        for rows in self._growing_lengths(longest):
            self._run_history(rows)
        if age < longest:  # a real history has shown that nothing goes wrong there
            return
        wrapping = [counter for counter in self._counters if {age - 1, age} & set(counter.wraps())]
        if wrapping or not self._may_be_an_index(age):
            suspects = wrapping or self._counters
            self._fail_unless_a_jump_explains(age, suspects, self._state_option(suspects))

    def _problem_in(self, outcome: Results | Fault) -> Problem | None:
        problem = self._reruns.assess(self._attempt_of(outcome), outcome)
        return problem if isinstance(problem, Problem) else None

    def _run_history(self, rows: int) -> None:
        """Repeat the row with no counter set. A problem here is a real one."""
        outcome, values = self._run_for_real(rows)
        if problem := self._problem_in(outcome):
            raise blamed_failure(self._reruns, problem)
        self._follow(values)

    def _state_option(self, suspects: list[GrowingInteger]) -> str:
        """Say how a test promises that other code sets these counters back."""
        if not all(counter.state for counter in suspects):
            return "name it in the model's state=, as in 'filter->count'"
        pieces = self._reruns.rehearsal.bound.layout.pieces
        state = [variable.name for variable in self._conditions.restored]
        state += [pieces[number].form.name for number in sorted(self._conditions.renewed)]
        state += [str(counter.state) for counter in suspects]
        return f"make the model with state={list(dict.fromkeys(state))}"
