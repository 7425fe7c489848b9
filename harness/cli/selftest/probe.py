"""What `mcu-harness selftest --firmware` asks of a release behind a probe. It calls none of the release's functions."""

import pytest

from harness import Board
from harness.board.session import Crashed
from harness.cli.selftest.own_firmware import (
    mcu_options,
    test_any_counter_has_32_bits,
    test_every_byte_passes_both_ways,
)

__all__ = ["mcu_options", "test_any_counter_has_32_bits", "test_every_byte_passes_both_ways"]  # for pytest to find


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
