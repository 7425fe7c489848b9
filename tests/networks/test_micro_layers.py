"""The layers of an interpreter: the first that differs from its file, their table, and what the gate makes of them."""

import re

import dense_network as network
import numpy as np
import pytest
from gating import Releases

import harness

X = np.random.default_rng(0).normal(0, 1.5, (40, 6))


@pytest.mark.parametrize("rounds_product", [False, True])
def test_sound_interpreter_agrees_with_its_own_file(compile_text, rounds_product):
    model = network.interpreter(network.firmware(compile_text, rounds_product=rounds_product))
    assert (model.tflite, model.arena_bytes) == (network.tflite(), 112)
    assert harness.assert_agrees(model, model.tflite, examples=400, seed=0).worst_error == 0


def test_the_two_multipliers_do_give_different_outputs(compile_text):
    one, other = (network.interpreter(network.firmware(compile_text, rounds_product=flag)) for flag in (False, True))
    rows = np.random.default_rng(0).integers(-128, 128, (400, 6))
    assert abs(one.run(rows).outputs[0].astype(int) - other.run(rows).outputs[0]).max() == 1


def test_failure_names_the_first_layer_that_differs(compile_text):
    model = network.interpreter(network.firmware(compile_text, fault=1))
    with pytest.raises(harness.CheckFailed, match=r"(?s)^layer 0 \(FULLY_CONNECTED\) is the first.*Invoke is off by"):
        harness.assert_agrees(model, model.tflite, examples=400, seed=0)
    loud = [np.sign(network.WEIGHTS[0][0]) * 127]
    with pytest.raises(harness.CheckFailed, match=r"layers: +layer 0 \(FULLY_CONNECTED\) is the first that differs"):
        harness.assert_agrees(model, lambda x: network.float_outputs(model.inputs[0].real(x)), atol=1, inputs=loud)


def test_search_finds_a_fault_that_no_output_shows(compile_text):
    model = network.interpreter(network.firmware(compile_text, fault=2))
    harness.assert_agrees(model, model.tflite, atol=1e-9, examples=200, seed=0)  # a tolerance is for outputs alone
    with pytest.raises(harness.CheckFailed, match=r"(?s)layer 0 .* at \[3\].*later layers mask"):
        harness.assert_agrees(model, model.tflite, examples=200, seed=0)


def test_explanation_keeps_to_the_layer_that_differs(compile_text):
    model = network.interpreter(network.firmware(compile_text, fault=2))
    with pytest.raises(harness.CheckFailed, match=r"why: +dense.cpp:\d+ in dense: +out\[n\] ="):
        harness.assert_agrees(model, model.tflite, examples=200, seed=0)


def test_other_weights_in_the_image_are_named(compile_text):
    model = network.interpreter(network.firmware(compile_text))
    retrained = network.tflite(weights=[network.WEIGHTS[0], -network.WEIGHTS[1]])
    with pytest.raises(harness.CheckFailed, match=r"^layer 1 "):
        harness.assert_agrees(model, retrained, inputs=X)
    with pytest.raises(harness.CheckFailed, match=r"all agree with the \.tflite file in the image"):
        harness.assert_agrees(model, retrained, inputs=X, atol=0.3)


@pytest.mark.parametrize("original", ["float.tflite", "float.onnx"])
def test_table(compile_text, tmp_path, original):
    network.save_files(tmp_path)
    model = network.interpreter(network.firmware(compile_text))
    table = harness.measure_layers(model, X, original=tmp_path / original)
    first = table.layers[0]
    hidden = model.run(X, layers=True).layers[0].outputs[0]
    right = np.maximum(X @ network.REAL_WEIGHTS[0].T, 0)
    noise = np.square(first.output.real(hidden) - right).sum()
    assert first.float_snr_db == pytest.approx(10 * np.log10(np.square(right).sum() / noise), abs=0.01)
    assert first.saturated == (hidden == 127).mean()  # the rectifier's zeros, at -128, are not
    assert [layer.exact_error for layer in table.layers] == [0, 0, 0]
    assert 0.8 < sum(layer.share for layer in table.layers) < 1
    assert str(table).splitlines()[1].split()[:4] == ["0", "FULLY_CONNECTED", "int8[4]", f"{first.cycles:,}"]
    assert harness.measure_layers(model, [[127] * 6]).layers[0].saturated == 0.25


def test_allocation_that_failed_is_reported_as_that(compile_text):
    mcu = harness.Emulator(network.firmware(compile_text, "-DARENA=64"))
    with pytest.raises(harness.HarnessError, match="has no tensors yet"):
        harness.tflite_micro(mcu)
    mcu.call("setup")
    with pytest.raises(harness.Fault, match="AllocateTensors has failed"):
        harness.tflite_micro(mcu)


def test_what_start_up_has_guessed_is_kept_with_the_model(compile_text):
    mcu = harness.Emulator(network.firmware(compile_text, "-DFROM_MAIN"))
    mcu.call("MicroInterpreter::AllocateTensors", "app.network")
    assert harness.tflite_micro(mcu).guesses == mcu.guesses() != []


class NetworkReleases(Releases):
    """Builds of the dense network. `slow` moves cycles between its layers, and `padding` makes its arena larger."""

    def __init__(self, compile_text, folder, test):
        super().__init__(compile_text, folder, "", {}, test)

    def image(self, padding=0, slow=False):
        return network.firmware(self._compile_text, f"-DPADDING={padding}", slow=slow)


def test_gate_sees_one_layer_slow_down_and_the_arena_grow(compile_text, tmp_path):
    def budget(mcu):
        mcu.call("setup")
        harness.assert_budget(harness.tflite_micro(mcu), cycles=10_000, inputs=[[1] * 6, [-9] * 6])

    releases = NetworkReleases(compile_text, tmp_path, budget).save()
    report = releases.report(padding=20, slow=True)
    assert releases.findings
    assert re.search(r"worse.*most cycles of layer 0 \(FULLY_CONNECTED\)", releases.text)
    assert not re.search(r"worse.*layer [12]", releases.text)
    assert re.search(r"worse.*arena.*112.*132", releases.text)
    assert "<td>layer 0 (FULLY_CONNECTED)</td>" in report
    assert "<dt>arena</dt><dd>132 bytes <small>was 112" in report
