"""Find what a failure in dirty memory or after other rows depends on, and describe it.

The problem is first repeated on as few rows as possible. Dirt is then blamed by trying each kind alone, and history by
putting buffers and variables back before each row until the problem goes away.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness.calling.conditions import PATTERNS, Conditions
from harness.calling.plan import Role
from harness.calling.values import Array
from harness.checks.failure import AUDITED_STREAM_ROWS, Unconfirmed, failure, fault_lines
from harness.checks.formatting import MessageLines, digits_apart, labelled, show
from harness.checks.rerun import Attempt, Problem, Reruns, Symptom, at_data_address, rows_with_other_bits
from harness.checks.why.entry import explain_leftovers
from harness.errors import CheckFailed, Fault, NoRoom
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol
from harness.target.capability import Capability

MOST_PASTED_ROWS = 4  # a check of this many given rows runs them all again, in their order

# Shortening and blaming each get this much.
_MOST_SECONDS = 5  # nominal
_FEWEST_RUNS = 8  # however long they take
_MOST_RUNS = 100

_MOST_RESTORED_BYTES = 128 << 20  # of variables, over all the rows of one run
_SMALL_VARIABLE_BYTES = 8  # one of these is a suspect even where there is no room for more
_MOST_NAMED = 8  # a cause that lies in more places than this has not really been found
_AGENT_PREFIXES = ("mcu_agent_", "mcu_port_")  # restoring these variables would break a board's line

_Suspect = Symbol | int  # a variable, or the number of a buffer's piece


def blamed_failure(reruns: Reruns, first: Problem) -> Exception:
    """Confirm a problem on as few rows as possible, find what it depends on, and return the exception to raise."""
    trial = reruns.trial
    problem = _shortened(reruns, first)
    if problem is None:
        return Unconfirmed(
            f"{trial.model.name} went wrong in dirty memory or after other rows, but not when that was run again; "
            "look for a stub or a register that answers differently each time, or a board that fails now and then"
        )
    if problem.attempt.conditions.is_dirty:
        problem = _with_least_dirt(reruns, problem)
        cause = describe_dirt(reruns, problem.attempt.conditions)
        remedies = _remedies_for_dirt(reruns, problem.attempt.conditions)
        found = "with dirty memory and least alignment"
    else:
        cause, remedies = _blame_history(reruns, problem.attempt)
        found = "with rows run one after another"
    attempt = problem.attempt
    if len(attempt.picks) > 1:
        found += f", at prediction {len(attempt.picks):,}"

    case = reruns.batch(attempt.picks)
    try:
        start = tuple(array[:AUDITED_STREAM_ROWS] for array in case)
        reruns.rehearsal.audit(start, attempt.conditions, stream=attempt.stream)
    except Fault as fault:
        problem = replace(problem, symptom=Symptom.FAULT, outcome=fault)
    except NoRoom:
        pass
    advice = [("remedy", remedy) for remedy in remedies]
    if problem.symptom is Symptom.OUTPUT and not attempt.conditions.skewed:
        advice = labelled("why", explain_leftovers(trial, case, attempt.conditions, problem.output)) + advice
    return failure_for(reruns, problem, attempt.picks, cause, advice, found, partial(reruns.run, attempt))


def failure_for(
    reruns: Reruns,
    problem: Problem,
    picks: Array,
    cause: str,
    advice: MessageLines,
    found: str,
    rerun: Callable[[], object],
) -> CheckFailed:
    """Return the exception for a problem that depends on `cause`. `picks` are the rows to report as its input."""
    trial = reruns.trial
    name = trial.model.name
    outcome = problem.outcome
    lines = [("depends on", cause)]
    if isinstance(outcome, Fault):
        headline = f"{name} faults: {outcome.cause}"
        lines += fault_lines(outcome)
    elif problem.symptom is Symptom.OUTPUT:
        headline = f"the output of {name} depends on {cause}"
        lines = _output_lines(reruns, problem, np.asarray(outcome.outputs[problem.output][problem.row]))
    elif problem.symptom is Symptom.STATUS:
        headline, _ = trial.explain_status(outcome, problem.row)
    else:
        headline = f"{name} {trial.rule.excess(outcome, problem.row)}"
    return failure(
        trial,
        headline,
        reruns.batch(picks),
        lines + advice,
        found,
        trial.again,
        fault=outcome if isinstance(outcome, Fault) else None,
        refused=problem.symptom is Symptom.STATUS,
        paste=len(picks) <= MOST_PASTED_ROWS,
        rerun=rerun,
    )


def single_causes(conditions: Conditions) -> Iterator[Conditions]:
    """Yield conditions that each have only one of the kinds of dirt in these."""
    clean = Conditions(pattern=conditions.pattern)
    for number in sorted(conditions.dirty):
        yield replace(clean, dirty=frozenset([number]))
    if conditions.dirty_stack_bytes:
        yield replace(clean, dirty_stack_bytes=conditions.dirty_stack_bytes)
    for number in sorted(conditions.skewed):
        yield replace(clean, skewed=frozenset([number]))


def describe_dirt(reruns: Reruns, conditions: Conditions) -> str:
    """Say what is dirty under these conditions, in words that follow "depends on"."""
    layout = reruns.rehearsal.bound.layout
    byte = PATTERNS[conditions.pattern]
    dirt = "noise" if byte is None else f"bytes of {byte:#04x}"
    causes = []
    for number in sorted(conditions.dirty):
        name = layout.pieces[number].form.name
        causes.append(f"what the {_kind_of_buffer(reruns, number)} {name} held before the call ({dirt})")
    if conditions.dirty_stack_bytes:
        causes.append(f"what the stack or a spare register held before the call ({dirt})")
    for number in sorted(conditions.skewed):
        name = layout.pieces[number].form.name
        causes.append(f"the alignment of {name} ({conditions.skew(layout, number)} past a multiple of 8)")
    return ", and on ".join(causes)


def name_in_source(image: Image, variable: Symbol) -> str:
    """Return a variable's name without the suffix that GCC gives a static, unless that is ambiguous.

    The suffix changes from build to build, so a test that had it in `state=` would soon break.
    """
    alike = [other for other in image.variables() if variable.word in other.name]
    is_unique = sum(other.word == variable.word for other in alike) == 1
    return variable.word if is_unique and variable.word in variable.name.split(".") else variable.display_name


def _output_lines(reruns: Reruns, problem: Problem, seen: Array) -> MessageLines:
    clean = np.asarray(problem.clean)
    element = int(rows_with_other_bits(clean.ravel(), seen.ravel()).argmax())
    digits = digits_apart(clean.flat[element], seen.flat[element])
    name = reruns.trial.model.output_names[problem.output]
    return [
        ("output", f"{name}, element {element}" if clean.size > 1 else name),
        ("when clean", show(clean, element, digits)),
        ("this time" if problem.attempt.conditions.is_dirty else "last row", show(seen, element, digits)),
    ]


class _Tries:
    """Runs attempts until their share of time is spent. From then on, it runs nothing."""

    def __init__(self, reruns: Reruns) -> None:
        self._reruns = reruns
        self._last_second = reruns.seconds + _MOST_SECONDS
        self._runs = 0

    @property
    def spent(self) -> bool:
        return self._runs >= _MOST_RUNS or (self._runs > _FEWEST_RUNS and self._reruns.seconds > self._last_second)

    def problem(self, attempt: Attempt) -> Problem | None:
        """Return the problem of an attempt, or None if it passes or could not be run."""
        outcome = self._judge(attempt)
        return outcome if isinstance(outcome, Problem) else None

    def passes(self, attempt: Attempt) -> bool:
        """Tell whether an attempt was run and had no problem."""
        outcome = self._judge(attempt)
        return outcome is not None and not isinstance(outcome, Problem)

    def _judge(self, attempt: Attempt) -> object:
        if self.spent:
            return None
        self._runs += 1
        try:
            return self._reruns.judge(attempt)
        except NoRoom:
            return None


def _shortened(reruns: Reruns, first: Problem) -> Problem | None:
    """Return the problem on as few of its rows as time allows, or None if it does not happen again."""
    tries = _Tries(reruns)

    def up_to_its_row(problem: Problem) -> Problem:
        if problem.symptom is Symptom.BUDGET and Capability.STACK_PER_ROW not in reruns.trial.model.target.has:
            return problem  # a board measures its stack for many rows at once, so the row named may be too early
        return replace(problem, attempt=replace(problem.attempt, picks=problem.attempt.picks[: problem.row + 1]))

    def problem_with(picks: Array) -> Problem | None:
        problem = tries.problem(replace(first.attempt, picks=picks))
        return problem and up_to_its_row(problem)

    row = first.row
    problem = problem_with(first.attempt.picks[row : row + 1])
    if problem is None and row and first.attempt.stream:
        problem = problem_with(first.attempt.picks[row - 1 : row + 1])
    problem = problem or problem_with(up_to_its_row(first).attempt.picks)
    if problem is None:
        return None

    span = len(problem.attempt.picks) // 2  # of the rows that are left out at a time
    while span and not tries.spent:
        start = 0
        while start + span < len(problem.attempt.picks) and not tries.spent:
            if shorter := problem_with(np.delete(problem.attempt.picks, slice(start, start + span))):
                problem = shorter
            else:
                start += span
        span //= 2
    return problem


def _with_least_dirt(reruns: Reruns, problem: Problem) -> Problem:
    """Return the problem under one kind of dirt, or under poor alignment alone, if either brings it about."""
    tries = _Tries(reruns)
    all_dirt = problem.attempt.conditions
    for conditions in [*single_causes(all_dirt), Conditions(all_dirt.pattern, skewed=all_dirt.skewed)]:
        if alone := tries.problem(replace(problem.attempt, conditions=conditions)):
            return alone
    return problem


def _remedies_for_dirt(reruns: Reruns, conditions: Conditions) -> list[str]:
    kinds = dict.fromkeys(_kind_of_buffer(reruns, number) for number in sorted(conditions.dirty))
    remedies = [
        f"write it before it is read or returned; if the caller clears it, say {kind}(..., fill=0)" for kind in kinds
    ]
    if conditions.dirty_stack_bytes:
        remedies.append("look for a local variable or array that is read before it is set")
    if conditions.skewed:
        remedies.append(
            "its C type allows that; if callers promise more, give the buffer or the model align=4 or align=8"
        )
    return remedies


def _kind_of_buffer(reruns: Reruns, number: int) -> str:
    return "Output" if reruns.rehearsal.bound.layout.pieces[number].output else "Scratch"


def _blame_history(reruns: Reruns, attempt: Attempt) -> tuple[str, list[str]]:
    """Say where earlier rows have left what spoils an attempt, in words that follow "depends on", and the remedies."""
    conditions = attempt.conditions
    pieces = reruns.rehearsal.bound.layout.pieces
    guilty = _Cures(reruns, attempt).find(_suspects(reruns, attempt))
    image = reruns.rehearsal.target.image
    variables = [name_in_source(image, suspect) for suspect in guilty if isinstance(suspect, Symbol)]
    buffers = [suspect for suspect in guilty if isinstance(suspect, int)]
    constants = [pieces[number].form.name for number in buffers if number not in conditions.kept]
    blanks = [pieces[number].form.name for number in buffers if number in conditions.kept]

    places = [f"the variable {name}" for name in variables] + [f"the buffer {name}" for name in constants + blanks]
    state = variables + constants
    if not 0 < len(places) <= _MOST_NAMED:
        places = ["memory that could not be named, such as the heap or a peripheral"]
        state = []
    remedies = ["if the caller clears it, say so with fill=0"] if blanks else []
    reset = "reset it in each prediction; if it is meant to be remembered, pass stream=True"
    if state:
        already_named = [variable.name for variable in conditions.restored]
        remedies.append(f"{reset}, or make the model with state={already_named + state}")
    elif not blanks:
        remedies.append(reset)
    return f"what an earlier prediction left in {' and '.join(places)}", remedies


class _Cures:
    """Looks for the few suspects that *cure* an attempt: it passes if they are put back before each row."""

    def __init__(self, reruns: Reruns, attempt: Attempt) -> None:
        self._attempt = attempt
        self._tries = _Tries(reruns)

    def find(self, suspects: list[_Suspect]) -> list[_Suspect]:
        """Return as few of the suspects as cure the attempt, or none.

        A board may have no room to restore all at once, or may not survive it, so halves are tried too.
        """
        if suspects and self._cure(suspects):
            return self._narrow(suspects, [])
        if len(suspects) < 2 or self._tries.spent:
            return []
        middle = len(suspects) // 2
        return self.find(suspects[:middle]) or self.find(suspects[middle:])

    def _narrow(self, suspects: list[_Suspect], given: list[_Suspect]) -> list[_Suspect]:
        """Return as few of the suspects as cure the attempt together with `given`. All of them are known to."""
        if len(suspects) == 1:
            return suspects
        first = suspects[: len(suspects) // 2]
        second = suspects[len(first) :]
        for half in (first, second):
            if self._cure(given + half):
                return self._narrow(half, given)
        needed = self._narrow(first, given + second)
        return needed + self._narrow(second, given + needed)

    def _cure(self, suspects: list[_Suspect]) -> bool:
        conditions = self._attempt.conditions
        buffers = frozenset(suspect for suspect in suspects if isinstance(suspect, int))
        cleaner = replace(
            conditions,
            kept=conditions.kept - buffers,
            renewed=conditions.renewed | (buffers - conditions.kept),
            restored=(*conditions.restored, *(suspect for suspect in suspects if isinstance(suspect, Symbol))),
        )
        return self._tries.passes(replace(self._attempt, conditions=cleaner))


def _suspects(reruns: Reruns, attempt: Attempt) -> list[_Suspect]:
    """Return the buffers that last from row to row, then as many variables as a run can restore, the smallest first."""
    target = reruns.rehearsal.target
    conditions = attempt.conditions
    suspects: list[_Suspect] = []
    for number, piece in enumerate(reruns.rehearsal.bound.layout.pieces):
        is_constant_buffer = piece.form.role is Role.CONSTANT and piece.form.by_pointer
        if number in conditions.kept or (is_constant_buffer and number not in conditions.renewed):
            suspects.append(number)

    bytes_per_run: float = _MOST_RESTORED_BYTES
    if target.costs.per_byte:
        bytes_per_run = min(bytes_per_run, 1 / target.costs.per_byte)  # what a board's line carries in a second
    room = bytes_per_run / len(attempt.picks)
    for variable in sorted(target.image.variables(), key=lambda variable: variable.size):
        if not any(prefix in variable.name for prefix in _AGENT_PREFIXES):
            room -= variable.size
            if room < 0 and variable.size > _SMALL_VARIABLE_BYTES:
                break
            suspects.append(at_data_address(target.image, variable))
    return suspects
