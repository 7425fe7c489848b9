"""Ways in which Unicorn gives a wrong answer with no error. Each test fails if our way round one is lost."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from harness import Fault, Input, Output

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
    taken, skipped = mcu.call("f", words() + 3, 0), mcu.call("f", words(), 1)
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


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
def test_calls_do_not_grow_memory(assemble):
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    mcu = assemble("bx lr")
    mcu.call("f", 0)
    before = resident_bytes()
    for i in range(50_000):
        mcu.call("f", i)
    assert resident_bytes() - before < 2 << 20  # stopping by address would cost 14 MB


def test_closing_frees_the_engine_without_the_cycle_collector(assemble):
    mcu = assemble("bx lr")
    engine = weakref.ref(mcu._chip.cpu)
    gc.disable()
    try:
        mcu.close()
        assert engine() is None
    finally:
        gc.enable()


def test_threads_can_share_an_emulator(assemble):
    model = assemble("adds r0, #1; str r0, [r1]; bx lr").model("f", Input(np.uint32), Output(np.uint32))
    batches = [np.arange(20_000) + 100_000 * i for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for batch, results in zip(batches, pool.map(model.run, batches), strict=True):
            assert (results.outputs[0] == batch + 1).all()


def test_ctrl_c_stops_a_run_and_the_next_call_is_right(assemble):
    mcu = assemble("cbz r0, 2f; 1: cmp r0, r0; itt eq; addeq r1, #1; beq 1b; 2: movs r0, #4; bx lr", max_cycles=2**60)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(5):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                mcu.call("f", 1)
            assert mcu.call("f", 0).value == 4
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address space limit")
def test_engines_fit_a_limited_address_space(compile_text):
    """Unicorn's default reserves 1 GiB for each, and ends the process when it cannot."""
    script = f"""
import harness, resource
harness.Emulator
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (900 << 20),) * 2)
engines = [harness.Emulator({str(compile_text("int one(void) { return 1; }"))!r}) for _ in range(4)]
print(sum(engine.call("one").value for engine in engines))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "4\n"
