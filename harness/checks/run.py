"""Run a check on the inputs that the user asked for."""

import numbers
import secrets
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from harness.checks.failure import report
from harness.checks.inputs import MAX_ALL_INPUTS, count_inputs, enumerate_inputs, spread
from harness.checks.shrink import shrink
from harness.checks.trial import Batch, Rule, Summary, Trial
from harness.errors import HarnessError
from harness.target import Model

_STRATEGY_EXAMPLES = 500
_SEARCH_ROWS, _SEARCH_CYCLES, _SEARCH_VALUES, _FEWEST_ROWS = 1 << 16, 1_000_000_000, 1 << 24, 100
_STREAM_ROWS = 1024


def run_check(model: Model, rule: Rule, inputs: Any, stream: bool, seed: int | None, examples: int | None) -> Summary:
    if not isinstance(model, Model):
        raise HarnessError(f"expected a model from mcu.model(...), got {model!r:.60}")
    for name, value, least in (("seed", seed, 0), ("examples", examples, 1)):
        if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
            raise HarnessError(f"{name} must be a whole number of at least {least}, got {value!r}")
    trial = Trial(model, rule, stream)
    seed = secrets.randbelow(10**9) if seed is None else int(seed)
    strategies = sys.modules.get("hypothesis.strategies")  # if it was never imported, `inputs` is no strategy
    if inputs is None:
        _search(trial, seed, examples)
    elif strategies and isinstance(inputs, strategies.SearchStrategy):
        _draw(trial, inputs, seed, examples or _STRATEGY_EXAMPLES)
    elif isinstance(inputs, str):
        _sweep(trial, inputs)
    else:
        _replay(trial, model.batches(inputs))
    if not trial.summary.inputs_tried:
        raise HarnessError(f"the check of {model.name} saw no input; give it at least one")
    return trial.summary


def _search(trial: Trial, seed: int, examples: int | None) -> None:
    specs, rng = trial.model.inputs, np.random.default_rng(seed)
    trial.summary.seed = seed
    total = examples or max(min(_SEARCH_ROWS, _SEARCH_VALUES // sum(spec.size for spec in specs)), _FEWEST_ROWS)

    def make(start: int, stop: int) -> Batch:
        return tuple(spread(spec, stop - start, rng) for spec in specs)

    found = _scan(trial, min(total, _FEWEST_ROWS), make)
    if found is None and examples is None:  # a slow model gets fewer inputs
        total = max(min(total, _SEARCH_CYCLES * trial.rows_run // trial.cycles_spent), _FEWEST_ROWS)
    count = count_inputs(specs)
    if found is None and not trial.stream and count is not None and count <= total:
        trial.summary = Summary(cycle_source=trial.summary.cycle_source)
        return _sweep(trial, "all")
    drawn = 0 if trial.stream else min(total // 10, 100)
    found = found or _scan(trial, total - drawn - trial.rows_run, make)
    case = found and trial.case(found[0], found[1][0])
    if case is None and drawn:
        from harness.checks.drawn import draw, strategy_for

        with _progress(trial, drawn) as progress:
            case = draw(trial, strategy_for(specs), drawn, seed, progress)
    if case:
        raise report(trial, shrink(trial, case), f"by the search with seed={seed}, then shrunk", f"seed={seed}")


def _draw(trial: Trial, strategy: Any, seed: int, examples: int) -> None:
    from harness.checks.drawn import draw  # Hypothesis takes longer to import than a small check takes to run

    trial.summary.seed = seed
    with _progress(trial, examples) as progress:
        case = draw(trial, strategy, examples, seed, progress)
    if case:
        raise report(trial, case, f"by Hypothesis with seed={seed}, then shrunk", f"inputs=strategy, seed={seed}")


def _sweep(trial: Trial, word: str) -> None:
    specs = trial.model.inputs
    if word != "all":
        raise HarnessError(f'inputs= takes a Hypothesis strategy, an array or "all"; got {word!r}')
    if trial.stream:
        raise HarnessError('a stream has endlessly many inputs, so "all" cannot be run; leave inputs= out to search')
    count = count_inputs(specs)
    if count is None:
        raise HarnessError(
            f'"all" takes integer inputs with at most {MAX_ALL_INPUTS:,} combinations, but got '
            f"{', '.join(map(repr, specs))}; narrow min_value and max_value, or leave inputs= out to search"
        )
    if found := _scan(trial, count, lambda start, stop: enumerate_inputs(specs, start, stop)):
        case = shrink(trial, trial.case(found[0], found[1][0]))
        raise report(trial, case, f"in a sweep of all {count:,} inputs, then shrunk", 'inputs="all"')
    trial.summary.covered_all = True


def _replay(trial: Trial, given: Batch) -> None:
    """A recording is not altered, since what lies near it may be no valid input. The simplest that fails is shown."""
    total = len(given[0])
    found = _scan(trial, total, lambda start, stop: tuple(array[start:stop] for array in given), whole=trial.stream)
    if found:
        batch, failed, start = found
        sizes = sum(abs(array[failed].astype(np.float64)).reshape(len(failed), -1).sum(1) for array in batch)
        row = failed[0 if trial.stream else int(np.argmin(sizes))]
        rows = f"{0 if trial.stream else start + row}:{start + row + 1}"
        again = f"inputs=inputs[{rows}]" if len(given) == 1 else f"inputs=tuple(x[{rows}] for x in inputs)"
        raise report(trial, trial.case(batch, row), f"at row {start + row:,} of the {total:,} given", again)


def _scan(
    trial: Trial, total: int, make: Callable[[int, int], Batch], whole: bool = False
) -> tuple[Batch, list[int], int] | None:
    """Run `total` rows in chunks. Gives the first chunk with failures, its failing rows, and where it starts."""
    start = 0
    with _progress(trial, total) as progress:
        while start < total:
            rows = total if whole else _STREAM_ROWS if trial.stream else trial.chunk_rows()
            batch = make(start, min(start + rows, total))
            if failed := trial.failures(batch, counts=True):
                return batch, failed, start
            start += len(batch[0])
            progress.update(len(batch[0]))
    return None


def _progress(trial: Trial, total: int) -> Any:
    """Shows itself after two seconds, and redraws seldom where it goes to a log."""
    file = trial.model.target.progress_file or sys.stderr
    interval = 0.2 if file.isatty() else 2
    name = trial.model.name
    return tqdm(
        total=total, desc=name, unit=" inputs", unit_scale=True, file=file, delay=2, mininterval=interval, leave=False
    )
