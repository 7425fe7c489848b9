"""The targets that a pytest run keeps open from test to test."""

import inspect
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import harness
from harness.board.places import WAIT_SECONDS, gathering
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.files import read_firmware
from harness.firmware.target_kinds import TARGET_KINDS
from harness.target.capability import Capability
from harness.target.target import Target

_SPARE_EMULATORS = 7  # kept open beside the largest group that a test has asked for


class Connections:
    """Opens targets on demand, and resets them for the next test instead of opening them again."""

    def __init__(self, bench: Path) -> None:
        self._bench = bench
        self._open: dict[object, tuple[Target, object]] = {}  # each with its state after start-up
        self._largest_group = 0

    def targets(self, images: Sequence[Path], platform: Platform, options: dict[str, Any]) -> list[Target]:
        """A separate target for each image, in its state after start-up."""
        # By contents, so that an image that is rebuilt in place is never mistaken for the old one.
        files = [(hash(read_firmware(image, options.get("symbols"))), os.path.abspath(image)) for image in images]
        keys: list[object] = [(file, files[:n].count(file), platform, repr(options)) for n, file in enumerate(files)]
        self._open = {key: entry for key, entry in self._open.items() if not entry[0].closed}
        complete = all(key in self._open for key in keys)
        if platform.kind.is_attached:
            # A run that held one board while it waited for another could deadlock.
            self.close(boards_only=True, keep=keys if complete else ())
        elif platform.kind.has_line and not complete:
            self.close(boards_only=True, keep=keys)
        if not complete:
            self._connect(dict(zip(keys, images, strict=True)), platform, options)

        for key in keys:
            target, start = self._open[key] = self._open.pop(key)  # the last to be closed
            target.reset(start)
        self._largest_group = max(self._largest_group, len(keys))
        while len(self._open) > self._largest_group + _SPARE_EMULATORS:
            self._open.pop(next(iter(self._open)))[0].close()
        return [self._open[key][0] for key in keys]

    def console(self, firmware: Path, platform: Platform, options: dict[str, Any]) -> "harness.Console":
        if not platform.kind.has_line:
            raise HarnessError("the emulator has no serial port; pass --mcu-target BOARD@qemu, or a board's port")
        self.close(boards_only=True)
        chosen = _options_for(harness.Console, {"bench": self._bench, **options})
        return harness.Console(platform.where, elf=firmware, board=platform, **chosen)

    def close(self, boards_only: bool = False, keep: Collection[object] = ()) -> None:
        for key, (target, _) in list(self._open.items()):
            if key not in keep and not (boards_only and Capability.NO_LATENCY in target.has):
                del self._open[key]
                target.close()

    def _connect(self, images: dict[object, Path], platform: Platform, options: dict[str, Any]) -> None:
        options = {"bench": self._bench, **options}
        try:
            with gathering(platform, len(images), options["bench"], options.get("wait", WAIT_SECONDS)):
                for key, image in images.items():
                    if key not in self._open:
                        target = _new_target(image, platform, options)
                        self._open[key] = target, target.mark()
        except BaseException:
            self.close(boards_only=True)  # part of a group is of no use here, and others may be waiting for it
            raise


def _new_target(image: Path, platform: Platform, options: dict[str, Any]) -> Target:
    target_class: type[Target] = resolve_name(platform.kind.target_class)
    return target_class.open(image, platform, _options_for(target_class, options))


def _options_for(constructor: type, options: dict[str, Any]) -> dict[str, Any]:
    """Pick the options that a constructor takes. One set of options serves every kind of target."""
    others = options.keys() - inspect.signature(constructor).parameters.keys()
    # The other kinds are slow to import, so they are looked at only if there are options left over.
    for name in sorted(others - {"bench"}):
        classes = (resolve_name(kind.target_class) for kind in TARGET_KINDS.values())
        if not any(name in inspect.signature(each).parameters for each in classes):
            raise HarnessError(f"mcu_options has {name!r}, which neither Emulator nor Board takes")
    return {name: value for name, value in options.items() if name not in others}
