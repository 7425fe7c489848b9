"""Turn the plan of a call into its buffers, and the moves that rows.py makes around every row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.plan import VALUE_OFFSET, Argument, Plan, Role, linked
from harness.calling.slots import Location
from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.memory import Buffer, Memory
from harness.emulator.pages import PageKind
from harness.emulator.rows import MOVE_BYTES, Move, MoveOrigin
from harness.errors import HarnessError
from harness.native import address_of

_FEW_BYTES = 8  # so few are zeroed faster by a copy


@dataclass(frozen=True, eq=False)
class Program:
    """A plan as it runs in one machine."""

    plan: Plan
    buffers: tuple[Buffer, ...]
    constants: list[tuple[int, Array]]  # arena offset and contents of the buffers that are filled once per run
    pointers: list[tuple[int, Array]]  # to put into every row
    written: list[tuple[int, int]]  # address and size of all that the moves write outside the buffers
    feeds: list[Argument]  # the inputs that arrive through a peripheral's register
    kept: Array  # see Batch.kept
    leftovers: dict[int, int]  # for the registers that the function may expect nothing in, if the plan wants them dirty
    marks: tuple[int, ...]  # the host addresses where each group of moves starts, and where the last ends
    entry_sp: int
    held: list[Any]  # the moves, and the arrays that they copy from


class _Moves:
    """The three groups of moves, in the order of `Batch`."""

    def __init__(self, memory: Memory, register_file: int, entry_sp: int) -> None:
        self.fixed: list[Move] = []
        self.varying: list[Move] = []
        self.after: list[Move] = []
        self.written: list[tuple[int, int]] = []
        self.held: list[Any] = []
        self._memory = memory
        self._register_file = register_file
        self._entry_sp = entry_sp

    def home(self, word: Location) -> int:
        """The host address of a register, or of a word on the stack."""
        if isinstance(word, str):
            return self._register_file + 4 * self._memory.layout.isa.registers[word]
        self.written.append((self._entry_sp + word, 4))
        return self._memory.host_address(self._entry_sp + word)

    def from_host(self, home: int, data: bytes | Array) -> Move:
        self.held.append(np.frombuffer(bytes(data), np.uint8))
        return Move(home, MoveOrigin.HOST, address_of(self.held[-1]), len(data))

    def set_word(self, word: Location, value: int) -> None:
        group = self.fixed if isinstance(word, str) else self.varying
        group.append(self.from_host(self.home(word), value.to_bytes(4, "little")))

    def zero(self, home: int, size: int) -> None:
        self.varying.append(
            self.from_host(home, bytes(size)) if size <= _FEW_BYTES else Move(home, MoveOrigin.ZEROS, 0, size)
        )

    def transfer(self, argument: Argument, home: int) -> None:
        if argument.form.role is Role.INPUT:
            self.varying.append(Move(home, MoveOrigin.ROW, argument.offset, argument.form.nbytes))
        elif argument.form.role is Role.OUTPUT:
            self.after.append(Move(home, MoveOrigin.RESULT, argument.offset, argument.form.nbytes))

    def laid_out(self) -> tuple[int, ...]:
        groups = [[move for move in group if move.size] for group in (self.fixed, self.varying, self.after)]
        moves = [move for group in groups for move in group]
        self.held.append((Move * len(moves))(*moves))
        ends = np.cumsum([0, *map(len, groups)]).tolist()
        return tuple(address_of(self.held[-1]) + MOVE_BYTES * end for end in ends)


def place_buffers(plan: Plan, memory: Memory, predicts: bool) -> tuple[Buffer, ...]:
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
    """`given` holds the plan's constants, and `stack` is the free part of the stack.

    A prediction, unlike a plain call, must leave its const arguments, its caller's registers and the masks alone.
    """
    isa = memory.layout.isa
    entry_sp = (stack.stop & -isa.stack_alignment) - plan.stacked_bytes
    if entry_sp < stack.start:
        raise HarnessError(f"the stack has no room for the arguments of {plan.function.name}")
    placed = dict(zip(plan.buffers, buffers, strict=True))
    addresses = {argument: buffer.address for argument, buffer in placed.items()}
    constants = linked(np.frombuffer(given, np.uint8), plan.pointers(Role.CONSTANT, addresses))
    arena = address_of(memory.arena)
    moves = _Moves(memory, address_of(registers), entry_sp)
    filled, feeds = [], []

    for argument in plan.arguments:
        for number, word in enumerate(argument.words):
            offset = argument.offset + 4 * number
            if argument.form.by_pointer:
                moves.set_word(word, addresses[argument])
            elif argument.form.role is Role.INPUT:
                moves.varying.append(Move(moves.home(word), MoveOrigin.ROW, offset, 4))
            else:
                moves.set_word(word, int.from_bytes(constants[offset : offset + 4], "little"))
    names = {place: name for name, place in isa.registers.items()}
    moves.set_word("sp", entry_sp)
    moves.set_word(names[isa.link], memory.return_address | isa.code_bit)

    for argument, buffer in placed.items():
        home = arena + buffer.offset
        role = argument.form.role
        moves.transfer(argument, home)
        if role in (Role.OUTPUT, Role.SCRATCH):
            moves.zero(home, buffer.size)
        elif role is Role.CONSTANT:
            filled.append((buffer.offset, constants[argument.offset :][: buffer.size]))
    if (size := min(len(plan.dead_stack), entry_sp - stack.start)) > 0:
        moves.varying.append(moves.from_host(memory.host_address(entry_sp - size), plan.dead_stack[-size:]))
        moves.written.append((entry_sp - size, size))
    for argument in plan.in_place:
        form = argument.form
        parent, at = form.within
        if parent is not None:
            holder = placed[plan.arguments[parent]]
            moves.transfer(argument, arena + holder.offset + at)
        elif memory.kind(at) == PageKind.RAM and memory.holds(at, form.nbytes):
            moves.transfer(argument, memory.host_address(at))
            moves.written += [(at, form.nbytes)] * (form.role is Role.INPUT)
        elif form.role is Role.INPUT and memory.kind(at) == PageKind.DEVICE:
            feeds.append(argument)
        else:
            raise HarnessError(f"{form.name} ({form.nbytes:,} bytes at {at:#010x}) is not in RAM; correct at=")
    for number, word in enumerate(plan.value_words):
        moves.after.append(Move(moves.home(word), MoveOrigin.RESULT, VALUE_OFFSET + 4 * number, 4))

    kept = np.zeros(r.COUNT, np.uint32)
    if predicts:
        kept[[*(isa.registers[name] for name in isa.callee_saved), *r.MASKS.values()]] = 0xFFFF_FFFF
    leftovers = {}
    if plan.dead_stack:
        dirty = [isa.registers[name] for name in (*isa.scratch, *isa.callee_saved)]
        words = np.resize(np.frombuffer(plan.dead_stack, np.uint8), 4 * len(dirty)).view(np.uint32)
        leftovers = {place: word or place + 1 for place, word in zip(dirty, words.tolist(), strict=True)}
    pointers = plan.pointers(Role.INPUT, addresses)
    return Program(
        plan, buffers, filled, pointers, moves.written, feeds, kept, leftovers, moves.laid_out(), entry_sp, moves.held
    )
