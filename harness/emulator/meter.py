"""The compiled hooks that count cycles, run probes and feed a batch row by row.

Python works out each edge once (edges.py). These hooks only add up, and stop the engine when they meet a new one.
"""

import ctypes
from typing import Any

import numpy as np
from unicorn.arm_const import UC_ARM_REG_APSR

from harness.emulator import records, wait_states
from harness.emulator.native import (
    at,
    compare,
    compiled,
    context_restore,
    context_save,
    copy,
    emu_stop,
    external,
    get_register,
    halt,
    hook,
    reg_read,
    reg_write,
    set_register,
)
from harness.emulator.records import (
    CCR,
    CPACR,
    DIV_0_TRP,
    EDGE,
    FPU_ACCESS,
    HOOKED,
    MACHINE,
    MOVE,
    PAGE_BITS,
    PROBE,
    RESULT,
    SCB_PAGE,
    Action,
    Check,
    Stop,
)
from harness.timing import cortex_m3, hazard3
from harness.timing.instruction import OperandCost

_EDGE_BYTES, _PROBE_BYTES, _MOVE_BYTES = EDGE.itemsize, PROBE.itemsize, MOVE.itemsize

_edge_slot = compiled(records.edge_slot)
_operand_cycles = compiled(cortex_m3.operand_cycles)
_sign_cycles = compiled(hazard3.sign_cycles)


@compiled
def _find_edge(machine: Any, previous: int, block: int) -> Any:
    """The edge, or the empty slot where it belongs."""
    slot = _edge_slot(previous, block, machine.edge_mask)
    while True:
        edge = at(machine.edges + slot * _EDGE_BYTES, EDGE)
        if (edge.block == block and edge.previous == previous) or edge.block == 0:
            return edge
        slot = slot + 1 & machine.edge_mask


@compiled
def _make_moves(uc: int, machine: Any, start: int, end: int) -> None:
    row = machine.inputs + machine.row * machine.input_bytes
    result = machine.results + machine.row * machine.result_bytes
    for address in range(start, end, _MOVE_BYTES):
        move = at(address, MOVE)
        if move.action == Action.SET_REGISTER:
            set_register(uc, machine, move.home, move.value)
        elif move.action == Action.SET_WORD:
            at(move.home, np.uint32)[0] = move.value
        elif move.action == Action.LOAD_REGISTER:
            reg_write(uc, move.home, row + move.value)
        elif move.action == Action.LOAD_MEMORY:
            copy(move.home, row + move.value, move.size)
        elif move.action == Action.ZERO:
            buffer = at(move.home, np.uint8)
            for i in range(move.size):
                buffer[i] = 0
        elif move.action == Action.STORE_REGISTER:
            reg_read(uc, move.home, result + move.value)
        elif move.action == Action.STORE_MEMORY:
            copy(result + move.value, move.home, move.size)
        elif at(machine.dirty, np.uint8)[move.home - machine.arena >> PAGE_BITS]:  # noqa: SIM102
            if compare(move.home, machine.guard, move.size):
                halt(machine, Stop.UNDERRUN, -1, move.value)


@compiled
def _finish_row(uc: int, machine: Any) -> None:
    if get_register(uc, machine, machine.sp_id) != machine.entry_sp:
        halt(machine, Stop.STACK_UNBALANCED, -1, 0)
    result = at(machine.results + machine.row * machine.result_bytes, RESULT)
    result.cycles = machine.cycles - machine.row_cycles
    result.instructions = machine.instructions - machine.row_instructions
    result.stack = machine.entry_sp - machine.lowest_sp
    result.new_branches = machine.new_branches
    _make_moves(uc, machine, machine.moves_after, machine.moves_end)
    if machine.context:
        machine.stack_floor = machine.first_floor  # a heap that grew may have raised it
        context_restore(uc, machine.context if machine.row + 1 == machine.rows else machine.row_context)
        for i in range(machine.written_count):
            offset = at(machine.written, np.int64)[i]
            copy(machine.arena + offset, machine.backup + offset, machine.page)
    # Copying takes time too, and Ctrl-C waits for the next pause.
    machine.pause_at -= (machine.written_count * machine.page + machine.input_bytes + machine.result_bytes) // 32


