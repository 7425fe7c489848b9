"""What the instructions of the FPv4 and FPv5 units mean.

Source: the pseudocode of the Armv7-M Architecture Reference Manual (DDI 0403E), A2.5 and A7.7; pseudocode.py explains
its names.

The host's arithmetic is used only where IEEE 754 leaves it no choice. Whatever is particular to Arm goes to the
reference engine: a result that is a NaN, a rounding mode other than to nearest, and a denormal that would be flushed.
So does an operation that would add to FPSCR's record of exceptions, if the firmware has an instruction that reads that.
"""

import math
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from harness.emulator import meter
from harness.emulator import registers as r
from harness.emulator.llvm.emitter import Declined, Emitter
from harness.emulator.llvm.ir import Value, joined
from harness.emulator.llvm.pseudocode import Meanings, ThumbMeaning, condition_passed
from harness.isa.instruction import S0, RegisterOperand

means = Meanings()

_INEXACT = 1 << 4  # in FPSCR
_VMRS_TO_FLAGS = 0xEEF1_FA10  # the encoding of VMRS APSR_nzcv, FPSCR
_LEAST_NORMAL = {"float": 2.0**-126, "double": sys.float_info.min}
# LLVM's intrinsic for each suffix of VRINT and VCVT. R and X follow FPSCR, and are translated only for its default.
_ROUNDINGS = {
    "a": "round",
    "n": "roundeven",
    "p": "ceil",
    "m": "floor",
    "z": "trunc",
    "r": "roundeven",
    "x": "roundeven",
}
_SELECTIONS = {"eq": 0, "vs": 6, "ge": 10, "gt": 12}  # the number of each condition that VSEL can have


def _means_with_fpu_on(pattern: str) -> Callable[[ThumbMeaning], ThumbMeaning]:
    """Enter a meaning as `means` does. It is declined while the FPU is off, and otherwise marks the FPU as in use."""

    def register(function: ThumbMeaning) -> ThumbMeaning:
        @wraps(function)
        def with_fpu(cpu: Emitter, *arguments: Any) -> None:
            if not cpu.frame.mode & meter.FPU_ON:
                raise Declined
            cpu["FPCA"] = 1
            function(cpu, *arguments)

        return means(pattern)(with_fpu)

    return register


def _type_of(register: RegisterOperand) -> str:
    return "double" if register.is_double else "float"


def _bits(cpu: Emitter, register: RegisterOperand) -> Value:
    """Return the bits of a float register as an integer."""
    halves = range(2 if register.is_double else 1)
    return joined(*(cpu[register.number + half].convert("bitcast", "i32") for half in halves))


def _get(cpu: Emitter, register: RegisterOperand) -> Value:
    return _bits(cpu, register).convert("bitcast", "double") if register.is_double else cpu[register]


def _set(cpu: Emitter, register: RegisterOperand, value: Value) -> None:
    """Write a float, or an integer with the bits of one, to a float register."""
    if register.is_double:
        bits = value.convert("bitcast", "i64")
        for half in range(2):
            cpu[register.number + half] = bits.bits(32 * half, 32).convert("bitcast", "float")
    else:
        cpu[register] = value.convert("bitcast", "float")


def _is_nan(value: Value) -> Value:
    return value.compare("uno", value)


def _is_tiny(value: Value) -> Value:
    """Return whether a value may have underflowed. Arm tests that before rounding, so the least normal number may."""
    return value.intrinsic("fabs").compare("ole", _LEAST_NORMAL[value.kind])


def _unpack(cpu: Emitter, register: RegisterOperand) -> Value:
    """Return an operand of arithmetic, and leave if it is a denormal that would be flushed to zero."""
    value = _get(cpu, register)
    if cpu.frame.mode & r.FLUSH_TO_ZERO:
        cpu.leave_if(_is_tiny(value) & (value != 0.0))
    return value


def _may_be_inexact(cpu: Emitter) -> None:
    """Leave if the firmware could see this instruction set FPSCR's inexact flag, which is so until that is set."""
    if cpu.frame.visible.float_exceptions:
        cpu.leave_if(cpu[r.FPSCR] & _INEXACT == 0)


