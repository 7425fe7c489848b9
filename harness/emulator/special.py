"""The compiled instructions that read and write Arm's special registers: MRS, MSR, CPS and VMSR.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B5.2, and for the stack limits, Armv8-M's (DDI 0553).
"""

from typing import Any

import numpy as np

from harness.emulator import meter
from harness.emulator import registers as r
from harness.emulator.machine import Machine, Runner, Step, Stop, halt
from harness.isa.instruction import SP
from harness.native import at, compiled

# The values of the field SYSm. Those below MSP are views of xPSR.
MSP = 8
PSP = 9
MSPLIM = 10
PSPLIM = 11
PRIMASK = 16
BASEPRI = 17
BASEPRI_MAX = 18
FAULTMASK = 19
CONTROL = 20
# Two bits of SYSm that choose among those views.
_WITH_IPSR = 1
WITHOUT_APSR = 4

_FPSCR_BITS = 0xF7C0_009F  # those that VMSR can set


@compiled
def run(machine: Machine, step: Step) -> None:
    """Run one of these instructions on the register file."""
    registers = at(machine.registers, np.uint32)
    word = step.word
    privileged = registers[r.IPSR] != 0 or not registers[r.CONTROL] & r.NPRIV
    if step.runner == Runner.READ_SPECIAL:
        registers[word >> 8 & 15] = _read(registers, word & 0xFF, privileged)
    elif step.runner == Runner.WRITE_FPSCR:
        meter.use_fpu(machine, step.address)
        registers[r.FPSCR] = registers[word >> 12 & 15] & _FPSCR_BITS
    elif step.runner == Runner.CHANGE_MASKS and privileged:
        disables = word >> 4 & 1
        if word & 2:  # the I of `cpsid i`
            registers[r.PRIMASK] = disables
        if word & 1:  # the F
            registers[r.FAULTMASK] = disables
    elif step.runner == Runner.WRITE_SPECIAL and (privileged or word & 0xFF < MSP):
        pointer = registers[SP]
        _write(registers, word & 0xFF, np.int64(registers[word >> 16 & 15]), step.writable)  # type: ignore[arg-type]
        if registers[SP] != pointer:
            halt(machine, Stop.NEW_STACK, step.address, 0)
    if machine.wakes_on_unmask and step.runner in (Runner.CHANGE_MASKS, Runner.WRITE_SPECIAL):
        machine.meter.limit = -1


@compiled
def _place(registers: Any, number: int) -> int:
    """Return where the register file keeps the special register with this SYSm."""
    in_use = (number & 1 != 0) == (registers[r.CONTROL] & r.SPSEL != 0)
    if number < MSP:
        return r.APSR
    if number <= PSP:
        return SP if in_use else r.OTHER_SP
    if number <= PSPLIM:
        return r.SP_LIMIT if in_use else r.OTHER_SP_LIMIT
    if number <= BASEPRI_MAX:
        return r.PRIMASK if number == PRIMASK else r.BASEPRI
    return r.FAULTMASK if number == FAULTMASK else r.CONTROL


@compiled
def _read(registers: Any, number: int, privileged: bool) -> Any:
    value = np.int64(registers[_place(registers, number)])
    if number < MSP:
        flags = 0 if number & WITHOUT_APSR else value
        return flags | np.int64(registers[r.IPSR]) if number & _WITH_IPSR else flags
    return value if privileged or number == CONTROL else 0


@compiled
def _write(registers: Any, number: int, value: int, writable: int) -> None:
    place = _place(registers, number)
    old = np.int64(registers[place])
    if number == CONTROL and registers[r.IPSR]:  # a handler always runs on the main stack
        writable &= ~r.SPSEL
    new = old & ~writable | value & writable
    masks_more = new != 0 and (old == 0 or new < old)
    if number != BASEPRI_MAX or masks_more:
        registers[place] = new
    if number == CONTROL and (old ^ new) & r.SPSEL:
        registers[SP], registers[r.OTHER_SP] = registers[r.OTHER_SP], registers[SP]
        registers[r.SP_LIMIT], registers[r.OTHER_SP_LIMIT] = registers[r.OTHER_SP_LIMIT], registers[r.SP_LIMIT]
    if number == CONTROL and not new & r.FPCA:
        registers[r.FPSCR] = registers[r.FPDSCR]
