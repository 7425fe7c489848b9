"""Run inputs, judge them by a rule, and keep the figures."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.sample import Sample
from harness.errors import Fault, HarnessError
from harness.networks.references import Reference
from harness.target.listening import Batch, CheckListener, Scores
from harness.target.model import Model
from harness.target.results import Results, Tally, occurrences

MessageLines = list[tuple[str, str]]

_CHUNK_ROWS, _CHUNK_BYTES, _CHUNK_SECONDS = 1 << 16, 8 << 20, 0.5
_SECONDS_PER_LAYER = 5e-5  # to stop at both its ends
SECONDS_PER_VALUE = 4e-8  # to make it, and to compare it


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise HarnessError(f"expected a model from mcu.model(...), got {model!r:.60}")


class Found(Exception):
    """Carries a failing case out of a search."""

    def __init__(self, case: Batch) -> None:
        self.case = case


@dataclass
class Ruling:
    """What a rule makes of one batch."""

    results: Results
    failed: Array  # per row
    explain: Callable[[int], tuple[str, MessageLines]]  # a headline and details for one failed row
    # For a search, with one column per prediction. The first goal is nearness to failing.
    own_goals: Callable[[], list[Array]]
    own_labels: Callable[[], list[Array]] = list
    errors: Array | None = None
    changed: Array | None = None
    decisions: Array | None = None
    right: Array | None = None  # the reference's decisions
    compared: tuple[Array, Array] | None = None  # the last output of the firmware and of the reference
    differences: list[Array] | None = None  # |firmware - reference| of each output; given with `errors`
    # These two are for explaining a disagreement.
    sides: tuple[Sequence[Array], Sequence[Array]] = (), ()  # each output of the firmware, and of the reference
    culprit: Callable[[int], tuple[int, int]] | None = None  # the output and the element that make a row fail
    # Where layers are compared: for each output of each layer, a verdict on a model that has only that output.
    by_layer: Callable[[], list["Ruling"]] = list

    def scores(self) -> Scores:
        return Scores(self.errors, self.differences, self.decisions, self.right, self.changed, self.compared)

    def goals(self) -> Array:
        """What a search tries to raise."""
        return np.vstack([*self.own_goals(), self.results.counts, self.results.stack_depths], dtype=np.float64)

    def labels(self) -> Array:
        """What tells one behaviour from another."""
        path = self.results.counts if self.results.instructions is None else self.results.instructions
        firsts = [output.reshape(len(output), -1)[:, 0] for output in self.results.outputs[-1:]]
        return np.vstack([path, *firsts, *self.own_labels()], dtype=np.float64)


class Rule(ABC):
    """What a check requires of each prediction."""

    name: str  # under which its failures are saved
    call: str  # how to write this check, up to its inputs
    reference: Callable[..., Any] | None = None
    raw: bool = False  # the reference gives raw values, and so may wrap on purpose
    needs_layers: bool = False  # `judge` looks at the outputs of the model's layers
    tolerances: Mapping[str, Any] = {}  # these three are for the gate
    labels: Array | None = None
    budget_cycles: float | None = None

    @abstractmethod
    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        """`counts` is false for inputs that are tried only to shrink or confirm a failure."""

    def over_budget(self, results: Results) -> Array:
        """The rows that take too long or too much stack, whatever their inputs and outputs."""
        return np.zeros(len(results.counts), bool)

    def excess(self, results: Results, row: int) -> str:
        """By how much one of those rows does."""
        return ""

    def diagnose(self, case: Batch, stream: bool) -> MessageLines:
        """More lines for a confirmed failure, which may take further runs."""
        return []


@dataclass(repr=False)
class Summary(Tally):
    """What a check that passed has seen."""

    cycle_source: str = ""
    worst_input: Any = None  # where the error was largest
    slowest_input: Any = None
    changed_decisions: int | None = None  # None unless a decision was compared
    classes_reached: Counter[Any] = field(default_factory=Counter)  # the firmware's decisions, with their counts
    covered_all: bool = False  # every possible input was tried
    seed: int | None = None  # None if nothing was drawn
    inputs_skipped: int = 0  # by `where=`

    def __repr__(self) -> str:
        parts = [f"{'all ' if self.covered_all else ''}{self.inputs_tried:,} inputs"]
        if self.inputs_skipped:
            parts[0] += f" that meet where= ({self.inputs_skipped:,} did not)"
        if self.worst_error is not None:
            parts.append(f"worst error {self.worst_error:.4g}")
        if self.changed_decisions is not None:
            parts.append(f"{self.changed_decisions:,} changed decisions")
        if self.classes_reached:
            parts.append(f"classes reached {sorted(self.classes_reached)}")
        if self.histogram and self.unit:
            least, _, most = self.spread()
            parts.append(
                f"{least:,} to {most:,} {self.unit}" + (f" ({self.cycle_source})" if self.unit == "cycles" else "")
            )
            parts.append(f"{self.stack_bytes:,} bytes of stack")
        return ", ".join(parts + ([] if self.seed is None else [f"seed {self.seed}"]))


class Trial:
    """One check of one model, from its first input to its last."""

    def __init__(self, model: Model, rule: Rule, stream: bool, where: Callable[..., Any] | None = None) -> None:
        self.model = model
        self.rule = rule
        self.stream = stream
        self.where = where
        self.summary = Summary(unit=model.target.unit, cycle_source=model.target.cycle_source)
        self.sample = Sample(model)
        self.largest_error = 0.0  # of any row that has run, whether it counts or not
        self.worst_case: Batch | None = None  # which has that error
        self.again = "inputs=None"  # the arguments that repeat this check
        self.rows_run = 0
        self._runs = 0
        self.progress: Any = None  # a bar
        self.executor: Executor | None = None
        self.listener: CheckListener | None = None
        self._run_seconds = self._fault_seconds = 0.0
        self._costs = model.target.costs
        specs = [*model.inputs, *model.outputs]
        self._row_seconds = sum(SECONDS_PER_VALUE * s.size + self._costs.per_byte * s.nbytes for s in specs)
        self._row_seconds += 4 * self._costs.per_byte
        self._row_bytes = sum(spec.nbytes for spec in specs)
        if model.rehearsal:  # a buffer with a fill travels in every row too
            self._row_bytes = max(self._row_bytes, model.rehearsal.bound.plan.row_bytes)
        if isinstance(rule.reference, Reference):
            self._row_seconds += rule.reference.seconds_per_row
        if model.shows_layers:
            self._row_seconds += _SECONDS_PER_LAYER * len(model.layers)
            self._row_bytes += sum(spec.nbytes for spec in model.layer_outputs) * rule.needs_layers
        self.most_rows = max(min(_CHUNK_ROWS, _CHUNK_BYTES // self._row_bytes), 1)  # in one batch

    def valid(self, batch: Batch) -> tuple[Batch, Array | None]:
        """The rows that meet the precondition, and their indices; None if there is no precondition."""
        if self.where is None or not len(batch[0]):
            return batch, None
        with np.errstate(all="ignore"):
            meets = np.asarray(self.where(*(array.copy() for array in batch)))
        if meets.dtype != np.bool_ or meets.shape != (len(batch[0]),):
            raise HarnessError(
                f"where= returned {meets.dtype} of shape {meets.shape} for {len(batch[0]):,} row(s); "
                "return one bool per row, as lambda x: (x > 0).all(axis=1) does"
            )
        rows = np.flatnonzero(meets)
        return tuple(array.take(rows, 0) for array in batch), rows

    def admit(self, batch: Batch) -> tuple[Batch, Array | None]:
        """As `valid`, for rows that count."""
        kept, rows = self.valid(batch)
        self.summary.inputs_skipped += len(batch[0]) - len(kept[0])
        return kept, rows

    def announce(self, batch: Batch, numbers: Array) -> None:
        """Say which rows of the data set are judged next, as expected outputs and unquantised inputs go by row."""
        if isinstance(self.rule.reference, Reference):
            self.rule.reference.announce(batch, numbers)

    def run(self, batch: Batch, counts: bool = False, wait: Callable[[], Results] | None = None) -> Ruling | Fault:
        """Run valid rows. `wait` gives the results of a batch that was submitted to an executor."""
        try:
            predict = self.model.stream if self.stream else self.model.run
            results = wait() if wait else predict(*batch, layers=self.rule.needs_layers)
        except Fault as fault:
            self._fault_seconds += self._costs.per_run + self._costs.per_cycle * fault.cycles
            return fault
        self._run_seconds += self._costs.per_run + self._costs.per_cycle * int(results.counts.sum())
        self._run_seconds += self._row_seconds * len(batch[0]) + results.extra_seconds
        self.rows_run += len(batch[0])
        self._runs += 1
        verdict = self.rule.judge(batch, results, counts)
        self._judge_status(verdict)
        if verdict.errors is not None:
            error = float(verdict.errors.max())
            self.model.target.tally(self.model.name).add_error(error)
            if error > self.largest_error:
                self.largest_error = error
                self.worst_case = self.case(batch, int(verdict.errors.argmax()))
        if counts:
            self._count(batch, results, verdict)
            self.progress.update(len(batch[0]))
            if self.listener:
                self.listener.counted(batch, results, verdict.scores())
        return verdict

    def failures(self, batch: Batch) -> list[int]:
        """The rows that fail, among those that meet the precondition. None of them counts."""
        kept, rows = self.valid(batch)
        failed = self.failed_rows(self.run(kept)) if len(kept[0]) else []
        return failed if rows is None else rows[failed].tolist()

    def explain_status(self, results: Results, row: int) -> tuple[str, MessageLines]:
        status = self.model.status
        assert status is not None
        value = results.values[row].item()
        remedy = f"if that means success, make the model with status={value}; if it is no status, with status=None"
        return f"returns the status {status.spell(value)}; success is {status.success}", [("remedy", remedy)]

    def _judge_status(self, verdict: Ruling) -> None:
        """An error status fails its row, and explains whatever else is wrong with it."""
        if self.model.status is None or not (refused := self.model.status.failed(verdict.results.values)).any():
            return
        results, explain_otherwise = verdict.results, verdict.explain

        def explain(row: int) -> tuple[str, MessageLines]:
            if not refused[row]:
                return explain_otherwise(row)
            text, lines = self.explain_status(results, row)
            return f"{self.model.name} {text}", lines

        verdict.failed = verdict.failed | refused
        verdict.explain = explain

    @staticmethod
    def failed_rows(outcome: Ruling | Fault) -> list[int]:
        """A fault ends the batch, so it is the only failure listed."""
        return [outcome.row] if isinstance(outcome, Fault) else np.flatnonzero(outcome.failed).tolist()

    def case(self, batch: Batch, row: int) -> Batch:
        """The part of a batch that one row's result depends on."""
        case = tuple(array[0 if self.stream else row : row + 1].copy() for array in batch)
        return self.valid(case)[0] if self.stream else case

    def as_input(self, case: Batch) -> Any:
        """A case as users know it: a row or a sequence, in a tuple if the model has several inputs."""
        values = case if self.stream else tuple(array[0] for array in case)
        return values[0] if len(values) == 1 else values

    @property
    def seconds(self) -> float:
        """Spent so far: nominal ones, counted from the target's costs."""
        return self._run_seconds + self._fault_seconds

    def seconds_per_row(self) -> float:
        return self._run_seconds / self.rows_run if self.rows_run else self._row_seconds

    def seconds_per_further_row(self) -> float:
        """Without the round trip that each run costs on a board, however many rows it has."""
        return self.seconds_per_row() - self._costs.per_run * self._runs / max(self.rows_run, 1)

    def chunk_rows(self) -> int:
        """How many rows to run at once: enough to hide Python's cost, few enough for a moving progress bar."""
        by_time = int(_CHUNK_SECONDS / self.seconds_per_row()) if self.rows_run else 8
        return max(1, min(self.most_rows, by_time))

    def _count(self, batch: Batch, results: Results, verdict: Ruling) -> None:
        summary = self.summary
        self.sample.add(batch, results, verdict.errors)
        if not summary.histogram or max(results.histogram) > max(summary.histogram):
            summary.slowest_input = self.as_input(self.case(batch, int(results.counts.argmax())))
        summary.add(results)
        if verdict.errors is not None and (summary.worst_error is None or verdict.errors.max() > summary.worst_error):
            summary.worst_error = float(verdict.errors.max())
            summary.worst_input = self.as_input(self.case(batch, int(verdict.errors.argmax())))
        if verdict.changed is not None:
            summary.changed_decisions = (summary.changed_decisions or 0) + int(np.count_nonzero(verdict.changed))
        if verdict.decisions is not None and verdict.decisions.ndim == 1 and len(summary.classes_reached) < 1000:
            summary.classes_reached.update(occurrences(verdict.decisions))
