"""The release gate, end to end: pytest on real builds."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from folders import ROOT

# pytester unloads what a run imports, and compiled modules cannot be loaded twice.
import harness.emulator.emulator
import harness.gate.report
import harness.plugin.gate  # noqa: F401
from harness.cli import main as cli
from harness.gate.charts import failing_input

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


class Project:
    def __init__(self, pytester, compile_text, capsys):
        self.pytester, self.compile_text, self.capsys = pytester, compile_text, capsys
        self.write()

    def write(self, mark="", edit=lambda text: text):
        self.pytester.makepyfile(test_fw=edit(TESTS.replace("MARK", mark)))

    def image(self, core="cortex-m0plus", **changes):
        return self.compile_text(FIRMWARE % (BUILD | changes), core, name=f"build{len(changes)}")

    def run(self, *options, **changes):
        result = self.pytester.runpytest("-p", "no:cacheprovider", f"--mcu-firmware={self.image(**changes)}", *options)
        self.text = result.stdout.str() + result.stderr.str()
        return result.ret

    def save(self, *options, **changes):
        return self.run("--mcu-save-baseline=v1.json", *options, **changes)

    def gate(self, *options, **changes):
        return self.run("--mcu-baseline=v1.json", *options, **changes)

    def says(self, pattern):
        return re.search(pattern, self.text)

    def compare(self, *arguments):
        self.capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["mcu-harness", "compare", *arguments])
            status = cli.main()
        self.text = "".join(self.capsys.readouterr())
        return status

    @staticmethod
    def tests():
        return [entry["test"].partition("::")[2][:11] for entry in json.loads(Path("v1.json").read_text())["entries"]]


@pytest.fixture
def project(pytester, compile_text, capsys):
    made = Project(pytester, compile_text, capsys)
    assert made.save() == 0, made.text
    return made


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
    project.write("@pytest.mark.mcu_limits(cycles=2, outputs='identical')")
    assert project.gate("--mcu-limit=cycles=5%", nops=104) == 1
    assert project.says("1 failed, 3 passed")
    assert project.gate("--mcu-limit=error=1000%,decisions=50%,outputs=any", weight=91) == 1
    assert project.says("worse +outputs changed")
    assert project.gate("--mcu-limit=cycles=0.05") == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("mark", ["@pytest.mark.skip", "@lambda test: None", "@pytest.mark.skipif(True, reason='')"])
def test_check_that_is_gone_fails(project, mark):
    project.write(mark)
    assert project.gate("--junitxml=junit.xml") == project.gate("test_fw.py") == 1
    assert "did not run" in ElementTree.parse("junit.xml").find(".//failure").text


def test_failure_that_the_test_excuses_still_counts(project):
    project.write("@pytest.mark.xfail")
    assert project.gate("--mcu-limit=cycles=500%,flash=50%", nops=300) == 1
    assert project.says("no longer passes: predict takes")


def test_files_elsewhere_and_in_the_ini_file(project, tmp_path_factory):
    elsewhere = shutil.copy("v1.json", tmp_path_factory.mktemp("elsewhere"))
    assert project.run("--mcu-baseline", elsewhere) == 0
    project.pytester.makeini("[pytest]\nmcu_baseline = v1.json\nmcu_limit = cycles=2%")
    assert (project.run(nops=102), project.run(nops=110), project.save(nops=110), project.run(nops=110)) == (0, 1, 0, 0)


def test_only_the_command_line_may_leave_checks_out(project):
    for options in (["-k", "agrees"], ["test_fw.py::test_agrees"]):
        assert project.gate(*options) == 0
        assert project.says("PASSED: 1 check.*partial, as the command line left out 2")
    assert project.gate("-k", "nothing") == 1
    assert project.says("FAILED: 0 check")
    assert project.gate("--mcu-target=cortex-m0") == 1
    assert project.says("recorded on emulator, and ran on cortex-m0@emulator")
    project.pytester.makeini("[pytest]\naddopts = -k agrees")
    assert project.gate() == project.gate("--junitxml=agrees.xml") == 1


@pytest.fixture
def two_files(project):
    project.pytester.makepyfile(test_other="def test_call(mcu):\n    mcu.call('predict', [1, 2, 3, 4])")
    assert project.save() == 0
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
    two_files.write("@pytest.mark.slow")
    two_files.pytester.makeini(f"[pytest]\nmarkers = slow\naddopts = {ini}")
    assert two_files.gate(*typed) == status
    assert two_files.says("it did not run" if status else "partial, as the command line left out 1")


def test_deleted_test_or_file_is_never_left_out(two_files):
    two_files.write("@lambda test: None")
    assert two_files.gate("test_fw.py::test_agrees") == 1
    two_files.write()
    Path("test_other.py").unlink()
    assert two_files.gate("test_fw.py") == two_files.gate("--ignore=test_other.py") == 1


def test_other_target_is_left_out_only_by_the_command_line(project):
    assert project.save("--mcu-target=cortex-m0") == 0
    assert project.gate("--mcu-target=cortex-m0") == 0
    assert project.says("PASSED: 3 checks.*left out 3")
    project.pytester.makeini("[pytest]\nmcu_target = cortex-m0")
    assert project.gate() == 1


@pytest.mark.parametrize("option", ["--lf", "--sw"])
def test_rerun_leaves_out_only_what_it_does_not_run(two_files, option):
    def gate(baseline=("--mcu-baseline=v1.json",)):
        result = two_files.pytester.runpytest(f"--mcu-firmware={two_files.image()}", *baseline, option)
        two_files.text = result.stdout.str()
        return result.ret

    two_files.pytester.makeconftest("collect_ignore = ['test_other.py']")
    assert gate() == gate() == 1  # no test has failed before, so the option leaves nothing out
    two_files.pytester.makeconftest("")
    two_files.write(edit=lambda text: text.replace("cycles=200", "cycles=int('x')"))
    assert gate(baseline=()) != 0
    two_files.write()
    assert gate() == 0
    assert two_files.says("partial")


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
    project.write(edit=lambda _: GIVEN)
    assert project.save() == 0
    assert project.gate("--mcu-limit=outputs=identical", nops=99) == 0
    assert project.says("PASSED: 10 checks compared with the baseline\n")
    assert project.gate("-k", "tidy or 2", nops=110) == 1
    assert project.says(r"test_shared\[2\]: call in fixture shared of predict\n +worse")
    assert project.says(r"test_tidy: call of predict\n +worse")
    assert project.gate("-k", "given", nops=110) == 1
    assert project.says("budget #6 of predict\n +worse")


def test_both_options_on_one_file_keep_the_best(project):
    both = "--mcu-save-baseline=./v1.json"
    assert (project.gate(both, nops=101), project.gate(both, nops=102)) == (0, 1)


def test_nothing_measured_fails(project):
    project.write(edit=lambda text: f"{text}\ndef test_idle(mcu):\n    pass")
    assert project.gate("-k", "idle") == project.save("-k", "idle") == 1
    assert project.says("nothing was measured")


def test_partial_run_keeps_the_other_entries(project):
    everything = project.tests()
    for options in (["-k", "agrees"], ["test_fw.py::test_budget"]):
        assert project.save(*options, nops=90) == 0
        assert project.tests() == everything
    project.write("@pytest.mark.skip")
    assert (project.save(), project.tests()) == (0, everything)
    project.write("@lambda test: None")
    assert (project.save(), project.tests()) == (0, ["test_agrees", "test_own_ru"])


def test_failed_or_interrupted_run_saves_nothing(project):
    before = Path("v1.json").read_bytes()
    assert project.save(nops=300) == 1
    Path("test_fw.failures.json").unlink()
    assert project.save("--mcu-baseline=v1.json", nops=110) == 1
    project.write(edit=lambda text: f"{text}\ndef test_stop():\n    pytest.exit('stop', 0)")
    assert project.gate() == project.save(nops=90) == 1
    assert project.says("was not written: the run was interrupted")
    assert Path("v1.json").read_bytes() == before


def test_kill_while_saving_leaves_the_old_baseline(project):
    before = Path("v1.json").read_bytes()
    project.pytester.makeconftest("import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)")
    done = project.pytester.runpytest_subprocess(
        f"--mcu-firmware={project.image(nops=90)}", "--mcu-save-baseline=v1.json"
    )
    assert done.ret == -9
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
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    assert project.gate() == 1
    assert project.says(reason)


def test_baseline_as_an_editor_saves_it(project):
    Path("v1.json").write_text(Path("v1.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert project.gate() == 0


def test_compare_refuses_other_inputs(project):
    assert project.run("--mcu-save-baseline=v2.json") == 0
    assert project.compare("v1.json", "v2.json") == 2
    assert project.says("different inputs")


def test_xdist_and_coverage(project):
    options = ["-n2", f"--mcu-firmware={project.image(nops=104)}", "--mcu-baseline=v1.json", "--junitxml=junit.xml"]
    done = project.pytester.runpytest_subprocess(*options, "-k", "not budget", "--mcu-coverage=lcov.info")
    assert done.ret == 1
    done.stdout.fnmatch_lines(["FAILED: 2 checks compared with the baseline; partial, as * left out 1"])
    assert len(ElementTree.parse("junit.xml").findall(".//failure")) == 2
    assert re.search(r"main\.c\nDA:3,[1-9]", Path("lcov.info").read_text())


def test_simd_classifier_is_identical_and_faster(tmp_path):
    def run(build, *options):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "fixtures/cifar/test_cifar.py::test_whole_network_is_exact",
            *options,
        ]
        root, environment = ROOT, os.environ | {"CIFAR_BUILD": build}
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True).stdout

    run("plain", f"--mcu-save-baseline={tmp_path / 'plain.json'}")
    verdict = run("simd", f"--mcu-baseline={tmp_path / 'plain.json'}", "--mcu-limit=outputs=identical")
    assert re.search(r"better +worst cycles .* -[4-6]\d\.\d+%", verdict)


def test_on_a_board(project):
    options = ["--mcu-target=microbit@virtual", "-k", "budget"]
    assert project.save(*options, core="microbit") == 0
    assert project.gate(*options, core="microbit") == 0
    assert project.gate(*options, core="microbit", nops=104) == 1
    path = Path("v1.json")
    path.write_text(path.read_text().replace('"seed":', '"jitter_cycles": 3, "seed":'))
    assert project.gate(*options, core="microbit", nops=104) == 0


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.pictures, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.pictures += [dict(attributes)["alt"]] if tag == "img" else []

    def handle_data(self, data):
        self.text += data


def test_report_in_a_browser(project, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    assert project.gate("--mcu-report=report.html", nops=300) == 1
    # The frame reports what the browser made of the page: how many pictures have no size, and its text.
    Path("frame.html").write_text("""<iframe src="report.html" onload="const page = this.contentDocument;
        const broken = [...page.images].filter(image => !image.naturalWidth).length;
        document.body.textContent = broken + ' broken ' + page.body.innerText">""")
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
    options = [
        "--headless",
        "--disable-gpu",
        *quiet.split(),
        f"--user-data-dir={tmp_path}",
        "--allow-file-access-from-files",
    ]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [chromium, *options, "--dump-dom", Path("frame.html").absolute().as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout).text
    assert shown.strip().startswith("0 broken FAILED")
    assert all(
        text in shown for text in ("<script>alert(1)</script>", "Confusion matrix", "delay", "the budget is 200")
    )
    page = Page(Path("report.html").read_text())
    assert page.pictures == ["Firmware against reference", "Error", "Cycles", "x as bars"]
    assert not page.tags & {"script", "link", "iframe"}


@pytest.mark.parametrize(
    ("shape", "stream", "kind"),
    [
        ((3,), False, "bars"),
        ((200,), False, "waveform"),
        ((50, 3), True, "waveform"),
        ((8, 8), False, "image"),
        ((3, 9, 9), False, "image"),
    ],
)
def test_input_is_drawn_as_what_it_is(shape, stream, kind):
    assert failing_input(np.ones(shape), stream)[0] == kind
