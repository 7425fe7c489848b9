"""The compiled side of the reference engine: the hand-over to Unicorn and back, and the hook on every instruction.

The hook guards an access before the instruction runs, so Unicorn needs no memory hook, which would corrupt IT blocks.
"""

import ctypes
from typing import Any

import numpy as np
from unicorn import UC_MEM_FETCH, UC_PROT_EXEC, UC_PROT_READ, UC_PROT_WRITE
from unicorn.arm_const import (
    UC_ARM_REG_EPSR,
    UC_ARM_REG_FPSCR,
    UC_ARM_REG_PC,
    UC_ARM_REG_S0,
    UC_ARM_REG_XPSR,
    UC_ARM_REG_XPSR_NZCVQG,
)
from unicorn.riscv_const import UC_RISCV_REG_PC
from unicorn.unicorn_py3.unicorn import uclib

from harness.emulator import hold, meter, pages
from harness.emulator import registers as r
from harness.emulator.bit_operations import BitOperation, compute_compiled, listed_register
from harness.emulator.machine import STEP_BYTES, Barred, BlockRecord, Machine, ReferenceState, Repair, Step, Stop, halt
from harness.emulator.pages import PageKind
from harness.isa.instruction import ALWAYS, S0
from harness.isa.trace import ACCESS_WORD, ENTRY_WORDS, STARTS_ROW
from harness.native import Hook, at, compiled, copy, external, hook
from harness.timing import fetch_memo, terms

DEVICES = 0xF000_0000  # Unicorn sees every page of peripherals here
THUMB = 1 << 24  # in EPSR

_FIRST_ARGUMENT = 10  # RISC-V's a0
_APSR_BITS = 0xF80F_0000
_WORD = Machine.reference.offset + ReferenceState.word.offset  # type: ignore[attr-defined]
_SLICE_CYCLES = 200_000  # between the driver's turns
_WORK_PER_START = 50  # starting Unicorn takes as long as this many of its instructions
# If translated code gave up after so few instructions, it is quicker to stay in Unicorn for the next so many.
_TOO_SHORT, _STAY = 50, 500


def _unicorn(name: str, count: int) -> Any:
    address = ctypes.cast(getattr(uclib, name), ctypes.c_void_p).value
    return external(name, address, f"int32({', '.join(['int64'] * count)})")


_emu_start = _unicorn("uc_emu_start", 5)
_emu_stop = _unicorn("uc_emu_stop", 1)
_reg_read = _unicorn("uc_reg_read", 3)
_reg_write = _unicorn("uc_reg_write", 3)
_mem_read = _unicorn("uc_mem_read", 4)
_mem_write = _unicorn("uc_mem_write", 4)
_read_batch = _unicorn("uc_reg_read_batch", 4)
_write_batch = _unicorn("uc_reg_write_batch", 4)
_by_operands = terms.by_operands.external
_read_flash = fetch_memo.read.external
_reach_ram = fetch_memo.reach_ram.external


@compiled
def _get(data: int, register_id: int) -> int:
    _reg_read(at(data, Machine).reference.uc, register_id, data + _WORD)
    return np.int64(at(data + _WORD, np.uint32)[0])  # type: ignore[return-value]


@compiled
def _set(data: int, register_id: int, value: int) -> None:
    reference = at(data, Machine).reference
    reference.word = value
    _reg_write(reference.uc, register_id, data + _WORD)


@compiled
def _core(data: int, number: int) -> int:
    return _get(data, at(at(data, Machine).reference.ids, np.int32)[number]) if number >= 0 else 0


@compiled
def _leave(data: int, pc: int) -> None:
    """Bring the registers back and stop. Inside IT, Unicorn runs a few more instructions, which count for nothing."""
    machine = at(data, Machine)
    reference = machine.reference
    count = reference.core_count + reference.float_count * reference.has_floats
    _read_batch(reference.uc, reference.ids, reference.homes, count)
    if reference.code_bit:
        at(machine.registers, np.uint32)[r.APSR] = _get(data, UC_ARM_REG_XPSR) & _APSR_BITS
    machine.position.pc = pc
    reference.left = 1
    _emu_stop(reference.uc)


@compiled
def _finish_instruction(data: int) -> None:
    machine = at(data, Machine)
    reference = machine.reference
    step = at(machine.position.running, Step)
    reference.unfinished = 0
    if step.lowers_stack:
        meter.note_stack(machine, step.address, _core(data, machine.batch.sp))
    if step.repair == Repair.FIXED_TO_FLOAT:
        _set(data, UC_ARM_REG_FPSCR, _get(data, UC_ARM_REG_FPSCR) | reference.saved)
    elif step.repair == Repair.SMLAD and reference.saved:
        _set(data, UC_ARM_REG_XPSR_NZCVQG, reference.saved & _APSR_BITS)


