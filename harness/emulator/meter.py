"""The compiled meter: it pays for edges and watches the stack, wherever translated code does not do so itself."""

import numpy as np

from harness.emulator import profile_table
from harness.emulator import registers as r
from harness.emulator.machine import (
    BY_DMA,
    EDGE_BYTES,
    UNPRIVILEGED_SHIFT,
    Barred,
    BlockRecord,
    EdgeRecord,
    Machine,
    Step,
    Stop,
    halt,
)
from harness.emulator.pages import PageKind, guard, host_of, kind_of
from harness.isa.instruction import S0
from harness.native import Hook, at, compare, compiled, copy
from harness.timing import fetch_memo, terms
from harness.timing.fetch_memo import Hint

# A mode holds all that translated code takes for constant: these bits, and FPSCR's float modes in their own places.
FPU_ON = 1
TRAPS_UNALIGNED = 2
PROFILING = 4
AVOIDS_DMA = 8  # some memory waits for DMA, so windows must be cut short of it

FLOAT_FRAME_CYCLES = 17  # to save or to restore s0 to s15 and FPSCR, one word in each cycle
_LAZY_BYTES = 16 * 4  # of s0 to s15
_BAR_BYTES = 3 * 8  # see `Bus.bars`
_ANY_ACCESS = Barred.READ.value | Barred.WRITE.value | Barred.EXECUTE.value

_fetch = fetch_memo.fetch.external
_advance = compiled(fetch_memo.advance)
_note = profile_table.note.external


def edge_hash(key: int) -> int:
    """Return where the search for an edge starts in its block's table. Python and compiled code both use it."""
    return key * 0x9E37_79B1 >> 20


_edge_hash = compiled(edge_hash)


@compiled
def find_edge(machine: Machine) -> EdgeRecord:
    """Return the edge that the machine is about to take, or an empty slot if it is not known."""
    position = machine.position
    before = at(position.block, BlockRecord)
    key = position.pc + (position.taken != 0 or position.pc != before.end)
    slot = _edge_hash(key)
    while True:
        edge: EdgeRecord = at(before.edges + (slot & before.edge_mask) * EDGE_BYTES, EdgeRecord)
        if edge.key == key or edge.block == 0:
            return edge
        slot += 1


@compiled
def enter(machine: Machine, edge: EdgeRecord) -> None:
    """Pay for the edge and move to the first step of its block, or else halt with nothing changed.

    The registers that the edge's terms name must be up to date in the register file.
    """
    position = machine.position
    meter = machine.meter
    if edge.block == 0:
        return halt(machine, Stop.NEW_EDGE, position.pc, 0)
    block = at(edge.block, BlockRecord)
    if block.steps and at(block.steps, Step).halts and not position.passing:
        return halt(machine, Stop.BREAKPOINT, position.pc, 0)
    if block.code and compare(block.host, block.code, block.nbytes):
        return halt(machine, Stop.NEW_CODE, position.pc, 0)
    if meter.cycles + edge.cycles > meter.limit:
        return halt(machine, Stop.LIMIT, position.pc, 0)
    if machine.bus.protected:
        check_bars(machine, position.pc, position.pc, 2, Barred.EXECUTE.value)

    position.block = edge.block
    position.step = block.steps
    position.taken = 0
    block.mode = _mode(machine)
    meter.cycles += edge.cycles
    meter.instructions += edge.instructions
    at(meter.counts, np.int64)[edge.slot] += 1
    if meter.seen:
        note_seen(machine, edge.slot)
    _pay_terms(machine, edge)
    if meter.profile:
        _note(meter.profile, edge.slot, meter.cycles)
    return None


@compiled
def _pay_terms(machine: Machine, edge: EdgeRecord) -> None:
    """Add the parts of an edge's price that depend on pointers, on the branch predictor and on the flash."""
    meter = machine.meter
    by_address = at(edge.by_address, np.int64)
    for number in range(edge.by_address_count):
        pointer: int = np.int64(at(machine.registers, np.uint32)[by_address[2 * number]])  # type: ignore[assignment]
        if kind_of(machine, pointer) == PageKind.FLASH:
            meter.cycles += by_address[2 * number + 1]
    if edge.branch:
        cycles, meter.predicted, meter.level = terms.predict(
            edge.outcomes, edge.branch, edge.taken != 0, meter.predicted, meter.level
        )
        meter.cycles += cycles
    if edge.guess_rule:
        state = at(meter.guesses + edge.guess_slot, np.uint8)
        cycles, state[0] = terms.step_predictor(edge.guess_rule, np.int64(state[0]))
        meter.cycles += cycles
    if edge.fetches:
        _fetch(meter.wait_states, edge.fetches, meter.fetch_base + meter.cycles, meter.fetch_hint)
        waits, meter.fetch_base = _advance(at(meter.fetch_hint, Hint).answer, meter.cycles)
        meter.cycles += waits


@compiled
def charge(machine: Machine, site: int, cycles: int) -> None:
    """Add what the terms of the instruction at `site` have come to."""
    meter = machine.meter
    meter.cycles += cycles
    if meter.profile and cycles:
        _note(meter.profile, ~site, meter.cycles)


