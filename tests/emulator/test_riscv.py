"""RV32 in the emulator: its cycles, CSRs, faults and start-up, and the images that are refused."""

import itertools
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError, Input, Output
from harness.isa import riscv

C = """
#include <stdint.h>
#define CSR(name) ({ uint32_t v; __asm__ volatile("csrr %0, " #name : "=r"(v)); v; })
int32_t total = 100, far[2000];
struct big { int32_t a, b, c; };
int32_t add(int16_t x) { far[1999] += x; return total += far[1999] + far[300]++; }
int32_t sum(const int16_t *in, int n) { int32_t s = 0; while (n--) s += in[n] / (n + 1); return s; }
__attribute__((noinline)) int32_t spoil(struct big v) { return ((volatile struct big *)&v)->a += v.b; }
int32_t through(int32_t x) { return spoil((struct big){x, 2, 3}) + 1; }
__attribute__((noinline)) int32_t leaf(volatile int32_t *p) { return *p; }
__attribute__((noinline)) int32_t middle(int32_t *p) { return leaf(p) + 1; }
int32_t outer(uint32_t p) { return middle((int32_t *)p) + 1; }
int32_t recurse(int32_t n) { volatile int32_t frame[64]; frame[0] = n; return n ? recurse(n - 1) + frame[0] : 0; }
void poke(volatile uint8_t *buffer, int index) { buffer[index] = 1; }
uint32_t magic(uint32_t x) { return x == 0x12345678 ? 1 : 0; }
void counters(uint8_t n, uint32_t *out) {
    while (n--) __asm__ volatile("nop");
    out[0] = CSR(mcycle), out[1] = CSR(cycle), out[2] = CSR(minstret), out[3] = CSR(instret);
    out[4] = CSR(mcycleh) | CSR(cycleh) | CSR(minstreth) | CSR(instreth);
}
"""
START = """
.section .text.start, "ax"
.global begin
begin: j 1f
1: csrr t0, mhartid; bnez t0, 1b; la gp, __global_pointer$; li sp, 0x80010ffc + 4
csrwi 0x7c0, 3; li t0, 0x10000000; sw t0, 0(t0)
la t0, marker; li t1, 42; sw t1, 0(t0); la t0, main; csrw mepc, t0; mret
.text
.global main, get
main: j main
get: lw a0, -0x800(gp); ret
.data
marker: .word 7
"""
IN_RAM = """SECTIONS { . = 0x80000000; .text : { KEEP(*(.text.start)) KEEP(*(.text)) }
.data : { __global_pointer$ = . + 0x800; *(.data) } }"""


@pytest.fixture(scope="module")
def image(compile_text):
    return compile_text(C, "hazard3")


@pytest.fixture
def mcu(image):
    return harness.Emulator(image, core="hazard3")


@pytest.fixture(scope="module")
def assemble(compile_text):
    """An emulator with one function `f`, which starts at a page's start."""

    def emulator(code, core="hazard3", **options):
        text = f".text\n.global f\n.type f, @function\nf:\n{code}\nret\n.size f, . - f\n"
        return harness.Emulator(compile_text(text, "hazard3", file="f.S"), core=core, **options)

    return emulator


def run(mcu):
    return mcu.call("f", np.zeros(4, np.uint32), returns=np.uint32)


def wide(code):
    return f".option norvc; {code}; .option rvc"


LOOP = "li a1, 10; {}; 1: {}"


# The counts are those of a simulation of Hazard3's Verilog.
@pytest.mark.parametrize(
    ("code", "cycles"),
    [
        ("lw a1, 0(a0); add a2, a2, a3", 4),
        ("lw a1, 0(a0); add a2, a2, a1", 5),
        ("lw a1, 0(a0); sw a1, 4(a0)", 4),
        ("sw a0, 0(a0); lw a1, 0(a0); sw a2, 4(a1)", 6),
        ("mul a1, a1, a2; mulh a1, a1, a1", 4),
        ("li a1, 7; li a2, -2; div a1, a1, a2", 23),
        ("li a1, -7; li a2, 2; rem a1, a1, a2", 24),
        ("li a1, -7; li a2, 2; divu a1, a1, a2", 23),
        ("amoadd.w a1, a1, (a0); add a1, a1, a1", 7),
        ("lr.w a1, (a0); sc.w a2, a3, (a0); add a2, a2, a2", 7),
        ("j 1f; nop; 1: lui a1, 0x54321", 5),
        ("j 1f; nop; nop; 1: lui a1, 0x54321", 6),
        (LOOP.format("nop", wide("addi a1, a1, -1; bnez a1, 1b")), 26),
        (LOOP.format("", wide("addi a1, a1, -1; bnez a1, 1b")), 34),
        (LOOP.format("nop", "addi a1, a1, -1; bnez a1, 1b"), 33),
    ],
)
def test_cycles(assemble, code, cycles):
    mcu = assemble(code)
    assert [run(mcu).cycles for _ in range(2)] == [cycles] * 2


