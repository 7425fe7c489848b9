"""Hand simple registers to the compiled hooks of `unicorn/devices.py`, and read back what the firmware did with them.

Python serves a run's first few accesses, and the first to each register. It then leaves a shortcut for those that
follow. A shortcut changes how long a run takes, and never what the firmware sees.
"""

from harness.emulator.cpu import Cpu
from harness.emulator.system.feeds import Feed
from harness.emulator.system.rules import Register
from harness.emulator.system.state import Registers
from harness.emulator.system.timers import Ramp
from harness.emulator.unicorn.devices import SHORTCUTS, ClockShortcut, Shortcut, slot_of
from harness.native import address_of

_NEVER_WRITTEN = -1
_ACCESSES_WITHOUT = 4  # a run with no more than these is quicker without shortcuts


class Shortcuts:
    """The shortcuts of the present run."""

    def __init__(self, cpu: Cpu) -> None:
        self.row_start: Registers | None = None  # what each row starts from, during an isolated run
        self._cpu = cpu
        self._devices = cpu.devices
        self._clock = cpu.devices.clock
        self._slots = (Shortcut * SHORTCUTS)()
        self._used: dict[int, Shortcut] = {}  # by slot
        self._feeds: set[Feed] = set()  # the shortcuts point into these, so they must stay alive
        self._accesses = 0  # that Python has served, since the shortcuts were cleared
        self._clock_reader = 0  # the Step that last read a timer
        self._has_clock = False

    def clear(self) -> None:
        """Send every access to Python again. What was not read back is lost."""
        self._accesses = 0
        if self._devices.shortcuts:
            for shortcut in self._used.values():
                shortcut.address = 0
            self._used.clear()
            self._feeds.clear()
            self._drop_clock()
            self._devices.shortcuts = 0
            self._devices.is_ahead = False
            self._devices.last_site = 0

    def are_worthwhile(self) -> bool:
        """Count an access that Python serves, and return whether there have been enough to pay for shortcuts."""
        self._accesses += 1
        return self._accesses > _ACCESSES_WITHOUT

    def add_register(self, address: int, rule: Register | None, registers: Registers) -> bool:
        """Leave a shortcut for a register that acts as RAM but for its rule. Return False if the rule needs Python."""
        if rule and (rule.read or rule.write or rule.follows or rule.changes):
            return False
        shortcut = Shortcut(
            address=address,
            value=registers.values.get(address, _NEVER_WRITTEN),
            first_value=(self.row_start or registers).values.get(address, _NEVER_WRITTEN),
            row=self._cpu.batch.row,
        )
        if rule:
            shortcut.has_rule = True
            shortcut.ones = int(rule.ones) % 2**32
            shortcut.zeros = int(rule.zeros) % 2**32
            shortcut.step = int(rule.step)
        self._add(shortcut)
        return True

    def add_feed(self, address: int, feed: Feed) -> None:
        self._feeds.add(feed)
        self._add(Shortcut(address=address, samples=address_of(feed.samples)))

    def is_polling_timer(self) -> bool:
        """Note that the running instruction reads a timer, and return whether it was also the last to do so."""
        last_reader = self._clock_reader
        self._clock_reader = self._cpu.position.running
        return last_reader == self._clock_reader

    def add_clock(self, address: int, ramp: Ramp, now: int) -> None:
        """Leave a shortcut for the running instruction, which reads a timer at the time `now`."""
        to_meter = self._cpu.meter.cycles - now
        self._devices.clock = ClockShortcut(
            reader=self._cpu.position.running,
            address=address,
            row=self._cpu.batch.row,
            value=ramp.value,
            direction=ramp.direction,
            cycles_per_count=ramp.cycles_per_count,
            since=ramp.since + to_meter,
            until=ramp.until + to_meter,
        )
        self._devices.shortcuts = address_of(self._slots)
        self._has_clock = True

    def read_back(self, registers: Registers) -> bool:
        """Start a turn of Python's: copy what the shortcuts hold into `registers`. Return False if none was used."""
        if self._has_clock:  # this turn may change the timer
            self._drop_clock()
        if not self._devices.is_ahead:
            return False
        self._devices.is_ahead = False
        row = self._cpu.batch.row
        for shortcut in self._used.values():
            is_current = self.row_start is None or shortcut.row == row
            if is_current and not shortcut.samples and shortcut.value != _NEVER_WRITTEN:
                registers.values[shortcut.address] = shortcut.value
                if shortcut.flipped:
                    registers.changed[shortcut.address] = shortcut.flipped
                    shortcut.flipped = 0
        return True

    def _add(self, shortcut: Shortcut) -> None:
        slot = slot_of(shortcut.address)
        self._slots[slot] = shortcut
        self._used[slot] = self._slots[slot]
        self._devices.shortcuts = address_of(self._slots)

    def _drop_clock(self) -> None:
        self._clock.reader = 0
        self._has_clock = False
