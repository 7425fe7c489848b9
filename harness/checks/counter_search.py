"""Find the counters that a row moves, in the firmware's variables, its heap and the buffers that a model keeps.

`counters` defines a counter. The debug information says which integer a moving byte belongs to. Where it does not, as
without `-g`, in the heap or in an arena, the integer's size is measured: a carry runs through all of its bytes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.plan import Role, Within
from harness.calling.values import MAX_BUFFER_BYTES, Array
from harness.checks.blame import name_in_source
from harness.checks.counters import WARM_UP_ROWS, GrowingInteger, WatchedMemory, run_watching
from harness.checks.rerun import Attempt, Reruns
from harness.errors import Fault
from harness.firmware.symbols import Symbol
from harness.firmware.types import CType, TypeKind

_MOST_CANDIDATES = 256  # bytes that are looked at in one array, or in one holder where no type divides it
_WIDEST_BYTES = 8
_BYTE = np.dtype(np.uint8)


class _Holder(NamedTuple):
    """A variable, a buffer or other memory in which a counter may lie."""

    name: str
    start: int  # in the terms of its area's `Within`: an address, or an offset in a buffer
    size: int
    ctype: CType | None = None
    state: str | None = None  # what `state=` takes for it


class _Member(NamedTuple):
    """The innermost part of a value that holds a byte."""

    path: str  # as a C expression
    start: int
    dtype: np.dtype[Any] | None  # None if it is no integer
    array_end: int | None = None  # of the outermost array that it lies in


def find_counters(reruns: Reruns, conditions: Conditions, picks: Sequence[int]) -> dict[int, list[GrowingInteger]]:
    """Return the counters that each row moves, by the row. A row that moves them just as another does is left out."""
    areas = _areas(reruns, conditions)
    if not areas:
        return {}
    picks = list(dict.fromkeys(picks))
    _, contents = run_watching(reruns, Attempt(np.repeat(picks, WARM_UP_ROWS), conditions, True), areas)
    found: dict[int, list[GrowingInteger]] = {}
    for index, pick in enumerate(picks):
        attempt = Attempt(np.full(WARM_UP_ROWS, pick), conditions, True)
        counters: list[GrowingInteger] = []
        for area, content in zip(areas, contents, strict=False):  # a fault leaves none
            counters += _AreaSearch(reruns, attempt, area, content[index * WARM_UP_ROWS :][:WARM_UP_ROWS]).counters()
        if counters not in found.values():
            found[pick] = counters
    return found


def _areas(reruns: Reruns, conditions: Conditions) -> list[WatchedMemory]:
    """Return the memory that lasts from one prediction to the next, as far as one call's buffers have room for it."""
    target = reruns.rehearsal.target
    pieces = reruns.rehearsal.bound.layout.pieces
    sizes = {
        Within(None, section.address): section.size
        for section in target.image.sections
        if section.in_ram and not any(word in section.name.lower() for word in ("stack", "heap"))
    }
    heap_start = target.last_run.heap_start
    if not any(place.offset <= heap_start < place.offset + size for place, size in sizes.items()):
        sizes[Within(None, heap_start)] = reruns.clean.heap_bytes or 0
    for number, piece in enumerate(pieces):
        form = piece.form
        if form.by_pointer and form.role is Role.CONSTANT and not form.read_only and number not in conditions.renewed:
            sizes[Within(number, 0)] = form.nbytes

    room = MAX_BUFFER_BYTES - sum(piece.form.nbytes for piece in pieces)
    room -= sum(variable.size for variable in conditions.restored)
    areas = []
    for place in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[place]
        if sizes[place] and room >= 0:
            areas.append(WatchedMemory(place, _BYTE, (sizes[place],)))
    return areas


