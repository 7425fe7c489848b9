"""The words in which compiled code is written: shared records, raw memory access, and calls of C functions.

Compiled code passes records by their host address, and `at` turns an address into the record. Every field is a signed
64-bit integer or another record, because Numba turns mixed signed and unsigned arithmetic into floating point.
"""

import ctypes
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])

compiled_functions: list[Callable[..., Any]] = []  # those that Numba has yet to be told of


class RecordType(type(ctypes.Structure)):  # type: ignore[misc]
    """The metaclass that turns the annotations of a `NativeRecord` into its C fields."""

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        if fields := inspect.get_annotations(cls):
            cls._fields_ = [(name, ctypes.c_int64 if kind is int else kind) for name, kind in fields.items()]


if TYPE_CHECKING:

    class NativeRecord(ctypes.Structure):
        """A C struct with the fields that its class annotates."""
else:
    NativeRecord = RecordType("NativeRecord", (ctypes.Structure,), {})


@dataclass(frozen=True)
class External:
    """A C function that compiled code calls by name, so that its object code holds no address and can be cached."""

    name: str
    signature: str  # in Numba's notation, such as "int32(int64, int64)"

    def __call__(self, *arguments: Any) -> Any:
        raise _only_compiled(self.name)


def compiled(function: _Function) -> _Function:
    """Let compiled code call a function, which is then inlined. Python can still call it as it is written."""
    compiled_functions.append(function)
    return function


def address_of(held: Any) -> int:
    """Return the host address of a record, or of a NumPy array's data."""
    return int(held.ctypes.data) if isinstance(held, np.ndarray) else ctypes.addressof(held)


def offset_of(field: Any) -> int:
    """Return the offset in bytes of a field, which is given as an attribute of its record's class."""
    return int(field.offset)


def at(address: Any, kind: Any) -> Any:
    """In compiled code, return the record or the C array of NumPy numbers that lies at a host address."""
    raise _only_compiled("at")


def copy(destination: Any, source: Any, size: Any) -> None:
    """In compiled code, copy bytes between two host addresses."""
    raise _only_compiled("copy")


def call(function: Any, arguments: tuple[Any, ...]) -> Any:
    """In compiled code, call the C function at a host address. Its arguments and its result have 64 bits."""
    raise _only_compiled("call")


compare = External("memcmp", "int32(int64, int64, int64)")


def _only_compiled(name: str) -> TypeError:
    return TypeError(f"only compiled code can call {name}")
