"""Shorten the delays of start-up: while it does nothing but watch a timer, time passes in growing leaps."""

from collections.abc import Container

from harness.emulator.system.pico.blocks import Blocks
from harness.emulator.system.timers import CYCLE_COUNTER, TIMER_REGISTERS, Timers

_LONGEST_LAP = 200  # cycles from one read of a timer to the next, in a loop that only waits
_LAPS_OF_A_DELAY = 64  # a shorter wait is sat through
_LEAP_SHARE = 16  # a leap is this part of the wait so far, so a delay may last that much longer


class Delays:
    """Follows start-up's reads of timers, to tell when it is in a delay."""

    def __init__(self, own_registers: Container[int], pico: Blocks | None) -> None:
        self._own_registers = own_registers
        self._pico = pico
        self.forget()

    def forget(self) -> None:
        self._began = 0  # the time of the delay's first read
        self._last_read = 0
        self._laps = 0

    def leap(self, address: int, timers: Timers, now: int) -> int:
        """Note a read of a register, and return the cycles that are to pass at once before it."""
        is_own_timer = address in TIMER_REGISTERS and address in self._own_registers and timers.next_interrupt() is None
        if not (is_own_timer or (self._pico and self._pico.is_timer(address))):
            return 0
        if not 0 <= now - self._last_read <= _LONGEST_LAP:
            self._began = now
            self._laps = 0
        leap = (now - self._began) // _LEAP_SHARE if self._laps > _LAPS_OF_A_DELAY else 0
        if is_own_timer and address not in CYCLE_COUNTER:  # the firmware must see each of SysTick's turns
            leap = min(leap, timers.period // 4)
        self._last_read = now + leap
        self._laps += 1
        return leap
