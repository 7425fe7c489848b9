"""Rows on a board start from the same state, whatever the firmware changes."""

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import CheckFailed, HarnessError, Input
from harness.board.spans import Span, merged, without
from harness.board.state import BoardRam, Changes, Experiment, RamPart

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "on_a_board.c"
HEAP = """
#include <stdint.h>
#include <stdlib.h>
static int16_t *last;
void setup(void) { last = malloc(sizeof *last); *last = 1; }
int16_t delta(int16_t x) { int16_t d = x - *last; *last = x; return d; }
"""


@pytest.fixture(scope="module")
def opened():
    with harness.Board(harness.build(SOURCE, "stm32f4"), "virtual", board="stm32f4") as board:
        yield board


@pytest.fixture
def mcu(opened):
    opened.reset()
    return opened


def first(results):
    return results.outputs[0].tolist()


@pytest.fixture
def with_interrupts(require):
    with harness.Board(harness.build(SOURCE, require("stm32f4@qemu")), "qemu", board="stm32f4") as board:
        yield board


def test_sound_firmware_passes_while_a_tick_runs_and_the_tick_is_left_alone(with_interrupts):
    mcu = with_interrupts
    mcu.call("start_ticking")
    harness.assert_agrees(mcu.model("triple", Input(np.uint8, max_value=15)), lambda x: 3.0 * x)
    model = mcu.model("leaky", Input(np.int16))
    assert first(model.run([5] * 40)) == [5] * 40
    before = mcu.read("ticks")
    assert first(model.run([5] * 40)) == [5] * 40
    assert mcu.read("ticks") > before > 0
    assert mcu.read("sum") == mcu.read("predictions") == 0
    assert not mcu._predictions.last_job.order.upkeep.carried


@pytest.mark.parametrize("state", [None, [], ["predictions"]], ids=str)
def test_naming_some_state_does_not_let_the_rest_leak(mcu, state):
    assert first(mcu.model("wrong_at_first", Input(np.int16), state=state).run([1, 200, 200])) == [1, 0, 0]


def test_empty_state_is_a_claim_that_a_check_verifies(mcu):
    with pytest.raises(CheckFailed, match="left in the variable sum"):
        harness.assert_agrees(mcu.model("leaky", Input(np.int16), state=[]), lambda x: 1.0 * x, inputs=[1, 2, 3])
    harness.assert_agrees(mcu.model("leaky", Input(np.int16), state=["sum"]), lambda x: 1.0 * x, inputs=[1, 2, 3])


def test_arena_too_large_to_copy(mcu):
    assert first(mcu.model("in_arena", Input(np.uint8), 1).run([7, 8, 9])) == [0, 0, 0]  # zeros need no copy
    mcu.call("dirty")
    assert first(mcu.model("in_arena", Input(np.uint8), 0).run([7, 8, 9])) == [7, 8, 9]
    assert mcu.read("arena[5]") == 1
    with pytest.raises(HarnessError, match="depends on what earlier rows left in arena"):
        mcu.model("in_arena", Input(np.uint8), 1, state=[]).run([7, 8, 9])


@pytest.mark.parametrize("target", ["atmega328p@simavr", "stm32f4@qemu"])
def test_heap_is_put_back(require, compile_text, gcc, target):
    name, _, where = require(target).partition("@")
    options = {"compiler": gcc, "flags": ["--specs=nano.specs", "--specs=nosys.specs", "-Wl,--defsym=end=mcu_bss_end"]}
    elf = compile_text(HEAP, name, **options if where == "qemu" else {})
    with harness.Board(elf, where, board=name, paint_bytes=200) as mcu:
        mcu.call("setup")
        mcu.mark()
        assert first(mcu.model("delta", Input(np.int16)).run([100, 100])) == [99, 99]
        mcu.reset()
        assert mcu.call("delta", 5).value == 4


def test_heap_of_the_firmwares_own_making_is_carried(compile_text):
    elf = compile_text(HEAP.replace("#include <stdlib.h>", "#define malloc(n) (int16_t *)0x20010000"), "stm32f4")
    with harness.Board(elf, "virtual", board="stm32f4", paint_bytes=200) as mcu:
        mcu.call("setup")
        mcu.mark()
        with pytest.raises(HarnessError, match="left in the heap"):
            mcu.model("delta", Input(np.int16)).run([100, 100])
        mcu.model("delta", Input(np.int16)).run([1, 1])
        mcu.reset()
        assert mcu.call("delta", 5).value == 4


class Chip(BoardRam):
    """Memory that can only be read, as through a debug probe. Its slow timer fires once, soon after each restart."""

    def __init__(self):
        self.restart()

    def read(self, address, size):
        return bytes(self.ram[address : address + size])

    def restart(self):
        self.ram = bytearray([0] * 8 + [5] * 8)
        self.has_fired = False

    def idle(self):
        self.ram[0] += not self.has_fired
        self.has_fired = True

    def predict(self):
        self.idle()
        self.ram[4] = self.ram[8] = 1


def test_slow_timer_that_fires_during_the_prediction_is_not_taken_for_the_models():
    chip = Chip()
    changes = Changes([RamPart(name, Span(4 * n, 4)) for n, name in enumerate(["timer", "flag", "gain", "rest"])], 100)
    chip.predict()
    changes.learn(chip, Experiment(chip.restart, chip.predict, chip.idle), [], [])
    best, *_, last = changes.choices([], [])
    assert best == (((8, 4),), ((4, 4),), ((4, 12),), ())
    assert last == ((), (), (), ("flag", "gain"))


def test_span_arithmetic():
    rng = np.random.default_rng(0)

    def covered(spans):
        return {address for start, size in spans for address in range(start, start + size)}

    for _ in range(200):
        spans, holes = ([Span(*pair) for pair in rng.integers(0, [60, 12], (4, 2)).tolist()] for _ in range(2))
        assert covered(merged(spans)) == covered(spans)
        assert covered(without(spans, holes)) == covered(spans) - covered(holes)
