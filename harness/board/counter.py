"""A board's cycle counter: the proof that it runs at the core's clock, and true counts from its ticks.

A *tick* is one step of the counter that the port gives the agent. It is a cycle on a chip, and a fixed share of an
instruction in QEMU. The proof times the agent's loop `mcu_agent_spin`, whose length is known.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from harness.board import dwt
from harness.board.session import Crashed, Session
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.boards import BoardFolder
from harness.isa import avr
from harness.isa.cores import core_named

PASS_CYCLES = 32  # instructions in one pass of the agent's loop, and the least cycles; on AVR, its exact cycles

_MASKED = 1 << 31  # in the loop's argument
_DOUBTFUL = 1 << 31  # in a count: the port says that it may have lost an overflow, or the difference is negative
_FEW_PASSES = 100
_MANY_PASSES = 600  # still few enough for an AVR to count with its interrupts masked
_FASTEST_HZ = 1e9  # of any microcontroller

# Bounds on the ticks for each instruction of the loop. Each addition there needs the last, so most cores take a cycle.
_LEAST_RATE = 0.94
LEAST_RATE_OF_DUAL_ISSUE = 0.47
_MOST_RATE_PER_FETCH = 1.85  # for each cycle that a read of the flash takes
_MOST_RATE_OF_UNKNOWN_FLASH = 8
_DWT_TOLERANCE = 0.05  # the share by which the counter and DWT may differ


class _PassTime(NamedTuple):
    """What one pass of the agent's loop takes."""

    ticks: float
    dwt_cycles: float | None  # None if DWT was not asked, or stands still


