"""The RP2040's peripherals and boot ROM, and the RP2350's coprocessors."""

import math
import struct

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Fault, Input, Output
from harness.emulator.system.pico.blocks import Blocks

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "pico.c"


@pytest.fixture(scope="module")
def mcu(gcc):
    return harness.Emulator(harness.build(SOURCE, "cortex-m0", compiler=gcc, linker_script=SOURCE.with_suffix(".ld")))


def single(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


def double(value):
    return struct.unpack("<Q", struct.pack("<d", value))[0]


def test_it_boots_with_no_options_and_no_guesses(mcu):
    assert (mcu.core, mcu.guesses()) == ("cortex-m0plus", [])
    assert mcu.call("claim_twice").value == mcu.call("claim_twice").value == 20


def test_the_divider(mcu):
    """The firmware waits for READY, so this would also be a fault if that bit came too soon."""
    pairs = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 2000)) >> np.arange(2000) % [[7], [31]]
    pairs[1] |= pairs[1] == 0
    model = mcu.model("divide", Input(np.uint8), Input(np.uint32), Input(np.uint32))
    for is_signed, (dividend, divisor) in enumerate([pairs % 2**32, pairs]):
        remainder = np.fmod(dividend, divisor)
        quotient = (dividend - remainder) // divisor
        expected = (remainder % 2**32).astype(np.uint64) << 32 | (quotient % 2**32).astype(np.uint64)
        assert model.run([is_signed] * 2000, *pairs % 2**32).outputs[0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("function", "value"),
    [("after_8_nops", 14), ("after_8_loads", 14), ("after_4_branches", 14), ("after_restoring", 7)],
)
def test_the_dividers_result_is_there_after_eight_cycles_or_once_it_is_written(mcu, function, value):
    model = mcu.model(function, Input(np.uint32), 7)
    assert model.run([100] * 3).values.tolist() == [value] * 3
    mcu._chip.cpu.translator.translate(everything=True)
    assert model.run([100] * 3).values.tolist() == [value] * 3


@pytest.mark.parametrize(
    ("function", "cycles"),
    [("after_7_nops", 7), ("after_7_loads", 7), ("after_7_polls", 7), ("after_7_stores", 7), ("after_3_branches", 6)],
)
def test_reading_the_dividers_result_sooner_is_a_fault(mcu, function, cycles):
    for _ in range(2):
        mcu.register(0xD000_0014, harness.Register())  # GPIO_OUT_SET; a fault resets the rules
        with pytest.raises(Fault, match=f"(?s)after {cycles} of the 8 cycles.*in {function}"):
            mcu.call(function, 100, 7)
        mcu._chip.cpu.translator.translate(everything=True)


@pytest.mark.parametrize(
    ("offset", "first", "second", "result"),
    [
        (0x00, single(1.5), single(2.25), single(3.75)),
        (0x08, single(1e-20), single(1e-20), 0),  # a denormal result is flushed
        (0x08, single(1e30), single(-1e30), single(-math.inf)),
        (0x0C, single(1), 0, single(math.inf)),
        (0x00, single(math.nan), single(1), single(math.inf)),
        (0x18, single(-1), 0, single(-math.inf)),
        (0x1C, single(-1.5), 0, 2**32 - 2),  # towards minus infinity
        (0x20, single(0.5), 16, 0x8000),
        (0x24, single(1e20), 0, 2**32 - 1),
        (0x30, 2**32 - 3, 1, single(-1.5)),
        (0x64, 0x0000_0001, 0x1000_0010, single(2.0**60 + 2.0**37)),  # rounding twice would give 2**60
        (0x4C, single(1), 0, single(math.e)),
    ],
)
def test_float_routines(mcu, offset, first, second, result):
    assert mcu.call("from_table", 0, offset, second << 32 | first, 0).value % 2**32 == result


def test_double_routines_and_their_cycles(mcu):
    added, divided = (mcu.call("from_table", 1, offset, double(1), double(3)) for offset in (0x00, 0x0C))
    assert (added.value, divided.value) == (double(4), double(1 / 3))
    assert divided.cycles - added.cycles == 183 - 91
    assert mcu.call("from_table", 1, 0x7C, double(0.1), 0).value % 2**32 == single(0.1)


def test_bit_and_memory_routines(mcu):
    assert [mcu.call("bits", code, 0x0C00).value for code in (b"P3", b"R3", b"L3", b"T3")] == [2, 0x30_0000, 20, 10]
    assert mcu.call("copy", Output(np.uint8, 3), [1, 2, 3], 3).outputs[0].tolist() == [1, 2, 3]
    with pytest.raises(Fault, match=r"(?s)buffer overrun: write to byte 2.*in copy"):
        mcu.call("copy", Output(np.uint8, 2), [1, 2, 3], 3)
    with pytest.raises(Fault, match="boot ROM that the emulator lacks"):
        mcu.call("bits", b"RE", 0)


def test_the_roms_memcpy_cannot_read_what_dma_should_fill(mcu):
    mcu.call("copy_from_dma", 0)
    mcu.register(0x5000_0000, 0)
    with pytest.raises(Fault, match=r"(?s)variable received.*as for DMA.*in copy"):
        mcu.call("copy_from_dma", 1)


def test_a_busy_wait_takes_as_long_with_a_shortcut_as_without(mcu, monkeypatch):
    model = mcu.model("busy_wait", Input(np.uint32))
    quick = model.stream([20, 3, 50])
    monkeypatch.setattr(Blocks, "ramp", lambda *_: None)
    slow = model.stream([20, 3, 50])
    assert (quick.values.tolist(), quick.cycles.tolist()) == (slow.values.tolist(), slow.cycles.tolist())
    assert quick.cycles == pytest.approx([2000, 300, 5000], abs=120)


def test_the_timer_follows_the_clock_that_the_firmware_set(mcu):
    call = mcu.call("sleep", 5000)
    assert call.value == 5000
    assert call.cycles == pytest.approx(500_000, abs=200)


def test_the_second_core_is_a_fault(mcu):
    with pytest.raises(Fault, match="second core"):
        mcu.call("start_second_core")


def test_rp2350s_coprocessors(compile_text, gcc):
    source = """
        __attribute__((used, section(".text.block"))) const unsigned block[] = {0xffffded3};
        void set_pin(int pin) { __asm__ volatile("mcr p0, #6, %0, c0, c0" :: "r"(pin)); }
        void add_doubles(int x) { __asm__ volatile("mcrr p4, #1, %0, %0, c0" :: "r"(x)); }
    """
    script = """
        MEMORY { FLASH : ORIGIN = 0x10000000, LENGTH = 64K  RAM : ORIGIN = 0x20000000, LENGTH = 4K }
        INCLUDE sections.ld
    """
    mcu = harness.Emulator(compile_text(source, "cortex-m33", script=script, compiler=gcc))
    assert mcu.call("set_pin", 25).instructions == 2
    with pytest.raises(Fault, match="pico_set_double_implementation"):
        mcu.call("add_doubles", 1)
