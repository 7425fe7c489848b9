"""What RISC-V's instructions mean. The decoder has expanded the compressed ones.

Source: the RISC-V Instruction Set Manual, volume I. LR and SC are left to the reference engine, which holds the
reservation.
"""

import operator
from collections.abc import Callable

from harness.emulator.bit_operations import compute, operation_of
from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value
from harness.isa.instruction import X0, Instruction


def _high_word(first_is_signed: bool, second_is_signed: bool) -> Callable[[Value, Value], Value]:
    return lambda x, y: (x.extend(64, first_is_signed) * y.extend(64, second_is_signed)).bits(32, 32)


def _division(operation: str) -> Callable[[Value, Value], Value]:
    def divide(x: Value, y: Value) -> Value:
        overflows = (x == 1 << 31) & (y == -1) & (operation[0] == "s")  # dividing by 1 gives what is wanted then
        result = x.binary(operation, ((y == 0) | overflows).choose(1, y))
        return (y == 0).choose(x if operation.endswith("rem") else -1, result)

    return divide


_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lsl": lambda x, y: x << (y & 31 if y.terms else y.offset & 31),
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
    name, access, immediate = instruction.name, instruction.access, instruction.immediate or 0
    sources = [cpu.code.constant(0) if register == X0 else cpu[register] for register in instruction.sources]
    result: Value | int = 0
    if instruction.extension == "zcmp":
        return _move_several(cpu, instruction, sources)
    if name == "bits":
        first, second, *_ = (value.zero_extend(64) for value in (*sources, cpu.code.constant(immediate)))
        result = compute(operation_of(instruction).value, first, second).bits(0, 32)
    elif name in _OPERATIONS:
        result = _OPERATIONS[name](sources[0], sources[1] if len(sources) == 2 else cpu.code.constant(immediate))
    elif name in ("mov", "auipc"):
        result = sources[0] if instruction.immediate is None else immediate
    elif name in ("b", "bl", "bx", "blx"):
        cpu.branch(sources[0] + immediate & ~1 if sources else immediate & 0xFFFF_FFFF)
        result = instruction.end
    elif name == "cb":
        cpu.branch(immediate & 0xFFFF_FFFF, sources[0].compare(_COMPARISONS[instruction.variant], sources[1]))
    elif access and name == "ldr":
        result = cpu.load(cpu.reach(), f"i{8 * access.nbytes}").extend(32, not instruction.variant.endswith("u"))
    elif access and name == "str":
        cpu.store(cpu.reach(), sources[0].bits(0, 8 * access.nbytes))
    elif name == "amo":
        at = cpu.reach()
        result = cpu.load(at, "i32")
        cpu.store(at, _OPERATIONS[instruction.variant](result, sources[0]))
    elif name not in ("fence", "fence.i"):
        raise Declined
    for register in instruction.results:
        cpu[register] = result
    return None


def _move_several(cpu: Emitter, instruction: Instruction, sources: list[Value]) -> None:
    values = sources
    if access := instruction.access:
        at = cpu.reach()
        for number, source in enumerate(sources):
            cpu.store(at, source, 4 * number)
        loaded = [cpu.load(at, "i32", 4 * number) for number in range(access.words * access.loads)]
        values = [*loaded, cpu.code.constant(0)]  # the last is for the a0 of cm.popretz
    for register, value in zip(instruction.results, values, strict=False):
        cpu[register] = value
    if instruction.is_branch:
        cpu.branch(values[0] & ~1)
