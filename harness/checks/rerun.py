"""Run rows that have passed again under other conditions, and tell whether anything then goes wrong.

A rerun is *clean* if it runs as the check's own rows do: from the model's state, with zeros in every buffer. A *piece*
is one buffer or argument of the model's call, and goes by its number in the call's `Layout`.
"""

import enum
from dataclasses import dataclass, replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.trial import Trial
from harness.errors import Fault, NoRoom
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

_CLEAN = Conditions()
_ROUND_TRIPS = 8  # that one rerun takes on a board, which restarts first


class Symptom(enum.Enum):
    """How a rerun goes wrong. If one row has several symptoms, the first of these is reported."""

    FAULT = enum.auto()
    STATUS = enum.auto()
    OUTPUT = enum.auto()  # it differs from the one on clean memory
    BUDGET = enum.auto()


@dataclass(frozen=True)
class Attempt:
    """Some rows of a sample, and how to run them."""

    picks: Array  # indices in the sample, in the order in which they run
    conditions: Conditions
    stream: bool  # whether each row starts from what the one before it left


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
    """A sample of a check's rows, with the outputs that they have on clean memory.

    Most outputs are *steady*: every rerun must give the same bits. Sound firmware may vary the others, which are
    pointers, the larger members of unions, and whatever differs between two clean runs. Those are held to the check's
    reference instead.
    """

    def __init__(self, trial: Trial, rehearsal: Rehearsal, rows: Batch) -> None:
        self.trial = trial
        self.rehearsal = rehearsal
        self.rows = rows
        self.seconds = 0.0  # nominal ones, spent so far
        self.failing_sequence: Batch | None = None  # of a stream: the sample, up to a row that fails even when clean
        self.steady = rehearsal.steady_outputs()  # by their indices
        self.holds_budget = True  # false where this target's counts cannot stand for those that the budget is of
        self._clean = self._run_clean()

    def __len__(self) -> int:
        return len(self.rows[0])

    @property
    def clean(self) -> Results:
        """The results of the sample on clean memory. An empty sample has none."""
        assert self._clean is not None
        return self._clean

    def batch(self, picks: Array) -> Batch:
        return tuple(array.take(picks, 0) for array in self.rows)

    def blank_buffers(self) -> frozenset[int]:
        """Return the pieces that a stream can keep from row to row: Outputs and Scratch with a buffer but no fill."""
        pieces = self.rehearsal.bound.layout.pieces
        return frozenset(number for number, piece in enumerate(pieces) if piece.is_blank and piece.form.by_pointer)

    def run(self, attempt: Attempt) -> Results | Fault:
        """Run an attempt without judging it. This raises `NoRoom` if it does not fit the target."""
        costs = self.trial.model.target.costs
        self.seconds += _ROUND_TRIPS * costs.per_run + len(attempt.picks) * self.trial.seconds_per_further_row()
        try:
            return self.rehearsal.run(self.batch(attempt.picks), attempt.conditions, stream=attempt.stream)
        except Fault as fault:
            self.seconds += costs.per_cycle * fault.cycles
            return fault

    def judge(self, attempt: Attempt) -> Problem | Results:
        """Run an attempt, and return its first problem or else its results."""
        return self.assess(attempt, self.run(attempt))

    def assess(self, attempt: Attempt, outcome: Results | Fault) -> Problem | Results:
        """Return the first problem in the outcome of an attempt, or else the results."""
        first = self.first_problem_besides_outputs(attempt, outcome)
        if isinstance(outcome, Fault):
            assert first is not None
            return first
        problems = [first] if first else []
        clean = self._clean_outputs(attempt.picks)
        for number, wrong in self._wrong_outputs(attempt, outcome, clean).items():
            row = int(wrong.argmax())
            problems.append(Problem(attempt, row, Symptom.OUTPUT, outcome, number, clean[number][row]))
        return min(problems, key=_precedence, default=outcome)

    def first_problem_besides_outputs(self, attempt: Attempt, outcome: Results | Fault) -> Problem | None:
        """Return the first fault, error status or broken budget in the outcome of an attempt."""
        if isinstance(outcome, Fault):
            return Problem(attempt, outcome.row, Symptom.FAULT, outcome)
        problems = [
            Problem(attempt, int(failed.argmax()), symptom, outcome)
            for symptom, failed in self._failures_besides_outputs(outcome).items()
            if failed.any()
        ]
        return min(problems, key=_precedence, default=None)

    def add_to_summary(self, attempt: Attempt, results: Results) -> None:
        """Let the cycles and the memory of an attempt that has passed raise the most that the check reports."""
        trial = self.trial
        summary = trial.summary
        if summary.histogram and results.counts.max() > max(summary.histogram):
            summary.slowest_input = trial.as_input(trial.case(self.batch(attempt.picks), int(results.counts.argmax())))
        summary.add_extra(results)
        trial.model.target.tally(trial.model.name).add_extra(results)

    def drop_unrepeatable_outputs(self) -> bool:
        """Stop taking for steady the outputs that differ between clean runs, as from a random number generator.

        Return whether there were any.
        """
        conditions = _CLEAN
        if Capability.MOVABLE_BUFFERS in self.trial.model.target.has and not self.trial.stream:
            # Outside a stream, kept buffers are still clean, but get new addresses. So an address is dropped too.
            conditions = Conditions(kept=self.blank_buffers())
        try:
            again = self.run(Attempt(np.arange(len(self)), conditions, self.trial.stream))
        except NoRoom:
            return False
        if isinstance(again, Fault):
            return False
        before = self.steady
        self.steady = [n for n in before if not rows_with_other_bits(self.clean.outputs[n], again.outputs[n]).any()]
        return self.steady != before

    def _failures_besides_outputs(self, results: Results) -> dict[Symptom, Array]:
        failures = {Symptom.BUDGET: self.trial.rule.over_budget(results) & self.holds_budget}
        if status := self.trial.model.status:
            failures[Symptom.STATUS] = status.failed(results.values)
        return failures

    def _wrong_outputs(self, attempt: Attempt, results: Results, clean: list[Array]) -> dict[int, Array]:
        """Return which rows are wrong, for each output that has any."""
        differing = {
            number: rows_with_other_bits(output, results.outputs[number])
            for number, output in enumerate(clean)
            if output.tobytes() != results.outputs[number].tobytes()
        }
        wrong = {number: rows for number, rows in differing.items() if number in self.steady}
        rule = self.trial.rule
        if wrong or not differing or rule.reference is None:
            return wrong
        # Only unsteady outputs differ. That is wrong in a row that passes with its clean outputs, but not with these.
        batch = self.batch(attempt.picks)
        ruling = rule.judge(batch, results, False)
        if not ruling.failed.any():
            return {}
        spoilt = ruling.failed & ~rule.judge(batch, replace(results, outputs=clean), False).failed
        if not spoilt.any():
            return {}
        row = int(spoilt.argmax())
        suspects = [number for number, rows in differing.items() if rows[row]]
        if ruling.culprit and ruling.culprit(row)[0] in suspects:
            return {ruling.culprit(row)[0]: spoilt}
        return dict.fromkeys(suspects, spoilt)

    def _run_clean(self) -> Results | None:
        """Run the sample clean. That of a stream is a new sequence, perhaps no valid one, and is cut at a failure."""
        while len(self):
            outcome = self.run(Attempt(np.arange(len(self)), _CLEAN, self.trial.stream))
            if not self.trial.stream:
                if isinstance(outcome, Fault):
                    raise outcome
                return outcome
            if isinstance(outcome, Fault):
                end = outcome.row
            else:
                failed = np.any([*self._failures_besides_outputs(outcome).values()], axis=0)
                if not failed.any():
                    return outcome
                end = int(failed.argmax())
            self.failing_sequence = tuple(array[: end + 1] for array in self.rows)
            self.rows = tuple(array[:end] for array in self.rows)
        return None

    def _clean_outputs(self, picks: Array) -> list[Array]:
        """Return the clean outputs of these rows. A stream in a new order is run for them; a fault gives none."""
        if self.trial.stream and not np.array_equal(picks, np.arange(min(len(picks), len(self)))):
            outcome = self.run(Attempt(picks, _CLEAN, True))
            return [] if isinstance(outcome, Fault) else outcome.outputs
        return [output.take(picks, 0) for output in self.clean.outputs]


def _precedence(problem: Problem) -> tuple[int, int]:
    return problem.row, problem.symptom.value


def rows_with_other_bits(first: Array, second: Array) -> Array:
    """Return which rows of two arrays differ in any bit. Unlike `!=`, this finds a NaN equal to itself."""
    unsigned = f"u{first.itemsize}"
    return np.asarray((first.view(unsigned) != second.view(unsigned)).reshape(len(first), -1).any(1))


def at_data_address(image: Image, variable: Symbol) -> Symbol:
    """Return a variable with the address that a pointer to it holds. AVR's linker adds an offset to those in RAM."""
    return replace(variable, address=variable.address - image.traits.ram_offset)
