"""The formulas of what each instruction computes.

Sources: the Armv7-M Architecture Reference Manual (DDI 0403E), A7.7, and the RISC-V Instruction Set Manual, volume I.
"""

import operator
import re
from typing import Any

from harness.checks.why import formulas as f
from harness.checks.why.formulas import Bits, Carry, Formula, Loaded, Operation, OperationKind, Word, bits
from harness.isa.instruction import PC, Access, Instruction, RegisterOperand
from harness.isa.instruction_set import place


def results_of(instruction: Instruction) -> dict[int, Formula]:
    """Return the formula of each register that an instruction writes, by its place."""
    places = list(map(place, instruction.results))
    if instruction.access:
        return _of_access(instruction, instruction.access, places)
    if instruction.is_branch:
        return dict.fromkeys(places, instruction.end)
    if not places:
        return {}
    if instruction.name == "vmov" and len(instruction.sources) == len(places):
        return dict(zip(places, map(Word, instruction.sources), strict=True))
    operands = _operands(instruction)
    formula = _of_floats(instruction) if instruction.is_float else _of_integers(instruction, operands, places)
    if formula is None:  # the sum only makes the result depend on every operand
        formula = Operation(OperationKind.OTHER, lambda *values: sum(values), tuple(operands))
    if len(places) == 2 and not instruction.is_float:
        return {places[0]: formula, places[1]: bits(formula, 32, 32, instruction.name[0] == "s")}
    return dict.fromkeys(places, formula)


def compared_by(instruction: Instruction) -> tuple[Formula, Formula] | None:
    """Return the two numbers whose comparison sets the flags, or decides a RISC-V branch."""
    name = instruction.name
    operands = _operands(instruction)
    if name.startswith("vcmp"):
        floats = _float_arguments(instruction)
        return floats[0], floats[1] if len(floats) > 1 else 0
    if name in ("cmp", "sub", "sbc", "cb") and len(operands) == 2:
        return operands[0], operands[1]
    if name == "cmn":
        negated = -operands[1] if isinstance(operands[1], int) else f.difference(0, operands[1])
        return operands[0], negated
    if name == "tst":
        return f.masked(*operands), 0
    if name == "teq":
        return f.bitwise_or(*operands), 0
    if name in ("cbz", "cbnz"):
        return operands[0], 0
    return next(((formula, 0) for formula in results_of(instruction).values()), None)


def address_of(instruction: Instruction) -> Formula:
    """Return the formula of the address that an instruction reaches, without its constant part."""
    access = instruction.access or instruction.table
    assert access is not None
    return f.total(*(Word(place(register)) for register in sorted(access.address_registers - {PC})))


def _of_access(instruction: Instruction, access: Access, places: list[int]) -> dict[int, Formula]:
    results: dict[int, Formula] = {target: Loaded(4 * number, 4) for number, target in enumerate(places)}
    if access.nbytes < 4 and places:
        is_signed = instruction.name in ("ldrsb", "ldrsh") or instruction.variant in ("lb", "lh")
        results[places[0]] = bits(Loaded(0, access.nbytes), 0, 8 * access.nbytes, is_signed)
    if access.step:
        base = place(access.base)
        results[base] = f.total(Word(base), access.step)
    return results


def _operands(instruction: Instruction) -> list[Formula]:
    """Return the numbers that an instruction reads, in order, each with its shift."""
    immediate = instruction.immediate
    if not instruction.operands:  # RISC-V, where the register x0 is zero
        words: list[Formula] = [Word(place(source)) if place(source) else 0 for source in instruction.sources]
        if immediate is not None and not instruction.is_branch:
            words.append(immediate)
        return words
    given = instruction.operands[len(instruction.results) :]
    registers = sum(isinstance(operand, RegisterOperand) for operand in given)
    if len(instruction.sources) > registers:  # the result is the first source too
        given = instruction.operands
    return [f.SIGNED.read(operand) if isinstance(operand, int) else _shifted(operand) for operand in given]


def _shifted(register: RegisterOperand) -> Formula:
    return 0 if register.number == PC else _shift(register.shift, Word(register.number), register.amount)


def _shift(name: str, value: Formula, amount: Formula) -> Formula:
    if amount == 0:
        return value
    if name == "lsl":
        return f.shifted_left(value, amount)
    if not isinstance(amount, int):
        return f.shifted_right(bits(value, 0, 32, name == "asr"), amount)
    low = min(amount, 31)
    lower = bits(value, low, 32 - low, name == "asr")
    return f.bitwise_or(lower, f.shifted_left(value, 32 - low)) if name == "ror" else lower


def _sum(x: Formula, y: Formula) -> Formula:
    """RISC-V writes a move and the subtraction of a constant as sums."""
    if x == 0 or y == 0:
        return y if x == 0 else x
    return f.difference(x, -y) if isinstance(y, int) and y < 0 else f.total(x, y)


def _cleared(word: Formula, low: int, count: int) -> Formula:
    return f.masked(word, ~(((1 << count) - 1) << low))


def _combined(is_sum: bool, first: Formula, second: Formula) -> Formula:
    return f.total(first, second) if is_sum else f.difference(first, second)


def _half(word: Formula, which: str) -> Formula:
    """Return the signed bottom ("b") or top ("t") half of a word."""
    return bits(word, 16 if which == "t" else 0, 16, True)


def _packed(lanes: list[Formula]) -> Formula:
    """Return the word that holds these lanes side by side, the first in its lowest bits."""
    width = 32 // len(lanes)
    word: Formula = bits(lanes[0], 0, width, False)
    for number, lane in enumerate(lanes[1:], 1):
        word = f.bitwise_or(word, f.shifted_left(bits(lane, 0, width, False), number * width))
    return word


