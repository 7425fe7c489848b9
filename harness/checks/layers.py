"""Compare a model with its reference layer by layer, since later layers can mask a fault or spread it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.calling.layers import Tap
from harness.calling.values import Array, Output
from harness.checks.formatting import MessageLines, digits_apart, show
from harness.checks.rule import Explanation, Ruling
from harness.errors import HarnessError
from harness.networks.references import FileReference
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_FLOAT_ROUNDING = 1e-3  # as a share of a float layer's largest value; host and chip add in different orders


class _LayerOutput(NamedTuple):
    """One output of one layer, from the firmware and from the reference. Each array has a flat row per prediction."""

    tap: Tap  # the layer
    spec: Output
    raw: Array  # as the firmware stores it
    ours: Array  # the same, in the reference's units
    theirs: Array
    excess: Array  # by how much each value is beyond its tolerance; infinite for NaN


def judge_layers(
    ruling: Ruling, model: Model, expected: Sequence[Array], allowed: Callable[[Array], Any], raw: bool
) -> None:
    """Extend a ruling, so that it fails the rows in which a layer differs and leads a search to each layer's extremes.

    `expected` has an array for each output of each layer, and `allowed` gives the tolerance of such an array.
    """
    layers = _compare(model, ruling.results, expected, allowed, raw)
    outputs_differ = ruling.failed
    explain_outputs = ruling.explain
    goals_of_outputs = ruling.own_goals

    def explain(row: int) -> Explanation:
        first = _first_differing(layers, row)
        if first is None:
            headline, lines = explain_outputs(row)
            return headline, [*lines, ("layers", "all agree, so the fault lies after the last")]
        element = int(first.excess[row].argmax())
        digits = digits_apart(first.ours[row, element], first.theirs[row, element])
        lines = [("raw layer", show(first.raw[row], element, digits))]
        if not raw and not first.spec.is_plain:
            lines.append(("real layer", show(first.ours[row], element, digits)))
        lines.append(("reference", show(first.theirs[row], element, digits)))
        effect = explain_outputs(row)[0] if outputs_differ[row] else "agrees on this input; later layers mask the fault"
        lines.append(("output", effect))
        return f"{first.tap} is the first of {model.name} that differs: {_extent(first, row, raw)}", lines

    def goals() -> list[Array]:
        found = goals_of_outputs()
        for layer in layers:
            found += [layer.theirs.max(1), -layer.theirs.min(1), layer.theirs.std(1)]
        return found

    ruling.failed = outputs_differ | np.any([layer.excess.max(1) > 0 for layer in layers], axis=0)
    ruling.explain = explain
    ruling.own_goals = goals
    ruling.by_layer = lambda: [_ruling_on(layer, ruling.results) for layer in layers]


def blame_layers(model: Model, case: Batch, stream: bool) -> MessageLines:
    """Say in which layer the last row of a case first differs from the .tflite file that the image holds, if any.

    This is for a failure against a reference that gives no layers itself.
    """
    if model.tflite is None or not model.shows_layers:
        return []
    try:
        reference = FileReference(model, model.tflite, stream=stream)
        reference.gives_layers = True
        expected = reference(*case)[: len(model.layer_outputs)]
    except HarnessError as error:
        return [("layers", f"cannot be compared: {error}")]

    def allowed(theirs: Array) -> Any:
        return 0 if reference.is_exact else _FLOAT_ROUNDING * abs(theirs).max()

    results = model.stream(*case, layers=True) if stream else model.run(*case, layers=True)
    if first := _first_differing(_compare(model, results, expected, allowed, raw=False), -1):
        extent = _extent(first, -1, raw=False)
        return [("layers", f"{first.tap} is the first that differs from the .tflite file in the image: {extent}")]
    return [("layers", "all agree with the .tflite file in the image, so it is that file that differs")]


def _compare(
    model: Model, results: Results, expected: Sequence[Array], allowed: Callable[[Array], Any], raw: bool
) -> list[_LayerOutput]:
    outputs = [
        (tap, spec, values.reshape(len(values), -1))
        for tap, layer in zip(model.layers, results.layers, strict=True)
        for spec, values in zip(tap.outputs, layer.outputs, strict=True)
    ]
    compared = []
    for (tap, spec, values), right in zip(outputs, expected, strict=True):
        ours = values.astype(np.float64) if raw else spec.real(values)
        theirs = right.reshape(ours.shape).astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            excess = abs(ours - theirs) - allowed(theirs)
        excess[np.isnan(excess)] = np.inf
        compared.append(_LayerOutput(tap, spec, values, ours, theirs, excess))
    return compared


def _ruling_on(layer: _LayerOutput, results: Results) -> Ruling:
    """Return the ruling on a model whose only output is this one."""
    return Ruling(
        replace(results, outputs=[layer.raw]),
        failed=layer.excess.max(1) > 0,
        errors=abs(layer.ours - layer.theirs).max(1),
        sides=([layer.ours], [layer.theirs]),
        culprit=lambda row: (0, int(layer.excess[row].argmax())),
    )


def _first_differing(layers: list[_LayerOutput], row: int) -> _LayerOutput | None:
    return next((layer for layer in layers if layer.excess[row].max() > 0), None)


def _extent(layer: _LayerOutput, row: int, raw: bool) -> str:
    """Say how many of a layer's values differ in one row, by how much at most, and where."""
    element = int(layer.excess[row].argmax())
    error = abs(layer.ours[row, element] - layer.theirs[row, element])
    size = f"{error:.7g}"
    if layer.spec.is_quantised:
        steps = f"{error if raw else error / abs(layer.spec.scale):.4g}"
        size = "1 step" if steps == "1" else f"{steps} steps"
    place = [int(axis) for axis in np.unravel_index(element, layer.spec.shape or (1,))]
    return f"{np.count_nonzero(layer.excess[row] > 0):,} of {layer.spec.size:,} values, by up to {size}, at {place}"
