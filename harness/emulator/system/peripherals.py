"""What the firmware sees when it reaches beyond memory: the core's registers, a Pico's, the test's rules, and RAM.

A register that nothing models keeps what is written, as far as `Permission` allows.
"""

import enum
from collections.abc import Callable, Mapping

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import UNPRIVILEGED_SHIFT, Barred, Stopped
from harness.emulator.pages import PAGE, PageKind
from harness.emulator.system import bars, dma, nvic
from harness.emulator.system.control import SETTINGS, Control
from harness.emulator.system.delays import Delays
from harness.emulator.system.feeds import Feed
from harness.emulator.system.pico import division
from harness.emulator.system.pico.blocks import Blocks
from harness.emulator.system.polls import Poll, Polls
from harness.emulator.system.rules import Register
from harness.emulator.system.shortcuts import Shortcuts
from harness.emulator.system.state import Registers
from harness.emulator.system.timers import Ramp
from harness.firmware.image import Image

# Each word of these regions stands for one bit, of RAM or of a peripheral (DDI 0439D, 3.7).
_BIT_BANDS = (0x2200_0000, 0x4200_0000)
_BIT_BAND_BYTES = 1 << 25
_FIRST_PERIPHERAL = 0x4000_0000
_PRIVILEGED_ONLY = range(0xE000_1000, 0xE000_EF00)  # the core's registers, but for the ITM and STIR
_REPEATS_OF_A_WAIT = 2  # after so many, the bits of `Register.changes` change
_WORD = 0xFFFF_FFFF
_NO_RULE = Register()


class Permission(enum.Enum):
    """What the firmware may do with a register that has no rule."""

    CALL = enum.auto()  # nothing, unless the test has given rules; then as in service
    IN_SERVICE = enum.auto()  # write it, and read what it has written
    START_UP = enum.auto()  # also read it before it is written, as zero


