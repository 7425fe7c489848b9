"""The fixed cycles of Cortex-M0 to M33, each added up from the tables in docs/cycles.md."""

import numpy as np
import pytest
from snippets import Snippets

import harness

pytestmark = pytest.mark.quick

RETURN = 2  # the cycles of `bx lr` on M3, M4 and M33, which their tables below leave out

# Code, and its cycles on M0 and on M0+.
ARMV6M = [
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
]

# Code, and its cycles on M3 and on M4.
ARMV7M = [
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
]

M4_FPU = [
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
]

M33 = [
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
]

CONDITIONS = ["eq", "ne", "cs", "cc", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le"]
TO_NEXT = "msr apsr_nzcvq, r0; b{} 1f; 1: bx lr"
OVER_ONE = "msr apsr_nzcvq, r0; b{} 1f; bx lr; 1: bx lr"


@pytest.fixture(scope="module")
def snippets(compile_text):
    codes = [code for code, *_ in ARMV6M]
    codes += [f"{code}; bx lr" for code, *_ in ARMV7M + M4_FPU + M33]
    codes += [form.format(condition) for form in (TO_NEXT, OVER_ONE) for condition in CONDITIONS]
    return Snippets(compile_text, codes)


@pytest.mark.parametrize(("code", "m0", "m0plus"), ARMV6M)
def test_armv6m(snippets, code, m0, m0plus):
    assert snippets.cycles(code, "cortex-m0") == m0
    assert snippets.cycles(code, "cortex-m0plus") == m0plus


@pytest.mark.parametrize(("code", "m3", "m4"), ARMV7M)
def test_armv7m(snippets, code, m3, m4):
    assert snippets.cycles(f"{code}; bx lr", "cortex-m3") == m3 + RETURN
    assert snippets.cycles(f"{code}; bx lr", "cortex-m4") == m4 + RETURN


@pytest.mark.parametrize(("code", "cycles"), M4_FPU)
def test_fpu(snippets, code, cycles):
    assert snippets.cycles(f"{code}; bx lr", "cortex-m4") == cycles + RETURN


@pytest.mark.parametrize(("code", "cycles"), M33)
def test_m33(snippets, code, cycles):
    assert snippets.cycles(f"{code}; bx lr", "cortex-m33") == cycles + RETURN


@pytest.mark.parametrize("condition", CONDITIONS)
def test_branch_to_the_next_instruction_costs_what_any_branch_costs(snippets, condition):
    for flags in range(16):
        near, far = (snippets.cycles(form.format(condition), "cortex-m0", flags << 28) for form in (TO_NEXT, OVER_ONE))
        assert near == far


@pytest.mark.parametrize("core", ["cortex-m3", "cortex-m4", "cortex-m33"])
def test_cycles_do_not_depend_on_where_a_function_lies(compile_text, core):
    """Unicorn cuts its own blocks at every KiB, so the loop is slid across such a boundary."""
    loop = "movs r2, #50; 1: ldrb r3, [r0]; ldrb r1, [r0, #1]; mla r1, r3, r1, r1; subs r2, #1; bne 1b; bx lr"
    codes = [f"b.w 2f; .space {padding}; 2: {loop}" for padding in (0x200, *range(0x3E4, 0x400, 4))]
    placed = Snippets(compile_text, codes, alignment=1024)
    assert len({placed.cycles(code, core) for code in codes}) == 1


def test_small_multiplier(assemble):
    assert assemble("muls r0, r0; bx lr", "cortex-m0plus.small-multiply").call("f").cycles == 34


def test_code_in_sram_takes_two_cycles_a_word(compile_text):
    body = "add.w r0, r0, #1\n" * 10
    function = f".global {{0}}\n.type {{0}}, %function\n{{0}}:\n{body}bx lr\n"
    text = f'.syntax unified\n.thumb\n{function.format("flash")}.section .data.code, "awx"\n{function.format("sram")}'
    mcu = harness.Emulator(compile_text(text, file="f.S", flags=["-Wl,-u,sram"]))
    assert (mcu.call("flash").cycles, mcu.call("sram").cycles) == (10 + 2, 1 + 10 * 2 + 3)


def test_an_it_block_that_is_reached_in_two_ways_costs_the_same_in_every_call(assemble):
    mcu = assemble("movs r1, #8; 1: it pl; ldrpl r3, [r0, r1]; subs r1, #4; bpl 1b; bx lr")
    assert len({mcu.call("f", np.zeros(4, np.int32)).cycles for _ in range(3)}) == 1
