"""Does the firmware compute what its reference does, on every input?"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array, is_finite
from harness.checks.failure import digits_apart, show
from harness.checks.layers import blame_layers, judge_layers
from harness.checks.reference import by_element, changed_decisions, comparable, decide, expected_by_layer
from harness.checks.run import run_check
from harness.checks.trial import MessageLines, Rule, Ruling, Summary
from harness.errors import HarnessError
from harness.networks.references import FileReference, as_reference
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_MOST_GOALS = 128  # output elements whose extremes a search climbs to


def assert_agrees(
    model: Model,
    reference: Any,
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
    decision, the outputs must be equal. The `options` are inputs, where, stream, seed, examples, effort and executor.

    The reference may also be a .tflite or .onnx file, or an array with the expected outputs of the `inputs`. If it
    gives the outputs of the model's layers, those must agree too.
    """
    model = comparable(model)
    reference = _opened_reference(model, reference, raw, options)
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
    if isinstance(reference, FileReference):  # a tolerance that suits the output says nothing of a layer
        is_exact = reference.is_exact and bounded and not (any(atols) or rtol)
        reference.gives_layers = rule.needs_layers = is_exact and model.shows_layers and bool(reference.layer_tensors)
    else:  # a function may return layers, but an executor's workers could not look at them
        rule.needs_layers = bounded and model.shows_layers and options.get("executor") is None
    return run_check(model, rule, **options)


def find_worst_error(model: Model, reference: Any, *, raw: bool = False, **options: Any) -> Summary:
    """Search for the input with the largest absolute error. Only a fault, NaN or infinity fails."""
    model = comparable(model)
    reference = _opened_reference(model, reference, raw, options)
    call = f"harness.find_worst_error(model, reference{', raw=True' * raw}"
    return run_check(model, _Agreement(call, model, reference, [math.inf] * len(model.outputs), raw=raw), **options)


def _opened_reference(model: Model, reference: Any, raw: bool, options: dict[str, Any]) -> Any:
    """The reference as a function. A data set that had to be opened for it replaces its path in `options`."""
    stream = options.get("stream", False)
    reference, options["inputs"] = as_reference(model, reference, options.get("inputs"), raw=raw, stream=stream)
    return reference


