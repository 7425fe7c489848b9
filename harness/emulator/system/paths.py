"""Run a model that is a whole path through the firmware: from an interrupt to a place, through handlers and tasks.

The driver starts and ends each row as it does for a function. In between, the main thread runs in the function's place.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from harness.calling.plan import Role
from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.machine import NEVER, Stopped
from harness.emulator.program import Program
from harness.emulator.system.peripherals import Permission
from harness.emulator.system.sleep import MOST_WAKES
from harness.emulator.system.state import End, Leg
from harness.firmware.image import Function

if TYPE_CHECKING:
    from harness.emulator.system.chip import System

Legs = Generator[Leg, End, None]  # it tells the chip how far to run, and is told how that ended

_MOST_WAKES = 1000  # of one row; a search may meet many rows that never arrive
# In a stream, each row's tick falls at another share of the shortest latency, up to this one.
_LATEST_TICK = 0.9
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly
_LONGEST_REST = 1_000_000  # cycles from a stream's result to its next interrupt, unless a period is given


@dataclass(frozen=True, eq=False)
class InterruptPath(Function):
    """It takes and returns nothing, and its address is `System.path_start`."""

    stops: frozenset[int]
    interrupt: int  # the exception's number
    period: int | None  # the cycles from one row's interrupt to the next one's, in a stream


def legs(chip: "System") -> Legs:
    """Lead the chip from the start of a batch's first row to the batch's end.

    A row's cycles are its latency, and its stack is the deepest of any task or handler.
    """
    cpu, program, results = chip.cpu, chip.cpu.program, chip.cpu.results
    path = program.plan.function
    assert isinstance(path, InterruptPath)
    home = None if chip.around.main is None or chip.around.main_sleep else chip.around.main.position.pc
    measured = np.zeros(results.nbytes, np.uint8).view(results.dtype)
    shortest = NEVER  # latency so far
    chip.peripherals.access = Permission.IN_SERVICE
    chip.sleeper.most_wakes = _MOST_WAKES
    chip.stop_at({chip.main_end, *path.stops})
    try:
        for row in range(len(results)):
            chip.takes_exceptions = True
            callers_registers = cpu.registers.copy()
            started = chip.now()
            yield from _to_the_stop(chip, path, program.plan.dead_stack)
            _measure(chip, program, measured[row : row + 1])
            if not cpu.batch.undoes:
                shortest = min(shortest, int(measured["cycles"][row]))
                lead = int(shortest * _LATEST_TICK * (row * _GOLDEN_RATIO % 1)) + 1
                is_last = row + 1 == len(results)
                chip.suspend_main(End.ARRIVED if is_last else (yield from _rest(chip, path, started, home, lead)))
                measured["stack"][row] = chip.stacks.deepest_in_row(chip.around)
            cpu.registers[:] = callers_registers
            cpu.jump(cpu.memory.return_address)
            chip.takes_exceptions = False  # no thread is running between two rows
            yield Leg()
    finally:
        chip.takes_exceptions = True
        chip.sleeper.most_wakes = MOST_WAKES
        chip.peripherals.access = Permission.CALL
        chip.stop_at(())
    measured["new_branches"] = results["new_branches"]
    results.view(np.uint8)[:] = measured.view(np.uint8)


def _to_the_stop(chip: "System", path: InterruptPath, dirt: bytes) -> Legs:
    """Raise the interrupt, and run to the first stop after its handler has started."""
    leaving = chip.resume_main()
    if dirt:
        _dirty_stacks(chip, dirt)
    chip.around.registers.nvic.pending |= 1 << path.interrupt
    chip.exceptions.taken = 0
    while not chip.exceptions.taken >> path.interrupt & 1:
        yield Leg(leaving)
        _check_main_goes_on(chip)
        leaving = True


def _dirty_stacks(chip: "System", dirt: bytes) -> None:
    """Put the plan's leftovers below the stack pointer in use, and below the main one, where handlers run."""
    around, registers = chip.around, chip.cpu.registers
    pointers = {0: int(registers[r.OTHER_SP]), around.stack_in_use: int(registers[chip.cpu.isa.sp])}
    for number, pointer in pointers.items():
        floor = max(around.stacks[number].floor, around.heap[1] if around.heap[1] <= pointer else 0)
        if around.stacks[number].is_exact and (size := min(len(dirt), pointer - floor)) > 0:
            chip.cpu.memory.write(pointer - size, dirt[-size:])


def _measure(chip: "System", program: Program, result: Array) -> None:
    """Take a row's counts and outputs at the stop, as the firmware may run on before the driver ends the row."""
    meter, batch = chip.cpu.meter, chip.cpu.batch
    result["cycles"] = meter.cycles - batch.start_cycles
    result["instructions"] = meter.instructions - batch.start_instructions
    result["stack"] = chip.stacks.deepest_in_row(chip.around)
    for argument in program.plan.in_place:
        if argument.form.role is Role.OUTPUT:
            data = chip.cpu.memory.read(argument.form.within[1], argument.form.nbytes)
            result.view(np.uint8)[argument.offset :][: len(data)] = np.frombuffer(data, np.uint8)


def _rest(chip: "System", path: InterruptPath, started: int, home: int | None, lead: int) -> Generator[Leg, End, End]:
    """Run on from the stop until the next row's interrupt is due.

    Without a period, the firmware first finishes: it sleeps, or is back at `home`, where the model found it. The next
    interrupt then comes `lead` cycles before a tick, since sooner or later one meets all the work that a tick starts.
    """
    if path.period is not None:
        return (yield from _run_until(chip, started + path.period))
    stops = {chip.main_end, *path.stops}
    homes = set() if home is None else {home} - stops
    if homes:
        chip.stop_at(stops | homes)
    end = yield from _run_until(chip, chip.now() + _LONGEST_REST, homes)
    if homes:
        chip.stop_at(stops)
    chip.peripherals.settle(chip.now())
    tick = chip.around.registers.timers.next_interrupt()
    return end if tick is None or tick - lead <= chip.now() else (yield from _run_until(chip, tick - lead))


def _run_until(chip: "System", time: int, homes: set[int] | None = None) -> Generator[Leg, End, End]:
    """With `homes`, it also ends at one of those addresses, or when the core sleeps."""
    while (end := (yield Leg(True, time, to_sleep=homes is not None))) is End.ARRIVED:
        _check_main_goes_on(chip)
        if chip.cpu.position.pc in (homes or ()):
            break
    return end


def _check_main_goes_on(chip: "System") -> None:
    if chip.cpu.position.pc == chip.main_end:
        raise Stopped("the reset handler has returned")
