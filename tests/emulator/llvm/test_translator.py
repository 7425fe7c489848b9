"""Translated code against the reference engine, on random instructions with corner operands."""

import itertools
import random
import struct

import numpy as np
import pytest

import harness
from harness import Fault, Input, Output
from harness.emulator import registers
from harness.isa.cores import core_named
from harness.isa.instruction import S0
from harness.isa.sets import instruction_set_of

WORDS = [0, 1, 2, 7, 31, 32, 33, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0x8000, 0xFFFF, 0x1_0000, 0x7F80_7F80, 0x8000_8000]
WORDS += [0x7FFF_7FFF, 0x7FFF_FFFF, 0x8000_0000, 0x8000_0001, 0x8080_8080, 0xFFFF_8000, 0xFFFF_FFFE, 0xFFFF_FFFF]
# Zeros, denormals, the least normals, numbers near 1 and the integers' limits, the greatest, infinities and NaNs.
FLOATS = [0, 0x8000_0000, 1, 0x007F_FFFF, 0x0080_0000, 0x8080_0001, 0x3F00_0000, 0x3F7F_FFFF, 0x3F80_0000, 0xBFC0_0000]
FLOATS += [0x4020_0000, 0x4F00_0000, 0xCF00_0001, 0x4F80_0000, 0x7F7F_FFFF, 0x7F80_0000, 0xFF80_0000, 0x7FC0_0001]
FLOATS += [0xFF80_0001, 0x0010_0000, 0x3FF0_0000, 0x41E0_0000, 0x7FEF_FFFF, 0x7FF0_0000, 0x7FF8_0000]  # doubles' tops
STATE_WORDS = 64  # r0 to r7, APSR, FPSCR, then s0 to s15 at 16 and memory from 32; or x10 to x17 and that memory


def translate(mcu):
    mcu._chip.cpu.translator.translate(everything=True)


def outcome(model, rows):
    try:
        results = model.run(rows)
    except Fault as fault:
        return fault.cause, fault.address, fault.row
    return [array.tolist() for array in (*results.outputs, results.counts, results.stack_depths)]


def encodings(core, rng, count, wanted):
    """Random instructions that use only the registers under test, spread evenly over their names."""
    core = core_named(core)
    isa = instruction_set_of(core)
    usable = {*range(138, 146), 128} if core.is_riscv else {*range(8), *range(S0, S0 + 16)}
    found = {}
    for _ in range(count * 150):
        code = random_encoding(core, rng)
        for each in itertools.islice(isa.decode(lambda *_, code=code: code, 0), 1):
            named = {*each.results, *each.sources, *(each.access.address_registers if each.access else ())}
            steps = each.access and each.access.step
            overlaps = len(set(each.results)) < len(each.results) or (
                steps and each.access.base in each.results + each.sources
            )
            plain = not (each.is_branch or each.name in (*isa.ending, "it", "mrs", "lr", "sc") or "ex" in each.name)
            names_rm_twice = each.size == 4 and each.name.startswith(("clz", "rbit", "rev"))
            plain = plain and not (names_rm_twice and each.word >> 16 & 15 != each.word & 15)
            if named <= usable and plain and not overlaps and not isa.refusal(core, each) and wanted(each):
                found.setdefault((each.name, each.variant, each.size, each.sets_flags, each.shift), []).append(each)
    picks = itertools.chain.from_iterable(itertools.zip_longest(*found.values()))
    return list(itertools.islice(filter(None, picks), count))


