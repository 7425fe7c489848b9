"""A baseline stores timing.VERSION, so counts must never change under one version."""

import hashlib
import random

import numpy as np

import harness
from harness import timing

# Add a line for each new version. Never edit one.
FINGERPRINTS = {2: "d00c1b23168caa1e", 3: "60e8d6bacf2290c0"}

# r6 points to RAM and r7 to flash.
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
    |bl 1f; b 2f; 1: push {{lr}}; ldr pc, [sp], #4; 2:"""
DSP = """
    smlad r{a}, r{b}, r0, r1|uadd8 r{a}, r{b}, r2|uxtab r{a}, r{b}, r3|vadd.f32 s{a}, s{b}, s1
    |vfma.f32 s{a}, s{b}, s2|vdiv.f32 s{a}, s{b}, s3|vldr s{a}, [r6]|vstr s{a}, [r6]|vmov r{a}, s{b}
    |vmov s{a}, r{b}|vmov r0, r1, d0|vcmp.f32 s{a}, s{b}; vmrs APSR_nzcv, fpscr"""
CORES = {
    "cortex-m0": NARROW,
    "cortex-m0plus.small-multiply": NARROW,
    "cortex-m3": f"{NARROW}|{WIDE}",
    "cortex-m4": f"{NARROW}|{WIDE}|{DSP}",
    "cortex-m33": f"{NARROW}|{WIDE}|{DSP}",
}
FLASHES = ["0", "2", "2\nline_bytes = 8\nprefetch = true", "5\nline_bytes = 16\ncache_lines = 4\ndata_cache_lines = 2"]


def function(name, section, steps, rng):
    def pick(choices):
        return choices[int(rng.random() * len(choices))]  # only random() is the same in every Python

    body = [pick(steps).format(a=pick("0123"), b=pick("0123"), n=pick(range(32))) for _ in range(50)]
    start = "push {r4-r7, lr}; movs r6, r0; movs r7, #8; lsls r7, r7, #24"
    start += "; movs r0, #1; movs r1, #200; movs r2, #0; mvns r3, r1"
    lines = "; ".join([start, *body, "pop {r4-r7, pc}; .ltorg"]).replace(";", "\n")
    return f".section {section}\n.balign 4\n.global {name}\n.type {name}, %function\n{name}:\n{lines}\n"


def test_counts_change_only_with_the_version(compile_text, tmp_path):
    counts = []
    for core, steps in CORES.items():
        rng = random.Random(0)
        sections = ['.text, "ax"'] * 6 + ['.data.code, "awx"'] * 2
        text = "".join(function(f"f{n}", section, steps.split("|"), rng) for n, section in enumerate(sections))
        image = compile_text(f".syntax unified\n.thumb\n{text}", file="f.S", flags=["-Wl,-u,f6", "-Wl,-u,f7"])
        for flash in FLASHES:
            (tmp_path / "board.toml").write_text(f'core = "{core}"\nclock_hz = 1\n[flash]\nwait_states = {flash}')
            mcu = harness.Emulator(image, core=str(tmp_path))
            counts += [mcu.call(f"f{n}", np.zeros(256, np.uint32)).cycles for n in range(len(sections))]
    fingerprint = hashlib.sha256(repr(counts).encode()).hexdigest()[:16]
    assert FINGERPRINTS.get(timing.VERSION) == fingerprint, "counts changed: raise timing.VERSION and add its line"
