"""With both options on one file, the baseline moves and keeps the best of each figure."""

import numpy as np
import pytest
from knobs import PAIRS, ROWS, agrees, scores, searches

import harness
from harness import Input, Output
from harness.gate import storage


@pytest.mark.parametrize("inputs", [ROWS, None], ids=["data", "search"])
def test_small_regressions_do_not_add_up_and_improvements_stay(releases, inputs):
    project = releases(agrees(inputs, examples=50), all_turns=1000)
    assert project.move(all_turns=1008, top_error=40)
    assert project.gate("outputs=identical", all_turns=1008, top_error=40)
    assert not project.move(all_turns=1016, top_error=40)
    assert "was not written: the gate failed" in project.text
    assert not project.gate(all_turns=1000, top_error=45)
    assert project.move(all_turns=500, top_error=40, arena=8)
    assert not project.gate(all_turns=1000, top_error=40)
    assert not project.gate(all_turns=500, top_error=40, arena=16)
    assert project.save(all_turns=2000).gate(all_turns=2000)


def test_best_accuracy_is_the_highest(releases):
    def test(mcu):
        model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
        harness.assert_statistics(model, scores, PAIRS, labels=scores(PAIRS).argmax(1), max_accuracy_loss=1)

    project = releases(test)
    limits = "accuracy=45 decisions=100% error=9"
    assert project.move(limits, bias=2)
    assert not project.move(limits, bias=4)
    assert project.worse() == ["accuracy in rows"]


def test_moved_baseline_takes_a_better_image_but_keeps_the_old_one_while_it_is_the_best(searched):
    def stored():
        return [file.read_bytes() for file in searched.path.parent.glob("baseline.json.images/*")]

    assert searched.move(turns=19)
    assert stored() == [searched.image(turns=19).read_bytes()]
    assert searched.move("cycles=5%", turns=20)
    assert stored() == [searched.image(turns=19).read_bytes()]


def test_both_options_on_one_file_keep_the_best(project):
    both = "--mcu-save-baseline=./v1.json"
    assert (project.gate(both, nops=101), project.gate(both, nops=102)) == (0, 1)


def test_given_data_takes_the_new_image_and_cases_with_the_best_figures(releases):
    project = releases(agrees(), all_turns=1000)
    project.edit(lambda entry: entry.update(jitter_cycles=1))
    (old,) = storage.load(project.path, "baseline").entries
    assert project.move(all_turns=1008, top_error=40)
    (moved,) = storage.load(project.path, "baseline").entries
    (fresh,) = storage.load(project.save(all_turns=1008, top_error=40).path, "baseline").entries
    assert (moved.image, moved.cases) == (fresh.image, fresh.cases)
    before, kept, now = (entry.sets["tried"].figures for entry in (old, moved, fresh))
    assert kept["worst cycles"] == before["worst cycles"] != now["worst cycles"]
    assert kept["worst error"] == now["worst error"] != before["worst error"]
    assert moved.jitter_cycles == 1


def test_moved_baseline_keeps_the_worst_input_that_an_earlier_search_found(searched):
    searched.test = searches(20000)
    searched.save(rare_error=1 << 20).test = searches(3)
    assert searched.move(rare_error=1 << 20, turns=19)
    assert not searched.gate(rare_error=1 << 21, turns=19)
    assert searched.worse() == ["worst error on the recorded inputs"]
