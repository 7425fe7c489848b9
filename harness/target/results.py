"""What calls and batches give, and figures over many of them."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.errors import HarnessError


@dataclass(eq=False, slots=True)  # not frozen, which would make a small call a tenth slower
class Call:
    value: Any  # None for a void function
    outputs: list[Any]  # one per Output argument
    cycles: int | None  # None where the target does not count them, and likewise instructions
    instructions: int | None
    stack_bytes: int
    cycle_source: str
    heap_bytes: int | None  # None on a board
    stack_excess_bytes: int | None  # beyond what the linker script reserves; None if that is unknown


@dataclass(frozen=True, eq=False)
class LayerResults:
    """What one layer has done. Each array has one row per prediction."""

    counts: Array  # cycles, or else instructions, from its function's first instruction through its return
    outputs: list[Array]  # raw; empty unless the run has asked for layers


@dataclass(frozen=True, eq=False)
class Results:
    """Each array has one row per prediction."""

    outputs: list[Array]  # raw; one per Output, or else the return value
    values: Any  # the return value; a dict of arrays for a struct, and None for a void function
    cycles: Array | None  # None where the target does not count them, and likewise instructions
    instructions: Array | None
    stack_depths: Array  # on a board, the deepest of the rows that were sent together
    new_branches: Array  # how many that no row had taken since `Device.forget_branches`
    cycle_source: str
    heap_bytes: int | None = None  # as in a Call, and the most of the batch
    stack_excess_bytes: int | None = None
    layers: Sequence[LayerResults] = ()  # of a run with layers=True, or one that the gate hears
    stubs: Mapping[str, int | None] = field(default_factory=dict)  # those that ran, each with its stated cycles
    extra_seconds: float = 0.0  # nominal ones that the batch took, beyond what `Costs` gives

    @property
    def counts(self) -> Array:
        """Cycles, or else instructions, or else zeros."""
        known = self.instructions if self.cycles is None else self.cycles
        return np.zeros_like(self.stack_depths) if known is None else known

    @cached_property
    def stack_bytes(self) -> int:
        return int(self.stack_depths.max(initial=0))

    @cached_property
    def histogram(self) -> dict[int, int]:
        """How many rows have each of the `counts`."""
        return occurrences(self.counts)


def occurrences(values: Array) -> dict[Any, int]:
    """How often each value occurs. Where whole numbers lie close together, counting is much faster than sorting."""
    if len(values) < 64:
        return Counter(values.tolist())
    if values.dtype.kind == "b":
        trues = int(np.count_nonzero(values))
        return {value: count for value, count in ((False, len(values) - trues), (True, trues)) if count}
    if values.dtype.kind == "i" and int(values.max()) - (least := int(values.min())) < len(values):
        bins = np.bincount(values.astype(np.intp, copy=False) - least)
        filled = np.flatnonzero(bins)
        return dict(zip((filled + least).tolist(), bins[filled].tolist(), strict=True))
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


@dataclass
class Tally:
    """Figures over any number of predictions, in memory that does not grow with it."""

    histogram: Counter[int] = field(default_factory=Counter)  # predictions by their count of `unit`
    stack_bytes: int = 0
    worst_error: float | None = None  # None until an error has been measured
    unit: str | None = "cycles"
    heap_bytes: int = 0
    stack_excess_bytes: int = 0
    stubs: set[str] = field(default_factory=set)  # that have run
    guesses: set[str] = field(default_factory=set)  # of start-up

    def add(self, results: Results) -> None:
        self.histogram.update(results.histogram)
        self.stubs.update(results.stubs)
        self.add_memory(results)

    def add_extra(self, results: Results) -> None:
        """Let runs that are no inputs of their own raise the most cycles and memory."""
        if self.histogram and (most := int(results.counts.max())) > max(self.histogram):
            self.histogram[most] = 0
        self.add_memory(results)

    def add_memory(self, used: "Call | Results | Tally") -> None:
        self.stack_bytes = max(self.stack_bytes, used.stack_bytes)
        self.heap_bytes = max(self.heap_bytes, used.heap_bytes or 0)
        self.stack_excess_bytes = max(self.stack_excess_bytes, used.stack_excess_bytes or 0)

    def add_error(self, error: float | None) -> None:
        if error is not None:
            self.worst_error = max(error, self.worst_error or 0.0)

    def merge(self, other: "Tally") -> None:
        self.histogram.update(other.histogram)
        self.stubs |= other.stubs
        self.guesses |= other.guesses
        self.add_memory(other)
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


class Margin(NamedTuple):
    """How close a line of source has come to overflowing."""

    path: str
    line: int
    function: str
    text: str  # empty if the source is not at hand
    value: int  # the furthest from zero
    bits: int  # that it must fit
    is_signed: bool
    spare_bits: float  # how often it could double

    @property
    def place(self) -> str:
        return f"{posixpath.basename(self.path)}:{self.line} in {self.function}"

    @property
    def reach(self) -> str:
        return f"{self.value:,} in {self.bits} {'signed' if self.is_signed else 'unsigned'} bits"

    def __str__(self) -> str:
        return f"{self.spare_bits:4.1f} bits to spare at {self.place}, with {self.reach}:  {self.text}".rstrip(": ")
