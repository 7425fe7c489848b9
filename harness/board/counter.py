"""A board's cycle counter: the proof that it runs at the core's clock, and true counts from its ticks."""

import numpy as np

from harness.board.session import Crashed, Session
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.isa import avr

PASS_CYCLES = 32  # instructions in one pass of the agent's loop, and the least cycles; on AVR, its exact cycles

_MASKED = 1 << 31  # in the loop's argument
_DOUBTFUL = 1 << 31  # in a count: the port says that it may have lost an overflow, or the difference is negative
_SHORT_PASSES = 100, 600  # few enough for an AVR to count with its interrupts masked
_SINGLE_ISSUE = ("cortex-m0", "cortex-m0plus", "cortex-m23", "cortex-m3", "cortex-m4", "cortex-m33")
_FASTEST_HZ = 1e9  # of any microcontroller


class Counter:
    """Making one refuses a counter that stands still, runs at the wrong rate or has too few bits."""

    def __init__(self, session: Session, image: Image, platform: Platform, advice: str) -> None:
        self._advice = advice
        self._session = session
        self._image = image
        self._folder = platform.folder
        self._name = session.port.name
        self._has_32_bits = False  # proved
        try:
            ticks, self.stack_pointer = session.call(session.agent.yardstick, rows=8)
            if ticks.max() >> 30 == 2:
                raise self._doubt()
            if not 0 < ticks.min() < 1 << 24:
                raise HarnessError(
                    f"the cycle counter of {self._name} does not move, or counts down: it read {ticks[0]:,} "
                    f"for an empty call; {self._advice}"
                )
            self.check_rate()
            self._check_width(17)
        except Crashed as crashed:
            cause = crashed.cause or "it faulted or was reset"
            raise HarnessError(f"{self._name} failed while its counter was tried: {cause}") from None
        known = 4 if image.architecture.family() == "cortex-m0" else image.traits.empty_function_cycles
        self._overhead = int(self._units(ticks).min()) - (2 if session.port.ticks_per_instruction else known)

    @property
    def ticks_per_unit(self) -> float:
        """Per cycle, or per instruction where those are counted."""
        return self._session.port.ticks_per_instruction or 1

    def counts(self, ticks: Array) -> Array:
        """Cycles or instructions from a function's first instruction through its return."""
        if ticks.max() >= _DOUBTFUL:
            raise self._doubt()
        counts = self._units(ticks) - self._overhead
        if counts.min() <= 0:
            raise HarnessError(f"the counter of {self._name} has stopped or is unsteady; {self._advice}")
        return counts

    def spin(self, cycles: float, masked: bool = False) -> int:
        """Run the agent's loop for at least so long, and give the ticks that it took. This overwrites the job."""
        passes = max(int(cycles) // PASS_CYCLES, 1)
        return int(self._session.call(self._session.agent.spin, passes | _MASKED * masked, cycles=2 * cycles)[0][0])

    def check_rate(self) -> None:
        """Time two lengths of the loop, whose difference leaves out what a call costs."""
        port = self._session.port
        few, many = (
            self._session.call(self._session.agent.spin, passes | _MASKED, rows=2, cycles=4 * passes * PASS_CYCLES)[0]
            for passes in _SHORT_PASSES
        )
        if many.max() >> 30 == 2:
            raise self._doubt()
        self._per_pass = (int(many.min()) - int(few.min())) / (_SHORT_PASSES[1] - _SHORT_PASSES[0])
        low, high = self._plausible_rates()
        rate = self._per_pass / PASS_CYCLES / self.ticks_per_unit
        if low <= rate <= high:
            return
        qemu = self._folder and self._folder.qemu
        if qemu and not port.ticks_per_instruction and abs(rate / qemu.ticks_per_instruction - 1) < 0.001:
            port.count_instructions(qemu.ticks_per_instruction)  # someone has put QEMU behind this port
            return
        raise HarnessError(
            f"the counter of {self._name} runs at the wrong rate: it counted {rate * PASS_CYCLES:.1f} for a loop of "
            f"{low * PASS_CYCLES:.0f} to {high * PASS_CYCLES:.0f} cycles. It must rise by one each core cycle, so use "
            f"DWT or a timer with no prescaler, on a bus at the core's clock; {self._advice}"
        )

    def check_silence(self, seconds: float, counted: int) -> None:
        """Refuse counts if the board was busy for so long that the counter could have gone round unseen.

        `counted` is the ticks that account for those seconds. This may overwrite the job.
        """
        session = self._session
        fastest = (self._folder.clock_hz if self._folder else _FASTEST_HZ) * self.ticks_per_unit
        if seconds * fastest >= 1 << 24 and not self._has_32_bits:
            self.prove_32_bits()
        if seconds * max(fastest, _FASTEST_HZ) >= 1 << 32 and seconds > 4:
            ticks = self.spin(session.clock_hz / 2)
            if seconds * ticks / session.last_seconds - counted > 3 << 30:
                raise HarnessError(
                    f"a call on {self._name} took {seconds:.0f} s, in which its 32-bit counter may have overflowed; "
                    "measure the work in shorter calls"
                )

    def prove_32_bits(self) -> None:
        """SysTick has 24. This takes a second at 16 MHz, so it waits until a count could be that large."""
        self._check_width(24)
        self._has_32_bits = True

    def _check_width(self, bits: int) -> None:
        passes = int(1.05 * 2**bits / self._per_pass) + 1
        for masked in (False, True) if bits < 20 else (False,):  # masked for a second, a watchdog might bite
            ticks = self.spin(passes * PASS_CYCLES, masked)
            if masked and ticks >> 30 == 2:
                return  # the port knows when it cannot count, and says so
            if not 0.97 * passes * self._per_pass <= ticks < _DOUBTFUL:
                when = "while interrupts are masked" if masked else f"as one of fewer than {bits} bits does"
                raise HarnessError(
                    f"the counter of {self._name} loses overflows {when}: it counted {ticks:,} for a loop of "
                    f"{passes * self._per_pass:,.0f}. It must wrap only at 2^32; {self._advice}"
                )

    def _plausible_rates(self) -> tuple[float, float]:
        """Ticks per instruction of the loop. Each addition needs the last, so most cores take a cycle for each."""
        image = self._image
        if image.traits.has_fixed_timing or self._session.port.ticks_per_instruction:
            return 0.99, 1.01
        low = 0.94 if not image.traits.may_issue_two or image.architecture.family() in _SINGLE_ISSUE else 0.47
        # Slow flash stretches the loop, and only a board's folder tells how slow it is.
        return low, 1.85 * (1 + self._folder.wait_states) if self._folder else 8

    def _units(self, ticks: Array) -> Array:
        return np.rint(ticks / self.ticks_per_unit).astype(np.int64)

    def _doubt(self) -> HarnessError:
        cause = "a call took 2^31 ticks or more, or the counter has fewer than 32 bits"
        if self._image.traits is avr.TRAITS:
            cause = (
                "interrupts were masked for 32,768 cycles or more, or the firmware has set Timer1 to another rate or "
                "mode. Mask them for less, and leave Timer1 to the port"
            )
        return HarnessError(f"the counter of {self._name} may have lost an overflow, so there is no count: {cause}")


class NoCounter(Counter):
    """For a core behind a probe whose counter is absent or stands still. Such a target refuses to give counts."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.stack_pointer = session.call(session.agent.yardstick)[1]

    def counts(self, ticks: Array) -> Array:
        return np.zeros(len(ticks), np.int64)

    def check_rate(self) -> None:
        pass

    def check_silence(self, seconds: float, counted: int) -> None:
        pass

    def prove_32_bits(self) -> None:
        pass
