"""The part of the pytest plugin that is loaded for a baseline, a gate or a report.

Whichever process runs a test measures it. The measurements travel with its report to the one that judges and writes.
"""

import fnmatch
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from harness.checks.context import context
from harness.errors import HarnessError
from harness.files import lock_for, write_whole
from harness.firmware.boards import Platform, platform_named
from harness.gate import limits, record, summary
from harness.gate.details import Details
from harness.gate.record import Build, Entry, Key, Record
from harness.gate.recorder import Recorder
from harness.gate.verdict import Finding, Status, Verdict, judge
from harness.plugin import name_on_any_target
from harness.target import Model

_Sent = list[tuple[Build, Entry | None, Entry | None, Details | None]]
_RECORDER = pytest.StashKey[Recorder]()
_LIMITS = pytest.StashKey[dict[str, str]]()
_FILTERS = ("keyword", "markexpr", "deselect")
_RERUNS = {"--lf", "--last-failed", "--sw", "--stepwise"}


class Gate:
    def __init__(
        self,
        config: pytest.Config,
        files: dict[str, Path],
        given: list[str],
        platforms: list[Platform],
        untested: set[str],
    ) -> None:
        """`files` has any of "baseline", "save_baseline", "results" and "report". `given` are the limits."""
        self._config, self._files, self._platforms, self._untested = config, files, platforms, untested
        self._limits = limits.checked(dict(text.partition("=")[::2] for line in given for text in line.split(",")))
        if "results" in files and "baseline" not in files:
            raise HarnessError("--mcu-results holds what a gated run measured; pass --mcu-baseline too")
        written = [
            os.path.realpath(path)
            for name, path in files.items()
            if name != "save_baseline" or path != files.get("baseline")
        ]
        if len(set(written)) < len(written):
            raise HarnessError("the baseline, the results and the report each need a file of their own")
        self._problems: list[str] = []
        self._baseline = self._load(files.get("baseline"))
        saved = files.get("save_baseline")
        earlier = self._baseline or self._load(saved if saved and _has_contents(saved) else None)
        self._entries = {entry.key: entry for entry in self._baseline.entries} if self._baseline else {}
        self._seeds = {e.key: e.seed for e in earlier.entries if e.seed is not None} if earlier else {}
        if config.getoption("mcu_seed"):
            self._seeds = {}

        self._deselected: set[str] = set()
        self._skipped: set[str] = set()
        self._failed: list[str] = []
        self._received: _Sent = []
        self._lines: list[str] = []

    def pytest_report_header(self) -> list[str]:
        return [f"mcu-harness: {problem}" for problem in self._problems]

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected.update(map(_test_of, items))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Checks may run in a test's fixtures too."""
        board = item.callspec.params.get("board") if hasattr(item, "callspec") else None
        wanted = ("save_baseline" in self._files, "report" in self._files)
        item.stash[_RECORDER] = recorder = Recorder(
            _test_of(item), _target_of(board), self._entries, self._seeds, *wanted
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(context, "watcher", recorder)
            patch.setattr(Model, "watcher", recorder)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[_LIMITS] = _limits_of(item)
        try:
            yield
            item.stash[_RECORDER].closing(None)
        except BaseException as error:
            for found in item.stash[_RECORDER].measurements:
                if found.details and found.details.failure and found.failure is error:
                    found.details.failure.caught = False
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        report.mcu_test = _test_of(item)
        if call.when == "teardown" and (found := item.stash[_RECORDER].measurements):
            own = self._limits | item.stash.get(_LIMITS, {})
            sent = [(m.build, m.own, m.result and replace(m.result, limits=own), m.details) for m in found]
            report.mcu_measured = msgspec.json.encode(sent).decode()
            found.clear()
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._failed.append(report.nodeid)
        if report.skipped:
            self._skipped.add(getattr(report, "mcu_test", ""))
        self._received += msgspec.json.decode(getattr(report, "mcu_measured", "[]"), type=_Sent)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._deselected.update(getattr(node, "workeroutput", {}).get("mcu_deselected", ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """The verdict is given here, while JUnit and the terminal still take reports."""
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["mcu_deselected"] = sorted(self._deselected)
        if hasattr(self._config, "workeroutput") or self._config.getoption("collectonly"):
            return (yield)
        ended = False
        try:
            result = yield
            ended = True
            return result
        finally:
            self._conclude(session, ended)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.testsfailed and session.exitstatus == pytest.ExitCode.OK:  # as after pytest.exit(returncode=0)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("mcu-harness gate")
            terminalreporter.write_line("\n".join(self._lines))

    def _load(self, path: Path | None) -> Record | None:
        try:
            return record.load(path, "baseline") if path else None
        except HarnessError as error:
            self._problems.append(str(error))
            return None

    def _conclude(self, session: pytest.Session, ended: bool) -> None:
        images = {
            entry.image: build
            for build, *rest, details in self._received
            for entry in (*rest, details and details.entry)
            if entry
        }
        failed_tests = list(dict.fromkeys(self._failed))
        troubles = [] if ended else ["the run was interrupted"]
        troubles += [f"{session.testsfailed:,} test(s) failed"] * bool(session.testsfailed)
        troubles += ["no test took the image from --mcu-firmware"] * bool(self._untested)
        verdict = None
        findings = [Finding(None, Status.WORSE, problem) for problem in self._problems]
        if "baseline" in self._files:
            results = Record(
                record.VERSION, "results", images, list({e.key: e for _, _, e, _ in self._received if e}.values())
            )
            results.left_out, results.problems = (
                sorted(filter(self._is_left_out, self._entries)),
                self._problems + troubles,
            )
            verdict = judge(self._baseline, results) if self._baseline else Verdict(list(findings))
            self._lines += summary.as_table(verdict)
            findings = [f for f in verdict.failures if not (f.what in troubles and session.testsfailed)]
        try:
            if "results" in self._files:
                write_whole(self._files["results"], record.dump(results))
            if "report" in self._files:
                self._report(verdict, troubles + self._problems, failed_tests, images)
            if "save_baseline" in self._files:
                self._save(images, troubles + self._problems + ["the gate failed"] * bool(findings and verdict))
        except HarnessError as error:
            self._lines.append(f"FAILED: {error}")
            findings.append(Finding(None, Status.WORSE, str(error)))
        self._fail(session, findings)

    def _report(
        self, verdict: Verdict | None, troubles: list[str], failed: list[str], images: dict[str, Build]
    ) -> None:
        from harness.gate.report import render  # Matplotlib takes half a second to import

        checks = [details for *_, details in self._received if details]
        troubles = troubles or ["nothing was measured"] * (not checks)
        alone = f"FAILED: {'; '.join(troubles)}" if troubles else f"PASSED: {len(checks):,} check(s), with no baseline"
        page = render(verdict.headline if verdict else alone, verdict, failed, checks, images, self._entries)
        write_whole(self._files["report"], page)
        self._lines.append(f"Wrote the report {self._files['report']}.")

    def _save(self, images: dict[str, Build], troubles: list[str]) -> None:
        path, entries = self._files["save_baseline"], {own.key: own for _, own, _, _ in self._received if own}
        if troubles:
            text = f"{path} was not written: {'; '.join(troubles)}"
            if not self._failed and "the gate failed" not in troubles:
                raise HarnessError(text)
            self._lines.append(text)
            return
        if not entries:
            raise HarnessError(
                f"nothing was measured, so {path} was not written; a baseline needs a check or a model's run"
            )
        targets, tests, fresh = {key.target for key in entries}, {key.test for key in entries}, len(entries)
        with lock_for(path):
            earlier = (
                record.load(path, "baseline") if _has_contents(path) else Record(record.VERSION, "baseline", {}, [])
            )
            for old in earlier.entries:
                absent = old.test in self._skipped or old.test in self._deselected or self._filters()
                if old.target not in targets or (old.test not in tests and (absent or self._is_left_out(old.key))):
                    entries.setdefault(old.key, old)
            write_whole(
                path, record.dump(Record(record.VERSION, "baseline", earlier.images | images, [*entries.values()]))
            )
        self._lines.append(f"Saved {fresh:,} check(s) in {path}, and kept {len(entries) - fresh:,} that did not run.")
        self._lines += [f"Dropped, as it is gone: {old.key}" for old in earlier.entries if old.key not in entries]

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

    def _is_left_out(self, key: Key) -> bool:
        """Only by what was typed. A filter in a configuration file could hide a check for good."""
        config, path = self._config, Path(os.path.abspath(_root(self._config) / key.test.partition("::")[0]))
        if config.getoption("mcu_target") and key.target not in map(_target_of, self._platforms):
            return True
        if key.test in self._deselected and any(map(self._is_typed, self._filters())):
            return True
        if _RERUNS.intersection(config.invocation_params.args):  # these do not even collect the files that passed
            return True
        here = config.invocation_params.dir
        ignored = [
            text for name in ("ignore", "ignore_glob") for text in config.getoption(name) or () if self._is_typed(text)
        ]
        if any(
            fnmatch.fnmatch(str(p), os.path.abspath(here / text)) for text in ignored for p in (path, *path.parents)
        ):
            return True
        return config.args_source is pytest.Config.ArgsSource.ARGS and not any(
            _selects(here, a, path, key) for a in config.args
        )

    def _filters(self) -> list[str]:
        values = [self._config.getoption(name) or [] for name in _FILTERS]
        return [text for value in values for text in ([value] if isinstance(value, str) else value)]

    def _is_typed(self, text: str) -> bool:
        """As an option's whole value, not as a part of some other argument."""
        value = re.compile(rf"(-\w*[km]=?|--(deselect|ignore|ignore-glob)=)?{re.escape(text)}")
        return any(value.fullmatch(str(argument)) for argument in self._config.invocation_params.args)


def _has_contents(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _selects(here: Path, argument: str, path: Path, key: Key) -> bool:
    file, _, name = argument.partition("::")
    test = key.test.partition("::")[2]
    within = Path(os.path.abspath(here / file)) in (path, *path.parents)
    return within and (not name or test == name or test.startswith((f"{name}::", f"{name}[")))


def _test_of(item: pytest.Item) -> str:
    return f"{Path(os.path.relpath(item.path, _root(item.config))).as_posix()}::{name_on_any_target(item)}"


def _root(config: pytest.Config) -> Path:
    """Not pytest's root directory, which moves when an option names a file that exists elsewhere."""
    return config.inipath.parent if config.inipath else config.invocation_params.dir


def _target_of(board: Any) -> str:
    """Which port a board is on is no part of what is compared."""
    platform = platform_named(board or Platform())
    return f"{platform.name}@bench" if platform.is_attached else str(platform)


def _limits_of(item: pytest.Item) -> dict[str, str]:
    marks = list(item.iter_markers("mcu_limits"))
    if any(mark.args or not mark.kwargs for mark in marks):
        raise HarnessError("mcu_limits takes limits by name, as in mcu_limits(cycles='5%', outputs='identical')")
    return limits.checked({name: value for mark in reversed(marks) for name, value in mark.kwargs.items()})
