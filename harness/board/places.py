"""Open the port that the WHERE of a target's name stands for: a simulator, a serial port, a probe or "bench"."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from harness.board.attached import Attached
from harness.board.bench import BenchBoard, read_bench
from harness.board.locks import lock_named
from harness.board.port import PortLost, SerialLine
from harness.board.probe import Probe
from harness.board.stand_ins import BenchStandIn, StandIn
from harness.errors import HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.firmware.image import Image

WAIT_SECONDS = 600.0  # for a board that another run holds


def platform_at(board: str | Platform | None, port: str) -> Platform:
    """Combine the `board` and `port` arguments of `Board` and `Console`."""
    platform = Platform() if board is None else platform_named(board)
    return dataclasses.replace(platform, where=str(port))


def is_behind_probe(platform: Platform, bench: str | os.PathLike[str]) -> bool:
    """Whether the target is reached through a probe. A bench's boards of one kind must all be reached alike."""
    answers = {entry.is_probe for entry in _boards_at(platform, bench)}
    if len(answers) > 1:
        raise HarnessError(f"{bench} has {platform.name} both behind a probe and on a serial port; use two bench files")
    return answers.pop()


def open_port(
    platform: Platform, image: Image | None, baud: int | None, bench: str | os.PathLike[str], wait: float
) -> SerialLine | Probe:
    """Start the platform's simulator, or claim one of its boards within `wait` seconds."""
    if not platform.kind.simulator:
        return claim(_boards_at(platform, bench), platform, image, baud, wait)
    if image is None:
        raise HarnessError(f"{platform} needs an image to run; pass its ELF file")
    return StandIn(platform, image, baud or platform.baud)


def claim(
    entries: Sequence[BenchBoard], platform: Platform, image: Image | None, baud: int | None, seconds: float
) -> SerialLine | Probe:
    """Open the first of these boards that is free, waiting for other test runs to finish with one."""
    deadline = time.monotonic() + seconds
    while True:
        for entry in entries:
            with contextlib.suppress(filelock.Timeout):
                return _open_entry(entry, platform, image, entry.baud or baud or platform.baud)
        if time.monotonic() >= deadline:
            names = ", ".join(entry.name for entry in entries)
            raise PortLost(f"{names} is busy: another test run has held it for {seconds:g} s; wait, or end that run")
        time.sleep(0.1)


@contextlib.contextmanager
def gathering(platform: Platform, count: int, bench: str | os.PathLike[str], wait: float) -> Iterator[None]:
    """Take the turn to hold some boards while waiting for more. Open all `count` ports inside the with block.

    The caller must hold no attached board when it asks. One run has the turn at a time, and every other gives up its
    boards before it waits, so none can deadlock.
    """
    if count == 1 or not platform.kind.is_attached:
        yield
        return
    entries = _boards_at(platform, bench)
    identities = sorted({entry.identity() for entry in entries})
    if len(identities) < count:
        seen = f"{bench} has {len(identities)}; add more to it"
        if platform.where != "bench":
            seen = f"{platform.where} is one; list them in a bench file, and pass --mcu-target {platform.name}@bench"
        raise HarnessError(f"the test needs {count} boards of the kind {platform.name}, and {seen}")
    with contextlib.ExitStack() as locks:
        try:
            for identity in identities:
                locks.enter_context(lock_named(f"turn for {identity}", wait))
        except filelock.Timeout:
            names = ", ".join(entry.name for entry in entries)
            raise PortLost(
                f"{names} are busy: another test run has waited for them for {wait:g} s; wait, or end that run"
            ) from None
        yield


def _open_entry(entry: BenchBoard, platform: Platform, image: Image | None, baud: int) -> SerialLine | Probe:
    """Lock and open one board, or raise filelock.Timeout if another run holds it."""
    if entry.is_probe:
        elf = str(image.path.absolute()) if image else ""
        server = [word.replace("{elf}", elf) for word in entry.server]
        return Probe(entry.name, entry.url(), server, entry.folder, entry.lock())
    if not entry.is_stand_in:
        return Attached(entry, baud)
    if image is None:
        raise HarnessError(f"{entry.name} is a stand-in, which needs an image to run; pass its ELF file")
    return BenchStandIn(entry, platform, image, baud)


def _boards_at(platform: Platform, bench: str | os.PathLike[str]) -> list[BenchBoard]:
    """Return the boards that a platform's name can mean: the one at its port, or those of its kind on the bench."""
    if platform.where != "bench":
        return [BenchBoard(platform.where, port=platform.where)]
    listed = read_bench(Path(bench))
    entries = [entry for entry in listed if Path(entry.board).name == platform.name]
    if not entries:
        kinds = ", ".join(sorted({entry.board for entry in listed})) or "none"
        raise HarnessError(f"{bench} has no board of the kind {platform.name}; it has {kinds}")
    return entries
