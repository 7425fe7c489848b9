"""Compare a model with its reference layer by layer, since later layers can mask a fault or spread it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.calling.layers import Tap
from harness.calling.values import Array, Output
from harness.checks.failure import digits_apart, show
from harness.checks.trial import MessageLines, Ruling
from harness.errors import HarnessError
from harness.networks.references import FileReference
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_FLOAT_ROUNDING = 1e-3  # of a float layer's largest value; host and chip add in different orders


class _Compared(NamedTuple):
    """One output of one layer on both sides, with a flat row for each prediction."""

    tap: Tap
    spec: Output
    raw: Array
    ours: Array
    theirs: Array
    excess: Array  # by how much each value is beyond its tolerance; infinite for NaN


def judge_layers(
    verdict: Ruling, model: Model, expected: Sequence[Array], allowed: Callable[[Array], Any], raw: bool
) -> None:
    """Fail the rows in which a layer differs, and lead the search to every layer's extremes.

    `expected` has an array for each output of each layer, and `allowed` gives the tolerance of such an array.
    """
    compared = _compare(model, verdict.results, expected, allowed, raw)
    outputs_differ = verdict.failed
    explain_outputs = verdict.explain
    goals_of_outputs = verdict.own_goals

    def explain(row: int) -> tuple[str, MessageLines]:
        if (first := _first_differing(compared, row)) is None:
            headline, lines = explain_outputs(row)
            return headline, [*lines, ("layers", "all agree, so the fault lies after the last")]
        index = int(first.excess[row].argmax())
        digits = digits_apart(first.ours[row, index], first.theirs[row, index])
        effect = explain_outputs(row)[0] if outputs_differ[row] else "agrees on this input; later layers mask the fault"
        lines = [("raw layer", show(first.raw[row], index, digits))]
        lines += [("real layer", show(first.ours[row], index, digits))] * (not raw and not first.spec.is_plain)
        lines += [("reference", show(first.theirs[row], index, digits)), ("output", effect)]
        return f"{first.tap} is the first of {model.name} that differs: {_how(first, row, raw)}", lines

    def goals() -> list[Array]:
        extremes = [(each.theirs.max(1), -1.0 * each.theirs.min(1), each.theirs.std(1)) for each in compared]
        return [*goals_of_outputs(), *(goal for three in extremes for goal in three)]

    verdict.failed = verdict.failed | np.any([each.excess.max(1) > 0 for each in compared], axis=0)
    verdict.explain = explain
    verdict.own_goals = goals
    verdict.by_layer = lambda: [_verdict_on(each, verdict.results) for each in compared]


def blame_layers(model: Model, case: Batch, stream: bool) -> MessageLines:
    """For a reference that has no layers: how the last row of a case compares with the .tflite file in the image."""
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
    if first := _first_differing(_compare(model, results, expected, allowed, False), -1):
        how = _how(first, -1, False)
        return [("layers", f"{first.tap} is the first that differs from the .tflite file in the image: {how}")]
    return [("layers", "all agree with the .tflite file in the image, so it is that file that differs")]


def _compare(
    model: Model, results: Results, expected: Sequence[Array], allowed: Callable[[Array], Any], raw: bool
) -> list[_Compared]:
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
        compared.append(_Compared(tap, spec, values, ours, theirs, excess))
    return compared


def _verdict_on(layer: _Compared, results: Results) -> Ruling:
    alone = Ruling(replace(results, outputs=[layer.raw]), layer.excess.max(1) > 0, lambda _: ("", []), list)
    alone.errors = abs(layer.ours - layer.theirs).max(1)
    alone.sides = [layer.ours], [layer.theirs]
    alone.culprit = lambda row: (0, int(layer.excess[row].argmax()))
    return alone


def _first_differing(compared: list[_Compared], row: int) -> _Compared | None:
    return next((each for each in compared if each.excess[row].max() > 0), None)


def _how(layer: _Compared, row: int, raw: bool) -> str:
    index = int(layer.excess[row].argmax())
    error = abs(layer.ours[row, index] - layer.theirs[row, index])
    size = f"{error:.7g}"
    if layer.spec.is_quantised:
        steps = f"{error if raw else error / abs(layer.spec.scale):.4g}"
        size = f"{steps} step{'s' * (steps != '1')}"
    place = [int(axis) for axis in np.unravel_index(index, layer.spec.shape or (1,))]
    return f"{np.count_nonzero(layer.excess[row] > 0):,} of {layer.spec.size:,} values, by up to {size}, at {place}"
