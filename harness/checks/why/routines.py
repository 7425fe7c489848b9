"""The formulas of the routines that compilers call in place of instructions, and of the functions of math.h.

A walk does not look inside these. Their bit tricks wrap by design, and their paths depend on every bit of an argument.

Sources: the Run-time ABI for the Arm Architecture, and the GCC manual's list of libgcc's routines.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

from harness.checks.why import formulas as f
from harness.checks.why.formulas import Bits, Formula, Operation, OperationKind, Word, bits
from harness.isa.instruction import S0
from harness.isa.instruction_set import InstructionSet

_LIBM = (
    "(?:a?(?:sin|cos|tan)h?|atan2|exp2?|expm1|log(?:2|10|1p)?|pow|sqrt|cbrt|hypot|erfc?|fmod|fabs|fmin|fmax|ldexp"
    "|scalbn|floor|ceil|trunc|l?l?round|l?l?rint|nearbyint)"
)
_ROUTINE = re.compile(rf"__aeabi_(?!mem|unwind|atexit)\w+|__[a-z]+[sdh][fi][234]?|__gnu_[fh]2\w+|{_LIBM}f?")

_Results = dict[int, Formula]  # by the place of a register


def is_routine(name: str) -> bool:
    return _ROUTINE.fullmatch(name) is not None


def is_switch_helper(name: str) -> bool:
    """Return whether a function is one through which Thumb-1 code jumps into a switch, as __gnu_thumb1_case_uqi is."""
    return "_case_" in name


def results_of(routine: str, isa: InstructionSet, hard_float: bool) -> _Results:
    """Return the formula of each register in which a routine or a stub gives its result."""
    first = isa.arguments[0]
    name = routine.removeprefix("__aeabi_").removeprefix("__")
    is_signed = not re.match(r"u|fixuns|floatun|lshr|llsr|[fd]2u", name)
    results = (
        _of_integers(name, first, is_signed)
        or _of_soft_floats(name, first, is_signed)
        or _of_libm(name, first, hard_float)
    )
    unknown = Operation(OperationKind.OTHER, operator.add, (Word(first), Word(first + 1)))
    return results or dict.fromkeys((first, first + 1), unknown)


# In the three functions below, `first` is the place of the first argument's register, which also takes the result.
# Each returns None for a name that is not of its kind.


def _of_integers(name: str, first: int, is_signed: bool) -> _Results | None:
    x = bits(Word(first), 0, 32, is_signed)
    y = bits(Word(first + 1), 0, 32, is_signed)
    long_x = f.register_pair(first, first + 1, is_signed)
    long_y = f.register_pair(first + 2, first + 3, is_signed)
    amount = bits(Word(first + 2), 0, 6, is_signed=False)
    match name:
        case "idiv" | "uidiv" | "idivmod" | "uidivmod" | "divsi3" | "udivsi3":
            return {first: f.quotient(x, y), first + 1: f.remainder(x, y)}
        case "modsi3" | "umodsi3":
            return {first: f.remainder(x, y)}
        case "ldivmod" | "uldivmod" | "divdi3" | "udivdi3":
            quotient = _in_two_words(f.quotient(long_x, long_y), first, is_signed)
            return quotient | _in_two_words(f.remainder(long_x, long_y), first + 2, is_signed)
        case "mulsi3":
            return {first: f.product(Word(first), Word(first + 1))}
        case "lmul" | "muldi3":
            return _in_two_words(f.product(long_x, long_y), first, is_signed)
        case "llsl" | "ashldi3":
            return _in_two_words(f.shifted_left(long_x, amount), first, is_signed)
        case "lasr" | "ashrdi3" | "llsr" | "lshrdi3":
            return _in_two_words(f.shifted_right(long_x, amount), first, is_signed)
    return None


def _of_soft_floats(name: str, first: int, is_signed: bool) -> _Results | None:
    takes_doubles = re.match(r"c?d(?!iv[sd]i|ivsf)|.*df(?:[sd]i|sf2|[23])$", name) and name != "extendsfdf2"
    if takes_doubles:
        floats = Bits(Word(first + 1), f.DOUBLE), Bits(Word(first + 3), f.DOUBLE)
    else:
        floats = Bits(Word(first), f.FLOAT), Bits(Word(first + 1), f.FLOAT)
    if found := re.fullmatch(r"[fd]2u?([il])z|fix(?:uns)?[sd]f([sd])i", name):
        converted = f.clipped(floats[0], 64 if _is_long(found) else 32, is_signed, OperationKind.CONVERSION)
        return _in_two_words(converted, first, is_signed)
    if found := re.fullmatch(r"u?([il])2[fd]|float(?:un)?([sd])i[sd]f", name):
        whole = f.register_pair(first, first + 1, is_signed) if _is_long(found) else bits(Word(first), 0, 32, is_signed)
        return _float_result(first, float, whole)
    if re.fullmatch(r"c?[fd]r?cmp\w+|(eq|ne|lt|le|gt|ge|unord)[sd]f2", name):
        return {first: Operation(OperationKind.COMPARISON, lambda x, y: int(x < y), floats)}
    if found := re.fullmatch(r"[fd]?(add|r?sub|mul|div)(?:[sd]f3)?", name):
        return _float_result(first, f.FLOAT_FUNCTIONS[found[1]], *floats)
    if name in ("f2d", "d2f", "extendsfdf2", "truncdfsf2"):
        return _float_result(first, float, floats[0])
    return None


def _of_libm(name: str, first: int, hard_float: bool) -> _Results | None:
    """A walk only needs to get from the result to the argument, so each function counts as giving that unchanged."""
    floats = S0 if hard_float else first
    if re.fullmatch(f"{_LIBM}f", name):
        argument = Bits(Word(floats), f.FLOAT)
    elif re.fullmatch(_LIBM, name):
        argument = Bits(Word(floats + 1), f.DOUBLE)
    else:
        return None
    if name.startswith(("lr", "llr")):  # lround, lrint and their like
        return _in_two_words(f.clipped(argument, 32, True, OperationKind.CONVERSION), first, is_signed=True)
    return _float_result(floats, float, argument)


def _is_long(found: re.Match[str]) -> bool:
    """Return whether a conversion's integer has 64 bits, which Arm's names mark by "l" and libgcc's by "d"."""
    return found[1] == "l" or found[2] == "d"


def _in_two_words(formula: Formula, low: int, is_signed: bool) -> _Results:
    return {low: formula, low + 1: bits(formula, 32, 32, is_signed)}


def _float_result(low: int, function: Callable[..., Any], *arguments: Formula) -> _Results:
    return dict.fromkeys((low, low + 1), Operation(OperationKind.FLOAT, function, arguments))
