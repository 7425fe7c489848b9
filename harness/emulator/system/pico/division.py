"""Python's part in the RP2040's divider, which is otherwise the compiled code of `unicorn/divider.py`."""

from harness.emulator.cpu import Cpu
from harness.emulator.machine import Step, Stopped
from harness.emulator.unicorn import divider
from harness.native import address_of

REGISTERS = range(divider.FIRST, divider.CSR + 4)


class DivisionTimings:
    """Tells the divider where in its block each instruction lies, and raises the fault of an early read."""

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._timings = (divider.AccessTiming * divider.TIMINGS)()
        cpu.devices.divider.timings = address_of(self._timings)

    def serve(self) -> None:
        """Answer the compiled hook. It asks if it lacks the running instruction's timing, or else for a fault."""
        cpu = self._cpu
        step = Step.from_address(cpu.position.running)
        timing = self._timings[divider.timing_slot(cpu.position.running)]
        if timing.step == cpu.position.running:
            early = cpu.devices.divider.ready_at - (cpu.meter.cycles - timing.cycles_left)
            raise Stopped(
                f"it reads the divider's result after {divider.DIVISION_CYCLES - early} of the "
                f"{divider.DIVISION_CYCLES} cycles that a division takes, when a chip gives garbage; "
                "wait for them, or for READY in DIV_CSR",
                step.address,
            )
        timing.step = cpu.position.running
        timing.cycles_left = cpu.code.cycles_from(step.address)
        timing.cycles = timing.cycles_left - cpu.code.cycles_from(step.address + step.size)
