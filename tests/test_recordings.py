import wave

import numpy as np
import pytest

import harness
from harness import HarnessError, Input
from harness.sensors import load

FLOATS = Input(np.float32, 3)
ROWS = [[1.5, -2, 3], [1000, 0.25, 6]]


@pytest.fixture
def csv(tmp_path):
    def read(text, spec=FLOATS, encoding="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return load(tmp_path / "log.csv", spec, **options).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3\n1000,0.25,6",
        "\ufeffa,b,c\r\n1.5,-2,3\r\n1e3,.25,+6\r\n",
        "a;b;c\n1,5;-2;3\n1.000;0,25;6\n",
        "a\tb\tc\n1,5\t-2\t3\n1000\t0,25\t6\n",
        'a,b,c\n"1,5",-2,3\n1000,"0,25",6\n',
        'a,b,c\n1.5,\u22122,3\n"1,000",0.25,6\n',
        "Field log, plot 7,,\n2026\n\na,b,c\nV,V,V\n\n1.5, -2, 3,\n,,\n1000, 0.25, 6,\n\n",
        "sep=;\nRate;100;Hz\na;b;c\n1.5;-2;3\na;b;c\n1000;0.25;6\n",
        "time,a,b,c,note\n12:00,1.5,-2,3,wet\n12:01,1000,0.25,6\n",
        "# logger 2\n1.5 -2 3\n1000   0.25 6\n",
    ],
)
def test_csv_as_people_save_it(csv, text):
    assert csv(text) == ROWS


def test_heading_in_a_windows_code_page(csv):
    assert csv("\u00b0C,b,c\n1.5,-2,3\n1000,0.25,6", encoding="cp1252") == ROWS


def test_chosen_columns(csv):
    text = "time,Red,note,green\n12:00:01,1,dry,2\n12:00:02,3,,4\n"
    assert csv(text, Input(np.uint8, 2), columns=["green", "red"]) == [[2, 1], [4, 3]]
    assert csv(text, Input(np.uint8), columns=[1]) == [1, 3]


def test_samples_are_cut_into_windows(csv):
    assert csv("1,2\n3,4\n5,6\n7,8", Input(np.int8, (2, 2))) == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    assert csv("x\n1\n2\n3\n4", Input(np.int8, 2)) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("1;1,000;2\n3;4;5", Input(np.int16, 3), "log.csv:1: 1,000 may have a decimal mark or a thousands separator"),
        ("volts\n1,5\n2,5", Input(np.float32, 2), "if its commas are decimal marks"),
        ("1,2,3\n4,300,6", Input(np.uint8, 3), "log.csv:2 has the value 300, outside uint8"),
        ("1,2,3\n4,5.5,6", Input(np.uint8, 3), "log.csv:2 has the value 5.5"),
        ("a,b,c\n1,n/a,3\n4,5,6", FLOATS, "log.csv:2: expected a number, got 'n/a'"),
        ("1,oops,3\n4,5,6", FLOATS, "log.csv:1: expected a number"),
        ("x\nNaN\n4", Input(np.float32), "log.csv:2: expected a number"),
        ("x\nabout 3\n4", Input(np.float32), "log.csv:2: expected a number"),
        ("1,2,3\n4,5,6\n7,8", FLOATS, "log.csv:3: expected 3 cells"),
        ("1,2\n4,5,6\n7,8,9", FLOATS, "log.csv:1: expected 3 cells"),
        ("1,2,3\n4,5,6\nTotal,7,9", FLOATS, "got 'Total'"),
        ("1,2,3,4", FLOATS, "4 columns.*columns="),
        ("1\n2\n3\n4", FLOATS, "no multiple"),
        ("a,b,c\n", FLOATS, "no numbers"),
        ("rate;100\na;b\n", FLOATS, "no numbers below its headings"),
    ],
)
def test_csv_that_is_unclear_or_wrong(csv, text, spec, message):
    with pytest.raises(HarnessError, match=message):
        csv(text, spec)


def test_decimal_mark_can_be_stated(csv):
    assert csv("1;1,000;2", decimal=",") == [[1, 1, 2]]
    assert csv("1;1,000;2", decimal=".") == [[1, 1000, 2]]
    assert csv("volts\n1,5\n2,5", Input(np.float32), decimal=",") == [1.5, 2.5]


def test_numpy_files(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.savez(tmp_path / "b.npz", x=ROWS, y=[0, 1])
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    assert load(tmp_path / "a.npy", FLOATS).tolist() == load(tmp_path / "b.npz", FLOATS, key="x").tolist() == ROWS
    for name, spec, message in [
        ("b.npz", FLOATS, r"\['x', 'y'\]"),
        ("a.npy", Input(np.int8, 3), "outside int8"),
        ("objects.npy", FLOATS, "never unpickled"),
        ("gone.npy", FLOATS, "No such file"),
        ("a.mat", FLOATS, "cannot tell the format"),
    ]:
        with pytest.raises(HarnessError, match=message):
            load(tmp_path / name, spec)


@pytest.mark.parametrize(("width", "top"), [(2, 32767), (3, 2**23 - 1)])
def test_wav(tmp_path, width, top):
    path = tmp_path / "sound.WAV"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, width, 16_000, 0, "NONE", ""))
        file.writeframes(b"".join(n.to_bytes(width, "little", signed=True) for n in (1, -2, top)))
    assert load(path, Input(np.int32, 2)).tolist() == [[1, -2], [top, 0]]
    with pytest.raises(HarnessError, match="outside int8"):
        load(path, Input(np.int8, 2))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(HarnessError, match="cut short"):
        load(path, Input(np.int32, 2))


def test_checks_take_a_path(tmp_path, compile_text):
    (tmp_path / "log.csv").write_text("x\n1\n2\n")
    model = harness.Emulator(compile_text("int twice(int x) { return 2 * x; }")).model("twice", Input(np.int32))
    assert harness.assert_agrees(model, lambda x: 2 * x, inputs=tmp_path / "log.csv").inputs_tried == 2
