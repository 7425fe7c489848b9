"""Damage outside the outputs, memory that start-up leaves unset, and where Unicorn is not the architecture."""

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError, Input, Output

SCRIPT = """
MEMORY { FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 64K  RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 20K }
top = 0x20005000;
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.*) } > FLASH
    .bss (NOLOAD) : { bss = .; *(.bss .bss.*) bss_end = .; } > RAM
    .noinit (NOLOAD) : { *(.noinit) } > RAM
    /DISCARD/ : { *(.ARM.exidx*) }
}"""
START = """
#include <stdint.h>
extern char top[], bss[], bss_end[];
__attribute__((noinline)) int main(void) { for (;;) __asm__ volatile(""); }
void reset(void) { %s; main(); }
__attribute__((section(".vectors"), used)) void *const vectors[2] = {top, reset};
"""
CLEAR = "for (volatile char *p = bss; p < bss_end; p++) *p = 0"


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


def test_uncleared_variable_fails_a_check_but_not_a_plain_run(compile_text):
    source = "int spare, offset, count; int predict(int8_t x) { count++; return x + offset; }"
    model = harness.Emulator(compile_text(START % "" + source, script=SCRIPT)).model("predict", Input(np.int8))
    assert model.run([5]).outputs[0].tolist() == [5]
    with pytest.raises(Fault, match="depends on the variable offset, which start-up code does not clear"):
        harness.assert_agrees(model, lambda x: x * 1.0)


@pytest.mark.parametrize("way", ["start-up", "call", "write"])
def test_variable_that_is_cleared_in_any_way_passes(compile_text, way):
    source = "int offset, count; void init(void) { offset = 0; } int predict(int8_t x) { count++; return x + offset; }"
    mcu = harness.Emulator(compile_text(START % (CLEAR * (way == "start-up")) + source, script=SCRIPT))
    if way != "start-up":
        mcu.call("init") if way == "call" else mcu.write("offset", 0)
    harness.assert_agrees(mcu.model("predict", Input(np.int8)), lambda x: x * 1.0)


def test_set_up_that_trusts_an_uncleared_variable_fails_a_check(compile_text):
    source = """int ready, gain; void init(void) { if (!ready) gain = 2; ready = 1; }
    int predict(int8_t x) { return x * gain; }"""
    mcu = harness.Emulator(compile_text(START % "" + source, script=SCRIPT))
    mcu.call("init")
    with pytest.raises(HarnessError, match="comes from reading the variable ready"):
        harness.assert_agrees(mcu.model("predict", Input(np.int8)), lambda x: x * 2.0)


@pytest.mark.parametrize("boot", [True, False])
def test_memory_that_start_up_leaves_alone_is_not_zero(compile_text, boot):
    source = '__attribute__((section(".noinit"))) int kept; int predict(int8_t x) { return x + kept; }'
    mcu = harness.Emulator(compile_text(START % CLEAR + source, script=SCRIPT), boot=boot)
    with pytest.raises(harness.CheckFailed):
        harness.assert_agrees(mcu.model("predict", Input(np.int8)), lambda x: x * 1.0)


@pytest.mark.parametrize(("core", "counts"), [("cortex-m0plus", False), ("cortex-m23", False), ("cortex-m3", True)])
def test_only_some_cores_have_a_cycle_counter(compile_text, core, counts):
    source = """
    #define AT(address) (*(volatile unsigned *)(address))
    unsigned timed(void) { AT(0xE000EDFC) = 1 << 24; AT(0xE0001000) = 1; __asm__("nop"); return AT(0xE0001004); }"""
    try:
        value = harness.Emulator(compile_text(source, core)).call("timed").value
    except Fault:
        value = 0
    assert (value > 0) == counts


def test_passing_msplim_is_a_stack_overflow(assemble):
    code = "sub r1, sp, #256; .inst.w 0xF381880A; sub sp, r0; add sp, r0; bx lr"  # msr msplim, r1
    assemble(code, "cortex-m33").call("f", 256)
    with pytest.raises(Fault, match=r"stack overflow.*264 bytes.*room for 256 above MSPLIM"):
        assemble(code, "cortex-m33").call("f", 264)


def test_first_float_instruction_takes_its_mode_from_fpdscr(compile_text):
    setup = "*(volatile int *)0xE000ED88 = 0xF00000; *(volatile int *)0xE000EF3C = 1 << 24"
    mcu = harness.Emulator(compile_text(START % setup + "float square(float x) { return x * x; }", script=SCRIPT))
    assert (mcu.call("square", 1e-20).value, mcu.call("square", 0.5).value) == (0, 0.25)


def test_fixed_to_float_rounds_to_nearest_in_every_mode(assemble):
    mcu = assemble("vmsr fpscr, r1; vmov s0, r0; vcvt.f32.s32 s0, s0, #15; vmov r0, s0; vmrs r1, fpscr; bx lr")
    assert mcu.call("f", 0x7FFF_FFFF, 3 << 22, returns=np.uint64).value == 0x00C0_0010_4780_0000


@pytest.mark.parametrize(("addend", "q"), [(-1, 0), (0, 1)])
def test_smlad_sets_q_only_if_the_whole_sum_overflows(assemble, addend, q):
    mcu = assemble("smlad r1, r0, r0, r1; mrs r0, apsr; ubfx r0, r0, #27, #1; bx lr")
    assert mcu.call("f", 0x8000_8000, np.int32(addend)).value == q


def test_special_register_inside_an_it_block(assemble):
    mcu = assemble("cpsid i; cmp r0, #0; itte eq; addeq r0, #4; mrseq r1, primask; movne r1, #8; add r0, r1; bx lr")
    assert [mcu.call("f", n).value for n in (0, 1)] == [5, 9]


def test_exclusive_access_succeeds_between_the_engines(compile_text):
    source = (
        "int n; int add(int x) { for (int i = 0; i < 9; i++) __atomic_fetch_add(&n, x, __ATOMIC_SEQ_CST); return n; }"
    )
    mcu = harness.Emulator(compile_text(source), max_cycles=10_000)
    model = mcu.model("add", Input(np.int32))
    model.run([1])
    mcu._chip.cpu.translator.translate(everything=True)
    assert model.run([1, 2]).outputs[0].tolist() == [9, 18]
