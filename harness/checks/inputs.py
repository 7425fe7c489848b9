"""Count and list every input within a model's bounds."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.values import Input
from harness.target.listening import Batch

MAX_ALL_INPUTS = 1 << 32


def count_inputs(specs: Sequence[Input]) -> int | None:
    """How many different inputs there are; None for floats, and for more than can be enumerated."""
    if any(spec.dtype.kind == "f" for spec in specs):
        return None
    if sum(float(np.log2(high.astype(np.float64) - low + 1).sum()) for low, high in map(Input.rails, specs)) > 40:
        return None
    count = math.prod(span for spec in specs for _, span in _ranges(spec))
    return count if count <= MAX_ALL_INPUTS else None


def enumerate_inputs(specs: Sequence[Input], start: int, stop: int) -> Batch:
    """Inputs number `start` to `stop`, counting like an odometer."""
    arrays = []
    period = 1  # for how many inputs in a row the next element keeps its value
    for spec in reversed(specs):
        array = np.empty((stop - start, spec.size), spec.dtype)
        for column, (low, span) in reversed(list(enumerate(_ranges(spec)))):
            # Each value is worked out once and then repeated, since dividing every input's number is slow.
            first, last = start // period, (stop - 1) // period
            digits = np.arange(first, first + min(last - first + 1, span), dtype=np.uint64) % np.uint64(span)
            values = (digits + np.uint64(low % 2**64)).astype(spec.dtype)  # wraps to the right signed value
            values = np.tile(values, -(-(last - first + 1) // len(values)))[: last - first + 1]
            if period > 1:
                ends = np.minimum(np.arange(first + 1, last + 2) * period, stop)
                values = np.repeat(values, np.diff(ends, prepend=start))
            array[:, column] = values
            period *= span
        arrays.append(array.reshape(-1, *spec.shape))
    return tuple(reversed(arrays))


def _ranges(spec: Input) -> list[tuple[int, int]]:
    """The least value of each element, and how many values it has."""
    return [(int(low), int(high) - int(low) + 1) for low, high in zip(*spec.rails(), strict=True)]
