"""`assert_agrees`: tolerances and decisions, each source of inputs, shrinking, and the message of a failure."""

import numpy as np
import pytest
from hypothesis import strategies as st

import harness
from harness import CheckFailed, HarnessError, Input, Output, assert_agrees

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
int32_t same(int32_t x) { return x; }
int64_t same64(int64_t x) { return x; }
float samef(float x) { return x; }
int32_t clipped(int32_t x) { return x > 5000 ? 5000 : x; }
float clippedf(float x) { return x < -3 ? -3 : x; }
int32_t needle(const uint8_t *in) { return in[0] == 201 && in[1] == 7; }
int16_t narrow_sum(const uint8_t *in) { int16_t sum = 0; for (int i = 0; i < 1000; i++) sum += in[i]; return sum; }
void both(int8_t a, const int8_t *b, int16_t *sum, int16_t *pair) {
    *sum = a + b[0]; pair[0] = a; pair[1] = b[1] < 90 ? b[1] : 0;
}
void quantised(uint8_t x, int8_t *out) { out[0] = x / 2 - 100; out[1] = -50; }
void slow(uint8_t n) { for (volatile int i = 0; i < n; i++) {} }
int running(uint8_t x) { static uint16_t sum; return sum += x * 16; }
"""


@pytest.fixture(scope="module")
def target(compile_text):
    return harness.Emulator(compile_text(SOURCE))


@pytest.fixture
def same(target):
    return target.model("same", Input(np.int32))


def identity(x):
    return x


def failure(check, *arguments, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*arguments, **{"seed": 1, **options})
    return caught.value


@pytest.mark.parametrize("inputs", [None, st.integers(0, 10**6), "all"], ids=["search", "strategy", "all"])
def test_failure_is_shrunk_to_the_boundary(target, inputs):
    model = target.model("clipped", Input(np.int32, min_value=-10, max_value=10**6))
    assert failure(assert_agrees, model, identity, atol=10, inputs=inputs).input == 5011


def test_message_has_everything_and_its_last_line_fails_again(target):
    model = target.model("quantised", Input(np.uint8), Output(np.int8, 2, scale=2, zero_point=-100))

    def reference(x):
        return np.stack([x, np.full(len(x), 100)], 1)

    assert assert_agrees(model, reference, atol=1).worst_error == 1
    error = failure(assert_agrees, model, reference, atol=0.5)
    lines = [" ".join(line.split()) for line in str(error).splitlines()]
    assert lines[:8] == [
        "quantised is off by 1 at element 0; 0.5 is allowed",
        "input: 1",
        "raw output: [-100, -50]",
        "real output: [0, 100]",
        "reference: [1, 100]",
        "error: [1, 0]",
        "why: rounding, and no jump: the error only creeps past the tolerance, from 0 to 1; input = 0 still passes",
        "target: main.elf on cortex-m4@emulator",
    ]
    with pytest.raises(CheckFailed, match="is off by 1"):
        eval(lines[-1].removeprefix("reproduce: "))


def test_shrinking_stays_within_bounds_and_strategies(target):
    bounded = target.model("clipped", Input(np.int32, min_value=7000))
    assert failure(assert_agrees, bounded, identity).input == 7000
    thousands = st.integers(0, 100).map(lambda n: n * 1000 + 1)
    assert failure(assert_agrees, target.model("clipped", Input(np.int32)), identity, inputs=thousands).input == 5001


def test_float_input_is_shrunk(target):
    assert -3.6 < failure(assert_agrees, target.model("clippedf", Input(np.float32)), identity, atol=0.5).input < -3.5


def test_large_input_is_shrunk(target):
    model = target.model("narrow_sum", Input(np.uint8, 1000))
    error = failure(assert_agrees, model, lambda x: x.sum(1))
    assert error.input.sum() == 32768
    assert f"shape (1000,), {np.count_nonzero(error.input)} non-zero, 0 to 255" in str(error)
    assert str(error).endswith("seed=1)")


def test_several_inputs_and_outputs(target):
    model = target.model("both", Input(np.int8), Input(np.int8, 2), Output(np.int16), Output(np.int16, 2))

    def reference(a, b):
        return a.astype(int) + b[:, 0], np.stack([a, b[:, 1]], 1)

    small = st.integers(0, 127)
    for inputs in (None, st.tuples(small, st.tuples(small, small)), ([1, 0], [[2, 3], [0, 90]])):
        a, b = failure(assert_agrees, model, reference, inputs=inputs).input
        assert (a, b.tolist()) == (0, [0, 90])


def test_given_inputs_are_reported_as_given(target):
    error = failure(assert_agrees, target.model("clipped", Input(np.int32)), identity, inputs=[1, 9000, 6000, 2])
    assert error.input == 6000
    assert "row 2 of the 4 given" in str(error)


def test_all_finds_a_needle_and_counts_every_input(target):
    model = target.model("needle", Input(np.uint8, 2))
    assert failure(assert_agrees, model, lambda x: np.zeros(len(x)), inputs="all").input.tolist() == [201, 7]
    seen = assert_agrees(model, lambda x: np.zeros(len(x)), atol=1, inputs="all")
    assert (seen.inputs_tried, seen.covered_all, seen.worst_error, seen.worst_input.tolist()) == (
        65536,
        True,
        1,
        [201, 7],
    )


def test_relative_tolerance(same):
    assert_agrees(same, lambda x: x * 1.01, rtol=0.01, inputs=[0, 100, -(10**9)])
    assert failure(assert_agrees, same, lambda x: x * 1.01, atol=1, rtol=0.005).input == 203


def test_decisions(same):
    def positive(y):
        return y > 0

    assert_agrees(same, lambda x: x * 5.0, decision=positive, seed=1, effort=0.02)
    assert failure(assert_agrees, same, lambda x: x - 2.0, decision=positive).input == 1
    rows = np.arange(-50, 50)
    assert assert_agrees(same, lambda x: x - 2.0, decision=positive, max_changed=2, inputs=rows).changed_decisions == 2
    assert failure(assert_agrees, same, lambda x: x - 3.0, decision=positive, max_changed=2, inputs=rows).input == 1
    assert "off by" in str(failure(assert_agrees, same, lambda x: x * 5.0, decision=positive, atol=1))


@pytest.mark.parametrize("options", [{"atol": 1e300}, {"rtol": 1}, {"decision": np.isreal}])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_never_pass(target, options, bad):
    model = target.model("samef", Input(np.float32))
    assert "the reference gives NaN" in str(failure(assert_agrees, model, lambda x: x + bad, inputs=[1], **options))
    assert "samef gives NaN" in str(failure(assert_agrees, model, identity, inputs=[bad], **options))


def test_masked_reference_does_not_pass(same):
    assert "NaN" in str(failure(assert_agrees, same, lambda x: np.ma.masked_array(x, True)))


def test_64_bit_integers_are_compared_exactly(target):
    assert (
        failure(assert_agrees, target.model("same64", Input(np.int64)), lambda x: x + 1, inputs=[2**60]).input == 2**60
    )


@pytest.mark.parametrize("inputs", [None, st.integers(0, 9), [0], [0, 0, 0]])
@pytest.mark.parametrize("reference", [lambda x: x[:, None], lambda x: 0, lambda x: x[:0], lambda x: None])
def test_reference_of_the_wrong_shape_never_passes(same, reference, inputs):
    with pytest.raises(HarnessError, match="the reference") as caught:
        assert_agrees(same, reference, atol=1e30, inputs=inputs)
    assert "(s)" not in str(caught.value)


def test_reference_cannot_spoil_the_inputs(same):
    rows = np.int32([3])
    assert failure(assert_agrees, same, lambda x: np.add(x, 1, out=x), inputs=rows).input == rows[0] == 3


def test_failure_that_does_not_repeat_is_an_error(same):
    with pytest.raises(HarnessError, match="passed when that was run again alone"):
        assert_agrees(same, lambda x: x + (len(x) > 1), inputs=[1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": []}, "saw no input"),
        ({"inputs": st.nothing()}, "no inputs"),
        ({"inputs": st.integers().filter(lambda x: False)}, "no inputs"),
        ({"inputs": st.just([]), "stream": True}, "saw no input"),
        ({"inputs": st.just(2**40)}, "outside int32"),
        ({"inputs": "every"}, "takes a Hypothesis strategy"),
        ({"inputs": "all", "stream": True}, "a stream"),
        ({"examples": 0}, "at least 1"),
        ({"atol": np.nan}, "finite"),
        ({"atol": np.inf}, "finite"),
        ({"rtol": -1}, "at least 0"),
        ({"decision": np.argmax}, "one decision per row"),
        ({"max_changed": 1}, "needs decision="),
    ],
)
def test_bad_check(same, options, message):
    with pytest.raises(HarnessError, match=message):
        assert_agrees(same, identity, **options)


def test_check_that_could_not_fail_or_end_is_refused(target):
    with pytest.raises(HarnessError, match="has no Output"):
        assert_agrees(target.model("slow", Input(np.uint8)), identity)
    with pytest.raises(HarnessError, match="at most 4,294,967,296"):
        assert_agrees(target.model("same64", Input(np.int64)), identity, inputs="all")


@pytest.mark.parametrize("inputs", [None, st.lists(st.integers(200, 255), min_size=30), [255] * 99])
def test_stream(target, inputs):
    model = target.model("running", Input(np.uint8))
    assert_agrees(model, lambda x: np.cumsum(x * 16.0) % 65536, stream=True, inputs=inputs, examples=50)
    sequence = failure(assert_agrees, model, lambda x: np.cumsum(x * 16.0), stream=True, inputs=inputs).input
    assert sequence[:-1].sum() < 4096 <= sequence.sum()


def test_seed_repeats_a_search(same):
    def tried(seed):
        rows = []
        assert_agrees(same, lambda x: rows.append(x.tolist()) or x, seed=seed, examples=300)
        return rows

    assert tried(5) == tried(5) != tried(6)
    assert tried(None) != tried(None)
    assert assert_agrees(same, identity, examples=300).inputs_tried == 300
