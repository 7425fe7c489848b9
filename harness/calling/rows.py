"""Turn a batch's inputs into the rows of bytes that a target runs, and its results back into values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.layout import Bound
from harness.calling.packing import unpack
from harness.calling.plan import VALUE_OFFSET
from harness.calling.values import Array, Output
from harness.firmware.types import VOID, CType


def pack_rows(bound: Bound, batches: Sequence[Array]) -> Array:
    """Return a row of bytes for each prediction, given one batch for each of the call's Inputs."""
    count = len(batches[0])
    template = bound.row
    rows = np.zeros((count, len(template)), np.uint8)
    if template.strip(b"\0"):
        rows[:] = np.frombuffer(template, np.uint8)
    for column, batch in zip(bound.inputs, batches, strict=True):
        stored: Any = (column.type.dtype, column.spec.shape)
        np.ndarray(count, stored, rows, column.offset, strides=(len(template),))[:] = batch
    return rows


def unpack_results(bound: Bound, records: Array, rows: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """Return the return value and the outputs in some results. `rows` is () for a single call, and (n,) for a batch."""
    strides = (records.itemsize,) if rows else ()

    def view(offset: int, dtype: Any) -> Array:
        return np.ndarray(rows, dtype, records, offset, strides)

    def of_c_type(ctype: CType, offset: int) -> Any:
        if ctype.dtype is None:
            return unpack(ctype, view(offset, (np.uint8, (ctype.size,))))
        return view(offset, ctype.dtype).copy() if rows else view(offset, ctype.dtype).item()

    def of_output(spec: Output, offset: int) -> Array:
        if not rows:
            return view(offset, spec.whole).copy()
        # Each row is copied as one item, since NumPy is slow over a short last axis.
        items = view(offset, f"u{spec.nbytes}" if spec.nbytes in (1, 2, 4, 8) else f"V{spec.nbytes}").copy()
        return items.view(spec.dtype).reshape(*rows, *spec.shape)

    value = None if bound.returns is VOID else of_c_type(bound.returns, VALUE_OFFSET)
    outputs = [
        of_c_type(ctype, offset) if spec.is_struct else of_output(spec, offset)
        for _, spec, offset, ctype in bound.outputs
    ]
    return value, outputs
