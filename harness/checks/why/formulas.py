"""Formulas: what an instruction computes, in exact numbers that never wrap.

The emulator only needs the bits of a result. To tell an overflow takes the number that they should have been.
"""

import enum
import math
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Reading(enum.Enum):
    """How bits are taken for a number."""

    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    DOUBLE = enum.auto()  # they are the upper word of one


class View(NamedTuple):
    """Some bits of a word, taken for a number."""

    low: int
    width: int
    reading: Reading

    @property
    def top(self) -> int:
        return self.low + self.width

    @property
    def is_float(self) -> bool:
        return self.reading in (Reading.FLOAT, Reading.DOUBLE)

    def read(self, word: Any) -> Any:
        """`word` may be an array."""
        bits = word >> self.low & (1 << self.width) - 1
        if self.is_float and isinstance(bits, np.ndarray):
            return (bits << 32).view(np.float64) if self.reading is Reading.DOUBLE else bits.astype("u4").view("f4")
        if self.reading is Reading.FLOAT:
            return struct.unpack("<f", struct.pack("<I", bits))[0]
        if self.reading is Reading.DOUBLE:
            return struct.unpack("<d", struct.pack("<II", 0, bits))[0]
        return bits - (bits >> self.width - 1 << self.width) if self.reading is Reading.SIGNED else bits


SIGNED = View(0, 32, Reading.SIGNED)
UNSIGNED = View(0, 32, Reading.UNSIGNED)
FLOAT = View(0, 32, Reading.FLOAT)
DOUBLE = View(0, 32, Reading.DOUBLE)


class OperationKind(enum.Enum):
    """What sort of operation a formula is. In the first four, a word may as well be signed as unsigned."""

    SUM = enum.auto()
    DIFFERENCE = enum.auto()
    PRODUCT = enum.auto()
    SHIFT = enum.auto()  # to the left
    BITWISE = enum.auto()
    MASK = enum.auto()  # a bitwise and
    QUOTIENT = enum.auto()  # or a shift to the right by a register
    SATURATION = enum.auto()  # of its first argument, to the bounds that follow
    CONVERSION = enum.auto()  # the same, from a float
    COMPARISON = enum.auto()
    FLOAT = enum.auto()  # its result is a float, whose bits the formula does not give
    OTHER = enum.auto()


WRAPPING = (OperationKind.SUM, OperationKind.DIFFERENCE, OperationKind.PRODUCT, OperationKind.SHIFT)
CLIPPING = (OperationKind.SATURATION, OperationKind.CONVERSION)


class Word(NamedTuple):
    """What a register held before the instruction."""

    place: int


class Loaded(NamedTuple):
    """What a load found in memory."""

    offset: int  # from the lowest address that the instruction reaches
    nbytes: int


class Carry(NamedTuple):
    """The carry flag. A trace does not hold it, so it counts as 0."""


class Bits(NamedTuple):
    source: "Formula"
    view: View


class Operation(NamedTuple):
    kind: OperationKind
    function: Callable[..., Any]
    arguments: tuple["Formula", ...]


Formula = int | Word | Loaded | Carry | Bits | Operation


def evaluate(formula: Formula, leaf: Callable[[Word | Loaded], Any]) -> Any:
    """`leaf` gives the words that the formula starts from."""
    if isinstance(formula, Bits):
        return formula.view.read(evaluate(formula.source, leaf))
    if isinstance(formula, Operation):
        return apply(formula, [evaluate(argument, leaf) for argument in formula.arguments])
    if isinstance(formula, Carry):
        return 0
    return formula if isinstance(formula, int) else leaf(formula)


def parts(formula: Formula) -> Iterator[Formula]:
    """The formula, and all that are inside it."""
    yield formula
    if isinstance(formula, Bits):
        yield from parts(formula.source)
    for argument in formula.arguments if isinstance(formula, Operation) else ():
        yield from parts(argument)


def apply(operation: Operation, values: list[Any]) -> Any:
    try:
        return operation.function(*values)
    except (ZeroDivisionError, OverflowError, ValueError):
        return math.nan if operation.kind is OperationKind.FLOAT else 0


def bits(source: Formula, low: int, count: int, is_signed: bool) -> Bits:
    return Bits(source, View(low, count, Reading.SIGNED if is_signed else Reading.UNSIGNED))


def total(*terms: Formula) -> Operation:
    return Operation(OperationKind.SUM, lambda *values: sum(values), terms)


def difference(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.DIFFERENCE, operator.sub, (first, second))


def product(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.PRODUCT, operator.mul, (first, second))


def shifted(value: Formula, amount: Formula) -> Operation:
    return Operation(OperationKind.SHIFT, operator.lshift, (value, amount))


def lowered(value: Formula, amount: Formula) -> Operation:
    return Operation(OperationKind.QUOTIENT, operator.rshift, (value, amount))


def quotient(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.QUOTIENT, _divide, (first, second))


def remainder(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.OTHER, lambda x, y: x - y * _divide(x, y), (first, second))


def either(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.BITWISE, operator.or_, (first, second))


def masked(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.MASK, operator.and_, (first, second))


def inverted(value: Formula) -> Operation:
    return Operation(OperationKind.BITWISE, operator.invert, (value,))


def clipped(value: Formula, count: int, is_signed: bool, kind: OperationKind = OperationKind.SATURATION) -> Operation:
    low = -(1 << count - 1) if is_signed else 0
    return Operation(kind, lambda x, low, high: int(min(max(x, low), high)), (value, low, low + (1 << count) - 1))


def pair(low: int, high: int, is_signed: bool) -> Operation:
    """A 64-bit number in the registers at two places."""
    return total(product(bits(Word(high), 0, 32, is_signed), 1 << 32), Bits(Word(low), UNSIGNED))


def _divide(dividend: int, divisor: int) -> int:
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)
