"""Stop the main thread inside a basic block, at the instruction on which a tick falls.

A handler that only ever came between blocks would never split a read-modify-write, so a race would stay hidden. The
meter pays for a block as it is entered, and only then knows when each instruction starts. So the Cpu is first stopped
at the block's second instruction, and if the tick is still to come, once more at the right one.
"""

from harness.emulator.cpu import Cpu
from harness.emulator.machine import STEP_BYTES, Step


class TickStop:
    """A breakpoint on one Step, which lasts until the Cpu next stops."""

    def __init__(self, cpu: Cpu) -> None:
        self.time = 0  # of the tick, in cycles since reset
        self.step = 0  # the address of the Step that has the breakpoint, or 0
        self._cpu = cpu
        self._flags = (0, 0)  # that the Step had

    def set_in_next_block(self, time: int) -> bool:
        """Prepare for a tick in the block that is about to be entered. Return False if it cannot be stopped in."""
        cpu = self._cpu
        block = cpu.code.block(cpu.position.pc)
        second = block.record.steps + STEP_BYTES
        if not (block.instructions and _can_stop_at(Step.from_address(second))):
            return False
        self.time = time
        self._set(second)
        return True

    def move_on(self, now: int) -> bool:
        """At the breakpoint, set it again on the first instruction after the tick. Return False if that is this one."""
        cpu = self._cpu
        chosen = address = cpu.position.step
        while now - cpu.code.cycles_from(Step.from_address(address).address) < self.time:
            address += STEP_BYTES
            if not Step.from_address(address).size:
                break
            if _can_stop_at(Step.from_address(address)):  # otherwise, the tick comes a little early
                chosen = address
        if chosen == cpu.position.step:
            return False
        self._set(chosen)
        return True

    def clear(self) -> int:
        """Remove the breakpoint, and return the address of the Step that had it."""
        address = self.step
        step = Step.from_address(address)
        step.halts = False
        step.leaves, step.has_work = self._flags
        self.step = 0
        return address

    def _set(self, address: int) -> None:
        step = Step.from_address(address)
        self.step = address
        self._flags = (step.leaves, step.has_work)
        step.halts = step.leaves = step.has_work = True


def _can_stop_at(step: Step) -> bool:
    """Unicorn cannot stop inside an IT block, and a Step that has a breakpoint of its own is left to that."""
    return bool(step.size) and not step.it_state and not step.halts
