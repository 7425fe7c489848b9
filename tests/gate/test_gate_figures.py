"""How each figure is compared, on real builds: a release that breaks only one rule fails, and a sound one passes."""

import contextlib

import numpy as np
import pytest
from hypothesis import strategies as st
from knobs import PAIRS, ROWS, agrees, scores
from msgspec import structs

import harness
from harness import Input, Output
from harness.gate import metrics, storage
from harness.gate.judgement import judge
from harness.target.device import Costs, Device
from harness.target.model import Model
from harness.target.results import Results


def decides(mcu):
    model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
    harness.assert_agrees(model, scores, decision=lambda y: y.argmax(1), max_changed=1000, inputs=PAIRS)


@pytest.mark.parametrize(
    ("change", "worse"),
    [
        ({"top_error": 51, "low_error": 0}, ["worst error"]),
        ({"top_error": 20, "low_error": 5}, ["mean error"]),
        ({"low_error": 0, "odd_error": 7}, ["rms error"]),
        ({"top_turns": 1020}, ["worst cycles"]),
        ({"low_turns": 10}, ["mean cycles"]),
        ({"depth": 32}, ["worst stack"]),
        ({"padding": 100}, ["flash"]),
        ({"arena": 40}, ["RAM"]),
    ],
)
def test_each_metric_fails_alone(releases, change, worse):
    project = releases(agrees(), low_error=4, top_error=50 if "mean error" not in worse else 60)
    assert not project.gate(**change)
    assert project.worse() == worse


@pytest.mark.parametrize("inputs", ["all", None], ids=["sweep", "search that sweeps"])
def test_sweep_is_judged_on_every_input(releases, inputs):
    project = releases(agrees(inputs))
    assert not project.gate(low_turns=10, odd_error=1)
    assert project.worse() == ["mean error", "rms error", "mean cycles"]


def test_same_rebuilt_and_better_images_pass(releases):
    project = releases(agrees())
    assert project.gate("outputs=identical cycles=0 flash=0")
    assert project.text == "PASSED: 1 check compared with the baseline"
    assert project.gate("outputs=identical cycles=0", stamp=1)
    assert project.gate(all_turns=50, top_error=10)
    assert [line.split()[1] for line in project.lines("better")] == ["error"] * 3 + ["cycles"] * 2
    assert project.lines("allowed")[0].startswith("outputs changed on 1 of 10 recorded inputs, such as [255]")
    assert not project.gate("outputs=identical", top_error=10)


def test_limit_is_an_amount_or_a_share_and_is_inclusive(releases):
    project = releases(agrees(), arena=0)
    assert project.gate("ram=40", arena=40)
    assert not project.gate("ram=39", arena=40)
    assert project.gate("error=10.1%", top_error=55)
    assert not project.gate("error=9.9%", top_error=55)


def test_each_output_is_judged_alone_whatever_it_is_called(releases):
    def test(mcu):
        model = mcu.model("two", Input(np.uint8), Output(np.int32, 1), Output(np.int32, 1))
        harness.assert_agrees(model, lambda x: (x[:, None] * 1.0,) * 2, atol=2000)

    project = releases(test)
    assert not project.gate(small_error=1)
    assert project.worse() == ["worst error of small", "mean error of small", "rms error of small"]
    project.path.write_text(project.path.read_text().replace('"small"', '"tiny"'))
    assert project.gate()


def test_decisions_may_change_only_if_fewer_are_wrong(releases):
    project = releases(decides, bias=4)
    assert project.gate(bias=2)
    assert not project.gate(bias=8)
    assert project.worse() == ["changed decisions"]
    assert project.gate("decisions=5%", bias=8)  # a share of the rows
    assert not project.gate("decisions=2%", bias=8)
    # As many are wrong as before, but they are others.
    project.edit(lambda entry: entry["sets"]["tried"]["digests"].update(decisions="0"))
    assert not project.gate()
    assert project.worse() == ["the decision changed on some of 2,000 inputs"]
    assert project.gate("decisions=1")


def test_accuracy_is_judged_by_the_labels(releases):
    labels = (2 * PAIRS[:, 0] + 6 < 2 * PAIRS[:, 1] + 1).astype(int)

    def test(mcu, labels=labels):
        model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
        harness.assert_statistics(model, scores, PAIRS, labels=labels, max_accuracy_loss=1)

    project = releases(test, bias=6)
    assert not project.gate(bias=2)  # which is nearer to the reference in every way
    assert project.worse() == ["accuracy in rows"]
    project.test = lambda mcu: test(mcu, 1 - labels)
    assert not project.gate()
    assert "other labels" in project.text


def test_heap(releases, gcc, compile_text):
    source = """#include <stdint.h>
        #include <stdlib.h>
        int32_t bytes = %(bytes)d; void *volatile block;
        void init(void) { block = malloc(bytes); }"""
    script = """MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 256K  RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 64K }
        _estack = 0x20010000;
        INCLUDE sections.ld
        end = mcu_bss_end;"""
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.test = lambda mcu: mcu.call("init")
    project.image = lambda bytes=1000: compile_text(
        source % {"bytes": bytes}, script=script, compiler=gcc, flags=["--specs=nosys.specs"]
    )
    project.save()
    assert not project.gate("cycles=100%", bytes=10000)
    assert project.worse() == ["heap"]


def test_figure_that_is_no_longer_measured_fails(releases):
    project = releases(agrees())
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"changed decisions": {"": 0}}))
    assert not project.gate()
    assert "no longer measures the changed decisions" in project.text


