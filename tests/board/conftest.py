"""Fixtures that the tests of boards share."""

import json
import shutil

import pytest

import harness
from harness.firmware.boards import TARGETS


@pytest.fixture(scope="session")
def stand_in(require):
    """Open an image on a target such as microbit@qemu."""

    def connect(elf, target, **options):
        board, _, where = require(target).partition("@")
        return harness.Board(elf, where, board=board, **options)

    return connect


@pytest.fixture
def changed_board(tmp_path):
    """Copy a board's folder, with one piece of text replaced in a file, and give its path."""

    def folder(board, file, old, new):
        path = shutil.copytree(TARGETS / board, tmp_path / f"board {len(list(tmp_path.iterdir()))}")
        text = (path / file).read_text()
        assert old in text
        (path / file).write_text(text.replace(old, new))
        return str(path)

    return folder


@pytest.fixture
def write_bench(tmp_path):
    """Write a bench file with a table for each keyword, and give its path."""

    def write(**boards):
        lines = []
        for name, keys in boards.items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        (tmp_path / "bench.toml").write_text("\n".join(lines))
        return tmp_path / "bench.toml"

    return write
