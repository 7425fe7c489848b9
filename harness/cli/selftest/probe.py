"""What `mcu-harness selftest --firmware` asks of a release behind a probe. It calls none of the release's functions."""

import json
import os
from typing import Any

import pytest

from harness import Board
from harness.board.session import Crashed


@pytest.fixture
def mcu_options() -> dict[str, Any]:
    return {"timeout": 1.5, **json.loads(os.environ.get("MCU_HARNESS_SELFTEST_OPTIONS", "{}"))}


def test_counter_has_32_bits_if_there_is_one(mcu: Board) -> None:
    mcu.counter.prove_32_bits()  # connecting has proved the flash and the counter's rate


def test_every_byte_passes_both_ways(mcu: Board) -> None:
    address = mcu.session.space.end - 256
    assert mcu.session.run([(address, bytes(range(256)))], 0, (address, 256)).data == bytes(range(256))


def test_fault_is_caught(mcu: Board) -> None:
    with pytest.raises(Crashed) as caught:
        mcu.session.call(mcu.session.agent.spin, 0)  # with no passes, it faults
    mcu.session.restart()
    assert not caught.value.hung, "the core did not halt in its fault handler; check that breakpoints work in flash"


def test_board_comes_back_after_a_hang(mcu: Board) -> None:
    with pytest.raises(Crashed) as caught:
        mcu.session.call(mcu.session.agent.spin, 2**31 - 1)
    mcu.session.restart()
    assert caught.value.hung, "the chip was reset during a long call; have the server freeze its watchdog"
