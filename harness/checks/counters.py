"""Describe the firmware's counters, and read or write them around each prediction. `counter_search` finds them.

A *counter* is an integer in memory that moves by the same step in each prediction while one row is repeated: a
count of calls, a time stamp or a sum. A prediction's *age* is the number of predictions before it. A counter's value at
any age follows from its step, so `ageing` can write that value and run the few predictions on either side of a wrap.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from harness.calling.layout import Column, Piece
from harness.calling.plan import Form, Role, Within
from harness.calling.values import Array, Input, Output
from harness.checks.rerun import Attempt, Reruns
from harness.errors import Fault
from harness.firmware.types import number
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

WARM_UP_ROWS = 3  # at their true ages: one for what the first prediction sets up, and two to see equal steps

_ROUND_PRIMES = (2, 3, 5, 7)  # the factors of limits such as 1 << 20, 44,100 and the milliseconds of a day

# Code that acts on every Nth count need not show N, since compilers turn such a test into a product. Nearly every N
# that people choose divides one of these.
_COMMON_MULTIPLES = (1 << 29, 378_000_000, 441_000_000, 500_000_000, 604_800_000, 3_600_000_000)


class WatchedMemory(NamedTuple):
    """Memory that is read after each row, or written before it, as unsigned integers."""

    place: Within
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


class GrowingInteger(NamedTuple):
    """A counter: an integer that has moved by equal steps."""

    name: str  # as a C expression, or as an offset in bytes from a name or an address
    state: str | None  # what `state=` takes in order to put it back, if it lies in something with a name
    region: WatchedMemory
    is_signed: bool
    has_type: bool  # if not, its size was measured, and its sign is a guess
    step: int = 0  # for each prediction; negative if it counts down
    origin: int = 0  # its value at age 0, had it always moved so

    def at(self, ages: Array) -> Array:
        """Return its value before the predictions of these ages, wrapped to its size."""
        values = ages.astype(np.uint64) * np.uint64(self.step % 2**64) + np.uint64(self.origin % 2**64)
        return np.asarray(values.astype(self.region.dtype))

    def wraps(self) -> list[int]:
        """Return the ages of the first predictions in which it would wrap, as a signed and as an unsigned number."""
        half = 1 << 8 * self.region.dtype.itemsize - 1
        to_go = half - self.origin % half if self.step > 0 else self.origin % half + 1
        return [(distance - 1) // abs(self.step) for distance in (to_go, to_go + half)]

    def readings(self) -> list["GrowingInteger"]:
        """Return itself, or if its sign is unknown, itself as a signed and as an unsigned number."""
        return [self._replace(is_signed=sign) for sign in ([self.is_signed] if self.has_type else [True, False])]

    def overflow(self) -> int:
        """Return the age of the first prediction in which it would leave the range of its own type."""
        half = 1 << 8 * self.region.dtype.itemsize - 1
        # Count from the second prediction, as the first may have set it, which would put the origin out of range.
        above_lowest = (self.origin + self.step + half * self.is_signed) % (2 * half)
        to_go = 2 * half - above_lowest if self.step > 0 else above_lowest + 1
        return 1 + (to_go - 1) // abs(self.step)

    def quarter_turn(self) -> int:
        """Return a number of predictions that changes its two highest bits, and leaves all the others as they are."""
        quarter = 1 << 8 * self.region.dtype.itemsize - 2
        return max(quarter // (self.step & -self.step), 1)

    def ages_at_multiples(self) -> set[int]:
        """Return the ages of the predictions in which it would rise to a multiple of many round numbers."""
        most = np.iinfo(self.region.dtype).max
        return {
            (value - self.origin) // self.step - 1 for value in _COMMON_MULTIPLES if value <= most and self.step > 0
        }

    def round_ages(self) -> set[int]:
        """Return the ages of the predictions in which it would rise to a round number, or from one."""
        if self.step < 0:
            return set()
        distances = (limit - self.origin for limit in _round_numbers())
        arrivals = [distance // self.step for distance in distances if distance % self.step == 0]
        return {age - before for age in arrivals for before in (0, 1)}


@cache
def _round_numbers() -> list[int]:
    """Return the numbers of 32 bits that have only small factors, as do most limits that people choose."""
    numbers = [1]
    for prime in _ROUND_PRIMES:
        powers = [prime**exponent for exponent in range(32)]
        numbers = [number * power for number in numbers for power in powers if number * power < 1 << 32]
    return numbers


def run_watching(
    reruns: Reruns, attempt: Attempt, regions: list[WatchedMemory], before: Sequence[Array] = ()
) -> tuple[Results | Fault, list[Array]]:
    """Run an attempt, and also return what each region holds after each row. A fault leaves no such values.

    `before` has an array for each of the first regions, with the values to write there before each row.
    """
    original = reruns.rehearsal
    names = [f"watched region {index}" for index in range(len(regions))]
    layout = original.bound.layout.copy()
    layout.input_order = layout.input_order + names[: len(before)]
    layout.output_order = layout.output_order + names
    for index, (name, (place, dtype, shape)) in enumerate(zip(names, regions, strict=True)):
        output = Output(dtype, shape)
        form = Form(name, Role.OUTPUT, output.nbytes, within=place)
        if index < len(before):
            column = Column(name, Input(dtype, shape), 0, number(dtype))
            layout.add(Piece(form._replace(role=Role.INPUT), bytes(output.nbytes), inputs=(column,)))
        layout.add(Piece(form, output=Column(name, output, 0, number(dtype))))
    watching = Rehearsal(original.target, layout.bound(), original.setup, original.state_buffers, original.returns)
    try:
        results = watching.run((*reruns.batch(attempt.picks), *before), attempt.conditions, stream=True)
    except Fault as fault:
        return fault, []
    # Beside any Output, a rehearsal no longer lists the return value among the outputs, so that is put back.
    named = {} if original.bound.outputs else original.named_outputs(results.values, [])
    named |= zip(watching.blank_outputs(), results.outputs, strict=True)
    own = [named[name] for name in original.blank_outputs()]
    return replace(results, outputs=own), [named[name] for name in names]
