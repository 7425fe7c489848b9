"""Opening an emulator without its start-up code, and what is left of one after it is closed."""

import gc
import re
import weakref

import pytest

import harness

pytestmark = pytest.mark.quick

CONSTRUCTORS = """
int gain;
__attribute__((constructor)) void set_gain(void) { gain = *(volatile int *)&gain + 3; }
#ifdef STUCK
__attribute__((constructor)) void wait_for_clock(void) { while (!*(volatile int *)0x40001000) {} }
#endif
int predict(int x) { return gain * x; }
"""


def test_constructors_run_where_start_up_is_skipped(compile_text):
    assert harness.Emulator(compile_text(CONSTRUCTORS), boot=False).call("predict", 2).value == 6


def test_advice_for_a_constructor_that_waits_for_hardware_works(compile_text):
    image = compile_text("#define STUCK" + CONSTRUCTORS)
    with pytest.raises(harness.Fault, match="constructors run even where start-up code is skipped") as caught:
        harness.Emulator(image, boot=False, max_cycles=100_000)
    [name] = re.findall(r"stubs=\{'(\w+)': None\} skips this one", str(caught.value))
    assert harness.Emulator(image, boot=False, stubs={name: None}).call("predict", 2).value == 6


def test_nothing_keeps_the_image_of_a_closed_emulator(compile_text):
    with harness.Emulator(compile_text(CONSTRUCTORS)) as mcu:
        mcu.call("predict", 2)
        kept = [weakref.ref(each) for each in (mcu.image, mcu.image.units.dwarf)]
    del mcu
    gc.collect()
    assert [each() for each in kept] == [None, None]
