"""Run inputs, judge them by a rule, and keep the figures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from harness.calling.values import Array
from harness.errors import Fault
from harness.target import Model, Results, Tally

Batch = tuple[Array, ...]  # one array per Input, with equally many rows
Lines = list[tuple[str, str]]

_CHUNK_ROWS, _CHUNK_BYTES, _CHUNK_CYCLES = 1 << 16, 8 << 20, 100_000_000


@dataclass
class Verdict:
    failed: Array  # per row
    explain: Callable[[int], tuple[str, Lines]]  # a headline and details for one failed row
    errors: Array | None = None
    changed: Array | None = None


class Rule(Protocol):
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
    covered_all: bool = False  # every possible input was tried
    seed: int | None = None  # None if nothing was drawn

    def __repr__(self) -> str:
        parts = [f"{'all ' if self.covered_all else ''}{self.inputs_tried:,} inputs"]
        if self.worst_error is not None:
            parts.append(f"worst error {self.worst_error:.4g}")
        if self.changed_decisions is not None:
            parts.append(f"{self.changed_decisions:,} changed decisions")
        if self.histogram:
            parts.append(f"{self.min_cycles:,} to {self.max_cycles:,} cycles ({self.cycle_source})")
        parts.append(f"{self.stack_bytes:,} bytes of stack")
        return ", ".join(parts + ([] if self.seed is None else [f"seed {self.seed}"]))


class Trial:
    """One check of one model, from its first input to its last."""

    def __init__(self, model: Model, rule: Rule, stream: bool) -> None:
        self.model = model
        self.rule = rule
        self.stream = stream
        self.summary = Summary(cycle_source=model.target.cycle_source)
        self.cycles_spent = 0
        self.rows_run = 0

    def run(self, batch: Batch, counts: bool = False) -> Verdict | Fault:
        try:
            results = self.model.stream(*batch) if self.stream else self.model.run(*batch)
        except Fault as fault:
            self.cycles_spent += fault.cycles
            return fault
        self.cycles_spent += int(results.cycles.sum())
        self.rows_run += len(results.cycles)
        verdict = self.rule.judge(batch, results, counts)
        if verdict.errors is not None:
            self.model.target.tally(self.model.name).add_error(float(verdict.errors.max()))
        if counts:
            self._count(batch, results, verdict)
        return verdict

    def failures(self, batch: Batch, counts: bool = False) -> list[int]:
        """The rows that fail. A fault ends the batch, so it is the only one listed."""
        outcome = self.run(batch, counts)
        return [outcome.row] if isinstance(outcome, Fault) else np.flatnonzero(outcome.failed).tolist()

    def case(self, batch: Batch, row: int) -> Batch:
        """The part of a batch that one row's result depends on."""
        return tuple(array[0 if self.stream else row : row + 1].copy() for array in batch)

    def as_input(self, case: Batch) -> Any:
        """A case as users know it: a row or a sequence, in a tuple if the model has several inputs."""
        values = case if self.stream else tuple(array[0] for array in case)
        return values[0] if len(values) == 1 else values

    def chunk_rows(self) -> int:
        """How many rows to run at once: enough to hide Python's cost, few enough for a tenth of a second."""
        by_size = _CHUNK_BYTES // sum(spec.nbytes for spec in [*self.model.inputs, *self.model.outputs])
        by_time = _CHUNK_CYCLES * self.rows_run // max(self.cycles_spent, 1) if self.rows_run else 8
        return max(1, min(_CHUNK_ROWS, by_size, by_time))

    def _count(self, batch: Batch, results: Results, verdict: Verdict) -> None:
        summary = self.summary
        if not summary.histogram or results.cycles.max() > summary.max_cycles:
            summary.slowest_input = self.as_input(self.case(batch, int(results.cycles.argmax())))
        summary.add(results)
        if verdict.errors is not None and (summary.worst_error is None or verdict.errors.max() > summary.worst_error):
            summary.worst_error = float(verdict.errors.max())
            summary.worst_input = self.as_input(self.case(batch, int(verdict.errors.argmax())))
        if verdict.changed is not None:
            summary.changed_decisions = (summary.changed_decisions or 0) + int(verdict.changed.sum())
