"""Cortex-M's exceptions, against QEMU and against their published cycles, and its MPU."""

import subprocess

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import CheckFailed, Fault, Input

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "exceptions.c"
SCHEDULES = 100


@pytest.fixture(scope="module")
def firmware(gcc):
    flags = [f"-DSCHEDULES={SCHEDULES}"]
    return harness.build(SOURCE, "cortex-m4", compiler=gcc, flags=flags, linker_script=SOURCE.with_suffix(".ld"))


@pytest.fixture
def mcu(firmware):
    with harness.Emulator(firmware) as emulator:
        yield emulator


def test_generated_schedules_run_as_on_qemu_in_both_engines(firmware, require):
    require("mps2-an386@qemu")
    command = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-kernel", firmware]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True, stdin=subprocess.DEVNULL)
    expected = [int(line, 16) for line in (printed.stdout + printed.stderr).split("\n") if len(line) == 8]
    assert len(set(expected)) == SCHEDULES

    mcu = harness.Emulator(firmware, translate=False)
    calls = [mcu.call("schedule", number) for number in range(SCHEDULES)]
    assert [call.value for call in calls] == expected
    assert mcu.read("handled") > 5 * SCHEDULES

    mcu = harness.Emulator(firmware)
    for number in range(10):
        mcu.call("schedule", number)
    mcu._chip.cpu.translator.translate(everything=True)
    again = [mcu.call("schedule", number) for number in range(10, 40)]
    assert [(c.value, c.cycles, c.stack_bytes) for c in again] == [
        (c.value, c.cycles, c.stack_bytes) for c in calls[10:40]
    ]


def test_a_budget_counts_the_handler_that_the_function_pends(mcu):
    model = mcu.model("defer", Input(np.uint8, max_value=1))
    assert model.run([1, 0, 1]).outputs[0].tolist() == [1000, 0, 1000]
    with pytest.raises(CheckFailed, match="in work"):
        harness.assert_budget(model, cycles=200)


def test_entry_and_exit_take_twelve_cycles_each(mcu):
    plain = mcu.call("sample", 0)
    mcu.call("defer", 0)
    handler = mcu.call("dispatch")
    mcu.interrupt("dispatch")
    interrupted = mcu.call("sample", 0)
    assert interrupted.cycles - plain.cycles - handler.cycles in range(21, 25)  # its return is part of the exit
    assert interrupted.stack_bytes >= 32


def test_a_tail_chain_takes_six_cycles_in_place_of_an_exit_and_an_entry(mcu):
    once, chained = mcu.call("once"), mcu.call("chain")
    handlers = mcu.call("dispatch").cycles + 8  # the second, and what the first does to pend it
    assert chained.cycles - once.cycles - handlers in range(0, 12)


def test_armv8m(firmware):
    mcu = harness.Emulator(firmware, core="cortex-m33")
    assert mcu.call("non_secure").value == 1
    mcu.call("protect_v8", 3)  # read-only
    assert [mcu.call("touch", *access).value for access in [(31, 0), (32, 1)]] == [0, 1]
    with pytest.raises(Fault, match=r"write to .* the MPU forbids"):
        mcu.call("touch", 31, 1)


def test_floats_are_stacked_only_if_the_handler_uses_them(mcu):
    lazy, saved = mcu.call("keeps_floats", 0), mcu.call("keeps_floats", 1)
    assert (lazy.value, saved.value) == (2.5, 2.5)
    assert saved.cycles - lazy.cycles == 2 * 17 + 1
    assert lazy.stack_bytes >= 104


def test_a_pending_interrupt_is_part_of_the_state(mcu):
    mcu.call("defer", 1)
    mcu.interrupt(6)
    mcu.mark()
    model = mcu.model("sample", Input(np.uint8))
    first = mcu.call("sample", 0).cycles
    assert first > 1000 > mcu.call("sample", 0).cycles
    assert model.run([0, 0, 0]).cycles.tolist() == [first] * 3
    mcu.reset()
    assert mcu.call("sample", 0).cycles == first


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("masked_svc", "HardFault"),
        ("bad_return", "EXC_RETURN 0xfffffff1"),
        ("unprivileged", "unprivileged access"),
        ("sleep_on_exit", "waits for an interrupt"),
        ("non_secure", "without the Thumb bit"),
        ("never_execute", "jump to .* the MPU forbids"),
        ("reset_chip", "resets the chip"),
    ],
)
def test_what_would_be_a_fault_on_a_chip(mcu, function, message):
    with pytest.raises(Fault, match=message):
        mcu.call(function)


def test_an_event_of_its_own_ends_a_wait(mcu):
    assert mcu.call("own_event").cycles < 20


def test_the_mpu_forbids_what_it_says_and_no_more(mcu):
    mcu.call("protect", 6)  # read-only
    model = mcu.model("touch", Input(np.uint8), Input(np.uint8))
    assert model.run([32] * 20_000 + [31], [1] * 20_000 + [0]).outputs[0][-2:].tolist() == [1, 0]
    mcu._chip.cpu.translator.translate(everything=True)
    with pytest.raises(Fault, match=r"write to .* guarded, which the MPU forbids"):
        model.run([32, 31], [1, 1])
    mcu.call("protect", 0)
    with pytest.raises(Fault, match=r"read of .* the MPU forbids"):
        mcu.call("touch", 0, 0)


def test_one_rows_mpu_does_not_reach_the_next(mcu):
    assert mcu.model("protect_if", Input(np.uint8)).run([1, 0, 1, 0]).outputs[0].tolist() == [0, 1, 0, 1]
