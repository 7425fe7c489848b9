"""What saving does to a baseline's file, and what a damaged file does to the gate."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.gate import storage


def test_file_survives_reading_and_writing(searched):
    assert storage.dump(storage.load(searched.path, "baseline")) == searched.path.read_text()
    assert json.loads(searched.path.read_text())["version"] == 2


def test_partial_run_keeps_the_other_entries(project):
    everything = project.saved_tests()
    for options in (["-k", "agrees"], ["test_fw.py::test_budget"]):
        assert project.save(*options, nops=90) == 0
        assert project.saved_tests() == everything
    project.write_tests("@pytest.mark.skip")
    assert (project.save(), project.saved_tests()) == (0, everything)
    project.write_tests("@lambda test: None")
    assert (project.save(), project.saved_tests()) == (0, ["test_agrees", "test_own_ru"])


def test_failed_or_interrupted_run_saves_nothing(project):
    before = Path("v1.json").read_bytes()
    assert project.save(nops=300) == 1
    Path("test_fw.failures.json").unlink()
    assert project.save("--mcu-baseline=v1.json", nops=110) == 1
    project.write_tests(edit=lambda text: f"{text}\ndef test_stop():\n    pytest.exit('stop', 0)")
    assert project.gate() == project.save(nops=90) == 1
    assert project.says("was not written: the run was interrupted")
    assert Path("v1.json").read_bytes() == before


def test_kill_while_saving_leaves_the_old_baseline(project):
    before = Path("v1.json").read_bytes()
    project.write("conftest.py", "import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)")
    options = [f"--mcu-firmware={project.image(nops=90)}", "--mcu-save-baseline=v1.json", "-k", "own_run"]
    assert subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True).returncode == -9
    assert Path("v1.json").read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (None, "is missing"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace('"cycles": ', '"cycles": -'), "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"entries": []}), "is damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "newer format"),
        (lambda text: text.replace('"version": 2', '"version": 0'), "is damaged"),
        (lambda text: text.replace('"tried"', '"fixed"'), "is damaged"),
        (lambda text: text.replace('"image": "', '"image": "0'), "is damaged"),
        (lambda text: text.replace("test_budget", "test_agrees").replace('"budget"', '"agreement"'), "doubled"),
        (lambda text: text.replace('"kind": "baseline"', '"kind": "results"'), "holds a run's results"),
        (lambda text: text.replace('"inputs": ["', '"inputs": ["999 '), "is damaged"),
    ],
)
def test_bad_baseline_fails(project, damage, reason):
    path = Path("v1.json")
    if damage:
        path.write_text(damage(path.read_text()))
    else:
        path.unlink()
    assert project.gate("-k", "own_run") == 1
    assert project.says(reason)


def test_baseline_as_an_editor_saves_it(project):
    Path("v1.json").write_text(Path("v1.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert project.gate() == 0
