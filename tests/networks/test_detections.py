"""The statistics of a classifier: recall by class, and false accepts and rejects at a threshold."""

import numpy as np
import pytest

import harness
from harness import Input, Output

pytestmark = pytest.mark.quick

SOURCE = "void copy(const signed char *x, signed char *y, int count) { while (count--) y[count] = x[count]; }"


@pytest.fixture(scope="module")
def mcu(compile_text):
    with harness.Emulator(compile_text(SOURCE)) as emulator:
        yield emulator


def copying(mcu, size):
    """Return a model whose scores are its inputs, so that a test can choose them."""
    return mcu.model("copy", Input(np.int8, size), Output(np.int8, size), size)


def test_recall_and_detections(mcu):
    model = copying(mcu, 3)
    scores = np.int8([[9, 0, 0], [4, 0, 3], [0, 9, 0], [6, 5, 0], [0, 0, 9], [0, 6, 7], [0, 0, 4], [0, 0, 9]])
    labels = [0, 0, 1, 1, 2, 2, 2, 2]

    def check(**limits):
        right = 9 * np.eye(3)[labels]
        return harness.assert_statistics(model, right, scores, labels=labels, threshold=5, background=2, **limits)

    seen = check(min_recall=0.5, max_false_accepts=0.25, max_false_rejects=0.25)
    assert (seen.recall, seen.reference_recall) == ({0: 1, 1: 0.5, 2: 1}, {0: 1, 1: 1, 2: 1})
    assert (seen.false_accepts, seen.false_rejects, seen.reference_false_accepts) == (2 / 8, 1 / 4, 0)
    assert "1: 50.0% (100.0%)" in str(seen)
    broken = {"min_recall": "recall of class 1 is 0.5", "max_false_accepts": "0.25", "max_false_rejects": "0.25"}
    for name, message in broken.items():
        with pytest.raises(harness.CheckFailed, match=f"{message}, against {name}"):
            check(**{name: 0.6 if name == "min_recall" else 0.2})


def test_detector_with_one_output(mcu):
    model = copying(mcu, 1)
    rows = [[9], [2], [7], [0], [1]]

    def check(labels, **options):
        return harness.assert_statistics(model, lambda x: x, rows, labels=labels, **options)

    seen = check([1, 1, 0, 0, 0], threshold=5, max_false_rejects=0.5)
    assert (seen.false_accepts, seen.false_rejects) == (1 / 3, 1 / 2)
    with pytest.raises(harness.CheckFailed, match="no input could show it"):
        check([0] * 5, threshold=5, max_false_rejects=0.5)
    with pytest.raises(harness.HarnessError, match="need threshold="):
        check([0] * 5, max_false_rejects=0.5)
    with pytest.raises(harness.HarnessError, match="needs labels="):
        check(None, threshold=5, max_false_rejects=0.5)