def _rounded(cpu: Emitter, result: Value, is_exact_zero: Callable[[], Value]) -> Value:
    """Return the result of arithmetic, and leave if it is one that the host may not give as Arm does.

    `is_exact_zero` emits the test that tells a true zero from one that has underflowed.
    """
    if cpu.frame.mode & r.ROUNDING:
        raise Declined
    _may_be_inexact(cpu)
    if cpu.frame.visible.float_exceptions or cpu.frame.mode & r.FLUSH_TO_ZERO:
        is_not_finite = result.intrinsic("fabs").compare("ueq", math.inf)
        cpu.leave_if(is_not_finite | (_is_tiny(result) & ~is_exact_zero()))
    else:
        cpu.leave_if(_is_nan(result))
    return result


def _sum(cpu: Emitter, x: Value, y: Value) -> Value:
    return _rounded(cpu, x + y, lambda: x == -y)


def _product(cpu: Emitter, x: Value, y: Value) -> Value:
    return _rounded(cpu, x * y, lambda: (x == 0.0) | (y == 0.0))


@_means_with_fpu_on("v(add|sub)")
def _add(cpu: Emitter, name: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _sum(cpu, _unpack(cpu, n), _unpack(cpu, m) if name == "add" else -_unpack(cpu, m)))


@_means_with_fpu_on("v(n?)mul")
def _multiply(cpu: Emitter, negates: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    product = _product(cpu, _unpack(cpu, n), _unpack(cpu, m))
    _set(cpu, d, -product if negates else product)


@_means_with_fpu_on("v(n?)ml([as])")
def _multiply_accumulate(
    cpu: Emitter, negates: str, kind: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    product = _product(cpu, _unpack(cpu, n), _unpack(cpu, m))
    addend = -_unpack(cpu, d) if negates else _unpack(cpu, d)
    _set(cpu, d, _sum(cpu, addend, -product if (kind == "s") != bool(negates) else product))


@_means_with_fpu_on("vf(n?)m([as])")
def _fused_multiply_accumulate(
    cpu: Emitter, negates: str, kind: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    x = -_unpack(cpu, n) if (kind == "s") != bool(negates) else _unpack(cpu, n)
    y = _unpack(cpu, m)
    addend = -_unpack(cpu, d) if negates else _unpack(cpu, d)
    _set(cpu, d, _rounded(cpu, x.intrinsic("fma", y, addend), lambda: ((x == 0.0) | (y == 0.0)) & (addend == 0.0)))


@_means_with_fpu_on("vdiv")
def _divide(cpu: Emitter, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    x = _unpack(cpu, n)
    _set(cpu, d, _rounded(cpu, x / _unpack(cpu, m), lambda: x == 0.0))


@_means_with_fpu_on("vsqrt")
def _square_root(cpu: Emitter, d: RegisterOperand, m: RegisterOperand) -> None:
    x = _unpack(cpu, m)
    _set(cpu, d, _rounded(cpu, x.intrinsic("sqrt"), lambda: x == 0.0))


@_means_with_fpu_on("v(abs|neg)")
def _change_sign(cpu: Emitter, name: str, d: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _get(cpu, m).intrinsic("fabs") if name == "abs" else -_get(cpu, m))


def _ordered(cpu: Emitter, n: RegisterOperand, m: RegisterOperand | None) -> tuple[Value, Value]:
    """Return two operands to compare, and leave if either is a NaN. An `m` of None stands for zero."""
    x = _unpack(cpu, n)
    y = cpu.code.real(0, x.kind) if m is None else _unpack(cpu, m)
    cpu.leave_if(x.compare("uno", y))
    return x, y


@_means_with_fpu_on("vcmpe?")
def _compare(cpu: Emitter, d: RegisterOperand, m: RegisterOperand | int = 0) -> None:
    x, y = _ordered(cpu, d, m if isinstance(m, RegisterOperand) else None)
    cpu["FPSCR_N"] = less = x.compare("olt", y)
    cpu["FPSCR_Z"] = x == y
    cpu["FPSCR_C"] = ~less
    cpu["FPSCR_V"] = 0


@_means_with_fpu_on("vmrs")
def _read_flags(cpu: Emitter, *core_register: RegisterOperand) -> None:
    if core_register or cpu.instruction.word != _VMRS_TO_FLAGS:
        raise Declined
    for flag in "NZCV":
        cpu[flag] = cpu[f"FPSCR_{flag}"]


@_means_with_fpu_on("v(max|min)nm")
def _extreme(cpu: Emitter, name: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    x, y = _ordered(cpu, n, m)
    of_equals = _bits(cpu, n) & _bits(cpu, m) if name == "max" else _bits(cpu, n) | _bits(cpu, m)  # -0 is below +0
    of_others = x.compare("ogt" if name == "max" else "olt", y).choose(x, y)
    _set(cpu, d, (x == y).choose(of_equals.convert("bitcast", x.kind), of_others))


@_means_with_fpu_on("vsel(eq|vs|ge|gt)")
def _select(cpu: Emitter, condition: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, condition_passed(cpu, _SELECTIONS[condition]).choose(_get(cpu, n), _get(cpu, m)))


def _whole(cpu: Emitter, value: Value, rounding: str) -> Value:
    """Return a float rounded to a whole number, in the way that a key of `_ROUNDINGS` names."""
    if rounding in "rx" and cpu.frame.mode & r.ROUNDING:
        raise Declined
    cpu.leave_if(_is_nan(value))
    _may_be_inexact(cpu)
    return value.intrinsic(_ROUNDINGS[rounding])


@_means_with_fpu_on("vrint([anpmzrx])")
def _round_to_whole(cpu: Emitter, rounding: str, d: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _whole(cpu, _unpack(cpu, m), rounding))


@_means_with_fpu_on("vcvt([anpmr]?)")
def _convert(cpu: Emitter, rounding: str, d: RegisterOperand, m: RegisterOperand, fraction_bits: int = 0) -> None:
    result_type, source_type = cpu.instruction.variant.split(".")  # such as "f32" and "s16"
    if fraction_bits < 0:
        raise Declined
    if not source_type.startswith("f"):
        integer = _bits(cpu, m).bits(0, int(source_type[1:]))
        value = integer.convert("sitofp" if source_type.startswith("s") else "uitofp", _type_of(d))
        _set(cpu, d, _rounded(cpu, value * 2.0**-fraction_bits, lambda: integer == 0))
    elif result_type.startswith("f"):
        value = _unpack(cpu, m)
        converted = value.convert("fpext" if d.is_double else "fptrunc", _type_of(d))
        _set(cpu, d, _rounded(cpu, converted, lambda: value == 0.0))
    else:
        scaled = _unpack(cpu, m).convert("fpext", "double") * 2.0**fraction_bits
        integer = _saturated_integer(cpu, _whole(cpu, scaled, rounding or "z"), result_type)
        _set(cpu, d, integer.bits(0, 64 if d.is_double else 32))


def _saturated_integer(cpu: Emitter, whole: Value, integer_type: str) -> Value:
    """Return a whole double as a 64-bit integer, held to the range of a type such as "s16" or "u32"."""
    bits = int(integer_type[1:])
    least = -(2.0 ** (bits - 1)) if integer_type.startswith("s") else 0.0
    most = least + 2.0**bits - 1
    held = whole.compare("olt", least).choose(least, whole.compare("ogt", most).choose(most, whole))
    if cpu.frame.visible.float_exceptions:
        cpu.leave_if(held != whole)
    return held.convert("fptosi", "i64")


@_means_with_fpu_on("vmov")
def _move(cpu: Emitter, *_: object) -> None:
    instruction = cpu.instruction
    results = instruction.results
    sources = instruction.sources
    if not sources:
        d = RegisterOperand(results[0], is_double=len(results) == 2)
        _set(cpu, d, cpu.code.real(_expand_constant(instruction.word), _type_of(d)))
        return
    if instruction.variant == "32":  # one half of a double, to or from a core register
        half = instruction.word >> 21 & 1
        if len(results) == 2:
            results = results[half : half + 1]
        else:
            sources = sources[half : half + 1]
    if len(results) != len(sources):
        raise Declined
    for result, source in zip(results, sources, strict=True):
        cpu[result] = cpu[source].convert("bitcast", "float" if result >= S0 else "i32")


def _expand_constant(word: int) -> float:
    """Return the constant in the encoding of a VMOV, as the manual's VFPExpandImm does."""
    is_negative = word >> 19 & 1
    exponent = ((word >> 16 & 7) ^ 4) - 3
    magnitude = (1 + (word & 15) / 16) * 2.0**exponent
    return -magnitude if is_negative else magnitude


@_means_with_fpu_on("vldr|vpop|vldm(?:ia|db)")
def _load(cpu: Emitter, *_: object) -> None:
    memory = cpu.reach()
    for number, register in enumerate(cpu.instruction.results):
        cpu[register] = cpu.load(memory, "float", 4 * number)


@_means_with_fpu_on("vstr|vpush|vstm(?:ia|db)")
def _store(cpu: Emitter, *_: object) -> None:
    memory = cpu.reach()
    for number, register in enumerate(cpu.instruction.sources):
        cpu.store(memory, cpu[register], 4 * number)
