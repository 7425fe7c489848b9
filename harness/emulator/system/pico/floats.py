"""The float and double routines of the RP2040's boot ROM, each with its cycles.

Source: the RP2040 datasheet, 2.8.3.2, for version 3 of the ROM. Its cycles are averages. As there, a denormal is taken
for zero and a NaN for infinity, in arguments and in results. Arithmetic and conversions are correctly rounded. The
scientific functions are the host's, which the ROM's match to about one unit in the last place.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

Operands = Sequence[int]
Routine = Callable[[Operands], Operands]  # from r0 to r3, to the registers of the result

TABLE_ENTRIES = 32


class _Format(NamedTuple):
    words: int
    code: str  # for `struct`
    digits: int
    least: float  # that is not denormal

    def number(self, words: Operands, place: int = 0) -> float:
        bits = struct.pack(f"<{self.words}I", *words[place * self.words :][: self.words])
        return self._tamed(struct.unpack(self.code, bits)[0])

    def result(self, value: float) -> Operands:
        try:
            rounded = struct.unpack(self.code, struct.pack(self.code, value))[0]
        except OverflowError:
            rounded = math.copysign(math.inf, value)
        return struct.unpack(f"<{self.words}I", struct.pack(self.code, self._tamed(rounded)))

    def _tamed(self, value: float) -> float:
        return math.copysign(0.0 if abs(value) < self.least else math.inf if value != value else value, value)


_SINGLE = _Format(1, "<f", 24, 2.0**-126)
_DOUBLE = _Format(2, "<d", 53, 2.0**-1022)


def table(is_double: bool) -> dict[int, tuple[Routine, int]]:
    """The routines with their cycles, by their offsets in the ROM's table."""
    form, other = (_DOUBLE, _SINGLE) if is_double else (_SINGLE, _DOUBLE)

    def unary(function: Callable[[float], float]) -> Routine:
        return lambda words: form.result(_total(function, form.number(words)))

    def binary(function: Callable[[float, float], float]) -> Routine:
        return lambda words: form.result(_total(function, form.number(words), form.number(words, 1)))

    def to_whole(size: int, is_signed: bool, is_fixed: bool) -> Routine:
        def convert(words: Operands) -> Operands:
            low, high = (-(1 << 32 * size - 1), (1 << 32 * size - 1) - 1) if is_signed else (0, (1 << 32 * size) - 1)
            scaled = _scaled(form.number(words), _signed(words[form.words], 1) * is_fixed)
            whole = math.floor(min(max(scaled, low), high))
            return [whole >> 32 * number & 0xFFFF_FFFF for number in range(size)]

        return convert

    def from_whole(size: int, is_signed: bool, is_fixed: bool) -> Routine:
        def convert(words: Operands) -> Operands:
            whole = sum(word << 32 * number for number, word in enumerate(words[:size]))
            rounded = _rounded(_signed(whole, size) if is_signed else whole, form.digits)
            return form.result(_scaled(rounded, -_signed(words[size], 1) * is_fixed))

        return convert

    def sine_and_cosine(words: Operands) -> Operands:
        return [*unary(math.sin)(words), *unary(math.cos)(words)]

    def compare(words: Operands) -> Operands:
        first, second = form.number(words), form.number(words, 1)
        return [(first > second) - (first < second) & 0xFFFF_FFFF]

    kinds = [(True, False), (True, True), (False, False), (False, True)]  # int, fix, uint and ufix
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
    for first, make, size, singles, doubles in [
        (0x1C, to_whole, 1, (40, 39, 39, 38), (75, 74, 63, 62)),
        (0x2C, from_whole, 1, (55, 53, 54, 52), (69, 68, 64, 62)),
        (0x5C, from_whole, 2, (62, 60, 58, 57), (55, 56, 50, 49)),
        (0x6C, to_whole, 2, (54, 53, 42, 41), (64, 63, 53, 52)),
    ]:
        rows += [(first + 4 * n, make(size, *kind), singles[n], doubles[n]) for n, kind in enumerate(kinds)]
    return {offset: (routine, double if is_double else single) for offset, routine, single, double in rows}


def _total(function: Callable[..., float], *arguments: float) -> float:
    """A result that overflows or is no number is infinite."""
    try:
        result = function(*arguments)
    except (OverflowError, ValueError):
        return math.inf
    return math.inf if result != result else result


def _divide(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else math.copysign(math.inf, dividend) * math.copysign(1, divisor)


def _scaled(value: float, exponent: int) -> float:
    try:
        return math.ldexp(value, exponent)
    except OverflowError:
        return math.copysign(math.inf, value)


def _signed(value: int, words: int) -> int:
    return value - (value >> 32 * words - 1 << 32 * words)


def _rounded(whole: int, digits: int) -> int:
    """To so many binary digits, with ties to even. By way of a double, a long integer would be rounded twice."""
    unit = 1 << max(abs(whole).bit_length() - digits, 0)
    kept, rest = divmod(whole, unit)
    return unit * (kept + (2 * rest + (kept & 1) > unit))
