"""Budgets in cycles, seconds and stack, and the faults that a check of one runs into."""

import io

import numpy as np
import pytest
from hypothesis import strategies as st

import harness
from harness import CheckFailed, Fault, HarnessError, Input, assert_budget
from harness.checks import run
from harness.checks.context import context

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
void slow(uint8_t n) { for (volatile int i = 0; i < n; i++) {} }
void deep(uint8_t n) { volatile char frame[n + 1]; frame[0] = 0; }
int crash(int32_t x) { if (x > 777) __builtin_trap(); return 0; }
int hang(uint32_t x) { while (x > 777) __asm__ volatile(""); return 0; }
__attribute__((noinline)) void early(void) { for (volatile int i = 0; i < 20; i++) {} }
__attribute__((noinline)) void late(void) { for (volatile int i = 0; i < 200; i++) {} }
void phases(uint8_t is_late) { if (is_late) late(); else early(); __asm__ volatile(""); }
"""


@pytest.fixture(scope="module")
def target(compile_text):
    return harness.Emulator(compile_text(SOURCE), max_cycles=20_000)


def failure(check, *arguments, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*arguments, **{"seed": 1, **options})
    return caught.value


def test_cycle_budget_is_exact(target):
    model = target.model("slow", Input(np.uint8))
    most, middle = target.call("slow", 255).cycles, target.call("slow", 100).cycles
    seen = assert_budget(model, cycles=most)
    assert (seen.max_cycles, seen.slowest_input, seen.median_cycles) == (most, 255, target.call("slow", 127).cycles)
    assert failure(assert_budget, model, cycles=most - 1).input == 255
    error = failure(assert_budget, model, seconds=middle / 2e6, clock_hz=2e6, margin=0)
    assert error.input == 101
    assert "at 2 MHz" in str(error)
    assert "modelled for cortex-m4" in str(error)


def test_stack_budget(target):
    model = target.model("deep", Input(np.uint8))
    assert_budget(model, stack_bytes=target.call("deep", 255).stack_bytes)
    assert failure(assert_budget, model, stack_bytes=target.call("deep", 63).stack_bytes).input == 64


@pytest.mark.parametrize(("function", "dtype"), [("crash", np.int32), ("hang", np.uint32)])
@pytest.mark.parametrize("inputs", [None, st.integers(0, 10**6)], ids=["search", "strategy"])
def test_fault_is_a_shrunk_finding(target, function, dtype, inputs):
    error = failure(assert_budget, target.model(function, Input(dtype)), cycles=100, inputs=inputs)
    assert isinstance(error, Fault)
    assert (error.input, error.function) == (778, function)
    assert f"main.c:{error.line}" in str(error)


def test_progress_bar_counts_the_inputs(target, monkeypatch):
    bar = run.tqdm
    monkeypatch.setattr(run, "tqdm", lambda **options: bar(**{**options, "delay": 0, "mininterval": 0, "miniters": 1}))
    monkeypatch.setattr(context, "progress_file", io.StringIO())
    assert_budget(target.model("slow", Input(np.uint8)), cycles=10**6, inputs="all")
    assert "slow: 100%" in context.progress_file.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no budget"),
        ({"seconds": 1}, "clock_hz"),
        ({"cycles": np.nan}, "cycles must be a finite"),
        ({"cycles": -1}, "cycles must be a finite, positive number, got -1"),
        ({"seconds": 1, "clock_hz": 1e6, "margin": -0.5}, "margin must be"),  # which would lengthen the deadline
        ({"seconds": 1, "clock_hz": 0}, "clock_hz must be"),
        ({"cycles": 100, "margin": 0.1}, "margin belongs to a budget in seconds"),
    ],
)
def test_bad_budget_is_refused(target, options, message):
    with pytest.raises(HarnessError, match=message):
        assert_budget(target.model("slow", Input(np.uint8)), **options)


@pytest.mark.parametrize("rows", [[1], [0, 1], [0, 0, 0, 1]])
def test_profile_of_a_stream_is_that_of_its_failing_row_alone(target, rows):
    model = target.model("phases", Input(np.uint8))
    message = str(failure(assert_budget, model, cycles=1000, inputs=rows, stream=True))
    assert f"{target.call('late').cycles:,} (" in message
    assert "in late" in message
    assert "in early" not in message