class Peripherals:
    """Serves the accesses to registers. In its methods, `site` is the instruction's address, and `now` its time."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self._cpu = cpu
        self._memory = memory = cpu.memory
        self._own = memory.layout.isa.own_devices  # the addresses of the core's own registers
        self._bit_bands = _BIT_BANDS if cpu.core.has_bit_bands else ()
        for start, size in memory.layout.isa.devices:
            memory.map_devices(start, start + size)
        for start in self._bit_bands:
            memory.map_devices(start, start + _BIT_BAND_BYTES)
        self.control = Control(cpu.core, memory, cpu.registers, image.vector_table)
        self.pico = Blocks(memory.layout.pico, cpu) if memory.layout.pico else None
        self.bars = bars.Bars(cpu, image)
        self.polls = Polls(cpu.devices)
        self.shortcuts = Shortcuts(cpu)
        self._dma = dma.Dma(cpu, image)
        self._delays = Delays(self._own, self.pico)
        self.registers = Registers()
        self.access = Permission.CALL
        self.feeds: Mapping[int, Callable[[], int]] = {}  # by address, the registers that Inputs arrive through
        self.unknown: dict[int, int] = {}  # the site at which start-up read each register without a rule, latest last
        self.needs_pause = False  # a poll has gone on for a while, or the next interrupt has moved

    def use(self, registers: Registers) -> None:
        """Work on this state from now on."""
        self.registers = registers
        self.shortcuts.clear()

    def forget_reads(self) -> None:
        """Forget what the last run or row has read."""
        self.needs_pause = False
        self.unknown = {}
        self.polls.forget()
        self._delays.forget()

    def catch_up(self) -> None:
        """Learn what the firmware has done through shortcuts."""
        if self.shortcuts.read_back(self.registers):
            self.polls.catch_up()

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
        """Return the time at which a timer next pends an interrupt that is not pending already."""
        registers = self.registers
        tick = None if registers.nvic.pending >> nvic.SYSTICK & 1 else registers.timers.next_interrupt()
        if not registers.alarms:
            return tick
        alarm = min(registers.alarms.values())
        return alarm if tick is None else min(alarm, tick)

    def read(self, address: int, size: int, site: int, now: int) -> int:
        if self.pico and self.pico.divider and address in division.REGISTERS:
            self.pico.divider.serve()
            return 0
        address, bit = self._unalias(address)
        if bit is not None and self._memory.kind(address) == PageKind.RAM:
            return self._memory.read(address, 1)[0] >> bit & 1
        value = self._read_word(address & -4, site, now) >> 8 * (address & 3)
        return value & (1 << 8 * size) - 1 if bit is None else value >> bit & 1

    def write(self, address: int, size: int, value: int, site: int, now: int) -> None:
        address, bit = self._unalias(address)
        mask = (1 << 8 * size) - 1
        if bit is not None:
            mask = 1 << bit
            value <<= bit
            if self._memory.kind(address) == PageKind.RAM:
                self._memory.write(address, bytes([self._memory.read(address, 1)[0] & ~mask | value & mask]))
                return
        shift = 8 * (address & 3)
        self._write_word(address & -4, (value & mask) << shift & _WORD, mask << shift & _WORD, site, now)

    def check_access(self, address: int, access: Barred, site: int | None) -> None:
        """Raise Stopped if the running code may not reach an address, for the MPU or for its lack of privilege."""
        core_registers = self._cpu.registers
        is_unprivileged = core_registers[r.CONTROL] & r.NPRIV and not core_registers[r.IPSR]
        mpu = self.registers.mpu
        if address in self._own:
            if is_unprivileged and address in _PRIVILEGED_ONLY:
                raise Stopped(f"unprivileged access to the core's register at {address:#010x}", site)
        elif mpu.is_on and mpu.forbids(address) & (access << UNPRIVILEGED_SHIFT if is_unprivileged else access):
            raise Stopped(bars.forbidden(access, f"{address:#010x}"), site)

    def set_bars(self) -> None:
        """Bring the engines up to date with the MPU and with DMA. Start-up may read what DMA should have filled."""
        self.bars.set(self.registers.mpu, () if self.access is Permission.START_UP else self.registers.transfers)

    def note_filled(self, address: int, size: int) -> None:
        """The test has put data into memory, so the firmware may read that, even if it hands it to DMA."""
        registers = self.registers
        registers.filled = dma.with_range(registers.filled, address, address + size)
        if registers.transfers:
            registers.transfers = bars.without(registers.transfers, address, size)
            self.set_bars()

    def are_settings(self, address: int, size: int) -> bool:
        """Return whether these bytes are the core's settings, which the host may read and write like memory."""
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
        if feed := self.feeds.get(address):
            self.polls.note_progress()
            if isinstance(feed, Feed) and self._allows_shortcuts():
                self.shortcuts.add_feed(address, feed)
            return feed()
        registers = self.registers
        rule = registers.rules.get(address) if registers.rules else None
        if self.access is Permission.START_UP:
            leap = self._delays.leap(address, registers.timers, now)
            self._cpu.meter.cycles += leap
            now += leap
        if address in self._own:
            self.settle(now)
            stored = self.control.read(address, registers, now)
            if rule is None and not self.control.can_be_stuck(address):
                self._add_clock(address, self.control.ramp, now)
                return stored
        elif rule is None and self.pico and self.pico.models(address):
            stored = self.pico.read(address, registers, now)
            if not self.pico.can_be_stuck(address, stored):
                self._add_clock(address, self.pico.ramp, now)
                return stored
        else:
            stored = self._stored(address, rule is not None, site)
        return self._read_by_rule(address, stored, registers.guesses.get(address) or rule or _NO_RULE, site, now)

    def _read_by_rule(self, address: int, stored: int, rule: Register, site: int, now: int) -> int:
        """Return what the firmware sees of a register that holds `stored`, and watch for a poll."""
        polls = self.polls
        poll = polls.at(site)
        if rule.step:
            stored = self.registers.values[address] = stored + rule.step & _WORD
        elif rule.changes and poll and poll.address == address and poll.repeats >= _REPEATS_OF_A_WAIT:
            stored = self.registers.values[address] = rule.changed(stored)
        value = rule.seen(stored)
        has_shortcut = self._add_shortcut(address)
        if rule.read or poll is None or (poll.address, poll.value) != (address, value):
            polls.note_first(Poll(site, address, value, now), is_idle=has_shortcut and not rule.step)
            if rule.read:
                polls.note_progress()
        else:
            polls.note_repeat(poll, now, self.access is Permission.START_UP)
            self.needs_pause |= polls.long_poll is poll
        return value

    def _stored(self, address: int, has_rule: bool, site: int) -> int:
        """Return what a register holds that the emulator does not model."""
        registers = self.registers
        is_starting = self.access is Permission.START_UP
        if is_starting and not has_rule:
            self.unknown.pop(address, None)
            self.unknown[address] = site
        if address in registers.values:
            self._check_allowed(address, "read of", site)
            return registers.values[address]
        if has_rule or is_starting:
            return _WORD if address & -PAGE in registers.erased else 0
        guess = registers.guesses.get(address)
        hint = f"; start-up guessed harness.{guess!r}" if guess else ""
        raise Stopped(
            f"read of the peripheral register at {address:#010x}, which was never written and has no rule, so what a "
            f"chip gives there is unknown; state it, as in registers={{{address:#010x}: 0}}{hint}",
            site,
        )

    def _write_word(self, address: int, value: int, mask: int, site: int, now: int) -> None:
        """Write the bits of `mask`. The other bits of `value` are zero."""
        registers = self.registers
        if self.pico and address not in self._own:
            address, value = self.pico.atomic(address, value, registers)
        rule = registers.rules.get(address) if registers.rules else None
        old = registers.values.get(address, 0)
        new = old & ~mask | value
        if address in self._own:
            self._write_own(address, value, mask, now)
        elif self.pico and self.pico.write(address, new, registers, now):
            self.needs_pause |= self.pico.is_timer(address)
        else:
            self._check_allowed(address, "write to", site)
            registers.values[address] = new
            if mask == _WORD and rule is None:
                if self._memory.kind(new) >= PageKind.RAM:
                    self._note_pointer(new, old, address, site)
                elif registers.has_transfer(address) and self._dma.is_data(new):
                    registers.transfers = tuple(each for each in registers.transfers if each.register != address)
                    self.set_bars()
            self._add_shortcut(address)
        if new != old:
            registers.changed[address] = new ^ old
            self.polls.note_progress()
        if rule and rule.write:
            rule.write(new)

    def _write_own(self, address: int, value: int, mask: int, now: int) -> None:
        registers = self.registers
        mpu = registers.mpu
        self.settle(now)
        self.needs_pause |= self.control.write(address, value, mask, registers, now)
        if registers.mpu is not mpu and (mpu.is_on or registers.mpu.is_on):
            self.shortcuts.clear()
            self.set_bars()

    def _note_pointer(self, pointer: int, old: int, address: int, site: int) -> None:
        """The firmware has written a word that could be a pointer to the register at `address`, which held `old`."""
        if self._dma.is_data(old):
            return
        last_read = self.polls.last_read
        if last_read and last_read.address == address:  # it changes some bits of a setting, and that is no pointer
            return
        if self.access is Permission.CALL:
            self._dma.refuse_if_short_lived(pointer, address, site)
        # The same pointer was judged when it first came, and a buffer that held text then may hold anything by now.
        if pointer != old and (transfer := self._dma.new_transfer(pointer, address, self.registers)):
            self.registers.transfers += (transfer,)
            self.shortcuts.clear()  # see `_add_shortcut`
            self.set_bars()

    def _allows_shortcuts(self) -> bool:
        """Start-up must see every read in order to guess, and only Python checks an access against the MPU."""
        row_start = self.shortcuts.row_start
        has_mpu = self.registers.mpu.is_on or (row_start is not None and row_start.mpu.is_on)
        return self.access is not Permission.START_UP and not has_mpu

    def _add_shortcut(self, address: int) -> bool:
        """Leave a shortcut for a register that has just been reached. Return False if it gets none."""
        if not self.shortcuts.are_worthwhile():
            return False
        registers = self.registers
        is_modelled = address in self._own or (self.pico and not self.pico.is_plain(address))
        if is_modelled or address in self.feeds or address & -PAGE in registers.erased or not self._allows_shortcuts():
            return False
        if registers.has_transfer(address) or (self.shortcuts.row_start or registers).has_transfer(address):
            return False  # Python must see whether it is given data
        rule = registers.rules.get(address) if registers.rules else None
        return address not in registers.guesses and self.shortcuts.add_register(address, rule, registers)

    def _add_clock(self, address: int, ramp_of: Callable[[int, Registers], Ramp | None], now: int) -> None:
        """If the running instruction polls a timer, leave a shortcut that holds until the next interrupt."""
        if (
            self.shortcuts.is_polling_timer()
            and self._allows_shortcuts()
            and (ramp := ramp_of(address, self.registers))
        ):
            due = self.next_interrupt()
            self.shortcuts.add_clock(address, ramp if due is None else ramp._replace(until=min(ramp.until, due)), now)

    def _check_allowed(self, address: int, verb: str, site: int) -> None:
        if self.registers.rules is None and self.access is Permission.CALL:
            raise Stopped(
                f"{verb} the peripheral register at {address:#010x}, which the emulator does not model; "
                "pass registers={} to let peripherals keep what is written, or give the register a rule there",
                site,
            )

    def _unalias(self, address: int) -> tuple[int, int | None]:
        """Return the address of the byte that an address stands for, and if it is a bit-band alias, the bit."""
        for start in self._bit_bands:
            if start <= address < start + _BIT_BAND_BYTES:
                byte = start - _BIT_BAND_BYTES + (address - start >> 5)
                if byte < _FIRST_PERIPHERAL and self._memory.kind(byte) != PageKind.RAM:
                    raise Stopped(f"access to {address:#010x}, the bit-band alias of {byte:#010x}, which is not RAM")
                return byte, address >> 2 & 7
        return address, None
