"""Translated code against the reference engine, on random instructions with corner operands.

Each instruction gets a function that loads a state from its input, runs the instruction, and stores the state.
"""

import itertools
import random
import struct

import numpy as np
import pytest
from snippets import translate_all

import harness
from harness import Fault, Input, Output
from harness.emulator import registers
from harness.isa.cores import core_named
from harness.isa.instruction import S0, X0
from harness.isa.sets import instruction_set_of

WORDS = [0, 1, 2, 7, 31, 32, 33, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0x8000, 0xFFFF, 0x1_0000, 0x7F80_7F80, 0x8000_8000]
WORDS += [0x7FFF_7FFF, 0x7FFF_FFFF, 0x8000_0000, 0x8000_0001, 0x8080_8080, 0xFFFF_8000, 0xFFFF_FFFE, 0xFFFF_FFFF]
# Zeros, denormals, the least normals, numbers near 1 and the integers' limits, the greatest, infinities and NaNs.
FLOATS = [0, 0x8000_0000, 1, 0x007F_FFFF, 0x0080_0000, 0x8080_0001, 0x3F00_0000, 0x3F7F_FFFF, 0x3F80_0000, 0xBFC0_0000]
FLOATS += [0x4020_0000, 0x4F00_0000, 0xCF00_0001, 0x4F80_0000, 0x7F7F_FFFF, 0x7F80_0000, 0xFF80_0000, 0x7FC0_0001]
FLOATS += [0xFF80_0001, 0x0010_0000, 0x3FF0_0000, 0x41E0_0000, 0x7FEF_FFFF, 0x7FF0_0000, 0x7FF8_0000]  # doubles' tops
# A state is r0 to r7, APSR, FPSCR, then s0 to s15 from word 16, and memory from word 32; or a0 to a7 and that memory.
STATE_WORDS = 64
ACCESSED_BYTE = 160  # of the state; a load or store is aimed at most 15 bytes past it, plus its index
ARM_REGISTERS = {*range(8), *range(S0, S0 + 16)}
RISCV_REGISTERS = {X0, *range(X0 + 10, X0 + 18)}
DEAR = 10_000  # cycles; far more than any of the functions takes


def random_riscv(rng):
    opcode = rng.choice([0x03, 0x13, 0x23, 0x2F, 0x33, 0x33, 0x37, 0x17])
    word = rng.choice([0, 1, 32, rng.getrandbits(7)]) << 25 | rng.getrandbits(3) << 12 | opcode
    word |= sum(rng.choice([0, *range(10, 18)]) << low for low in (7, 15, 20))
    return struct.pack("<I", word) if rng.random() < 0.7 else rng.randbytes(2)


def random_thumb(rng):
    """Return an encoding outside the FPU's. The masks favour low registers, and the forms that need fixed bits."""
    if rng.random() < 0.15:
        return rng.randbytes(2)
    first = rng.choice([0xE800, 0xEA00, 0xF000, 0xF200, 0xF400, 0xF800, 0xFA00, 0xFA00, 0xFA00])
    first |= rng.getrandbits(16) & 0x1F7 | rng.choice([0, 0, 0, 15])
    second = rng.getrandbits(16) & rng.choice([0x77F7, 0x77F7, 0x7FFF, 0x07C7, 0x00FF])
    return struct.pack("<2H", first, second | rng.choice([0, 0, 0xF000, 0xF00]))


def random_float(rng):
    first = rng.choice([0xEC00, 0xED00, 0xEE00, 0xEE00, 0xEEB0, 0xEEB0, 0xFE00, 0xFEB0]) | rng.getrandbits(16) & 0xBF
    second = rng.getrandbits(16) & 0x71F7 & rng.choice([0xFFFF, 0xFFEF, 0xFFD0]) | 0xA00
    return struct.pack("<2H", first, second)


def is_testable(core, instruction):
    """Return whether it runs on its own, is predictable, and uses only the registers of the state."""
    isa = instruction_set_of(core)
    name = instruction.name
    access = instruction.access
    data = instruction.results + instruction.sources
    named = {*data, *(access.address_registers if access else ())}
    if not named <= (RISCV_REGISTERS if core.is_riscv else ARM_REGISTERS) or isa.refusal(core, instruction):
        return False
    if instruction.is_branch or name in (*isa.ending, "it", "mrs", "lr", "sc") or "ex" in name:
        return False
    if len(set(instruction.results)) < len(instruction.results) or (access and access.step and access.base in data):
        return False
    names_its_source_twice = instruction.size == 4 and name.startswith(("clz", "rbit", "rev"))
    return not names_its_source_twice or instruction.word >> 16 & 15 == instruction.word & 15


