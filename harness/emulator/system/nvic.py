"""Cortex-M's interrupt controller: which exceptions are enabled, pending and active, and which one comes next.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B1.5.4, B3.2 and B3.4.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.calling.values import Array
from harness.emulator import registers as r
from harness.isa.cores import Core

# The numbers of exceptions.
NMI = 2
SVCALL = 11
PENDSV = 14
SYSTICK = 15
FIRST_IRQ = 16
EXCEPTIONS = 512  # the architecture's limit
THREAD_PRIORITY = 256  # a lower number is more urgent

_NAMES = {NMI: "NMI", SVCALL: "SVCall", PENDSV: "PendSV", SYSTICK: "SysTick"}
_NMI_PRIORITY = -2
_FAULTMASK_PRIORITY = -1

# Five banks have a bit for each interrupt: to enable, to disable, to pend, to unpend, and to show that it is active.
_BANK_BYTES = 0x80
_ISER, _ICER, _ISPR, _ICPR, _IABR = range(0xE000_E100, 0xE000_E380, _BANK_BYTES)
_IPR = range(0xE000_E400, 0xE000_E5F0)  # a byte for the priority of each interrupt
_SHPR = range(0xE000_ED18, 0xE000_ED24)  # the same for the core's own exceptions
_FIRST_IN_SHPR = 4
_ICSR = 0xE000_ED04
_SETS = {1 << 31: NMI, 1 << 28: PENDSV, 1 << 26: SYSTICK}  # the bits of ICSR that pend an exception
_CLEARS = {1 << 27: PENDSV, 1 << 25: SYSTICK}
_STIR = 0xE000_EF00  # pends the interrupt whose number is written
AIRCR = 0xE000_ED0C
_KEY = 0x05FA  # a write to AIRCR is ignored without it
_KEY_AS_READ = 0xFA05
_SYSRESETREQ = 4
_STM32_FLASH = (0x08, 0x0C)  # the highest byte of its addresses

REGISTERS = frozenset({*range(_ISER, _IABR + 0x40, 4), *_IPR[::4], *_SHPR[::4], _ICSR, AIRCR, _STIR})


def name_of(number: int) -> str:
    return _NAMES.get(number) or f"IRQ {number - FIRST_IRQ}"


def priority_bits(core: Core, vector_table: int | None, is_pico: bool) -> int:
    """Return how many bits of a priority the chip has. If unknown, eight keep every order that the firmware sets."""
    if core.is_baseline:
        return 2
    return 4 if is_pico or (vector_table or 0) >> 24 in _STM32_FLASH else 8


def asks_for_reset(address: int, value: int) -> bool:
    return address == AIRCR and value >> 16 == _KEY and bool(value & _SYSRESETREQ)


@dataclass
class Nvic:
    """The interrupt controller's state. Each set of exceptions is an integer with a bit for each one's number."""

    implemented: int = 0xFF  # the bits of a priority that the chip has
    enabled: int = (1 << FIRST_IRQ) - 1
    pending: int = 0
    active: int = 0
    priorities: bytes = bytes(EXCEPTIONS)
    prigroup: int = 0  # the bits of a priority up to this one order exceptions, but let none preempt another

    def most_urgent(self) -> int | None:
        """Return the most urgent of the exceptions that are pending and enabled."""
        return min(_numbers(self.pending & self.enabled), key=self._priority, default=None)

    def preempts(self, number: int, registers: Array, despite_primask: bool = False) -> bool:
        """Return whether an exception is urgent enough to interrupt the code that is running."""
        running = min((self._group(self._priority(each)) for each in _numbers(self.active)), default=THREAD_PRIORITY)
        if base := int(registers[r.BASEPRI]) & self.implemented:
            running = min(running, self._group(base))
        if registers[r.PRIMASK] and not despite_primask:
            running = min(running, 0)
        if registers[r.FAULTMASK]:
            running = min(running, _FAULTMASK_PRIORITY)
        return self._group(self._priority(number)) < running

    def due(self, registers: Array, despite_primask: bool = False) -> int | None:
        """Return the exception that the core takes now, if any. WFI ends for one even `despite_primask`."""
        if not self.pending & self.enabled:
            return None
        number = self.most_urgent()
        return number if number is not None and self.preempts(number, registers, despite_primask) else None

    def read(self, address: int, current: int) -> int:
        """Return the word of one of REGISTERS. `current` is the number of the exception whose handler is running."""
        if address < _IPR.start:
            bank = address & -_BANK_BYTES
            shown = {_ISER: self.enabled, _ICER: self.enabled, _ISPR: self.pending, _ICPR: self.pending}
            return shown.get(bank, self.active) >> FIRST_IRQ + 8 * (address - bank) & 0xFFFF_FFFF
        if address == _ICSR:
            flags = sum(bit for bit, number in _SETS.items() if self.pending >> number & 1)
            has_pending_irq = bool(self.pending >> FIRST_IRQ)
            is_alone = self.active.bit_count() <= 1
            return flags | has_pending_irq << 22 | (self.most_urgent() or 0) << 12 | is_alone << 11 | current
        if address == AIRCR:
            return _KEY_AS_READ << 16 | self.prigroup << 8
        if address == _STIR:
            return 0
        return int.from_bytes(self.priorities[_first_exception(address) :][:4], "little")

    def write(self, address: int, value: int, mask: int) -> None:
        """Write the bits of `mask` in one of REGISTERS. The other bits of `value` are zero."""
        if address < _IPR.start:
            bank = address & -_BANK_BYTES
            bits = value << FIRST_IRQ + 8 * (address - bank) & (1 << EXCEPTIONS) - 1
            if bank <= _ICER:
                self.enabled = self.enabled | bits if bank == _ISER else self.enabled & ~bits
            elif bank <= _ICPR:
                self.pending = self.pending | bits if bank == _ISPR else self.pending & ~bits
        elif address == _ICSR:
            self.pending |= sum(1 << number for bit, number in _SETS.items() if value & bit)
            self.pending &= ~sum(1 << number for bit, number in _CLEARS.items() if value & bit)
        elif address == AIRCR:
            if value >> 16 == _KEY:
                self.prigroup = value >> 8 & 7
        elif address == _STIR:
            self.pending |= 1 << FIRST_IRQ + (value & 0x1FF) & (1 << EXCEPTIONS) - 1
        else:
            word = self.read(address, 0) & ~mask | value & self.implemented * 0x0101_0101
            first = _first_exception(address)
            self.priorities = self.priorities[:first] + word.to_bytes(4, "little") + self.priorities[first + 4 :]

    def _priority(self, number: int) -> int:
        return _NMI_PRIORITY if number == NMI else self.priorities[number]

    def _group(self, priority: int) -> int:
        """Return the part of a priority that decides on preemption."""
        return priority if priority < 0 else priority & -(2 << self.prigroup)


def _first_exception(address: int) -> int:
    """Return the exception whose priority is the byte at an address."""
    return FIRST_IRQ + address - _IPR.start if address in _IPR else _FIRST_IN_SHPR + address - _SHPR.start


def _numbers(bits: int) -> Iterator[int]:
    """Yield the numbers of the exceptions in a set, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
