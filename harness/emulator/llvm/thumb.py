"""What Thumb's integer instructions, branches, loads and stores mean.

Source: the pseudocode of the Armv7-M Architecture Reference Manual (DDI 0403E), A7.7, whose names are kept. The DSP
extension is in dsp.py and the FPU in fpu.py. An instruction without a meaning here is left to the reference engine.
"""

import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from harness.emulator import registers as r
from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value, joined
from harness.isa.instruction import LR, PC, Instruction, RegisterOperand

_meanings: list[tuple[re.Pattern[str], Callable[..., None]]] = []

# For EQ, CS, MI, VS, HI, GE and GT: the test of the flags, and where there is one, of the two numbers last compared.
_CONDITIONS: list[tuple[Callable[[Emitter], Value], str | None]] = [
    (lambda cpu: cpu["Z"], None),
    (lambda cpu: cpu["C"], None),
    (lambda cpu: cpu["N"], None),
    (lambda cpu: cpu["V"], None),
    (lambda cpu: cpu["C"] & ~cpu["Z"], "ugt"),
    (lambda cpu: cpu["N"] == cpu["V"], "sge"),
    (lambda cpu: (cpu["N"] == cpu["V"]) & ~cpu["Z"], "sgt"),
]
_LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys(("and", "tst"), operator.and_),
    **dict.fromkeys(("eor", "teq"), operator.xor),
    "orr": operator.or_,
    "bic": lambda n, m: n & ~m,
    "orn": lambda n, m: n | ~m,
}