@compiled
def _prepare_repair(data: int, step: Step) -> None:
    reference = at(data, Machine).reference
    reference.unfinished = 1
    if step.repair == Repair.FIXED_TO_FLOAT:
        fpscr = _get(data, UC_ARM_REG_FPSCR)
        reference.saved = fpscr & r.ROUNDING
        _set(data, UC_ARM_REG_FPSCR, fpscr & ~r.ROUNDING)
    else:
        overflows = _core(data, step.first) == 0x8000_8000 and _core(data, step.second) == 0x8000_8000
        comes_back = overflows and _core(data, step.word >> 12 & 15) >> 31
        reference.saved = _get(data, UC_ARM_REG_XPSR) | THUMB if comes_back else 0


@compiled
def _accessed(data: int, step: Step) -> int:
    return _core(data, step.base) + (_core(data, step.index) << step.shift) + step.offset & 0xFFFF_FFFF


@compiled
def _access(data: int, step: Step) -> None:
    machine = at(data, Machine)
    bus = machine.bus
    address = _accessed(data, step)
    if step.lowers_stack and step.writes:  # a push past the floor is an overflow, whatever lies there
        meter.note_stack(machine, step.address, min(address + 3 & -4, _core(data, step.base)))
    traps = at(machine.registers, np.uint32)[r.CCR] & r.UNALIGN_TRP
    if address & (step.trapped_alignment if traps else step.alignment):
        halt(machine, Stop.UNALIGNED, step.address, address)
    pages.guard(machine, step.address, address, step.nbytes, step.writes)
    if bus.bar_count:
        meter.check_bars(machine, step.address, address, step.nbytes, Barred.READ.value << step.writes)
    if bus.trace_left:
        at(bus.trace, np.uint32)[ACCESS_WORD] = address
    if step.reads_flash | step.reaches_ram | step.unaligned and not machine.stop:
        _wait_for_data(machine, step, address)
    if (
        bus.stores_left | bus.uncleared_distance
        and not machine.stop
        and pages.kind_of(machine, address) == PageKind.RAM
    ):
        _watch(machine, step, address)


@compiled
def _wait_for_data(machine: Machine, step: Step, address: int) -> None:
    waits = step.unaligned >> 4 * (address & 3) & 15
    step.was_unaligned |= address & step.trapped_alignment
    kind = pages.kind_of(machine, address)
    if step.reads_flash and kind == PageKind.FLASH:
        waits += _read_flash(machine.meter.wait_states, address, step.nbytes)
    elif step.reaches_ram and kind >= PageKind.RAM:
        waits += _reach_ram(machine.meter.wait_states, address, step.nbytes, step.writes)
    meter.charge(machine, step.address, waits)
    machine.meter.fetch_base -= waits


@compiled
def _watch(machine: Machine, step: Step, address: int) -> None:
    """Note an access to RAM for overruns.py and uncleared.py."""
    bus = machine.bus
    if bus.stores_left and step.writes and step.base != machine.batch.sp:
        listed = at(bus.stores, np.int64)
        listed[0], listed[1], listed[2] = step.address, address, step.nbytes
        listed[3], listed[4], listed[5] = machine.meter.instructions, bus.path, bus.returns
        bus.stores += 48
        bus.stores_left -= 1
        bus.path = 0
    for index in range(step.nbytes if bus.uncleared_distance else 0):
        flag = at(pages.host_of(machine, address) + bus.uncleared_distance + index, np.uint8)
        if step.writes:
            flag[0] = 0
        elif flag[0] and not bus.uncleared_read:
            bus.uncleared_read = address + index


@compiled
def _trace(data: int, step: Step) -> None:
    """Add an entry to the trace. `_access` has written its address."""
    machine = at(data, Machine)
    bus = machine.bus
    registers = at(machine.registers, np.uint32)
    machine.reference.unfinished = 1  # so that the next instruction comes here too, whether it has work or not
    if registers[r.IPSR]:
        return
    entry = at(bus.trace, np.uint32)
    entry[0] = step.address + STARTS_ROW * (bus.traced_row != machine.batch.row)
    bus.traced_row = machine.batch.row
    places = step.traced
    word = 1
    while places:
        place = (places & 0xFF) - 1
        if place < S0:
            entry[word] = _core(data, place)
        else:
            entry[word] = _get(data, UC_ARM_REG_S0 + place - S0) if machine.reference.has_floats else registers[place]
        places >>= 8
        word += 1
    bus.trace += 4 * ENTRY_WORDS
    bus.trace_left -= 1


