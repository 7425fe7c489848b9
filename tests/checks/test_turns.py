"""Checks reach the prediction at which firmware acts on a counter, however the code tests for it."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Input, Output, assert_agrees, assert_budget, find_slowest
from harness.checks import aged_rows, aged_streams

# Each idiom works once in N predictions. The work is slow in one function, and quick in its twin.
SOURCE = """
#include <stdint.h>
#define N 1234567
volatile int rounds;
#define WORK for (rounds = 0; rounds < effort; rounds++) {}
#define IDIOM(name, ...) \\
    int name##_slowly(int8_t x) { enum { effort = 500 }; __VA_ARGS__ return x; } \\
    int name##_quickly(int8_t x) { enum { effort = 1 }; __VA_ARGS__ return x; }
IDIOM(equals, static uint32_t n; if (++n == N) { n = 0; WORK })
IDIOM(reaches, static uint32_t n; if (++n >= N) { n = 0; WORK })
IDIOM(runs_out, static uint32_t left = N; if (--left == 0) { left = N; WORK })
IDIOM(rises_to_zero, static int32_t n = -N; if (++n == 0) { n = -N; WORK })
IDIOM(meets_a_setting, static volatile uint32_t n, limit = N; if (++n == limit) { n = 0; WORK })
IDIOM(keeps_time, static uint32_t ms; if ((ms += 10) == 10 * N) { ms = 0; WORK })
IDIOM(divides, static uint32_t n = 33; if (++n / 100 >= 12346) { n = 0; WORK })
IDIOM(is_wide, static uint64_t n = 0x1306A0 - N; if (++n == 0x1306A0) { n = 0; WORK })
IDIOM(has_timers, static uint32_t n[3]; static const uint32_t limits[3] = {3 * N, 2 * N, N};
    for (volatile int i = 0; i < 3; i++) if (++n[i] == limits[i]) { n[i] = 0; if (i == 2) WORK })
IDIOM(guards_its_index, static uint32_t n; if (n >= N) __builtin_trap(); if (++n == N) { n = 0; WORK })
IDIOM(takes_a_remainder, static uint64_t n; if (++n % 1000000 == 0) WORK)
IDIOM(soon, static uint32_t n; if (++n == 100003) { n = 0; WORK })

