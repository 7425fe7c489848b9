"""The names under which baselines and saved failures know a test and its target."""

import os
from pathlib import Path
from typing import Any

import pytest

from harness.firmware.boards import Platform, platform_named


def name_on_any_target(item: pytest.Item) -> str:
    """The test's name within its file, without the parameter that --mcu-target adds."""
    name, _, parameters = item.nodeid.partition("::")[2].partition("[")
    board = board_of(item)
    parameters = f"-{parameters[:-1]}-".replace(f"-{board}-", "-", board is not None)[1:-1]
    return f"{name}[{parameters}]" if parameters else name


def name_in_baseline(item: pytest.Item) -> str:
    return f"{Path(os.path.relpath(item.path, root(item.config))).as_posix()}::{name_on_any_target(item)}"


def root(config: pytest.Config) -> Path:
    """Where the paths in a baseline start. pytest's own root moves when an option names a file elsewhere."""
    return config.inipath.parent if config.inipath else config.invocation_params.dir


def board_of(item: pytest.Item) -> Any:
    return item.callspec.params.get("board") if hasattr(item, "callspec") else None


def target_name(board: Any) -> str:
    """Which port a board is on is no part of what is compared."""
    platform = platform_named(board or Platform())
    return f"{platform.name}@bench" if platform.kind.is_attached else str(platform)
