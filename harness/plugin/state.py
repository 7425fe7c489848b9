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
    from harness.gate.table import ClosingTable

NEEDS = tuple(Capability)  # what the marker mcu_needs takes


@dataclass
class PytestRun:
    """The state of one run. Its connections and its table are made when first used, as they import NumPy."""

    platforms: list[Platform]  # from --mcu-target
    images: dict[str | None, Path]  # from --mcu-firmware, by board; the key None is for every target
    bench: Path  # the bench file
    untested: set[str]  # the images on the command line that no test has taken yet
    problems: list[str] = field(default_factory=list)  # these fail the run, though no test has failed

    @functools.cached_property
    def connections(self) -> "Connections":
        from harness.connections import Connections

        return Connections(self.bench)

    @functools.cached_property
    def table(self) -> "ClosingTable":
        from harness.gate.table import ClosingTable

        return ClosingTable()

    @property
    def has_connections(self) -> bool:
        return "connections" in vars(self)

    @property
    def has_table(self) -> bool:
        return "table" in vars(self)


def is_worker(config: pytest.Config) -> bool:
    """Say whether this process is a worker of pytest-xdist."""
    return hasattr(config, "workerinput")


RUN = pytest.StashKey[PytestRun]()
OUTPUT = pytest.StashKey[Callable[[], str]]()  # returns what the firmware of a test has printed
