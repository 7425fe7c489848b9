"""What the plugin's hooks and fixtures share during one pytest run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from harness.firmware.boards import Platform
from harness.target.capability import Capability

if TYPE_CHECKING:
    from harness.connections import Connections
    from harness.gate.table import Table

NEEDS = tuple(Capability)  # what the marker mcu_needs takes


@dataclass
class PytestRun:
    """The connections and the table are made when first used, as they import NumPy."""

    platforms: list[Platform]
    images: dict[str | None, Path]  # by board
    bench: Path
    untested: set[str]  # the images on the command line that no test has taken yet
    problems: list[str] = field(default_factory=list)

    @functools.cached_property
    def connections(self) -> "Connections":
        from harness.connections import Connections

        return Connections(self.bench)

    @functools.cached_property
    def table(self) -> "Table":
        from harness.gate.table import Table

        return Table()

    def has_made(self, name: str) -> bool:
        return name in self.__dict__


RUN = pytest.StashKey[PytestRun]()
OUTPUT = pytest.StashKey[Callable[[], str]]()  # gives what the firmware of a test has printed
