"""A disagreement names the line of source that causes it, or says that it cannot."""

import re
import subprocess
import sys

import numpy as np
import pytest
from planted.mistakes import why_it_disagrees

import harness
from harness import Input, Output

pytestmark = pytest.mark.quick


@pytest.fixture
def load(compile_text, gcc):
    def emulator(text, core="cortex-m4", **options):
        return harness.Emulator(compile_text(f"#include <stdint.h>{text}", core, **{"compiler": gcc, **options}))

    return emulator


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
        assert re.match(
            r"main\.c:7 .* 32,768 does not fit 16", why_it_disagrees(model, lambda x: x * 1.5 + 32618, atol=1)
        )


def test_an_unsigned_sum_that_is_taken_for_signed_names_both_lines(load):
    source = "\nint32_t predict(uint32_t x) {\n volatile uint32_t sum = x + 9;\n return (int32_t)sum >> 1;\n}"
    with load(source) as mcu:
        text = why_it_disagrees(
            mcu.model("predict", Input(np.uint32, max_value=2**31 - 1)), lambda x: (x + 9.0) / 2, atol=1
        )
    assert re.match(r"main\.c:3 .* does not fit 32 signed bits; .* it is taken for signed at main\.c:4", text)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [(11, r"main\.c:4 .* does not fit 16 signed bits of sum"), (16, r"main\.c:3 .*; 2,147,\S+ does not fit 32")],
)
def test_a_cast_that_is_folded_into_its_sum_is_told_from_a_sum_that_wraps(load, shift, expected):
    """For a shift of 11, Clang multiplies the weights by 32 and shifts by 16, just as it does for the other."""
    source = f"""
        int32_t predict(const int16_t *x) {{
            int32_t products = 30001 * x[0] + 29001 * x[1] + 28001 * x[2];
            int16_t sum = (products + 1024) >> {shift};
            return sum;
        }}"""
    with load(source, "cortex-m0plus", compiler=None) as mcu:
        model = mcu.model("predict", Input(np.int16, 3))
        text = why_it_disagrees(model, lambda x: x @ [30001.0, 29001, 28001] / 2**shift, atol=1, inputs=[[30_000] * 3])
    assert re.match(expected, text)


def test_a_case_that_the_firmware_lacks_has_no_line(load):
    with load("\nint32_t predict(int16_t x) { return x * 2; }") as mcu:
        text = why_it_disagrees(mcu.model("predict", Input(np.int16)), lambda x: np.where(x > 999, 0, x * 2.0))
    assert text.startswith("cannot tell: the reference goes from 1,998 to 0 and the firmware does not follow")


def test_nothing_is_named_if_no_input_passes(load):
    with load("\nint32_t predict(int16_t x) { return x * 2; }") as mcu:
        assert why_it_disagrees(mcu.model("predict", Input(np.int16)), lambda x: x * 2.0 + 9).startswith(
            "cannot tell: no input"
        )


def test_a_jump_is_found_behind_rounding_that_fails_first(load):
    source = "\nint32_t predict(int32_t x) {\n int32_t scaled = (x >> 3) * 24000;\n return scaled >> 10;\n}"
    with load(source) as mcu:
        text = why_it_disagrees(
            mcu.model("predict", Input(np.int32, min_value=0, max_value=2**20)), lambda x: x * 3000.0 / 1024, atol=9
        )
    assert re.match(r"main\.c:3 .* does not fit 32 signed bits.* the worst input seen", text)


def test_a_sum_that_creeps_through_a_stream(load):
    source = "\nstatic int16_t total;\nint32_t step(uint8_t x) {\n total += x;\n return total / 4;\n}"
    with load(source) as mcu:
        model = mcu.model("step", Input(np.uint8))
        text = why_it_disagrees(
            model, lambda x: np.cumsum(x) / 4, atol=1, stream=True, inputs=np.full(200, 250, np.uint8)
        )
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
        assert why_it_disagrees(model, lambda x: (x * 0.0 + 1, x[:, None] * [0.5, 2]), atol=1).startswith("main.c:6 ")
        assert why_it_disagrees(mcu.model("widened", Input(np.int32)), lambda x: x * 5.0).startswith("main.c:9 ")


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
        text = why_it_disagrees(mcu.model("dual", Input(np.int16, 6)), lambda x: x.sum(1) * 64.0, inputs=[[30_000] * 6])
        assert re.match(r"main\.c:5 .* does not fit 32 signed bits", text)
        text = why_it_disagrees(mcu.model("held", Input(np.int32)), lambda x: x / 8, atol=1)
        assert re.match(r"main\.c:10 in held: .* saturates at -?2,147,483,64", text)


def test_a_double_is_followed_through_a_function_of_math_h(load):
    """With hard floats the double is passed in the FPU's registers, even where the FPU cannot compute with it."""
    source = """
        #include <math.h>
        int32_t root(int32_t x) {
            volatile int16_t narrow = x;
            return (int32_t)fabs(floor(narrow + 40000.5));
        }"""
    with load(source, "cortex-m4f", flags=["-fno-builtin"]) as mcu:
        model = mcu.model("root", Input(np.int32, min_value=0, max_value=40_000))
        text = why_it_disagrees(model, lambda x: x + 40000.0, inputs=[35_000])
    assert re.match(r"main\.c:4 in root: volatile int16_t narrow = x; 32,768 .* 16 signed bits", text)


def test_without_debug_information_it_gives_the_function_and_the_address(load):
    with load("\nint32_t predict(int32_t x) { return x * 5 >> 1; }", flags=["-g0"]) as mcu:
        text = why_it_disagrees(mcu.model("predict", Input(np.int32), returns=np.int32), lambda x: x * 2.5, atol=1)
    assert re.match(r"0x\w+ \(build with -g for its line\) in predict .* does not fit 32 signed", text)


def test_a_boards_failure_is_explained_in_the_emulator(compile_text):
    source = "#include <stdint.h>\nint32_t gain;\nint32_t predict(int16_t x) {\n return (int16_t)(x * gain);\n}"
    with harness.Board(compile_text(source, "stm32f4"), "virtual", board="stm32f4") as mcu:
        mcu.write("gain", 3)
        text = why_it_disagrees(mcu.model("predict", Input(np.int16)), lambda x: x * 3.0, inputs=[20_000])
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
        text = why_it_disagrees(model, lambda x: (first_layer(x), 1.0 * x.any(1)), inputs=[[100] * 8])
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
        text = why_it_disagrees(
            mcu.model("predict", Input(np.int8)), lambda x: np.trunc((x + 30.0) / 64) + x * 1000.0 + 40
        )
    assert re.match(r"main\.c:4 .* probably here: 128 does not fit 8 signed bits", text)
