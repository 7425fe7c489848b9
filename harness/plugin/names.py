"""The names under which baselines and saved failures know a test and its target."""

import os
from pathlib import Path
from typing import Any

import pytest

from harness.firmware.boards import Platform, platform_named


def name_on_any_target(item: pytest.Item) -> str:
    """Return the test's name within its file, without the parameter that --mcu-target adds."""
    name, _, parameters = item.nodeid.partition("::")[2].partition("[")
    parameters = parameters.removesuffix("]")
    if (board := board_of(item)) is not None:
        # pytest joins parameters with hyphens. One more at each end lets the board stand first or last too.
        parameters = f"-{parameters}-".replace(f"-{board}-", "-", 1)[1:-1]
    return f"{name}[{parameters}]" if parameters else name


def name_in_baseline(item: pytest.Item) -> str:
    """Return the test's name with the path of its file, which is the same on every machine."""
    file = Path(os.path.relpath(item.path, root(item.config)))
    return f"{file.as_posix()}::{name_on_any_target(item)}"


def root(config: pytest.Config) -> Path:
    """Return the folder that a baseline's paths start from. pytest's own root moves with the paths in options."""
    return config.inipath.parent if config.inipath else config.invocation_params.dir


def board_of(item: pytest.Item) -> Any:
    """Return the test's `board` parameter, which is a Platform or a name, or None if it has none."""
    return item.callspec.params.get("board") if hasattr(item, "callspec") else None


def target_name(board: Any) -> str:
    """Return the name of a test's target in a baseline. It leaves out which port a board is on."""
    platform = platform_named(board or Platform())
    return f"{platform.name}@bench" if platform.kind.is_attached else str(platform)
