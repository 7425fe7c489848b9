"""The check that firmware computes what its reference does, on every input."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.values import Array, is_finite
from harness.checks.arguments import comparable, require_whole_number
from harness.checks.formatting import MessageLines, digits_apart, show
from harness.checks.layers import blame_layers, judge_layers
from harness.checks.reference import by_element, changed_decisions, decide, expected_by_layer
from harness.checks.rule import Explanation, Rule, Ruling
from harness.checks.run import run_check
from harness.checks.summary import Summary
from harness.errors import HarnessError
from harness.networks.references import FileReference, as_reference
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_SHORT_ROW = 16  # elements; NumPy reduces rows up to this length faster a column at a time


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
    decision, the outputs must be equal. The `options` are inputs, where, stream, reset_every, seed, examples,
    effort and executor.

    The reference may also be a .tflite or .onnx file, or an array with the expected outputs of the `inputs`. If it
    gives the outputs of the model's layers, those must agree too.
    """
    model = comparable(model)
    reference = _open_reference(model, reference, raw, options)
    atols = _atol_per_output(model, atol)
    _require_tolerance("rtol", rtol or 0)
    _require_tolerance("margin", margin)
    require_whole_number("max_changed", max_changed, 0)
    if not callable(decision) and (decision is not None or margin or max_changed):
        raise HarnessError("a margin or max_changed needs decision=, a function that returns one decision per row")

    stated = {
        "atol": atol,
        "rtol": rtol,
        "raw": raw or None,
        "decision": decision and "decision",
        "margin": margin or None,
    }
    arguments = "".join(f", {name}={value}" for name, value in stated.items() if value is not None)
    compares_values = atol is not None or rtol is not None or decision is None
    rule = _Agreement(
        call=f"harness.assert_agrees(model, reference{arguments}",
        model=model,
        function=reference,
        atols=atols if compares_values else None,
        rtol=rtol or 0,
        raw=raw,
        decision=decision,
        margin=margin,
        max_changed=max_changed,
    )
    if isinstance(reference, FileReference):  # a tolerance that suits the output says nothing of a layer
        is_exact = reference.is_exact and compares_values and not (any(atols) or rtol)
        rule.needs_layers = is_exact and reference.require_layers()
    elif compares_values:  # a function may return layers, but an executor's workers could not look at them
        rule.needs_layers = model.shows_layers and options.get("executor") is None
        rule.refuses_layers = not rule.needs_layers
    return run_check(model, rule, **options)


def find_worst_error(model: Model, reference: Any, *, raw: bool = False, **options: Any) -> Summary:
    """Search for the input with the largest absolute error. Only a fault, NaN or infinity fails."""
    model = comparable(model)
    reference = _open_reference(model, reference, raw, options)
    call = "harness.find_worst_error(model, reference" + (", raw=True" if raw else "")
    return run_check(model, _Agreement(call, model, reference, [math.inf] * len(model.outputs), raw=raw), **options)


def _open_reference(model: Model, reference: Any, raw: bool, options: dict[str, Any]) -> Any:
    """Return the reference as a function. A data set that had to be opened for it replaces its path in `options`."""
    stream = options.get("stream", False)
    reference, options["inputs"] = as_reference(model, reference, options.get("inputs"), raw=raw, stream=stream)
    return reference


def _atol_per_output(model: Model, atol: Any) -> list[float]:
    count = len(model.outputs)
    if atol is None:
        atol = 0
    atols = list(atol) if isinstance(atol, tuple | list) else [atol] * count
    if len(atols) != count:
        raise HarnessError(f"atol is one number, or one for each of the {count} outputs; got {atol!r}")
    for each in atols:
        _require_tolerance("atol", each)
    return atols


def _require_tolerance(name: str, value: Any) -> None:
    if not (is_finite(value) and value >= 0):
        raise HarnessError(f"{name} must be a finite number of at least 0, got {value!r}")


