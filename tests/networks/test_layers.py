"""Layers: their outputs and cycles, the first that differs, their table, and what the gate makes of them."""

import re
import subprocess
import sys

import dense_network as network
import numpy as np
import pytest

import harness
from harness import Input, Layer, Output

# Three layers that share two buffers. The second calls the first's function, and the third is a tail call.
SHARED = """
#include <stdint.h>
int8_t ping[4], pong[4];
volatile int8_t wrong_at = 127;
__attribute__((noinline)) void add(const int8_t *in, int8_t *out, int by) {
    for (int i = 0; i < 4; i++) out[i] = in[i] / 2 + by;
}
__attribute__((noinline)) void middle(void) { add(ping, pong, 2); if (ping[1] == wrong_at) pong[1] ^= 1; }
void net(const int8_t *x) { add(x, ping, 1); middle(); add(pong, ping, 3); }
void unused(void) {}
"""
BUDGET = """
import harness
def test_budget(mcu):
    mcu.call("setup")
    harness.assert_budget(harness.tflite_micro(mcu), cycles=10_000, inputs=[[1] * 6, [-9] * 6])
"""
X = np.random.default_rng(0).normal(0, 1.5, (40, 6))


def by_layer(x):
    first = np.trunc(x / 2) + 1
    second = np.trunc(first / 2) + 2
    third = np.trunc(second / 2) + 3
    return first, second, third, third


def shared(mcu, *functions):
    buffers = ("ping", "pong", "ping")
    names = functions or ("add", "middle", "add")
    layers = [Layer(name, Output(np.int8, 4, at=at)) for name, at in zip(names, buffers, strict=True)]
    return mcu.model("net", Input(np.int8, 4), Output(np.int8, 4, at="ping"), layers=layers)


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "cortex-m33"])
def test_each_layer_is_copied_before_its_buffer_is_reused(compile_text, core):
    mcu = harness.Emulator(compile_text(SHARED, core))
    model = shared(mcu)
    rows = np.int8([[10, -20, 30, 99]] * 2 + [[1, 2, 3, 4]])
    results = model.run(rows, layers=True)
    assert [layer.outputs[0].tolist() for layer in results.layers] == [each.tolist() for each in by_layer(rows)[:3]]
    assert results.cycles.tolist() == model.run(rows).cycles.tolist()
    assert all(layer.counts[0] == layer.counts[1] for layer in results.layers)
    mcu.write("ping", results.layers[0].outputs[0][0])
    assert results.layers[1].counts[0] - mcu.call("middle").cycles in (0, 1)  # by the alignment of where it returns
    assert results.layers[2].counts[0] == mcu.call("add", "pong", "ping", 3).cycles
    harness.assert_agrees(model, by_layer, examples=200)


def test_translated_code_gives_the_same_layers(compile_text):
    rows = np.random.default_rng(0).integers(-128, 128, (100_000, 4), np.int8)
    figures = []
    for translate in (False, True):
        model = shared(harness.Emulator(compile_text(SHARED), translate=translate))
        model.run(rows if translate else rows[:1])
        layers = model.run(rows[:20], layers=True).layers
        figures.append([(layer.counts.tolist(), layer.outputs[0].tolist()) for layer in layers])
    assert figures[0] == figures[1]


def test_named_layer_that_a_later_one_masks(compile_text):
    mcu = harness.Emulator(compile_text(SHARED))
    mcu.write("wrong_at", 21)
    model = shared(mcu)
    rows = [[0, 40, 0, 0]]
    harness.assert_agrees(model, lambda x: by_layer(x)[-1], inputs=rows)
    harness.assert_agrees(model, by_layer, inputs=rows, atol=1)
    with pytest.raises(harness.CheckFailed, match=r"(?s)layer 1 \(middle\) is the first.*at \[1\].*later layers mask"):
        harness.assert_agrees(model, by_layer, inputs=rows)
    assert [layer.exact_error for layer in harness.measure_layers(model, rows, exact=by_layer).layers] == [0, 1, 0]


def test_layers_that_cannot_be_seen_are_errors(compile_text):
    mcu = harness.Emulator(compile_text(SHARED))
    with pytest.raises(harness.HarnessError, match=r"without a call of layer 1 \(unused\)"):
        harness.assert_agrees(shared(mcu, "add", "unused", "add"), by_layer, examples=10)
    with pytest.raises(harness.HarnessError, match="after the 3 of its layers"):
        harness.assert_agrees(shared(mcu), lambda x: by_layer(x)[:3], examples=10)
    with pytest.raises(harness.HarnessError, match="has no layers"):
        mcu.model("net", Input(np.int8, 4)).run([[0] * 4], layers=True)
    with pytest.raises(harness.HarnessError, match="at="):
        Layer("add", Output(np.int8, 4))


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


def test_search_climbs_to_the_extremes_of_a_layer(compile_text):
    """Neither the output nor the path through the code tells the search anything of the hidden sum."""
    weights = np.random.default_rng(1).choice([-1, 1], 40)
    source = f"""
        const int weights[] = {{{", ".join(map(str, weights))}}};
        volatile short hidden;
        __attribute__((noinline)) void sum(const signed char *x) {{
            int total = 0;
            for (int i = 0; i < 40; i++) total += 7 * weights[i] * x[i];
            hidden = total;
        }}
        int net(const signed char *x) {{ sum(x); return 0; }}
    """
    layers = [Layer("sum", Output(np.int16, at="hidden"))]
    model = harness.Emulator(compile_text(source)).model("net", Input(np.int8, 40), layers=layers)
    with pytest.raises(harness.CheckFailed, match=r"layer 0 \(sum\).*65536"):
        harness.assert_agrees(model, lambda x: (7.0 * x @ weights, np.zeros(len(x))), examples=3000, seed=0)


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


def test_gate_sees_one_layer_slow_down_and_the_arena_grow(compile_text, tmp_path):
    (tmp_path / "test_budget.py").write_text(BUDGET)

    def run(image, *options):
        command = [sys.executable, "-m", "pytest", f"--mcu-firmware={image}", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    sound = network.firmware(compile_text)
    assert run(sound, "--mcu-save-baseline=old.json").returncode == 0
    result = run(
        network.firmware(compile_text, "-DPADDING=20", slow=True), "--mcu-baseline=old.json", "--mcu-report=r.html"
    )
    assert result.returncode == 1
    assert re.search(r"worse.*most cycles of layer 0 \(FULLY_CONNECTED\)", result.stdout)
    assert not re.search(r"worse.*layer [12]", result.stdout)
    assert re.search(r"worse.*arena.*112.*132", result.stdout)
    report = (tmp_path / "r.html").read_text()
    assert 'alt="Layers"' in report
    assert "arena has 132 bytes in use, and had 112" in report
