"""What RISC-V's instructions mean. The decoder has expanded the compressed ones.

Source: the RISC-V Instruction Set Manual, volume I. LR and SC are left to the reference engine, which holds the
reservation.
"""

import operator
from collections.abc import Callable

from harness.emulator.bit_operations import compute, operation_of
from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value
from harness.isa.instruction import Instruction

_Operation = Callable[[Value, Value], Value]


def _high_word(first_is_signed: bool, second_is_signed: bool) -> _Operation:
    return lambda x, y: (x.extend(64, first_is_signed) * y.extend(64, second_is_signed)).bits(32, 32)


def _division(operation: str) -> _Operation:
    """Return one of LLVM's divisions or remainders, with RISC-V's results in the cases where the host would trap."""

    def divide(x: Value, y: Value) -> Value:
        overflows = (x == 1 << 31) & (y == -1) & (operation[0] == "s")  # then dividing by 1 gives the right result
        result = x.binary(operation, ((y == 0) | overflows).choose(1, y))
        return (y == 0).choose(x if operation.endswith("rem") else -1, result)

    return divide


_OPERATIONS: dict[str, _Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lsl": lambda x, y: x << (y.offset & 31 if y.is_constant else y & 31),  # a plain number keeps the terms of x
    "lsr": lambda x, y: x >> (y & 31),
    "asr": lambda x, y: x.asr(y & 31),
    "slt": lambda x, y: x.compare("slt", y).zero_extend(32),
    "sltu": lambda x, y: x.compare("ult", y).zero_extend(32),
    "mul": operator.mul,
    "mulh": _high_word(True, True),
    "mulhsu": _high_word(True, False),
    "mulhu": _high_word(False, False),
    "div": _division("sdiv"),
    "divu": _division("udiv"),
    "rem": _division("srem"),
    "remu": _division("urem"),
    # Only the atomic instructions have these.
    "swap": lambda x, y: y,
    "min": lambda x, y: x.intrinsic("smin", y),
    "max": lambda x, y: x.intrinsic("smax", y),
    "minu": lambda x, y: x.intrinsic("umin", y),
    "maxu": lambda x, y: x.intrinsic("umax", y),
}
_COMPARISONS = {"beq": "eq", "bne": "ne", "blt": "slt", "bge": "sge", "bltu": "ult", "bgeu": "uge"}


def emit(cpu: Emitter, instruction: Instruction) -> None:
    """Emit what a RISC-V instruction does, or decline it."""
    sources = [cpu.source(register) for register in instruction.sources]
    if instruction.extension == "zcmp":
        _move_several(cpu, instruction, sources)
        return
    result = _execute(cpu, instruction, sources)
    for register in instruction.results:
        cpu[register] = result


def _execute(cpu: Emitter, instruction: Instruction, sources: list[Value]) -> Value | int:
    """Emit the instruction's branch or access, and return its result, or 0 if it has none."""
    name = instruction.name
    immediate = instruction.immediate or 0
    operands = [*sources, cpu.code.constant(immediate)]  # the constant stands in for a source that is missing
    if instruction.access:
        return _transfer(cpu, instruction, sources, bits=8 * instruction.access.nbytes)
    if name == "bits":
        first, second = (value.zero_extend(64) for value in operands[:2])
        result: Value = compute(operation_of(instruction).value, first, second)
        return result.bits(0, 32)
    if name in _OPERATIONS:
        return _OPERATIONS[name](operands[0], operands[1])
    if name in ("mov", "auipc"):
        return sources[0] if instruction.immediate is None else immediate
    if name in ("b", "bl"):
        cpu.branch(immediate & 0xFFFF_FFFF)
        return instruction.end
    if name in ("bx", "blx"):
        cpu.branch((sources[0] + immediate) & ~1)
        return instruction.end
    if name == "cb":
        cpu.branch(immediate & 0xFFFF_FFFF, sources[0].compare(_COMPARISONS[instruction.variant], sources[1]))
    elif name not in ("fence", "fence.i"):
        raise Declined
    return 0


def _transfer(cpu: Emitter, instruction: Instruction, sources: list[Value], bits: int) -> Value | int:
    if instruction.name == "ldr":
        return cpu.load(cpu.reach(), f"i{bits}").extend(32, signed=not instruction.variant.endswith("u"))
    if instruction.name == "str":
        cpu.store(cpu.reach(), sources[0].bits(0, bits))
        return 0
    if instruction.name != "amo":
        raise Declined
    memory = cpu.reach()
    old = cpu.load(memory, "i32")
    cpu.store(memory, _OPERATIONS[instruction.variant](old, sources[0]))
    return old


def _move_several(cpu: Emitter, instruction: Instruction, sources: list[Value]) -> None:
    """Emit one of Zcmp's instructions: a push, a pop that may return, or a move of two registers."""
    values = sources
    if access := instruction.access:
        memory = cpu.reach()
        for number, source in enumerate(sources):
            cpu.store(memory, source, 4 * number)
        if access.loads:
            values = [cpu.load(memory, "i32", 4 * number) for number in range(access.words)]
            values.append(cpu.code.constant(0))  # for the a0 of cm.popretz
    for register, value in zip(instruction.results, values, strict=False):
        cpu[register] = value
    if instruction.is_branch:
        cpu.branch(values[0] & ~1)
