"""Run a fixed list of rows, which is a sweep or a data set, in chunks."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from harness.calling.values import Array
from harness.checks.trial import Trial, failed_rows
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.results import Results

_MOST_TASKS = 64  # that an executor holds at once
_LONG_SCAN_ROWS = 1 << 18  # from here on, it pays to arrange threads
_SMALL_ROW_VALUES = 256  # of inputs and outputs together


class FailingChunk(NamedTuple):
    """The first chunk of a scan in which rows fail."""

    batch: Batch
    failed: list[int]  # indices in the batch
    indices: Array  # of each row of the batch, among all those of the scan


class _Waiting(NamedTuple):
    """A chunk that has been made but not yet judged."""

    batch: Batch  # its valid rows
    indices: Array  # of each of those, among all the rows of the scan
    wait: Callable[[], Results] | None  # returns its results, if it has been started elsewhere


def scan(trial: Trial, total: int, make: Callable[[int, int], Batch]) -> FailingChunk | None:
    """Run `total` rows in chunks, or as one stream, until some fail. `make(start, stop)` gives a range of them."""
    model = trial.model
    with contextlib.ExitStack() as stack:
        thread = None
        if total >= _LONG_SCAN_ROWS and trial.rule.reference and not trial.stream:
            if sum(spec.size for spec in (*model.inputs, *model.outputs)) <= _SMALL_ROW_VALUES:
                # On such thin matrices, BLAS's threads gain nothing, and they spin on the cores while they wait.
                stack.enter_context(threadpool_limits(1, "blas"))
            # The user's own code, which is the reference and any callbacks, stays in the user's thread.
            if Capability.NO_LATENCY in model.target.has and not model.assumptions and not trial.executor:
                thread = ThreadPoolExecutor(1)
                stack.callback(thread.shutdown, cancel_futures=True)
        return _run_chunks(trial, total, make, thread)


def _run_chunks(
    trial: Trial, total: int, make: Callable[[int, int], Batch], thread: ThreadPoolExecutor | None
) -> FailingChunk | None:
    """With a `thread`, the firmware runs the next chunk there while the reference works on this one.

    The first chunk is small and runs alone, to learn what a row costs. That fixes the size of all the others, so that
    the same failure is found with and without an executor.
    """

    def start_elsewhere(batch: Batch) -> Callable[[], Results] | None:
        if trial.rule.needs_layers:  # only a run by the trial itself looks at them
            return None
        if trial.executor:
            return trial.model.submit(trial.executor, *batch)
        return thread.submit(trial.model.run, *batch).result if thread and knows_cost else None

    trial.progress.total = total
    waiting: deque[_Waiting] = deque()
    most_waiting = 1
    knows_cost = False
    size = total if trial.stream else trial.chunk_rows()
    start = 0
    while True:
        while start < total and len(waiting) < most_waiting:
            stop = min(start + size, total)
            batch, rows = trial.admit(make(start, stop))
            trial.progress.update(stop - start - len(batch[0]))
            if len(batch[0]):
                indices = np.arange(start, stop) if rows is None else start + rows
                waiting.append(_Waiting(batch, indices, start_elsewhere(batch)))
            elif not knows_cost:  # skipping is quick, so look further ahead for the first valid row
                size = min(2 * size, trial.most_rows)
            start = stop
        if not waiting:
            return None
        chunk = waiting.popleft()
        trial.announce(chunk.batch, chunk.indices)
        if failed := failed_rows(trial.run(chunk.batch, counts=True, wait=chunk.wait)):
            return FailingChunk(chunk.batch, failed, chunk.indices)
        if not knows_cost:
            knows_cost = True
            size = trial.chunk_rows()
            if trial.executor:
                most_waiting = _MOST_TASKS
            elif thread:
                most_waiting = 2
