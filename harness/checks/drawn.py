"""Let Hypothesis draw inputs from a strategy and shrink a failure. No input comes from anywhere else."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis import errors
from hypothesis import strategies as st

from harness.checks.shrink import MAX_SECONDS
from harness.checks.trial import Found, Ruling, Trial
from harness.errors import HarnessError
from harness.target.listening import Batch


@dataclass(repr=False)
class _Hidden:
    """Keeps Hypothesis from printing an example, which can be huge and which the report shows anyway."""

    value: Any


class _Escape(BaseException):
    """Gets past Hypothesis, which would take an Exception for a failure and shrink it."""


def draw(trial: Trial, strategy: st.SearchStrategy[Any], examples: int, seed: int, allowed: Callable[[], int]) -> None:
    """Raise `Found` with the simplest failing case. Drawing ends early once `allowed` leaves no rows."""
    found: Found | None = None
    failed_at = 0.0
    abandoned = False

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.normal,
    )

    def test(example: _Hidden) -> None:
        nonlocal found, failed_at
        if found is None:
            failed_at = trial.seconds
        if abandoned or trial.seconds - failed_at > MAX_SECONDS or (found is None and allowed() <= 0):
            raise _Escape
        try:
            batch = _batch(trial, example.value)
            batch = trial.admit(batch)[0] if found is None else trial.valid(batch)[0]
            if not len(batch[0]):
                return
            outcome = trial.run(batch, counts=found is None)
        except Exception as error:
            raise _Escape(error) from None
        if failed := trial.failed_rows(outcome):
            found = Found(trial.case(batch, failed[0]))
            raise found
        assert isinstance(outcome, Ruling)
        hypothesis.target(float(np.nan_to_num(outcome.goals()[0].max())))

    def run() -> None:
        hypothesis.seed(seed)(settings(hypothesis.given(strategy.map(_Hidden))(test)))()

    problem: Exception | None = None
    try:
        if hypothesis.currently_in_test_context():  # Hypothesis refuses to nest tests, but each thread may run one
            with ThreadPoolExecutor(1) as pool:
                try:
                    pool.submit(run).result()
                finally:
                    abandoned = True  # after Ctrl-C, the thread must end too
        else:
            run()
    except _Escape as escape:
        problem = next(iter(escape.args), None)
    except errors.Unsatisfiable:
        problem = HarnessError("the strategy gave no inputs; loosen its filters, or make its values smaller")
    except (Found, errors.Flaky):
        if found is None:
            raise
    if raised := problem or found:
        raise raised


def _batch(trial: Trial, example: Any) -> Batch:
    """A strategy gives one prediction's input or, for a stream, a whole sequence."""
    specs = trial.model.inputs
    values = [example] if len(specs) == 1 else example
    if not isinstance(values, tuple | list) or len(values) != len(specs):
        raise HarnessError(f"the strategy must give a tuple of {len(specs)} values, one per Input; got {example!r:.60}")
    values = [list(value) if isinstance(value, bytes) else value for value in values]
    if not trial.stream:
        return trial.model.batches(*([value] for value in values))
    if all(np.size(value) == 0 for value in values):
        return tuple(np.empty((0, *spec.shape), spec.dtype) for spec in specs)
    return trial.model.batches(*values)
