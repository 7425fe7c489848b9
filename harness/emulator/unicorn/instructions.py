"""What the reference engine does around one instruction: guard it, charge its terms, and repair Unicorn's result.

An access is guarded before the instruction runs, so Unicorn needs no memory hook, which would corrupt IT blocks.
"""

import numpy as np
from unicorn.arm_const import UC_ARM_REG_FPSCR, UC_ARM_REG_XPSR, UC_ARM_REG_XPSR_NZCVQG

from harness.emulator import meter, pages
from harness.emulator import registers as r
from harness.emulator.machine import Barred, Machine, Repair, Step, Stop, halt
from harness.emulator.pages import PageKind
from harness.emulator.unicorn import c_api, records
from harness.emulator.unicorn.c_api import read_core
from harness.isa.instruction import ALWAYS
from harness.isa.trace import ACCESS_WORD
from harness.native import at, compiled
from harness.timing import fetch_memo, terms

_TWO_LOWEST_HALVES = 0x8000_8000  # the only operands whose two products overflow in SMLAD

_by_operands = terms.by_operands.external
_read_flash = fetch_memo.read.external
_reach_ram = fetch_memo.reach_ram.external


@compiled
def begin(data: int, step: Step) -> None:
    """Do all that is due before the instruction runs. If it would fault, the machine is halted."""
    machine = at(data, Machine)
    if step.is_float:
        meter.use_fpu(machine, step.address)
        _hand_floats_over(machine)
    if step.nbytes:
        _access(data, step)
    cycles = step.if_executed
    if step.by_operands:
        cycles += _by_operands(step.by_operands, read_core(data, step.first), read_core(data, step.second))
    meter.charge(machine, step.address, cycles)
    meter.count_execution(machine, step)
    if step.divides and at(machine.registers, np.uint32)[r.CCR] & r.DIV_0_TRP and not read_core(data, step.second):
        halt(machine, Stop.DIVIDE_BY_ZERO, step.address, 0)
    if step.branches_on:
        machine.bus.returns += 1
        machine.position.taken = step.branches_on == ALWAYS or r.holds(
            step.branches_on, c_api.read(data, UC_ARM_REG_XPSR)
        )
    machine.reference.unfinished = step.lowers_stack
    if step.repair:
        _prepare_repair(data, step)
    if machine.bus.trace_left:
        records.trace(data, step)


@compiled
def finish(data: int) -> None:
    """Do what is due after the instruction that ran last, if `begin` has marked it as unfinished."""
    machine = at(data, Machine)
    reference = machine.reference
    if not reference.unfinished:
        return
    reference.unfinished = 0
    step = at(machine.position.running, Step)
    if step.lowers_stack:
        meter.note_stack(machine, step.address, read_core(data, machine.batch.sp))
    if step.repair == Repair.FIXED_TO_FLOAT:
        c_api.write(data, UC_ARM_REG_FPSCR, c_api.read(data, UC_ARM_REG_FPSCR) | reference.saved)
    elif step.repair == Repair.SMLAD and reference.saved:
        c_api.write(data, UC_ARM_REG_XPSR_NZCVQG, reference.saved & r.APSR_BITS)


@compiled
def accessed(data: int, step: Step) -> int:
    """Return the lowest address that the instruction is about to reach, or 0 if it reaches no memory."""
    if not step.nbytes:
        return 0
    return read_core(data, step.base) + (read_core(data, step.index) << step.shift) + step.offset & 0xFFFF_FFFF


@compiled
def _hand_floats_over(machine: Machine) -> None:
    """Give Unicorn the FPU's registers at the first float instruction, as most of its runs never need them."""
    reference = machine.reference
    if not reference.has_floats:
        ids = reference.ids + 4 * reference.core_count
        homes = reference.homes + 8 * reference.core_count
        c_api.reg_write_batch(reference.uc, ids, homes, reference.float_count)
        reference.has_floats = 1


@compiled
def _prepare_repair(data: int, step: Step) -> None:
    """Save what `finish` must put back: FPSCR's rounding mode, or the flags without a wrong Q."""
    reference = at(data, Machine).reference
    reference.unfinished = 1
    reference.saved = 0
    if step.repair == Repair.FIXED_TO_FLOAT:
        fpscr = c_api.read(data, UC_ARM_REG_FPSCR)
        reference.saved = fpscr & r.ROUNDING
        c_api.write(data, UC_ARM_REG_FPSCR, fpscr & ~r.ROUNDING)
    elif read_core(data, step.first) == _TWO_LOWEST_HALVES and read_core(data, step.second) == _TWO_LOWEST_HALVES:
        addend = read_core(data, step.word >> 12 & 15)
        if addend >> 31:
            reference.saved = c_api.read(data, UC_ARM_REG_XPSR) | r.THUMB  # that bit keeps it from being zero


@compiled
def _access(data: int, step: Step) -> None:
    machine = at(data, Machine)
    bus = machine.bus
    address = accessed(data, step)
    if step.lowers_stack and step.writes:  # a push past the floor is an overflow, whatever lies there
        meter.note_stack(machine, step.address, min(address + 3 & -4, read_core(data, step.base)))
    traps = at(machine.registers, np.uint32)[r.CCR] & r.UNALIGN_TRP
    if address & (step.trapped_alignment if traps else step.alignment):
        halt(machine, Stop.UNALIGNED, step.address, address)
    pages.guard(machine, step.address, address, step.nbytes, step.writes)
    if bus.bar_count:
        access = Barred.WRITE.value if step.writes else Barred.READ.value
        meter.check_bars(machine, step.address, address, step.nbytes, access)
    if bus.trace_left:
        at(bus.trace, np.uint32)[ACCESS_WORD] = address
    if machine.stop:
        return
    if step.reads_flash | step.reaches_ram | step.unaligned:
        _wait_for_data(machine, step, address)
    if bus.stores_left | bus.uncleared_distance and pages.kind_of(machine, address) == PageKind.RAM:
        if bus.stores_left and step.writes and step.base != machine.batch.sp:
            records.note_store(machine, step, address)
        if bus.uncleared_distance:
            records.note_uncleared(machine, step, address)


@compiled
def _wait_for_data(machine: Machine, step: Step, address: int) -> None:
    """Charge the cycles that depend on the address: for its alignment, and for the wait states of its memory."""
    waits = step.unaligned >> 4 * (address & 3) & 15
    step.was_unaligned |= address & step.trapped_alignment
    kind = pages.kind_of(machine, address)
    if step.reads_flash and kind == PageKind.FLASH:
        waits += _read_flash(machine.meter.wait_states, address, step.nbytes)
    elif step.reaches_ram and kind >= PageKind.RAM:
        waits += _reach_ram(machine.meter.wait_states, address, step.nbytes, step.writes)
    meter.charge(machine, step.address, waits)
    machine.meter.fetch_base -= waits  # fetching stands still meanwhile
