"""What a test can say about a function: its status, precondition, bounds, in-place buffers and instances."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import CheckFailed, HarnessError, InOut, Input, Output, Scratch, assert_agrees, assert_budget

SOURCE = """
#include <stdint.h>
#include <stdbool.h>
typedef enum { FINE, BUSY = 3, TOO_LARGE = -2 } outcome;
outcome limited(int8_t x, int8_t *y) { *y = x; return x > 100 ? TOO_LARGE : FINE; }
outcome busy(int8_t x, int8_t *y) { *y = x; return x & 1 ? BUSY : FINE; }
bool truthful(int8_t x, int8_t *y) { *y = x; return x < 100; }
int8_t *pointing(int8_t x, int8_t *y) { *y = x; return x < 100 ? y : 0; }
uint8_t less(const uint8_t *x) { return x[0] - x[1]; }
uint32_t square(uint32_t x) { return x * x; }
bool above(const uint8_t *x) { return (uint8_t)(x[0] - x[1]) > 5; }
int8_t third(int16_t x) { return x / 300; }
int8_t scores[4];
int32_t divide(int32_t a, int32_t b) { if (!b) __builtin_trap(); return b == 77 ? 0 : a / b; }
int32_t add(const int16_t *x) { return x[0] == 1007 && x[1] == 1 ? 0 : x[0] + x[1]; }
int32_t running(int8_t x) { static int32_t sum; if (x < 0) __builtin_trap(); return sum += x; }
void negate(int16_t *v) { for (int i = 0; i < 3; i++) v[i] = -v[i]; }
int halve(int16_t *v) { for (int i = 0; i < 3; i++) v[i] /= 2; return 0; }
int32_t tiny(int32_t x) { return x / 16; }
void copy(const float *x, float *y) { for (int i = 0; i < 90; i++) y[i] = x[i]; }
int8_t first(const int8_t *x) { return x[0]; }
typedef struct { const int16_t *taps; int16_t *line, *end; int32_t calls; } fir;
void fir_init(fir *f, const int16_t *taps, int16_t *line) {
    *f = (fir){taps, line, line + 2}; line[0] = 9; line[1] = 0;
}
int32_t fir_step(fir *f, int16_t x) {
    f->calls++; f->end[-1] = f->line[0]; f->line[0] = x;
    return f->taps[0] * f->line[0] + f->taps[1] * f->line[1];
}
"""
WIDE = """
void layer(const short *x, const signed char *w, int *y) {
    for (int u = 0; u < 16; u++) {
        unsigned sum = 0;
        for (int i = 0; i < 2048; i++) sum += x[i] * *w++;
        y[u] = (int)sum > 0 ? (int)sum >> 8 : 0;
    }
}"""
BYTE = Input(np.int8)
WORD = Input(np.int32)


@pytest.fixture(scope="module")
def mcu(compile_text):
    return harness.Emulator(compile_text(SOURCE, "stm32f4"))


@pytest.fixture(scope="module", params=["emulator", "board"])
def either(request, mcu, compile_text):
    if request.param == "emulator":
        yield mcu
    else:
        with harness.Board(compile_text(SOURCE, "stm32f4"), "virtual", board="stm32f4") as board:
            yield board


def same(x):
    return x


def failure(check, *arguments, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*arguments, **{"seed": 1, **options})
    return caught.value


@pytest.mark.parametrize(
    ("function", "first", "text"),
    [
        ("limited", 101, "-2 (TOO_LARGE); success is 0 (FINE)"),
        ("truthful", 100, "false; success is true"),
        ("pointing", 100, "a null pointer"),
    ],
)
def test_error_status_fails_any_check(mcu, function, first, text):
    model = mcu.model(function, BYTE, Output(np.int8))
    for error in (failure(assert_agrees, model, same), failure(assert_budget, model, cycles=999)):
        assert (error.input, isinstance(error, HarnessError)) == (first, True)
        assert f"returns the status {text}" in str(error)
        assert "status=None" in str(error)
    assert_agrees(model, same, inputs=[1, 99])
    assert len(model.run([127]).values) == 1


def test_status_can_be_stated(mcu):
    def model(**options):
        return mcu.model("busy", BYTE, Output(np.int8), **options)

    for status in (None, (0, "BUSY")):
        assert_agrees(model(status=status), same)
    assert failure(assert_agrees, model(status="BUSY"), same).input == 0
    truthful = mcu.model("truthful", BYTE, Output(np.int8), returns=Output(np.bool_))
    assert_agrees(truthful, lambda x: (x, x < 100))
    assert failure(assert_budget, mcu.model("tiny", WORD, status=0), cycles=99).input == 16
    for options, message in [({"status": "OK"}, "one of FINE"), ({"status": 0.5}, "whole numbers")]:
        with pytest.raises(HarnessError, match=message):
            model(**options)
    with pytest.raises(HarnessError, match="no status"):
        mcu.model("negate", InOut(np.int16, 3), status=0)


@pytest.mark.parametrize(
    ("function", "spec", "reference"),
    [
        ("less", Input(np.uint8, 2), lambda x: x[:, 0] - x[:, 1]),
        ("above", Input(np.uint8, 2), lambda x: x[:, 0] - x[:, 1] > 5),
        ("square", Input(np.uint32, max_value=10**6), lambda x: x * x),
    ],
)
def test_reference_that_wraps_passes_only_as_raw(mcu, function, spec, reference):
    model = mcu.model(function, spec)
    assert "the reference wraps in uint" in str(failure(assert_agrees, model, reference, examples=500))
    assert_agrees(model, reference, raw=True, examples=500)


def test_reference_that_needs_its_types_or_rounds_does_not_wrap(mcu):
    def strict(x):
        assert x.dtype == np.int8
        return x[:, 0]

    model = mcu.model("first", Input(np.int8, 2))
    for reference in (strict, lambda x: np.frombuffer(x.tobytes(), np.int8)[: 2 * len(x) : 2]):
        assert_agrees(model, reference, examples=500)
    assert_agrees(mcu.model("third", Input(np.int16)), lambda x: np.trunc(x * np.float32(1 / 300)), atol=1)


def test_outputs_may_not_overlap(mcu):
    for second in ("&scores[0]", "&scores[1]"):
        with pytest.raises(HarnessError, match="overlap"):
            mcu.model("tiny", WORD, Output(np.int8, 2, at="&scores[0]"), Output(np.int8, 2, at=second))
    mcu.model("tiny", WORD, Output(np.int8, 2, at="&scores[0]"), Output(np.int8, 2, at="&scores[2]"))


SMALL = st.integers(0, 99)


@pytest.mark.parametrize("inputs", [None, "all", st.tuples(SMALL, SMALL), ([5, 80, 80], [0, 77, 2])])
def test_where_skips_rows(mcu, inputs):
    top = 99 if inputs is not None else 10**6
    model = mcu.model("divide", *[Input(np.int32, min_value=0, max_value=top)] * 2)
    options = {"inputs": inputs, "examples": 2000 if inputs is None else 200, "effort": 0.002}
    seen = assert_agrees(model, np.floor_divide, where=lambda a, b: (b != 0) & (b != 77), **options)
    assert seen.inputs_tried > 0
    assert seen.inputs_skipped > 0
    if not isinstance(inputs, st.SearchStrategy):
        error = failure(assert_agrees, model, np.floor_divide, where=lambda a, b: (b != 0) & (a >= 80), **options)
        assert error.input == (80, 77)
        assert "where=where" in str(error)
    with pytest.raises(HarnessError, match=r"none of .* met where="):
        assert_agrees(model, np.floor_divide, where=lambda a, b: b < 0, **options)


def test_where_in_a_stream_and_of_the_wrong_shape(mcu):
    model = mcu.model("running", BYTE)
    assert_agrees(model, np.cumsum, where=lambda x: x >= 0, stream=True, effort=0.02)
    error = failure(assert_agrees, model, lambda x: np.cumsum(x) % 1000, where=lambda x: x >= 0, stream=True)
    assert error.input.min() >= 0
    for where in (lambda x: True, lambda x: x, 5):
        with pytest.raises(HarnessError, match="where="):
            assert_budget(model, cycles=99, where=where)


def test_bounds_per_element(mcu):
    def reference(x):
        assert (x >= [1000, 0, -9000]).all()
        assert (x <= [1010, 1, 9000]).all()
        return x[:, 0] + x[:, 1]

    spec = Input(np.int16, 3, min_value=[1000, 0, -9000], max_value=[1010, 1, 9000])
    assert failure(assert_agrees, mcu.model("add", spec), reference, examples=2000).input.tolist() == [1007, 1, 0]
    pair = mcu.model("add", Input(np.int16, 2, min_value=[-4, 0], max_value=[5, 2]))
    assert assert_agrees(pair, lambda x: x.sum(1), inputs="all").inputs_tried == 30
    assert_agrees(pair, lambda x: x.sum(1), stream=True, effort=0.01)
    with pytest.raises(HarnessError, match=r"element 1 .* must lie in 0..2, but is 4"):
        pair.run([[4, 4]])
    with pytest.raises(HarnessError, match="broadcasts"):
        Input(np.int16, 3, min_value=[1, 2])


def test_in_place(either):
    rows = [[2, -4, 6], [8, 0, -32768]]
    model = either.model("negate", Input(np.int16, 3))
    assert failure(assert_agrees, model, lambda v: -1.0 * v, inputs=rows).input.tolist() == rows[1]
    assert_agrees(model, lambda v: -1.0 * v, inputs=rows[:1])
    assert_agrees(either.model("halve", InOut(np.int16, 3, scale=2)), same, inputs=rows)
    with pytest.raises(HarnessError, match="cannot change it"):
        either.model("first", InOut(np.int8, 1))


def test_instance_lives_across_calls(either):
    def filtered(x):
        return x + 10.0 * np.r_[2, x[:-1]]

    instance = either.call("fir_init", Output(dict), [1, 10], Scratch(4)).outputs[0]
    assert [either.call("fir_step", instance, x).value for x in (1, 2)] == [91, 12]
    assert instance["calls"] == 2
    model = either.model("fir_step", instance, Input(np.int16))
    assert_agrees(model, filtered, stream=True, inputs=[3, 4, 5])
    assert "buffer f.line" in str(failure(assert_agrees, model, lambda x: x + 20.0, inputs=[3, 4]))
    assert either.call("fir_step", instance, 0).value == 20


def test_stream_says_when_scratch_was_meant_to_last(compile_text):
    source = "int delay(int *line, signed char x) { int y = *line; *line = x; return y; }"
    model = harness.Emulator(compile_text(source)).model("delay", Scratch(4), BYTE)
    assert "pass a NumPy array for line" in str(failure(assert_agrees, model, lambda x: np.r_[0, x[:-1]], stream=True))
    assert "Scratch" not in str(failure(assert_agrees, model, same, stream=True))


@settings(max_examples=3)
@given(st.integers(16, 99))
def test_strategy_inside_given(mcu, least):
    model = mcu.model("tiny", WORD)
    assert_agrees(model, lambda x: x // 16, inputs=st.integers(0, least), examples=10)
    assert failure(assert_agrees, model, lambda x: 0 * x, inputs=st.integers(least, 999)).input == least


@pytest.mark.parametrize("inputs", [None, "all", np.arange(10**6)])
def test_failure_gives_the_worst_error_seen(mcu, inputs):
    model = mcu.model("tiny", Input(np.int32, min_value=0, max_value=10**6))
    text = str(failure(assert_agrees, model, same, atol=2.5, inputs=inputs))
    assert "is off by 3;" in text
    assert float(text.split("worst seen:  off by ")[1].split(",")[0]) > 900_000


def test_failure_marks_the_element_in_short_lines_with_enough_digits(mcu):
    model = mcu.model("copy", Input(np.float32, 90), Output(np.float32, 90))
    text = str(
        failure(assert_agrees, model, lambda x: x + 1e-6 * (np.arange(90) == 61), inputs=[np.arange(90) + 0.125])
    )
    assert "at element 61" in text
    assert "60.125, >>61.125<<, 62.125" in text
    assert ">>61.125001<<" in text
    assert max(map(len, text.splitlines())) <= 120


def test_signs_of_a_wide_layer_come_from_the_reference(compile_text, monkeypatch):
    monkeypatch.setattr("harness.checks.shrink.MAX_SECONDS", 0)
    rng = np.random.default_rng(0)
    weights = rng.integers(-40, 41, (16, 2048)).astype(np.int8)
    weights[11] = rng.choice([-36, 36], 2048)  # the one neuron that can overflow, and only with 95 % of its signs
    model = harness.Emulator(compile_text(WIDE)).model("layer", Input(np.int16, 2048), weights, Output(np.int32, 16))
    error = failure(
        assert_agrees, model, lambda x: np.maximum(x @ weights.T.astype(float), 0) / 256, atol=1, examples=100
    )
    assert "at element 11" in str(error)


def test_stream_search_of_large_inputs_needs_little_memory(mcu):
    model = mcu.model("first", Input(np.int8, 16_000))
    tracemalloc.start()
    try:
        assert_agrees(model, lambda x: x[:, 0], stream=True, seed=1, effort=0.25)
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()
