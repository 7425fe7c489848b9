"""The calling conventions: in which registers and stack words a function finds its arguments and leaves its result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind

Location = str | int  # of one word: a register's name, or an offset in bytes from the stack pointer at the call
Locations = tuple[Location, ...]  # of a value, low word first


class Slot(NamedTuple):
    """What a calling convention needs to know of a value."""

    size: int  # in bytes, as is the alignment
    alignment: int
    float_bytes: int = 0  # 4 or 8 if it is up to four floats or four doubles, which can go in FPU registers
    is_struct: bool = False
    by_reference: bool = False  # what is passed is the address of a copy


class Abi(ABC):
    """The rules of one calling convention."""

    word: np.dtype[Any] = np.dtype(np.uint32)  # what one location holds
    most_by_value = math.inf  # bytes; of a larger struct, the caller passes the address of a copy

    @property
    def pointer(self) -> Slot:
        return Slot(self.word.itemsize, self.word.itemsize)

    @abstractmethod
    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        """Return the locations of each argument, and the bytes of stack that they take together."""

    @abstractmethod
    def place_result(self, slot: Slot) -> Locations | None:
        """Return a result's registers, or None if it comes back in memory, whose address the caller passes first."""

    def _place_alone(self, slot: Slot) -> Locations:
        places, _ = self.place([slot])
        return places[0]


class Aapcs(Abi):
    """The Procedure Call Standard for the Arm Architecture (AAPCS32, "Parameter Passing")."""

    _REGISTERS = 4
    _FLOAT_REGISTERS = 16

    def __init__(self, hard_float: bool) -> None:
        self._hard_float = hard_float

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        places: list[Locations] = []
        next_register = 0
        stacked = 0
        free_floats = set(range(self._FLOAT_REGISTERS))
        for slot in slots:
            words = word_count(slot.size)
            registers = []
            if self._in_fpu(slot):
                registers = self._take_floats(free_floats, slot)
            else:
                if slot.alignment >= 8:
                    next_register = round_up(next_register, 2)
                # Only the first argument that reaches the stack may be split between it and the registers.
                if next_register + words <= self._REGISTERS or not stacked:
                    registers = [f"r{number}" for number in range(next_register, self._REGISTERS)[:words]]
                next_register += words
            if not registers and slot.alignment >= 8:
                stacked = round_up(stacked, 8)
            end = stacked + 4 * (words - len(registers))
            places.append((*registers, *range(stacked, end, 4)))
            stacked = end
        return places, round_up(stacked, 8)

    def place_result(self, slot: Slot) -> Locations | None:
        in_registers = self._in_fpu(slot) or not slot.is_struct or slot.size <= 4
        return self._place_alone(slot) if in_registers else None

    def _in_fpu(self, slot: Slot) -> bool:
        return self._hard_float and slot.float_bytes > 0

    def _take_floats(self, free: set[int], slot: Slot) -> list[str]:
        """A float may fill the hole that a double's alignment has left, but only until one has gone to the stack."""
        for first in range(0, self._FLOAT_REGISTERS, word_count(slot.float_bytes)):
            numbers = range(first, first + word_count(slot.size))
            if free.issuperset(numbers):
                free.difference_update(numbers)
                return [f"s{number}" for number in numbers]
        free.clear()
        return []


class Ilp32(Abi):
    """RISC-V's convention without float registers (riscv-elf-psabi-doc, "Integer Calling Convention")."""

    most_by_value = 8
    _REGISTERS = 8

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        places: list[Locations] = []
        next_register = 0
        stacked = 0
        for slot in slots:
            words = 1 if slot.by_reference else word_count(slot.size)
            registers = [f"a{number}" for number in range(next_register, self._REGISTERS)[:words]]
            next_register += words
            if not registers and words == 2 and slot.alignment >= 8:
                stacked = round_up(stacked, 8)
            end = stacked + 4 * (words - len(registers))
            places.append((*registers, *range(stacked, end, 4)))
            stacked = end
        return places, round_up(stacked, 16)

    def place_result(self, slot: Slot) -> Locations | None:
        return None if slot.by_reference else self._place_alone(slot)


class AvrGcc(Abi):
    """The convention of avr-gcc. A location is a pair of registers, named by the lower."""

    word = np.dtype(np.uint16)

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        """Arguments fill r25 down to r8, each with its low byte lowest. The agent cannot pass any on the stack."""
        places: list[Locations] = []
        register = 26
        for slot in slots:
            register -= round_up(slot.size, 2)
            if register < 8:
                raise HarnessError("on AVR the arguments may take 18 bytes at most; pass the rest in an array")
            places.append(tuple(f"r{register + offset}" for offset in range(0, slot.size, 2)))
        return places, 0

    def place_result(self, slot: Slot) -> Locations | None:
        if slot.size > 8:
            return None
        return self._place_alone(slot._replace(size=8) if slot.size > 4 else slot)


# By the name that `Image.abi` gives.
ABIS: dict[str, Abi] = {
    "aapcs": Aapcs(hard_float=False),
    "aapcs-vfp": Aapcs(hard_float=True),
    "avr": AvrGcc(),
    "ilp32": Ilp32(),
}


def slot_of(ctype: CType, abi: str) -> Slot:
    """Return how a type is passed or returned. A narrow integer takes a whole word, to which it is extended."""
    if ctype.kind is TypeKind.STRUCT:
        if not ctype.fields:
            raise HarnessError(f"{ctype.name} is empty, and compilers differ on how to pass it; wrap the function")
        size = ctype.complete.size
        float_bytes = ctype.float_bytes if ctype.fits_fpu else 0
        by_reference = size > ABIS[abi].most_by_value
        return Slot(size, ctype.alignment, float_bytes, is_struct=True, by_reference=by_reference)
    if ctype.float_bytes == 2:
        raise HarnessError("half-precision floats can be passed only in arrays; wrap the function to take a float")
    size = max(ctype.size, ABIS[abi].word.itemsize)
    return Slot(size, size, ctype.float_bytes)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def word_count(nbytes: int) -> int:
    """Return the number of 32-bit words that hold so many bytes."""
    return round_up(nbytes, 4) // 4
