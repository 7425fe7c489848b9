"""The gate on searches and strategies: a worse release fails, and a luckier search of a sound one passes."""

import shutil

import numpy as np
import pytest
from hypothesis import strategies as st
from knobs import SEARCHED, SEARCHED_DEFAULTS, agrees, searches

import harness
from harness import Input
from harness.gate import history


def test_luckier_search_of_a_sound_image_passes(searched):
    assert searched.gate("cycles=0")
    assert searched.gate("cycles=0", stamp=1), searched.text
    assert searched.gate("cycles=1 flash=16", turns=18, arena=8), searched.text
    assert not any("new input" in line for line in searched.text.splitlines())


@pytest.mark.parametrize(("change", "what"), [({"rare_error": 1 << 20}, "error"), ({"rare_turns": 70}, "cycles")])
def test_regression_that_only_the_search_finds_fails_in_a_faster_image(searched, change, what):
    searched.test = searches(20000)
    assert not searched.gate(turns=18, **change)
    assert searched.worse() == [f"worst {what}, on a new input"]


def test_luck_that_cannot_be_decided_fails(searched, monkeypatch):
    (elf,) = searched.path.parent.glob("baseline.json.images/*.elf")
    with monkeypatch.context() as patch:
        patch.setattr(history, "_MOST_BYTES", 1000)
        assert not searched.gate(stamp=1)
        assert "too many to keep" in searched.text
    for other in ({"half_error": 1}, {"turns": 21}):
        shutil.copy(searched.image(**other), elf)
        assert not searched.gate(stamp=1)
        assert "does not repeat what the baseline recorded" in searched.text
    elf.unlink()
    assert searched.gate()
    assert not searched.gate(stamp=1)
    assert searched.worse()[0].startswith("undecided: the search found a worst error")
    assert str(elf) in searched.text


def test_unlucky_search_is_no_improvement(searched):
    searched.save().test = searches(3)
    assert searched.move("ram=8 cycles=1", arena=8)
    assert not searched.lines("better")
    shutil.rmtree(searched.path.with_name("baseline.json.images"))
    searched.test = searches(3000)
    assert searched.gate(stamp=1)


def test_luck_in_a_function_that_works_in_place(releases):
    source = 'const char stamp[] = "%(stamp)d"; void mix(uint32_t *x) { *x = *x * 2654435761u >> 12; }'

    def test(examples):
        return lambda mcu: harness.assert_agrees(
            mcu.model("mix", Input(np.uint32, 1)), lambda x: x * 0.0, atol=1e9, examples=examples
        )

    project = releases(test(20), source, {"stamp": 0})
    project.test = test(3000)
    assert project.gate(stamp=1), project.text


def test_search_is_judged_on_its_fixed_set_and_its_recorded_worst(searched):
    searched.save().test = searches(3)
    assert not searched.gate(half_error=1)
    assert "mean error" in searched.worse()
    searched.test = searches(20000)
    searched.save(rare_error=1 << 20).test = searches(3)
    assert not searched.gate(rare_error=1 << 21)
    assert searched.worse() == ["worst error on the recorded inputs"]
    searched.test = searches(3, max_value=1000)
    assert not searched.gate()
    assert "its input range was [0, 4294967295], and is [0, 1000]" in searched.text


def test_search_that_once_swept_is_compared_on_every_input(releases):
    project = releases(agrees(None))
    project.test = agrees(None, examples=5)
    assert project.gate(stamp=1)
    assert not project.gate(low_turns=10)
    assert project.worse() == ["mean cycles"]
    project.save().test = agrees(None)
    assert project.gate(stamp=1)


def test_strategy_is_judged_on_what_it_once_drew(releases):
    project = releases(agrees(st.integers(0, 200), examples=30))
    assert project.gate(seed=7, all_turns=90)
    assert not project.gate(seed=7, low_turns=-50, all_turns=100, low_error=1)
    assert "mean error on the recorded inputs" in project.worse()


def test_searched_stream(releases):
    project = releases(searches(200, stream=True), SEARCHED, SEARCHED_DEFAULTS)
    project.test = searches(2000, stream=True)
    assert project.gate(seed=3, turns=19), project.text
    assert not project.gate(half_error=100)


def test_only_the_images_in_use_are_kept(searched):
    folder = searched.path.with_name("baseline.json.images")
    (folder / "mine.elf").touch()
    searched.save(stamp=1)
    assert sorted(file.read_bytes() for file in folder.iterdir()) == [b"", searched.image(stamp=1).read_bytes()]


def refused_call(mcu):
    with pytest.raises(harness.HarnessError):
        mcu.call("absent")


def faulting_call(mcu):
    mcu.write("turns", 21)  # which the fault undoes, as it resets the target
    with pytest.raises(harness.Fault):
        mcu.call("set", 0x7000_0000, np.array([1], np.int32))


@pytest.mark.parametrize("mishap", [refused_call, faulting_call])
def test_step_that_raised_is_not_repeated_on_the_old_image(searched, mishap):
    searched.test = lambda mcu: (mishap(mcu), searches(3000)(mcu))
    assert searched.gate(stamp=1), searched.text
