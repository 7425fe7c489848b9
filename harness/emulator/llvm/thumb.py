"""What Thumb's integer instructions, branches, loads and stores mean.

Source: the pseudocode of the Armv7-M Architecture Reference Manual (DDI 0403E), A7.7; pseudocode.py explains its names.
The DSP extension is in dsp.py and the FPU in fpu.py. An instruction without a meaning is left to the reference engine.
"""

import operator
from collections.abc import Callable
from typing import Any

from harness.emulator import registers as r
from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value, joined
from harness.emulator.llvm.pseudocode import Meanings, operand, operand_c, saturated, shift_c, write_long
from harness.isa.instruction import LR, PC, RegisterOperand

means = Meanings()

_SIZE_BITS = {"b": 8, "h": 16}  # by the suffix of a name
_LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys(("and", "tst"), operator.and_),
    **dict.fromkeys(("eor", "teq"), operator.xor),
    "orr": operator.or_,
    "bic": lambda n, m: n & ~m,
    "orn": lambda n, m: n | ~m,
}


def _set_flags(cpu: Emitter, result: Value, carry: Value | None = None) -> None:
    if cpu.instruction.sets_flags:
        cpu["N"] = result.is_negative
        cpu["Z"] = result == 0
        if carry is not None:
            cpu["C"] = carry


def _write(cpu: Emitter, d: RegisterOperand, result: Value) -> None:
    """Write a result to a register. A 16-bit MOV or ADD may name PC, and then branches."""
    if d.number == PC and cpu.instruction.size == 2:
        cpu.branch(result & ~1)
    else:
        cpu[d] = result


def _bx_write_pc(cpu: Emitter, address: Value) -> None:
    cpu.leave_if(~address.bits(0, 1))  # without the Thumb bit, the core faults
    cpu.branch(address & ~1)


