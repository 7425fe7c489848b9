"""A stream's check fails firmware that breaks where a counter overflows, and passes counters that wrap safely."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Fault, HarnessError, Input, Output, assert_agrees, assert_budget, assert_statistics
from harness.checks import aged_streams

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
#define RING(name, type, size, index, advance) \\
    type name##_n; int8_t name##_ring[size]; \\
    int name(int8_t x) { \\
        type n = name##_n; int sum = 0; \\
        name##_ring[index] = x; name##_n = advance; \\
        for (int i = 0; i < size; i++) sum += name##_ring[i]; \\
        return sum; \\
    }
RING(ring_of_5, uint16_t, 5, n % 5, n + 1)
RING(ring_of_5_by_byte, uint8_t, 5, n % 5, n + 1)
RING(ring_of_5_by_word, uint32_t, 5, n % 5, n + 1)
RING(ring_of_8, uint16_t, 8, n & 7, n + 1)
RING(ring_of_256, uint8_t, 256, n, n + 1)
RING(ring_of_500, uint16_t, 500, n, n == 499 ? 0 : n + 1)

int8_t line[301]; uint16_t at;
int delays(int8_t x) { int8_t old = line[at]; line[at] = x; if (++at >= 300) at = 0; return old; }
int delays_too_long(int8_t x) { int8_t old = line[at]; line[at] = x; if (++at > 300) at = 0; return old; }
int slews(int8_t x, unsigned period) {
    static int last;
    if (++at == period) at = 0;
    return last = x > last + 20 ? last + 20 : x < last - 20 ? last - 20 : x;
}
int adds_up_for_a_while(int8_t x) { static int32_t sum; if (++at == 300) at = sum = 0; return sum += x + 100; }

uint16_t seen, seen_safely, seen_slowly;
int warms_up(int8_t x) { return seen++ < 10 ? 0 : x; }
int warms_up_once(int8_t x) { int n = seen_safely; if (n < 0xFFFF) seen_safely++; return n < 10 ? 0 : x; }
int16_t signed_count;
int warms_up_signed(int8_t x) { return signed_count++ < 10 ? 0 : x; }
int slows_down(int8_t x) { if (++seen_slowly == 0) for (volatile int i = 0; i < 100; i++) {} return x; }
uint16_t beat;
int decimates(int8_t x) { return beat++ % 10 ? 0 : x; }

uint32_t now_us, due_us, last_us, of_day_ms;
int waits(int8_t x) { now_us += 1000; if (now_us < due_us) return 0; due_us = now_us + 100; return x; }
int waits_safely(int8_t x) { now_us += 1000; if (now_us - last_us < 9999) return 0; last_us += 10000; return x; }
int traps(int8_t x) { uint32_t before = now_us; now_us += 1000; if (now_us < before) __builtin_trap(); return x; }
int tidies_up(int8_t x) { int is_due = !(now_us & 0xFFFFF); now_us += 16; return is_due ? 0 : x; }
int greets_the_day(int8_t x) {
    uint32_t ms = of_day_ms;
    of_day_ms = ms == 86399990 ? 0 : ms + 10;
    return ms < 100 ? 0 : x;
}

int32_t sum, count;
int averages(int8_t x) { sum = (uint32_t)sum + x; return sum / ++count; }
int16_t total;
int adds_up(int8_t x) { return total += x; }
uint8_t serial;
void numbers(int8_t x, int16_t y[2]) { y[0] = x; y[1] = serial++; }
uint32_t phase;
int blinks(int8_t x) { int on = phase < 0x80000000u; phase += 64; return on ? x : 0; }

uint32_t logged;
int8_t journal[2000];
int logs(int8_t x) { if (logged >= sizeof journal) __builtin_trap(); return journal[logged++] = x; }
int logs_blindly(int8_t x) { return journal[logged++] = x; }
uint16_t alike; int8_t before;
static int count_alike(int8_t x) { alike = x == before ? alike + 1 : 0; before = x; return alike; }
int watches(int8_t x) { if (count_alike(x) > 900) __builtin_trap(); return x; }
int watches_closely(int8_t x) { if (count_alike(x) > 20) __builtin_trap(); return x; }
int watches_patiently(int8_t x) { if (count_alike(x) > 5000) __builtin_trap(); return x; }
int settles(int8_t x) { return count_alike(x) ? x : 0; }
uint16_t uses, slot; uint8_t is_used;
int stops(int8_t x) { if (is_used && !uses) __builtin_trap(); is_used = 1; if (uses < 0xFFFF) uses++; return x; }
uint32_t now, heard;
int catches_up(int8_t x) { if (++now % 2 == 0) heard = now; if (now - heard > 600000) __builtin_trap(); return x; }
uint32_t to_go = 20000;
int reloads(int8_t x) { if (--to_go == 0) to_go = 20000; if (to_go > 20000) __builtin_trap(); return x; }
int cycles(int8_t x) { if (slot > 9973) __builtin_trap(); if (++slot == 9973) slot = 0; return x; }
"""
BYTE = Input(np.int8)
ROWS = np.random.default_rng(0).integers(-100, 128, 40)


