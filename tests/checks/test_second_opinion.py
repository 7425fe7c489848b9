"""On a board, the emulator sets the counters forward, and its word counts only where it stands for the board."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, Input, assert_agrees, assert_budget
from harness.errors import NoRoom

SOURCE = """
#include <stdint.h>
#define UART_STATUS (*(volatile uint32_t *)0x40011000)
uint32_t now, calls, windows, lines;
volatile int rounds;
int times_out(int8_t x) { uint32_t before = now; now += 1024; return now > before ? x : 0; }
int counts(int8_t x) { calls++; return x; }
int tidies_up(int8_t x) {
    if (++windows == 1000000) for (windows = rounds = 0; rounds < 500; rounds++) {}
    return x;
}
int logs(int8_t x) { if (++lines == 5000) { lines = 0; while (!(UART_STATUS & 0x80)) {} } return x; }
"""
BYTE = Input(np.int8)
ROWS = [5, -100, 7]


@pytest.fixture(scope="module", params=["stm32f4@virtual", "stm32f4@qemu"])
def board(request, compile_text, require):
    name, _, where = require(request.param).partition("@")
    with harness.Board(compile_text(SOURCE, request.param), where, board=name) as opened:
        yield opened


def same(x):
    return x


@pytest.mark.parametrize("stream", [False, True])
def test_counter_that_wraps_fails_on_a_board_and_the_message_says_where_it_ran(board, stream):
    with pytest.raises(CheckFailed, match=f"at prediction {2**22:,} ") as caught:
        assert_agrees(board.model("times_out", BYTE), same, inputs=ROWS, stream=stream)
    assert dict(caught.value.entries)["target"] == f"main.elf in the emulator, which gives the outputs of {board.name}"
    assert board.read("now") == 0


def test_state_that_the_board_has_no_room_to_restore_does_not_hide_a_counter(board, monkeypatch):
    model = board.model("times_out", BYTE, state=["calls"])
    run = model.rehearsal.run

    def run_if_it_fits(batch, conditions, stream):
        if conditions.restored:
            raise NoRoom
        return run(batch, conditions, stream=stream)

    monkeypatch.setattr(model.rehearsal, "run", run_if_it_fits)
    with pytest.raises(CheckFailed, match="through the variable now"):
        assert_agrees(model, same, inputs=ROWS)


def test_promises_of_a_reset_hold_on_a_board(board):
    assert assert_agrees(board.model("times_out", BYTE, state=["now"]), same, inputs=ROWS).inputs_tried == 3
    model = board.model("times_out", BYTE)
    assert assert_agrees(model, same, inputs=ROWS, stream=True, reset_every=1000).inputs_tried == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("function", ["counts", "logs"])
def test_harmless_counter_passes_even_if_it_leads_to_a_peripheral(board, function, stream):
    assert assert_agrees(board.model(function, BYTE), same, inputs=ROWS, stream=stream).inputs_tried == 3


def test_rare_work_is_held_to_the_budget(board):
    with pytest.raises(CheckFailed, match=r"(?s)the budget is 200.*at prediction 1,000,000 "):
        assert_budget(board.model("tidies_up", BYTE), inputs=ROWS, **{board.unit: 200})


def test_budget_that_only_the_emulator_breaks_is_not_held_against_the_board(board, monkeypatch):
    model = board.model("counts", BYTE)
    most = int(model.run(ROWS).counts.max())
    twin = board._twin.emulator
    monkeypatch.setattr(twin, "known_counts", lambda cycles, instructions: (cycles + 100, instructions + 100))
    assert assert_budget(model, inputs=ROWS, **{board.unit: most}).inputs_tried == 3


def test_emulator_that_gives_other_outputs_has_no_say(board):
    model = board.model("times_out", BYTE)
    model.run(ROWS)
    twin = board._twin
    twin.emulator.write("now", 2**32 - 1)  # so that it gives zeros where the board does not
    twin._last_state = twin.emulator.save_state()
    assert assert_agrees(model, same, inputs=ROWS).inputs_tried == 3
    twin._last_history = None
