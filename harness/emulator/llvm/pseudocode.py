"""What the meanings of all Thumb instructions share: the table that finds them, and the manual's common functions.

A meaning is a function that emits what an instruction does. The meanings follow the pseudocode of the Armv7-M
Architecture Reference Manual (DDI 0403E), and keep its names: `d` is the destination, `n` and `m` are the sources, and
`a` is an addend. The functions here are its ConditionPassed, Shift_C and the like.
"""

import re
from collections.abc import Callable

from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value, joined
from harness.isa.instruction import PC, Instruction, RegisterOperand

ThumbMeaning = Callable[..., None]

# For EQ, CS, MI, VS, HI, GE and GT: the test of the flags, and where it pays, LLVM's test of the numbers last compared.
_CONDITIONS: list[tuple[Callable[[Emitter], Value], str | None]] = [
    (lambda cpu: cpu["Z"], None),
    (lambda cpu: cpu["C"], None),
    (lambda cpu: cpu["N"], None),
    (lambda cpu: cpu["V"], None),
    (lambda cpu: cpu["C"] & ~cpu["Z"], "ugt"),
    (lambda cpu: cpu["N"] == cpu["V"], "sge"),
    (lambda cpu: (cpu["N"] == cpu["V"]) & ~cpu["Z"], "sgt"),
]
_ROTATION_BITS = 1 << 26 | 1 << 14  # a 32-bit encoding with either of these set holds a rotated constant


class Meanings:
    """A table of meanings. As a decorator with a pattern, it enters the meaning of the names that match.

    The meaning takes the Emitter, then the pattern's groups, then the instruction's operands.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[re.Pattern[str], ThumbMeaning]] = []

    def __call__(self, pattern: str) -> Callable[[ThumbMeaning], ThumbMeaning]:
        def enter(meaning: ThumbMeaning) -> ThumbMeaning:
            self.entries.append((re.compile(pattern), meaning))
            return meaning

        return enter


class Dispatcher:
    """Emits any Thumb instruction by the first meaning that its tables have for it, or declines it."""

    def __init__(self, *tables: Meanings) -> None:
        self._entries = [entry for table in tables for entry in table.entries]

    def __call__(self, cpu: Emitter, instruction: Instruction) -> None:
        for pattern, meaning in self._entries:
            if match := pattern.fullmatch(instruction.name):
                if instruction.condition is not None:
                    cpu.only_if(condition_passed(cpu, instruction.condition))
                meaning(cpu, *match.groups(), *instruction.operands)
                return
        raise Declined


def condition_passed(cpu: Emitter, condition: int) -> Value:
    """Return whether a condition holds, given by the architecture's number for it."""
    test_flags, predicate = _CONDITIONS[condition >> 1]
    holds = test_flags(cpu)
    if predicate and cpu.compared:  # the same, in a form that LLVM turns into one comparison
        first, second = cpu.compared
        holds = first.compare(predicate, second)
    return ~holds if condition & 1 else holds


def shift_c(cpu: Emitter, value: Value, kind: str, amount: int) -> tuple[Value, Value | None]:
    """Return a value shifted by a constant, and the carry out, which is None if the flag stays as it is."""
    if kind == "rrx":
        return joined(value.bits(1, 31), cpu["C"]), value.bits(0, 1)
    if not amount:
        return value, None
    if kind == "lsl":
        return value << amount, value.bits(32 - amount, 1)
    if kind == "lsr":
        result = value >> amount if amount < 32 else value & 0
    elif kind == "asr":
        result = value.asr(min(amount, 31))
    else:
        result = value.rotate_right(amount)
    return result, value.bits(amount - 1, 1)


def operand_c(cpu: Emitter, given: RegisterOperand | int) -> tuple[Value, Value | None]:
    """Return the value of a shifted register or of a constant, and its carry out as `shift_c` does."""
    instruction = cpu.instruction
    if isinstance(given, int):
        is_rotated = instruction.size == 4 and instruction.word & _ROTATION_BITS
        carry = cpu.code.constant(given >> 31, "i1") if is_rotated else None
        return cpu.code.constant(given), carry
    if given.number == PC and instruction.size == 2:
        return cpu.code.constant(instruction.address + 4), None
    return shift_c(cpu, cpu[given], given.shift, given.amount)


def operand(cpu: Emitter, given: RegisterOperand | int) -> Value:
    """Return the value of a shifted register or of a constant."""
    return operand_c(cpu, given)[0]


def write_long(cpu: Emitter, low: RegisterOperand, high: RegisterOperand, result: Value) -> None:
    """Write a 64-bit result to two registers."""
    cpu[low] = result.bits(0, 32)
    cpu[high] = result.bits(32, 32)


def saturated(value: Value, bits: int, signed: bool) -> Value:
    """Return a signed value, held to the range of a signed or an unsigned integer of so many bits."""
    if signed:
        return value.clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return value.clamp(0, 2**bits - 1)
