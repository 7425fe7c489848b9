"""The RP2040's hardware divider, as compiled code, since every division of a Pico SDK image goes through it.

Its operands and results are words of the register file, so they are saved and undone with the core's state. A division
takes 8 cycles, and until then a chip's result registers hold garbage. Source: the RP2040 datasheet, 2.3.1.5.
"""

import ctypes
from typing import Any

import numpy as np

from harness.emulator import registers as r
from harness.emulator.machine import STEP_BYTES, Machine
from harness.emulator.pages import PAGE
from harness.native import NativeRecord, at, compiled

# Its registers: the unsigned dividend and divisor, the signed ones, the two results, and the status.
FIRST, _, _SIGNED_DIVIDEND, _, _QUOTIENT, _REMAINDER, CSR = range(0xD000_0060, 0xD000_007C, 4)
DIVISION_CYCLES = 8  # from the end of the store that starts a division
TIMINGS = 251

_DIVIDEND_WORD, _DIVISOR_WORD, _QUOTIENT_WORD, _REMAINDER_WORD, _DIRTY_WORD = range(r.DIVIDER, r.DIVIDER + 5)
_SIO = 0xD000_0000  # the page of single-cycle registers that the divider lies in
_LONGEST_WAIT = 2 + 2 * DIVISION_CYCLES  # in the meter's cycles: the store, and a wait that is all accesses to SIO
_READY, _DIRTY = 1, 2  # in its CSR


class AccessTiming(NativeRecord):
    """Where in its block an instruction reaches for the divider. The meter pays for a block as it is entered."""

    step: int  # the instruction's Step, or 0 in an empty slot
    cycles_left: int  # from the instruction's start to its block's end
    cycles: int  # that the instruction takes itself


class Divider(NativeRecord):
    """What the divider needs in order to tell whether a division is over."""

    timings: int  # array of AccessTiming, by `timing_slot`; Python fills each in when it is first needed
    started_at: int  # the start of the store that began the last division, in the meter's cycles
    ready_at: int  # when that division is over


_TIMING_BYTES = ctypes.sizeof(AccessTiming)


def timing_slot(step: int) -> int:
    """Return the place of a Step's timing in the array. Python and compiled code both use this."""
    return step // STEP_BYTES % TIMINGS


_timing_slot = compiled(timing_slot)


@compiled
def timing_of(divider: Divider, step: int) -> AccessTiming:
    """Return the timing in a Step's slot, which may be another Step's."""
    timing: AccessTiming = at(divider.timings + _timing_slot(step) * _TIMING_BYTES, AccessTiming)
    return timing


@compiled
def _is_busy(divider: Divider, now: int) -> bool:
    return divider.started_at < now < divider.ready_at  # an audit turns the meter back, so both ends count


@compiled
def is_read_too_soon(divider: Divider, address: int, now: int) -> bool:
    """Return whether a read at this time would give garbage on a chip."""
    return _QUOTIENT <= address < CSR and _is_busy(divider, now)


@compiled
def note_access(divider: Divider, address: int) -> None:
    """Make a division last one cycle more after an access to SIO, for which the meter charges 2 and a chip takes 1.

    The access moves the meter on by more than that, so a division that is over stays so.
    """
    if address & -PAGE == _SIO:
        divider.ready_at = min(divider.ready_at + 1, divider.started_at + _LONGEST_WAIT)


@compiled
def _word(address: int) -> int:
    """Return the place in the register file of an operand's or a result's register."""
    first = _DIVIDEND_WORD if address < _QUOTIENT else _QUOTIENT_WORD
    return first + (address >> 2 & 1)


@compiled
def _divide(registers: Any, is_signed: bool) -> None:
    dividend = np.int64(np.int32(registers[_DIVIDEND_WORD])) if is_signed else np.int64(registers[_DIVIDEND_WORD])
    divisor = np.int64(np.int32(registers[_DIVISOR_WORD])) if is_signed else np.int64(registers[_DIVISOR_WORD])
    quotient = abs(dividend) // abs(divisor) if divisor else np.int64(-1)
    if (dividend < 0) != (divisor < 0):
        quotient = -quotient
    registers[_QUOTIENT_WORD] = quotient
    registers[_REMAINDER_WORD] = dividend - quotient * divisor


@compiled
def read(divider: Divider, machine: Machine, address: int, now: int) -> Any:
    registers = at(machine.registers, np.uint32)
    if address == CSR:
        return np.int64(registers[_DIRTY_WORD]) | (0 if _is_busy(divider, now) else _READY)
    if address == _QUOTIENT:
        registers[_DIRTY_WORD] = 0
    return np.int64(registers[_word(address)])


@compiled
def write(divider: Divider, machine: Machine, address: int, value: int, now: int) -> None:
    """Writing an operand starts a division. Writing a result, as a handler does to restore it, ends one."""
    registers = at(machine.registers, np.uint32)
    registers[_word(address)] = value
    registers[_DIRTY_WORD] = _DIRTY
    divider.started_at = now
    divider.ready_at = now
    if address < _QUOTIENT:
        _divide(registers, address >= _SIGNED_DIVIDEND)
        divider.ready_at += timing_of(divider, machine.position.running).cycles + DIVISION_CYCLES
