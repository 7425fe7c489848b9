"""Run a model's rows once more, in a way that leaves no mark on counts, coverage or the firmware's output."""

import contextlib
from collections.abc import Iterator

import numpy as np

from harness.calling.plan import VALUE_OFFSET, Role
from harness.calling.values import Array
from harness.emulator.batches import Batches, ModelRows
from harness.emulator.system.chip import System
from harness.errors import Fault
from harness.isa.trace import ENTRY_WORDS, Home, Trace
from harness.native import address_of


@contextlib.contextmanager
def unnoticed(chip: System, translates: bool) -> Iterator[None]:
    """Keep what runs inside the with block out of coverage, profiles, the output and the translator's accounts."""
    cpu = chip.cpu
    machine = cpu.machine
    translated = machine.translates
    work = machine.reference.work
    cycles = cpu.meter.cycles
    profile = cpu.meter.profile
    output = chip.output
    machine.translates = translates
    cpu.meter.profile = 0
    chip.output = bytearray()
    cpu.code.set_counting(False)
    try:
        yield
    finally:
        cpu.code.set_counting(True)
        machine.translates = translated
        machine.reference.work = work
        cpu.meter.cycles = cycles
        cpu.meter.profile = profile
        chip.output = output


def outcome(batches: Batches, run: ModelRows, translates: bool) -> Array | Fault:
    """Return the rows' results, or the Fault that they end in.

    The chip must be at the model's start, unless the rows are a stream. Only a stream leaves it elsewhere.
    """
    chip = batches.chip
    start = run.setup.start
    if run.stream:
        chip.load(start)
    program = batches.program_of(run)
    with unnoticed(chip, translates):
        try:
            return batches.run_here(program, run.rows, None if run.stream else start)
        except Fault as fault:
            chip.cpu.forget_program()
            chip.load(start)
            return fault


def values_of(results: Array) -> Array:
    """Return the bytes of each row's return value and outputs, without its counts."""
    return results.view(np.uint8).reshape(len(results), -1)[:, VALUE_OFFSET:]


def trace(batches: Batches, run: ModelRows, room: int, repeats: int) -> Trace | None:
    """Return the trace of the rows, or None if they fault or run more instructions than there is `room` for."""
    cpu = batches.chip.cpu
    bus = cpu.machine.bus
    entries = np.empty((room + 1, ENTRY_WORDS), np.uint32)
    bus.trace = address_of(entries)
    bus.trace_left = len(entries)
    bus.traced_row = -1
    bus.trace_repeats = repeats
    try:
        has_faulted = isinstance(outcome(batches, run, translates=False), Fault)
    finally:
        unused = bus.trace_left
        bus.trace_left = 0
    if has_faulted or not unused:
        return None
    instructions = {each.address: each for block in cpu.code.blocks.values() for each in block.instructions}
    return Trace(entries[:-unused], instructions, cpu.isa, _homes(batches, run))


def _homes(batches: Batches, run: ModelRows) -> list[Home]:
    """Return where the firmware leaves each word of the return value, and each output."""
    plan = run.plan
    places = batches.chip.cpu.isa.registers
    homes = [Home(VALUE_OFFSET + 4 * number, 4, places[str(word)]) for number, word in enumerate(plan.value_words)]
    buffers = batches.program_of(run).buffers
    addresses = {argument: buffer.address for argument, buffer in zip(plan.buffers, buffers, strict=True)}
    for argument in plan.arguments:
        if argument.form.role is Role.OUTPUT:
            homes.append(Home(argument.offset, argument.form.nbytes, None, plan.address(argument, addresses)))
    return homes