@compiled
def count_execution(machine: Machine, step: Step) -> None:
    """Count a run of an instruction for coverage, if it is in an IT block. Any other runs whenever its block does."""
    if step.counter:
        at(machine.meter.executions + step.counter, np.int64)[0] += 1


@compiled
def note_seen(machine: Machine, slot: int) -> None:
    """Mark an edge, given by its first slot, as one that this search has taken."""
    seen = at(machine.meter.seen, np.uint8)
    if not seen[slot]:
        seen[slot] = 1
        machine.meter.new_branches += 1


@compiled
def note_stack(machine: Machine, site: int, pointer: int) -> None:
    """Check the value to which the instruction at `site` has moved the stack pointer, and keep the lowest."""
    meter = machine.meter
    if pointer < meter.stack_floor or pointer < at(machine.registers, np.uint32)[r.SP_LIMIT]:
        halt(machine, Stop.STACK_OVERFLOW, site, pointer)
    elif pointer & 3:  # a real core drops these bits, and Unicorn keeps them
        halt(machine, Stop.STACK_UNALIGNED, site, pointer)
    else:
        meter.lowest_sp = min(meter.lowest_sp, pointer)


@compiled
def use_fpu(machine: Machine, site: int) -> None:
    """Do what a core does before a float instruction: fault if the FPU is off, and save its state if that is due."""
    registers = at(machine.registers, np.uint32)
    if registers[r.CPACR] & r.FPU_ACCESS:
        registers[r.CONTROL] |= r.FPCA
        if registers[r.LAZY_FRAME]:
            _save_floats(machine, site)
    else:
        halt(machine, Stop.FPU_OFF, site, 0)


@compiled
def _save_floats(machine: Machine, site: int) -> None:
    """The first float instruction after an exception's entry fills the room that was left in the frame."""
    registers = at(machine.registers, np.uint32)
    address: int = np.int64(registers[r.LAZY_FRAME])  # type: ignore[assignment]
    registers[r.LAZY_FRAME] = 0
    guard(machine, site, address, _LAZY_BYTES + 4, 1)
    if not machine.stop:
        copy(host_of(machine, address), machine.registers + 4 * S0, _LAZY_BYTES)
        copy(host_of(machine, address) + _LAZY_BYTES, machine.registers + 4 * r.LAZY_FPSCR, 4)
        charge(machine, site, FLOAT_FRAME_CYCLES)


@compiled
def _privilege_shift(machine: Machine) -> int:
    registers = at(machine.registers, np.uint32)
    return UNPRIVILEGED_SHIFT if registers[r.CONTROL] & r.NPRIV and not registers[r.IPSR] else 0


@compiled
def check_bars(machine: Machine, site: int, address: int, nbytes: int, access: int) -> None:
    """Halt the machine if this access touches a range that is barred to it."""
    wanted = access << _privilege_shift(machine)
    for number in range(machine.bus.bar_count):
        bar = at(machine.bus.bars + number * _BAR_BYTES, np.int64)
        start = bar[0]
        end = bar[1]
        barred = bar[2]
        if barred & wanted and start < address + nbytes and address < end:
            halt(machine, Stop.BARRED, site, max(address, start) | (access | barred & BY_DMA) << 32)


@Hook
def cut_window(bars: int, bar_count: int, address: int, start: int, size: int) -> int:
    """Return the part of a window that lies between DMA's bars on either side of an address, as `start << 32 | size`.

    An address inside such a bar is left outside the window, so translated code hands that access over.
    """
    end = start + size
    for number in range(bar_count):
        bar = at(bars + number * _BAR_BYTES, np.int64)
        if bar[2] & BY_DMA:
            if bar[1] <= address:
                start = max(start, bar[1])
            else:
                end = min(end, bar[0])
    return start << 32 | max(end - start, 0)


@compiled
def _mode(machine: Machine) -> int:
    registers = at(machine.registers, np.uint32)
    mode: int = np.int64(registers[r.FPSCR]) & r.FLOAT_MODES  # type: ignore[assignment]
    if registers[r.CPACR] & r.FPU_ACCESS:
        mode |= FPU_ON
    if registers[r.CCR] & r.UNALIGN_TRP:
        mode |= TRAPS_UNALIGNED
    if machine.meter.profile:
        mode |= PROFILING
    if machine.bus.protected & BY_DMA:
        mode |= AVOIDS_DMA
    return mode


@compiled
def can_enter_unit(machine: Machine, block: BlockRecord) -> bool:
    """Whether translated code may run a block that has just been entered. Near a limit, only the reference is exact."""
    entry = block.entry
    meter = machine.meter
    if not (entry.function and machine.translates) or meter.instructions < machine.reference.stay_until:
        return False
    if at(machine.registers, np.uint32)[r.LAZY_FRAME]:  # only the reference engine sees the first float instruction
        return False
    if machine.bus.protected:
        if machine.bus.protected >> _privilege_shift(machine) & _ANY_ACCESS:  # or the MPU's bars
            return False
        if machine.bus.protected & BY_DMA and not entry.mode & AVOIDS_DMA:  # a bar came after the block was entered
            return False
    return block.mode == entry.mode and meter.cycles + entry.margin < meter.limit
