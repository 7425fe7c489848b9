"""Layers that a user names: their outputs and cycles, and how they are compared."""

from concurrent.futures import ThreadPoolExecutor

import dense_network as network
import numpy as np
import pytest

import harness
from harness import Input, Layer, Output

pytestmark = pytest.mark.quick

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


def dense_layers(mcu, *buffers):
    """Return the generated form of the dense network, with a layer for each (size, place) of a buffer."""
    layers = [Layer("dense", Output(np.int8, size, at=at)) for size, at in buffers]
    return mcu.model("predict", Input(np.int8, 6), Output(np.int8, 3), layers=layers)


def test_named_layers_that_do_not_match_the_file_are_an_error(compile_text):
    """Only the first layer shows this fault, so to compare just the outputs would pass it."""
    loud = [[127] * 6]
    faulty = harness.Emulator(network.firmware(compile_text, fault=2))
    with pytest.raises(harness.HarnessError, match=r"give int8\[4\], but those of .* give int8\[4\], int8\[3\]"):
        harness.assert_agrees(dense_layers(faulty, (4, "&arena[0]")), network.tflite(), inputs=loud)
    both = (4, "&arena[0]"), (3, "&arena[8]")
    with pytest.raises(harness.CheckFailed, match="later layers mask"):
        harness.assert_agrees(dense_layers(faulty, *both), network.tflite(), inputs=loud)
    sound = harness.Emulator(network.firmware(compile_text))
    harness.assert_agrees(dense_layers(sound, *both), network.tflite(), inputs=loud)


def test_layers_of_a_function_are_not_dropped_for_an_executor(compile_text):
    mcu = harness.Emulator(compile_text(SHARED))
    mcu.write("wrong_at", 21)
    rows = [[0, 40, 0, 0]]
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(harness.HarnessError, match="layers"):
            harness.assert_agrees(shared(mcu), by_layer, inputs=rows, executor=executor)
        harness.assert_agrees(shared(mcu), lambda x: by_layer(x)[-1], inputs=rows, executor=executor)


def test_layers_that_were_asked_for_are_an_error_on_a_board(compile_text):
    image = network.firmware(compile_text, core="mps2-an386")
    rows = [[1] * 6]
    with harness.Board(image, "virtual", board="mps2-an386") as mcu:
        model = dense_layers(mcu, (4, "&arena[0]"), (3, "&arena[8]"))
        outputs = model.run(rows).outputs[0]
        with pytest.raises(harness.HarnessError, match=r"mcu_needs\('layers'\)"):
            harness.assert_agrees(model, network.tflite(), inputs=rows)
        with pytest.raises(harness.HarnessError, match=r"mcu_needs\('layers'\)"):
            harness.assert_agrees(model, lambda x: (np.zeros((1, 4)), outputs, outputs), inputs=rows)
        harness.assert_agrees(dense_layers(mcu), network.tflite(), inputs=rows)
