"""Run a check on the inputs that the user asked for."""

import contextlib
import datetime
import numbers
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from tqdm import tqdm

from harness.calling.values import Array, is_finite
from harness.checks.candidates import Candidates
from harness.checks.context import context
from harness.checks.failure import Unconfirmed, audit, report, report_wrap
from harness.checks.inputs import MAX_ALL_INPUTS, count_inputs, enumerate_inputs
from harness.checks.lifelike import examine
from harness.checks.scan import scan
from harness.checks.search import search
from harness.checks.shrink import shrink
from harness.checks.trial import SECONDS_PER_VALUE, Found, Rule, Summary, Trial
from harness.errors import CheckFailed, HarnessError
from harness.networks.references import Reference
from harness.sensors.datasets import Dataset, recordings_at
from harness.target import listening
from harness.target.capability import Capability
from harness.target.listening import Batch, Source
from harness.target.model import Model

_SEARCH_ROWS, _STRATEGY_EXAMPLES, _SEARCH_SECONDS = 1 << 19, 1000, 5  # at an effort of 1; the seconds are nominal
_FEWEST_ROWS, _FEWEST_ON_A_LINE = 100, 10
_MOST_SWEEP_SECONDS = 120  # on a serial line
_STREAM_LENGTHS = (64, 4096)  # short ones to climb on, and long ones for sums that creep
_STREAM_VALUES = (1 << 18, 1 << 20)  # the most in a sequence of each kind, which bounds the search's memory
_MOST_SKIPPED = 4  # times the search's own count of rows
_AUDITED_ROWS = 8  # of a stream
# An audit takes about ten times as long as a row's nominal seconds. It gets the rows that fit in this share of those.
_AUDIT_SHARE, _LEAST_AUDIT_SECONDS, _MOST_AUDITED = 0.005, 0.0005, 300
_WRAP_SHARE, _FEWEST_WRAP_ROWS = 1 / 32, 8  # of the rows that ran, how many the reference gets again, twice
_FREE_WRAP_VALUES = 1 << 14  # as many as any reference takes quickly
_SURVEY_ROWS = 256


