"""What a pointer parameter asks of its buffer: the type of its numbers, and its alignment."""

from typing import Any

import numpy as np

from harness.calling.kept import Instance, Pointer
from harness.calling.packing import innermost
from harness.calling.values import Array, Input, Output, convert, number_type
from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind

FULL_ALIGNMENT = 8  # bytes; what malloc gives, and the most that any buffer gets


def numbers_for(pointer: CType, value: Any, what: str) -> Array:
    """Return the contents of a buffer for bytes, an array or a list. Only a list is converted to the pointer's type."""
    if isinstance(value, bytes | bytearray):
        if pointer.element is not None and pointer.element.itemsize > 1:
            check_element(pointer, np.dtype(np.uint8), what)
        # A string is ended, and padded since newlib's strlen reads eight bytes at a time.
        is_text = pointer.target.const and pointer.target.bare_name == "char"
        return np.frombuffer(value + bytes(8 - len(value) % 8) if is_text else value, np.uint8)
    if isinstance(value, np.ndarray):
        dtype = number_type(value.dtype)
        check_element(pointer, dtype, what)
        return value.astype(dtype, copy=False)
    assert pointer.element is not None
    return convert(value, pointer.element, what)


def check_element(pointer: CType, dtype: np.dtype[Any], what: str) -> None:
    """Raise if a pointer is declared to point at numbers of another type."""
    if pointer.element is not None and pointer.element != dtype:
        raise HarnessError(f"{what} points at {pointer.element}, but got {dtype}; use np.{pointer.element}")


def least_alignment(pointer: CType, value: Any) -> int:
    """Return the alignment in bytes that a function may expect of the buffer for a value.

    Behind `void *`, only an Input or an Output says what the bytes are. Other values get what malloc would give.
    """
    item, _ = innermost(pointer.target)
    if isinstance(value, Instance | Pointer) or item.is_incomplete:
        return FULL_ALIGNMENT
    if item.kind is TypeKind.STRUCT:
        return max(item.alignment, item.stated_alignment or 1)
    if isinstance(value, Input | Output) or (isinstance(value, np.ndarray) and item.dtype is not None):
        return max(int(value.dtype.itemsize), item.size)
    return FULL_ALIGNMENT if item.dtype is None else item.size
