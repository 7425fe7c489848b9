"""The plugin's fixtures, options, closing table and saved failures, in whole runs of pytest."""

import json
import re
from textwrap import dedent

import pytest
from in_process import PytestProject, workers

COUNTER = "int step(int x) { static int total = START; return total += x; }"
HEADER = "import harness, numpy as np, pytest\nfrom hypothesis import given, settings, strategies as st\n"


@pytest.fixture
def image(compile_text):
    return lambda start=0, core="cortex-m0plus": compile_text(
        COUNTER, core, flags=[f"-DSTART={start}"], name=f"from{start}"
    )


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return PytestProject(tmp_path, monkeypatch, capsys)


@pytest.fixture
def run(project):
    """A function that writes the modules that it is given by name, and runs pytest."""

    def run(*arguments, **modules):
        for name, text in modules.items():
            project.write(f"{name}.py", HEADER + dedent(text))
        return project.run("-p", "no:cacheprovider", *arguments)

    return run


def table(result):
    lines = result.outlines[next(i for i, line in enumerate(result.outlines) if "= mcu-harness =" in line) + 2 :]
    return [line.split() for line in lines if "@emulator" in line]


def test_each_module_gets_its_own_image(run, image):
    def module(start, scope):
        return f"""
        @pytest.fixture(scope="{scope}")
        def firmware(): return {str(image(start))!r}
        @pytest.mark.parametrize("again", range(2))
        def test(mcu, again): assert mcu.call("step", 1).value == {start + 1}
        """

    result = run(test_a=module(10, "module"), test_b=module(20, "session"), test_c=module(10, "function"))
    result.assert_outcomes(passed=6)
    assert [row[:4] for row in table(result)] == [
        ["step", "from10.elf", "cortex-m0plus@emulator", "4"],
        ["step", "from20.elf", "cortex-m0plus@emulator", "2"],
    ]


def test_state_does_not_pass_between_tests_or_examples(run, project, image):
    module = f"""
    import shutil, time
    def test_marks(mcu):
        mcu.call("step", 5)
        mcu.mark()
    def test_closes(mcu):
        with mcu: assert mcu.call("step", 0).value == 0
    @pytest.fixture
    def started(mcu):
        mcu.call("step", 100)
        return mcu
    @pytest.mark.parametrize("again", range(2))
    @settings(max_examples=4)
    @given(x=st.integers(1, 9))
    def test_examples(started, again, x):
        assert started.call("step", x).value == 100 + x
        started.mark()
    class TestMethod:
        @settings(deadline=1)
        @given(x=st.booleans())
        def test_slow_example(self, mcu, x):
            time.sleep(0.01)
            assert mcu.call("step", 1).value == 1
    def test_rebuilds(mcu, firmware):
        shutil.copy({str(image(7))!r}, firmware)
    def test_sees_the_new_image(mcu):
        assert mcu.call("step", 0).value == 7
    """
    (project.folder / "app.elf").write_bytes(image().read_bytes())
    run("--mcu-firmware", "app.elf", test_it=module).assert_outcomes(passed=7)


@pytest.mark.parametrize("processes", [0, 2])
def test_targets_and_the_table(run, project, processes):
    project.write("app.c", "int twice(short x) { return 2 * x; }")
    module = """
    @pytest.fixture(scope="module")
    def firmware(board): return harness.build("app.c", board)
    @pytest.mark.parametrize("part", range(3))
    def test(mcu, board, part):
        assert mcu.core == board.core
        model = mcu.model("twice", harness.Input(np.int16))
        harness.assert_agrees(model, lambda x: 2 * x + part / 4, atol=1, inputs=range(10))
    """
    result = run(*workers(processes), "--mcu-target", "cortex-m0@emulator", "--mcu-target=cortex-m4", test_it=module)
    result.assert_outcomes(passed=6)
    assert sorted(table(result)) == [
        ["twice", "app.elf", "cortex-m0@emulator", "30", "0.5", "4", "4", "4", "0", "4", "0"],
        ["twice", "app.elf", "cortex-m4@emulator", "30", "0.5", "3", "3", "3", "0", "4", "0"],
    ]


def test_ini_twins_with_an_image_per_core(run, project, image):
    (project.folder / "m4.elf").write_bytes(image(4, "cortex-m4").read_bytes())
    project.write(
        "pytest.ini", f"[pytest]\nmcu_target =\n cortex-m0\n cortex-m4\nmcu_firmware =\n {image()}\n cortex-m4=m4.elf"
    )
    module = "def test(mcu): assert mcu.call('step', 0).value == int(mcu.core[-1])"
    run(test_it=module).assert_outcomes(passed=2)
    run("--mcu-target=cortex-m0").assert_outcomes(passed=1)


def test_options_fixture_and_a_board_of_the_tests_own(run, image):
    module = """
    @pytest.fixture
    def mcu_options(): return {"max_cycles": 1}
    @pytest.mark.parametrize("board", ["cortex-m3"])
    def test(mcu):
        with pytest.raises(harness.Fault, match="(?s)within 1 cycles.*cortex-m3"): mcu.call("step", 1)
    """
    run(f"--mcu-firmware={image()}", "--mcu-target=cortex-m0", test_it=module).assert_outcomes(passed=1)


