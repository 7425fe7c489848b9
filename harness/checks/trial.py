"""Run rows through a model, judge them by a rule, and keep the figures.

A *row* is the inputs of one prediction, and a *batch* holds one array of rows for each Input. A *case* is the batch
that one result depends on: a single row, or for a stream, the sequence up to that row. A row *counts* if it is one of
the check's own, and not if it runs only to shrink or to confirm a failure.

Work is measured in *nominal seconds*, which are computed from the target's `Costs` and never read from a clock. So one
seed gives the same check on any machine.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.rule import Explanation, Rule, Ruling
from harness.checks.sample import Sample
from harness.checks.summary import Summary
from harness.errors import Fault, HarnessError
from harness.networks.references import Reference
from harness.target.listening import Batch, CheckListener, Source
from harness.target.model import Model
from harness.target.results import Results, occurrences

SECONDS_PER_VALUE = 4e-8  # nominal, to make an element of an input or to compare one of an output
_SECONDS_PER_LAYER = 5e-5  # nominal, to stop at both of its ends
_COUNT_BYTES = 4  # that a board sends with the outputs of each row

# A chunk is the rows that run as one batch.
_FIRST_CHUNK_ROWS = 8  # while the cost of a row is unknown
_MOST_CHUNK_ROWS = 1 << 16
_MOST_CHUNK_BYTES = 8 << 20
_CHUNK_SECONDS = 0.5  # nominal

_MOST_CLASSES = 1000  # a decision with more values than this is no class, and is not counted further


class Found(Exception):
    """Carries a failing case out of a search, with what the sensor strategies say that they drew for it."""

    def __init__(self, case: Batch, drawn: Sequence[str] = ()) -> None:
        self.case = case
        self.drawn = drawn


class Trial:
    """One check of one model, from its first input to its last."""

    def __init__(
        self,
        model: Model,
        rule: Rule,
        source: Source,
        stream: bool,
        where: Callable[..., Any] | None,
        executor: Executor | None,
    ) -> None:
        self.model = model
        self.rule = rule
        self.source = source
        self.stream = stream
        self.where = where
        self.executor = executor
        self.reset_every: int | None = None  # the most rows of a stream before other code resets the firmware
        self.progress: Any = None  # a tqdm bar
        self.listener: CheckListener | None = None
        self.again = "inputs=None"  # the arguments that repeat this check, as source text
        self.place = str(model.target)  # where a failure says that it happened

        self.summary = Summary(unit=model.target.unit, cycle_source=model.target.cycle_source)
        self.sample = Sample(model)
        self.largest_error = 0.0  # of any row that has run, whether it counts or not
        self.worst_case: Batch | None = None  # the case that has that error
        self.most_rows = max(min(_MOST_CHUNK_ROWS, _MOST_CHUNK_BYTES // _bytes_per_row(model, rule)), 1)  # in a batch

        self._costs = model.target.costs
        self._overhead_per_row = _overhead_per_row(model, rule)
        self._rows_run = 0
        self._runs = 0
        self._run_seconds = 0.0
        self._fault_seconds = 0.0  # kept apart, since one hang would make every row look slow

    def valid(self, batch: Batch) -> tuple[Batch, Array | None]:
        """Return the rows that meet `where=`, and their indices in the batch. Without `where=`, those are None."""
        if self.where is None or not len(batch[0]):
            return batch, None
        with np.errstate(all="ignore"):
            meets = np.asarray(self.where(*(array.copy() for array in batch)))
        if meets.dtype != np.bool_ or meets.shape != (len(batch[0]),):
            raise HarnessError(
                f"where= returned {meets.dtype} of shape {meets.shape} for a batch of {len(batch[0]):,}; "
                "return one bool per row, as lambda x: (x > 0).all(axis=1) does"
            )
        rows = np.flatnonzero(meets)
        return tuple(array.take(rows, 0) for array in batch), rows

    def admit(self, batch: Batch) -> tuple[Batch, Array | None]:
        """Return what `valid` does, and add the other rows to the summary's count of skipped ones."""
        kept, rows = self.valid(batch)
        self.summary.inputs_skipped += len(batch[0]) - len(kept[0])
        return kept, rows

    def announce(self, batch: Batch, numbers: Array) -> None:
        """Say which rows of the data set are judged next, as expected outputs and unquantised inputs go by row."""
        if isinstance(self.rule.reference, Reference):
            self.rule.reference.announce(batch, numbers)

    def run(self, batch: Batch, counts: bool = False, wait: Callable[[], Results] | None = None) -> Ruling | Fault:
        """Run and judge valid rows. If the batch has been started elsewhere, `wait` returns its results."""
        predict = self.model.stream if self.stream else self.model.run
        try:
            results = wait() if wait else predict(*batch, layers=self.rule.needs_layers)
        except Fault as fault:
            self._fault_seconds += self._costs.per_run + self._costs.per_cycle * fault.cycles
            return fault
        self.charge(results)
        ruling = self.rule.judge(batch, results, counts)
        self._judge_status(ruling)
        if ruling.errors is not None:
            self._note_errors(batch, ruling.errors, counts)
        if counts:
            self._count(batch, ruling)
        return ruling

    def charge(self, results: Results) -> None:
        """Add the nominal seconds of one batch, which also teaches what a row costs."""
        rows = len(results.counts)
        self._run_seconds += self._costs.per_run + self._costs.per_cycle * int(results.counts.sum())
        self._run_seconds += self._overhead_per_row * rows + results.extra_seconds
        self._rows_run += rows
        self._runs += 1

    def failures(self, batch: Batch) -> list[int]:
        """Run the valid rows of a batch without counting them, and return the indices of those that fail."""
        kept, rows = self.valid(batch)
        failed = failed_rows(self.run(kept)) if len(kept[0]) else []
        return failed if rows is None else rows[failed].tolist()

    def explain_status(self, results: Results, row: int) -> Explanation:
        """Explain a row that has returned an error status."""
        status = self.model.status
        assert status is not None
        value = results.values[row].item()
        headline = f"{self.model.name} returns the status {status.spell(value)}; success is {status.success}"
        remedy = f"if that means success, make the model with status={value}; if it is no status, with status=None"
        return headline, [("remedy", remedy)]

    def case(self, batch: Batch, row: int) -> Batch:
        """Return a copy of the part of a batch that one row's result depends on."""
        if self.stream:
            return self.valid(tuple(array[: row + 1].copy() for array in batch))[0]
        return tuple(array[row : row + 1].copy() for array in batch)

    def as_input(self, case: Batch) -> Any:
        """Return a case as users know it: a row or a sequence, in a tuple if the model has several Inputs."""
        values = case if self.stream or len(case[0]) > 1 else tuple(array[0] for array in case)
        return values[0] if len(values) == 1 else values

    @property
    def seconds(self) -> float:
        """The nominal seconds that this trial's runs have taken so far."""
        return self._run_seconds + self._fault_seconds

    def seconds_per_row(self) -> float:
        """Return the mean nominal seconds of a row so far. Before any has run, this leaves out the firmware's time."""
        return self._run_seconds / self._rows_run if self._rows_run else self._overhead_per_row

    def seconds_per_further_row(self) -> float:
        """Return what one more row adds to a batch, which leaves out the round trip that any run costs on a board."""
        return self.seconds_per_row() - self._costs.per_run * self._runs / max(self._rows_run, 1)

    def chunk_rows(self) -> int:
        """Return how many rows to run at once: enough to hide Python's cost, few enough for a moving progress bar."""
        by_time = int(_CHUNK_SECONDS / self.seconds_per_row()) if self._rows_run else _FIRST_CHUNK_ROWS
        return max(1, min(self.most_rows, by_time))

    def _judge_status(self, ruling: Ruling) -> None:
        """Fail the rows that return an error status. The status then explains whatever else is wrong with them."""
        if self.model.status is None:
            return
        results = ruling.results
        refused = self.model.status.failed(results.values)
        if refused.any():
            explain_otherwise = ruling.explain
            ruling.explain = lambda row: self.explain_status(results, row) if refused[row] else explain_otherwise(row)
            ruling.failed = ruling.failed | refused

    def _note_errors(self, batch: Batch, errors: Array, counts: bool) -> None:
        row = int(errors.argmax())
        error = float(errors[row])
        self.model.target.tally(self.model.name).add_error(error)
        if error > self.largest_error:
            self.largest_error = error
            self.worst_case = self.case(batch, row)
        if counts and (self.summary.worst_error is None or error > self.summary.worst_error):
            self.summary.worst_error = error
            self.summary.worst_input = self.as_input(self.case(batch, row))

    def _count(self, batch: Batch, ruling: Ruling) -> None:
        summary = self.summary
        results = ruling.results
        self.sample.add(batch, results, ruling.errors)
        if not summary.histogram or max(results.histogram) > max(summary.histogram):
            summary.slowest_input = self.as_input(self.case(batch, int(results.counts.argmax())))
        summary.add(results)
        if ruling.changed is not None:
            summary.changed_decisions = (summary.changed_decisions or 0) + int(np.count_nonzero(ruling.changed))
        if ruling.decisions is not None and ruling.decisions.ndim == 1 and len(summary.classes_reached) < _MOST_CLASSES:
            summary.classes_reached.update(occurrences(ruling.decisions))
        self.progress.update(len(batch[0]))
        if self.listener:
            self.listener.counted(batch, results, ruling.scores())


