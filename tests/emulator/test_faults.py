"""Each kind of fault names its cause and its line, and leaves the emulator fit for the next call."""

import functools

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Fault, Input, Output

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "faults.c"


def line_of(name):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if f"/* {name} */" in line)


@pytest.fixture(scope="module")
def emulator_for():
    @functools.cache
    def emulator(core, compiler):
        return harness.Emulator(harness.build(SOURCE, core, compiler=compiler), max_cycles=1_000_000)

    return emulator


@pytest.fixture(params=["cortex-m0plus", "cortex-m4"])
def target(request, compiler, emulator_for):
    mcu = emulator_for(request.param, compiler)
    mcu.reset()
    return mcu


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("spin", "hang"),
        ("halt", "hang"),
        ("sleep", "hang: `wfi`"),
        ("recurse", "stack overflow"),
        ("write_flash", "write to flash"),
        ("write_null", "null pointer"),
        ("jump", "empty flash"),
        ("trap", "undefined instruction"),
        ("unaligned", "unaligned access"),
    ],
)
def test_fault_names_cause_function_and_line_and_resets(target, function, cause):
    good = target.call(function, 0)
    target.call("count")
    with pytest.raises(Fault, match=cause) as caught:
        target.call(function, 1)
    fault = caught.value
    assert (fault.function, fault.file, fault.line) == (function, "faults.c", line_of(function))
    assert f"{function} (faults.c:{fault.line}" in str(fault)
    assert target.core in str(fault)
    assert target.call("count").value == 1
    again = target.call(function, 0)
    assert (again.value, again.cycles) == (1, good.cycles)

    with pytest.raises(Fault, match="at row 2 of the batch"):
        target.model(function, Input(np.uint8)).run([0, 0, 1, 0])


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 1023, 1024, 1025, 5000])
def test_one_byte_past_a_buffer_whatever_its_value(target, size):
    for value in (0, 0xA5, 0xFF):
        with pytest.raises(Fault, match=f"overrun: write to byte {size:,}, past the end of argument buffer") as caught:
            target.call("poke", Output(np.uint8, size), size, value)
        assert caught.value.line == line_of("poke")
        assert target.call("poke", Output(np.uint8, size), size - 1, value).outputs[0][-1] == value
    with pytest.raises(Fault, match="overrun: read") as caught:
        target.call("peek", np.zeros(size, np.uint8), size)
    assert caught.value.line == line_of("peek")


@pytest.mark.parametrize("size", [1, 8, 1024])
def test_write_before_a_buffer(target, size):
    model = target.model("poke", Output(np.uint8, size), Input(np.int32), 7)
    with pytest.raises(Fault, match="underrun") as caught:
        model.run([0, -1])
    assert caught.value.row == 1
    assert model.run([0]).outputs[0][0, 0] == 7


def test_pointer_kept_from_an_earlier_call_does_not_read_another_buffer(target):
    target.call("keep", [1, 2, 3, 4])
    with pytest.raises(Fault, match="lasts for one call"):
        target.call("use_kept", [5, 6, 7, 8])


def test_return_with_the_stack_pointer_moved(assemble):
    with pytest.raises(Fault, match="stack pointer moved"):
        assemble("sub sp, #8; bx lr").call("f")
