"""What start-up guesses, where the guessing ends, and what a test must say of its stubs."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Fault, HarnessError, Input, Register
from harness.cli.main import main

pytestmark = pytest.mark.quick

pytest_plugins = ["pytester"]

SCRIPT = """
MEMORY { FLASH : ORIGIN = 0x08000000, LENGTH = 64K  RAM : ORIGIN = 0x20000000, LENGTH = 4K }
INCLUDE sections.ld
"""
SOURCE = """
#define REGISTER(address) (*(volatile unsigned *)(address))
#define STATUS REGISTER(0x40000004)
#define APART __attribute__((noinline))
volatile unsigned seen;
static void early(void) { while (!(STATUS & 8)) {} }
__attribute__((section(".preinit_array"), used)) static void (*const first)(void) = early;
APART unsigned sensor(void) { return REGISTER(0x40000100); }
APART unsigned status(void) { return STATUS; }
APART unsigned echo(unsigned char x) { REGISTER(0x40000200) = x; return REGISTER(0x40000200); }
APART unsigned predict(unsigned char x) { return x > 200 ? sensor() + 1 : x; }
APART unsigned set_voltage(unsigned char x) { return (*(unsigned (**)(int))REGISTER(0x03000200))(x) + 1; }
APART void handler(void) { seen = sensor(); }
APART int main(void) { for (REGISTER(0xE000E100) = 1;;) {} }
void reset(void) { seen = 0; START main(); }
__attribute__((section(".vectors"), used)) static void *const vectors[17] = {(void *)0x20001000, reset, [16] = handler};
"""
WAIT = "while (!(STATUS & 4)) {}"


@pytest.fixture
def image(compile_text, gcc):
    return lambda start="": compile_text(SOURCE.replace("START", start), script=SCRIPT, compiler=gcc)


@pytest.mark.parametrize(
    ("start", "rule"),
    [
        (WAIT, Register(ones=4)),
        (f"for (int n = 0; n < 3; n++) {{ {WAIT} while (STATUS & 4) {{}} }}", Register(changes=4)),
        ("STATUS = 1; while (STATUS & 1) {}", Register(zeros=1)),
        ("while (~STATUS & 0x3c7ffe) {}", Register(ones=0x3C7FFE)),
        ("while (!STATUS) {}", Register(ones=1)),
        ("while (STATUS < 1000000) {}", Register(step=4096)),
        ('while ((STATUS & 0x10003) != 0x10001) __asm__ volatile("wfe");', Register(ones=0x10001, zeros=2)),
        ("for (int n = 0; !(STATUS & 4); n++) if (n > 100) __builtin_trap();", Register(ones=4)),
        ("while (STATUS != 0x80010300) {}", Register(ones=0x8001_0300, zeros=0x7FFE_FCFF)),
        ("STATUS = 1; if (!(STATUS & 0x200)) __builtin_trap();", Register(ones=0x200)),
    ],
)
def test_a_wait_gets_its_rule(image, start, rule):
    assert harness.Emulator(image(start)).start_up_rules == {0x4000_0004: rule}


def test_a_wait_that_ends_by_itself_gets_none(image):
    assert harness.Emulator(image("for (int n = 0; n < 1000 && !(STATUS & 4); n++) {}")).guesses() == []


def test_factory_data_reads_as_erased_and_survives_a_reset(image):
    start = (
        "if (REGISTER(0x10001200) != 21) { REGISTER(0x10001200) = 21; REGISTER(0xE000ED0C) = 0x05FA0004; for (;;); }"
    )
    assert harness.Emulator(image(start)).guesses() == ["the page at 0x10001000 is erased flash"]


def test_a_call_into_a_vendors_rom_is_skipped_and_has_no_cycles(image):
    mcu = harness.Emulator(image("seen = set_voltage(1);"))
    assert mcu.guesses()[-1] == "set_voltage is skipped, and returns 0"
    with pytest.raises(HarnessError, match="stub for set_voltage"):
        harness.assert_budget(mcu.model("set_voltage", Input(np.uint8)), cycles=100)


def test_a_fault_that_no_guess_mends_is_reported_as_it_was(image):
    with pytest.raises(Fault, match=r"(?s)write to flash.*on the way to main\n  boot=False"):
        harness.Emulator(image("seen = STATUS; REGISTER(0x08000000) = 1;"))


def test_no_guess_leads_around_a_fault_after_main(compile_text, gcc):
    source = SOURCE.replace("START", "").replace("{ for (REG", "{ if (!STATUS) REGISTER(0x08000000) = 1; for (REG")
    with pytest.raises(Fault, match="write to flash"):
        harness.Emulator(compile_text(source, script=SCRIPT, compiler=gcc)).run_for(cycles=1000)


def test_a_table_after_a_header_and_ram_above_the_stack_as_in_zephyr(compile_text, gcc):
    source = SOURCE.replace("START", "REGISTER(0x20003FFC) = 1;").replace(
        "static void *const vectors", "void *const _vector_table"
    )
    script = """
        CONFIG_SRAM_BASE_ADDRESS = 0x20000000; CONFIG_SRAM_SIZE = 16;
        SECTIONS { .text 0x08000000 : { . += 512; KEEP(*(.vectors)) *(.text*) } .bss 0x20000000 : { *(.bss*) } }
    """
    assert harness.Emulator(compile_text(source, script=script, compiler=gcc)).read(0x2000_3FFC, (), np.uint32) == 1


def test_a_delay_on_a_timer_is_not_sat_through(image):
    start = "REGISTER(0xE000EDFC) = 1 << 24; REGISTER(0xE0001000) = 1; while (REGISTER(0xE0001004) < 500000000) {}"
    assert harness.Emulator(image(start)).guesses() == []


def test_guesses_end_with_start_up(image):
    mcu = harness.Emulator(image(WAIT), registers={})
    assert mcu.call("echo", 7).value == 7
    with pytest.raises(Fault, match="0x40000100, which was never written and has no rule"):
        mcu.call("sensor")
    with pytest.raises(Fault, match=r"never written.*start-up guessed harness.Register\(ones=0x4\)"):
        mcu.call("status")
    mcu.run_for(cycles=100)
    mcu.interrupt("handler")
    with pytest.raises(Fault, match=r"(?s)0x40000100, which was never written.*in sensor"):
        mcu.run_for(cycles=100)


def test_boot_false_runs_nothing_that_sets_the_chip_up(image):
    assert harness.Emulator(image(WAIT), boot=False).call("predict", 4).value == 4


def test_a_budget_needs_the_cycles_of_the_stubs_on_its_path(image):
    def budget(most, cycles=None, **limits):
        mcu = harness.Emulator(image(), stubs={"sensor": 5}, stub_cycles=cycles)
        return harness.assert_budget(mcu.model("predict", Input(np.uint8, max_value=most)), inputs="all", **limits)

    with pytest.raises(HarnessError, match="stub for sensor, so its cycles are unknown"):
        budget(255, cycles=None, seconds=1, clock_hz=1e6)
    budget(200, seconds=1e-4, clock_hz=1e6)
    budget(255, stack_bytes=100)
    budget(255, {"sensor": 0}, seconds=1e-4, clock_hz=1e6)
    with pytest.raises(CheckFailed, match=r"takes 5\d\d cycles"):
        budget(255, {"sensor": 500}, seconds=1e-4, clock_hz=1e6)


def test_a_python_stub_is_refused_if_its_arguments_may_lie_elsewhere(compile_text, gcc):
    source = "int old_style(x) float x; { return x; }  int variadic(int count, ...) { return count; }"
    mcu = harness.Emulator(compile_text(source, compiler=gcc))
    with pytest.raises(HarnessError, match="wrong arguments, as old_style has no prototype"):
        mcu.stub("old_style", lambda x: 0)
    mcu.stub("old_style", 0)
    mcu.stub("variadic", lambda count: count)
    assert len(mcu.assumptions()) == 2


def test_the_table_and_the_baseline_name_stubs_and_guesses(image, pytester):
    pytester.makepyfile("""
        import numpy as np, pytest, harness
        @pytest.fixture
        def mcu_options(): return {"stubs": {"sensor": 5, "echo": 0}}
        def test_it(mcu): mcu.model("predict", harness.Input(np.uint8)).run([1, 255])
    """)
    result = pytester.runpytest(f"--mcu-firmware={image(WAIT)}", "--mcu-save-baseline=baseline.json")
    result.stdout.fnmatch_lines(["predict of * ran through stubs for sensor.", "*guesses: register 0x40000004: Reg*"])
    assert "register 0x40000004: Register(ones=0x4)" in (pytester.path / "baseline.json").read_text()


def test_init_takes_the_emulators_options(image, pytester):
    options = "--core cortex-m4 --ram 0x20000000,4096 --no-boot --register 0x40000100=3 --stub echo --max-cycles 9999"
    assert main(["init", str(image(WAIT)), "predict", *options.split()]) == 0
    assert "'registers': {0x40000100: 0x3}" in (pytester.path / "test_predict.py").read_text()
    pytester.runpytest("--mcu-effort=0.1").assert_outcomes(passed=1)
