"""Run calls and batches of predictions on a chip, and on copies of it where that is quicker."""

import weakref
from collections import Counter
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
from harness.firmware.image import Function, Image
from harness.target.backend import Setup

_MOST_PROGRAMS = 64
# Nominal seconds, by which work is shared out.
_ROW_SECONDS, _TRANSLATED_SECONDS, _REFERENCE_SECONDS = 5e-8, 2e-10, 8e-9  # the last two for an instruction


class _Packed(NamedTuple):
    """The model that an executor was last given."""

    setup: Setup
    program: Program
    task: bytes


class Batches:
    def __init__(self, chip: System, blueprint: Blueprint, image: Image, target: str) -> None:
        self.copies = copies.Copies(replace(blueprint, image=image.without_debug()))
        self.heap_bytes = 0  # the most that the last run had
        self.stack_above = 0  # the bytes of stack that were in use as its rows started
        self.stubs_run: set[int] = set()  # by address, since the caller last emptied this
        self.python_seconds = 0.0  # likewise; see `System.python_seconds`
        self._chip = chip
        self._image = image
        self._target = target
        self._instruction_seconds = _TRANSLATED_SECONDS if blueprint.translate else _REFERENCE_SECONDS
        self._programs: dict[tuple[Plan, bytes | None, int, int], Program] = {}
        self._row_seconds: dict[Plan, float] = {}  # as each model last ran
        self._packed: _Packed | None = None

    def call(self, plan: Plan, rows: Array) -> Array:
        program = self.program(plan, None, self._chip.around)
        results = self.run_here(program, rows, None)
        self._note(program, self._chip.heap_bytes)
        return results

    def predict(self, plan: Plan, rows: Array, setup: Setup, stream: bool, searching: bool) -> Array:
        """The chip is at the model's start. Once there is enough work, other cores share rows that start afresh."""
        chip, start = self._chip, setup.start
        program = self.program(plan, setup.constants, start.surroundings)
        threads = 1
        if len(rows) > 1 and not (stream or chip.cpu.profiler or chip.cpu.observers or program.feeds):
            if plan not in self._row_seconds:
                return self._predict_after_first(plan, rows, setup, searching)
            threads = self.copies.threads_for(len(rows), len(rows) * self._row_seconds[plan])
        if threads > 1 and (task := copies.task_for(program, setup.constants, start)):
            results = self._share(task, program, rows, start, threads, searching)
        else:
            with chip.cpu.code.watching_for_new_edges(searching):
                results = self.run_here(program, rows, None if stream else start)
            self._note(program, chip.heap_bytes)
        if len(self._row_seconds) > _MOST_PROGRAMS:
            self._row_seconds.clear()
        self._row_seconds[plan] = _ROW_SECONDS + self._instruction_seconds * int(results["instructions"][-1])
        return results

    def submit(self, executor: Executor, plan: Plan, rows: Array, setup: Setup) -> Callable[[], Array | None]:
        """The result waits for the rows. It gives None if one has faulted."""
        if self._packed is None or self._packed.setup is not setup:
            program = self.program(plan, setup.constants, setup.start.surroundings)
            if (task := copies.task_for(program, setup.constants, setup.start)) is None:
                raise HarnessError(
                    "a model with callbacks, register Inputs, an interrupt or tasks must run here; drop executor="
                )
            self._packed = _Packed(setup, program, self.copies.pack(task))
        packed = self._packed
        future = executor.submit(copies.run_elsewhere, packed.task, rows)

        def wait() -> Array | None:
            try:
                part = future.result()
            except Exception as error:
                raise HarnessError(f"the executor failed to run {plan.function.name}: {error!r}") from error
            return None if part is None else self._joined(packed.program, [part])

        weakref.finalize(wait, future.cancel)  # a check that has failed waits for no more
        return wait

    def program(self, plan: Plan, constants: bytes | None, around: Surroundings) -> Program:
        """A plain call has None for its constants."""
        key = plan, constants, around.stack_pointer, around.heap[1]
        if key not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            cpu = self._chip.cpu
            predicts = constants is not None
            buffers = place_buffers(plan, cpu.memory, predicts)
            stack = around.free_stack
            if isinstance(
                plan.function, paths.InterruptPath
            ):  # the main thread moves on, and what is free now will not stay so
                stack = range(stack.stop & -8, stack.stop)
            self._programs[key] = make_program(
                plan, constants or b"", buffers, cpu.memory, cpu.registers, stack, predicts
            )
        return self._programs[key]

    def run_here(self, program: Program, rows: Array, undo_to: State | None) -> Array:
        chip, function = self._chip, program.plan.function
        feeds = {feed.form.within[1] & -4: Feed(feed, rows, chip.cpu.batch) for feed in program.feeds}
        chip.peripherals.feeds = feeds
        chip.cpu.follow_flash_controller(chip.around.registers.values)
        try:
            results = chip.run(program, rows, undo_to)
        except Stopped as stopped:
            raise self.fault(stopped, function) from None
        finally:
            chip.peripherals.feeds = {}
        if chip.has_served and chip.cpu.code.is_counting:
            self.stubs_run |= chip.stubs_run
            self.python_seconds += chip.python_seconds
        for feed in feeds.values():
            if not (feed.was_read or not chip.cpu.code.is_counting):
                raise HarnessError(f"{function.name} never read {feed.form.name}, so it saw no input; correct at=")
        return results

    def fault(self, stopped: Stopped, called: Function, chip: System | None = None) -> Fault:
        chip = chip or self._chip
        fault = explain(stopped, chip.cpu, self._image, called, self._target)
        if isinstance(stopped, Hung):
            fault.args = (f"{fault}{polling.advice(chip, self._image)}",)
        return fault

    def recover(self, interrupted: bool) -> None:
        """After a run that has not ended well. One that was `interrupted` may have left the copies anywhere."""
        if interrupted:
            self.copies.chips.clear()
        for chip in (self._chip, *self.copies.chips):
            chip.cpu.forget_program()

    def runs(self) -> Counter[int]:
        """How often each instruction has been reached, by address."""
        return sum((chip.cpu.code.runs() for chip in self.copies.chips), self._chip.cpu.code.runs())

    def forget_seen(self) -> None:
        for chip in (self._chip, *self.copies.chips):
            chip.cpu.code.forget_seen()

    def _share(
        self, task: copies.Task, program: Program, rows: Array, start: State, threads: int, searching: bool
    ) -> Array:
        """The results are those that one core would give, down to which row was the first to take an edge."""
        code = self._chip.cpu.code
        seen = code.seen_edges()
        try:
            parts = self.copies.run(replace(task, searching=searching), rows, threads, self._chip, program, start)
        except copies.Failed as failed:
            fault = self.fault(failed.stopped, program.plan.function, failed.chip)
            fault.row += failed.first_row
            raise fault from None
        results = self._joined(program, parts)
        # Each chip has marked the rows that were new to it. Only those can be new to the search.
        if searching and len(marked := np.flatnonzero(results["new_branches"])):
            code.forget_seen(but=seen)
            output, self._chip.output = self._chip.output, bytearray()
            code.set_counting(False)
            try:
                with code.watching_for_new_edges(True):
                    results["new_branches"][marked] = self.run_here(program, rows[marked], start)["new_branches"]
            finally:
                code.set_counting(True)
                self._chip.output = output
        return results

    def _predict_after_first(self, plan: Plan, rows: Array, setup: Setup, searching: bool) -> Array:
        """The first row tells what one costs."""
        first = self.predict(plan, rows[:1], setup, False, searching)
        heap_bytes = self.heap_bytes
        try:
            rest = self.predict(plan, rows[1:], setup, False, searching)
        except Fault as fault:
            fault.row += 1
            raise
        self.heap_bytes = max(self.heap_bytes, heap_bytes)
        return plan.joined([first, rest])

    def _joined(self, program: Program, parts: list[copies.Part]) -> Array:
        self._chip.output += b"".join(part.output for part in parts)
        self.python_seconds += sum(part.python_seconds for part in parts)
        self.stubs_run.update(*(part.stubs for part in parts))
        self._note(program, max(part.heap_bytes for part in parts))
        return program.plan.joined(part.records for part in parts)

    def _note(self, program: Program, heap_bytes: int) -> None:
        self.heap_bytes = heap_bytes
        is_path = program.plan.function.address == self._chip.path_start  # its depths count from the top already
        self.stack_above = 0 if is_path else self._chip.cpu.memory.layout.stack_top - program.entry_sp
