"""Run a check on rows that the test gives: arrays, recordings or data sets."""

import contextlib
import os
import re
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.failure import confirmed_failure
from harness.checks.scan import scan
from harness.checks.trial import Trial
from harness.errors import HarnessError
from harness.networks.references import Reference, parts_of
from harness.sensors.datasets import Dataset, recordings_at
from harness.target.listening import Batch
from harness.target.model import Model


def given_batch(model: Model, inputs: Any) -> Batch:
    """Return `inputs=` as one array for each Input, opening any paths.

    A data set takes the place of its array and stays unread, so the parts of this batch may only be sliced.
    """
    if isinstance(inputs, str) and not re.search(r"[./\\*]", inputs) and not os.path.isdir(inputs):
        raise HarnessError(f'inputs= takes a Hypothesis strategy, an array, a file, a folder or "all"; got {inputs!r}')
    parts: list[Any] = [
        recordings_at(part, spec) if isinstance(part, str | os.PathLike) else part
        for part, spec in zip(parts_of(model, inputs), model.inputs, strict=False)
    ]
    if not any(isinstance(part, Dataset) for part in parts):
        return model.batches(*parts)
    parts = [
        part if isinstance(part, Dataset) else spec.batch(part, "inputs=")
        for part, spec in zip(parts, model.inputs, strict=False)
    ]
    model.batches(*(part[:1] for part in parts))  # refuses a wrong number of parts, and a data set of another shape
    if len({len(part) for part in parts}) > 1:
        raise HarnessError(f"every Input needs equally many rows, but they have {[len(part) for part in parts]}")
    return tuple(parts)


def run_given(trial: Trial, given: tuple[Array | Dataset, ...]) -> None:
    """Run every row, and raise for the simplest that fails in the first chunk where any does.

    The row is not shrunk, since what lies near a recording may be no valid input.
    """
    total = len(given[0])
    trial.again = "inputs=inputs"
    if isinstance(trial.rule.reference, Reference):
        trial.rule.reference.check_row_count(total)
    chunk = scan(trial, total, lambda start, stop: trial.model.batches(*(part[start:stop] for part in given)))
    if chunk is None:
        return

    row = chunk.failed[0] if trial.stream else _simplest(chunk.batch, chunk.failed)
    case = trial.case(chunk.batch, row)
    if not trial.stream:
        _survey_errors(trial, given, int(chunk.indices[-1]) + 1)
        trial.announce(case, chunk.indices[row : row + 1])
    index = int(chunk.indices[row])
    rows = f"{0 if trial.stream else index}:{index + 1}"
    again = f"inputs=inputs[{rows}]" if len(given) == 1 else f"inputs=tuple(x[{rows}] for x in inputs)"
    files = "".join(f" ({part.source(index)})" for part in given if isinstance(part, Dataset))
    raise confirmed_failure(trial, case, f"at row {index:,} of the {total:,} given{files}", again)


def _simplest(batch: Batch, rows: list[int]) -> int:
    """Return the one of these rows whose values lie nearest to zero."""
    sizes = sum(abs(array[rows].astype(np.float64)).reshape(len(rows), -1).sum(1) for array in batch)
    return rows[int(np.argmin(sizes))]


def _survey_errors(trial: Trial, given: tuple[Array | Dataset, ...], start: int) -> None:
    """Run one chunk of rows, spread evenly from `start` to the end, only to learn how large errors get."""
    rest = len(given[0]) - start
    if rest and trial.largest_error:
        stride = -(-rest // trial.chunk_rows())
        with contextlib.suppress(HarnessError):  # a reference may serve only the rows that it expects
            trial.failures(tuple(part[start::stride] for part in given))
