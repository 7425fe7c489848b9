"""Turn a plan into the moves that the meter makes around every row."""

from dataclasses import dataclass

import numpy as np
from unicorn import arm_const

from harness.calling.aapcs import Word
from harness.calling.plan import VALUE_OFFSET, Plan, Role
from harness.calling.values import Array
from harness.emulator.memory import Buffer, Memory
from harness.emulator.records import MOVE, Action


@dataclass(frozen=True, eq=False)
class Program:
    plan: Plan
    buffers: tuple[Buffer, ...]
    constants: list[tuple[int, Array]]  # arena offset and contents of the buffers that are filled once per run
    moves: Array
    moves_before: int  # how many of them precede the call
    entry_sp: int


def make_program(plan: Plan, constants: bytes, memory: Memory, stack_pointer: int) -> Program:
    entry_sp = (stack_pointer & -8) - plan.stacked_bytes
    pointers = [argument for argument in plan.arguments if argument.by_pointer]
    buffers = memory.allocate([(argument.name, argument.nbytes) for argument in pointers])
    arena = memory.arena.ctypes.data
    before: list[tuple[int, int, int, int]] = []
    after: list[tuple[int, int, int, int]] = []
    filled = []

    def put(word: Word, value: int, from_row: bool = False) -> None:
        if isinstance(word, str):
            before.append((Action.LOAD_REGISTER if from_row else Action.SET_REGISTER, _register(word), value, 4))
        else:
            home = memory.host_address(entry_sp + word)
            before.append((Action.LOAD_MEMORY if from_row else Action.SET_WORD, home, value, 4))

    for argument, buffer in zip(pointers, buffers, strict=True):
        put(argument.words[0], buffer.address)
        home = arena + buffer.offset
        if argument.role is Role.INPUT:
            before.append((Action.LOAD_MEMORY, home, argument.offset, buffer.size))
        elif argument.role is Role.OUTPUT:
            before.append((Action.ZERO, home, 0, buffer.size))
            after.append((Action.STORE_MEMORY, home, argument.offset, buffer.size))
        else:
            filled.append((buffer.offset, np.frombuffer(constants, np.uint8, buffer.size, argument.offset)))
        if buffer.guard_bytes:
            after.append((Action.CHECK_GUARD, home - buffer.guard_bytes, buffer.address, buffer.guard_bytes))
    for argument in plan.arguments:
        for number, word in enumerate(() if argument.by_pointer else argument.words):
            offset = argument.offset + 4 * number
            if argument.role is Role.INPUT:
                put(word, offset, from_row=True)
            else:
                put(word, int.from_bytes(constants[offset : offset + 4], "little"))
    put("sp", entry_sp)
    put("lr", memory.return_address | 1)
    put("r12", plan.function.address | 1)
    # Unicorn clears four bits of s0 when s1 is written, and so on for every pair: write the higher one first.
    before.sort(key=lambda move: -move[1])

    for number, word in enumerate(plan.value_words):
        after.append((Action.STORE_REGISTER, _register(str(word)), VALUE_OFFSET + 4 * number, 4))
    return Program(plan, buffers, filled, np.array(before + after, MOVE), len(before), entry_sp)


def _register(name: str) -> int:
    return int(getattr(arm_const, f"UC_ARM_REG_{name.upper()}"))
