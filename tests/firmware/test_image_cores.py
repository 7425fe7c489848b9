"""Which core an image is taken to be for, and the images that no core of the emulator can run."""

import pytest

import harness
from harness import Fault, HarnessError

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m23", "cortex-m33"])
def test_core_comes_from_the_elf(compile_text, compiler, core):
    mcu = harness.Emulator(compile_text("int one(void) { return 1; }", core, compiler=compiler))
    assert mcu.core == core
    assert core in mcu.call("one").cycle_source


@pytest.mark.parametrize(("core", "in_hardware"), [("cortex-m7", True), ("cortex-m7+nofp.dp", False)])
def test_m7_with_either_precision(compile_text, compiler, core, in_hardware):
    source = (
        "double mean(double x, double y) { return (x + y) / 2; } float top(float x, float y) { return x > y ? x : y; }"
    )
    image = compile_text(source, core, compiler=compiler)
    mcu = harness.Emulator(image)
    assert (mcu.core, mcu.call("top", 1, 2).value, mcu.call("mean", 0.1, 0.2).value) == (core, 2, (0.1 + 0.2) / 2)
    assert (mcu.call("mean", 1, 2).instructions < 10) == in_hardware
    if in_hardware:
        with pytest.raises(Fault, match="needs a double-precision FPU"):
            harness.Emulator(image, core="cortex-m7+nofp.dp").call("mean", 1, 2)


def test_m33_runs_its_own_instructions(compile_text, compiler):
    source = """
    int count;
    float next(float x) { return __builtin_fmaxf(x, __atomic_add_fetch(&count, 2, __ATOMIC_SEQ_CST)); }"""
    mcu = harness.Emulator(compile_text(source, "cortex-m33", compiler=compiler))
    assert [mcu.call("next", 3).value for _ in range(2)] == [3, 4]


@pytest.mark.parametrize(
    ("cpu", "message"),
    [("cortex-m55", "Helium"), ("cortex-a7", "only the M profile"), ("cortex-r5", "only the M profile")],
)
def test_core_that_cannot_run_is_refused(compile_text, gcc, cpu, message):
    image = compile_text("int one(void) { return 1; }", "cortex-m3", compiler=gcc, flags=[f"-mcpu={cpu}"])
    for core in (None, "cortex-m33"):
        with pytest.raises(HarnessError, match=message):
            harness.Emulator(image, core=core)
