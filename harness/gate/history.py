"""Remember the steps that led to each model, and repeat them on the baseline's image.

A *step* is one thing that a test does to a target, such as a call, a write or a stub. Repeating the steps gives the
same model in the old firmware, on which the gate can try an input that only the new search found.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import harness
from harness.errors import HarnessError
from harness.firmware.types import TypeKind
from harness.gate.addresses import signature_of
from harness.target import listening
from harness.target.listening import Action, Batch, Check, TargetUse
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

_MOST_BYTES = 64 << 20  # of the steps since a target was opened or reset
_BYTES_PER_STEP = 500  # beside its arguments


@dataclass
class _Link:
    """The last step of a history, linked to the steps before it. Histories share their common start."""

    earlier: "_Link | None"
    step: TargetUse | None  # None once there have been too many to keep
    nbytes: int  # of this step and all before it
    pointer: int | None = None  # what the step returned, if it called a function that returns a pointer


class Histories:
    """Keeps the steps that led to each target's present state, to each marked state and to each model."""

    def __init__(self) -> None:
        self._links: WeakKeyDictionary[object, _Link | None] = WeakKeyDictionary()
        self._reset_points: WeakKeyDictionary[Target, _Link | None] = WeakKeyDictionary()

    def take(self, target: Target, step: TargetUse, is_nested: bool) -> Any:
        """Take a step, remember it and return its result. A step nested in another is repeated by repeating that."""
        if step.action is Action.MARK:
            return self._mark(target, step)
        if step.action is Action.RESET:
            return self._reset(target, step)
        if is_nested or step.action is Action.READ:
            return step.take(target)
        before = self._links.get(target)
        link = _extended(before, step)
        if step.action is Action.MODEL:
            model = step.take(target)
            self._links[model] = link
            return model
        self._links[target] = link  # before the step, as a constructor marks its state and a fault resets it
        try:
            result = step.take(target)
        except BaseException:
            if self._links.get(target) is link:  # the step was refused, and would be refused again in a repeat
                self._links[target] = before
            raise
        if step.action is Action.CALL:
            signature = signature_of(target.image, step.arguments[0])
            if signature and signature.returns.kind is TypeKind.POINTER:
                link.pointer = result.value
        return result

    def forget(self, target: Target) -> None:
        """Drop the histories of a target and its models, as their arguments may refer to it and keep it alive."""
        for owner in list(self._links):
            if owner is target or getattr(owner, "target", None) is target:
                del self._links[owner]
        self._reset_points.pop(target, None)

    @contextlib.contextmanager
    def same_model_in(self, elf: Path, model: Model) -> Iterator[Model]:
        """Give the model that the same steps make in another image. It runs in the emulator, even for a board's."""
        steps = self._steps_to(model)
        if not (isinstance(model.target, Target) and steps):
            raise HarnessError(f"the steps that led to the model of {model.name} were too many to keep, or not seen")
        options: dict[str, Any] = {"core": model.target.core}
        first, _ = steps[0]
        if first.action is Action.OPEN:
            options = {name: value for name, value in first.named.items() if name not in ("elf", "symbols")}
            del steps[0]
        with (
            listening.attached(None),
            harness.Emulator(elf, **options) as other,
            listening.attached(_Redirect(model.target, other)),
        ):
            yield _repeat(steps, other)

    def _steps_to(self, model: Model) -> list[tuple[TargetUse, int | None]]:
        """Return a model's steps in order, each with the pointer that it returned. Return none if any is lost."""
        steps = []
        link = self._links.get(model)
        while link is not None:
            if link.step is None:
                return []
            steps.append((link.step, link.pointer))
            link = link.earlier
        return steps[::-1]

    def _mark(self, target: Target, step: TargetUse) -> Any:
        mark = step.take(target)
        self._links[mark] = self._reset_points[target] = self._links.get(target)
        return mark

    def _reset(self, target: Target, step: TargetUse) -> None:
        step.take(target)
        mark = step.arguments[0] if step.arguments else step.named.get("to")
        point = self._reset_points.get(target) if mark is None else self._links.get(mark)
        self._links[target] = self._reset_points[target] = point


def _extended(earlier: _Link | None, step: TargetUse) -> _Link:
    """Return a history with one more step, or a link without a step if that makes it too large."""
    nbytes = _BYTES_PER_STEP + sum(map(_size, [*step.arguments, *step.named.values()]))
    if earlier:
        nbytes += earlier.nbytes
    if nbytes > _MOST_BYTES:
        return _Link(None, None, nbytes)
    return _Link(earlier, _with_converted_arguments(step, _snapshot), nbytes)


def _repeat(steps: list[tuple[TargetUse, int | None]], target: Target) -> Any:
    """Take the steps on another target, and return the last one's result.

    A pointer that one step returned and a later one passes is replaced by the pointer that this target returned.
    """
    new_pointers: dict[int, int] = {}

    def relocated(value: Any) -> Any:
        return new_pointers.get(value, value) if type(value) is int else value

    result: Any = None
    for step, pointer in steps:
        subject: Any = result if isinstance(result, Model) else target  # a step after a model derives another from it
        result = _with_converted_arguments(step, relocated).take(subject)
        if pointer:
            new_pointers[pointer] = result.value
    return result


def _with_converted_arguments(step: TargetUse, convert: Callable[[Any], Any]) -> TargetUse:
    named = {name: convert(value) for name, value in step.named.items()}
    return TargetUse(step.action, step.function, tuple(map(convert, step.arguments)), named)


def _snapshot(value: Any) -> Any:
    """Return a copy of a buffer, since the test may go on to alter one that it has passed."""
    return copy.copy(value) if isinstance(value, np.ndarray | bytearray | list | dict) else value


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


@dataclass
class _Redirect:
    """A listener that sends the steps meant for the test's own target to another.

    A stub's Python function reads and writes the target that the test knows. In a repeat it must reach the other one.
    """

    own: Target
    other: Target

    def step(self, target: Target, step: TargetUse) -> Any:
        return step.take(self.other if target is self.own else target)

    def ran(self, model: Model, batch: Batch, results: Results, stream: bool) -> None:
        pass

    def checking(self, check: Check) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def closing(self, target: Target) -> None:
        pass
