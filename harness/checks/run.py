"""Run one check from start to end: its saved failures, its own rows, and then the reasons to doubt a pass."""

import sys
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from tqdm import tqdm

from harness.calling.values import is_finite
from harness.checks import lifelike
from harness.checks.arguments import require_whole_number
from harness.checks.context import context
from harness.checks.explore import explore, is_strategy, sweep
from harness.checks.failure import AUDITED_STREAM_ROWS, Unconfirmed, audit, confirmed_failure
from harness.checks.given import given_batch, run_given
from harness.checks.rule import Rule
from harness.checks.summary import Summary
from harness.checks.trial import Trial
from harness.checks.wraps import fail_if_reference_wraps
from harness.errors import CheckFailed, HarnessError
from harness.target import listening
from harness.target.capability import Capability
from harness.target.listening import Batch, Source
from harness.target.model import Model

# An audit takes about ten times a row's nominal seconds, so it gets only a small share of the check's.
_AUDIT_SHARE = 0.005
_LEAST_AUDIT_SECONDS = 0.0005
_MOST_AUDITED_ROWS = 300

# To find a reference that wraps, it is given some rows again, twice.
_WRAP_SHARE = 1 / 32  # of the rows that ran
_FEWEST_WRAP_ROWS = 8
_CHEAP_WRAP_VALUES = 1 << 14  # elements of inputs that any reference takes quickly


def run_check(
    model: Model,
    rule: Rule,
    conclude: Callable[[], None] | None = None,
    /,
    *,
    inputs: Any = None,
    where: Callable[..., Any] | None = None,
    stream: bool = False,
    reset_every: int | None = None,
    seed: int | None = None,
    examples: int | None = None,
    effort: float = 1,
    executor: Executor | None = None,
) -> Summary:
    """Hold a model to a rule, and return what was seen or raise `CheckFailed`.

    The keywords are the options that every check has. `conclude` is called once all rows have passed, and may raise
    `CheckFailed` for a figure over all of them.
    """
    source = _source_of(inputs)
    _validate_options(source, where, stream, seed, examples, effort, executor)
    if reset_every is not None:
        require_whole_number("reset_every", reset_every, 1)
        if not stream:
            raise HarnessError("reset_every= is the length of a stream; pass stream=True too, or leave it out")
    trial = Trial(model, rule, source, stream, where, executor)
    trial.reset_every = reset_every
    sweeps = isinstance(inputs, str) and inputs == "all"
    chooses_rows = sweeps or source is not Source.GIVEN
    effort *= context.effort
    saved_as = None
    if context.saved and chooses_rows:
        manner = " as a stream" if stream else ""
        saved_as = context.saved.next_check(f"{rule.name} of {model.name}{manner}")

    with listening.checking(_as_gate_sees_it(trial)) as trial.listener, _progress_bar(model) as trial.progress:
        if seed is None and trial.listener:
            seed = trial.listener.seed
        try:
            if saved_as:
                _run_saved(trial, saved_as)
            try:
                if sweeps:
                    sweep(trial)
                elif source is Source.GIVEN:
                    run_given(trial, given_batch(model, inputs))
                else:
                    explore(trial, inputs, seed, examples, effort)
            except Unconfirmed:  # a board may have failed a row for what the rows before it left
                lifelike.examine(trial, trial.sample, effort)
                raise
            _doubt_the_pass(trial, effort if chooses_rows else 0)
            if conclude:
                conclude()
        except CheckFailed as failure:
            failure.saved_as = saved_as
            if trial.listener:
                trial.listener.ended(trial.summary.seed, False, failure)
            raise
        if trial.listener:
            trial.listener.ended(trial.summary.seed, trial.summary.covered_all, None)
    return trial.summary


def _source_of(inputs: Any) -> Source:
    if inputs is None:
        return Source.SEARCH
    return Source.STRATEGY if is_strategy(inputs) else Source.GIVEN


def _validate_options(
    source: Source, where: object, stream: bool, seed: object, examples: object, effort: float, executor: object
) -> None:
    if seed is not None:
        require_whole_number("seed", seed, 0)
    if examples is not None:
        require_whole_number("examples", examples, 1)
    if not (is_finite(effort) and effort > 0):
        raise HarnessError(f"effort must be a positive number, got {effort!r}")
    if where is not None and not callable(where):
        raise HarnessError(
            f"where= is a function that takes the batches and says which rows are valid, got {where!r:.60}"
        )
    if executor is None:
        return
    if not isinstance(executor, Executor):
        raise HarnessError(
            f"executor= takes a concurrent.futures.Executor, such as Dask's get_executor(); got {executor!r:.60}"
        )
    if stream or source is not Source.GIVEN:
        raise HarnessError('in a stream or a search each step needs the last; give executor= a data set or "all"')


