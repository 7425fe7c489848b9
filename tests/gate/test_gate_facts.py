"""Entries that were measured under other conditions cannot be compared. The gate then fails, and says why."""

from dataclasses import replace

import numpy as np
import pytest
from knobs import ROWS, agrees

import harness
from harness import Input, Output, timing
from harness.firmware.boards import platform_named
from harness.gate.addresses import may_be_address

FLASH_AT_ZERO = "SECTIONS { .text 0 : { KEEP(*(.text*)) } }"


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        (agrees(ROWS[::-1]), "it ran on other data"),
        (agrees(ROWS[1:]), "it had 256 rows of data, and has 255"),
        (agrees(np.r_[ROWS, ROWS[:1]]), "it had 256 rows of data, and has 257"),
        (agrees(spec=Input(np.uint8, scale=2)), "its input scale was 1, and is 2"),
        (agrees(spec=Input(np.uint8, zero_point=3)), "its input zero point was 0, and is 3"),
        (agrees(output=Output(np.int32, scale=0.5)), "its output scale was 1, and is 0.5"),
        (agrees(output=Output(np.int32, zero_point=1)), "its output zero point was 0, and is 1"),
        (agrees(atol=2000), "its tolerance atol was 1000, and is 2000"),
        (agrees(rtol=0.5), "its tolerance rtol was none, and is 0.5"),
        (agrees(None), "its source of rows was 'given', and is 'search'"),
        (lambda mcu: (mcu.stub("two"), agrees()(mcu)), "its set of stubs and register rules was none"),
    ],
)
def test_what_cannot_be_compared_fails_and_says_why(releases, test, reason):
    project = releases(agrees())
    project.test = test
    assert not project.gate()
    assert f"not comparable: {reason}" in project.text
    assert "--mcu-save-baseline" in project.text
    assert project.save().gate()


def test_core_and_flash_are_facts_but_their_wording_is_not(releases):
    project = releases(agrees(), options={"core": "cortex-m4"})
    project.edit(lambda entry: entry.update(cycle_source="in other words"))
    assert project.gate()
    project.options = {"core": "cortex-m3"}
    assert not project.gate()
    assert "its core was 'cortex-m4', and is 'cortex-m3'" in project.text
    board = platform_named("stm32f4")
    project.options = {
        "core": replace(board, folder=replace(board.folder, flash=replace(board.folder.flash, wait_states=5)))
    }
    assert not project.gate()
    assert "its flash wait states was none, and is 5" in project.text


def test_new_cycle_model_of_one_core(releases, monkeypatch):
    project = releases(agrees())
    version_of = timing.version_of
    monkeypatch.setattr(timing, "version_of", lambda core: version_of(core) + (core.name == "cortex-m4"))
    assert project.gate(stamp=1)
    monkeypatch.setattr(timing, "version_of", lambda core: version_of(core) + 1)
    assert project.gate()  # the same image cannot have got worse
    assert "on the old image with --mcu-save-baseline" in project.lines("note")[0]
    assert not project.gate(all_turns=200, arena=40)
    assert [what[:24] for what in project.worse()] == ["cycles were not compared", "RAM"]
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"worst cycles": {"": 1}}))
    assert project.move()  # which must not keep the best of two cycle models
    assert project.gate(stamp=1)


@pytest.mark.parametrize("size", [2, 100, 2000], ids=["as numbers", "in base 64", "hashed"])
def test_bounds_for_each_element_are_facts(releases, size):
    def test(last_bound):
        bounds = np.r_[np.full(size - 1, 200), last_bound]
        return lambda mcu: harness.assert_budget(
            mcu.model("first", Input(np.uint8, size, max_value=bounds)), cycles=99, examples=5
        )

    project = releases(test(9), "uint8_t first(const uint8_t *x) { return *x; }", {})
    assert project.gate(), project.text
    project.test = test(8)
    assert not project.gate()
    assert "its input range was" in project.text


def with_mode(mode_on):
    def test(mcu):
        harness.assert_agrees(mcu.model("by_mode", Input(np.uint8), mode_on(mcu)), lambda x: x, inputs=ROWS)

    return test


def test_a_constant_that_asks_for_less_work_does_not_hide_a_slower_release(releases):
    project = releases(with_mode(lambda mcu: 1))
    project.test = with_mode(lambda mcu: 0)
    assert not project.gate(top_turns=5000)
    assert "its constant mode was 1, and is 0" in project.text
    project.edit(lambda entry: entry["facts"].pop("constant mode"))
    assert project.gate(stamp=1)


def test_a_small_constant_is_no_address_where_flash_starts_at_zero(compile_text):
    image = harness.Emulator(compile_text("int same(int x) { return x; }", script=FLASH_AT_ZERO)).image
    assert not may_be_address(image, np.int32(4))


def test_a_constant_that_holds_an_address_may_move(releases):
    project = releases(with_mode(lambda mcu: mcu.call("locate", 0, Output(np.int32)).value))
    project.test = with_mode(lambda mcu: mcu.call("locate", 0, Output(np.int32)).value + 4)
    assert project.gate(stamp=1), project.text


def test_stubs_under_plain_calls_are_facts(releases):
    project = releases(lambda mcu: mcu.call("predict", 1))
    assert project.gate(stamp=1)
    project.test = lambda mcu: (mcu.stub("predict", 1), mcu.call("predict", 1))
    assert not project.gate(all_turns=1000)
    assert "its set of stubs and register rules was none" in project.text
    assert project.save().gate(stamp=1)
    project.edit(lambda entry: entry["facts"].pop("set of stubs and register rules"))
    assert project.gate(stamp=1)  # a baseline without this fact is still compared
