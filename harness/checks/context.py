"""What a pytest run tells the checks inside it. Outside pytest, the defaults hold."""

from dataclasses import dataclass
from typing import TextIO

from harness.checks.saved import SavedFailures


@dataclass
class Context:
    seed: int | None = None
    effort: float = 1
    progress_file: TextIO | None = None  # None is standard error
    saved: SavedFailures | None = None  # of the test that is running
    seed_used: bool = False


context = Context()
