"""What a model asks of a board, and how the results of two such runs are compared."""

from typing import NamedTuple

import numpy as np

from harness.board.job import Order
from harness.board.spans import Span
from harness.board.state import Upkeep
from harness.calling.plan import VALUE_OFFSET, Plan, Role
from harness.calling.values import Array
from harness.target.backend import Setup


class ModelRequest(NamedTuple):
    """How to run a model's rows. The start of its setup is a `History`."""

    plan: Plan
    setup: Setup
    stream: bool  # each row goes on from the state that the last one left
    moved: bool = False  # the buffers lie elsewhere than usual

    def order(self, upkeep: Upkeep | None) -> Order:
        return Order(self.plan, self.setup, upkeep, self.moved)


def terminals(plan: Plan, role: Role | None = None) -> list[Span]:
    """Return the inputs and outputs that lie in variables, or only those of one role."""
    spans = []
    for argument in plan.in_place:
        form = argument.form
        if form.within.piece is None and role in (None, form.role):  # in no piece, the offset is an address
            spans.append(Span(form.within.offset, form.nbytes))
    return spans


def differs(results: Array, others: Array) -> Array:
    """Return for each row whether its return value or outputs differ."""
    first, second = (part.view(np.uint8).reshape(len(part), -1)[:, VALUE_OFFSET:] for part in (results, others))
    return np.asarray((first != second).any(axis=1))
