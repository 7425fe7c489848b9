"""All that a saved state of the firmware holds, and the small records by which a run is steered.

Fields that are tuples, frozen sets or frozen records are replaced and never changed, so copies of a state share them.
*Time* is counted in cycles since reset.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from harness.calling.values import Array
from harness.emulator.cpu import Thread
from harness.emulator.machine import Position
from harness.emulator.system.mpu import Mpu
from harness.emulator.system.nvic import Nvic
from harness.emulator.system.rules import Register
from harness.emulator.system.stubs import Stub
from harness.emulator.system.timers import Timers
from harness.emulator.uncleared import Uncleared

MAIN_STACK = "main stack"


class Transfer(NamedTuple):
    """Memory whose address a peripheral has been given, as for DMA, and that the test has not filled."""

    start: int
    end: int
    register: int  # the address of the register that was given `start`


class Timebase(NamedTuple):
    """How a Pico's timer follows the time: it showed `microseconds` at the time `cycles`, on a core at `mhz`."""

    cycles: int
    microseconds: int
    mhz: float

    def at(self, now: int) -> int:
        """Return the microseconds that the timer shows at a time."""
        return self.microseconds + int((now - self.cycles) / self.mhz)

    def when(self, microseconds: int) -> int:
        """Return a time just after the timer has reached these microseconds."""
        return self.cycles + int((microseconds - self.microseconds) * self.mhz) + 1


@dataclass
class Registers:
    """The state of the peripherals, the core's own among them. The keys of its dicts are addresses, unless noted."""

    values: dict[int, int] = field(default_factory=dict)  # of the registers that have been written
    changed: dict[int, int] = field(default_factory=dict)  # the bits that each one's last new value flipped
    rules: dict[int, Register] | None = None  # the test's; None refuses every peripheral in a call
    guesses: dict[int, Register] = field(default_factory=dict)  # the rules that start-up has worked out
    erased: frozenset[int] = frozenset()  # the pages outside the image that start-up has taken for erased flash
    timers: Timers = field(default_factory=Timers)
    nvic: Nvic = field(default_factory=Nvic)
    mpu: Mpu = field(default_factory=Mpu)
    has_event: bool = False  # the next WFE does not sleep
    alarms: dict[int, int] = field(default_factory=dict)  # the time at which each of a Pico's goes off, by its number
    timebase: Timebase | None = None  # None until a Pico's firmware sets its clock
    transfers: tuple[Transfer, ...] = ()
    filled: tuple[int, ...] = ()  # the start and the end of each range of memory that the test has written, in order
    csrs: dict[int, int] = field(default_factory=dict)  # RISC-V's, or Armv8-M's Non-secure registers, by number

    def has_transfer(self, register: int) -> bool:
        """Return whether a buffer waits to be filled whose address the register at this address was given."""
        return any(transfer.register == register for transfer in self.transfers)

    def copy(self) -> "Registers":
        """Return a copy. It shares `rules`, `guesses` and `alarms`, which are replaced and never changed."""
        new = _shallow(self)
        new.values = dict(self.values)
        new.changed = dict(self.changed)
        new.timers = _shallow(self.timers)
        new.nvic = _shallow(self.nvic)
        new.csrs = dict(self.csrs)
        return new


class Stack(NamedTuple):
    """The main stack or a task's. It grows down from the address `top`."""

    name: str
    floor: int  # the lowest address that it may reach
    top: int
    lowest: int  # the lowest address that it has reached
    is_exact: bool = True  # if not, it may share the memory above `floor` with other tasks' stacks


class Sleep(enum.Enum):
    """How the core waits."""

    WFI = enum.auto()
    WFE = enum.auto()
    SPIN = enum.auto()  # in a branch to itself


class End(enum.Enum):
    """Why a leg of a run has ended."""

    DONE = enum.auto()  # the batch's last row has returned
    ARRIVED = enum.auto()  # at a place given to `stop_at`
    TIME = enum.auto()  # see `Leg.until`
    ASLEEP = enum.auto()  # see `Leg.to_sleep`


class Leg(NamedTuple):
    """A stretch of a run. It ends when the batch is done, at a place given to `stop_at`, or as its fields say."""

    leaving: bool = False  # the core stands at such a place, and must leave it before it can arrive there
    until: int | None = None  # it ends at the first block after this time
    to_sleep: bool = False  # it ends when the core sleeps


@dataclass
class Surroundings:
    """The firmware's state, but for RAM and the register file.

    The *main thread* is what runs from reset, with all of its tasks and handlers. Calls run while it is stopped.
    """

    stack_pointer: int  # where calls start
    stack_floor: int = 0  # of the stack in use
    registers: Registers = field(default_factory=Registers)
    stubs: dict[int, Stub] = field(default_factory=dict)  # by the function's address
    clock: int = 0  # cycles since reset
    slept: int = 0  # those of them that the core has slept through
    raised_at: int | None = None  # the time at which the test last raised an interrupt
    retired: int = 0  # instructions since reset
    heap: tuple[int, int] = (0, 0)  # its start and its end
    has_started: bool = False  # start-up code has reached main, or has been skipped
    is_in_service: bool = False  # the test has raised an interrupt, so nothing more is guessed
    uncleared: Uncleared | None = None
    main: Thread | None = None  # where the main thread is stopped; None if the image was not run from reset
    main_sleep: Sleep | None = None
    main_has_arrived: bool = False  # it was stopped for reaching a place, so it must leave that to reach it again
    stacks: tuple[Stack, ...] = ()  # the main stack, then those of the tasks
    stack_in_use: int = 0  # its place among them
    # Where each exception has interrupted the code, by the address of its frame.
    interrupted: dict[int, Position] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stacks = self.stacks or (Stack(MAIN_STACK, 0, self.stack_pointer, self.stack_pointer),)

    def copy(self) -> "Surroundings":
        new = _shallow(self)
        new.registers = self.registers.copy()
        new.interrupted = dict(self.interrupted)
        return new

    @property
    def calls_python(self) -> bool:
        """Whether a rule or a stub is a function. That may keep state, so rows must run here, in order, and once."""
        rules = (self.registers.rules or {}).values()
        return any(rule.read or rule.write for rule in rules) or any(callable(s.result) for s in self.stubs.values())

    @property
    def has_tasks(self) -> bool:
        return len(self.stacks) > 1

    @property
    def stays_here(self) -> bool:
        """Whether no copy of the chip can run from this state. A Position means something in one machine only."""
        return self.calls_python or self.has_tasks or bool(self.interrupted)

    @property
    def free_stack(self) -> range:
        """The addresses from the lowest that the stack may reach, up to where calls start."""
        return range(self.floor_below(self.stack_pointer), self.stack_pointer)

    def floor_below(self, pointer: int) -> int:
        """Return the lowest address that a stack pointer may reach: its stack's floor, or the heap's end above that."""
        heap_end = self.heap[1]
        return heap_end if self.stack_floor < heap_end <= pointer else self.stack_floor


@dataclass(frozen=True, eq=False)
class State:
    """A saved state of the firmware, which `System.load` goes back to."""

    ram: Array
    registers: Array  # the register file
    surroundings: Surroundings


_Record = TypeVar("_Record")


def _shallow(record: _Record) -> _Record:
    """Do what `copy.copy` does, in a quarter of the time. Every row that reaches Python needs it."""
    new = object.__new__(type(record))
    new.__dict__.update(record.__dict__)
    return new
