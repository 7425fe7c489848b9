"""A failure names the line of source that causes it, or says that it cannot."""

import re
import subprocess
import sys

import numpy as np
import pytest
from planted.mistakes import BLAMELESS, MISTAKES, SOURCE, Rating, explanation, rate, why_of

import harness
from harness import Input, Output
from harness.checks.why import tracer

BUILDS = [("gcc", "-O0", "cortex-m0plus"), ("gcc", "-O2", "cortex-m4"), ("clang", "-Os", "hazard3")]


@pytest.fixture(scope="module")
def mistakes(gcc):
    with harness.Emulator(harness.build(SOURCE, "cortex-m4", compiler=gcc)) as mcu:
        yield mcu


@pytest.fixture
def load(compile_text, gcc):
    def emulator(text, core="cortex-m4", **options):
        return harness.Emulator(compile_text(f"#include <stdint.h>{text}", core, **{"compiler": gcc, **options}))

    return emulator


def why(model, reference, **options):
    with pytest.raises(harness.CheckFailed) as caught:
        harness.assert_agrees(model, reference, seed=1, **options)
    return why_of(caught.value)


@pytest.mark.parametrize("build", BUILDS, ids=" ".join)
def test_the_right_line_is_named(build, gcc):
    compiler, level, core = build
    elf = harness.build(SOURCE, core, flags=[level], compiler=gcc if compiler == "gcc" else None)
    with harness.Emulator(elf, core=core) as mcu:
        whys = {name: text for name in MISTAKES | BLAMELESS if (text := explanation(mcu, name))}
    assert len(whys) >= 34
    assert {name: text for name, text in whys.items() if rate(name, text) is not Rating.RIGHT} == {}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense_wide", r"sum \+= x\[i\] \* WEIGHTS.* 2,147,4\d\d,\d+ does not fit 32 signed bits of sum, on pass 16 "),
        ("requantize", r"in round_shift: .* on pass 3 of the loop.* inlined in requantize at mistakes\.c:\d+"),
        ("two_layers", r"in dot: .* called from two_layers at mistakes\.c:\d+"),
        ("peak_level", r"2,147,483,648 does not fit .*; input\[1\] = -2147483647 still passes"),
        ("fir_q15", r"32,768 does not fit 16 signed bits"),
        ("above_dark", r"-1 is below zero.* 32 unsigned bits of light"),
        ("plain_char", r"-1 is read as 255"),
        ("early_clamp", r"probably here: 32,76\d saturates at 32,767"),
        ("to_q16", r"the float 2\.147\d+e\+09 is out of the integer's range"),
        ("scaled_norm", r"too large for a float"),
        ("segments", r"probably here: .* branch goes another way for 5,000 than for 4,999"),
        ("curve", r"gets 320 in place of 2,400"),
        ("truncating", r"^rounding, and no jump: the error only creeps past the tolerance"),
        ("wrong_gain", r"^no jump: .* a wrong scale"),
    ],
)
def test_each_kind_of_cause_is_told(mistakes, name, expected):
    assert re.search(expected, explanation(mistakes, name))


def test_a_shrunk_input_is_explained_by_its_neighbour(mistakes):
    assert re.search(r"; input\[\d\] = -?\d+ still passes", explanation(mistakes, "millivolts", search=True))


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "hazard3"])
def test_wraps_that_do_no_harm_are_not_blamed(load, core):
    """At the failing input a hash wraps, a signed sum passes zero, and so do both halves of a 64-bit one."""
    source = """
        volatile uint32_t hash;
        int32_t predict(int32_t x) {
            hash = (uint32_t)x * 2654435761u + 0x80000000u;
            volatile int64_t wide = (int64_t)x * 3 - 300;
            int32_t level = (int32_t)(wide >> 1) + 32768;
            volatile int16_t narrow = level;
            return narrow;
        }"""
    with load(source, core, compiler=None) as mcu:
        model = mcu.model("predict", Input(np.int32, min_value=0, max_value=200))
        assert re.match(r"main\.c:7 .* 32,768 does not fit 16", why(model, lambda x: x * 1.5 + 32618, atol=1))


