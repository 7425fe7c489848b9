"""Run a model that is a whole *path* through the firmware: from an interrupt to a place, through handlers and tasks.

The driver starts and ends each row as it does for a function. In between, the main thread runs in the function's place.
The functions here are generators that yield each `Leg` to run and are sent how it ended. That lets a debugger stop a
path anywhere and go on with it later.
"""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from harness.calling.plan import Role
from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.machine import NEVER, Stopped
from harness.emulator.system.loop import RunLoop
from harness.emulator.system.peripherals import Permission
from harness.emulator.system.sleep import MOST_WAKES
from harness.emulator.system.state import End, Leg
from harness.firmware.image import Function

Legs = Generator[Leg, End, None]
_LegsToAnEnd = Generator[Leg, End, End]  # they return how the last leg ended

_MOST_WAKES = 1000  # of one row; a search may meet many rows that never arrive
# In a stream, each row's tick falls at another share of the shortest latency, up to this one.
_LATEST_TICK = 0.9
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly
_LONGEST_REST = 1_000_000  # cycles from a stream's result to its next interrupt, unless a period is given


@dataclass(frozen=True, eq=False)
class InterruptPath(Function):
    """The function that stands for a path in a plan. It takes and returns nothing, and lies at `System.path_start`."""

    stops: frozenset[int]  # the addresses of the place at which it ends
    interrupt: int  # the exception's number
    period: int | None  # the cycles from one row's interrupt to the next one's, in a stream


def legs(loop: RunLoop) -> Legs:
    """Lead the chip from the start of a batch's first row to the batch's end.

    A row's cycles are its latency, and its stack is the deepest of any task or handler.
    """
    cpu = loop.cpu
    results = cpu.results
    path = cpu.program.plan.function
    assert isinstance(path, InterruptPath)
    around = loop.timeline.around
    home = None if around.main is None or around.main_sleep else around.main.position.pc
    measured = np.zeros(results.nbytes, np.uint8).view(results.dtype)
    shortest_latency = NEVER
    loop.peripherals.access = Permission.IN_SERVICE
    loop.sleeper.most_wakes = _MOST_WAKES
    loop.breakpoints.stop_at({loop.main_end, *path.stops})
    try:
        for row in range(len(results)):
            loop.takes_exceptions = True
            callers_registers = cpu.registers.copy()
            started = loop.timeline.now()
            yield from _to_the_stop(loop, path)
            _measure(loop, measured[row : row + 1])
            if not cpu.batch.undoes:  # in a stream, the main thread goes on from here in the next row
                shortest_latency = min(shortest_latency, int(measured["cycles"][row]))
                end = End.ARRIVED
                if row + 1 < len(results):
                    lead = int(shortest_latency * _LATEST_TICK * (row * _GOLDEN_RATIO % 1)) + 1
                    end = yield from _rest(loop, path, started, home, lead)
                loop.suspend_main(end)
                measured["stack"][row] = loop.stacks.deepest_in_row(loop.timeline.around)
            cpu.registers[:] = callers_registers
            cpu.jump(cpu.memory.return_address)
            loop.takes_exceptions = False  # no thread is running between two rows
            yield Leg()
    finally:
        loop.takes_exceptions = True
        loop.sleeper.most_wakes = MOST_WAKES
        loop.peripherals.access = Permission.CALL
        loop.breakpoints.stop_at(())
    measured["new_branches"] = results["new_branches"]
    results.view(np.uint8)[:] = measured.view(np.uint8)


def _to_the_stop(loop: RunLoop, path: InterruptPath) -> Legs:
    """Raise the interrupt, and run to the first stop after its handler has started."""
    leaving = loop.resume_main()
    if leftovers := loop.cpu.program.plan.dead_stack:
        _dirty_stacks(loop, leftovers)
    loop.timeline.around.registers.nvic.pending |= 1 << path.interrupt
    loop.exceptions.taken = 0
    while not loop.exceptions.taken >> path.interrupt & 1:
        yield Leg(leaving)
        _check_main_goes_on(loop)
        leaving = True


def _dirty_stacks(loop: RunLoop, leftovers: bytes) -> None:
    """Put the plan's leftovers below the stack pointer in use, and below the main one, where handlers run."""
    cpu = loop.cpu
    around = loop.timeline.around
    heap_end = around.heap[1]
    pointers = {0: int(cpu.registers[r.OTHER_SP]), around.stack_in_use: int(cpu.registers[cpu.isa.sp])}
    for number, pointer in pointers.items():
        stack = around.stacks[number]
        floor = max(stack.floor, heap_end if heap_end <= pointer else 0)
        size = min(len(leftovers), pointer - floor)
        if stack.is_exact and size > 0:
            cpu.memory.write(pointer - size, leftovers[-size:])


def _measure(loop: RunLoop, result: Array) -> None:
    """Take a row's counts and outputs at the stop, as the firmware may run on before the driver ends the row."""
    cpu = loop.cpu
    result["cycles"] = cpu.meter.cycles - cpu.batch.start_cycles
    result["instructions"] = cpu.meter.instructions - cpu.batch.start_instructions
    result["stack"] = loop.stacks.deepest_in_row(loop.timeline.around)
    for argument in cpu.program.plan.in_place:
        if argument.form.role is Role.OUTPUT:
            data = cpu.memory.read(argument.form.within[1], argument.form.nbytes)
            result.view(np.uint8)[argument.offset :][: len(data)] = np.frombuffer(data, np.uint8)


def _rest(loop: RunLoop, path: InterruptPath, started: int, home: int | None, lead: int) -> _LegsToAnEnd:
    """Run on from the stop until the next row's interrupt is due. This row's came at the time `started`.

    Without a period, the firmware first finishes: it sleeps, or is back at `home`, where the model found it. The next
    interrupt then comes `lead` cycles before a tick, since sooner or later one meets all the work that a tick starts.
    """
    if path.period is not None:
        return (yield from _run_until(loop, started + path.period))
    timeline = loop.timeline
    stops = {loop.main_end, *path.stops}
    homes = set() if home is None else {home} - stops
    if homes:
        loop.breakpoints.stop_at(stops | homes)
    end = yield from _run_until(loop, timeline.now() + _LONGEST_REST, homes)
    if homes:
        loop.breakpoints.stop_at(stops)
    loop.peripherals.settle(timeline.now())
    tick = timeline.around.registers.timers.next_interrupt()
    if tick is None or tick - lead <= timeline.now():
        return end
    return (yield from _run_until(loop, tick - lead))


def _run_until(loop: RunLoop, time: int, homes: set[int] | None = None) -> _LegsToAnEnd:
    """Run through any stops up to a time. With `homes`, also end at one of those addresses, or when the core sleeps."""
    while True:
        end = yield Leg(leaving=True, until=time, to_sleep=homes is not None)
        if end is not End.ARRIVED:
            return end
        _check_main_goes_on(loop)
        if homes and loop.cpu.position.pc in homes:
            return end


def _check_main_goes_on(loop: RunLoop) -> None:
    if loop.cpu.position.pc == loop.main_end:
        raise Stopped("the reset handler has returned")