def test_decoder_agrees_with_capstone_on_immediates():
    rng, compared = random.Random(0), 0
    for _ in range(6000):
        code = rng.randbytes(4)
        for found in itertools.islice(riscv.decode(lambda *_, code=code: code, 0), 1):
            last = found.text.split()[-1].partition("(")[0]
            if found.name in ("ldr", "str", "b", "bl", "cb") or found.text.startswith(("addi", "c.addi", "c.li")):
                assert (found.access.offset if found.access else found.immediate) == int(last or "0", 0), found.text
                compared += 1
    assert compared > 1500


@pytest.mark.parametrize("core", ["rv32i", "rv32im", "rv32imc", "rv32imac"])
def test_unnamed_core_counts_only_instructions(compile_text, core):
    mcu = harness.Emulator(compile_text(C, core))
    call = mcu.call("sum", [10, -20, 30], 3)
    assert (mcu.core, call.value, call.cycles) == (core, 10, None)
    assert call.instructions > 15
    with pytest.raises(HarnessError, match="no cycle model"):
        harness.assert_budget(mcu.model("add", Input(np.int16)), cycles=1000)


def test_rows_start_afresh_and_streams_go_on(mcu):
    model = mcu.model("add", Input(np.int16))
    assert model.run([1, 2, 3]).outputs[0].tolist() == [101, 102, 103]
    assert model.stream([1, 2, 3]).outputs[0].tolist() == [101, 105, 113]


def test_struct_by_reference_is_a_fresh_copy(mcu):
    assert mcu.model("spoil", {"a": 5, "b": Input(np.int32), "c": 0}).stream([1, 2]).outputs[0].tolist() == [6, 7]
    mcu.stub("spoil", lambda v: 10 * v["a"] + v["c"])
    assert mcu.call("through", 4).value == 44


def test_counters_follow_the_model(mcu):
    model = mcu.model("counters", Input(np.uint8), Output(np.uint32, 5))
    results = model.run([0, 50, 0, 50])
    seen = results.outputs[0].astype(int)
    assert (seen[:2] == seen[2:]).all()
    cycles, instructions = np.diff(results.cycles[:2])[0], np.diff(results.instructions[:2])[0]
    assert (seen[1] - seen[0]).tolist() == [cycles, cycles, instructions, instructions, 0]
    first, second = (mcu.call("counters", 50, Output(np.uint32, 5)) for _ in range(2))
    assert (second.outputs[0] - first.outputs[0])[[0, 2]].tolist() == [first.cycles, first.instructions]


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("csrr a1, mcycle; divu a2, a2, a2; csrr a0, mcycle; sub a0, a0, a1", 20),
        ("li a1, 500; csrw mcycle, a1; nop; nop; csrr a0, mcycle", 502),
        ("li a1, -1; csrw mcycle, a1; nop; nop; csrr a0, mcycleh", 1),
        ("csrwi mcountinhibit, 1; csrr a1, mcycle; nop; csrr a0, mcycle; sub a0, a0, a1", 0),
        ("csrwi mscratch, 6; csrsi mscratch, 1; csrci mscratch, 2; li a0, 9; csrrw a0, mscratch, a0", 5),
    ],
)
def test_csrs(assemble, code, value):
    assert run(assemble(code)).value == value


@pytest.mark.parametrize(
    ("code", "cause", "offset"),
    [
        ("nop; lw a1, 2(a0)", "unaligned access by `lw", 2),
        ("addi a0, a0, 1; sw a0, 3(a0); lw a1, 3(a0); sh a1, 0(a1)", "unaligned access by `sh", 10),
        ("li a1, 1; slli a1, a1, 1; add a0, a0, a1; lh a1, 0(a0); lw a1, 0(a0)", "unaligned access by `c.lw", 10),
        ("nop; .word 0x0ac59533", "illegal instruction", 2),
        ("nop; .half 0x6101", "illegal instruction", 2),
        (".half 0x4002", "illegal instruction", 0),
        (".half 0x9c79", "illegal instruction", 0),
        ("nop; unimp", "__builtin_trap", 2),
        ("nop; ebreak", "breakpoint", 2),
        ("nop; ecall", "environment call", 2),
        ("nop; wfi; nop", "hang: `wfi`", 2),
        ("nop; csrw cycle, a0", "can only be read", 2),
        ("nop; rdtime a0", "`time`", 2),
        ("nop; jr zero", "jump to 0x00000000", 2),
        ("li a0, 0x8000800; jr a0", "jump to 0x08000800, which is empty flash", 8),
        ("auipc a0, 0; sw a0, 0(a0)", "write to flash", 4),
        ("lui a0, 0x40000; lw a0, 4(a0)", "peripheral register at 0x40000004", 4),
        ("nop; lw a1, 16(a0)", "overrun: read of byte 16", 2),
        ("nop; 1: csrr a0, mip; beqz a0, 1b", "waits on a CSR", 2),
        ("1: j 1b", "endless loop", 0),
    ],
)
def test_faults(assemble, code, cause, offset):
    with pytest.raises(Fault, match=cause) as caught:
        run(assemble(code))
    assert caught.value.address == 0x0800_0000 + offset


