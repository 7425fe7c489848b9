"""A baseline stores the version of its core's cycle model, so counts must never change under one version."""

import hashlib
import random

import numpy as np
import pytest
from snippets import translate_all

import harness
from harness import timing

# By core, then by whether its flash has wait states and its version. Add entries for a new version, and never edit one.
FINGERPRINTS = {
    "cortex-m0": {(False, 3): "17790a1133c8bfa4", (True, 4): "e2d5719bc1288c54", (True, 5): "b777cb5d80a77368"},
    "cortex-m0plus": {(False, 3): "fc027f64cfd9d0cd", (True, 4): "4339e8a268207ebd", (True, 5): "f89ab7e180041167"},
    "cortex-m0plus.small-multiply": {
        (False, 3): "bee82a2b12d83b7f",
        (True, 4): "dc3348dc67f7837f",
        (True, 5): "63f5bba7e5ea0319",
    },
    "cortex-m3": {
        (False, 4): "03b949350bc309a0",
        (True, 5): "75b4af1a66457287",
        (False, 6): "9a7b8667b39a6250",
        (True, 8): "58a4661a38289d7e",
    },
    "cortex-m4": {
        (False, 4): "66a15512b7ef83f2",
        (True, 5): "fffde0015bea9705",
        (False, 6): "85b02dc0a68724eb",
        (True, 8): "5c0510d5f03e3191",
    },
    "cortex-m33": {
        (False, 4): "6cb881c8c440617d",
        (True, 5): "5f743f6aaea5cbcb",
        (False, 6): "803fd27402d7f5d5",
        (True, 8): "fded6600fbc0f204",
    },
    "cortex-m7": {(False, 1): "ceaacc564746bce2", (True, 3): "03dd95c254949d57"},
    "hazard3": {(False, 4): "ab21e9a968be7427"},
}

# The steps from which functions are generated, separated by bars. r6 points to RAM and r7 to flash.
NARROW = """
    adds r{a}, r{b}|movs r{a}, #{n}|muls r{a}, r{b}|lsls r{a}, r{b}, #9|mov r{a}, r8|nop|ldr r{a}, [r6, #4]
    |ldr r{a}, [r7]|ldr r{a}, =0x1234567|str r{a}, [r6]|movs r4, #8; ldrb r{a}, [r7, r4]
    |movs r4, #8; str r{a}, [r6, r4]|stmia r6!, {{r0}}|push {{r0, r1}}; pop {{r2, r3}}|b 1f; nop; 1:
    |cmp r{a}, #{n}; bhi 1f; nop; 1:|cmp r0, r1; beq 1f; 1:|dmb|isb|mrs r{a}, primask
    |bl 1f; b 2f; 1: bx lr; 2:|bl 1f; b 2f; 1: push {{lr}}; pop {{pc}}; 2:
    |movs r4, #3; 1: ldr r0, [r7]; ldr r1, [r6]; subs r4, #1; bne 1b"""
WIDE = """
    add.w r{a}, r{b}, #1|add r{a}, r{b}, r1, ror #3|ands r{a}, r{b}, #0xFF00|mla r{a}, r{b}, r1, r2
    |udiv r{a}, r{b}, r1|sdiv r{a}, r0, r{b}|umull r0, r1, r{a}, r{b}|smlal r2, r3, r{a}, r{b}
    |ldr r{a}, [r6], #4|str r{a}, [r6, #4]!|ldrd r0, r1, [r7]|strd r2, r3, [r6]|ldr.w r{a}, [r7, #{n} * 4]
    |cbz r{a}, 1f; nop; 1:|movs r4, #0; tbb [pc, r4]; .byte 1, 0
    |cmp r{a}, #{n}; ite hi; ldrhi r0, [r6]; addls r1, #1
    |cmp r{a}, r{b}; itt lo; ldrlo r0, [r6]; ldrlo r1, [r6]|bl 1f; b 2f; 1: mov r4, lr; bx r4; 2:
    |ldr r{a}, [r6, #{n}]|bl 1f; b 2f; 1: push {{lr}}; ldr pc, [sp], #4; 2:"""
DSP = """
    smlad r{a}, r{b}, r0, r1|uadd8 r{a}, r{b}, r2|uxtab r{a}, r{b}, r3|vadd.f32 s{a}, s{b}, s1
    |vfma.f32 s{a}, s{b}, s2|vdiv.f32 s{a}, s{b}, s3|vldr s{a}, [r6]|vstr s{a}, [r6]|vmov r{a}, s{b}
    |vmov s{a}, r{b}|vmov r0, r1, d0|vcmp.f32 s{a}, s{b}; vmrs APSR_nzcv, fpscr"""
# a0 points to RAM.
RISCV = """
    add t{a}, t{b}, a1|addi a1, a1, {n}|lui t{a}, 0x54321|mul t{a}, t{b}, a1|mulh a1, t{a}, t{b}|nop
    |div t{a}, t{b}, a1|divu a1, t{a}, t{b}|rem t{a}, t3, t{b}|remu t{a}, t{b}, a1|lw t{a}, 4(a0)|lw a1, 0(a0)
    |sw t{a}, 0(a0)|amoadd.w t{a}, t{b}, (a0)|lr.w t{a}, (a0); sc.w a1, t{b}, (a0)|csrr t{a}, mscratch|fence.i
    |j 1f; nop; 1:|bltu t{a}, t{b}, 1f; nop; 1:|jal 1f; j 2f; 1: ret; 2:|li a2, 3; 1: addi a2, a2, -1; bnez a2, 1b
    |li a2, 4; 1: lw t{a}, 0(a0); add a1, a1, t{b}; addi a2, a2, -1; bgtz a2, 1b
    |li a3, 2; 2: li a2, 3; 1: xor t{a}, t{b}, a2; addi a2, a2, -1; bnez a2, 1b; addi a3, a3, -1; bnez a3, 2b"""
