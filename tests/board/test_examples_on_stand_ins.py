"""The examples' own tests, unchanged, over a serial line. All of them would take minutes there, so this is a sample."""

import re
import shutil
import subprocess
import sys

import pytest
from folders import ROOT


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A copy of the examples, so that nothing is saved among them. All tests have the same, and so share builds."""
    return shutil.copytree(ROOT / "fixtures", tmp_path_factory.mktemp("examples") / "fixtures")


@pytest.fixture
def run(pytester, require, examples):
    def run_pytest(example, selection, *targets, options=()):
        options = [*options, *(f"--mcu-target={require(target)}" for target in targets)]
        return pytester.runpytest_subprocess(
            examples / example, "-k", selection, "--mcu-seed=1", "--mcu-effort=0.2", "-v", "-rP", *options
        )

    return run_pytest


# One test needs the emulator, and five need cycles, which QEMU lacks.
@pytest.mark.parametrize(
    ("target", "skipped"), [("microbit@virtual", 1), ("microbit@qemu", 6), ("stm32f4@qemu", 6), ("atmega128@simavr", 1)]
)
def test_sprayer(run, target, skipped):
    result = run("sprayer", "", target)
    result.assert_outcomes(passed=14 - skipped, skipped=skipped)
    result.stdout.fnmatch_lines([f"On {target}, cycles are*"])
    result.stdout.no_fnmatch_line("*measured on a board*")


def test_robot_learns(run):
    result = run("canyonero", "learns_each_command or drives_agree", "microbit@virtual")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["step *learner.elf *microbit@virtual *"])


def test_motes_learn_as_in_the_emulator(run):
    targets = ["cortex-m0@emulator", "microbit@virtual", "atmega128@simavr"]
    result = run("motes", "small_network", *targets)
    result.assert_outcomes(passed=3)
    evaluations = dict(re.findall(r"learned NAND on (\S+) in (\d+) evaluations", result.stdout.str()))
    assert [evaluations[target] for target in targets] == [evaluations[targets[0]]] * 3
    assert int(evaluations[targets[0]]) > 1


def test_cifar(run):
    selection = "saturates and (conv1 or logits) or test_memory"  # conv1 has the largest buffers
    run("cifar", selection, "stm32f4@virtual").assert_outcomes(passed=3)


def test_time_delay(run):
    run("time_delay", "sigmoid and (stuck or cycles)", "stm32f4@virtual").assert_outcomes(passed=2)


def test_either_cifar_build_runs_under_the_same_ids(run, examples, monkeypatch):
    def cycles(*options):
        result = run("cifar", "cycles and hidden", options=options)
        result.stdout.fnmatch_lines(["*::test_cycles_of_a_layer[[]hidden[]] PASSED*"])
        row = next(line.split() for line in result.outlines if line.startswith("hidden "))
        assert row[1] == "cifar.elf"
        return int(row[5].replace(",", ""))

    command = [sys.executable, "-m", "fixtures.cifar.build", "plain"]
    plain = subprocess.run(command, cwd=examples.parent, capture_output=True, text=True, check=True).stdout.strip()
    monkeypatch.setenv("CIFAR_BUILD", "simd")
    assert cycles(f"--mcu-firmware={plain}") > 1.3 * cycles()
