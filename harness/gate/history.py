"""Remember the steps that led to each model, and repeat them on the baseline's image.

That gives the same model in the old firmware, on which the gate can try an input that only the new search found.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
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
_BYTES_PER_STEP = 500


@dataclass
class _Link:
    """A step, with all that came before it."""

    earlier: "_Link | None"
    step: TargetUse | None  # None once there have been too many to keep
    nbytes: int
    pointer: int | None = None  # that the step returned


class Histories:
    """Of each target, each marked state and each model."""

    def __init__(self) -> None:
        self._links: WeakKeyDictionary[object, _Link | None] = WeakKeyDictionary()
        self._reset_points: WeakKeyDictionary[Target, _Link | None] = WeakKeyDictionary()

    def take(self, target: Target, step: TargetUse, is_nested: bool) -> Any:
        """Take a step and remember it. One that is nested in another is repeated by repeating that."""
        if step.action in (Action.MARK, Action.RESET):
            return self._mark_or_reset(target, step)
        if is_nested or step.action is Action.READ:
            return step.take(target)
        before = self._links.get(target)
        link = _after(before, step)
        if step.action is Action.MODEL:
            model = step.take(target)
            self._links[model] = link
            return model
        self._links[target] = link  # first, as a constructor marks its state and a fault resets it
        try:
            result = step.take(target)
        except BaseException:
            if self._links.get(target) is link:
                self._links[target] = before
            raise
        if step.action is Action.CALL:
            signature = signature_of(target.image, step.arguments[0])
            link.pointer = result.value if signature and signature.returns.kind is TypeKind.POINTER else None
        return result

    def forget(self, target: Target) -> None:
        """A step's arguments may refer to its target, and would keep that alive."""
        for owner in [each for each in self._links if each is target or getattr(each, "target", None) is target]:
            del self._links[owner]
        self._reset_points.pop(target, None)

    @contextlib.contextmanager
    def same_model_in(self, elf: Path, model: Model) -> Iterator[Model]:
        """The model that the same steps give in another image. It runs in the emulator, even for a board's."""
        links: list[_Link] = []
        link = self._links.get(model)
        while link is not None:
            links.append(link)
            link = link.earlier
        steps = [(link.step, link.pointer) for link in reversed(links) if link.step]
        if not (isinstance(model.target, Target) and steps and len(steps) == len(links)):
            raise HarnessError(f"the steps that led to the model of {model.name} were too many to keep, or not seen")
        options: dict[str, Any] = {"core": model.target.core}
        if steps[0][0].action is Action.OPEN:
            options = {name: value for name, value in steps.pop(0)[0].named.items() if name not in ("elf", "symbols")}
        with (
            listening.attached(None),
            harness.Emulator(elf, **options) as other,
            listening.attached(_Redirect(model.target, other)),
        ):
            yield _repeat(steps, other)

    def _mark_or_reset(self, target: Target, step: TargetUse) -> Any:
        result = step.take(target)
        if step.action is Action.MARK:
            self._links[result] = self._links.get(target)
            self._reset_points[target] = self._links.get(target)
        else:
            mark = next(iter([*step.arguments, *step.named.values()]), None)
            point = self._reset_points.get(target) if mark is None else self._links.get(mark)
            self._links[target] = self._reset_points[target] = point
        return result


def _after(earlier: _Link | None, step: TargetUse) -> _Link:
    values = [*step.arguments, *step.named.values()]
    nbytes = (earlier.nbytes if earlier else 0) + _BYTES_PER_STEP + sum(map(_size, values))
    if nbytes > _MOST_BYTES:
        return _Link(None, None, nbytes)
    return _Link(earlier, _with_values(step, _frozen), nbytes)


def _repeat(steps: list[tuple[TargetUse, int | None]], target: Target) -> Any:
    """Gives what the last step gave. A pointer that one step returned and a later one passes is the new target's."""
    moved: dict[int, int] = {}
    result: Any = None
    for step, pointer in steps:
        subject: Any = result if isinstance(result, Model) else target  # a step after a model derives another from it
        result = _with_values(step, lambda value: moved.get(value, value) if type(value) is int else value).take(
            subject
        )
        if pointer:
            moved[pointer] = result.value
    return result


def _with_values(step: TargetUse, convert: Any) -> TargetUse:
    named = {name: convert(value) for name, value in step.named.items()}
    return step._replace(arguments=tuple(map(convert, step.arguments)), named=named)


def _frozen(value: Any) -> Any:
    """The test may go on to alter a buffer that it has passed."""
    return copy.copy(value) if isinstance(value, np.ndarray | bytearray | list | dict) else value


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


@dataclass
class _Redirect:
    """A stub's Python function reads and writes the test's own target. This listener makes it reach the other."""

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
