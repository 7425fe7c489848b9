"""The parts that every test written by `mcu-harness init` has: its file, its fixtures and its budget."""

import os
import re
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.target.results import Tally

BUDGET_COMMENT = "# The most that a search found, plus a tenth. Put in the real limits."

_TEMPLATE = '''"""A first test of {title}, written by `mcu-harness init`."""

from pathlib import Path

import numpy as np
import pytest

import harness
from harness import Input, Output

HERE = Path(__file__).parent


@pytest.fixture
def firmware():
    """Delete this fixture to choose the image with --mcu-firmware."""
    return {elf}


{fixtures}{body}'''


class GeneratedTest:
    """A test module that is to be written into the working directory.

    `options` are the emulator's. A name that is taken is refused at once, before any slow work.
    """

    def __init__(self, subject: str, elf: Path, options: dict[str, Any]) -> None:
        self._title = re.sub(r"\W+", "_", subject, flags=re.ASCII).strip("_")
        self._path = Path(f"test_{self._title.lower()}.py")
        self._elf = elf
        self._options = options
        if os.path.lexists(self._path):
            raise self._taken()

    def write(self, body: str) -> str:
        """Write the module, and return what to tell the user."""
        fixtures = _emulator_fixtures(self._options)
        text = _TEMPLATE.format(title=self._title, elf=path_source(self._elf), fixtures=fixtures, body=body)
        try:
            with self._path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise self._taken() from None
        except OSError as error:
            raise HarnessError(f"cannot write {self._path}: {error.strerror}") from None
        return f"Wrote {self._path}. Check the arguments in it, then run: pytest {self._path}"

    def _taken(self) -> HarnessError:
        return HarnessError(f"{self._path} exists already; rename or delete it")


def path_source(path: Path) -> str:
    """Return Python source for a path, which holds wherever the test is run from."""
    return f"HERE / {Path(os.path.relpath(path)).as_posix()!r}"


def with_margin(measured: int) -> str:
    """Return Python source for a limit that lies a tenth above a measurement."""
    return f"{measured + measured // 10:_}"


def budget_source(seen: Tally | None) -> str:
    """Return the arguments of `assert_budget` that allow what a search has seen. Without one, they allow nothing."""
    if seen is None:
        return "stack_bytes=0"
    stack = f"stack_bytes={with_margin(seen.stack_bytes)}"
    return f"cycles={with_margin(seen.max_cycles)}, {stack}" if seen.unit == "cycles" else stack


def failure_warning(failure: Exception) -> str:
    """Return what to tell the user when the firmware has failed while it was measured."""
    return f"\nThe firmware fails with these arguments, so the test's budget is zero: {failure}"


def _emulator_fixtures(options: dict[str, Any]) -> str:
    """Return the fixtures with which a test opens its emulator as the command line did."""
    text = ""
    if "core" in options:
        text += f"@pytest.fixture\ndef board():\n    return {options['core']!r}\n\n\n"
    lines = [f"        {name!r}: {_option_source(name, value)},\n" for name, value in options.items() if name != "core"]
    if lines:
        text += f"@pytest.fixture\ndef mcu_options():\n    return {{\n{''.join(lines)}    }}\n\n\n"
    return text


def _option_source(name: str, value: Any) -> str:
    if name in ("flash", "ram"):
        return "[" + ", ".join(f"({origin:#x}, {length:#x})" for origin, length in value) + "]"
    if name == "registers":
        return "{" + ", ".join(f"{address:#x}: {word:#x}" for address, word in value.items()) + "}"
    return path_source(value) if isinstance(value, Path) else repr(value)