def pick_instructions(core, random_encoding, rng, count, draws):
    """Return `count` instructions out of so many random encodings, spread evenly over their names and forms."""
    by_form = {}
    for _ in range(draws):
        code = random_encoding(rng)
        found = next(instruction_set_of(core).decode(lambda *_, code=code: code, 0), None)
        if found and is_testable(core, found):
            by_form.setdefault((found.name, found.variant, found.size, found.sets_flags, found.shift), []).append(found)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_form.values()))
    return list(itertools.islice(filter(None, in_turn), count))


def thumb_source(instructions, rng, uses_fpu, reads_fpscr):
    """Return the functions of these instructions. They share the code that loads from r8 and stores to r12."""
    lines = [".syntax unified", ".thumb", ".text", "load:", "mov r12, r1", "mov r8, r0"]
    lines += ["ldr r2, [r8, #32]", "msr apsr_nzcvqg, r2"]
    if uses_fpu:
        lines += ["ldr r2, [r8, #36]", "vmsr fpscr, r2", "add r2, r8, #64", "vldm r2, {s0-s15}"]
    lines += ["ldm r8, {r0-r7}", "bx lr"]

    lines += ["store:", "stm r12, {r0-r7}", "mrs r0, apsr", "str r0, [r12, #32]"]
    if reads_fpscr:
        lines += ["vmrs r0, fpscr", "str r0, [r12, #36]"]
    if uses_fpu:
        lines += ["add r2, r12, #64", "vstm r2, {s0-s15}", "vmrs APSR_nzcv, fpscr", "mrs r0, apsr"]
        lines += ["str r0, [r12, #40]", "movs r0, #0", "vmsr fpscr, r0"]
    lines += ["add r8, #128", "add r12, #128", *["ldm r8!, {r0-r7}", "stm r12!, {r0-r7}"] * 4, "pop {r4-r8, pc}"]

    for number, instruction in enumerate(instructions):
        lines += [f".global f{number}", f".type f{number}, %function", f"f{number}:", "push {r4-r8, lr}", "bl load"]
        if access := instruction.access:
            base = f"r{access.base}"
            if access.index is not None:
                lines.append(f"and r{access.index}, #12")
            lines += [f"and {base}, #{rng.choice([12, 15])}", f"add {base}, r8", f"add {base}, #{ACCESSED_BYTE}"]
            lines.append(f"{'subw' if access.offset >= 0 else 'addw'} {base}, {base}, #{abs(access.offset)}")
        # FPv5's additions, and a MOVS between low registers, must not stand in an IT block.
        if rng.random() < 0.3 and instruction.word >> 24 != 0xFE and instruction.word >> 6 != 0:
            lines.append(f".inst.n {0xBF08 | rng.randrange(14) << 4}")  # IT, with a random condition
        lines += [f"tested{number}:", f".inst.{'w' if instruction.size == 4 else 'n'} {instruction.word}", "b.w store"]
    return "\n".join([*lines, ""])


def riscv_source(instructions):
    """Return the functions of these instructions. They share the code that loads from t0 and stores to t1."""
    lines = [".text", "load:", "mv t0, a0", "mv t1, a1", *(f"lw a{n}, {4 * n}(t0)" for n in range(8)), "jr t3"]
    lines += ["store:", *(f"sw a{n}, {4 * n}(t1)" for n in range(8))]
    for offset in range(ACCESSED_BYTE, ACCESSED_BYTE + 20, 4):
        lines += [f"lw t2, {offset}(t0)", f"sw t2, {offset}(t1)"]
    lines.append("ret")

    for number, instruction in enumerate(instructions):
        lines += [f".global f{number}", f".type f{number}, @function", f"f{number}:", "jal t3, load"]
        access = instruction.access
        if access and access.base != X0:
            base = f"x{access.base - X0}"
            lines += [f"andi {base}, {base}, 12", f"add {base}, {base}, t0"]
            lines += [f"li t2, {ACCESSED_BYTE - access.offset}", f"add {base}, {base}, t2"]
        lines += [f"tested{number}:", f".{'word' if instruction.size == 4 else 'half'} {instruction.word}", "j store"]
    return "\n".join([*lines, ""])


