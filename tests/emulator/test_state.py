"""What calls, models, marks and resets each keep of the firmware's state."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import Input, Output

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
static int total = 100;
static uint8_t seen[20000];
int add(int x) { return total += x; }
int visit(uint16_t i) { int before = seen[i]++; for (int n = before; n; n--) add(1); return before + total; }
int carry(int *state, int x) { return *state += x; }
void maybe(int x, int *out) { if (x) *out = x; }
int leftover(int x) { volatile int local[4]; int before = local[1]; local[1] = x; return before; }
__attribute__((section(".ramfunc"), noinline)) int in_ram(int x) { return total += 2 * x; }
"""


@pytest.fixture(scope="module")
def booted(compile_text):
    return harness.Emulator(compile_text(SOURCE))


@pytest.fixture
def target(compile_text):
    return harness.Emulator(compile_text(SOURCE))


def outputs(results):
    return results.outputs[0].tolist()


def test_calls_keep_state_until_a_reset(target):
    assert [target.call("add", 1).value for _ in range(2)] == [101, 102]
    target.reset()
    assert target.call("add", 1).value == 101


def test_reset_returns_to_a_mark(target):
    start = target.mark()
    target.call("add", 5)
    target.mark()
    target.call("add", 5)
    target.reset()
    assert target.call("add", 0).value == 105
    target.reset(start)
    assert target.call("add", 0).value == 100
    with pytest.raises(harness.HarnessError, match="mark"):
        target.reset("start")


def test_models_start_where_they_were_made_and_change_nothing(target):
    target.call("add", 1)
    model = target.model("add", Input(np.int32))
    target.call("add", 1000)
    for _ in range(2):
        assert outputs(model.run([1, 2, 3])) == [102, 103, 104]
        assert outputs(model.stream([1, 2, 3])) == [102, 104, 107]
    assert target.call("add", 0).value == 1101
    target.reset()
    assert outputs(model.run([1])) == [102]


def test_constant_buffer_is_state(target):
    model = target.model("carry", [10], Input(np.int32))
    for _ in range(2):
        assert outputs(model.stream([1, 2])) == [11, 13]
        assert outputs(model.run([1, 2])) == [11, 12]


def test_no_row_sees_the_output_or_the_stack_of_another(target):
    assert outputs(target.model("maybe", Input(np.int32), Output(np.int32)).run([5, 0])) == [5, 0]
    assert outputs(target.model("leftover", Input(np.int32)).run([5, 6])) == [0, 0]


def test_function_in_ram_beside_its_data(target):
    model = target.model("in_ram", Input(np.int32))
    assert outputs(model.run([1, 2])) == [102, 104]
    assert outputs(model.stream([1, 2])) == [102, 106]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 1, 1023, 1024, 19999]), min_size=1, max_size=12), st.booleans())
def test_batch_equals_single_calls(booted, rows, stream):
    booted.reset()
    model = booted.model("visit", Input(np.uint16))
    results = (model.stream if stream else model.run)(rows)
    calls = []
    for row in rows:
        if not stream:
            booted.reset()
        calls.append(booted.call("visit", row))
    assert outputs(results) == [call.value for call in calls]
    assert results.cycles.tolist() == [call.cycles for call in calls]
    assert results.instructions.tolist() == [call.instructions for call in calls]
    assert results.stack_bytes == max(call.stack_bytes for call in calls)
