"""Unicorn's C functions, and its registers, as compiled code reaches them.

Throughout this package, `data` is the host address of the Machine, which Unicorn passes to each hook as its user data.
"""

import ctypes
from typing import Any

import numpy as np
from unicorn.unicorn_py3.unicorn import uclib

from harness.emulator.machine import Machine, ReferenceState
from harness.native import at, compiled, external

DEVICES = 0xF000_0000  # Unicorn sees every page of peripherals at this address
SCRATCH = Machine.reference.offset + ReferenceState.word.offset  # type: ignore[attr-defined]  # from `data` to that field


def _function(name: str, argument_count: int) -> Any:
    address = ctypes.cast(getattr(uclib, name), ctypes.c_void_p).value
    return external(name, address, f"int32({', '.join(['int64'] * argument_count)})")


emu_start = _function("uc_emu_start", 5)
emu_stop = _function("uc_emu_stop", 1)
mem_read = _function("uc_mem_read", 4)
mem_write = _function("uc_mem_write", 4)
reg_read_batch = _function("uc_reg_read_batch", 4)
reg_write_batch = _function("uc_reg_write_batch", 4)
_reg_read = _function("uc_reg_read", 3)
_reg_write = _function("uc_reg_write", 3)


@compiled
def read(data: int, register_id: int) -> int:
    """Return the value of the register that Unicorn knows by this id."""
    _reg_read(at(data, Machine).reference.uc, register_id, data + SCRATCH)
    return np.int64(at(data + SCRATCH, np.uint32)[0])  # type: ignore[return-value]


@compiled
def write(data: int, register_id: int, value: int) -> None:
    reference = at(data, Machine).reference
    reference.word = value
    _reg_write(reference.uc, register_id, data + SCRATCH)


@compiled
def read_core(data: int, number: int) -> int:
    """Return the value of a core register, by its number in the architecture. The number -1 gives zero."""
    return read(data, at(at(data, Machine).reference.ids, np.int32)[number]) if number >= 0 else 0


@compiled
def write_core(data: int, number: int, value: int) -> None:
    """Set one of RISC-V's core registers. A write to x0 is dropped."""
    if number:
        write(data, at(at(data, Machine).reference.ids, np.int32)[number], value & 0xFFFF_FFFF)
