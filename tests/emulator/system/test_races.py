"""An interrupt that a test raises between two lines is taken there, although both lie in one basic block."""

import pytest

import harness

SCRIPT = """
MEMORY { FLASH : ORIGIN = 0x08000000, LENGTH = 64K  RAM : ORIGIN = 0x20000000, LENGTH = 4K }
INCLUDE sections.ld
"""
SOURCE = """
#define APART __attribute__((noipa))
volatile unsigned events, laps, masks;
APART void handler(void) { events += 100; }
APART void count(void) {
    unsigned seen = events;
    events = seen + 1;
}
APART int main(void) {
    for (*(volatile unsigned *)0xE000E100 = 1;; laps++) {
        if (masks) __asm__ volatile("cpsid i");
        count();
        __asm__ volatile("cpsie i");
    }
}
void reset(void) { events = laps = masks = 0; main(); }
__attribute__((section(".vectors"), used)) static void *const vectors[17] = {(void *)0x20001000, reset, [16] = handler};
"""
THE_STORE = "main.c:7"


@pytest.mark.parametrize(("masks", "events"), [(0, 1), (1, 101)], ids=["racy", "masked"])
def test_an_update_is_lost_unless_the_interrupt_is_masked(compile_text, gcc, masks, events):
    mcu = harness.Emulator(compile_text(SOURCE, script=SCRIPT, compiler=gcc))
    mcu.write("masks", masks)
    mcu.run_to(THE_STORE)
    mcu.interrupt("handler")
    mcu.run_to(THE_STORE)
    assert (mcu.read("laps"), mcu.read("events")) == (1, events)
