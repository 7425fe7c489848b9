"""A result that depends on what memory held before names the read that takes that in."""

import re

import numpy as np
import pytest
from planted.mistakes import why_it_disagrees

import harness
from harness import Input, Output

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_read_of_dirty_memory_is_named(compile_text, gcc, level):
    source = """#include <stdint.h>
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
    with harness.Emulator(compile_text(source, compiler=gcc, flags=[level])) as mcu:
        rows = np.array([[0, 1, 2, 3, 255, 255, 255, 255]], np.uint8)
        text = why_it_disagrees(mcu.model("peak", Input(np.uint8, 8)), lambda x: np.full(len(x), 8), inputs=rows)
        assert re.match(r"main\.c:4 .* reads memory that the prediction has not written", text)
        assert why_it_disagrees(
            mcu.model("accumulate", Input(np.int8), Output(np.int32)), lambda x: 2.0 * x
        ).startswith("main.c:9 ")
        text = why_it_disagrees(mcu.model("relu", Input(np.int8), Output(np.int8)), lambda x: np.maximum(x, 0))
        assert text == "no instruction writes element 0 of this output"
        text = why_it_disagrees(mcu.model("remember", Input(np.int8)), lambda x: x * 1.0)
        assert re.match(r"main\.c:14 .* reads the variable total", text)
