"""--mcu-gdb: when a test fails, hold the emulator at the failing call until a debugger has come and gone."""

import shlex
from collections.abc import Callable, Generator
from typing import Any

import pytest

from harness.checks.context import context
from harness.checks.saved import SavedFailures
from harness.emulator import replay
from harness.errors import CheckFailed, Fault, HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.gdb.server import LOOPBACK, listen, serve
from harness.plugin.names import board_of, name_on_any_target


class DebuggingPlugin:
    """The hooks that are registered only under --mcu-gdb."""

    def __init__(self, config: pytest.Config) -> None:
        self._port = config.getoption("mcu_gdb_port")
        self._saved_index: int | None = config.getoption("mcu_gdb_saved")  # among the module's saved failures
        if not (config.getoption("mcu_gdb") and 0 <= self._port < 65536):
            raise HarnessError(f"--mcu-gdb-port goes with --mcu-gdb, and is at most 65535; got {self._port}")
        if config.getoption("numprocesses", None):
            raise HarnessError("--mcu-gdb needs the terminal, which pytest-xdist's workers lack; add -n 0")
        self._last_run: replay.RepeatableRows | None = None  # of the running test
        self._runs_of_failures: dict[BaseException, replay.RepeatableRows | None] = {}
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setattr(replay, "recorder", self._note_run)
        patch.setattr(context, "on_failure", self._note_failure)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """For `mcu-harness debug`, keep only the test that the saved failure belongs to."""
        if self._saved_index is not None and items:
            test = SavedFailures(items[0].path, "").entries()[self._saved_index]["test"]
            items[:] = [item for item in items if name_on_any_target(item) == test]

    def pytest_runtest_logstart(self) -> None:
        self._last_run = None
        self._runs_of_failures.clear()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._saved_index is not None:
            context.saved = SavedFailures(item.path, name_on_any_target(item), only=self._saved_index)
        return (yield)

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        """Hold the emulator. pytest calls this for an unexpected failure, with nothing captured and before teardown."""
        assert call.excinfo is not None
        error = call.excinfo.value
        terminal = node.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line("")
        terminal.section(f"mcu-gdb: {report.nodeid}")
        terminal.write_line(call.excinfo.exconly(tryshort=True))
        run = self._runs_of_failures.get(error) if isinstance(error, CheckFailed) else self._last_run
        # In a test on a board, any run in the emulator was only a second opinion.
        if run is None or platform_named(board_of(node) or Platform()).kind.has_line:
            terminal.write_line("Nothing is held, as this failure has no single call in the emulator to repeat.")
            return
        try:
            self._hold(run, error, terminal)
        except HarnessError as problem:
            terminal.write_line(f"Nothing is held: {problem}")

    def _hold(self, run: replay.RepeatableRows, error: BaseException, terminal: Any) -> None:
        """Serve GDB at the entry of the run's failing row, until GDB quits."""
        row = len(run.rows) - 1
        if isinstance(error, Fault) and not isinstance(error, CheckFailed):
            row = min(error.row, row)
        which = "with the input above" if isinstance(error, CheckFailed) else "the last that the test called"
        if len(run.rows) > 1:
            which += f", at row {row:,}"
        with listen(self._port) as listener, replay.replaying(run, row) as debuggee:
            attach = f"target remote {LOOPBACK}:{listener.getsockname()[1]}"
            terminal.write_line(f"\nThe emulator is held at the entry of {run.plan.function.name}, {which}. Attach:")
            terminal.write_line("  " + shlex.join(["gdb-multiarch", str(run.image.path.absolute()), "-ex", attach]))
            terminal.write_line("The tests go on when GDB quits. Ctrl-C here ends them.")
            terminal.flush()
            while not serve(listener.accept()[0], debuggee):
                pass

    def _note_run(self, run: replay.RepeatableRows) -> None:
        self._last_run = run

    def _note_failure(self, failure: Exception, rerun: Callable[[], object]) -> None:
        """Keep the run of a check's failing input. It is run again, as describing a failure runs other inputs too."""
        self._last_run = None
        rerun()
        self._runs_of_failures[failure] = self._last_run
