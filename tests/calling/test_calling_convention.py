"""The calling conventions, on generated signatures. Each C function compares its arguments with literals."""

import random

import numpy as np
import pytest

import harness

INTEGERS = [f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)]


class Writer:
    """Writes C functions with random signatures. Each sets `wrong` unless it gets the values chosen for it."""

    def __init__(self, seed, most_fields):
        self.random = random.Random(seed)
        self.most_fields = most_fields
        self.lines = ["#include <stdint.h>", "typedef enum { LOW = -3, HIGH = 100 } level;", "volatile int wrong;"]

    def value(self, depth=0, floats=None):
        """Return a C type, a Python value, its C initialiser, and a C test of `@`.

        Tests are joined by `&`, as the branches of `&&` take the emulator longer to decode and show no more.
        """
        if depth < 2 and self.random.random() < 0.45 / (depth + 1):
            return self.struct(depth, floats or self.random.choice([None, None, "float", "double"]))
        kind = floats or self.random.choice([*INTEGERS, "float", "float", "double", "level"])
        if kind in INTEGERS:
            limits = np.iinfo(kind[:-2])
            number = self.random.randint(limits.min + 1, limits.max)
            literal = f"{number}{'ULL' if kind[0] == 'u' else 'LL'}"
        else:
            number = self.random.choice([-3, 100]) if kind == "level" else self.random.randint(-999, 999) / 8
            literal = str(number)
        return kind, number, literal, f"(@ == {literal})"

    def struct(self, depth, floats):
        declarations = []
        values = {}
        literals = []
        tests = []
        for name in "abcde"[: self.random.randint(1, self.most_fields)]:
            kind, values[name], literal, test = self.value(depth + 1, floats)
            declared = name
            shape = self.random.random()
            if shape < 0.15:
                declared = f"{name}[2]"
                values[name] = [values[name]] * 2
                literal = f"{{{literal}, {literal}}}"
                test = " & ".join(test.replace("@", f"@[{index}]") for index in (0, 1))
            elif shape < 0.35 and kind in INTEGERS:
                declared = f"{name} : 5"
                values[name] = self.random.randrange(32) - (16 if kind.startswith("int") else 0)
                literal = str(values[name])
                test = f"(@ == {literal})"
            declarations.append(f"{kind} {declared};")
            literals.append(literal)
            tests.append(test.replace("@", f"@.{name}"))
        self.lines.append(f"struct s{len(self.lines)} {{ {' '.join(declarations)} }};")
        return f"struct s{len(self.lines) - 1}", values, f"{{{', '.join(literals)}}}", " & ".join(tests)

    def function(self, name, most_arguments):
        """Write a function, and return its name, its arguments and its result."""
        arguments = [self.value() for _ in range(self.random.randint(1, most_arguments))]
        kind, result, literal, _ = self.value()
        parameters = ", ".join(f"{argument[0]} p{i}" for i, argument in enumerate(arguments))
        tests = " & ".join(argument[3].replace("@", f"p{i}") for i, argument in enumerate(arguments))
        self.lines.append(f"{kind} {name}({parameters}) {{ wrong = !({tests}); {kind} r = {literal}; return r; }}")
        return name, [argument[1] for argument in arguments], result


def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    return list(map(plain, value)) if isinstance(value, list | np.ndarray) else value


def check(mcu, name, arguments, result):
    mcu.write("wrong", 7)
    assert plain(mcu.call(name, *arguments).value) == result, name
    assert mcu.read("wrong") == 0, name


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
def test_generated_signatures(compile_text, compiler, core):
    check_generated(compile_text, compiler, core)


def test_generated_signatures_on_riscv(compile_text):
    check_generated(compile_text, None, "hazard3")


def test_only_a_64_bit_number_aligns_the_stack_of_riscv(compile_text):
    """Few generated signatures get past its eight registers."""
    source = """#define EIGHT int a, int b, int c, int d, int e, int f, int g, int h
    struct pair { int x, y; };
    int number(EIGHT, int odd, long long n) { return odd + 10 * n + 100 * (n >> 32); }
    int pair(EIGHT, int odd, struct pair p) { return odd + 10 * p.x + 100 * p.y; }"""
    mcu = harness.Emulator(compile_text(source, "hazard3"))
    assert mcu.call("number", *range(8), 1, 3 << 32 | 2).value == 321
    assert mcu.call("pair", *range(8), 1, {"x": 2, "y": 3}).value == 321


def check_generated(compile_text, compiler, core):
    writer = Writer(core, 5)
    cases = [writer.function(f"f{number}", 12) for number in range(120)]
    mcu = harness.Emulator(compile_text("\n".join(writer.lines), core, compiler=compiler))
    for case in cases:
        check(mcu, *case)


@pytest.mark.parametrize("target", ["mps2-an386@qemu", "microbit@virtual", "atmega128@simavr", "riscv-virt@qemu"])
def test_generated_signatures_on_a_board(compile_text, require, target):
    writer = Writer(require(target), 3)
    cases = [writer.function(f"f{number}", 3) for number in range(40)]
    writer.lines.append("struct q { float a, b, c, d; } four(float x) { wrong = 0; return (struct q){x, 2, 3, 4}; }")
    board, _, where = target.partition("@")
    passed = 0
    with harness.Board(compile_text("\n".join(writer.lines), board), where, board=board) as mcu:
        check(mcu, "four", [0.5], {"a": 0.5, "b": 2, "c": 3, "d": 4})
        for case in cases:
            try:
                check(mcu, *case)
                passed += 1
            except harness.HarnessError as error:
                if "at most" not in str(error):
                    raise
    assert passed >= 25
