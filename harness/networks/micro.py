"""Make a model of a TFLite Micro interpreter in the firmware."""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.calling.values import Array, Input, Output
from harness.errors import Fault, HarnessError
from harness.networks.interpreter import Interpreter
from harness.target.capability import Capability
from harness.target.listening import Action, step
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

INVOKE = "MicroInterpreter::Invoke"


@step(Action.MODEL)
def tflite_micro(
    mcu: Target,
    interpreter: str | None = None,
    *,
    state: Iterable[str] | None = None,
    min_value: ArrayLike | None = None,
    max_value: ArrayLike | None = None,
) -> Model:
    """Return the model that `MicroInterpreter::Invoke` runs, with its tensors' types and quantisation, and its layers.

    `interpreter` is a C expression for it; by default, the one that a variable holds. What the network remembers, as
    an LSTM or an SVDF does, is its state: each row of `run` starts afresh, and `stream` carries it on. `min_value` and
    `max_value` bound every input.
    """
    found = Interpreter(mcu, interpreter)
    _check_allocated(mcu, found)
    graphs = found.graphs()
    network = graphs[0]

    def described(kind: Any, field: str, **options: Any) -> Any:
        return found.tensor(field).described(kind, at=f"{found.name}.{field}.data.data", **options)

    inputs = [
        described(Input, f"input_tensors_[{number}]", min_value=min_value, max_value=max_value)
        for number in range(len(network.inputs))
    ]
    outputs = [described(Output, f"output_tensors_[{number}]") for number in range(len(network.outputs))]
    named = [state] if isinstance(state, str) else state or []
    remembered = [*named, *found.state(graphs)]
    # A board cannot show layers, and each read of it is a round trip.
    layers = found.layers(network) if Capability.LAYERS in mcu.has else []
    model = _InvokeModel(mcu, mcu.model(INVOKE, found.name, *inputs, *outputs, state=remembered, layers=layers))
    model.tflite = found.file()
    model.arena_bytes = found.arena_bytes()
    model.multipliers = found.multipliers(network)
    return model


def _check_allocated(mcu: Target, interpreter: Interpreter) -> None:
    """Raise a Fault if AllocateTensors has failed, and a HarnessError if it has not run."""
    if interpreter.is_allocated():
        return
    if interpreter.has_tried_to_allocate():
        fault = Fault(
            f"AllocateTensors has failed in {mcu}; make the tensor arena larger, "
            "and see that the op resolver has every operator of the model"
        )
        fault.cause = "AllocateTensors has failed"
        raise fault
    raise HarnessError(
        f"{interpreter.name} has no tensors yet; first call the function that runs AllocateTensors, or run past it"
    )


class _InvokeModel(Model):
    """A model of Invoke in which an error status is a Fault, as the outputs then hold whatever was in the arena."""

    def __init__(self, mcu: Target, model: Model) -> None:
        inputs = {f"input({index})": spec for index, spec in enumerate(model.inputs)}
        outputs = {f"output({index})": spec for index, spec in enumerate(model.outputs)}
        super().__init__(mcu, "Invoke", inputs, outputs)
        self._model = model
        self.assumptions = model.assumptions
        self.guesses = model.guesses
        self.layers = model.layers
        self.status = model.status
        self.rehearsal = model.rehearsal

    def audit(self, *inputs: object, stream: bool = False) -> None:
        self._model.audit(*inputs, stream=stream)

    def start_rows(self, executor: Executor, batches: tuple[Array, ...]) -> Any:
        return self._model.start_rows(executor, batches)

    def predict_rows(self, batches: tuple[Array, ...], stream: bool, started: Any) -> Results:
        results = self._model.predict_rows(batches, stream, started)
        failed = np.flatnonzero(results.values)
        if failed.size:
            cause = f"Invoke returned the error status {results.values[failed[0]]}"
            fault = Fault(f"{cause}\n  in {self.target}")
            fault.cause = cause
            fault.place = fault.function = "Invoke"
            fault.row = int(failed[0])
            raise fault
        return results
