"""Structs, names and variables, in the emulator and over serial."""

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Fault, HarnessError, Input, Output, Scratch

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "structs.c"
LAYER = {"mode": "FIRST", "clamp": {"min": -50, "max": 50}, "weights": [2, 30], "bias": [1, -1]}


@pytest.fixture(scope="module", params=["clang", "gcc", "board"])
def opened(request):
    if request.param == "board":
        mcu = harness.Board(harness.build(SOURCE, "mps2-an386"), "virtual", board="mps2-an386")
    else:
        compiler = request.getfixturevalue("gcc") if request.param == "gcc" else None
        mcu = harness.Emulator(harness.build(SOURCE, "cortex-m4", compiler=compiler))
    with mcu:
        yield mcu, mcu.mark()


@pytest.fixture
def target(opened):
    opened[0].reset(opened[1])
    return opened[0]


def test_nested_structs_pointers_and_names(target):
    scratch = {"buffer": Scratch(8), "size": 8}
    call = target.call("dense", scratch, out=Output(np.int16, 2), layer=LAYER, **{"in": [3, 4]})
    assert (call.value, call.outputs[0].tolist()) == (1, [7, 50])
    assert target.call("through", {"buffer": np.int8([1, 2, -3]), "size": 3}).value == -3
    assert target.call("second", [{"min": 1, "max": 2}, {"min": 3, "max": 4}], [[10], [20]]).value == 24


def test_scratch_that_is_too_short(target):
    with pytest.raises(Fault, match=r"overrun.*scratch\.buffer"):
        target.call("dense", {"buffer": Scratch(4), "size": 4}, LAYER, [3, 4], Output(np.int16, 2))


def test_structs_come_back_as_dicts(target):
    assert target.call("spread", {"x": 5, "y": 3, "on": 1}).value == {"min": 2, "max": 9}
    assert target.call("mirror", {"x": 5, "y": -3, "on": 1}, Output(dict)).outputs == [{"x": -3, "y": 5, "on": 0}]


def test_inputs_and_outputs_inside_structs(target):
    layer = LAYER | {"weights": Input(np.int16, 2), "bias": Input(np.int8, 2)}
    model = target.model("dense", {"buffer": Scratch(8), "size": 8}, layer, [3, 4], Output(np.int16, 2))
    assert model.run([[1, 1], [2, 2]], [[0, 0], [1, -1]]).outputs[0].tolist() == [[3, 4], [7, 7]]

    model = target.model("spread", {"y": Input(np.int16), "x": Input(np.int16), "on": 1})
    results = model.run([1, 2], [10, 20])
    assert model.output_names == ["return value.min", "return value.max"]
    assert [output.tolist() for output in results.outputs] == [[9, 18], [12, 23]]
    assert results.values["max"].tolist() == [12, 23]

    out = {"x": Output(np.int16), "y": 0, "on": 0}
    assert target.model("mirror", {"x": 0, "y": Input(np.int16), "on": 0}, out).run([4]).outputs[0].tolist() == [4]


def test_return_value_as_a_scaled_output(target):
    out = Output(np.int16, 2)
    scratch = {"buffer": Scratch(8, fill=0), "size": 8}
    model = target.model("dense", scratch, LAYER, Input(np.int16, 2), out, returns=Output(np.int32, scale=0.5))
    harness.assert_agrees(model, lambda x: ([[7, 50]], [0.5]), inputs=[[3, 4]])


def test_pointer_in_a_constant_struct_moves_in_a_stream_only(target):
    model = target.model("next", by=Input(np.int16), state={"cursor": [1, 10, 100], "total": 0})
    for _ in range(2):
        assert model.stream([1, 2, 3]).outputs[0].tolist() == [1, 21, 321]
        assert model.run([1, 2, 3]).outputs[0].tolist() == [1, 2, 3]


