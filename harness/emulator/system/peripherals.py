"""What the firmware sees when it reaches beyond memory: registers that act as RAM, rules, and bit-banding."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import UNPRIVILEGED_SHIFT, Barred, Hung, Stopped
from harness.emulator.pages import PAGE, PageKind
from harness.emulator.system import bars, nvic
from harness.emulator.system.control import SETTINGS, Control
from harness.emulator.system.pico.blocks import Blocks
from harness.emulator.system.rules import Register
from harness.emulator.system.state import Registers
from harness.emulator.system.timers import CYCLE_COUNTER, TIMER_REGISTERS
from harness.firmware.image import Image

BIT_BANDS = [(0x2200_0000, 1 << 25), (0x4200_0000, 1 << 25)]  # Cortex-M3 and M4 (DDI 0439D, 3.7)
READS_OF_A_HANG = 50_000

_FIRST_PERIPHERAL = 0x4000_0000
_PRIVILEGED_ONLY = range(0xE000_1000, 0xE000_EF00)  # the core's registers, but for the ITM and STIR
_READS_OF_A_WAIT, _READS_OF_A_POLL = 2, 16
_READS_PER_LOOK = 128  # so often, start-up looks whether a poll has got anywhere
_CYCLES_OF_A_LAP, _LAPS_OF_A_DELAY = 200, 64
_WORD = 0xFFFF_FFFF
_PLAIN = Register()


class Permission(enum.Enum):
    """What the firmware may do with a register that has no rule."""

    CALL = enum.auto()  # nothing, unless the test has given rules; then as in service
    IN_SERVICE = enum.auto()  # write it, and read what it has written
    START_UP = enum.auto()  # also read it before it is written, as zero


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
    def __init__(self, cpu: Cpu, image: Image) -> None:
        self._cpu = cpu
        self._memory = memory = cpu.memory
        self._own = memory.layout.isa.own_devices
        self._bit_bands = BIT_BANDS if cpu.core.family in ("cortex-m3", "cortex-m4") else []
        for start, size in (*memory.layout.isa.devices, *self._bit_bands):
            memory.map_devices(start, start + size)
        self.control = Control(cpu.core, memory, cpu.registers, image.vector_table)
        self.pico = Blocks(memory.layout.pico, cpu) if memory.layout.pico else None
        self.bars = bars.Bars(cpu, image)
        self.access = Permission.CALL
        self.feeds: Mapping[int, Callable[[], int]] = {}  # registers that a model's Input arrives through
        self.begin(Registers())

    def begin(self, registers: Registers) -> None:
        """Start a call or a row."""
        self.registers = registers
        self.poll: Poll | None = None
        self.last_read: Poll | None = None
        self.needs_pause = False  # a poll has gone on for a while, or the next interrupt has moved
        self.unknown: dict[int, int] = {}  # where start-up read each register without a rule, the latest last
        self._polls: dict[int, Poll] = {}
        self._idle_reads = 0
        self._watching = (0, 0, 0)  # a timer: since when, when last, and how often

    def settle(self, now: int) -> None:
        """Pend the interrupts of the timers that have run out."""
        timers = self.registers.timers
        timers.settle(now)
        if timers.has_fired:
            timers.has_fired = False
            self.registers.nvic.pending |= 1 << nvic.SYSTICK
        if self.pico:
            self.pico.settle(self.registers, now)

    def next_interrupt(self) -> int | None:
        """When a timer next pends an interrupt that is not pending already."""
        registers = self.registers
        tick = None if registers.nvic.pending >> nvic.SYSTICK & 1 else registers.timers.next_interrupt()
        return min([*registers.alarms.values(), *([] if tick is None else [tick])]) if registers.alarms else tick

    def read(self, address: int, size: int, site: int, now: int) -> int:
        address, bit = self._unalias(address)
        if bit is not None and self._memory.kind(address) == PageKind.RAM:
            return self._memory.read(address, 1)[0] >> bit & 1
        value = self._read_word(address & -4, site, now) >> 8 * (address & 3)
        return value & (1 << 8 * size) - 1 if bit is None else value >> bit & 1

    def write(self, address: int, size: int, value: int, site: int, now: int) -> None:
        address, bit = self._unalias(address)
        mask, value = ((1 << 8 * size) - 1, value) if bit is None else (1 << bit, value << bit)
        if bit is not None and self._memory.kind(address) == PageKind.RAM:
            self._memory.write(address, bytes([self._memory.read(address, 1)[0] & ~mask | value & mask]))
            return
        shift = 8 * (address & 3)
        self._write_word(address & -4, (value & mask) << shift & _WORD, mask << shift & _WORD, site, now)

    def polls_beside(self, poll: Poll) -> list[Poll]:
        """The other registers that were read again in the last lap of a poll."""
        recent = (other for other in self._polls.values() if other.reads and other.time >= poll.time - poll.period)
        return [other for other in recent if other.address != poll.address]

    def check_access(self, address: int, access: Barred, site: int | None) -> None:
        """Raise Stopped if the running code may not reach an address, for the MPU or for its lack of privilege."""
        file = self._cpu.registers
        is_unprivileged = bool(file[r.CONTROL] & r.NPRIV and not file[r.IPSR])
        if address in self._own:
            if is_unprivileged and address in _PRIVILEGED_ONLY:
                raise Stopped(f"unprivileged access to the core's register at {address:#010x}", site)
        elif (
            self.registers.mpu.is_on
            and self.registers.mpu.forbids(address) >> UNPRIVILEGED_SHIFT * is_unprivileged & access
        ):
            raise Stopped(bars.forbidden(access, f"{address:#010x}"), site)

    def are_settings(self, address: int, size: int) -> bool:
        """Whether these are the core's settings, which the host may read and write like memory."""
        return address in self._own and address in SETTINGS and address + size - 1 in SETTINGS

    def read_settings(self, address: int, size: int) -> bytes:
        words = (self.control.read(at, self.registers, 0) for at in range(address & -4, address + size, 4))
        return b"".join(word.to_bytes(4, "little") for word in words)[address & 3 :][:size]

    def write_settings(self, address: int, data: bytes) -> None:
        value = int.from_bytes(data, "little") << 8 * (address & 3)
        mask = (1 << 8 * len(data)) - 1 << 8 * (address & 3)
        for number, at in enumerate(range(address & -4, address + len(data), 4)):
            self.control.write(at, value >> 32 * number & _WORD, mask >> 32 * number & _WORD, self.registers, 0)

    def _read_word(self, address: int, site: int, now: int) -> int:
        if address in self.feeds:
            self._idle_reads = 0
            return self.feeds[address]()
        registers = self.registers
        rule = registers.rules.get(address) if registers.rules else None
        if self.access is Permission.START_UP:
            now += self._leap(address, now)
        if address in self._own:
            self.settle(now)
            value = self.control.read(address, registers, now)
            if rule is None and not self.control.can_be_stuck(address):
                return value
            stored = value
        elif rule is None and self.pico and (known := self.pico.read(address, registers, now)) is not None:
            if not self.pico.can_be_stuck(address, known):
                return known
            stored = known
        else:
            stored = self._stored(address, rule is not None, site)
        rule = registers.guesses.get(address) or rule or _PLAIN
        poll = self._polls.get(site)
        if rule.step:
            stored = registers.values[address] = stored + rule.step & _WORD
        elif rule.changes and poll and poll.address == address and poll.reads >= _READS_OF_A_WAIT:
            stored = registers.values[address] = rule.changed(stored)
        value = rule.seen(stored)
        if rule.read or poll is None or (poll.address, poll.value) != (address, value):
            self._polls[site] = self.last_read = Poll(site, address, value, now)
            self._idle_reads *= not rule.read
        else:
            self._note_poll(poll, now)
        return value

    def _leap(self, address: int, now: int) -> int:
        """While start-up does nothing but watch a timer, time passes in growing leaps. It gives this one's cycles."""
        timers = self.registers.timers
        is_own_timer = address in TIMER_REGISTERS and address in self._own and timers.next_interrupt() is None
        if not (is_own_timer or (self.pico and self.pico.is_timer(address))):
            return 0
        began, last, laps = self._watching
        if not 0 <= now - last <= _CYCLES_OF_A_LAP:
            began = now
            laps = 0
        leap = (now - began) // 16 if laps > _LAPS_OF_A_DELAY else 0
        if is_own_timer and address not in CYCLE_COUNTER:  # the firmware must see each of SysTick's turns
            leap = min(leap, timers.period // 4)
        self._cpu.meter.cycles += leap
        self._watching = began, now + leap, laps + 1
        return leap

    def _note_poll(self, poll: Poll, now: int) -> None:
        self.last_read = poll
        poll.reads += 1
        poll.period = now - poll.time
        poll.time = now
        if poll.reads == _READS_OF_A_POLL or (poll.reads % _READS_PER_LOOK == 0 and self.access is Permission.START_UP):
            self.poll = poll
            self.needs_pause = True
        self._idle_reads += 1
        if self._idle_reads == READS_OF_A_HANG:
            raise Hung(
                f"hang: it waits on the register at {poll.address:#010x}, which stays {poll.value:#x}", poll.site
            )

    def _stored(self, address: int, has_rule: bool, site: int) -> int:
        """What a register holds that the emulator does not model."""
        registers = self.registers
        self._check_allowed(address, "read of", site)
        if self.access is Permission.START_UP and not has_rule:
            self.unknown.pop(address, None)
            self.unknown[address] = site
        if address in registers.values:
            return registers.values[address]
        if has_rule or self.access is Permission.START_UP:
            return _WORD * (address & -PAGE in registers.erased)
        guess = registers.guesses.get(address)
        hint = f"; start-up guessed harness.{guess!r}" if guess else ""
        raise Stopped(
            f"read of the peripheral register at {address:#010x}, which was never written and has no rule, so what a "
            f"chip gives there is unknown; state it, as in registers={{{address:#010x}: 0}}{hint}",
            site,
        )

    def _write_word(self, address: int, value: int, mask: int, site: int, now: int) -> None:
        registers = self.registers
        mpu = registers.mpu
        if self.pico and address not in self._own:
            address, value = self.pico.atomic(address, value, registers)
        rule = registers.rules.get(address) if registers.rules else None
        old = registers.values.get(address, 0)
        new = old & ~mask | value
        if address in self._own:
            self.settle(now)
            self.needs_pause |= self.control.write(address, value, mask, registers, now)
            if registers.mpu is not mpu and (mpu.is_on or registers.mpu.is_on):
                self.set_bars()
        elif self.pico and self.pico.write(address, new, registers, now):
            self.needs_pause |= self.pico.is_timer(address)
        else:
            self._check_allowed(address, "write to", site)
            registers.values[address] = new
            is_update = self.last_read is not None and self.last_read.address == address
            if mask == _WORD and rule is None and not is_update and self._memory.kind(new) >= PageKind.RAM:
                self._note_transfer(new, address, site)
        if new != old:
            registers.changed[address] = new ^ old
            self._idle_reads = 0
        if rule and rule.write:
            rule.write(new)

    def set_bars(self) -> None:
        """Bring the engines up to date with the MPU and with DMA. Start-up may read what DMA should have filled."""
        self.bars.set(self.registers.mpu, () if self.access is Permission.START_UP else self.registers.transfers)

    def _note_transfer(self, target: int, address: int, site: int) -> None:
        registers = self.registers
        transfer = self.bars.transfer_to(target, address, site, self.access is Permission.CALL)
        if transfer and transfer not in registers.transfers:
            registers.transfers += (transfer,)
            self.set_bars()

    def _check_allowed(self, address: int, verb: str, site: int) -> None:
        if self.registers.rules is None and self.access is Permission.CALL:
            raise Stopped(
                f"{verb} the peripheral register at {address:#010x}, which the emulator does not model; "
                "pass registers={} to let peripherals keep what is written, or give the register a rule there",
                site,
            )

    def _unalias(self, address: int) -> tuple[int, int | None]:
        """The byte that an address stands for, and if it is a bit-band alias, the bit."""
        for start, size in self._bit_bands:
            if start <= address < start + size:
                byte = start - size + (address - start >> 5)
                if byte < _FIRST_PERIPHERAL and self._memory.kind(byte) != PageKind.RAM:
                    raise Stopped(f"access to {address:#010x}, the bit-band alias of {byte:#010x}, which is not RAM")
                return byte, address >> 2 & 7
        return address, None
