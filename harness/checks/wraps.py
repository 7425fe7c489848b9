"""Catch a reference that wraps in its inputs' integer types, and so would agree with firmware that wraps too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.failure import failure
from harness.checks.formatting import show
from harness.checks.reference import expected_outputs
from harness.checks.trial import Trial
from harness.networks.references import Reference
from harness.target.listening import Batch
from harness.target.model import Model

_ROUNDING = 2e-3  # as a share of the largest output; np.sqrt gives float16 for bytes
_MOST_TIPPED = 0.01  # the share of quantised values that such rounding may move by a step


def fail_if_reference_wraps(trial: Trial, batch: Batch) -> None:
    """Raise if the reference gives other outputs for any of these rows once their integers are widened to int64.

    A reference that needs its exact types, as one that hands their bytes to a library does, raises an error on wider
    ones, or gives something else on each. That is no sign of wrapping.
    """
    model = trial.model
    reference = trial.rule.reference
    if reference is None or trial.rule.raw or isinstance(reference, Reference) or not any(map(_is_narrow, batch)):
        return
    exact = _outputs_on(model, reference, _widened(batch, np.int64))
    own = _outputs_on(model, reference, batch) if exact else None
    if not (exact and own):
        return
    wraps = _differing_rows(model, own, exact)
    if not wraps.any():
        return
    # Arithmetic gives the same in the other byte order, or where that is refused, as floats. Reading bytes does not.
    witness = _outputs_on(model, reference, _widened(batch, np.dtype(np.int64).newbyteorder()))
    witness = witness or _outputs_on(model, reference, _widened(batch, np.float64))
    if witness and _differing_rows(model, witness, exact).any():
        return

    row = int(wraps.argmax())
    gaps = [np.ravel(abs(one[row].astype(np.float64) - other[row])) for one, other in zip(own, exact, strict=True)]
    output = int(np.argmax([gap.max() for gap in gaps]))
    element = int(gaps[output].argmax())
    types = " and ".join(dict.fromkeys(str(array.dtype) for array in batch if array.dtype.kind in "iu"))
    lines = [
        ("reference", show(own[output][row], element)),
        ("on int64", show(exact[output][row], element)),
        ("remedy", "convert first, as with x.astype(float); if the wrap is meant, pass raw=True"),
    ]
    headline = f"the reference wraps in {types}, so it cannot show that {model.name} does not"
    raise failure(trial, headline, trial.case(batch, row), lines, "by giving the reference int64", trial.again)


def _is_narrow(array: Array) -> bool:
    return array.dtype.kind in "iu" and array.itemsize < 8


def _widened(batch: Batch, dtype: Any) -> Batch:
    return tuple(array.astype(dtype) if _is_narrow(array) else array for array in batch)


def _outputs_on(model: Model, reference: Callable[..., Any], batch: Batch) -> list[Array] | None:
    """Return the reference's outputs, or None if it refuses the batch in any way."""
    try:
        with np.errstate(all="ignore"):
            return expected_outputs(model, reference, batch)
    except Exception:
        return None


def _differing_rows(model: Model, first: list[Array], second: list[Array]) -> Array:
    """Return which rows of two sets of outputs differ by more than rounding.

    NumPy computes on narrow integers with narrow floats, so a sound reference may round differently on wide ones. Such
    rounding is small beside the output's size, or else it tips a few quantised values by one step.
    """
    differs = np.zeros(len(first[0]), bool)
    for spec, one, other in zip(model.outputs, first, second, strict=True):
        if np.array_equal(one, other):
            continue
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(abs(one.astype(np.float64) - other)).reshape(len(one), -1)
        allowed = 0.0
        if other.dtype.kind == "f":
            allowed = _ROUNDING * abs(other[np.isfinite(other)]).max(initial=0)
        if spec.dtype.kind != "f" and (gaps > allowed).mean() <= _MOST_TIPPED:
            allowed = max(allowed, 1.01 * abs(spec.scale))  # one step, and a little for its own rounding
        differs |= (gaps > allowed).any(1)
    return differs
