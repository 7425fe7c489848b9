"""The interface that every target has. A target supplies `_run`, `_save` and `_load`; the rest is written once."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from harness.calling.plan import Plan, Role, bind
from harness.calling.values import Array, Input, Output
from harness.errors import HarnessError
from harness.firmware.image import Image


@dataclass(frozen=True, eq=False)
class Call:
    value: Any  # None for a void function
    outputs: list[Array]  # one per Output argument
    cycles: int
    instructions: int
    stack_bytes: int
    cycle_source: str


@dataclass(frozen=True, eq=False)
class Results:
    """Each array has one row per prediction."""

    outputs: list[Array]  # raw; one per Output, or else the return value
    values: Array | None  # the return value; None for a void function
    cycles: Array
    instructions: Array
    stack_depths: Array
    new_branches: Array  # how many that no row had taken since `Target.forget_branches`
    cycle_source: str

    @property
    def stack_bytes(self) -> int:
        return int(self.stack_depths.max(initial=0))


@dataclass
class Tally:
    """Figures over any number of predictions, in memory that does not grow with it."""

    histogram: Counter[int] = field(default_factory=Counter)  # predictions by their cycles
    stack_bytes: int = 0
    worst_error: float | None = None  # None until an error has been measured

    def add(self, results: Results) -> None:
        if len(results.cycles) < 64:
            self.histogram.update(results.cycles.tolist())
        else:
            values, counts = np.unique(results.cycles, return_counts=True)
            self.histogram.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        self.stack_bytes = max(self.stack_bytes, results.stack_bytes)

    def add_error(self, error: float | None) -> None:
        if error is not None:
            self.worst_error = max(error, self.worst_error or 0.0)

    def merge(self, other: "Tally") -> None:
        self.histogram.update(other.histogram)
        self.stack_bytes = max(self.stack_bytes, other.stack_bytes)
        self.add_error(other.worst_error)

    @property
    def inputs_tried(self) -> int:
        return self.histogram.total()

    @property
    def min_cycles(self) -> int:
        return min(self.histogram)

    @property
    def median_cycles(self) -> int:
        """The lower median, so that it is a count that some prediction took."""
        values = sorted(self.histogram)
        reached = np.cumsum([self.histogram[value] for value in values])
        return values[int(np.searchsorted(reached, reached[-1] / 2))]

    @property
    def max_cycles(self) -> int:
        return max(self.histogram)


class Target(ABC):
    """Something that runs the functions of one image."""

    def __init__(self, image: Image, name: str, cycle_source: str) -> None:
        self.image = image
        self.name = name  # as --mcu-target spells it
        self.cycle_source = cycle_source
        self.tallies: dict[str, Tally] = {}  # by function
        self.closed = False
        self._lock = threading.RLock()  # two threads in one Unicorn engine hang or crash it
        self._reset_point: object = None

    def call(self, function: str, *arguments: object, returns: Any = None) -> Call:
        """Call a function once. What it changes stays changed."""
        plan, row = bind(self.image.function(function), arguments, returns, self.image.hard_float, Role.INPUT)
        with self._lock:
            self._check_open()
            record = self._run(plan, np.frombuffer(row, np.uint8).reshape(1, -1), b"", None, stream=True)
        cycles, instructions, stack_bytes, _, value = record.item()[:5]
        tally = self.tally(function)
        tally.histogram[cycles] += 1
        tally.stack_bytes = max(tally.stack_bytes, stack_bytes)
        outputs = [record[name][0, ...].copy() for name in (plan.result.names or ())[5:]]
        return Call(value if plan.value_words else None, outputs, cycles, instructions, stack_bytes, self.cycle_source)

    def model(self, function: str, *arguments: object, returns: Any = None) -> "Model":
        """Describe a function as a model. Arguments that are neither `Input` nor `Output` are constants."""
        plan, constants = bind(self.image.function(function), arguments, returns, self.image.hard_float, Role.CONSTANT)
        inputs = [argument for argument in arguments if isinstance(argument, Input)]
        outputs = [argument for argument in arguments if isinstance(argument, Output)]
        if not inputs:
            raise HarnessError(f"a model of {function} needs at least one Input; to run it once, use call()")
        if not outputs and plan.value_words:
            outputs = [Output(plan.result["value"])]
        with self._lock:
            self._check_open()
            return Model(self, plan, constants, self._save(), inputs, outputs)

    def mark(self) -> object:
        """Make the present state the one that `reset` returns to, and give a handle on it."""
        with self._lock:
            self._check_open()
            self._reset_point = self._save()
            return self._reset_point

    def reset(self, to: object = None) -> None:
        """Return to the last marked state, at first the one after start-up. `to` is a handle from `mark`."""
        with self._lock:
            self._check_open()
            point = self._reset_point if to is None else to
            self._load(point)
            self._reset_point = point

    def tally(self, function: str) -> Tally:
        if function not in self.tallies:
            self.tallies[function] = Tally()
        return self.tallies[function]

    @abstractmethod
    def forget_branches(self) -> None:
        """Count every branch as new again."""

    @abstractmethod
    def branch_constants(self) -> set[int]:
        """The numbers in the code that has run since `forget_branches`, which inputs may be compared with."""

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.image.path.name} on {self.name}>"

    def _check_open(self) -> None:
        if self.closed:
            raise HarnessError(f"{self!r} is closed; use it and its models inside the with block")

    @abstractmethod
    def _run(self, plan: Plan, rows: Array, constants: bytes, start: object, *, stream: bool) -> Array:
        """Call the function once per row of bytes, and return a `plan.result` for each.

        With a `start` state, begin there and leave the present state as it is. Unless `stream`, so does every row.
        A fault resets the target.
        """

    @abstractmethod
    def _save(self) -> object: ...

    @abstractmethod
    def _load(self, state: object) -> None: ...


class Model:
    """A function with its inputs and outputs described, and the state that its predictions start from."""

    def __init__(
        self, target: Target, plan: Plan, constants: bytes, start: object, inputs: list[Input], outputs: list[Output]
    ) -> None:
        self.target = target
        self.name = plan.function.name
        self.inputs = inputs
        self.outputs = outputs
        named = [argument.name for argument in plan.arguments if argument.role is Role.OUTPUT]
        self.output_names = named or ["return value"]
        self._plan = plan
        self._constants = constants
        self._start = start

    def run(self, *inputs: object) -> Results:
        """Predict each row from the state at which the model was made. Pass one batch per `Input`."""
        return self._predict(inputs, stream=False)

    def stream(self, *inputs: object) -> Results:
        """Like `run`, but each row starts from the state that the row before it left."""
        return self._predict(inputs, stream=True)

    def batches(self, *inputs: object) -> tuple[Array, ...]:
        """The inputs as checked arrays of the declared types. Several may come as one tuple."""
        if len(self.inputs) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        if len(inputs) != len(self.inputs):
            raise HarnessError(
                f"{self.name} has {len(self.inputs)} Input(s), got {len(inputs)}; pass one array for each"
            )
        names = [argument.name for argument in self._plan.arguments if argument.role is Role.INPUT]
        batches = tuple(
            spec.batch(values, f"input {name} of {self.name}")
            for spec, values, name in zip(self.inputs, inputs, names, strict=True)
        )
        if len({len(batch) for batch in batches}) > 1:
            raise HarnessError(f"the inputs of {self.name} need equal numbers of rows, got {list(map(len, batches))}")
        return batches

    def __repr__(self) -> str:
        return f"<model {self.name} in {self.target.image.path.name} on {self.target.name}>"

    def _predict(self, inputs: tuple[object, ...], stream: bool) -> Results:
        plan, target = self._plan, self.target
        batches = self.batches(*inputs)
        if not len(batches[0]):
            raise HarnessError(f"{self.name} got no inputs; pass at least one row")
        rows = np.empty(len(batches[0]), plan.row)
        for name, batch in zip(plan.row.names or (), batches, strict=True):
            rows[name] = batch
        with target._lock:
            target._check_open()
            raw = rows.view(np.uint8).reshape(len(rows), -1)
            records = target._run(plan, raw, self._constants, self._start, stream=stream)
        cycles, instructions, depths, new, value, *outputs = (records[name].copy() for name in plan.result.names or ())
        values = value if plan.value_words else None
        if not outputs and values is not None:
            outputs = [values]
        results = Results(outputs, values, cycles, instructions, depths, new, target.cycle_source)
        target.tally(self.name).add(results)
        return results
