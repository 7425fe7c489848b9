"""Confirm a failure and describe it."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.plan import Role
from harness.checks import why
from harness.checks.context import context
from harness.checks.reference import wrapped_rows
from harness.checks.trial import MessageLines, Ruling, Trial
from harness.errors import CheckFailed, CheckFaulted, CheckRefused, Fault, HarnessError, NoRoom
from harness.networks.references import Reference
from harness.sensors.shapes import NOTE
from harness.target.listening import Batch

_WIDTH = 104  # of a line's text, after its label
_MOST_PASTED = 120  # characters of an input in the line that reproduces a failure
_MOST_SHOWN = 100  # elements of an input
_FEW = 4  # so few elements that none needs a mark
_AROUND = 3  # elements on each side of a marked one
_AUDIT_SECONDS, _FEWEST_AUDITED = 0.05, 8  # nominal seconds of the fast way, and rows of a stream


class Unconfirmed(HarnessError):
    """An input failed once, and passed when it was run again alone."""


def report(trial: Trial, case: Batch, found: str, again: str, notes: Iterable[str] = ()) -> Exception:
    """Run the case once more, alone, and give the exception to raise.

    `again` holds the arguments that find the case anew, for when it is too long to print.
    """
    model = trial.model
    outcome = trial.run(case)
    outcome = audit(trial, case) or outcome
    sensors = [("sensor", note.removeprefix(NOTE)) for note in notes if note.startswith(NOTE)]
    if isinstance(outcome, Fault):
        headline = f"{model.name} faults: {outcome.cause}"
        return failure(trial, headline, case, [*sensors, *fault_lines(outcome)], found, again, fault=outcome)
    if not outcome.failed.any():
        return Unconfirmed(
            f"{model.name} failed on the input {_shown(case, trial.stream)}, but passed when that was run again alone; "
            "look for a reference that depends on other rows, or a board that fails now and then"
        )
    row = int(outcome.failed.argmax())
    headline, details = outcome.explain(row)
    if model.status and model.status.failed(outcome.results.values)[row]:
        return failure(trial, headline, case, [*sensors, *details], found, again, refused=True)
    details += trial.rule.diagnose(case, trial.stream)
    details += _worst_error(trial, outcome, row) + _scratch_advice(trial, case)
    details += why.of_verdict(trial, tuple(array[: row + 1] for array in case), outcome)
    return failure(trial, headline, case, [*sensors, *details], found, again)


def report_wrap(trial: Trial, rows: Batch) -> None:
    """Raise if the reference wraps on any of these rows, which the firmware has passed."""
    model, reference = trial.model, trial.rule.reference
    if reference is None or trial.rule.raw or isinstance(reference, Reference):
        return
    wrapped, own, exact = wrapped_rows(model, reference, rows)
    if not len(wrapped):
        return
    row = int(wrapped[0])
    gaps = [np.ravel(abs(a[row].astype(np.float64) - b[row])) for a, b in zip(own, exact, strict=True)]
    number = int(np.argmax([gap.max() for gap in gaps]))
    index = int(gaps[number].argmax())
    types = " and ".join(dict.fromkeys(str(array.dtype) for array in rows if array.dtype.kind in "iu"))
    lines = [
        ("reference", show(own[number][row], index)),
        ("on int64", show(exact[number][row], index)),
        ("remedy", "convert first, as with x.astype(float); if the wrap is meant, pass raw=True"),
    ]
    headline = f"the reference wraps in {types}, so it cannot show that {model.name} does not"
    raise failure(trial, headline, trial.case(rows, row), lines, "by giving the reference int64", trial.again)


def audit(trial: Trial, case: Batch) -> Fault | None:
    """Let the target run a case in its most watchful way. Of a long stream, that is only the start."""
    rows = max(int(_AUDIT_SECONDS / trial.seconds_per_row()), _FEWEST_AUDITED)
    try:
        trial.model.audit(*(array[:rows] for array in case), stream=trial.stream)
    except Fault as fault:
        return fault
    return None


def failure(
    trial: Trial,
    headline: str,
    case: Batch,
    details: MessageLines,
    found: str,
    again: str,
    *,
    fault: Fault | None = None,
    refused: bool = False,
    paste: bool = True,
    rerun: Callable[[], object] | None = None,
) -> CheckFailed:
    """The exception for a confirmed failure. Without `paste`, a check of the case alone may not find it again.

    `rerun` runs the case as it failed, if that was not in the check's usual way.
    """
    error = CheckFaulted() if fault else CheckRefused() if refused else CheckFailed()
    error.__dict__.update(vars(fault) if fault else {})
    if paste and sum(array.size for array in case) <= _MOST_PASTED:
        literals = [repr(array.tolist()).replace("nan", "np.nan").replace("inf", "np.inf") for array in case]
        if sum(map(len, literals)) <= _MOST_PASTED:
            again = f"inputs={literals[0]}" if len(case) == 1 else f"inputs=({', '.join(literals)})"
    is_sequence = trial.stream or len(case[0]) > 1
    lines = [
        ("input", _shown(case, is_sequence)),
        *details,
        ("target", str(trial.model.target)),
        ("found", f"{found}; confirmed"),
    ]
    lines = [
        (label * (number == 0), part)
        for label, text in lines
        for number, part in enumerate(textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False))
    ]
    options = ", where=where" * (trial.where is not None) + ", stream=True" * trial.stream
    lines.append(("reproduce", f"{trial.rule.call}, {again}{options})"))
    error.args = ("\n".join([headline, *(f"  {label + ':' * bool(label):<12} {text}" for label, text in lines)]),)
    values = case if is_sequence else tuple(array[0] for array in case)
    error.input = values[0] if len(values) == 1 else values
    error.case = case
    if context.on_failure:
        context.on_failure(error, rerun or (lambda: trial.run(case)))
    return error


def fault_lines(fault: Fault) -> MessageLines:
    return [("where", fault.place), *(("", frame) for frame in fault.backtrace if len(fault.backtrace) > 1)]


def show(values: Any, mark: int | None = None, digits: int = 7) -> str:
    """An array as short text. With `mark`, the index of one element, it is that element between its neighbours."""
    array = np.asarray(values)
    formatter: Any = {"float_kind": f"{{:.{digits}g}}".format, "int_kind": str}
    if mark is not None and array.size > _FEW:
        start, stop = max(mark - _AROUND, 0), mark + _AROUND + 1
        texts = [show(value, digits=digits) for value in array.ravel()[start:stop]]
        texts[mark - start] = f">>{texts[mark - start]}<<"
        return f"[{', '.join(['...'] * (start > 0) + texts + ['...'] * (stop < array.size))}]"
    if array.size <= _MOST_SHOWN:
        return " ".join(np.array2string(array, separator=", ", formatter=formatter).split())
    nonzero = np.flatnonzero(array)
    start = min(int(nonzero[0]), array.size - 8) if len(nonzero) else 0
    return (
        f"shape {array.shape}, {len(nonzero):,} non-zero, {show(array.min())} to {show(array.max())}; "
        f"from element {start:,}: {show(array.ravel()[start : start + 8])[:-1]}, ...]"
    )


def digits_apart(first: Any, second: Any) -> int:
    """How many significant digits show that two numbers differ, and by about how much."""
    first, second = float(first), float(second)
    if first == second or not np.isfinite(first - second):
        return 7
    return int(np.clip(np.ceil(np.log10(max(abs(first), abs(second)) / abs(first - second))) + 2, 7, 17))


def _shown(case: Batch, is_sequence: bool) -> str:
    return "; ".join(show(array if is_sequence else array[0]) for array in case)


def _worst_error(trial: Trial, verdict: Ruling, row: int) -> MessageLines:
    """Shrinking ends just past the tolerance, where any fault looks like rounding."""
    if verdict.errors is None or not trial.largest_error > verdict.errors[row]:
        return []
    size = f"off by {trial.largest_error:.7g}" if np.isfinite(trial.largest_error) else "NaN or infinity"
    return [("worst seen", f"{size}, on another input")]


def _scratch_advice(trial: Trial, case: Batch) -> MessageLines:
    """Tell whether a stream fails only because its Scratch is cleared between rows."""
    rehearsal = trial.model.rehearsal
    if not (trial.stream and rehearsal):
        return []
    pieces = rehearsal.bound.layout.pieces
    scratch = {number: piece.form.name for number, piece in enumerate(pieces) if piece.form.role is Role.SCRATCH}
    try:
        results = rehearsal.run(case, Conditions(kept=frozenset(scratch)), stream=True) if scratch else None
    except (Fault, NoRoom):
        return []
    if results is None or trial.rule.judge(case, results, False).failed.any():
        return []
    names = ", ".join(scratch.values())
    return [("remedy", f"a Scratch does not keep its contents from row to row; pass a NumPy array for {names}")]
