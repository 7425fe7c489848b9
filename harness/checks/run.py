"""Run a check on the inputs that the user asked for."""

import contextlib
import datetime
import numbers
import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from tqdm import tqdm

from harness.calling.values import is_finite
from harness.checks.context import context
from harness.checks.failure import report
from harness.checks.inputs import MAX_ALL_INPUTS, count_inputs, enumerate_inputs
from harness.checks.search import search
from harness.checks.shrink import shrink
from harness.checks.trial import Batch, Found, Rule, Summary, Trial
from harness.errors import CheckFailed, HarnessError
from harness.results import Results
from harness.sensors.recordings import load
from harness.target import Model

_SEARCH_ROWS, _STRATEGY_EXAMPLES, _SEARCH_SECONDS = 1 << 19, 1000, 5  # at an effort of 1; the seconds are nominal
_FEWEST_ROWS, _FEWEST_ON_A_LINE = 100, 10
_MOST_SWEEP_SECONDS = 120  # on a serial line
_MOST_TASKS = 64  # that an executor holds at once
_STREAM_LENGTHS = (64, 4096)  # short ones to climb on, and long ones for sums that creep


def run_check(
    model: Model,
    rule: Rule,
    conclude: Callable[[], None] | None = None,
    /,
    *,
    inputs: Any = None,
    stream: bool = False,
    seed: int | None = None,
    examples: int | None = None,
    effort: float = 1,
    executor: Executor | None = None,
) -> Summary:
    for name, value, least in (("seed", seed, 0), ("examples", examples, 1)):
        if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
            raise HarnessError(f"{name} must be a whole number of at least {least}, got {value!r}")
    if not (is_finite(effort) and effort > 0):
        raise HarnessError(f"effort must be a positive number, got {effort!r}")
    trial = Trial(model, rule, stream)
    everything = isinstance(inputs, str) and inputs == "all"
    if executor is not None and not isinstance(executor, Executor):
        raise HarnessError(
            f"executor= takes a concurrent.futures.Executor, such as Dask's get_executor(); got {executor!r:.60}"
        )
    if executor is not None and (stream or inputs is None or is_strategy(inputs)):
        raise HarnessError('in a stream or a search each step needs the last; give executor= a data set or "all"')
    trial.executor = executor
    watched = context.watcher.checking(trial, inputs is None) if context.watcher else contextlib.nullcontext()
    with watched as earlier_seed, _progress_bar(model) as trial.progress:
        if inputs is None or everything or is_strategy(inputs):
            name = f"{rule.name} of {model.name}{' as a stream' * stream}"
            key = context.saved.next_check(name) if context.saved else None
            _replay_saved(trial, key)
            try:
                if everything:
                    _sweep(trial)
                else:
                    _explore(trial, inputs, earlier_seed if seed is None else seed, examples, effort * context.effort)
            except CheckFailed as failure:
                failure.saved_as = key
                raise
        else:
            _replay(trial, given_batch(model, inputs))
        if not trial.summary.inputs_tried:
            raise HarnessError(f"the check of {model.name} saw no input; give it at least one")
        if conclude:
            conclude()
    return trial.summary


def is_strategy(inputs: Any) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")  # if it was never imported, `inputs` is no strategy
    return strategies is not None and isinstance(inputs, strategies.SearchStrategy)


def given_batch(model: Model, inputs: Any) -> Batch:
    """Arrays, or the paths of recordings."""
    parts = inputs if isinstance(inputs, tuple) and len(model.inputs) == len(inputs) > 1 else (inputs,)
    if isinstance(inputs, str) and "." not in inputs:
        raise HarnessError(
            f'inputs= takes a Hypothesis strategy, an array, a file of recordings or "all"; got {inputs!r}'
        )
    loaded = [
        load(p, spec) if isinstance(p, str | os.PathLike) else p for p, spec in zip(parts, model.inputs, strict=False)
    ]
    return model.batches(*loaded)


def _progress_bar(model: Model) -> Any:
    """Shows itself after two seconds, and redraws seldom where it goes to a log."""
    file = context.progress_file or sys.stderr
    interval = 0.2 if file.isatty() else 2
    return tqdm(desc=model.name, unit=" inputs", unit_scale=True, file=file, delay=2, mininterval=interval, leave=False)


def _replay_saved(trial: Trial, key: str | None) -> None:
    if key is None or (saved := context.saved) is None:
        return
    for rows in saved.inputs_of(key):
        try:
            case = trial.model.batches(*rows)
        except HarnessError as error:
            raise HarnessError(
                f"a failure saved in {saved.path} no longer fits ({error}); mend or delete its line"
            ) from None
        if failed := trial.failures(case):
            raise report(trial, trial.case(case, failed[0]), f"earlier, and saved in {saved.path.name}", "inputs=None")


