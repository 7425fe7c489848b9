"""The robot and the motes over serial. Their whole folders take minutes there, so these are the cheaper tests."""

import re

import pytest
from folders import ROOT

FIXTURES = ROOT / "fixtures"


@pytest.fixture
def run(pytester):
    def run(folder, selection, *targets):
        options = [f"--mcu-target={target}" for target in targets]
        return pytester.runpytest_subprocess(FIXTURES / folder, "-k", selection, "-rP", "-pno:cacheprovider", *options)

    return run


def test_robot_learns_on_a_stand_in(run):
    result = run("canyonero", "learns_each_command or drives_agree", "microbit@virtual")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["step *learner.elf *microbit@virtual *"])


@pytest.mark.parametrize("target", ["microbit@virtual", "atmega128@simavr"])
def test_motes_learn_on_stand_ins_as_in_the_emulator(run, require, target):
    result = run("motes", "small_network", "cortex-m0@emulator", require(target))
    result.assert_outcomes(passed=2)
    evaluations = dict(re.findall(r"learned NAND on (\S+) in (\d+) evaluations", result.stdout.str()))
    assert int(evaluations[target]) == int(evaluations["cortex-m0@emulator"]) > 1