def _of_integers(instruction: Instruction, operands: list[Any], places: list[int]) -> Formula | None:
    name = instruction.name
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
        case "mul":
            return f.product(x, y)
        case "mla":
            return f.total(z, f.product(x, y))
        case "mls":
            return f.difference(z, f.product(x, y))
        case "lsl" | "lsr" | "asr" | "ror":
            amount_bits = 5 if is_riscv else 8  # that count, of an amount in a register
            return _shift(name, x, y if isinstance(y, int) else bits(y, 0, amount_bits, False))
        case "and" | "bic":
            return f.masked(x, y if name == "and" else f.inverted(y))
        case "orr" | "or" | "orn":
            return f.bitwise_or(x, f.inverted(y) if name == "orn" else y)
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
            return f.total(f.register_pair(places[0], places[1], name[0] == "s"), whole) if "la" in name else whole
        case "sbfx" | "ubfx":
            return bits(x, y, z, name == "sbfx")
        case "bfi":
            return f.bitwise_or(_cleared(Word(places[0]), y, z), f.shifted_left(bits(x, 0, z, False), y))
        case "bfc":
            return _cleared(Word(places[0]), x, y)
        case "ssat" | "usat":
            return f.clipped(Bits(y, f.SIGNED), x, name == "ssat")
    if found := re.fullmatch("([su])xt(a?)([bh])", name):
        extended = bits(operands[-1], 0, 8 if found[3] == "b" else 16, found[1] == "s")
        return f.total(x, extended) if found[2] else extended
    return _of_dsp(name, operands, places)


def _of_dsp(name: str, operands: list[Any], places: list[int]) -> Formula | None:
    x, y = [*operands, 0, 0][:2]
    signed_x = Bits(x, f.SIGNED)
    signed_y = Bits(y, f.SIGNED)
    term: Formula
    if found := re.fullmatch("q(d?)(add|sub)", name):
        term = f.clipped(f.product(signed_y, 2), 32, True) if found[1] else signed_y
        return f.clipped(_combined(found[2] == "add", signed_x, term), 32, True)
    if found := re.fullmatch("(s|q|sh|u|uq|uh)(add|sub)(8|16)", name):
        width = int(found[3])
        is_signed = name[0] != "u"
        lanes = [
            _combined(found[2] == "add", bits(x, low, width, is_signed), bits(y, low, width, is_signed))
            for low in range(0, 32, width)
        ]
        if found[1].endswith("q"):
            return _packed([f.clipped(lane, width, is_signed) for lane in lanes])
        return _packed([f.shifted_right(lane, 1) if found[1].endswith("h") else lane for lane in lanes])
    if found := re.fullmatch("([su])sat16", name):
        return _packed([f.clipped(_half(y, which), x, found[1] == "s") for which in "bt"])
    if found := re.fullmatch("([su])xt(a?)b16", name):
        extended = [bits(operands[-1], low, 8, found[1] == "s") for low in (0, 16)]
        if found[2]:
            return _packed([f.total(_half(x, "b"), extended[0]), f.total(_half(x, "t"), extended[1])])
        return _packed([*extended])
    if name in ("pkhbt", "pkhtb"):
        bottom, top = (x, y) if name == "pkhbt" else (y, x)
        return f.bitwise_or(bits(bottom, 0, 16, False), f.masked(top, 0xFFFF_0000))
    return _of_dsp_products(name, operands, places)


def _of_dsp_products(name: str, operands: list[Any], places: list[int]) -> Formula | None:
    x, y, z = [*operands, 0, 0, 0][:3]
    signed_x = Bits(x, f.SIGNED)
    term: Formula
    if found := re.fullmatch("smm(ul|la|ls)r?", name):
        upper = bits(f.product(signed_x, Bits(y, f.SIGNED)), 32, 32, True)
        return upper if found[1] == "ul" else _combined(found[1] == "la", z, upper)
    if found := re.fullmatch("sm(?:ul|lal?)w([bt])", name):
        term = f.shifted_right(f.product(signed_x, _half(y, found[1])), 16)
    elif found := re.fullmatch("sm(?:ul|lal?)([bt])([bt])", name):
        term = f.product(_half(x, found[1]), _half(y, found[2]))
    elif found := re.fullmatch("sm[ul]([as])l?d(x?)", name):
        halves = "tb" if found[2] else "bt"  # of y, which an "x" exchanges
        bottom = f.product(_half(x, "b"), _half(y, halves[0]))
        top = f.product(_half(x, "t"), _half(y, halves[1]))
        term = _combined(found[1] == "a", bottom, top)
    else:
        return None
    if len(places) == 2:
        return f.total(f.register_pair(places[0], places[1], True), term)
    return term if len(operands) == 2 else f.total(z, term)


def _float_arguments(instruction: Instruction) -> list[Formula]:
    if instruction.variant.endswith("f64"):
        return [Bits(Word(upper), f.DOUBLE) for upper in instruction.sources[1::2]]
    return [Bits(Word(source), f.FLOAT) for source in instruction.sources]


def _of_floats(instruction: Instruction) -> Formula | None:
    name = instruction.name.removeprefix("v")
    arguments = _float_arguments(instruction)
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
    function = f.FLOAT_FUNCTIONS.get(name, lambda *values: sum(values))
    return Operation(OperationKind.FLOAT, function, tuple(arguments))
