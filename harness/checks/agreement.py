"""Does the firmware compute what its reference does, on every input?"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.values import Array, is_finite
from harness.checks.failure import show
from harness.checks.reference import changed_decisions, check_comparable, decide, expected_outputs
from harness.checks.run import run_check
from harness.checks.trial import Batch, Lines, Summary, Verdict
from harness.errors import HarnessError
from harness.results import Results
from harness.target import Model

_MOST_GOALS = 128  # output elements whose extremes a search climbs to


def assert_agrees(
    model: Model,
    reference: Callable[..., Any],
    *,
    atol: float | Sequence[float] | None = None,
    rtol: float | None = None,
    raw: bool = False,
    decision: Callable[..., Any] | None = None,
    margin: float = 0,
    max_changed: int = 0,
    **options: Any,
) -> Summary:
    """Require |firmware - reference| <= atol + rtol * |reference| of every output, or the same decision, or both.

    `reference` takes one batch of raw values per Input and returns real values, one row per prediction; with `raw`,
    it returns raw ones. `decision` takes such values and returns one decision per row. A decision may differ where the
    reference is within `margin` of deciding so too, and up to `max_changed` others may. With no tolerance and no
    decision, the outputs must be equal. The `options` are inputs, stream, seed, examples, effort and executor.
    """
    check_comparable(model, reference)
    atols = list(atol) if isinstance(atol, tuple | list) else [0 if atol is None else atol] * len(model.outputs)
    if len(atols) != len(model.outputs):
        raise HarnessError(f"atol is one number, or one for each of the {len(model.outputs)} outputs; got {atol!r}")
    for name, value in (*(("atol", each) for each in atols), ("rtol", rtol or 0), ("margin", margin)):
        if not (is_finite(value) and value >= 0):  # type: ignore[operator]
            raise HarnessError(f"{name} must be a finite number of at least 0, got {value!r}")
    if not (isinstance(max_changed, numbers.Integral) and max_changed >= 0):
        raise HarnessError(f"max_changed must be a whole number of at least 0, got {max_changed!r}")
    if not callable(decision) and (decision is not None or margin or max_changed):
        raise HarnessError("a margin or max_changed needs decision=, a function that returns one decision per row")

    given = {
        "atol": atol,
        "rtol": rtol,
        "raw": raw or None,
        "decision": decision and "decision",
        "margin": margin or None,
    }
    call = "harness.assert_agrees(model, reference" + "".join(f", {k}={v}" for k, v in given.items() if v is not None)
    bounded = atol is not None or rtol is not None or decision is None
    rule = _Agreement(call, model, reference, atols if bounded else None, rtol or 0, raw, decision, margin, max_changed)
    return run_check(model, rule, **options)


def find_worst_error(model: Model, reference: Callable[..., Any], *, raw: bool = False, **options: Any) -> Summary:
    """Search for the input with the largest absolute error. Only a fault, NaN or infinity fails."""
    check_comparable(model, reference)
    call = f"harness.find_worst_error(model, reference{', raw=True' * raw}"
    return run_check(model, _Agreement(call, model, reference, [math.inf] * len(model.outputs), raw=raw), **options)


@dataclass
class _Agreement:
    call: str
    model: Model
    reference: Callable[..., Any]
    atols: list[Any] | None  # per output; None compares only the decision
    rtol: float = 0
    raw: bool = False
    decision: Callable[..., Any] | None = None
    margin: float = 0
    max_changed: int = 0
    changed_so_far: int = 0
    name: str = "agreement"

    def judge(self, batch: Batch, results: Results, counts: bool) -> Verdict:
        specs, raws = self.model.outputs, results.outputs
        sizes = [spec.size for spec in specs]
        expected = expected_outputs(self.model, self.reference, batch)
        with np.errstate(all="ignore"):
            reals = [
                raw if self.raw or spec.is_plain else spec.real(raw) for spec, raw in zip(specs, raws, strict=True)
            ]
            differences = list(map(_difference, reals, expected))
            error = _by_element(differences)
            allowed = np.repeat(self.atols or [math.inf] * len(specs), sizes)[:, None]
            allowed = allowed + self.rtol * abs(_by_element(expected)) if self.rtol else allowed
        worst = error.max(0)  # NaN or infinite if either side is
        finite = np.isfinite(worst)
        beyond: Array = error > allowed
        failed = beyond.any(0) | ~finite

        ours = theirs = changed = None
        if self.decision:
            ours, theirs = decide(self.decision, [r.astype(np.float64) for r in reals]), decide(self.decision, expected)
            changed = changed_decisions(self.decision, ours, theirs, expected, self.margin)
            self.changed_so_far += int(changed.sum()) if counts else 0
            if self.changed_so_far > self.max_changed:
                failed |= changed

        def explain(row: int) -> tuple[str, Lines]:
            name = self.model.name
            wrong = np.flatnonzero(beyond[:, row] | ~np.isfinite(error[:, row]))
            # Outputs in the order of the layers make this the first layer that disagrees.
            number = int(np.searchsorted(np.cumsum(sizes), wrong[0], "right")) if len(wrong) else len(specs) - 1
            columns = {"raw output": raws, "real output": reals, "reference": expected, "error": differences}
            lines = [(label, show(arrays[number][row])) for label, arrays in columns.items()]
            if len(specs) > 1 and len(wrong):
                name = f"{self.model.output_names[number]}, the first output of {name} that disagrees,"
            if not np.isfinite(differences[number][row]).all():
                side = "the reference" if np.isfinite(reals[number][row]).all() else name
                return f"{side} gives NaN or infinity, which agrees with nothing", lines
            if len(wrong):
                own = slice(sum(sizes[:number]), sum(sizes[: number + 1]))
                errors, limits = error[own, row], np.broadcast_to(allowed, error.shape)[own, row]
                index = int((errors - limits).argmax())
                where = f" at element {index}" if len(errors) > 1 else ""
                return f"{name} is off by {errors[index]:.7g}{where}; {limits[index]:.7g} is allowed", lines
            assert ours is not None
            assert theirs is not None
            many = f"; over {self.max_changed:,} decisions changed" if self.max_changed else ""
            return f"{name} decides {show(ours[row])}, its reference {show(theirs[row])}{many}", lines

        def goals() -> list[Array]:
            """The reference is the smoother guide. Where only decisions count, it may be no guide at all."""
            stride = -(-len(error) // _MOST_GOALS)
            values = np.vstack(
                [_by_element(side)[::stride] for side in ([expected] if self.atols else [expected, reals])]
            )
            return [(error - np.where(np.isinf(allowed), 0, allowed)).max(0), values, -values]

        errors = np.where(finite, worst, np.inf) if self.atols else None
        figures = errors, changed, ours, theirs, (reals[-1], expected[-1])
        return Verdict(results, failed, explain, goals, lambda: [_by_element(expected[-1:])[0]], *figures)


def _difference(real: Array, expected: Array) -> Array:
    if real.dtype.kind in "iu" and expected.dtype.kind in "iu" and real.itemsize == 8:
        return np.asarray(abs(real.astype(object) - expected.astype(object)), np.float64)  # past 2**53, floats round
    return np.asarray(abs(real.astype(np.float64, copy=False) - expected), np.float64)


def _by_element(arrays: list[Array]) -> Array:
    """One row per output element and one column per prediction, the order in which NumPy reduces them fastest."""
    return np.ascontiguousarray(np.concatenate([array.reshape(len(array), -1).T for array in arrays]), np.float64)
