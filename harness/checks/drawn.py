"""Let Hypothesis draw inputs from a strategy and shrink a failure. No input comes from anywhere else."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis import errors
from hypothesis import strategies as st

from harness.checks.rule import Ruling
from harness.checks.shrink import MAX_SECONDS
from harness.checks.trial import Found, Trial, failed_rows
from harness.errors import HarnessError
from harness.sensors.strategies import collecting_descriptions
from harness.target.listening import Batch


@dataclass(repr=False)
class _Example:
    """One draw of the user's strategy. It has no repr, or Hypothesis would print a value that can be huge."""

    value: Any
    descriptions: list[str]  # what the sensor strategies say that they drew


class _Escape(BaseException):
    """Ends a run of Hypothesis, which would take an Exception for a failure and shrink it."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error  # to raise once Hypothesis is left behind


@st.composite
def _examples(draw: st.DrawFn, strategy: st.SearchStrategy[Any]) -> _Example:
    with collecting_descriptions() as descriptions:
        return _Example(draw(strategy), descriptions)


def draw(
    trial: Trial, strategy: st.SearchStrategy[Any], examples: int, seed: int, rows_left: Callable[[], int]
) -> Found | None:
    """Return the simplest failing case among a strategy's examples, if any. Drawing ends once no rows are left."""
    judge = _Judge(trial, rows_left)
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

    def run() -> None:
        """Make the test here too, since even that is refused in the thread of another."""

        @hypothesis.seed(seed)
        @settings
        @hypothesis.given(_examples(strategy))
        def test(example: _Example) -> None:
            judge.try_example(example)

        test()

    error: Exception | None = None
    try:
        if hypothesis.currently_in_test_context():  # Hypothesis refuses to nest tests, but each thread may run one
            with ThreadPoolExecutor(1) as pool:
                try:
                    pool.submit(run).result()
                finally:
                    judge.is_abandoned = True  # after Ctrl-C, the thread must end too
        else:
            run()
    except _Escape as escape:
        error = escape.error
    except errors.Unsatisfiable:
        error = HarnessError("the strategy gave no inputs; loosen its filters, or make its values smaller")
    except (Found, errors.Flaky):
        if judge.found is None:
            raise
    if error:  # raised out here, so that its traceback does not lead through Hypothesis's exceptions
        raise error
    return judge.found


class _Judge:
    """Runs the examples that Hypothesis draws, and keeps the last that failed, which is the simplest."""

    def __init__(self, trial: Trial, rows_left: Callable[[], int]) -> None:
        self.found: Found | None = None
        self.is_abandoned = False
        self._trial = trial
        self._rows_left = rows_left
        self._failed_at = 0.0  # the trial's nominal seconds before the first example that failed

    def try_example(self, example: _Example) -> None:
        """Raise `Found` if the example fails. Otherwise tell Hypothesis how near it came."""
        trial = self._trial
        is_shrinking = self.found is not None
        if is_shrinking:
            is_spent = trial.seconds - self._failed_at > MAX_SECONDS
        else:
            self._failed_at = trial.seconds
            is_spent = self._rows_left() <= 0
        if is_spent or self.is_abandoned:
            raise _Escape
        try:
            batch = _as_batch(trial, example.value)
            batch, _ = trial.valid(batch) if is_shrinking else trial.admit(batch)
            if not len(batch[0]):
                return
            outcome = trial.run(batch, counts=not is_shrinking)
        except Exception as error:
            raise _Escape(error) from None
        if failed := failed_rows(outcome):
            self.found = Found(trial.case(batch, failed[0]), example.descriptions)
            raise self.found
        assert isinstance(outcome, Ruling)
        hypothesis.target(float(np.nan_to_num(outcome.goals()[0].max())))


def _as_batch(trial: Trial, example: Any) -> Batch:
    """Convert what a strategy gives: the inputs of one prediction or, for a stream, a whole sequence."""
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
