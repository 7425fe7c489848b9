"""The compiled test of whether a debugger wants the machine to stop before an instruction.

The *clock* of an instruction is the number of instructions that the machine has run before it. A run that is repeated
has the same instruction at each clock, so going backwards is running again up to an earlier one.
"""

import ctypes

import numpy as np

from harness.emulator import registers as r
from harness.emulator.machine import Machine, Step, Stop, halt
from harness.native import NativeRecord, at, compiled

RUNS = 1
READS = 2
WRITES = 4


class HoldPoint(NativeRecord):
    """A breakpoint or a watchpoint."""

    start: int
    end: int  # the address after its last
    stops_on: int  # a sum of RUNS, READS and WRITES


_POINT_BYTES = ctypes.sizeof(HoldPoint)


@compiled
def stops(machine: Machine, step: Step, accessed: int, executes: bool) -> bool:
    """Halt the machine if it is to stop before this step, and return whether it is.

    The step's access to memory starts at `accessed`. One that IT skips, and so never `executes`, meets no point.
    """
    hold = machine.hold
    hold.clock = machine.meter.instructions - step.remaining
    access = WRITES if step.writes else READS
    for number in range(hold.point_count if executes else 0):
        point = at(hold.points + number * _POINT_BYTES, HoldPoint)
        touches = step.nbytes > 0 and accessed < point.end and point.start < accessed + step.nbytes
        if (point.stops_on & RUNS and step.address == point.start) or (touches and point.stops_on & access):
            hold.hit = number
            hold.hit_clock = hold.clock
    if hold.clock < hold.until and (hold.passes or hold.hit_clock != hold.clock):
        return False
    halt(machine, Stop.HELD, step.address, 0)
    return True


@compiled
def stops_driver(machine: Machine) -> bool:
    """Apply `stops` to the machine's next step, while the register file is up to date."""
    step = at(machine.position.step, Step)
    registers = at(machine.registers, np.uint32)
    accessed = step.offset
    if step.nbytes and step.base >= 0:
        accessed += np.int64(registers[step.base])
    if step.nbytes and step.index >= 0:
        accessed += np.int64(registers[step.index]) << step.shift
    executes = not step.it_state or r.holds(step.runs_on, registers[r.APSR])
    return stops(machine, step, accessed & 0xFFFF_FFFF, executes)
