"""The results of a call and of a batch, and the running totals that checks and reports keep of many batches."""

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
    """The result of one `Target.call`."""

    value: Any  # None for a void function
    outputs: list[Any]  # one per Output argument
    cycles: int | None  # None where the target does not count them, and likewise instructions
    instructions: int | None
    stack_bytes: int
    cycle_source: str  # a phrase that says where the counts come from, such as "modelled for cortex-m4 ..."
    heap_bytes: int | None  # the most that sbrk has given out since the reset; None on a board
    stack_excess_bytes: int | None  # beyond what the linker script reserves; None if that is unknown


@dataclass(frozen=True, eq=False)
class LayerResults:
    """What one layer has done. Each array has one row per prediction."""

    counts: Array  # cycles, or else instructions, from its function's first instruction through its return
    outputs: list[Array]  # raw; empty unless the run has asked for layers


@dataclass(frozen=True, eq=False)
class Results:
    """The results of a batch. Each array has one row per prediction."""

    outputs: list[Array]  # raw; one per Output, or else the return value
    values: Any  # the return value; a dict of arrays for a struct, and None for a void function
    cycles: Array | None  # None where the target does not count them, and likewise instructions
    instructions: Array | None
    stack_depths: Array  # on a board, the deepest of the rows that were sent together
    new_branches: Array  # the branches that this row was the first to take since `Device.forget_branches`
    cycle_source: str
    heap_bytes: int | None = None  # this and the next are as in a `Call`, and are the most of the batch
    stack_excess_bytes: int | None = None
    layers: Sequence[LayerResults] = ()  # filled in for a run with layers=True, and while the gate listens
    stubs: Mapping[str, int | None] = field(default_factory=dict)  # the stated cycles of each stub that ran
    extra_seconds: float = 0.0  # the nominal time of work in Python, which `Costs` does not cover

    @property
    def counts(self) -> Array:
        """The cycles of each row. A target that lacks them gives instructions, and one that lacks both gives zeros."""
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
    """Count how often each value occurs. For whole numbers that lie close together, bins are faster than a sort."""
    if len(values) < 64:  # NumPy's cost per call would outweigh the work
        return Counter(values.tolist())
    if values.dtype.kind == "b":
        trues = int(np.count_nonzero(values))
        return {value: count for value, count in ((False, len(values) - trues), (True, trues)) if count}
    if values.dtype.kind == "i":
        least = int(values.min())
        if int(values.max()) - least < len(values):
            bins = np.bincount(values.astype(np.intp, copy=False) - least)
            filled = np.flatnonzero(bins)
            return dict(zip((filled + least).tolist(), bins[filled].tolist(), strict=True))
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


@dataclass
class Tally:
    """Running totals over any number of predictions. They take no more memory as that number grows."""

    histogram: Counter[int] = field(default_factory=Counter)  # predictions by their count of `unit`
    stack_bytes: int = 0
    worst_error: float | None = None  # None until an error has been measured
    unit: str | None = "cycles"
    heap_bytes: int = 0
    stack_excess_bytes: int = 0
    stubs: set[str] = field(default_factory=set)  # the names of the stubs that have run
    guesses: set[str] = field(default_factory=set)  # what start-up had to guess about the chip

    def add(self, results: Results) -> None:
        self.histogram.update(results.histogram)
        self.stubs.update(results.stubs)
        self.add_memory(results)

    def add_extra(self, results: Results) -> None:
        """Take in reruns, which can raise the most cycles and memory but do not count as inputs."""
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
        """Return the lowest count, the lower median and the highest count."""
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
    value: int  # of all that the line has computed, the one furthest from zero
    bits: int  # the width that the value must fit
    is_signed: bool
    spare_bits: float  # how many times the value could double and still fit

    @property
    def place(self) -> str:
        return f"{posixpath.basename(self.path)}:{self.line} in {self.function}"

    @property
    def reach(self) -> str:
        return f"{self.value:,} in {self.bits} {'signed' if self.is_signed else 'unsigned'} bits"

    def __str__(self) -> str:
        return f"{self.spare_bits:4.1f} bits to spare at {self.place}, with {self.reach}:  {self.text}".rstrip(": ")
