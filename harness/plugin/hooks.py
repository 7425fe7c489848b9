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
from harness.plugin.state import NEEDS, OUTPUT, RUN, PytestRun


def pytest_configure(config: pytest.Config) -> None:
    try:
        platforms = platforms_of(config)
        bench = path_of(config, "mcu_bench") or folder_of(config, "mcu_bench") / "bench.toml"
        images = firmware_files(config, platforms)
        typed = config.getoption("mcu_firmware") and not config.getoption("collectonly")
        untested = set(map(os.path.realpath, images.values() if typed else ()))
        config.stash[RUN] = PytestRun(platforms, images, bench, untested)
        seed = number_of(config, "mcu_seed", int, 0)
        effort = number_of(config, "mcu_effort", float, 0.001)
        if files := gate_files(config):
            from harness.plugin.gate import Gate  # which imports NumPy

            config.pluginmanager.register(Gate(config, files))
        if config.getoption("mcu_gdb") or config.getoption("mcu_gdb_port"):
            from harness.plugin.debugging import Debugging

            config.pluginmanager.register(Debugging(config))
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None

    config.addinivalue_line("markers", f"mcu_needs(*what): skip on a target that lacks any of {', '.join(NEEDS)}")
    config.addinivalue_line("markers", "mcu_limits(**limits): how much worse than the baseline this test may be")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    worker = getattr(config, "workerinput", {})
    seed = random.SystemRandom().randrange(10**9) if seed is None else seed
    patch.setattr(context, "seed", worker.get("mcu_seed", seed))
    patch.setattr(context, "seed_used", False)
    patch.setattr(context, "effort", effort or 1)
    if not worker and sys.__stderr__:
        # Standard error is not captured at this moment, so a copy of it lets a progress bar through later.
        terminal = os.fdopen(os.dup(2), "w")
        config.add_cleanup(terminal.close)
        patch.setattr(context, "progress_file", terminal)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Our errors speak for themselves, so their tracebacks show only the user's code, but for --full-trace."""
    if call.excinfo and call.excinfo.errisinstance((HarnessError, CheckFailed)):
        for entry in call.excinfo.traceback:
            if entry.frame.f_globals.get("__name__", "").startswith("harness."):
                entry.frame.f_locals["__tracebackhide__"] = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Replay saved failures in the test's checks, and save one that fails the test. A caught one was expected."""
    outer = context.saved
    context.searches = 0
    context.saved = saved = SavedFailures(item.path, name_on_any_target(item))
    try:
        return (yield)
    except CheckFailed as failure:
        if failure.saved_as and not item.get_closest_marker("xfail"):
            try:
                saved.add(failure.saved_as, [array.tolist() for array in failure.case], str(failure).splitlines()[0])
                failure.add_note(f"  saved:       in {saved.path.name}; commit that, and every run tries it first")
            except (OSError, HarnessError) as error:
                failure.add_note(f"  not saved:   {error}")
        raise
    finally:
        context.saved = outer
        if OUTPUT in item.stash:
            item.add_report_section("call", "serial output", item.stash[OUTPUT]())


def pytest_sessionfinish(session: pytest.Session) -> None:
    run = session.config.stash[RUN]
    if run.has_made("connections"):
        run.connections.close()
    if hasattr(session.config, "workeroutput"):
        dumped = run.table.dump() if run.has_made("table") else None
        session.config.workeroutput["mcu_harness"] = dumped, context.seed_used, run.untested
        return
    for image in sorted(run.untested):
        run.problems.append(f"no test took {image} from --mcu-firmware; does a `firmware` fixture override it?")
    if (path := path_of(session.config, "mcu_coverage")) and not session.config.getoption("collectonly"):
        try:
            run.table.write_coverage(path)
        except HarnessError as error:
            run.problems.append(str(error))
    if run.problems and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["mcu_seed"] = context.seed


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    run = node.config.stash[RUN]
    dumped, seed_used, untested = getattr(node, "workeroutput", {}).get("mcu_harness", (None, False, run.untested))
    context.seed_used |= seed_used
    run.untested &= untested
    if dumped:
        run.table.load(dumped)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[RUN]
    lines = run.table.lines() if run.has_made("table") else []
    lines += [f"FAILED: {problem}" for problem in run.problems]
    if context.seed_used:
        lines.append(f"Repeat these searches with --mcu-seed={context.seed}.")
    if lines:
        terminalreporter.section("mcu-harness")
        terminalreporter.write_line("\n".join(lines))
