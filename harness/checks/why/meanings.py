"""The formula of each instruction's results, and of the routines that compilers call in place of instructions.

Sources: the Armv7-M Architecture Reference Manual (DDI 0403E), A7.7; the RISC-V Instruction Set Manual, volume I; the
Run-time ABI for the Arm Architecture; and the GCC manual's list of libgcc's routines.
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

from harness.checks.why import formulas as f
from harness.checks.why.formulas import Bits, Carry, Formula, Loaded, Operation, OperationKind, Word, bits
from harness.isa.instruction import PC, S0, Instruction, RegisterOperand
from harness.isa.instruction_set import InstructionSet, place

_LIBM = "a?(?:sin|cos|tan)h?|atan2|exp2?|expm1|log(?:2|10|1p)?|pow|sqrt|cbrt|hypot|erfc?|fmod|fabs|fmin|fmax|ldexp"
_LIBM += "|scalbn|floor|ceil|trunc|l?l?round|l?l?rint|nearbyint"
# These are not followed inside. Their bit tricks wrap by design, and their paths depend on every bit of an argument.
ROUTINE = re.compile(rf"__aeabi_(?!mem|unwind|atexit)\w+|__[a-z]+[sdh][fi][234]?|__gnu_[fh]2\w+|(?:{_LIBM})f?")

_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "nmul": lambda x, y: -x * y,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": math.sqrt,
    "maxnm": max,
    "minnm": min,
}


def results_of(instruction: Instruction) -> dict[int, Formula]:
    """The formula of each register that an instruction writes, by its place."""
    places = list(map(place, instruction.results))
    if access := instruction.access:
        is_signed = instruction.name in ("ldrsb", "ldrsh") or instruction.variant in ("lb", "lh")
        found: dict[int, Formula] = {target: Loaded(4 * number, 4) for number, target in enumerate(places)}
        if access.nbytes < 4 and places:
            found[places[0]] = bits(Loaded(0, access.nbytes), 0, 8 * access.nbytes, is_signed)
        return found | ({place(access.base): f.total(Word(place(access.base)), access.step)} if access.step else {})
    if instruction.is_branch:
        return dict.fromkeys(places, instruction.end)
    if not places:
        return {}
    if instruction.name == "vmov" and len(instruction.sources) == len(places):
        return dict(zip(places, map(Word, instruction.sources), strict=True))
    operands = _operands(instruction)
    formula = _of_floats(instruction) if instruction.is_float else _of_integers(instruction, operands, places)
    if formula is None:
        formula = Operation(OperationKind.OTHER, lambda *values: sum(values), tuple(operands))
    if len(places) == 2 and not instruction.is_float:
        return {places[0]: formula, places[1]: bits(formula, 32, 32, instruction.name[0] == "s")}
    return dict.fromkeys(places, formula)


def compared_by(instruction: Instruction) -> tuple[Formula, Formula] | None:
    """The two numbers whose comparison sets the flags, or decides a RISC-V branch."""
    name, operands = instruction.name, _operands(instruction)
    if name.startswith("vcmp"):
        first, *second = _float_arguments(instruction)
        return first, (*second, 0)[0]
    if name in ("cmp", "sub", "sbc", "cb") and len(operands) == 2:
        return operands[0], operands[1]
    if name == "cmn":
        return operands[0], -operands[1] if isinstance(operands[1], int) else f.difference(0, operands[1])
    if name in ("tst", "teq"):
        return f.masked(*operands) if name == "tst" else f.either(*operands), 0
    if name in ("cbz", "cbnz"):
        return operands[0], 0
    return next(((formula, 0) for formula in results_of(instruction).values()), None)


def address_of(instruction: Instruction) -> Formula:
    """Without its constant part."""
    access = instruction.access or instruction.table
    assert access is not None
    return f.total(*(Word(place(register)) for register in sorted(access.address_registers - {PC})))


def results_of_routine(name: str, isa: InstructionSet, hard_float: bool) -> dict[int, Formula]:
    """As `results_of`, for a call of a ROUTINE or of a stub."""
    first = isa.arguments[0]
    a, b, c, d = range(first, first + 4)
    name = name.removeprefix("__aeabi_").removeprefix("__")
    is_signed = not re.match(r"u|fixuns|floatun|lshr|llsr|[fd]2u", name)
    x, y = bits(Word(a), 0, 32, is_signed), bits(Word(b), 0, 32, is_signed)
    long_x, long_y = f.pair(a, b, is_signed), f.pair(c, d, is_signed)
    takes_doubles = bool(re.match(r"c?d(?!iv[sd]i|ivsf)|.*df(?:[sd]i|sf2|[23])$", name)) and name != "extendsfdf2"
    floats = (Bits(Word(b), f.DOUBLE), Bits(Word(d), f.DOUBLE))
    floats = floats if takes_doubles else (Bits(Word(a), f.FLOAT), Bits(Word(b), f.FLOAT))

    def split(formula: Formula, low: int = a) -> dict[int, Formula]:
        return {low: formula, low + 1: bits(formula, 32, 32, is_signed)}

    def real(function: Callable[..., Any], *arguments: Formula) -> dict[int, Formula]:
        return dict.fromkeys((a, b), Operation(OperationKind.FLOAT, function, arguments))

    if re.fullmatch("u?idiv(mod)?|u?divsi3", name):
        return {a: f.quotient(x, y), b: f.remainder(x, y)}
    if re.fullmatch("u?modsi3", name):
        return {a: f.remainder(x, y)}
    if re.fullmatch("u?ldivmod|u?divdi3", name):
        return split(f.quotient(long_x, long_y)) | split(f.remainder(long_x, long_y), c)
    if name == "mulsi3":
        return {a: f.product(Word(a), Word(b))}
    if name in ("lmul", "muldi3"):
        return split(f.product(long_x, long_y))
    if name in ("llsl", "ashldi3", "lasr", "ashrdi3", "llsr", "lshrdi3"):
        return split((f.shifted if name in ("llsl", "ashldi3") else f.lowered)(long_x, bits(Word(c), 0, 6, False)))
    if found := re.fullmatch(r"[fd]2u?([il])z|fix(?:uns)?[sd]f([sd])i", name):
        return split(
            f.clipped(floats[0], 64 if {"l", "d"} & set(found.groups()) else 32, is_signed, OperationKind.CONVERSION)
        )
    if found := re.fullmatch(r"u?([il])2[fd]|float(?:un)?([sd])i[sd]f", name):
        return real(float, long_x if {"l", "d"} & set(found.groups()) else x)
    if re.fullmatch(r"c?[fd]r?cmp\w+|(eq|ne|lt|le|gt|ge|unord)[sd]f2", name):
        return {a: Operation(OperationKind.COMPARISON, lambda x, y: int(x < y), floats)}
    if found := re.fullmatch(r"[fd]?(add|r?sub|mul|div)(?:[sd]f3)?", name):
        return real(_FLOAT_FUNCTIONS[found[1]], *floats)
    if re.fullmatch(r"f2d|d2f|extendsfdf2|truncdfsf2", name):
        return real(float, floats[0])
    if re.fullmatch(f"(?:{_LIBM})f?", name):
        single = Bits(Word(S0 if hard_float else a), f.FLOAT)
        argument = single if re.fullmatch(f"(?:{_LIBM})f", name) else Bits(Word(b), f.DOUBLE)
        if re.match("l+r", name):
            return split(f.clipped(argument, 32, True, OperationKind.CONVERSION))
        return dict.fromkeys((S0, S0 + 1) if hard_float else (a, b), Operation(OperationKind.FLOAT, float, (argument,)))
    return dict.fromkeys((a, b), Operation(OperationKind.OTHER, operator.add, (Word(a), Word(b))))


def _operands(instruction: Instruction) -> list[Formula]:
    """The numbers that it reads, in order, each with its shift."""
    immediate = instruction.immediate
    if not instruction.operands:  # RISC-V, where the register x0 is zero
        words: list[Formula] = [Word(place(source)) if place(source) else 0 for source in instruction.sources]
        return words + ([] if immediate is None or instruction.is_branch else [immediate])
    sources = instruction.sources
    given = instruction.operands[len(instruction.results) :]
    if len(sources) > sum(
        isinstance(operand, RegisterOperand) for operand in given
    ):  # the result is the first source too
        given = instruction.operands
    return [f.SIGNED.read(operand) if isinstance(operand, int) else _shifted(operand) for operand in given]


def _shifted(register: RegisterOperand) -> Formula:
    return 0 if register.number == PC else _shift(register.shift, Word(register.number), register.amount)


def _shift(name: str, value: Formula, amount: Formula) -> Formula:
    if amount == 0:
        return value
    if name == "lsl":
        return f.shifted(value, amount)
    if not isinstance(amount, int):
        return f.lowered(bits(value, 0, 32, name == "asr"), amount)
    low = min(amount, 31)
    lower = bits(value, low, 32 - low, name == "asr")
    return f.either(lower, f.shifted(value, 32 - low)) if name == "ror" else lower


def _sum(x: Formula, y: Formula) -> Formula:
    """RISC-V writes a move and the subtraction of a constant as sums."""
    if x == 0 or y == 0:
        return y if x == 0 else x
    return f.difference(x, -y) if isinstance(y, int) and y < 0 else f.total(x, y)


def _half(word: Formula, which: str) -> Formula:
    return bits(word, 16 * (which == "t"), 16, True)


def _packed(lanes: list[Formula]) -> Formula:
    width = 32 // len(lanes)
    word: Formula = bits(lanes[0], 0, width, False)
    for number, lane in enumerate(lanes[1:], 1):
        word = f.either(word, f.shifted(bits(lane, 0, width, False), number * width))
    return word


def _of_integers(instruction: Instruction, operands: list[Any], places: list[int]) -> Formula | None:
    name, count = instruction.name, len(operands)
    x, y, z = [*operands, 0, 0, 0][:3]
    is_riscv = not instruction.operands
    match name:
        case "mov" | "adr":
            return operands[-1]  # type: ignore[no-any-return]
        case "movt":
            return 0
        case "add":
            return _sum(x, y)
        case "sub" | "rsb":
            return f.difference(x, y) if name == "sub" else f.difference(y, x)
        case "adc":
            return f.total(x, y, Carry())
        case "sbc":
            return f.total(f.difference(x, y), Carry())
        case "mul" | "mla" | "mls":
            return f.product(x, y) if count == 2 else (f.total if name == "mla" else f.difference)(z, f.product(x, y))
        case "lsl" | "lsr" | "asr" | "ror":
            return _shift(name, x, y if isinstance(y, int) else bits(y, 0, 5 if is_riscv else 8, False))
        case "and" | "bic":
            return f.masked(x, y if name == "and" else f.inverted(y))
        case "orr" | "or" | "orn":
            return f.either(x, f.inverted(y) if name == "orn" else y)
        case "eor" | "xor":
            return Operation(OperationKind.BITWISE, operator.xor, (x, y))
        case "mvn":
            return f.inverted(x)
        case "slt" | "sltu":
            compared = bits(x, 0, 32, name == "slt"), bits(y, 0, 32, name == "slt")
            return Operation(OperationKind.COMPARISON, lambda x, y: (x < y) * 1, compared)
        case "sdiv" | "udiv" | "div" | "divu" | "rem" | "remu":
            divide = f.remainder if name.startswith("rem") else f.quotient
            return divide(bits(x, 0, 32, "u" not in name), bits(y, 0, 32, "u" not in name))
        case "mulh" | "mulhu" | "mulhsu":
            whole = f.product(bits(x, 0, 32, name != "mulhu"), bits(y, 0, 32, name == "mulh"))
            return bits(whole, 32, 32, name != "mulhu")
        case "smull" | "umull" | "smlal" | "umlal":
            whole = f.product(bits(x, 0, 32, name[0] == "s"), bits(y, 0, 32, name[0] == "s"))
            return f.total(f.pair(places[0], places[1], name[0] == "s"), whole) if "la" in name else whole
        case "sbfx" | "ubfx":
            return bits(x, y, z, name == "sbfx")
        case "bfi":
            return f.either(f.masked(Word(places[0]), ~((1 << z) - 1 << y)), f.shifted(bits(x, 0, z, False), y))
        case "bfc":
            return f.masked(Word(places[0]), ~((1 << y) - 1 << x))
        case "ssat" | "usat":
            return f.clipped(Bits(y, f.SIGNED), x, name == "ssat")
    if found := re.fullmatch("([su])xt(a?)([bh])", name):
        extended = bits(operands[-1], 0, 8 if found[3] == "b" else 16, found[1] == "s")
        return f.total(x, extended) if found[2] else extended
    return _of_dsp(name, operands, places)


def _of_dsp(name: str, operands: list[Any], places: list[int]) -> Formula | None:
    x, y, z = [*operands, 0, 0, 0][:3]
    signed_x, signed_y = Bits(x, f.SIGNED), Bits(y, f.SIGNED)
    term: Formula
    if found := re.fullmatch("q(d?)(add|sub)", name):
        term = f.clipped(f.product(signed_y, 2), 32, True) if found[1] else signed_y
        return f.clipped((f.total if found[2] == "add" else f.difference)(signed_x, term), 32, True)
    if found := re.fullmatch("(s|q|sh|u|uq|uh)(add|sub)(8|16)", name):
        width, is_signed = int(found[3]), name[0] != "u"
        combine = f.total if found[2] == "add" else f.difference
        lanes = [combine(bits(x, n, width, is_signed), bits(y, n, width, is_signed)) for n in range(0, 32, width)]
        if found[1].endswith("q"):
            return _packed([f.clipped(lane, width, is_signed) for lane in lanes])
        return _packed([f.lowered(lane, 1) if found[1].endswith("h") else lane for lane in lanes])
    if found := re.fullmatch("([su])sat16", name):
        return _packed([f.clipped(_half(y, which), x, found[1] == "s") for which in "bt"])
    if found := re.fullmatch("([su])xt(a?)b16", name):
        extended = [bits(operands[-1], low, 8, found[1] == "s") for low in (0, 16)]
        return _packed(
            [f.total(_half(x, which), e) if found[2] else e for which, e in zip("bt", extended, strict=True)]
        )
    if name in ("pkhbt", "pkhtb"):
        bottom, top = (x, y) if name == "pkhbt" else (y, x)
        return f.either(bits(bottom, 0, 16, False), f.masked(top, 0xFFFF_0000))
    if found := re.fullmatch("smm(ul|la|ls)r?", name):
        upper = bits(f.product(signed_x, signed_y), 32, 32, True)
        return upper if found[1] == "ul" else (f.total if found[1] == "la" else f.difference)(z, upper)
    if found := re.fullmatch("sm(?:ul|lal?)([btw])([bt])", name):
        term = f.product(signed_x if found[1] == "w" else _half(x, found[1]), _half(y, found[2]))
        term = f.lowered(term, 16) if found[1] == "w" else term
    elif found := re.fullmatch("sm[ul]([as])l?d(x?)", name):
        products = [f.product(_half(x, a), _half(y, b)) for a, b in zip("bt", "tb" if found[2] else "bt", strict=True)]
        term = (f.total if found[1] == "a" else f.difference)(*products)
    else:
        return None
    if len(places) == 2:
        return f.total(f.pair(places[0], places[1], True), term)
    return term if len(operands) == 2 else f.total(z, term)


def _float_arguments(instruction: Instruction) -> list[Formula]:
    if instruction.variant.endswith("f64"):
        return [Bits(Word(upper), f.DOUBLE) for upper in instruction.sources[1::2]]
    return [Bits(Word(source), f.FLOAT) for source in instruction.sources]


def _of_floats(instruction: Instruction) -> Formula | None:
    name, arguments = instruction.name[1:], _float_arguments(instruction)
    if not arguments:
        return 0
    if name.startswith("cvt"):
        to, source = instruction.variant.split(".")
        scale = 2.0 ** (instruction.immediate or 0)
        if to[0] != "f":
            value = Operation(OperationKind.FLOAT, lambda x: x * scale, (arguments[0],))
            return f.clipped(value, int(to[1:]), to[0] == "s", OperationKind.CONVERSION)
        if source[0] != "f":
            whole = bits(Word(instruction.sources[0]), 0, int(source[1:]), source[0] == "s")
            return Operation(OperationKind.FLOAT, lambda x: x / scale, (whole,))
    if found := re.fullmatch("f?n?ml?([as])", name):
        sign = 1 if found[1] == "a" else -1
        addend = Bits(Word(instruction.results[-1]), f.DOUBLE if len(instruction.results) == 2 else f.FLOAT)
        return Operation(OperationKind.FLOAT, lambda a, x, y: a + sign * x * y, (addend, *arguments))
    return Operation(OperationKind.FLOAT, _FLOAT_FUNCTIONS.get(name, lambda *values: sum(values)), tuple(arguments))
