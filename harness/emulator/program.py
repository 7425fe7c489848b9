"""Turn the plan of a call into its buffers, and the moves that rows.py makes around every row.

A *move* copies bytes into a register, the stack or a buffer before a row, or out of one after it.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from harness.calling.plan import VALUE_OFFSET, Argument, Plan, Role, linked
from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.memory import Buffer, Memory
from harness.emulator.pages import PageKind
from harness.emulator.rows import MOVE_BYTES, Move, MoveOrigin
from harness.errors import HarnessError
from harness.firmware.abi import Location
from harness.isa.instruction_set import InstructionSet
from harness.native import address_of

_FEW_BYTES = 8  # so few are zeroed faster by a copy


@dataclass(frozen=True, eq=False)
class Program:
    """A plan as it runs in one machine."""

    plan: Plan
    buffers: tuple[Buffer, ...]
    constants: list[tuple[int, Array]]  # arena offset and contents of the buffers that are filled once per run
    pointers: list[tuple[int, Array]]  # the offset in a row, and the bytes, of each pointer to a buffer
    written: list[tuple[int, int]]  # address and size of all that the moves write outside the buffers
    feeds: list[Argument]  # the inputs that arrive through a peripheral's register
    kept: Array  # see `BatchRecord.kept`
    leftovers: dict[int, int]  # by place, values for the registers that hold no argument, if they are to be dirty
    marks: tuple[int, ...]  # the host addresses where each group of moves starts, and where the last ends
    entry_sp: int  # the stack pointer at the call
    held: list[Any]  # keeps the moves alive, and the arrays that they copy from


def place_buffers(plan: Plan, memory: Memory, predicts: bool) -> tuple[Buffer, ...]:
    """Return a buffer, at a new address, for each argument that is passed by a pointer."""
    forms = [argument.form for argument in plan.buffers]
    return memory.allocate(
        Buffer(form.name, form.skew, 0, form.nbytes, predicts and form.read_only, form.role is not Role.CONSTANT)
        for form in forms
    )


def make_program(
    plan: Plan,
    given: bytes,
    buffers: tuple[Buffer, ...],
    memory: Memory,
    registers: Array,
    stack: range,
    predicts: bool,
) -> Program:
    """Return the program for a plan. `given` holds the plan's constants, and `stack` is the free part of the stack.

    A prediction, unlike a plain call, must leave its const arguments, its caller's registers and the masks alone.
    """
    isa = memory.layout.isa
    entry_sp = (stack.stop & -isa.stack_alignment) - plan.stacked_bytes
    if entry_sp < stack.start:
        raise HarnessError(f"the stack has no room for the arguments of {plan.function.name}")
    placed = dict(zip(plan.buffers, buffers, strict=True))
    addresses = {argument: buffer.address for argument, buffer in placed.items()}
    constants = linked(np.frombuffer(given, np.uint8), plan.pointers(Role.CONSTANT, addresses))

    moves = _Moves(plan, memory, address_of(registers), entry_sp)
    moves.pass_words(addresses, constants)
    moves.fill_buffers(placed)
    moves.dirty_stack(entry_sp - stack.start)
    moves.reach_in_place(placed)
    moves.take_return_value()

    kept = np.zeros(r.COUNT, np.uint32)
    if predicts:
        kept[[*(isa.registers[name] for name in isa.callee_saved), *r.MASKS.values()]] = 0xFFFF_FFFF
    return Program(
        plan=plan,
        buffers=buffers,
        constants=[
            (buffer.offset, constants[argument.offset :][: buffer.size])
            for argument, buffer in placed.items()
            if argument.form.role is Role.CONSTANT
        ],
        pointers=plan.pointers(Role.INPUT, addresses),
        written=moves.written,
        feeds=moves.feeds,
        kept=kept,
        leftovers=_leftovers(plan, isa),
        marks=moves.lay_out(),
        entry_sp=entry_sp,
        held=moves.held,
    )


def _leftovers(plan: Plan, isa: InstructionSet) -> dict[int, int]:
    """Return what earlier code might have left in the registers, if the plan dirties the stack. None is zero."""
    if not plan.dead_stack:
        return {}
    places = [isa.registers[name] for name in (*isa.scratch, *isa.callee_saved)]
    words = np.resize(np.frombuffer(plan.dead_stack, np.uint8), 4 * len(places)).view(np.uint32)
    return {place: word or place + 1 for place, word in zip(places, words.tolist(), strict=True)}


class _Moves:
    """Collects the moves of one program, in the three groups that `BatchRecord` marks."""

    def __init__(self, plan: Plan, memory: Memory, register_file: int, entry_sp: int) -> None:
        self.written: list[tuple[int, int]] = []  # see Program for these three
        self.feeds: list[Argument] = []
        self.held: list[Any] = []
        self._fixed: list[Move] = []  # into registers, and the same for every row
        self._varying: list[Move] = []  # before every row
        self._after: list[Move] = []
        self._plan = plan
        self._memory = memory
        self._arena = address_of(memory.arena)
        self._register_file = register_file
        self._entry_sp = entry_sp

    def pass_words(self, addresses: dict[Argument, int], constants: Array) -> None:
        """Set the registers and stack words that carry arguments, the stack pointer, and the return address."""
        for argument in self._plan.arguments:
            for number, word in enumerate(argument.words):
                offset = argument.offset + 4 * number
                if argument.form.by_pointer:
                    self._set_word(word, addresses[argument])
                elif argument.form.role is Role.INPUT:
                    self._varying.append(Move(self._home(word), MoveOrigin.ROW, offset, 4))
                else:
                    self._set_word(word, int.from_bytes(constants[offset : offset + 4], "little"))
        isa = self._memory.layout.isa
        names = {place: name for name, place in isa.registers.items()}
        self._set_word("sp", self._entry_sp)
        self._set_word(names[isa.link], self._memory.return_address | isa.code_bit)

    def fill_buffers(self, placed: dict[Argument, Buffer]) -> None:
        """Copy inputs in and outputs out, and clear outputs and scratch memory before each row."""
        for argument, buffer in placed.items():
            home = self._arena + buffer.offset
            self._transfer(argument, home)
            if argument.form.role not in (Role.OUTPUT, Role.SCRATCH):
                continue
            if buffer.size <= _FEW_BYTES:
                self._varying.append(self._from_host(home, bytes(buffer.size)))
            else:
                self._varying.append(Move(home, MoveOrigin.ZEROS, 0, buffer.size))

    def dirty_stack(self, room: int) -> None:
        """Put the plan's dead stack below the stack pointer, as far as there is room."""
        size = min(len(self._plan.dead_stack), room)
        if size > 0:
            lowest = self._entry_sp - size
            self._varying.append(self._from_host(self._memory.host_address(lowest), self._plan.dead_stack[-size:]))
            self.written.append((lowest, size))

    def reach_in_place(self, placed: dict[Argument, Buffer]) -> None:
        """Copy the inputs and outputs that lie in another argument or in a variable, and list those in registers."""
        memory = self._memory
        for argument in self._plan.in_place:
            form = argument.form
            parent, at = form.within
            if parent is not None:
                self._transfer(argument, self._arena + placed[self._plan.arguments[parent]].offset + at)
            elif memory.kind(at) == PageKind.RAM and memory.holds(at, form.nbytes):
                self._transfer(argument, memory.host_address(at))
                if form.role is Role.INPUT:
                    self.written.append((at, form.nbytes))
            elif form.role is Role.INPUT and memory.kind(at) == PageKind.DEVICE:
                self.feeds.append(argument)
            else:
                raise HarnessError(f"{form.name} ({form.nbytes:,} bytes at {at:#010x}) is not in RAM; correct at=")

    def take_return_value(self) -> None:
        for number, word in enumerate(self._plan.value_words):
            self._after.append(Move(self._home(word), MoveOrigin.RESULT, VALUE_OFFSET + 4 * number, 4))

    def lay_out(self) -> tuple[int, ...]:
        """Put all moves into one C array, and return the `marks` of a Program."""
        groups = [[move for move in group if move.size] for group in (self._fixed, self._varying, self._after)]
        moves = [move for group in groups for move in group]
        array = (Move * len(moves))(*moves)
        self.held.append(array)
        return tuple(address_of(array) + MOVE_BYTES * count for count in accumulate(map(len, groups), initial=0))

    def _home(self, word: Location) -> int:
        """Return the host address of a register, or of a word on the stack, which then counts as written."""
        if isinstance(word, str):
            return self._register_file + 4 * self._memory.layout.isa.registers[word]
        self.written.append((self._entry_sp + word, 4))
        return self._memory.host_address(self._entry_sp + word)

    def _from_host(self, home: int, data: bytes) -> Move:
        array = np.frombuffer(bytes(data), np.uint8)
        self.held.append(array)
        return Move(home, MoveOrigin.HOST, address_of(array), len(data))

    def _set_word(self, word: Location, value: int) -> None:
        group = self._fixed if isinstance(word, str) else self._varying
        group.append(self._from_host(self._home(word), value.to_bytes(4, "little")))

    def _transfer(self, argument: Argument, home: int) -> None:
        if argument.form.role is Role.INPUT:
            self._varying.append(Move(home, MoveOrigin.ROW, argument.offset, argument.form.nbytes))
        elif argument.form.role is Role.OUTPUT:
            self._after.append(Move(home, MoveOrigin.RESULT, argument.offset, argument.form.nbytes))
