"""Reading `board.toml` and `chip.toml`: the forms in which people save them, and what their mistakes are told."""

import re

import pytest

from harness import HarnessError
from harness.firmware.boards import TARGETS, platform_named
from harness.firmware.chip_file import read_chips
from harness.firmware.toml_files import Table, load_toml_tables

pytestmark = pytest.mark.quick

BOARD = '# Zürich\ncore = "cortex-m4"\nclock_hz = 48_000_000\n'


def read_board(folder, contents):
    (folder / "board.toml").write_bytes(contents)
    return platform_named(str(folder)).folder


@pytest.mark.parametrize(
    "contents",
    [
        BOARD.replace("\n", "\r\n").encode("utf-8-sig"),
        BOARD.encode("cp1252"),
        BOARD.replace("48_000_000", "48e6").encode(),
    ],
)
def test_a_board_as_people_save_it(tmp_path, contents):
    board = read_board(tmp_path, contents)
    assert (board.core, repr(board.clock_hz)) == ("cortex-m4", "48000000")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("baud = 9600.5", "board.toml: baud must be a positive number without a fraction, got 9600.5"),
        ("baud = 0", "baud must be a positive number"),
        ("flash = 3", "board.toml must be a table with wait_states, got 3"),
        ("[flash]\nwait_states = 256", "(at most 255), or 0, got 256"),
        ("[flash]\nwait_states = 1\nprefech = true", "unknown key 'prefech'; its keys are line_bytes, prefetch"),
        ("[qemu]\nmachine = 'virt'", "board.toml lacks the key 'icount_shift'"),
        ("[[flash]]\nwait_states = 1", "flash must be a table, got [{"),
    ],
)
def test_mistakes_in_a_board(tmp_path, more, message):
    with pytest.raises(HarnessError, match=re.escape(message)):
        read_board(tmp_path, (BOARD + more).encode())


def test_utf_16_is_told_how_to_save(tmp_path):
    with pytest.raises(HarnessError, match="save it as UTF-8"):
        read_board(tmp_path, BOARD.encode("utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wait_states = 1", "waitstates = 1", r"\[ram_regions\] in .*chip.toml has the unknown key 'waitstates'"),
        ('"prefetch"', '"prefech"', "setting must be .*'prefetch'.*, got 'prefech'"),
        ("[30, 0]", "[30]", "latencies must be a list of one or more items, each a list of 2 items"),
        ("[30, 0]", "[300, 0]", "by rising clock"),
        ("cortex-m4", "cortex-m5", "chip.toml: there is no core named 'cortex-m5'"),
        ("line_bytes = 16", "line_bytes = 12", "power of two"),
    ],
)
def test_mistakes_in_a_chip(tmp_path, old, new, message):
    file = tmp_path / "chip.toml"
    file.write_text((TARGETS / "stm32f407" / "chip.toml").read_text().replace(old, new))
    with pytest.raises(HarnessError, match=message):
        read_chips(file)


def test_tables_that_the_user_names(tmp_path):
    class Entry(Table):
        command: tuple[str, ...] = ()

    file = tmp_path / "bench.toml"
    file.write_text('[left]\ncommand = ["a"]\n[right]')
    assert load_toml_tables(file, Entry) == {"left": Entry(("a",)), "right": Entry()}
    file.write_text("[left]\ncommand = [1]")
    with pytest.raises(HarnessError, match=r"\[left\] in .*: command must be a list, each text in quotes, got \[1\]"):
        load_toml_tables(file, Entry)
