"""Keep Unicorn from raising access violations on Windows, which Python's faulthandler reports as fatal.

Unicorn 2.1.4 only reserves its translation buffer there (`alloc_code_gen_buffer` in translate-all.c). It commits
4 MiB whenever a write to the buffer faults, from an exception handler that it puts last in line. faulthandler's is
first, so it prints a crash report each time, and the program then carries on.

The first such write happens while the engine starts, before anything can learn the buffer's address. So for that moment
a handler of ours goes in front, and commits the whole buffer. No fault follows, and faulthandler is never touched.
Committed pages take no physical memory until they are used.
"""

import ctypes
import functools
import sys
from typing import Any

import unicorn

_ACCESS_VIOLATION = 0xC000_0005
_MEM_COMMIT = 0x1000
_MEM_RESERVE = 0x2000
_PAGE_EXECUTE_READWRITE = 0x40
_CONTINUE_EXECUTION = -1
_CONTINUE_SEARCH = 0


class _ExceptionRecord(ctypes.Structure):
    """The start of EXCEPTION_RECORD, as it is filled for an access violation."""

    _fields_ = (
        ("code", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("nested", ctypes.c_void_p),
        ("instruction", ctypes.c_void_p),
        ("parameter_count", ctypes.c_uint32),
        ("kind_of_access", ctypes.c_size_t),
        ("address", ctypes.c_size_t),
    )


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION: a run of pages that are in the same state."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("allocation_base", ctypes.c_size_t),
        ("allocation_protection", ctypes.c_uint32),
        ("size", ctypes.c_size_t),
        ("state", ctypes.c_uint32),
        ("protection", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
    )


def commit_translation_buffer(uc: unicorn.Uc) -> None:
    """On Windows, start the engine with its buffer committed. Set the buffer's size first, and do nothing else."""
    if sys.platform == "win32":
        kernel, handler = _kernel_and_handler()
        registration = kernel.AddVectoredExceptionHandler(1, handler)  # 1 puts it first
        try:
            uc.ctl_get_tcg_buffer_size()  # starts the engine
        finally:
            kernel.RemoveVectoredExceptionHandler(registration)


def commit_reservation(kernel: Any, code: int, address: int) -> bool:
    """If an exception is the first write to memory that was reserved for code, commit it all, and return True."""
    region = _Region()
    if code != _ACCESS_VIOLATION or not kernel.VirtualQuery(address, region, ctypes.sizeof(region)):
        return False
    if region.state != _MEM_RESERVE or region.allocation_protection != _PAGE_EXECUTE_READWRITE:
        return False
    size = region.base + region.size - region.allocation_base
    return bool(kernel.VirtualAlloc(region.allocation_base, size, _MEM_COMMIT, _PAGE_EXECUTE_READWRITE))


if sys.platform == "win32":

    @functools.cache
    def _kernel_and_handler() -> tuple[Any, Any]:
        """The cache keeps the handler alive, for another thread may still be inside it when it is removed."""
        pointer = ctypes.c_void_p
        handler_type = ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.POINTER(ctypes.POINTER(_ExceptionRecord)))
        kernel = ctypes.WinDLL("kernel32")  # a copy of our own, so that these prototypes affect nobody else
        kernel.AddVectoredExceptionHandler.argtypes = (ctypes.c_uint32, handler_type)
        kernel.AddVectoredExceptionHandler.restype = pointer
        kernel.RemoveVectoredExceptionHandler.argtypes = (pointer,)
        kernel.VirtualQuery.argtypes = (pointer, ctypes.POINTER(_Region), ctypes.c_size_t)
        kernel.VirtualQuery.restype = ctypes.c_size_t
        kernel.VirtualAlloc.argtypes = (pointer, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32)
        kernel.VirtualAlloc.restype = pointer

        def handle(pointers: Any) -> int:
            record = pointers[0][0]
            return _CONTINUE_EXECUTION if commit_reservation(kernel, record.code, record.address) else _CONTINUE_SEARCH

        return kernel, handler_type(handle)