def test_an_unsigned_sum_that_is_taken_for_signed_names_both_lines(load):
    source = "\nint32_t predict(uint32_t x) {\n volatile uint32_t sum = x + 9;\n return (int32_t)sum >> 1;\n}"
    with load(source) as mcu:
        text = why(mcu.model("predict", Input(np.uint32, max_value=2**31 - 1)), lambda x: (x + 9.0) / 2, atol=1)
    assert re.match(r"main\.c:3 .* does not fit 32 signed bits; .* it is taken for signed at main\.c:4", text)


def test_a_case_that_the_firmware_lacks_has_no_line(load):
    with load("\nint32_t predict(int16_t x) { return x * 2; }") as mcu:
        text = why(mcu.model("predict", Input(np.int16)), lambda x: np.where(x > 999, 0, x * 2.0))
    assert text.startswith("cannot tell: the reference goes from 1,998 to 0 and the firmware does not follow")


def test_nothing_is_named_if_no_input_passes(load):
    with load("\nint32_t predict(int16_t x) { return x * 2; }") as mcu:
        assert why(mcu.model("predict", Input(np.int16)), lambda x: x * 2.0 + 9).startswith("cannot tell: no input")


def test_a_reference_that_knows_only_its_own_rows_does_not_hide_the_failure(mistakes):
    model = mistakes.model("midpoint", Input(np.int32, 2))
    known = {2_000_000_000: 2e9}
    text = why(model, lambda x: np.array([known[row[0]] for row in x]), inputs=[[2_000_000_000] * 2])
    assert text == "cannot tell: the reference gives no answer for inputs near this one"


def test_with_an_array_as_the_reference_the_passing_rows_are_compared(mistakes):
    rows = np.array([[5, 9], [-700, 40], [2_000_000_000, 1_900_000_000], [10**9, 10**9]], np.int32)
    text = why(mistakes.model("midpoint", Input(np.int32, 2)), rows.mean(1), inputs=rows)
    assert re.search(r"int32_t both = .* probably here: 3,900,000,000 does not fit .* none of 3 passing rows", text)


def test_the_neighbour_meets_the_precondition(mistakes):
    seen = []

    def reference(x):
        seen.extend(x[:, 0].tolist())
        return x.mean(1)

    model = mistakes.model("midpoint", Input(np.int32, 2))
    text = why(model, reference, atol=1, inputs=[[2_000_000_000] * 2], where=lambda x: x[:, 0] % 8 == 0)
    assert "in midpoint: int32_t both" in text
    assert not any(value % 8 for value in seen)


def test_a_jump_is_found_behind_rounding_that_fails_first(load):
    source = "\nint32_t predict(int32_t x) {\n int32_t scaled = (x >> 3) * 24000;\n return scaled >> 10;\n}"
    with load(source) as mcu:
        text = why(
            mcu.model("predict", Input(np.int32, min_value=0, max_value=2**20)), lambda x: x * 3000.0 / 1024, atol=9
        )
    assert re.match(r"main\.c:3 .* does not fit 32 signed bits.* the worst input seen", text)


def test_a_sum_that_creeps_through_a_stream(load):
    source = "\nstatic int16_t total;\nint32_t step(uint8_t x) {\n total += x;\n return total / 4;\n}"
    with load(source) as mcu:
        model = mcu.model("step", Input(np.uint8))
        text = why(model, lambda x: np.cumsum(x) / 4, atol=1, stream=True, inputs=np.full(200, 250, np.uint8))
    assert re.match(r"main\.c:4 .* 32,768 does not fit 16 signed bits", text)