@compiled
def _before_instruction(data: int, step: Step) -> None:
    machine = at(data, Machine)
    reference = machine.reference
    if step.is_float:
        meter.use_fpu(machine, step.address)
        if not reference.has_floats:
            count = reference.core_count
            _write_batch(reference.uc, reference.ids + 4 * count, reference.homes + 8 * count, reference.float_count)
            reference.has_floats = 1
    if step.nbytes:
        _access(data, step)
    cycles = step.if_executed
    if step.by_operands:
        cycles += _by_operands(step.by_operands, _core(data, step.first), _core(data, step.second))
    meter.charge(machine, step.address, cycles)
    if step.divides and at(machine.registers, np.uint32)[r.CCR] & r.DIV_0_TRP and not _core(data, step.second):
        halt(machine, Stop.DIVIDE_BY_ZERO, step.address, 0)
    if step.branches_on:
        machine.bus.returns += 1
        machine.position.taken = (
            step.branches_on == ALWAYS or step.branches_on >> (_get(data, UC_ARM_REG_XPSR) >> 28) & 1
        )
    reference.unfinished = step.lowers_stack
    if step.repair:
        _prepare_repair(data, step)
    if machine.bus.trace_left:
        _trace(data, step)


@compiled
def _enter_block(data: int, address: int) -> bool:
    """Whether Unicorn is to run the block at an address."""
    machine = at(data, Machine)
    position = machine.position
    position.pc = address
    position.step = 0
    if machine.meter.cycles >= machine.reference.leave_at:
        return False
    edge = meter.find_edge(machine)
    for number in range(edge.by_address_count):
        register = at(edge.by_address, np.int64)[2 * number]
        at(machine.registers, np.uint32)[register] = _core(data, register)
    if edge.block and not at(edge.block, BlockRecord).steps:
        return False
    meter.enter(machine, edge)
    machine.bus.path |= 1 << edge.slot % 63
    return not machine.stop and not meter.can_enter_unit(machine, at(position.block, BlockRecord))


@compiled
def _set_core(data: int, number: int, value: int) -> None:
    if number:  # RISC-V's first register stays zero
        _set(data, at(at(data, Machine).reference.ids, np.int32)[number], value & 0xFFFF_FFFF)


@compiled
def _transfer(data: int, address: int, nbytes: int, writes: int, value: int) -> int:
    """Store the value, or load and give one. The access has been guarded."""
    machine = at(data, Machine)
    machine.reference.word = value
    if pages.kind_of(machine, address) == PageKind.DEVICE:
        seen_at = DEVICES + address % pages.PAGE
        if writes:
            _mem_write(machine.reference.uc, seen_at, data + _WORD, nbytes)
        else:
            _mem_read(machine.reference.uc, seen_at, data + _WORD, nbytes)
    elif writes:
        copy(pages.host_of(machine, address), data + _WORD, nbytes)
    else:
        copy(data + _WORD, pages.host_of(machine, address), nbytes)
    return machine.reference.word & (1 << 8 * nbytes) - 1  # type: ignore[no-any-return]


