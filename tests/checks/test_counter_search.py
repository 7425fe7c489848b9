"""Counters are found wherever a prediction keeps them, whether or not the debug information describes them."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Input, assert_agrees

# Each idiom works on one `struct state`, and each place keeps that struct somewhere else.
SOURCE = """
#include <stdint.h>
#include <stdlib.h>
struct state {
    uint16_t small, gain;
    uint32_t now, due;
    int32_t count;
    uint64_t ticks, deadline;
    float seconds;
    int8_t *next, ring[1000];
};
#define KEEP __asm__ volatile("" ::: "memory")
#define IDIOM(name) \\
    static int name(struct state *s, int8_t x); \\
    int name##_variable(int8_t x) { return name(&whole, x); } \\
    int name##_arena(int8_t x) { return name((struct state *)(arena + 16), x); } \\
    int name##_union(int8_t x) { return name(&either.state, x); } \\
    int name##_heap(int8_t x) { return name(block ? block : (block = calloc(1, sizeof *block)), x); } \\
    int name##_buffer(int8_t x, struct state *kept) { return name(kept, x); } \\
    static int name(struct state *s, int8_t x)
struct state whole, *block;
_Alignas(8) uint8_t arena[2000];
union { float other[20]; struct state state; } either;
void *_sbrk(int step) { static char *top = (char *)0x20010000; return (top += step) - step; }

IDIOM(goes_negative) { s->count = (uint32_t)s->count + 1; return s->count < 0 ? 0 : x; }
IDIOM(times_out) { uint32_t before = s->now; s->now += 1024; return s->now > before ? x : 0; }
IDIOM(counts_down) { s->count = (uint32_t)s->count - 3; return s->count > 0 ? 0 : x; }

