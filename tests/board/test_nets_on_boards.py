"""A sample of the CIFAR and time-delay examples' tests over serial, and the ways to choose a CIFAR build."""

import shutil
import subprocess
import sys

import pytest
from folders import ROOT

FIXTURES = ROOT / "fixtures"


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """One for all tests, so that they share builds."""
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("examples") / "fixtures")


def run(pytester, folder, selection, *options):
    return pytester.runpytest_subprocess(folder, "-k", selection, "--mcu-seed=1", "--mcu-effort=0.2", "-v", *options)


def test_cifar_on_a_board(pytester, copy):
    selection = "saturates and (conv1 or logits) or test_memory"  # conv1 has the largest buffers
    run(pytester, copy / "cifar", selection, "--mcu-target=stm32f4@virtual").assert_outcomes(passed=3)


def test_time_delay_on_a_board(pytester, copy):
    selection = "sigmoid and (stuck or cycles)"
    run(pytester, copy / "time_delay", selection, "--mcu-target=stm32f4@virtual").assert_outcomes(passed=2)


def test_either_cifar_build_runs_under_the_same_ids(pytester, copy, monkeypatch):
    def cycles(*options):
        result = run(pytester, copy / "cifar", "cycles and hidden", *options)
        result.stdout.fnmatch_lines(["*::test_cycles_of_a_layer[[]hidden[]] PASSED*"])
        row = next(line.split() for line in result.outlines if line.startswith("hidden "))
        assert row[1] == "cifar.elf"
        return int(row[5].replace(",", ""))

    command = [sys.executable, "-m", "fixtures.cifar.build", "plain"]
    plain = subprocess.run(command, cwd=copy.parent, capture_output=True, text=True, check=True).stdout.strip()
    monkeypatch.setenv("CIFAR_BUILD", "simd")
    assert cycles(f"--mcu-firmware={plain}") > 1.3 * cycles()