def random_encoding(core, rng):
    if core.is_riscv:
        opcode = rng.choice([0x03, 0x13, 0x23, 0x2F, 0x33, 0x33, 0x37, 0x17])
        word = rng.choice([0, 1, 32, rng.getrandbits(7)]) << 25 | rng.getrandbits(3) << 12 | opcode
        word |= sum(rng.choice([0, *range(10, 18)]) << low for low in (7, 15, 20))
        return struct.pack("<I", word) if rng.random() < 0.7 else rng.randbytes(2)
    first, second = rng.getrandbits(16), rng.getrandbits(16)
    kind = rng.random()
    if kind < 0.1:
        return struct.pack("<H", first)
    if kind < 0.4:  # the FPU
        first = rng.choice([0xEC00, 0xED00, 0xEE00, 0xEE00, 0xEEB0, 0xEEB0, 0xFE00, 0xFEB0]) | first & 0xBF
        return struct.pack("<2H", first, second & 0x71F7 & rng.choice([0xFFFF, 0xFFEF, 0xFFD0]) | 0xA00)
    first = rng.choice([0xE800, 0xEA00, 0xF000, 0xF200, 0xF400, 0xF800, 0xFA00, 0xFA00, 0xFA00]) | first & 0x1F7
    first |= rng.choice([0, 0, 0, 15])
    second = second & rng.choice([0x77F7, 0x77F7, 0x7FFF, 0x07C7, 0x00FF]) | rng.choice([0, 0, 0xF000, 0xF00])
    return struct.pack("<2H", first, second)


def thumb_function(number, instruction, rng, fpu, reads_fpscr):
    lines = ["push {r4-r7, lr}", "mov r12, r1", "mov lr, r0"]
    lines += ["ldr r2, [lr, #32]", "msr apsr_nzcvqg, r2", "ldr r2, [lr, #36]", "vmsr fpscr, r2"][: 4 if fpu else 2]
    lines += ["add r2, lr, #64", "vldm r2, {s0-s15}"] * fpu + ["ldm lr, {r0-r7}"]
    if access := instruction.access:
        lines += [f"and r{access.index}, #12"] * (access.index is not None)
        lines += [f"and r{access.base}, #{rng.choice([12, 15])}", f"add r{access.base}, lr"]
        lines += [
            f"add r{access.base}, #{160}",
            f"{'subw' if access.offset >= 0 else 'addw'} r{access.base}, r{access.base}, #{abs(access.offset)}",
        ]
    conditional = rng.random() < 0.3 and instruction.word >> 24 != 0xFE and instruction.word >> 6 != 0
    lines += [f".inst.n {0xBF08 | rng.randrange(14) << 4}"] * conditional
    lines += [
        f"tested{number}:",
        f".inst.{'w' if instruction.size == 4 else 'n'} {instruction.word}",
        "stm r12, {r0-r7}",
    ]
    lines += ["mrs r0, apsr", "str r0, [r12, #32]", "add r2, r12, #64", "vstm r2, {s0-s15}"][: 4 if fpu else 2]
    lines += ["vmrs r0, fpscr", "str r0, [r12, #36]"] * reads_fpscr
    lines += ["vmrs APSR_nzcv, fpscr", "mrs r0, apsr", "str r0, [r12, #40]", "movs r0, #0", "vmsr fpscr, r0"] * fpu
    lines += ["add lr, #128", "add r12, #128", *["ldm lr!, {r0-r7}", "stm r12!, {r0-r7}"] * 4, "pop {r4-r7, pc}"]
    return f".global f{number}\n.type f{number}, %function\nf{number}:\n" + "\n".join(lines) + "\n"


def riscv_function(number, instruction):
    lines = ["mv t0, a0", "mv t1, a1", *(f"lw a{n}, {4 * n}(t0)" for n in range(8))]
    if (access := instruction.access) and access.base != 128:
        base = f"x{access.base - 128}"
        lines += [
            f"andi {base}, {base}, 12",
            f"add {base}, {base}, t0",
            f"li t2, {160 - access.offset}",
            f"add {base}, {base}, t2",
        ]
    lines += [f"tested{number}:", f".{'word' if instruction.size == 4 else 'half'} {instruction.word}"]
    lines += [f"sw a{n}, {4 * n}(t1)" for n in range(8)]
    lines += [line for n in range(160, 180, 4) for line in (f"lw t2, {n}(t0)", f"sw t2, {n}(t1)")]
    return f".global f{number}\n.type f{number}, @function\nf{number}:\n" + "\n".join([*lines, "ret\n"])


