"""A board's counts are true, or refused; and its frames fit its clock."""

from pathlib import Path

import numpy as np
import pytest
from relay import Relay

import harness
from harness import HarnessError, Input
from harness.board import dwt
from harness.firmware.image import Image

PLAIN = "void f(void) {}"
AVR_WORK = """
#include <stdint.h>
#include <util/atomic.h>
void work(uint16_t n) { while (n--) __builtin_avr_delay_cycles(1000); }
void masked(uint16_t n) { ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { work(n); } }
void start_servo(void) { TCCR1B = 1 << CS11; }
"""


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ("7", "does not move"),
        ("TIMER(0x540) >> 1", "wrong rate: it counted 16.0 for a loop of 32"),
        ("TIMER(0x540) << 1", "wrong rate: it counted 64.0"),
        ("TIMER(0x540) & 0xFFFF", "lost an overflow|loses overflows|wrong rate|does not move"),
        ("TIMER(0x540) & 0xFFFFFF", "loses overflows"),
    ],
)
def test_wrong_counter_is_refused(require, changed_board, compile_text, reading, message):
    folder = changed_board("microbit", "port.c", "return TIMER(0x540)", f"return {reading}")
    require("microbit@qemu")
    with (
        pytest.raises(HarnessError, match=message),
        harness.Board(compile_text(PLAIN, folder), "qemu", board=folder) as board,
    ):
        board.counter.check_silence(1.0, 0)  # as after a call that took a second


def test_call_long_enough_to_overflow_32_bits_is_refused(require, compile_text):
    with harness.Board(compile_text(PLAIN, require("microbit@qemu")), "qemu", board="microbit") as board:
        board.counter.check_silence(3.0, 1000)
        with pytest.raises(HarnessError, match="may have overflowed"):
            board.counter.check_silence(10_000.0, 1000)


@pytest.mark.parametrize(("rate", "is_right"), [(0.53, False), (1.0, True), (1.1, True), (1.5, True), (2.1, False)])
def test_rate_of_a_real_chip_may_include_branches_and_slow_flash(require, changed_board, compile_text, rate, is_right):
    """QEMU plays a chip that takes `rate` cycles an instruction."""
    folder = changed_board(
        "microbit", "port.c", "return TIMER(0x540)", f"return TIMER(0x540) * {round(rate * 125)}ull >> 8"
    )
    elf = compile_text(PLAIN, folder)
    with Relay(elf, require(f"{folder}@qemu")) as relay:
        if is_right:
            harness.Board(elf, relay.url, board=folder).close()
        else:
            with pytest.raises(HarnessError, match="wrong rate"):
                harness.Board(elf, relay.url, board=folder)


@pytest.mark.parametrize(
    ("core", "scale", "has_dwt", "refusal"),
    [
        ('"cortex-m7"', "* 1", True, None),
        ('"cortex-m7"', "/ 2", True, "in which the core's DWT counted"),
        ('"cortex-m7"', "/ 2", False, "for a loop of 30 to"),
        ('"cortex-m4"\n[flash]\nwait_states = 5', "* 1", True, None),
        ('"cortex-m4"\n[flash]\nwait_states = 5', "/ 2", True, "in which the core's DWT counted"),
        ('"cortex-m4"\n[flash]\nwait_states = 5', "* 2", True, "in which the core's DWT counted"),
    ],
)
def test_timer_at_another_rate_that_the_loop_alone_would_pass(
    changed_board, compile_text, stand_in, gcc, monkeypatch, core, scale, has_dwt, refusal
):
    """Dual issue halves the loop's cycles, and slow flash multiplies them. Only DWT tells these from a wrong timer."""
    folder = changed_board("stm32f4", "board.toml", "", "")
    Path(folder, "board.toml").write_text(f"clock_hz = 16_000_000\ncore = {core}")
    source = f"""
        unsigned __real_mcu_port_cycles(void);
        unsigned __wrap_mcu_port_cycles(void) {{ return __real_mcu_port_cycles() {scale}; }}
        unsigned peek(volatile unsigned *at) {{ return *at; }}
    """
    elf = compile_text(source, folder, compiler=gcc, flags=["-Wl,--wrap=mcu_port_cycles"])
    if not has_dwt:
        monkeypatch.setattr(dwt, "CYCCNT", 0xE000_ED00)  # CPUID stands as still as an absent counter
    if refusal:
        with pytest.raises(HarnessError, match=f"wrong rate: .*{refusal}"):
            stand_in(elf, f"{folder}@virtual")
        return
    with stand_in(elf, f"{folder}@virtual") as board:
        assert [board.call("peek", control).value for control in (0xE000_EDFC, 0xE000_1000)] == [0, 0]  # as they were


def test_registers_are_read_and_written_as_whole_words(stand_in, compile_text):
    with stand_in(compile_text(PLAIN, "stm32f4"), "stm32f4@qemu") as board:
        address = board.session.workspace.end - 4
        for word in [0, 1, 2**32 - 1, *np.random.default_rng(0).integers(0, 2**32, 8).tolist()]:
            board.session.write_register(address, word)
            assert board.session.read(address, 4) == word.to_bytes(4, "little")
            assert board.session.read_register(address) == word


