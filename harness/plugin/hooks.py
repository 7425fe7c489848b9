"""The hooks of every run: read the options, replay saved failures, and print the closing table."""

import os
import random
import sys
from collections.abc import Generator
from typing import Any

import pytest

from harness.checks.context import context
from harness.checks.saved import SavedFailures
from harness.errors import CheckFailed, HarnessError
from harness.plugin.names import name_on_any_target
from harness.plugin.options import firmware_files, folder_of, gate_files, number_of, path_of, platforms_of
from harness.plugin.state import NEEDS, OUTPUT, RUN, PytestRun, is_worker


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[RUN] = _new_run(config)
        seed = number_of(config, "mcu_seed", int, least=0)
        effort = number_of(config, "mcu_effort", float, least=0.001)
        _register_optional_plugins(config)
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
    config.addinivalue_line("markers", f"mcu_needs(*what): skip on a target that lacks any of {', '.join(NEEDS)}")
    config.addinivalue_line("markers", "mcu_limits(**limits): how much worse than the baseline this test may be")
    _set_context(config, seed, effort or 1)


def _new_run(config: pytest.Config) -> PytestRun:
    platforms = platforms_of(config)
    bench = path_of(config, "mcu_bench") or folder_of(config, "mcu_bench") / "bench.toml"
    images = firmware_files(config, platforms)
    untested = set()
    if config.getoption("mcu_firmware") and not config.getoption("collectonly"):
        untested = {os.path.realpath(image) for image in images.values()}
    return PytestRun(platforms, images, bench, untested)


def _register_optional_plugins(config: pytest.Config) -> None:
    """Load the gate and the debugger if an option asks for them. Both import NumPy, so other runs do without."""
    if files := gate_files(config):
        from harness.plugin.gate import GatePlugin

        config.pluginmanager.register(GatePlugin(config, files))
    if config.getoption("mcu_gdb") or config.getoption("mcu_gdb_port"):
        from harness.plugin.debugging import DebuggingPlugin

        config.pluginmanager.register(DebuggingPlugin(config))


def _set_context(config: pytest.Config, seed: int | None, effort: float) -> None:
    """Tell the checks this run's seed and effort, and where to draw their progress bars, until the run ends."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if hasattr(config, "workerinput"):
        seed = config.workerinput["mcu_seed"]  # one seed must repeat the searches of all workers
    elif seed is None:
        seed = random.SystemRandom().randrange(10**9)
    patch.setattr(context, "seed", seed)
    patch.setattr(context, "seed_used", False)
    patch.setattr(context, "effort", effort)
    if not is_worker(config) and sys.__stderr__:
        # Standard error is not captured at this moment, so a copy of it lets a progress bar through later.
        terminal = os.fdopen(os.dup(2), "w")
        config.add_cleanup(terminal.close)
        patch.setattr(context, "progress_file", terminal)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Hide this package's frames in the traceback of its own errors, which say all that is needed."""
    if call.excinfo and call.excinfo.errisinstance((HarnessError, CheckFailed)):
        for entry in call.excinfo.traceback:
            if entry.frame.f_globals.get("__name__", "").startswith("harness."):
                entry.frame.f_locals["__tracebackhide__"] = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Replay saved failures in the test's checks, and save one that fails the test. A caught one was expected."""
    outer = context.saved
    context.searches = 0
    saved = SavedFailures(item.path, name_on_any_target(item))
    context.saved = saved
    try:
        return (yield)
    except CheckFailed as failure:
        if failure.saved_as and not item.get_closest_marker("xfail"):
            try:
                saved.add(failure.saved_as, [array.tolist() for array in failure.case], failure.headline)
                failure.add_note(f"  saved:       in {saved.path.name}; commit that, and every run tries it first")
            except (OSError, HarnessError) as error:
                failure.add_note(f"  not saved:   {error}")
        raise
    finally:
        context.saved = outer
        if OUTPUT in item.stash:
            item.add_report_section("call", "serial output", item.stash[OUTPUT]())


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Close the targets. Then a worker sends what it has gathered, and any other process ends the run with it."""
    run = session.config.stash[RUN]
    if run.has_connections:
        run.connections.close()
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["mcu_harness"] = {
            "table": run.table.dump() if run.has_table else None,
            "seed_used": context.seed_used,
            "untested": run.untested,
        }
        return
    for image in sorted(run.untested):
        run.problems.append(f"no test took {image} from --mcu-firmware; does a `firmware` fixture override it?")
    coverage_file = path_of(session.config, "mcu_coverage")
    if coverage_file and not session.config.getoption("collectonly"):
        try:
            run.table.write_coverage(coverage_file)
        except HarnessError as error:
            run.problems.append(str(error))
    if run.problems and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["mcu_seed"] = context.seed


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take in what a pytest-xdist worker has gathered. One that crashed has sent nothing."""
    sent = getattr(node, "workeroutput", {}).get("mcu_harness")
    if sent is None:
        return
    run = node.config.stash[RUN]
    context.seed_used |= sent["seed_used"]
    run.untested &= sent["untested"]
    if sent["table"]:
        run.table.load(sent["table"])


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[RUN]
    lines = run.table.lines() if run.has_table else []
    lines += [f"FAILED: {problem}" for problem in run.problems]
    if context.seed_used:
        lines.append(f"Repeat these searches with --mcu-seed={context.seed}.")
    if lines:
        terminalreporter.section("mcu-harness")
        terminalreporter.write_line("\n".join(lines))
