"""The compiled hooks that map pages and watch the ends of buffers.

There are no memory hooks: they slow every access and corrupt IT blocks.
"""

import ctypes
from typing import Any

import numpy as np
from unicorn import UC_MEM_FETCH, UC_MEM_WRITE

from harness.emulator.isa import THUMB
from harness.emulator.native import at, compiled, context_save, copy, emu_stop, get_register, halt, hook, set_register
from harness.emulator.records import DEVICE, EXECUTE, MACHINE, PAGE, PAGE_BITS, READ, TAIL, TAILS, WRITE, Stop

DEVICES = 0xF000_0000  # Unicorn sees every page of peripherals here


@compiled
def _back_up(machine: Any, offset: int) -> None:
    dirty = at(machine.dirty, np.uint8)
    if not dirty[offset >> PAGE_BITS]:
        dirty[offset >> PAGE_BITS] = 1
        copy(machine.backup + offset, machine.arena + offset, machine.page)
        at(machine.written, np.int64)[machine.written_count] = offset
        machine.written_count += 1


@hook("void(int64, int64)")
def _note_write(data: int, offset: int) -> None:
    machine = at(data, MACHINE)
    _back_up(machine, offset & -machine.page)


note_write = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(_note_write)


@hook("uint8(int64, int64, int32, int64, int64)")
def on_page(uc: int, address: int, access: int, entry: int, data: int) -> bool:
    """Fill a TLB entry. It never allows both writing and executing, which would send every store down a slow path."""
    machine = at(data, MACHINE)
    page = np.int64(at(machine.pages, np.uint32)[address >> PAGE_BITS])
    offset = page & -PAGE
    needed = EXECUTE if access == UC_MEM_FETCH else WRITE if access == UC_MEM_WRITE else READ
    if not page & needed and (page != DEVICE or needed == EXECUTE):
        stop = Stop.BAD_FETCH if needed == EXECUTE else Stop.BAD_WRITE if needed == WRITE else Stop.BAD_READ
        halt(machine, stop, get_register(uc, machine, machine.pc_id), address)
        return False
    if needed != EXECUTE and machine.it_id:
        # Unicorn has just worked out the IT state of this instruction. Left there, it would leak into the next block.
        set_register(uc, machine, machine.it_id, THUMB)

    if page == DEVICE:
        # Only here is PC exact. The engine drops this entry after one access, so that the next comes here too.
        machine.accessor = get_register(uc, machine, machine.pc_id) | address >> PAGE_BITS << 32
        at(entry, np.int64)[0], at(entry + 8, np.int32)[0] = DEVICES, READ | WRITE
        return True
    if needed == WRITE:
        _back_up(machine, offset)
    dirty = at(machine.dirty, np.uint8)
    at(entry, np.int64)[0] = offset + TAILS if page & TAIL else offset
    at(entry + 8, np.int32)[0] = READ | (EXECUTE if needed == EXECUTE else WRITE * dirty[offset >> PAGE_BITS])
    return True


@compiled
def _within_tail(uc: int, machine: Any, offset: int, size: int, writes: int) -> bool:
    if (offset & PAGE - 1) + size <= at(machine.tails, np.uint8)[offset >> PAGE_BITS]:
        return True
    if not machine.stop:
        context_save(uc, machine.scene)
    halt(machine, Stop.BAD_TAIL, writes, offset)
    emu_stop(uc)  # leaves PC on the instruction, unless that is inside IT
    return False


@hook("int64(int64, int64, uint32, int64)")
def on_tail_read(uc: int, offset: int, size: int, data: int) -> Any:
    """A word that starts inside the buffer may be read whole, as optimised string and vector routines do."""
    machine = at(data, MACHINE)
    _within_tail(uc, machine, offset, 1, 0)
    return at(machine.arena + (offset & -4), np.uint32)[0] >> 8 * (offset & 3) & (1 << 8 * size) - 1


@hook("void(int64, int64, uint32, int64, int64)")
def on_tail_write(uc: int, offset: int, size: int, value: int, data: int) -> None:
    machine = at(data, MACHINE)
    if _within_tail(uc, machine, offset, size, 1):
        for i in range(size):
            at(machine.arena + offset, np.uint8)[i] = value >> 8 * i & 0xFF
