"""The mistakes that are planted in mistakes.c get the right line, and each kind of cause gets its own words."""

import re

import numpy as np
import pytest
from planted.mistakes import BLAMELESS, MISTAKES, SOURCE, Rating, explanation, rate, why_it_disagrees

import harness
from harness import Input
from harness.checks.why import tracer

BUILDS = [("gcc", "-O0", "cortex-m0plus"), ("gcc", "-O2", "cortex-m4"), ("clang", "-Os", "hazard3")]


@pytest.fixture(scope="module")
def mistakes(gcc):
    with harness.Emulator(harness.build(SOURCE, "cortex-m4", compiler=gcc)) as mcu:
        yield mcu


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


def test_a_reference_that_knows_only_its_own_rows_does_not_hide_the_failure(mistakes):
    model = mistakes.model("midpoint", Input(np.int32, 2))
    known = {2_000_000_000: 2e9}
    text = why_it_disagrees(model, lambda x: np.array([known[row[0]] for row in x]), inputs=[[2_000_000_000] * 2])
    assert text == "cannot tell: the reference gives no answer for inputs near this one"


def test_with_an_array_as_the_reference_the_passing_rows_are_compared(mistakes):
    rows = np.array([[5, 9], [-700, 40], [2_000_000_000, 1_900_000_000], [10**9, 10**9]], np.int32)
    text = why_it_disagrees(mistakes.model("midpoint", Input(np.int32, 2)), rows.mean(1), inputs=rows)
    assert re.search(r"int32_t both = .* probably here: 3,900,000,000 does not fit .* none of 3 passing rows", text)


def test_the_neighbour_meets_the_precondition(mistakes):
    seen = []

    def reference(x):
        seen.extend(x[:, 0].tolist())
        return x.mean(1)

    model = mistakes.model("midpoint", Input(np.int32, 2))
    text = why_it_disagrees(model, reference, atol=1, inputs=[[2_000_000_000] * 2], where=lambda x: x[:, 0] % 8 == 0)
    assert "in midpoint: int32_t both" in text
    assert not any(value % 8 for value in seen)


def test_a_row_that_is_too_long_to_trace(mistakes, monkeypatch):
    monkeypatch.setattr(tracer, "MOST_INSTRUCTIONS", 100)
    assert re.match(r"cannot tell: it runs \d+ instructions, and at most 100", explanation(mistakes, "dense_wide"))


def test_explaining_counts_for_nothing(mistakes):
    before = mistakes.tally("midpoint").inputs_tried
    explanation(mistakes, "midpoint")
    assert mistakes.tally("midpoint").inputs_tried - before == 2  # the row, and its confirmation
