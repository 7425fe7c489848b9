"""The emulator as a second opinion on a board's rows.

A board sees that a variable has changed, but not which instruction wrote to it. The emulator does, and so can tell an
overrun of one variable from a proper write to the next. Its word counts only where it gives the board's outputs.
"""

from dataclasses import replace
from typing import NamedTuple

from harness.board.audit import differs
from harness.board.history import Called, History
from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.emulator.emulator import Emulator
from harness.errors import Fault, HarnessError
from harness.firmware.image import Image
from harness.target import listening
from harness.target.backend import Setup


class Opinion(NamedTuple):
    """What the emulator makes of some rows."""

    counts: bool  # it has given the board's outputs
    fault: Fault | None = None


NO_OPINION = Opinion(counts=False)


class Twin(Emulator):
    """An emulator of the image that a board holds."""

    @classmethod
    def of(cls, image: Image, place: bool | str) -> "Twin | None":
        """It starts as far as the board's `place` if it can, and else to main. None if it cannot run the image."""
        with listening.attached(None):  # it is none of the test's targets
            for boot in (place, True):
                try:
                    twin = cls(image.path, boot=boot, registers={}, translate=False)
                except HarnessError:
                    continue
                return twin if twin.image.sections == image.sections else None  # the file may have been built again
        return None

    def state_like(self, start: History) -> object:
        """Make the calls and the writes that brought the board to a state, and give the state that they lead to."""
        self.reset()
        for event in start.way_from(None)[1]:
            if isinstance(event, Called):
                self.run_rows(*event, None, stream=True)
            else:
                self.write_memory(*event)
        return self.save_state()

    def opinion(self, plan: Plan, rows: Array, setup: Setup, stream: bool, results: Array) -> Opinion:
        """`setup` and `results` are the board's."""
        with listening.attached(None):
            try:
                own = replace(setup, start=self.state_like(setup.start))
                if differs(self.run_rows(plan, rows, own, stream=stream), results).any():
                    return NO_OPINION
            except HarnessError:  # as when the firmware needs a peripheral
                return NO_OPINION
            try:
                self.audit_rows(plan, rows, own, stream=stream)
            except Fault as fault:
                return Opinion(counts=True, fault=fault)
        return Opinion(counts=True)
