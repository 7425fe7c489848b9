"""The methods that each kind of target supplies. Models and checks call them, and users do not."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from harness.calling.expressions import Expressions
from harness.calling.plan import Plan
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.image import Function, Image
from harness.firmware.symbols import Symbol
from harness.isa.cores import Core
from harness.isa.trace import Trace
from harness.target.capability import Capability
from harness.target.device import Costs, Device


@dataclass(frozen=True, eq=False)
class Setup:
    """What a model's predictions start from."""

    constants: bytes  # the constant arguments, packed
    start: Any  # the state in which the model was made, from the target's `save_state`
    state: list[Symbol] | None  # what `state=` names: variables, or parts of them, or what they point at


@dataclass
class LastRun:
    """What a target's last run has used, beside the figures of each row. A target fills in what it can tell."""

    heap_start: int = 0  # its address, if it has any bytes
    heap_bytes: int | None = None
    stack_room: int | None = None  # the bytes that were free in the stack that the linker script reserves
    stubs: dict[str, int | None] = field(default_factory=dict)  # the stated cycles of each stub that ran, by name
    extra_seconds: float = 0.0  # the nominal time of work in Python, which `Costs` does not cover
    awake_cycles: int = 0  # this and the next are those of the last `run_to` or `run_for`
    latency_cycles: int | None = None  # from the test's last interrupt to the end of that run; None if it raised none


class Backend(Device, ABC):
    """Runs rows of bytes through the functions of one image, and saves and restores its state.

    A row is the inputs of one call. Hold `lock` from a run until its `last_run` has been read.
    """

    def __init__(self, image: Image, name: str, cycle_source: str, has: set[Capability], costs: Costs) -> None:
        super().__init__(image.name, name, cycle_source, has, costs)
        self.image = image
        self.core: str | None = None
        self.modelled: Core | None = None  # the core whose cycle model gives the counts; None if a board counts
        self.counted_at_hz: int | None = None  # the clock of a board that counts, if its folder tells
        self.closed = False
        self.lock = threading.RLock()  # two threads in one Unicorn engine hang or crash it
        self.last_run = LastRun()

    def path_function(self, place: str, arguments: Sequence[object], interrupt: Any, period: Any) -> Function:
        """Return a stand-in for a function, whose call raises an interrupt and runs the firmware to a place."""
        raise self.needs_emulator("a model with interrupt=")

    def known_counts(self, cycles: Any, instructions: Any) -> tuple[Any, Any]:
        """The two counts, with None in the place of one that this target cannot give."""
        return (
            cycles if Capability.CYCLES in self.has else None,
            instructions if Capability.INSTRUCTIONS in self.has else None,
        )

    def memory_used(self, stack_bytes: int) -> tuple[int | None, int | None]:
        """The last run's heap, and the bytes by which its stack passed the linker script's reserve."""
        room = self.last_run.stack_room
        return self.last_run.heap_bytes, None if room is None else max(stack_bytes - room, 0)

    def expressions(self) -> Expressions:
        """Evaluates C expressions in the present state."""
        return Expressions(self.image, self.read_memory)

    def submit_rows(self, executor: Executor, plan: Plan, rows: Array, setup: Setup) -> Callable[[], Array | None]:
        """Start rows in a worker, and return a function that waits for them.

        That function gives what `run_rows` would, or None if a row faulted and the batch must be run here.
        """
        raise self.needs_emulator("executor=")

    def audit_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool) -> None:
        """Run rows again in the target's most watchful way, if it has one. See `Model.audit`."""

    def trace_rows(
        self, plan: Plan, rows: Array, setup: Setup, *, stream: bool, room: int, repeats: int = 0
    ) -> Trace | None:
        """Record every instruction that the rows run. See `Rehearsal.trace`."""
        raise self.needs_emulator("a trace")

    def traceable(self, start: Any) -> AbstractContextManager[tuple["Backend", Any]]:
        """Give a target that can trace this image, and the state on that target which matches `start`."""
        return nullcontext((self, start))

    def assumptions(self) -> list[str]:
        """Describe each stub and register rule that stands in for a part of the firmware or its chip."""
        return []

    def check_open(self) -> None:
        if self.closed:
            raise HarnessError(f"{self!r} is closed; use it and its models inside the with block")

    @abstractmethod
    def run_rows(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        """Call the function once per row of bytes, and return a `plan.result` for each.

        With a `setup`, begin at its start and leave the present state as it is. Unless `stream`, so does every row.
        A fault resets the target.
        """

    @abstractmethod
    def read_memory(self, address: int, size: int) -> bytes:
        """Read the firmware's memory in its present state."""

    @abstractmethod
    def write_memory(self, address: int, data: bytes) -> None:
        """Write the firmware's memory, which changes its present state."""

    @abstractmethod
    def release(self) -> None:
        """Give up the memory, ports and processes that the target holds."""

    @abstractmethod
    def save_state(self) -> object:
        """A handle on the present state, which `load_state` and a `Setup` take."""

    @abstractmethod
    def load_state(self, state: Any) -> None:
        """Return to a state from `save_state`."""
