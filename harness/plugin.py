"""pytest options and fixtures. Nothing heavy is imported until a test asks for `mcu`."""

import contextlib
import functools
import math
import os
import random
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import harness
from harness.checks.context import context
from harness.checks.saved import SavedFailures
from harness.errors import CheckFailed, HarnessError
from harness.firmware.boards import Platform, platform_named

if TYPE_CHECKING:
    from harness.connections import Connections
    from harness.gate.table import Table
    from harness.target import Target

_LISTS = {
    "mcu_firmware": ("[BOARD=]FILE", "the ELF file under test, for every target or for one board; repeatable"),
    "mcu_target": (
        "BOARD[@WHERE]",
        "a core or a board, at emulator (the default), virtual, qemu, simavr, bench or a serial port; repeatable",
    ),
    "mcu_limit": ("METRIC=LIMIT", "how much worse than the baseline a release may be, such as cycles=5%%; repeatable"),
}
_FILES = {
    "mcu_baseline": ("FILE", "fail if the firmware is worse than this baseline"),
    "mcu_save_baseline": ("FILE", "record this release as a baseline, if the run passes"),
    "mcu_results": ("FILE", "write what a gated run measured, pass or fail, for mcu-harness compare"),
    "mcu_report": ("FILE", "write a report in HTML"),
}
_SINGLES = {
    "mcu_bench": ("FILE", "the bench file (default: bench.toml in the root directory)"),
    "mcu_seed": ("N", "the seed of every search (default: a new one for each run)"),
    "mcu_effort": ("FACTOR", "try this many times the usual number of inputs in every search (default: 1)"),
    "mcu_coverage": ("FILE", "write which lines of the firmware ran in the emulator, as LCOV"),
}
_NEEDS = ("cycles", "instructions", "emulator")


@dataclass
class _Run:
    platforms: list[Platform]
    images: dict[str | None, Path]  # by board
    bench: Path
    untested: set[str]  # the images on the command line that no test has taken yet
    problems: list[str] = field(default_factory=list)

    @functools.cached_property
    def connections(self) -> "Connections":
        from harness.connections import Connections

        return Connections(self.bench)

    @functools.cached_property
    def table(self) -> "Table":
        from harness.gate.table import Table

        return Table()

    def has_made(self, name: str) -> bool:
        return name in self.__dict__


