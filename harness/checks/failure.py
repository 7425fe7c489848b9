"""Confirm a failure, and write the exception that describes it."""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.plan import Role
from harness.checks.context import context
from harness.checks.formatting import MessageLines, labelled, show
from harness.checks.rule import Ruling
from harness.checks.trial import Trial
from harness.checks.why.entry import explain_ruling
from harness.errors import CheckFailed, CheckFaulted, CheckRefused, Fault, HarnessError, NoRoom
from harness.target.listening import Batch

AUDITED_STREAM_ROWS = 8  # an audit is slow, but gets at least so many rows from the start of a sequence
_AUDIT_SECONDS = 0.05  # the nominal time that the audited rows take in the usual, fast way

_LABEL_WIDTH = 12  # characters
_TEXT_WIDTH = 104
_MOST_PASTED = 120  # characters of an input in the line that reproduces a failure


class Unconfirmed(HarnessError):
    """An input failed once, and passed when it was run again alone."""


def confirmed_failure(
    trial: Trial, case: Batch, found: str, again: str, drawn: Sequence[str] = (), cause: MessageLines | None = None
) -> Exception:
    """Run a failing case once more, alone, and return the exception to raise. That is `Unconfirmed` if it passes.

    `found` and `again` are as for `failure`. `drawn` is what sensor strategies say that they drew for the case,
    and `cause` takes the place of the `why` entry if the caller already knows it.
    """
    model = trial.model
    outcome = trial.run(case)
    outcome = audit(trial, case) or outcome
    lines = [("sensor", description) for description in drawn] + (cause or [])
    if isinstance(outcome, Fault):
        headline = f"{model.name} faults: {outcome.cause}"
        return failure(trial, headline, case, lines + fault_lines(outcome), found, again, fault=outcome)
    if not outcome.failed.any():
        return Unconfirmed(
            f"{model.name} failed on the input {_show_case(trial, case)}, but passed when that was run again alone; "
            "look for a reference that depends on other rows, or a board that fails now and then"
        )
    row = int(outcome.failed.argmax())
    headline, details = outcome.explain(row)
    lines += details
    if model.status and model.status.failed(outcome.results.values)[row]:
        return failure(trial, headline, case, lines, found, again, refused=True)
    lines += trial.rule.diagnose(case, trial.stream)
    lines += _worst_error_seen(trial, outcome, row)
    lines += _scratch_advice(trial, case)
    if not cause:
        lines += labelled("why", explain_ruling(trial, tuple(array[: row + 1] for array in case), outcome))
    return failure(trial, headline, case, lines, found, again)


def audit(trial: Trial, batch: Batch) -> Fault | None:
    """Run rows in the target's most watchful way, and return any fault. Of a long stream, only the start is run."""
    rows = max(int(_AUDIT_SECONDS / trial.seconds_per_row()), AUDITED_STREAM_ROWS)
    try:
        trial.model.audit(*(array[:rows] for array in batch), stream=trial.stream)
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
    """Return the exception for a failure that has been confirmed.

    `found` says how the case was found. The message ends with a call that fails again, which has the case pasted in if
    it is short, and otherwise the arguments `again`. `paste` is false where a check of the case alone might pass.
    `refused` marks an error status. `rerun` runs the case as it failed, if that was not in the check's usual way.
    """
    error: CheckFailed
    if fault:
        error = CheckFaulted()
        vars(error).update(vars(fault))
    else:
        error = CheckRefused() if refused else CheckFailed()

    arguments = [trial.rule.call, (paste and _pasted(case)) or again]
    if trial.where is not None:
        arguments.append("where=where")
    if trial.stream:
        arguments.append("stream=True")
    reproduce = f"{', '.join(arguments)})"
    entries = [
        ("input", _show_case(trial, case)),
        *details,
        ("target", trial.place),
        ("found", f"{found}; confirmed"),
    ]
    lines = []
    for label, text in entries:
        lines += labelled(label, textwrap.wrap(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False))
    lines.append(("reproduce", reproduce))  # never wrapped, so that it can be copied

    error.args = ("\n".join([headline, *(_indented(label, text) for label, text in lines)]),)
    error.entries = [*entries, ("reproduce", reproduce)]
    error.input = trial.as_input(case)
    error.case = case
    if context.on_failure:
        context.on_failure(error, rerun or (lambda: trial.run(case)))
    return error


def fault_lines(fault: Fault) -> MessageLines:
    """Return the place of a fault, and the calls that led there if there are any."""
    frames = fault.backtrace if len(fault.backtrace) > 1 else ()
    return labelled("where", [fault.place, *frames])


def _indented(label: str, text: str) -> str:
    start = f"{label}:" if label else ""
    return f"  {start:<{_LABEL_WIDTH}} {text}"


def _pasted(case: Batch) -> str | None:
    """Return a case as the source text of an `inputs=` argument, or None if that would be too long."""
    if sum(array.size for array in case) > _MOST_PASTED:
        return None
    literals = [repr(array.tolist()).replace("nan", "np.nan").replace("inf", "np.inf") for array in case]
    if sum(map(len, literals)) > _MOST_PASTED:
        return None
    return f"inputs={literals[0]}" if len(case) == 1 else f"inputs=({', '.join(literals)})"


def _show_case(trial: Trial, case: Batch) -> str:
    values = trial.as_input(case)
    return "; ".join(map(show, values)) if len(case) > 1 else show(values)


def _worst_error_seen(trial: Trial, ruling: Ruling, row: int) -> MessageLines:
    """Give the largest error of any input, as shrinking ends just past the tolerance, where all looks like rounding."""
    if ruling.errors is None or not trial.largest_error > ruling.errors[row]:
        return []
    size = f"off by {trial.largest_error:.7g}" if np.isfinite(trial.largest_error) else "NaN or infinity"
    return [("worst seen", f"{size}, on another input")]


def _scratch_advice(trial: Trial, case: Batch) -> MessageLines:
    """Give a remedy if a stream fails only because its Scratch is cleared between rows."""
    rehearsal = trial.model.rehearsal
    if not (trial.stream and rehearsal):
        return []
    pieces = rehearsal.bound.layout.pieces
    scratch = {number: piece.form.name for number, piece in enumerate(pieces) if piece.form.role is Role.SCRATCH}
    if not scratch:
        return []
    try:
        results = rehearsal.run(case, Conditions(kept=frozenset(scratch)), stream=True)
    except (Fault, NoRoom):
        return []
    if trial.rule.judge(case, results, False).failed.any():
        return []
    names = ", ".join(scratch.values())
    return [("remedy", f"a Scratch does not keep its contents from row to row; pass a NumPy array for {names}")]
