"""The contract, the sprayer and the cross-check on every stand-in."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from folders import ROOT, SOURCES

import harness
from harness import CheckFailed, Fault, HarnessError, Input, Output
from harness.firmware.boards import TARGETS

SPRAYER = ROOT / "fixtures" / "sprayer"
COMMAND = Path(sys.executable).with_name("mcu-harness")


def connect(elf, target, **options):
    board, _, where = target.partition("@")
    return harness.Board(elf, where, board=board, **options)


@pytest.mark.parametrize(
    "target",
    [
        "cortex-m0",
        "stm32f4@emulator",
        "microbit@virtual",
        "microbit@qemu",
        "stm32f4@qemu",
        "mps2-an386@qemu",
        "riscv-virt@emulator",
        "riscv-virt@virtual",
        "riscv-virt@qemu",
        "atmega328p@simavr",
        "atmega128@simavr",
    ],
)
def test_contract(require, target, tmp_path):
    done = subprocess.run([COMMAND, "selftest", require(target)], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "= 16 passed in" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize(
    ("target", "skipped"), [("microbit@virtual", 1), ("microbit@qemu", 6), ("stm32f4@qemu", 6), ("atmega128@simavr", 1)]
)
def test_sprayer(require, pytester, target, skipped):
    shutil.copytree(SPRAYER, pytester.path / "sprayer")
    result = pytester.runpytest_subprocess(f"--mcu-target={require(target)}", "--mcu-effort=0.2", "--mcu-seed=1")
    result.assert_outcomes(passed=14 - skipped, skipped=skipped)
    result.stdout.fnmatch_lines([f"On {target}, cycles are*"])
    result.stdout.no_fnmatch_line("*measured on a board*")


@pytest.mark.parametrize(("target", "unit"), [("stm32f4@virtual", "cycles"), ("microbit@qemu", "instructions")])
def test_cross_check_replays_the_emulators_worst_input(require, target, unit):
    elf = harness.build(SPRAYER / "firmware" / "float_table.c", require(target))
    with harness.Emulator(elf) as emulator, connect(elf, target) as board:
        models = [mcu.model("predict", Input(np.uint8, 3), Output(np.float32, 2)) for mcu in (emulator, board)]
        slowest = harness.find_slowest(models[0], examples=2000, seed=1).slowest_input
        for options in ({"inputs": [slowest]}, {"examples": 300, "seed": 1}):
            seen = harness.cross_check(*models, **options)
            assert (seen.unit, seen.worst_error) == (unit, 0)
        with pytest.raises(HarnessError, match=r"all 16,777,216 inputs would take at least 6:0"):
            harness.assert_budget(models[1], stack_bytes=999, inputs="all")


def test_cross_check_sees_other_outputs_and_other_cycles(compile_text):
    source = "int f(unsigned char x) { return x * x < LIMIT; }"
    elves = [compile_text(source, "microbit", flags=[f"-DLIMIT={limit}"]) for limit in (100, 101)]
    slow = harness.Emulator(elves[0], core="cortex-m0.small-multiply").model("f", Input(np.uint8))
    with connect(elves[1], "microbit@virtual") as board:
        model = board.model("f", Input(np.uint8))
        assert harness.cross_check(slow, model, inputs=[1]).worst_error == pytest.approx(31 / model.run([1]).cycles[0])
        with pytest.raises(CheckFailed, match="other outputs") as caught:
            harness.cross_check(slow, model)
    assert caught.value.input == 10


def test_qemu_never_reports_cycles(require, compile_text):
    with connect(compile_text("int f(char x) { return x; }", "microbit"), require("microbit@qemu")) as board:
        assert (board.call("f", 1).cycles, board.call("f", 1).instructions) == (None, 1)
        seen = harness.find_slowest(board.model("f", Input(np.uint8)))
    assert "1 to 1 instructions" in repr(seen)
    with pytest.raises(HarnessError, match="not cycles"):
        _ = seen.max_cycles


def test_simavr_is_exact_across_timer_wraps(require, compile_text):
    source = 'void spin(unsigned n) { __asm__ volatile("1: sbiw %0, 1\\n brne 1b" : "+w"(n)); }'
    counts = [1, 2, *range(16_360, 16_400), 32_768, 65_535]
    with connect(compile_text(source, require("atmega128@simavr")), "atmega128@simavr") as board:
        assert board.model("spin", Input(np.uint16)).run(counts).cycles.tolist() == [4 * n - 1 + 4 for n in counts]


@pytest.mark.parametrize("target", ["microbit@virtual", "microbit@qemu"])
def test_faults_on_a_board(require, compiler, target):
    source = SOURCES / "faults.c"
    line = next(n for n, text in enumerate(source.read_text().splitlines(), 1) if "/* trap */" in text)
    with connect(harness.build(source, require(target), compiler=compiler), target, timeout=1) as board:
        with pytest.raises(Fault, match=rf"core faulted\n  in trap \(faults.c:{line}"):
            board.call("trap", 1)
        with pytest.raises(Fault, match=r"stack|lock-up"):
            board.call("recurse", 1)
        assert board.call("count").value == 1


def test_input_larger_than_a_frame_and_than_the_workspace(compile_text):
    source = "int last(const unsigned char *x, int n, double a, long long b, float c) { return x[n - 1] + a + b + c; }"
    with connect(compile_text(source, "stm32f4"), "stm32f4@virtual") as board:
        rows = np.random.default_rng(0).integers(0, 256, (2, 20_000), np.uint8)
        model = board.model("last", Input(np.uint8, 20_000), 20_000, 1, 2, Input(np.float32))
        assert (model.run(rows, [4, 8]).outputs[0] == rows[:, -1] + np.array([7, 11])).all()
        with pytest.raises(HarnessError, match="raise buffer_bytes"):
            board.call("last", bytes(40_000), 1, 0, 0, 0)


@pytest.fixture
def own_board(tmp_path):
    return Path(shutil.copytree(TARGETS / "microbit", tmp_path / "my board"))


def test_board_folder_of_the_users_own_with_a_counter_about_to_wrap(require, own_board, compile_text):
    port = own_board / "port.c"
    port.write_text(port.read_text().replace("return TIMER(0x540)", "return TIMER(0x540) << 8"))
    toml = own_board / "board.toml"
    toml.write_text("\ufeff" + toml.read_text().replace("2.048", "524.288").replace("\n", "\r\n"))
    source = 'void spin(unsigned n) { __asm__ volatile(".syntax unified\\n1: subs %0, #1\\n bne 1b" : "+l"(n)); }'
    with connect(compile_text(source, own_board), require(f"{own_board}@qemu")) as board:
        # The counter wraps every 8 million instructions.
        assert set(board.model("spin", Input(np.uint32)).run([1_000_000] * 10).instructions) == {2_000_001}
        assert board.name == "my board@qemu"


def test_counter_that_does_not_move_is_refused(require, own_board, compile_text):
    port = own_board / "port.c"
    port.write_text(port.read_text().replace("return TIMER(0x540)", "return 7"))
    with pytest.raises(HarnessError, match="does not move"):
        connect(compile_text("void f(void) {}", own_board), require(f"{own_board}@qemu"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('core = "cortex-m0"', "lacks the key 'clock_hz'"),
        ('core = "cortex-m0"\nclock_hz = "16 MHz"', "clock_hz must be a positive number"),
        ('core = "cortex-m0"\nclock_hz = 1\nbaudrate = 9600', "unknown key 'baudrate'"),
        ("core = cortex-m0", "not valid TOML"),
    ],
)
def test_bad_board_file(own_board, text, message):
    (own_board / "board.toml").write_text(text)
    with pytest.raises(HarnessError, match=message):
        harness.build(own_board / "port.c", own_board)


def test_image_that_does_not_suit_the_target(require, compile_text):
    source = "void f(void) {}"
    with pytest.raises(HarnessError, match="does not include the agent"):
        harness.Board(compile_text(source), "virtual")
    with pytest.raises(HarnessError, match="only for AVR"):
        harness.Board(compile_text(source, "microbit"), "simavr", board="microbit")
    with pytest.raises(HarnessError, match="emulator cannot run"):
        harness.Emulator(compile_text(source, require("atmega128@simavr")))
    with pytest.raises(HarnessError, match="bare core"):
        compile_text(source, "cortex-m4@COM3")
