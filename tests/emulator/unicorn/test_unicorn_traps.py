"""Ways in which Unicorn gives a wrong answer with no error. Each test fails if our way round one is lost."""

import numpy as np
import pytest

import harness
from harness import Fault, Input

FLASH = 0x0800_0000


def words(count=4):
    return np.zeros(count, np.uint32)


@pytest.mark.parametrize("access", ["ldrbeq r2, [r0]", "strbeq r2, [r0]"])
@pytest.mark.parametrize("size", [3, 4], ids=["tail", "page"])
def test_first_access_to_a_page_inside_it_does_not_leak_into_the_next_block(assemble, access, size):
    mcu = assemble(f"cmp r0, r0; itt eq; {access}; moveq r0, #0; cmp r0, #1; b 1f; 1: adds r0, #7; adds r0, #7; bx lr")
    assert mcu.call("f", np.zeros(size, np.uint8)).value == 14


@pytest.mark.parametrize(
    ("core", "instruction"),
    [
        ("cortex-m0", "udiv r0, r0, r0"),
        ("cortex-m0", "add.w r0, r0, #1"),
        ("cortex-m0", "cbz r0, 1f; nop; 1:"),
        ("cortex-m0plus", "it eq; moveq r0, r1"),
        ("cortex-m0", "msr basepri, r0"),
        ("cortex-m0", "cpsid f"),
        ("cortex-m3", "smlad r0, r0, r0, r0"),
        ("cortex-m3", "uxtb16 r0, r0"),
        ("cortex-m3", "smulbb r0, r0, r0"),
        ("cortex-m3", "vadd.f32 s0, s0, s0"),
        ("cortex-m4+nofp", "vadd.f32 s0, s0, s0"),
        ("cortex-m4", ".inst.w 0xee300b00"),  # vadd.f64
        ("cortex-m4", ".inst.w 0xfe800a00"),  # vmaxnm
        ("cortex-m4", "mrc p15, 0, r0, c0, c0, 0"),
    ],
)
def test_instruction_that_the_core_lacks(assemble, core, instruction):
    with pytest.raises(Fault, match=r"refuses|undefined") as caught:
        assemble(f"nop; {instruction}; bx lr", core).call("f", 0)
    assert caught.value.address == FLASH + 2


@pytest.mark.parametrize(
    "instruction",
    [
        "ldrd r2, r3, [r0]",
        "strd r2, r3, [r0]",
        "ldm r0, {r2, r3}",
        "stm r0!, {r2, r3}",
        "vldr s0, [r0]",
        "ldrex r2, [r0]",
    ],
)
@pytest.mark.parametrize("hide", ["nop; nop", "push {r0}; pop {r0}"], ids=["followed", "hooked"])
def test_unaligned_multiple_access(assemble, instruction, hide):
    mcu = assemble(f"add r0, r1; {hide}; {instruction}; bx lr")
    mcu.call("f", words(), 4)
    with pytest.raises(Fault, match="unaligned access") as caught:
        mcu.call("f", words(), 2)
    assert caught.value.address == FLASH + 6


def test_skipped_unaligned_access_is_no_fault(assemble):
    mcu = assemble("adds r0, #1; cmp r1, #0; it ne; ldrdne r2, r3, [r0]; movs r0, #5; bx lr")
    assert mcu.call("f", words(), 0).value == 5
    with pytest.raises(Fault, match="unaligned access"):
        mcu.call("f", words(), 1)


def test_unaligned_stack_pointer(assemble):
    with pytest.raises(Fault, match="unaligned stack pointer"):
        assemble("mov r1, sp; subs r0, r1, #2; mov sp, r0; mov sp, r1; bx lr").call("f")


def test_budget_stops_a_loop_made_of_it_blocks(assemble):
    mcu = assemble("1: cmp r0, r0; ittt eq; udiveq r1, r0, r0; addeq r0, #1; beq 1b; bx lr", max_cycles=50_000)
    spent = []
    for _ in range(2):
        with pytest.raises(Fault, match="no return within 50,000 cycles") as caught:
            mcu.call("f", 1)
        spent.append(caught.value.cycles)
    assert 49_900 < spent[0] == spent[1] < 50_100


def test_hook_added_to_code_that_was_translated_before(assemble):
    """The divide's block is first translated with no hook on it."""
    mcu = assemble("udiv r0, r0, r1; nop; bx lr")
    assert [mcu.call("f", 2**32 - 1, 1).cycles for _ in range(2)] == [15, 15]


