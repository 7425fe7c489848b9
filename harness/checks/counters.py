"""Find the firmware's counters, and read or write them around each prediction.

A *counter* is an integer in a variable that moves by the same step in each prediction while one row is repeated: a
count of calls, a time stamp or a sum. A prediction's *age* is the number of predictions before it. A counter's value at
any age follows from its step, so `ageing` can write that value and run the few predictions on either side of a wrap.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.layout import Column, Piece
from harness.calling.plan import Form, Role, Within
from harness.calling.values import Array, Input, Output
from harness.checks.blame import name_in_source
from harness.checks.rerun import Attempt, Reruns
from harness.errors import Fault, NoRoom
from harness.firmware.image import Image
from harness.firmware.types import CType, TypeKind, number
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

WARM_UP_ROWS = 3  # at their true ages: one for what the first prediction sets up, and two to see equal steps

_ROUND_PRIMES = (2, 3, 5, 7)  # the factors of limits such as 1 << 20, 44,100 and the milliseconds of a day
_MOST_WATCHED_BYTES = 4 << 20  # of one section of RAM
_MOST_MOVING_BYTES = 256  # that are looked up in the debug information


class _Region(NamedTuple):
    """Memory that is read after each row, or written before it, as unsigned integers."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


class GrowingInteger(NamedTuple):
    """A counter: an integer that has moved by equal steps."""

    name: str  # as a C expression
    region: _Region
    is_signed: bool
    step: int  # for each prediction; negative if it counts down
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


def find_counters(reruns: Reruns, conditions: Conditions, picks: Sequence[int]) -> dict[int, list[GrowingInteger]]:
    """Return the counters that each row moves, by the row. A row that moves them just as another does is left out."""
    image = reruns.rehearsal.target.image
    regions = [
        _Region(section.address, np.dtype(np.uint8), (section.size,))
        for section in image.sections
        if section.in_ram and 0 < section.size <= _MOST_WATCHED_BYTES
        if not any(word in section.name.lower() for word in ("stack", "heap"))
    ]
    if not regions:
        return {}
    picks = list(dict.fromkeys(picks))
    try:
        _, contents = run_watching(reruns, Attempt(np.repeat(picks, WARM_UP_ROWS), conditions, True), regions)
    except NoRoom:
        return {}
    found: dict[int, list[GrowingInteger]] = {}
    for index, pick in enumerate(picks):
        counters = []
        for region, content in zip(regions, contents, strict=False):  # a fault leaves none
            counters += _counters_in(image, region.address, content[index * WARM_UP_ROWS :][:WARM_UP_ROWS])
        if counters not in found.values():
            found[pick] = counters
    return found


def _counters_in(image: Image, address: int, snapshots: Array) -> list[GrowingInteger]:
    """Return the integers that move by equal steps through snapshots of the bytes at an address."""
    moving = np.flatnonzero((snapshots[1:] != snapshots[:-1]).all(0))[:_MOST_MOVING_BYTES] + address
    if not len(moving):
        return []
    counters = {}
    for variable in image.variables():
        inside = moving[(variable.address <= moving) & (moving < variable.address + variable.size)]
        known = image.names.described(variable) if len(inside) else None
        if known is None or known.type.size != variable.size:
            continue
        name = name_in_source(image, variable)
        integers = (_integer_at(name, variable.address, known.type, byte) for byte in inside.tolist())
        for path, start, dtype in filter(None, integers):
            region = _Region(start, np.dtype(f"u{dtype.itemsize}"))
            values = snapshots[:, region.address - address :][:, : region.dtype.itemsize].copy().view(region.dtype)
            steps = np.diff(values[:, 0]).view(f"i{region.dtype.itemsize}")
            if (steps == steps[0]).all():
                counters[region.address] = GrowingInteger(path, region, dtype.kind == "i", int(steps[0]))
    return list(counters.values())


def _integer_at(path: str, address: int, ctype: CType, byte: int) -> tuple[str, int, np.dtype[Any]] | None:
    """Return the expression, address and type of the integer that holds a byte, within the value at an address."""
    if ctype.kind is TypeKind.ARRAY and ctype.target.size:
        index = (byte - address) // ctype.target.size
        return _integer_at(f"{path}[{index}]", address + index * ctype.target.size, ctype.target, byte)
    if ctype.kind is TypeKind.STRUCT:
        for field in ctype.fields.values():
            if not field.bits and field.offset <= byte - address < field.offset + field.type.size:
                return _integer_at(f"{path}.{field.name}", address + field.offset, field.type, byte)
    if ctype.kind is TypeKind.NUMBER and ctype.dtype is not None and ctype.dtype.kind in "iu" and not ctype.enumerators:
        return path, address, ctype.dtype
    return None


def run_watching(
    reruns: Reruns, attempt: Attempt, regions: list[_Region], before: Sequence[Array] = ()
) -> tuple[Results | Fault, list[Array]]:
    """Run an attempt, and also return what each region holds after each row. A fault leaves no such values.

    `before` has an array for each region, with the values to write there before each row.
    """
    original = reruns.rehearsal
    names = [f"watched region {index}" for index in range(len(regions))]
    layout = original.bound.layout.copy()
    layout.input_order = layout.input_order + names
    layout.output_order = layout.output_order + names
    for name, (address, dtype, shape) in zip(names, regions, strict=True):
        output = Output(dtype, shape)
        form = Form(name, Role.OUTPUT, output.nbytes, within=Within(None, address))
        if before:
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
