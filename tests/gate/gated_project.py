"""A small pytest project with three checks of one model, and releases of its firmware."""

import json
import re

from in_process import PytestProject

from harness.cli.main import main

FIRMWARE = """
#include <stdint.h>
__attribute__((noinline)) static void delay(void) { __asm__ volatile(".rept %(nops)d\\n nop\\n .endr"); }
int32_t predict(const uint8_t x[4]) {
    volatile uint8_t frame[%(frame)d];
    frame[0] = x[0];
    __asm__ volatile("" : : "r"(frame));
    delay();
    return (%(weight)d * frame[0] - 77 * x[1] + 31 * x[2] - 50 * x[3]) >> 4;
}
__asm__(".section .text.padding, \\"ax\\"\\n .space %(padding)d\\n .text");
"""
BUILD = {"nops": 100, "frame": 16, "weight": 90, "padding": 4000}
TESTS = """
import numpy as np, pytest, harness

def reference(x):
    return x @ [90.3, -77.0, 31.0, -50.0] / 16

@pytest.fixture
def model(mcu):
    return mcu.model("predict", harness.Input(np.uint8, 4))

def test_agrees(model):
    harness.assert_agrees(model, reference, atol=100, decision=lambda y: y > 0, max_changed=10**6, examples=400)

MARK
def test_budget(model):
    harness.assert_budget(model, cycles=200, examples=50)

@pytest.mark.parametrize("name", ["<script>alert(1)</script>|x"])
def test_own_run(model, name):
    assert model.run([[20, 40, 3, 4]]).outputs[0][0] < 0
"""


class GatedProject(PytestProject):
    """Each run returns its exit status, and leaves what it printed in `text`. Keywords change the `BUILD`."""

    def __init__(self, folder, monkeypatch, capsys, compile_text):
        super().__init__(folder, monkeypatch, capsys)
        self._compile_text = compile_text

    def write_tests(self, mark="", edit=lambda text: text):
        """Write the tests, with `mark` above test_budget."""
        self.write("test_fw.py", edit(TESTS.replace("MARK", mark)))

    def write_ini(self, lines):
        self.write("pytest.ini", f"[pytest]\n{lines}")

    def image(self, core="cortex-m0plus", **changes):
        return self._compile_text(FIRMWARE % (BUILD | changes), core, name=f"build{len(changes)}")

    def check(self, *options, **changes):
        result = self.run("-p", "no:cacheprovider", f"--mcu-firmware={self.image(**changes)}", *options)
        self.text = result.stdout.str() + result.stderr.str()
        return result.ret

    def save(self, *options, **changes):
        return self.check("--mcu-save-baseline=v1.json", *options, **changes)

    def gate(self, *options, **changes):
        return self.check("--mcu-baseline=v1.json", *options, **changes)

    def compare(self, *arguments):
        self._capsys.readouterr()
        status = main(["compare", *arguments])
        self.text = "".join(self._capsys.readouterr())
        return status

    def says(self, pattern):
        return re.search(pattern, self.text)

    def saved_tests(self):
        """Return the start of the name of each test in the baseline."""
        entries = json.loads((self.folder / "v1.json").read_text())["entries"]
        return [entry["test"].partition("::")[2][:11] for entry in entries]
