"""A virtual board behind a line that misbehaves."""

import threading

import numpy as np
import pytest
from relay import Relay

import harness
from harness import Fault, HarnessError, Input, Output
from harness.firmware.boards import TARGETS


@pytest.fixture(scope="module")
def elf():
    return harness.build(TARGETS / "selftest" / "contract.c", "microbit")


@pytest.mark.parametrize("line", [{"damage": 1e-3}, {"burst": 64}, {"noise": b"\xff\0boot\xc3" * 9}], ids=str)
def test_results_are_right(elf, line):
    rows = np.random.default_rng(0).integers(-99, 99, (1000, 3), np.int16)
    with Relay(elf, **line) as relay, harness.Board(elf, relay.url) as board:
        results = board.model("scale", Input(np.int16, 3), 3, Output(np.int16, 3)).run(rows)
        assert (results.outputs[0] == 3 * rows).all()
        assert len(set(results.cycles)) == 1
        assert board.model("add", Input(np.int16)).stream([1] * 500).outputs[0].tolist() == list(range(101, 601))
    assert relay.faults > 10 or "damage" not in line


def test_call_whose_reply_is_lost_is_not_made_again(elf):
    with Relay(elf) as relay, harness.Board(elf, relay.url) as board:
        assert board.call("add", 1).value == 101
        lost = []
        relay.mute = lambda data: not lost and not lost.append(data)
        assert board.call("add", 1).value == 102
        assert lost


def test_watching_the_state_costs_no_traffic_per_prediction(elf):
    with Relay(elf) as relay, harness.Board(elf, relay.url) as board:
        model = board.model("add", Input(np.int16))
        model.run([1])
        before = relay.bytes_to_board + relay.bytes_to_host
        assert set(model.run([1] * 1000).outputs[0]) == {101}
        # A row is 4 bytes of input, 4 of ticks and 4 of result. The rest is framing, and the pings of a slow host.
        assert relay.bytes_to_board + relay.bytes_to_host - before == pytest.approx(12_500, abs=500)


def test_reset_in_mid_call_is_named_and_the_next_call_is_right(elf):
    with Relay(elf) as relay, harness.Board(elf, relay.url, timeout=30) as board:
        board.call("hang", 0)
        reset = threading.Timer(0.3, relay.reset_board)
        reset.start()
        with pytest.raises(Fault, match="board reset during the call"):
            board.call("hang", 1)
        reset.join()
        assert board.call("add", 0).value == 100


def test_hung_board_with_no_way_to_reset_it(elf, monkeypatch):
    with Relay(elf) as relay, harness.Board(elf, relay.url, timeout=0.6) as board:
        monkeypatch.setattr("harness.board.serial_session._START_SECONDS", 0.2)
        with pytest.raises(Fault, match="hang"):
            board.call("hang", 1)
        with pytest.raises(HarnessError, match="give it a reset command"):
            board.call("add", 0)


def test_unplugged_board_is_no_fault_of_the_firmware(elf):
    with Relay(elf) as relay:
        board = harness.Board(elf, relay.url)
    with board, pytest.raises(HarnessError, match="plugged in") as caught:
        board.call("add", 0)
    assert not isinstance(caught.value, Fault)


def test_image_that_differs_in_one_constant_is_refused(compile_text):
    old, new = (compile_text(f"int weight = {n}; int f(void) {{ return weight; }}", "microbit") for n in (1, 2))
    with Relay(old) as relay:
        with pytest.raises(HarnessError, match=r"is not .*main\.elf; flash that"):
            harness.Board(new, relay.url)
        with harness.Board(old, relay.url) as board:
            assert board.call("f").value == 1


def test_new_connection_does_not_inherit_state(elf):
    with Relay(elf) as relay:
        for _ in range(2):
            with harness.Board(elf, relay.url) as board:
                assert board.call("add", 1).value == 101


def test_image_that_is_replaced_between_tests_is_refused(compile_text):
    old, new = (compile_text(f"int weight = {n}; int f(void) {{ return weight; }}", "microbit") for n in (1, 2))
    with Relay(old) as relay, harness.Board(old, relay.url) as board:
        assert board.call("f").value == 1
        relay.flash_board(new)
        relay.reset_board()
        board.reset()
        with pytest.raises(HarnessError, match="flash that"):
            board.call("f")


def test_reset_in_a_batch_fails_though_no_row_repeats_it(elf):
    with Relay(elf) as relay, harness.Board(elf, relay.url, timeout=30) as board:
        model = board.model("get", Input(np.uint8))
        frames = []
        model.run([0])
        send = board._frames.run

        def reset_before_the_second_frame(job, rows):
            frames.append(len(rows))
            if len(frames) == 2:
                relay.reset_board()
            return send(job, rows)

        board._frames.run = reset_before_the_second_frame
        with pytest.raises(Fault, match="board reset during the call"):
            model.run([0, 1, 2, 3])
        assert frames == [1, 3, 1, 1, 1]
