"""The one way in which targets, models and checks tell the release gate what they do.

They report to `current()`, which is None unless a `Listener` is attached. They know nothing else of the gate.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

if TYPE_CHECKING:  # pytest imports this module in every run, and these bring NumPy
    from harness.calling.values import Array
    from harness.errors import CheckFailed
    from harness.target.model import Model
    from harness.target.results import Results
    from harness.target.target import Target

Batch = tuple["Array", ...]  # one array per Input, with equally many rows
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Action(enum.Enum):
    """The kinds of thing that a test does to a target."""

    OPEN = enum.auto()  # the constructor, whose first argument is the image
    CALL = enum.auto()
    READ = enum.auto()
    RUN_TO = enum.auto()
    RUN_FOR = enum.auto()
    MODEL = enum.auto()  # gives a Model that starts from the present state, or derives one from another Model
    MARK = enum.auto()
    RESET = enum.auto()
    CHANGE = enum.auto()  # anything else that alters the target's state


class TargetUse(NamedTuple):
    """One thing that a test does to a target, in a form that can be repeated on another target."""

    action: Action
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # those after the target
    named: Mapping[str, Any]

    def take(self, target: "Target") -> Any:
        """Do the same thing to a target, and return the result."""
        return self.function(target, *self.arguments, **self.named)


class Source(enum.Enum):
    """Where the rows of a check come from."""

    GIVEN = enum.auto()  # a data set, or inputs="all": the same rows for every image
    SEARCH = enum.auto()  # inputs=None, even if the search then tries every input
    STRATEGY = enum.auto()


@dataclass(frozen=True)
class Scores:
    """How a check rates a batch. Each array has one row per prediction, and what it does not rate is None."""

    errors: "Array | None" = None  # the largest error of each row
    differences: "Sequence[Array] | None" = None  # |firmware - reference| of each output; given with `errors`
    decisions: "Array | None" = None  # the firmware's
    right: "Array | None" = None  # the reference's decisions
    changed: "Array | None" = None  # whether the two differ by more than the check's margin
    compared: "tuple[Array, Array] | None" = None  # the last output of the firmware and of the reference


@dataclass(frozen=True)
class Check:
    """A description of the check that is about to run."""

    model: "Model"
    name: str  # "agreement", "budget" and so on; baselines hold it
    source: Source
    stream: bool
    score: Callable[[Batch, "Results"], Scores]  # rates any rows, and leaves the check's own totals alone
    valid: Callable[[Batch], Batch] = lambda batch: batch  # keeps the rows that meet the check's precondition
    tolerances: Mapping[str, Any] = field(default_factory=dict)  # numbers, or lists of them, by option
    labels: "Array | None" = None  # the right class of each given row
    budget_cycles: float | None = None


class CheckListener(Protocol):
    """Follows one check from its first row to its last."""

    seed: int | None  # for a search that names none

    def counted(self, batch: Batch, results: "Results", scores: Scores) -> None:
        """Hears each of the check's own rows once and in order, but no row that is run to shrink or to confirm."""

    def ended(self, seed: int | None, covered_all: bool, failure: "CheckFailed | None") -> None:
        """The check has passed or failed. This is not called if it raised anything else."""


class Listener(Protocol):
    """Hears all that a test does with firmware."""

    def step(self, target: "Target", step: TargetUse) -> Any:
        """Carry out a use of a target by calling `step.take`, and return its result."""

    def ran(self, model: "Model", batch: Batch, results: "Results", stream: bool) -> None:
        """Hear that a model has run a batch, inside a check or outside."""

    def checking(self, check: Check) -> contextlib.AbstractContextManager[CheckListener | None]:
        """Return a context that lasts as long as the check. It gives None if the check is not to be followed."""

    def closing(self, target: "Target") -> None:
        """Hear that a target is about to close. It can still run rows."""


_listener: Listener | None = None


def current() -> Listener | None:
    return _listener


@contextlib.contextmanager
def attached(listener: Listener | None) -> Iterator[None]:
    """Make a listener the current one inside a with block. None hides the block from an outer listener."""
    global _listener
    outer = _listener
    _listener = listener
    try:
        yield
    finally:
        _listener = outer


def checking(check: Check) -> contextlib.AbstractContextManager[CheckListener | None]:
    """Announce a check to the current listener, if there is one."""
    return contextlib.nullcontext() if _listener is None else _listener.checking(check)


def step(action: Action) -> Callable[[_Function], _Function]:
    """Mark a public function whose first argument is a target, so that the listener hears of each use."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def heard(target: "Target", /, *arguments: Any, **named: Any) -> Any:
            if _listener is None:
                return function(target, *arguments, **named)
            return _listener.step(target, TargetUse(action, function, arguments, named))

        return cast(_Function, heard)

    return decorate
