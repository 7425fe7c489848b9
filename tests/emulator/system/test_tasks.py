"""A small kernel's tasks, and models that are a whole path from an interrupt to a place."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from folders import ROOT

import harness
from harness import Fault, HarnessError, Input, Output

FIRMWARE = ROOT / "fixtures" / "sensor_task" / "firmware"
CALM, STORM = [2000, 2000, 2000, 0], [0, 0, 0, 4095]


def node(*flags, core="cortex-m4", boot="idle", **options):
    elf = harness.build(FIRMWARE / "node.c", core, linker_script=FIRMWARE / "node.ld", flags=flags)
    return harness.Emulator(elf, boot=boot, **options)


def path(mcu, place="publish", **options):
    ports = Input(np.uint16, 4, max_value=4095, at="adc"), Output(np.int16, at="moisture")
    return mcu.model(place, *ports, **{"interrupt": "ADC_IRQHandler", **options})


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "cortex-m33"])
def test_a_stream_is_the_same_as_samples_given_by_hand(core):
    samples = np.random.default_rng(0).integers(0, 4096, (12, 4))
    samples[5] = STORM
    mcu = node(core=core)
    results = path(mcu).stream(samples)
    assert results.stack_bytes == max(mcu.stack_depths().values())
    by_hand = []
    for sample in samples:
        mcu.write("adc", sample)
        mcu.interrupt(0)
        mcu.run_to("publish")  # from `publish` itself, which is then no arrival
        by_hand.append(mcu.read("moisture"))
    assert results.outputs[0].tolist() == by_hand
    assert results.cycles.argmax() == 5


def test_rows_are_alike_in_any_order_and_in_both_engines():
    mcu = node()
    mcu.run_for(cycles=15_000)  # a tick then falls inside each row
    model = path(mcu)
    rows = [CALM, STORM, CALM, STORM]
    first = model.run(rows)
    assert first.cycles[:2].tolist() == first.cycles[2:].tolist()
    assert first.cycles[0] > path(node()).run([CALM]).cycles[0] + 20
    mcu._chip.cpu.translator.translate(everything=True)
    assert model.run(rows).cycles.tolist() == first.cycles.tolist()
    model.audit(rows)
    assert mcu.read("put") == 0


def test_a_period_lets_one_samples_work_delay_the_next():
    mcu = node("-DALARM_LAST")
    assert np.ptp(path(mcu).stream([CALM, STORM, CALM]).cycles[1:]) < 100
    assert path(mcu, period=3000).stream([CALM, STORM, CALM]).cycles[2] > 5000


def test_run_for_adds_up_whatever_the_steps():
    mcu = node()
    mcu.mark()
    mcu.run_for(cycles=100_000)
    assert mcu.read("ticks") == 6
    mcu.reset()
    mcu.interrupt("ADC_IRQHandler")
    for _ in range(1000):
        mcu.run_for(cycles=1)
    assert mcu.read("taken") == 1


def test_a_check_meets_the_work_that_a_tick_starts():
    model = path(node("-DALARM_LAST", "-DBEACON=4"), state=["line"])
    assert model.run([CALM]).cycles[0] < 3000
    with pytest.raises(harness.CheckFailed, match="the budget is 4,800 cycles"):
        harness.assert_budget(model, cycles=4800, examples=50)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-DESTIMATOR_WORDS=19", "estimator_stack grows to 80 bytes, and has room for 76"),
        ("-DESTIMATOR_WORDS=24", "estimator_stack grows .* the frame of SysTick"),
        ("-DESTIMATOR_WORDS=38", None),
        ("-DRADIO_WORDS=16", "radio_stack grows .* the registers that a task switch saves"),
    ],
)
def test_a_tasks_overflow_is_a_fault(flag, message):
    with pytest.raises(Fault, match=message) if message else contextlib.nullcontext():
        path(node(flag, "-DALARM_LAST")).stream([STORM] * 20)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda mcu: mcu.interrupt("publish"), "not in the vector table"),
        (lambda mcu: mcu.interrupt(7), "no handler for interrupt 7"),
        (lambda mcu: mcu.interrupt(1.5), "expected the name"),
        (lambda mcu: mcu.run_for(cycles=-1), "number of cycles"),
        (lambda mcu: path(mcu), "has not enabled IRQ 0 yet"),
        (lambda mcu: mcu.model("publish", Input(np.uint8), interrupt=0), "give each Input and Output its at="),
    ],
)
def test_mistakes(act, message):
    with pytest.raises(HarnessError, match=message):
        act(node(boot="main"))


def test_a_path_that_never_arrives_is_a_fault():
    mcu = node()
    with pytest.raises(Fault, match="ticks have led nowhere"):
        path(mcu, "main").run([CALM])
    assert path(mcu).run([CALM]).cycles[0] < 3000


POOL = """
enum { FIRST, SECOND, TASKS };
#include "KERNEL"
static uint32_t POOL;
struct { uint32_t *pxStack; char pcTaskName[8]; } record = {WORDS + 64 + 16, "named"}, *volatile CURRENT = &record;
volatile uint32_t size = 8;
__attribute__((noinline)) static void use(uint32_t bytes) { volatile char frame[bytes]; frame[0] = 1; }
static void first(void) { for (;;) { lock(); wait(); unlock(); } }
static void second(void) { for (;;) use(size); }
__attribute__((noinline)) int main(void) {
    create(FIRST, first, WORDS + 64), create(SECOND, second, WORDS + 128), start_kernel();
    return !CURRENT;
}
extern uint32_t stack_top[], bss_start[], bss_end[];
void Reset_Handler(void) {
    for (volatile uint32_t *word = bss_start; word < bss_end;) *word++ = 0;
    main();
}
__attribute__((section(".vectors"), used)) static void *const vectors[16] = {
    stack_top, Reset_Handler, [11] = SVC_Handler, [14] = PendSV_Handler};
"""


@pytest.mark.parametrize(
    ("pool", "current", "name", "room"),
    [
        ("pool[128]", "current", "pool at 0x[0-9a-f]+", 256),
        ("pool[2][64]", "current", r"pool\[1\]", 256),
        ("pool[128]", "pxCurrentTCB", "named", 192),
    ],
)
def test_tasks_that_share_a_pool_each_have_their_own_stack(compile_text, pool, current, name, room):
    names = {"KERNEL": FIRMWARE / "kernel.h", "POOL": pool, "WORDS": "(uint32_t *)pool", "CURRENT": current}
    source = re.sub("|".join(names), lambda found: Path(names[found[0]]).as_posix(), POOL)
    script = (FIRMWARE / "node.ld").read_text().replace("/DISCARD/", ".data : { *(.data*) } > RAM /DISCARD/")
    mcu = harness.Emulator(compile_text(source, script=script))
    mcu.write("size", room - 48)
    mcu.run_for(cycles=2000)
    mcu.write("size", room)
    with pytest.raises(Fault, match=f"the task {name} grows to .* has room for {room}"):
        mcu.run_for(cycles=2000)
