"""The contract that every target keeps. `mcu-harness selftest` runs these tests on a board or a new port."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError, Input, Output
from harness.firmware.boards import TARGETS, Platform
from harness.target.capability import Capability
from harness.target.results import Results
from harness.target.target import Target


@pytest.fixture
def firmware(board: Platform) -> Path:
    return harness.build(TARGETS / "selftest" / "contract.c", board)


@pytest.fixture
def mcu_options() -> dict[str, Any]:
    return {"max_cycles": 50_000_000, "timeout": 1.5}


def first(results: Results) -> Any:
    """Return the first output of every row."""
    return results.outputs[0].tolist()


def test_scalars(mcu: Target) -> None:
    assert mcu.call("mac", -3, 2**40).value == 1 - 3 * 2**40
    assert mcu.call("negate", 100).value == -100
    assert mcu.call("six", -1, 60_000, -100_000, 200, -300, 7).value == -180_659
    assert mcu.call("blend", -1.5, 3, 0.25).value == -4.25


def test_arrays(mcu: Target) -> None:
    assert mcu.call("scale", [1, 0, -256], -2, Output(np.int16, 3)).outputs[0].tolist() == [-2, 0, 512]


def test_batch_equals_single_calls(mcu: Target) -> None:
    rows = np.random.default_rng(0).integers(-128, 128, (300, 4), np.int16)
    results = mcu.model("scale", Input(np.int16, 3), Input(np.int16), Output(np.int16, 3)).run(rows[:, :3], rows[:, 3])
    assert (results.outputs[0] == rows[:, :3] * rows[:, 3:]).all()
    call = mcu.call("scale", rows[-1, :3], rows[-1, 3], Output(np.int16, 3))
    assert (call.cycles or call.instructions or 0) == pytest.approx(results.counts[-1], rel=0.05)


def test_outputs_start_as_zeros(mcu: Target) -> None:
    assert first(mcu.model("maybe", Input(np.uint8), Output(np.uint8)).run([5, 7, 0])) == [5, 7, 0]


def test_counts_grow_evenly_past_any_wrap_of_a_16_bit_timer(mcu: Target) -> None:
    results = mcu.model("wait", Input(np.uint32)).run([8, 40_008, 80_008])
    if mcu.unit is None:  # a probe on a core that has no counter
        assert (results.cycles, results.instructions) == (None, None)
        return
    none, some, more = results.counts
    assert more - some == pytest.approx(some - none, rel=0.001)
    assert 40_000 < some - none < 400_000
    if isinstance(mcu, harness.Board):
        mcu.counter.prove_32_bits()


def test_own_overhead_is_removed(mcu: Target) -> None:
    assert mcu.model("negate", Input(np.int8)).run([1]).counts[0] in (range(2, 9) if mcu.unit else [0])


def test_stack(mcu: Target) -> None:
    assert 200 <= mcu.call("deep", 255).stack_bytes <= 240
    assert mcu.call("deep", 0).stack_bytes <= 16
    with pytest.raises(harness.CheckFailed) as caught:
        harness.assert_budget(mcu.model("deep", Input(np.uint8)), stack_bytes=100, inputs=[*range(20), 150, 1, 2])
    assert caught.value.input == 150


def test_calls_keep_state_until_a_reset(mcu: Target) -> None:
    assert [mcu.call("add", 1).value for _ in range(2)] == [101, 102]
    mcu.reset()
    assert mcu.call("add", 5).value == 105
    mcu.mark()
    mcu.call("add", 5)
    mcu.reset()
    assert mcu.call("add", 0).value == 105


def test_models_start_where_they_were_made_and_change_nothing(mcu: Target) -> None:
    mcu.call("add", 1)
    model = mcu.model("add", Input(np.int16), state=["total"])
    reader = mcu.model("get", Input(np.uint8))
    mcu.call("add", 1000)
    for _ in range(2):
        assert first(model.run([1, 2, 3])) == first(reader.run([1, 2, 3])) == [102, 103, 104]
        assert first(model.stream([1, 2, 3])) == [102, 104, 107]
    assert mcu.call("add", 0).value == 1101


def test_constant_array_is_state(mcu: Target) -> None:
    model = mcu.model("carry", [10], Input(np.int16))
    for _ in range(2):
        assert first(model.stream([1, 2])) == [11, 13]
        assert first(model.run([1, 2, 3])) == [11, 12, 13]


def test_state_that_was_not_listed_never_leaks(mcu: Target) -> None:
    assert first(mcu.model("use_scratch", Input(np.uint8), state=[]).run([1, 2])) == [1, 2]
    model = mcu.model("toggle", Input(np.uint8))
    assert first(model.run([0, 0, 0])) == [1, 1, 1]
    assert mcu.call("toggle", 0).value == 1
    with pytest.raises(HarnessError, match="did you mean 'total'"):
        mcu.model("add", Input(np.int16), state=["totl"])


@pytest.mark.parametrize(("index", "cause"), [(3, "overrun"), (-1, "underrun")])
def test_write_outside_a_buffer(mcu: Target, index: int, cause: str) -> None:
    with pytest.raises(Fault, match=cause):
        mcu.call("poke", Output(np.uint8, 3), index)
    assert mcu.call("poke", Output(np.uint8, 3), 2).outputs[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("function", ["crash", "hang"])
def test_fault_names_its_row_and_resets(mcu: Target, function: str) -> None:
    mcu.call("add", 1)
    with pytest.raises(Fault) as caught:
        mcu.model(function, Input(np.uint8)).run([0, 0, 1, 0])
    assert (caught.value.function, caught.value.row) == (function, 2)
    assert mcu.call("add", 0).value == 100


def test_check_that_the_target_cannot_do_raises(mcu: Target) -> None:
    model = mcu.model("negate", Input(np.int8))
    if Capability.CYCLES in mcu.has:
        assert harness.assert_budget(model, cycles=8, inputs=[1]).max_cycles <= 8
    else:
        with pytest.raises(HarnessError, match=r"counts instructions|only instructions are counted|stands still"):
            harness.assert_budget(model, cycles=8, inputs=[1])
