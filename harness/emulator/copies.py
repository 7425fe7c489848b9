"""Run the rows of a batch in copies of the chip: on the host's other cores, or through an executor.

Every row starts from one state, with its buffers at the same addresses, so where it runs changes nothing. A *chunk*
is the consecutive rows that one copy takes at a time.
"""

import itertools
import math
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.emulator.cpu import Blueprint
from harness.emulator.machine import Stopped
from harness.emulator.memory import Buffer
from harness.emulator.program import Program, make_program
from harness.emulator.system.chip import State, System
from harness.emulator.system.paths import InterruptPath
from harness.errors import HarnessError

_CHUNKS_PER_THREAD = 8  # so that a thread that starts late or shares its core holds nothing up
# Nominal seconds.
_SECONDS_PER_THREAD = 0.004  # the least work that pays for a thread
_SECONDS_PER_COPY = 0.1  # of all batches so far, before another chip is worth making and decoding the code for


class ChunkResults(NamedTuple):
    """What a chunk has given and used."""

    records: Array  # the result records, as bytes
    heap_bytes: int
    output: bytes  # printed through semihosting
    stubs: frozenset[int]  # the addresses of those that ran
    python_seconds: float  # see `System.python_seconds`


@dataclass(frozen=True, eq=False)
class Task:
    """All that a copy needs in order to run a model's rows."""

    plan: Plan
    constants: bytes
    buffers: tuple[Buffer, ...]
    start: State
    searching: bool = False

    def prepare(self, chip: System) -> Callable[[Array], ChunkResults]:
        """Put a chip at the model's start, and return a function that runs a chunk on it."""
        cpu = chip.cpu
        around = self.start.surroundings
        for address in around.registers.rules or ():
            cpu.memory.map_devices(address, address + 4)
        chip.load(self.start)
        chip.cpu.follow_flash_controller(chip.around.registers.values)
        program = make_program(
            self.plan, self.constants, self.buffers, cpu.memory, cpu.registers, around.free_stack, True
        )
        return partial(_run, chip, program, self.start, self.searching)


class ChunkFailed(Exception):
    """A row of the chunk that starts at `first_row` has stopped. Its chip is as that row left it."""

    def __init__(self, stopped: Stopped, chip: System, first_row: int) -> None:
        self.stopped = stopped
        self.chip = chip
        self.first_row = first_row


def host_threads() -> int:
    """Return how many cores this process may use, shared out among pytest-xdist's workers."""
    if given := os.environ.get("MCU_HARNESS_THREADS"):
        if not given.isdecimal() or not int(given):
            raise HarnessError(f"MCU_HARNESS_THREADS is a whole number of at least 1, got {given!r}")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)


def task_for(program: Program, constants: bytes, start: State) -> Task | None:
    """Return the task for a model, stripped of all that cannot be pickled, or None if no copy can run its rows."""
    if program.feeds or start.surroundings.stays_here or isinstance(program.plan.function, InterruptPath):
        return None
    plan = replace(program.plan, function=replace(program.plan.function, signature=None))
    return Task(plan, constants, program.buffers, replace(start, surroundings=replace(start.surroundings, main=None)))


class Copies:
    """The chips for the host's other cores, each made when there is first enough work for it."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self.chips: list[System] = []
        self._seconds = 0.0

    def threads_for(self, rows: int, seconds: float) -> int:
        """Return how many threads should share a batch that would take one thread this long."""
        if seconds < 2 * _SECONDS_PER_THREAD:
            return 1
        self._seconds += seconds
        return int(min(rows, seconds / _SECONDS_PER_THREAD, 1 + self._seconds / _SECONDS_PER_COPY, host_threads()))

    def run(
        self, task: Task, rows: Array, threads: int, first: System, program: Program, state: State
    ) -> list[ChunkResults]:
        """Run the rows in chunks, and return their results in order.

        The `first` chip runs on this thread. It must be in `state`, which is the task's start, and own `program`.
        """
        self.chips += [System(self._blueprint) for _ in range(threads - 1 - len(self.chips))]
        others = self.chips[: threads - 1]
        size = math.ceil(len(rows) / (_CHUNKS_PER_THREAD * threads))
        starts = itertools.count(0, size)
        chunks: dict[int, ChunkResults] = {}
        failures: list[ChunkFailed] = []

        def work(chip: System, run: Callable[[Array], ChunkResults]) -> None:
            while not failures:  # chunks are taken in order, so those before a failure are all finished
                start = next(starts)
                if start >= len(rows):
                    return
                try:
                    chunks[start] = run(rows[start : start + size])
                except Stopped as stopped:
                    failures.append(ChunkFailed(stopped, chip, start))

        with ThreadPoolExecutor(len(others)) as pool:
            try:
                futures = [pool.submit(work, chip, task.prepare(chip)) for chip in others]
                work(first, partial(_run, first, program, state, task.searching))
                for future in futures:
                    future.result()
            except BaseException as error:
                for chip in others:
                    chip.cpu.cancel(error)
                raise
        if failures:
            raise min(failures, key=lambda failure: failure.first_row)
        return [chunks[start] for start in sorted(chunks)]

    def pack(self, task: Task) -> bytes:
        """Return a task and the chip's blueprint in the form that `run_elsewhere` takes."""
        return pickle.dumps((task, self._blueprint))


_last = threading.local()  # a worker keeps its chip, and the code that it has decoded


def run_elsewhere(packed: bytes, rows: Array) -> ChunkResults | None:
    """Run a chunk in an executor's worker. Return None after a fault, which the caller then repeats to explain it."""
    if getattr(_last, "packed", None) != packed:
        task, blueprint = pickle.loads(packed)
        _last.run = task.prepare(System(blueprint))
    _last.packed = None  # a chip that stops halfway is of no more use
    try:
        chunk: ChunkResults = _last.run(np.array(rows))
    except Stopped:
        return None
    _last.packed = packed
    return chunk


def _run(chip: System, program: Program, start: State, searching: bool, rows: Array) -> ChunkResults:
    output = chip.output
    chip.output = bytearray()
    try:
        with chip.cpu.code.watching_for_new_edges(searching):
            records = chip.run(program, rows, start).view(np.uint8)
        return ChunkResults(
            records, chip.heap_bytes, bytes(chip.output), frozenset(chip.stubs_run), chip.python_seconds
        )
    finally:
        chip.output = output