CORES = {
    "cortex-m0": NARROW,
    "cortex-m0plus": NARROW,
    "cortex-m0plus.small-multiply": NARROW,
    "cortex-m3": f"{NARROW}|{WIDE}",
    "cortex-m4": f"{NARROW}|{WIDE}|{DSP}",
    "cortex-m7": f"{NARROW}|{WIDE}|{DSP}",
    "cortex-m33": f"{NARROW}|{WIDE}|{DSP}",
    "hazard3": RISCV,
}
# The wait states and the rest of a [flash] table.
INSTANT_FLASH = "0"
SLOW_FLASHES = [
    "2",
    "2\nline_bytes = 8\nprefetch = true",
    "5\nline_bytes = 16\ncache_lines = 4\ndata_cache_lines = 2",
    "4\nline_bytes = 16\ncache_lines = 8\ncache_ways = 2\nshared_cache = true\nrefill_cycles = 3\nburst_saving = 2",
]
SECTIONS = ['.text, "ax"'] * 6 + ['.data.code, "awx"'] * 2  # of the generated functions; the last two lie in RAM
# What comes before and after the steps of a function.
ARM_FRAME = (
    "push {r4-r7, lr}; movs r6, r0; movs r7, #8; lsls r7, r7, #24"
    "; movs r0, #1; movs r1, #200; movs r2, #0; mvns r3, r1",
    "pop {r4-r7, pc}; .ltorg",
)
RISCV_FRAME = "mv a5, ra; li a1, 3; li t0, 1; li t1, 200; li t2, 0; li t3, -201", "jr a5"


def function(name, section, steps, frame, rng):
    def pick(choices):
        return choices[int(rng.random() * len(choices))]  # only random() is the same in every Python

    body = [pick(steps).format(a=pick("0123"), b=pick("0123"), n=pick(range(32))) for _ in range(50)]
    lines = "; ".join([frame[0], *body, frame[1]]).replace(";", "\n")
    return f".section {section}\n.balign 1024\n.global {name}\n.type {name}, %function\n{name}:\n{lines}\n"


def build(compile_text, core):
    """Return an image of generated functions for the core, which is the same in every run."""
    is_riscv = core == "hazard3"
    rng = random.Random(0)
    frame = RISCV_FRAME if is_riscv else ARM_FRAME
    text = "" if is_riscv else ".syntax unified\n.thumb\n"
    for number, section in enumerate(SECTIONS):
        text += function(f"f{number}", section, CORES[core].split("|"), frame, rng)
    return compile_text(text, core if is_riscv else "cortex-m4", file="f.S", flags=["-Wl,-u,f6", "-Wl,-u,f7"])


def emulator(image, core, flash, folder):
    if core == "hazard3":  # which takes no [flash] table
        return harness.Emulator(image, core=core)
    (folder / "board.toml").write_text(f'core = "{core}"\nclock_hz = 1\n[flash]\nwait_states = {flash}')
    return harness.Emulator(image, core=str(folder))


def counts(mcu, numbers):
    return [mcu.call(f"f{number}", np.zeros(256, np.uint32), returns="void").cycles for number in numbers]


@pytest.mark.parametrize(
    ("core", "waits"), [(core, False) for core in CORES] + [(core, True) for core in CORES if core != "hazard3"]
)
def test_counts_change_only_with_the_version(compile_text, tmp_path, core, waits):
    image = build(compile_text, core)
    found = []
    for flash in SLOW_FLASHES if waits else [INSTANT_FLASH]:
        mcu = emulator(image, core, flash, tmp_path)
        found += counts(mcu, range(len(SECTIONS)))
    fingerprint = hashlib.sha256(repr(found).encode()).hexdigest()[:16]
    pinned = FINGERPRINTS[core].get((waits, timing.version_of(mcu.modelled)))
    assert pinned == fingerprint, f"the counts are now {found}: raise the core's version and add its fingerprint"


@pytest.mark.parametrize("core", CORES)
def test_translated_code_gives_the_same_counts(compile_text, tmp_path, core):
    """Compiling is slow, so the functions are dealt out among the flashes. Both in RAM go to the one without waits."""
    image = build(compile_text, core)
    deal = {INSTANT_FLASH: range(len(SECTIONS))}
    if core != "hazard3":
        deal = {INSTANT_FLASH: range(len(SLOW_FLASHES), len(SECTIONS))}
        deal |= {flash: [number] for number, flash in enumerate(SLOW_FLASHES)}
    for flash, numbers in deal.items():
        mcu = emulator(image, core, flash, tmp_path)
        exact = counts(mcu, numbers)
        mcu.reset()
        translate_all(mcu)
        assert counts(mcu, numbers) == exact
