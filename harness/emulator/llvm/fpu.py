"""What the instructions of the FPv4 and FPv5 units mean.

Source: the pseudocode of the Armv7-M Architecture Reference Manual (DDI 0403E), A2.5 and A7.7.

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
from harness.emulator.llvm.thumb import condition_passed, means
from harness.isa.instruction import S0, RegisterOperand

_INEXACT = 1 << 4  # in FPSCR
_LEAST_NORMAL = {"float": 2.0**-126, "double": sys.float_info.min}
_ROUNDINGS = {
    "a": "round",
    "n": "roundeven",
    "p": "ceil",
    "m": "floor",
    "z": "trunc",
    "r": "roundeven",
    "x": "roundeven",
}
_SELECTIONS = {"eq": 0, "vs": 6, "ge": 10, "gt": 12}


def _means(pattern: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Like `means`, for an instruction that needs the FPU switched on."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def with_fpu(cpu: Emitter, *arguments: Any) -> None:
            if not cpu.frame.mode & meter.FPU_ON:
                raise Declined
            cpu["FPCA"] = 1
            function(cpu, *arguments)

        return means(pattern)(with_fpu)

    return register


def _bits(cpu: Emitter, register: RegisterOperand) -> Value:
    words = [cpu[register.number + half].convert("bitcast", "i32") for half in range(1 + register.is_double)]
    return joined(*words)


def _get(cpu: Emitter, register: RegisterOperand) -> Value:
    return _bits(cpu, register).convert("bitcast", "double") if register.is_double else cpu[register]


def _set(cpu: Emitter, register: RegisterOperand, value: Value) -> None:
    """The value is a float, or the bits of one."""
    if register.is_double:
        for half in range(2):
            cpu[register.number + half] = (
                value.convert("bitcast", "i64").bits(32 * half, 32).convert("bitcast", "float")
            )
    else:
        cpu[register] = value.convert("bitcast", "float")


def _is_careful(cpu: Emitter) -> bool:
    return cpu.frame.shows_float_flags or bool(cpu.frame.mode & r.FLUSH_TO_ZERO)


def _is_tiny(value: Value) -> Value:
    """Arm calls a result tiny before rounding, so the least normal number may have been."""
    return value.intrinsic("fabs").compare("ole", _LEAST_NORMAL[value.kind])


def _unpack(cpu: Emitter, register: RegisterOperand) -> Value:
    """An operand of arithmetic."""
    value = _get(cpu, register)
    if cpu.frame.mode & r.FLUSH_TO_ZERO:
        cpu.leave_if(_is_tiny(value) & (value != 0.0))
    return value


def _may_be_inexact(cpu: Emitter) -> None:
    if cpu.frame.shows_float_flags:
        cpu.leave_if(cpu[r.FPSCR] & _INEXACT == 0)


def _rounded(cpu: Emitter, result: Value, is_exact_zero: Callable[[], Value]) -> Value:
    """The result of arithmetic, unless it is one that the host may not give as Arm does."""
    if cpu.frame.mode & r.ROUNDING:
        raise Declined
    _may_be_inexact(cpu)
    if _is_careful(cpu):
        cpu.leave_if(result.intrinsic("fabs").compare("ueq", math.inf) | _is_tiny(result) & ~is_exact_zero())
    else:
        cpu.leave_if(result.compare("uno", result))
    return result


def _sum(cpu: Emitter, x: Value, y: Value) -> Value:
    return _rounded(cpu, x + y, lambda: x == -y)


def _product(cpu: Emitter, x: Value, y: Value) -> Value:
    return _rounded(cpu, x * y, lambda: (x == 0.0) | (y == 0.0))


@_means("v(add|sub)")
def _add(cpu: Emitter, name: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _sum(cpu, _unpack(cpu, n), _unpack(cpu, m) if name == "add" else -_unpack(cpu, m)))


@_means("v(n?)mul")
def _multiply(cpu: Emitter, negates: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    product = _product(cpu, _unpack(cpu, n), _unpack(cpu, m))
    _set(cpu, d, -product if negates else product)


@_means("v(n?)ml([as])")
def _multiply_accumulate(
    cpu: Emitter, negates: str, kind: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    product = _product(cpu, _unpack(cpu, n), _unpack(cpu, m))
    addend = -_unpack(cpu, d) if negates else _unpack(cpu, d)
    _set(cpu, d, _sum(cpu, addend, -product if (kind == "s") != bool(negates) else product))


@_means("vf(n?)m([as])")
def _fused_multiply_accumulate(
    cpu: Emitter, negates: str, kind: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    x = -_unpack(cpu, n) if (kind == "s") != bool(negates) else _unpack(cpu, n)
    y = _unpack(cpu, m)
    addend = -_unpack(cpu, d) if negates else _unpack(cpu, d)
    _set(cpu, d, _rounded(cpu, x.intrinsic("fma", y, addend), lambda: ((x == 0.0) | (y == 0.0)) & (addend == 0.0)))


@_means("vdiv")
def _divide(cpu: Emitter, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    x = _unpack(cpu, n)
    _set(cpu, d, _rounded(cpu, x / _unpack(cpu, m), lambda: x == 0.0))


@_means("vsqrt")
def _square_root(cpu: Emitter, d: RegisterOperand, m: RegisterOperand) -> None:
    x = _unpack(cpu, m)
    _set(cpu, d, _rounded(cpu, x.intrinsic("sqrt"), lambda: x == 0.0))


@_means("v(abs|neg)")
def _change_sign(cpu: Emitter, name: str, d: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _get(cpu, m).intrinsic("fabs") if name == "abs" else -_get(cpu, m))


def _ordered(cpu: Emitter, n: RegisterOperand, m: RegisterOperand | None) -> tuple[Value, Value]:
    x = _unpack(cpu, n)
    y = cpu.code.real(0, x.kind) if m is None else _unpack(cpu, m)
    cpu.leave_if(x.compare("uno", y))
    return x, y


@_means("vcmpe?")
def _compare(cpu: Emitter, d: RegisterOperand, m: RegisterOperand | int = 0) -> None:
    x, y = _ordered(cpu, d, m if isinstance(m, RegisterOperand) else None)
    cpu["FPSCR_N"] = less = x.compare("olt", y)
    cpu["FPSCR_Z"] = x == y
    cpu["FPSCR_C"] = ~less
    cpu["FPSCR_V"] = 0


@_means("vmrs")
def _read_flags(cpu: Emitter, *core_register: RegisterOperand) -> None:
    if core_register or cpu.instruction.word != 0xEEF1_FA10:
        raise Declined
    for flag in "NZCV":
        cpu[flag] = cpu[f"FPSCR_{flag}"]


@_means("v(max|min)nm")
def _extreme(cpu: Emitter, name: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    x, y = _ordered(cpu, n, m)
    of_equals = _bits(cpu, n) & _bits(cpu, m) if name == "max" else _bits(cpu, n) | _bits(cpu, m)  # -0 is below +0
    of_others = x.compare("ogt" if name == "max" else "olt", y).choose(x, y)
    _set(cpu, d, (x == y).choose(of_equals.convert("bitcast", x.kind), of_others))


@_means("vsel(eq|vs|ge|gt)")
def _select(cpu: Emitter, condition: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, condition_passed(cpu, _SELECTIONS[condition]).choose(_get(cpu, n), _get(cpu, m)))


def _whole(cpu: Emitter, value: Value, rounding: str) -> Value:
    if rounding in "rx" and cpu.frame.mode & r.ROUNDING:
        raise Declined
    cpu.leave_if(value.compare("uno", value))
    _may_be_inexact(cpu)
    return value.intrinsic(_ROUNDINGS[rounding])


@_means("vrint([anpmzrx])")
def _round_to_whole(cpu: Emitter, rounding: str, d: RegisterOperand, m: RegisterOperand) -> None:
    _set(cpu, d, _whole(cpu, _unpack(cpu, m), rounding))


@_means("vcvt([anpmr]?)")
def _convert(cpu: Emitter, rounding: str, d: RegisterOperand, m: RegisterOperand, fraction_bits: int = 0) -> None:
    to, source = cpu.instruction.variant.split(".")
    if fraction_bits < 0:
        raise Declined
    if source[0] != "f":
        whole = _bits(cpu, m).bits(0, int(source[1:]))
        value = whole.convert("sitofp" if source[0] == "s" else "uitofp", "double" if d.is_double else "float")
        _set(cpu, d, _rounded(cpu, value * 2.0**-fraction_bits, lambda: whole == 0))
    elif to[0] == "f":
        value = _unpack(cpu, m)
        converted = value.convert("fpext", "double") if d.is_double else value.convert("fptrunc", "float")
        _set(cpu, d, _rounded(cpu, converted, lambda: value == 0.0))
    else:
        bits, signed = int(to[1:]), to[0] == "s"
        value = _whole(cpu, _unpack(cpu, m).convert("fpext", "double") * 2.0**fraction_bits, rounding or "z")
        least, most = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) if signed else (0.0, 2.0**bits - 1)
        held = value.compare("olt", least).choose(least, value.compare("ogt", most).choose(most, value))
        if cpu.frame.shows_float_flags:
            cpu.leave_if(held != value)
        _set(cpu, d, held.convert("fptosi", "i64").bits(0, 64 if d.is_double else 32))


@_means("vmov")
def _move(cpu: Emitter, *_: object) -> None:
    instruction = cpu.instruction
    word, results, sources = instruction.word, instruction.results, instruction.sources
    if not sources:
        byte = word >> 12 & 0xF0 | word & 15  # VFPExpandImm
        number = (-1) ** (byte >> 7) * (16 + (byte & 15)) * 2.0 ** ((byte >> 4 & 7 ^ 4) - 7)
        d = RegisterOperand(results[0], len(results) == 2)
        return _set(cpu, d, cpu.code.real(number, "double" if d.is_double else "float"))
    if instruction.variant == "32":  # one half of a double, to or from a core register
        half = word >> 21 & 1
        results, sources = (results[half:][:1], sources) if len(results) == 2 else (results, sources[half:][:1])
    if len(results) != len(sources):
        raise Declined
    for result, source in zip(results, sources, strict=True):
        cpu[result] = cpu[source].convert("bitcast", "float" if result >= S0 else "i32")
    return None


@_means("vldr|vpop|vldm(?:ia|db)")
def _load(cpu: Emitter, *_: object) -> None:
    at = cpu.reach()
    for number, register in enumerate(cpu.instruction.results):
        cpu[register] = cpu.load(at, "float", 4 * number)


@_means("vstr|vpush|vstm(?:ia|db)")
def _store(cpu: Emitter, *_: object) -> None:
    at = cpu.reach()
    for number, register in enumerate(cpu.instruction.sources):
        cpu.store(at, cpu[register], 4 * number)
