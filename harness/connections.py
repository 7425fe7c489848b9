"""The targets that a pytest run keeps open from test to test."""

import inspect
import os
from pathlib import Path
from typing import Any

import harness
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import read_elf
from harness.target import Target

_MOST_EMULATORS = 8


class Connections:
    def __init__(self, bench: Path) -> None:
        self._bench = bench
        self._open: dict[object, tuple[Target, object]] = {}  # each with its state after start-up

    def target(self, firmware: Path, platform: Platform, options: dict[str, Any]) -> Target:
        # By contents, so that an image that is rebuilt in place is never mistaken for the old one.
        key = hash(read_elf(firmware)), os.path.abspath(firmware), platform, repr(options)
        target, start = self._open.pop(key, (None, None))
        if target is None or target.closed:
            target = self._connect(firmware, platform, options)
            start = target.mark()
        target.reset(start)
        self._open[key] = target, start
        if len(self._open) > _MOST_EMULATORS:
            self._open.pop(next(iter(self._open)))[0].close()
        return target

    def console(self, firmware: Path, platform: Platform, options: dict[str, Any]) -> "harness.Console":
        if platform.where == "emulator":
            raise HarnessError("the emulator has no serial port; pass --mcu-target BOARD@qemu, or a board's port")
        self.close(boards_only=True)
        chosen = _options_for(harness.Console, {"bench": self._bench, **options})
        return harness.Console(platform.where, elf=firmware, board=platform, **chosen)

    def close(self, boards_only: bool = False) -> None:
        for key, (target, _) in list(self._open.items()):
            if not (boards_only and "emulator" in target.has):
                del self._open[key]
                target.close()

    def _connect(self, firmware: Path, platform: Platform, options: dict[str, Any]) -> Target:
        if platform.where == "emulator":
            core = {"core": platform} if platform.core else {}
            return harness.Emulator(firmware, **_options_for(harness.Emulator, options | core))
        self.close(boards_only=True)  # a run that held one board while it waited for another could deadlock
        chosen = _options_for(harness.Board, {"bench": self._bench, **options})
        return harness.Board(firmware, platform.where, board=platform, **chosen)


def _options_for(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    """One set of options serves every target, and each takes those that it knows."""
    others = options.keys() - inspect.signature(kind).parameters.keys()
    known = (
        {name for each in (harness.Emulator, harness.Board) for name in inspect.signature(each).parameters}
        if others
        else set()
    )
    if unknown := others - known:
        raise HarnessError(f"mcu_options has {unknown.pop()!r}, which neither Emulator nor Board takes")
    return {name: value for name, value in options.items() if name not in others}
