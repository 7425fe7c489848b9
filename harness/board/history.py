"""A board's saved states. The line is too slow to save memory, so a state is the calls and writes that led to it."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.board.failures import FailureReporter
from harness.board.frames import Frames
from harness.board.job import Order
from harness.board.link import Write
from harness.board.session import Crashed
from harness.board.spans import EMPTY, Span
from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.errors import HarnessError


class Called(NamedTuple):
    """A plain call, as an event in a history."""

    plan: Plan
    row: Array


class Wrote(NamedTuple):
    """A write by the host, as an event in a history."""

    address: int
    data: bytes


@dataclass(frozen=True, eq=False)
class History:
    """A state of the firmware: the one that an event makes of another. With neither, it is the one after start-up."""

    parent: "History | None" = None
    event: Called | Wrote | None = None

    def way_from(self, other: "History | None") -> tuple[bool, list[Called | Wrote]]:
        """Return whether getting here from `other` takes a restart, and the events to repeat. None is unknown."""
        events = []
        state = self
        while state is not other and state.parent and state.event:
            events.append(state.event)
            state = state.parent
        return state is not other, events[::-1]


class Rewinder:
    """Knows which state a board is in, and brings it to any other by restarting it and repeating events."""

    def __init__(self, frames: Frames, reporter: FailureReporter, start: History) -> None:
        self._frames = frames
        self._reporter = reporter
        self._state: History | None = start  # None if unknown

    def forget(self) -> None:
        """Note that the board is in no state that a history describes, so that its next use restarts it."""
        self._state = None

    def restore(self, state: History) -> None:
        if state is self._state:
            return
        needs_restart, events = state.way_from(self._state)
        self.forget()
        if needs_restart:
            self._frames.session.restart()
        for event in events:
            if isinstance(event, Called):
                self._call(event)
            else:
                self._transfer(event.address, [event], EMPTY)
        self._state = state

    def restart(self, state: History) -> None:
        """Reach a state from a restart, even if the board seems to be in it."""
        self.forget()
        self.restore(state)

    def call(self, state: History, call: Called) -> tuple[History, Array]:
        """Make a plain call in a state, and return the state that it leads to and its result."""
        self.restore(state)
        result = self._call(call)
        self._state = History(state, call)
        return self._state, result

    def read(self, state: History, span: Span) -> bytes:
        self.restore(state)
        return self._transfer(span.address, [], span)

    def _call(self, call: Called) -> Array:
        job = self._frames.job_for(Order(call.plan))
        try:
            return self._frames.run(job, call.row)
        except Crashed as crashed:
            raise self._reporter.fault(self._reporter.explain(crashed, job), call.plan, 0) from None

    def _transfer(self, address: int, writes: list[Write], read: Span) -> bytes:
        try:
            return self._frames.session.run(writes, 0, read).data
        except Crashed:
            name = self._reporter.target_name
            raise HarnessError(f"{name} faulted on reaching {address:#010x}; check that there is memory") from None
