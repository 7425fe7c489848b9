"""The peripherals that every Pico SDK image relies on: resets, clocks, spin locks and the microsecond timer.

Oscillators and resets are ready at once. Sources: the RP2040 and RP2350 datasheets, for the addresses as the SDK's
hardware_regs headers give them.
"""

from typing import NamedTuple

from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.memory_map import Pico
from harness.emulator.pages import PAGE
from harness.emulator.system.nvic import FIRST_IRQ
from harness.emulator.system.pico import division
from harness.emulator.system.state import Registers, Timebase
from harness.emulator.system.timers import Ramp


class _Map(NamedTuple):
    """What differs between the two chips. The fields are addresses, unless noted."""

    chip_id: int  # the value of that register
    reset_bits: int  # a mask with a bit for each block that can be reset
    mhz: int  # of the system clock, until the firmware sets its PLL
    clocks: int
    resets: int
    crystal: int
    system_pll: int
    usb_pll: int
    timer: int
    timer_intr: int  # the timer's raw interrupts; INTE, INTF and INTS follow it
    platform: int


_MAPS = {
    Pico.RP2040: _Map(
        chip_id=0x2000_2927,
        reset_bits=0x01FF_FFFF,
        mhz=125,
        clocks=0x4000_8000,
        resets=0x4000_C000,
        crystal=0x4002_4000,
        system_pll=0x4002_8000,
        usb_pll=0x4002_C000,
        timer=0x4005_4000,
        timer_intr=0x4005_4034,
        platform=0x4006_C000,
    ),
    Pico.RP2350: _Map(
        chip_id=0x2000_4927,
        reset_bits=0x1FFF_FFFF,
        mhz=150,
        clocks=0x4001_0000,
        resets=0x4002_0000,
        crystal=0x4004_8000,
        system_pll=0x4005_0000,
        usb_pll=0x4005_8000,
        timer=0x400B_0000,
        timer_intr=0x400B_003C,
        platform=0x4016_0000,
    ),
}

_ALIASED = range(0x4000_0000, 0x6000_0000)  # each register here has three more addresses, to flip, set and clear bits
_ALIAS_BITS = 0x3000
_CHIP_ID = 0x4000_0000
_CPUID = 0xD000_0000
_FIFO_STATUS = 0xD000_0050  # of the queue between the two cores
_FIFO_HAS_ROOM = 2
_FIFO_WRITE = 0xD000_0054
_INTERPOLATORS = range(0xD000_0080, 0xD000_0100)
_LOCKS = frozenset({*range(0xD000_0100, 0xD000_0180, 4), *range(0x400E_080C, 0x400E_082C, 4)})

# The RP2040's way to its flash, which answers zeros, as for its serial number.
_FLASH_INTERFACE = (0x1400_0000, 0x1800_0000)
_SSI_STATUS = 0x1800_0028
_SSI_READY = 0xE
_SSI_DATA = 0x1800_0060

# Offsets in the timer's block. The time has a latched and a raw register for each half.
_TIME_HIGH = (0x08, 0x24)
_TIME_LOW = (0x0C, 0x28)
_ALARMS = range(0x10, 0x20, 4)
_ARMED = 0x20
_INTS = 12  # from `timer_intr`

# Offsets in the other blocks.
_RESET_DONE = 8
_CRYSTAL_STATUS = 4
_PLL_DIVIDERS = 12
_SELECTED = range(8, 0x78, 12)  # each clock has three registers: CTRL, DIV and SELECTED
_SOURCE_BITS = {0x38: 3, 0x44: 1}  # in the CTRL of clk_ref and of clk_sys, by the offset of their SELECTED

_CRYSTAL_MHZ = 12
_READY = 1 << 31  # a PLL has locked, or the crystal is stable


