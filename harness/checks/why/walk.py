"""Follow a difference between two runs back from an output, and note where it grows.

At each instruction the walk takes the operand that explains most of the difference. It carries a View, which says how
the later code reads the value. Only that tells an overflow from a signed number that passes zero, or from the lower
half of a 64-bit sum. A wrap that both runs share, or that never reaches the output, is not on the way.
"""

import math
import operator
from dataclasses import replace
from typing import Any

from harness.checks.why import formulas as f
from harness.checks.why import meanings
from harness.checks.why.cursor import Cursor, Pair, least_movement, movement, read_both, size_of
from harness.checks.why.findings import OVERFLOWS, Cause, Explanation
from harness.checks.why.formulas import Bits, Carry, Formula, Loaded, Operation, OperationKind, Reading, View, Word
from harness.checks.why.runs import FLAGS, Alignment
from harness.isa.instruction_set import place

_Next = tuple[Formula, View | None] | None  # what to follow, and how it is read; without a view, it is an exact number

_MOST_STEPS = 150_000
_SURE_GROWTH = 4
_CANCELLED = 8  # a sum that moves so many times less than one of its terms has no jump
_LARGEST_FLOAT = 2.0**128 - 2.0**103 - 2.0**75  # more would be rounded to infinity


class Walk(Cursor):
    """`findings` are in the order of the walk, and so the latest in the run comes first."""

    def __init__(self, alignment: Alignment, *, to_the_end: bool = False) -> None:
        """With `to_the_end`, no overflow stops it."""
        super().__init__(alignment)
        self.findings: list[Explanation] = []
        self.origin: int | None = None  # the address of the memory, never written, that the difference came from
        self.is_complete = False  # it has reached something that the run was given
        self._alignment = alignment
        self._to_the_end = to_the_end
        self._steps_left = _MOST_STEPS
        self._reader: int | None = None
        self._field = f.SIGNED  # the bits that the reader takes
        self._reader_proves = True  # false for comparisons that compilers make up, which may wrap on purpose
        self._is_direct = True  # the jump has come all the way as a number, and was never cancelled
        self._expects_carry = False  # the next wrap is that of a lower half
        self._follows_carry = False  # the next sum is a lower half, whose carry has differed
        self._narrowing: Explanation | None = None  # an earlier cast to the same width may still take its place
        self._cut_at: int | None = None  # the moment of the last cast that was met

    def from_output(self, register: int | None, addresses: Pair, view: View, words: Pair) -> None:
        """The output, which `words` hold, is in a register, or else at an address in each run."""
        self._words = words
        following = self._memory(addresses, view) if register is None else self._register(register, view)
        while following and self._steps_left > 0:
            self._steps_left -= 1
            following = self._step(*following)
        self._settle()

    def _step(self, formula: Formula, view: View | None) -> _Next:
        if isinstance(formula, Word):
            self._words = self._values(formula)
            return self._register(formula.place, view or f.SIGNED)
        if isinstance(formula, Loaded):
            addresses = [run.address(moment) + formula.offset for run, moment in zip(self._runs, self._at, strict=True)]
            return self._memory((addresses[0], addresses[1]), view or f.SIGNED)
        if isinstance(formula, Bits):
            return self._bits(formula, view)
        return self._operation(formula, view) if isinstance(formula, Operation) else None

    # From one instruction to an earlier one.

    def _register(self, register: int, view: View) -> _Next:
        writers = self._writers(register)
        if writers == (None, None):
            return self._end(view)
        if writers[0] is None or self._alignment.twin(0, writers[0]) != writers[1] or writers[1] is None:
            return self._after_parting(writers, view)
        self._move_to(writers)
        return self._runs[0].site(writers[0]).results.get(register, 0), view

    def _memory(self, addresses: Pair, view: View) -> _Next:
        differing = (self._words[0] ^ self._words[1]) & (1 << view.top) - 1
        byte = (differing.bit_length() - 1) // 8 if differing else view.low // 8
        storers: Any = tuple(r.storer(m, a + byte) for r, m, a in zip(self._runs, self._at, addresses, strict=True))
        twins = [None if moment is None else self._alignment.twin(side, moment) for side, moment in enumerate(storers)]
        if None in storers or twins[0] != storers[1]:
            # Dirty and clean buffers may lie at different addresses.
            is_buffer = not any(s.address <= addresses[0] < s.end for s in self._runs[0].sites.image.sections)
            if addresses[0] != addresses[1] and not (self._to_the_end and is_buffer and storers == (None, None)):
                self._note(
                    Cause.LOOKUP, read_both(view, self._words), view, weight=size_of(movement(view, self._words))
                )
                return self._address()
            if storers == (None, None):
                self.origin = addresses[0] + byte
                return self._end(view)
            if None not in (shared := _latest_shared(storers, twins)):  # one store went to different addresses
                self._move_to(shared)
                return self._address()
            return self._after_parting(storers, view)

        self._move_to(storers)
        instruction = self._runs[0].site(storers[0]).instruction
        assert instruction.access is not None
        nbytes = min(instruction.access.nbytes, 4)
        start = self._runs[0].address(storers[0])
        number = (addresses[0] + byte - start) // 4
        shift = 8 * (addresses[0] - start - 4 * number)  # from the bits as they were loaded to those of the register
        self._words = tuple(w << shift & 0xFFFF_FFFF if shift > 0 else w >> -shift for w in self._words)
        low, top = max(view.low + shift, 0), min(view.top + shift, 8 * nbytes)
        reading = view.reading if top == view.top + shift else Reading.UNSIGNED
        reading = Reading.SIGNED if view.is_float and top - low < 32 else reading
        if top <= low or number >= len(instruction.sources):
            return None
        return f.bits(Word(place(instruction.sources[number])), 0, 8 * nbytes, False), View(low, top - low, reading)

    def _address(self) -> _Next:
        self._settle()
        self._is_direct = False
        address = meanings.address_of(self._runs[0].site(self._at[0]).instruction)
        return address, f.SIGNED

    def _end(self, view: View) -> _Next:
        """Neighbouring inputs differ by one, so a jump in one means that it is read with the wrong sign."""
        self.is_complete = True
        if (
            not view.is_float
            and abs(least_movement(view, self._words)) == 1 < abs(movement(view, self._words))
            and self.path
        ):
            passing = view.read(self._words[1])
            self._note(Cause.SIGN, (passing + least_movement(view, self._words), passing), view, weight=1 << view.width)
        return None

    def _after_parting(self, moments: Pair, view: View) -> _Next:
        """The two runs have their values from different instructions. Go on with what decided that."""
        found = [self._alignment.parting_around(side, at) for side, at in enumerate(moments) if at is not None]
        parting = max(filter(None, found), default=None)
        if parting is None:
            return None
        if self._narrowing:
            self._narrowing = replace(self._narrowing, is_sure=False)
        self._settle()
        jump = size_of(movement(view, self._words))
        is_inside = moments[0] is not None and moments[0] > parting.branch[0]
        compared = self.comparison(parting)
        if compared is None:
            self._move_to(parting.branch)
            self.findings.append(Explanation(Cause.BRANCH, parting.branch[0], math.nan, math.nan, weight=jump))
            instruction = self._runs[0].site(parting.branch[0]).instruction
            if instruction.access or instruction.table:
                return self._address()
            return (Word(place(instruction.sources[0])), f.SIGNED) if instruction.sources else None
        formula, read, values, limit, self._reader_proves = compared
        self._reader = self._at[0]
        self._field = f.SIGNED
        growth = jump / max(size_of(values[0] - values[1]), 1)
        source = moments[0] if is_inside else None
        self.findings.append(Explanation(Cause.BRANCH, self._at[0], *values, weight=growth, source=source, limit=limit))
        return formula, read

    # Within one instruction.

    def _bits(self, formula: Bits, view: View | None) -> _Next:
        own = formula.view
        if view and not own.is_float and view.top <= own.width:
            inner = view._replace(low=own.low + view.low)
        else:
            low = 0 if view is None or view.is_float or own.is_float else min(view.low, own.width - 1)
            inner = View(own.low + low, own.width - low, own.reading)
            if view and view.low < own.width and not view.is_float and not own.is_float:
                values = self._values(formula)
                self._check_range(Cause.SIGN, view, values, (values[0] >> view.low) - (values[1] >> view.low))
            self._reader = self._at[0]
            self._field = inner
            self._reader_proves = True
        words = self._values(formula.source)
        is_step = own.low > 1 and inner.width > 1 and abs(movement(inner, words)) == 1
        if is_step and abs(movement(View(0, inner.top, inner.reading), words)) < 1 << inner.low - 1:
            self._note(Cause.ROUNDING, read_both(inner, words), inner, limit=own.low)
        if isinstance(formula.source, Word) and inner.top == own.top < 32:
            self._cut(inner, words)
        elif isinstance(formula.source, Operation) and formula.source.kind in f.WRAPPING:
            return self._wrapping(formula.source, inner, is_own_range=inner.top == own.top)
        return formula.source, inner

    def _cut(self, view: View, words: Pair) -> None:
        """The instruction drops the bits of a register above the view."""
        if view.top in (8, 16):
            view = View(0, view.top, view.reading)
        wide = View(view.low, 32 - view.low, Reading.SIGNED)
        moved, exact = movement(view, words), least_movement(wide, words)
        if self._narrowing and self._narrowing.view.width != view.width:
            self._settle()
        self._narrowing = None
        self._cut_at = self._at[0]
        passing = view.read(words[1])
        if moved != exact and (abs(exact) < abs(moved) or passing == wide.read(words[1])):
            self._narrowing = self._finding(
                Cause.NARROWING, (passing + exact, passing), view, abs(moved / (exact or 1))
            )

    def _operation(self, formula: Operation, view: View | None) -> _Next:
        kind, arguments = formula.kind, formula.arguments
        if kind in f.WRAPPING and view and not view.is_float:
            return self._wrapping(formula, view, is_own_range=False)
        operands = list(map(self._values, arguments))
        if kind in (OperationKind.BITWISE, OperationKind.MASK):
            return self._bitwise(formula, operands, view or f.SIGNED)

        results = self._values(formula)
        if (
            view
            and not view.is_float
            and kind not in (OperationKind.FLOAT, OperationKind.OTHER)
            and not self._narrowing
        ):
            whole = View(0, view.top, view.reading)
            self._check_range(Cause.WRAP, whole, results, results[0] - results[1], kind)
        self._settle(source=self._at[0])
        if kind is OperationKind.QUOTIENT and abs(results[0] - results[1]) == 1:
            self._note(Cause.ROUNDING, results)
        if kind is OperationKind.FLOAT and not abs(results[0]) <= _LARGEST_FLOAT:
            self._check_finite(operands, results)
        if (number := self._dominant(formula, operands, None)) is None:
            return None
        if kind is OperationKind.COMPARISON:
            return self._compared(formula, operands, number)
        if kind in f.CLIPPING and not operands[1][0] <= operands[0][0] <= operands[2][0]:
            cause = Cause.SATURATION if kind is OperationKind.SATURATION else Cause.CONVERSION
            self._note(cause, operands[0], weight=0.5, limit=results[0])
        return arguments[number], None

    def _bitwise(self, formula: Operation, operands: list[Pair], view: View) -> _Next:
        arguments = formula.arguments
        for index, (mask, other) in enumerate(operands):
            if mask != other or view.is_float:
                continue
            mask &= (1 << view.top) - 1
            width = (mask & -mask).bit_length()
            if formula.kind is OperationKind.MASK and 0 < mask < 1 << view.top - 1 and not mask & mask + 1:
                return f.bits(arguments[1 - index], 0, mask.bit_length(), False), view
            if formula.function is operator.xor and width in (8, 16, 32) and mask + (mask & -mask) == 1 << view.top:
                # That is how compilers add 128 to a byte.
                added = f.total(*arguments)
                return added if width == view.top else f.bits(added, 0, width, True), view
        if (number := self._dominant(formula, operands, view)) is None:
            return None
        results = self._values(formula)
        growth = size_of(movement(view, results)) / max(size_of(movement(view, operands[number])), 1)
        if growth > _SURE_GROWTH and not view.is_float:
            self._note(Cause.BITS, read_both(view, results), view, weight=growth)
        return arguments[number], view

    def _check_finite(self, operands: list[Pair], results: Pair) -> None:
        if abs(results[1]) <= _LARGEST_FLOAT and all(abs(values[0]) <= _LARGEST_FLOAT for values in operands):
            self._note(Cause.NOT_FINITE, results, weight=math.inf)

    def _compared(self, formula: Operation, operands: list[Pair], number: int) -> _Next:
        """A comparison gives a number. On RISC-V, that is how a 64-bit sum gets its carry."""
        limits, chosen = operands[1 - number], formula.arguments[number]
        limit = limits[0] if limits[0] == limits[1] else None
        growth = 1 / max(size_of(operands[number][0] - operands[number][1]), 1)
        self._note(Cause.BRANCH, operands[number], weight=growth, limit=limit)
        if isinstance(chosen, Bits) and chosen.view == f.UNSIGNED:
            self._reader = self._at[0]
            self._reader_proves = False
            words = [part for part in f.parts(formula) if isinstance(part, Word)]
            if (
                len(words) == 2
                and limit is None
                and movement(f.UNSIGNED, operands[number]) == least_movement(f.UNSIGNED, operands[number])
            ):
                self._follows_carry = True
                return max(words, key=lambda word: self._writers(word.place)[0] or 0), f.UNSIGNED
            return chosen.source, f.UNSIGNED
        return chosen, None

    def _wrapping(self, formula: Operation, view: View, is_own_range: bool) -> _Next:
        """`is_own_range` says that this instruction cuts the result to the view, and not a later one."""
        arguments = formula.arguments
        operands = list(map(self._values, arguments))
        if formula.kind is OperationKind.SHIFT and operands[1][0] == operands[1][1] <= view.low:
            inner = view._replace(low=view.low - operands[1][0])
            if view.top != 32 or not isinstance(arguments[0], Word):  # it only moves the bits
                return arguments[0], inner
            if inner.top in (8, 16) or inner.width >= 8:  # a shift up and down again is a cast
                self._cut(inner, operands[0])
                return arguments[0], inner

        whole = View(0, view.top, view.reading)
        results = self._values(formula)
        if self._follows_carry:
            self._follows_carry = False
            # A term that wraps while its upper half stays as it was has only 32 bits.
            wrapped = [
                n for n, values in enumerate(operands) if movement(whole, values) != least_movement(whole, values)
            ]
            if wrapped and movement(whole, results) == least_movement(whole, results):
                return arguments[wrapped[0]], whole
        has_carry = isinstance(arguments[-1], Carry)
        moved = movement(whole, self._words if has_carry and view.top <= 32 else results)
        views = [whole] * len(operands)
        exact = _change(formula, views, operands)
        if abs(exact - moved) > has_carry:
            views = [_calmest(whole, values) for values in operands]
            exact = _change(formula, views, operands)
        if abs(exact - moved) > has_carry:
            if view.top % 32 and not is_own_range:
                wider = View(0, view.top + 8, Reading.SIGNED)
                is_calm = all(abs(least_movement(wider, values)) < abs(moved) // _SURE_GROWTH for values in operands)
                is_known = self._narrowing is not None and self._narrowing.weight >= _SURE_GROWTH
                if is_calm and self._cut_at is not None and not is_known:  # only the low bits were worked out
                    passing = whole.read(results[1])
                    found = self._finding(Cause.NARROWING, (passing + exact, passing), whole, abs(moved / (exact or 1)))
                    self._narrowing = replace(found, moment=self._cut_at)
                if self._narrowing is None:  # the value was far out of range already, so look at all of it
                    self._is_direct = False
                    return formula, View(0, view.top + -view.top % 32, Reading.SIGNED)
                self._settle(source=self._at[0])
            else:
                self._settle()
                jumped = [
                    n for n, values in enumerate(operands) if movement(whole, values) != least_movement(whole, values)
                ]
                is_echo = bool(jumped) and whole.reading is Reading.SIGNED  # of an earlier overflow, perhaps
                words = self._words if has_carry else results
                if view.top == 32 and view.low in (16, 24) and not (words[0] | words[1]) % (1 << view.low):
                    # Compilers work on a narrow number at the top of a register.
                    self._check_range(Cause.WRAP, view, words, exact >> view.low, formula.kind, is_echo)
                else:
                    self._check_range(Cause.WRAP, whole, words, exact, formula.kind, is_echo)
                if is_echo:
                    return arguments[jumped[0]], whole
        if has_carry and moved and not exact:
            return self._carry()
        number = self._dominant(formula, [read_both(*pair) for pair in zip(views, operands, strict=True)], None)
        return None if number is None else (arguments[number], views[number])

    def _carry(self) -> _Next:
        writers = self._writers(FLAGS)
        if None in writers or self._alignment.twin(0, writers[0]) != writers[1]:
            return None
        self._move_to(writers)
        lower = next(iter(self._runs[0].site(writers[0]).results.values()), 0)
        self._reader = None
        self._follows_carry = True
        self._expects_carry = movement(f.UNSIGNED, values := self._values(lower)) != least_movement(f.UNSIGNED, values)
        return lower, f.UNSIGNED

    def _dominant(self, formula: Operation, operands: list[Pair], view: View | None) -> int | None:
        """The operand whose difference alone moves the result most."""
        moving = [number for number, values in enumerate(operands) if values[0] != values[1]]
        if len(moving) <= 1:
            return next(iter(moving), None)
        passing = [values[1] for values in operands]
        base = f.apply(formula, passing)
        effects = {
            n: movement(view, (f.apply(formula, [*passing[:n], operands[n][0], *passing[n + 1 :]]), base))
            for n in moving
        }
        if formula.kind in (OperationKind.COMPARISON, OperationKind.MASK, OperationKind.BITWISE):
            effects = {n: movement(view, operands[n]) for n in moving}
        moved = movement(view, (f.apply(formula, [values[0] for values in operands]), base))
        largest = max(moving, key=lambda n: (size_of(effects[n]), effects[n] * moved > 0))
        is_sum = formula.kind in (OperationKind.SUM, OperationKind.DIFFERENCE) or formula.function is operator.or_
        if not is_sum or size_of(effects[largest]) <= _CANCELLED * size_of(moved) or self._to_the_end:
            return largest
        # One term has stepped and the other has wrapped to make up for it, like the halves of a 64-bit number.
        self._settle()
        self._expects_carry = True
        wraps_at_a_power = [n for n in moving if not _is_power_of_two(effects[n])]
        self._is_direct &= len(wraps_at_a_power) == 1 and formula.kind is not OperationKind.DIFFERENCE
        return wraps_at_a_power[0] if len(wraps_at_a_power) == 1 else largest

    # Findings.

    def _check_range(
        self,
        cause: Cause,
        view: View,
        words: Pair,
        exact: int,
        kind: OperationKind | None = None,
        is_echo: bool = False,
    ) -> None:
        """`exact` is by how much the exact result differs between the runs."""
        moved, passing = movement(view, words), view.read(words[1])
        if moved != exact:
            growth = abs(moved / (exact or 1))
            self._note(cause, (passing + exact, passing), view, weight=min(growth, 2) if is_echo else growth, kind=kind)

    def _finding(self, cause: Cause, values: Pair, view: View, weight: float, **more: Any) -> Explanation:
        is_sure = cause in OVERFLOWS and weight >= _SURE_GROWTH and self._reader_proves and self._is_direct
        return Explanation(
            cause, self._at[0], *values, view, is_sure, weight, reader=self._reader, field=self._field, **more
        )

    def _note(self, cause: Cause, values: Pair, view: View = f.SIGNED, weight: float = 0, **more: Any) -> None:
        self._keep(self._finding(cause, values, view, weight, **more))

    def _settle(self, source: int | None = None) -> None:
        if self._narrowing:
            self._keep(replace(self._narrowing, source=source))
            self._narrowing = None

    def _keep(self, finding: Explanation) -> None:
        if finding.cause in OVERFLOWS and self._expects_carry:
            self._expects_carry = False
            return
        self.findings.append(finding)
        if finding.is_sure and not self._to_the_end:
            self._steps_left = 0


def _calmest(view: View, words: Pair) -> View:
    """Signed or unsigned: the one in which the words are closer to each other, or else to zero."""
    views = [view._replace(reading=reading) for reading in (Reading.SIGNED, Reading.UNSIGNED)]
    return min(views, key=lambda view: abs(movement(view, words)))


def _change(formula: Operation, views: list[View], operands: list[Pair]) -> Any:
    failing, passing = zip(*map(read_both, views, operands), strict=True)
    return f.apply(formula, list(failing)) - f.apply(formula, list(passing))


def _is_power_of_two(number: int) -> bool:
    return abs(int(number)).bit_count() == 1


def _latest_shared(moments: Pair, twins: list[int | None]) -> Pair:
    """The later of two moments in different runs, with its twin."""
    pairs = [(moments[0], twins[0]), (twins[1], moments[1])]
    present = [pair for side, pair in enumerate(pairs) if moments[side] is not None]
    return (None, None) if any(None in pair for pair in present) else max(present)
