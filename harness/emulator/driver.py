"""The compiled loop that runs a machine. It hands each block to a unit or to Unicorn, and starts each row."""

import numpy as np

from harness.emulator import hold, meter, rows, special
from harness.emulator import registers as r
from harness.emulator.machine import (
    EXIT_BYTES,
    HINT_BYTES,
    STEP_BYTES,
    BlockRecord,
    Exit,
    Machine,
    Runner,
    Step,
    Stop,
    halt,
)
from harness.emulator.unicorn import hand_over
from harness.native import Hook, at, call, compiled

MOST_UNIT_CYCLES = 1 << 26  # in one call of a unit, which counts cycles and instructions in 32 bits each

_run_unicorn = hand_over.run.external


@compiled
def _run_unit(address: int, machine: Machine, block: BlockRecord) -> None:
    """Call the translated code for a block that has been entered, and move to wherever that has returned."""
    entry = block.entry
    counter = machine.meter
    position = machine.position
    budget = min(counter.limit - counter.cycles - entry.margin, MOST_UNIT_CYCLES)
    counts = counter.counts + 8 * entry.first_slot
    hints = machine.bus.hints + HINT_BYTES * entry.first_hint
    number = call(entry.function, (address, machine.registers, machine.bus.tables, counts, hints, entry.number, budget))
    way = at(entry.exits + number * EXIT_BYTES, Exit)
    if way.pc >= 0:
        position.pc = way.pc
    position.block = way.block
    position.step = way.step
    position.taken = way.taken


@compiled
def _run_step(address: int, machine: Machine) -> None:
    """Run the next instruction here if it is not Unicorn's. If it is, Unicorn runs on for as long as it can."""
    position = machine.position
    step = at(position.step, Step)
    executes = r.holds(step.runs_on, at(machine.registers, np.uint32)[r.APSR])
    if step.halts and not position.passing and (executes or not step.it_state):
        return halt(machine, Stop.BREAKPOINT, step.address, 0)
    position.passing = 0
    if step.runner == Runner.UNICORN:
        _run_unicorn(address)
        return None
    position.running = position.step
    position.pc = step.address + step.size
    position.step = position.step + STEP_BYTES if at(position.step + STEP_BYTES, Step).size else 0
    if executes:
        meter.charge(machine, step.address, step.if_executed)
        meter.count_execution(machine, step)
        if step.runner == Runner.PYTHON:
            halt(machine, Stop.SERVE, step.address, 0)
        else:
            special.run(machine, step)
    return None


@Hook
def run(address: int) -> int:
    """Run the Machine at an address until it has a reason to stop, and return that Stop."""
    machine = at(address, Machine)
    position = machine.position
    machine.stop = 0
    if machine.batch.row < 0:
        rows.start_row(machine)
    while not machine.stop:
        if machine.meter.cycles >= machine.meter.pause_at or machine.reference.work >= machine.reference.review_at:
            return Stop.PAUSE.value
        if not position.step:
            meter.enter(machine, meter.find_edge(machine))
            if machine.stop:
                break
        block = at(position.block, BlockRecord)
        if not block.steps:  # the block that calls return to
            rows.finish_row(machine)
            if machine.batch.row + 1 == machine.batch.rows:
                halt(machine, Stop.DONE, -1, 0)
            if not machine.stop:
                rows.start_row(machine)
            continue
        if machine.hold.active and hold.stops_driver(machine):
            break
        if position.step == block.steps and meter.can_enter_unit(machine, block):
            _run_unit(address, machine, block)
        if position.step:  # a unit stops inside a block at an instruction that it leaves to the reference
            _run_step(address, machine)
    return int(machine.stop)


@Hook
def cool(address: int) -> int:
    """Let Python call `rows.cool` for the Machine at an address."""
    rows.cool(at(address, Machine))
    return 0
