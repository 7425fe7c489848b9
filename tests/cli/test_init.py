"""`mcu-harness init` writes tests that run, for functions and for networks."""

from pathlib import Path

import dense_network as network
import pytest
from in_process import PytestProject

from harness.checks.context import context
from harness.cli.main import main

SOURCE = """
#include <stdint.h>
struct sample { int16_t x, y[2]; };
volatile int *gain, value = 2;
void setup(void) { gain = &value; }
void predict(const int8_t *in, int32_t *out) { for (int i = 0; i < 37; i++) out[i % 5] = in[i] * *gain; }
int sum(struct sample s, uint8_t by) { return (s.x + s.y[1]) * by; }
int tick(void) { return ++value; }
int look_up(const uint8_t *in, const uint8_t *table) { return table[in[0] / 16] + in[40]; }
"""
EFFORT = 0.001


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder, and return its exit status and all that it has printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(context, "effort", EFFORT)

    def run(image, words):
        return main(["init", str(image), *words.split()]), "".join(capsys.readouterr())

    return run


def test_a_fault_is_told_and_nothing_is_overwritten(init, compile_text):
    image = compile_text(SOURCE)
    assert "null pointer" in init(image, "predict")[1]
    written = Path("test_predict.py").read_text()
    assert "stack_bytes=0" in written
    refusal = "mcu-harness: test_predict.py exists already; rename or delete it\n"
    assert init(image, "predict --setup setup") == (2, refusal)
    assert Path("test_predict.py").read_text() == written


def test_a_buffer_grows_as_far_as_any_input_reaches(init, compile_text):
    status, text = init(compile_text(SOURCE), "look_up")
    assert (status, "fails" in text) == (0, False), text
    assert "Input(np.uint8, 41),  # in\n        Input(np.uint8, 16),  # table" in Path("test_look_up.py").read_text()


def test_the_written_tests_pass_sound_firmware_and_fail_faulty(init, compile_text, tmp_path, monkeypatch, capsys):
    image = compile_text(SOURCE)
    assert [init(image, words)[0] for words in ("predict --setup setup", "sum", "tick")] == [0, 0, 0]
    assert "Input(np.int8, 37),  # in\n        Output(np.int32, 5),  # out" in Path("test_predict.py").read_text()
    Path("test_predict.py").rename("test_function.py")

    network.save_files(tmp_path)
    network.save_data(tmp_path / "data")
    assert init(network.firmware(compile_text, "-DFROM_MAIN"), "--reference float.onnx --data data")[0] == 0
    layers = "--layer dense=arena --layer dense=&arena[8]"
    assert init(network.firmware(compile_text, fault=2), f"predict --reference int8.tflite {layers}")[0] == 0

    project = PytestProject(tmp_path, monkeypatch, capsys)
    text = project.run("--tb=line", f"--mcu-effort={EFFORT}", "--mcu-seed=0").stdout.str()
    assert "1 failed, 8 passed" in text
    assert "FAILED test_predict.py::test_agrees_on_searched_inputs" in text
    assert "layer 0 (dense) is the first" in text
