"""The options and the tests that suit a user's own firmware, whether on a serial line or behind a probe."""

import json
import os
from typing import Any

import pytest

from harness import Board
from harness.board.spans import Span


@pytest.fixture
def mcu_options() -> dict[str, Any]:
    """The command passes its options to the pytest process in the environment."""
    return {"timeout": 1.5, **json.loads(os.environ.get("MCU_HARNESS_SELFTEST_OPTIONS", "{}"))}


def test_any_counter_has_32_bits(mcu: Board) -> None:
    mcu.counter.prove_32_bits()  # connecting has proved the flash and the counter's rate


def test_every_byte_passes_both_ways(mcu: Board) -> None:
    data = bytes(range(256))
    place = Span(mcu.session.workspace.end - len(data), len(data))
    assert mcu.session.run([(place.address, data)], 0, place).data == data