_RUN = pytest.StashKey[_Run]()
_OUTPUT = pytest.StashKey[Callable[[], str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mcu-harness")
    for name, (metavar, text) in {**_LISTS, **_FILES, **_SINGLES}.items():
        action = "append" if name in _LISTS else "store"
        group.addoption("--" + name.replace("_", "-"), action=action, metavar=metavar, help=text)
        kind: Any = "linelist" if name in _LISTS else "string"
        parser.addini(name, text.replace("%%", "%"), type=kind)


def pytest_configure(config: pytest.Config) -> None:
    try:
        named = (platform_named(text, _folder(config, "mcu_target")) for text in _setting(config, "mcu_target"))
        platforms = list(dict.fromkeys(named))
        bench = _path(config, "mcu_bench") or _folder(config, "mcu_bench") / "bench.toml"
        images = _images(config, platforms)
        typed = config.getoption("mcu_firmware") and not config.getoption("collectonly")
        config.stash[_RUN] = _Run(
            platforms, images, bench, set(map(os.path.realpath, images.values() if typed else ()))
        )
        seed, effort = _number(config, "mcu_seed", int, 0), _number(config, "mcu_effort", float, 0.001)
        files = {name.removeprefix("mcu_"): path for name in _FILES if (path := _path(config, name))}
        if config.getoption("mcu_save_baseline") and not config.getoption("mcu_baseline"):
            files.pop("baseline", None)  # or the ini file's gate would keep a regression from ever being accepted
        if files:
            from harness.gate_plugin import Gate

            limits = [*config.getini("mcu_limit"), *(config.getoption("mcu_limit") or ())]
            config.pluginmanager.register(Gate(config, files, limits, platforms, config.stash[_RUN].untested))
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None

    config.addinivalue_line("markers", f"mcu_needs(*what): skip on a target that lacks any of {', '.join(_NEEDS)}")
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


def _setting(config: pytest.Config, name: str) -> Any:
    return config.getoption(name) or config.getini(name)


def _number(config: pytest.Config, name: str, kind: type, least: float) -> Any:
    if not (text := _setting(config, name)):
        return None
    with contextlib.suppress(ValueError):
        if least <= (number := kind(text)) < math.inf:
            return number
    wanted = "a whole number" if kind is int else "a number"
    raise HarnessError(f"--{name.replace('_', '-')} takes {wanted} of at least {least}, got {text!r}")


def _folder(config: pytest.Config, name: str) -> Path:
    """What an option's relative paths start from."""
    if config.getoption(name):
        return config.invocation_params.dir
    return config.inipath.parent if config.inipath else config.rootpath


def _path(config: pytest.Config, name: str) -> Path | None:
    if config.getoption(name) == "":  # as from an unset variable, which must not turn a gate off
        raise HarnessError(f"--{name.replace('_', '-')} got an empty path; name a file")
    return _folder(config, name) / os.path.expanduser(text) if (text := _setting(config, name)) else None


def _images(config: pytest.Config, platforms: list[Platform]) -> dict[str | None, Path]:
    typed, folder = config.getoption("mcu_firmware"), _folder(config, "mcu_firmware")
    images: dict[str | None, Path] = {}
    for text in _setting(config, "mcu_firmware"):
        name, equals, file = text.partition("=")
        board = None
        if equals and not (folder / text).is_file():
            board = name if name in [platform.name for platform in platforms] else platform_named(name, folder).name
        if board in images:
            raise HarnessError(f"--mcu-firmware is given twice for {board or 'every target'}; give one, or BOARD=FILE")
        if board and board not in [platform.name for platform in platforms] and (typed or not platforms):
            raise HarnessError(f"--mcu-firmware {text} would not be tested; add --mcu-target {board}")
        images[board] = folder / os.path.expanduser(file if board else text)
        if typed and not images[board].is_file():
            raise HarnessError(f"--mcu-firmware: there is no file {images[board]}; build it or correct the path")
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
    return platform_named(getattr(request, "param", Platform()))


@pytest.fixture
def firmware(request: pytest.FixtureRequest, board: Platform | str) -> Path:
    """The path of the image under test, from --mcu-firmware. Override it at any scope."""
    images = request.config.stash[_RUN].images
    image = images.get(platform_named(board).name, images.get(None))
    if image is None:
        raise HarnessError(
            f"there is no firmware for {board}; pass --mcu-firmware FILE, or define a `firmware` fixture"
        )
    request.config.stash[_RUN].untested.discard(os.path.realpath(image))
    return image


@pytest.fixture(scope="session")
def mcu_options() -> dict[str, Any]:
    """Keyword arguments for harness.Emulator and harness.Board, such as ram= or timeout=. Override it at any scope."""
    return {}


@pytest.fixture(scope="session")
def mcu_count() -> int:
    """How many targets `mcus` holds. Override it at any scope, or parametrize it."""
    raise HarnessError("`mcus` needs to know how many targets; define a `mcu_count` fixture, or parametrize that name")


@pytest.fixture
def mcu_connect(
    request: pytest.FixtureRequest, board: Platform | str, mcu_options: dict[str, Any]
) -> Iterator[Callable[[Any], Any]]:
    """Gives a target for an image, or a list of them for a list. On boards, that closes those given before."""
    run, platform = request.config.stash[_RUN], platform_named(board)
    needs = {need for mark in request.node.iter_markers("mcu_needs") for need in mark.args or [None]}
    if unknown := needs - set(_NEEDS):
        raise HarnessError(f"mcu_needs takes one or more of {', '.join(_NEEDS)}; got {unknown.pop()!r}")
    targets: list[Target] = []

    def connect(firmware: Any) -> Any:
        several = isinstance(firmware, list | tuple)
        if not (images := firmware if several else [firmware]):
            raise HarnessError("mcu_connect got an empty list; pass at least one image")
        group = run.connections.targets(images, platform, mcu_options)  # first, so that an absent board fails
        targets.extend(target for target in group if target not in targets)
        run.untested.difference_update(map(os.path.realpath, images))
        if missing := needs - group[0].has:
            pytest.skip(f"needs {' and '.join(sorted(missing))}, which {group[0].name} is without")
        return group if several else group[0]

    request.node.stash[_OUTPUT] = lambda: _output_of(targets)
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(request.function, "hypothesis"):
            _adapt_given(getattr(request.function, "__func__", request.function), targets, patch)
        yield connect
    for target in targets:
        request.node.user_properties += run.table.collect(target)
        if _setting(request.config, "mcu_coverage") and "emulator" in target.has and not target.closed:
            run.table.cover(target)
    if hasattr(request.config, "workerinput") and platform.is_attached:
        run.connections.close(boards_only=True)  # other workers may be waiting for them


def _output_of(targets: list["Target"]) -> str:
    texts = [target.take_output() for target in targets]
    if len(texts) == 1:
        return texts[0]
    return "".join(f"[{n}] {line}\n" for n, text in enumerate(texts) for line in text.splitlines())


@pytest.fixture
def mcu(request: pytest.FixtureRequest, firmware: Path, mcu_connect: Callable[[Path], "Target"]) -> "Target":
    """A target that holds the firmware, reset before every test and every Hypothesis example."""
    return request.getfixturevalue("mcus")[0] if "mcus" in request.fixturenames else mcu_connect(firmware)


@pytest.fixture
def mcus(firmware: Path, mcu_count: int, mcu_connect: Callable[[list[Path]], list["Target"]]) -> list["Target"]:
    """`mcu_count` separate targets that each hold the firmware, and are reset like `mcu`."""
    if not hasattr(mcu_count, "__index__") or mcu_count < 1:
        raise HarnessError(f"mcu_count is a whole number of at least 1, got {mcu_count!r}")
    return mcu_connect([firmware] * mcu_count)


@pytest.fixture
def console(
    request: pytest.FixtureRequest, firmware: Path, board: Platform | str, mcu_options: dict[str, Any]
) -> Iterator["harness.Console"]:
    """The serial line of firmware that has no agent. What it printed is shown if the test fails."""
    with request.config.stash[_RUN].connections.console(firmware, platform_named(board), mcu_options) as opened:
        request.node.stash[_OUTPUT] = lambda: opened.output
        yield opened


def _adapt_given(test: Any, targets: list["Target"], patch: pytest.MonkeyPatch) -> None:
    """Start every example from the state that the test's fixtures left, and waive the checks that this answers."""
    import hypothesis

    inner = test.hypothesis.inner_test
    # Taken once, at the first example, when every fixture has run.
    starts = functools.cache(lambda: [(target, target.mark()) for target in targets if not target.closed])

    @functools.wraps(inner)
    def from_start(*args: Any, **kwargs: Any) -> Any:
        for target, start in starts():
            if not target.closed:
                target.reset(start)
        if context.saved:
            context.saved.start_again()
        return inner(*args, **kwargs)

    patch.setattr(test.hypothesis, "inner_test", from_start)
    # Hypothesis has no public way to change a test's settings.
    settings = test._hypothesis_internal_use_settings
    waived = [*settings.suppress_health_check, hypothesis.HealthCheck.function_scoped_fixture]
    adapted = hypothesis.settings(settings, deadline=None, suppress_health_check=waived)
    patch.setattr(test, "_hypothesis_internal_use_settings", adapted)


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
    outer, context.searches = context.saved, 0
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
        if _OUTPUT in item.stash:
            item.add_report_section("call", "serial output", item.stash[_OUTPUT]())


def name_on_any_target(item: pytest.Item) -> str:
    name, _, parameters = item.nodeid.partition("::")[2].partition("[")
    board = item.callspec.params.get("board") if hasattr(item, "callspec") else None
    parameters = f"-{parameters[:-1]}-".replace(f"-{board}-", "-", board is not None)[1:-1]
    return f"{name}[{parameters}]" if parameters else name


def pytest_sessionfinish(session: pytest.Session) -> None:
    run = session.config.stash[_RUN]
    if run.has_made("connections"):
        run.connections.close()
    if hasattr(session.config, "workeroutput"):
        dumped = run.table.dump() if run.has_made("table") else None
        session.config.workeroutput["mcu_harness"] = dumped, context.seed_used, run.untested
        return
    for image in sorted(run.untested):
        run.problems.append(f"no test took {image} from --mcu-firmware; does a `firmware` fixture override it?")
    if (path := _path(session.config, "mcu_coverage")) and not session.config.getoption("collectonly"):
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
    run = node.config.stash[_RUN]
    dumped, seed_used, untested = getattr(node, "workeroutput", {}).get("mcu_harness", (None, False, run.untested))
    context.seed_used |= seed_used
    run.untested &= untested
    if dumped:
        run.table.load(dumped)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[_RUN]
    lines = run.table.lines() if run.has_made("table") else []
    lines += [f"FAILED: {problem}" for problem in run.problems]
    if context.seed_used:
        lines.append(f"Repeat these searches with --mcu-seed={context.seed}.")
    if lines:
        terminalreporter.section("mcu-harness")
        terminalreporter.write_line("\n".join(lines))