def states(rng, fpscr, count=150):
    rows = rng.integers(0, 2**32, (count, STATE_WORDS), np.uint32)
    rows[:, :8] = np.where(rng.random((count, 8)) < 0.7, rng.choice(WORDS, (count, 8)), rows[:, :8])
    rows[:, 9] = fpscr | rng.choice([0, 0x10, 0x10, 0x10], count)  # most have the inexact flag set already
    corners = rng.choice(FLOATS, (count, 16))
    usual = rng.normal(0, 100, (count, 16)).astype(np.float32).view(np.uint32)
    rows[:, 16:32] = np.choose(rng.integers(0, 4, (count, 16)), [corners, corners, usual, rows[:, 16:32]])
    return rows


class Trial:
    """One instruction's function and its rows. They are run once at the start, so that the translator knows of them."""

    def __init__(self, mcu, number, instruction, rows):
        self.instruction = instruction
        self.address = mcu.image.address_of(f"tested{number}")
        self.rows = rows
        buffers = (Input(np.uint32, STATE_WORDS), Output(np.uint32, STATE_WORDS))
        self.model = mcu.model(f"f{number}", *buffers, returns="void")
        self.fault, _ = self.run(translated=False)

    def run(self, translated):
        """Return the fault or None, and then None or a row of outputs, cycles and stack depth for each state."""
        self.model.target._chip.cpu.machine.translates = translated
        try:
            results = self.model.run(self.rows)
        except Fault as fault:
            return (fault.cause, fault.address, fault.row), None
        return None, np.column_stack([results.outputs[0], results.counts, results.stack_depths])

    def difference(self):
        """Run the rows in both engines, and return a description of the first thing that differs, or None."""
        exact_fault, exact = self.run(translated=False)
        fault, found = self.run(translated=True)
        what = f"{self.instruction.text} ({self.instruction.word:#x})"
        if fault != exact_fault:
            return f"{what}: the fault is {fault}, not {exact_fault}"
        if fault or np.array_equal(found, exact):
            return None
        row, word = np.argwhere(found != exact)[0]
        state = " ".join(map(hex, self.rows[row, :32]))
        return f"{what}: word {word} is {found[row, word]:#x}, not {exact[row, word]:#x}, from {state}"


def compare_engines(mcu, instructions, seed, fpscr=0):
    """Assert that the engines agree, and return the names of the instructions that never ran in translated code."""
    mcu._auditor.sample = lambda *_: None  # or it would report a difference first, in fewer words
    rng = np.random.default_rng(seed)
    trials = [Trial(mcu, number, instruction, states(rng, fpscr)) for number, instruction in enumerate(instructions)]
    trials = [trial for trial in trials if not (trial.fault and "refuses" in trial.fault[0])]
    translate_all(mcu)
    assert [difference for trial in trials if (difference := trial.difference())] == []

    # Make the instructions dear in the reference engine alone. A row that stays cheap has run translated code.
    tested = {trial.address for trial in trials}
    for block in mcu._chip.cpu.code.blocks.values():
        for step in block.steps or ():
            if step.address in tested and step.size:
                step.if_executed = DEAR
                step.has_work = True
    sound = [trial for trial in trials if not trial.fault]
    assert len(sound) > 0.7 * len(instructions)
    return {trial.instruction.name for trial in sound if trial.model.run(trial.rows).counts.min() >= DEAR}


def test_thumb_integer_instructions(compile_text):
    rng = random.Random(1)
    instructions = pick_instructions(core_named("cortex-m4"), random_thumb, rng, count=170, draws=13_000)
    image = compile_text(thumb_source(instructions, rng, uses_fpu=False, reads_fpscr=False), file="f.S")
    assert not compare_engines(harness.Emulator(image, core="cortex-m4"), instructions, seed=1)


def test_riscv_instructions(compile_text):
    instructions = pick_instructions(core_named("hazard3"), random_riscv, random.Random(1), count=60, draws=7_000)
    image = compile_text(riscv_source(instructions), "hazard3", file="f.S")
    assert not compare_engines(harness.Emulator(image, core="hazard3"), instructions, seed=1)


@pytest.mark.parametrize(
    ("fpscr", "reads_fpscr"), [(0, False), (0, True), (registers.FLUSH_TO_ZERO | registers.DEFAULT_NAN, False)]
)
def test_float_instructions(compile_text, fpscr, reads_fpscr):
    seed = fpscr + reads_fpscr
    rng = random.Random(seed)
    instructions = pick_instructions(core_named("cortex-m7"), random_float, rng, count=40, draws=1_500)
    image = compile_text(thumb_source(instructions, rng, uses_fpu=True, reads_fpscr=reads_fpscr), file="f.S")
    declined = compare_engines(harness.Emulator(image, core="cortex-m7"), instructions, seed, fpscr)
    assert declined <= {"vcvtb", "vcvtt", "vmrs"}