def test_code_rewritten_in_ram(compile_text):
    mcu = harness.Emulator(
        compile_text("""
        static volatile unsigned short code[4];
        int run(int n, int padded) {
            code[0] = 0x2000 | n; code[1] = padded ? 0xBF00 : 0x4770; code[2] = 0x4770; /* movs; nop or bx; bx */
            return ((int (*)(void))((unsigned)code | 1))();
        }""")
    )
    results = mcu.model("run", Input(np.uint8), Input(np.uint8)).run([1, 2, 3, 4, 1], [0, 0, 1, 1, 0])
    assert results.outputs[0].tolist() == [1, 2, 3, 4, 1]
    assert (results.instructions - results.instructions[0]).tolist() == [0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("instruction", "cause"),
    [("wfi", "interrupt"), ("wfe", "event"), ("svc 1", "supervisor"), ("bkpt 1", "breakpoint"), ("udf 1", "undefined")],
)
@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
def test_stop_that_looks_like_a_return(assemble, core, instruction, cause):
    with pytest.raises(Fault, match=cause) as caught:
        assemble(f"nop; {instruction}; bx lr", core).call("f")
    assert caught.value.address == FLASH + 2


def test_yield_and_sev_run(assemble):
    assert assemble("movs r0, #1; yield; sev; adds r0, #1; yield; bx lr").call("f").value == 2
    with pytest.raises(Fault, match="undefined"):
        assemble("yield; udf 1").call("f")


@pytest.mark.parametrize("target", [FLASH + 0x101, FLASH + 0x10001, 0xFFFF_FFF9, 0, FLASH])
def test_bad_jump(assemble, target):
    with pytest.raises(Fault, match="jump to") as caught:
        assemble("nop; bx r0").call("f", target)
    assert caught.value.address == FLASH + 2


def test_code_does_not_slide_through_empty_flash(assemble):
    with pytest.raises(Fault, match="empty flash"):
        assemble("nop").call("f")


@pytest.mark.parametrize("size", [3, 4], ids=["tail", "page"])
def test_fault_inside_it_has_its_address_and_leaves_no_state(assemble, size):
    mcu = assemble("cmp r1, #0; ittt ne; strbne r1, [r0, r1]; strbne r1, [r0]; movne r1, #0; movs r0, #9; bx lr")
    with pytest.raises(Fault, match="overrun") as caught:
        mcu.call("f", np.zeros(size, np.uint8), size)
    assert caught.value.address == FLASH + 4
    call = mcu.call("f", np.zeros(size, np.uint8), 0)
    assert (call.value, call.instructions) == (9, 7)


def test_block_cut_by_a_page_inside_it(assemble):
    mcu = assemble(".rept 509; nop; .endr; cmp r1, #0; itte eq; moveq r2, #1; ldrdeq r0, r1, [r0]; movne r0, #7; bx lr")
    taken = mcu.call("f", words() + 3, 0)
    skipped = mcu.call("f", words(), 1)
    assert (taken.value, taken.cycles) == (3, 509 + 1 + 0 + 1 + 3 + 1 + 2)
    assert (skipped.value, skipped.cycles) == (7, 509 + 1 + 0 + 1 + 1 + 1 + 2)
    assert taken.instructions == skipped.instructions == 515


def test_block_end_is_not_a_branch(assemble):
    call = assemble(".rept 2000; adds r0, #1; .endr; cpsie i; isb; bx lr", "cortex-m0").call("f", 0)
    assert (call.value, call.cycles) == (2000, 2000 + 1 + 4 + 3)


def test_pauses_do_not_add_to_the_count(assemble):
    call = assemble("1: subs r0, #1; bne 1b; bx lr", "cortex-m0").call("f", 10_000_000)
    assert (call.cycles, call.instructions) == (4 * 10_000_000 - 2 + 3, 20_000_001)


def test_writing_an_odd_float_register_spares_the_even_one(compile_text):
    mcu = harness.Emulator(compile_text("float first(float a, float b) { return a; }"))
    assert mcu.call("first", -1.5, 2.0).value == -1.5


