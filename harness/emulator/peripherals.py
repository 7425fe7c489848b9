"""What the firmware sees when it reaches beyond memory: registers that act as RAM, rules, timers and bit-banding."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness.emulator.memory import Memory
from harness.emulator.records import Stopped
from harness.emulator.rules import Register
from harness.emulator.timers import TIMER_REGISTERS, Timers

BIT_BANDS = [(0x2200_0000, 1 << 25), (0x4200_0000, 1 << 25)]  # Cortex-M3 and M4 (DDI 0439D, 3.7)

_FIRST_PERIPHERAL = 0x4000_0000
_DEMCR, _TRCENA = 0xE000_EDFC, 1 << 24
_READS_OF_A_POLL = 16
READS_OF_A_HANG = 50_000
_PLAIN = Register()


@dataclass
class Registers:
    """The part of the firmware's state that lies outside RAM."""

    values: dict[int, int] = field(default_factory=dict)
    changed: dict[int, int] = field(default_factory=dict)  # the bits that the last new value flipped
    rules: dict[int, Register] | None = None  # None refuses every peripheral, except during start-up
    timers: Timers = field(default_factory=Timers)
    csrs: dict[int, int] = field(default_factory=dict)

    def copy(self) -> "Registers":
        return Registers(dict(self.values), dict(self.changed), self.rules, copy.copy(self.timers), dict(self.csrs))


@dataclass
class Poll:
    """One instruction that reads the same value again and again."""

    site: int
    address: int
    value: int
    time: int
    period: int = 0
    reads: int = 0


class Peripherals:
    def __init__(self, memory: Memory, bit_banding: bool) -> None:
        self._memory, self._own = memory, memory.layout.isa.own_registers
        self._timers = {address for address in TIMER_REGISTERS if address in self._own}
        self._bit_bands = BIT_BANDS if bit_banding else []
        for start, size in memory.layout.isa.devices + self._bit_bands:
            memory.map_devices(start, start + size)
        self.starting_up = False
        self.feeds: Mapping[int, Callable[[], int]] = {}  # registers that a model's Input arrives through
        self.begin(Registers())

    def begin(self, registers: Registers) -> None:
        """Start a call or a row."""
        self.registers = registers
        self.poll: Poll | None = None
        self.last_read: Poll | None = None
        self.needs_pause = False  # a poll has begun, or the next interrupt has moved
        self._polls: dict[int, Poll] = {}
        self._idle_reads = 0

    def read(self, address: int, size: int, site: int, now: int) -> int:
        address, bit = self._unalias(address)
        if bit is not None and self._memory.permissions(address):
            return self._memory.read(address, 1)[0] >> bit & 1
        value = self._read_word(address & -4, site, now) >> 8 * (address & 3)
        return value & (1 << 8 * size) - 1 if bit is None else value >> bit & 1

    def write(self, address: int, size: int, value: int, site: int, now: int) -> None:
        address, bit = self._unalias(address)
        mask, value = ((1 << 8 * size) - 1, value) if bit is None else (1 << bit, value << bit)
        if bit is not None and self._memory.permissions(address):
            self._memory.write(address, bytes([self._memory.read(address, 1)[0] & ~mask | value & mask]))
            return
        registers, shift, address = self.registers, 8 * (address & 3), address & -4
        rule, old = self._rule(address, "write to", site), registers.values.get(address, 0)
        registers.values[address] = new = (old & ~(mask << shift) | (value & mask) << shift) & 0xFFFF_FFFF
        if new != old:
            registers.changed[address], self._idle_reads = new ^ old, 0
        if address in self._timers:
            registers.timers.write(address, new, now, self._tracing())
            self.needs_pause = True
        if rule.write:
            rule.write(new)

    def _read_word(self, address: int, site: int, now: int) -> int:
        if address in self.feeds:
            self._idle_reads = 0
            return self.feeds[address]()
        registers, rule = self.registers, self._rule(address, "read of", site)
        if address in self._timers:
            return rule.seen(registers.timers.read(address, now, self._tracing()))
        registers.values[address] = stored = (registers.values.get(address, 0) + rule.step) % 2**32
        value = rule.seen(stored)
        poll = self._polls.get(site)
        if rule.read or poll is None or (poll.address, poll.value) != (address, value):
            self._polls[site] = self.last_read = Poll(site, address, value, now)
            self._idle_reads *= not rule.read
            return value
        self.last_read = poll
        poll.reads, poll.period, poll.time = poll.reads + 1, now - poll.time, now
        if poll.reads == _READS_OF_A_POLL:
            self.poll, self.needs_pause = poll, True
        self._idle_reads += 1
        if self._idle_reads == READS_OF_A_HANG:
            raise Stopped(f"hang: it waits on the register at {address:#010x}, which stays {value:#x}", site)
        return value

    def _rule(self, address: int, verb: str, site: int) -> Register:
        rules = self.registers.rules
        if rules is None and not (self.starting_up or address in self._own):
            raise Stopped(
                f"{verb} the peripheral register at {address:#010x}, which the emulator does not model; "
                "pass registers={} to let peripherals act as RAM, or give the register a rule there",
                site,
            )
        return rules.get(address, _PLAIN) if rules else _PLAIN

    def _unalias(self, address: int) -> tuple[int, int | None]:
        """The byte that an address stands for, and if it is a bit-band alias, the bit."""
        for start, size in self._bit_bands:
            if start <= address < start + size:
                byte = start - size + (address - start >> 5)
                if byte < _FIRST_PERIPHERAL and not self._memory.permissions(byte):
                    raise Stopped(f"access to {address:#010x}, the bit-band alias of {byte:#010x}, which is not RAM")
                return byte, address >> 2 & 7
        return address, None

    def _tracing(self) -> bool:
        return bool(self._memory.read_word(_DEMCR) & _TRCENA)
