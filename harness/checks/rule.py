"""The interface between one kind of check and the code that runs every kind.

A check supplies a `Rule`, which turns the results of each batch into a `Ruling`. Besides the rows that fail, a ruling
gives the search two things to go by. A *goal* is a number for each row that the search tries to raise, such as the
error or the cycles. A *label* is a number for each row that tells one behaviour of the firmware from another, such as
the count of instructions or the first output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.formatting import MessageLines
from harness.target.listening import Batch, Scores
from harness.target.results import Results

Explanation = tuple[str, MessageLines]  # a headline, and the lines below it


def _no_explanation(row: int) -> Explanation:
    raise AssertionError(f"a rule has failed row {row}, but its ruling has no `explain`")


@dataclass
class Ruling:
    """What a rule makes of one batch. Its functions are called only when a failure or a search needs them."""

    results: Results
    failed: Array  # a bool for each row
    explain: Callable[[int], Explanation] = _no_explanation  # why the row of this index has failed
    # The rule's own goals and labels: arrays with one column for each row. The first goal is nearness to failing.
    own_goals: Callable[[], list[Array]] = list
    own_labels: Callable[[], list[Array]] = list

    # What a comparison with a reference adds, for the summary and the gate. Each array has an entry for each row.
    errors: Array | None = None  # the largest error of any output
    differences: list[Array] | None = None  # |firmware - reference| of each output; given with `errors`
    decisions: Array | None = None  # the firmware's
    right: Array | None = None  # the reference's decisions
    changed: Array | None = None  # whether those two differ by more than the margin
    compared: tuple[Array, Array] | None = None  # the last output of the firmware and of the reference

    # What `why` needs in order to trace a disagreement.
    sides: tuple[Sequence[Array], Sequence[Array]] = (), ()  # each output of the firmware, and of the reference
    culprit: Callable[[int], tuple[int, int]] | None = None  # the output and the element that make a row fail
    # Where layers are compared: for each output of each layer, a ruling on a model that has only that output.
    by_layer: Callable[[], list["Ruling"]] = list

    def scores(self) -> Scores:
        """Return the figures that the gate records."""
        return Scores(self.errors, self.differences, self.decisions, self.right, self.changed, self.compared)

    def goals(self) -> Array:
        """Return the rule's own goals, then the cycles and the stack, with one column for each row of the batch."""
        return np.vstack([*self.own_goals(), self.results.counts, self.results.stack_depths], dtype=np.float64)

    def labels(self) -> Array:
        """Return the length of the path through the code, the last output's first element, and the rule's labels."""
        path = self.results.counts if self.results.instructions is None else self.results.instructions
        first_elements = [output.reshape(len(output), -1)[:, 0] for output in self.results.outputs[-1:]]
        return np.vstack([path, *first_elements, *self.own_labels()], dtype=np.float64)


class Rule(ABC):
    """What a check requires of each prediction. A subclass sets `name` and `call`, and implements `judge`."""

    name: str  # baselines and saved failures know the check by this
    call: str  # the source text of a call of this check, up to its inputs, for the line that reproduces a failure
    reference: Callable[..., Any] | None = None
    raw: bool = False  # the reference gives raw values, and so may wrap on purpose
    needs_layers: bool = False  # `judge` looks at the outputs of the model's layers

    # What the gate records of the check; see `listening.Check`.
    tolerances: Mapping[str, Any] = {}
    labels: Array | None = None  # the right class of each given row
    budget_cycles: float | None = None

    @abstractmethod
    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        """Rule on a batch. `counts` is false for rows that must stay out of any totals, as while a failure shrinks."""

    def over_budget(self, results: Results) -> Array:
        """Return which rows take too long or too much stack. Every rerun is held to this, so it must be cheap."""
        return np.zeros(len(results.counts), bool)

    def excess(self, results: Results, row: int) -> str:
        """Say by how much a row is over budget, in words that follow the model's name."""
        return ""

    def diagnose(self, case: Batch, stream: bool) -> MessageLines:
        """Return more lines for the message of a confirmed failure. This may run the firmware again."""
        return []
