"""The interface that every target has. A target supplies `_run`, `_save` and `_load`; the rest is written once."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from harness.calling.plan import Plan, Role, bind
from harness.calling.values import Array, Input, Output
from harness.errors import Fault, HarnessError
from harness.firmware.image import Image, Symbol


@dataclass(frozen=True, eq=False)
class Call:
    value: Any  # None for a void function
    outputs: list[Array]  # one per Output argument
    cycles: int | None  # None where the target does not count them, and likewise instructions
    instructions: int | None
    stack_bytes: int
    cycle_source: str


@dataclass(frozen=True, eq=False)
class Results:
    """Each array has one row per prediction."""

    outputs: list[Array]  # raw; one per Output, or else the return value
    values: Array | None  # the return value; None for a void function
    cycles: Array | None  # None where the target does not count them, and likewise instructions
    instructions: Array | None
    stack_depths: Array  # on a board, the deepest of the rows that were sent together
    new_branches: Array  # how many that no row had taken since `Device.forget_branches`
    cycle_source: str

    @property
    def counts(self) -> Array:
        """Cycles, or else instructions, or else zeros."""
        known = self.instructions if self.cycles is None else self.cycles
        return np.zeros_like(self.stack_depths) if known is None else known

    @property
    def stack_bytes(self) -> int:
        return int(self.stack_depths.max(initial=0))


@dataclass
class Tally:
    """Figures over any number of predictions, in memory that does not grow with it."""

    histogram: Counter[int] = field(default_factory=Counter)  # predictions by their count of `unit`
    stack_bytes: int = 0
    worst_error: float | None = None  # None until an error has been measured
    unit: str | None = "cycles"

    def add(self, results: Results) -> None:
        if len(results.counts) < 64:
            self.histogram.update(results.counts.tolist())
        else:
            values, counts = np.unique(results.counts, return_counts=True)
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

    def spread(self) -> tuple[int, int, int]:
        """The least, the lower median and the most."""
        values = sorted(self.histogram)
        reached = np.cumsum([self.histogram[value] for value in values])
        return values[0], values[int(np.searchsorted(reached, reached[-1] / 2))], values[-1]

    @property
    def min_cycles(self) -> int:
        return self._cycles()[0]

    @property
    def median_cycles(self) -> int:
        return self._cycles()[1]

    @property
    def max_cycles(self) -> int:
        return self._cycles()[2]

    def _cycles(self) -> tuple[int, int, int]:
        if self.unit != "cycles":
            raise HarnessError(
                f"this target counts {self.unit or 'nothing'}, not cycles; mark the test mcu_needs('cycles')"
            )
        return self.spread()


@dataclass(frozen=True)
class Costs:
    """Nominal seconds, by which checks size their work. They are constants, so that a seed repeats on any machine."""

    per_cycle: float = 2.5e-9
    per_byte: float = 0
    per_run: float = 0


@dataclass(frozen=True, eq=False)
class Setup:
    """What a model's predictions start from."""

    constants: bytes
    start: Any  # from the target's `_save`
    state: list[Symbol] | None  # the variables that a board restores


@dataclass(frozen=True, eq=False)
class _Mark:
    owner: object
    state: object


class Device:
    """What checks and reports know of the place where a model runs."""

    def __init__(self, firmware: str, name: str, cycle_source: str, has: set[str], costs: Costs) -> None:
        self.firmware = firmware
        self.name = name  # as --mcu-target spells it
        self.cycle_source = cycle_source
        self.has = frozenset(has)  # of "cycles", "instructions" and "emulator"
        self.unit = next((unit for unit in ("cycles", "instructions") if unit in has), None)
        self.costs = costs
        self.tallies: dict[str, Tally] = {}  # by function

    def tally(self, function: str) -> Tally:
        if function not in self.tallies:
            self.tallies[function] = Tally(unit=self.unit)
        return self.tallies[function]

    def forget_branches(self) -> None:
        """Count every branch as new again, if branches can be seen."""

    def branch_constants(self) -> set[int]:
        """The numbers in the code that has run since `forget_branches`, which inputs may be compared with."""
        return set()

    def __str__(self) -> str:
        return f"{self.firmware} on {self.name}"

    def __repr__(self) -> str:
        return f"<{self}>"


