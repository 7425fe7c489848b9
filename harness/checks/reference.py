"""Call the user's reference and decision, and hold what they return to the right shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import check_model
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.model import Model

_ROUNDING = 2e-3  # of the largest output; np.sqrt gives float16 for bytes
_MOST_TIPPED = 0.01  # the share of values that such rounding may move by a step


def comparable(model: Model) -> Model:
    """The model to compare. A function that gives nothing back can only have worked in place."""
    check_model(model)
    model = model if model.outputs else model.in_place()
    if not model.outputs:
        raise HarnessError(f"{model.name} returns nothing and has no Output; give the model an Output to compare")
    return model


def expected_outputs(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array]:
    return expected_by_layer(model, reference, batch)[-len(model.outputs) :]


def expected_by_layer(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array]:
    """The outputs of the model's layers, if the reference returns those, and then the model's own."""
    given = reference(*(array.copy() for array in batch))  # it may write to its arguments
    rows = len(batch[0])
    specs = [*model.layer_outputs, *model.outputs]
    if not (isinstance(given, tuple) and len(given) == len(specs)):
        specs = model.outputs
    count = len(specs)
    is_miscounted = not (isinstance(given, tuple | list) and len(given) == count)
    if is_miscounted and (count > 1 or (model.layers and isinstance(given, tuple))):
        layers = f", after the {len(model.layer_outputs)} of its layers or alone" * bool(model.layers)
        raise HarnessError(f"{model.name} has {count} outputs; return a tuple of as many from the reference{layers}")
    arrays = []
    for spec, values in zip(specs, given if count > 1 else [given], strict=True):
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


def wrapped_rows(model: Model, reference: Callable[..., Any], batch: Batch) -> tuple[Array, list[Array], list[Array]]:
    """Where the reference wraps in its inputs' own integer types; then its outputs for those types, and for int64.

    A reference that needs its exact types, as one that hands their bytes to a library does, raises an error on wider
    ones, or gives something else on each. That is no sign of wrapping.
    """
    nothing: tuple[Array, list[Array], list[Array]] = np.empty(0, int), [], []
    narrow = [array.dtype.kind in "iu" and array.itemsize < 8 for array in batch]
    if not any(narrow):
        return nothing

    def widened(dtype: Any) -> list[Array] | None:
        wide = tuple(
            array.astype(dtype) if dtype and is_narrow else array
            for array, is_narrow in zip(batch, narrow, strict=True)
        )
        try:
            with np.errstate(all="ignore"):
                return expected_outputs(model, reference, wide)
        except Exception:
            return None

    if (exact := widened(np.int64)) is None:
        return nothing
    own = widened(None)
    if own is None or not (wraps := _differing_rows(model, own, exact)).any():
        return nothing
    # Arithmetic gives the same in the other byte order, or where that is refused, as floats. Reading bytes does not.
    witness = widened(np.dtype(np.int64).newbyteorder()) or widened(np.float64)
    if witness and _differing_rows(model, witness, exact).any():
        return nothing
    return np.flatnonzero(wraps), own, exact


def _differing_rows(model: Model, first: list[Array], second: list[Array]) -> Array:
    """NumPy computes on narrow integers with narrow floats, so rounding may differ. That is left out.

    Such rounding is small beside the output's size, or else it tips a few quantised values by one step.
    """
    differs = np.zeros(len(first[0]), bool)
    for spec, one, other in zip(model.outputs, first, second, strict=True):
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(abs(one.astype(np.float64) - other)).reshape(len(one), -1)
        rounding = 0 if other.dtype.kind != "f" else _ROUNDING * abs(other[np.isfinite(other)]).max(initial=0)
        step = 0 if spec.dtype.kind == "f" or (gaps > rounding).mean() > _MOST_TIPPED else 1.01 * abs(spec.scale)
        differs |= (gaps > max(rounding, step)).any(1)
    return differs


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
    changed: Array = ours != theirs
    if changed.ndim > 1:
        changed = np.asarray(changed.reshape(len(ours), -1).any(1))
    for number, output in enumerate(expected if margin else ()):
        for index, step in np.ndindex(output[0].size, 2):
            if not len(rows := np.flatnonzero(changed)):
                return changed
            moved = [array[rows].astype(np.float64, order="C") for array in expected]
            moved[number].reshape(len(rows), -1)[:, index] += -margin if step else margin
            changed[rows] = (decide(decision, moved) != ours[rows]).reshape(len(rows), -1).any(1)
    return changed


def by_element(arrays: list[Array], stride: int = 1) -> Array:
    """One row for every `stride` elements of the outputs, and one column per prediction."""
    flat = [array.reshape(len(array), -1) for array in arrays]
    return np.ascontiguousarray((flat[0] if len(flat) == 1 else np.hstack(flat))[:, ::stride].T, np.float64)
