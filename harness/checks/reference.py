"""Call the user's reference and decision, and hold what they return to the right shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import Batch, check_model
from harness.errors import HarnessError
from harness.target import Model


def check_comparable(model: Model, reference: object) -> None:
    check_model(model)
    if not model.outputs:
        raise HarnessError(f"{model.name} returns nothing and has no Output; give the model an Output to compare")
    if not callable(reference):
        raise HarnessError("the reference must be a function that takes a batch, one row per prediction")


def expected_outputs(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array]:
    given = reference(*(array.copy() for array in batch))  # it may write to its arguments
    count, rows = len(model.outputs), len(batch[0])
    if count > 1 and not (isinstance(given, tuple | list) and len(given) == count):
        raise HarnessError(f"{model.name} has {count} outputs; return a tuple of as many from the reference")
    arrays = []
    for spec, values in zip(model.outputs, given if count > 1 else [given], strict=True):
        try:
            array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise HarnessError(f"the reference must return an array of real numbers, got {values!r:.60}")
        if array.shape != (rows, *spec.shape):
            raise HarnessError(
                f"the reference returned shape {array.shape} for {rows:,} input(s), but the output of "
                f"{model.name} has shape {(rows, *spec.shape)}; return one row per input"
            )
        arrays.append(array)
    return arrays


def decide(decision: Callable[..., Any], outputs: list[Array]) -> Array:
    decisions, rows = np.asarray(decision(*(output.copy() for output in outputs))), len(outputs[0])
    if decisions.shape[:1] != (rows,) or not decisions.size:
        raise HarnessError(
            f"the decision returned shape {decisions.shape} for {rows:,} row(s); "
            "return one decision per row, as lambda y: y.argmax(axis=1) does"
        )
    return decisions


def changed_decisions(
    decision: Callable[..., Any], ours: Array, theirs: Array, expected: list[Array], margin: float
) -> Array:
    """Which rows differ, but for those where moving one value of the reference by `margin` would mend it."""
    changed: Array = (ours != theirs).reshape(len(ours), -1).any(1)
    for number, output in enumerate(expected if margin else ()):
        for index, step in np.ndindex(output[0].size, 2):
            if not len(rows := np.flatnonzero(changed)):
                return changed
            moved = [array[rows].astype(np.float64, order="C") for array in expected]
            moved[number].reshape(len(rows), -1)[:, index] += -margin if step else margin
            changed[rows] = (decide(decision, moved) != ours[rows]).reshape(len(rows), -1).any(1)
    return changed