@dataclass
class _Agreement(Rule):
    """Requires outputs within a tolerance of the reference's, or the same decisions, or both."""

    call: str
    model: Model
    function: Callable[..., Any]  # the reference
    atols: list[float] | None  # one for each output; None compares only the decision
    rtol: float = 0
    raw: bool = False
    decision: Callable[..., Any] | None = None
    margin: float = 0
    max_changed: int = 0
    refuses_layers: bool = False  # any layers that the reference returns could not be compared, which is an error

    def __post_init__(self) -> None:
        self.name = "agreement"
        self.reference = self.function
        self.tolerances = {
            "atol": self.atols,
            "rtol": self.rtol,
            "raw": self.raw,
            "margin": self.margin,
            "max_changed": self.max_changed,
        }
        self._changed_so_far = 0
        self._has_judged_layers = False

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        outputs = len(self.model.outputs)
        expected = expected_by_layer(self.model, self.function, batch)
        comparison = _Comparison(self, results, expected[-outputs:])
        ruling = comparison.ruling()
        if self.decision:
            self._judge_decisions(self.decision, ruling, comparison, counts)
        if len(expected) > outputs:
            self._judge_layers(ruling, expected[:-outputs])
        return ruling

    def diagnose(self, case: Batch, stream: bool) -> MessageLines:
        lines = [] if self._has_judged_layers else blame_layers(self.model, case, stream)
        if isinstance(self.function, FileReference):
            lines += self.function.advice()
        return lines

    def allowed(self, atol: float, expected: Array) -> Any:
        """Return the tolerance of each of the expected values, or one number if it is the same for all."""
        return atol + self.rtol * abs(expected.astype(np.float64)) if self.rtol else float(atol)

    def _judge_decisions(
        self, decision: Callable[..., Any], ruling: Ruling, comparison: "_Comparison", counts: bool
    ) -> None:
        """Add both sides' decisions to a ruling, and once too many have changed, fail the rows in which they do."""
        ours = decide(decision, [real.astype(np.float64, copy=False) for real in comparison.reals])
        theirs = decide(decision, comparison.expected)
        changed = changed_decisions(decision, ours, theirs, comparison.expected, self.margin)
        if counts:
            self._changed_so_far += int(np.count_nonzero(changed))
        if self._changed_so_far > self.max_changed:
            ruling.failed = ruling.failed | changed

        def explain(row: int) -> Explanation:
            if comparison.failed[row]:
                return comparison.explain(row)
            headline = f"{self.model.name} decides {show(ours[row])}, its reference {show(theirs[row])}"
            if self.max_changed:
                headline += f"; over {self.max_changed:,} decisions changed"
            return headline, comparison.value_lines(row)

        ruling.decisions = ours
        ruling.right = theirs
        ruling.changed = changed
        ruling.explain = explain

    def _judge_layers(self, ruling: Ruling, expected: list[Array]) -> None:
        if self.refuses_layers:
            obstacle = "an executor's workers" if self.model.shows_layers else self.model.target.name
            remedy = "leave out executor=" if self.model.shows_layers else "mark the test mcu_needs('layers')"
            raise HarnessError(
                f"the reference returns the outputs of layers, which {obstacle} cannot show; "
                f"return only the outputs of {self.model.name}, or {remedy}"
            )
        # A rerun under other conditions has no layers, even where the check's own rows do.
        if self.needs_layers and self.atols and any(layer.outputs for layer in ruling.results.layers):
            self._has_judged_layers = True
            judge_layers(ruling, self.model, expected, functools.partial(self.allowed, min(self.atols)), self.raw)


