"""A recorded check that did not run fails the gate, unless something typed on the command line left it out."""

from pathlib import Path
from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("mark", ["@pytest.mark.skip", "@lambda test: None", "@pytest.mark.skipif(True, reason='')"])
def test_check_that_is_gone_fails(project, mark):
    project.write_tests(mark)
    assert project.gate("--junitxml=junit.xml") == project.gate("test_fw.py") == 1
    assert "did not run" in ElementTree.parse("junit.xml").find(".//failure").text


def test_only_the_command_line_may_leave_checks_out(project):
    for options in (["-k", "agrees"], ["test_fw.py::test_agrees"]):
        assert project.gate(*options) == 0
        assert project.says("PASSED: 1 check.*partial, as the command line left out 2")
    assert project.gate("-k", "nothing") == 1
    assert project.says("FAILED: 0 check")
    assert project.gate("--mcu-target=cortex-m0") == 1
    assert project.says("recorded on emulator, and ran on cortex-m0@emulator")
    project.write_ini("addopts = -k agrees")
    assert project.gate() == project.gate("--junitxml=agrees.xml") == 1


@pytest.fixture
def two_files(project):
    project.write("test_other.py", "def test_call(mcu):\n    mcu.call('predict', [1, 2, 3, 4])")
    assert project.save("test_other.py") == 0
    return project


@pytest.mark.parametrize(
    ("ini", "typed", "status"),
    [
        ("", ["-m", "not slow"], 0),
        ("", ["-knot budget"], 0),
        ("", ["--deselect", "test_fw.py::test_budget"], 0),
        ("", ["--ignore-glob=*other.py"], 0),
        ("", ["test_fw.py"], 0),
        ("-k 'not budget'", ["-m", "not slow"], 0),
        ("-k 'not budget'", ["-m", "not unused"], 1),
        ("-m 'not slow'", ["-k", "not own"], 1),
        ("-m 'not slow'", ["-k", "not slow", "-k", "test"], 1),
        ("--deselect test_fw.py::test_budget", ["--deselect", "test_fw.py::test_agrees"], 1),
        ("--ignore test_other.py", ["--ignore", "nothing.py", "."], 1),
        ("test_fw.py", ["-k", "test"], 1),
    ],
)
def test_partial_only_if_what_was_typed_leaves_out_this_check(two_files, ini, typed, status):
    two_files.write_tests("@pytest.mark.slow")
    two_files.write_ini(f"markers = slow\naddopts = {ini}")
    assert two_files.gate(*typed) == status
    assert two_files.says("it did not run" if status else "partial, as the command line left out 1")


def test_deleted_test_or_file_is_never_left_out(two_files):
    two_files.write_tests("@lambda test: None")
    assert two_files.gate("test_fw.py::test_agrees") == 1
    two_files.write_tests()
    Path("test_other.py").unlink()
    assert two_files.gate("test_fw.py") == two_files.gate("--ignore=test_other.py") == 1


def test_other_target_is_left_out_only_by_the_command_line(project):
    assert project.save("--mcu-target=cortex-m0") == 0
    assert project.gate("--mcu-target=cortex-m0") == 0
    assert project.says("PASSED: 3 checks.*left out 3")
    project.write_ini("mcu_target = cortex-m0")
    assert project.gate() == 1


@pytest.mark.parametrize("option", ["--lf", "--sw"])
def test_rerun_leaves_out_only_what_it_does_not_run(two_files, option):
    def gate(baseline=("--mcu-baseline=v1.json",)):
        result = two_files.run(f"--mcu-firmware={two_files.image()}", *baseline, option)
        two_files.text = result.stdout.str()
        return result.ret

    two_files.write("conftest.py", "collect_ignore = ['test_other.py']")
    assert gate() == gate() == 1  # no test has failed before, so the option leaves nothing out
    two_files.write("conftest.py", "")
    two_files.write_tests(edit=lambda text: text.replace("cycles=200", "cycles=int('x')"))
    assert gate(baseline=()) != 0
    two_files.write_tests()
    assert gate() == 0
    assert two_files.says("partial")


def test_nothing_measured_fails(project):
    project.write_tests(edit=lambda text: f"{text}\ndef test_idle(mcu):\n    pass")
    assert project.gate("-k", "idle") == project.save("-k", "idle") == 1
    assert project.says("nothing was measured")
