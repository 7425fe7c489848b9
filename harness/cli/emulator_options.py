"""The options of `Emulator` on a command line, and as the source of a test. It imports nothing slow."""

import argparse
import os
from pathlib import Path
from typing import Any

NAMES = ("core", "flash", "ram", "max_cycles", "boot", "registers", "stubs", "stub_cycles", "symbols", "translate")


def add_emulator_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the emulator")

    def repeatable(flag: str, name: str, kind: Any, metavar: str, text: str) -> None:
        group.add_argument(flag, dest=name, action="append", type=kind, metavar=metavar, help=f"{text}; repeatable")

    group.add_argument("--core", metavar="NAME", help="a core, a chip or a board (default: from the ELF)")
    repeatable("--flash", "flash", region, "ORIGIN,LENGTH", "a region of flash")
    repeatable("--ram", "ram", region, "ORIGIN,LENGTH", "a region of RAM")
    group.add_argument("--max-cycles", type=number, metavar="N", help="a call that takes longer has hung")
    group.add_argument("--boot", metavar="PLACE", help="run to this function or file.c:line (default: main)")
    group.add_argument("--no-boot", dest="boot", action="store_const", const=False, help="skip the start-up code")
    repeatable("--register", "registers", register, "ADDRESS=VALUE", "a register that always reads as this")
    repeatable("--stub", "stubs", stub, "FUNCTION[=RESULT]", "replace a function by a number (default: 0)")
    repeatable("--stub-cycles", "stub_cycles", cycles, "FUNCTION=N", "what a stubbed function takes")
    group.add_argument("--symbols", type=Path, metavar="ELF", help="the ELF that goes with a .hex or .bin file")
    group.add_argument("--no-translate", dest="translate", action="store_const", const=False, help="use Unicorn alone")


def emulator_options(asked: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as keyword arguments."""
    given = {name: value for name in NAMES if (value := getattr(asked, name, None)) is not None}
    return given | {name: dict(given[name]) for name in ("registers", "stubs", "stub_cycles") if name in given}


def as_fixtures(options: dict[str, Any]) -> str:
    """The fixtures with which a test opens its emulator in the same way."""
    rest = {name: value for name, value in options.items() if name != "core"}
    text = ""
    if "core" in options:
        text += f"@pytest.fixture\ndef board():\n    return {options['core']!r}\n\n\n"
    if rest:
        lines = "".join(f"        {name!r}: {_source(value, name)},\n" for name, value in rest.items())
        text += f"@pytest.fixture\ndef mcu_options():\n    return {{\n{lines}    }}\n\n\n"
    return text


def _source(value: Any, name: str) -> str:
    if name in ("flash", "ram"):
        return f"[{', '.join(f'({origin:#x}, {length:#x})' for origin, length in value)}]"
    if name == "registers":
        return f"{{{', '.join(f'{address:#x}: {word:#x}' for address, word in value.items())}}}"
    return f"HERE / {Path(os.path.relpath(value)).as_posix()!r}" if name == "symbols" else repr(value)


# argparse puts the names of these functions in its messages, as in "invalid region value".
def number(text: str) -> int:
    return int(text, 0)


def region(text: str) -> tuple[int, int]:
    origin, length = text.split(",")
    return number(origin), number(length)


def register(text: str) -> tuple[int, int]:
    address, value = text.split("=")
    return number(address), number(value)


def stub(text: str) -> tuple[str, int]:
    return cycles(text) if "=" in text else (text, 0)


def cycles(text: str) -> tuple[str, int]:
    function, value = text.rsplit("=", 1)
    return function, number(value)