class _Comparison:
    """The outputs of one batch beside the reference's. Each list has one array for each output."""

    def __init__(self, rule: _Agreement, results: Results, expected: list[Array]) -> None:
        self._rule = rule
        self._results = results
        self._atols = rule.atols or [math.inf] * len(expected)
        self.expected = expected
        self.reals: list[Array] = []  # the firmware's outputs, in the reference's units
        self._differences: list[Array] = []
        self._largest: list[Array] = []  # the largest difference in each row; NaN or infinite if either side is
        self._excesses: list[Array] = []  # by how much each row is beyond the tolerance
        with np.errstate(all="ignore"):
            for spec, raw, right, atol in zip(rule.model.outputs, results.outputs, expected, self._atols, strict=True):
                real = raw if rule.raw or spec.is_plain else spec.real(raw)
                difference = _difference(real, right)
                largest = _row_max(difference)
                excess = _row_max(difference - rule.allowed(atol, right)) if rule.rtol else largest - atol
                self.reals.append(real)
                self._differences.append(difference)
                self._largest.append(largest)
                self._excesses.append(excess)
            self._worst = functools.reduce(np.maximum, self._largest)
            self._worst_excess = functools.reduce(np.maximum, self._excesses)
            self._finite = np.isfinite(self._worst)
            self.failed: Array = (self._worst_excess > 0) | ~self._finite

    def ruling(self) -> Ruling:
        """Return the ruling on the values alone, without decisions or layers."""
        ruling = Ruling(self._results, self.failed, self.explain, self._goals, self._labels)
        ruling.compared = self.reals[-1], self.expected[-1]
        ruling.sides = self.reals, self.expected
        ruling.culprit = self._culprit
        if self._rule.atols:
            ruling.errors = self._worst if self._finite.all() else np.where(self._finite, self._worst, np.inf)
            ruling.differences = self._differences
        return ruling

    def explain(self, row: int) -> Explanation:
        """Explain a row that is beyond the tolerance, or not finite."""
        model = self._rule.model
        output, element = self._culprit(row)
        name = model.name
        if len(model.outputs) > 1:
            name = f"{model.output_names[output]}, the first output of {name} that disagrees,"
        errors = np.ravel(self._differences[output][row])
        if not np.isfinite(errors).all():
            side = "the reference" if np.isfinite(self.reals[output][row]).all() else name
            return f"{side} gives NaN or infinity, which agrees with nothing", self.value_lines(row)
        error = errors[element]
        allowed = self._rule.allowed(self._atols[output], np.ravel(self.expected[output][row])[element])
        digits = digits_apart(error, allowed)
        place = f" at element {element}" if len(errors) > 1 else ""
        headline = f"{name} is off by {show(error, digits=digits)}{place}; {show(allowed, digits=digits)} is allowed"
        return headline, self.value_lines(row)

    def value_lines(self, row: int) -> MessageLines:
        """Return the lines that show both sides of a row's worst output, with its worst element marked."""
        output, element = self._culprit(row)
        digits = digits_apart(*(np.ravel(side[output][row])[element] for side in (self.reals, self.expected)))
        columns = {
            "raw output": self._results.outputs,
            "real output": self.reals,
            "reference": self.expected,
            "error": self._differences,
        }
        return [(label, show(arrays[output][row], element, digits)) for label, arrays in columns.items()]

    def _culprit(self, row: int) -> tuple[int, int]:
        """Return the first output that disagrees, or else the last, and its element furthest beyond the tolerance.

        Where the outputs are those of a network's layers, in order, the first is the nearest to the fault.
        """
        outputs = range(len(self.expected))
        wrong = (n for n in outputs if self._excesses[n][row] > 0 or not np.isfinite(self._largest[n][row]))
        output = next(wrong, outputs[-1])
        atol = self._atols[output]
        with np.errstate(all="ignore"):
            allowed = 0 if math.isinf(atol) else self._rule.allowed(atol, self.expected[output][row])
            return output, int(np.argmax(self._differences[output][row] - allowed))

    def _goals(self) -> list[Array]:
        """Return the nearness to failing, and both directions of each output's elements.

        The elements are the reference's, which is the smoother guide. Where only decisions count it may be no guide at
        all, so the firmware's are added.
        """
        nearness = self._worst if all(map(math.isinf, self._atols)) else self._worst_excess
        elements = by_element(self.expected)
        if not self._rule.atols:
            elements = np.vstack([elements, by_element(self.reals)])
        return [nearness, elements, -elements]

    def _labels(self) -> list[Array]:
        return [self.expected[-1].reshape(len(self.failed), -1)[:, 0]]


def _difference(real: Array, expected: Array) -> Array:
    """Return |real - expected| as floats. Integers of 64 bits are subtracted exactly, as floats round past 2**53."""
    if real.dtype.kind in "iu" and expected.dtype.kind in "iu" and real.itemsize == 8:
        return np.asarray(abs(real.astype(object) - expected.astype(object)), np.float64)
    difference: Array = np.subtract(real, expected, dtype=np.float64)
    return np.abs(difference, out=difference)


def _row_max(values: Array) -> Array:
    rows = values.reshape(len(values), -1)
    return np.asarray(rows.max(1) if rows.shape[1] > _SHORT_ROW else functools.reduce(np.maximum, rows.T))
