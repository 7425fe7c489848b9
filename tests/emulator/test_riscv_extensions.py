"""The extensions that the Pico SDK uses on Hazard3, which Unicorn lacks. Each runs in both engines."""

import itertools

import numpy as np
import pytest

import harness
from harness import Fault, Input

pytestmark = pytest.mark.quick

ARCH = '.attribute arch, "rv32imac_zicsr_zba_zbb_zbs_zbkb_zcb_zcmp"\n'
FLAGS = ["-mcpu=generic_rv32+m+a+c+zicsr+zifencei+zba+zbb+zbs+zbkb+zcb+zcmp"]
WORDS = [0, 1, 31, 33, 0x80, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF, 0x1234_8678, 0x00F0_0100]


def signed(word, bits=32):
    return (word + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def moved(word, source):
    """Bit n of the result is bit source(n) of the word."""
    return sum((word >> source(n) & 1) << n for n in range(32))


MEANINGS = {
    **{f"sh{n}add a0, a0, a1": lambda x, y, n=n: x * 2**n + y for n in (1, 2, 3)},
    "andn a0, a0, a1": lambda x, y: x & ~y,
    "orn a0, a0, a1": lambda x, y: x | ~y,
    "xnor a0, a0, a1": lambda x, y: ~(x ^ y),
    "min a0, a0, a1": lambda x, y: min(x, y, key=signed),
    "max a0, a0, a1": lambda x, y: max(x, y, key=signed),
    "minu a0, a0, a1": min,
    "maxu a0, a0, a1": max,
    "rol a0, a0, a1": lambda x, y: moved(x, lambda n: (n - y) % 32),
    "ror a0, a0, a1": lambda x, y: moved(x, lambda n: (n + y) % 32),
    "rori a0, a0, 7": lambda x, y: moved(x, lambda n: (n + 7) % 32),
    "pack a0, a0, a1": lambda x, y: x % 65536 + y * 65536,
    "packh a0, a0, a1": lambda x, y: x % 256 + y % 256 * 256,
    "zext.h a0, a1": lambda x, y: y % 65536,
    "bclr a0, a0, a1": lambda x, y: x & ~(2 ** (y % 32)),
    "bext a0, a0, a1": lambda x, y: x // 2 ** (y % 32) % 2,
    "binv a0, a0, a1": lambda x, y: x ^ 2 ** (y % 32),
    "bset a0, a0, a1": lambda x, y: x | 2 ** (y % 32),
    "bclri a0, a0, 31": lambda x, y: x % 2**31,
    "bexti a0, a0, 7": lambda x, y: x // 128 % 2,
    "binvi a0, a0, 0": lambda x, y: x ^ 1,
    "bseti a0, zero, 20": lambda x, y: 2**20,
    "bset zero, a0, a1; mv a0, zero": lambda x, y: 0,
    "sext.b a0, a1": lambda x, y: signed(y, 8),
    "sext.h a0, a1": lambda x, y: signed(y, 16),
    "clz a0, a0": lambda x, y: 32 - x.bit_length(),
    "ctz a0, a0": lambda x, y: (x & -x).bit_length() - 1 if x else 32,
    "cpop a0, a0": lambda x, y: x.bit_count(),
    "orc.b a0, a0": lambda x, y: int.from_bytes(bytes(255 * bool(b) for b in x.to_bytes(4, "big")), "big"),
    "rev8 a0, a0": lambda x, y: moved(x, lambda n: n ^ 24),
    "brev8 a0, a0": lambda x, y: moved(x, lambda n: n ^ 7),
    "zip a0, a0": lambda x, y: moved(x, lambda n: n // 2 + 16 * (n % 2)),
    "unzip a0, a0": lambda x, y: moved(x, lambda n: n % 16 * 2 + n // 16),
    "c.zext.b a0": lambda x, y: x % 256,
    "c.zext.h a0": lambda x, y: x % 65536,
    "c.sext.b a0": lambda x, y: signed(x, 8),
    "c.sext.h a0": lambda x, y: signed(x, 16),
    "c.not a0": lambda x, y: ~x,
    "c.mul a0, a1": lambda x, y: x * y,
    "addi a2, sp, -8; sw a0, 0(a2); c.lbu a0, 1(a2)": lambda x, y: x >> 8 & 255,
    "addi a2, sp, -8; sw a0, 0(a2); c.lhu a0, 2(a2)": lambda x, y: x >> 16,
    "addi a2, sp, -8; sw a0, 0(a2); c.lh a0, 0(a2)": lambda x, y: signed(x, 16),
    "addi a2, sp, -8; sw a0, 0(a2); c.sb a1, 2(a2); lw a0, 0(a2)": lambda x, y: x & ~0xFF0000 | y % 256 << 16,
    "addi a2, sp, -8; sw a0, 0(a2); c.sh a1, 2(a2); lw a0, 0(a2)": lambda x, y: x % 65536 | y << 16,
    "cm.push {ra, s0-s2}, -32; cm.mvsa01 s2, s0; cm.mva01s s0, s2; sub a0, a0, a1; cm.popret {ra, s0-s2}, 32": (
        lambda x, y: y - x
    ),
    "mv a2, s11; mv s11, a0; cm.push {ra, s0-s11}, -64; lw a0, 60(sp); li s11, 5; cm.pop {ra, s0-s11}, 64"
    "; add a0, a0, s11; mv s11, a2": lambda x, y: 2 * x,
    "cm.push {ra}, -16; li ra, 0; cm.popretz {ra}, 16": lambda x, y: 0,
}


def functions(compile_text, bodies):
    text = "".join(f".global f{n}\n.type f{n}, %function\nf{n}: {body}; ret\n" for n, body in enumerate(bodies))
    return compile_text(ARCH + text, "hazard3", file="f.s")


def test_meanings(compile_text):
    mcu = harness.Emulator(functions(compile_text, MEANINGS), core="hazard3")
    pairs = list(itertools.product(WORDS, repeat=2))
    first, second = np.array(pairs, np.uint32).T
    models = [mcu.model(f"f{n}", Input(np.uint32), Input(np.uint32), returns=np.uint32) for n in range(len(MEANINGS))]
    for _ in range(2):
        for model, (code, meaning) in zip(models, MEANINGS.items(), strict=True):
            assert model.run(first, second).values.tolist() == [meaning(*pair) % 2**32 for pair in pairs], code
        mcu._chip.cpu.translator.translate(everything=True)
    work = mcu._chip.cpu.machine.reference.work
    models[0].stream(first, second)
    assert mcu._chip.cpu.machine.reference.work - work < 50 * len(pairs)  # it has run translated


def test_cycles_and_stack(compile_text):
    cases = {  # with the return's two cycles
        "clz a0, a0; c.not a0": (2 + 2, 0),
        "cm.mva01s s0, s1": (2 + 2, 0),
        "cm.push {ra, s0-s1}, -32; cm.pop {ra, s0-s1}, 32": (4 + 4 + 2, 32),
        "cm.push {ra, s0-s1}, -16; cm.popret {ra, s0-s1}, 16": (4 + 5, 16),
        "cm.push {ra}, -16; cm.popret {ra}, 16": (2 + 4, 16),
        "cm.push {ra, s0}, -16; cm.popretz {ra, s0}, 16": (3 + 5, 16),
    }
    mcu = harness.Emulator(functions(compile_text, cases), core="hazard3")
    for _ in range(2):
        calls = [mcu.call(f"f{n}", returns="void") for n in range(len(cases))]
        assert [(call.cycles, call.stack_bytes) for call in calls] == list(cases.values())
        mcu._chip.cpu.translator.translate(everything=True)


def test_short_accesses_are_guarded_and_reach_peripherals(compile_text):
    image = functions(compile_text, ["c.sb a1, 1(a0); c.lhu a0, 0(a0)", "1: cm.push {ra}, -64; j 1b"])
    mcu = harness.Emulator(image, registers={0x4000_0000: harness.Register(ones=0x34)})
    assert mcu.core == "rv32imac+z"
    assert mcu.call("f0", np.uint32(0x4000_0000), np.uint32(0x12), returns=np.uint32).value == 0x1234
    with pytest.raises(Fault, match="0x00000001"):
        mcu.call("f0", np.uint32(0), np.uint32(0), returns="void")
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("f1", returns="void")
    with pytest.raises(Fault, match="needs the Zcb extension"):
        harness.Emulator(image, core="rv32imac").call("f0", np.uint32(0), np.uint32(0), returns="void")


def test_compiled_c_gives_the_same_with_and_without_them(compile_text):
    source = """
    __attribute__((noinline)) int mix(int a, int b) { return __builtin_clz(a | 1) + (a > b ? a : b) + (short)(a * b); }
    int f(unsigned char n) {
        int s = n;
        signed char t[40];
        for (int i = 0; i < 40; i++) t[i] = mix(s += i * n, n);
        for (int i = 0; i < 40; i++) s = (s << 3 | (unsigned)s >> 29) ^ t[(i * n & 31)] & ~n;
        return s;
    }"""
    results = []
    for flags in ([], [*FLAGS, "-Os"]):
        mcu = harness.Emulator(compile_text(source, "hazard3", flags=flags), core="rp2350")
        results.append(mcu.model("f", Input(np.uint8)).run(np.arange(256, dtype=np.uint8)))
    assert (results[0].values == results[1].values).all()
    used = {each.extension for block in mcu._chip.cpu.code.blocks.values() for each in block.instructions}
    assert used >= {"zbb", "zcb", "zcmp"}