@pytest.fixture(scope="module")
def target(compile_text):
    return harness.Emulator(compile_text(SOURCE))


@pytest.fixture
def slow(monkeypatch):
    """No real stream reaches an overflow of 16 bits, as for a large network."""
    monkeypatch.setattr(aged_streams, "MOST_HISTORY_ROWS", 1000)


def same(x):
    return x


def moving_sum(size):
    return lambda x: np.convolve(x.astype(int), np.ones(size, int))[: len(x)]


def only_where(condition):
    return lambda x: np.where(condition(np.arange(len(x))), x, 0)


def mean(x):
    return np.trunc(np.cumsum(x.astype(int)) / np.arange(1, len(x) + 1))


warmed_up = only_where(lambda n: n >= 10)

BROKEN = [
    ("ring_of_5", moving_sum(5), "ring_of_5_n", 2**16 + 1),
    ("ring_of_5_by_byte", moving_sum(5), "ring_of_5_by_byte_n", 2**8 + 1),
    ("warms_up", warmed_up, "seen", 2**16 + 1),
    ("warms_up_signed", warmed_up, "signed_count", 2**15 + 1),
    ("decimates", only_where(lambda n: n % 10 == 0), "beat", 2**16 + 1),
    ("settles", lambda x: np.where(np.diff(x, prepend=0) == 0, x, 0), "alike", 2**16 + 1),
    ("waits", same, "now_us", 2**32 // 1000 + 1),
    ("traps", same, "now_us", 2**32 // 1000 + 1),
    ("averages", mean, "sum", 2**31 // ROWS.max() + 1),
]
SOUND = [
    ("ring_of_8", moving_sum(8)),
    ("ring_of_256", moving_sum(256)),
    ("ring_of_500", moving_sum(500)),
    ("ring_of_5_by_word", moving_sum(5)),  # it overflows after more than a week
    ("warms_up_once", warmed_up),
    ("waits_safely", only_where(lambda n: n % 10 == 9)),
    ("tidies_up", only_where(lambda n: n % 2**16 > 0)),
    ("greets_the_day", only_where(lambda n: n % 8_640_000 >= 10)),
    ("blinks", only_where(lambda n: n % 2**26 < 2**25)),
    ("adds_up", lambda x: np.cumsum(x.astype(int))),
    ("watches", same),  # which refuses a sensor that is stuck
    ("watches_closely", same),
    ("watches_patiently", same),
    ("catches_up", same),
    ("stops", same),
    ("cycles", same),
    ("reloads", same),
]


@pytest.mark.parametrize(("function", "reference", "variable", "prediction"), BROKEN)
def test_failure_names_the_counter_and_the_prediction(target, function, reference, variable, prediction):
    model = target.model(function, BYTE)
    with pytest.raises(CheckFailed, match=f"at prediction {prediction:,}") as caught:
        assert_agrees(model, reference, inputs=ROWS, stream=True)
    assert dict(caught.value.entries)["grows"].startswith(f"{variable} by")
    assert "why" not in dict(caught.value.entries)
    assert isinstance(caught.value, Fault) == (function == "traps")
    assert_agrees(model, reference, inputs=ROWS, stream=True, reset_every=prediction - 2)


@pytest.mark.parametrize(("function", "reference", "variable", "prediction"), [BROKEN[0], *BROKEN[2:4]])
def test_overflow_of_16_bits_is_found_in_a_slow_model_too(target, slow, function, reference, variable, prediction):
    with pytest.raises(CheckFailed, match=f"(?s)through the variable {variable}.*at prediction {prediction:,} "):
        assert_agrees(target.model(function, BYTE), reference, inputs=ROWS, stream=True)


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize(("function", "reference"), SOUND)
def test_counter_that_wraps_or_stops_safely_passes(target, request, is_slow, function, reference):
    if is_slow:
        request.getfixturevalue("slow")
    assert assert_agrees(target.model(function, BYTE), reference, inputs=ROWS, stream=True).inputs_tried == len(ROWS)


def test_ring_that_is_longer_than_the_tests_sequence_is_held_to_the_reference_where_it_starts_again(target):
    def delayed(x):
        return np.r_[np.zeros(300), x][: len(x)]

    assert assert_agrees(target.model("delays", BYTE), delayed, inputs=ROWS, stream=True).inputs_tried == 40
    model = target.model("delays_too_long", BYTE)
    with pytest.raises(CheckFailed, match="at prediction 301,"):
        assert_agrees(model, delayed, inputs=ROWS, stream=True)
    assert assert_agrees(model, delayed, inputs=ROWS, stream=True, reset_every=300).inputs_tried == 40


@pytest.mark.parametrize("period", [8, 300])
def test_leap_between_two_repeats_of_the_sequence_is_not_blamed_on_a_turn(target, period):
    gentle = [0, 10, 5, 5, 5, 5, 5, 20, 40, 60]
    assert assert_agrees(target.model("slews", BYTE, period), same, inputs=gentle, stream=True).inputs_tried == 10


def test_total_may_start_again_at_a_turn(target):
    model = target.model("adds_up_for_a_while", BYTE)
    assert assert_agrees(model, lambda x: np.cumsum(x + 100.0), inputs=ROWS, stream=True).inputs_tried == 40


def test_sequence_number_may_wrap(target):
    model = target.model("numbers", BYTE, Output(np.int16, 2))
    assert assert_agrees(model, lambda x: np.c_[x, np.arange(len(x))], inputs=ROWS, stream=True).inputs_tried == 40


def test_overflow_is_found_by_a_search_by_statistics_and_with_recorded_outputs(target):
    model = target.model("warms_up", BYTE)
    for check in (
        lambda: assert_agrees(model, warmed_up, stream=True, seed=1, examples=200),
        lambda: assert_agrees(model, warmed_up(ROWS), inputs=ROWS, stream=True),
        lambda: assert_agrees(model, lambda x: warmed_up(ROWS), inputs=ROWS, stream=True),
        lambda: assert_statistics(model, warmed_up, ROWS, stream=True, max_rmse=1),
    ):
        with pytest.raises(CheckFailed, match=r"at prediction 65,5[34]\d"):
            check()
    assert_statistics(model, warmed_up, ROWS, stream=True, reset_every=1000, max_rmse=1)


def test_budget_holds_at_an_overflow_but_does_not_judge_outputs(target):
    with pytest.raises(CheckFailed, match=r"(?s)the budget is 100 cycles.*at prediction 65,536"):
        assert_budget(target.model("slows_down", BYTE), cycles=100, inputs=ROWS, stream=True)
    assert_budget(target.model("waits", BYTE), cycles=100, inputs=ROWS, stream=True)


def test_index_that_nothing_sets_back_fails_unless_the_test_promises_a_reset(target):
    model = target.model("logs", BYTE)
    with pytest.raises(Fault, match=r"(?s)pass reset_every=.*at prediction 2,001"):
        assert_agrees(model, same, inputs=ROWS, stream=True)
    with pytest.raises(Fault, match="at prediction 2,001"):
        assert_agrees(model, same, inputs=ROWS, stream=True, reset_every=2001)
    assert_agrees(model, same, inputs=ROWS, stream=True, reset_every=2000)


def test_index_that_nothing_compares_fails_if_the_promised_reset_comes_too_late(target):
    model = target.model("logs_blindly", BYTE)
    with pytest.raises(Fault, match="pass reset_every="):
        assert_agrees(model, same, inputs=ROWS, stream=True, reset_every=10_000_000)
    assert assert_agrees(model, same, inputs=ROWS, stream=True, reset_every=2000).inputs_tried == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reset_every": 5}, "pass stream=True"), ({"reset_every": 0, "stream": True}, "reset_every")],
)
def test_reset_every_is_a_length_of_a_stream(target, options, message):
    with pytest.raises(HarnessError, match=message):
        assert_agrees(target.model("logs", BYTE), same, inputs=ROWS, **options)
