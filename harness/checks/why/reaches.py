"""Find the reach of each instruction in a run: the least and the greatest exact result that it had.

This needs no wrong output to follow back, and goes by the values alone. Sums, products, shifts, casts and narrow stores
count, unless their values are addresses.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.why import formulas as f
from harness.checks.why.attribution import attribute
from harness.checks.why.findings import Cause, Clue
from harness.checks.why.formulas import Bits, Formula, Operation, OperationKind, Reading, View, Word
from harness.checks.why.places import SourcePlace, locals_of, variable_of
from harness.checks.why.runs import TracedRun
from harness.firmware.lines import Line
from harness.firmware.source import code_of, stored_through
from harness.isa.instruction_set import place
from harness.target.results import Margin

_OF_64_BITS = ("adc", "sbc", "mulh", "mulhu", "mulhsu")  # instructions that show a line to work on pairs of words
_NEAR_BYTES = 4096  # a value so close to an address that was accessed is taken for a pointer
_FAR_ADDRESS = 1 << 40  # near no value; it keeps the list of accessed addresses from being empty


class Reach(NamedTuple):
    """The least and the greatest exact result of a site, which must fit `width` bits."""

    moment: int  # the first at which the site runs
    formula: Formula  # of that result, with every register read as signed
    width: int
    low: int
    high: int

    @property
    def unused_bits(self) -> float:
        return self.width - math.log2(max(-self.low, self.high, 1))

    def clue(self, moment: int, value: int, *, is_sure: bool) -> Clue:
        """Return the clue that this site would be if it overflowed its signed range with a value."""
        kind = self.formula.kind if isinstance(self.formula, Operation) else None
        cause = Cause.WRAP if kind else Cause.NARROWING
        return Clue(cause, moment, value, value, View(0, self.width, Reading.SIGNED), is_sure, kind=kind)


def reaches_of(run: TracedRun, *, must_vary: bool) -> tuple[list[Reach], set[Line]]:
    """Return the reaches of a run, and the lines that work on 64 bits, whose reaches mean nothing.

    With `must_vary`, a site is left out if it has the same reach in every row, as a loop's counter does.
    """
    # NumPy sorts 16-bit numbers several times faster.
    order = np.argsort(run.numbers.astype(np.min_scalar_type(len(run.sites.all))), kind="stable")
    moments_by_site = np.split(order, np.flatnonzero(np.diff(run.numbers[order])) + 1)
    firsts = [int(moments[0]) for moments in moments_by_site]
    accessed = np.array([_FAR_ADDRESS, *(run.address(first) for first in firsts if run.site(first).instruction.access)])
    reaches = []
    wide_lines = set()
    for first, moments in zip(firsts, moments_by_site, strict=True):
        instruction = run.site(first).instruction
        if instruction.name in _OF_64_BITS or (len(instruction.results) == 2 and not instruction.access):
            if line := run.sites.image.lines.of_instruction(instruction.address):
                wide_lines.add(line)
        elif watched := _watched(run, first):
            formula = _as_signed(watched[0])
            extremes = _extremes(run, moments, formula, must_vary)
            if extremes and not _are_pointers(extremes, accessed):
                reaches.append(Reach(first, formula, watched[1], *extremes))
    return reaches, wide_lines


def margin_of(run: TracedRun, reach: Reach) -> Margin | None:
    """Return how much room a reach leaves in the type that the source gives it. One that does not fit has -1 bits.

    It is None where the compiler has made the operation up, and for a value that has been clamped to its type.
    """
    clue, at = attribute(run, reach.clue(reach.moment, reach.high, is_sure=True))
    if not (clue.is_sure and at.line):
        return None
    is_signed = _is_signed(run, reach, at)
    bottom = -(1 << reach.width - 1) if is_signed else 0
    top = bottom + (1 << reach.width) - 1
    fits = bottom <= reach.low and reach.high <= top
    is_at_an_end = reach.high == top or (is_signed and reach.low == bottom)
    if fits and reach.width < 32 and is_at_an_end:
        return None
    value = reach.high if reach.high + 1 >= -reach.low else reach.low
    spare_bits = math.log2((top + 1) / max(abs(value), 1)) if fits else -1
    return Margin(at.line.path, at.line.number, at.function, at.text, value, reach.width, is_signed, spare_bits)


def first_lone_overflow(failing: TracedRun, passing: TracedRun) -> Clue | None:
    """Return the first signed value that leaves its range at a site where the passing run always keeps to it."""
    reaches, wide_lines = reaches_of(failing, must_vary=False)
    clues = []
    for reach in reaches:
        if not (_is_outside(reach.low, reach.width) or _is_outside(reach.high, reach.width)):
            continue
        number = int(failing.numbers[reach.moment])
        passing_values = passing.evaluate(reach.formula, number, passing.moments_of(number))
        if not len(passing_values) or _is_outside(passing_values, reach.width).any():
            continue
        if failing.sites.image.lines.of_instruction(failing.site(reach.moment).address) in wide_lines:
            continue
        margin = margin_of(failing, reach)
        if margin and margin.is_signed:
            moments = failing.moments_of(number)
            values = failing.evaluate(reach.formula, number, moments)
            first = int(_is_outside(values, reach.width).argmax())
            clues.append(reach.clue(int(moments[first]), int(values[first]), is_sure=False))
    return min(clues, key=lambda clue: clue.moment, default=None)


def _is_outside(values: Any, width: int) -> Any:
    """Return whether a number, or each of an array, is outside the signed range of so many bits."""
    half = 1 << width - 1
    return (values < -half) | (values >= half)


def _watched(run: TracedRun, moment: int) -> tuple[Formula, int] | None:
    """Return the exact number that an instruction must fit into some bits, and how many bits those are."""
    site = run.site(moment)
    instruction = site.instruction
    if site.routine not in (None, "__mulsi3") or (instruction.access and site.stored_bytes not in (1, 2)):
        return None
    if site.stored_bytes:
        return _narrowed(run, moment, Word(place(instruction.sources[0])), 8 * site.stored_bytes)
    formula = site.first_result
    match formula:
        case Bits(Word() as word, view) if view.top in (8, 16):
            return _narrowed(run, moment, word, view.top)
        case Operation(OperationKind.SHIFT, _, (Word() as word, 16 | 24 as amount)):  # the first half of a cast
            return _narrowed(run, moment, word, 32 - amount)
    is_plain = all(not isinstance(part, Operation) or part.kind in f.WRAPPING for part in f.parts(formula))
    return (formula, 32) if isinstance(formula, Operation) and is_plain else None


def _narrowed(run: TracedRun, moment: int, word: Word, width: int) -> tuple[Formula, int] | None:
    """Return what to watch where a register is cut to `width` bits. None if its value was that narrow already."""
    writer = run.writer(moment, word.place)
    written = None if writer is None else run.site(writer).results.get(word.place)
    match written:
        case Bits(_, view) if view.width <= width and view.top < 32:
            return None
        case Bits(Word(), view) if view.top == 32 and view.width > width:
            # Before a cast, compilers shift a signed number as if it were unsigned.
            return f.bits(word, 0, view.width, is_signed=True), width
    return word, width


def _as_signed(formula: Formula) -> Formula:
    if isinstance(formula, Operation):
        return formula._replace(arguments=tuple(map(_as_signed, formula.arguments)))
    return Bits(formula, f.SIGNED) if isinstance(formula, Word) else formula


def _extremes(run: TracedRun, moments: Array, formula: Formula, must_vary: bool) -> tuple[int, int] | None:
    """Return the least and the greatest value of a formula. None if they `must_vary` by row, and do not."""
    values = run.evaluate(formula, int(run.numbers[moments[0]]), moments)
    row_starts = np.unique(moments.searchsorted(run.row_starts).clip(max=len(moments) - 1))
    lows = np.minimum.reduceat(values, row_starts)
    highs = np.maximum.reduceat(values, row_starts)
    if must_vary and lows.min() == lows.max() and highs.min() == highs.max():
        return None
    return int(lows.min()), int(highs.max())


def _are_pointers(extremes: tuple[int, int], accessed: Array) -> bool:
    words = np.array(extremes) % 2**32
    distances = abs(accessed[:, None] - words).min(0)
    return bool((distances < _NEAR_BYTES).all() and words.min() > _NEAR_BYTES)


def _is_signed(run: TracedRun, reach: Reach, at: SourcePlace) -> bool:
    """Tell a result's sign by the type that it is stored in, or else by a cast, or else by its values."""
    assert at.line is not None
    variable = variable_of(run, at)
    dtype = variable.type.dtype if variable else None
    if run.site(reach.moment).stored_bytes:
        names = stored_through(code_of(at.line))
        if pointers := [local for local in locals_of(run, at.address) if local.name in names]:
            dtype = pointers[0].type.element
    width = reach.width
    if dtype is not None and 8 * dtype.itemsize == width:
        return dtype.kind != "u"
    if re.search(rf"\(\s*(int{width}|q{width - 1})_t\s*\)", at.text):
        return True
    return not (width < 32 and reach.low >= 0 and reach.high >= 1 << width - 1)
