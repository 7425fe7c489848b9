"""pytest options and fixtures. Nothing heavy is imported until a test asks for `mcu`."""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pytest

import harness
from harness.errors import CheckFailed, HarnessError
from harness.firmware.cores import Platform, core_named

if TYPE_CHECKING:
    from harness.gate.table import Table
    from harness.target import Target

_OPTIONS = {
    "mcu_firmware": ("[CORE=]FILE", "the ELF file under test, for every target or for one core; repeatable"),
    "mcu_target": ("CORE[@emulator]", "where tests run; repeatable (default: the emulator, with the ELF's core)"),
}
_MOST_CONNECTIONS = 8


@dataclass
class _Run:
    platforms: list[Platform]
    images: dict[str | None, Path]  # by core
    terminal: TextIO | None
    connections: dict[object, tuple["Target", object]] = field(default_factory=dict)  # each with its start state

    @functools.cached_property
    def table(self) -> "Table":
        from harness.gate.table import Table

        return Table()

    @property
    def used(self) -> bool:
        return "table" in self.__dict__


_RUN = pytest.StashKey[_Run]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mcu-harness")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption("--" + name.replace("_", "-"), action="append", metavar=metavar, help=text)
        parser.addini(name, f"{text}, one per line", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    try:
        targets = config.getoption("mcu_target") or config.getini("mcu_target")
        platforms = list(dict.fromkeys(map(_platform, targets)))
        images = _images(config, platforms)
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
    # Standard error is not captured at this moment, so a copy of it lets a progress bar through later.
    terminal = None if hasattr(config, "workerinput") or not sys.__stderr__ else os.fdopen(os.dup(2), "w")
    config.stash[_RUN] = _Run(platforms, images, terminal)
    if terminal:
        config.add_cleanup(terminal.close)


def _platform(text: str) -> Platform:
    core, _, where = text.partition("@")
    if where not in ("", "emulator"):
        raise HarnessError(f"--mcu-target {text}: tests cannot run on {where!r}; use {core}@emulator")
    return Platform(core_named(core).name)


def _images(config: pytest.Config, platforms: list[Platform]) -> dict[str | None, Path]:
    typed = config.getoption("mcu_firmware")
    folder = (
        config.invocation_params.dir if typed else config.rootpath if config.inipath is None else config.inipath.parent
    )
    images: dict[str | None, Path] = {}
    for text in typed or config.getini("mcu_firmware"):
        name, equals, file = text.partition("=")
        core = core_named(name).name if equals and name.lower().startswith("cortex-") else None
        if core in images:
            raise HarnessError(f"--mcu-firmware is given twice for {core or 'every target'}; give one, or CORE=FILE")
        if core and Platform(core) not in platforms and (typed or not platforms):
            raise HarnessError(f"--mcu-firmware {text} would not be tested; add --mcu-target {core}")
        images[core] = folder / os.path.expanduser(file if core else text)
        if typed and not images[core].is_file():
            raise HarnessError(f"--mcu-firmware: there is no file {images[core]}; build it or correct the path")
    return images


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    platforms = metafunc.config.stash[_RUN].platforms
    marks = metafunc.definition.iter_markers("parametrize")
    names = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks]
    chosen = any("board" in (n.replace(",", " ").split() if isinstance(n, str) else n) for n in names)
    if platforms and "board" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("board", platforms, indirect=True, ids=str, scope="session")


@pytest.fixture(scope="session")
def board(request: pytest.FixtureRequest) -> Platform:
    """The target that this test runs on, from --mcu-target. Pass it to harness.build."""
    given = getattr(request, "param", Platform())
    return _platform(given) if isinstance(given, str) else given


@pytest.fixture
def firmware(request: pytest.FixtureRequest, board: Platform | str) -> Path:
    """The path of the image under test, from --mcu-firmware. Override it at any scope."""
    images = request.config.stash[_RUN].images
    platform = _platform(board) if isinstance(board, str) else board
    image = images.get(platform.core, images.get(None))
    if image is None:
        raise HarnessError(
            f"there is no firmware for {platform}; pass --mcu-firmware FILE, or define a `firmware` fixture"
        )
    return image


