"""Does the firmware compute what its reference does?"""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array, Output, is_finite
from harness.checks.failure import show
from harness.checks.run import run_check
from harness.checks.trial import Batch, Lines, Summary, Verdict
from harness.errors import HarnessError
from harness.target import Model, Results


def assert_agrees(
    model: Model,
    reference: Callable[..., Any],
    *,
    atol: float | None = None,
    rtol: float | None = None,
    decision: Callable[..., Any] | None = None,
    max_changed: int = 0,
    inputs: Any = None,
    stream: bool = False,
    seed: int | None = None,
    examples: int | None = None,
) -> Summary:
    """Require |firmware - reference| <= atol + rtol * |reference| of every output, or the same decision, or both.

    `reference` takes one batch of raw values per Input and returns real values, one row per prediction.
    `decision` takes such real values and returns one decision per row; up to `max_changed` of them may differ.
    With no tolerance and no decision, the outputs must be equal.
    """
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not (is_finite(value) and value >= 0):
            raise HarnessError(f"{name} must be a finite number of at least 0, got {value!r}")
    if not callable(reference) or not (decision is None or callable(decision)):
        raise HarnessError("the reference and the decision must be functions that take a batch, one row per prediction")
    if not (isinstance(max_changed, numbers.Integral) and max_changed >= 0) or (max_changed and decision is None):
        raise HarnessError(f"max_changed counts changed decisions and needs decision=; got {max_changed!r}")
    if isinstance(model, Model) and not model.outputs:
        raise HarnessError(f"{model.name} returns nothing and has no Output; give the model an Output to compare")
    rule = _Agreement(model, reference, atol, rtol, decision, max_changed)
    return run_check(model, rule, inputs, stream, seed, examples)


class _Agreement:
    def __init__(
        self,
        model: Model,
        reference: Callable[..., Any],
        atol: float | None,
        rtol: float | None,
        decision: Callable[..., Any] | None,
        max_changed: int,
    ) -> None:
        self._model = model
        self._reference = reference
        self._bounded = atol is not None or rtol is not None or decision is None
        self._atol, self._rtol = atol or 0, rtol or 0
        self._decision = decision
        self._max_changed = max_changed
        given = {"atol": atol, "rtol": rtol, "decision": decision and "decision"}
        options = "".join(f", {name}={value}" for name, value in given.items() if value is not None)
        self.call = f"harness.assert_agrees(model, reference{options}"
        self._changed = 0

    def judge(self, batch: Batch, results: Results, counts: bool) -> Verdict:
        specs, raws = self._model.outputs, results.outputs
        rows = len(results.cycles)
        expected = self._expected(batch, raws)
        with np.errstate(all="ignore"):
            reals = [spec.real(raw) for spec, raw in zip(specs, raws, strict=True)]
            differences = list(map(_difference, specs, raws, reals, expected))
            error = _by_element(differences)
            allowed = self._atol + (self._rtol * abs(_by_element(expected).astype(np.float64)) if self._rtol else 0)
        worst = error.max(0)  # NaN or infinite if either side is
        finite = np.isfinite(worst)
        beyond = np.any(error > allowed, axis=0) & self._bounded
        failed = beyond | ~finite

        changed = None
        if self._decision:
            ours, theirs = self._decide(reals, rows), self._decide(expected, rows)
            changed = (ours != theirs).reshape(rows, -1).any(1)
            self._changed += int(changed.sum()) if counts else 0
            if self._changed > self._max_changed:
                failed |= changed

        def explain(row: int) -> tuple[str, Lines]:
            name = self._model.name
            columns = {"raw output": raws, "real output": reals, "reference": expected, "error": differences}
            lines = [(label, "; ".join(show(array[row]) for array in arrays)) for label, arrays in columns.items()]
            if not finite[row]:
                side = "the reference" if all(np.isfinite(real[row]).all() for real in reals) else name
                return f"{side} gives NaN or infinity, which agrees with nothing", lines
            if beyond[row]:
                limit = np.broadcast_to(allowed, error.shape)[:, row]
                index = int((error[:, row] - limit).argmax())
                where = f" at element {index}" if len(error) > 1 else ""
                return f"{name} is off by {error[index, row]:.7g}{where}; {limit[index]:.7g} is allowed", lines
            many = f"; over {self._max_changed:,} decisions changed" if self._max_changed else ""
            return f"{name} decides {show(ours[row])}, its reference {show(theirs[row])}{many}", lines

        return Verdict(failed, explain, np.where(finite, worst, np.inf) if self._bounded else None, changed)

    def _expected(self, batch: Batch, raws: list[Array]) -> list[Array]:
        given = self._reference(*(array.copy() for array in batch))  # it may write to its arguments
        if len(raws) > 1 and not (isinstance(given, tuple | list) and len(given) == len(raws)):
            raise HarnessError(
                f"{self._model.name} has {len(raws)} outputs; return a tuple of as many from the reference"
            )
        arrays = []
        for raw, values in zip(raws, given if len(raws) > 1 else [given], strict=True):
            try:
                array = (
                    np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
                )
            except ValueError:
                array = np.array(None)
            if array.dtype.kind not in "biuf":
                raise HarnessError(f"the reference must return an array of real numbers, got {values!r:.60}")
            if array.shape != raw.shape:
                raise HarnessError(
                    f"the reference returned shape {array.shape} for {len(raw):,} input(s), but the output of "
                    f"{self._model.name} has shape {raw.shape}; return one row per input"
                )
            arrays.append(array)
        return arrays

    def _decide(self, outputs: list[Array], rows: int) -> Array:
        assert self._decision
        decisions = np.asarray(self._decision(*(output.copy() for output in outputs)))
        if decisions.shape[:1] != (rows,) or not decisions.size:
            raise HarnessError(
                f"the decision returned shape {decisions.shape} for {rows:,} row(s); "
                "return one decision per row, as lambda y: y.argmax(axis=1) does"
            )
        return decisions


def _difference(spec: Output, raw: Array, real: Array, expected: Array) -> Array:
    integers = raw.dtype.kind in "iu" and expected.dtype.kind in "iu" and (spec.scale, spec.zero_point) == (1, 0)
    if integers and raw.itemsize == 8:  # past 2**53, floats would hide a difference
        real, expected = raw.astype(object), expected.astype(object)
    return np.asarray(abs(real - expected), np.float64)


def _by_element(arrays: list[Array]) -> Array:
    """One row per output element and one column per prediction, the order in which NumPy reduces them fastest."""
    return np.ascontiguousarray(np.concatenate([array.reshape(len(array), -1).T for array in arrays]))
