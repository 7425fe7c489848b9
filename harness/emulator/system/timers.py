"""SysTick and the DWT's cycle counter, as functions of the time in core cycles.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B3.3 and C1.8.
"""

from dataclasses import dataclass
from typing import NamedTuple

from harness.emulator.machine import NEVER

_CSR, _RVR, _CVR = range(0xE000_E010, 0xE000_E01C, 4)  # SysTick's control, reload value and current value
_DWT_CTRL = 0xE000_1000
_CYCCNT = 0xE000_1004
_ENABLE = 1  # in CSR, like the next three, and in DWT_CTRL
_TICKINT = 2
_CORE_CLOCK = 4
_COUNTFLAG = 1 << 16
_SLOW_CLOCK = 8  # cycles per count of SysTick's other clock, which is the vendor's choice; this is the STM32's

CYCLE_COUNTER = {_DWT_CTRL, _CYCCNT}
TIMER_REGISTERS = frozenset({_CSR, _RVR, _CVR, *CYCLE_COUNTER})


class Ramp(NamedTuple):
    """What a timer's register shows for a while: `value + direction * ((time - since) // cycles_per_count)`."""

    value: int
    direction: int  # 1 or -1, or 0 for a register that stands still
    cycles_per_count: int
    since: int  # in cycles since reset, like the next
    until: int = NEVER


@dataclass
class Timers:
    """The state of both timers. Neither runs by itself: each is brought up to date when it is looked at."""

    control: int = 0  # SysTick's CSR, without COUNTFLAG
    reload: int = 0
    value: int = 0  # what SysTick showed at the time `since`
    since: int = 0
    wrapped: bool = False  # its COUNTFLAG
    has_fired: bool = False  # SysTick has asked for its interrupt, and the NVIC is still to hear of it
    dwt_control: int = 0
    is_tracing: bool = False  # DEMCR.TRCENA, without which the cycle counter stands still
    count: int = 0  # what the cycle counter showed at the time `counted`
    counted: int = 0

    def read(self, address: int, now: int) -> int:
        self.settle(now)
        self._count(now)
        if address == _CSR:
            flag = _COUNTFLAG if self.wrapped else 0
            self.wrapped = False
            return self.control | flag
        return {_RVR: self.reload, _CVR: self.value, _DWT_CTRL: self.dwt_control, _CYCCNT: self.count}[address]

    def write(self, address: int, value: int, now: int) -> None:
        self.settle(now)
        self._count(now)
        if address == _CSR:
            self.control = value & (_ENABLE | _TICKINT | _CORE_CLOCK)
        elif address == _RVR:
            self.reload = value & 0xFF_FFFF
        elif address == _CVR:
            self.value = 0
            self.wrapped = False
        elif address == _DWT_CTRL:
            self.dwt_control = value
        else:
            self.count = value

    def set_tracing(self, is_tracing: bool, now: int) -> None:
        self._count(now)
        self.is_tracing = is_tracing

    def ramp(self, address: int) -> Ramp | None:
        """Return how a register goes on that has just been read, if it belongs to a timer that runs."""
        if address == _CYCCNT and self._is_counting:
            return Ramp(self.count, 1, 1, self.counted)
        if address not in (_CSR, _CVR) or not (self.control & _ENABLE and self.value):
            return None
        at_zero = self.since + self.value * self._cycles_per_count
        if address == _CSR:
            return Ramp(self.control, 0, 1, self.since, at_zero)
        return Ramp(self.value, -1, self._cycles_per_count, self.since, at_zero)

    def next_interrupt(self) -> int | None:
        """Return the time at which SysTick next asks for its interrupt."""
        if self.control & _ENABLE and self.control & _TICKINT and (self.value or self.reload):
            return self.since + (self.value or self.reload + 1) * self._cycles_per_count
        return None

    @property
    def period(self) -> int:
        """The cycles from one of SysTick's interrupts to the next."""
        return (self.reload + 1) * self._cycles_per_count

    def settle(self, now: int) -> None:
        """Bring SysTick up to a time. It never goes back."""
        if not self.control & _ENABLE:
            self.since = now
            return
        counts = max(now - self.since, 0) // self._cycles_per_count
        counts_to_zero = self.value or self.reload + 1
        if counts >= counts_to_zero and (self.value or self.reload):
            self.wrapped = True
            self.has_fired |= bool(self.control & _TICKINT)
        self.value = self.value - counts if counts <= self.value else (self.value - counts) % (self.reload + 1)
        self.since += counts * self._cycles_per_count

    def _count(self, now: int) -> None:
        if self._is_counting:
            self.count = (self.count + now - self.counted) % 2**32
        self.counted = now

    @property
    def _is_counting(self) -> bool:
        return self.is_tracing and bool(self.dwt_control & _ENABLE)

    @property
    def _cycles_per_count(self) -> int:
        return 1 if self.control & _CORE_CLOCK else _SLOW_CLOCK