def states(rng, fpscr, count=150):
    rows = rng.integers(0, 2**32, (count, STATE_WORDS), np.uint32)
    rows[:, :8] = np.where(rng.random((count, 8)) < 0.7, rng.choice(WORDS, (count, 8)), rows[:, :8])
    rows[:, 9] = fpscr | rng.choice([0, 0x10, 0x10, 0x10], count)
    usual = rng.normal(0, 100, (count, 16)).astype(np.float32).view(np.uint32)
    rows[:, 16:32] = np.choose(
        rng.integers(0, 4, (count, 16)), [*[rng.choice(FLOATS, (count, 16))] * 2, usual, rows[:, 16:32]]
    )
    return rows


def compare_instructions(compile_text, core, seed, count, wanted, fpscr=0, reads_fpscr=False):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    instructions = encodings(core, rng, count, wanted)
    if core == "hazard3":
        text = ".text\n" + "".join(itertools.starmap(riscv_function, enumerate(instructions)))
    else:
        fpu = bool(core_named(core).fpu)
        text = ".syntax unified\n.thumb\n.text\n"
        text += "".join(
            thumb_function(n, each, rng, fpu and each.is_float, reads_fpscr and each.is_float)
            for n, each in enumerate(instructions)
        )
    image = compile_text(text, core if core == "hazard3" else "cortex-m4", file="f.S")
    mcu = harness.Emulator(image, core=core)
    cpu = mcu._chip.cpu
    mcu._auditor.sample = lambda *_: None
    differences, never_translated = [], set()
    for number, instruction in enumerate(instructions):
        model = mcu.model(f"f{number}", Input(np.uint32, STATE_WORDS), Output(np.uint32, STATE_WORDS), returns="void")
        rows = states(numbers, fpscr if instruction.is_float else 0)
        cpu.machine.translates = False
        exact = outcome(model, rows)
        if isinstance(exact, tuple) and "refuses" in exact[0]:
            continue
        translate(mcu)
        cpu.machine.translates = True
        if (fast := outcome(model, rows)) != exact:
            differences.append((instruction.text, hex(instruction.word), first_difference(rows, fast, exact)))
        elif not isinstance(exact, tuple) and not runs_translated(model, rows, mcu.image.address_of(f"tested{number}")):
            never_translated.add(instruction.name)
    assert not differences
    return never_translated


def runs_translated(model, rows, address):
    """Whether some row runs the instruction in translated code, which is told by making it dear in the reference."""
    for block in model.target._chip.cpu.code.blocks.values():
        for step in (step for step in block.steps or () if step.address == address and step.size):
            step.if_executed, step.has_work = 10_000, True
    return model.run(rows).counts.min() < 10_000


def first_difference(rows, fast, exact):
    if isinstance(fast, tuple) or isinstance(exact, tuple) or fast[0] == exact[0]:
        return str(fast[-2:])[:100], str(exact[-2:])[:100]
    row, word = np.argwhere(np.array(fast[0]) != np.array(exact[0]))[0]
    return f"word {word} is {fast[0][row][word]:#x}, not {exact[0][row][word]:#x}, from", " ".join(
        map(hex, rows[row, :32])
    )


def is_float(instruction):
    return instruction.is_float


@pytest.mark.parametrize(("core", "count"), [("cortex-m4", 130), ("hazard3", 45)])
def test_integer_instructions(compile_text, core, count):
    assert not compare_instructions(compile_text, core, 1, count, lambda instruction: not is_float(instruction))


@pytest.mark.parametrize(
    ("fpscr", "reads_fpscr"), [(0, False), (0, True), (registers.FLUSH_TO_ZERO | registers.DEFAULT_NAN, False)]
)
def test_float_instructions(compile_text, fpscr, reads_fpscr):
    left = compare_instructions(compile_text, "cortex-m7", fpscr + reads_fpscr, 30, is_float, fpscr, reads_fpscr)
    assert left <= {"vcvtb", "vcvtt", "vmrs"}
