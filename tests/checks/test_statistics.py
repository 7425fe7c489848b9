"""`assert_statistics`: its figures, its limits, and the arguments that it refuses."""

import numpy as np
import pytest

import harness
from harness import CheckFailed, HarnessError, Input, Output, assert_agrees, assert_statistics

pytestmark = pytest.mark.quick

SOURCE = """
void net(const signed char *x, signed char *hidden, signed char *scores) {
    for (int i = 0; i < 3; i++) hidden[i] = x[i], scores[i] = x[i] & ~3;
}"""
DATA = np.int8([[8, 0, 0], [0, 8, 0], [4, 6, 0], [0, 12, 4]])  # the third is a tie once rounded down


@pytest.fixture(scope="module")
def model(compile_text):
    outputs = Output(np.int8, 3, scale=0.5), Output(np.int8, 3, scale=0.5)
    return harness.Emulator(compile_text(SOURCE)).model("net", Input(np.int8, 3), *outputs)


def reference(x):
    return x / 2, x / 2


def test_figures(model):
    seen = assert_statistics(model, reference, DATA, labels=[0, 1, 1, 2], max_rmse=1)
    assert seen.rmse == pytest.approx((1 / 12) ** 0.5)
    assert seen.snr_db == pytest.approx(10 * np.log10(85))
    assert seen.cosine == pytest.approx(82 / (80 * 85) ** 0.5)
    assert (seen.top1_agreement, seen.accuracy, seen.reference_accuracy, seen.accuracy_loss) == (0.75, 0.5, 0.75, 0.25)
    assert seen.confusion.tolist() == [[1, 0, 0], [1, 2, 0], [0, 0, 0]]
    assert seen.layers["hidden"] == {"rmse": 0, "cosine": 1, "snr_db": np.inf}
    assert "2 of 3 classes reached: [0, 1]" in repr(seen)


@pytest.mark.parametrize(
    ("limit", "met", "missed", "message"),
    [
        ("max_rmse", 0.29, 0.28, "rmse of scores is 0.288"),
        ("min_cosine", 0.99, 0.999, "cosine of scores"),
        ("min_snr_db", 19, 20, "snr_db of scores"),
        ("min_top1_agreement", 0.75, 0.76, "top1_agreement is 0.75"),
        ("max_accuracy_loss", 0.25, 0.24, "accuracy_loss is 0.25"),
        ("max_confusion", 0.34, 0.33, "confusion of class 1 with 0"),
        ("min_classes_reached", 2, 3, "classes_reached is 2"),
    ],
)
def test_limits(model, limit, met, missed, message):
    assert_statistics(model, reference, DATA, labels=[0, 1, 1, 2], **{limit: met})
    with pytest.raises(CheckFailed, match=message) as caught:
        assert_statistics(model, reference, DATA, labels=[0, 1, 1, 2], **{limit: missed})
    assert caught.value.input.tolist() == [4, 6, 0]


def test_figures_do_not_depend_on_chunks(model):
    assert assert_statistics(model, reference, np.tile(DATA, (30_000, 1)), max_rmse=1).rmse == pytest.approx(
        (1 / 12) ** 0.5
    )


def test_margin(model):
    def top(hidden, scores):
        return scores.argmax(1)

    assert assert_statistics(model, reference, DATA, margin=1.1, min_top1_agreement=1).top1_agreement == 1
    assert assert_agrees(model, reference, decision=top, margin=1.1, inputs=DATA).classes_reached == {0: 2, 1: 2}
    with pytest.raises(CheckFailed):
        assert_statistics(model, reference, DATA, margin=0.9, min_top1_agreement=1)
    with pytest.raises(CheckFailed):
        assert_agrees(model, reference, decision=top, margin=0.9, inputs=DATA)


def test_exact_integer_reference_and_the_first_layer_that_disagrees(model):
    assert_agrees(model, lambda x: (x, x & ~3), raw=True, effort=0.01)
    assert_agrees(model, reference, atol=(0, 1.5), effort=0.01)
    with pytest.raises(CheckFailed, match="scores, the first output of net that disagrees, is off by 1"):
        assert_agrees(model, lambda x: (x, x), raw=True)
    with pytest.raises(CheckFailed, match="hidden, the first output"):
        assert_agrees(model, lambda x: (x + 1.0, x + 100.0), raw=True)
    with pytest.raises(CheckFailed, match="rmse of hidden"):
        assert_statistics(model, lambda x: (x + 1.0, x + 100.0), DATA, max_rmse=0.1)


def test_nan_never_passes(model):
    with pytest.raises(CheckFailed, match="NaN"):
        assert_statistics(model, lambda x: (x / 2, x * np.nan), DATA, min_top1_agreement=0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (DATA, {}, "one or more of the limits"),
        (DATA, {"max_rms": 1}, "got max_rms"),
        (DATA, {"max_accuracy_loss": 5}, "a share from 0 to 1"),
        (DATA, {"max_accuracy_loss": 0.1}, "needs labels"),
        (DATA, {"max_rmse": 1, "labels": [0, 1, 2, 3]}, "from 0 to 2"),
        (DATA, {"max_rmse": np.nan}, "finite"),
        (DATA[:0], {"max_rmse": 1}, "saw no input"),
        (None, {"max_rmse": 1}, "fixed data set"),
    ],
)
def test_bad_check(model, inputs, options, message):
    with pytest.raises(HarnessError, match=message):
        assert_statistics(model, reference, inputs, **options)
