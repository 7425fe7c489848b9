"""Notice firmware that waits on a register.

A *poll* is one instruction that reads the same value from one register again and again. A read is *idle* if it gives
nothing new. Too many idle reads, with no new value written or sample read in between, are a hang.
"""

from dataclasses import dataclass

from harness.emulator.machine import Hung
from harness.emulator.unicorn.devices import READS_OF_A_HANG, Devices

_READS_OF_A_POLL = 16  # so many repeats make a poll worth saving a moment of
_READS_PER_LOOK = 128  # so often, start-up looks whether a poll has got anywhere


@dataclass
class Poll:
    """One instruction's latest reads, which all gave the same value from the same register."""

    site: int  # the instruction's address
    address: int
    value: int
    time: int  # of the last read, in cycles since reset
    period: int = 0  # the cycles between the last two reads
    repeats: int = 0  # the reads after the first


class Polls:
    """The polls of the running row. The count of idle reads is shared with the compiled hooks."""

    def __init__(self, devices: Devices) -> None:
        self.last_read: Poll | None = None
        self.long_poll: Poll | None = None  # one that has gone on for so long that a moment of it is to be saved
        self._devices = devices
        self._by_site: dict[int, Poll] = {}

    def forget(self) -> None:
        self.last_read = None
        self.long_poll = None
        self._by_site = {}

    def start_row(self, row: int) -> None:
        """Count idle reads from zero, unless the hooks have already begun this row."""
        devices = self._devices
        if devices.row != row:
            devices.row = row
            devices.idle_reads = 0
            devices.last_site = 0

    def at(self, site: int) -> Poll | None:
        """Return what the instruction at `site` has last read."""
        return self._by_site.get(site)

    def beside(self, poll: Poll) -> list[Poll]:
        """Return the polls of other registers that were repeated in the last lap of this one's loop."""
        lap_start = poll.time - poll.period
        recent = (other for other in self._by_site.values() if other.repeats and other.time >= lap_start)
        return [other for other in recent if other.address != poll.address]

    def note_progress(self) -> None:
        """The firmware has written or been given something new, so it is not hung."""
        self._devices.idle_reads = 0

    def note_first(self, poll: Poll, is_idle: bool) -> None:
        """An instruction has read something else than it did the last time."""
        self._by_site[poll.site] = self.last_read = poll
        self._devices.idle_reads += is_idle

    def note_repeat(self, poll: Poll, now: int, is_starting: bool) -> None:
        """An instruction has read the same again. This may set `long_poll`, or raise Hung."""
        self.last_read = poll
        poll.repeats += 1
        poll.period = now - poll.time
        poll.time = now
        if poll.repeats == _READS_OF_A_POLL or (is_starting and poll.repeats % _READS_PER_LOOK == 0):
            self.long_poll = poll
        self._devices.idle_reads += 1
        if self._devices.idle_reads >= READS_OF_A_HANG and poll.repeats > _READS_OF_A_POLL:
            raise Hung(
                f"hang: it waits on the register at {poll.address:#010x}, which stays {poll.value:#x}", poll.site
            )

    def catch_up(self) -> None:
        """Learn of the last read, if a shortcut has served it."""
        devices = self._devices
        if devices.last_site:
            self.last_read = Poll(devices.last_site, devices.last_address, devices.last_value, time=0)
            devices.last_site = 0