def test_failure_that_the_test_catches_still_counts(releases):
    def test(mcu):
        with contextlib.suppress(harness.CheckFailed):
            agrees()(mcu)

    project = releases(test)
    assert not project.gate("error=10000", top_error=2000)
    assert [what[:19] for what in project.worse()] == ["it no longer passes"]
    assert not project.gate("error=10000", low_error=2000)  # which stops the check at its first rows
    assert [what[:19] for what in project.worse()] == ["it no longer passes"]


def test_rounding_of_a_reference_is_no_regression(releases):
    def test(mcu, drift=0.0):
        model = mcu.model("two", Input(np.uint8), Output(np.int32, 1), Output(np.int32, 1))
        harness.assert_agrees(model, lambda x: (x[:, None] + 1000.0, x[:, None] * (1 + drift)), atol=9)

    project = releases(test)
    project.test = lambda mcu: test(mcu, 2e-7)
    assert project.gate(stamp=1)
    assert not project.lines("allowed")
    project.test = lambda mcu: test(mcu, 1e-5)
    assert not project.gate(stamp=1)


def test_small_change_of_a_large_output_is_no_rounding(releases):
    def test(mcu):
        harness.assert_agrees(mcu.model("predict", Input(np.uint8)), lambda x: x + 1e9, atol=2e9, inputs=ROWS)

    assert not releases(test).gate(low_error=-1)


def test_jitter_is_allowed(releases):
    project = releases(agrees())
    assert not project.gate("cycles=0", all_turns=101)
    project.edit(lambda entry: entry.update(jitter_cycles=3))
    assert project.gate("cycles=0", all_turns=101)
    assert not project.gate("cycles=0", all_turns=102)


def test_plain_calls_on_a_board_have_unknown_jitter(releases):
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"worst cycles": {"": 200}}))
    assert not project.gate()
    project.edit(lambda entry: entry.update(jitter_cycles=None))
    assert project.gate()
    assert not project.gate(stamp=1)


def test_device_with_no_image(releases):
    class Remote(Model):
        def predict_rows(self, batches, stream, started):
            nothing = np.zeros(len(batches[0]), int)
            return Results([batches[0] + self.error], None, None, None, nothing, nothing, "unknown")

    def test(error):
        device = Device("some firmware", "port", "unknown", set(), Costs())
        model = Remote(device, "remote", {"x": Input(np.uint8)}, {"y": Output(np.uint8)})
        model.error = error
        return lambda _: harness.assert_agrees(model, lambda x: x * 1.0, atol=9, inputs=ROWS[:9])

    project = releases(test(1))
    assert project.gate()
    project.test = test(2)
    assert not project.gate()


def test_fault_on_a_recorded_input_fails(releases):
    project = releases(agrees(st.just(255), examples=1), options={"max_cycles": 10**4})
    project.test = agrees(st.just(0), examples=1)
    assert not project.gate(top_turns=10**4)
    assert project.worse()[0].startswith("it faults on the baseline's inputs")


def test_return_value_beside_outputs(releases):
    def test(mcu):
        model = mcu.model("checked", Input(np.uint8), Output(np.int32, 1), status=None)
        harness.assert_agrees(model, lambda x: x[:, None])

    project = releases(test)
    assert not project.gate(status=-4)
    assert project.worse()[0].startswith("the return value changed on some of 256 inputs")
    assert project.gate("outputs=any", status=-4)


def test_missing_check_fails_and_a_new_one_passes(releases):
    project = releases(agrees())
    project.test = lambda mcu: (agrees()(mcu), mcu.call("predict", 1))
    assert project.gate()
    assert project.lines("new") == ["it has no baseline"]
    project.save().test = agrees()
    assert not project.gate()
    assert project.worse()[0].startswith("it did not run")


def test_metric_is_one_definition(releases, monkeypatch):
    halves = metrics.Metric(
        "layer cycles",
        metrics.Limit("layers", "0"),
        metrics.Aggregate.WORST,
        metrics.Depends.TIMING,
        lambda seen: {"first": seen.results.counts // 2, "second": seen.results.counts * 0},
    )
    monkeypatch.setitem(metrics.METRICS, halves.name, halves)
    project = releases(agrees())
    assert not project.gate(top_turns=1002)
    assert project.worse() == ["layer cycles of first"]
    assert project.gate("layers=1%", top_turns=1002)
    monkeypatch.undo()
    assert not project.gate()
    assert "holds the metric 'layer cycles'" in project.text


def test_release_that_jitters_does_not_widen_its_own_limit(releases):
    project = releases(agrees())
    baseline = storage.load(project.path, "baseline")

    def passes(release):
        entries = [structs.replace(entry, jitter_cycles=1000) for entry in release.entries]
        return judge(baseline, structs.replace(release, entries=entries)).headline.passed

    assert passes(storage.load(project.save(stamp=1).path, "baseline"))
    assert not passes(storage.load(project.save(all_turns=200).path, "baseline"))


def test_outputs_may_change_under_a_budget_only_if_another_check_scores_them(releases):
    def budget(mcu):
        harness.assert_budget(mcu.model("predict", Input(np.uint8)), cycles=10**4, inputs=ROWS)

    project = releases(budget)
    assert project.gate(all_turns=50)
    assert not project.gate(top_error=10)
    assert "no reference says" in project.text
    assert project.gate("outputs=any", top_error=10)
    project.test = lambda mcu: (budget(mcu), agrees()(mcu))
    assert project.save().gate(top_error=10)