def _three(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return d, n and m. An assembler leaves d out where it is the same as n, or where there is no result."""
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
    cpu[d] = (cpu[d] & 0xFFFF) | (immediate << 16)


@means("adr")
def _address(cpu: Emitter, d: RegisterOperand, immediate: int) -> None:
    cpu[d] = ((cpu.instruction.address + 4) & ~3) + immediate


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
        _address(cpu, d, m if name == "add" else -m)
        return
    if name == "rsb":
        x = operand(cpu, m)
        y = cpu[n]
    else:
        x = operand(cpu, n)
        y = operand(cpu, m)
    adds = name in ("add", "cmn")
    result = x + y if adds else x - y
    if name not in ("cmn", "cmp"):
        _write(cpu, d, result)
    if not cpu.instruction.sets_flags:
        return
    if adds:
        _set_flags(cpu, result, carry=result.compare("ult", x))
        cpu["V"] = result.compare("slt", x) ^ y.is_negative
    else:
        _set_flags(cpu, result, carry=x.compare("uge", y))
        cpu["V"] = x.compare("slt", y) ^ result.is_negative
        cpu.note_comparison(x, y)


@means("(adc|sbc)")
def _add_with_carry(cpu: Emitter, name: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    x = cpu[n]
    y = operand(cpu, m) if name == "adc" else ~operand(cpu, m)
    unsigned_sum = x.zero_extend(64) + y.zero_extend(64) + cpu["C"]
    cpu[d] = result = unsigned_sum.bits(0, 32)
    if cpu.instruction.sets_flags:
        _set_flags(cpu, result, carry=unsigned_sum.bits(32, 1))
        cpu["V"] = ((x ^ result) & (y ^ result)).is_negative


@means("(lsl|lsr|asr|ror)")
def _shift(cpu: Emitter, kind: str, *operands: Any) -> None:
    d, n, m = _three(operands)
    if isinstance(m, int):
        result, carry = shift_c(cpu, cpu[n], kind, m)
    else:
        amount = cpu[m] & 0xFF
        result, shifted_out = _shift_by_register(cpu[n], kind, amount)
        carry = (amount == 0).choose(cpu["C"], shifted_out) if cpu.instruction.sets_flags else None
    cpu[d] = result
    _set_flags(cpu, result, carry)


def _shift_by_register(value: Value, kind: str, amount: Value) -> tuple[Value, Value]:
    """Return a value shifted by up to 255 bits, and the carry out if the amount is not zero."""
    if kind == "ror":
        result = value.rotate_right(amount)
        return result, result.is_negative
    capped = amount.intrinsic("umin", 63).zero_extend(64)
    if kind == "lsl":
        wide = value.zero_extend(64) << capped
        return wide.bits(0, 32), wide.bits(32, 1)
    extended = value.extend(64, kind == "asr") << 1  # with one more bit below it, which becomes the carry
    wide = extended.asr(capped) if kind == "asr" else extended >> capped
    return wide.bits(1, 32), wide.bits(0, 1)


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
    # The host would trap in both cases. Where a signed quotient overflows, dividing by 1 gives Arm's result.
    overflows = (cpu[n] == 1 << 31) & (cpu[m] == -1) & (sign == "s")
    divisor = (by_zero | overflows).choose(1, cpu[m])
    cpu[d] = by_zero.choose(0, cpu[n].binary(f"{sign}div", divisor))


@means("([su])xt(a?)([bh])")
def _extend(cpu: Emitter, sign: str, adds: str, size: str, d: RegisterOperand, *sources: RegisterOperand) -> None:
    extended = operand(cpu, sources[-1]).bits(0, _SIZE_BITS[size]).extend(32, sign == "s")
    cpu[d] = cpu[sources[0]] + extended if adds else extended


@means("([su])bfx")
def _extract_field(cpu: Emitter, sign: str, d: RegisterOperand, n: RegisterOperand, lsb: int, width: int) -> None:
    if lsb + width > 32:
        raise Declined
    cpu[d] = cpu[n].bits(lsb, width).extend(32, sign == "s")


@means("bf[ic]")
def _insert_field(cpu: Emitter, d: RegisterOperand, *rest: Any) -> None:
    *source, lsb, width = rest
    mask = ((1 << width) - 1) << lsb
    kept = cpu[d] & ~mask
    cpu[d] = kept | ((cpu[source[0]] << lsb) & mask) if source else kept


@means("clz")
def _count_leading_zeros(cpu: Emitter, d: RegisterOperand, m: RegisterOperand) -> None:
    cpu[d] = cpu[m].intrinsic("ctlz", flag="false")


@means("(rbit|rev|rev16|revsh)")
def _reverse(cpu: Emitter, name: str, d: RegisterOperand, m: RegisterOperand) -> None:
    whole = cpu[m].intrinsic("bitreverse" if name == "rbit" else "bswap")
    if name == "rev16":
        cpu[d] = whole.rotate_right(16)
    elif name == "revsh":
        cpu[d] = whole.asr(16)
    else:
        cpu[d] = whole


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
    halfwords = cpu.load(cpu.reach(), f"i{_SIZE_BITS[size]}").zero_extend(32)
    cpu.branch((halfwords << 1) + cpu.instruction.end)


@means("(?:ldr|lda)(s?)([bhd]?)t?|pop|ldm(?:db)?")
def _load(cpu: Emitter, sign: str | None, size: str | None, *_: object) -> None:
    memory = cpu.reach()
    bits = _SIZE_BITS.get(size or "", 32)
    for number, register in enumerate(cpu.instruction.results):
        value = cpu.load(memory, f"i{bits}", 4 * number).extend(32, bool(sign))
        if register == PC and not size:
            _bx_write_pc(cpu, value)
        else:
            cpu[register] = value


@means("(?:str|stl)([bhd]?)t?|push|stm(?:db)?")
def _store(cpu: Emitter, size: str | None, *_: object) -> None:
    memory = cpu.reach()
    bits = _SIZE_BITS.get(size or "", 32)
    for number, register in enumerate(cpu.instruction.sources):
        cpu.store(memory, cpu[register].bits(0, bits), 4 * number)
