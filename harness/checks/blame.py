"""Find what a failure in dirty memory or after other rows depends on, and describe it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness.calling.conditions import PATTERNS, Conditions
from harness.calling.plan import Role
from harness.checks import why
from harness.checks.failure import Unconfirmed, digits_apart, failure, fault_lines, show
from harness.checks.rerun import Attempt, Problem, Reruns, Symptom
from harness.checks.trial import MessageLines
from harness.errors import Fault, NoRoom
from harness.firmware.symbols import Symbol
from harness.target.capability import Capability

MOST_PASTED_ROWS = 4  # a check of this many given rows runs them all again, in their order

_MOST_SECONDS, _MOST_RUNS = 5, 100  # for each of shortening and blaming; the seconds are nominal
_MOST_BYTES = 128 << 20  # of variables that are restored in one run
_AGENT_PREFIXES = ("mcu_agent_", "mcu_port_")
_AUDITED_ROWS = 8

_Suspect = Symbol | int  # a variable, or the number of a buffer's piece


def report(reruns: Reruns, first: Problem) -> Exception:
    """Confirm a problem on as few rows as possible, and give the exception to raise."""
    trial = reruns.trial
    name = trial.model.name
    problem = _shortened(reruns, first)
    if problem is None:
        return Unconfirmed(
            f"{name} went wrong in dirty memory or after other rows, but not when that was run again; "
            "look for a stub or a register that answers differently each time, or a board that fails now and then"
        )
    if problem.attempt.conditions.is_dirty:
        problem, cause, remedies = _blame_dirt(reruns, problem)
        found, label = "with dirty memory and least alignment", "this time"
    else:
        cause, remedies = _blame_history(reruns, problem)
        found, label = "with rows run one after another", "last row"
    attempt, outcome, row = problem.attempt, problem.outcome, problem.row
    case = reruns.batch(attempt.picks)
    fault = outcome if isinstance(outcome, Fault) else None
    try:
        reruns.rehearsal.audit(tuple(a[:_AUDITED_ROWS] for a in case), attempt.conditions, stream=attempt.stream)
    except Fault as audited:
        fault = audited
    except NoRoom:
        pass

    lines: MessageLines = []
    if fault or isinstance(outcome, Fault):
        assert fault is not None
        headline, lines = f"{name} faults: {fault.cause}", [("depends on", cause), *fault_lines(fault)]
    elif problem.symptom is Symptom.OUTPUT:
        clean, seen = np.asarray(problem.clean), np.asarray(outcome.outputs[problem.output][row])
        index = int(np.argmax(clean.ravel().view(f"u{clean.itemsize}") != seen.ravel().view(f"u{clean.itemsize}")))
        digits = digits_apart(clean.flat[index], seen.flat[index])
        which = trial.model.output_names[problem.output] + f", element {index}" * (clean.size > 1)
        headline = f"the output of {name} depends on {cause}"
        lines = [("output", which), ("when clean", show(clean, index, digits)), (label, show(seen, index, digits))]
        if not attempt.conditions.skewed:
            lines += why.of_leftovers(trial, case, attempt.conditions, problem.output)
    elif problem.symptom is Symptom.STATUS:
        headline, lines = f"{name} {trial.explain_status(outcome, row)[0]}", [("depends on", cause)]
    else:
        headline, lines = f"{name} {trial.rule.excess(outcome, row)}", [("depends on", cause)]
    lines += [("remedy", remedy) for remedy in remedies]
    found += f", at prediction {len(attempt.picks):,}" * (len(attempt.picks) > 1)
    refused = problem.symptom is Symptom.STATUS
    paste = len(attempt.picks) <= MOST_PASTED_ROWS
    rerun = partial(reruns.run, attempt)
    return failure(
        trial, headline, case, lines, found, trial.again, fault=fault, refused=refused, paste=paste, rerun=rerun
    )


def single_causes(conditions: Conditions) -> Iterator[Conditions]:
    """Each kind of dirt alone."""
    clean = Conditions(pattern=conditions.pattern)
    yield from (replace(clean, dirty=frozenset([number])) for number in sorted(conditions.dirty))
    yield from [replace(clean, dirty_stack_bytes=conditions.dirty_stack_bytes)] * bool(conditions.dirty_stack_bytes)
    yield from (replace(clean, skewed=frozenset([number])) for number in sorted(conditions.skewed))


class _Tries:
    """Runs attempts until their share of time is spent. From then on, it runs nothing and says so."""

    def __init__(self, reruns: Reruns) -> None:
        self._reruns = reruns
        self._last_second = reruns.seconds + _MOST_SECONDS
        self._runs = 0

    @property
    def spent(self) -> bool:
        return self._runs >= _MOST_RUNS or (self._runs > 8 and self._reruns.seconds > self._last_second)

    def goes_wrong(self, attempt: Attempt) -> Problem | bool | None:
        """False if the attempt passes, and None if it was not run."""
        if self.spent:
            return None
        self._runs += 1
        try:
            return self._reruns.problem(attempt) or False
        except NoRoom:
            return None


def _shortened(reruns: Reruns, first: Problem) -> Problem | None:
    """None if it does not happen again."""
    tries = _Tries(reruns)

    def on(picks: object) -> Problem | None:
        problem = tries.goes_wrong(replace(first.attempt, picks=np.asarray(picks)))
        return problem if isinstance(problem, Problem) else None

    def cut(problem: Problem) -> Problem:
        """A board measures its stack for many rows at once, so the row that it names may be too early."""
        if problem.symptom is Symptom.BUDGET and Capability.STACK_PER_ROW not in reruns.trial.model.target.has:
            return problem
        return replace(problem, attempt=replace(problem.attempt, picks=problem.attempt.picks[: problem.row + 1]))

    picks, row = first.attempt.picks, first.row
    short = [picks[row : row + 1], *([picks[row - 1 : row + 1]] if row and first.attempt.stream else [])]
    problem = next(filter(None, map(on, [*short, cut(first).attempt.picks])), None)
    if problem is None:
        return None
    problem = cut(problem)
    span = len(problem.attempt.picks) // 2
    while span and not tries.spent:
        start = 0
        while start + span < len(problem.attempt.picks) and not tries.spent:
            shorter = on(np.delete(problem.attempt.picks, slice(start, start + span)))
            problem, start = (cut(shorter), start) if shorter else (problem, start + span)
        span //= 2
    return problem


def _blame_dirt(reruns: Reruns, problem: Problem) -> tuple[Problem, str, list[str]]:
    """The problem under the least dirt that brings it about, what that dirt is, and what to do."""
    tries = _Tries(reruns)
    all_dirt = problem.attempt.conditions
    for conditions in [*single_causes(all_dirt), Conditions(all_dirt.pattern, skewed=all_dirt.skewed)]:
        if isinstance(alone := tries.goes_wrong(replace(problem.attempt, conditions=conditions)), Problem):
            problem = alone
            break
    conditions, layout = problem.attempt.conditions, reruns.rehearsal.bound.layout
    byte = PATTERNS[conditions.pattern]
    dirt = "noise" if byte is None else f"bytes of {byte:#04x}"
    causes, remedies = [], []
    for number in sorted(conditions.dirty):
        piece = layout.pieces[number]
        kind = "Output" if piece.output else "Scratch"
        causes.append(f"what the {kind} {piece.form.name} held before the call ({dirt})")
        remedies.append(f"write it before it is read or returned; if the caller clears it, say {kind}(..., fill=0)")
    if conditions.dirty_stack_bytes:
        causes.append(f"what the stack or a spare register held before the call ({dirt})")
        remedies.append("look for a local variable or array that is read before it is set")
    for number in sorted(conditions.skewed):
        skew = conditions.skew(layout, number)
        causes.append(f"the alignment of {layout.pieces[number].form.name} ({skew} past a multiple of 8)")
        remedies.append(
            "its C type allows that; if callers promise more, give the buffer or the model align=4 or align=8"
        )
    return problem, ", and on ".join(causes), list(dict.fromkeys(remedies))


def _blame_history(reruns: Reruns, problem: Problem) -> tuple[str, list[str]]:
    """What earlier rows left behind, and what to do. It is whatever cures the problem when it is put back each time."""
    attempt, pieces = problem.attempt, reruns.rehearsal.bound.layout.pieces
    conditions, tries = attempt.conditions, _Tries(reruns)

    def cures(suspects: list[_Suspect]) -> bool:
        buffers = frozenset(suspect for suspect in suspects if isinstance(suspect, int))
        cleaner = replace(
            conditions,
            kept=conditions.kept - buffers,
            renewed=conditions.renewed | (buffers - conditions.kept),
            restored=(*conditions.restored, *(suspect for suspect in suspects if isinstance(suspect, Symbol))),
        )
        return tries.goes_wrong(replace(attempt, conditions=cleaner)) is False

    def narrow(suspects: list[_Suspect], given: list[_Suspect]) -> list[_Suspect]:
        """As few of `suspects` as cure it beside `given`. All of them are known to."""
        if len(suspects) == 1:
            return suspects
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        for half in (first, second):
            if cures(given + half):
                return narrow(half, given)
        needed = narrow(first, given + second)
        return needed + narrow(second, given + needed)

    def find(suspects: list[_Suspect]) -> list[_Suspect]:
        """A board may have no room to restore all at once, or may not survive it, so parts are tried too."""
        if suspects and cures(suspects):
            return narrow(suspects, [])
        if len(suspects) < 2 or tries.spent:
            return []
        return find(suspects[: len(suspects) // 2]) or find(suspects[len(suspects) // 2 :])

    guilty = find(_suspects(reruns, attempt))
    variables = [_plain_name(reruns, suspect) for suspect in guilty if isinstance(suspect, Symbol)]
    blanks = [pieces[suspect].form.name for suspect in guilty if suspect in conditions.kept]
    constants = [pieces[s].form.name for s in guilty if isinstance(s, int) and s not in conditions.kept]
    places = [f"the variable {name}" for name in variables] + [f"the buffer {name}" for name in constants + blanks]
    if not places or len(places) > 8:
        places = ["memory that could not be named, such as the heap or a peripheral"]
        variables = constants = []
    remedies = ["if the caller clears it, say so with fill=0"] * bool(blanks)
    if variables or constants or not blanks:
        named = [variable.name for variable in conditions.restored] + variables + constants
        listed = f", or make the model with state={named}" if variables or constants else ""
        remedies.append(f"reset it in each prediction; if it is meant to be remembered, pass stream=True{listed}")
    return f"what an earlier prediction left in {' and '.join(places)}", remedies


def _plain_name(reruns: Reruns, variable: Symbol) -> str:
    """As in the source, unless that is ambiguous. The suffix that GCC gives a static changes from build to build."""
    alike = [other for other in reruns.rehearsal.target.image.variables() if variable.word in other.name]
    is_unique = sum(other.word == variable.word for other in alike) == 1
    return variable.word if is_unique and variable.word in variable.name.split(".") else variable.display_name


def _suspects(reruns: Reruns, attempt: Attempt) -> list[_Suspect]:
    """The buffers that last from row to row, then as many variables as a run can restore, the smallest first."""
    rehearsal, conditions = reruns.rehearsal, attempt.conditions
    suspects: list[_Suspect] = [
        number
        for number, piece in enumerate(rehearsal.bound.layout.pieces)
        if number in conditions.kept
        or (piece.form.role is Role.CONSTANT and piece.form.by_pointer and number not in conditions.renewed)
    ]
    image, per_byte = rehearsal.target.image, rehearsal.target.costs.per_byte
    room = min(_MOST_BYTES, 1 / per_byte if per_byte else _MOST_BYTES) / len(attempt.picks)
    for symbol in sorted(image.variables(), key=lambda symbol: symbol.size):
        if not any(prefix in symbol.name for prefix in _AGENT_PREFIXES):
            room -= symbol.size
            if room < 0 and symbol.size > 8:
                break
            suspects.append(replace(symbol, address=symbol.address % (1 << 8 * image.word_bytes)))
    return suspects
