"""Chips: their names, their memories, what their firmware sets up, and budgets in seconds on them."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, HarnessError, Input
from harness.cli.first_test import write_first_test
from harness.firmware.boards import core_at, platform_named
from harness.firmware.chips import chips
from harness.firmware.image import Image
from harness.firmware.listing import listing

SUM = """
static const unsigned table[2048] = {1, 2, 3, [2000] = 7};
volatile unsigned scratch[64];
unsigned sum(unsigned char n) {
    unsigned s = 0;
    for (int i = 0; i < 200 + n; i++) s += table[i * 37 & 2047] + scratch[i * 7 & 63];
    scratch[0] = 0;
    return s;
}"""
SCRIPT = """
MEMORY {{ FLASH : ORIGIN = {flash}, LENGTH = 4M  RAM : ORIGIN = {ram}, LENGTH = 4M }}
SECTIONS {{
    .text : {{ KEEP(*(.vectors)) *(.text* .rodata*) }} > FLASH
    .bss : {{ *(.bss*) }} > RAM
    /DISCARD/ : {{ *(.ARM.exidx*) }}
}}"""


@pytest.fixture
def firmware(tmp_path):
    """Build an image with start-up code, which runs `start_up` before main."""

    def build(start_up="", more="", core="cortex-m4", flash=0x0800_0000, ram=0x2000_0000, stack=0x2000_4000):
        (tmp_path / "link.ld").write_text(SCRIPT.format(flash=flash, ram=ram))
        (tmp_path / "f.c").write_text(f"""{SUM}
            #define REGISTER(address) (*(volatile unsigned *)address)
            {more}
            __attribute__((noinline)) int main(void) {{ for (;;) __asm__ volatile("nop"); }}
            void reset(void) {{
                {start_up};
                for (int i = 0; i < 64; i++) scratch[i] = 0;
                main();
            }}
            __attribute__((section(".vectors"), used)) void *const vectors[] = {{(void *){stack}, reset}};""")
        return harness.build(tmp_path / "f.c", core, linker_script=tmp_path / "link.ld")

    return build


@pytest.mark.parametrize("name", list(chips()))
def test_every_chip_is_slower_than_its_bare_core_and_the_same_in_both_engines(compile_text, name):
    image = compile_text(SUM, name)
    with harness.Emulator(image, core=name) as mcu:
        call = mcu.call("sum", 9)
        mcu.reset()
        mcu._chip.cpu.translator.translate(everything=True)
        assert mcu.call("sum", 9).cycles == call.cycles
        assert mcu.name == f"{name}@emulator"
        assert f"for {name} at {chips()[name].top_clock_hz / 1e6:g} MHz" in call.cycle_source
    bare = harness.Emulator(image, core=chips()[name].core).call("sum", 9)
    assert (bare.value, bare.cycles + 200 < call.cycles) == (call.value, True)


@pytest.mark.parametrize(
    ("name", "wait_states"),
    [("stm32f407", 5), ("STM32F407-30MHz", 0), ("stm32f407-30.5mhz", 1), ("stm32l4r5-80mhz", 3), ("stm32h743", 9)],
)
def test_wait_states_follow_the_clock(name, wait_states):
    assert core_at(name).flash.wait_states == wait_states


def test_a_board_names_its_chip(tmp_path):
    (tmp_path / "board.toml").write_text('core = "stm32f411"\nclock_hz = 84_000_000')
    assert platform_named(str(tmp_path)).core == "cortex-m4"
    assert core_at(str(tmp_path)).cycle_source.startswith("modelled for stm32f411 at 84 MHz and 2 wait states")


@pytest.mark.parametrize(("name", "message"), [("stm32f408", ", ".join(chips())), ("stm32f103-80mhz", "up to 72")])
def test_bad_names(name, message):
    with pytest.raises(HarnessError, match=message):
        core_at(name)


def test_a_chip_at_a_slow_clock_counts_as_its_core(compile_text):
    image = compile_text(SUM)
    slow, bare = (harness.Emulator(image, core=core).call("sum", 9).cycles for core in ("stm32f411-16mhz", "cortex-m4"))
    assert slow == bare


def test_the_image_chooses_the_architecture_of_an_rp2350(compile_text):
    assert harness.Emulator(compile_text(SUM, "hazard3"), core="rp2350").core == "hazard3"
    assert harness.Emulator(compile_text(SUM, "cortex-m33"), core="rp2350").core == "cortex-m33"
    with pytest.raises(HarnessError, match="built for RISC-V"):
        harness.Emulator(compile_text(SUM, "hazard3"), core="rp2040")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flash": 0x1000_0000}, "it uses 0x10000000"),
        ({"more": "const char weights[600000] = {1};"}, "it uses 0x8000000"),
        ({"more": "char arena[140000];", "stack": 0x2003_0000}, "it uses 0x20000000"),
        ({"stack": 0x2002_0008}, "its stack starts at 0x20020008"),
    ],
)
def test_an_image_that_the_chip_cannot_hold_is_refused(firmware, options, message):
    with pytest.raises(HarnessError, match=f"does not fit stm32f411: {message}"):
        harness.Emulator(firmware(**options), core="stm32f411")


def test_an_image_without_start_up_code_must_fit_by_its_sizes(compile_text):
    with pytest.raises(HarnessError, match="needs 200,000 bytes of RAM, and the chip has 131,072"):
        harness.Emulator(compile_text("char arena[200000]; char f(int i) { return arena[i]++; }"), core="stm32f411")


def test_all_of_a_chips_ram_is_there(firmware):
    image = firmware(more="unsigned in_ccm(void) { return REGISTER(0x10000000) = 7; }")
    assert harness.Emulator(image, core="stm32f407").call("in_ccm").value == 7
    with pytest.raises(harness.Fault):
        harness.Emulator(image, core="stm32f411").call("in_ccm")


def in_both_engines(image, core):
    with harness.Emulator(image, core=core) as mcu:
        cycles = mcu.call("sum", 0).cycles
        mcu._chip.cpu.translator.translate(everything=True)
        assert mcu.call("sum", 0).cycles == cycles
    return cycles


def test_loads_from_slower_ram_wait_and_stores_do_not(firmware):
    fast, slow = (
        in_both_engines(firmware(ram=ram, stack=0x2000_4000), "stm32l4r5") for ram in (0x2000_0000, 0x2004_0000)
    )
    assert slow - fast == 200


def test_an_m7_reaches_its_tightly_coupled_ram_at_once_and_the_rest_through_its_cache(firmware):
    cache_of_code_only = "REGISTER(0x40023C00) = 7; REGISTER(0xE000ED14) |= 1 << 17"

    def cycles(start_up, ram):
        return in_both_engines(firmware(start_up, core="stm32f746", ram=ram), "stm32f746")

    assert 0 < cycles("", 0x2001_0000) - cycles("", 0x2000_0000) < 200
    assert cycles(cache_of_code_only, 0x2001_0000) - cycles(cache_of_code_only, 0x2000_0000) == 200 * 3


@pytest.mark.parametrize(
    ("chip", "start_up", "flash"),
    [
        ("stm32f407", "", "5 wait states with prefetch and a cold cache"),
        ("stm32f407", "REGISTER(0x40023C00) = 0x703", "3 wait states with prefetch and a cold cache"),
        ("stm32f407", "REGISTER(0x40023C00) = 5", "5 wait states"),
        ("stm32l4r5", "REGISTER(0x40022000) |= 4", "4 wait states with a cold cache"),  # on since reset
        ("stm32u575", "REGISTER(0x40022000) = 4", "4 wait states"),
        ("stm32u575", "REGISTER(0x40022000) = 4; REGISTER(0x40030400) |= 1", "4 wait states with a cold cache"),
    ],
)
def test_start_up_code_sets_the_flash_up(firmware, chip, start_up, flash):
    assert harness.Emulator(firmware(start_up, core=chip), core=chip).cycle_source.endswith(f"MHz and {flash}")


def test_cycles_follow_a_later_set_up_and_a_reset(firmware):
    image = firmware(more="void set_up(unsigned value) { REGISTER(0x40023C00) = value; }")
    mcu = harness.Emulator(image, core="stm32f407", registers={})
    inputs = np.arange(4, dtype=np.uint8)
    before = mcu.model("sum", Input(np.uint8))
    usual = before.run(inputs).cycles
    mcu._chip.cpu.translator.translate(everything=True)
    mcu.call("set_up", 5)
    without_caches = mcu.model("sum", Input(np.uint8)).run(inputs).cycles
    assert (without_caches > 1.2 * usual).all()
    assert (
        without_caches[0]
        == harness.Emulator(firmware("REGISTER(0x40023C00) = 5"), core="stm32f407").call("sum", 0).cycles
    )
    assert (before.run(inputs).cycles == usual).all()
    mcu.reset()
    assert mcu.call("sum", 0).cycles == usual[0]


def test_inspect_names_the_chip_that_an_image_shows(firmware):
    def chip_lines(image):
        return [line.partition(",")[0] for line in listing(Image(image), "") if line.startswith("chip")]

    mark = 'const char path[] = "startup_stm32f411xe.s";'
    assert chip_lines(firmware(more=mark)) == ["chip   stm32f411"]
    assert chip_lines(firmware(more=mark, stack=0x2003_0000)) == chip_lines(firmware()) == []


def test_init_names_the_chip_that_an_image_shows(firmware, tmp_path, monkeypatch):
    image = firmware(more='const char path[] = "startup_stm32f411xe.s";')
    monkeypatch.chdir(tmp_path)
    assert "add --mcu-target stm32f411" in write_first_test(image, "sum", [], {})


def budget(image, core, **limits):
    with harness.Emulator(image, core=core) as mcu:
        return harness.assert_budget(mcu.model("sum", Input(np.uint8)), inputs=np.array([0, 255], np.uint8), **limits)


def test_seconds_on_a_bare_core_need_a_slow_clock_or_a_word_on_the_memory(compile_text):
    image = compile_text(SUM)
    with_m4 = ", ".join(name for name, chip in chips().items() if chip.core.startswith("cortex-m4"))
    with pytest.raises(HarnessError, match=rf"(?s): {with_m4}\n.*wait_states=0"):
        budget(image, "cortex-m4", seconds=1, clock_hz=24_000_001)
    budget(image, "cortex-m4", seconds=1, clock_hz=24e6)
    budget(image, "cortex-m4", seconds=1, clock_hz=120e6, wait_states=0)
    budget(image, "cortex-m4", cycles=10**6, clock_hz=120e6)


def test_cycles_that_a_board_counts_need_no_margin_but_hold_only_up_to_its_clock(compile_text):
    image = compile_text("unsigned char next(unsigned char x) { return x + 1; }", "atmega328p")
    with harness.Board(image, "simavr", board="atmega328p") as mcu:
        model = mcu.model("next", Input(np.uint8))
        inputs = np.arange(2, dtype=np.uint8)
        harness.assert_budget(model, seconds=int(model.run(inputs).cycles.max()) / 1e6, clock_hz=1e6, inputs=inputs)
        with pytest.raises(HarnessError, match="counts cycles at 16 MHz"):
            harness.assert_budget(model, seconds=1, clock_hz=48e6, inputs=inputs)


def test_seconds_on_a_board_need_its_flash_at_that_clock(compile_text, tmp_path):
    image = compile_text(SUM)
    for table, message in [("", "name the chip"), ("[flash]\nwait_states = 0", "described for 48 MHz")]:
        (tmp_path / "board.toml").write_text(f'core = "cortex-m4"\nclock_hz = 48_000_000\n{table}')
        with pytest.raises(HarnessError, match=message):
            budget(image, str(tmp_path), seconds=1, clock_hz=100e6)
    budget(image, str(tmp_path), seconds=1, clock_hz=48e6)


@pytest.mark.parametrize(
    ("chip", "start_up", "limits", "message"),
    [
        ("stm32f407", "", {"clock_hz": 180e6}, "runs at up to 168 MHz"),
        ("stm32f407-24mhz", "", {"clock_hz": 168e6}, 'name the chip as "stm32f407-168mhz"'),
        ("stm32f407", "REGISTER(0x40023C00) = 0x700", {}, "needs 5 wait states.*with 0; the firmware has set those"),
        ("stm32f407", "", {"margin": 5}, "share of the time"),
        ("stm32f407", "", {"wait_states": 2}, "only state that there are none"),
    ],
)
def test_seconds_that_a_chip_cannot_back_are_refused(firmware, chip, start_up, limits, message):
    with pytest.raises(HarnessError, match=message):
        budget(firmware(start_up), chip, seconds=1, **limits)


@pytest.mark.parametrize(("core", "clock"), [("stm32l4r5", {}), ("cortex-m4", {"clock_hz": 12e6})])
def test_a_deadline_that_is_met_by_less_than_the_error_is_too_close_to_call(compile_text, core, clock):
    image = compile_text(SUM)
    cycles = budget(image, core, cycles=10**6).max_cycles
    seconds = cycles / clock.get("clock_hz", 120e6)
    budget(image, core, cycles=cycles)
    budget(image, core, seconds=1.2 * seconds, **clock)
    budget(image, core, seconds=1.005 * seconds, margin=0, **clock)
    for limits, message in [
        ({"seconds": 1.005 * seconds}, "too close to call"),
        ({"seconds": 1.2 * seconds, "margin": 0.3}, "leaves 16.7% of the budget; the margin is 30.0%"),
        ({"seconds": 0.99 * seconds, "margin": 0}, "the budget is"),
    ]:
        with pytest.raises(CheckFailed, match=message):
            budget(image, core, **limits, **clock)


@pytest.mark.parametrize("core", ["cortex-m23", "cortex-m4"])
def test_a_budget_in_instructions(compile_text, core):
    image = compile_text(SUM, core)
    most = harness.Emulator(image).call("sum", 255).instructions
    budget(image, core, instructions=most)
    with pytest.raises(CheckFailed, match=f"runs {most:,} instructions; the budget is {most - 1:,}"):
        budget(image, core, instructions=most - 1)
