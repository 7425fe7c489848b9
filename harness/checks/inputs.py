"""Count and list every input within a model's bounds."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.values import Array, Input
from harness.target.listening import Batch

MAX_ALL_INPUTS = 1 << 32


def count_inputs(specs: Sequence[Input]) -> int | None:
    """Return how many different inputs there are, or None for floats and for more than can be swept."""
    if any(spec.dtype.kind == "f" for spec in specs):
        return None
    # A rough count of bits comes first, since the exact count for a large input would have millions of digits.
    bits = sum(float(np.log2(high.astype(np.float64) - low + 1).sum()) for low, high in map(Input.rails, specs))
    if bits > math.log2(MAX_ALL_INPUTS) + 1:
        return None
    count = math.prod(span for spec in specs for _, span in _ranges(spec))
    return count if count <= MAX_ALL_INPUTS else None


def enumerate_inputs(specs: Sequence[Input], start: int, stop: int) -> Batch:
    """Return the inputs from number `start` up to `stop`. They count like an odometer, the last element fastest."""
    arrays = []
    period = 1  # for how many inputs in a row the next element keeps its value
    for spec in reversed(specs):
        array = np.empty((stop - start, spec.size), spec.dtype)
        for element, (low, span) in reversed(list(enumerate(_ranges(spec)))):
            array[:, element] = _wheel(low, span, period, start, stop, spec)
            period *= span
        arrays.append(array.reshape(-1, *spec.shape))
    return tuple(reversed(arrays))


def _wheel(low: int, span: int, period: int, start: int, stop: int, spec: Input) -> Array:
    """Return one element of those inputs. It goes round `span` values from `low`, and holds each for `period` inputs.

    Each value is worked out once and then repeated, since dividing every input's number is slow.
    """
    first_step = start // period
    steps = (stop - 1) // period - first_step + 1
    digits = np.arange(first_step, first_step + min(steps, span), dtype=np.uint64) % np.uint64(span)
    one_turn = (digits + np.uint64(low % 2**64)).astype(spec.dtype)  # wraps to the right signed value
    values = np.tile(one_turn, -(-steps // len(one_turn)))[:steps]
    if period == 1:
        return values
    ends = np.minimum(np.arange(first_step + 1, first_step + steps + 1) * period, stop)
    return np.repeat(values, np.diff(ends, prepend=start))


def _ranges(spec: Input) -> list[tuple[int, int]]:
    """Return the least value of each element, and how many values it has."""
    return [(int(low), int(high) - int(low) + 1) for low, high in zip(*spec.rails(), strict=True)]
