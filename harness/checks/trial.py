"""Run inputs, judge them by a rule, and keep the figures."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from harness.calling.values import Array
from harness.errors import Fault, HarnessError
from harness.results import Results, Tally
from harness.target import Model

Batch = tuple[Array, ...]  # one array per Input, with equally many rows
Lines = list[tuple[str, str]]

_CHUNK_ROWS, _CHUNK_BYTES, _CHUNK_SECONDS = 1 << 16, 8 << 20, 0.5
_SECONDS_PER_VALUE = 4e-8  # to make it, and to compare it


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise HarnessError(f"expected a model from mcu.model(...), got {model!r:.60}")


class Found(Exception):
    """Carries a failing case out of a search."""

    def __init__(self, case: Batch) -> None:
        self.case = case


@dataclass
class Verdict:
    results: Results
    failed: Array  # per row
    explain: Callable[[int], tuple[str, Lines]]  # a headline and details for one failed row
    # For a search, with one column per prediction. The first goal is nearness to failing.
    own_goals: Callable[[], list[Array]]
    own_labels: Callable[[], list[Array]] = list
    errors: Array | None = None
    changed: Array | None = None
    decisions: Array | None = None
    right: Array | None = None  # the reference's decisions
    compared: tuple[Array, Array] | None = None  # the last output of the firmware and of the reference

    def goals(self) -> Array:
        """What a search tries to raise."""
        return np.vstack([*self.own_goals(), self.results.counts, self.results.stack_depths], dtype=np.float64)

    def labels(self) -> Array:
        """What tells one behaviour from another."""
        path = self.results.counts if self.results.instructions is None else self.results.instructions
        firsts = [output.reshape(len(output), -1)[:, 0] for output in self.results.outputs[-1:]]
        return np.vstack([path, *firsts, *self.own_labels()], dtype=np.float64)


class Rule(Protocol):
    name: str  # under which its failures are saved
    call: str  # how to write this check, up to its inputs

    def judge(self, batch: Batch, results: Results, counts: bool) -> Verdict:
        """`counts` is false for inputs that are tried only to shrink or confirm a failure."""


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

    def __repr__(self) -> str:
        parts = [f"{'all ' if self.covered_all else ''}{self.inputs_tried:,} inputs"]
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

    def __init__(self, model: Model, rule: Rule, stream: bool) -> None:
        self.model = model
        self.rule = rule
        self.stream = stream
        self.summary = Summary(unit=model.target.unit, cycle_source=model.target.cycle_source)
        self._run_seconds = self._fault_seconds = 0.0
        self._costs, specs = model.target.costs, [*model.inputs, *model.outputs]
        self._row_seconds = sum(_SECONDS_PER_VALUE * s.size + self._costs.per_byte * s.nbytes for s in specs)
        self._row_seconds += 4 * self._costs.per_byte
        self.rows_run = 0
        self.progress: Any = None  # a bar
        self.executor: Executor | None = None
        self.watcher: Callable[[Batch, Verdict], None] | None = None  # sees every batch that counts

    def run(self, batch: Batch, counts: bool = False, wait: Callable[[], Results] | None = None) -> Verdict | Fault:
        """`wait` gives the results of a batch that was submitted to an executor."""
        try:
            results = wait() if wait else self.model.stream(*batch) if self.stream else self.model.run(*batch)
        except Fault as fault:
            self._fault_seconds += self._costs.per_run + self._costs.per_cycle * fault.cycles
            return fault
        self._run_seconds += self._costs.per_run + self._costs.per_cycle * int(results.counts.sum())
        self._run_seconds += self._row_seconds * len(batch[0])
        self.rows_run += len(batch[0])
        verdict = self.rule.judge(batch, results, counts)
        if verdict.errors is not None:
            self.model.target.tally(self.model.name).add_error(float(verdict.errors.max()))
        if counts:
            self._count(batch, results, verdict)
            self.progress.update(len(batch[0]))
            if self.watcher:
                self.watcher(batch, verdict)
        return verdict

    def failures(self, batch: Batch, counts: bool = False) -> list[int]:
        return self.failed_rows(self.run(batch, counts))

    @staticmethod
    def failed_rows(outcome: Verdict | Fault) -> list[int]:
        """A fault ends the batch, so it is the only failure listed."""
        return [outcome.row] if isinstance(outcome, Fault) else np.flatnonzero(outcome.failed).tolist()

    def case(self, batch: Batch, row: int) -> Batch:
        """The part of a batch that one row's result depends on."""
        return tuple(array[0 if self.stream else row : row + 1].copy() for array in batch)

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

    def chunk_rows(self) -> int:
        """How many rows to run at once: enough to hide Python's cost, few enough for a moving progress bar."""
        by_size = _CHUNK_BYTES // sum(spec.nbytes for spec in [*self.model.inputs, *self.model.outputs])
        by_time = int(_CHUNK_SECONDS / self.seconds_per_row()) if self.rows_run else 8
        return max(1, min(_CHUNK_ROWS, by_size, by_time))

    def _count(self, batch: Batch, results: Results, verdict: Verdict) -> None:
        summary = self.summary
        if not summary.histogram or results.counts.max() > max(summary.histogram):
            summary.slowest_input = self.as_input(self.case(batch, int(results.counts.argmax())))
        summary.add(results)
        if verdict.errors is not None and (summary.worst_error is None or verdict.errors.max() > summary.worst_error):
            summary.worst_error = float(verdict.errors.max())
            summary.worst_input = self.as_input(self.case(batch, int(verdict.errors.argmax())))
        if verdict.changed is not None:
            summary.changed_decisions = (summary.changed_decisions or 0) + int(verdict.changed.sum())
        if verdict.decisions is not None and verdict.decisions.ndim == 1 and len(summary.classes_reached) < 1000:
            values, counts = np.unique(verdict.decisions, return_counts=True)
            summary.classes_reached.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
