"""Trace a model's rows, and start a walk from one of its outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.layers import Tap
from harness.calling.rows import unpack_results
from harness.calling.values import Array
from harness.checks.why.alignment import Alignment
from harness.checks.why.findings import Unclear
from harness.checks.why.formulas import WORD_MASK, Reading, View
from harness.checks.why.pairs import Pair
from harness.checks.why.runs import Sites, TracedRun
from harness.checks.why.walk import Walk
from harness.isa.trace import STARTS_ROW, Trace
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

MOST_INSTRUCTIONS = 24_000_000  # in one trace, which takes about 40 bytes for each

_READINGS = {"i": Reading.SIGNED, "u": Reading.UNSIGNED, "b": Reading.UNSIGNED, "f": Reading.FLOAT}


class Tracer:
    """Makes the traced runs of one model. Its rehearsal must be on a target that can trace."""

    def __init__(self, rehearsal: Rehearsal, stream: bool) -> None:
        self.instructions = 0  # that have been traced so far
        self._rehearsal = rehearsal
        self._stream = stream
        self._sites = Sites(rehearsal.target.image)
        self._layers: Sequence[Tap] = ()  # from the first up to the one that runs are cut down to
        self._layer_address = 0  # of that layer's output

    def keep_to_layer(self, layers: Sequence[Tap], number: int) -> None:
        """Cut each run down to the call that writes one of the layers' outputs, and start walks from that output."""
        tap, self._layer_address = [(tap, address) for tap in layers for address in tap.addresses][number]
        self._layers = layers[: tap.number + 1]

    def run(
        self, case: Batch, counts: Array | None, conditions: Conditions | None = None, *, last_row_only: bool = False
    ) -> TracedRun:
        """Trace a case. `counts` are the instructions that its rows have taken, and tell how much room that needs."""
        assert counts is not None
        count = int(counts.sum())
        if count > MOST_INSTRUCTIONS:
            raise Unclear(f"it runs {count:,} instructions, and at most {MOST_INSTRUCTIONS:,} are traced")
        self.instructions += count
        room = count + count // 8 + 1000
        trace = self._rehearsal.trace(case, conditions or Conditions(), stream=self._stream, room=room)
        if trace is None or not len(trace.entries):
            raise Unclear("it ran differently when it was traced")
        if last_row_only or self._layers:
            last_start = np.flatnonzero(trace.entries[:, 0] & STARTS_ROW)[-1]
            trace = replace(trace, entries=trace.entries[last_start:])
        if self._layers:
            trace = _last_layer(trace, self._layers)
        return TracedRun(self._sites, trace)

    def walk(self, alignment: Alignment, output: int, element: int, values: Pair, *, to_the_end: bool = False) -> Walk:
        """Go back from an element of an output, which has `values` in the two runs, and return the finished walk."""
        skipped_bytes, view, words = _telling_word(values)
        walk = Walk(alignment, to_the_end=to_the_end)
        if self._layers:
            address = self._layer_address + element * values[0].itemsize + skipped_bytes
            walk.from_memory((address, address), view, words)
            return walk
        offset = self._offset(output, element) + skipped_bytes
        homes = [home for run in alignment.runs for home in run.trace.homes if 0 <= offset - home.offset < home.nbytes]
        if len(homes) != 2:
            raise Unclear("the wrong output is a bit-field")
        if homes[0].register is None:
            first, second = (home.address + offset - home.offset for home in homes)
            walk.from_memory((first, second), view, words)
        else:
            shift = 8 * (offset - homes[0].offset)
            words = words[0] << shift & WORD_MASK, words[1] << shift & WORD_MASK
            walk.from_register(homes[0].register, view._replace(low=shift), words)
        return walk

    def _offset(self, output: int, element: int) -> int:
        """Return the offset of an element's first byte in a result record.

        Four records are unpacked in which every byte holds its own offset, one byte of it in each record.
        """
        bound = self._rehearsal.bound
        offsets = np.arange(bound.plan.result.itemsize, dtype="<u4")
        records = np.ascontiguousarray(offsets.view(np.uint8).reshape(-1, 4).T).view(bound.plan.result).ravel()
        array = list(self._rehearsal.named_outputs(*unpack_results(bound, records, (4,))).values())[output]
        return int.from_bytes(array.reshape(4, -1)[:, element].tobytes()[:: array.itemsize], "little")


def _telling_word(values: Pair) -> tuple[int, View, Pair]:
    """Choose the word of two NumPy values that a walk is to follow. Return its byte offset, its view and its bits."""
    dtype = values[0].dtype
    first, second = (int.from_bytes(value.tobytes(), "little") for value in values)
    reading = _READINGS[dtype.kind]
    if dtype.itemsize == 2 and reading is Reading.FLOAT:  # no view reads a half float
        reading = Reading.SIGNED
    if dtype.itemsize < 8:
        return 0, View(0, 8 * dtype.itemsize, reading), (first, second)
    upper_words = first >> 32, second >> 32
    if reading is Reading.FLOAT:
        return 4, View(0, 32, Reading.DOUBLE), upper_words
    if abs(values[0].item() - values[1].item()) >= 1 << 31:
        return 4, View(0, 32, reading), upper_words
    crosses_zero = upper_words[0] != upper_words[1]
    return 0, View(0, 32, Reading.SIGNED if crosses_zero else Reading.UNSIGNED), (first & WORD_MASK, second & WORD_MASK)


def _last_layer(trace: Trace, layers: Sequence[Tap]) -> Trace:
    """Cut one row's trace down to the last of these layers. A layer ends at the instruction after its call."""
    addresses = trace.entries[:, 0] & ~np.uint32(STARTS_ROW)

    def next_at(address: int, start: int) -> int:
        hits = addresses[start:] == address
        return start + int(hits.argmax()) if hits.any() else len(addresses)

    start = end = 0
    for tap in layers:
        start = next_at(tap.function, end)
        if start == len(addresses):
            raise Unclear("it ran differently when it was traced")
        end = next_at(trace.instructions[int(addresses[start - 1])].end, start) if start else len(addresses)
    entries = trace.entries[start:end].copy()
    entries[0, 0] |= STARTS_ROW
    return replace(trace, entries=entries)
