"""`tflite_micro` finds the tensors and the state of an interpreter. These tests use stand-ins for it."""

import pytest
from folders import SOURCES

import harness

pytestmark = pytest.mark.quick


def test_interpreter_as_a_model(compiler):
    image = harness.build(SOURCES / "interpreter.cpp", "cortex-m4", compiler=compiler)
    mcu = harness.Emulator(image)
    with pytest.raises(harness.HarnessError, match="AllocateTensors"):
        harness.tflite_micro(mcu)
    mcu.call("setup")
    model = harness.tflite_micro(mcu)
    described = [(str(t.dtype), t.shape, t.scale, t.zero_point) for t in model.inputs + model.outputs]
    assert described == [("int8", (2, 3), 0.5, -1), ("int8", (2,), 0.25, 3), ("float32", (1,), 1, 0)]
    rows = [[[1, 2, 3], [4, 5, 6]], [[-8, 0, 9], [0, 0, -9]]]
    assert [output.tolist() for output in model.run(rows).outputs] == [[[3, 6], [9, -9]], [[0.5], [-4]]]
    with pytest.raises(harness.Fault, match=r"(?s)error status 1.*row 1"):
        model.run([rows[0], [[77, 0, 0], [0, 0, 0]]])
    assert harness.tflite_micro(mcu, "interpreter").run(rows).outputs[1].tolist() == [[0.5], [-4]]


@pytest.mark.parametrize("where", ["emulator", "qemu"])
def test_network_that_remembers_gives_independent_rows(require, where):
    image = harness.build(SOURCES / "remembering.cpp", require(f"microbit@{where}"))
    with harness.Emulator(image) if where == "emulator" else harness.Board(image, where, board="microbit") as mcu:
        model = harness.tflite_micro(mcu)
        assert model.stream([[1], [2], [3]]).outputs[0].ravel().tolist() == [1, 4, 8]
        assert model.run([[1], [2], [3]]).outputs[0].ravel().tolist() == [1, 2, 3]
        harness.assert_agrees(model, lambda x: x, raw=True, inputs=[[1], [2], [3]])
