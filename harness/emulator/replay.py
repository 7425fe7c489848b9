"""One call or batch of the emulator, run again under a debugger: forwards, and by repeating it, backwards."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.emulator import hold, reruns
from harness.emulator.batches import Batches
from harness.emulator.core_view import CoreView
from harness.emulator.machine import Held, Hung, Step, Stop, Stopped
from harness.emulator.system.chip import State
from harness.firmware.image import Image
from harness.gdb.packets import PointKind, Refused, StopPoint
from harness.gdb.server import Halt, RecordingEnd, RegisterDescription, Signal
from harness.native import address_of
from harness.text import as_text

_SLICE = 1_000_000  # instructions between two looks for Ctrl-C
_ACCESSES = {PointKind.WRITE: hold.WRITES, PointKind.READ: hold.READS, PointKind.ACCESS: hold.READS | hold.WRITES}


@dataclass(frozen=True, eq=False)
class RepeatableRows:
    """All that is needed to repeat rows that an emulator has run, even after it has been closed."""

    batches: Batches
    plan: Plan
    rows: Array
    start: State
    constants: bytes | None  # None for a plain call
    stream: bool

    @property
    def image(self) -> Image:
        return self.batches.image


recorder: Callable[[RepeatableRows], None] | None = None  # if set, it hears of every run before that starts


@contextlib.contextmanager
def replaying(run: RepeatableRows, row: int) -> Iterator["Replay"]:
    """Hold a run at the first instruction of one row. Afterwards the emulator is as it was."""
    chip = run.batches.chip
    cpu = chip.cpu
    present = chip.save()
    rows = run.rows[: row + 1] if run.stream else run.rows[row : row + 1]
    cpu.machine.hold.active = True
    cpu.code.set_debugged(True)
    try:
        with reruns.unnoticed(chip, translates=False):
            yield Replay(replace(run, rows=rows.copy()))
    finally:
        cpu.machine.hold.active = False
        cpu.code.set_debugged(False)
        cpu.forget_program()
        chip.peripherals.feeds = {}
        chip.load(present)


class Replay(CoreView):
    """A debuggee that starts at its run's last row. Clocks (see hold.py) count from the start of the first row.

    GDB expects a watchpoint to stop the core just short of the access, and then steps over that itself.
    """

    goes_backwards = True

    def __init__(self, run: RepeatableRows) -> None:
        super().__init__(run.batches.chip)
        self._run = run
        self._hold = self.cpu.machine.hold
        self._program = run.batches.program(run.plan, run.constants, run.start.surroundings)
        self._repeats = not run.start.surroundings.calls_python  # a rerun is sure to do the same
        self._points: list[StopPoint] = []
        self._edits: list[tuple[int, Callable[[], None]]] = []  # what the user has changed, and at which clock
        self._printed = 0  # the bytes of the firmware's output that GDB has been given
        self._ending: Halt | None = None  # how the run has ended, once it has
        self._fault_site: int | None = None
        self._is_past_the_fault = False  # the instruction at fault has begun, and can be undone
        self._restart()
        self._go_to_last_row()
        self._printed = len(self.chip.output)

    def _go_to_last_row(self) -> None:
        run = self._run
        entry = StopPoint(PointKind.HARDWARE, run.plan.function.address, 2)
        while self.cpu.batch.row < len(run.rows) - 1 and not self._ending:
            self._advance(self._clock + 1)
            self._advance(self._clock + _SLICE, [entry])
        row_start = self.cpu.batch.start_instructions - self._first_clock
        if self._clock > row_start:  # a model that starts with an interrupt has no entry to stop at
            self._go_to(row_start)

    @property
    def pc(self) -> int:
        return super().pc if self._fault_site is None else self._fault_site

    def insert(self, point: StopPoint) -> None:
        self._points.append(point)

    def remove(self, point: StopPoint) -> None:
        self._points.remove(point)

    def write(self, address: int, data: bytes) -> None:
        self._edit(partial(super().write, address, data))

    def write_register(self, register: RegisterDescription, data: bytes) -> None:
        if data != self.read_register(register):
            self._edit(partial(super().write_register, register, data))

    def jump(self, address: int) -> None:
        if self.cpu.position.step:  # the rest of the block will not run, and the clock must not count it
            self.cpu.meter.instructions -= Step.from_address(self.cpu.position.step).remaining
            self.cpu.meter.cycles -= self.cpu.code.cycles_from(self.pc)
        super().jump(address)
        self._ending = self._fault_site = None

    def monitor(self, command: str) -> str:
        if command != "cycles":
            raise Refused("the only monitor command is `cycles`; to start again, use reverse-continue")
        return f"{self._spent()} since the entry of {self._run.plan.function.name}\n"

    def resume(self, steps: bool, backwards: bool, is_interrupted: Callable[[], bool]) -> Halt:
        if backwards and not self._repeats:
            text = "This run cannot go backwards, as a Python stub or register might answer differently next time.\n"
            return Halt(recording_end=RecordingEnd.BEGIN, text=text)
        if not backwards:
            halt = self._run_on(steps, is_interrupted)
        elif steps:
            halt = self._step_back()
        else:
            halt = self._run_back()
        printed = as_text(self.chip.output[self._printed :])
        self._printed = max(self._printed, len(self.chip.output))
        return halt._replace(text=printed + halt.text)

    def _run_on(self, steps: bool, is_interrupted: Callable[[], bool]) -> Halt:
        if self._ending:
            return Halt(recording_end=RecordingEnd.END)
        while True:
            until = self._clock + (1 if steps else _SLICE)
            point = self._advance(until, self._points)
            if self._ending:
                return self._end(self._ending, steps)
            if point and self._clock < until:
                return Halt(watched=point if point.watches_data else None)
            if steps:
                return Halt()
            if is_interrupted():
                return Halt(Signal.INTERRUPT)

    def _end(self, ending: Halt, steps: bool) -> Halt:
        """Return the halt that tells GDB how the run has ended. After a fault, go to the instruction at fault."""
        if ending.signal is Signal.FAULT:
            if self._is_past_the_fault:  # the faulting instruction may have changed registers
                self._go_to(self._clock - 1)
            return ending
        is_awaited = steps or any(point.address == self.pc for point in self._points)  # as by `finish`
        return ending._replace(recording_end=None if is_awaited else RecordingEnd.END)

    def _step_back(self) -> Halt:
        """Go back one instruction, unless that would undo an access that is watched."""
        now = self._clock
        if now == 0:
            return Halt(recording_end=RecordingEnd.BEGIN)
        self._go_to(now - 1)
        watched = self._advance(now - 1, [point for point in self._points if point.watches_data])
        if watched:
            self._advance(now)
        return Halt(watched=watched)

    def _run_back(self) -> Halt:
        """Repeat the run to learn which point it met last, and then repeat it up to there."""
        point = None
        if self._clock and self._points:
            point = self._go_to(self._clock - 1, self._points)
        if point is None:
            self._go_to(0)
            return Halt(recording_end=RecordingEnd.BEGIN)
        hit = self._hold.hit_clock - self._first_clock
        self._go_to(hit + 1 if point.watches_data else hit)  # going backwards, "just short of it" is after the access
        return Halt(watched=point if point.watches_data else None)

    def _go_to(self, clock: int, noted: Sequence[StopPoint] = ()) -> StopPoint | None:
        """Run from the start to a clock, and return the last of the points that it met. Later edits are dropped."""
        self._edits = [(when, edit) for when, edit in self._edits if when <= clock]
        self._restart()
        point = None
        for when, edit in self._edits:
            point = self._advance(when, noted, passes=True) or point
            edit()
        return self._advance(clock, noted, passes=True) or point

    def _edit(self, edit: Callable[[], None]) -> None:
        edit()
        self._edits.append((self._clock, edit))

    def _restart(self) -> None:
        run = self._run
        chip = self.chip
        cpu = self.cpu
        chip.load(run.start)
        chip.output = bytearray()
        run.batches.connect_feeds(self._program, run.rows)
        chip.peripherals.bars.filled = self._program.written
        cpu.forget_program()
        chip.begin(isolated=False)
        cpu.start_batch(self._program, run.rows, None)
        self._first_clock = cpu.meter.instructions
        self._hold.clock = self._first_clock - 1
        self._hold.hit_clock = -1
        self._clock = 0
        self._ending = None
        self._fault_site = None
        self._is_past_the_fault = False
        self._advance(0)

    def _advance(self, until: int, points: Sequence[StopPoint] = (), passes: bool = False) -> StopPoint | None:
        """Run to a clock or the end, or unless `passes`, to one of the points. Return the last point met."""
        if self._ending:
            return None
        record = self._hold
        # Of two points at one instruction the later counts. That must be the breakpoint, which GDB then steps over.
        points = sorted(points, key=lambda point: not point.watches_data)
        table = (hold.HoldPoint * len(points))(*map(_hold_point, points))
        record.points = address_of(table)
        record.point_count = len(points)
        record.until = self._first_clock + until
        record.passes = passes
        record.hit = -1
        if not passes:
            record.hit_clock = -1
        try:
            self.chip.advance()
            self._clock = self.cpu.meter.instructions - self._first_clock
            self._ending = Halt(text=f"{self._run.plan.function.name} has returned after {self._spent()}.\n")
        except Held:
            self._clock = record.clock - self._first_clock
        except Stopped as stopped:
            # A jump to where there is no code may still be stopped at. The calls that GDB makes return to such a place.
            self._clock = self.cpu.meter.instructions - self._first_clock
            there = [point for point in points if point.address == self.cpu.position.pc and not point.watches_data]
            has_jumped = self.cpu.machine.stop == Stop.NEW_EDGE
            if has_jumped and there and not passes:
                return there[0]
            if not (has_jumped and self._clock == until):
                self._note_fault(stopped)
        return points[record.hit] if record.hit >= 0 else None

    def _note_fault(self, stopped: Stopped) -> None:
        fault = self._run.batches.fault(stopped, self._run.plan.function)
        self._clock = self._hold.clock + 1 - self._first_clock
        self._ending = Halt(Signal.FAULT, text=as_text(f"{fault.cause}\n  in {fault.place}\n".encode()))
        self._fault_site = fault.address
        self._is_past_the_fault = self._repeats and self._clock > 0 and not isinstance(stopped, Hung)

    def _spent(self) -> str:
        """Describe the counts of the row up to the present instruction."""
        cpu = self.cpu
        cycles = cpu.meter.cycles - cpu.batch.start_cycles
        if cpu.position.step and self._fault_site is None:  # the rest of the block has been paid for in advance
            cycles -= cpu.code.cycles_from(self.pc)
        instructions = f"{self._first_clock + self._clock - cpu.batch.start_instructions:,} instructions"
        return f"{cycles:,} cycles and {instructions}" if cpu.core.is_modelled else instructions


def _hold_point(point: StopPoint) -> hold.HoldPoint:
    return hold.HoldPoint(point.address, point.address + point.size, _ACCESSES.get(point.kind, hold.RUNS))