IDIOM(beside_a_gain) { s->small++; KEEP; return x + s->gain; }
IDIOM(beside_a_word) { s->now += 1000; KEEP; return x + s->due; }
IDIOM(waits_in_64_bits) {
    s->count = (uint32_t)s->count + 1;
    s->ticks += 1000;
    int is_early = s->ticks < s->deadline;
    s->deadline = s->ticks + 900;
    return is_early ? 0 : x;
}
IDIOM(adds_floats) { s->seconds = (s->seconds ? s->seconds : 4096) + 0.01f; return s->seconds > 0 ? x : 0; }
IDIOM(indexes) { s->ring[s->now] = x; KEEP; x = s->ring[s->now]; if (++s->now == 1000) s->now = 0; return x; }
IDIOM(points) {
    if (!s->next || s->next == s->ring + 1000) s->next = s->ring;
    *s->next = x; KEEP;
    return *s->next++;
}
"""
PLACES = ["variable", "arena", "union", "heap", "buffer"]
ROWS = [5, -100, 7]


@pytest.fixture(scope="module", params=["-g", "-g0"])
def target(request, compile_text, gcc):
    return harness.Emulator(compile_text(SOURCE, "stm32f4", compiler=gcc, flags=[request.param]))


def has_types(target):
    return target.image.function("times_out_buffer").signature is not None


def model_of(target, idiom, place, **options):
    kept = [target.read("whole") if has_types(target) else np.zeros(2000, np.uint8)] if place == "buffer" else []
    align = {"align": 8} if kept else {}
    return target.model(f"{idiom}_{place}", Input(np.int8), *kept, returns=np.int32, **align, **options)


def same(x):
    return x


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_time_stamp_that_wraps_fails_in_any_place(target, place, stream):
    with pytest.raises(CheckFailed, match=f"(?s)by 1,024 with each prediction.*at prediction {2**22:,} "):
        assert_agrees(model_of(target, "times_out", place), same, inputs=ROWS, stream=stream)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("idiom", "prediction"), [("goes_negative", 2**31), ("counts_down", 2**31 // 3 + 1)])
def test_signed_counter_fails_in_any_place(target, idiom, prediction, place):
    with pytest.raises(CheckFailed, match=f"at prediction {prediction:,} "):
        assert_agrees(model_of(target, idiom, place), same, inputs=ROWS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "idiom", ["beside_a_gain", "beside_a_word", "waits_in_64_bits", "adds_floats", "indexes", "points"]
)
def test_sound_firmware_passes_in_any_place(target, idiom, place, stream):
    assert assert_agrees(model_of(target, idiom, place), same, inputs=ROWS, stream=stream).inputs_tried == len(ROWS)


@pytest.mark.parametrize(
    ("place", "described", "bare"),
    [("variable", "whole.now", "whole+4"), ("arena", "arena+20", "arena+20"), ("buffer", "kept.now", "+4")],
)
def test_failure_names_the_counter_and_its_remedy_works(target, place, described, bare):
    with pytest.raises(CheckFailed) as caught:
        assert_agrees(model_of(target, "times_out", place), same, inputs=ROWS)
    entries = dict(caught.value.entries)
    assert f"{described if has_types(target) else bare} by" in entries["grows"]
    state = eval(entries["remedy"].partition("state=")[2])
    assert assert_agrees(model_of(target, "times_out", place, state=state), same, inputs=ROWS).inputs_tried == len(ROWS)


def test_counter_in_the_heap_is_named_by_its_place(target):
    with pytest.raises(CheckFailed, match=r"(?s)0x20010000\+\d+ by 1,024.*name it in the model's\s+state="):
        assert_agrees(model_of(target, "times_out", "heap"), same, inputs=ROWS)


def test_counter_with_several_steady_bytes_is_one_counter(compile_text):
    source = "unsigned now; int wraps(signed char x) { return (now += 257) < 257 ? 0 : x; }"
    model = harness.Emulator(compile_text(source, flags=["-g0"])).model("wraps", Input(np.int8), returns=np.int32)
    with pytest.raises(CheckFailed) as caught:
        assert_agrees(model, same, inputs=ROWS)
    assert [text for label, text in caught.value.entries if label == "grows"] == ["now by 257 with each prediction"]


@pytest.mark.parametrize(
    ("flag", "variables"),
    [
        ("-g", "struct { unsigned sums[300], calls; } s;\n#define sums s.sums\n#define calls s.calls"),
        ("-g0", "unsigned sums[300] = {1}; unsigned calls = 1;"),
        ("-g0", '__asm__(".data; sums: .space 1200; .text"); extern unsigned sums[]; unsigned calls = 1;'),
    ],
    ids=["in one struct", "with no types", "with no variable"],
)
def test_array_of_growing_sums_does_not_hide_the_counter_behind_it(compile_text, flag, variables):
    source = f"""{variables}
    int wraps(signed char x) {{ for (int i = 0; i < 300; i++) sums[i] += 2; return ++calls ? x : 0; }}"""
    model = harness.Emulator(compile_text(source, flags=[flag])).model("wraps", Input(np.int8), returns=np.int32)
    with pytest.raises(CheckFailed, match="calls by 1 with each prediction"):
        assert_agrees(model, same, inputs=ROWS)


def test_buffer_starts_from_what_the_test_gave(compile_text):
    source = "int expires(signed char x, unsigned *left) { return (*left)-- ? x : 0; }"
    model = harness.Emulator(compile_text(source)).model("expires", Input(np.int8), [3_000_000])
    with pytest.raises(CheckFailed, match="at prediction 3,000,001 "):
        assert_agrees(model, same, inputs=ROWS)


def test_bit_field_is_set_forward_without_its_neighbour(compile_text):
    source = """
    struct { unsigned gain : 8, calls : 24; } high = {1, 0};
    struct { unsigned calls : 20, gain : 12; } low = {77, 1};
    int wraps(signed char x) { return ++high.calls ? x * high.gain : 0; }
    int counts(signed char x) { low.calls++; return x * low.gain; }
    """
    mcu = harness.Emulator(compile_text(source))
    assert assert_agrees(mcu.model("counts", Input(np.int8)), same, inputs=ROWS).inputs_tried == len(ROWS)
    with pytest.raises(CheckFailed, match=f"at prediction {2**24:,} "):
        assert_agrees(mcu.model("wraps", Input(np.int8)), same, inputs=ROWS)


def test_buffer_too_large_to_watch_leaves_the_variables_watched(compile_text):
    source = "unsigned calls; int wraps(signed char x, char *table) { return ++calls ? x + table[0] : 0; }"
    model = harness.Emulator(compile_text(source)).model("wraps", Input(np.int8), np.zeros(9 << 20, np.uint8))
    with pytest.raises(CheckFailed, match="through the variable calls"):
        assert_agrees(model, same, inputs=ROWS)


def test_stream_tries_both_signs_of_a_counter_with_no_type(compile_text):
    source = "short seen; int warms_up(signed char x) { return seen++ < 10 ? 0 : x; }"
    model = harness.Emulator(compile_text(source, flags=["-g0"])).model("warms_up", Input(np.int8), returns=np.int32)
    with pytest.raises(CheckFailed, match=r"(?s)taken as signed.*at prediction 32,769"):
        assert_agrees(model, lambda x: np.where(np.arange(len(x)) < 10, 0, x), inputs=np.ones(40, int), stream=True)