int catches_up(int8_t x) {
    static volatile uint64_t now, done;
    for (rounds = 0, now++; now - done > 600 && rounds < 500; rounds++) {}
    if (now % 2 == 0) done = now;
    return x;
}
int works_in_batches(int8_t x) {
    static uint64_t now, done;
    if (++now % 100 == 0) {
        for (rounds = 0; rounds < now - done && rounds < 5000; rounds++) {}
        done = now;
    }
    return x;
}
int overflows_in_batches(int8_t x) {
    static uint64_t now, done;
    if (++now % 100 == 0) {
        if (now - done > 100) __builtin_trap();
        done = now;
    }
    return x;
}
int8_t window[40009];
int fills_a_window(int8_t x) {
    static uint32_t n, filled;
    ((volatile int8_t *)window)[filled++] = x;
    if (++n % sizeof window == 0) filled = 0;
    return x;
}
int wraps_in_batches(int8_t x) { static uint32_t calls; if (!++calls) __builtin_trap(); return works_in_batches(x); }
int wraps_and_overflows(int8_t x) { static uint32_t n; if (!++n) __builtin_trap(); return overflows_in_batches(x); }
int is_slow_out_of_range(int8_t x) {
    static uint32_t n;
    if (n > N) for (rounds = 0; rounds < 500; rounds++) {}
    if (++n == N) n = 0;
    return x;
}
int skips_one(int8_t x) { static uint32_t n; if (++n == N) { n = 0; return 0; } return x; }
int loops(int8_t x) {
    static uint32_t n;
    for (rounds = 0; rounds < 500000; rounds++) {}
    if (++n == N) { n = 0; return 0; }
    return x;
}
"""
IN_A_HANDLER = """
#include <stdint.h>
volatile int8_t sample, result;
uint32_t samples;
__attribute__((noinline)) void publish(void) { __asm__ volatile(""); }
__attribute__((noinline)) void rest(void) { __asm__ volatile("wfi"); }
void convert(void) { result = sample; if (++samples == 1234567) samples = result = 0; }
static void start(void) {
    *(volatile uint32_t *)0xE000E100 = 1;
    for (samples = 0;; publish()) rest();
}
__attribute__((section(".vectors"), used)) static void *const vectors[17] = {(void *)0x20001000, start, [16] = convert};
"""
IDIOMS = [
    "equals",
    "reaches",
    "runs_out",
    "rises_to_zero",
    "meets_a_setting",
    "keeps_time",
    "divides",
    "is_wide",
    "has_timers",
    "guards_its_index",
]
BUDGET = {"instructions": 500, "inputs": [5, -100, 7]}
BYTE = Input(np.int8)


@pytest.fixture(scope="module", params=["cortex-m4", "cortex-m0plus", "hazard3"])
def target(request, compile_text):
    return harness.Emulator(compile_text(SOURCE, request.param))


@pytest.fixture(autouse=True)
def short_histories(monkeypatch):
    """No real history reaches a turn, as for a large network."""
    for module in (aged_rows, aged_streams):
        monkeypatch.setattr(module, "MOST_HISTORY_SECONDS", 0.0001)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("idiom", IDIOMS)
def test_rare_work_is_held_to_the_budget(target, idiom, stream):
    with pytest.raises(CheckFailed, match=r"(?s)the budget is 500.*at prediction 1,234,567 "):
        assert_budget(target.model(f"{idiom}_slowly", BYTE), stream=stream, **BUDGET)
    assert assert_budget(target.model(f"{idiom}_quickly", BYTE), stream=stream, **BUDGET).inputs_tried == 3


@pytest.mark.parametrize("stream", [False, True])
def test_work_at_each_multiple_of_a_round_number_is_held_to_the_budget(target, stream):
    budget = BUDGET | {"instructions": 1500, "stream": stream}
    with pytest.raises(CheckFailed, match=r"at prediction \d+,000,000 "):
        assert_budget(target.model("takes_a_remainder_slowly", BYTE), **budget)
    assert assert_budget(target.model("takes_a_remainder_quickly", BYTE), **budget).inputs_tried == 3


@pytest.mark.parametrize("stream", [False, True])
def test_rare_work_counts_as_the_slowest_but_what_only_a_jump_in_age_causes_does_not(target, stream):
    def slowest(function):
        return find_slowest(target.model(function, BYTE), inputs=BUDGET["inputs"], stream=stream).spread()[2]

    assert slowest("equals_slowly") > 2000
    assert slowest("catches_up") < 100
    assert slowest("works_in_batches") < 5000
    assert slowest("is_slow_out_of_range") < 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("function", ["works_in_batches", "overflows_in_batches"])
def test_backlog_that_only_a_jump_in_age_causes_is_no_failure(target, function, stream):
    model = target.model(function, BYTE)
    assert assert_budget(model, stream=stream, **BUDGET | {"instructions": 3000}).inputs_tried == 3


@pytest.mark.parametrize("stream", [False, True])
def test_index_that_another_counter_sets_back_passes(target, stream):
    assert assert_budget(target.model("fills_a_window", BYTE), stream=stream, **BUDGET).inputs_tried == 3


@pytest.mark.parametrize("function", ["wraps_in_batches", "wraps_and_overflows"])
def test_backlog_does_not_hide_a_later_wrap(target, function):
    with pytest.raises(CheckFailed, match=f"at prediction {2**32:,} "):
        assert_budget(target.model(function, BYTE), **BUDGET | {"instructions": 3000})


def test_turn_that_is_nearer_than_an_index_could_go_is_reported_too(target):
    with pytest.raises(CheckFailed, match="at prediction 100,003 "):
        assert_budget(target.model("soon_slowly", BYTE), **BUDGET)


def test_turn_beyond_a_promised_reset_is_not_tried(target):
    model = target.model("equals_slowly", BYTE)
    assert assert_budget(model, stream=True, reset_every=1_234_566, **BUDGET).inputs_tried == 3
    with pytest.raises(CheckFailed, match="pass reset_every"):
        assert_budget(model, stream=True, reset_every=1_234_567, **BUDGET)


@pytest.mark.parametrize("function", ["skips_one", "loops"])
def test_output_must_not_change_at_a_turn(target, function):
    with pytest.raises(CheckFailed, match=r"(?s)depends on how many predictions.*at prediction 1,234,567 "):
        assert_agrees(target.model(function, BYTE), lambda x: x, inputs=[5])


def test_counter_of_an_interrupt_handler_is_followed_to_its_turn(compile_text):
    mcu = harness.Emulator(compile_text(IN_A_HANDLER), boot="rest")
    mcu.run_for(cycles=100)
    path = mcu.model("publish", Input(np.int8, at="sample"), Output(np.int8, at="result"), interrupt=0)
    with pytest.raises(CheckFailed, match="at prediction 1,234,567 "):
        assert_agrees(path, lambda x: x, inputs=[5])
