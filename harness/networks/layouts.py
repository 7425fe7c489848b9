"""Fit the firmware's arrays to a model file's, which may have their channels at the other end."""

import math

import numpy as np

from harness.calling.values import Array


def arranged(rows: Array, shape: tuple[int, ...]) -> Array | None:
    """Return the rows, each in that shape, or None if they do not fit it. In the shape, -1 stands for any size.

    Sizes of 1 count for nothing, and what is flat on either side keeps its order.
    """
    have = _without_ones(rows.shape[1:])
    rows = rows.reshape(len(rows), *have)
    want = _without_ones(shape)
    turned = [np.moveaxis(rows, -1, 1), np.moveaxis(rows, 1, -1)] if len(have) > 1 else []
    for candidate in [rows, *turned]:
        sizes = candidate.shape[1:]
        if len(sizes) == len(want) and all(wanted in (size, -1) for size, wanted in zip(sizes, want, strict=True)):
            left = iter(sizes)
            return candidate.reshape(len(rows), *(1 if size == 1 else next(left) for size in shape))
    is_either_flat = min(len(have), len(want)) <= 1
    return rows.reshape(len(rows), *shape) if is_either_flat and _fills(math.prod(have), want) else None


def is_order_in_doubt(firmware: tuple[int, ...], file: tuple[int, ...]) -> bool:
    """Return whether the shapes cannot show that both sides have their channels at the same end."""
    ours = _without_ones(firmware)
    theirs = _without_ones(file)
    return len(theirs) > 1 and (len(ours) <= 1 or len(set(theirs)) == 1)


def _fills(count: int, shape: tuple[int, ...]) -> bool:
    """Return whether so many values fill a shape, of which at most one size may be open."""
    fixed = abs(math.prod(shape))
    if -1 not in shape:
        return count == fixed
    return shape.count(-1) == 1 and count % fixed == 0


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
