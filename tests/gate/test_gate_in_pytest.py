"""The gate from end to end: pytest on real builds, with its options, JUnit, workers and `mcu-harness compare`."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from folders import ROOT
from gating import Releases
from in_process import workers


def test_same_image_passes_and_saves_the_same_bytes(project):
    before = Path("v1.json").read_bytes()
    assert project.gate() == 0
    assert project.says(r"PASSED: 3 checks compared with the baseline\n")
    assert project.gate("--mcu-seed=5", "--mcu-limit=outputs=identical,cycles=0") == 0
    assert project.save() == 0
    assert Path("v1.json").read_bytes() == before
    assert len(before) < 30_000


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"nops": 104}, r"worse +worst cycles +\d+ +\d+ +\+[23]\.\d+% +1%"),
        ({"weight": 89}, r"worse +worst error"),
        ({"weight": 91}, r"worse +(the decision changed|changed decisions)"),
        ({"frame": 24}, r"worse +worst stack"),
        ({"padding": 4100}, r"worse +flash"),
        ({"core": "cortex-m3"}, "not comparable: its core was 'cortex-m0plus'"),
    ],
)
def test_regression_fails_and_reaches_junit(project, change, found):
    assert project.gate("--junitxml=junit.xml", "--mcu-results=now.json", **change) == 1
    assert project.says(found)
    junit = ElementTree.parse("junit.xml")
    assert junit.findall(".//testcase[@classname='gate']/failure")
    assert junit.findall(".//property[@name='mcu.predict.max_cycles']")
    verdict = project.text.partition("mcu-harness gate")[2].partition("\n")[2].partition("\n===")[0]
    assert project.compare("v1.json", "now.json") == 1
    assert project.text.strip() == verdict.strip()


def test_improvement_passes_and_is_listed(project):
    assert project.gate("--mcu-limit", "outputs=identical", "--mcu-results=now.json", nops=80) == 0
    assert project.says(r"better +worst cycles")
    assert project.says(r"delay +cycles +102 +82 +-20")
    assert project.compare("v1.json", "now.json", "--markdown") == 0
    assert project.says(r"\| delay \| bytes \| 202 \| 162 \| -40 \|")
    assert project.says(re.escape(r"` test_fw.py::test_own_run[<script>alert(1)</script>\|x]: run of predict `"))


def test_limits_by_metric_and_by_test(project):
    assert project.gate("--mcu-limit=cycles=5%", nops=104) == 0
    assert project.gate("--mcu-limit=error=1000%,decisions=50%", weight=91) == 1  # test_own_run scores its outputs
    assert project.gate("--mcu-limit=error=1000%,decisions=50%,outputs=any", weight=91) == 0
    project.write_tests("@pytest.mark.mcu_limits(cycles=2, outputs='identical')")
    assert project.gate("--mcu-limit=cycles=5%", nops=104) == 1
    assert project.says("1 failed, 3 passed")
    assert project.gate("--mcu-limit=error=1000%,decisions=50%,outputs=any", weight=91) == 1
    assert project.says("worse +outputs changed")
    assert project.gate("--mcu-limit=cycles=0.05") == pytest.ExitCode.USAGE_ERROR


def test_failure_that_the_test_excuses_still_counts(project):
    project.write_tests("@pytest.mark.xfail")
    assert project.gate("--mcu-limit=cycles=500%,flash=50%", nops=300) == 1
    assert project.says("no longer passes: predict takes")


def test_files_elsewhere_and_in_the_ini_file(project, tmp_path_factory):
    elsewhere = shutil.copy("v1.json", tmp_path_factory.mktemp("elsewhere"))
    assert project.check("--mcu-baseline", elsewhere) == 0
    project.write_ini("mcu_baseline = v1.json\nmcu_limit = cycles=2%")
    assert (project.check(nops=102), project.check(nops=110)) == (0, 1)
    assert project.check("--mcu-save-baseline=other.json", nops=110) == 1  # only a save over the baseline accepts
    assert (project.save(nops=110), project.check(nops=110)) == (0, 0)


GIVEN = """
import pytest, harness, numpy as np
from hypothesis import given, settings, strategies as st

@settings(max_examples=6, derandomize=False)
@given(x=st.integers(0, 255), y=st.integers(0, 255))
def test_given(mcu, x, y):
    mcu.call("predict", [x, y, 0, 0])
    harness.assert_budget(mcu.model("predict", harness.Input(np.uint8, 4)), cycles=999, inputs=[[x, y, 0, 0]])

@pytest.fixture(scope="module")
def shared(request):
    with harness.Emulator(request.config.getoption("mcu_firmware")[0]) as mcu:
        mcu.call("predict", [1, 2, 3, 4])
        yield mcu

@pytest.mark.parametrize("n", [1, 2])
def test_shared(shared, n):
    pass

@pytest.fixture
def tidy(mcu):
    yield
    mcu.call("predict", [4, 3, 2, 1])

def test_tidy(tidy):
    pass
"""


def test_each_check_under_given_and_calls_in_fixtures(project):
    project.write_tests(edit=lambda _: GIVEN)
    assert project.save() == 0
    assert project.gate("--mcu-limit=outputs=identical", nops=99) == 0
    assert project.says("PASSED: 10 checks compared with the baseline\n")
    assert project.gate("-k", "tidy or 2", nops=110) == 1
    assert project.says(r"test_shared\[2\]: call in fixture shared of predict\n +worse")
    assert project.says(r"test_tidy: call of predict\n +worse")
    assert project.gate("-k", "given", nops=110) == 1
    assert project.says("budget #6 of predict\n +worse")


def test_compare_refuses_other_inputs(project):
    assert project.check("--mcu-save-baseline=v2.json") == 0
    assert project.compare("v1.json", "v2.json") == 2
    assert project.says("different inputs")


def test_xdist_and_coverage(project):
    options = [
        *workers(2),
        f"--mcu-firmware={project.image(nops=104)}",
        "--mcu-baseline=v1.json",
        "--junitxml=junit.xml",
    ]
    done = project.run(*options, "-k", "not budget", "--mcu-coverage=lcov.info")
    assert done.ret == 1
    done.stdout.fnmatch_lines(["FAILED: 2 checks compared with the baseline; partial, as * left out 1"])
    assert len(ElementTree.parse("junit.xml").findall(".//failure")) == 2
    assert re.search(r"main\.c\nDA:3,[1-9]", Path("lcov.info").read_text())


def test_simd_classifier_is_identical_and_faster(compile_text, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from fixtures.cifar.build import build
    from fixtures.cifar.test_cifar import classifier, clouds

    project = Releases(compile_text, tmp_path, "", {}, lambda mcu: classifier(mcu).run(clouds(1)))
    project.image = lambda kind: build(kind, "cortex-m4")
    assert project.save(kind="plain").gate("outputs=identical", kind="simd"), project.text
    assert re.search(r"better +worst cycles .* -[4-6]\d\.\d+%", project.text)


def test_on_a_board(project):
    options = ["--mcu-target=microbit@virtual", "-k", "budget"]
    assert project.save(*options, core="microbit") == 0
    assert project.gate(*options, core="microbit") == 0
    assert project.gate(*options, core="microbit", nops=104) == 1
    path = Path("v1.json")
    path.write_text(path.read_text().replace('"seed":', '"jitter_cycles": 3, "seed":'))
    assert project.gate(*options, core="microbit", nops=104) == 0
