"""The options of `Emulator` on a command line. Every command loads this module, so it imports nothing slow."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli.values import add_repeatable, expecting, number, two

# The keywords of `Emulator`, under which the parser keeps the options.
_PLAIN = ("core", "flash", "ram", "max_cycles", "boot", "symbols", "translate")
_MAPPINGS = ("registers", "stubs", "stub_cycles")

_named_number = two("=", str, number)


def add_emulator_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the emulator")
    region = two(",", number, number)
    group.add_argument("--core", metavar="NAME", help="a core, a chip or a board (default: from the ELF)")
    add_repeatable(group, "--flash", "ORIGIN,LENGTH", "a region of flash; repeatable", region)
    add_repeatable(group, "--ram", "ORIGIN,LENGTH", "a region of RAM; repeatable", region)
    group.add_argument(
        "--max-cycles", type=expecting("a whole number", number), metavar="N", help="a call that takes longer has hung"
    )
    group.add_argument("--boot", metavar="PLACE", help="run to this function or file.c:line (default: main)")
    group.add_argument("--no-boot", dest="boot", action="store_const", const=False, help="skip the start-up code")
    add_repeatable(
        group,
        "--register",
        "ADDRESS=VALUE",
        "make a peripheral's register always read as VALUE; repeatable",
        two("=", number, number),
        dest="registers",
    )
    add_repeatable(
        group,
        "--stub",
        "FUNCTION[=RESULT]",
        "replace a function by its result (default: 0); repeatable",
        _stub,
        dest="stubs",
    )
    add_repeatable(group, "--stub-cycles", "FUNCTION=N", "the cycles of a stubbed function; repeatable", _named_number)
    group.add_argument("--symbols", type=Path, metavar="ELF", help="the ELF that goes with a .hex or .bin file")
    group.add_argument(
        "--no-translate",
        dest="translate",
        action="store_const",
        const=False,
        help="compile no hot code, and use Unicorn alone",
    )


def emulator_options(asked: argparse.Namespace) -> dict[str, Any]:
    """Return the emulator's options that were given, as keyword arguments of `Emulator`."""
    values = vars(asked)
    options = {name: values[name] for name in _PLAIN if values[name] not in (None, [])}
    return options | {name: dict(values[name]) for name in _MAPPINGS if values[name]}


def _stub(text: str) -> tuple[str, int]:
    return _named_number(text) if "=" in text else (text, 0)
