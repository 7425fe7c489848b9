"""Damage that a prediction does outside its outputs: to its caller's registers, to const arguments, beside buffers."""

import numpy as np
import pytest

import harness
from harness import Fault, Input, Output

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("mov r4, r0", "callee-saved register r4"),
        ("mov r11, r0", "callee-saved register r11"),
        ("vmov s31, r0", "callee-saved register s31"),
        ("cpsid i", "interrupt mask PRIMASK"),
        ("cpsid f", "interrupt mask FAULTMASK"),
        ("msr basepri, r0", "interrupt mask BASEPRI"),
    ],
)
def test_prediction_must_leave_its_callers_state(assemble, code, named):
    mcu = assemble(f"cmp r0, #64; bne 1f; {code}; 1: bx lr")
    model = mcu.model("f", Input(np.uint8))
    model.run([1, 2])
    for run in (model.run, model.stream):
        with pytest.raises(Fault, match=f"(?s){named} changed.*row 1"):
            run([1, 64])
    mcu.call("f", 64)  # set-up code may do so


def test_register_that_is_set_to_zero_is_found_by_a_check(assemble):
    model = assemble("movs r5, #0; bx lr").model("f", Input(np.uint8))
    with pytest.raises(Fault, match="register r5"):
        harness.assert_agrees(model, lambda x: x * 1.0)


def test_state_that_is_put_back_is_no_damage(assemble):
    mcu = assemble(
        "push {r4}; vpush {s16}; mrs r4, primask; cpsid i; vmov s16, r0; msr primask, r4; vpop {s16}; pop {r4}; bx lr"
    )
    harness.assert_agrees(mcu.model("f", Input(np.uint8)), lambda x: x * 1.0)


@pytest.mark.parametrize(("code", "named"), [("mv s2, a0", "register s2"), ("csrsi mstatus, 8", "mask mstatus.MIE")])
def test_damage_on_riscv(compile_text, code, named):
    mcu = harness.Emulator(compile_text(f".text\n.global f\n.type f, @function\nf: {code}; ret", "hazard3", file="f.S"))
    with pytest.raises(Fault, match=named):
        mcu.model("f", Input(np.uint8)).run([1])


CONST = """
int change(const signed char *x, const short *weights, int what) {
    volatile signed char *v = (signed char *)x;
    signed char old = v[1];
    if (what == 1) v[1] = old + 1; /* line 5 */
    if (what == 2) ((volatile short *)weights)[0] = 9;
    if (what == 3) v[1] = 0, v[1] = old;
    return old;
}"""


def test_const_argument_must_be_left_as_it_was(compile_text):
    mcu = harness.Emulator(compile_text(CONST))
    model = mcu.model("change", Input(np.int8, 2), [1, 2], Input(np.int32))
    assert model.run([[1, 2]] * 2, [3, 0]).outputs[0].tolist() == [2, 2]
    with pytest.raises(Fault, match="changed its const argument x") as caught:
        model.run([[1, 2]] * 3, [3, 0, 1])
    assert (caught.value.row, caught.value.line) == (2, 5)
    with pytest.raises(Fault, match="changed its const argument weights"):
        model.run([[1, 2]], [2])


@pytest.mark.parametrize("index", [-1, -5, -3000, 5, 8, 3000, 40_000])
@pytest.mark.parametrize("value", [0, 0xA5])
def test_stray_write_of_any_value_at_any_distance(assemble, index, value):
    with pytest.raises(Fault, match="write to") as caught:
        assemble("nop; strb r2, [r0, r1]; bx lr").call("f", Output(np.uint8, 5), np.int32(index), value)
    assert caught.value.address == 0x0800_0002
