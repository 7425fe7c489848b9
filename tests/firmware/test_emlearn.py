"""C that emlearn generates from scikit-learn's models, built with GCC and newlib."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

import harness
from fixtures.sprayer.network import WEIGHTS, reference
from harness import Input, Output

with np.errstate():  # importing it makes NumPy raise on underflow
    import emlearn
    from emlearn.net import c_generate_net_loadable

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def digits():
    """The UCI optical digits (Alpaydin and Kaynak), which scikit-learn ships: 8 x 8 pixels of 0 to 16."""
    return load_digits(return_X_y=True)


@pytest.fixture
def generated(compile_text, gcc):
    def build(text, core="cortex-m4"):
        flags = [f"-I{emlearn.includedir}", "--specs=nano.specs", "--specs=nosys.specs", "-Wl,--defsym=end=0x20010000"]
        return harness.Emulator(compile_text(text, core, compiler=gcc, flags=flags))

    return build


def net_source(activations, weights, biases):
    return c_generate_net_loadable(activations, weights, biases, prefix="net")


def test_network_matches_scikit_learn(generated, digits):
    pixels = digits[0] / 16
    mlp = MLPClassifier((16,), max_iter=100, random_state=0).fit(pixels[:1200], digits[1][:1200])
    mcu = generated(net_source(["relu", "softmax"], mlp.coefs_, mlp.intercepts_))
    given = Input(np.float32, 64, min_value=0, max_value=1)
    model = mcu.model("eml_net_predict_proba", "&net", given, 64, Output(np.float32, 10), 10)
    harness.assert_agrees(model, mlp.predict_proba, atol=1e-5, inputs=pixels[1200:])
    harness.assert_agrees(model, mlp.predict_proba, atol=1e-5, examples=2000)


def test_default_forest_is_caught_differing(generated, digits):
    """Its thresholds, which lie halfway between whole numbers, are cut to integers."""
    pixels = digits[0].astype(np.int16)
    forest = RandomForestClassifier(5, random_state=0).fit(pixels[:1200], digits[1][:1200])
    mcu = generated(emlearn.convert(forest).save(name="forest"))
    model = mcu.model("forest_predict", Input(np.int16, 64, min_value=0, max_value=16), 64)
    with pytest.raises(harness.CheckFailed) as caught:
        harness.assert_agrees(model, forest.predict, atol=0, inputs=pixels[1200:])
    assert mcu.call("forest_predict", caught.value.input, 64).value != forest.predict([caught.value.input])[0]
    print((model.run(pixels[1200:]).outputs[0] != forest.predict(pixels[1200:])).sum(), "of 597 differ")


def test_generated_build_of_the_sprayer(generated):
    """The first row of the table in the sprayer's README."""
    layers = [np.array(layer) for layer in json.loads(WEIGHTS.read_text())["tanh"]]
    source = net_source(["tanh"] * 3, [layer[:, :3].T for layer in layers], [layer[:, 3] for layer in layers])
    source += """
    void predict(const uint8_t bands[3], float out[2]) {
        const float scaled[3] = {bands[0] / 256.0f, bands[1] / 256.0f, bands[2] / 256.0f};
        eml_net_regress(&net, scaled, 3, out, 2);
    }"""
    mcu = generated(source, "cortex-m0plus")
    model = mcu.model("predict", Input(np.uint8, 3), Output(np.float32, 2))
    harness.assert_agrees(model, reference("tanh"), atol=1e-4, examples=2000)
    cycles = harness.assert_budget(model, seconds=0.117, clock_hz=2e6, seed=0, examples=500).max_cycles
    print(f"{mcu.image.flash_bytes / 1024:.1f} K, {cycles / 2e3:.1f} ms at 2 MHz")
