"""The float and double routines of the RP2040's boot ROM, each with its cycles.

Source: the RP2040 datasheet, 2.8.3.2, for version 3 of the ROM. Its cycles are averages. As there, a denormal is taken
for zero and a NaN for infinity, in arguments and in results. Arithmetic and conversions are correctly rounded. The
scientific functions are the host's, which the ROM's match to about one unit in the last place.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

Operands = Sequence[int]
Routine = Callable[[Operands], Operands]  # from r0 to r3, to the registers of the result

TABLE_ENTRIES = 32


class _Format(NamedTuple):
    """Single or double precision."""

    words: int  # the registers that one number takes
    code: str  # for `struct`
    digits: int  # binary ones
    least: float  # the smallest number that is not denormal

    def number(self, words: Operands, place: int = 0) -> float:
        """Return the first argument, or with a `place` of 1, the second."""
        bits = struct.pack(f"<{self.words}I", *words[place * self.words :][: self.words])
        return self._tamed(struct.unpack(self.code, bits)[0])

    def result(self, value: float) -> Operands:
        """Return the registers for a result, which is rounded to this format."""
        try:
            rounded = struct.unpack(self.code, struct.pack(self.code, value))[0]
        except OverflowError:
            rounded = math.copysign(math.inf, value)
        return struct.unpack(f"<{self.words}I", struct.pack(self.code, self._tamed(rounded)))

    def _tamed(self, value: float) -> float:
        """Return zero for a denormal, infinity for a NaN, and any other value as it is."""
        if math.isnan(value):
            return math.copysign(math.inf, value)
        return math.copysign(0.0, value) if abs(value) < self.least else value


_SINGLE = _Format(1, "<f", 24, 2.0**-126)
_DOUBLE = _Format(2, "<d", 53, 2.0**-1022)


def table(is_double: bool) -> dict[int, tuple[Routine, int]]:
    """Return each routine with its cycles, by its offset in the ROM's table for floats or for doubles."""
    form = _DOUBLE if is_double else _SINGLE
    other = _SINGLE if is_double else _DOUBLE

    def unary(function: Callable[[float], float]) -> Routine:
        return lambda words: form.result(_total(function, form.number(words)))

    def binary(function: Callable[[float, float], float]) -> Routine:
        return lambda words: form.result(_total(function, form.number(words), form.number(words, 1)))

    def sine_and_cosine(words: Operands) -> Operands:
        return [*unary(math.sin)(words), *unary(math.cos)(words)]

    def compare(words: Operands) -> Operands:
        first = form.number(words)
        second = form.number(words, 1)
        return [(first > second) - (first < second) & 0xFFFF_FFFF]

    # Each row has an offset, a routine, and its cycles for floats and for doubles.
    rows: list[tuple[int, Routine, int, int]] = [
        (0x00, binary(operator.add), 71, 91),
        (0x04, binary(operator.sub), 74, 95),
        (0x08, binary(operator.mul), 58, 155),
        (0x0C, binary(_divide), 71, 183),
        (0x18, unary(lambda x: math.sqrt(x) if x >= 0 else -math.inf), 63, 169),
        (0x3C, unary(math.cos), 587, 1617),
        (0x40, unary(math.sin) if is_double else sine_and_cosine, 577, 1618),  # the SDK's sincosf relies on r1
        (0x44, unary(math.tan), 653, 1891),
        (0x48, sine_and_cosine, 577, 1718),
        (0x4C, unary(math.exp), 524, 804),
        (0x50, unary(lambda x: math.log(x) if x > 0 else -math.inf), 789, 428),
        (0x54, compare, 25, 39),
        (0x58, binary(math.atan2), 667, 2168),
        (0x7C, lambda words: other.result(form.number(words)), 15, 23),
    ]
    # Conversions come in runs of four, for an integer of one word or of two: int, fix, uint and ufix.
    kinds = [(True, False), (True, True), (False, False), (False, True)]
    for first, convert, size, singles, doubles in [
        (0x1C, _to_whole, 1, (40, 39, 39, 38), (75, 74, 63, 62)),
        (0x2C, _from_whole, 1, (55, 53, 54, 52), (69, 68, 64, 62)),
        (0x5C, _from_whole, 2, (62, 60, 58, 57), (55, 56, 50, 49)),
        (0x6C, _to_whole, 2, (54, 53, 42, 41), (64, 63, 53, 52)),
    ]:
        for number, kind in enumerate(kinds):
            rows.append((first + 4 * number, partial(convert, form, size, *kind), singles[number], doubles[number]))
    return {offset: (routine, double if is_double else single) for offset, routine, single, double in rows}


def _to_whole(form: _Format, size: int, is_signed: bool, is_fixed: bool, words: Operands) -> Operands:
    """Convert a number to an integer of `size` words, rounding down and saturating.

    If that `is_fixed` point, the next argument says how many bits lie after the point.
    """
    low = -(1 << 32 * size - 1) if is_signed else 0
    high = low + (1 << 32 * size) - 1
    fraction_bits = _signed(words[form.words], 1) if is_fixed else 0
    whole = math.floor(min(max(_scaled(form.number(words), fraction_bits), low), high))
    return [whole >> 32 * number & 0xFFFF_FFFF for number in range(size)]


def _from_whole(form: _Format, size: int, is_signed: bool, is_fixed: bool, words: Operands) -> Operands:
    """Convert an integer of `size` words to a number. The arguments are as for `_to_whole`."""
    whole = sum(word << 32 * number for number, word in enumerate(words[:size]))
    rounded = _rounded(_signed(whole, size) if is_signed else whole, form.digits)
    fraction_bits = _signed(words[size], 1) if is_fixed else 0
    return form.result(_scaled(rounded, -fraction_bits))


def _total(function: Callable[..., float], *arguments: float) -> float:
    """Return a function's result, or infinity where that overflows or is no number."""
    try:
        result = function(*arguments)
    except (OverflowError, ValueError):
        return math.inf
    return math.inf if math.isnan(result) else result


def _divide(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else math.copysign(math.inf, dividend) * math.copysign(1, divisor)


def _scaled(value: float, exponent: int) -> float:
    try:
        return math.ldexp(value, exponent)
    except OverflowError:
        return math.copysign(math.inf, value)


def _signed(value: int, words: int) -> int:
    """Return the two's-complement value of so many words."""
    return value - (value >> 32 * words - 1 << 32 * words)


def _rounded(whole: int, digits: int) -> int:
    """Round an integer to so many binary digits, with ties to even. By way of a double it would be rounded twice."""
    unit = 1 << max(abs(whole).bit_length() - digits, 0)
    kept, rest = divmod(whole, unit)
    return unit * (kept + (2 * rest + (kept & 1) > unit))