def means(pattern: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a meaning to the instructions whose names match.

    The function takes the Emitter, then the pattern's groups, then the instruction's operands.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        _meanings.append((re.compile(pattern), function))
        return function

    return register


@cache
def _meaning_of(name: str) -> tuple[Callable[..., None], tuple[str, ...]] | None:
    return next(
        ((meaning, found.groups()) for pattern, meaning in _meanings if (found := pattern.fullmatch(name))), None
    )


def emit(cpu: Emitter, instruction: Instruction) -> None:
    if (found := _meaning_of(instruction.name)) is None:
        raise Declined
    if instruction.condition is not None:
        cpu.only_if(condition_passed(cpu, instruction.condition))
    meaning, groups = found
    meaning(cpu, *groups, *instruction.operands)


def condition_passed(cpu: Emitter, condition: int) -> Value:
    of_flags, predicate = _CONDITIONS[condition >> 1]
    holds = of_flags(cpu)
    if predicate and cpu.compared:  # the same, in a form that LLVM turns into one comparison
        holds = cpu.compared[0].compare(predicate, cpu.compared[1])
    return ~holds if condition & 1 else holds


def shift_c(cpu: Emitter, value: Value, kind: str, amount: int) -> tuple[Value, Value | None]:
    """The shifted value, and the carry out if there is one."""
    if kind == "rrx":
        return joined(value.bits(1, 31), cpu["C"]), value.bits(0, 1)
    if not amount:
        return value, None
    if kind == "lsl":
        return value << amount, value.bits(32 - amount, 1)
    if kind == "lsr":
        result = value >> amount if amount < 32 else value & 0
    else:
        result = value.asr(min(amount, 31)) if kind == "asr" else value.rotate_right(amount)
    return result, value.bits(amount - 1, 1)


def operand_c(cpu: Emitter, operand: RegisterOperand | int) -> tuple[Value, Value | None]:
    """A shifted register or a constant, and its carry out."""
    instruction = cpu.instruction
    if isinstance(operand, int):
        is_rotated = instruction.size == 4 and instruction.word & (1 << 26 | 1 << 14)
        return cpu.code.constant(operand), cpu.code.constant(operand >> 31, "i1") if is_rotated else None
    if operand.number == PC and instruction.size == 2:
        return cpu.code.constant(instruction.address + 4), None
    return shift_c(cpu, cpu[operand], operand.shift, operand.amount)


def operand(cpu: Emitter, given: RegisterOperand | int) -> Value:
    return operand_c(cpu, given)[0]


def _set_flags(cpu: Emitter, result: Value, carry: Value | None = None) -> None:
    if cpu.instruction.sets_flags:
        cpu["N"] = result.is_negative
        cpu["Z"] = result == 0
        if carry is not None:
            cpu["C"] = carry


def _write(cpu: Emitter, d: RegisterOperand, result: Value) -> None:
    if d.number == PC and cpu.instruction.size == 2:
        cpu.branch(result & ~1)
    else:
        cpu[d] = result


def _bx_write_pc(cpu: Emitter, address: Value) -> None:
    cpu.leave_if(~address.bits(0, 1))
    cpu.branch(address & ~1)


def _three(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """An assembler leaves the destination out where it is the first source too, or where there is none."""
    return operands if len(operands) == 3 else (operands[0], *operands)


@means("nop|it|dmb|dsb|isb|pldw?|pli|hint|sev|yield|csdb")
def _nothing(cpu: Emitter, *_: object) -> None:
    pass


@means("(mov|mvn)")
def _move(cpu: Emitter, name: str, d: RegisterOperand, m: RegisterOperand | int) -> None:
    value, carry = operand_c(cpu, m)
    result = ~value if name == "mvn" else value
    _write(cpu, d, result)
    _set_flags(cpu, result, carry)


@means("movt")
def _move_top(cpu: Emitter, d: RegisterOperand, immediate: int) -> None:
    cpu[d] = cpu[d] & 0xFFFF | immediate << 16


@means("adr")
def _address(cpu: Emitter, d: RegisterOperand, immediate: int) -> None:
    cpu[d] = (cpu.instruction.address + 4 & -4) + immediate


@means("(and|orr|eor|bic|orn|tst|teq)")
def _logic(cpu: Emitter, name: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    value, carry = operand_c(cpu, m)
    result = _LOGIC[name](cpu[n], value)
    if name not in ("tst", "teq"):
        cpu[d] = result
    _set_flags(cpu, result, carry)


@means("(add|cmn|sub|cmp|rsb)")
def _add(cpu: Emitter, name: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    if n.number == PC and isinstance(m, int) and name in ("add", "sub"):
        return _address(cpu, d, m if name == "add" else -m)
    x, y = (operand(cpu, m), cpu[n]) if name == "rsb" else (operand(cpu, n), operand(cpu, m))
    adds = name in ("add", "cmn")
    result = x + y if adds else x - y
    if name not in ("cmn", "cmp"):
        _write(cpu, d, result)
    if cpu.instruction.sets_flags:
        _set_flags(cpu, result, result.compare("ult", x) if adds else x.compare("uge", y))
        cpu["V"] = result.compare("slt", x) ^ y.is_negative if adds else x.compare("slt", y) ^ result.is_negative
        if not adds:
            cpu.note_comparison(x, y)
    return None


@means("(adc|sbc)")
def _add_with_carry(cpu: Emitter, name: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    x, y = cpu[n], operand(cpu, m) if name == "adc" else ~operand(cpu, m)
    unsigned_sum = x.zero_extend(64) + y.zero_extend(64) + cpu["C"]
    cpu[d] = result = unsigned_sum.bits(0, 32)
    if cpu.instruction.sets_flags:
        _set_flags(cpu, result, unsigned_sum.bits(32, 1))
        cpu["V"] = ((x ^ result) & (y ^ result)).is_negative


@means("(lsl|lsr|asr|ror)")
def _shift(cpu: Emitter, kind: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    if isinstance(m, int):
        result, carry = shift_c(cpu, cpu[n], kind, m)
    else:
        amount = cpu[m] & 0xFF
        capped = amount.intrinsic("umin", 63).zero_extend(64)
        if kind == "lsl":
            wide = cpu[n].zero_extend(64) << capped
            result, carry = wide.bits(0, 32), wide.bits(32, 1)
        elif kind == "ror":
            result = cpu[n].rotate_right(amount)
            carry = result.is_negative
        else:  # with one more bit below it, which becomes the carry
            extended = cpu[n].extend(64, kind == "asr") << 1
            wide = extended.asr(capped) if kind == "asr" else extended >> capped
            result, carry = wide.bits(1, 32), wide.bits(0, 1)
        carry = (amount == 0).choose(cpu["C"], carry) if cpu.instruction.sets_flags else None
    cpu[d] = result
    _set_flags(cpu, result, carry)


@means("rrx")
def _rotate_with_extend(cpu: Emitter, d: RegisterOperand, m: RegisterOperand) -> None:
    _move(cpu, "mov", d, m._replace(shift="rrx"))


@means("mul")
def _multiply(cpu: Emitter, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    cpu[d] = result = cpu[n] * cpu[m]
    _set_flags(cpu, result)


@means("ml([as])")
def _multiply_accumulate(
    cpu: Emitter, kind: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand, a: RegisterOperand
) -> None:
    cpu[d] = cpu[a] + cpu[n] * cpu[m] if kind == "a" else cpu[a] - cpu[n] * cpu[m]


def write_long(cpu: Emitter, low: RegisterOperand, high: RegisterOperand, result: Value) -> None:
    cpu[low] = result.bits(0, 32)
    cpu[high] = result.bits(32, 32)


@means("([su])m(ul|la)l")
def _multiply_long(
    cpu: Emitter,
    sign: str,
    kind: str,
    low: RegisterOperand,
    high: RegisterOperand,
    n: RegisterOperand,
    m: RegisterOperand,
) -> None:
    product = cpu[n].extend(64, sign == "s") * cpu[m].extend(64, sign == "s")
    write_long(cpu, low, high, product + joined(cpu[low], cpu[high]) if kind == "la" else product)


@means("([su])div")
def _divide(cpu: Emitter, sign: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    by_zero = cpu[m] == 0
    cpu.leave_if(by_zero & (cpu[r.CCR] & r.DIV_0_TRP != 0))
    overflows = (cpu[n] == 1 << 31) & (cpu[m] == -1) & (sign == "s")  # the host would trap; the result is the dividend
    cpu[d] = by_zero.choose(0, cpu[n].binary(f"{sign}div", (by_zero | overflows).choose(1, cpu[m])))


@means("([su])xt(a?)([bh])")
def _extend(cpu: Emitter, sign: str, adds: str, size: str, d: RegisterOperand, *sources: RegisterOperand) -> None:
    extended = operand(cpu, sources[-1]).bits(0, 8 if size == "b" else 16).extend(32, sign == "s")
    cpu[d] = cpu[sources[0]] + extended if adds else extended


@means("([su])bfx")
def _extract_field(cpu: Emitter, sign: str, d: RegisterOperand, n: RegisterOperand, lsb: int, width: int) -> None:
    if lsb + width > 32:
        raise Declined
    cpu[d] = cpu[n].bits(lsb, width).extend(32, sign == "s")


@means("bf[ic]")
def _insert_field(cpu: Emitter, d: RegisterOperand, *rest: Any) -> None:
    *source, lsb, width = rest
    mask = (1 << width) - 1 << lsb
    cpu[d] = cpu[d] & ~mask | (cpu[source[0]] << lsb & mask if source else 0)


@means("clz")
def _count_leading_zeros(cpu: Emitter, d: RegisterOperand, m: RegisterOperand) -> None:
    cpu[d] = cpu[m].intrinsic("ctlz", flag="false")


@means("(rbit|rev|rev16|revsh)")
def _reverse(cpu: Emitter, name: str, d: RegisterOperand, m: RegisterOperand) -> None:
    whole = cpu[m].intrinsic("bitreverse" if name == "rbit" else "bswap")
    cpu[d] = whole.rotate_right(16) if name == "rev16" else whole.asr(16) if name == "revsh" else whole


def saturated(value: Value, bits: int, signed: bool) -> Value:
    """A signed value, held to the range of so many bits."""
    return value.clamp(-(1 << bits - 1), (1 << bits - 1) - 1) if signed else value.clamp(0, (1 << bits) - 1)


@means("([su])sat")
def _saturate(cpu: Emitter, sign: str, d: RegisterOperand, bits: int, n: RegisterOperand) -> None:
    value = operand(cpu, n)
    cpu[d] = result = saturated(value, bits, sign == "s")
    cpu["Q"] = cpu["Q"] | (result != value)


@means("(bl?)")
def _branch(cpu: Emitter, name: str, target: int) -> None:
    if name == "bl":
        cpu[LR] = cpu.instruction.end | 1
    cpu.branch(target & 0xFFFF_FFFF)


@means("(bl?)x")
def _branch_and_exchange(cpu: Emitter, name: str, m: RegisterOperand | int) -> None:
    if isinstance(m, int):
        raise Declined
    _bx_write_pc(cpu, cpu[m])
    if name == "bl":
        cpu[LR] = cpu.instruction.end | 1


@means("cb(n?)z")
def _compare_and_branch(cpu: Emitter, negated: str, n: RegisterOperand, target: int) -> None:
    cpu.branch(target & 0xFFFF_FFFF, cpu[n] != 0 if negated else cpu[n] == 0)


@means("tb([bh])")
def _table_branch(cpu: Emitter, size: str) -> None:
    halfwords = cpu.load(cpu.reach(), "i8" if size == "b" else "i16").zero_extend(32)
    cpu.branch((halfwords << 1) + cpu.instruction.end)


@means("(?:ldr|lda)(s?)([bhd]?)t?|pop|ldm(?:db)?")
def _load(cpu: Emitter, sign: str | None, size: str | None, *_: object) -> None:
    at = cpu.reach()
    for number, register in enumerate(cpu.instruction.results):
        value = cpu.load(at, {"b": "i8", "h": "i16"}.get(size or "", "i32"), 4 * number).extend(32, bool(sign))
        if register == PC and not size:
            _bx_write_pc(cpu, value)
        else:
            cpu[register] = value


@means("(?:str|stl)([bhd]?)t?|push|stm(?:db)?")
def _store(cpu: Emitter, size: str | None, *_: object) -> None:
    at = cpu.reach()
    for number, register in enumerate(cpu.instruction.sources):
        cpu.store(at, cpu[register].bits(0, {"b": 8, "h": 16}.get(size or "", 32)), 4 * number)
