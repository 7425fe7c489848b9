"""The methods that users call on a target. They are written once, over those of `Backend`."""

import os
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from harness.calling import instances, variables
from harness.calling.binding import Binder, Calls
from harness.calling.layers import taps_of
from harness.calling.plan import Role
from harness.calling.rows import unpack_results
from harness.calling.status import Status, Unstated
from harness.calling.values import Output, Shape, alignment, has_own_place, location
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Function, Image
from harness.target import listening
from harness.target.backend import Backend, Setup
from harness.target.capability import Capability
from harness.target.device import Costs
from harness.target.function_model import FunctionModel
from harness.target.listening import Action, step
from harness.target.model import Model
from harness.target.profile import Coverage, write_lcov
from harness.target.rehearsal import Rehearsal
from harness.target.results import Call

_MODEL_OPTIONS = ("state", "status", "align", "layers")


@dataclass(frozen=True, eq=False)
class _Mark:
    """A saved state, with the identity of the target that it belongs to."""

    owner: object
    state: object


class Target(Backend):
    """An emulator or a board that runs the functions of one image. This is what the `mcu` fixture gives."""

    def __init__(self, image: Image, name: str, cycle_source: str, has: set[Capability], costs: Costs) -> None:
        super().__init__(image, name, cycle_source, has, costs)
        self._identity = object()  # not self, as a reference cycle would keep an engine alive
        self._reset_point: object = None
        self._calls = Calls()

    @classmethod
    @abstractmethod
    def open(cls, elf: Path, platform: Platform, options: dict[str, Any]) -> Self:
        """Open a target for the `mcu` fixture. `options` are keyword arguments of the constructor."""

    @step(Action.CALL)
    def call(self, function: str, /, *arguments: object, returns: Any = None, **named: object) -> Call:
        """Call a function once. What it changes stays changed."""
        with self.lock:
            self.check_open()
            bound, row = self._calls.bind(self.expressions(), function, arguments, named, returns)
            keeper = instances.Keeper(bound.layout) if instances.is_involved(bound.layout) else None
            if keeper:
                bound = keeper.bound
                row = bound.row
            record = self.run_rows(bound.plan, np.ndarray((1, len(row)), np.uint8, bytearray(row)), None, stream=True)
            cycles, instructions, stack_bytes, _ = record.item()
            counts = self.known_counts(cycles, instructions)
            memory = self.memory_used(stack_bytes)
        value, outputs = unpack_results(bound, record, ())
        if keeper:
            keeper.keep(record, outputs)
        call = Call(value, outputs, *counts, stack_bytes, self.cycle_source, *memory)
        tally = self.tally(function)
        tally.histogram[cycles] += 1  # a board puts its one count in both fields
        tally.add_memory(call)
        if self.last_run.stubs:
            tally.stubs.update(self.last_run.stubs)
        return call

    @step(Action.MODEL)
    def model(self, function: str, /, *arguments: object, returns: Any = None, **named: Any) -> Model:
        """Describe a function as a model. Arguments that are neither `Input` nor `Output` are constants.

        Four keywords are options, unless the function has a parameter of that name that is still to be given:
        `state` names the variables and constant buffers that the firmware is meant to remember, which are put back
        before each prediction of a `run`. `status` is the return value that means success, or None if the return value
        is no status. `align` promises that every buffer lies at a multiple of it. `layers` lists the calls that each
        prediction makes, in order, as `Layer`s.

        With `interrupt`, the model is a whole path instead: it raises that interrupt, and runs the firmware on to
        `function`, which may also be "file.c:line". In a stream, `period` is the cycles between two interrupts.
        """
        if "interrupt" in named and not self._has_parameter(function, "interrupt"):
            found = self.path_function(function, arguments, named.pop("interrupt"), named.pop("period", None))
        else:
            found = self.image.function(function)
        described = returns if isinstance(returns, Output) else None
        if described and (described.shape or described.at is not None or described.is_struct):
            raise HarnessError(f"returns= describes one number, as in Output(np.int16, scale=2**-12); got {returns!r}")
        passed = sum(not has_own_place(argument) for argument in arguments)
        still_to_pass = _parameter_names(found)[passed:]
        options = {key: named.pop(key) for key in _MODEL_OPTIONS if key in named and key not in still_to_pass}
        with self.lock:
            self.check_open()
            binder = Binder(self.expressions(), found, Role.CONSTANT, alignment(options.get("align")))
            bound = binder.bind(arguments, named, described.dtype if described else returns)
            if not bound.inputs:
                raise HarnessError(f"a model of {function} needs at least one Input; to run it once, use call()")
            state, buffers = variables.state_of(self.expressions(), options.get("state"), bound.layout)
            rehearsal = Rehearsal(self, bound, Setup(bound.constants, self.save_state(), state), buffers, described)
            status = Status.of(bound, returns, options.get("status", Unstated.UNSTATED))
            model = FunctionModel(rehearsal, status, self.assumptions(), self.guesses())
            model.layers = taps_of(self.expressions(), options.get("layers"))
            return model

    @step(Action.READ)
    def read(self, at: str | int, shape: Shape | None = None, dtype: Any = None) -> Any:
        """Return the value of a C expression. With a shape, return the numbers that lie there or that it points at."""
        with self.lock:
            self.check_open()
            return variables.read(self.expressions(), location(at), shape, dtype)

    @step(Action.CHANGE)
    def write(self, at: str | int, value: object) -> None:
        """Assign to a C expression. Numbers that are given for a pointer go where it points."""
        with self.lock:
            self.check_open()
            self.write_memory(*variables.to_write(self.expressions(), location(at), value))

    def run_to(self, place: str) -> None:
        """Let the firmware run on from where it was stopped, to a function or to "file.c:line"."""
        raise self.needs_emulator("run_to")

    def run_for(self, cycles: float) -> None:
        """Let the firmware run on for so many cycles, asleep or not."""
        raise self.needs_emulator("run_for")

    def interrupt(self, handler: str | int) -> None:
        """Pend an interrupt, by its handler's name or by its IRQn. It is taken when the firmware next runs."""
        raise self.needs_emulator("interrupt")

    def stack_depths(self) -> dict[str, int]:
        """The most bytes that the main stack and each task's stack have held since the target was opened."""
        raise self.needs_emulator("stack_depths")

    def register(self, address: int, rule: Any) -> None:
        """Give a peripheral's register a rule: a constant, a function that gives each read, or a `Register`."""
        raise self.needs_emulator("register")

    def stub(self, function: str, result: Any = None, *, cycles: int | None = None) -> None:
        """Replace a function by a result, or by a Python function that is given its arguments.

        `cycles` is what the real function takes. A budget in cycles refuses a stub that does not say.
        """
        raise self.needs_emulator("stub")

    @step(Action.MARK)
    def mark(self) -> object:
        """Make the present state the one that `reset` returns to, and give a handle on it."""
        with self.lock:
            self.check_open()
            self._reset_point = _Mark(self._identity, self.save_state())
            return self._reset_point

    @step(Action.RESET)
    def reset(self, to: object = None) -> None:
        """Return to the last marked state, at first the one after start-up. `to` is a handle from `mark`."""
        with self.lock:
            self.check_open()
            point = self._reset_point if to is None else to
            if not (isinstance(point, _Mark) and point.owner is self._identity):
                raise HarnessError(f"expected a state from this target's mark(), got {point!r:.60}")
            self.load_state(point.state)
            self._reset_point = point

    def take_output(self) -> str:
        """What the firmware has printed since this was last called."""
        return ""

    def coverage(self) -> Coverage:
        """How often each source line has run since the target was opened, by path and line."""
        raise self.needs_emulator("coverage")

    def save_coverage(self, path: str | os.PathLike[str]) -> None:
        """Write the line coverage to a file in LCOV's format."""
        write_lcov(Path(path), self.coverage())

    def close(self) -> None:
        """Give up the emulator's memory or the board. Closing twice does no harm."""
        with self.lock:
            if not self.closed:
                try:
                    if listener := listening.current():
                        listener.closing(self)
                finally:
                    self.closed = True
                    self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_parameter(self, function: str, name: str) -> bool:
        is_function = isinstance(function, str) and self.image.names.is_function(function)
        return is_function and name in _parameter_names(self.image.function(function))


def _parameter_names(function: Function) -> list[str]:
    """Return the names of a function's parameters. Without debug information there are none."""
    parameters = function.signature.parameters if function.signature else None
    return [name for name, _ in parameters or ()]
