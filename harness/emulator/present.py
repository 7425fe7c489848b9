"""Save and load a chip's state only where that is needed, as each copies the whole RAM."""

import contextlib
from collections.abc import Iterator

from harness.emulator.system.chip import State, System


class PresentState:
    """Knows whether the chip is still in a state that has been saved. Set `saved` to None before changing the chip."""

    def __init__(self, chip: System) -> None:
        self.saved: State | None = None
        self._chip = chip

    def save(self) -> State:
        if self.saved is None:
            self.saved = self._chip.save()
        return self.saved

    def load(self, state: State) -> None:
        if state is not self.saved:
            self.saved = None
            self._chip.load(state)
            self.saved = state

    @contextlib.contextmanager
    def visiting(self, start: State, changes_it: bool) -> Iterator[None]:
        """Put the chip in another state for the with block, and return to the present one unless that raises."""
        present = self.save()
        self.load(start)
        self.saved = None
        yield
        if not changes_it:
            self.saved = start
        self.load(present)
