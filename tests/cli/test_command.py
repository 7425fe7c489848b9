"""`mcu-harness inspect` and `init`."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli import main as cli

SOURCE = """
#include <stdint.h>
struct sample { int16_t x, y[2]; };
volatile int *gain, value = 2;
void setup(void) { gain = &value; }
void predict(const int8_t *in, int32_t *out) { for (int i = 0; i < 37; i++) out[i % 5] = in[i] * *gain; }
int sum(struct sample s, uint8_t by) { return (s.x + s.y[1]) * by; }
int tick(void) { return ++value; }
int report(const char *format, ...) { return *format; }
"""


@pytest.fixture
def command(compile_text, monkeypatch, capsys):
    def run(name, *rest):
        monkeypatch.setattr(sys, "argv", ["mcu-harness", name, str(compile_text(SOURCE)), *rest])
        return cli.main(), "".join(capsys.readouterr())

    return run


def test_inspect(command):
    status, text = command("inspect")
    callable_, _, refused = text.partition("Not callable")
    assert status == 0
    assert "cortex-m4, hard float" in text
    assert "void predict(const int8_t *in, int32_t *out)" in callable_
    assert "report takes a variable number" in refused
    assert "predict" not in command("inspect", "SUM")[1]


def test_init_writes_tests_that_pass_and_overwrites_nothing(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "null pointer" in command("init", "predict")[1]
    written = Path("test_predict.py").read_text()
    assert command("init", "predict", "--setup", "setup") == (
        2,
        "mcu-harness: test_predict.py exists already; rename or delete it\n",
    )
    assert Path("test_predict.py").read_text() == written

    Path("test_predict.py").unlink()
    assert [command("init", *rest)[0] for rest in (["predict", "--setup", "setup"], ["sum"], ["tick"])] == [0, 0, 0]
    assert "Input(np.int8, 37),  # in\n        Output(np.int32, 5),  # out" in Path("test_predict.py").read_text()
    assert "3 passed" in subprocess.check_output([sys.executable, "-m", "pytest", "--mcu-effort=0.01"], text=True)
