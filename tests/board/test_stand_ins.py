"""Stand-ins: what each says of its counts, the cross-check against the emulator, faults, and unsuitable images."""

import numpy as np
import pytest
from folders import ROOT, SOURCES

import harness
from harness import CheckFailed, Fault, HarnessError, Input, Output
from harness.firmware.boards import TARGETS

SPRAYER = ROOT / "fixtures" / "sprayer"


@pytest.mark.parametrize(("target", "unit"), [("stm32f4@virtual", "cycles"), ("microbit@qemu", "instructions")])
def test_cross_check_replays_the_emulators_worst_input(require, stand_in, target, unit):
    elf = harness.build(SPRAYER / "firmware" / "float_table.c", require(target))
    with harness.Emulator(elf) as emulator, stand_in(elf, target) as board:
        models = [mcu.model("predict", Input(np.uint8, 3), Output(np.float32, 2)) for mcu in (emulator, board)]
        slowest = harness.find_slowest(models[0], examples=2000, seed=1).slowest_input
        for options in ({"inputs": [slowest]}, {"examples": 300, "seed": 1}):
            seen = harness.cross_check(*models, **options)
            assert (seen.unit, seen.worst_error) == (unit, 0)
        with pytest.raises(HarnessError, match=r"all 16,777,216 inputs would take at least 6:0"):
            harness.assert_budget(models[1], stack_bytes=999, inputs="all")


def test_cross_check_sees_other_outputs_and_other_cycles(stand_in, compile_text):
    source = "int f(unsigned char x) { return x * x < LIMIT; }"
    elves = [compile_text(source, "microbit", flags=[f"-DLIMIT={limit}"]) for limit in (100, 101)]
    slow = harness.Emulator(elves[0], core="cortex-m0.small-multiply").model("f", Input(np.uint8))
    with stand_in(elves[1], "microbit@virtual") as board:
        model = board.model("f", Input(np.uint8))
        assert harness.cross_check(slow, model, inputs=[1]).worst_error == pytest.approx(31 / model.run([1]).cycles[0])
        with pytest.raises(CheckFailed, match="other outputs") as caught:
            harness.cross_check(slow, model)
    assert caught.value.input == 10


@pytest.mark.parametrize("target", ["microbit@virtual", "microbit@qemu"])
def test_faults_on_a_board(require, stand_in, compiler, target):
    source = SOURCES / "faults.c"
    line = next(n for n, text in enumerate(source.read_text().splitlines(), 1) if "/* trap */" in text)
    with stand_in(harness.build(source, require(target), compiler=compiler), target, timeout=1) as board:
        with pytest.raises(Fault, match=rf"core faulted\n  in trap \(faults.c:{line}"):
            board.call("trap", 1)
        with pytest.raises(Fault, match=r"stack|lock-up"):
            board.call("recurse", 1)
        assert board.call("count").value == 1


def test_input_larger_than_a_frame_and_than_the_workspace(stand_in, compile_text):
    source = "int last(const unsigned char *x, int n, double a, long long b, float c) { return x[n - 1] + a + b + c; }"
    with stand_in(compile_text(source, "stm32f4"), "stm32f4@virtual") as board:
        rows = np.random.default_rng(0).integers(0, 256, (2, 20_000), np.uint8)
        model = board.model("last", Input(np.uint8, 20_000), 20_000, 1, 2, Input(np.float32))
        assert (model.run(rows, [4, 8]).outputs[0] == rows[:, -1] + np.array([7, 11])).all()
        with pytest.raises(HarnessError, match="raise buffer_bytes"):
            board.call("last", bytes(40_000), 1, 0, 0, 0)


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


@pytest.mark.parametrize(
    ("target", "cycle_source", "unit"),
    [
        ("microbit@virtual", "modelled for cortex-m0 at zero wait states, on a virtual board", "cycles"),
        (
            "riscv-virt@virtual",
            "unknown, as rv32imac has no cycle model and only instructions are counted, on a virtual board",
            "instructions",
        ),
        ("microbit@qemu", "unknown, as QEMU counts instructions", "instructions"),
        ("atmega128@simavr", "counted by simavr for atmega128", "cycles"),
    ],
)
def test_stand_in_says_where_its_counts_come_from(require, stand_in, compile_text, target, cycle_source, unit):
    with stand_in(compile_text("void f(void) {}", require(target)), target) as board:
        assert board.cycle_source == cycle_source
        assert board.unit == unit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('core = "cortex-m0"', "lacks the key 'clock_hz'"),
        ('core = "cortex-m0"\nclock_hz = "16 MHz"', "clock_hz must be a positive number"),
        ('core = "cortex-m0"\nclock_hz = 1\nbaudrate = 9600', "unknown key 'baudrate'"),
        ("core = cortex-m0", "not valid TOML"),
    ],
)
def test_bad_board_file(tmp_path, text, message):
    (tmp_path / "board.toml").write_text(text)
    with pytest.raises(HarnessError, match=message):
        harness.build(TARGETS / "microbit" / "port.c", tmp_path)
