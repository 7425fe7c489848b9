"""A model: something that takes batches of inputs and gives predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.calling.layers import Tap
from harness.calling.status import Status
from harness.calling.values import Array, Input, Output
from harness.errors import Fault, HarnessError
from harness.target import listening
from harness.target.capability import Capability
from harness.target.device import Device
from harness.target.rehearsal import Rehearsal
from harness.target.results import LayerResults, Results

MAX_BATCH_BYTES = 4 << 30  # of inputs and outputs


class Model(ABC):
    """Something that makes predictions, with its inputs and outputs described."""

    def __init__(self, target: Device, name: str, inputs: dict[str, Input], outputs: dict[str, Output]) -> None:
        self.target = target
        self.name = name
        self.input_names = list(inputs)
        self.inputs = list(inputs.values())
        self.output_names = list(outputs)
        self.outputs = list(outputs.values())
        self.assumptions: list[str] = []  # the stubs and register rules that stand in for the chip, as text
        self.guesses: list[str] = []  # what start-up had to guess about the chip, as text
        self.status: Status | None = None  # which of `Results.values` a check accepts
        self.rehearsal: Rehearsal | None = None  # None where the harness does not lay out the firmware's memory
        self.layers: list[Tap] = []
        self.tflite: bytes | None = None  # the file that a TFLite Micro interpreter runs
        self.arena_bytes: int | None = None  # how much of its tensor arena that interpreter uses
        self.multipliers = b""  # that interpreter's memory with the multipliers of its FULLY_CONNECTED operators

    def run(self, *inputs: object, layers: bool = False) -> Results:
        """Predict each row from the state at which the model was made. Pass one batch per `Input`.

        With `layers`, the results also have the cycles and the outputs of each layer.
        """
        return self._checked(inputs, stream=False, layers=layers)

    def stream(self, *inputs: object, layers: bool = False) -> Results:
        """Like `run`, but each row starts from the state that the row before it left."""
        return self._checked(inputs, stream=True, layers=layers)

    def submit(self, executor: Executor, *inputs: object) -> Callable[[], Results]:
        """Start `run` in a worker. The function that this returns waits for its results."""
        batches = self.batches(*inputs)
        return partial(self._checked, batches, False, self.start_rows(executor, batches))

    def audit(self, *inputs: object, stream: bool = False) -> None:  # noqa: B027 - some targets have none
        """Run a few rows again in the most watchful way that the target has, which is slow.

        It raises a Fault for damage that only this way shows, and a HarnessError if the fast way gave other results.
        """

    def in_place(self) -> "Model":
        """Return a model whose outputs are the Inputs that the function may write, or this one if there are none."""
        return self

    def batches(self, *inputs: object) -> tuple[Array, ...]:
        """Check the inputs and return them as arrays of the declared types. Several may come as one tuple."""
        if len(self.inputs) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        if len(inputs) != len(self.inputs):
            raise HarnessError(f"{self.name} needs one array for each Input, so {len(self.inputs)}; got {len(inputs)}")
        batches = tuple(
            spec.batch(values, f"input {name} of {self.name}")
            for spec, values, name in zip(self.inputs, inputs, self.input_names, strict=True)
        )
        if len({len(batch) for batch in batches}) > 1:
            raise HarnessError(f"the inputs of {self.name} need equal numbers of rows, got {list(map(len, batches))}")
        return batches

    @property
    def shows_layers(self) -> bool:
        """Whether the model has layers, and runs on a target that can look at them."""
        return bool(self.layers) and Capability.LAYERS in self.target.has

    @property
    def layer_outputs(self) -> list[Output]:
        return [output for layer in self.layers for output in layer.outputs]

    def __repr__(self) -> str:
        return f"<model {self.name} in {self.target}>"

    def _checked(self, inputs: tuple[object, ...], stream: bool, started: Any = None, layers: bool = False) -> Results:
        """Check the inputs, predict them, and tell the target's tally and the gate."""
        batches = self.batches(*inputs)
        if not len(batches[0]):
            raise HarnessError(f"{self.name} got no inputs; pass at least one row")
        specs = [*self.inputs, *self.outputs, *(self.layer_outputs if layers else ())]
        nbytes = len(batches[0]) * sum(spec.nbytes for spec in specs)
        if nbytes > MAX_BATCH_BYTES:
            raise HarnessError(
                f"this batch of {self.name} needs {nbytes:,} bytes; the limit is {MAX_BATCH_BYTES:,}, so split it"
            )
        try:
            # The gate compares each layer's cycles, so it needs them even if the caller has not asked.
            if layers or (self.shows_layers and started is None and listening.current()):
                results = self._predict_by_layer(batches, stream, with_outputs=layers)
            else:
                results = self.predict_rows(batches, stream, started)
        except Fault as fault:
            if len(batches[0]) > 1:
                fault.args = (f"{fault}, at row {fault.row:,} of the batch",)
            raise
        self.target.tally(self.name).add(results)
        if listener := listening.current():
            listener.ran(self, batches, results, stream)
        return results

    def _predict_by_layer(self, batches: tuple[Array, ...], stream: bool, with_outputs: bool) -> Results:
        rows = len(batches[0])
        # A count stays at -1 in a row that never calls the layer.
        layers = [
            LayerResults(np.full(rows, -1), [np.zeros(rows, spec.whole) for spec in tap.outputs if with_outputs])
            for tap in self.layers
        ]
        with self.target.tapping(self.layers, layers):
            if not layers:
                raise HarnessError(f"{self.name} has no layers; name them with mcu.model(..., layers=[Layer(...)])")
            results = self.predict_rows(batches, stream, None)
        succeeded = ~self.status.failed(results.values) if self.status else True
        for tap, layer in zip(self.layers, layers, strict=True):
            if np.any((layer.counts < 0) & succeeded):
                raise HarnessError(
                    f"{self.name} returned without a call of {tap}; list the layers in the order of their calls, "
                    "and keep the compiler from inlining them, as with __attribute__((noinline))"
                )
            layer.counts[layer.counts < 0] = 0
        return replace(results, layers=layers)

    def start_rows(self, executor: Executor, batches: tuple[Array, ...]) -> Any:
        """Start rows in a worker, for `predict_rows` to collect."""
        raise self.target.needs_emulator("executor=")

    @abstractmethod
    def predict_rows(self, batches: tuple[Array, ...], stream: bool, started: Any) -> Results:
        """Predict checked batches. Each kind of model supplies this. `started` is from `start_rows`, or None."""
