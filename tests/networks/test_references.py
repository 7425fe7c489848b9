"""Model files and arrays as references, and float data."""

import sys

import dense_network as network
import numpy as np
import pytest

import harness
from harness import Input, Output, sensors

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
int32_t total(const int8_t *x) { return x[0] + x[1] + x[2] + x[3]; }
void copy(const int8_t *x, int8_t *y, int count) { for (int i = 0; i < count; i++) y[i] = x[i]; }
int32_t sum;
int32_t running(int8_t x) { return sum += x; }
"""
X = np.random.default_rng(0).normal(0, 1.5, (40, 6))


@pytest.fixture(scope="module")
def mcu(compile_text):
    """Its models put back whatever they change, so the tests can share it."""
    with harness.Emulator(compile_text(SOURCE)) as emulator:
        yield emulator


def copying(mcu, shape, **quantisation):
    size = int(np.prod(shape))
    return mcu.model("copy", Input(np.int8, shape, **quantisation), Output(np.int8, shape, **quantisation), size)


def identity(folder, shape):
    return network.save_onnx(folder / "same.onnx", [("Identity", "x", "y")], shape, shape)


def test_expected_outputs(mcu, tmp_path):
    model = mcu.model("total", Input(np.int8, 4))
    rows = np.int8([[1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4]])
    np.save(tmp_path / "right.npy", [[10], [26], [10]])
    harness.assert_agrees(model, tmp_path / "right.npy", inputs=rows)
    harness.assert_agrees(model, [0, 26, 0], inputs=rows, where=lambda x: x[:, 0] > 1)
    assert harness.assert_statistics(model, np.array([10, 26, 13]), rows, max_rmse=2).rmse == pytest.approx(3**0.5)
    with pytest.raises(harness.CheckFailed, match=r"(?s)off by 1.*at row 2"):  # though row 0 has the same input
        harness.assert_agrees(model, np.array([10, 26, 11]), inputs=rows)
    with pytest.raises(harness.HarnessError, match="3 inputs but 4 expected"):
        harness.assert_agrees(model, np.array([10, 26, 10, 0]), inputs=rows)
    with pytest.raises(harness.HarnessError, match="pass those as inputs="):
        harness.assert_agrees(model, np.array([10]))
    harness.assert_agrees(mcu.model("running", Input(np.int8)), [1, 2, 3], inputs=[1, 1, 1], stream=True)


@pytest.mark.parametrize("batch", [["n"], [1], [3], []])
def test_onnx_with_any_batch(mcu, tmp_path, batch):
    file = network.save_onnx(tmp_path / "m.onnx", [("MatMul", "x w", "y")], [*batch, 4], [*batch, 1], w=np.ones((4, 1)))
    harness.assert_agrees(mcu.model("total", Input(np.int8, 4)), file, examples=20)
    with pytest.raises(harness.CheckFailed):
        harness.assert_agrees(mcu.model("total", Input(np.int8, 4, scale=2)), file, examples=20)


def test_channels_first(mcu, tmp_path):
    gains = np.reshape([1, 0, 0], (1, 3, 1, 1))
    file = network.save_onnx(tmp_path / "m.onnx", [("Mul", "x w", "y")], [1, 3, 2, 4], [1, 3, 2, 4], w=gains)
    red = np.arange(24).reshape(1, 2, 4, 3) * [1, 0, 0]
    harness.assert_agrees(copying(mcu, (2, 4, 3)), file, inputs=red)
    with pytest.raises(harness.CheckFailed, match=r"layout: +m.onnx takes \(1, 3, 2, 4\)"):
        harness.assert_agrees(copying(mcu, 24), file, inputs=red.reshape(1, 24))
    with pytest.raises(harness.HarnessError, match="channels either first or last"):
        harness.assert_agrees(copying(mcu, (4, 6)), file)


def test_tflite_files_with_stated_and_unstated_quantisation(compile_text, tmp_path):
    network.save_files(tmp_path)
    mcu = harness.Emulator(network.firmware(compile_text, rounds_product=True))
    plain = mcu.model("predict", Input(np.int8, 6), Output(np.int8, 3))
    harness.assert_agrees(plain, tmp_path / "int8.tflite", examples=200)
    with pytest.raises(harness.HarnessError, match=r"data is float.*scale=0\.05.*zero_point=3"):
        harness.assert_agrees(plain, tmp_path / "int8.tflite", inputs=np.ones((1, 6)))

    def stated(zero_point):
        return mcu.model(
            "predict",
            Input(np.int8, 6, scale=0.05, zero_point=3),
            Output(np.int8, 3, scale=0.25, zero_point=zero_point),
        )

    for raw in (False, True):
        harness.assert_agrees(stated(-2), str(tmp_path / "int8.tflite"), inputs=X, raw=raw)
        assert harness.assert_statistics(stated(-2), tmp_path / "float.tflite", X, raw=raw, min_snr_db=20).snr_db < 40
        with pytest.raises(harness.CheckFailed):
            harness.assert_agrees(stated(0), tmp_path / "int8.tflite", inputs=X, raw=raw)


@pytest.mark.parametrize("form", ["array", "file", "folder"])
def test_float_reference_sees_what_the_input_clips(mcu, tmp_path, form):
    model = copying(mcu, 1, scale=0.5)
    rows = np.array([[1.2], [63.5], [100]])  # the firmware gets the last two as the same number
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "all.npy", rows)
    for number, row in enumerate(rows):
        np.save(tmp_path / "rows" / f"{number}.npy", row)
    inputs = {"array": rows, "file": tmp_path / "all.npy", "folder": tmp_path / "rows"}[form]
    file = identity(tmp_path, ["n", 1])
    with pytest.raises(harness.CheckFailed, match=r"(?s)off by 36.5.*at row 2"):
        harness.assert_agrees(model, file, inputs=inputs, atol=0.25)
    rmse = harness.assert_statistics(model, file, inputs, max_rmse=99).rmse
    assert rmse == pytest.approx(np.sqrt((0.2**2 + 36.5**2) / 3))


def test_whole_floats_are_real_values_and_integers_raw_ones(mcu, tmp_path):
    model = copying(mcu, 2, scale=0.5, zero_point=10)
    assert model.run([[2.0, -0.25]]).outputs[0].tolist() == [[14, 9]]
    assert model.run([[2, -3]]).outputs[0].tolist() == [[2, -3]]
    np.save(tmp_path / "a.npy", [[2.0, 1000.0]])
    assert sensors.load(tmp_path / "a.npy", model.inputs[0]).tolist() == [[14, 127]]
    with pytest.raises(harness.HarnessError, match="NaN"):
        model.run([[np.nan, 0]])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("m.tflite", b"version https://git-lfs", "m.tflite is damaged"),
        ("m.tflite", network.tflite()[:200], "m.tflite is damaged"),
        ("m.tflite", network.tflite(), r"takes the shape \(1, 6\)"),
        ("m.onnx", b"\1\2\3", "cannot run m.onnx"),
        ("m.h5", b"", r"must be a \.tflite or \.onnx"),
        ("m.onnx", None, "correct the path"),
    ],
    ids=range(6),
)
def test_files_that_cannot_serve(mcu, tmp_path, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(harness.HarnessError, match=message):
        harness.assert_agrees(mcu.model("total", Input(np.int8, 4)), tmp_path / name)


def test_missing_extra_is_named(mcu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(harness.HarnessError, match=r"mcu-harness\[models\]"):
        harness.assert_agrees(copying(mcu, 1), identity(tmp_path, ["n", 1]))
