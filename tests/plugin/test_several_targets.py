"""The `mcus` fixture, in whole runs of pytest. Virtual boards behind loopback ports play the bench."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from in_process import PytestProject, workers
from relay import Relay

import harness
from harness.connections import Connections
from harness.firmware.boards import platform_named

COUNTER = "int step(int x) { static int total = %d; return total += x; }"
HEADER = """
import pytest
from hypothesis import given, settings, strategies as st
@pytest.fixture
def mcu_count(): return 2
def steps(mcus, *xs): return [mcu.call("step", x).value for mcu, x in zip(mcus, xs, strict=True)]
"""
SEPARATE = """
seen = []
@pytest.mark.parametrize("again", range(2))
def test_separate_reset_and_reused(mcu, mcus, again):
    assert steps(mcus, 1, 2) == [1, 2]
    mcus[1].mark()
    seen.append(mcus)
    assert mcus == seen[0] and mcu is mcus[0]
@pytest.fixture
def started(mcus):
    steps(mcus, 10, 20)
    return mcus
@settings(max_examples=3)
@given(x=st.integers(1, 3))
def test_examples(started, x):
    assert steps(started, x, x) == [10 + x, 20 + x]
"""


@pytest.fixture(scope="module")
def elf(compile_text):
    return compile_text(COUNTER % 0, "microbit")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, elf):
    project = PytestProject(tmp_path, monkeypatch, capsys)

    def run(module, *arguments):
        project.write("test_it.py", HEADER + module)
        return project.run("-p", "no:cacheprovider", f"--mcu-firmware={elf}", *arguments)

    return run


def write_bench(file, ports):
    file.write_text("".join(f'[b{n}]\nboard = "microbit"\nport = "{port}"\n' for n, port in enumerate(ports)))
    return file


@pytest.fixture(scope="module")
def bench(elf, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(Relay(elf)).url for _ in range(3)]
        yield write_bench(tmp_path_factory.mktemp("bench") / "bench.toml", ports)


@pytest.mark.parametrize("where", ["emulator", "virtual", "bench"])
def test_targets_are_separate_and_reach_the_table(run, bench, where):
    result = run(SEPARATE, f"--mcu-target=microbit@{where}", f"--mcu-bench={bench}")
    result.assert_outcomes(passed=3)
    result.stdout.re_match_lines([rf"step +main.elf +microbit@{where} +12 "])


def test_many_targets_different_images_and_bad_counts(run, compile_text):
    result = run(f"""
@pytest.mark.parametrize("mcu_count", [12, 0, "2"])
def test_count(mcus, mcu_connect):
    mcu_connect({str(compile_text(COUNTER % 5, "microbit"))!r})
    assert steps(mcus, *range(12)) == list(range(12))
@pytest.fixture
def mixed(mcu_connect, firmware):
    return mcu_connect([firmware, {str(compile_text(COUNTER % 5, "microbit"))!r}, firmware])
@given(x=st.integers(1, 3))
def test_images(mixed, x):
    assert steps(mixed, x, x, x) == [x, 5 + x, x]
del mcu_count
def test_no_count(mcus): pass
""")
    result.assert_outcomes(passed=2, errors=3)
    result.stdout.fnmatch_lines(["E *at least 1, got 0", "E *at least 1, got '2'", "E *define a `mcu_count` fixture*"])


def test_workers_that_each_want_most_of_the_bench(run, bench):
    module = "@pytest.mark.parametrize('n', range(4))\ndef test(mcus, n): assert steps(mcus, n, 7) == [n, 7]"
    run(module, *workers(2), "--mcu-target=microbit@bench", f"--mcu-bench={bench}").assert_outcomes(passed=4)


def test_runs_that_hold_one_board_and_then_want_all(bench, elf, tmp_path):
    """Their bench files list the boards in opposite orders, so without turns each would get some and wait."""
    reverse = write_bench(tmp_path / "reverse.toml", bench.read_text().split('"')[3::4][::-1])
    platform = platform_named("microbit@bench")
    both_hold_one = threading.Barrier(2, timeout=60)

    def run(file):
        with contextlib.closing(Connections(file)) as connections:
            connections.targets([elf], platform, {"wait": 30})
            both_hold_one.wait()
            return [mcu.call("step", 1).value for mcu in connections.targets([elf] * 3, platform, {"wait": 30})]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [bench, reverse])) == [[1, 1, 1]] * 2


def test_part_of_a_group_is_given_back(bench, elf):
    def board():
        return harness.Board(elf, "bench", board="microbit", bench=bench, wait=0)

    connections = Connections(bench)
    with board():
        with pytest.raises(harness.HarnessError, match="busy"):
            connections.targets([elf] * 3, platform_named("microbit@bench"), {"wait": 0})
        with board() as second:
            assert second.call("step", 1).value == 1


@pytest.mark.parametrize(
    ("where", "message"), [("bench", "needs 3 boards .* has 2; add more"), ("absent-port", "is one; list them")]
)
def test_too_few_boards_fail_before_any_is_opened(elf, tmp_path, where, message):
    file = write_bench(tmp_path / "bench.toml", ["absent-a", "absent-b", "absent-a"])
    with pytest.raises(harness.HarnessError, match=message):
        Connections(file).targets([elf] * 3, platform_named(f"microbit@{where}"), {})