def _explore(trial: Trial, strategy: Any, seed: int | None, examples: int | None, effort: float) -> None:
    specs = trial.model.inputs
    most = examples or max(round((_SEARCH_ROWS if strategy is None else _STRATEGY_EXAMPLES) * effort), 1)
    fewest = _FEWEST_ROWS if "emulator" in trial.model.target.has else _FEWEST_ON_A_LINE

    def rows_in_all() -> int:
        """A slow or large model gets fewer rows, unless the user has named a number."""
        affordable = _SEARCH_SECONDS * effort / trial.seconds_per_row()
        if strategy is not None and (examples or trial.stream):
            return sys.maxsize if examples else max(int(affordable), fewest)
        return most if examples else min(most, max(int(affordable), fewest))

    def allowed(share: float = 1) -> int:
        rows = max(int(rows_in_all() * share) - trial.summary.inputs_tried, 0)
        trial.progress.total = most if strategy is not None and not trial.stream else rows_in_all()
        return rows

    count = None if trial.stream or strategy is not None else count_inputs(specs)
    if count is not None and count <= most:
        sample = enumerate_inputs(specs, count // 2, min(count // 2 + 8, count))  # also tells what a row costs
        if failed := trial.failures(sample):
            raise report(
                trial, shrink(trial, trial.case(sample, failed[0])), "by the search, then shrunk", "inputs=None"
            )
        if count <= rows_in_all():
            return _sweep(trial)

    trial.summary.seed = seed = context.next_seed() if seed is None else int(seed)
    again = f"seed={seed}" + (f", examples={examples}" if examples else "") + (f", effort={effort:g}" * (effort != 1))
    try:
        if strategy is not None:
            from harness.checks.drawn import draw  # Hypothesis takes longer to import than a small check to run

            draw(trial, strategy, most, seed, allowed)
        elif trial.stream:
            rng, (short, long) = np.random.default_rng(seed), _STREAM_LENGTHS
            search(trial, rng, min(short, most), lambda: allowed(0.5))
            search(trial, rng, max(min(long, allowed() // 8), 1), allowed)
        else:
            search(trial, np.random.default_rng(seed), None, allowed)
        return None
    except Found as found:
        case, notes = found.case, getattr(found, "__notes__", ())
    if strategy is not None:
        raise report(trial, case, f"by Hypothesis with seed={seed}, then shrunk", f"inputs=strategy, {again}", notes)
    raise report(trial, shrink(trial, case), f"by the search with seed={seed}, then shrunk", again)


def _sweep(trial: Trial) -> None:
    specs = trial.model.inputs
    if trial.stream:
        raise HarnessError('a stream has endlessly many inputs, so "all" cannot be run; leave inputs= out to search')
    count = count_inputs(specs)
    if count is None:
        raise HarnessError(
            f'"all" takes integer inputs with at most {MAX_ALL_INPUTS:,} combinations, but got '
            f"{', '.join(map(repr, specs))}; narrow min_value and max_value, or leave inputs= out to search"
        )
    seconds = count * trial.seconds_per_row()
    if "emulator" not in trial.model.target.has and seconds > _MOST_SWEEP_SECONDS * context.effort:
        duration = datetime.timedelta(seconds=round(seconds))
        raise HarnessError(
            f"all {count:,} inputs would take at least {duration} (h:mm:ss) on {trial.model.target.name}; "
            "sweep in the emulator, and mark the test mcu_needs('emulator')"
        )
    if found := _scan(trial, count, lambda start, stop: enumerate_inputs(specs, start, stop)):
        case = shrink(trial, trial.case(found[0], found[1][0]))
        raise report(trial, case, f"in a sweep of all {count:,} inputs, then shrunk", 'inputs="all"')
    trial.summary.covered_all = True


def _replay(trial: Trial, given: Batch) -> None:
    """A recording is not altered, since what lies near it may be no valid input. The simplest that fails is shown."""
    total = len(given[0])
    if found := _scan(trial, total, lambda start, stop: tuple(array[start:stop] for array in given)):
        batch, failed, start = found
        sizes = sum(abs(array[failed].astype(np.float64)).reshape(len(failed), -1).sum(1) for array in batch)
        row = failed[0 if trial.stream else int(np.argmin(sizes))]
        rows = f"{0 if trial.stream else start + row}:{start + row + 1}"
        again = f"inputs=inputs[{rows}]" if len(given) == 1 else f"inputs=tuple(x[{rows}] for x in inputs)"
        raise report(trial, trial.case(batch, row), f"at row {start + row:,} of the {total:,} given", again)


def _scan(trial: Trial, total: int, make: Callable[[int, int], Batch]) -> tuple[Batch, list[int], int] | None:
    """Run `total` rows in chunks. Gives the first chunk with failures, its failing rows, and where it starts."""
    trial.progress.total = total
    waiting: deque[tuple[int, Batch, Callable[[], Results] | None]] = deque()
    start, size = 0, total if trial.stream else trial.chunk_rows()
    while start < total or waiting:
        ahead = _MOST_TASKS if trial.executor and start else 1
        while start < total and len(waiting) < ahead:
            batch = make(start, min(start + size, total))
            waiting.append((start, batch, trial.model.submit(trial.executor, *batch) if trial.executor else None))
            start += len(batch[0])
        first, batch, wait = waiting.popleft()
        if failed := trial.failed_rows(trial.run(batch, True, wait)):
            return batch, failed, first
        if not first:  # fixed from here on, so that the same failure is found with and without an executor
            size = trial.chunk_rows()
    return None
