"""Folders and patterns of synthetic files, alone and as the inputs of checks."""

import tracemalloc

import numpy as np
import pytest
import soundfile
from PIL import Image

import harness
from harness import HarnessError, Input
from harness.sensors import Dataset

pytestmark = pytest.mark.quick

WINDOW = Input(np.int16, 4)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 15


@pytest.fixture
def put(tmp_path):
    def write(name, values, rate=8000, subtype=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".wav":
            soundfile.write(path, np.array(values, np.int16), rate, subtype)
        elif path.suffix in (".npy", ".npz"):
            (np.save if path.suffix == ".npy" else np.savez)(path, values)
        elif isinstance(values, str):
            path.write_text(values)
        else:
            Image.fromarray(values).save(path)
        return path

    return write


def test_audio_with_labels_from_folders(put, tmp_path):
    put("yes/a.wav", [1, 2, 3, 4, 5])
    put("no/b.WAV", [6, 7], subtype="PCM_24")
    put("no/._b.txt", "").rename(tmp_path / "no" / "._b.wav")
    put("README.md", "notes")
    data = Dataset(tmp_path, WINDOW, sample_rate=8000)
    rows = [[6, 7, 0, 0], [1, 2, 3, 4], [5, 0, 0, 0]]
    assert (np.asarray(data).tolist(), data.labels.tolist(), data.classes) == (rows, [0, 1, 1], {"no": 0, "yes": 1})
    for index in (slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(3, 9), -1):
        assert data[index].tolist() == rows[index]
    assert data.source(2) == f"{tmp_path / 'yes' / 'a.wav'}, from sample 4"
    assert Dataset(tmp_path, WINDOW, classes=["yes", "stop", "no"]).labels.tolist() == [2, 0, 0]
    assert Dataset(tmp_path, WINDOW, classes={"yes": 1, "no": 1}).labels.tolist() == [1, 1, 1]
    assert Dataset(tmp_path / "y*" / "*.wav", WINDOW).labels is None


def test_folders_named_by_number_are_not_sorted_as_text(put, tmp_path):
    for name in ("10", "2"):
        put(f"{name}/a.npy", [1, 2, 3, 4])
    data = Dataset(tmp_path, WINDOW)
    assert (data.labels_for(11).tolist(), data.labels_for(10)) == ([10, 2], None)


@pytest.mark.parametrize(("hop", "starts"), [(2, [1, 3, 5]), (3, [1, 4]), (7, [1])])
def test_a_channel_and_a_hop(put, hop, starts):
    path = put("a.wav", [[-n, n] for n in range(1, 8)])
    expected = [[n if n < 8 else 0 for n in range(start, start + 4)] for start in starts]
    assert Dataset(path, WINDOW, channel=1, hop=hop)[:].tolist() == expected


def test_images(put):
    path = put("a.png", PIXELS)
    for spec, options, expected in [
        (Input(np.uint8, (2, 3, 3)), {}, PIXELS),
        (Input(np.int8, (1, 2, 3, 3)), {}, PIXELS[None].astype(int) - 128),
        (Input(np.float64, (2, 3, 3), min_value=0, max_value=1), {}, PIXELS / 255),
        (Input(np.uint8, (2, 3)), {"channel": 1}, PIXELS[..., 1]),
    ]:
        assert Dataset(path, spec, **options)[0].tolist() == expected.tolist()
    wide = np.arange(30, dtype=np.uint8).reshape(2, 5, 3)
    assert Dataset(put("b.bmp", wide), Input(np.uint8, (3, 2, 5)))[0].tolist() == wide.transpose(2, 0, 1).tolist()


def test_numpy_files_hold_one_input_or_many(put, tmp_path):
    put("a.npy", [1, 2, 3, 4])
    put("b.npz", [[5] * 4, [6] * 4])
    assert Dataset(tmp_path, WINDOW)[:][:, 0].tolist() == [1, 5, 6]


@pytest.mark.parametrize(
    ("files", "spec", "options", "message"),
    [
        ([], WINDOW, {}, "found no"),
        ([("a.wav", [1])], WINDOW, {"sample_rate": 16_000}, "a.wav is sampled at 8,000 Hz, not 16,000"),
        ([("a.wav", [1]), ("b.wav", [1], 16_000)], WINDOW, {}, "sample rate of .*b.wav is 16000"),
        ([("a.wav", [1]), ("b.wav", [1], 8000, "PCM_24")], Input(np.int32, 4), {}, "sample format of .*b.wav"),
        ([("a.wav", [[1, 2]])], WINDOW, {}, "2 channels,.*channel=0"),
        ([("a.wav", [1])], WINDOW, {"channel": 1}, "has 1 channel,"),
        ([("a.wav", [1])], WINDOW, {"hop": 0}, "hop must be"),
        ([("a.wav", [])], WINDOW, {}, "a.wav holds no recordings"),
        ([("a.wav", [1]), ("b.mp3", "")], WINDOW, {}, "b.mp3 is not a WAV"),
        ([("a.wav", [1]), ("b.npy", [1])], WINDOW, {}, "different kinds"),
        ([("up/a.wav", [1])], WINDOW, {"classes": ["down"]}, r"folders \['up'\]"),
        ([("a.npy", [1, 2, 3, 4])], WINDOW, {"hop": 2}, "take no hop="),
        ([("a.npy", [1, 2, 3])], WINDOW, {}, r"a.npy has the shape \(3,\)"),
        ([("a.npy", [1, 2, 3, 1 << 20])], WINDOW, {}, "a.npy has the value 1048576"),
        ([("a.png", PIXELS)], Input(np.uint8, (3, 2, 3)), {}, "3 pixels wide and 2 high"),
        ([("a.png", np.full((2, 2), 999, np.uint16))], Input(np.uint16, (2, 2)), {}, "more than 8 bits"),
        ([("a.png", "text")], Input(np.uint8, (2, 2)), {}, "a.png is damaged"),
    ],
)
def test_what_does_not_fit_is_named(put, tmp_path, files, spec, options, message):
    for file in files:
        put(*file)
    with pytest.raises(HarnessError, match=message):
        Dataset(tmp_path, spec, **options)[:]


@pytest.fixture(scope="module")
def mcu(compile_text):
    source = """
    void scores(const short *x, short *y) { y[0] = x[0]; y[1] = x[1] == 77 ? 0 : x[1]; }
    short first(const short *x) { return x[0]; }"""
    return harness.Emulator(compile_text(source))


def test_a_check_takes_a_folder_and_names_the_failing_file(put, tmp_path, mcu):
    model = mcu.model("scores", WINDOW, harness.Output(np.int16, 2))
    put("a/one.wav", [5, 1])
    assert harness.assert_agrees(model, lambda x: x[:, :2], inputs=str(tmp_path)).inputs_tried == 1
    put("b/two.wav", [1, 5, 0, 0, 1, 77])
    with pytest.raises(harness.CheckFailed, match=r"(?s)two\.wav,\s+from\s+sample\s+4"):
        harness.assert_agrees(model, lambda x: x[:, :2], inputs=tmp_path / "*" / "*.wav")


def test_statistics_take_their_labels_from_the_folders(put, tmp_path, mcu):
    model = mcu.model("scores", WINDOW, harness.Output(np.int16, 2))
    put("a/one.wav", [5, 1])
    put("b/two.wav", [1, 5, 0, 0, 1, 77])
    found = harness.assert_statistics(model, lambda x: x[:, :2], tmp_path, max_accuracy_loss=0.5)
    assert (found.accuracy, found.reference_accuracy) == (2 / 3, 1)
    put("aa/spare.wav", [5, 1])
    with pytest.raises(HarnessError, match=r"needs labels=.*classes="):
        harness.assert_statistics(model, lambda x: x[:, :2], tmp_path, max_accuracy_loss=0.5)


def test_a_check_does_not_hold_the_whole_data_set(put, mcu):
    model = mcu.model("first", Input(np.int16, 16_000))
    data = Dataset(put("long.wav", np.arange(22_000)), model.inputs[0], hop=1)
    harness.assert_agrees(model, lambda x: x[:, 0], inputs=data[:2])
    tracemalloc.start()
    try:
        assert harness.assert_agrees(model, lambda x: x[:, 0], inputs=data).inputs_tried == 6001
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(data) * 32_000 / 2


def test_load_takes_folders_and_the_options_of_a_data_set(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.arange(12, dtype=np.int16).reshape(6, 2), 8000)
    spec = Input(np.int16, 4)
    assert harness.sensors.load(tmp_path, spec, channel=1, hop=2).tolist() == [[1, 3, 5, 7], [5, 7, 9, 11]]
    assert harness.sensors.load(tmp_path / "a.wav", spec, columns=[0]).tolist() == [[0, 2, 4, 6], [8, 10, 0, 0]]
    with pytest.raises(harness.HarnessError, match="8,000 Hz"):
        harness.sensors.load(tmp_path / "a.wav", spec, channel=0, sample_rate=16_000)
    with pytest.raises(harness.HarnessError, match="for one CSV file"):
        harness.sensors.load(tmp_path, spec, decimal=",")
