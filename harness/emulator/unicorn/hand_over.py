"""Hand the machine over to Unicorn, and take it back. The registers go in at the start, and come out at the stop."""

import numpy as np
from unicorn.arm_const import UC_ARM_REG_EPSR, UC_ARM_REG_PC, UC_ARM_REG_XPSR, UC_ARM_REG_XPSR_NZCVQG
from unicorn.riscv_const import UC_RISCV_REG_PC

from harness.emulator import registers as r
from harness.emulator.machine import BlockRecord, Machine, Step, Stop, halt
from harness.emulator.unicorn import c_api, instructions
from harness.native import Hook, at, compiled

_SLICE_CYCLES = 200_000  # between the driver's turns
_WORK_PER_START = 50  # starting Unicorn takes as long as this many of its instructions
# If translated code gives up within the first number of instructions, it is quicker to stay in Unicorn for the second.
_TOO_SHORT = 50
_STAY = 500


@compiled
def leave(data: int, pc: int) -> None:
    """Bring the registers back and stop. Inside IT, Unicorn runs a few more instructions, which count for nothing."""
    machine = at(data, Machine)
    reference = machine.reference
    count = reference.core_count + reference.float_count if reference.has_floats else reference.core_count
    c_api.reg_read_batch(reference.uc, reference.ids, reference.homes, count)
    if reference.code_bit:
        at(machine.registers, np.uint32)[r.APSR] = c_api.read(data, UC_ARM_REG_XPSR) & r.APSR_BITS
    machine.position.pc = pc
    reference.left = 1
    c_api.emu_stop(reference.uc)


@compiled
def _enter(data: int, first: Step) -> None:
    """Give Unicorn the core registers, the flags, and the state of an IT block that it starts in."""
    machine = at(data, Machine)
    reference = machine.reference
    reference.left = reference.has_floats = reference.unfinished = 0
    reference.starting = 1
    c_api.reg_write_batch(reference.uc, reference.ids, reference.homes, reference.core_count)
    if reference.code_bit:
        apsr: int = np.int64(at(machine.registers, np.uint32)[r.APSR])  # type: ignore[assignment]
        c_api.write(data, UC_ARM_REG_XPSR_NZCVQG, apsr)
        c_api.write(data, UC_ARM_REG_EPSR, r.THUMB | (first.it_state & 3) << 25 | (first.it_state & 0xFC) << 8)
        # If IT skips the first instruction, the hook's first call is for the next.
        reference.starting = not first.it_state or r.holds(first.runs_on, apsr)


@compiled
def _stopped_by_itself(data: int, first: Step) -> None:
    """Take the machine back after Unicorn has refused an instruction, or has jumped to where it cannot fetch."""
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    is_thumb = reference.code_bit != 0
    instructions.finish(data)
    pc = c_api.read(data, UC_ARM_REG_PC if is_thumb else UC_RISCV_REG_PC)
    last = first if reference.starting else at(position.running, Step)
    is_at_last = pc == last.address or (pc == last.address + 4 and not is_thumb)  # on RISC-V it may have stepped past
    if reference.starting or (is_at_last and not position.taken):
        halt(machine, Stop.REFUSED, last.address, 0)
    elif is_thumb and not c_api.read(data, UC_ARM_REG_XPSR) & r.THUMB:
        halt(machine, Stop.NO_THUMB, last.address, pc)
    position.step = 0
    leave(data, pc)


@Hook
def run(data: int) -> int:
    """Run Unicorn from the machine's next step, until the driver has something to do."""
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    meter = machine.meter
    first = at(position.step, Step)
    block = at(position.block, BlockRecord)
    if position.step == block.steps:
        block.handovers += 1
    started = meter.instructions
    if reference.left_at and started - reference.left_at < _TOO_SHORT:
        reference.stay_until = started + _STAY
    reference.leave_at = meter.cycles + _SLICE_CYCLES

    _enter(data, first)
    c_api.emu_start(reference.uc, first.address | reference.code_bit, 0, 0, 0)
    if not reference.left:
        _stopped_by_itself(data, first)

    reference.work += meter.instructions - started + _WORK_PER_START
    reference.left_at = meter.instructions
    return 0
