"""Memory that the firmware hands to a peripheral, as for DMA, cannot be read until the test has filled it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import Fault, Input, Output, Register
from harness.emulator.system.dma import with_range

pytestmark = pytest.mark.quick

POINTER = 0x4002_641C
SOURCE = """
#include <stdint.h>
#define HAND_OVER(address) (*(volatile uint32_t *)0x4002641C = (uint32_t)(address))

volatile uint16_t blank[8], preset[8] = {9, 9, 9, 9, 9, 9, 9, 9}, single = 2048;
struct { uint32_t state; volatile uint16_t samples[4]; uint32_t errors; } driver = {1, {5, 5, 5, 5}, 2};

void start(uint32_t address) { HAND_OVER(address); }
void start_into(uint16_t *out) { HAND_OVER(out); }
uint32_t load(uint32_t address) { return *(volatile uint16_t *)address; }
uint32_t sample(uint8_t index) { return blank[index & 7]; }
uint32_t convert(void) { HAND_OVER(preset); return preset[3]; }
uint32_t keep(void) { return single + driver.state; }
__attribute__((noipa)) void fill(void) {}
uint32_t fill_if(uint8_t wanted) { if (wanted) fill(); return blank[0]; }
"""


@pytest.fixture(scope="module")
def opened(compile_text, gcc):
    with harness.Emulator(compile_text(SOURCE, compiler=gcc), registers={}) as emulator:
        yield emulator


@pytest.fixture
def mcu(opened):
    opened.reset()
    return opened


def test_translated_code_cannot_read_it_until_the_test_fills_it(mcu):
    mcu.model("sample", Input(np.uint8)).run([3] * 20_000)
    mcu._chip.cpu.translator.translate(everything=True)
    mcu.call("start", mcu.image.address_of("blank"))
    assert mcu.model("sample", 3, Input(np.uint16, 8, at="blank")).run([range(8)]).outputs[0].tolist() == [3]
    unfilled = mcu.model("sample", Input(np.uint8))
    mcu.write("blank", np.arange(8))
    assert mcu.call("sample", 3).value == 3
    with pytest.raises(Fault, match=r"variable blank.*0x4002641c, as for DMA"):
        unfilled.run([3])


@pytest.mark.parametrize(
    ("variable", "given_offset", "barred", "free"),
    [
        ("blank", 0, [0, 14], []),
        ("preset", 0, [0, 14], []),
        ("preset", 8, [8], [0, 6]),
        ("single", 0, [0], []),
        ("driver", 4, [4, 10], [0, 12]),
    ],
)
def test_a_buffer_is_barred_whatever_it_holds_and_its_neighbours_are_not(mcu, variable, given_offset, barred, free):
    start = mcu.image.address_of(variable)
    mcu.call("start", start + given_offset)
    model = mcu.model("load", Input(np.uint32))
    assert all(model.run([start + offset]).values[0] for offset in free)
    for offset in barred:
        with pytest.raises(Fault, match=f"variable {variable}.*as for DMA"):
            model.run([start + offset])


def test_unused_memory_below_the_stack_is_barred_as_a_block_of_the_heap_would_be(mcu):
    block = max(variable.address + variable.size for variable in mcu.image.variables()) + 7 & -4
    mcu._chip.around.heap = (block, block + 32)
    mcu.call("start", block)
    with pytest.raises(Fault, match="as for DMA"):
        mcu.call("load", block)


@pytest.mark.parametrize("value", [0, 6])
def test_the_test_may_fill_a_buffer_before_it_is_handed_over(mcu, value):
    with pytest.raises(Fault, match="as for DMA"):
        mcu.call("convert")
    mcu.write("preset", [value] * 8)
    assert mcu.call("convert").value == value


def test_a_rule_says_that_the_peripheral_only_reads(mcu):
    with pytest.raises(Fault, match=r"only reads.*registers=\{0x4002641c: harness.Register\(\)\}"):
        mcu.call("convert")
    mcu.register(POINTER, Register())
    assert mcu.call("convert").value == 9


def test_what_a_stub_fills_in_one_row_is_barred_again_in_the_next(mcu):
    mcu.call("start", mcu.image.address_of("blank"))
    mcu.stub("fill", lambda: mcu.write("blank", np.arange(8)))
    with pytest.raises(Fault, match="as for DMA") as caught:
        mcu.model("fill_if", Input(np.uint8)).run([1, 0])
    assert caught.value.row == 1


def test_dma_into_an_argument_needs_a_rule(mcu):
    with pytest.raises(Fault, match="address of an argument"):
        mcu.call("start_into", Output(np.uint16, 2))
    mcu.register(POINTER, Register(write=lambda address: mcu.write(address, np.uint16([5, 6]))))
    assert mcu.call("start_into", Output(np.uint16, 2)).outputs[0].tolist() == [5, 6]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 5))))
def test_filled_ranges_merge_like_sets(ranges):
    edges = ()
    for start, size in ranges:
        edges = with_range(edges, start, start + size)
    assert list(edges) == sorted(set(edges))
    held = {address for start, end in zip(edges[::2], edges[1::2], strict=True) for address in range(start, end)}
    assert held == {address for start, size in ranges for address in range(start, start + size)}
