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

#define OTHER (*(volatile uint32_t *)0x40026420)
char line[24];
void give_other(uint32_t word) { OTHER = word; }
void compose(const char *text) { for (volatile char *to = line; (*to++ = *text++);) {} }
uint32_t checksum(const uint32_t words[12]) {
    for (int i = 0; i < 12; i++) HAND_OVER(words[i]);
    return blank[0];
}
struct { uint32_t before[40]; uint32_t received[4]; uint32_t after[40]; } packed;
__attribute__((noipa)) uint32_t sum(const volatile uint32_t *from, uint32_t count) {
    uint32_t total = 0;
    while (count--) total += *from++;
    return total;
}
uint32_t sum_at(uint32_t address, uint32_t count) { return sum((uint32_t *)address, count); }
uint32_t hands_over_halfway(uint32_t address) {
    uint32_t total = 0;
    for (int i = 0; i < 400; i++) {
        if (i == 200) HAND_OVER(address);
        total += sum(packed.before, 40);
    }
    return total + sum(packed.before, 84);
}
uint32_t between(uint32_t address) { volatile uint32_t *p = (uint32_t *)address; p[0] = p[5] = 1; return p[2]; }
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
def test_a_buffer_is_barred_even_if_preset_and_its_neighbours_are_not(mcu, variable, given_offset, barred, free):
    start = mcu.image.address_of(variable)
    mcu.call("start", start + given_offset)
    model = mcu.model("load", Input(np.uint32))
    assert all(model.run([start + offset]).values[0] for offset in free)
    for offset in barred:
        with pytest.raises(Fault, match=f"variable {variable}.*as for DMA"):
            model.run([start + offset])


def test_code_beside_a_waiting_buffer_is_translated_and_stops_at_its_edges(mcu):
    before = mcu.image.address_of("packed")
    received = before + 160
    after = received + 16
    cpu = mcu._chip.cpu
    mcu.call("start", mcu.image.address_of("blank"))
    mcu.call("sum_at", before, 84)
    mcu.call("hands_over_halfway", 0)
    mcu.call("between", received - 4)
    cpu.translator.translate(everything=True)
    with pytest.raises(Fault, match=r"variable packed.*as for DMA"):  # though translated code knew a wider window
        mcu.call("hands_over_halfway", received)
    mcu.call("start", received)
    for start in (before, after):
        work = cpu.machine.reference.work
        mcu.call("sum_at", start, 40)
        assert cpu.machine.reference.work - work < 10
    for arguments in [(before, 41), (before, 84), (after - 4, 2)]:
        with pytest.raises(Fault, match=r"variable packed.*as for DMA"):
            mcu.model("sum_at", Input(np.uint32), Input(np.uint32)).run([after, arguments[0]], [40, arguments[1]])
        mcu.call("start", received)
    with pytest.raises(Fault, match=r"variable packed.*as for DMA"):
        mcu.call("between", received - 4)


@pytest.mark.parametrize("text", [b"booting", b"ok\n", b"\x1b[32mversion 1.2.3 is ready\r\n"])
def test_a_buffer_that_holds_text_is_sent_unless_a_second_register_gets_it(mcu, text):
    line = mcu.image.address_of("line")
    mcu.call("compose", text[:23] + b"\0")
    mcu.call("start", line)
    mcu.call("compose", b"7\0")
    mcu.call("start", line)
    assert mcu.call("load", line).value == ord("7")
    mcu.call("compose", text[:23] + b"\0")
    mcu.call("give_other", line)
    with pytest.raises(Fault, match=r"variable line.*0x40026420, as for DMA"):
        mcu.call("load", line)


@pytest.mark.parametrize("filling", [b"U" * 20, b"33S@" * 5, b"\n" * 20, b"abcde\x80"])
def test_a_filling_of_printable_bytes_is_no_text(mcu, filling):
    line = mcu.image.address_of("line")
    mcu.call("compose", filling + b"\0")
    mcu.call("start", line)
    with pytest.raises(Fault, match="as for DMA"):
        mcu.call("load", line)


def test_a_register_that_is_also_given_data_takes_no_pointers(mcu):
    blank = mcu.image.address_of("blank")
    data = 0x1234_5678
    model = mcu.model("checksum", Input(np.uint32, 12))
    rows = [[data] * 11 + [blank], [0] * 9 + [blank, data, 0], [blank] + [0] * 10 + [data], [data] + [blank] * 11]
    assert model.run(rows * 2).values.tolist() == [0] * 8
    other_pointers = [0, mcu.image.address_of("start"), 0x4001_204C]
    with pytest.raises(Fault, match="as for DMA") as caught:
        model.run([*rows, [blank] + other_pointers * 3 + [0, 0]])
    assert caught.value.row == 4


def test_one_bit_is_a_flag_unless_a_buffer_starts_at_that_address(compile_text, gcc):
    source = """
    int clock_hz = 72000000;
    int light(void) { *(volatile int *)0x40011010 = 1 << 29; return *(volatile int *)&clock_hz; }
    """
    with harness.Emulator(compile_text(source, compiler=gcc), registers={}) as mcu:
        assert mcu.image.address_of("clock_hz") == 1 << 29
        assert mcu.call("light").value == 72_000_000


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
