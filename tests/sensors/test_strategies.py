"""The sensor strategies: their types and bounds, what they can reach, and what they shrink to."""

from random import Random

import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import CheckFailed, HarnessError, Input, sensors

pytestmark = pytest.mark.quick

RECORDINGS = np.int16([[0, 100, -100, 50], [7, 8, 9, 10]])
quick = settings(max_examples=25, derandomize=True, deadline=None)


def simplest(strategy):
    unexplained = settings(phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink])
    return hypothesis.find(strategy, lambda _: True, random=Random(0), settings=unexplained)


@pytest.mark.parametrize(
    ("strategy", "dtype", "shape", "low", "high"),
    [
        (sensors.adc_readings(3, bits=10), np.uint16, (3,), 0, 1023),
        (sensors.adc_readings((500, 100), bits=8), np.uint8, (500, 100), 0, 255),
        (sensors.signals(np.int16, 16_000), np.int16, (16_000,), -32768, 32767),
        (sensors.signals(np.float32, (100, 3)), np.float32, (100, 3), -1, 1),
        (sensors.signals(np.int64, 1), np.int64, (1,), -(2**63), 2**63 - 1),
        (sensors.images(np.int8, (96, 96, 3)), np.int8, (96, 96, 3), -128, 127),
        (sensors.images(np.float32, (1, 8)), np.float32, (1, 8), 0, 1),
        (sensors.failures(sensors.adc_readings((9, 2)), max_value=4095), np.uint16, (9, 2), 0, 4095),
        (sensors.variations(RECORDINGS, min_value=-120, max_value=120, max_shift=2), np.int16, (4,), -120, 120),
    ],
)
@quick
@given(data=st.data())
def test_type_shape_and_bounds(data, strategy, dtype, shape, low, high):
    array = data.draw(strategy)
    assert (array.dtype, array.shape) == (dtype, shape)
    assert low <= array.min() <= array.max() <= high


def example(strategy, condition):
    """The seed does not fix the draws: Hypothesis also takes constants from whichever modules are imported."""
    unshrunk = settings(max_examples=20_000, phases=[hypothesis.Phase.generate])
    return hypothesis.find(strategy, condition, random=Random(0), settings=unshrunk)


def test_they_shrink_to_plain_things():
    assert not simplest(sensors.signals(np.int16, 16_000)).any()
    assert not simplest(sensors.adc_readings(3)).any()
    assert (simplest(sensors.images(np.uint8, (96, 96, 3))) == 128).all()
    assert simplest(sensors.variations(RECORDINGS)).tolist() == RECORDINGS[0].tolist()


def test_signals_clip_and_fill_one_band():
    assert example(sensors.signals(np.int16, 64), lambda x: (x == 32767).sum() > 8 < (x == -32768).sum()).any()
    tone = example(sensors.signals(np.int16, 64, kinds="tone", max_noise=0), lambda x: abs(np.fft.rfft(x))[9] > 8e5)
    assert abs(np.fft.rfft(tone)).argmax() == 9


def test_images_have_contrast_and_colour():
    stripes = sensors.images(np.uint8, (2, 4), kinds="stripes", max_noise=0)
    assert example(stripes, lambda x: abs(np.diff(x.astype(int))).min() > 200).any()
    flat = sensors.images(np.uint8, (8, 8, 3), kinds="flat", max_exposure=1, max_noise=0)
    assert example(flat, lambda x: (x[..., 0] / 2 > x[..., 2]).all()).any()


@quick
@given(data=st.data())
def test_failures(data):
    ramp = np.arange(1, 21, dtype=np.int8)
    stuck, dropout, spike = (
        data.draw(sensors.failures(st.just(ramp), kinds=[k])) for k in ("stuck", "dropout", "spike")
    )
    assert len(set(stuck[stuck != ramp])) <= 1
    assert set(dropout[dropout != ramp]) == {0}
    assert spike[spike != ramp].tolist() in ([127], [-128])
    assert ramp.tolist() == list(range(1, 21))


def test_failure_names_the_shape(compile_text):
    source = "int peak(const short *x) { int p = 0; for (int i = 0; i < 16000; i++) if (x[i] > p) p = x[i]; return p; }"
    model = harness.Emulator(compile_text(source)).model("peak", Input(np.int16, 16_000))
    with pytest.raises(CheckFailed, match=r"sensor: +0\.\d+ \* (step|tone|chirp|drift|impulse)"):
        harness.assert_agrees(
            model, lambda x: x.max(1).clip(0, 9000), inputs=sensors.signals(np.int16, 16_000, max_noise=0), seed=1
        )


def test_failure_under_given_names_the_shape_too():
    @quick
    @given(sensors.adc_readings(1, max_noise=0))
    def stays_low(readings):
        assert readings[0] < 100

    with pytest.raises(AssertionError) as caught:
        stays_low()
    assert "sensor: levels [100], noise 0" in caught.value.__notes__


@pytest.mark.parametrize(
    "make",
    [
        lambda: sensors.signals(np.int16, 8, kinds=["sine"]),
        lambda: sensors.signals(np.int16, (2, 2, 2)),
        lambda: sensors.images(np.uint8, 8),
        lambda: sensors.adc_readings(3, bits=12, dtype=np.uint8),
        lambda: sensors.variations([]),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(HarnessError):
        make()
