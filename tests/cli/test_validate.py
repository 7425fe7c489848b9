"""`mcu-harness validate`: the checks that it chooses, what it prints, and its exit status."""

import shlex
from pathlib import Path

import dense_network as network
import numpy as np
import pytest

from harness.cli.main import main
from harness.cli.validate.plan import synthetic_rows

LAYERS = "--layer dense=arena --layer dense=&arena[8]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("validate")
    network.save_files(path)
    network.save_data(path / "data")
    return path


@pytest.fixture
def validate(folder, monkeypatch, capsys):
    """Run the command among the model files and the data, and return its exit status and all that it has printed."""
    monkeypatch.chdir(folder)

    def run(image, options=""):
        status = main(["validate", str(image), *shlex.split(options), "--seed=0", "--effort=0.001"])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("flags", [[], ["-DFROM_MAIN"]])
def test_needs_only_the_image(validate, compile_text, flags):
    status, text = validate(network.firmware(compile_text, *flags))
    assert status == 0, text
    for part in ("exactly in all 3 layers: passed", "RESHAPE", "cycles: ", "stack: ", "112 bytes used"):
        assert part in text
    assert text.endswith("PASSED: 1 check\n")
    assert ("guess:" in text) == bool(flags)


def test_failure_gives_the_layer_and_a_report(validate, compile_text):
    status, text = validate(network.firmware(compile_text, fault=2), "--report r.html")
    assert status == 1
    assert "layer 0 (FULLY_CONNECTED) is the first" in text
    assert "Layers, on the failing input" in text
    report = Path("r.html").read_text()
    assert "FAILED: 1 of 1" in report
    assert "layer 0 (FULLY_CONNECTED) is the first" in report


def test_a_failed_search_tells_how_to_repeat_it(compile_text, capsys, monkeypatch):
    monkeypatch.setattr("random.randrange", lambda _: 7)
    assert main(["validate", str(network.firmware(compile_text, fault=2)), "--effort=0.001"]) == 1
    text = capsys.readouterr().out
    assert "by the search with seed=7," in text
    assert "To repeat this search, add --seed 7." in text


def test_allocation_that_failed(validate, compile_text):
    status, text = validate(network.firmware(compile_text, "-DARENA=64"))
    assert (status, "AllocateTensors has failed" in text) == (1, True)


def test_options_of_the_emulator_apply_and_are_shown(validate, compile_text):
    status, text = validate(network.firmware(compile_text), "--stub dense")
    assert (status, "with:" in text) == (1, True)


def test_no_old_report_outlives_an_error(validate, compile_text):
    Path("r.html").write_text("PASSED")
    assert validate(network.firmware(compile_text), "--data nowhere --report r.html")[0] == 2
    assert "FAILED: found no" in Path("r.html").read_text()


def test_float_reference_and_data_add_statistics(validate, compile_text):
    image = network.firmware(compile_text)
    status, text = validate(image, "--reference float.onnx --data data --threshold 1")
    assert status == 0, text
    for part in ("PASSED: 3 checks", "recall by class", "false accepts", "float SNR"):
        assert part in text
    assert validate(image, "--reference float.onnx --data data --limit min_snr_db=60")[0] == 1
    Path("other.tflite").write_bytes(network.tflite(False, [network.WEIGHTS[0], -network.WEIGHTS[1]]))
    assert validate(image, "--reference other.tflite --data data")[0] == 1


def test_function_of_another_runtime(validate, compile_text):
    sound, faulty = (network.firmware(compile_text, fault=fault) for fault in (0, 2))
    assert validate(sound, f"predict --reference int8.tflite {LAYERS}")[0] == 0
    status, text = validate(faulty, f"predict --reference int8.tflite {LAYERS}")
    assert (status, "layer 0 (dense) is the first" in text) == (1, True)
    scales = "--input-quantisation 0.05,3 --output-quantisation 0.25,-2"
    status, text = validate(sound, f"predict --reference float.onnx --data data {scales}")
    assert (status, "name them with --layer" in text, text.endswith(", of the outputs alone\n")) == (0, True, True)