def test_a_field_of_a_struct_and_a_64_bit_result(load):
    source = """
        typedef struct { uint8_t kind; int16_t levels[2]; } result;
        void split(int16_t x, result *out) {
            out->kind = 1;
            out->levels[0] = x / 2;
            out->levels[1] = x * 2;
        }
        int64_t widened(int32_t x) {
            int32_t square = x * 5;
            return square;
        }"""
    with load(source) as mcu:
        model = mcu.model("split", Input(np.int16), Output(dict))
        assert why(model, lambda x: (x * 0.0 + 1, x[:, None] * [0.5, 2]), atol=1).startswith("main.c:6 ")
        assert why(mcu.model("widened", Input(np.int32)), lambda x: x * 5.0).startswith("main.c:9 ")


def test_dsp_instructions(load):
    source = r"""
        int32_t dual(const int16_t *x) {
            int32_t sum = 0;
            for (int i = 0; i < 3; i++)
                __asm("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(x[2 * i] & 0xFFFF | x[2*i + 1] << 16), "r"(0x40004000));
            return sum >> 8;
        }
        static inline int32_t doubled(int32_t x) { __asm("qadd %0, %0, %0" : "+r"(x)); return x; }
        int32_t held(int32_t x) {
            return doubled(x) >> 4;
        }"""
    with load(source) as mcu:
        text = why(mcu.model("dual", Input(np.int16, 6)), lambda x: x.sum(1) * 64.0, inputs=[[30_000] * 6])
        assert re.match(r"main\.c:5 .* does not fit 32 signed bits", text)
        text = why(mcu.model("held", Input(np.int32)), lambda x: x / 8, atol=1)
        assert re.match(r"main\.c:10 in held: .* saturates at -?2,147,483,64", text)


def test_without_debug_information_it_gives_the_function_and_the_address(load):
    with load("\nint32_t predict(int32_t x) { return x * 5 >> 1; }", flags=["-g0"]) as mcu:
        text = why(mcu.model("predict", Input(np.int32), returns=np.int32), lambda x: x * 2.5, atol=1)
    assert re.match(r"0x\w+ \(build with -g for its line\) in predict .* does not fit 32 signed", text)


def test_a_row_that_is_too_long_to_trace(mistakes, monkeypatch):
    monkeypatch.setattr(tracer, "MOST_INSTRUCTIONS", 100)
    assert re.match(r"cannot tell: it runs \d+ instructions, and at most 100", explanation(mistakes, "dense_wide"))


def test_explaining_counts_for_nothing(mistakes):
    before = mistakes.tally("midpoint").inputs_tried
    explanation(mistakes, "midpoint")
    assert mistakes.tally("midpoint").inputs_tried - before == 2  # the row, and its confirmation


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_read_of_dirty_memory_is_named(load, level):
    source = """
        int32_t peak(const uint8_t *x) {
            uint8_t bins[4];
            for (int i = 0; i < 8; i++) bins[x[i] >> 6]++;
            return bins[0] + bins[3];
        }
        void accumulate(int8_t x, int32_t *y) {
            int32_t twice = 2 * x;
            *y += twice;
        }
        void relu(int8_t x, int8_t *y) { if (x > 0) *y = x; }
        static int32_t total;
        int32_t remember(int8_t x) {
            total += x;
            return total;
        }"""
    with load(source, flags=[level]) as mcu:
        rows = np.array([[0, 1, 2, 3, 255, 255, 255, 255]], np.uint8)
        text = why(mcu.model("peak", Input(np.uint8, 8)), lambda x: np.full(len(x), 8), inputs=rows)
        assert re.match(r"main\.c:4 .* reads memory that the prediction has not written", text)
        assert why(mcu.model("accumulate", Input(np.int8), Output(np.int32)), lambda x: 2.0 * x).startswith("main.c:9 ")
        text = why(mcu.model("relu", Input(np.int8), Output(np.int8)), lambda x: np.maximum(x, 0))
        assert text == "no instruction writes element 0 of this output"
        text = why(mcu.model("remember", Input(np.int8)), lambda x: x * 1.0)
        assert re.match(r"main\.c:14 .* reads the variable total", text)