class _AreaSearch:
    """Finds the counters in one area, from what it held after each row of an attempt."""

    def __init__(self, reruns: Reruns, attempt: Attempt, area: WatchedMemory, snapshots: Array) -> None:
        self._reruns = reruns
        self._attempt = attempt
        self._piece, self._start = area.place
        self._snapshots = snapshots

    def counters(self) -> Iterator[GrowingInteger]:
        done = 0  # the end of the last integer
        for byte, holder, member in self._candidates():
            if byte < done or (counter := self._integer_at(byte, holder, member)) is None:
                continue
            (_, start), dtype, _ = counter.region
            done = start + dtype.itemsize
            values = self._snapshots[:, start - self._start : done - self._start].copy().view(dtype)
            steps = np.diff(values[:, 0]).view(f"i{dtype.itemsize}")
            if (steps == steps[0]).all():
                yield counter._replace(step=int(steps[0]))

    def _candidates(self) -> Iterator[tuple[int, _Holder, _Member | None]]:
        """Yield the bytes that move by equal steps, as the lowest moving byte of any counter does, with their places.

        A long array of sums is cut short, so that it takes neither long nor the turn of what lies behind it.
        """
        byte_steps = np.diff(self._snapshots, axis=0)
        left = np.flatnonzero((byte_steps == byte_steps[0]).all(0) & (byte_steps[0] != 0)) + self._start
        taken: Counter[int] = Counter()  # by the end of an array or a holder
        while len(left):
            byte = int(left[0])
            holder = self._holder_of(byte)
            member = _member_at(holder.name, holder.start, holder.ctype, byte) if holder.ctype else None
            yield byte, holder, member
            end = (member.array_end or byte + 1) if member else holder.start + holder.size
            taken[end] += 1
            left = left[1:] if taken[end] < _MOST_CANDIDATES else left[np.searchsorted(left, end) :]

    def _integer_at(self, byte: int, holder: _Holder, member: _Member | None) -> GrowingInteger | None:
        """Return the integer that holds a byte, with no step yet, or None if the byte is part of something else."""
        if member is None:
            return self._measured(byte, holder)
        if member.dtype is None:
            return None
        if member.array_end and member.dtype.itemsize == 1:  # an array of bytes may be an arena
            wider = self._measured(byte, holder)
            if wider and wider.region.dtype.itemsize > 1:
                return wider
        region = WatchedMemory(Within(self._piece, member.start), np.dtype(f"u{member.dtype.itemsize}"))
        state = member.path if self._piece is None else holder.state  # a buffer is put back only whole
        return GrowingInteger(member.path, state, region, is_signed=member.dtype.kind == "i", has_type=True)

    @cached_property
    def _variables(self) -> list[Symbol]:
        return self._reruns.rehearsal.target.image.variables()

    def _holder_of(self, byte: int) -> _Holder:
        size = self._snapshots.shape[1]
        if self._piece is not None:
            piece = self._reruns.rehearsal.bound.layout.pieces[self._piece]
            name = piece.form.name
            if piece.item_type is None or not piece.item_type.size:
                return _Holder(name, 0, size, state=name)
            item = piece.item_type
            whole = item if size < 2 * item.size else CType(name, TypeKind.ARRAY, size, item=item)
            return _Holder(name, 0, size, whole, name)
        image = self._reruns.rehearsal.target.image
        for variable in self._variables:
            if variable.address <= byte < variable.address + variable.size <= self._start + size:
                known = image.names.described(variable)
                ctype = known.type if known and known.type.size == variable.size else None
                name = name_in_source(image, variable)
                return _Holder(name, variable.address, variable.size, ctype, name)
        end = min([self._start + size, *(variable.address for variable in self._variables if variable.address > byte)])
        return _Holder(f"{self._start:#010x}", self._start, end - self._start)

    def _measured(self, lowest: int, holder: _Holder) -> GrowingInteger | None:
        """Return the integer of which `lowest` is the lowest byte that moves, with the size that its carries show."""
        end = holder.start + holder.size
        most = min(_WIDEST_BYTES, end - lowest)
        reach = next((count for count in range(1, most) if not self._carries(lowest, count)), most)
        size = 1 << (reach - 1).bit_length()
        start = lowest if reach == size else lowest - lowest % size
        if start < holder.start or start + size > end:
            return None
        name = holder.name if size == holder.size else f"{holder.name}+{start - holder.start}"
        region = WatchedMemory(Within(self._piece, start), np.dtype(f"u{size}"))
        return GrowingInteger(name, holder.state, region, is_signed=False, has_type=False)

    def _carries(self, lowest: int, count: int) -> bool:
        """Return whether the byte after `count` bytes gains one more if they are all ones than if they are zeros."""
        written = WatchedMemory(Within(self._piece, lowest), _BYTE, (count,))
        following = WatchedMemory(Within(self._piece, lowest + count), _BYTE)
        before = np.zeros((WARM_UP_ROWS, count), np.uint8)
        before[-1] = 0xFF
        outcome, values = run_watching(self._reruns, self._attempt, [written, following], [before])
        return not isinstance(outcome, Fault) and bool(np.diff(values[1], 2)[-1] == 1)


def _member_at(path: str, start: int, ctype: CType, byte: int) -> _Member | None:
    """Return the member that holds a byte of the value at `start`, or None if the type leaves that open."""
    if ctype.kind is TypeKind.ARRAY and ctype.target.size:
        index = (byte - start) // ctype.target.size
        item = _member_at(f"{path}[{index}]", start + index * ctype.target.size, ctype.target, byte)
        return item and item._replace(array_end=start + ctype.size)
    if ctype.kind is TypeKind.STRUCT:
        fields = [field for field in ctype.fields.values() if 0 <= byte - start - field.offset < field.nbytes]
        if len(fields) != 1 or fields[0].bits:  # a union, a flexible array or a bit-field
            return None
        return _member_at(f"{path}.{fields[0].name}", start + fields[0].offset, fields[0].type, byte)
    is_integer = ctype.kind is TypeKind.NUMBER and ctype.dtype is not None and ctype.dtype.kind in "iu"
    return _Member(path, start, ctype.dtype if is_integer and not ctype.enumerators else None)
