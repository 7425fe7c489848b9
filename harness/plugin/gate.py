"""The hooks that are loaded for a baseline, a gate or a report.

Whichever process runs a test measures it. The measurements travel with its report to the one that judges and writes.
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
from harness.gate.comparing import Finding
from harness.gate.outcome import Files, Outcome
from harness.gate.record import Key
from harness.gate.recorder import Parcel, Recorder
from harness.gate.watch import Measurement
from harness.plugin.given import repeat_examples
from harness.plugin.names import board_of, name_in_baseline, target_name
from harness.plugin.selection import Selection
from harness.plugin.state import RUN
from harness.target import listening

_LIMITS = pytest.StashKey[dict[str, str]]()


class Gate:
    """A plugin that connects pytest's hooks to the gate's `Recorder` and `Outcome`."""

    def __init__(self, config: pytest.Config, files: dict[str, Path]) -> None:
        self._config = config
        given = [*config.getini("mcu_limit"), *(config.getoption("mcu_limit") or ())]
        self._limits = limits.checked(dict(text.partition("=")[::2] for line in given for text in line.split(",")))
        self._compares = bool(files.keys() & {"baseline", "save_baseline"})
        self._outcome = Outcome(Files(**files))
        self._recorder = Recorder(self._outcome.brief(keep_seeds=not config.getoption("mcu_seed")))
        self._shared: dict[object, list[Measurement]] = {}  # the plain calls of fixtures that outlive a test
        self._selection = Selection(config)
        config.pluginmanager.register(self._selection)
        attachment = contextlib.ExitStack()
        attachment.enter_context(listening.attached(self._recorder))
        config.add_cleanup(attachment.close)

    def pytest_report_header(self) -> list[str]:
        return [f"mcu-harness: {problem}" for problem in self._outcome.problems]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Checks may run in a test's fixtures too."""
        self._recorder.begin_test(name_in_baseline(item), target_name(board_of(item)))
        try:
            with pytest.MonkeyPatch.context() as patch:
                if self._compares:
                    repeat_examples(patch)
                return (yield)
        finally:
            self._recorder.end_test()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        with self._recorder.shared_fixture() as self._shared[fixturedef]:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[_LIMITS] = _limits_of(item)
        try:
            yield
        except BaseException as error:
            self._recorder.stopped_by(error)
            raise
        self._recorder.conclude()
        for name, definitions in (
            item._fixtureinfo.name2fixturedefs.items() if isinstance(item, pytest.Function) else ()
        ):
            self._recorder.adopt(name, self._shared.get(definitions[-1], []))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if _LIMITS in item.stash:  # or else the test was skipped, or failed in a fixture
            self._recorder.conclude()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        report.mcu_test = name_in_baseline(item)
        if call.when == "teardown" and (parcel := self._recorder.take_parcel()).measurements:
            own = self._limits | item.stash.get(_LIMITS, {})
            for found in parcel.measurements:
                found.result = found.result and replace(found.result, limits=own)
            report.mcu_parcel = msgspec.json.encode(parcel).decode()
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome.failed_tests.append(report.nodeid)
        if report.skipped:
            self._outcome.skipped_tests.add(getattr(report, "mcu_test", ""))
        if hasattr(report, "mcu_parcel") and not hasattr(self._config, "workeroutput"):
            self._outcome.receive(msgspec.json.decode(report.mcu_parcel, type=Parcel))
            del report.mcu_parcel  # pytest keeps every report until the run ends

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._note_absent(*getattr(node, "workeroutput", {}).get("mcu_absent", ([], [])))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """The verdict is given here, while JUnit and the terminal still take reports."""
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["mcu_absent"] = self._absent()
        if hasattr(self._config, "workeroutput") or self._config.getoption("collectonly"):
            return (yield)
        if not self._config.pluginmanager.has_plugin("dsession"):  # the controller of pytest-xdist collects nothing
            self._note_absent(*self._absent())
        troubles = ["the run was interrupted"]
        try:
            result = yield
            troubles = []
            return result
        finally:
            troubles += ["no test took the image from --mcu-firmware"] * bool(self._config.stash[RUN].untested)
            self._fail(session, self._outcome.conclude(troubles, session.testsfailed))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.testsfailed and session.exitstatus == pytest.ExitCode.OK:  # as after pytest.exit(returncode=0)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outcome.lines:
            terminalreporter.section("mcu-harness gate")
            terminalreporter.write_line("\n".join(self._outcome.lines))

    def _absent(self) -> tuple[list[list[str]], list[list[str]]]:
        """The keys that the command line left out, and those that a save must keep. A worker can send plain lists."""
        keys = self._outcome.earlier_keys
        left_out = self._selection.left_out(keys)
        filtered = keys if self._selection.is_filtered else self._selection.deselected(keys)
        return list(map(list, left_out)), list(map(list, filtered))

    def _note_absent(self, left_out: list[list[str]], filtered: list[list[str]]) -> None:
        self._outcome.left_out.update(Key(*key) for key in left_out)
        self._outcome.filtered.update(Key(*key) for key in filtered)

    def _fail(self, session: pytest.Session, findings: list[Finding]) -> None:
        """Each check that is worse becomes a failed test of its own."""
        by_check: dict[Key | None, list[str]] = {}
        for finding in findings:
            by_check.setdefault(finding.key, []).append(str(finding))
        session.testscollected += len(by_check)
        for key, lines in by_check.items():
            name = str(key or "the run").replace("::", " ")
            for when, outcome in (("call", "failed"), ("teardown", "passed")):
                text = "\n".join(lines) if outcome == "failed" else None
                report = pytest.TestReport(f"gate::{name}", ("gate", None, name), {}, outcome, text, when)  # type: ignore[arg-type]
                self._config.hook.pytest_runtest_logreport(report=report)


def _limits_of(item: pytest.Item) -> dict[str, str]:
    marks = list(item.iter_markers("mcu_limits"))
    if any(mark.args or not mark.kwargs for mark in marks):
        raise HarnessError("mcu_limits takes limits by name, as in mcu_limits(cycles='5%', outputs='identical')")
    return limits.checked({name: value for mark in reversed(marks) for name, value in mark.kwargs.items()})
