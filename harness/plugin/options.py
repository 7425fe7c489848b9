"""The plugin's options, each of which can be typed or stand in the ini file."""

import argparse
import contextlib
import math
import os
from pathlib import Path
from typing import Any

import pytest

from harness.errors import HarnessError
from harness.firmware.boards import Platform, platform_named

# Each option is listed by its ini name, with the placeholder and the text of its help.
_LISTS = {
    "mcu_firmware": ("[BOARD=]FILE", "the ELF file under test, for every target or for one board; repeatable"),
    "mcu_target": (
        "BOARD[@WHERE]",
        "a core or a board, at emulator (the default), virtual, qemu, simavr, bench, a serial port or "
        "gdb://HOST:PORT; repeatable",
    ),
    "mcu_limit": ("METRIC=LIMIT", "how much worse than the baseline a release may be, such as cycles=5%%; repeatable"),
}
_GATE_FILES = {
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


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mcu-harness")
    for name, (metavar, text) in {**_LISTS, **_GATE_FILES, **_SINGLES}.items():
        is_list = name in _LISTS
        group.addoption(_flag(name), action="append" if is_list else "store", metavar=metavar, help=text)
        ini_type: Any = "linelist" if is_list else "string"
        parser.addini(name, text.replace("%%", "%"), type=ini_type)
    # These make a run wait for a person, so the ini file cannot ask for them.
    group.addoption("--mcu-gdb", action="store_true", help="hold the emulator at each failure, for GDB to attach")
    group.addoption("--mcu-gdb-port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free one)")
    group.addoption("--mcu-gdb-saved", type=int, metavar="N", help=argparse.SUPPRESS)  # for `mcu-harness debug`


def setting(config: pytest.Config, name: str) -> Any:
    """Return an option's value from the command line, or else from the ini file."""
    return config.getoption(name) or config.getini(name)


def number_of(config: pytest.Config, name: str, kind: type, least: float) -> Any:
    """Return an option's value as an int or a float of at least `least`, or None if it is not set."""
    if not (text := setting(config, name)):
        return None
    with contextlib.suppress(ValueError):
        value = kind(text)
        if least <= value < math.inf:
            return value
    wanted = "a whole number" if kind is int else "a number"
    raise HarnessError(f"{_flag(name)} takes {wanted} of at least {least}, got {text!r}")


def folder_of(config: pytest.Config, name: str) -> Path:
    """Return the folder that an option's relative paths start from, which depends on where the option stands."""
    if config.getoption(name):
        return config.invocation_params.dir
    return config.inipath.parent if config.inipath else config.rootpath


def path_of(config: pytest.Config, name: str) -> Path | None:
    """Return the file that an option names, or None if it is not set."""
    if config.getoption(name) == "":  # as from an unset variable, which must not turn a gate off
        raise HarnessError(f"{_flag(name)} got an empty path; name a file")
    text = setting(config, name)
    return folder_of(config, name) / os.path.expanduser(text) if text else None


def firmware_files(config: pytest.Config, platforms: list[Platform]) -> dict[str | None, Path]:
    """Return the images of --mcu-firmware, by board. The key None is for every target."""
    typed = config.getoption("mcu_firmware")
    base = folder_of(config, "mcu_firmware")
    tested_boards = [platform.name for platform in platforms]
    images: dict[str | None, Path] = {}
    for text in setting(config, "mcu_firmware"):
        name, equals, file = text.partition("=")
        board = None
        if equals and not (base / text).is_file():
            board = name if name in tested_boards else platform_named(name, base).name
        if board in images:
            raise HarnessError(f"--mcu-firmware is given twice for {board or 'every target'}; give one, or BOARD=FILE")
        # An ini file may list more images than the targets that the command line has chosen.
        if board and board not in tested_boards and (typed or not platforms):
            raise HarnessError(f"--mcu-firmware {text} would not be tested; add --mcu-target {board}")
        images[board] = base / os.path.expanduser(file if board else text)
        if typed and not images[board].is_file():
            raise HarnessError(f"--mcu-firmware: there is no file {images[board]}; build it or correct the path")
    return images


def platforms_of(config: pytest.Config) -> list[Platform]:
    """Return the targets of --mcu-target, each once."""
    named = (platform_named(text, folder_of(config, "mcu_target")) for text in setting(config, "mcu_target"))
    return list(dict.fromkeys(named))


def gate_files(config: pytest.Config) -> dict[str, Path]:
    """Return the files that were asked for, under the names "baseline", "save_baseline", "results" and "report"."""
    files = {name.removeprefix("mcu_"): file for name in _GATE_FILES if (file := path_of(config, name))}
    typed_only_a_save = config.getoption("mcu_save_baseline") and not config.getoption("mcu_baseline")
    if typed_only_a_save and "baseline" in files and files["baseline"].resolve() == files["save_baseline"].resolve():
        del files["baseline"]  # or the ini file's gate would keep a regression from ever being accepted
    return files


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
