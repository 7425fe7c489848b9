"""The fixtures that give a test its targets."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import harness
from harness.errors import HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.plugin import given
from harness.plugin.options import setting
from harness.plugin.state import NEEDS, OUTPUT, RUN, is_worker
from harness.target.capability import Capability

if TYPE_CHECKING:
    from harness.target.target import Target


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run each test that uses a target once for every --mcu-target, unless the test chooses its own boards."""
    platforms = metafunc.config.stash[RUN].platforms
    if platforms and "board" in metafunc.fixturenames and "board" not in _parametrized_names(metafunc):
        metafunc.parametrize("board", platforms, indirect=True, ids=str, scope="session")


def _parametrized_names(metafunc: pytest.Metafunc) -> Iterator[str]:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        yield from names.replace(",", " ").split() if isinstance(names, str) else names


@pytest.fixture(scope="session")
def board(request: pytest.FixtureRequest) -> Platform:
    """The target that this test runs on, from --mcu-target. Pass it to harness.build."""
    return platform_named(getattr(request, "param", Platform()))


@pytest.fixture
def firmware(request: pytest.FixtureRequest, board: Platform | str) -> Path:
    """The path of the image under test, from --mcu-firmware. Override it at any scope."""
    images = request.config.stash[RUN].images
    image = images.get(platform_named(board).name, images.get(None))
    if image is None:
        raise HarnessError(
            f"there is no firmware for {board}; pass --mcu-firmware FILE, or define a `firmware` fixture"
        )
    request.config.stash[RUN].untested.discard(os.path.realpath(image))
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
    """A function that returns a target for an image, or a list of targets for a list of images.

    On boards, each call may close the targets that earlier calls returned.
    """
    run = request.config.stash[RUN]
    platform = platform_named(board)
    needs = _needs_of(request.node)
    targets: list[Target] = []

    def connect(firmware: Any) -> Any:
        several = isinstance(firmware, list | tuple)
        images = firmware if several else [firmware]
        if not images:
            raise HarnessError("mcu_connect got an empty list; pass at least one image")
        group = run.connections.targets(images, platform, mcu_options)  # first, so that an absent board fails
        targets.extend(target for target in group if target not in targets)
        run.untested.difference_update(map(os.path.realpath, images))
        if missing := needs - group[0].has:
            pytest.skip(f"needs {' and '.join(sorted(missing))}, which {group[0].name} is without")
        return group if several else group[0]

    request.node.stash[OUTPUT] = lambda: _output_of(targets)
    with pytest.MonkeyPatch.context() as patch, given.without_deadline():
        if hasattr(request.function, "hypothesis"):
            function = getattr(request.function, "__func__", request.function)  # a method's attributes are read-only
            given.adapt(function, targets, patch)
        yield connect
    for target in targets:
        request.node.user_properties += run.table.collect(target)
        if setting(request.config, "mcu_coverage") and Capability.PROFILES in target.has and not target.closed:
            run.table.collect_coverage(target)
    if is_worker(request.config) and platform.kind.is_attached:
        run.connections.close(boards_only=True)  # other workers may be waiting for them


def _needs_of(item: pytest.Item) -> set[Any]:
    """Return the capabilities that a test's mcu_needs marks name."""
    needs = {need for mark in item.iter_markers("mcu_needs") for need in mark.args or [None]}
    if unknown := needs - set(NEEDS):
        raise HarnessError(f"mcu_needs takes one or more of {', '.join(NEEDS)}; got {unknown.pop()!r}")
    return needs


def _output_of(targets: list["Target"]) -> str:
    """Return what the targets have printed. If there are several, each line starts with its target's number."""
    texts = [target.take_output() for target in targets]
    if len(texts) == 1:
        return texts[0]
    return "".join(f"[{n}] {line}\n" for n, text in enumerate(texts) for line in text.splitlines())


@pytest.fixture
def mcu(request: pytest.FixtureRequest, firmware: Path, mcu_connect: Callable[[Path], "Target"]) -> "Target":
    """A target that holds the firmware, reset before every test and every Hypothesis example."""
    if "mcus" in request.fixturenames:
        first: Target = request.getfixturevalue("mcus")[0]
        return first
    return mcu_connect(firmware)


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
    with request.config.stash[RUN].connections.console(firmware, platform_named(board), mcu_options) as opened:
        request.node.stash[OUTPUT] = lambda: opened.output
        yield opened
