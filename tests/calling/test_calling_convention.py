"""Generated signatures. The C side compares each argument with a literal, and returns a literal."""

import random

import numpy as np
import pytest

import harness

INTEGERS = [f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)]


class Writer:
    def __init__(self, seed, most_fields):
        self.random, self.most_fields = random.Random(seed), most_fields
        self.lines = ["#include <stdint.h>", "typedef enum { LOW = -3, HIGH = 100 } level;", "volatile int wrong;"]

    def value(self, depth=0, floats=None):
        """A C type, a Python value, its C initialiser, and a C test of `@`."""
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
        return kind, number, literal, f"@ == {literal}"

    def struct(self, depth, floats):
        declarations, values, literals, tests = [], {}, [], []
        for name in "abcde"[: self.random.randint(1, self.most_fields)]:
            kind, values[name], literal, test = self.value(depth + 1, floats)
            declared, shape = name, self.random.random()
            if shape < 0.15:
                declared, values[name], literal = f"{name}[2]", [values[name]] * 2, f"{{{literal}, {literal}}}"
                test = " && ".join(test.replace("@", f"@[{index}]") for index in (0, 1))
            elif shape < 0.35 and kind in INTEGERS:
                declared, values[name] = f"{name} : 5", self.random.randrange(32) - 16 * (kind[0] == "i")
                literal, test = str(values[name]), f"@ == {values[name]}"
            declarations.append(f"{kind} {declared};")
            literals.append(literal)
            tests.append(test.replace("@", f"@.{name}"))
        self.lines.append(f"struct s{len(self.lines)} {{ {' '.join(declarations)} }};")
        return f"struct s{len(self.lines) - 1}", values, f"{{{', '.join(literals)}}}", " && ".join(tests)

    def function(self, name, most_arguments):
        arguments = [self.value() for _ in range(self.random.randint(1, most_arguments))]
        kind, result, literal, _ = self.value()
        parameters = ", ".join(f"{argument[0]} p{i}" for i, argument in enumerate(arguments))
        tests = " && ".join(argument[3].replace("@", f"p{i}") for i, argument in enumerate(arguments))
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


OTHER_FLOAT_CONVENTION = """
#define BASE __attribute__((pcs("aapcs")))
typedef struct { float x, y; } point;
volatile int count;
__attribute__((noinline)) float half(float x) { return x / 2; }
%(pcs)s int takes(int p, float a, float b) { return p + 10 * a + 100 * b; }
%(pcs)s int takes_struct(point p) { return p.x + p.y; }
%(pcs)s float gives(int n) { return n + 0.5f; }
%(pcs)s float loads(const float *x) { return *x; }
%(pcs)s float passes_on(int n) { float y = half(n); count++; return y; }
BASE int no_floats(int n) { return n + 1; }
"""
FLOAT_CALLS = [
    ("takes", [1, 4, 7], 741),
    ("takes_struct", [{"x": 1, "y": 2}], 3),
    ("gives", [2], 2.5),
    ("loads", [[1.5]], 1.5),
    ("passes_on", [5], 2.5),
]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_another_float_convention_is_refused(compile_text, compiler, level):
    other, usual = (
        harness.Emulator(compile_text(OTHER_FLOAT_CONVENTION % {"pcs": pcs}, compiler=compiler, flags=[level]))
        for pcs in ("BASE", "")
    )
    assert other.call("no_floats", 1).value == 2
    for name, arguments, value in FLOAT_CALLS:
        assert usual.call(name, *arguments).value == value
        with pytest.raises(harness.HarnessError, match=f"{name} passes floats in core registers"):
            other.call(name, *arguments)


def test_a_float_with_no_prototype_is_refused(compile_text, compiler):
    source = """int old(a) float a; { return a; }
    int fine(a, b) short a; double b; { return a + b; }"""
    mcu = harness.Emulator(compile_text(source, compiler=compiler, flags=["-w"]))
    assert mcu.call("fine", -3, 5).value == 2
    with pytest.raises(harness.HarnessError, match="old has no prototype"):
        mcu.call("old", 1)


PACKED = """
struct %s stamp { long long ticks; };
int low(int a, struct stamp s) { return a + s.ticks; }
int high(int a, struct stamp s) { return a + (s.ticks >> 32); }
int stacked(int a, int b, int c, int d, int e, struct stamp s) { return e + (s.ticks >> 32); }
"""


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("source", [PACKED % "", PACKED % "__attribute__((packed))", "#pragma pack(4)" + PACKED % ""])
@pytest.mark.parametrize("has_source", [True, False])
def test_a_packed_struct_by_value(tmp_path, compiler, level, source, has_source):
    (tmp_path / "stamp.c").write_text(source)
    image = harness.build(tmp_path / "stamp.c", "cortex-m4", compiler=compiler, flags=[level])
    if not has_source:
        (tmp_path / "stamp.c").unlink()
    mcu, stamp = harness.Emulator(image), {"ticks": 20 << 32 | 300}
    assert (mcu.call("low", 1, stamp).value, mcu.call("high", 1, stamp).value) == (301, 21)
    if compiler or has_source or "packed" not in source:
        assert mcu.call("stacked", 0, 0, 0, 0, 1, stamp).value == 21
