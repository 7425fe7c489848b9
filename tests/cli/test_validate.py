"""`mcu-harness validate`, and the test that `init` writes for a network."""

import shlex
import subprocess
import sys
from pathlib import Path

import dense_network as network
import numpy as np
import pytest

from harness.cli import main as cli

LAYERS = "--layer dense=arena --layer dense=&arena[8]"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with the model files, and with synthetic data in a folder for each class."""
    monkeypatch.chdir(tmp_path)
    network.save_files(tmp_path)
    for number, row in enumerate(np.random.default_rng(0).normal(0, 1.5, (30, 6))):
        folder = Path("data", "abc"[network.float_outputs(row).argmax()])
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", row)

    def run(name, image, options=""):
        quick = ["--seed=0", "--effort=0.001"] * (name == "validate")
        monkeypatch.setattr(sys, "argv", ["mcu-harness", name, str(image), *shlex.split(options), *quick])
        return cli.main(), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("flags", [[], ["-DFROM_MAIN"]])
def test_needs_only_the_image(command, compile_text, flags):
    status, text = command("validate", network.firmware(compile_text, *flags))
    assert status == 0, text
    for part in ("exactly in all 3 layers: passed", "RESHAPE", "cycles: ", "stack: ", "112 bytes used", "PASSED"):
        assert part in text


def test_failure_gives_the_layer_and_a_report(command, compile_text):
    status, text = command("validate", network.firmware(compile_text, fault=2), "--report r.html")
    assert status == 1
    assert "layer 0 (FULLY_CONNECTED) is the first" in text
    assert "Layers, on the failing input" in text
    report = Path("r.html").read_text()
    assert "FAILED: 1 of 1" in report
    assert "layer 0 (FULLY_CONNECTED) is the first" in report


def test_allocation_that_failed(command, compile_text):
    status, text = command("validate", network.firmware(compile_text, "-DARENA=64"))
    assert (status, "AllocateTensors has failed" in text) == (1, True)


def test_options_of_the_emulator_apply_and_are_shown(command, compile_text):
    status, text = command("validate", network.firmware(compile_text), "--stub dense")
    assert (status, "with:" in text) == (1, True)


def test_no_old_report_outlives_an_error(command, compile_text):
    Path("r.html").write_text("PASSED")
    assert command("validate", network.firmware(compile_text), "--data nowhere --report r.html")[0] == 2
    assert "FAILED: found no" in Path("r.html").read_text()


def test_float_reference_and_data_add_statistics(command, compile_text):
    image = network.firmware(compile_text)
    status, text = command("validate", image, "--reference float.onnx --data data --threshold 1")
    assert status == 0, text
    for part in ("PASSED: 3 checks", "recall by class", "false accepts", "float SNR"):
        assert part in text
    assert command("validate", image, "--reference float.onnx --data data --limit min_snr_db=60")[0] == 1
    Path("other.tflite").write_bytes(network.tflite(False, [network.WEIGHTS[0], -network.WEIGHTS[1]]))
    assert command("validate", image, "--reference other.tflite --data data")[0] == 1


def test_function_of_another_runtime(command, compile_text):
    sound, faulty = (network.firmware(compile_text, fault=fault) for fault in (0, 2))
    assert command("validate", sound, f"predict --reference int8.tflite {LAYERS}")[0] == 0
    status, text = command("validate", faulty, f"predict --reference int8.tflite {LAYERS}")
    assert (status, "layer 0 (dense) is the first" in text) == (1, True)
    assert "only in the outputs" in command("validate", sound, "predict --reference int8.tflite --layer dense=arena")[1]
    scales = "--input-quantisation 0.05,3 --output-quantisation 0.25,-2"
    status, text = command("validate", sound, f"predict --reference float.onnx --data data {scales}")
    assert (status, "no layers: name them with --layer" in text) == (0, True)


@pytest.mark.parametrize(("gain", "status"), [("0.1f", 0), ("0.101f", 1)])
def test_float_firmware_gets_a_tolerance(command, compile_text, gain, status):
    image = compile_text(f"float mean(const float *x) {{ return (x[0] + x[1] + x[2]) * {gain}; }}")
    network.save_onnx("m.onnx", [("MatMul", "x w", "y")], ["n", 3], ["n", 1], w=np.full((3, 1), 0.1))
    assert command("validate", image, "mean --reference m.onnx")[0] == status


def test_on_a_stand_in_board(command, compile_text):
    image = network.firmware(compile_text, fault=1, core="mps2-an386")
    status, text = command("validate", image, "--target mps2-an386@virtual")
    assert (status, "Invoke is off by" in text, "layers need the emulator" in text) == (1, True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reference float.onnx", "pass --data"),
        ("--reference float.onnx --reference float.tflite", "at most one"),
        ("--limit min_recall=0.9", "need --data"),
        ("--data data --limit margin=1", "starts with min_ or max_"),
        ("--hop 3", "--hop describes"),
        ("--data nowhere", "correct the path"),
        ("predict", "pass --reference"),
        ("dense --reference int8.tflite", "a buffer of numbers for each"),
    ],
)
def test_what_cannot_be_checked_is_no_pass(command, compile_text, options, message):
    status, text = command("validate", network.firmware(compile_text), options)
    assert (status, message in text) == (2, True), text


def test_init_writes_the_same_checks(command, compile_text):
    assert command("init", network.firmware(compile_text, "-DFROM_MAIN"), "--reference float.onnx --data data")[0] == 0
    assert command("init", network.firmware(compile_text, fault=2), f"predict --reference int8.tflite {LAYERS}")[0] == 0
    text = subprocess.run([sys.executable, "-m", "pytest", "--mcu-effort=0.001"], capture_output=True, text=True).stdout
    assert "1 failed, 5 passed" in text
    assert "layer 0 (dense) is the first" in text


@pytest.mark.parametrize(("keeps", "status"), [("sum = *y", 0), ("", 1)])
def test_network_that_remembers_is_searched_as_a_stream(command, compile_text, keeps, status):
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
    seen, text = command("validate", compile_text(source), "add --reference sum.tflite --state sum")
    assert (seen, "Searched inputs against sum.tflite, exactly: passed" in text) == (status, True), text