def test_an_error_that_only_the_table_meets_is_a_failure(validate, compile_text):
    needle = 0
    for value in synthetic_rows(network.interpreter(network.firmware(compile_text)))[0][-1].view(np.uint8).tolist():
        needle = (needle * 31 + value) % 2**32
    status, text = validate(network.firmware(compile_text, f"-DNEEDLE={needle}u"))
    assert (status, "layers: passed" in text, "The inputs of this table: FAILED" in text) == (1, True, True), text


@pytest.mark.parametrize(("gain", "status"), [("0.1f", 0), ("0.101f", 1)])
def test_float_firmware_gets_a_tolerance(validate, compile_text, gain, status):
    image = compile_text(f"float mean(const float *x) {{ return (x[0] + x[1] + x[2]) * {gain}; }}")
    network.save_onnx("m.onnx", [("MatMul", "x w", "y")], ["n", 3], ["n", 1], w=np.full((3, 1), 0.1))
    seen, text = validate(image, "mean --reference m.onnx")
    assert (seen, "float32[3], searched from -1 to 1" in text) == (status, True)


def test_on_a_stand_in_board(validate, compile_text):
    image = network.firmware(compile_text, fault=1, core="mps2-an386")
    status, text = validate(image, "--target mps2-an386@virtual")
    assert (status, "Invoke is off by" in text, "layers need the emulator" in text) == (1, True, True)
    status, text = validate(image, f"predict --reference int8.tflite {LAYERS} --target mps2-an386@virtual")
    assert (status, "cannot show layers" in text) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reference float.onnx", "pass --data"),
        ("--reference float.onnx --reference float.tflite", "at most one"),
        ("--limit min_recall=0.9", "need --data"),
        ("--data data --limit margin=1", "starts with min_ or max_"),
        ("--range 0 900", "--range takes the least and then the greatest raw value of int8"),
        ("--hop 3", "--hop describes"),
        ("--data nowhere", "correct the path"),
        ("predict --reference int8.tflite --layer dense=arena", "one --layer for each"),
        ("predict --reference int8.tflite --interpreter app.network", "--interpreter is for TFLite Micro"),
        ("predict", "pass --reference"),
        ("dense --reference int8.tflite", "a buffer of numbers for each"),
    ],
)
def test_what_cannot_be_checked_is_no_pass(validate, compile_text, options, message):
    status, text = validate(network.firmware(compile_text), options)
    assert (status, message in text) == (2, True), text


@pytest.mark.parametrize(("keeps", "status"), [("sum = *y", 0), ("", 1)])
def test_network_that_remembers_is_searched_as_a_stream(validate, compile_text, keeps, status):
    """Each row that runs alone starts from 5, so only a stream shows firmware that forgets."""
    source = f"""
        signed char sum = 5;
        void add(const signed char *x, signed char *y) {{
            int total = sum + *x;
            *y = total > 127 ? 127 : total < -128 ? -128 : total;
            {keeps};
        }}
    """
    Path("sum.tflite").write_bytes(network.summing_tflite())
    seen, text = validate(compile_text(source), "add --reference sum.tflite --state sum")
    assert (seen, "Searched inputs against sum.tflite, exactly: passed" in text) == (status, True), text


@pytest.mark.parametrize("options", ["", "--data rows.npy"], ids=["search", "statistics"])
@pytest.mark.parametrize(("leak", "status"), [(0, 0), (1, 1)])
def test_state_that_the_reference_lacks_must_not_reach_the_output(validate, compile_text, options, leak, status):
    """Each row that runs alone finds the counter at 0, and is right."""
    source = f"int calls; float mean(const float *x) {{ return (x[0] + x[1] + x[2]) * 0.1f + {leak} * calls++; }}"
    network.save_onnx("m.onnx", [("MatMul", "x w", "y")], ["n", 3], ["n", 1], w=np.full((3, 1), 0.1))
    np.save("rows.npy", np.linspace(-1, 1, 30).reshape(10, 3))
    seen, text = validate(compile_text(source), f"mean --reference m.onnx --state calls {options}")
    assert (seen, "FAILED: 1 of 2" in text, "sequence" in text) == (status, bool(leak), True), text
