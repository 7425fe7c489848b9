"""Profiles, which must add up to the cycles that are reported, and the coverage of plain branches."""

import functools
import json

import numpy as np
import pytest

import harness
from harness import Input

pytestmark = pytest.mark.quick

SOURCE = """
#define APART __attribute__((noinline))
volatile unsigned sink;
APART unsigned divide(unsigned a, unsigned b) {
    return a / b; /* line 5 */
}
APART unsigned fibonacci(unsigned n) { return n < 2 ? sink : fibonacci(n - 1) * fibonacci(n - 2) + 1; }
APART unsigned layer(unsigned n) {
    for (unsigned i = 1; i <= n; i++) sink += divide(1u << 30, i);
    return fibonacci(4);
}
unsigned predict(unsigned char n) {
    if (n > 200)
        sink = divide(n, sink | 1); /* line 14 */
    return layer(n) + 1;
}
"""


@pytest.fixture(scope="module")
def emulator_for(compile_text):
    """Each is opened once, as reading the line tables of Clang's run-time library takes most of a second."""
    return functools.cache(lambda core, compiler: harness.Emulator(compile_text(SOURCE, core, compiler=compiler)))


@pytest.fixture(params=["cortex-m0plus", "cortex-m4"])
def target(request, compiler, emulator_for):
    mcu = emulator_for(request.param, compiler)
    mcu.reset()
    return mcu


def test_sums_exactly_to_the_cycles(target):
    model = target.model("predict", Input(np.uint8))
    plain = model.run([3, 50, 201]).cycles
    with target.profile() as profile:
        cycles = model.run([3, 50, 201]).cycles
        one = target.call("predict", 9).cycles
    assert cycles.tolist() == plain.tolist() == model.run([3, 50, 201]).cycles.tolist()
    functions = profile.functions
    assert profile.cycles == cycles.sum() + one == functions["predict"][1]
    assert profile.cycles == sum(own for own, _ in functions.values()) == sum(profile.lines.values())
    assert functions["fibonacci"] == (4 * target.call("fibonacci", 4).cycles,) * 2
    assert functions["layer"][1] == sum(target.call("layer", n).cycles for n in (3, 50, 201, 9))
    assert "divide" in str(profile)


def test_cycles_that_depend_on_operands_go_to_their_line(compile_text):
    mcu = harness.Emulator(compile_text(SOURCE))
    with mcu.profile() as profile:
        cycles = mcu.call("divide", 2**31, 1).cycles
    assert profile.lines == {"main.c:5": cycles}
    assert cycles > mcu.call("divide", 1, 2).cycles + 5


def test_speedscope_file(target, tmp_path):
    with target.profile() as profile:
        target.call("predict", 5)
    profile.save(tmp_path / "p.json")
    document = json.loads((tmp_path / "p.json").read_text())
    [sampled] = document["profiles"]
    names = [frame["name"] for frame in document["shared"]["frames"]]
    assert sum(sampled["weights"]) == sampled["endValue"] == profile.cycles
    assert ["predict", "layer", "divide", "main.c:5"] in [[names[i] for i in stack] for stack in sampled["samples"]]


def test_empty_profile_is_an_error(target):
    with target.profile() as profile:
        pass
    with pytest.raises(harness.HarnessError, match="empty"):
        print(profile)


@pytest.mark.parametrize("stream", [False, True])
def test_failed_budget_shows_its_top_functions(compile_text, stream):
    mcu = harness.Emulator(compile_text(SOURCE))
    model = mcu.model("predict", Input(np.uint8))
    with mcu.profile() as outer, pytest.raises(harness.CheckFailed, match=r"spent: +[\d,]+ \(\d+%\) in (divide|layer)"):
        harness.assert_budget(model, cycles=2000, inputs=[1, 150], stream=stream)
    assert outer.cycles > 4000


def test_coverage_shows_what_no_input_reached(target, tmp_path):
    target = harness.Emulator(target.image.path)  # coverage counts from the opening
    model = target.model("predict", Input(np.uint8))
    model.run([1, 2, 3])
    target.forget_branches()
    [lines] = [lines for path, lines in target.coverage().items() if path.endswith("main.c")]
    assert (lines[5], lines[14], lines[13]) == (6, 0, 3)
    model.run([201])
    target.save_coverage(tmp_path / "lcov.info")
    assert "DA:14,1\n" in (tmp_path / "lcov.info").read_text()
