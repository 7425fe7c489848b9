"""Count and list every input within a model's bounds."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.values import Input
from harness.checks.trial import Batch

MAX_ALL_INPUTS = 1 << 32


def count_inputs(specs: Sequence[Input]) -> int | None:
    """How many different inputs there are; None for floats, and for more than can be enumerated."""
    if any(spec.dtype.kind == "f" for spec in specs):
        return None
    if sum(spec.size * math.log2(spec.max_value - spec.min_value + 1) for spec in specs) > 40:
        return None
    count: int = math.prod((spec.max_value - spec.min_value + 1) ** spec.size for spec in specs)
    return count if count <= MAX_ALL_INPUTS else None


def enumerate_inputs(specs: Sequence[Input], start: int, stop: int) -> Batch:
    """Inputs number `start` to `stop`, counting like an odometer."""
    rest = np.arange(start, stop, dtype=np.uint64)
    arrays = []
    for spec in reversed(specs):
        array = np.empty((len(rest), spec.size), spec.dtype)
        for column in reversed(range(spec.size)):
            rest, digit = np.divmod(rest, np.uint64(spec.max_value - spec.min_value + 1))
            array[:, column] = digit + np.uint64(spec.min_value % 2**64)  # wraps to the right signed value
        arrays.append(array.reshape(-1, *spec.shape))
    return tuple(reversed(arrays))
