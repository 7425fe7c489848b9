"""The model that `Target.model` makes: one call of a function for each prediction."""

from concurrent.futures import Executor
from typing import Any

from harness.calling.rows import pack_rows
from harness.calling.status import Status
from harness.calling.values import Array, Output
from harness.target.backend import Backend
from harness.target.listening import Action, step
from harness.target.model import Model
from harness.target.rehearsal import RETURN_VALUE, Rehearsal
from harness.target.results import Results


class FunctionModel(Model):
    """A model that is one call of a function in a target's image."""

    target: Backend
    rehearsal: Rehearsal

    def __init__(self, rehearsal: Rehearsal, status: Status | None, assumptions: list[str], guesses: list[str]) -> None:
        bound = self._bound = rehearsal.bound
        self._setup = rehearsal.setup
        blank = rehearsal.blank_outputs()
        given = {column.name: column.spec for column in bound.outputs if not column.spec.is_struct}
        given[RETURN_VALUE] = rehearsal.returns
        outputs = {name: given.get(name) or Output(array.dtype, array.shape[1:]) for name, array in blank.items()}
        inputs = {column.name: column.spec for column in bound.inputs}
        super().__init__(rehearsal.target, bound.plan.function.name, inputs, outputs)
        self.assumptions = assumptions
        self.guesses = guesses
        self.status = status
        self.rehearsal = rehearsal

    def audit(self, *inputs: object, stream: bool = False) -> None:
        with self.target.lock:
            self.target.check_open()
            rows = pack_rows(self._bound, self.batches(*inputs))
            self.target.audit_rows(self._bound.plan, rows, self._setup, stream=stream)

    @step(Action.MODEL)
    def in_place(self) -> Model:
        layout = self._bound.layout.copy()
        for number, piece in enumerate(layout.pieces[:]):
            if piece.inputs and piece.form.by_pointer and not piece.form.read_only and piece.form.slot is None:
                layout.return_in_place(number)
        rehearsal = Rehearsal(self.target, layout.bound(), self._setup, self.rehearsal.state_buffers, None)
        model = FunctionModel(rehearsal, self.status, self.assumptions, self.guesses)
        model.layers = self.layers
        return model

    def start_rows(self, executor: Executor, batches: tuple[Array, ...]) -> Any:
        with self.target.lock:
            self.target.check_open()
            return self.target.submit_rows(executor, self._bound.plan, pack_rows(self._bound, batches), self._setup)

    def predict_rows(self, batches: tuple[Array, ...], stream: bool, started: Any) -> Results:
        bound = self._bound
        target = self.target
        with target.lock:
            target.check_open()
            records = started() if started else None
            if records is None:
                records = target.run_rows(bound.plan, pack_rows(bound, batches), self._setup, stream=stream)
            return self.rehearsal.results(bound, records)
