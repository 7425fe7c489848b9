"""A missed budget names the loop or the branch that makes its input slow."""

import re

import numpy as np
import pytest
from planted.mistakes import why_of

import harness
from harness import Input

pytestmark = pytest.mark.quick


def test_a_missed_budget_names_the_loop_or_the_branch(compile_text, gcc):
    source = """#include <stdint.h>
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

    with harness.Emulator(compile_text(source, compiler=gcc, flags=["-Os"])) as mcu:
        text = late("median", Input(np.int8, 15), 900, inputs=[np.arange(15, 0, -1)])
        assert re.match(r"main\.c:6 in median: .* this loop's test runs \d+ times, against \d+ for a typical", text)
        assert re.match(
            r"main\.c:14 in rare: if \(x == 99\) \{ this branch .* costs \d{3} ", late("rare", Input(np.int8), 99)
        )
        assert late("steady", Input(np.int8), 99).startswith("no loop or branch makes this input slow")
