"""Pass the time while the core waits: in WFI, in WFE, or in a branch to itself."""

from harness.emulator.cpu import Cpu
from harness.emulator.machine import Hung
from harness.emulator.system import control, nvic
from harness.emulator.system.peripherals import Peripherals, Permission
from harness.emulator.system.state import End, Sleep

MOST_WAKES = 20_000  # a main thread that wakes more often on its way to some place has hung

_MOST_LOOKS = 300  # so often, start-up wakes for no reason
_WAITS = {
    Sleep.WFI: "`wfi` waits for an interrupt",
    Sleep.WFE: "`wfe` waits for an event",
    Sleep.SPIN: "endless loop (a branch to itself)",
}


class Sleeper:
    """Moves the meter on from one timer's interrupt to the next, until one wakes the core."""

    def __init__(self, cpu: Cpu, peripherals: Peripherals) -> None:
        self.wakes = 0  # in this row
        self.most_wakes = MOST_WAKES
        self._cpu = cpu
        self._peripherals = peripherals

    def wait(self, sleep: Sleep, now: int, until: int | None, to_sleep: bool) -> End | None:
        """Let time pass until the core wakes. If the `Leg` with these `until` and `to_sleep` ends first, return how."""
        meter = self._cpu.meter
        peripherals = self._peripherals
        while not self._is_woken(sleep, now):
            if to_sleep:
                return End.ASLEEP
            due = peripherals.next_interrupt()
            if until is not None and (due is None or until < due):
                meter.cycles += max(until - now, 0)
                return End.TIME
            if until is None and (sleep is Sleep.SPIN or peripherals.access is not Permission.CALL):
                self.wakes += 1  # a run for a set time ends anyway, and a call may sleep for up to max_cycles
            if due is None and self._looks_again(sleep):
                break
            if due is None or self.wakes > self.most_wakes:
                raise self._never_wakes(sleep, is_ticking=due is not None)
            meter.cycles += max(due - now, 0)
            now = max(due, now)
            if meter.cycles > self._cpu.batch.start_cycles + meter.max_cycles:
                raise too_long(self._cpu, peripherals.access)
        return None

    def _looks_again(self, sleep: Sleep) -> bool:
        """A core may wake for no reason. Start-up does, so that a wait that sleeps between reads shows as a poll."""
        return self._peripherals.access is Permission.START_UP and sleep is not Sleep.SPIN and self.wakes < _MOST_LOOKS

    def _is_woken(self, sleep: Sleep, now: int) -> bool:
        registers = self._peripherals.registers
        self._peripherals.settle(now)
        if sleep is Sleep.WFE:
            by_pending = registers.nvic.pending and control.setting(registers, control.SCR) & control.SEVONPEND
            if registers.has_event or by_pending:
                registers.has_event = False
                return True
        return registers.nvic.due(self._cpu.registers, despite_primask=sleep is Sleep.WFI) is not None

    def _never_wakes(self, sleep: Sleep, is_ticking: bool) -> Hung:
        cpu = self._cpu
        controller = self._peripherals.registers.nvic
        site = cpu.position.pc - (0 if sleep is Sleep.SPIN else cpu.isa.wait_bytes)
        if disabled := controller.pending & ~controller.enabled:
            why = f"; {nvic.name_of(disabled.bit_length() - 1)} is pending, but not enabled"
        elif is_ticking:
            why = f", and {self.most_wakes:,} ticks have led nowhere; run_for() passes a longer time"
        elif sleep is Sleep.SPIN:
            why = ""
        else:
            why = ", and none is due; a peripheral's is raised only by interrupt()"
        return Hung(f"hang: {_WAITS[sleep]}{why}", site)


def too_long(cpu: Cpu, access: Permission) -> Hung:
    """Return the fault of a run that has passed max_cycles."""
    what = "no return" if access is Permission.CALL else "it does not get there"
    limit = f"{cpu.meter.max_cycles:,} cycles"
    return Hung(f"hang: {what} within {limit}; if it is not an endless loop, raise max_cycles=", cpu.position.pc)
