"""Let Hypothesis draw inputs from a strategy and shrink a failure. No input comes from anywhere else."""

from typing import Any

import hypothesis
import numpy as np
from hypothesis import errors
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from harness.calling.values import Input
from harness.checks.shrink import MAX_CYCLES
from harness.checks.trial import Batch, Trial
from harness.errors import HarnessError


class _Failed(Exception):
    pass


class _Escape(BaseException):
    """Gets past Hypothesis, which would take an Exception for a failure and shrink it."""


def strategy_for(specs: list[Input]) -> st.SearchStrategy[Any]:
    def one(spec: Input) -> st.SearchStrategy[Any]:
        bounds: Any = {"min_value": spec.min_value, "max_value": spec.max_value}
        elements = (
            st.integers(**bounds) if spec.dtype.kind == "b" else numpy_strategies.from_dtype(spec.dtype, **bounds)
        )
        return numpy_strategies.arrays(
            spec.dtype, spec.shape, elements=elements.map(spec.dtype.type), fill=elements.map(spec.dtype.type)
        )

    return one(specs[0]) if len(specs) == 1 else st.tuples(*map(one, specs))


def draw(trial: Trial, strategy: st.SearchStrategy[Any], examples: int, seed: int, progress: Any) -> Batch | None:
    """The simplest failing case that Hypothesis finds."""
    found: Batch | None = None
    cycles_at_failure = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def test(example: Any) -> None:
        nonlocal found, cycles_at_failure
        if found is None:
            cycles_at_failure = trial.cycles_spent
            progress.update()
        elif trial.cycles_spent - cycles_at_failure > MAX_CYCLES:
            raise _Escape
        try:
            batch = _batch(trial, example)
            failed = trial.failures(batch, counts=found is None) if len(batch[0]) else []
        except Exception as error:
            raise _Escape(error) from None
        if failed:
            found = trial.case(batch, failed[0])
            raise _Failed

    problem = None
    try:
        test()
    except _Escape as escape:
        problem = next(iter(escape.args), None)
    except errors.Unsatisfiable:
        problem = HarnessError("the strategy gave no inputs; loosen its filters, or make its values smaller")
    except (_Failed, errors.Flaky):
        if found is None:
            raise
    if problem:
        raise problem
    return found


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
