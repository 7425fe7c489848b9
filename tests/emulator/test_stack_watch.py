"""Stack depth and alignment, against plain Unicorn stepping one instruction at a time."""

import random

import numpy as np
import pytest
import unicorn
from unicorn import arm_const

import harness
from harness import Fault

STEPS = [
    "adds r{a}, #{n}",
    "subs r{a}, #{n}",
    "mov r{a}, r{b}",
    "add r{a}, r{b}, #{n}",
    "add r{a}, r{b}, r3",
    "add r{a}, r{b}, r3, lsl #{shift}",
    "sub r{a}, r{b}, r3, lsl #{shift}",
    "lsl r12, r3, #{shift}; add r{a}, r12",
    "movs r3, #{n}",
    "ldrb r12, [r{a}], #{n}",
    "strh r12, [r{a}, #-{n}]!",
    "push {{r{a}}}; pop {{r{b}}}",
    "cmp r3, #{n}; it lt; addlt r{a}, #{n}",
    "ldrd r4, r5, [r{a}, #8]",
    "vstmia r{a}!, {{s0}}",
    "cmp r3, #{n}; it ge; strdge r4, r5, [r{a}]",
    "sub sp, #{n} * 4",
    "add sp, #4; sub sp, #8",
    "sub r12, sp, r3, lsl #2; mov sp, r12",
    "mvn r12, #{n} * 4 + 3; add sp, r12",
    "cmp r3, #{n}; it ge; subge sp, #16",
    "vpush {{d8}}",
    "b 1f; 1:",
]


def program(rng):
    def step():
        return rng.choice(STEPS).format(
            a=rng.randrange(3), b=rng.randrange(3), n=rng.choice([1, 2, 4, 4, 8]), shift=rng.randrange(4)
        )

    body = "; ".join(step() for _ in range(12))
    return (
        f"push {{r4-r7}}; mov r7, sp; add r0, #2048; mov r1, r0; mov r2, r0; {body}; mov sp, r7; pop {{r4-r7}}; bx lr"
    )


def step_through(code, r3):
    """The address of the first unaligned multiple access, if any, and the stack depth."""
    uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, arm_const.UC_CPU_ARM_CORTEX_M4)
    uc.mem_map(0x0800_0000, 4096)
    uc.mem_map(0x2000_0000, 16384)
    uc.mem_write(0x0800_0000, code)
    top, end = 0x2000_4000, 0x0800_0000 + len(code) - 2
    uc.reg_write_batch(
        [(arm_const.UC_ARM_REG_R0, 0x2000_0000), (arm_const.UC_ARM_REG_R3, r3), (arm_const.UC_ARM_REG_SP, top)]
    )
    unaligned, pointers = [], []

    def on_instruction(uc, address, size, _):
        pointers.append(uc.reg_read(arm_const.UC_ARM_REG_SP))
        first = int.from_bytes(uc.mem_read(address, 2), "little")
        if first >> 8 in (0xE9, 0xEC) and first & 15 < 3 and uc.reg_read(arm_const.UC_ARM_REG_R0 + (first & 15)) % 4:
            unaligned.append(address)

    uc.hook_add(unicorn.UC_HOOK_CODE, on_instruction)
    uc.emu_start(0x0800_0001, end)
    return next(iter(unaligned), None), top - min(pointers)


@pytest.mark.parametrize("seed", range(40))
def test_random_program(assemble, seed):
    mcu = assemble(program(random.Random(seed)))
    for r3 in (0, 1, 4, 6):
        unaligned, depth = step_through(mcu.image.sections[0].data, r3)
        if unaligned:
            with pytest.raises(Fault, match="unaligned access"):
                mcu.call("f", np.zeros(4096, np.uint8), 0, 0, r3)
        else:
            assert mcu.call("f", np.zeros(4096, np.uint8), 0, 0, r3).stack_bytes == depth


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
def test_stack_that_is_never_written_counts(compile_text, compiler, core):
    source = """
    #define KEEP(p) __asm__ volatile("" : : "r"(p) : "memory")
    void fixed(void) { char frame[5000]; KEEP(frame); }
    void sized(int n) { char frame[n]; KEEP(frame); }"""
    mcu = harness.Emulator(compile_text(source, core, compiler=compiler))
    assert 5000 <= mcu.call("fixed").stack_bytes <= 5032
    assert mcu.call("sized", 3000).stack_bytes - mcu.call("sized", 1000).stack_bytes == 2000
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("sized", 1_000_000)