def failed_rows(outcome: Ruling | Fault) -> list[int]:
    """Return the indices of the rows that have failed. A fault ends its batch, so it is the only failure listed."""
    return [outcome.row] if isinstance(outcome, Fault) else outcome.failed.nonzero()[0].tolist()


def _overhead_per_row(model: Model, rule: Rule) -> float:
    """Return the nominal seconds that a row takes besides the firmware's own cycles."""
    per_byte = model.target.costs.per_byte
    seconds = sum(SECONDS_PER_VALUE * spec.size + per_byte * spec.nbytes for spec in (*model.inputs, *model.outputs))
    seconds += _COUNT_BYTES * per_byte
    if isinstance(rule.reference, Reference):
        seconds += rule.reference.seconds_per_row
    if model.shows_layers:
        seconds += _SECONDS_PER_LAYER * len(model.layers)
    return seconds


def _bytes_per_row(model: Model, rule: Rule) -> int:
    nbytes = sum(spec.nbytes for spec in (*model.inputs, *model.outputs))
    if model.rehearsal:  # a buffer with a fill travels in every row too
        nbytes = max(nbytes, model.rehearsal.bound.plan.row_bytes)
    if model.shows_layers and rule.needs_layers:
        nbytes += sum(spec.nbytes for spec in model.layer_outputs)
    return nbytes
