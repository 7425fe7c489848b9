"""The cycles that depend on a run's data: its alignment, the memory that it lies in, and the size of operands."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from snippets import Snippets, translate_all

from harness.timing.cortex_m3 import divide_cycles, multiply_cycles
from harness.timing.model import OperandCost

pytestmark = pytest.mark.quick

words = st.integers(0, 2**32 - 1) | st.builds(
    lambda n, sign: sign * 2**n % 2**32, st.integers(0, 31), st.sampled_from([1, -1])
)


@pytest.mark.parametrize(
    ("core", "word", "halfword"),  # the cycles that they add at 1, 2 and 3 bytes past a word
    [
        ("cortex-m3", [2, 1, 2], [1, 0, 1]),
        ("cortex-m4", [2, 1, 2], [1, 0, 1]),
        ("cortex-m33", [2, 1, 2], [1, 0, 1]),
        ("cortex-m7", [3, 3, 3], [0, 0, 3]),
    ],
)
@pytest.mark.parametrize("first_offset", [0, 1])  # the translator's code differs by whether it has seen one
def test_unaligned_data_costs_the_same_in_both_engines(compile_text, core, word, halfword, first_offset):
    loop = "add r0, r1; movs r2, #20; 1: {} r3, [r0], #4; subs r2, #1; bne 1b; bx lr"
    expected = {loop.format("ldr"): word, loop.format("str"): word, loop.format("ldrh"): halfword}
    snippets = Snippets(compile_text, expected)

    def cycles(code, offset):
        return snippets.cycles(code, core, np.zeros(24, np.int32), offset)

    for code in expected:
        cycles(code, first_offset)
    translate_all(snippets.emulator(core))
    for code, added in expected.items():
        assert [cycles(code, offset) - cycles(code, 0) for offset in (1, 2, 3)] == [20 * each for each in added]


def test_an_unaligned_access_that_it_skips_costs_nothing(assemble):
    mcu = assemble("adds r0, #1; cmp r1, #0; it ne; ldrne r3, [r0]; bx lr")
    for _ in range(2):
        assert [mcu.call("f", np.zeros(2, np.int32), runs).cycles for runs in (0, 1)] == [5, 5 + 1 + 2]
        translate_all(mcu)


@pytest.mark.parametrize(("core", "delays"), [("cortex-m3", True), ("stm32f103-24mhz", False), ("cortex-m4", False)])
def test_a_table_in_flash_delays_fetching_only_where_the_flash_is_a_word_wide(assemble, core, delays):
    mcu = assemble(".rept 20; ldr.w r1, [r0]; ldr.w r2, [r0]; eor.w r3, r1, r2; .endr; bx lr", core)
    in_flash, in_ram = (mcu.call("f", table).cycles for table in (0x0800_0000, np.zeros(1, np.int32)))
    assert (in_flash > in_ram) == delays


def test_loads_from_flash_and_from_ram_do_not_overlap(assemble):
    mcu = assemble("1: ldr r3, [r0]; ldr r3, [r1]; subs r2, #1; bne 1b; bx lr")
    ram = np.zeros(4, np.int32)
    for rounds in (1, 2, 50):
        assert mcu.call("f", 0x0800_0000, ram, rounds).cycles - mcu.call("f", ram, ram, rounds).cycles == rounds


@given(words, words, st.booleans())
def test_divide_follows_the_published_formula(dividend, divisor, signed):
    a, b = (word - (word >> 31 << 32) * signed for word in (dividend, divisor))
    d = abs(a).bit_length() - abs(b).bit_length()
    if b < 0:
        power_of_two = (-b).bit_count() == 1
        d += (power_of_two and a != -(2**31)) - (not power_of_two and a == -(2**31))
    expected = 2 if 0 in (a, b) else 3 if d < 0 else 5 + d // 4
    assert divide_cycles(signed, dividend, divisor) == expected


@pytest.mark.parametrize(
    ("first", "second", "cycles"),  # UMULL, SMULL, UMLAL, SMLAL
    [
        (0, 0xFFFF_FFFF, [3, 3, 3, 3]),
        (5, 5, [3, 3, 3, 3]),
        (5, 0xFFFF_FFFF, [4, 5, 5, 6]),
        (0xFFFF_FFFF, 5, [4, 4, 5, 5]),
        (0x8000_0000, 0x1_0000, [3, 4, 5, 6]),
        (0xFFFF_FFFF, 0x1_0000, [4, 5, 6, 7]),
        (0x8000_0000, 0xFFFF_FFFF, [4, 4, 6, 6]),
        (0xFFFF_FFFF, 0xFFFF_FFFF, [5, 5, 7, 7]),
    ],
)
def test_long_multiply(first, second, cycles):
    assert [
        multiply_cycles(OperandCost[name], first, second) for name in ("UMULL", "SMULL", "UMLAL", "SMLAL")
    ] == cycles


@pytest.mark.parametrize("between", ["", "adds r2, #1", "; ".join(["adds r2, #1"] * 20)])
def test_divides_that_two_blocks_share_count_once_each(assemble, between):
    """The branch into the middle makes a second block of the later divides."""
    divides = "; ".join([f"udiv r3, r0, r1; {between}"] * 20)
    mcu = assemble(f"cmp r2, #0; bne 1f; {divides}; 1: {divides}; bx lr")

    def cycles(dividend, skip):
        return mcu.call("f", np.uint32(dividend), np.uint32(1), np.uint32(skip), returns="void").cycles

    assert [cycles(2**31, skip) - cycles(0, skip) for skip in (1, 0, 1)] == [200, 400, 200]