def _as_gate_sees_it(trial: Trial) -> listening.Check:
    rule = trial.rule
    return listening.Check(
        trial.model,
        rule.name,
        trial.source,
        trial.stream,
        score=lambda batch, results: rule.judge(batch, results, False).scores(),
        valid=lambda batch: trial.valid(batch)[0],
        tolerances=rule.tolerances,
        labels=rule.labels,
        budget_cycles=rule.budget_cycles,
    )


def _progress_bar(model: Model) -> Any:
    """Return a bar that shows itself after two seconds, and redraws seldom where it goes to a log."""
    file = context.progress_file or sys.stderr
    interval = 0.2 if file.isatty() else 2
    return tqdm(desc=model.name, unit=" inputs", unit_scale=True, file=file, delay=2, mininterval=interval, leave=False)


def _run_saved(trial: Trial, saved_as: str) -> None:
    """Raise if an input that failed this check in an earlier run still fails, in any of the ways that a check can."""
    saved = context.saved
    assert saved is not None
    for rows in saved.inputs_of(saved_as):
        try:
            case = tuple(array[: trial.reset_every] for array in trial.model.batches(*rows))
        except HarnessError as error:
            raise HarnessError(
                f"a failure saved in {saved.path} no longer fits ({error}); mend or delete its line"
            ) from None
        if failed := trial.failures(case):
            found = f"earlier, and saved in {saved.path.name}"
            raise confirmed_failure(trial, trial.case(case, failed[0]), found, "inputs=None")
        case, _ = trial.valid(case)
        if len(case[0]):
            fail_if_reference_wraps(trial, case)
            lifelike.examine(trial, case, 0)


def _doubt_the_pass(trial: Trial, effort: float) -> None:
    """Every row has passed on clean memory. Raise if that says too little about a chip."""
    summary = trial.summary
    name = trial.model.name
    if not summary.inputs_tried and summary.inputs_skipped:
        raise HarnessError(
            f"the check of {name} saw no input, as none of {summary.inputs_skipped:,} met where=; "
            "loosen it, narrow the Input's bounds, or give inputs= that meet it"
        )
    if not summary.inputs_tried:
        raise HarnessError(f"the check of {name} saw no input; give it at least one")

    if trial.rule.reference is not None:
        cheap_rows = _CHEAP_WRAP_VALUES // sum(spec.size for spec in trial.model.inputs)
        wrap_rows = max(int(summary.inputs_tried * _WRAP_SHARE), cheap_rows, _FEWEST_WRAP_ROWS)
        fail_if_reference_wraps(trial, trial.sample.rows(wrap_rows))
    lifelike.examine(trial, trial.sample, effort)
    for batch in _batches_to_audit(trial):
        if fault := audit(trial, batch):
            found = "in an audit of the extreme inputs"
            raise confirmed_failure(trial, trial.case(batch, fault.row), found, trial.again)


def _batches_to_audit(trial: Trial) -> list[Batch]:
    """Return the worst and the slowest input, which the summary reports, and more of the sample if that is cheap."""
    batches = []
    for reported in (trial.summary.worst_input, trial.summary.slowest_input):
        if reported is None:
            continue
        values = reported if isinstance(reported, tuple) else (reported,)
        if trial.stream:
            batches.append(tuple(sequence[:AUDITED_STREAM_ROWS] for sequence in values))
        else:
            batches.append(tuple(np.asarray(row)[None] for row in values))
    if len(batches) == 2 and all(map(np.array_equal, *batches)):
        batches.pop()
    if trial.stream or Capability.NO_LATENCY not in trial.model.target.has:
        return batches
    seconds = max(_AUDIT_SHARE * trial.seconds, _LEAST_AUDIT_SECONDS)
    affordable = min(int(seconds / trial.seconds_per_row()), _MOST_AUDITED_ROWS)
    if affordable <= len(batches):
        return batches
    return [tuple(map(np.concatenate, zip(*batches, trial.sample.rows(affordable), strict=True)))]
