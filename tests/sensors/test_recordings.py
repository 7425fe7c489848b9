"""Single files of recordings, all synthetic: CSV as people save it, NumPy and audio, whole and damaged."""

import contextlib
import wave
from functools import partial

import numpy as np
import pytest
import soundfile

import harness
from harness import HarnessError, Input
from harness.sensors import load

pytestmark = pytest.mark.quick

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
        "Field log, plot 7,,\n2026\n\na,b,c\n\n1.5, -2, 3,\n,,\n1000, 0.25, 6,\n\n",
        "sep=;\nRate;100;Hz\na;b;c\n1.5;-2;3\na;b;c\n1000;0.25;6\n",
        "time,a,b,c,note\n12:00,1.5,-2,3,wet\n12:01,1000,0.25,6\n",
        ",a,b,c\n0,1.5,-2,3\n1,1000,0.25,6\n",
        ",0,1,2\n0,1.5,-2,3\n,0,1,2\n1,1000,0.25,6\n",
        "Colour,,Light\na,b,c\n1.5,-2,3\n#7,8,9\n\ufeffa,b,c\n1000,0.25,6\n",
        'a,b,c,note\n1.5,-2,3,"two\nlines"\n1000,0.25,6,\n',
        "Field log,,\n,,\n1.5,-2,3\r1000,0.25,6",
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
        (",red,green\n0,100,200\n1,101,201", FLOATS, "2 columns of readings"),
        ("red,green\n0,100,200\n1,101,201", FLOATS, "log.csv:1 names 2 of 3 columns"),
        ("a,b,c\n0x10,0x20,0x30\n1,2,3", FLOATS, "log.csv:2: expected a number, got '0x10'"),
        ("0x10,0x20,0x30\n1,2,3", FLOATS, "log.csv:1: expected a number"),
        ("a,b,c\nV,mV,V\n1,2,3", FLOATS, "log.csv:2: expected a number, got 'V'.*header_lines=2"),
        ("OVF,OVF,OVF\n1,2,3", FLOATS, "log.csv:1: expected a number"),
        ("x\nOVF\n1", Input(np.float32), "log.csv:2: expected a number"),
        ("1,2,3\na,b,c\n4,5,6", FLOATS, "log.csv:2: expected a number"),
        ("a,b,c\n1,2,3\n#N/A,5,6", FLOATS, "log.csv:3: expected a number"),
        ("a,b,c\n1,2,3\n1e999,1_0,6", FLOATS, "log.csv:3: expected a number"),
        ("t,a,b,c\n0:00,1,2,3\n0:01,4,5,60:02,7,8,9\n0:03,1,2,3", FLOATS, "log.csv:3: expected 4 cells"),
        ("t,a,b,c\n0:00,1,2,3\n0:01,4,5,6\nTotal,5,7,9", FLOATS, "log.csv:4: 'Total' starts a summary"),
        ('a,b,c,note\n1,2,3,dry\n1,2,3,"wet\n4,5,6,dry', FLOATS, "log.csv:3: .*quotation marks"),
        ("12 mV\n13\n14", Input(np.float32), "log.csv:1: expected a number"),
        ("2,30\n4", Input(np.float32, 2), "log.csv:2: expected 2 cells"),
        ("1,OVF,3\na,b,c\n4,5,6\n7,8,9", FLOATS, "log.csv:1: expected a number"),
        (
            "0,1,2\n4,5,6",
            FLOATS,
            r"log.csv:1 may be the columns' numbers.*header_lines=1\), and otherwise header_lines=0",
        ),
        ("0\n0.0\n1.5", Input(np.float32), "log.csv:1 may be the columns' numbers"),
        ("a,b,c\n", FLOATS, "no numbers"),
        (",0,1,2\n", FLOATS, "no numbers below its headings"),
    ],
)
def test_csv_that_is_unclear_or_wrong(csv, text, spec, message):
    with pytest.raises(HarnessError, match=message):
        csv(text, spec)


