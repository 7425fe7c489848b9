"""Call the user's reference and decision, and hold what they return to the right shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array, Output
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.model import Model

_MOST_GOAL_ELEMENTS = 128  # of the outputs, whose extremes a search climbs to


def expected_outputs(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array]:
    """Return the reference's array for each of the model's outputs."""
    return expected_by_layer(model, reference, batch)[-len(model.outputs) :]


def expected_by_layer(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array]:
    """Return the reference's arrays for the outputs of the model's layers, if it gives those, then for the model's."""
    returned = reference(*(array.copy() for array in batch))  # it may write to its arguments
    specs = [*model.layer_outputs, *model.outputs]
    if not (isinstance(returned, tuple) and len(returned) == len(specs)):
        specs = model.outputs
    has_one_for_each = isinstance(returned, tuple | list) and len(returned) == len(specs)
    should_be_tuple = len(specs) > 1 or (model.layers and isinstance(returned, tuple))
    if should_be_tuple and not has_one_for_each:
        layers = f", after the {len(model.layer_outputs)} of its layers or alone" if model.layers else ""
        raise HarnessError(
            f"{model.name} has {len(specs)} outputs; return a tuple of as many from the reference{layers}"
        )
    parts = returned if len(specs) > 1 else [returned]
    return [_as_output(model, spec, part, len(batch[0])) for spec, part in zip(specs, parts, strict=True)]


def _as_output(model: Model, spec: Output, values: Any, rows: int) -> Array:
    """Return one of the reference's values as an array. A masked element becomes NaN, which agrees with nothing."""
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError:  # rows of different lengths
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise HarnessError(f"the reference must return an array of real numbers, got {values!r:.60}")
    if array.shape != (rows, *spec.shape):
        raise HarnessError(
            f"the reference returned shape {array.shape} for a batch of {rows:,}, but the output of "
            f"{model.name} has shape {(rows, *spec.shape)}; return one row per input"
        )
    return array


def decide(decision: Callable[..., Any], outputs: list[Array]) -> Array:
    """Return the user's decision for each row of these outputs."""
    rows = len(outputs[0])
    decisions = np.asarray(decision(*(output.copy() for output in outputs)))
    if decisions.shape[:1] != (rows,) or not decisions.size:
        raise HarnessError(
            f"the decision returned shape {decisions.shape} for a batch of {rows:,}; "
            "return one decision per row, as lambda y: y.argmax(axis=1) does"
        )
    return decisions


def changed_decisions(
    decision: Callable[..., Any], ours: Array, theirs: Array, expected: list[Array], margin: float
) -> Array:
    """Return which rows the firmware decides (`ours`) otherwise than the reference does (`theirs`).

    A row is forgiven if moving one value of the reference's outputs, `expected`, by `margin` gives our decision.
    """
    changed = _rows_that_differ(ours, theirs)
    if not margin:
        return changed
    for number, output in enumerate(expected):
        for element in range(output[0].size):
            for step in (margin, -margin):
                rows = np.flatnonzero(changed)
                if not len(rows):
                    return changed
                moved = [array[rows].astype(np.float64, order="C") for array in expected]
                moved[number].reshape(len(rows), -1)[:, element] += step
                changed[rows] = _rows_that_differ(decide(decision, moved), ours[rows])
    return changed


def _rows_that_differ(first: Array, second: Array) -> Array:
    differs = first != second
    return np.asarray(differs.reshape(len(differs), -1).any(1) if differs.ndim > 1 else differs)


def by_element(outputs: list[Array], stride: int | None = None) -> Array:
    """Return every `stride`-th element of the outputs as floats, with one column for each prediction.

    By default the stride leaves as many elements as a search can take for goals.
    """
    flat = [output.reshape(len(output), -1) for output in outputs]
    elements = flat[0] if len(flat) == 1 else np.hstack(flat)
    stride = stride or -(-elements.shape[1] // _MOST_GOAL_ELEMENTS)
    return np.ascontiguousarray(elements[:, ::stride].T, np.float64)