def run_check(
    model: Model,
    rule: Rule,
    conclude: Callable[[], None] | None = None,
    /,
    *,
    inputs: Any = None,
    where: Callable[..., Any] | None = None,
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
    if where is not None and not callable(where):
        raise HarnessError(
            f"where= is a function that takes the batches and says which rows are valid, got {where!r:.60}"
        )
    trial = Trial(model, rule, stream, where)
    everything = isinstance(inputs, str) and inputs == "all"
    if executor is not None and not isinstance(executor, Executor):
        raise HarnessError(
            f"executor= takes a concurrent.futures.Executor, such as Dask's get_executor(); got {executor!r:.60}"
        )
    if executor is not None and (stream or inputs is None or is_strategy(inputs)):
        raise HarnessError('in a stream or a search each step needs the last; give executor= a data set or "all"')
    trial.executor = executor
    source = Source.SEARCH if inputs is None else Source.STRATEGY if is_strategy(inputs) else Source.GIVEN
    key = None
    if context.saved and (everything or source is not Source.GIVEN):
        key = context.saved.next_check(f"{rule.name} of {model.name}{' as a stream' * stream}")
    effort *= context.effort
    with (
        listening.checking(_announced(trial, source)) as trial.listener,
        _progress_bar(model) as trial.progress,
    ):
        if seed is None and trial.listener:
            seed = trial.listener.seed
        try:
            _replay_saved(trial, key)
            try:
                if everything:
                    _sweep(trial)
                elif source is Source.GIVEN:
                    _replay(trial, given_batch(model, inputs))
                else:
                    _explore(trial, inputs, seed, examples, effort)
            except Unconfirmed:  # a board may have failed a row for what the rows before it left
                examine(trial, trial.sample, effort)
                raise
            _conclude(trial, effort if everything or source is not Source.GIVEN else 0)
            if conclude:
                conclude()
        except CheckFailed as failure:
            failure.saved_as = key
            if trial.listener:
                trial.listener.ended(trial.summary.seed, False, failure)
            raise
        if trial.listener:
            trial.listener.ended(trial.summary.seed, trial.summary.covered_all, None)
    return trial.summary


def _announced(trial: Trial, source: Source) -> listening.Check:
    rule = trial.rule
    return listening.Check(
        trial.model,
        rule.name,
        source,
        trial.stream,
        score=lambda batch, results: rule.judge(batch, results, False).scores(),
        valid=lambda batch: trial.valid(batch)[0],
        tolerances=rule.tolerances,
        labels=rule.labels,
        budget_cycles=rule.budget_cycles,
    )


def _conclude(trial: Trial, effort: float) -> None:
    """Every row has passed on clean memory. Find out whether that can be trusted."""
    summary, name = trial.summary, trial.model.name
    if not summary.inputs_tried and summary.inputs_skipped:
        raise HarnessError(
            f"the check of {name} saw no input, as none of {summary.inputs_skipped:,} met where=; "
            "loosen it, narrow the Input's bounds, or give inputs= that meet it"
        )
    if not summary.inputs_tried:
        raise HarnessError(f"the check of {name} saw no input; give it at least one")
    cheap_rows = int(_FREE_WRAP_VALUES / sum(spec.size for spec in trial.model.inputs))
    report_wrap(trial, trial.sample.rows(max(int(summary.inputs_tried * _WRAP_SHARE), cheap_rows, _FEWEST_WRAP_ROWS)))
    examine(trial, trial.sample, effort)
    cases = []
    for reported in (summary.worst_input, summary.slowest_input):
        if reported is not None:
            values = reported if isinstance(reported, tuple) else (reported,)
            cases.append(tuple(v[:_AUDITED_ROWS] if trial.stream else np.asarray(v)[None] for v in values))
    if len(cases) == 2 and all(map(np.array_equal, *cases)):
        cases.pop()
    if Capability.NO_LATENCY in trial.model.target.has and not trial.stream:
        seconds = max(_AUDIT_SHARE * trial.seconds, _LEAST_AUDIT_SECONDS)
        if (count := min(int(seconds / trial.seconds_per_row()), _MOST_AUDITED)) > len(cases):
            cases = [tuple(map(np.concatenate, zip(*cases, trial.sample.rows(count), strict=True)))]
    for case in cases:
        if fault := audit(trial, case):
            raise report(trial, trial.case(case, fault.row), "in an audit of the extreme inputs", trial.again)


def is_strategy(inputs: Any) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")  # if it was never imported, `inputs` is no strategy
    return strategies is not None and isinstance(inputs, strategies.SearchStrategy)


def given_batch(model: Model, inputs: Any) -> Batch:
    """From arrays, data sets, or the paths of either. A data set stays unread, so it may only be sliced."""
    parts = inputs if isinstance(inputs, tuple) and len(model.inputs) == len(inputs) > 1 else (inputs,)
    if isinstance(inputs, str) and not re.search(r"[./\\*]", inputs) and not os.path.isdir(inputs):
        raise HarnessError(f'inputs= takes a Hypothesis strategy, an array, a file, a folder or "all"; got {inputs!r}')
    loaded = [
        recordings_at(part, spec) if isinstance(part, str | os.PathLike) else part
        for part, spec in zip(parts, model.inputs, strict=False)
    ]
    if not any(isinstance(part, Dataset) for part in loaded):
        return model.batches(*loaded)
    kept: list[Any] = [
        part if isinstance(part, Dataset) else spec.batch(part, "inputs=")
        for part, spec in zip(loaded, model.inputs, strict=False)
    ]
    model.batches(*(part[:1] for part in kept))  # refuses a wrong number of parts, and a data set of another shape
    if len({len(part) for part in kept}) > 1:
        raise HarnessError(f"every Input needs equally many rows, but they have {[len(part) for part in kept]}")
    return tuple(kept)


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
        if len((case := trial.valid(case)[0])[0]):
            report_wrap(trial, case)
            examine(trial, case, 0)


def _explore(trial: Trial, strategy: Any, seed: int | None, examples: int | None, effort: float) -> None:
    specs = trial.model.inputs
    most = examples or max(round((_SEARCH_ROWS if strategy is None else _STRATEGY_EXAMPLES) * effort), 1)
    fewest = _FEWEST_ROWS if Capability.NO_LATENCY in trial.model.target.has else _FEWEST_ON_A_LINE
    values = sum(spec.size for spec in specs)
    most_skipped = max(
        min(_MOST_SKIPPED * _SEARCH_ROWS, _SEARCH_SECONDS / SECONDS_PER_VALUE / values) * effort,
        most if examples else 0,
    )

    def rows_in_all() -> int:
        """A slow or large model gets fewer rows, unless the user has named a number."""
        affordable = _SEARCH_SECONDS * effort / trial.seconds_per_row()
        if strategy is not None and (examples or trial.stream):
            return sys.maxsize if examples else max(int(affordable), fewest)
        return most if examples else min(most, max(int(affordable), fewest))

    def allowed(share: float = 1) -> int:
        if trial.summary.inputs_skipped > most_skipped * share:
            return 0
        rows = max(int(rows_in_all() * share) - trial.summary.inputs_tried, 0)
        trial.progress.total = most if strategy is not None and not trial.stream else rows_in_all()
        return rows

    count = None if trial.stream or strategy is not None else count_inputs(specs)
    if count is not None and count <= most:
        sample = enumerate_inputs(specs, count // 2, min(count // 2 + 8, count))  # also tells what a row costs
        if failed := trial.failures(sample):
            raise _shrunk(trial, trial.case(sample, failed[0]), "by the search", "inputs=None")
        if count <= rows_in_all():
            return _sweep(trial)

    trial.summary.seed = seed = context.next_seed() if seed is None else int(seed)
    again = f"seed={seed}" + (f", examples={examples}" if examples else "") + (f", effort={effort:g}" * (effort != 1))
    trial.again = again if strategy is None else f"inputs=strategy, {again}"
    try:
        if strategy is not None:
            from harness.checks.drawn import draw  # Hypothesis takes longer to import than a small check to run

            draw(trial, strategy, most, seed, allowed)
        elif trial.stream:
            rng = np.random.default_rng(seed)
            short, long = (min(n, max(v // values, 8)) for n, v in zip(_STREAM_LENGTHS, _STREAM_VALUES, strict=True))
            search(trial, rng, min(short, most), lambda: allowed(0.5), effort)
            search(trial, rng, max(min(long, allowed() // 8), 1), allowed, effort)
        else:
            search(trial, np.random.default_rng(seed), None, allowed, effort)
        return None
    except Found as found:
        case, notes = found.case, getattr(found, "__notes__", ())
    if strategy is not None:
        raise report(trial, case, f"by Hypothesis with seed={seed}, then shrunk", trial.again, notes)
    raise _shrunk(trial, case, f"by the search with seed={seed}", again)


def _shrunk(trial: Trial, case: Batch, found: str, again: str) -> Exception:
    """The report of a failure where any input within the bounds may be tried."""
    if trial.largest_error and not trial.stream:
        rng = np.random.default_rng(0)
        rows = min(_SURVEY_ROWS, trial.chunk_rows())
        with np.errstate(all="ignore"):
            spread = [Candidates(s, s.shape, rng).fresh(rows).reshape(-1, *s.shape) for s in trial.model.inputs]
        trial.failures(tuple(spread))  # only to learn how large errors get, since a first failure is often a slight one
    return report(trial, shrink(trial, case), f"{found}, then shrunk", again)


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
    if Capability.NO_LATENCY not in trial.model.target.has and seconds > _MOST_SWEEP_SECONDS * context.effort:
        duration = datetime.timedelta(seconds=round(seconds))
        raise HarnessError(
            f"all {count:,} inputs would take at least {duration} (h:mm:ss) on {trial.model.target.name}; "
            "sweep in the emulator, and mark the test mcu_needs('emulator')"
        )
    trial.again = 'inputs="all"'
    found = scan(trial, count, lambda start, stop: enumerate_inputs(specs, start, stop))
    if found:
        case = trial.case(found.batch, found.failed[0])
        raise _shrunk(trial, case, f"in a sweep of all {count:,} inputs", trial.again)
    trial.summary.covered_all = True


def _replay(trial: Trial, given: tuple[Array | Dataset, ...]) -> None:
    """A recording is not altered, since what lies near it may be no valid input. The simplest that fails is shown."""
    total = len(given[0])
    trial.again = "inputs=inputs"
    if isinstance(trial.rule.reference, Reference):
        trial.rule.reference.check_row_count(total)
    found = scan(trial, total, lambda start, stop: trial.model.batches(*(part[start:stop] for part in given)))
    if not found:
        return
    batch, failed, indices = found
    sizes = sum(abs(array[failed].astype(np.float64)).reshape(len(failed), -1).sum(1) for array in batch)
    row = failed[0 if trial.stream else int(np.argmin(sizes))]
    index = int(indices[row])
    if trial.largest_error and not trial.stream and (rest := total - int(indices[-1]) - 1):
        stride = -(-rest // trial.chunk_rows())  # only to learn how large errors get
        with contextlib.suppress(HarnessError):  # a reference may serve only the rows that it expects
            trial.failures(tuple(array[total - rest :: stride] for array in given))
    rows = f"{0 if trial.stream else index}:{index + 1}"
    again = f"inputs=inputs[{rows}]" if len(given) == 1 else f"inputs=tuple(x[{rows}] for x in inputs)"
    files = "".join(f" ({part.source(index)})" for part in given if isinstance(part, Dataset))
    if not trial.stream:
        trial.announce(trial.case(batch, row), indices[row : row + 1])
    raise report(trial, trial.case(batch, row), f"at row {index:,} of the {total:,} given{files}", again)
