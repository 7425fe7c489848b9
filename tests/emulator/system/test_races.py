"""While the main thread runs, an interrupt can split a basic block, so a race inside one is met."""

import pytest

import harness

pytestmark = pytest.mark.quick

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
TICKING = """
#define APART __attribute__((noipa))
#define SYSTICK ((volatile unsigned *)0xE000E010)
volatile unsigned events, laps, ticks, masks, steps_back;
APART void tick(void) { events++; ticks++; }
APART void count(void) { events++; }

/* The time in cycles. It is sound, as long as a tick's handler runs as soon as SysTick has wrapped. */
APART unsigned now(void) {
    unsigned before, left;
    do { before = ticks; left = SYSTICK[2]; } while (before != ticks || !left);
    return before * 997 + 997 - left;
}
APART int main(void) {
    SYSTICK[1] = 996; SYSTICK[0] = 7;
    for (unsigned last = 0;; laps++) {
        if (masks) __asm__ volatile("cpsid i");
        count();
        __asm__ volatile("cpsie i\\n isb");
        unsigned time = now();
        steps_back += time < last;
        last = time;
    }
}
void reset(void) { events = laps = ticks = masks = steps_back = 0; main(); }
__attribute__((section(".vectors"), used)) static void *const vectors[16] = {(void *)0x20001000, reset, [15] = tick};
"""


@pytest.mark.parametrize(("masks", "events"), [(0, 1), (1, 101)], ids=["racy", "masked"])
def test_an_update_is_lost_unless_the_interrupt_is_masked(compile_text, gcc, masks, events):
    mcu = harness.Emulator(compile_text(SOURCE, script=SCRIPT, compiler=gcc))
    mcu.write("masks", masks)
    mcu.run_to(THE_STORE)
    mcu.interrupt("handler")
    mcu.run_to(THE_STORE)
    assert (mcu.read("laps"), mcu.read("events")) == (1, events)


@pytest.mark.parametrize("masks", [0, 1], ids=["racy", "masked"])
def test_a_tick_splits_an_increment_unless_it_is_masked_alike_in_both_engines(compile_text, gcc, masks):
    def counts(translate):
        mcu = harness.Emulator(compile_text(TICKING, script=SCRIPT, compiler=gcc), translate=translate)
        mcu.write("masks", masks)
        mcu.run_for(cycles=10_000)
        if translate:
            mcu._chip.cpu.translator.translate(everything=True)
        mcu.run_for(cycles=190_000)
        mcu.run_to("count")
        return [mcu.read(name) for name in ("events", "laps", "ticks", "steps_back")]

    events, laps, ticks, steps_back = translated = counts(True)
    assert translated == counts(False)
    assert (ticks, steps_back) == (200, 0)
    assert (events == laps + ticks) == bool(masks)