def test_board_folder_of_the_users_own_with_a_counter_about_to_wrap(changed_board, stand_in, compile_text):
    folder = Path(changed_board("microbit", "port.c", "return TIMER(0x540)", "return TIMER(0x540) << 8"))
    toml = folder / "board.toml"
    toml.write_text("\ufeff" + toml.read_text().replace("2.048", "524.288").replace("\n", "\r\n"))  # as from Notepad
    source = 'void spin(unsigned n) { __asm__ volatile(".syntax unified\\n1: subs %0, #1\\n bne 1b" : "+l"(n)); }'
    with stand_in(compile_text(source, folder), f"{folder}@qemu") as board:
        # The counter wraps every 8 million instructions.
        assert set(board.model("spin", Input(np.uint32)).run([1_000_000] * 10).instructions) == {2_000_001}
        assert board.name == "board 0@qemu"


def test_qemu_never_reports_cycles(require, stand_in, compile_text):
    with stand_in(compile_text("int f(char x) { return x; }", "microbit"), require("microbit@qemu")) as board:
        assert (board.call("f", 1).cycles, board.call("f", 1).instructions) == (None, 1)
        seen = harness.find_slowest(board.model("f", Input(np.uint8)))
    assert "1 to 1 instructions" in repr(seen)
    with pytest.raises(HarnessError, match="not cycles"):
        _ = seen.max_cycles


def test_simavr_is_exact_across_timer_wraps(require, stand_in, compile_text):
    source = 'void spin(unsigned n) { __asm__ volatile("1: sbiw %0, 1\\n brne 1b" : "+w"(n)); }'
    counts = [1, 2, *range(16_360, 16_400), 32_768, 65_535]
    with stand_in(compile_text(source, require("atmega128@simavr")), "atmega128@simavr") as board:
        assert board.model("spin", Input(np.uint16)).run(counts).cycles.tolist() == [4 * n - 1 + 4 for n in counts]


def test_qemu_behind_a_port_is_not_taken_for_a_chip(require, compile_text):
    elf = compile_text(PLAIN, "stm32f4")
    with Relay(elf, require("stm32f4@qemu")) as relay, harness.Board(elf, relay.url, board="stm32f4") as board:
        assert (board.call("f").cycles, board.call("f").instructions) == (None, 1)


def test_avr_count_is_exact_or_refused(require, compile_text):
    with harness.Board(compile_text(AVR_WORK, require("atmega328p@simavr")), "simavr", board="atmega328p") as board:
        short, long = board.model("masked", Input(np.uint16)).run([10, 30]).cycles
        assert long - short == pytest.approx(20_000, rel=0.01)
        for n in (66, 98, 131, 1000):
            with pytest.raises(HarnessError, match="may have lost an overflow"):
                board.call("masked", n)
        assert board.call("work", 1000).cycles == pytest.approx(1_000_000, rel=0.01)
        with pytest.raises(HarnessError, match="leave Timer1 to the port"):
            board.call("start_servo")


def test_frames_end_within_the_timeout_of_a_slow_chip(require, changed_board, compile_text, monkeypatch):
    folder = changed_board("atmega328p", "board.toml", "16_000_000", "1_000_000\nbaud = 9600")
    with harness.Board(compile_text(AVR_WORK, require(f"{folder}@simavr")), "simavr", board=folder) as board:
        run = board._frames.run
        seconds = []

        def timed(job, rows):
            results = run(job, rows)
            seconds.append(results["cycles"].sum() / 1e6)
            return results

        monkeypatch.setattr(board._frames, "run", timed)
        results = board.model("work", Input(np.uint16)).run([0, 0] + [400] * 10)  # the first rows promise quick ones
    assert (results.cycles[2:] > 400_000).all()
    assert 0.4 < max(seconds) < 1.5


@pytest.mark.parametrize(
    ("board", "old", "new", "refusal"),
    [
        ("microbit", "\nclock_hz", "\nbaud = 230400\nclock_hz", None),
        ("microbit", "16_000_000", "32_000_000", "runs at 16 MHz"),
        ("stm32f4", "16_000_000", "168_000_000", None),
        ("stm32f4", "16_000_000", "200_000_000", "48 to 168"),
        ("riscv-virt", "\nclock_hz", "\nbaud = 9600\nclock_hz", None),
        ("atmega328p", "16_000_000", "1_000_000", "cannot come within 4 %"),
    ],
)
def test_clock_and_baud_reach_the_firmware_or_are_refused(
    require, changed_board, compile_text, board, old, new, refusal
):
    folder = changed_board(board, "board.toml", old, new)
    require("atmega328p@simavr")
    if refusal:
        with pytest.raises(HarnessError, match=refusal):
            compile_text(PLAIN, folder)
    else:
        assert Image(compile_text(PLAIN, folder)).flash_sha256 != Image(compile_text(PLAIN, board)).flash_sha256


def test_stm32f4_port_sets_up_168_mhz_and_prefers_dwt(changed_board, compile_text):
    source = "unsigned peek(volatile unsigned *at) { return *at; }"
    elf = compile_text(source, changed_board("stm32f4", "board.toml", "16_000_000", "168_000_000"))
    with harness.Emulator(elf, registers={}) as mcu:
        pll, buses, flash, divisor = (
            mcu.call("peek", at).value for at in (0x40023804, 0x40023808, 0x40023C00, 0x40004408)
        )
        assert 16 // (pll & 63) * (pll >> 6 & 511) // (2 * (pll >> 16 & 3) + 2) == 168
        assert (buses & 3, buses >> 10 & 7, flash & 15, divisor) == (2, 5, 5, round(42e6 / 115_200))
        assert mcu.read("mcu_port_counter") == 0xE0001004
