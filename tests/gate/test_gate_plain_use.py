"""The gate on a test's own calls, reads and runs, whose outputs no reference scores."""

import numpy as np
import pytest

from harness import Input, Output

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "test",
    [
        lambda mcu: [mcu.call("predict", x) for x in (1, 255)],
        lambda mcu: mcu.model("predict", Input(np.uint8)).run([1, 255]),
        lambda mcu: mcu.model("predict", Input(np.uint8)).stream([1, 255]),
    ],
    ids=["call", "run", "stream"],
)
def test_plain_use_is_gated_and_its_outputs_may_not_change(releases, test):
    project = releases(test)
    assert project.gate(all_turns=50)
    assert not project.gate(top_turns=2000)
    assert project.worse() == ["worst cycles", "mean cycles"]
    assert not project.gate(depth=64, arena=40)
    assert project.worse() == ["worst stack", "RAM"]
    assert not project.gate(top_error=0)
    assert "outputs changed on 1 of 2 recorded inputs" in project.text or "stream" in project.text
    assert "no reference says" in project.text
    assert project.gate("outputs=any", top_error=0)


def test_recorded_outputs_only_explain(releases):
    project = releases(lambda mcu: mcu.model("predict", Input(np.uint8)).run([1]))
    project.edit(lambda entry: entry["cases"][0].update(outputs=["77"]))  # as a stub that reads a sensor would
    assert project.gate(stamp=1)


def test_many_calls_all_count(releases):
    project = releases(lambda mcu: [mcu.call("predict", 255 * (n == 20)) for n in range(4100)], all_turns=0)
    assert not project.gate(top_turns=2000, top_error=0)
    assert project.worse()[0].startswith("outputs changed on some of 4,100 inputs")
    assert "worst cycles" in project.worse()


def test_what_a_test_reads_is_gated(releases):
    project = releases(lambda mcu: (mcu.read("bias"), mcu.read("arena", 4, np.uint8)))
    assert project.gate(all_turns=1)
    assert not project.gate(bias=1)


def test_plain_use_of_other_data_fails_unless_the_image_is_the_same(releases):
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.test = lambda mcu: mcu.call("predict", 2)
    assert project.gate()
    assert "seed the test's data" in project.text
    assert not project.gate(stamp=1)


def test_plain_use_of_the_same_image(releases):
    project = releases(lambda mcu: mcu.model("predict", Input(np.uint8)).run([1]))
    project.test = lambda mcu: (mcu.write("low_error", 1), mcu.model("predict", Input(np.uint8)).run([1]))
    assert project.gate()  # the test changed, and the release did not
    project.test = lambda mcu: mcu.model("predict", Input(np.uint8, scale=2)).run([1])
    assert not project.gate()


@pytest.mark.parametrize("kind", [bytes, np.uint8, lambda pair: [np.uint8(x) for x in pair]])
def test_arguments_of_every_kind_tell_data_apart(releases, kind):
    def test(pair):
        return lambda mcu: mcu.call("classify", kind(pair), Output(np.int32, 2))

    project = releases(test([1, 3]))
    assert project.gate(stamp=1)
    project.test = test([2, 4])
    assert not project.gate(stamp=1)
    assert "it ran on other data" in project.text


def test_addresses_may_move(releases):
    def test(mcu):
        where = mcu.call("locate", 1, Output(np.int32, 1)).value
        mcu.call("use", where, Output(dict))
        mcu.call("use", out=Output(dict), where=where)
        assert mcu.read("last") == mcu.read("pair")["where"] == where
        mcu.read("&arena")
        mcu.read("pairs")
        mcu.model("locate", Input(np.uint8), Output(np.int32, 1)).run([1])

    project = releases(test, shift=4)
    assert project.gate("outputs=identical cycles=50%", shift=8, padding=4), project.text
    assert not project.gate(bias=1)


def test_each_model_of_one_name(releases):
    project = releases(lambda mcu: [mcu.model("by_mode", Input(np.uint8), mode).run([1]) for mode in (1, 0)])
    assert not project.gate(low_turns=5)
    assert {finding.key.check for finding in project.findings} == {"run #2"}
