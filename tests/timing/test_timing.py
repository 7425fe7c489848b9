"""Cycle counts, each added up by hand from the tables in docs/cycles.md."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.timing.cortex_m3 import divide_cycles, multiply_cycles
from harness.timing.model import OperandCost


@pytest.mark.parametrize(
    ("code", "m0", "m0plus"),
    [
        ("bx lr", 3, 2),
        ("adds r0, #1; muls r0, r0; rev r0, r0; nop; bx lr", 7, 6),
        ("sub sp, #8; str r0, [sp]; ldr r0, [sp]; add sp, #8; bx lr", 9, 8),
        ("push {r4, r5, lr}; pop {r4, r5, pc}", 4 + 7, 4 + 6),
        ("movs r0, #3; 1: subs r0, #1; bne 1b; bx lr", 1 + 3 + 3 + 3 + 1 + 3, 1 + 3 + 2 + 2 + 1 + 2),
        ("push {lr}; bl 1f; pop {pc}; 1: mov pc, lr", 2 + 4 + 3 + 5, 2 + 3 + 2 + 4),
        ("mrs r0, primask; dmb; isb; bx lr", 15, 11),
        ("b 1f; 1: bx lr", 6, 4),
        ("cmp r0, r0; beq 1f; 1: bx lr", 7, 5),
        ("cmp r0, r0; bne 1f; 1: bx lr", 5, 4),
        ("yield; bx lr", 4, 3),
    ],
)
def test_armv6m(assemble, code, m0, m0plus):
    assert assemble(code, "cortex-m0").call("f").cycles == m0
    assert assemble(code, "cortex-m0plus").call("f").cycles == m0plus


def test_small_multiplier(assemble):
    assert assemble("muls r0, r0; bx lr", "cortex-m0plus.small-multiply").call("f").cycles == 34


@pytest.mark.parametrize("condition", "eq ne cs cc mi pl vs vc hi ls ge lt gt le".split())  # noqa: SIM905
def test_branch_to_the_next_instruction_costs_what_any_branch_costs(assemble, condition):
    near = assemble(f"msr apsr_nzcvq, r0; b{condition} 1f; 1: bx lr", "cortex-m0")
    far = assemble(f"msr apsr_nzcvq, r0; b{condition} 1f; bx lr; 1: bx lr", "cortex-m0")
    for flags in range(16):
        assert near.call("f", flags << 28).cycles == far.call("f", flags << 28).cycles


@pytest.mark.parametrize(
    ("code", "m3", "m4"),  # without the 2 cycles of the return
    [
        ("mla r1, r1, r1, r1; nop", 3, 2),
        ("mla r1, r1, r1, r1", 2 - 1, 1),  # the return fetches its target meanwhile
        ("str r1, [r0], #4; str r1, [r0]", 3, 3),
        ("str r1, [r0]; ldr r1, =0x12345678", 4, 4),
        ("cmp r0, r0; itt eq; ldreq r1, [r0]; ldreq r2, [r0]", 4, 4),
        ("muls r1, r1; bne 1f; nop; 1:", 4, 4),
        ("ldr.w r1, [r0]; ldr.w r2, [r0]; ldr.w r3, [r0]; ldr.w r1, [r0]; ldr.w r2, [r0]; nop", 6, 6),
        ("nop; ldr.w r1, [r0]; ldr.w r2, [r0]; ldr.w r3, [r0]; ldr.w r1, [r0]; ldr.w r2, [r0]; nop", 8, 8),
        ("ldr r1, [r0]; ldr r2, [r0, #4]; ldr r3, [r0, #8]", 4, 4),
        ("ldr r1, [r0]; str r1, [r0, #4]", 2, 2),
        ("ldr r1, [r0]; ldr r2, [r0, r1]", 4, 4),
        ("ldr r1, [r0]; ldr r2, [r0, #4]!", 4, 3),
        ("ldr r1, [r0], #4; ldr r2, [r0]", 4, 4),
        ("str r1, [r0]; ldr r2, [r0, #4]", 4, 4),
        ("adds r0, #4; ldr r2, [r0]", 4, 4),
        ("ldr r1, [r0]; ldrd r2, r3, [r0]; ldr r1, [r0]", 7, 7),
        ("ldr r1, [r0]; nop", 2, 2),
        ("ldr r1, =0x12345678; ldr r2, [r0]", 4, 4),
        ("cmp r0, r0; it eq; addeq r1, #1", 2, 2),
        ("cmp.w r0, r0; it eq; addeq r1, #1", 3, 3),
        ("cmp r0, r0; it eq; ldrdeq r2, r3, [r0]", 4, 4),
        ("cmp r0, r0; it ne; ldrdne r2, r3, [r0]", 2, 2),
        ("cbnz r0, 1f; nop; 1:", 3, 3),
        ("b 1f; 1: add.w r1, r1, #1", 4, 4),
        ("nop; b 1f; 1: add.w r1, r1, #1", 4, 4),
        ("movs r1, #0; tbb [pc, r1]; .byte 1, 0", 7, 7),
        ("mov lr, lr", 2, 2),
        ("push {r4, lr}; pop {r4, pc}", 3 + 6 - 2, 3 + 6 - 2),
        ("movs r1, #255; movs r2, #3; udiv r1, r1, r2; nop", 3 + 6, 3 + 6),
        ("movs r1, #0; movs r2, #3; sdiv r1, r1, r2; nop", 3 + 2, 3 + 2),
        ("movs r1, #255; cmp r0, r0; it ne; udivne r1, r1, r1", 3, 3),
        ("mvn r1, #0; umlal r2, r3, r1, r1; nop", 2 + 7, 3),
    ],
)
def test_armv7m(assemble, code, m3, m4):
    for core, cycles in (("cortex-m3", m3), ("cortex-m4", m4)):
        assert assemble(f"{code}; bx lr", core).call("f", np.zeros(4, np.int32)).cycles == cycles + 2


@pytest.mark.parametrize(
    ("code", "cycles"),
    [
        ("vadd.f32 s0, s1, s2; vmul.f32 s3, s1, s2", 2),
        ("vadd.f32 s0, s1, s2; vmul.f32 s3, s0, s2", 3),
        ("vadd.f32 s0, s1, s2; vfma.f32 s0, s1, s2", 4),
        ("vmov r1, r2, d0; vmov s0, r1", 3),
        ("vdiv.f32 s0, s1, s2; vmov r1, s4", 15),
        ("vdiv.f32 s0, s1, s2; adds r1, #1; adds r1, #1; vmov r1, s4", 15),
        ("vldr s0, [r0]; vldr d1, [r0]; vldmia r0, {s4-s6}", 2 + 3 + 4),
        ("vldr s0, [r0]; vldr s1, [r0, #4]; vldr s2, [r0, #8]", 4),
        ("vstr s0, [r0]; vstr s1, [r0, #4]; vstr s2, [r0, #8]", 3),
        ("vadd.f32 s0, s1, s2; vstr s0, [r0]", 3),
    ],
)
def test_fpu(assemble, code, cycles):
    assert assemble(f"{code}; bx lr").call("f", np.zeros(4, np.int32)).cycles == cycles + 2


@pytest.mark.parametrize(
    ("core", "word", "halfword"),  # what they add at 1, 2 and 3 bytes past a word
    [
        ("cortex-m3", [2, 1, 2], [1, 0, 1]),
        ("cortex-m4", [2, 1, 2], [1, 0, 1]),
        ("cortex-m33", [2, 1, 2], [1, 0, 1]),
        ("cortex-m7", [3, 3, 3], [0, 0, 3]),
    ],
)
@pytest.mark.parametrize("first_offset", [0, 1])  # the translator's code differs by whether it has seen one
def test_unaligned_data_costs_the_same_in_both_engines(assemble, core, word, halfword, first_offset):
    for access, added in (("ldr", word), ("str", word), ("ldrh", halfword)):
        mcu = assemble(f"add r0, r1; movs r2, #20; 1: {access} r3, [r0], #4; subs r2, #1; bne 1b; bx lr", core)

        def cycles(offset, mcu=mcu):
            return mcu.call("f", np.zeros(24, np.int32), offset).cycles

        cycles(first_offset)
        mcu._chip.cpu.translator.translate(everything=True)
        assert [cycles(offset) - cycles(0) for offset in (1, 2, 3)] == [20 * each for each in added]


def test_an_unaligned_access_that_it_skips_costs_nothing(assemble):
    mcu = assemble("adds r0, #1; cmp r1, #0; it ne; ldrne r3, [r0]; bx lr")
    for _ in range(2):
        assert [mcu.call("f", np.zeros(2, np.int32), runs).cycles for runs in (0, 1)] == [5, 5 + 1 + 2]
        mcu._chip.cpu.translator.translate(everything=True)


@pytest.mark.parametrize(("core", "delays"), [("cortex-m3", True), ("stm32f103-24mhz", False), ("cortex-m4", False)])
def test_a_table_in_flash_delays_fetching_only_where_the_flash_is_a_word_wide(assemble, core, delays):
    mcu = assemble(".rept 20; ldr.w r1, [r0]; ldr.w r2, [r0]; eor.w r3, r1, r2; .endr; bx lr", core)
    in_flash, in_ram = (mcu.call("f", table).cycles for table in (0x0800_0000, np.zeros(1, np.int32)))
    assert (in_flash > in_ram) == delays


def test_code_in_sram_takes_two_cycles_a_word(compile_text):
    body = "add.w r0, r0, #1\n" * 10
    function = f".global {{0}}\n.type {{0}}, %function\n{{0}}:\n{body}bx lr\n"
    text = f'.syntax unified\n.thumb\n{function.format("flash")}.section .data.code, "awx"\n{function.format("sram")}'
    mcu = harness.Emulator(compile_text(text, file="f.S", flags=["-Wl,-u,sram"]))
    assert (mcu.call("flash").cycles, mcu.call("sram").cycles) == (10 + 2, 1 + 10 * 2 + 3)


def test_an_it_block_that_is_reached_in_two_ways_costs_the_same_in_every_call(assemble):
    mcu = assemble("movs r1, #8; 1: it pl; ldrpl r3, [r0, r1]; subs r1, #4; bpl 1b; bx lr")
    assert len({mcu.call("f", np.zeros(4, np.int32)).cycles for _ in range(3)}) == 1


def test_loads_from_flash_and_from_ram_do_not_overlap(assemble):
    mcu = assemble("1: ldr r3, [r0]; ldr r3, [r1]; subs r2, #1; bne 1b; bx lr")
    ram = np.zeros(4, np.int32)
    for rounds in (1, 2, 50):
        assert mcu.call("f", 0x0800_0000, ram, rounds).cycles - mcu.call("f", ram, ram, rounds).cycles == rounds


@pytest.mark.parametrize(
    ("code", "cycles"),  # without the 2 cycles of the return
    [
        ("ldr r1, [r0]; ldr r2, [r0]; str.w r2, [r0]", 3),
        ("ldr r1, [r0]; adds r1, #1", 3),
        ("ldrd r2, r3, [r0]; adds r2, #1", 3),
        ("ldm r0, {r1-r3}; adds r3, #1", 5),
        ("add r1, r1, r2, ror #8; adds r1, #1", 3),
        ("add r1, r1, #0x1FC0; eor r2, r1, #0x1B1B1B1B; adds r2, #1", 4),
        ("muls r1, r2; adds r1, #1", 3),
        ("mla r1, r2, r3, r1; mla r1, r2, r3, r1; mla r2, r1, r3, r3", 4),
        ("ldr r1, [r0]; smlad r1, r2, r3, r1", 2),
        ("uadd8 r1, r2, r3; uadd8 r1, r1, r3", 3),
        ("cmp r0, r0; it eq; addeq.w r1, r1, #1", 2),
        ("cmp r0, r0; bne 1f; add.w r1, r1, #1; 1:", 2),
        ("cmp r0, r0; beq 1f; nop; 1:", 3),
        ("cmp r0, r0; mov r1, r2; beq 1f; nop; 1:", 3),
        ("push {r4, lr}; pop {r4, pc}", 2 + 5 - 2),
        ("movs r1, #255; movs r2, #3; udiv r1, r1, r2", 2 + 6),
        ("vadd.f32 s0, s1, s2; vmul.f32 s3, s0, s2", 3),
        ("vfma.f32 s0, s1, s2; vfma.f32 s0, s1, s2", 4),
        ("vfma.f32 s0, s1, s2; vadd.f32 s3, s0, s2", 5),
        ("vdiv.f32 s0, s1, s2", 14 - 1),
    ],
)
def test_m33(assemble, code, cycles):
    assert assemble(f"{code}; bx lr", "cortex-m33").call("f", np.zeros(4, np.int32)).cycles == cycles + 2


def test_core_without_a_model_counts_instructions_and_refuses_a_cycle_budget(compile_text, assemble):
    core = "cortex-m23"
    mcu = harness.Emulator(compile_text("int third(short x) { return x / 3; }", core))
    model = mcu.model("third", harness.Input(np.int16))
    assert (mcu.call("third", 100).value, mcu.call("third", 100).cycles) == (33, None)
    assert model.run(np.zeros(2, np.int16)).cycles is None
    with pytest.raises(harness.HarnessError, match="no cycle model"):
        harness.assert_budget(model, cycles=10**6)
    assert assemble("movs r0, #9; udiv r0, r0, r0; bx lr", core).call("f").instructions == 3
    with pytest.raises(harness.Fault, match="hang"):
        assemble("1: nop; b 1b", core, max_cycles=1000).call("f")


@pytest.mark.parametrize(
    ("code", "message"),
    [("it eq; nopeq", "Baseline"), ("add.w r0, r0, #1", "Baseline"), ("adds r0, #1; ldr r0, [r0]", "unaligned")],
)
def test_m23_faults_where_m33_does_not(assemble, code, message):
    assemble(f"{code}; bx lr", "cortex-m33").call("f", np.zeros(4, np.int32))
    with pytest.raises(harness.Fault, match=message):
        assemble(f"{code}; bx lr", "cortex-m23").call("f", np.zeros(4, np.int32))


words = st.integers(0, 2**32 - 1) | st.builds(
    lambda n, sign: sign * 2**n % 2**32, st.integers(0, 31), st.sampled_from([1, -1])
)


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
def test_divides_that_share_a_hook_count_once_each(assemble, between):
    """The second entry, in the middle, makes a block whose divides are hooked already."""
    divides = "; ".join([f"udiv r3, r0, r1; {between}"] * 20)
    mcu = assemble(f"cmp r2, #0; bne 1f; {divides}; 1: {divides}; bx lr")

    def cycles(dividend, skip):
        return mcu.call("f", np.uint32(dividend), np.uint32(1), np.uint32(skip), returns="void").cycles

    assert [cycles(2**31, skip) - cycles(0, skip) for skip in (1, 0, 1)] == [200, 400, 200]
