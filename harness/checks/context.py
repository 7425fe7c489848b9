"""What a pytest run tells the checks inside it. Outside pytest, the defaults hold."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from harness.checks.saved import SavedFailures


@dataclass
class Context:
    """The options of the pytest run, and the state of the test that is running. The plugin sets the one instance."""

    seed: int | None = None  # of the test's first search; None draws a new one for every search
    effort: float = 1  # multiplies each check's own
    progress_file: TextIO | None = None  # None is standard error
    saved: SavedFailures | None = None  # the running test's
    # Under --mcu-gdb, this is given each failure, with a function that runs its input once more.
    on_failure: Callable[[Exception, Callable[[], object]], None] | None = None
    searches: int = 0  # how many the running test has made
    seed_used: bool = False  # whether any search has taken `seed`

    def next_seed(self) -> int:
        """Return the seed for a search that names none. Each gets its own, so that repeating a check covers more."""
        if self.seed is None:
            return random.SystemRandom().randrange(10**9)
        self.seed_used = True
        self.searches += 1
        return self.seed + self.searches - 1


context = Context()