@pytest.mark.parametrize(("code", "letter"), [(wide("mul a0, a0, a0; ret"), "M"), ("nop", "C")])
def test_core_refuses_what_it_lacks(assemble, code, letter):
    with pytest.raises(Fault, match=f"needs the {letter} extension"):
        run(assemble(code, "rv32i"))


def test_stack_buffers_and_backtrace(mcu):
    assert mcu.call("recurse", 3).stack_bytes == 4 * mcu.call("recurse", 0).stack_bytes
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("recurse", 10_000)
    for size, index, cause in [(7, 7, "overrun"), (8, 8, "overrun"), (8, -3000, "underrun")]:
        with pytest.raises(Fault, match=cause):
            mcu.call("poke", Output(np.uint8, size), index)
    with pytest.raises(Fault, match="null pointer") as caught:
        mcu.call("outer", 4)
    assert [frame.split()[0] for frame in caught.value.backtrace] == ["leaf", "middle", "outer"]


def test_registers(mcu):
    mcu.register(0x9000_0804, 40)
    assert mcu.call("outer", 0x9000_0804).value == 42


def test_advice_on_a_poll_does_not_depend_on_the_predictor(assemble):
    mcu = assemble("lui a0, 0x40000; 1: lw a1, 0(a0); andi a1, a1, 2; beqz a1, 1b; 2: j 2b", registers={0x4000_0000: 0})
    with pytest.raises(Fault, match="for 0x2 under the mask 0x2"):
        run(mcu)


def test_semihosting(assemble):
    call = wide("slli zero, zero, 31; ebreak; srai zero, zero, 7")
    mcu = assemble(f"mv a1, a0; li a0, 'A'; sb a0, 0(a1); li a0, 3; {call}")
    run(mcu)
    assert mcu.output == "A"


def test_start_up(compile_text):
    image = compile_text(START, "hazard3", file="start.S", script=IN_RAM)
    elf = bytearray(image.read_bytes())
    struct.pack_into("<I", elf, 24, 0x8000_0000)  # harness.build leaves no entry point
    (copy := image.with_name("entered.elf")).write_bytes(elf)
    assert harness.Emulator(copy).call("get", returns=np.int32).value == 42
    assert harness.Emulator(copy, boot=False).call("get", returns=np.int32).value == 7


def test_profile_and_coverage(mcu):
    with mcu.profile() as profile:
        cycles = mcu.call("through", 1).cycles + mcu.call("sum", [-5] * 9, 9).cycles
    assert sum(profile.samples.values()) == cycles
    assert {stack for stack, _ in profile.samples} == {("through",), ("through", "spoil"), ("sum",)}
    (lines,) = mcu.coverage().values()
    assert (lines[6], lines[7] > 0) == (0, True)


def test_search_finds_a_constant_of_two_instructions(mcu):
    with pytest.raises(harness.CheckFailed):
        harness.assert_agrees(mcu.model("magic", Input(np.uint32)), lambda x: 0 * x, atol=0)


def test_executor(mcu):
    model, rows = mcu.model("counters", Input(np.uint8), Output(np.uint32, 5)), np.arange(40, dtype=np.uint8)
    with ThreadPoolExecutor(2) as executor:
        there, here = model.submit(executor, rows)(), model.run(rows)
    assert (there.outputs[0] == here.outputs[0]).all()
    assert (there.cycles == here.cycles).all()


@pytest.mark.parametrize(
    ("features", "message"),
    [("+zbc+zicond", r"RISC-V's Zicond, Zbc.*-march=rv32imac|Zbc, Zicond"), ("+f", "F,|ilp32f")],
)
def test_extension_is_refused_at_load(compile_text, features, message):
    text = f'.attribute arch, "rv32imac{features.replace("+", "_")}"\n.global f\nf: ret\n'
    with pytest.raises(HarnessError, match=message):
        harness.Emulator(compile_text(text, "hazard3", file="f.s"), core="hazard3")


@pytest.mark.parametrize(("flags", "message"), [(3, "ABI ilp32f"), (9, "ABI ilp32e")])
def test_abi_is_refused_at_load(image, tmp_path, flags, message):
    elf = bytearray(image.read_bytes())
    elf[36] = flags
    (tmp_path / "other.elf").write_bytes(elf)
    with pytest.raises(HarnessError, match=f"{message}.*-mabi=ilp32"):
        harness.Emulator(tmp_path / "other.elf")


def test_rv64_is_refused_at_load(tmp_path):
    header = struct.pack("<4s3B9xHHI3QI6H", b"\x7fELF", 2, 1, 1, 2, 243, 1, 0, 0, 0, 0, 64, 56, 0, 64, 0, 0)
    (tmp_path / "wide.elf").write_bytes(header)
    with pytest.raises(HarnessError, match=r"RV64.*-march=rv32imac"):
        harness.Emulator(tmp_path / "wide.elf")


def test_core_of_the_other_kind_is_refused(image, compile_text):
    with pytest.raises(HarnessError, match="built for RISC-V, which cortex-m4 cannot run"):
        harness.Emulator(image, core="cortex-m4")
    with pytest.raises(HarnessError, match="built for Arm, which hazard3 cannot run"):
        harness.Emulator(compile_text("void f(void) {}"), core="hazard3")
