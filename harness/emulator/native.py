"""What the compiled hooks are made of: raw memory access, Unicorn's C functions and Numba's settings."""

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numba.core import cgutils, sigutils
from numba.extending import intrinsic
from unicorn.unicorn_py3.unicorn import uclib

_HERE = Path(__file__).parent
_SOURCES = [
    _HERE / "records.py",
    _HERE / "native.py",
    _HERE / "wait_states.py",
    _HERE.parent / "timing" / "cortex_m3.py",
    _HERE.parent / "timing" / "hazard3.py",
]
_VERSION = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:12]

# Inlining lets LLVM see that nothing raises, and drop the status checks of Numba's own calling convention.
_OPTIONS = {"error_model": "numpy", "forceinline": True}
compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def hook(signature: str) -> Callable[[Any], int]:
    """Compile a function for Unicorn to call, and give its address."""

    def decorate(function: Any) -> int:
        # Numba's cache watches only the function's own file. A name that follows the other sources covers them.
        function.__qualname__ += f"_{_VERSION}"
        _keep.append(numba.cfunc(signature, cache=True, **_OPTIONS)(function))
        return int(_keep[-1].address)

    return decorate


_keep: list[Any] = []


def external(name: str, address: int | None, signature: str) -> Any:
    """A C function that compiled code calls by name, so that the code can be cached."""
    llvmlite.binding.add_symbol(name, address)
    arguments, result = sigutils.normalize_signature(signature)
    return types.ExternalFunction(name, result(*arguments))


def _unicorn(name: str, signature: str) -> Any:
    return external(name, ctypes.cast(getattr(uclib, name), ctypes.c_void_p).value, signature)


emu_stop = _unicorn("uc_emu_stop", "int32(int64)")
context_save = _unicorn("uc_context_save", "int32(int64, int64)")
context_restore = _unicorn("uc_context_restore", "int32(int64, int64)")
reg_read = _unicorn("uc_reg_read", "int32(int64, int32, int64)")
reg_write = _unicorn("uc_reg_write", "int32(int64, int32, int64)")
compare = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))


def _at(_: Any, address: Any, dtype: Any) -> Any:
    """The record, or the C array of numbers, at a host address."""
    kind = dtype.dtype if isinstance(dtype.dtype, types.Record) else types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


def _copy(_: Any, destination: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


at: Any = intrinsic(_at)
copy: Any = intrinsic(_copy)


@compiled
def get_register(uc: int, machine: Any, register: int) -> Any:
    reg_read(uc, register, machine.address)
    return np.int64(
        at(machine.address, np.uint32)[0]
    )  # read at the width of the write, which the host forwards at once


@compiled
def set_register(uc: int, machine: Any, register: int, value: int) -> None:
    machine.word = value & 0xFFFF_FFFF
    reg_write(uc, register, machine.address)


@compiled
def halt(machine: Any, stop: int, site: int, detail: int) -> None:
    """Note why to stop, unless a reason is known already. The next block's hook acts on it."""
    if not machine.stop:
        machine.stop, machine.site, machine.detail = stop, site, detail
        machine.limit = -1
