"""The cycles of Cortex-M7.

The figures are those that jnk0le/random reports from an STM32H743, unless a case says otherwise.
"""

import numpy as np
import pytest
from snippets import Snippets, translate_all

import harness
from harness.timing import terms
from harness.timing.model import OperandCost

pytestmark = pytest.mark.quick

# Code, and the cycles of one copy of it among many.
ISSUE = [
    ("add.w r1, r1, #1; add.w r2, r2, #1", 1),
    ("eor r1, r1, r2; eor r1, r1, r3", 2),
    ("add.w r1, r2, #1; eor r3, r3, r1", 1),  # the first adder hands its result on within the cycle
    ("eor r1, r1, r2, ror #8; eor r3, r3, r2, ror #8", 2),
    ("eor r1, r2, r1, ror #8", 2),  # what is shifted is needed a cycle early
    ("uxtb r1, r2; uadd8 r3, r2, r2", 2),
    ("uxtb r1, r2; eor r3, r3, r2", 1),
    ("mul r1, r2, r2; mul r3, r2, r2", 2),
    ("mla r1, r2, r3, r1", 1),
    ("mul r1, r1, r2", 2),
    ("mul r1, r2, r2; str r3, [r0]", 2),
    ("ldr r1, [r0]; ldr r2, [r0, #4]", 1),
    ("ldr r1, [r0]; ldr r2, [r0, #8]", 2),
    ("ldr r1, [r0]; str r1, [r0, #8]", 1),
    ("str r1, [r0]; str r2, [r0, #4]", 2),
    ("ldr r1, [r0, r1]", 2),
    ("ldrb r1, [r0, r1]", 3),
    ("ldm r0, {r1-r3}", 2),
    ("ldrd r2, r3, [r0]; eor r1, r1, r1", 2),
    ("vadd.f32 s0, s1, s2; vmul.f32 s3, s1, s2", 2),
    ("vadd.f32 s0, s0, s2", 3),
    ("vadd.f32 s0, s1, s2; vldr s3, [r0]", 1),
    ("vfma.f32 s0, s1, s2", 3),
    ("vfma.f32 s0, s4, s5; vfma.f32 s1, s4, s5; vfma.f32 s2, s4, s5", 3),
    ("vfma.f32 s0, s0, s2", 5),
    ("vmla.f32 s0, s0, s2", 6),
    ("vfma.f32 s0, s4, s5; vadd.f32 s1, s4, s5", 4),
    ("vdiv.f32 s0, s1, s2", 16),
    ("vsqrt.f32 s0, s1", 14),
    ("vadd.f64 d0, d1, d2", 2),
    ("vmul.f64 d0, d1, d2", 5),
    ("vfma.f64 d0, d1, d2; vfma.f64 d3, d1, d2", 14),
    ("vdiv.f64 d0, d1, d2", 30),
]


def repeated(code, copies):
    return f".fpu fpv5-d16; movs r1, #0; .rept {copies}; {code}; .endr; bx lr"


@pytest.fixture(scope="module")
def snippets(compile_text):
    return Snippets(compile_text, [repeated(code, copies) for code, _ in ISSUE for copies in (4, 14)])


@pytest.mark.parametrize(("code", "cycles"), ISSUE)
def test_issue(snippets, code, cycles):
    few, many = (snippets.cycles(repeated(code, copies), "cortex-m7") for copies in (4, 14))
    assert many - few == 10 * cycles


def test_what_it_skips_takes_as_long_as_what_runs(assemble):
    mcu = assemble("cmp r1, #0; it ne; ldmne r0, {r0-r3}; bx lr", "cortex-m7")
    assert len({mcu.call("f", np.zeros(4, np.int32), runs).cycles for runs in (0, 1)}) == 1


def test_a_branch_costs_only_when_it_breaks_its_habit(assemble):
    code = "movs r2, #32; 1: lsrs r0, #1; bcs 2f; b 3f; 2: b 3f; 3: subs r2, #1; bne 1b; bx lr"
    mcu = assemble(code, "cortex-m7")
    patterns = np.array([0, 1 << 9, 1 << 9 | 1 << 20, 0xFFFF_FFFF, 0xFFFF_FFFF ^ 1 << 9], np.uint32)
    counts = [[mcu.call("f", bits).cycles for bits in patterns]]
    translate_all(mcu)
    counts.append([mcu.call("f", bits).cycles for bits in patterns[::-1]][::-1])
    assert counts[0] == counts[1]  # every call starts with nothing learned
    never, once, twice, always, all_but_once = counts[0]
    assert twice - once == pytest.approx(8, abs=1)
    assert once - never == pytest.approx(2 * 8 + 6, abs=1)  # it is then expected again; the other jump is new too
    assert all_but_once - always == pytest.approx(8 + 6, abs=1)


def test_a_lap_of_a_loop_that_is_predicted_takes_a_cycle(assemble):
    mcu = assemble("1: subs r0, #1; bne 1b; bx lr", "cortex-m7")
    for _ in range(2):
        assert mcu.call("f", 1050).cycles - mcu.call("f", 50).cycles == 1000
        translate_all(mcu)


def test_flags_that_are_set_early_shorten_a_misprediction(assemble):
    def penalty(between):
        code = f"cmp r0, #0; .rept {between}; eor r1, r1, r2; .endr; bne 1f; 1: ldrd r2, r3, [sp, #-8]; bx lr"
        mcu = assemble(code, "cortex-m7")
        return mcu.call("f", 1).cycles - mcu.call("f", 0).cycles

    assert (penalty(0), penalty(4)) == (8, 6)


def test_a_return_is_predicted_to_go_where_it_went_last(assemble):
    def cycles(calls):
        code = f"push {{r4, lr}}; movs r4, #20; 1: {calls}; subs r4, #1; bne 1b; pop {{r4, pc}}; 2: bx lr"
        return assemble(code, "cortex-m7").call("f").cycles

    assert cycles("bl 2f; bl 2f") > 40 * 6 > 2 * cycles("bl 2f")


@pytest.mark.parametrize(
    ("rule", "dividend", "divisor", "cycles"),
    [("M7_UDIV", 1, 2, 3), ("M7_UDIV", 2**32 - 1, 1, 19), ("M7_SDIV", 2**32 - 1, 1, 4), ("M7_UDIV", 9, 0, 3)],
)
def test_divide_is_taken_to_find_two_bits_a_cycle(rule, dividend, divisor, cycles):
    assert 1 + terms.by_operands.call(OperandCost[rule], dividend, divisor) == cycles


def test_a_cycle_budget_holds_on_it(compile_text):
    mcu = harness.Emulator(compile_text("int third(short x) { return x / 3; }", "cortex-m7"))
    model = mcu.model("third", harness.Input(np.int16))
    most = harness.assert_budget(model, cycles=100, examples=50).max_cycles
    with pytest.raises(harness.CheckFailed):
        harness.assert_budget(model, cycles=most - 1, examples=50)
