"""Confirm a failure and describe it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import Batch, Trial
from harness.errors import CheckFailed, CheckFaulted, Fault, HarnessError
from harness.sensors.shapes import NOTE

_MOST_VALUES = 512  # in a line that users are meant to paste
_MOST_SHOWN = 100


def report(trial: Trial, case: Batch, found: str, again: str, notes: Iterable[str] = ()) -> Exception:
    """Run the case once more, alone, and give the exception to raise.

    `again` holds the arguments that find the case anew, for when it is too long to print.
    """
    model = trial.model
    outcome = trial.run(case)
    shown = "; ".join(show(array if trial.stream else array[0]) for array in case)
    error: CheckFailed
    if isinstance(outcome, Fault):
        error = CheckFaulted()
        error.__dict__.update(outcome.__dict__)
        headline, details = f"{model.name} faults: {outcome.cause}", [("where", outcome.place)]
        details += [("", frame) for frame in outcome.backtrace if len(outcome.backtrace) > 1]
    elif outcome.failed.any():
        error = CheckFailed()
        headline, details = outcome.explain(int(outcome.failed.argmax()))
    else:
        return HarnessError(
            f"{model.name} failed on the input {shown}, but passed when that was run again alone; "
            "look for a reference that depends on other rows, or a board that fails now and then"
        )

    if sum(array.size for array in case) <= _MOST_VALUES:
        literals = [repr(array.tolist()).replace("nan", "np.nan").replace("inf", "np.inf") for array in case]
        again = f"inputs={literals[0]}" if len(case) == 1 else f"inputs=({', '.join(literals)})"
    lines = [
        ("input", shown),
        *(("sensor", note.removeprefix(NOTE)) for note in notes if note.startswith(NOTE)),
        *details,
        ("target", str(model.target)),
        ("found", f"{found}; confirmed"),
        ("reproduce", f"{trial.rule.call}, {again}{', stream=True' if trial.stream else ''})"),
    ]
    error.args = ("\n".join([headline, *(f"  {label + ':' * bool(label):<12} {text}" for label, text in lines)]),)
    error.input = trial.as_input(case)
    error.case = case
    return error


def show(values: Array) -> str:
    array = np.asarray(values)
    formatter: Any = {"float_kind": "{:.7g}".format, "int_kind": str}
    if array.size <= _MOST_SHOWN:
        return " ".join(np.array2string(array, separator=", ", formatter=formatter).split())
    nonzero = np.flatnonzero(array)
    start = min(int(nonzero[0]), array.size - 8) if len(nonzero) else 0
    return (
        f"shape {array.shape}, {len(nonzero):,} non-zero, {show(array.min())} to {show(array.max())}; "
        f"from element {start:,}: {show(array.ravel()[start : start + 8])[:-1]}, ...]"
    )
