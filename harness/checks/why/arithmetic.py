"""The steps of a walk within one instruction: from a formula to the operand that explains its difference."""

import math
import operator
from typing import Any

from harness.checks.why import formulas as f
from harness.checks.why.cursor import Cursor
from harness.checks.why.findings import Cause
from harness.checks.why.formulas import Bits, Carry, Formula, Operation, OperationKind, Reading, View, Word
from harness.checks.why.notebook import SURE_GROWTH, Notebook
from harness.checks.why.pairs import Pair, constant_of, least_movement, movement, read_both, size_of, wraps_around
from harness.checks.why.runs import FLAGS

# What a walk follows next, and how later code reads it. Without a view it is an exact number, and None ends the walk.
Lead = tuple[Formula, View | None] | None

_CANCELLED = 8  # a sum that moves so many times less than one of its terms has no jump
_LARGEST_FLOAT = 2.0**128 - 2.0**103 - 2.0**75  # more would be rounded to infinity


class Arithmetic:
    """Follows a difference through the formula of the instruction at a cursor, and notes the clues on the way."""

    def __init__(self, cursor: Cursor, notebook: Notebook, *, to_the_end: bool) -> None:
        self._cursor = cursor
        self._notebook = notebook
        self._to_the_end = to_the_end
        self._follows_carry = False  # the next sum is a lower half, whose carry has differed

    def through_bits(self, formula: Bits, view: View | None) -> Lead:
        """Follow some bits of a value to that value. This is where casts and rounding show."""
        own = formula.view
        if view and not own.is_float and view.top <= own.width:
            inner = view._replace(low=own.low + view.low)
        else:  # later code sees the extension of these bits, so it is this instruction that gives them their sign
            low = 0
            if view and not view.is_float and not own.is_float:
                low = min(view.low, own.width - 1)
                if view.low < own.width:
                    values = self._cursor.values(formula)
                    exact = (values[0] >> view.low) - (values[1] >> view.low)
                    self._notebook.check_range(Cause.SIGN, view, values, exact)
            inner = View(own.low + low, own.width - low, own.reading)
            self._notebook.set_reader(inner, proves=True)
        words = self._cursor.values(formula.source)
        is_step = own.low > 1 and inner.width > 1 and abs(movement(inner, words)) == 1
        if is_step and abs(movement(inner.from_bit_0, words)) < 1 << inner.low - 1:
            self._notebook.note(Cause.ROUNDING, read_both(inner, words), inner, limit=own.low)
        if isinstance(formula.source, Word) and inner.top == own.top < 32:
            self._notebook.check_cast(inner, words)
        elif isinstance(formula.source, Operation) and formula.source.kind in f.WRAPPING:
            return self._through_wrapping(formula.source, inner, is_own_range=inner.top == own.top)
        return formula.source, inner

    def through_operation(self, formula: Operation, view: View | None) -> Lead:
        """Follow the result of an operation to one of its arguments."""
        kind = formula.kind
        notebook = self._notebook
        if kind in f.WRAPPING and view and not view.is_float:
            return self._through_wrapping(formula, view, is_own_range=False)
        operands = self._operands(formula)
        if kind in (OperationKind.BITWISE, OperationKind.MASK):
            return self._through_bitwise(formula, operands, view or f.SIGNED)

        results = self._cursor.values(formula)
        is_exact_integer = kind not in (OperationKind.FLOAT, OperationKind.OTHER)
        if view and not view.is_float and is_exact_integer and not notebook.pending:
            notebook.check_range(Cause.WRAP, view.from_bit_0, results, results[0] - results[1], kind)
        notebook.settle(source=self._cursor.moment)
        if kind is OperationKind.QUOTIENT and abs(results[0] - results[1]) == 1:
            notebook.note(Cause.ROUNDING, results)
        if kind is OperationKind.FLOAT and _stops_being_finite(operands, results):
            notebook.note(Cause.NOT_FINITE, results, weight=math.inf)
        number = self._dominant(formula, operands, None)
        if number is None:
            return None
        if kind is OperationKind.COMPARISON:
            return self._through_comparison(formula, operands, number)
        if kind in f.CLIPPING:
            value, low, high = (values[0] for values in operands)
            if not low <= value <= high:
                cause = Cause.SATURATION if kind is OperationKind.SATURATION else Cause.CONVERSION
                notebook.note(cause, operands[0], weight=0.5, limit=results[0])  # clipping shrinks a difference
        return formula.arguments[number], None

    def _operands(self, formula: Operation) -> list[Pair]:
        return [self._cursor.values(argument) for argument in formula.arguments]

    def _through_bitwise(self, formula: Operation, operands: list[Pair], view: View) -> Lead:
        if not view.is_float and (meant := _arithmetic_behind(formula, operands, view)):
            return meant, view
        number = self._dominant(formula, operands, view)
        if number is None:
            return None
        results = self._cursor.values(formula)
        growth = size_of(movement(view, results)) / max(size_of(movement(view, operands[number])), 1)
        if growth > SURE_GROWTH and not view.is_float:
            self._notebook.note(Cause.BITS, read_both(view, results), view, weight=growth)
        return formula.arguments[number], view

    def _through_comparison(self, formula: Operation, operands: list[Pair], number: int) -> Lead:
        """Follow a comparison that gives a number. On RISC-V, that is how a 64-bit sum gets its carry."""
        chosen = formula.arguments[number]
        values = operands[number]
        limit = constant_of(operands[1 - number])
        self._notebook.note(Cause.BRANCH, values, weight=1 / max(size_of(values[0] - values[1]), 1), limit=limit)
        if not (isinstance(chosen, Bits) and chosen.view == f.UNSIGNED):
            return chosen, None
        self._notebook.set_reader(self._notebook.read_field, proves=False)
        words = [part for part in f.parts(formula) if isinstance(part, Word)]
        if len(words) == 2 and limit is None and not wraps_around(f.UNSIGNED, values):
            # A carry compares a sum with one of its terms, and the sum is the one that was written last.
            self._follows_carry = True
            return max(words, key=lambda word: self._cursor.writers(word.place)[0] or 0), f.UNSIGNED
        return chosen.source, f.UNSIGNED

    def _through_wrapping(self, formula: Operation, view: View, *, is_own_range: bool) -> Lead:
        """Follow a sum, a difference, a product or a left shift.

        `is_own_range` says that this instruction cuts the result to the view, and not a later one.
        """
        arguments = formula.arguments
        operands = self._operands(formula)
        if formula.kind is OperationKind.SHIFT and (lead := self._through_plain_shift(formula, operands, view)):
            return lead

        whole = view.from_bit_0
        results = self._cursor.values(formula)
        if self._follows_carry:
            self._follows_carry = False
            # A term that wraps while its upper half stays as it was has only 32 bits.
            term = _first_wrapped(whole, operands)
            if term is not None and not wraps_around(whole, results):
                return arguments[term], whole

        has_carry = isinstance(arguments[-1], Carry)
        slack = 1 if has_carry else 0  # the formula counts the carry as 0
        words = self._cursor.words if has_carry else results
        moved = movement(whole, words if view.top <= 32 else results)
        views = [whole] * len(operands)
        exact = _exact_movement(formula, views, operands)
        if abs(exact - moved) > slack:  # the operands may have other signs than the result
            views = [_calmest(whole, values) for values in operands]
            exact = _exact_movement(formula, views, operands)
        if abs(exact - moved) > slack:
            if view.top % 32 and not is_own_range:
                lead = self._overflow_of_a_later_cast(formula, operands, whole, exact, moved)
            else:
                lead = self._own_overflow(formula, operands, view, words, exact)
            if lead:
                return lead
        if has_carry and moved and not exact:
            return self._through_carry()
        number = self._dominant(formula, list(map(read_both, views, operands)), None)
        return None if number is None else (arguments[number], views[number])

    def _through_plain_shift(self, formula: Operation, operands: list[Pair], view: View) -> Lead:
        """Follow a left shift that only moves bits, or is half of a cast. None if it is a multiplication."""
        shifted = formula.arguments[0]
        amount = constant_of(operands[1])
        if amount is None or amount > view.low:
            return None
        inner = view._replace(low=view.low - amount)
        if view.top != 32 or not isinstance(shifted, Word):
            return shifted, inner
        if inner.top in (8, 16) or inner.width >= 8:  # a shift up and down again is a cast
            self._notebook.check_cast(inner, operands[0])
            return shifted, inner
        return None

    def _overflow_of_a_later_cast(
        self, formula: Operation, operands: list[Pair], view: View, exact: int, moved: int
    ) -> Lead:
        """Blame the cast that a result does not fit. Return a lead only if the result needs a wider look."""
        notebook = self._notebook
        wider = View(0, view.top + 8, Reading.SIGNED)
        is_calm = all(abs(least_movement(wider, values)) < abs(moved) // SURE_GROWTH for values in operands)
        is_known = notebook.pending is not None and notebook.pending.weight >= SURE_GROWTH
        if is_calm and notebook.last_cast is not None and not is_known:  # only the low bits were worked out
            notebook.blame_last_cast(view, view.read(self._cursor.values(formula)[1]), exact, moved)
        if notebook.pending is None:  # the value was far out of range already, so look at all of its words
            notebook.is_direct = False
            return formula, View(0, 32 * math.ceil(view.top / 32), Reading.SIGNED)
        notebook.settle(source=self._cursor.moment)
        return None

    def _own_overflow(self, formula: Operation, operands: list[Pair], view: View, words: Pair, exact: int) -> Lead:
        """Note that this operation overflows. Return a lead only if an operand has wrapped before it."""
        self._notebook.settle()
        whole = view.from_bit_0
        wrapped = _first_wrapped(whole, operands) if whole.reading is Reading.SIGNED else None
        is_echo = wrapped is not None
        if view.top == 32 and view.low in (16, 24) and not (words[0] | words[1]) % (1 << view.low):
            # Compilers work on a narrow number at the top of a register.
            self._notebook.check_range(Cause.WRAP, view, words, exact >> view.low, formula.kind, is_echo=is_echo)
        else:
            self._notebook.check_range(Cause.WRAP, whole, words, exact, formula.kind, is_echo=is_echo)
        return None if wrapped is None else (formula.arguments[wrapped], whole)

    def _through_carry(self) -> Lead:
        """Move from the upper half of a 64-bit sum, in which only the carry differs, to the lower half."""
        cursor = self._cursor
        writers = cursor.writers(FLAGS)
        if not cursor.are_twins(writers):
            return None
        cursor.move_to(writers)
        lower = cursor.site.first_result
        self._follows_carry = True
        self._notebook.reader = None
        self._notebook.expects_carry = wraps_around(f.UNSIGNED, cursor.values(lower))
        return lower, f.UNSIGNED

    def _dominant(self, formula: Operation, operands: list[Pair], view: View | None) -> int | None:
        """Return the index of the operand whose difference alone moves the result most. None if none differs."""
        moving = [number for number, values in enumerate(operands) if values[0] != values[1]]
        if len(moving) <= 1:
            return moving[0] if moving else None
        failing = [values[0] for values in operands]
        passing = [values[1] for values in operands]
        base = f.apply(formula, passing)

        def effect_of(number: int) -> Any:
            if formula.kind in (OperationKind.COMPARISON, OperationKind.MASK, OperationKind.BITWISE):
                return movement(view, operands[number])
            mixed = [*passing[:number], failing[number], *passing[number + 1 :]]
            return movement(view, (f.apply(formula, mixed), base))

        effects = {number: effect_of(number) for number in moving}
        moved = movement(view, (f.apply(formula, failing), base))
        largest = max(moving, key=lambda n: (size_of(effects[n]), effects[n] * moved > 0))
        is_sum = formula.kind in (OperationKind.SUM, OperationKind.DIFFERENCE) or formula.function is operator.or_
        if not is_sum or size_of(effects[largest]) <= _CANCELLED * size_of(moved) or self._to_the_end:
            return largest
        # One term has stepped and the other has wrapped to make up for it, like the halves of a 64-bit number. The
        # upper half moves by a power of two, and the lower one is to be followed.
        self._notebook.settle()
        self._notebook.expects_carry = True
        lower_halves = [number for number in moving if abs(int(effects[number])).bit_count() != 1]
        self._notebook.is_direct &= len(lower_halves) == 1 and formula.kind is not OperationKind.DIFFERENCE
        return lower_halves[0] if len(lower_halves) == 1 else largest


def _arithmetic_behind(formula: Operation, operands: list[Pair], view: View) -> Bits | Operation | None:
    """Return the cast or the sum that a bitwise operation with a constant stands for, if it stands for one."""
    for index, values in enumerate(operands):
        if constant_of(values) is None:
            continue
        mask = values[0] & (1 << view.top) - 1
        is_low_bits = not mask & mask + 1
        if formula.kind is OperationKind.MASK and 0 < mask < 1 << view.top - 1 and is_low_bits:
            return f.bits(formula.arguments[1 - index], 0, mask.bit_length(), is_signed=False)
        lowest_bit = mask & -mask
        width = lowest_bit.bit_length()
        if formula.function is operator.xor and width in (8, 16, 32) and mask + lowest_bit == 1 << view.top:
            added = f.total(*formula.arguments)  # compilers add 128 to a byte by flipping its top bit
            return added if width == view.top else f.bits(added, 0, width, is_signed=True)
    return None


def _stops_being_finite(operands: list[Pair], results: Pair) -> bool:
    """Return whether finite operands give a result that is not finite, and only in the failing run."""
    if abs(results[0]) <= _LARGEST_FLOAT:
        return False
    return abs(results[1]) <= _LARGEST_FLOAT and all(abs(values[0]) <= _LARGEST_FLOAT for values in operands)


def _first_wrapped(view: View, operands: list[Pair]) -> int | None:
    return next((number for number, values in enumerate(operands) if wraps_around(view, values)), None)


def _calmest(view: View, words: Pair) -> View:
    """Return the view as signed or as unsigned, whichever puts the words closer together. Signed wins a tie."""
    views = [view._replace(reading=reading) for reading in (Reading.SIGNED, Reading.UNSIGNED)]
    return min(views, key=lambda view: abs(movement(view, words)))


def _exact_movement(formula: Operation, views: list[View], operands: list[Pair]) -> Any:
    """Return by how much the result would differ with unlimited bits, if each operand is read by its view."""
    failing, passing = zip(*map(read_both, views, operands), strict=True)
    return f.apply(formula, list(failing)) - f.apply(formula, list(passing))