class Target(Device, ABC):
    """Something that runs the functions of one image."""

    def __init__(self, image: Image, name: str, cycle_source: str, has: set[str], costs: Costs) -> None:
        super().__init__(image.path.name, name, cycle_source, has, costs)
        self.image = image
        self.closed = False
        self._lock = threading.RLock()  # two threads in one Unicorn engine hang or crash it
        self._identity = object()  # not self, as a cycle would keep an engine alive
        self._reset_point: object = None

    def call(self, function: str, *arguments: object, returns: Any = None) -> Call:
        """Call a function once. What it changes stays changed."""
        plan, row = bind(self.image.function(function), arguments, returns, self.image.abi, Role.INPUT)
        with self._lock:
            self._check_open()
            record = self._run(plan, np.frombuffer(row, np.uint8).reshape(1, -1), None, stream=True)
        cycles, instructions, stack_bytes, _, value = record.item()[:5]
        tally = self.tally(function)
        tally.histogram[cycles] += 1  # a board puts its one count in both fields
        tally.stack_bytes = max(tally.stack_bytes, stack_bytes)
        outputs = [record[name][0, ...].copy() for name in (plan.result.names or ())[5:]]
        counts = self._known(cycles, instructions)
        return Call(value if plan.value_words else None, outputs, *counts, stack_bytes, self.cycle_source)

    def model(
        self, function: str, *arguments: object, returns: Any = None, state: Iterable[str] | None = None
    ) -> "Model":
        """Describe a function as a model. Arguments that are neither `Input` nor `Output` are constants.

        A board restores only the variables named in `state` after each prediction. The emulator restores everything.
        """
        plan, constants = bind(self.image.function(function), arguments, returns, self.image.abi, Role.CONSTANT)
        described = list(zip((argument.name for argument in plan.arguments), arguments, strict=True))
        inputs = {name: argument for name, argument in described if isinstance(argument, Input)}
        outputs = {name: argument for name, argument in described if isinstance(argument, Output)}
        if not inputs:
            raise HarnessError(f"a model of {function} needs at least one Input; to run it once, use call()")
        if not outputs and plan.value_words:
            outputs = {"return value": Output(plan.result["value"])}
        names = [state] if isinstance(state, str) else state
        variables = None if names is None else [symbol for name in names for symbol in self.image.variables(name)]
        with self._lock:
            self._check_open()
            return _FunctionModel(self, plan, Setup(constants, self._save(), variables), inputs, outputs)

    def mark(self) -> object:
        """Make the present state the one that `reset` returns to, and give a handle on it."""
        with self._lock:
            self._check_open()
            self._reset_point = _Mark(self._identity, self._save())
            return self._reset_point

    def reset(self, to: object = None) -> None:
        """Return to the last marked state, at first the one after start-up. `to` is a handle from `mark`."""
        with self._lock:
            self._check_open()
            point = self._reset_point if to is None else to
            if not (isinstance(point, _Mark) and point.owner is self._identity):
                raise HarnessError(f"expected a state from this target's mark(), got {point!r:.60}")
            self._load(point.state)
            self._reset_point = point

    def take_output(self) -> str:
        """What the firmware has printed since this was last called."""
        return ""

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _known(self, cycles: Any, instructions: Any) -> tuple[Any, Any]:
        return cycles if "cycles" in self.has else None, instructions if "instructions" in self.has else None

    def _check_open(self) -> None:
        if self.closed:
            raise HarnessError(f"{self!r} is closed; use it and its models inside the with block")

    @abstractmethod
    def _run(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        """Call the function once per row of bytes, and return a `plan.result` for each.

        With a `setup`, begin at its start and leave the present state as it is. Unless `stream`, so does every row.
        A fault resets the target.
        """

    @abstractmethod
    def _save(self) -> object: ...

    @abstractmethod
    def _load(self, state: Any) -> None: ...


class Model(ABC):
    """Something that makes predictions, with its inputs and outputs described."""

    def __init__(self, target: Device, name: str, inputs: dict[str, Input], outputs: dict[str, Output]) -> None:
        self.target = target
        self.name = name
        self.input_names, self.inputs = list(inputs), list(inputs.values())
        self.output_names, self.outputs = list(outputs), list(outputs.values())

    def run(self, *inputs: object) -> Results:
        """Predict each row from the state at which the model was made. Pass one batch per `Input`."""
        return self._checked(inputs, stream=False)

    def stream(self, *inputs: object) -> Results:
        """Like `run`, but each row starts from the state that the row before it left."""
        return self._checked(inputs, stream=True)

    def batches(self, *inputs: object) -> tuple[Array, ...]:
        """The inputs as checked arrays of the declared types. Several may come as one tuple."""
        if len(self.inputs) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        if len(inputs) != len(self.inputs):
            raise HarnessError(
                f"{self.name} has {len(self.inputs)} Input(s), got {len(inputs)}; pass one array for each"
            )
        batches = tuple(
            spec.batch(values, f"input {name} of {self.name}")
            for spec, values, name in zip(self.inputs, inputs, self.input_names, strict=True)
        )
        if len({len(batch) for batch in batches}) > 1:
            raise HarnessError(f"the inputs of {self.name} need equal numbers of rows, got {list(map(len, batches))}")
        return batches

    def __repr__(self) -> str:
        return f"<model {self.name} in {self.target}>"

    def _checked(self, inputs: tuple[object, ...], stream: bool) -> Results:
        batches = self.batches(*inputs)
        if not len(batches[0]):
            raise HarnessError(f"{self.name} got no inputs; pass at least one row")
        try:
            results = self._predict(batches, stream)
        except Fault as fault:
            if len(batches[0]) > 1:
                fault.args = (f"{fault}, at row {fault.row:,} of the batch",)
            raise
        self.target.tally(self.name).add(results)
        return results

    @abstractmethod
    def _predict(self, batches: tuple[Array, ...], stream: bool) -> Results: ...


class _FunctionModel(Model):
    target: Target

    def __init__(
        self, target: Target, plan: Plan, setup: Setup, inputs: dict[str, Input], outputs: dict[str, Output]
    ) -> None:
        super().__init__(target, plan.function.name, inputs, outputs)
        self._plan = plan
        self._setup = setup

    def _predict(self, batches: tuple[Array, ...], stream: bool) -> Results:
        plan, target = self._plan, self.target
        rows = np.empty(len(batches[0]), plan.row)
        for name, batch in zip(plan.row.names or (), batches, strict=True):
            rows[name] = batch
        with target._lock:
            target._check_open()
            records = target._run(plan, rows.view(np.uint8).reshape(len(rows), -1), self._setup, stream=stream)
        cycles, instructions, depths, new, value, *outputs = (records[name].copy() for name in plan.result.names or ())
        values = value if plan.value_words else None
        if not outputs and values is not None:
            outputs = [values]
        return Results(outputs, values, *target._known(cycles, instructions), depths, new, target.cycle_source)
