"""What start-up code sets, and memory that it leaves as power-on made it."""

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError, Input

pytestmark = pytest.mark.quick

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


def test_first_float_instruction_takes_its_mode_from_fpdscr(compile_text):
    setup = "*(volatile int *)0xE000ED88 = 0xF00000; *(volatile int *)0xE000EF3C = 1 << 24"
    mcu = harness.Emulator(compile_text(START % setup + "float square(float x) { return x * x; }", script=SCRIPT))
    assert (mcu.call("square", 1e-20).value, mcu.call("square", 0.5).value) == (0, 0.25)