def test_a_missed_budget_names_the_loop_or_the_branch(load):
    source = """
        int32_t median(const int8_t *x) {
            int8_t sorted[15];
            for (int i = 0; i < 15; i++) {
                int j = i;
                for (; j > 0 && sorted[j - 1] > x[i]; j--) sorted[j] = sorted[j - 1];
                sorted[j] = x[i];
            }
            return sorted[7];
        }
        volatile int32_t work;
        void rare(int8_t x) {
            work++;
            if (x == 99) {
                for (int i = 0; i < 100; i++) work++;
            }
        }
        void steady(int8_t x) { for (int i = 0; i < 100; i++) work += x; }"""

    def late(function, spec, cycles, **options):
        with pytest.raises(harness.CheckFailed) as caught:
            harness.assert_budget(mcu.model(function, spec), cycles=cycles, seed=1, **options)
        return why_of(caught.value)

    with load(source, flags=["-Os"]) as mcu:
        text = late("median", Input(np.int8, 15), 900, inputs=[np.arange(15, 0, -1)])
        assert re.match(r"main\.c:6 in median: .* this loop's test runs \d+ times, against \d+ for a typical", text)
        assert re.match(
            r"main\.c:14 in rare: if \(x == 99\) \{ this branch .* costs \d{3} ", late("rare", Input(np.int8), 99)
        )
        assert late("steady", Input(np.int8), 99).startswith("no loop or branch makes this input slow")


def test_a_boards_failure_is_explained_in_the_emulator(compile_text):
    source = "#include <stdint.h>\nint32_t gain;\nint32_t predict(int16_t x) {\n return (int16_t)(x * gain);\n}"
    with harness.Board(compile_text(source, "stm32f4"), "virtual", board="stm32f4") as mcu:
        mcu.write("gain", 3)
        text = why(mcu.model("predict", Input(np.int16)), lambda x: x * 3.0, inputs=[20_000])
    assert re.match(r"main\.c:4 .* 32,769 does not fit 16 signed bits.* \(as it repeats in the emulator\)", text)


def test_a_passing_run_does_not_import_the_analysis():
    code = "import sys, harness.checks.agreement; assert 'harness.checks.why.walk' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


DEEP = """
    int8_t hidden[8];
    __attribute__((noinline)) void first(const int8_t *x) {
        for (int i = 0; i < 8; i++) {
            int32_t sum = x[i] + x[7 - i] / 2;
            hidden[i] = (int8_t)sum;
        }
    }
    int32_t predict(const int8_t *x) {
        first(x);
        int32_t score = 0;
        for (int pass = 0; pass < 8; pass++) score += x[pass] * 300;
        return score > 9;
    }"""


def first_layer(x):
    return np.clip(x + np.trunc(x[:, ::-1] / 2), -128, 127)


def test_a_layer_that_differs_is_explained_though_the_output_agrees(load):
    with load(DEEP) as mcu:
        layers = [harness.Layer("first", Output(np.int8, 8, at="hidden"))]
        model = mcu.model("predict", Input(np.int8, 8, min_value=0), layers=layers, status=None)
        text = why(model, lambda x: (first_layer(x), 1.0 * x.any(1)), inputs=[[100] * 8])
    assert re.match(r"main\.c:6 in first: hidden\[i\] = \(int8_t\)sum; 128 does not fit 8 signed bits", text)


def test_an_overflow_whose_jump_is_lost_on_a_long_way(load):
    source = """
        volatile int8_t hidden;
        int32_t predict(int8_t x) {
            hidden = (int8_t)(x + 30);
            volatile int32_t score = hidden / 64 + x * 1000;
            for (int i = 0; i < 40; i++) score = score + 1;
            return score;
        }"""
    with load(source) as mcu:
        text = why(mcu.model("predict", Input(np.int8)), lambda x: np.trunc((x + 30.0) / 64) + x * 1000.0 + 40)
    assert re.match(r"main\.c:4 .* probably here: 128 does not fit 8 signed bits", text)
