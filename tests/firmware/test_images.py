"""Loading an image: its memory, its start-up code, and files that cannot be loaded."""

import subprocess
import sys

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError

pytestmark = pytest.mark.quick

SCRIPT = """
MEMORY { FLASH : ORIGIN = %s, LENGTH = 64K  RAM : ORIGIN = 0x20000000, LENGTH = 4K }
SECTIONS {
    .text : { KEEP(*(.vectors)) KEEP(*.kept.o(.text*)) *(.text* .rodata*) . = ALIGN(4); } > FLASH
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    data_load = LOADADDR(.data);
    .bss : { *(.bss*) } > RAM
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}"""
APPLICATION = """
#define REGISTER(address) (*(volatile unsigned *)(address))
extern unsigned data_start[], data_end[], data_load[];
static volatile int value = 5, stage, large[500];
int get(void) { return value * 10 + stage + large[0]; }
float half(float x) { return x * 0.5f; }
int deep(int n) { volatile char frame[n]; frame[0] = 1; return frame[0]; }
unsigned clock(void) { return REGISTER(0x40023800); }
ATTRIBUTE int main(void) { for (stage = 9;;) value++; }
void reset(void) {
    for (int i = 0; data_start + i < data_end; i++) ((volatile unsigned *)data_start)[i] = data_load[i];
    stage = 1;
    START
    main();
}
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)0x20001000, reset};
"""


@pytest.fixture
def application(compile_text, compiler):
    def build(start="", attribute="__attribute__((noinline))", origin="0x08000000"):
        source = APPLICATION.replace("ATTRIBUTE", attribute).replace("START", start)
        return compile_text(source, script=SCRIPT % origin, compiler=compiler)

    return build


@pytest.fixture(scope="module")
def small(compile_text):
    return compile_text("int one(void) { return 1; }")


@pytest.mark.parametrize("origin", ["0", "0x08000000"])
def test_runs_from_reset_to_main(application, origin):
    mcu = harness.Emulator(application("REGISTER(0x40023800) |= 1; REGISTER(0xE000E010) = 0;", origin=origin))
    assert mcu.call("get").value == 51
    with pytest.raises(Fault, match="peripheral register at 0x40023800"):
        mcu.call("clock")
    assert mcu.call("get").value == 51


def test_main_merged_into_the_reset_handler(application):
    assert harness.Emulator(application(attribute="__attribute__((always_inline))")).call("get").value == 50


def test_start_up_that_hangs_says_how_to_skip_it(application):
    image = application("while (stage) {}")
    with pytest.raises(Fault, match=r"(?s)hang.*in reset.*boot=False"):
        harness.Emulator(image, max_cycles=10_000)
    assert harness.Emulator(image, boot=False).call("get").value == 50


def test_fpu_must_be_enabled_by_start_up(application):
    with pytest.raises(Fault, match="FPU is off"):
        harness.Emulator(application()).call("half", 3)
    assert harness.Emulator(application("REGISTER(0xE000ED88) |= 0xF << 20;")).call("half", 3).value == 1.5


def test_stack_overflows_where_it_meets_the_variables(application):
    mcu = harness.Emulator(application())
    assert mcu.call("deep", 2000).value == 1
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("deep", 2100)


def test_constructors_run_in_order(compile_text, compiler):
    source = """
    static volatile int value = 2;
    __attribute__((constructor(300))) static void late(void) { value *= 10; }
    __attribute__((constructor(200))) static void early(void) { value += 1; }
    int get(void) { return value; }"""
    assert harness.Emulator(compile_text(source, compiler=compiler)).call("get").value == 30


def test_given_memory(assemble):
    code = "ldr r0, [r0]; bx lr"
    with pytest.raises(Fault, match="pass ram= or flash="):
        assemble(code).call("f", 0x1000_0000)
    mcu = assemble(code, ram=[(0x2000_0000, 2048), (0x1000_0000, 1024)], flash=(0x0800_0000, 65536))
    assert mcu.call("f", 0x1000_0000).value == mcu.read(0x1000_0000, (), np.uint32) != 0  # the noise of power-on
    assert mcu.call("f", 0x0800_8000).value == 0xFFFF_FFFF
    with pytest.raises(Fault, match="room for 2,048"):
        assemble("sub sp, #4096; add sp, #4096; bx lr", ram=(0x2000_0000, 2048)).call("f")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"core": "m4"}, "choose one of cortex-m0"),
        ({"ram": 4096}, r"\(origin, length\)"),
        ({"ram": (0x2000_0000, 2**29)}, "the limit is"),
        ({"flash": (0, 1024)}, "outside the given flash"),
        ({"max_cycles": 0}, "positive"),
    ],
)
def test_bad_option(small, options, message):
    with pytest.raises(HarnessError, match=message):
        harness.Emulator(small, **options)


def test_sizes_match_binutils(application, gcc):
    image = application()
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", image]).split()[6:9])
    loaded = harness.Emulator(image).image
    assert (loaded.flash_bytes, loaded.ram_bytes) == (text + data, data + bss)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda elf: b"", "is empty"),
        (lambda elf: b":020000040800F2\n", "not an ELF file"),
        (lambda elf: elf[:20], "cut short"),
        (lambda elf: elf[: len(elf) // 2], "cut short"),
        (lambda elf: elf[:-1], "cut short"),
        (lambda elf: elf[:18] + b"\x5e\0" + elf[20:], "built for Tensilica"),
        (lambda elf: elf[:16] + b"\1\0" + elf[18:], "object file"),
    ],
)
def test_bad_file(small, tmp_path, damage, message):
    (tmp_path / "bad.elf").write_bytes(damage(small.read_bytes()))
    with pytest.raises(HarnessError, match=message):
        harness.Emulator(tmp_path / "bad.elf")


def test_no_image(tmp_path):
    for path, message in [(tmp_path / "a.elf", "No such file"), (tmp_path, "cannot read"), (None, "expected the path")]:
        with pytest.raises(HarnessError, match=message):
            harness.Emulator(path)
    with pytest.raises(HarnessError, match=r"built for|not an ELF"):
        harness.Emulator(sys.executable)


def test_stripped_file(small, tmp_path, gcc):
    subprocess.run(["arm-none-eabi-strip", small, "-o", tmp_path / "bare.elf"], check=True)
    with pytest.raises(HarnessError, match="stripped"):
        harness.Emulator(tmp_path / "bare.elf")
