"""The command line itself: help, mistakes in arguments, and `mcu-harness inspect`."""

import subprocess
import sys

import pytest

from harness.cli.main import main

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
void predict(const int8_t *in, int32_t *out) { *out = *in; }
int sum(int x, int y) { return x + y; }
int report(const char *format, ...) { return *format; }
"""


def test_inspect(compile_text, capsys):
    image = str(compile_text(SOURCE))
    assert main(["inspect", image]) == 0
    text = capsys.readouterr().out
    callable_, _, refused = text.partition("Not callable")
    assert "cortex-m4, hard float" in text
    assert "void predict(const int8_t *in, int32_t *out)" in callable_
    assert "report takes a variable number" in refused
    assert main(["inspect", image, "SUM"]) == 0
    assert "predict" not in capsys.readouterr().out


def test_help_imports_nothing_slow():
    code = "from harness.cli.main import main; main(['--help'])"
    ran = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert "validate" in ran.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "numba", "pytest", "elftools", "unicorn", "capstone", "llvmlite", "serial"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "check a network against its model files"),
        ("validate a.elf --layer conv", "--layer: expected FUNCTION=BUFFER, got 'conv'"),
        ("init a.elf f --ram 0x20000000", "--ram: expected ORIGIN,LENGTH, got '0x20000000'"),
        ("init a.elf f --seed 1", "mcu-harness init: error: unrecognized arguments: --seed 1"),
    ],
)
def test_a_wrong_argument_is_told_the_right_form(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err


def test_an_unknown_kind_of_port_is_told_the_known_ones(tmp_path, capsys):
    assert main(["agent", str(tmp_path), "--port", "zephyr"]) == 2
    assert "one of blank, stm32-hal" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