class _Agreement(Rule):
    """Outputs within a tolerance of the reference's, or the same decisions, or both."""

    name = "agreement"
    reference: Callable[..., Any]

    def __init__(
        self,
        call: str,
        model: Model,
        reference: Callable[..., Any],
        atols: list[Any] | None,
        rtol: float = 0,
        raw: bool = False,
        decision: Callable[..., Any] | None = None,
        margin: float = 0,
        max_changed: int = 0,
    ) -> None:
        """`atols` has one tolerance per output, or is None to compare only the decision."""
        self.call = call
        self.model = model
        self.reference = reference
        self.atols = atols
        self.rtol = rtol
        self.raw = raw
        self.decision = decision
        self.margin = margin
        self.max_changed = max_changed
        self.changed_so_far = 0
        self._has_judged_layers = False
        self.tolerances = {"atol": atols, "rtol": rtol, "raw": raw, "margin": margin, "max_changed": max_changed}

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        specs, raws = self.model.outputs, results.outputs
        atols = self.atols or [math.inf] * len(specs)
        by_layer = expected_by_layer(self.model, self.reference, batch)
        expected = by_layer[-len(specs) :]
        with np.errstate(all="ignore"):
            reals = [
                raw if self.raw or spec.is_plain else spec.real(raw) for spec, raw in zip(specs, raws, strict=True)
            ]
            differences = list(map(_difference, reals, expected))
            largest = list(map(_row_max, differences))  # NaN or infinite if either side is
            excesses = [  # by how much each output of each row is beyond its tolerance
                _row_max(error - self._allowed(atol, right)) if self.rtol else most - atol
                for most, error, right, atol in zip(largest, differences, expected, atols, strict=True)
            ]
            worst = functools.reduce(np.maximum, largest)
            finite = np.isfinite(worst)
            failed = (functools.reduce(np.maximum, excesses) > 0) | ~finite

        ours = theirs = changed = None
        if self.decision:
            ours = decide(self.decision, [real.astype(np.float64, copy=False) for real in reals])
            theirs = decide(self.decision, expected)
            changed = changed_decisions(self.decision, ours, theirs, expected, self.margin)
            self.changed_so_far += int(np.count_nonzero(changed)) if counts else 0
            if self.changed_so_far > self.max_changed:
                failed |= changed

        def explain(row: int) -> tuple[str, MessageLines]:
            name = self.model.name
            wrong = [n for n in range(len(specs)) if excesses[n][row] > 0 or not np.isfinite(largest[n][row])]
            number = wrong[0] if wrong else -1  # with outputs in the order of the layers, the first that disagrees
            errors = np.ravel(differences[number][row])
            with np.errstate(all="ignore"):
                limits = np.broadcast_to(self._allowed(atols[number], np.ravel(expected[number][row])), errors.shape)
                index = int((errors if np.isinf(atols[number]) else errors - limits).argmax())
            digits = digits_apart(*(np.ravel(side[number][row])[index] for side in (reals, expected)))
            columns = {"raw output": raws, "real output": reals, "reference": expected, "error": differences}
            lines = [(label, show(arrays[number][row], index, digits)) for label, arrays in columns.items()]
            if len(specs) > 1 and wrong:
                name = f"{self.model.output_names[number]}, the first output of {name} that disagrees,"
            if not np.isfinite(errors).all():
                side = "the reference" if np.isfinite(reals[number][row]).all() else name
                return f"{side} gives NaN or infinity, which agrees with nothing", lines
            if wrong:
                digits = digits_apart(errors[index], limits[index])
                where = f" at element {index}" if len(errors) > 1 else ""
                error, limit = (show(values[index], digits=digits) for values in (errors, limits))
                return f"{name} is off by {error}{where}; {limit} is allowed", lines
            assert ours is not None
            assert theirs is not None
            many = f"; over {self.max_changed:,} decisions changed" if self.max_changed else ""
            return f"{name} decides {show(ours[row])}, its reference {show(theirs[row])}{many}", lines

        def culprit(row: int) -> tuple[int, int]:
            wrong = (n for n in range(len(specs)) if excesses[n][row] > 0 or not np.isfinite(largest[n][row]))
            number = next(wrong, len(specs) - 1)
            with np.errstate(all="ignore"):
                allowed = 0 if np.isinf(atols[number]) else self._allowed(atols[number], expected[number][row])
                return number, int(np.argmax(differences[number][row] - allowed))

        def goals() -> list[Array]:
            """The reference is the smoother guide. Where only decisions count, it may be no guide at all."""
            stride = -(-sum(spec.size for spec in specs) // _MOST_GOALS)
            sides = [expected] if self.atols else [expected, reals]
            values = np.vstack([by_element(side, stride) for side in sides])
            return [worst if np.isinf(atols).all() else functools.reduce(np.maximum, excesses), values, -values]

        def labels() -> list[Array]:
            return [expected[-1].reshape(len(failed), -1)[:, 0]]

        verdict = Ruling(results, failed, explain, goals, labels, changed=changed, decisions=ours, right=theirs)
        verdict.compared = reals[-1], expected[-1]
        verdict.sides = reals, expected
        verdict.culprit = culprit
        if self.atols:
            verdict.errors = worst if finite.all() else np.where(finite, worst, np.inf)
            verdict.differences = differences
        if self.needs_layers and len(by_layer) > len(specs) and any(layer.outputs for layer in results.layers):
            self._has_judged_layers = True
            judge_layers(
                verdict, self.model, by_layer[: -len(specs)], functools.partial(self._allowed, min(atols)), self.raw
            )
        return verdict

    def diagnose(self, case: Batch, stream: bool) -> MessageLines:
        lines = [] if self._has_judged_layers else blame_layers(self.model, case, stream)
        return lines + (self.reference.advice() if isinstance(self.reference, FileReference) else [])

    def _allowed(self, atol: float, expected: Array) -> Any:
        return atol + self.rtol * abs(expected.astype(np.float64)) if self.rtol else float(atol)


def _difference(real: Array, expected: Array) -> Array:
    if real.dtype.kind in "iu" and expected.dtype.kind in "iu" and real.itemsize == 8:
        return np.asarray(abs(real.astype(object) - expected.astype(object)), np.float64)  # past 2**53, floats round
    difference: Array = np.subtract(real, expected, dtype=np.float64)
    return np.abs(difference, out=difference)


def _row_max(values: Array) -> Array:
    """NumPy reduces short rows slowly, so those are taken a column at a time."""
    rows = values.reshape(len(values), -1)
    return np.asarray(rows.max(1) if rows.shape[1] > 16 else functools.reduce(np.maximum, rows.T))
