"""Make batches within the bounds of a model's inputs: all of them in order, or a spread for a search."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.values import Array, Input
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


def simplest_value(spec: Input) -> float:
    simplest: float = min(max(0, spec.min_value), spec.max_value)
    return simplest


def spread(spec: Input, rows: int, rng: np.random.Generator) -> Array:
    """Equal shares of: corner values, the two rails, uniform noise, and noise at every scale from quiet to full."""
    low, high, zero = spec.min_value, spec.max_value, simplest_value(spec)
    shape = (rows, spec.size)
    corners = np.array(
        [min(max(v, low), high) for v in (low, high, zero, zero + 1, zero - 1, low + 1, high - 1)], spec.dtype
    )
    # Each row leans towards one corner by its own amount, so that long rows can be all of one value too.
    leaning = rng.random(shape, np.float32) < rng.random((rows, 1)) * 1.25
    cornered = np.where(leaning, rng.choice(corners, (rows, 1)), rng.choice(corners, shape))
    railed = np.where(leaning, rng.choice(corners[:2], (rows, 1)), rng.choice(corners[:2], shape))
    if spec.dtype.kind == "f":
        share = rng.random(shape)
        uniform = np.clip(low * (1 - share) + high * share, low, high).astype(spec.dtype)
    else:
        uniform = rng.integers(low, high, shape, spec.dtype, endpoint=True)
    octaves = math.log2(max(high / 2 - low / 2, 1)) + (12 if spec.dtype.kind == "f" else 1)
    quieter = (uniform.astype(np.float64) - zero) * 2 ** -rng.uniform(0.01, octaves, (rows, 1)) + zero
    scaled = np.clip(np.where(abs(quieter) < 2**62, quieter, zero).astype(spec.dtype), *corners[:2])
    return np.choose(rng.integers(0, 4, (rows, 1)), [cornered, railed, uniform, scaled]).reshape(rows, *spec.shape)
