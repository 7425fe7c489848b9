"""From the WHERE of a target to an open port."""

import dataclasses
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from harness.board.bench import BenchBoard, claim, read_bench, turn_to_gather
from harness.board.port import Port
from harness.board.stand_ins import StandIn
from harness.errors import HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.firmware.image import Image

WAIT_SECONDS = 600.0  # for a board that another run holds


def platform_at(board: str | Platform | None, port: str) -> Platform:
    return dataclasses.replace(Platform() if board is None else platform_named(board), where=str(port))


def is_behind_probe(platform: Platform, bench: str | os.PathLike[str]) -> bool:
    """Whether the target is reached through a probe. A bench's boards of one kind must all be reached alike."""
    answers = {entry.is_probe for entry in _boards_at(platform, bench)}
    if len(answers) > 1:
        raise HarnessError(f"{bench} has {platform.name} both behind a probe and on a serial port; use two bench files")
    return answers.pop()


def open_port(
    platform: Platform, image: Image | None, baud: int | None, bench: str | os.PathLike[str], wait: float
) -> Port:
    if platform.kind.simulator:
        if image is None:
            raise HarnessError(f"{platform} needs an image to run; pass its ELF file")
        return StandIn(platform, image, baud or platform.baud)
    return claim(_boards_at(platform, bench), platform, image, baud, wait)


def gathering(
    platform: Platform, count: int, bench: str | os.PathLike[str], wait: float
) -> AbstractContextManager[None]:
    """Open `count` ports inside this, holding no attached board before."""
    if count == 1 or not platform.kind.is_attached:
        return nullcontext()
    entries = _boards_at(platform, bench)
    if (present := len({entry.identity() for entry in entries})) < count:
        seen = f"{bench} has {present}; add more to it"
        if platform.where != "bench":
            seen = f"{platform.where} is one; list them in a bench file, and pass --mcu-target {platform.name}@bench"
        raise HarnessError(f"the test needs {count} boards of the kind {platform.name}, and {seen}")
    return turn_to_gather(entries, wait)


def _boards_at(platform: Platform, bench: str | os.PathLike[str]) -> list[BenchBoard]:
    if platform.where != "bench":
        return [BenchBoard(platform.where, port=platform.where)]
    listed = read_bench(Path(bench))
    entries = [entry for entry in listed if Path(entry.board).name == platform.name]
    if not entries:
        kinds = ", ".join(sorted({entry.board for entry in listed})) or "none"
        raise HarnessError(f"{bench} has no board of the kind {platform.name}; it has {kinds}")
    return entries
