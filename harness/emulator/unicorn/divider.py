"""The RP2040's hardware divider, as compiled code, since every division of a Pico SDK image goes through it.

Its state is five words of the register file. Any other access to a peripheral is passed on to Python.
Source: the RP2040 datasheet, 2.3.1.5.
"""

from typing import Any

import numpy as np

from harness.emulator import registers as r
from harness.emulator.machine import Machine
from harness.emulator.pages import PAGE
from harness.native import NativeRecord, at, call, compiled, hook

_UDIVIDEND, _UDIVISOR, _SDIVIDEND, _SDIVISOR, _QUOTIENT, _REMAINDER, _CSR = range(0xD000_0060, 0xD000_007C, 4)
_DIVIDEND_WORD, _DIVISOR_WORD, _QUOTIENT_WORD, _REMAINDER_WORD, _DIRTY_WORD = range(r.DIVIDER, r.DIVIDER + 5)
_READY, _DIRTY = 1, 2  # in its CSR


class Onward(NativeRecord):
    """The machine, and the C functions that serve the other peripherals."""

    machine: int
    read: int
    write: int


@compiled
def _address(onward: Onward, offset: int) -> int:
    first: int = at(onward.machine, Machine).bus.device_address
    return first + (offset - first) % PAGE


@compiled
def _word(address: int) -> int:
    return _DIVIDEND_WORD + (address >> 2 & 1) if address < _QUOTIENT else _QUOTIENT_WORD + (address >> 2 & 1)


@compiled
def _divide(registers: Any, is_signed: bool) -> None:
    dividend = np.int64(np.int32(registers[_DIVIDEND_WORD])) if is_signed else np.int64(registers[_DIVIDEND_WORD])
    divisor = np.int64(np.int32(registers[_DIVISOR_WORD])) if is_signed else np.int64(registers[_DIVISOR_WORD])
    quotient = abs(dividend) // abs(divisor) if divisor else np.int64(-1)
    if (dividend < 0) != (divisor < 0):
        quotient = -quotient
    registers[_QUOTIENT_WORD] = quotient
    registers[_REMAINDER_WORD] = dividend - quotient * divisor


@hook("int64(int64, int64, uint32, int64)")
def on_read(uc: int, offset: int, size: int, data: int) -> Any:
    onward = at(data, Onward)
    address = _address(onward, offset)
    if not _UDIVIDEND <= address <= _CSR:
        return call(onward.read, (uc, offset, np.int64(size), np.int64(0)))
    registers = at(at(onward.machine, Machine).registers, np.uint32)
    if address == _CSR:
        return np.int64(_READY | registers[_DIRTY_WORD])
    if address == _QUOTIENT:
        registers[_DIRTY_WORD] = 0
    return np.int64(registers[_word(address)])


@hook("void(int64, int64, uint32, int64, int64)")
def on_write(uc: int, offset: int, size: int, value: int, data: int) -> None:
    onward = at(data, Onward)
    address = _address(onward, offset)
    if not _UDIVIDEND <= address < _CSR:
        call(onward.write, (uc, offset, np.int64(size), value))
        return
    registers = at(at(onward.machine, Machine).registers, np.uint32)
    registers[_word(address)] = value
    registers[_DIRTY_WORD] = _DIRTY
    if address < _QUOTIENT:
        _divide(registers, address >= _SDIVIDEND)