def test_header_lines_can_be_stated(csv):
    assert csv("a,b,c\nV,V,V\n1,2,3\na,b,c\nV,V,V\n4,5,6", header_lines=2, columns=["c", "b", "a"]) == [
        [3, 2, 1],
        [6, 5, 4],
    ]
    assert csv("0,1,2\n0,1,2\n4,5,6", header_lines=1) == [[0, 1, 2], [4, 5, 6]]


def test_first_line_that_counts_up_from_zero_can_be_data(csv):
    assert csv("0,1,2\n4,5,6", header_lines=0) == csv("a,b,c\n0,1,2\n4,5,6") == [[0, 1, 2], [4, 5, 6]]
    assert csv("0\n3\n1.5", Input(np.float32)) == [0, 3, 1.5]


def test_a_title_above_one_column(csv):
    assert csv("Field log\n\nvolts\n1\n2", Input(np.int8)) == [1, 2]


def test_wide_integers_are_exact(csv):
    assert csv(f"x\n{2**64 - 1}\n1", Input(np.uint64)) == [2**64 - 1, 1]


def test_a_long_file_keeps_every_line_and_names_a_late_one(csv):
    rows = [[n, n + 0.5, -n] for n in range(20_000)]
    text = "a;b;c\n" + "".join(f"{a};{b};{c}\n".replace(".", ",") for a, b, c in rows)
    assert csv(text) == rows
    with pytest.raises(HarnessError, match=r"log\.csv:20002: expected a number, got '1\.5'"):
        csv(text + "1;1.5;1\n")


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


def test_columns_of_a_numpy_file_cannot_be_chosen(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    with pytest.raises(HarnessError, match="are for a CSV file"):
        load(tmp_path / "a.npy", FLOATS, columns=[2, 1, 0])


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


@pytest.mark.parametrize("form", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_audio_is_the_same_at_any_depth(tmp_path, form, subtype):
    shares = np.array([[-1, 0.5, 0], [0.25, -0.125, 0.75], [0, 0, 0]])
    soundfile.write(tmp_path / "a.wav", shares[:2], 8000, subtype, format=form)
    assert load(tmp_path / "a.wav", Input(np.int16, (3, 3))).tolist() == [(shares * 32768).tolist()]
    assert load(tmp_path / "a.wav", Input(np.float32, (3, 3), min_value=-1, max_value=1)).tolist() == [shares.tolist()]


def test_8_bit_audio_has_its_silence_in_the_middle(tmp_path):
    soundfile.write(tmp_path / "a.wav", [-1, 0.5], 8000, "PCM_U8")
    assert load(tmp_path / "a.wav", Input(np.uint8, 3)).tolist() == [[0, 192, 128]]
    assert load(tmp_path / "a.wav", Input(np.int8, 3)).tolist() == [[-128, 64, 0]]


def test_float_audio_beyond_full_scale_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", [1, 1.5], 8000, "FLOAT")
    with pytest.raises(HarnessError, match=r"reaches 1\.5"):
        load(tmp_path / "a.wav", Input(np.int16))


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.wav", "a.flac"])
def test_damage_anywhere_is_no_other_exception(tmp_path, name):
    path, rows = tmp_path / name, np.arange(12, dtype=np.int16).reshape(4, 3)
    write = {".npy": np.save, ".npz": np.savez_compressed}.get(path.suffix, partial(soundfile.write, samplerate=8000))
    write(path, rows)
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index])
        with pytest.raises(HarnessError):
            load(path, Input(np.int16, 3))
        path.write_bytes(whole[:index] + b"(" + whole[index + 1 :])
        with contextlib.suppress(HarnessError):
            assert load(path, Input(np.int16, 3)).shape[1:] == (3,)


def test_checks_take_a_path(tmp_path, compile_text):
    (tmp_path / "log.csv").write_text("x\n1\n2\n")
    model = harness.Emulator(compile_text("int twice(int x) { return 2 * x; }")).model("twice", Input(np.int32))
    assert harness.assert_agrees(model, lambda x: 2 * x, inputs=tmp_path / "log.csv").inputs_tried == 2
