"""The compiled start and end of each row of a batch, so that no Python runs from one prediction to the next."""

import ctypes
import enum

import numpy as np

from harness.emulator import meter, pages
from harness.emulator import registers as r
from harness.emulator.machine import Machine, Stop, halt
from harness.native import NativeRecord, at, compiled, copy
from harness.timing import fetch_memo, predictor

# Starting a row and copying take time too, and Ctrl-C waits for the next pause. So they bring that forward, by these.
_BYTES_PER_CYCLE = 32
_CYCLES_PER_ROW = 100
_RESULT = np.dtype([("cycles", "i8"), ("instructions", "i8"), ("stack", "i4"), ("new_branches", "i4")], align=True)


class MoveOrigin(enum.IntEnum):
    """What a move's `offset` counts from."""

    HOST = 0  # nothing: it is a host address
    ROW = enum.auto()  # the running row's inputs
    RESULT = enum.auto()  # that row's result record; such a move copies out of `home`
    ZEROS = enum.auto()  # there is no source, and `home` is cleared


class Move(NativeRecord):
    """A copy into a register, the stack or a buffer, or out of one."""

    home: int  # the host address of that register or memory
    source: int  # a MoveOrigin
    offset: int
    size: int  # in bytes


MOVE_BYTES = ctypes.sizeof(Move)


@compiled
def _other_end(machine: Machine, move: Move) -> int:
    batch = machine.batch
    if move.source == MoveOrigin.ROW:
        return batch.inputs + batch.row * batch.input_bytes + move.offset
    if move.source == MoveOrigin.RESULT:
        return batch.results + batch.row * batch.result_bytes + move.offset
    return move.offset


@compiled
def _copy(destination: int, source: int, size: int) -> None:
    """Most moves are a few bytes, for which a call of memcpy would take longer than the copy."""
    if size == 4:
        copy(destination, source, 4)
    elif size < 4:
        for index in (0, size >> 1, size - 1):
            copy(destination + index, source + index, 1)
    elif size <= 8:
        copy(destination, source, 4)
        copy(destination + size - 4, source + size - 4, 4)
    else:
        copy(destination, source, size)


@compiled
def _make_moves(machine: Machine, start: int, end: int) -> None:
    while start != end:
        move = at(start, Move)
        if move.source == MoveOrigin.ZEROS:
            for index in range(move.size):
                at(move.home, np.uint8)[index] = 0
        elif move.source == MoveOrigin.RESULT:
            _copy(_other_end(machine, move), move.home, move.size)
        else:
            _copy(move.home, _other_end(machine, move), move.size)
        start += MOVE_BYTES


@compiled
def cool(machine: Machine) -> None:
    """Forget all that makes the cycles of code depend on what ran before."""
    machine.meter.predicted = 0
    if machine.meter.guesses:
        for slot in range(predictor.SLOTS):
            at(machine.meter.guesses, np.uint8)[slot] = 0
    if machine.meter.wait_states:
        machine.meter.fetch_base = fetch_memo.cool(machine.meter.wait_states, machine.meter.cycles)


@compiled
def start_row(machine: Machine) -> None:
    """Put the next row's arguments in place, start its counts, and move to the function's first instruction."""
    batch = machine.batch
    counter = machine.meter
    batch.row += 1
    if batch.undoes and batch.row:
        copy(machine.registers, batch.first_registers, 4 * r.COUNT)
    else:
        _make_moves(machine, batch.moves, batch.moves_varying)
        copy(batch.first_registers, machine.registers, 4 * r.COUNT)
    _make_moves(machine, batch.moves_varying, batch.moves_after)

    if batch.undoes:
        counter.stack_floor = batch.first_floor  # a heap that grew may have raised it
        counter.deadline = counter.cycles + batch.first_deadline
    counter.limit = min(counter.deadline, counter.cycles + counter.max_cycles)
    counter.lowest_sp = batch.entry_sp
    counter.new_branches = 0
    batch.start_cycles = counter.cycles
    batch.start_instructions = counter.instructions
    cool(machine)

    machine.bus.const_site = 0
    machine.reference.stay_until = machine.reference.left_at = 0
    position = machine.position
    position.pc = batch.function
    position.block = machine.nowhere
    position.step = position.passing = 0


@compiled
def finish_row(machine: Machine) -> None:
    """Check what the function has left, fill in the row's result, and undo the row if that is wanted."""
    batch = machine.batch
    counter = machine.meter
    _check_damage(machine)
    if machine.stop:
        return
    _find_new_edges(machine)
    result = at(batch.results + batch.row * batch.result_bytes, _RESULT)
    result.cycles = counter.cycles - batch.start_cycles
    result.instructions = counter.instructions - batch.start_instructions
    result.stack = batch.entry_sp - counter.lowest_sp
    result.new_branches = counter.new_branches
    _make_moves(machine, batch.moves_after, batch.moves_end)
    copied = batch.input_bytes + batch.result_bytes
    if batch.undoes:
        copied += pages.undo_writes(machine)
    counter.pause_at -= _CYCLES_PER_ROW + copied // _BYTES_PER_CYCLE


@compiled
def _check_damage(machine: Machine) -> None:
    """Halt if the row has changed something that belongs to its caller."""
    batch = machine.batch
    now = at(machine.registers, np.uint32)
    if now[batch.sp] != batch.entry_sp:
        halt(machine, Stop.STACK_UNBALANCED, -1, 0)
    first = at(batch.first_registers, np.uint32)
    kept = at(batch.kept, np.uint32)
    changed = np.uint32(0)
    for place in range(r.COUNT):  # with no early exit, this is a few vector instructions
        changed = np.uint32(changed | (now[place] ^ first[place]) & kept[place])
    if changed:
        for place in range(r.COUNT):
            if (now[place] ^ first[place]) & kept[place]:
                halt(machine, Stop.NOT_KEPT, -1, place)
    if machine.bus.const_site:
        pages.check_consts(machine)


@compiled
def _find_new_edges(machine: Machine) -> None:
    """Mark as seen each unseen edge that translated code has counted in this row, and take it off the list."""
    counter = machine.meter
    unseen = at(counter.unseen, np.int64)
    for number in range(counter.unseen_count - 1, -1, -1):
        if at(counter.counts, np.int64)[unseen[number]]:
            meter.note_seen(machine, at(counter.owners, np.int64)[unseen[number]])
            counter.unseen_count -= 1
            unseen[number] = unseen[counter.unseen_count]