def test_fpscr_and_masks_are_part_of_the_state(assemble):
    mcu = assemble("vmrs r1, fpscr; mrs r2, primask; vmsr fpscr, r0; cpsid i; adds r0, r1, r2; bx lr")
    assert [mcu.call("f", 1 << 24).value for _ in range(2)] == [0, (1 << 24) + 1]
    mcu.reset()
    assert mcu.call("f", 0).value == 0
    model = mcu.model("f", Input(np.uint32))
    assert model.run([1 << 24] * 2).outputs[0].tolist() == [1, 1]
    assert model.stream([1 << 24] * 2).outputs[0].tolist() == [1, (1 << 24) + 1]


def test_dropped_privilege_ends_with_the_prediction(assemble):
    model = assemble("mrs r1, control; msr control, r0; isb; mov r0, r1; bx lr").model("f", Input(np.uint32))
    assert model.run([1, 1]).outputs[0].tolist() == [0, 0]


def test_divide_and_alignment_traps_can_be_switched_on(assemble):
    mcu = assemble("ldr r3, =0xE000ED14; str r1, [r3]; isb; ldr r0, [r0, r2]; udiv r0, r0, r2; bx lr")
    mcu.call("f", words(), 0, 0)
    mcu.call("f", words(), 0, 1)
    with pytest.raises(Fault, match="division by zero"):
        mcu.call("f", words(), 1 << 4, 0)
    mcu.call("f", words(), 1 << 3, 0)
    with pytest.raises(Fault, match="unaligned access"):
        mcu.call("f", words(), 1 << 3, 1)
    mcu.call("f", words(), 0, 1)


@pytest.mark.parametrize("address", [0x4000_0000, 0x2200_0000])
def test_hardware_that_is_not_modelled_does_not_read_as_zero(assemble, address):
    with pytest.raises(Fault, match=f"(read of|access to) .*{address:#010x}"):
        assemble("ldr r0, [r0]; bx lr").call("f", address)


def test_fixed_to_float_rounds_to_nearest_in_every_mode(assemble):
    mcu = assemble("vmsr fpscr, r1; vmov s0, r0; vcvt.f32.s32 s0, s0, #15; vmov r0, s0; vmrs r1, fpscr; bx lr")
    assert mcu.call("f", 0x7FFF_FFFF, 3 << 22, returns=np.uint64).value == 0x00C0_0010_4780_0000


@pytest.mark.parametrize(("addend", "q"), [(-1, 0), (0, 1)])
def test_smlad_sets_q_only_if_the_whole_sum_overflows(assemble, addend, q):
    mcu = assemble("smlad r1, r0, r0, r1; mrs r0, apsr; ubfx r0, r0, #27, #1; bx lr")
    assert mcu.call("f", 0x8000_8000, np.int32(addend)).value == q


def test_special_register_inside_an_it_block(assemble):
    mcu = assemble("cpsid i; cmp r0, #0; itte eq; addeq r0, #4; mrseq r1, primask; movne r1, #8; add r0, r1; bx lr")
    assert [mcu.call("f", n).value for n in (0, 1)] == [5, 9]


def test_exclusive_access_succeeds_between_the_engines(compile_text):
    source = (
        "int n; int add(int x) { for (int i = 0; i < 9; i++) __atomic_fetch_add(&n, x, __ATOMIC_SEQ_CST); return n; }"
    )
    mcu = harness.Emulator(compile_text(source), max_cycles=10_000)
    model = mcu.model("add", Input(np.int32))
    model.run([1])
    mcu._chip.cpu.translator.translate(everything=True)
    assert model.run([1, 2]).outputs[0].tolist() == [9, 18]


@pytest.mark.parametrize(("core", "counts"), [("cortex-m0plus", False), ("cortex-m23", False), ("cortex-m3", True)])
def test_only_some_cores_have_a_cycle_counter(compile_text, core, counts):
    source = """
    #define AT(address) (*(volatile unsigned *)(address))
    unsigned timed(void) { AT(0xE000EDFC) = 1 << 24; AT(0xE0001000) = 1; __asm__("nop"); return AT(0xE0001004); }"""
    try:
        value = harness.Emulator(compile_text(source, core)).call("timed").value
    except Fault:
        value = 0
    assert (value > 0) == counts


def test_passing_msplim_is_a_stack_overflow(assemble):
    code = "sub r1, sp, #256; .inst.w 0xF381880A; sub sp, r0; add sp, r0; bx lr"  # msr msplim, r1
    assemble(code, "cortex-m33").call("f", 256)
    with pytest.raises(Fault, match=r"stack overflow.*264 bytes.*room for 256 above MSPLIM"):
        assemble(code, "cortex-m33").call("f", 264)
