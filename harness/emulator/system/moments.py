"""Keep states of the firmware from while it polled a register, so that the wait can be tried with other values."""

from typing import NamedTuple

import numpy as np

from harness.emulator.cpu import Thread
from harness.emulator.machine import Stopped
from harness.emulator.system.polls import Poll
from harness.emulator.system.state import State

_MOST_KEPT = 5


class Moment(NamedTuple):
    """All that is needed to run on from the middle of a poll."""

    poll: Poll
    state: State
    thread: Thread
    others: list[Poll]  # of other registers, which the same loop may be waiting for


class Stalled(Stopped):
    """Start-up polls a register, and nothing else has changed for many reads. It may yet go on, after a time-out."""


class Moments:
    """The moments of a run's last few polls."""

    def __init__(self) -> None:
        self.kept: list[Moment] = []  # the first moment of each poll, with the latest poll at the end
        self.patient: set[int] = set()  # the sites of polls that are not to raise Stalled
        self._last: Moment | None = None

    def note(self, moment: Moment, is_starting: bool) -> None:
        """Keep a moment if it is its poll's first. Raise Stalled if start-up has got nowhere since the last one."""
        poll = moment.poll
        last = self._last
        self._last = moment
        if not any(earlier.poll is poll for earlier in self.kept):
            self.kept = [*(earlier for earlier in self.kept if earlier.poll.site != poll.site), moment][-_MOST_KEPT:]
        if not is_starting or poll.site in self.patient or last is None or last.poll is not poll:
            return
        has_same_registers = np.array_equal(last.state.registers, moment.state.registers)
        if has_same_registers and np.array_equal(last.state.ram, moment.state.ram):
            self.kept = [*(earlier for earlier in self.kept if earlier.poll is not poll), moment]
            raise Stalled(f"hang: it waits on the register at {poll.address:#010x}", poll.site)