@Hook
def _run_extension(data: int) -> int:
    """Run an instruction that Unicorn lacks, in its registers, and give the address of the next."""
    position = at(data, Machine).position
    step = at(position.running, Step)
    operation = step.operation
    first = _core(data, step.first)
    second = _core(data, step.second) if step.second >= 0 else step.constant
    address = _accessed(data, step) if step.nbytes else 0
    if operation <= BitOperation.STORE:
        value = _transfer(data, address, step.nbytes, step.writes, first)
        _set_core(data, step.result, (value ^ 0x8000) - 0x8000 if operation == BitOperation.LOAD_SIGNED else value)
    elif operation <= BitOperation.POPRETZ:
        for number in range(step.nbytes // 4):
            register = listed_register(number)
            _set_core(data, register, _transfer(data, address + 4 * number, 4, step.writes, _core(data, register)))
        _set_core(data, step.base, _core(data, step.base) + step.constant)
        if operation == BitOperation.POPRETZ:
            _set_core(data, _FIRST_ARGUMENT, 0)
    elif operation == BitOperation.MOVE_TWO:
        _set_core(data, step.result, first)
        _set_core(data, step.second_result, second)
    else:
        _set_core(data, step.result, compute_compiled(operation, first, second))
    if at(data, Machine).reference.unfinished:
        _finish_instruction(data)
    if not at(position.step, Step).size:
        position.step = 0
    return _core(data, listed_register(0)) & ~1 if step.branches_on else step.address + step.size


_run_for_unicorn = _run_extension.external


@Hook
def _with_work(data: int, address: int) -> int:
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    if reference.left:
        _emu_stop(reference.uc)
        return 0
    if reference.unfinished:
        _finish_instruction(data)
    while at(position.step, Step).size and at(position.step, Step).address != address:  # IT has skipped it
        position.step += STEP_BYTES
    runs = not machine.stop and (at(position.step, Step).size != 0 or _enter_block(data, address))
    if runs and machine.hold.active and not reference.starting:  # the driver looks at those that it starts
        step = at(position.step, Step)
        if not (step.leaves or step.it_state):
            runs = not hold.stops(machine, step, _accessed(data, step) if step.nbytes else 0, True)
    if runs and (reference.starting or not at(position.step, Step).leaves):
        position.running = position.step
        position.step += STEP_BYTES
        _before_instruction(data, at(position.running, Step))
        if not machine.stop:
            reference.starting = 0
            if not at(position.running, Step).operation:
                return 0
            address = _run_for_unicorn(data)
    _leave(data, address)
    return 0


_instruction_with_work = _with_work.external


@hook("void(int64, int64, uint32, int64)")
def on_instruction(uc: int, address: int, size: int, data: int) -> None:
    """It does not fire for an instruction that IT skips."""
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    if not reference.left | reference.unfinished | reference.starting | machine.stop:
        step = at(position.step, Step)
        if step.address == address and step.size and not step.has_work:
            position.running = position.step
            position.step += STEP_BYTES
            return
    _instruction_with_work(data, address)


@Hook
def run(data: int) -> int:
    """Run Unicorn from the machine's next step, until the driver has something to do."""
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    counter = machine.meter
    first = at(position.step, Step)
    block = at(position.block, BlockRecord)
    block.handovers += position.step == block.steps
    started = counter.instructions
    if reference.left_at and started - reference.left_at < _TOO_SHORT:
        reference.stay_until = started + _STAY
    reference.leave_at = counter.cycles + _SLICE_CYCLES
    reference.left = reference.has_floats = reference.unfinished = 0
    reference.starting = 1
    _write_batch(reference.uc, reference.ids, reference.homes, reference.core_count)
    if reference.code_bit:
        apsr = np.int64(at(machine.registers, np.uint32)[r.APSR])
        _set(data, UC_ARM_REG_XPSR_NZCVQG, apsr)  # type: ignore[arg-type]
        _set(data, UC_ARM_REG_EPSR, THUMB | (first.it_state & 3) << 25 | (first.it_state & 0xFC) << 8)
        # If IT skips the first instruction, the hook's first call is for the next.
        reference.starting = not first.it_state or first.runs_on >> (apsr >> 28) & 1

    _emu_start(reference.uc, first.address | reference.code_bit, 0, 0, 0)

    if not reference.left:  # it has stopped by itself: at an instruction that it refuses, or after a bad jump
        if reference.unfinished:
            _finish_instruction(data)
        pc = _get(data, UC_ARM_REG_PC if reference.code_bit else UC_RISCV_REG_PC)
        last = first if reference.starting else at(position.running, Step)
        is_at_last = pc == last.address or (pc == last.address + 4 and not reference.code_bit)
        if reference.starting or (is_at_last and not position.taken):
            halt(machine, Stop.REFUSED, last.address, 0)
        elif reference.code_bit and not _get(data, UC_ARM_REG_XPSR) & THUMB:
            halt(machine, Stop.NO_THUMB, last.address, pc)
        position.step = 0
        _leave(data, pc)
    reference.work += counter.instructions - started + _WORK_PER_START
    reference.left_at = counter.instructions
    return 0


@hook("uint8(int64, int64, int32, int64, int64)")
def on_page(uc: int, address: int, access: int, entry: int, data: int) -> bool:
    """Fill a TLB entry. It never allows both writing and executing, which would send every store down a slow path."""
    machine = at(data, Machine)
    kind = pages.kind_of(machine, address)
    fetches = access == UC_MEM_FETCH
    if kind == PageKind.NOTHING or (kind == PageKind.DEVICE and fetches) or (machine.reference.left and not fetches):
        return False
    if machine.reference.code_bit and not fetches:
        # Unicorn has just worked out the IT state of this instruction. Left there, it would leak into the next block.
        _set(data, UC_ARM_REG_EPSR, THUMB)
    if kind == PageKind.DEVICE:
        at(entry, np.int64)[0] = DEVICES + address % pages.PAGE
    else:
        at(entry, np.int64)[0] = pages.host_of(machine, address) - machine.bus.arena
    writes = UC_PROT_WRITE * (kind != PageKind.FLASH)
    at(entry + 8, np.int32)[0] = UC_PROT_READ | (UC_PROT_EXEC if fetches else writes)
    return True