def test_variables_and_functions_as_arguments(target):
    target.write("settings.weights", "table")
    out = target.call("dense", {"buffer": "arena", "size": 8}, "&settings", "&table[1]", Output(np.int16, 2)).outputs[0]
    assert out.tolist() == [5, 5]
    assert target.read("arena", 8).view(np.int32).tolist() == [57, 74]
    assert target.call("apply", "twice", 4).value == 8


def test_read_and_write(target):
    assert target.read("settings.clamp") == {"min": -5, "max": 5}
    assert (target.read("table").tolist(), target.read("table[2]"), target.read("limit")) == ([7, 8, 9], 9, 99)
    target.call("setup")
    target.write("input->data.int8", [3, 0, 0, -4])
    target.write("latest[1]", {"x": 1, "y": 2, "on": 0})
    target.write("latest[1].on", 1)
    target.call("step")
    assert (target.read("score"), target.read("*input->data.int8")) == (-12, 3)
    assert target.read("latest")[1] == {"x": 1, "y": 2, "on": 1}
    assert target.read("input") == target.read("&first")
    assert target.read(target.read("&table"), 2, np.int16).tolist() == [7, 8]
    target.reset()
    assert target.read("score") == 0


def test_model_that_lives_at_variables(target):
    target.call("setup")
    model = target.model("step", Input(np.int8, 4, at="input->data.int8"), Output(np.int32, at="score"))
    rows = [[2, 0, 0, 3], [0, 0, 0, 1], [1, 1, 1, -1]]
    assert model.run(rows).outputs[0].tolist() == [6, 0, -1]
    assert (target.read("score"), target.read("arena").any()) == (0, False)
    assert model.stream(rows).outputs[0].tolist() == [6, 6, -1]
    assert target.call("step", Output(np.int16, 3, at="table")).outputs[0].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clamp": {"min": 0}}, r"layer\.clamp lacks the field 'max'"),
        ({"wieghts": 0}, "did you mean 'weights'"),
        ({"mode": "LAST"}, "one of SUM, FIRST"),
        ({"bias": [1, 2, 3]}, r"shape \(2,\), but got shape \(3,\)"),
        ({"bias": [1, 200]}, "outside int8"),
        ({"weights": np.zeros(2)}, "points at int16, but got float64"),
        ({"weights": "arena"}, "gives the address of int8_t"),
        ({"clamp": 3}, "takes a dict with min, max"),
    ],
)
def test_bad_struct(target, change, message):
    with pytest.raises(HarnessError, match=message):
        target.call("dense", None, LAYER | change, None, None)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda mcu: mcu.call("twice", y=1), "'y' is unknown or given twice, 'x' is missing"),
        (lambda mcu: mcu.call("twice", 1, x=1), "given twice"),
        (lambda mcu: mcu.read("scor"), "did you mean 'score'"),
        (lambda mcu: mcu.read("input->count"), "input is a null pointer"),
        (lambda mcu: mcu.read("table[3]"), "has 3 items"),
        (lambda mcu: mcu.read("table + 1"), "expected a variable"),
        (lambda mcu: mcu.read("score.x"), "has no fields"),
        (lambda mcu: mcu.read("table", 4), "room for 6 bytes"),
        (lambda mcu: mcu.write("table", [1, 2]), r"has the shape \(3,\)"),
        (lambda mcu: mcu.write("limit", 1), "RAM"),
        (lambda mcu: mcu.write("latest[0].on", 2), "has 1 bits"),
        (lambda mcu: mcu.write("first.data", {"int8": 0, "real": 0}), "one union"),
        (lambda mcu: mcu.write("settings", LAYER), "lasts for one call"),
        (lambda mcu: mcu.model("step", Input(np.uint8, 8, at="arena")), "holds int8, but got uint8"),
        (lambda mcu: mcu.model("step", Input(np.int8, 4, at="arena")), r"'&arena\[0\]'"),
        (lambda mcu: mcu.model("step", Input(np.int8, 9, at="first.data.int8")), "room for 8"),
        (lambda mcu: mcu.model("step", Input(np.int32, at="limit")).run([1]), "RAM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(target, action, message):
    with pytest.raises(HarnessError, match=message):
        action(target)
