"""What `mcu-harness selftest --firmware` asks of a user's own image. It needs nothing there but the agent."""

import numpy as np
import pytest

from harness import Board, Fault, HarnessError, Input
from harness.board.counter import LEAST_RATE_OF_DUAL_ISSUE, PASS_CYCLES
from harness.cli.selftest.own_firmware import (
    mcu_options,
    test_any_counter_has_32_bits,
    test_every_byte_passes_both_ways,
)

__all__ = ["mcu_options", "test_any_counter_has_32_bits", "test_every_byte_passes_both_ways"]  # for pytest to find

_SPIN = "mcu_agent_spin"  # takes a number of passes, and faults if that is 0


def test_image_describes_its_functions(mcu: Board) -> None:
    signature = mcu.image.function(_SPIN).signature
    if not (signature and signature.parameters):
        raise HarnessError(
            f"{mcu.firmware} has no DWARF, so the types of its functions are unknown; compile and link with -gdwarf-4. "
            "A plain -g gives stabs with Debian's avr-gcc"
        )


def test_rows_are_counted_while_the_firmwares_interrupts_run(mcu: Board) -> None:
    passes = np.tile([1, 100, 3000], 8)
    least = mcu.model(_SPIN, Input(np.uint32)).run(passes).counts.reshape(-1, 3).min(axis=0)
    assert (least >= LEAST_RATE_OF_DUAL_ISSUE * PASS_CYCLES * passes[:3]).all()
    assert least[0] < 500, "even a short call is always interrupted, so counts would mean little"


def test_firmware_restarts(mcu: Board) -> None:
    for _ in range(3):
        mcu.call(_SPIN, 1)
        mcu.reset()


def test_fault_handler_reports_the_place(mcu: Board) -> None:
    if not mcu.image.traits.has_faults:
        return
    with pytest.raises(Fault) as caught:
        mcu.call(_SPIN, 0)
    assert (caught.value.cause, caught.value.function) == ("the core faulted", _SPIN), (
        "a fault did not reach the agent; have the fault handler call mcu_agent_fault, as the port's template does"
    )
    mcu.call(_SPIN, 1)


def test_board_comes_back_after_a_hang(mcu: Board) -> None:
    with pytest.raises(Fault, match="hang"):
        mcu.call(_SPIN, 2**31 - 1)
    mcu.call(_SPIN, 1)
