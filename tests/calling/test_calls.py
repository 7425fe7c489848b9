"""Single calls and models with numbers and arrays, and the errors for arguments that do not suit a function."""

from itertools import product

import numpy as np
import pytest

import harness
from harness import HarnessError, Input, Output
from harness.calling.binding import Calls

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdbool.h>
#include <stdint.h>
typedef enum { OFF, ON = 200 } mode;
struct pair { int a, b; };
int64_t mac(int32_t a, int64_t b) { return a * b + 1; }
uint64_t same(uint64_t x) { return x; }
int8_t negate(int8_t x) { return -x; }
bool is_on(mode m) { return m == ON; }
double mixed(float a, double b, float c, int d, int64_t e, int8_t f, uint16_t g, double h) {
    return a + 2 * b + 4 * c + 8 * d + 16 * e + 32 * f + 64 * g + 128 * h;
}
float many(float a, float b, float c, float d, float e, float f, float g, float h, float i, float j, float k,
           float l, float m, float n, float o, double p, float q) { return a + 2 * o + 4 * (float)p + 8 * q; }
int scale(const int16_t *in, int count, int16_t by, int16_t *out, int32_t *total) {
    for (int i = 0; i < count; i++) *total += out[i] = in[i] * by;
    return count;
}
int corner(const int8_t matrix[2][3]) { return matrix[1][2]; }
int is_null(const void *p) { return !p; }
int first(const char *text) { return text[0]; }
int by_value(struct pair p) { return p.a; }
int variadic(int n, ...) { return n; }
int twin_a(int x) { return x * 7 + 3; }
int twin_b(int x) { return x * 7 + 3; }
void nothing(void) {}
const int answer = 42;
const int *address(void) { return &answer; }
"""


@pytest.fixture(
    scope="module", params=list(product(["clang", "gcc"], ["cortex-m0", "cortex-m3", "cortex-m4"])), ids="-".join
)
def target(request, compile_text):
    compiler_name, core = request.param
    compiler = request.getfixturevalue("gcc") if compiler_name == "gcc" else None
    return harness.Emulator(compile_text(SOURCE, core, compiler=compiler))


@pytest.fixture(scope="module")
def m4(compile_text):
    return harness.Emulator(compile_text(SOURCE))


def test_scalars(target):
    assert target.call("mac", -3, 2**40).value == -3 * 2**40 + 1
    assert target.call("same", 2**64 - 1).value == 2**64 - 1
    assert target.call("negate", np.int64(100)).value == -100
    assert target.call("is_on", 200).value is True
    assert target.call("mixed", 0.5, 1, 2, -3, -(2**33), -5, 60000, 0.25).value == -(2**37) + 3839858.5
    assert target.call("many", *range(1, 18)).value == 1 + 30 + 64 + 136
    assert target.call("twin_a", 1).value == target.call("twin_b", 1).value == 10
    assert target.call("nothing").value is None


def test_pointers(target):
    call = target.call("scale", np.int16([1, 9, -2, 9, 3])[::2], 3, -2, Output(np.int16, 3), Output(np.int32))
    assert (call.value, call.outputs[0].tolist(), call.outputs[1].tolist()) == (3, [-2, 4, -6], -4)
    assert target.call("corner", [[1, 2, 3], [4, 5, -6]]).value == -6
    assert target.call("corner", np.asfortranarray(np.int8([[1, 2, 3], [4, 5, -6]]))).value == -6
    assert [target.call("is_null", p).value for p in (None, b"x", b"")] == [1, 0, 0]
    assert target.call("first", b"A").value == 65


def test_model_with_constants_and_several_inputs_and_outputs(target):
    model = target.model("scale", Input(np.int16, 3), 3, Input(np.int8), Output(np.int16, 3), Output(np.int32))
    results = model.run([[1, 2, 3], [4, 5, 6]], [2, -1])
    assert results.outputs[0].tolist() == [[2, 4, 6], [-4, -5, -6]]
    assert results.outputs[1].tolist() == [12, -15]
    assert results.values.tolist() == [3, 3]


def test_model_with_stacked_inputs(target):
    model = target.model("mixed", 0, Input(np.float32), 0, 0, Input(np.int64), Input(np.int8), 1, Input(np.float64))
    assert model.run([1, 2], [2**33, 0], [-1, 1], [0.5, 0]).outputs[0].tolist() == [2**37 + 98, 100]


def test_calls_with_like_arguments_share_a_binding(m4):
    calls = Calls()
    (first, true_row), (second, false_row) = (
        calls.bind(m4.expressions(), "negate", [value], {}, None) for value in (True, False)
    )
    assert first is second
    assert (true_row, false_row) == (b"\1\0\0\0", bytes(4))


def test_other_byte_order_and_huge_integers(m4):
    assert m4.call("scale", np.array([258], ">i2"), 1, 1, Output(np.int16), Output(np.int32)).outputs[0] == 258
    assert m4.model("same", Input(np.uint64)).run([1, 2**64 - 1]).outputs[0].tolist() == [1, 2**64 - 1]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("mack", (), "did you mean 'mac'"),
        ("zzz", (), "has no function 'zzz'"),
        ("answer", (), "is data"),
        ("mac", (1,), r"mac\(int32_t a, int64_t b\) takes 2 arguments, got 1"),
        ("negate", (128,), "outside int8's -128..127"),
        ("negate", (1.5,), "whole numbers"),
        ("negate", (float("nan"),), "nan"),
        ("negate", ("1",), "must be numbers"),
        ("negate", ([1],), "one number"),
        ("negate", (Input(np.int8),), "belongs to model"),
        ("negate", (Output(np.int8),), "passed by value"),
        ("same", (2**64,), "outside uint64"),
        ("many", (1e39, *range(16)), "outside float32"),
        ("corner", (np.zeros(6),), "points at int8, but got float64"),
        ("corner", (np.zeros(6, np.uint8),), "points at int8, but got uint8"),
        ("corner", ([[1], [2, 3]],), "different lengths"),
        ("is_null", ([1],), "does not say what it points at"),
        ("is_null", (bytes(17 << 20),), "the limit is"),
        ("by_value", (1,), "takes a dict with a, b"),
        ("variadic", (1,), "variable number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_call(m4, function, arguments, message):
    with pytest.raises(HarnessError, match=message):
        m4.call(function, *arguments)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        ("negate", Input(np.int16), "cannot hold every value"),
        ("negate", Input(np.float32), "cannot hold every value"),
        ("negate", Input(np.int8, 1), "passed by value"),
        ("corner", Input(np.int8), "has no shape"),
        ("corner", Input(np.int16, 6), "points at int8"),
        ("negate", 1, "needs at least one Input"),
    ],
)
def test_bad_model(m4, function, argument, message):
    with pytest.raises(HarnessError, match=message):
        m4.model(function, argument)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((4, 6), np.int8), r"needs shape \(n, 2, 3\).*has \(4, 6\)"),
        (np.zeros((2, 3), np.int8), "wrap a single input in a list"),
        (np.zeros((0, 2, 3), np.int8), "no inputs"),
        (np.full((1, 2, 3), 300), "outside int8"),
        (np.full((1, 2, 3), 0.5), "whole numbers"),
        (np.full((1, 2, 3), 11), "must lie in -128..10"),
    ],
)
def test_bad_batch(m4, inputs, message):
    with pytest.raises(HarnessError, match=message):
        m4.model("corner", Input(np.int8, (2, 3), max_value=10)).run(inputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Input(int),
        lambda: Input("text"),
        lambda: Input(np.int8, 0),
        lambda: Input(np.int8, (2, 1.5)),
        lambda: Input(np.int8, 2**30),
        lambda: Input(np.int8, min_value=-129),
        lambda: Input(np.int8, min_value=2, max_value=1),
        lambda: Input(np.float32, max_value=np.inf),
        lambda: Output(np.int8, 1, scale=0),
        lambda: Output(np.int8, 1, scale=np.nan),
    ],
)
def test_bad_description(make):
    with pytest.raises(HarnessError):
        make()


@pytest.mark.parametrize("flag", ["-g0", "-g1"])
def test_without_types_the_user_states_them(compile_text, gcc, flag):
    mcu = harness.Emulator(compile_text(SOURCE, compiler=gcc, flags=["-g0", flag]))
    with pytest.raises(HarnessError, match=r"no debug information for mac.*-g"):
        mcu.call("mac", 3, 2**40)
    assert mcu.call("mac", 3, np.int64(2**40), returns=np.int64).value == 3 * 2**40 + 1


def test_clone_is_not_called_by_its_source_signature(compile_text, compiler):
    source = """
    static __attribute__((noinline)) int helper(int unused, int x) { return x * x + 5; }
    int outer(int x) { return helper(1, x) + helper(1, x + 1); }"""
    with pytest.raises(HarnessError, match="non-static"):
        harness.Emulator(compile_text(source, compiler=compiler)).call("helper", 1, 2)


def test_text_is_ended_and_safe_for_strlen(compile_text, compiler):
    mcu = harness.Emulator(compile_text("int size(const char *s) { return __builtin_strlen(s); }", compiler=compiler))
    assert [mcu.call("size", b"x" * n).value for n in range(18)] == list(range(18))


def test_closed_target(compile_text):
    with harness.Emulator(compile_text(SOURCE)) as mcu:
        model = mcu.model("negate", Input(np.int8))
    with pytest.raises(HarnessError, match="is closed"):
        model.run([1])