class Blocks:
    """Reads and writes a Pico's peripherals. Their state is in the `Registers` that each method is given."""

    def __init__(self, chip: Pico, cpu: Cpu) -> None:
        self._map = places = _MAPS[chip]
        self._pages = {places.clocks, places.resets, places.crystal, places.system_pll, places.usb_pll, places.timer}
        self._constants = {_CHIP_ID: places.chip_id, places.platform: 1, _CPUID: 0, _FIFO_STATUS: _FIFO_HAS_ROOM}
        self.divider: division.DivisionTimings | None = None
        if chip is Pico.RP2040:
            self.divider = division.DivisionTimings(cpu)
            self._constants[_SSI_STATUS] = _SSI_READY
            self._constants[_SSI_DATA] = 0
            for base in _FLASH_INTERFACE:
                cpu.memory.map_devices(base, base + 4)

    def models(self, address: int) -> bool:
        """Return whether `read` knows a register."""
        is_single = address in self._constants or address in _LOCKS or address in _INTERPOLATORS
        return is_single or address & -PAGE in self._pages

    def is_plain(self, address: int) -> bool:
        """Return whether reads and writes at an address have no special meaning on this chip."""
        is_alias = address in _ALIASED and address & _ALIAS_BITS
        return not (is_alias or address == _FIFO_WRITE or self.models(address))

    def is_timer(self, address: int) -> bool:
        return address & -PAGE == self._map.timer

    def can_be_stuck(self, address: int, value: int) -> bool:
        """Return whether a loop that reads this value from a register again and again is waiting in vain."""
        has_claimed_lock = address in _LOCKS and value
        return not (self.is_timer(address) or address in (_CPUID, _SSI_STATUS, _SSI_DATA) or has_claimed_lock)

    def atomic(self, address: int, value: int, registers: Registers) -> tuple[int, int]:
        """Return the register and the value that a write comes to, if its address is an alias."""
        alias = (address & _ALIAS_BITS) // PAGE
        register = address & ~_ALIAS_BITS
        if not alias or address not in _ALIASED:
            return address, value
        if register == self._map.timer_intr:  # a one clears its bit, by whichever address
            return register, value
        old = self._stored(register, registers)
        return register, (old ^ value, old | value, old & ~value)[alias - 1]

    def read(self, address: int, registers: Registers, now: int) -> int:
        """Return what a register shows for which `models` holds."""
        places = self._map
        if address in self._constants:
            return self._constants[address]
        if address in _LOCKS:
            was_taken = registers.values.get(address, 0)
            registers.values[address] = 1
            return 0 if was_taken else 1 << (address >> 2 & 31)
        if address in _INTERPOLATORS:
            raise Stopped("it reads an interpolator, which the emulator does not model; stub the function that does")
        if self.is_timer(address):
            return self._read_timer(address, registers, now)
        if address == places.resets + _RESET_DONE:
            return ~self._stored(places.resets, registers) & places.reset_bits
        if address in (places.crystal + _CRYSTAL_STATUS, places.system_pll, places.usb_pll):
            return self._stored(address, registers) | _READY
        if address - places.clocks in _SELECTED:
            control = self._stored(address - _SELECTED.start, registers)
            return 1 << (control & _SOURCE_BITS.get(address - places.clocks, 0))
        return self._stored(address, registers)

    def ramp(self, address: int, registers: Registers) -> Ramp | None:
        """Return how a register goes on, if it is the time's low half and a microsecond is a whole number of cycles."""
        timebase = self._timebase(registers)
        if address - self._map.timer not in _TIME_LOW or timebase.mhz % 1:
            return None
        return Ramp(timebase.microseconds, 1, int(timebase.mhz), timebase.cycles)

    def write(self, address: int, value: int, registers: Registers, now: int) -> bool:
        """Write a register. Return False if it is not modelled."""
        if address == _FIFO_WRITE:
            raise Stopped("it talks to the second core, which the emulator does not run; stub multicore_launch_core1")
        if address in _LOCKS:
            registers.values[address] = 0
        elif self.is_timer(address):
            self._write_timer(address, value, registers, now)
        elif address & -PAGE in self._pages:
            registers.values[address] = value
            if address == self._map.system_pll + _PLL_DIVIDERS:
                self._follow_pll(registers, now)
        else:
            return False
        return True

    def settle(self, registers: Registers, now: int) -> None:
        """Let the alarms go off whose time has come."""
        if fired := sum(1 << number for number, time in registers.alarms.items() if time <= now):
            registers.alarms = {number: time for number, time in registers.alarms.items() if time > now}
            registers.values[self._map.timer_intr] = self._stored(self._map.timer_intr, registers) | fired
            registers.nvic.pending |= (self._raised(registers) & fired) << FIRST_IRQ

    def _stored(self, address: int, registers: Registers) -> int:
        return registers.values.get(address, self._map.reset_bits if address == self._map.resets else 0)

    def _timebase(self, registers: Registers) -> Timebase:
        return registers.timebase or Timebase(0, 0, self._map.mhz)

    def _follow_pll(self, registers: Registers, now: int) -> None:
        """The timer counts microseconds, so its rate in cycles follows the system clock."""
        status, _, feedback, dividers = (self._stored(self._map.system_pll + 4 * n, registers) for n in range(4))
        divisor = (status & 63) * (dividers >> 16 & 7) * (dividers >> 12 & 7)  # REFDIV, POSTDIV1 and POSTDIV2
        if feedback and divisor:
            registers.timebase = Timebase(now, self._timebase(registers).at(now), _CRYSTAL_MHZ * feedback / divisor)

    def _raised(self, registers: Registers) -> int:
        """Return a bit for each alarm that asks for its interrupt."""
        raw, enabled, forced = (self._stored(self._map.timer_intr + 4 * n, registers) for n in range(3))
        return (raw & enabled | forced) & (1 << len(_ALARMS)) - 1

    def _read_timer(self, address: int, registers: Registers, now: int) -> int:
        offset = address - self._map.timer
        if offset in _TIME_LOW:
            return self._timebase(registers).at(now) & 0xFFFF_FFFF
        if offset in _TIME_HIGH:
            return self._timebase(registers).at(now) >> 32 & 0xFFFF_FFFF
        self.settle(registers, now)
        if offset == _ARMED:
            return sum(1 << number for number in registers.alarms)
        return self._raised(registers) if address == self._map.timer_intr + _INTS else self._stored(address, registers)

    def _write_timer(self, address: int, value: int, registers: Registers, now: int) -> None:
        offset = address - self._map.timer
        self.settle(registers, now)
        raised_before = self._raised(registers)
        if offset == _ARMED:
            registers.alarms = {number: time for number, time in registers.alarms.items() if not value >> number & 1}
        elif address == self._map.timer_intr:
            registers.values[address] = self._stored(address, registers) & ~value
        else:
            registers.values[address] = value
        if offset in _ALARMS:  # it goes off when the time's low half next equals the value
            timebase = self._timebase(registers)
            microseconds = timebase.at(now) + (value - timebase.at(now)) % 2**32
            registers.alarms = {**registers.alarms, _ALARMS.index(offset): timebase.when(microseconds)}
        registers.nvic.pending |= (self._raised(registers) & ~raised_before) << FIRST_IRQ
