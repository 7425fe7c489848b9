"""Capstone decodes Neon for any core, so our own decoder must refuse it before it is priced or translated."""

import pytest

import harness

pytestmark = pytest.mark.quick

NEON = {
    "vmov.i16 q0, #0x9000": 0xFF81_0A50,
    "vadd.i32 d0, d1, d2": 0xEF21_0802,
    "vld1.8 {d0}, [r0]": 0xF920_070F,
    "vdup.32 d0, r1": 0xEE80_1B10,
    "vmov.8 d0[0], r1": 0xEE40_1B10,
    "vadd.f64 d16, d1, d2": 0xEE71_0B02,
}


def test_neon_is_refused_and_the_fpu_instructions_like_it_run(assemble):
    for text, word in NEON.items():
        with pytest.raises(harness.Fault, match="needs Neon") as caught:
            assemble(f".inst.w {word}; bx lr", "cortex-m7").call("f")
        assert text in str(caught.value)
    sound = ".fpu fpv5-d16; vmov.32 d0[0], r0; vadd.f64 d15, d1, d2; vcvtb.f32.f16 s2, s2; vmov.32 r0, d0[0]; bx lr"
    assert assemble(sound, "cortex-m7").call("f", 7, returns="int32").value == 7