@pytest.fixture(scope="session")
def mcu_options() -> dict[str, Any]:
    """Keyword arguments for harness.Emulator, such as ram= or max_cycles=. Override it at any scope."""
    return {}


@pytest.fixture
def mcu(
    request: pytest.FixtureRequest, firmware: Path, board: Platform | str, mcu_options: dict[str, Any]
) -> Iterator["Target"]:
    """A target that holds the firmware, reset before every test and every Hypothesis example."""
    run = request.config.stash[_RUN]
    core = (_platform(board) if isinstance(board, str) else board).core
    target = _connect(run, firmware, {**mcu_options, **({"core": core} if core else {})})
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(request.function, "hypothesis"):
            _adapt_given(getattr(request.function, "__func__", request.function), target, patch)
        yield target
    run.table.collect(target)


def _connect(run: _Run, firmware: Path, options: dict[str, Any]) -> "Target":
    from harness.firmware.image import read_elf

    # By contents, so that an image that is rebuilt in place is never mistaken for the old one.
    key = hash(read_elf(firmware)), os.path.abspath(firmware), repr(options)
    target, start = run.connections.pop(key, (None, None))
    if target is None or target.closed:
        target = harness.Emulator(firmware, **options)
        target.progress_file, start = run.terminal, target.mark()
    target.reset(start)
    run.connections[key] = target, start
    if len(run.connections) > _MOST_CONNECTIONS:
        run.connections.pop(next(iter(run.connections)))[0].close()
    return target


def _adapt_given(test: Any, target: "Target", patch: pytest.MonkeyPatch) -> None:
    """Start every example from the state that the test's fixtures left, and waive the checks that this answers."""
    import hypothesis

    inner = test.hypothesis.inner_test
    starts: list[object] = []

    @functools.wraps(inner)
    def from_start(*args: Any, **kwargs: Any) -> Any:
        if not starts:
            starts.append(target.mark())
        target.reset(starts[0])
        return inner(*args, **kwargs)

    patch.setattr(test.hypothesis, "inner_test", from_start)
    # Hypothesis has no public way to change a test's settings.
    settings = test._hypothesis_internal_use_settings
    waived = [*settings.suppress_health_check, hypothesis.HealthCheck.function_scoped_fixture]
    adapted = hypothesis.settings(settings, deadline=None, suppress_health_check=waived)
    patch.setattr(test, "_hypothesis_internal_use_settings", adapted)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Our errors speak for themselves, so their tracebacks show only the user's code."""
    if (
        call.excinfo
        and call.excinfo.errisinstance((HarnessError, CheckFailed))
        and not item.config.getoption("fulltrace")
    ):
        for entry in call.excinfo.traceback:
            if entry.frame.f_globals.get("__name__", "").startswith("harness."):
                entry.frame.f_locals["__tracebackhide__"] = True


def pytest_sessionfinish(session: pytest.Session) -> None:
    run = session.config.stash[_RUN]
    for target, _ in run.connections.values():
        target.close()
    if run.used and hasattr(session.config, "workeroutput"):
        session.config.workeroutput["mcu_table"] = run.table.dump()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if dumped := getattr(node, "workeroutput", {}).get("mcu_table"):
        node.config.stash[_RUN].table.load(dumped)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[_RUN]
    lines = run.table.lines() if run.used else []
    for image in (
        run.images.values() if config.getoption("mcu_firmware") and not config.getoption("collectonly") else ()
    ):
        if not (run.used and run.table.has(image)):
            lines.append(f"NOT TESTED: no test ran anything in {image}, the image given by --mcu-firmware.")
    if lines:
        terminalreporter.section("mcu-harness")
        terminalreporter.write_line("\n".join(lines))
