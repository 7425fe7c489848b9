"""The tools for compiled code: records that Python and Numba share, raw memory access, and Numba's settings.

Compiled code passes records by their host address, and `at` turns an address into the record. Every field is a signed
64-bit integer or another record, because Numba turns mixed signed and unsigned arithmetic into floating point.

A function marked `compiled` is inlined into its callers. A `Hook` is a way into compiled code from outside.
"""

import ctypes
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic, overload_method, typeof_impl

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent
_PATHS = [Path(__file__), *(path for name in ("isa", "timing", "emulator") for path in (_PACKAGE / name).rglob("*.py"))]
_SOURCES = {path.relative_to(_PACKAGE).as_posix(): path.read_bytes() for path in _PATHS}

# Compiled code lies in the files that have its decorators, and takes constants and functions from `_ALSO_COMPILED`.
_DECORATOR = re.compile(rb"@(compiled|[Hh]ook)")
_ALSO_COMPILED = ("native.py", "isa/", "timing/", "emulator/registers.py")


def _digest(names: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(_SOURCES[name] for name in sorted(names))).hexdigest()[:12]


# Two caches go by these digests: that of the translator's units, and Numba's, which holds the hooks.
SOURCE_VERSION = _digest(_SOURCES)
_HOOK_VERSION = _digest(
    name for name, text in _SOURCES.items() if name.startswith(_ALSO_COMPILED) or _DECORATOR.search(text)
)

_OPTIONS = {"error_model": "numpy"}  # so that a division needs no check that could raise an exception


class _RecordType(type(ctypes.Structure)):  # type: ignore[misc]
    """The metaclass of `NativeRecord`, which makes a C field of each annotation."""

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        if fields := inspect.get_annotations(cls):
            cls._fields_ = [(name, ctypes.c_int64 if kind is int else kind) for name, kind in fields.items()]


@typeof_impl.register(_RecordType)
def _type_of_record(record: Any, _: Any) -> Any:
    """Let compiled code name a record's class, as it does in `at(address, Record)`."""
    return types.DType(numba.from_dtype(np.dtype(record)))


if TYPE_CHECKING:

    class NativeRecord(ctypes.Structure):
        """A C struct with the fields that its class annotates."""
else:
    NativeRecord = _RecordType("NativeRecord", (ctypes.Structure,), {})


@overload_method(types.Integer, "bit_length")
def _bit_length(number: Any) -> Any:
    """Give compiled code `int.bit_length`, which Numba lacks. It is right only for numbers that are not negative."""

    def bit_length(number: Any) -> Any:
        return 64 - leading_zeros(np.int64(number))

    return bit_length


def compiled(function: _Function) -> _Function:
    """Compile a function for other compiled code. Inlining lets LLVM drop Numba's checks for exceptions."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(**options, **_OPTIONS)(function)  # type: ignore[no-any-return]


class Hook:
    """A compiled C function whose arguments and result are 64-bit integers, unless `signature` says otherwise.

    Unicorn and translated code call it at `address`, Python calls it directly, and compiled code calls `external`.
    """

    def __init__(self, function: Any, signature: str | None = None) -> None:
        count = len(inspect.signature(function).parameters)
        signature = signature or f"int64({', '.join(['int64'] * count)})"
        # Numba's cache watches only the function's own file. A digest in the name makes it notice the other sources.
        function.__qualname__ += f"_{_HOOK_VERSION}"
        try:
            built = numba.cfunc(signature, cache=True, forceinline=True, **_OPTIONS)(function)
        except RuntimeError:  # neither the package's folder nor the user's home can be written to
            built = numba.cfunc(signature, forceinline=True, **_OPTIONS)(function)
        self._built = built  # the code lives as long as this does
        self.address = int(built.address)
        self.call: Any = built.ctypes
        self.name = f"{function.__module__}.{function.__name__}".replace(".", "_")
        self.external = external(self.name, self.address, signature)


def hook(signature: str) -> Callable[[Any], Hook]:
    """Return a decorator that makes a `Hook` with a signature in Numba's notation."""
    return lambda function: Hook(function, signature)


def external(name: str, address: int | None, signature: str) -> Any:
    """Return a C function for compiled code to call. The call goes by name, so that the code can be cached."""
    llvmlite.binding.add_symbol(name, address)
    arguments, result = sigutils.normalize_signature(signature)
    return types.ExternalFunction(name, result(*arguments))


def address_of(held: Any) -> int:
    """Return the host address of a record, or of a NumPy array's data."""
    return int(held.ctypes.data) if isinstance(held, np.ndarray) else ctypes.addressof(held)


def offset_of(field: Any) -> int:
    """Return the offset in bytes of a field, which is given as an attribute of its record's class."""
    return int(field.offset)


# Numba's intrinsics follow, which only compiled code can call. Each takes the types of its arguments, and returns its
# signature and a function that generates its code.


def _at(_: Any, address: Any, kind: Any) -> Any:
    """Give the record, or the C array of NumPy numbers, that lies at a host address."""
    result = kind.dtype if isinstance(kind.dtype, types.Record) else types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, kind), generate


def _copy(_: Any, destination: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes from one host address to another, as memcpy does."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at a host address with a tuple of 64-bit arguments, and give its 64-bit result."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(arguments))
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), cgutils.unpack_tuple(builder, given[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


at: Any = intrinsic(_at)
copy: Any = intrinsic(_copy)
call: Any = intrinsic(_call)
compare = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))
