"""Write down what the reference engine sees, for the checks that ask: its stores, uncleared bytes, and a trace."""

import ctypes

import numpy as np
from unicorn.arm_const import UC_ARM_REG_S0

from harness.emulator import pages
from harness.emulator import registers as r
from harness.emulator.machine import Machine, Step, StoreRecord
from harness.emulator.unicorn import c_api
from harness.isa.instruction import S0
from harness.isa.trace import ENTRY_WORDS, STARTS_ROW
from harness.native import at, compiled

_STORE_BYTES = ctypes.sizeof(StoreRecord)


@compiled
def note_store(machine: Machine, step: Step, address: int) -> None:
    """Add a store to the list that overruns.py searches."""
    bus = machine.bus
    store = at(bus.stores, StoreRecord)
    store.site = step.address
    store.address = address
    store.nbytes = step.nbytes
    store.clock = machine.meter.instructions
    store.path = bus.path
    store.returns = bus.returns
    bus.stores += _STORE_BYTES
    bus.stores_left -= 1
    bus.path = 0


@compiled
def note_uncleared(machine: Machine, step: Step, address: int) -> None:
    """Mark the bytes of a store as written, or note the first read of a byte that never was. See uncleared.py."""
    bus = machine.bus
    is_uncleared = at(pages.host_of(machine, address) + bus.uncleared_distance, np.uint8)
    for index in range(step.nbytes):
        if step.writes:
            is_uncleared[index] = 0
        elif is_uncleared[index] and not bus.uncleared_read:
            bus.uncleared_read = address + index


@compiled
def trace(data: int, step: Step) -> None:
    """Add an entry to the trace, if it is wanted. The address of its access, if it has one, is there already."""
    machine = at(data, Machine)
    bus = machine.bus
    registers = at(machine.registers, np.uint32)
    machine.reference.unfinished = 1  # so that the next instruction comes here too, whether it has work or not
    starts_row = bus.traced_row != machine.batch.row
    if bus.trace_repeats:
        bus.traced_rows += starts_row
        step.times_traced = step.times_traced + 1 if step.traced_in == bus.traced_rows else 1
        step.traced_in = bus.traced_rows
        if step.times_traced > bus.trace_repeats:
            return
    elif registers[r.IPSR]:
        return
    entry = at(bus.trace, np.uint32)
    entry[0] = step.address + STARTS_ROW if starts_row else step.address
    bus.traced_row = machine.batch.row
    places = step.traced
    word = 1
    while places:
        place = (places & 0xFF) - 1
        if place < S0:
            entry[word] = c_api.read_core(data, place)
        elif machine.reference.has_floats:
            entry[word] = c_api.read(data, UC_ARM_REG_S0 + place - S0)
        else:
            entry[word] = registers[place]
        places >>= 8
        word += 1
    bus.trace += 4 * ENTRY_WORDS
    bus.trace_left -= 1
