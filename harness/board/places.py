"""From the WHERE of a target to an open port."""

import dataclasses
import os
from pathlib import Path

from harness.board.bench import BenchBoard, claim, read_bench
from harness.board.port import Port
from harness.board.stand_ins import StandIn
from harness.errors import HarnessError
from harness.firmware.boards import STAND_INS, Platform, platform_named
from harness.firmware.image import Image

WAIT_SECONDS = 600.0  # for a board that another run holds


def platform_at(board: str | Platform | None, port: str) -> Platform:
    return dataclasses.replace(Platform() if board is None else platform_named(board), where=str(port))


def open_port(
    platform: Platform, image: Image | None, baud: int | None, bench: str | os.PathLike[str], wait: float
) -> Port:
    baud = baud or platform.baud
    if platform.where in STAND_INS:
        if image is None:
            raise HarnessError(f"{platform} needs an image to run; pass its ELF file")
        return StandIn(platform, image, baud)
    if platform.where != "bench":
        return claim([BenchBoard(platform.where, port=platform.where)], baud, wait)
    listed = read_bench(Path(bench))
    entries = [entry for entry in listed if Path(entry.board).name == platform.name]
    if not entries:
        kinds = ", ".join(sorted({entry.board for entry in listed})) or "none"
        raise HarnessError(f"{bench} has no board of the kind {platform.name}; it has {kinds}")
    return claim(entries, baud, wait)
