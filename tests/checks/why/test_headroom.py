"""The lines that come closest to overflowing are listed, with the bits that they have to spare."""

import numpy as np
import pytest
from gating import Releases

import harness
from harness import Input, Output

pytestmark = pytest.mark.quick

SOURCE = """#include <stdint.h>
static const int16_t table[4] = {5, -9, 100, 7};
volatile uint32_t hash;
void predict(const int16_t *x, int16_t *y) {
    int32_t sum = 0;
    for (int i = 0; i < 8; i++) {
        sum += x[i] * 16383;
        hash = (hash + x[i]) * 2654435761u;
    }
    y[0] = (int16_t)(sum >> 17);
    y[1] = table[x[0] & 3];
}
"""
X = Input(np.int16, 8, min_value=-4096, max_value=4096)
EXTREMES = np.array([[4096] * 8, [-4096] * 8, [1] * 8, [2, 3] * 4])


@pytest.mark.parametrize(("level", "core"), [("-O0", "cortex-m0plus"), ("-Os", "cortex-m4")])
def test_lines_are_listed_by_their_spare_bits(compile_text, compiler, level, core):
    with harness.Emulator(compile_text(SOURCE, core, compiler=compiler, flags=[level])) as mcu:
        headroom = harness.find_headroom(mcu.model("predict", X, Output(np.int16, 2)), inputs=EXTREMES)
    assert [(m.line, abs(m.value) // 8, m.bits, round(m.spare_bits)) for m in headroom[:2]] == [
        (7, 4096 * 16383, 32, 2),
        (10, pytest.approx(512, abs=1), 16, 3),
    ]
    assert all(margin.spare_bits > 8 for margin in headroom[2:])  # no counter and no pointer is among them
    assert headroom.left_out == ["main.c:8"]
    assert "2.0 bits to spare at main.c:7 in predict, with " in str(headroom)


def test_the_search_finds_the_extremes(compile_text):
    with harness.Emulator(compile_text(SOURCE, flags=["-Os"])) as mcu:
        model = mcu.model("predict", X, Output(np.int16, 2))
        (tightest,) = harness.find_headroom(model, lines=1, seed=1, examples=2000)
        assert abs(tightest.value) == 8 * 4096 * 16383
        with pytest.raises(harness.HarnessError, match="lines must be"):
            harness.find_headroom(model, lines=0)


def test_the_report_lists_them(compile_text, tmp_path):
    def budget(mcu):
        harness.assert_budget(mcu.model("predict", X, Output(np.int16, 2)), cycles=1000, inputs=EXTREMES)

    source = SOURCE.removeprefix("#include <stdint.h>\n")  # which Releases puts back
    page = Releases(compile_text, tmp_path, source, {}, budget).report()
    assert "<td>main.c:7 in predict</td><td><code>sum += x[i] * 16383;</code></td>" in page


def test_a_long_row_that_reaches_every_goal_is_not_traced_twice(compile_text, monkeypatch):
    monkeypatch.setattr("harness.checks.headroom._MOST_INSTRUCTIONS", 1)
    source = "void predict(short x, int *y) { y[0] = y[1] = x * 1000; }"
    with harness.Emulator(compile_text(source)) as mcu:
        headroom = harness.find_headroom(mcu.model("predict", Input(np.int16), Output(np.int32, 2)), inputs=[3, 9])
    assert [margin.value for margin in headroom] == [9000]