@compiled
def _next_row(uc: int, machine: Any) -> None:
    if machine.row >= 0:
        _finish_row(uc, machine)
    if machine.row + 1 == machine.rows:
        halt(machine, Stop.DONE, -1, 0)
    if not machine.stop:
        machine.row, machine.new_branches = machine.row + 1, 0
        machine.row_cycles, machine.row_instructions = machine.cycles, machine.instructions
        machine.lowest_sp = machine.entry_sp
        machine.limit = min(machine.pause_at, machine.cycles + machine.max_cycles)
        if not (machine.context and machine.row):
            _make_moves(uc, machine, machine.moves, machine.moves_varying)
            if machine.context and machine.rows > 1:  # undoing a row then sets those registers too
                context_save(uc, machine.row_context)
        _make_moves(uc, machine, machine.moves_varying, machine.moves_after)
        _cool(machine)


@compiled
def _cool(machine: Any) -> None:
    """Forget all that makes the cycles of code depend on what ran before."""
    machine.predicted = 0
    if machine.flash:
        wait_states.empty(machine)


@hook("void(int64)")
def _cool_hook(data: int) -> None:
    _cool(at(data, MACHINE))


cool = ctypes.CFUNCTYPE(None, ctypes.c_int64)(_cool_hook)


@compiled
def _operand(uc: int, machine: Any, probe: Any) -> Any:
    operand = probe.offset + (get_register(uc, machine, probe.first) if probe.first else 0)
    operand += get_register(uc, machine, probe.second) << probe.shift if probe.second else 0
    return operand & 0xFFFF_FFFF


@hook("void(int64, int64, int64)")
def _fetch_hook(data: int, probes: int, probes_end: int) -> None:
    wait_states.fetch(at(data, MACHINE), probes, probes_end)


@hook("void(int64, int64, int64)")
def _any_probe(uc: int, address: int, data: int) -> None:
    machine, probe = at(data, MACHINE), at(address, PROBE)
    if probe.check == Check.NEXT_ROW:
        _next_row(uc, machine)
    elif probe.check == Check.CYCLES:
        machine.cycles += probe.value
    elif probe.check == Check.OPERAND_CYCLES and probe.value == OperandCost.SIGN_CORRECTION:
        machine.cycles += _sign_cycles(get_register(uc, machine, probe.first))
    elif probe.check == Check.OPERAND_CYCLES:
        first, second = get_register(uc, machine, probe.first), get_register(uc, machine, probe.second)
        machine.cycles += probe.offset * (_operand_cycles(probe.value, first, second) - 1)
        trapping = at(machine.scb + CCR - SCB_PAGE, np.uint32)[0] & DIV_0_TRP
        if trapping and probe.value <= OperandCost.SDIV and second == 0:
            halt(machine, Stop.DIVIDE_BY_ZERO, probe.site, 0)
    elif probe.check == Check.CONDITION_CYCLES:
        machine.cycles += probe.offset * (probe.value >> (get_register(uc, machine, UC_ARM_REG_APSR) >> 28) & 1)
    elif probe.check == Check.YIELD:
        machine.yield_at = probe.value
    elif probe.check == Check.SERVE:
        halt(machine, Stop.SERVE, probe.site, 0)
        emu_stop(uc)


# Rare work lives in functions of its own, so that common work need not save and restore registers for it.
_rare_probe = external("harness_rare_probe", _any_probe, "void(int64, int64, int64)")
_fetch = external("harness_fetch", _fetch_hook, "void(int64, int64, int64)")


@compiled
def _run_probes(uc: int, machine: Any, edge: Any) -> None:
    address = edge.probes
    while address != edge.probes_end:
        probe = at(address, PROBE)
        if probe.check <= Check.ALIGNED:
            _check_address(machine, probe, _operand(uc, machine, probe))
        elif probe.check == Check.PREDICT:
            _predict(machine, probe)
        elif probe.check == Check.FLASH_CYCLES:
            more = probe.value * wait_states.in_flash(machine, _operand(uc, machine, probe))
            machine.cycles, machine.flash_cycles = machine.cycles + more, machine.flash_cycles + more
        elif probe.check == Check.READ:
            wait_states.read(machine, _operand(uc, machine, probe), probe.value)
        elif probe.check == Check.FETCH:
            _fetch(machine.address, address, edge.probes_end)
            address = edge.probes_end - _PROBE_BYTES
        elif probe.check != Check.FPU_ON:
            _rare_probe(uc, address, machine.address)
        elif not at(machine.scb + CPACR - SCB_PAGE, np.uint32)[0] & FPU_ACCESS:
            halt(machine, Stop.FPU_OFF, probe.site, 0)
        address += _PROBE_BYTES


