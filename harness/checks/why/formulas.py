"""Formulas: what an instruction computes, in exact numbers that never wrap.

The emulator only needs the bits of a result. Telling an overflow also takes the number that they should have been.
A formula is a tree: its leaves are constants, registers and loads, and its nodes are `Bits` and `Operation`.
"""

import enum
import math
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

WORD_MASK = 0xFFFF_FFFF


class Reading(enum.Enum):
    """How bits are taken for a number."""

    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    DOUBLE = enum.auto()  # the bits are the upper word of a double


class View(NamedTuple):
    """Some bits of a word, taken for a number."""

    low: int  # the number of the lowest bit
    width: int  # in bits
    reading: Reading

    @property
    def top(self) -> int:
        """The number of the first bit above the view."""
        return self.low + self.width

    @property
    def from_bit_0(self) -> "View":
        """This view together with all the bits below it."""
        return View(0, self.top, self.reading)

    @property
    def is_float(self) -> bool:
        return self.reading in (Reading.FLOAT, Reading.DOUBLE)

    def read(self, word: Any) -> Any:
        """Return the number that the view sees in a word, or in each word of an array."""
        bits = word >> self.low & (1 << self.width) - 1
        if self.is_float and isinstance(bits, np.ndarray):
            return (bits << 32).view(np.float64) if self.reading is Reading.DOUBLE else bits.astype("u4").view("f4")
        if self.reading is Reading.FLOAT:
            return struct.unpack("<f", struct.pack("<I", bits))[0]
        if self.reading is Reading.DOUBLE:
            return struct.unpack("<d", struct.pack("<II", 0, bits))[0]
        if self.reading is Reading.SIGNED:
            sign = bits >> self.width - 1
            return bits - (sign << self.width)
        return bits


SIGNED = View(0, 32, Reading.SIGNED)
UNSIGNED = View(0, 32, Reading.UNSIGNED)
FLOAT = View(0, 32, Reading.FLOAT)
DOUBLE = View(0, 32, Reading.DOUBLE)


class OperationKind(enum.Enum):
    """What sort of operation a formula is."""

    SUM = enum.auto()
    DIFFERENCE = enum.auto()
    PRODUCT = enum.auto()
    SHIFT = enum.auto()  # to the left
    BITWISE = enum.auto()
    MASK = enum.auto()  # a bitwise and
    QUOTIENT = enum.auto()  # or a shift to the right by a register
    SATURATION = enum.auto()  # of its first argument, to the bounds that follow
    CONVERSION = enum.auto()  # a saturation from a float to an integer
    COMPARISON = enum.auto()
    FLOAT = enum.auto()  # its result is a float, whose bits the formula does not give
    OTHER = enum.auto()  # the formula tells only what the result depends on


# These can overflow, and give the same bits whether their operands are signed or unsigned.
WRAPPING = (OperationKind.SUM, OperationKind.DIFFERENCE, OperationKind.PRODUCT, OperationKind.SHIFT)
CLIPPING = (OperationKind.SATURATION, OperationKind.CONVERSION)

# By the part that the names of float instructions and of soft-float routines have in common.
FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "nmul": lambda x, y: -x * y,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": math.sqrt,
    "maxnm": max,
    "minnm": min,
}


class Word(NamedTuple):
    """What a register held before the instruction."""

    place: int  # in the register file


class Loaded(NamedTuple):
    """What a load found in memory."""

    offset: int  # in bytes, from the lowest address that the instruction reaches
    nbytes: int


class Carry(NamedTuple):
    """The carry flag. A trace does not hold it, so it counts as 0."""


class Bits(NamedTuple):
    """The number that a view sees in the value of another formula."""

    source: "Formula"
    view: View


class Operation(NamedTuple):
    """A function of the values of other formulas."""

    kind: OperationKind
    function: Callable[..., Any]
    arguments: tuple["Formula", ...]


Formula = int | Word | Loaded | Carry | Bits | Operation


def evaluate(formula: Formula, leaf: Callable[[Word | Loaded], Any]) -> Any:
    """Return the value of a formula. `leaf` gives the words that it starts from."""
    if isinstance(formula, Bits):
        return formula.view.read(evaluate(formula.source, leaf))
    if isinstance(formula, Operation):
        return apply(formula, [evaluate(argument, leaf) for argument in formula.arguments])
    if isinstance(formula, Carry):
        return 0
    return formula if isinstance(formula, int) else leaf(formula)


def parts(formula: Formula) -> Iterator[Formula]:
    """Yield the formula, and every formula inside it."""
    yield formula
    if isinstance(formula, Bits):
        yield from parts(formula.source)
    elif isinstance(formula, Operation):
        for argument in formula.arguments:
            yield from parts(argument)


def apply(operation: Operation, values: list[Any]) -> Any:
    """Return an operation's result for these arguments. Where Python has none, it is NaN or 0."""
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


def shifted_left(value: Formula, amount: Formula) -> Operation:
    return Operation(OperationKind.SHIFT, operator.lshift, (value, amount))


def shifted_right(value: Formula, amount: Formula) -> Operation:
    return Operation(OperationKind.QUOTIENT, operator.rshift, (value, amount))


def quotient(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.QUOTIENT, _divide, (first, second))


def remainder(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.OTHER, lambda x, y: x - y * _divide(x, y), (first, second))


def bitwise_or(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.BITWISE, operator.or_, (first, second))


def masked(first: Formula, second: Formula) -> Operation:
    return Operation(OperationKind.MASK, operator.and_, (first, second))


def inverted(value: Formula) -> Operation:
    return Operation(OperationKind.BITWISE, operator.invert, (value,))


def clipped(value: Formula, count: int, is_signed: bool, kind: OperationKind = OperationKind.SATURATION) -> Operation:
    """Return the formula of a value that is held to the range of `count` bits."""
    low = -(1 << count - 1) if is_signed else 0
    return Operation(kind, lambda x, low, high: int(min(max(x, low), high)), (value, low, low + (1 << count) - 1))


def register_pair(low: int, high: int, is_signed: bool) -> Operation:
    """Return the formula of a 64-bit number in the registers at two places."""
    return total(product(bits(Word(high), 0, 32, is_signed), 1 << 32), Bits(Word(low), UNSIGNED))


def _divide(dividend: int, divisor: int) -> int:
    """Divide as C does, rounding towards zero."""
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)
