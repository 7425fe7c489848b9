"""Run calls and batches of predictions on a chip, and on copies of it where that is quicker."""

import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.emulator import copies
from harness.emulator.cpu import Blueprint
from harness.emulator.faults import explain
from harness.emulator.machine import Hung, Stopped
from harness.emulator.program import Program, make_program, place_buffers
from harness.emulator.system import paths, polling
from harness.emulator.system.chip import State, Surroundings, System
from harness.emulator.system.feeds import Feed
from harness.errors import Fault, HarnessError
from harness.firmware.image import Function
from harness.target.backend import LastRun, Setup

_MOST_PROGRAMS = 64  # that are kept
# Nominal seconds, by which work is shared out.
_ROW_SECONDS = 5e-8  # for a row, beside its instructions
_TRANSLATED_SECONDS = 2e-10  # for an instruction
_REFERENCE_SECONDS = 8e-9


class ModelRows(NamedTuple):
    """Rows for a model to run."""

    plan: Plan
    rows: Array
    setup: Setup
    stream: bool  # each row goes on from the state that the one before has left, and not from the model's start


class _Packed(NamedTuple):
    """The model that an executor was last given, and its pickled task."""

    setup: Setup
    program: Program
    task: bytes


class Batches:
    """Runs rows, turns a stopped machine into a Fault, and keeps count of what the rows have used."""

    def __init__(self, chip: System, blueprint: Blueprint, target_name: str) -> None:
        self.chip = chip
        self.image = blueprint.image
        self.target_name = target_name
        self.copies = copies.Copies(replace(blueprint, image=self.image.without_debug()))
        self._instruction_seconds = _TRANSLATED_SECONDS if blueprint.translate else _REFERENCE_SECONDS
        self._programs: dict[tuple[Plan, bytes | None, int, int], Program] = {}
        self._row_seconds: dict[Plan, float] = {}  # nominal ones, as each model last ran
        self._packed: _Packed | None = None
        # What `report_use` reports.
        self._stack_reserved = self.image.stack_reserved
        self._last_program: Program | None = None
        self._heap_bytes = 0
        self._stubs_run: set[int] = set()  # by address
        self._python_seconds = 0.0

    @property
    def chips(self) -> list[System]:
        """The chip and its copies."""
        return [self.chip, *self.copies.chips]

    def call(self, plan: Plan, rows: Array) -> Array:
        """Run rows from the present state, which they change, and return their results."""
        program = self._last_program = self.program(plan, None, self.chip.around)
        results = self.run_here(program, rows, None)
        self._heap_bytes = self.chip.heap_bytes
        return results

    def predict(self, run: ModelRows, searching: bool) -> Array:
        """Run a model's rows and return their results. The chip must be at the model's start.

        Once there is enough work, the host's other cores share rows that each start afresh.
        """
        cpu = self.chip.cpu
        plan, rows, setup, stream = run
        program = self.program_of(run)
        threads = 1
        if len(rows) > 1 and not (stream or cpu.profiler or cpu.observers or program.feeds):
            if plan not in self._row_seconds:
                return self._predict_after_first(run, searching)
            threads = self.copies.threads_for(len(rows), len(rows) * self._row_seconds[plan])
        task = copies.task_for(program, setup.constants, setup.start) if threads > 1 else None
        if task:
            results = self._share(replace(task, searching=searching), program, run, threads)
        else:
            with cpu.code.watching_for_new_edges(searching):
                results = self.run_here(program, rows, None if stream else setup.start)
            self._last_program = program
            self._heap_bytes = self.chip.heap_bytes
        if len(self._row_seconds) > _MOST_PROGRAMS:
            self._row_seconds.clear()
        self._row_seconds[plan] = _ROW_SECONDS + self._instruction_seconds * int(results["instructions"][-1])
        return results

    def submit(self, executor: Executor, run: ModelRows) -> Callable[[], Array | None]:
        """Start rows in an executor. The function returned waits for their results, or for None if one faulted."""
        setup = run.setup
        if self._packed is None or self._packed.setup is not setup:
            program = self.program_of(run)
            task = copies.task_for(program, setup.constants, setup.start)
            if task is None:
                raise HarnessError(
                    "a model with callbacks, register Inputs, an interrupt or tasks must run here; drop executor="
                )
            self._packed = _Packed(setup, program, self.copies.pack(task))
        packed = self._packed
        future = executor.submit(copies.run_elsewhere, packed.task, run.rows)

        def wait() -> Array | None:
            try:
                chunk = future.result()
            except Exception as error:
                raise HarnessError(f"the executor failed to run {run.plan.function.name}: {error!r}") from error
            return None if chunk is None else self._joined(packed.program, [chunk])

        weakref.finalize(wait, future.cancel)  # a check that has failed waits for no more
        return wait

    def program_of(self, run: ModelRows) -> Program:
        return self.program(run.plan, run.setup.constants, run.setup.start.surroundings)

    def program(self, plan: Plan, constants: bytes | None, around: Surroundings) -> Program:
        """Return the program for a plan that starts in these surroundings. A plain call has None for `constants`."""
        key = plan, constants, around.stack_pointer, around.heap[1]
        if program := self._programs.get(key):
            return program
        if len(self._programs) == _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        cpu = self.chip.cpu
        predicts = constants is not None
        buffers = place_buffers(plan, cpu.memory, predicts)
        stack = around.free_stack
        if isinstance(plan.function, paths.InterruptPath):
            stack = range(stack.stop & -8, stack.stop)  # the main thread moves on, so what is free now will not stay so
        self._programs[key] = make_program(plan, constants or b"", buffers, cpu.memory, cpu.registers, stack, predicts)
        return self._programs[key]

    def run_here(self, program: Program, rows: Array, undo_to: State | None) -> Array:
        """Run rows on the chip itself, as `System.run` does, but raise a Fault where that stops."""
        chip = self.chip
        cpu = chip.cpu
        feeds = self.connect_feeds(program, rows) if program.feeds else ()
        if cpu.core.chip:
            cpu.follow_flash_controller(chip.around.registers.values)
        try:
            results = chip.run(program, rows, undo_to)
        except Stopped as stopped:
            raise self.fault(stopped, program.plan.function) from None
        finally:
            if feeds:
                chip.peripherals.feeds = {}
        if cpu.code.is_counting:
            if chip.has_served:
                self._stubs_run |= chip.stubs_run
                self._python_seconds += chip.python_seconds
            for feed in feeds:
                if not feed.was_read:
                    name = program.plan.function.name
                    raise HarnessError(f"{name} never read {feed.form.name}, so it saw no input; correct at=")
        return results

    def connect_feeds(self, program: Program, rows: Array) -> list[Feed]:
        """Have the Inputs that arrive through peripheral registers come from these rows, and return their feeds."""
        feeds = [Feed(argument, rows, self.chip.cpu.batch) for argument in program.feeds]
        self.chip.peripherals.feeds = {feed.form.within.offset & -4: feed for feed in feeds}
        return feeds

    def fault(self, stopped: Stopped, called: Function, chip: System | None = None) -> Fault:
        """Return the Fault that explains why the chip, or this copy of it, has stopped."""
        chip = chip or self.chip
        fault = explain(stopped, chip.cpu, self.image, called, self.target_name)
        if isinstance(stopped, Hung):
            fault.args = (f"{fault}{polling.advice(chip, self.image)}",)
        return fault

    def report_use(self, last_run: LastRun, around: Surroundings) -> None:
        """Fill in what has been used since the last report, by rows that started in these surroundings."""
        last_run.heap_start = around.heap[0] or self.chip.heap_start
        last_run.heap_bytes = self._heap_bytes
        last_run.extra_seconds = self._python_seconds
        self._python_seconds = 0.0
        program = self._last_program
        if self._stack_reserved is None or program is None or around.has_tasks:
            last_run.stack_room = None  # the linker script's reserve is the main stack's, and says nothing of a task's
        elif program.plan.function.address == self.chip.path_start:
            last_run.stack_room = self._stack_reserved  # a path's depths count from the top of the stack already
        else:
            last_run.stack_room = self._stack_reserved - (self.chip.cpu.memory.layout.stack_top - program.entry_sp)
        if self._stubs_run or last_run.stubs:
            last_run.stubs = {stub.name: stub.cycles for at, stub in around.stubs.items() if at in self._stubs_run}
            self._stubs_run.clear()

    def recover(self, interrupted: bool) -> None:
        """Forget a run that has raised. One that was `interrupted` may have left the copies anywhere, so they go."""
        self._stubs_run.clear()
        self._python_seconds = 0.0
        if interrupted:
            self.copies.chips.clear()
        for chip in self.chips:
            chip.cpu.forget_program()

    def _predict_after_first(self, run: ModelRows, searching: bool) -> Array:
        """Run the first row alone, to learn what one costs, and then the rest."""
        first = self.predict(run._replace(rows=run.rows[:1]), searching)
        heap_bytes = self._heap_bytes
        try:
            rest = self.predict(run._replace(rows=run.rows[1:]), searching)
        except Fault as fault:
            fault.row += 1
            raise
        self._heap_bytes = max(self._heap_bytes, heap_bytes)
        return run.plan.joined([first, rest])

    def _share(self, task: copies.Task, program: Program, run: ModelRows, threads: int) -> Array:
        """Run rows on several threads, with the results of one, down to which row was the first to take an edge."""
        code = self.chip.cpu.code
        start = run.setup.start
        seen = code.seen_edges()
        try:
            chunks = self.copies.run(task, run.rows, threads, self.chip, program, start)
        except copies.ChunkFailed as failed:
            fault = self.fault(failed.stopped, program.plan.function, failed.chip)
            fault.row += failed.first_row
            raise fault from None
        results = self._joined(program, chunks)
        # Each chip has marked the rows that were new to it. Only those can be new to the search, so they run again.
        if task.searching and results["new_branches"].any():
            marked = np.flatnonzero(results["new_branches"])
            code.forget_seen(but=seen)
            output = self.chip.output
            self.chip.output = bytearray()
            code.set_counting(False)
            try:
                with code.watching_for_new_edges(True):
                    results["new_branches"][marked] = self.run_here(program, run.rows[marked], start)["new_branches"]
            finally:
                code.set_counting(True)
                self.chip.output = output
        return results

    def _joined(self, program: Program, chunks: list[copies.ChunkResults]) -> Array:
        """Take over what the chunks have printed and used, and return their results as one array."""
        self.chip.output += b"".join(chunk.output for chunk in chunks)
        self._python_seconds += sum(chunk.python_seconds for chunk in chunks)
        self._stubs_run.update(*(chunk.stubs for chunk in chunks))
        self._last_program = program
        self._heap_bytes = max(chunk.heap_bytes for chunk in chunks)
        return program.plan.joined(chunk.records for chunk in chunks)