def test_failure_shows_the_users_code_only(run, image):
    module = "def test(mcu): harness.assert_agrees(mcu.model('step', harness.Input(np.int8)), abs)"
    result = run(f"--mcu-firmware={image()}", test_it=module)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E * step is off by 2*", "E *input: *-1", "E *reproduce:*"])
    result.stdout.no_fnmatch_line("*run_check*")


def test_missing_firmware_fails_and_does_not_skip(run):
    result = run(test_it="def test(mcu): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*no firmware*--mcu-firmware*"])


@pytest.mark.parametrize("processes", [0, 2])
def test_image_that_no_test_took_fails_the_run(run, image, processes):
    overriding = f"@pytest.fixture\ndef firmware(): return {str(image(1))!r}\ndef test(firmware): pass"
    result = run(f"--mcu-firmware={image()}", *workers(processes), test_a=overriding)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["FAILED: no test took *from0.elf*"])
    assert (
        run(f"--mcu-firmware={image()}", *workers(processes), test_b="def test(firmware): pass").ret
        == pytest.ExitCode.OK
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mcu-firmware=gone.elf"], "no file*gone.elf"),
        (["--mcu-target=cortex-m9"], "choose one of"),
        (["--mcu-seed=x"], "a whole number"),
        (["--mcu-effort=0"], "a number of at least"),
        (["--mcu-target=nucleo@COM3"], "no core, board or board folder"),
        (["--mcu-firmware=cortex-m4=test_it.py"], "would not be tested"),
        (["--mcu-firmware=test_it.py"] * 2, "given twice"),
    ],
)
def test_bad_option(run, options, message):
    result = run(*options, test_it="def test(): pass")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{message}*"])


def test_unused_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile("""
        import sys
        def test(): assert "harness.plugin" in sys.modules and not {"numpy", "numba", "unicorn"} & set(sys.modules)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= mcu-harness =*")


NEEDLE = """
import os
from hypothesis import strategies as st
@pytest.mark.parametrize("limit", [50, 60])
def test(mcu, limit):
    model = mcu.model("step", harness.Input(np.int8))
    inputs = st.integers(0, int(os.environ["MOST"]))
    harness.assert_agrees(model, lambda x: np.minimum(x, limit), inputs=inputs)
def test_expected(mcu):
    with pytest.raises(harness.CheckFailed):
        harness.assert_agrees(mcu.model("step", harness.Input(np.int8)), abs)
"""


@pytest.mark.parametrize("processes", [0, 2])
def test_failures_are_saved_and_replayed_on_every_target(run, project, image, monkeypatch, processes):
    monkeypatch.setenv("MOST", "100")
    options = f"--mcu-firmware={image()}", *workers(processes)
    run(*options, "--mcu-target=cortex-m0", "--mcu-target=cortex-m4", test_it=NEEDLE).assert_outcomes(
        failed=4, passed=2
    )
    file = project.folder / "test_it.failures.json"
    saved = file.read_text()
    assert [(entry["test"], entry["inputs"]) for entry in json.loads(saved)["failures"]] == [
        ("test[50]", [[51]]),
        ("test[60]", [[61]]),
    ]

    monkeypatch.setenv("MOST", "1")  # now only a saved input can fail
    result = run(f"--mcu-firmware={image()}")
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(["*earlier, and saved in test_it.failures.json*"])
    assert file.read_text() == saved


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "cannot read the saved failures"),
        ('{"version": 2}', "format version 2"),
        ('{"version": 1, "failures": [{}]}', "expected failures with"),
        (
            '{"version": 1, "failures": [{"test": "test[50]", "check": "agreement of step", "reason": "",'
            '"inputs": [[500]]}]}',
            "no longer fits",
        ),
    ],
)
def test_bad_file_of_saved_failures_fails_and_is_kept(run, project, image, monkeypatch, text, message):
    monkeypatch.setenv("MOST", "1")
    file = project.write("test_it.failures.json", text)
    result = run(f"--mcu-firmware={image()}", "-k", "50", test_it=NEEDLE)
    result.assert_outcomes(failed=1, deselected=2)
    result.stdout.fnmatch_lines([f"*{message}*"])
    assert file.read_text() == text


def test_seed_and_effort(run, image, monkeypatch):
    monkeypatch.setenv("CI", "true")
    module = """
    def test(mcu):
        seen = harness.find_slowest(mcu.model("step", harness.Input(np.int32), state="total"), effort=2**-10)
        print(f"used {seen.seed} for {seen.inputs_tried}.")
    """

    def outcome(*options):
        text = run(f"--mcu-firmware={image()}", "-rP", *options, test_it=module).stdout.str()
        seed, count = re.search(r"used (\d+) for (\d+)\.", text).groups()
        assert f"--mcu-seed={seed}." in text
        return int(seed), int(count)

    assert outcome()[0] != outcome(*workers(1))[0]
    assert outcome("--mcu-seed=0", "--mcu-effort=3") == (0, 3 * 512)
