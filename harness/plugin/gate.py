"""The hooks that are loaded for a baseline, a gate or a report.

Whichever process runs a test measures it. The entries travel with the test's report to the process that judges them
and writes the files, which under pytest-xdist is the controller.
"""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from harness.errors import HarnessError
from harness.gate import limits
from harness.gate.findings import Finding
from harness.gate.outcome import GateFiles, Outcome
from harness.gate.record import Key
from harness.gate.recorder import Parcel, Recorder
from harness.gate.watch import CheckEntries
from harness.plugin import given, internals
from harness.plugin.names import board_of, name_in_baseline, target_name
from harness.plugin.selection import SelectionWatcher
from harness.plugin.state import RUN, is_worker
from harness.target import listening

_OWN_LIMITS = pytest.StashKey[dict[str, str]]()  # of a test whose body has started

_Absences = dict[str, list[list[str]]]  # keys as plain lists, which a worker can send


class GatePlugin:
    """Connects pytest's hooks to the gate's `Recorder` and `Outcome`."""

    def __init__(self, config: pytest.Config, files: dict[str, Path]) -> None:
        self._config = config
        self._files = GateFiles(**files)
        self._limits = _limits_of_run(config)
        self._outcome = Outcome(self._files)
        self._recorder = Recorder(self._outcome.brief(keep_seeds=not config.getoption("mcu_seed")))
        self._calls_of_fixtures: dict[object, list[CheckEntries]] = {}  # by the definition of a shared fixture
        self._selection = SelectionWatcher(config)
        config.pluginmanager.register(self._selection)
        attachment = contextlib.ExitStack()
        attachment.enter_context(listening.attached(self._recorder))
        config.add_cleanup(attachment.close)

    def pytest_report_header(self) -> list[str]:
        return [f"mcu-harness: {problem}" for problem in self._outcome.file_problems]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Record from a test's set-up to its teardown, since checks may run in its fixtures too."""
        self._recorder.begin_test(name_in_baseline(item), target_name(board_of(item)))
        try:
            with pytest.MonkeyPatch.context() as patch:
                if (self._files.baseline or self._files.save_baseline) and given.is_imported():
                    internals.fix_examples(patch)  # so that the gate compares like with like
                return (yield)
        finally:
            self._recorder.end_test()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        with self._recorder.shared_fixture() as calls:
            self._calls_of_fixtures[fixturedef] = calls
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[_OWN_LIMITS] = _limits_of_test(item)
        try:
            yield
        except BaseException as error:
            self._recorder.stopped_by(error)
            raise
        self._recorder.conclude()
        if isinstance(item, pytest.Function):
            for name, definition in internals.fixtures_of(item).items():
                self._recorder.adopt(name, self._calls_of_fixtures.get(definition, []))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if _OWN_LIMITS in item.stash:  # or else the test was skipped, or failed in a fixture
            self._recorder.conclude()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        """Attach what a test has measured to its last report."""
        report = yield
        report.mcu_test = name_in_baseline(item)
        if call.when != "teardown":
            return report
        parcel = self._recorder.take_parcel()
        for check in parcel.checks:
            if check.to_judge:
                check.to_judge = replace(check.to_judge, limits=self._limits | item.stash.get(_OWN_LIMITS, {}))
        if parcel.checks:
            report.mcu_parcel = msgspec.json.encode(parcel).decode()
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome.failed_tests.append(report.nodeid)
        if report.skipped:
            self._outcome.skipped_tests.add(getattr(report, "mcu_test", ""))
        if hasattr(report, "mcu_parcel") and not is_worker(self._config):
            self._outcome.received.extend(msgspec.json.decode(report.mcu_parcel, type=Parcel))
            del report.mcu_parcel  # pytest keeps every report until the run ends

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if absences := getattr(node, "workeroutput", {}).get("mcu_absences"):
            self._note_absences(absences)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Give the verdict right after the last test, while JUnit and the terminal still take reports."""
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["mcu_absences"] = self._absences()
            return (yield)
        if self._config.getoption("collectonly"):
            return (yield)
        if not self._config.pluginmanager.has_plugin("dsession"):  # the controller of pytest-xdist collects nothing
            self._note_absences(self._absences())
        troubles = []
        try:
            return (yield)
        except BaseException:
            troubles.append("the run was interrupted")
            raise
        finally:
            if self._config.stash[RUN].untested:
                troubles.append("no test took the image from --mcu-firmware")
            self._report_as_failed_tests(session, self._outcome.conclude(troubles, session.testsfailed))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.testsfailed and session.exitstatus == pytest.ExitCode.OK:  # as after pytest.exit(returncode=0)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outcome.lines:
            terminalreporter.section("mcu-harness gate")
            terminalreporter.write_line("\n".join(self._outcome.lines))

    def _absences(self) -> _Absences:
        """Return which of the earlier entries this process's collection has kept from running."""
        keys = self._outcome.earlier_keys
        return {
            "left_out": [list(key) for key in self._selection.left_out(keys)],
            "filtered": [list(key) for key in self._selection.filtered(keys)],
        }

    def _note_absences(self, absences: _Absences) -> None:
        self._outcome.left_out.update(Key(*key) for key in absences["left_out"])
        self._outcome.filtered.update(Key(*key) for key in absences["filtered"])

    def _report_as_failed_tests(self, session: pytest.Session, findings: list[Finding]) -> None:
        """Make each check that is worse a failed test of its own, which sets the exit status and reaches JUnit."""
        by_check: dict[Key | None, list[str]] = {}
        for finding in findings:
            by_check.setdefault(finding.key, []).append(str(finding))
        session.testscollected += len(by_check)
        for key, lines in by_check.items():
            name = str(key or "the run").replace("::", " ")
            node_id = f"gate::{name}"
            location = ("gate", None, name)
            for report in (
                pytest.TestReport(node_id, location, {}, "failed", "\n".join(lines), "call"),
                pytest.TestReport(node_id, location, {}, "passed", None, "teardown"),  # JUnit closes a test at this
            ):
                self._config.hook.pytest_runtest_logreport(report=report)


def _limits_of_run(config: pytest.Config) -> dict[str, str]:
    """Return the limits of the ini file, with those of the command line in their place."""
    limits_given = {}
    for line in [*config.getini("mcu_limit"), *(config.getoption("mcu_limit") or ())]:
        for assignment in line.split(","):
            name, _, value = assignment.partition("=")
            limits_given[name] = value
    return limits.checked(limits_given)


def _limits_of_test(item: pytest.Item) -> dict[str, str]:
    """Return the limits in a test's marks. The mark nearest to the test wins."""
    marks = list(item.iter_markers("mcu_limits"))
    if any(mark.args or not mark.kwargs for mark in marks):
        raise HarnessError("mcu_limits takes limits by name, as in mcu_limits(cycles='5%', outputs='identical')")
    return limits.checked({name: value for mark in reversed(marks) for name, value in mark.kwargs.items()})
