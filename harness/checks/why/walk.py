"""Follow a difference between two runs back from an output, and note where it grows.

This module takes the steps from one instruction to an earlier one, through registers, memory and branches. Within an
instruction, `arithmetic` takes the operand that explains most of the difference.

The walk carries a View, which says how the later code reads the value. Only that tells an overflow from a signed
number that passes zero, or from the lower half of a 64-bit sum. A wrap that both runs share, or that never reaches
the output, is not on the way.
"""

import math
from dataclasses import replace

from harness.checks.why import formulas as f
from harness.checks.why import meanings
from harness.checks.why.alignment import Alignment, Parting
from harness.checks.why.arithmetic import Arithmetic, Lead
from harness.checks.why.cursor import Cursor
from harness.checks.why.findings import Cause, Clue
from harness.checks.why.formulas import WORD_MASK, Bits, Formula, Loaded, Operation, Reading, View, Word
from harness.checks.why.notebook import Notebook
from harness.checks.why.pairs import Pair, least_movement, movement, read_both, size_of
from harness.isa.instruction_set import place

_MOST_STEPS = 150_000


class Walk:
    """One way back from a wrong output. It stops at the first sure clue, unless it is to go `to_the_end`."""

    def __init__(self, alignment: Alignment, *, to_the_end: bool = False) -> None:
        self._cursor = Cursor(alignment)
        self._notebook = Notebook(self._cursor)
        self._arithmetic = Arithmetic(self._cursor, self._notebook, to_the_end=to_the_end)
        self._to_the_end = to_the_end
        self.clues = self._notebook.clues  # the latest in the run comes first
        self.path = self._cursor.path  # the failing run's moments on the way
        self.origin: int | None = None  # the address of the memory, never written, that the difference came from
        self.is_complete = False  # the walk has reached something that the run was given

    def from_register(self, register: int, view: View, words: Pair) -> None:
        """Walk back from an output that the runs leave in a register, as `words`."""
        self._cursor.words = words
        self._follow(self._through_register(register, view))

    def from_memory(self, addresses: Pair, view: View, words: Pair) -> None:
        """Walk back from an output that each run leaves at its address, as `words`."""
        self._cursor.words = words
        self._follow(self._through_memory(addresses, view))

    def _follow(self, lead: Lead) -> None:
        for _ in range(_MOST_STEPS):
            if lead is None or (self._notebook.has_sure_clue and not self._to_the_end):
                break
            lead = self._step(*lead)
        self._notebook.settle()

    def _step(self, formula: Formula, view: View | None) -> Lead:
        cursor = self._cursor
        if isinstance(formula, Word):
            cursor.words = cursor.values(formula)
            return self._through_register(formula.place, view or f.SIGNED)
        if isinstance(formula, Loaded):
            in_failing = cursor.failing.address(cursor.at[0]) + formula.offset
            in_passing = cursor.passing.address(cursor.at[1]) + formula.offset
            return self._through_memory((in_failing, in_passing), view or f.SIGNED)
        if isinstance(formula, Bits):
            return self._arithmetic.through_bits(formula, view)
        if isinstance(formula, Operation):
            return self._arithmetic.through_operation(formula, view)
        return None

    def _through_register(self, register: int, view: View) -> Lead:
        cursor = self._cursor
        writers = cursor.writers(register)
        if writers == (None, None):
            return self._reach_the_start(view)
        if not cursor.are_twins(writers):
            return self._through_parting(writers, view)
        cursor.move_to(writers)
        return cursor.site.results.get(register, 0), view

    def _through_memory(self, addresses: Pair, view: View) -> Lead:
        """Go to the store that wrote the highest byte in which the two values differ."""
        cursor = self._cursor
        differing = (cursor.words[0] ^ cursor.words[1]) & (1 << view.top) - 1
        byte = (differing.bit_length() - 1) // 8 if differing else view.low // 8
        storers = (
            cursor.failing.storer(cursor.at[0], addresses[0] + byte),
            cursor.passing.storer(cursor.at[1], addresses[1] + byte),
        )
        if cursor.are_twins(storers):
            cursor.move_to(storers)
            return self._through_store(addresses[0], byte, view)

        is_unwritten = storers == (None, None)
        # A buffer may lie at another address in a dirty run than in a clean one, and that is no lookup.
        is_moved_buffer = self._to_the_end and is_unwritten and not self._is_in_image(addresses[0])
        if addresses[0] != addresses[1] and not is_moved_buffer:
            jump = size_of(movement(view, cursor.words))
            self._notebook.note(Cause.LOOKUP, read_both(view, cursor.words), view, weight=jump)
            return self._through_address()
        if is_unwritten:
            self.origin = addresses[0] + byte
            return self._reach_the_start(view)
        if shared := _latest_shared(cursor.alignment, storers):  # one store went to different addresses
            cursor.move_to(shared)
            return self._through_address()
        return self._through_parting(storers, view)

    def _is_in_image(self, address: int) -> bool:
        return any(section.address <= address < section.end for section in self._cursor.failing.sites.image.sections)

    def _through_store(self, address: int, byte: int, view: View) -> Lead:
        """Go from the value at an address to the register from which the store at the cursor took its `byte`."""
        cursor = self._cursor
        instruction = cursor.site.instruction
        assert instruction.access is not None
        stored_bits = 8 * min(instruction.access.nbytes, 4)  # of each register
        start = cursor.failing.address(cursor.moment)
        number = (address + byte - start) // 4
        shift = 8 * (address - start - 4 * number)  # from the bits as they were loaded to those of the register
        cursor.words = _shifted(cursor.words[0], shift), _shifted(cursor.words[1], shift)
        low = max(view.low + shift, 0)
        top = min(view.top + shift, stored_bits)
        if top <= low or number >= len(instruction.sources):
            return None
        reading = view.reading
        if view.is_float and top - low < 32:  # a part of a float is no float
            reading = Reading.SIGNED
        elif top != view.top + shift:  # the sign lies in another store
            reading = Reading.UNSIGNED
        stored = f.bits(Word(place(instruction.sources[number])), 0, stored_bits, is_signed=False)
        return stored, View(low, top - low, reading)

    def _through_address(self) -> Lead:
        """Go on with the address of the access at the cursor, as that is what differs."""
        self._notebook.settle()
        self._notebook.is_direct = False
        return meanings.address_of(self._cursor.site.instruction), f.SIGNED

    def _reach_the_start(self, view: View) -> Lead:
        """End the walk at an input. Neighbouring inputs differ by one, so a jump in one is a read with a wrong sign."""
        self.is_complete = True
        words = self._cursor.words
        if self.path and not view.is_float:
            step = least_movement(view, words)
            if abs(step) == 1 and abs(movement(view, words)) > 1:
                passing = view.read(words[1])
                self._notebook.note(Cause.SIGN, (passing + step, passing), view, weight=1 << view.width)
        return None

    def _through_parting(self, moments: Pair, view: View) -> Lead:
        """Go on with what decided the branch, where the two runs have their values from different instructions."""
        cursor = self._cursor
        notebook = self._notebook
        around = [cursor.alignment.parting_around(side, at) for side, at in enumerate(moments) if at is not None]
        parting = max(filter(None, around), default=None)
        if parting is None:
            return None
        if notebook.pending:
            notebook.pending = replace(notebook.pending, is_sure=False)
        notebook.settle()
        jump = size_of(movement(view, cursor.words))
        operand = cursor.move_to_comparison(parting)
        if operand is None:
            return self._through_indirect_branch(parting, jump)
        notebook.set_reader(f.SIGNED, proves=operand.is_signed)
        failing, passing = operand.values
        growth = jump / max(size_of(failing - passing), 1)
        is_after_branch = moments[0] is not None and moments[0] > parting.branch[0]
        source = moments[0] if is_after_branch else None
        self.clues.append(
            Clue(Cause.BRANCH, cursor.moment, failing, passing, weight=growth, source=source, limit=operand.limit)
        )
        return operand.formula, operand.view

    def _through_indirect_branch(self, parting: Parting, jump: float) -> Lead:
        """Go on with the table index or the pointer of a branch that no comparison has decided."""
        self._cursor.move_to(parting.branch)
        self.clues.append(Clue(Cause.BRANCH, parting.branch[0], math.nan, math.nan, weight=jump))
        instruction = self._cursor.site.instruction
        if instruction.access or instruction.table:
            return self._through_address()
        return (Word(place(instruction.sources[0])), f.SIGNED) if instruction.sources else None


def _shifted(word: int, left: int) -> int:
    return word << left & WORD_MASK if left > 0 else word >> -left


def _latest_shared(alignment: Alignment, moments: Pair) -> Pair | None:
    """Return the later of two moments in different runs, together with its twin. None if either lacks a twin."""
    pairs: list[Pair] = []
    if moments[0] is not None:
        pairs.append((moments[0], alignment.twin(0, moments[0])))
    if moments[1] is not None:
        pairs.append((alignment.twin(1, moments[1]), moments[1]))
    return None if any(None in pair for pair in pairs) else max(pairs)
