"""Run rows that have passed again under other conditions, and tell whether anything then goes wrong."""

import enum
from dataclasses import dataclass

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.trial import Trial
from harness.errors import Fault, NoRoom
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

CLEAN = Conditions()


class Symptom(enum.Enum):
    FAULT = enum.auto()
    STATUS = enum.auto()
    OUTPUT = enum.auto()  # it differs from the one on clean memory
    BUDGET = enum.auto()


@dataclass(frozen=True)
class Attempt:
    """Some rows of a sample, and how to run them."""

    picks: Array  # indices in the sample, in the order in which they run
    conditions: Conditions
    stream: bool


@dataclass(frozen=True)
class Problem:
    """The first thing that went wrong in an attempt."""

    attempt: Attempt
    row: int  # an index in the attempt's picks
    symptom: Symptom
    outcome: Results | Fault
    output: int = 0  # the index of the one that differs
    clean: Array | None = None  # what that output is on clean memory


class Reruns:
    """A sample of a check's rows, with the outputs that they have on clean memory."""

    def __init__(self, trial: Trial, rehearsal: Rehearsal, rows: Batch) -> None:
        self.trial = trial
        self.rehearsal = rehearsal
        self.rows = rows
        self.seconds = 0.0  # nominal ones, spent so far
        self._steady = rehearsal.steady_outputs()
        self.clean = self._run_clean()

    def __len__(self) -> int:
        return len(self.rows[0])

    def batch(self, picks: Array) -> Batch:
        return tuple(array.take(picks, 0) for array in self.rows)

    def run(self, attempt: Attempt) -> Results | Fault:
        costs = self.trial.model.target.costs
        self.seconds += (
            8 * costs.per_run + len(attempt.picks) * self.trial.seconds_per_further_row()
        )  # a board restarts first
        try:
            return self.rehearsal.run(self.batch(attempt.picks), attempt.conditions, stream=attempt.stream)
        except Fault as fault:
            self.seconds += costs.per_cycle * fault.cycles
            return fault

    def judge(self, attempt: Attempt) -> Problem | Results:
        outcome = self.run(attempt)
        if isinstance(outcome, Fault):
            return Problem(attempt, outcome.row, Symptom.FAULT, outcome)
        problems = [
            Problem(attempt, int(failed.argmax()), symptom, outcome)
            for symptom, failed in self._own_failures(outcome).items()
            if failed.any()
        ]
        clean = self._clean_outputs(attempt.picks)
        for number in self._steady if clean else ():
            if (row := first_difference(clean[number], outcome.outputs[number])) is not None:
                problems.append(Problem(attempt, row, Symptom.OUTPUT, outcome, number, clean[number][row]))
        return min(problems, key=lambda problem: (problem.row, problem.symptom.value), default=outcome)

    def problem(self, attempt: Attempt) -> Problem | None:
        outcome = self.judge(attempt)
        return outcome if isinstance(outcome, Problem) else None

    def drop_unrepeatable_outputs(self) -> bool:
        """Stop comparing outputs that differ on clean memory too, as from a random number generator. Are there any?"""
        moved = CLEAN
        if Capability.MOVABLE_BUFFERS in self.trial.model.target.has and not self.trial.stream:
            # Outside a stream, kept buffers are still clean, but get new addresses. So an address is dropped too.
            pieces = self.rehearsal.bound.layout.pieces
            moved = Conditions(kept=frozenset(n for n, p in enumerate(pieces) if p.is_blank and p.form.by_pointer))
        try:
            again = self.run(Attempt(np.arange(len(self)), moved, self.trial.stream))
        except NoRoom:
            return False
        if isinstance(again, Fault) or self.clean is None:
            return False
        before = self._steady
        self._steady = [n for n in before if first_difference(self.clean.outputs[n], again.outputs[n]) is None]
        return self._steady != before

    def _own_failures(self, results: Results) -> dict[Symptom, Array]:
        status = self.trial.model.status
        failures = {Symptom.BUDGET: self.trial.rule.over_budget(results)}
        return failures | ({Symptom.STATUS: status.failed(results.values)} if status else {})

    def _run_clean(self) -> Results | None:
        """A stream's sample is a sequence that the check has not run, and it may be no valid one. It ends there."""
        while len(self):
            outcome = self.run(Attempt(np.arange(len(self)), CLEAN, self.trial.stream))
            if isinstance(outcome, Fault):
                if not self.trial.stream:
                    raise outcome
                end = outcome.row
            elif self.trial.stream and (failed := np.any([*self._own_failures(outcome).values()], axis=0)).any():
                end = int(failed.argmax())
            else:
                return outcome
            self.rows = tuple(array[:end] for array in self.rows)
        return None

    def _clean_outputs(self, picks: Array) -> list[Array]:
        assert self.clean is not None
        if self.trial.stream and not np.array_equal(picks, np.arange(min(len(picks), len(self)))):
            outcome = self.run(Attempt(picks, CLEAN, True))
            return [] if isinstance(outcome, Fault) else outcome.outputs
        return [output.take(picks, 0) for output in self.clean.outputs]


def first_difference(first: Array, second: Array) -> int | None:
    """The first row whose bits differ."""
    unsigned = f"u{first.itemsize}"
    differs = first.view(unsigned) != second.view(unsigned)
    return int(differs.argmax()) // (differs.size // len(differs)) if differs.any() else None