@compiled
def _predict(machine: Any, probe: Any) -> None:
    level = machine.level if machine.predicted == probe.site else hazard3.UNSEEN
    outcome = probe.value >> 4 * level
    machine.cycles, machine.level = machine.cycles + (outcome & 3), outcome >> 2 & 3
    if probe.offset or level != hazard3.UNSEEN:
        machine.predicted = probe.site if probe.offset else 0


@compiled
def _check_address(machine: Any, probe: Any, address: int) -> None:
    if probe.check == Check.ALIGNED:
        if address & probe.value:
            halt(machine, Stop.UNALIGNED, probe.site, 0)
    elif address < machine.stack_floor:
        halt(machine, Stop.STACK_OVERFLOW, probe.site, address)
    elif address & 3:  # a real core drops these bits, and Unicorn keeps them
        halt(machine, Stop.STACK_UNALIGNED, probe.site, address)
    else:
        machine.lowest_sp = min(machine.lowest_sp, address)


@compiled
def _enter(machine: Any, edge: Any, block: int) -> None:
    machine.previous = block  # not edge.block, or each block's look-up would wait for the one before
    machine.flash_cycles &= edge.repeats
    machine.cycles += edge.cycles + machine.flash_cycles
    machine.instructions += edge.instructions
    edge.count += 1


@hook("void(int64, int64, int64)")
def _any_block(uc: int, block: int, data: int) -> None:
    machine, address = at(data, MACHINE), block & 0xFFFF_FFFF
    edge = _find_edge(machine, machine.previous, block)
    cycles = machine.cycles + edge.cycles

    # A stop before the block is counted can be resumed: the engine enters the block again.
    if edge.block == 0:
        halt(machine, Stop.NEW_EDGE, address, block)
    elif cycles > machine.limit:
        halt(machine, Stop.HANG if cycles - machine.row_cycles > machine.max_cycles else Stop.PAUSE, address, 0)
    elif edge.probes != edge.probes_end:
        probe = at(edge.probes, PROBE)
        if probe.check == Check.SAME_CODE and compare(probe.offset, probe.value, probe.shift):
            halt(machine, Stop.NEW_CODE, address, 0)

    if not machine.stop:
        machine.new_branches += edge.count == 0
        _enter(machine, edge, block)
        _run_probes(uc, machine, edge)
    if machine.stop:
        emu_stop(uc)


_rare_block = external("harness_rare_block", _any_block, "void(int64, int64, int64)")


@hook("void(int64, int64, uint32, int64)")
def on_block(uc: int, address: int, size: int, data: int) -> None:
    machine, block = at(data, MACHINE), address | np.int64(size) << 32
    edge = at(machine.edges + _edge_slot(machine.previous, block, machine.edge_mask) * _EDGE_BYTES, EDGE)
    known = edge.block == block and edge.previous == machine.previous and edge.count != 0
    if known and edge.probes == edge.probes_end and machine.cycles + edge.cycles <= machine.limit:
        _enter(machine, edge, block)
    else:
        _rare_block(uc, block, data)


@hook("void(int64, int64, uint32, int64)")
def on_instruction(uc: int, address: int, size: int, data: int) -> None:
    """Fires only if the instruction's IT condition holds. On Arm it never stops the engine: IT loses a stop."""
    machine = at(data, MACHINE)
    _run_probes(uc, machine, _find_edge(machine, HOOKED, address | 1 << 32))
    if machine.flash:  # blocks overlap, and each has its own places for probing the same loads
        _run_probes(uc, machine, _find_edge(machine, -machine.previous, address | 1 << 32))


@hook("uint8(int64, int64)")
def on_invalid(uc: int, data: int) -> bool:
    """Carry on after a YIELD."""
    machine = at(data, MACHINE)
    expected, machine.yield_at = machine.yield_at, -1
    return bool(get_register(uc, machine, machine.pc_id) == expected)
