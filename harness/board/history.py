"""A board's saved states. The line is too slow to save memory, so a state is the calls and writes that led to it."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.calling.plan import Plan
from harness.calling.values import Array


class Called(NamedTuple):
    plan: Plan
    row: Array


class Wrote(NamedTuple):
    address: int
    data: bytes


@dataclass(frozen=True, eq=False)
class History:
    """One event after another state. With neither, it is the state after start-up."""

    parent: "History | None" = None
    event: Called | Wrote | None = None

    def way_from(self, other: "History | None") -> tuple[bool, list[Called | Wrote]]:
        """Whether getting here from `other` takes a restart, and what to do then. None is an unknown state."""
        events = []
        state = self
        while state is not other and state.parent and state.event:
            events.append(state.event)
            state = state.parent
        return state is not other, events[::-1]