class Counter:
    """A board's counter. Making one refuses a counter that stands still, runs at the wrong rate or has too few bits.

    `advice` says how to mend it. `is_dwt` says that it is known to be DWT's, so that this can be no witness.
    """

    def __init__(self, session: Session, folder: BoardFolder | None, advice: str, is_dwt: bool = False) -> None:
        self._session = session
        self._folder = folder
        self._advice = advice
        self._is_dwt = is_dwt
        self._name = session.port.name
        self._is_proved_32_bits = False
        try:
            empty = session.call(session.agent.yardstick, rows=8)
            self._check_moves(empty.ticks)
            self.check_rate()
            self._check_width(17)
        except Crashed as crashed:
            raise HarnessError(f"{self._name} failed while its counter was tried: {crashed}") from None
        self.stack_pointer = empty.returned  # as a called function finds it
        self._overhead = int(self._units(empty.ticks).min()) - self._yardstick_units()

    @property
    def ticks_per_unit(self) -> float:
        """The ticks of a cycle, or of an instruction where those are counted."""
        return self._session.port.ticks_per_instruction or 1

    def counts(self, ticks: Array) -> Array:
        """Return the cycles or instructions of each call, from the function's first instruction through its return."""
        if ticks.max() >= _DOUBTFUL:
            raise self._lost_overflow()
        counts = self._units(ticks) - self._overhead
        if counts.min() <= 0:
            raise HarnessError(f"the counter of {self._name} has stopped or is unsteady; {self._advice}")
        return counts

    def spin(self, cycles: float, masked: bool = False) -> int:
        """Run the agent's loop for at least so long, and return the ticks that it took. This overwrites the job."""
        passes = max(int(cycles) // PASS_CYCLES, 1)
        argument = passes | _MASKED if masked else passes
        return int(self._session.call(self._session.agent.spin, argument, cycles=2 * cycles).ticks[0])

    def check_rate(self) -> None:
        """Refuse a counter that does not rise by one each cycle. This overwrites the job."""
        port = self._session.port
        self._pass_ticks, dwt_cycles = self._time_a_pass()
        if dwt_cycles and abs(self._pass_ticks / dwt_cycles - 1) > _DWT_TOLERANCE:
            raise self._wrong_rate(f"in which the core's DWT counted {dwt_cycles:.1f}")
        least, most = self._plausible_rates(is_confirmed=self._is_dwt or dwt_cycles is not None)
        rate = self._pass_ticks / PASS_CYCLES / self.ticks_per_unit
        if least <= rate <= most:
            return
        qemu = self._folder and self._folder.qemu
        if qemu and not port.ticks_per_instruction and abs(rate / qemu.ticks_per_instruction - 1) < 0.001:
            port.count_instructions(qemu.ticks_per_instruction)  # someone has put QEMU behind this port
            return
        raise self._wrong_rate(f"of {least * PASS_CYCLES:.0f} to {most * PASS_CYCLES:.0f} cycles")

    def check_silence(self, seconds: float, ticks_counted: int) -> None:
        """Refuse counts if the board was busy for so long that the counter could have gone round unseen.

        `ticks_counted` are those that account for the seconds. This may overwrite the job.
        """
        session = self._session
        ticks_per_second = (self._folder.clock_hz if self._folder else _FASTEST_HZ) * self.ticks_per_unit
        if seconds * ticks_per_second >= 1 << 24 and not self._is_proved_32_bits:
            self.prove_32_bits()
        if seconds * max(ticks_per_second, _FASTEST_HZ) >= 1 << 32 and seconds > 4:
            measured_per_second = self.spin(session.clock_hz / 2) / session.last_seconds
            if seconds * measured_per_second - ticks_counted > 0.75 * 2**32:
                raise HarnessError(
                    f"a call on {self._name} took {seconds:.0f} s, in which its 32-bit counter may have overflowed; "
                    "measure the work in shorter calls"
                )

    def prove_32_bits(self) -> None:
        """Refuse a counter of 24 bits, like SysTick. That takes a second at 16 MHz, so connecting leaves it out."""
        self._check_width(24)
        self._is_proved_32_bits = True

    def _check_moves(self, empty_call_ticks: Array) -> None:
        if _is_marked_doubtful(empty_call_ticks.max()):
            raise self._lost_overflow()
        if not 0 < empty_call_ticks.min() < 1 << 24:
            raise HarnessError(
                f"the cycle counter of {self._name} does not move, or counts down: it read {empty_call_ticks[0]:,} "
                f"for an empty call; {self._advice}"
            )

    def _time_a_pass(self) -> _PassTime:
        """Time two lengths of the loop, whose difference leaves out what a call costs.

        Each runs several times and the least counts, since an interrupt or a cold cache may lengthen any one.
        """
        session = self._session
        asks_dwt = not (self._is_dwt or session.port.ticks_per_instruction) and dwt.may_have_dwt(session.image)
        rows = 4 if asks_dwt else 2
        register = dwt.CYCCNT if asks_dwt else None
        with dwt.dwt_running(session) if asks_dwt else contextlib.nullcontext():
            few, many = (
                session.call(session.agent.spin, passes | _MASKED, rows, 2 * rows * passes * PASS_CYCLES, register)
                for passes in (_FEW_PASSES, _MANY_PASSES)
            )
        if _is_marked_doubtful(many.ticks.max()):
            raise self._lost_overflow()
        passes = _MANY_PASSES - _FEW_PASSES
        ticks = int(many.ticks.min() - few.ticks.min()) / passes
        if not many.register_rises.any():
            return _PassTime(ticks, None)
        return _PassTime(ticks, int(many.register_rises.min() - few.register_rises.min()) / passes)

    def _plausible_rates(self, is_confirmed: bool) -> tuple[float, float]:
        """Return the least and the most ticks for each instruction of the loop. `is_confirmed` means by DWT."""
        image = self._session.image
        if image.traits.has_fixed_timing or self._session.port.ticks_per_instruction:
            return 0.99, 1.01
        cpu = image.architecture.cpu()
        may_issue_two = image.traits.may_issue_two if cpu is None else core_named(cpu).issues_two
        # The loop alone cannot tell a core that runs two instructions in a cycle from a timer at half the clock.
        least = LEAST_RATE_OF_DUAL_ISSUE if may_issue_two and is_confirmed else _LEAST_RATE
        if self._folder is None:  # slow flash stretches the loop, and only a board's folder tells how slow it is
            return least, _MOST_RATE_OF_UNKNOWN_FLASH
        return least, _MOST_RATE_PER_FETCH * (1 + self._folder.wait_states)

    def _check_width(self, bits: int) -> None:
        """Time a loop that lasts for just over 2^bits ticks."""
        passes = int(1.05 * 2**bits / self._pass_ticks) + 1
        for masked in (False, True) if bits < 20 else (False,):  # masked for a second, a watchdog might bite
            ticks = self.spin(passes * PASS_CYCLES, masked)
            if masked and _is_marked_doubtful(ticks):
                return  # the port knows when it cannot count, and says so
            if not 0.97 * passes * self._pass_ticks <= ticks < _DOUBTFUL:
                when = "while interrupts are masked" if masked else f"as one of fewer than {bits} bits does"
                raise HarnessError(
                    f"the counter of {self._name} loses overflows {when}: it counted {ticks:,} for a loop of "
                    f"{passes * self._pass_ticks:,.0f}. It must wrap only at 2^32; {self._advice}"
                )

    def _yardstick_units(self) -> int:
        """Return what the yardstick itself takes, which is a move and a return."""
        image = self._session.image
        if self._session.port.ticks_per_instruction:
            return 2
        if image.architecture.cpu() == "cortex-m0":  # whose return takes a cycle more than that of the M0+
            return 4
        return image.traits.empty_function_cycles

    def _units(self, ticks: Array) -> Array:
        return np.rint(ticks / self.ticks_per_unit).astype(np.int64)

    def _wrong_rate(self, expected: str) -> HarnessError:
        counted = self._pass_ticks / self.ticks_per_unit
        return HarnessError(
            f"the counter of {self._name} runs at the wrong rate: it counted {counted:.1f} "
            f"for a loop {expected}. It must rise by one each core cycle, so use DWT or a timer with no prescaler, "
            f"on a bus at the core's clock; {self._advice}"
        )

    def _lost_overflow(self) -> HarnessError:
        cause = "a call took 2^31 ticks or more, or the counter has fewer than 32 bits"
        if self._session.image.traits is avr.TRAITS:
            cause = (
                "interrupts were masked for 32,768 cycles or more, or the firmware has set Timer1 to another rate or "
                "mode. Mask them for less, and leave Timer1 to the port"
            )
        return HarnessError(f"the counter of {self._name} may have lost an overflow, so there is no count: {cause}")


class NoCounter(Counter):
    """Stands for the counter of a core behind a probe that has none. Such a target refuses to give counts."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.stack_pointer = session.call(session.agent.yardstick).returned

    def counts(self, ticks: Array) -> Array:
        return np.zeros(len(ticks), np.int64)

    def check_rate(self) -> None:
        pass

    def check_silence(self, seconds: float, ticks_counted: int) -> None:
        pass

    def prove_32_bits(self) -> None:
        pass


def _is_marked_doubtful(ticks: int) -> bool:
    """Whether the port has added its mark to a short count. A small negative difference has the next bit set too."""
    return bool(ticks >> 30 == _DOUBTFUL >> 30)
