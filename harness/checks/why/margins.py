"""Measure how close each line of source comes to overflowing, in the traces of some rows.

Without a failure there is no output to follow back, so this goes by the values alone. An instruction counts if they
depend on the input and are no addresses. A line that does wrap while the check passes is taken to do so on purpose, as
in a hash or a 64-bit sum, and is left out.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.why import formulas as f
from harness.checks.why.attribution import attribute
from harness.checks.why.findings import Cause, Explanation
from harness.checks.why.formulas import Bits, Formula, Operation, OperationKind, Reading, View, Word
from harness.checks.why.places import variable_of
from harness.checks.why.replay import Tracer
from harness.checks.why.runs import TracedRun
from harness.firmware.lines import Line
from harness.firmware.scopes import locals_at
from harness.firmware.source import code_of, stored_through
from harness.isa.instruction_set import place
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import Margin

_OF_64_BITS = ("adc", "sbc", "mulh", "mulhu", "mulhsu")  # instructions that show a line to work on pairs of words
_NEAR_BYTES = 4096  # a value so close to an address that was accessed is taken for a pointer


class _Reach(NamedTuple):
    """The least and the greatest exact result of a site, which must fit `width` bits."""

    moment: int  # one at which it runs
    kind: OperationKind | None  # None for a cast or a store
    width: int
    low: int
    high: int


def measure(
    rehearsal: Rehearsal, rows: Batch, stream: bool, most_instructions: int, count: int
) -> tuple[list[Margin], list[Line]]:
    """The `count` lines with the fewest bits to spare, and those that are left out. The first rows count most."""
    first = rehearsal.run(tuple(array[:1] for array in rows), Conditions(), stream=stream).instructions
    assert first is not None
    rows = tuple(array[: max(most_instructions // int(first[0]), 2)] for array in rows)
    counts = rehearsal.run(rows, Conditions(), stream=stream).instructions
    assert counts is not None
    taken = max(int(counts.cumsum().searchsorted(most_instructions)), 2)
    run = Tracer(rehearsal, stream).run(tuple(array[:taken] for array in rows), counts[:taken])
    reaches, wide = _reaches(run, True)
    lines = run.sites.image.lines
    left_out = {line for address in wide if (line := lines.of_instruction(address))}

    margins: dict[Line, Margin] = {}
    # Reading a line's variables is slow, so the tightest go first, and the rest are never looked at.
    for reach in sorted(reaches, key=lambda reach: reach.width - math.log2(max(-reach.low, reach.high, 1))):
        if len(margins.keys() - left_out) >= 2 * count:
            break
        line = lines.of_instruction(run.site(reach.moment).address)
        if line and line not in left_out and (margin := _margin(run, reach)):
            line = Line(margin.path, margin.line)
            if margin.spare_bits < 0:
                left_out.add(line)
            elif line not in left_out and margin.spare_bits <= margins.get(line, margin).spare_bits:
                margins[line] = margin
    kept = [margin for line, margin in margins.items() if line not in left_out]
    return sorted(kept, key=lambda margin: margin.spare_bits)[:count], sorted(left_out)


def first_lone_overflow(failing: TracedRun, passing: TracedRun) -> Explanation | None:
    """The first signed value that leaves its range at a site where the passing run always keeps to it."""
    reaches, wide = _reaches(failing, False)
    lines = failing.sites.image.lines
    outside = [r for r in reaches if not -(1 << r.width - 1) <= r.low <= r.high < 1 << r.width - 1]
    found = []
    for reach in outside:
        number = int(failing.numbers[reach.moment])
        watched = _watched(failing, reach.moment)
        assert watched is not None
        formula, half = _signed(watched[0]), 1 << reach.width - 1
        others = passing.evaluate(formula, number, np.flatnonzero(passing.numbers == number))
        if not len(others) or others.min() < -half or others.max() >= half:
            continue
        moments = np.flatnonzero(failing.numbers == number)
        values = failing.evaluate(formula, number, moments)
        index = int(((values < -half) | (values >= half)).argmax())
        line = lines.of_instruction(failing.site(reach.moment).address)
        if line not in map(lines.of_instruction, wide) and (margin := _margin(failing, reach)) and margin.is_signed:
            cause = Cause.WRAP if reach.kind else Cause.NARROWING
            value = int(values[index])
            found.append(
                Explanation(
                    cause, int(moments[index]), value, value, View(0, reach.width, Reading.SIGNED), kind=reach.kind
                )
            )
    return min(found, key=lambda finding: finding.moment, default=None)


def _reaches(run: TracedRun, must_vary: bool) -> tuple[list[_Reach], list[int]]:
    """Also the addresses of the instructions that work on 64 bits."""
    # NumPy sorts 16-bit numbers several times faster.
    order = np.argsort(run.numbers.astype(np.min_scalar_type(len(run.sites.all))), kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(run.numbers[order])) + 1)
    firsts = [int(moments[0]) for moments in groups]
    accessed = np.array([run.address(first) for first in firsts if run.site(first).instruction.access] + [1 << 40])
    reaches, wide = [], []
    for first, moments in zip(firsts, groups, strict=True):
        instruction = run.site(first).instruction
        if instruction.name in _OF_64_BITS or (len(instruction.results) == 2 and not instruction.access):
            wide.append(instruction.address)
        elif watched := _watched(run, first):
            formula, width = watched
            if extremes := _extremes(run, moments, formula, accessed, must_vary):
                reaches.append(
                    _Reach(first, formula.kind if isinstance(formula, Operation) else None, width, *extremes)
                )
    return reaches, wide


def _watched(run: TracedRun, moment: int) -> tuple[Formula, int] | None:
    """The exact number that an instruction must fit into so many bits."""
    site = run.site(moment)
    instruction = site.instruction
    if site.routine not in (None, "__mulsi3") or (instruction.access and site.stored_bytes not in (1, 2)):
        return None
    if site.stored_bytes:
        return _narrowed(run, moment, Word(place(instruction.sources[0])), 8 * site.stored_bytes)
    match formula := next(iter(site.results.values()), 0):
        case Bits(Word() as word, view) if view.top in (8, 16):
            return _narrowed(run, moment, word, view.top)
        case Operation(OperationKind.SHIFT, _, (Word() as word, 16 | 24 as amount)):
            return _narrowed(run, moment, word, 32 - amount)
    is_plain = all(not isinstance(part, Operation) or part.kind in f.WRAPPING for part in f.parts(formula))
    return (formula, 32) if isinstance(formula, Operation) and is_plain else None


def _narrowed(run: TracedRun, moment: int, word: Word, width: int) -> tuple[Formula, int] | None:
    """None for a value that was that narrow already."""
    writer = run.writer(moment, word.place)
    match None if writer is None else run.site(writer).results.get(word.place):
        case Bits(_, view) if view.width <= width and view.top < 32:
            return None
        case Bits(Word(), view) if view.top == 32 and view.width > width:
            # Before a cast, compilers shift a signed number as if it were unsigned.
            return f.bits(word, 0, view.width, True), width
    return word, width


def _extremes(
    run: TracedRun, moments: Array, formula: Formula, accessed: Array, must_vary: bool
) -> tuple[int, int] | None:
    """The least and the greatest value. None if they are addresses, or `must_vary` and are the same in every row."""
    values = run.evaluate(_signed(formula), int(run.numbers[moments[0]]), moments)
    firsts = np.unique(moments.searchsorted(run.row_starts).clip(max=len(moments) - 1))
    by_row = np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts)
    low, high = int(by_row[0].min()), int(by_row[1].max())
    if must_vary and low == by_row[0].max() and high == by_row[1].min():
        return None
    ends = np.array([low, high]) % 2**32
    is_pointer = (abs(accessed[:, None] - ends).min(0) < _NEAR_BYTES).all() and ends.min() > _NEAR_BYTES
    return None if is_pointer else (low, high)


def _signed(formula: Formula) -> Formula:
    if isinstance(formula, Operation):
        return formula._replace(arguments=tuple(map(_signed, formula.arguments)))
    return Bits(formula, f.SIGNED) if isinstance(formula, Word) else formula


def _margin(run: TracedRun, reach: _Reach) -> Margin | None:
    """None where the compiler has made the operation up, and for a value that has been clamped to its type."""
    moment, kind, width, low, high = reach
    cause = Cause.WRAP if kind else Cause.NARROWING
    finding, at = attribute(
        run, Explanation(cause, moment, high, high, View(0, width, Reading.SIGNED), True, kind=kind)
    )
    if not (finding.is_sure and at.line):
        return None
    variable = variable_of(run, at)
    dtype = variable.type.dtype if variable else None
    if run.site(moment).stored_bytes:
        image, names = run.sites.image, stored_through(code_of(at.line))
        pointers = [local for local in locals_at(image.units, image.debug, at.address) if local.name in names]
        dtype = pointers[0].type.element if pointers else dtype
    is_cast_to_signed = re.search(rf"\(\s*(int{width}|q{width - 1})_t\s*\)", at.text)
    is_unsigned = width < 32 and low >= 0 and high >= 1 << width - 1 and not is_cast_to_signed
    if dtype is not None and 8 * dtype.itemsize == width:
        is_unsigned = dtype.kind == "u"
    bottom = 0 if is_unsigned else -(1 << width - 1)
    top = bottom + (1 << width) - 1
    fits = bottom <= low and high <= top
    if fits and width < 32 and (high == top or low == bottom != 0):
        return None
    value = high if high + 1 >= -low else low
    spare_bits = math.log2((top + 1) / max(abs(value), 1)) if fits else -1
    return Margin(at.line.path, at.line.number, at.function, at.text, value, width, not is_unsigned, spare_bits)
