"""Checks fail firmware that goes wrong long after any history ends, and pass harmless counters and indices."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Fault, Input, Output, assert_agrees, assert_budget

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
#define KEEP __asm__ volatile("" ::: "memory")
int32_t calls;
int goes_negative(int8_t x) { calls = (uint32_t)calls + 1; return calls < 0 ? 0 : x; }
struct { uint16_t other; uint32_t now_ms[2]; } clock;
void times_out(int8_t x, int8_t *y) {
    uint32_t before = clock.now_ms[1];
    clock.now_ms[1] += 10;
    *y = clock.now_ms[1] > before ? x : 0;
}
uint32_t left = 3000000000u;
int runs_down(int8_t x) { if (--left == 0xFFFFFFFF) __builtin_trap(); return x; }
int32_t drift;
int creeps_down(int8_t x) { if (x < 0) drift += x; return drift < -1000000000 ? 0 : x; }
uint32_t serial;
int skips_a_beat(int8_t x) { if (++serial) return x; serial = 1; return 0; }
uint16_t age;
int wears_out(int8_t x) { return ++age ? x : 0; }
uint32_t uses;
int slows_down(int8_t x) { if (++uses > 50000000) for (volatile int i = 0; i < 100; i++) {} return x; }

uint32_t predictions;
uint64_t ticks;
int counts(int8_t x) { predictions++; ticks += 1000; return x; }
uint32_t head, tail;
int queues(int8_t x) { head++; KEEP; int waiting = head - tail; tail++; return x * waiting; }
int8_t table[2], recent[50000];
uint32_t next, length = 50000;
int logs(int8_t x) { recent[next] = x; KEEP; int y = recent[next]; if (++next == length) next = 0; return y; }
uint32_t seen;
int saturates(int8_t x) { if (seen < 4000000000u) seen++; return seen ? x : 0; }
uint32_t started;
int sets_up_once(int8_t x) { if (started++ == 0) table[1] = 1; return x * table[1]; }
uint32_t phase;
int steps_through(int8_t x) { if (phase > 100000) __builtin_trap(); if (++phase == 100000) phase = 0; return x; }
uint32_t of_day, minutes[1440];
int logs_a_day(int8_t x) { minutes[of_day / 60000] = x; if (++of_day == 86400000) of_day = 0; return x; }
int logs_for_ever(int8_t x) { minutes[of_day++ / 60000] = x; return x; }
int32_t of_week;
int ends_a_week(int8_t x) {
    int32_t now = of_week;
    of_week = now == 604800000 ? 0 : (uint32_t)now + 10;
    return now < 0 ? 0 : x;
}
uint32_t now, heard;
int hears_often(int8_t x) { if (++now % 97 == 0) heard = now; return now - heard > 600000 ? 0 : x; }
"""
BYTE = Input(np.int8)
ROWS = [5, -100, 7]


@pytest.fixture(scope="module")
def target(compile_text):
    return harness.Emulator(compile_text(SOURCE))


def same(x):
    return x


@pytest.mark.parametrize(
    ("function", "outputs", "variable", "prediction"),
    [
        ("goes_negative", [], "calls", 2**31),
        ("times_out", [Output(np.int8)], "clock.now_ms[1]", 2**32 // 10 + 1),
        ("runs_down", [], "left", 3_000_000_001),
        ("skips_a_beat", [], "serial", 2**32),
        ("creeps_down", [], "drift", 10_000_001),
    ],
)
def test_failure_names_the_counter_and_the_prediction(target, function, outputs, variable, prediction):
    model = target.model(function, BYTE, *outputs)
    with pytest.raises(CheckFailed) as caught:
        assert_agrees(model, same, inputs=ROWS)
    entries = dict(caught.value.entries)
    assert entries["grows"].startswith(f"{variable} by")
    assert f"at prediction {prediction:,} " in entries["found"]
    assert isinstance(caught.value, Fault) == (function == "runs_down")
    with pytest.raises(CheckFailed, match=f"at prediction {prediction:,} "):
        eval(entries["reproduce"], {"harness": harness, "model": model, "reference": same})
    assert_agrees(target.model(function, BYTE, *outputs, state=[variable]), same, inputs=ROWS)


def test_wrap_within_reach_is_shown_by_a_real_history_even_in_a_short_check(target):
    with pytest.raises(CheckFailed, match="left in the variable age") as caught:
        assert_agrees(target.model("wears_out", BYTE), same, inputs=[1])
    assert len(caught.value.input) == 2**16


def test_budget_holds_at_any_age(target):
    with pytest.raises(CheckFailed, match=r"(?s)the budget is 100 cycles.*at prediction 50,000,001 "):
        assert_budget(target.model("slows_down", BYTE), cycles=100, inputs=ROWS)


def test_slow_index_that_is_never_set_back_fails_though_it_writes_over_other_variables(target):
    with pytest.raises(Fault, match="with the counting variables set forward"):
        assert_agrees(target.model("logs_for_ever", BYTE), same, inputs=ROWS)


@pytest.mark.parametrize(
    "function",
    [
        "counts",
        "queues",
        "logs",
        "saturates",
        "sets_up_once",
        "steps_through",
        "logs_a_day",
        "ends_a_week",
        "hears_often",
    ],
)
def test_harmless_counter_or_index_passes_and_leaves_the_target_as_it_was(target, function):
    model = target.model(function, BYTE)
    target.write("uses", 77)
    assert assert_agrees(model, same, inputs=ROWS).inputs_tried == len(ROWS)
    assert target.read("uses") == 77
    target.reset()
