"""Run a fixed list of rows, a sweep or a data set, in chunks."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from harness.calling.values import Array
from harness.checks.trial import Trial
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.results import Results

_MOST_TASKS = 64  # that an executor holds at once
_LONG_SCAN_ROWS = 1 << 18
_SMALL_ROW_VALUES = 256


class Failing(NamedTuple):
    """The first chunk of a scan in which rows fail."""

    batch: Batch
    failed: list[int]
    indices: Array  # of its rows, among all those of the scan


def scan(trial: Trial, total: int, make: Callable[[int, int], Batch]) -> Failing | None:
    """Run `total` rows in chunks, or as one stream."""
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
        return _scan(trial, total, make, thread)


def _scan(
    trial: Trial, total: int, make: Callable[[int, int], Batch], thread: ThreadPoolExecutor | None
) -> Failing | None:
    """With a `thread`, the firmware runs the next chunk there while the reference works on this one."""

    def started(batch: Batch) -> Callable[[], Results] | None:
        if trial.rule.needs_layers:  # only this process can look at them
            return None
        if trial.executor:
            return trial.model.submit(trial.executor, *batch)
        return thread.submit(trial.model.run, *batch).result if thread and has_run else None

    ahead = _MOST_TASKS if trial.executor else 2 if thread else 1
    trial.progress.total = total
    waiting: deque[tuple[int, Array | None, Batch, Callable[[], Results] | None]] = deque()
    start = 0
    size = total if trial.stream else trial.chunk_rows()
    has_run = False
    while start < total or waiting:
        while start < total and len(waiting) < (ahead if has_run else 1):
            stop = min(start + size, total)
            batch, rows = trial.admit(make(start, stop))
            trial.progress.update(stop - start - len(batch[0]))
            if len(batch[0]):
                waiting.append((start, rows, batch, started(batch)))
            elif not has_run:  # no row has told what one costs yet, and skipping is quick
                size = min(2 * size, trial.most_rows)
            start = stop
        if not waiting:
            break
        first, rows, batch, wait = waiting.popleft()
        indices = first + (np.arange(len(batch[0])) if rows is None else rows)
        trial.announce(batch, indices)
        if failed := trial.failed_rows(trial.run(batch, True, wait)):
            return Failing(batch, failed, indices)
        if not has_run:  # fixed from here on, so that the same failure is found with and without an executor
            size = trial.chunk_rows()
            has_run = True
    return None
