"""The search finds planted faults, raises no false alarm, and repeats itself."""

import functools
import runpy

import numpy as np
import pytest
from folders import PLANTED
from hypothesis import strategies as st

import harness
from harness import CheckFailed, Input, assert_agrees

CASES = runpy.run_path(str(PLANTED / "cases.py"))["CASES"]


@functools.cache
def emulator(*flags):
    return harness.Emulator(harness.build(PLANTED / "planted.c", "cortex-m4", flags=flags))


@pytest.mark.parametrize("name", CASES)
def test_planted_fault_is_found(name):
    spec, atol, reference = CASES[name]
    model = emulator().model(name, spec)
    for seed in (1, 2):
        with pytest.raises(CheckFailed) as caught:
            assert_agrees(model, reference, atol=atol, seed=seed)
        row = caught.value.input[None]
        assert abs(model.run(row).outputs[0] - reference(row)) > atol


@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name):
    spec, atol, reference = CASES[name]
    model = emulator("-DFIXED").model(name, spec)
    assert assert_agrees(model, reference, atol=atol, seed=1, examples=10_000).inputs_tried == 10_000


def test_elements_that_must_stay_close_together_are_shrunk_together():
    spec, atol, reference = CASES["offset_variance"]
    with pytest.raises(CheckFailed) as caught:
        assert_agrees(emulator().model("offset_variance", spec), reference, atol=atol, seed=1)
    assert caught.value.input.sum() == 16 * 30000 + 1  # the least at which the fault is planted


def test_slowest_input_without_a_limit():
    model = emulator().model("slow_peaks", Input(np.int16, 24))
    seen = harness.find_slowest(model, seed=1, effort=0.5)
    assert seen.max_cycles == model.run([range(9100, 9124)]).cycles[0] == model.run([seen.slowest_input]).cycles[0]


def test_worst_error_without_a_limit():
    spec, _, reference = CASES["wide_neuron"]
    model = emulator().model("wide_neuron", spec)
    assert harness.find_worst_error(model, reference, seed=1, effort=0.1).worst_error == 2**22


def test_one_seed_gives_one_search_whatever_ran_before():
    spec, atol, reference = CASES["forest_leaf"]
    model = emulator("-DFIXED").model("forest_leaf", spec)

    def tried(seed):
        batches = []
        assert_agrees(model, lambda x: batches.append(x) or reference(x), atol=atol, seed=seed, effort=0.02)
        return np.concatenate(batches).tobytes()

    first, other = tried(1), tried(2)
    model.target.call("gap", [1])
    assert first == tried(1) != other


def test_bounds_are_never_left():
    def reference(x):
        assert 100 <= x.min() <= x.max() <= 23129
        return x.sum(1)

    model = emulator().model("marker", Input(np.int16, 12, min_value=100, max_value=23129))
    assert not assert_agrees(model, reference, seed=1, effort=0.2).covered_all


def test_effort_is_a_count_that_falls_for_slow_models():
    mcu = emulator("-O0")  # when optimised, the resonator is quick enough for the whole count
    quick = mcu.model("gap", Input(np.int32, 1))
    slow = mcu.model("resonator", Input(np.int16, 200))
    counts = [
        harness.find_slowest(m, seed=1, effort=e).inputs_tried for m, e in ((quick, 0.01), (quick, 0.02), (slow, 0.02))
    ]
    assert counts[0] * 2 == pytest.approx(counts[1], abs=1)
    assert counts[2] < counts[1]


def test_failure_among_the_rows_that_measure_the_cost_is_kept():
    model = emulator().model("slow_gcd", Input(np.uint16, 2, max_value=99))
    calls = []

    def wrong_only_at_first(x):
        calls.append(len(x))
        return np.gcd(x[:, 0], x[:, 1]) + (len(calls) == 1)

    with pytest.raises(harness.HarnessError, match="passed when that was run again"):
        assert_agrees(model, wrong_only_at_first)


def test_small_domain_is_covered():
    seen = harness.find_slowest(emulator().model("slow_gcd", Input(np.uint16, 2, max_value=99)))
    assert (seen.covered_all, seen.inputs_tried, seen.seed) == (True, 10_000, None)
    assert "all 10,000 inputs" in repr(seen)


def test_strategy_is_steered_to_a_narrow_peak(compile_text):
    model = harness.Emulator(compile_text("int zero(const short *x) { return 0; }")).model("zero", Input(np.int16, 2))

    def peak(x):
        return 2000 - abs(x - [613, 287]).sum(1)

    with pytest.raises(CheckFailed):
        assert_agrees(model, peak, atol=1996, inputs=st.tuples(st.integers(0, 1000), st.integers(0, 1000)), seed=1)


def test_stream_search_reaches_a_sum_that_creeps(compile_text, monkeypatch):
    monkeypatch.setattr("harness.checks.shrink.MAX_SECONDS", 0)  # thousands of rows are needed, and none can go
    model = harness.Emulator(
        compile_text("int add(signed char x) { static int sum; return (sum += x) % 300000; }")
    ).model("add", Input(np.int8))
    with pytest.raises(CheckFailed) as caught:
        assert_agrees(model, lambda x: np.cumsum(x), stream=True, seed=1, effort=0.125)
    assert abs(caught.value.input.sum()) >= 300_000
