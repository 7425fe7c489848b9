"""Trace a model's rows, and start a walk from one of its outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.layers import Tap
from harness.calling.rows import unpack_results
from harness.calling.values import Array
from harness.checks.why.formulas import Reading, View
from harness.checks.why.runs import Alignment, Sites, TracedRun, Unclear
from harness.checks.why.walk import Walk
from harness.isa.trace import STARTS_ROW, Trace
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

MOST_INSTRUCTIONS = 24_000_000  # in one trace, which takes about 40 bytes for each

_READINGS = {"i": Reading.SIGNED, "u": Reading.UNSIGNED, "b": Reading.UNSIGNED, "f": Reading.FLOAT}


class Tracer:
    """The runs of one model. Its rehearsal must be traceable."""

    def __init__(self, rehearsal: Rehearsal, stream: bool) -> None:
        self.rehearsal = rehearsal
        self.instructions = 0  # that have been traced
        self._stream = stream
        self._sites = Sites(rehearsal.target.image)
        self._layers: Sequence[Tap] = ()  # up to the one that runs are kept to
        self._layer_address = 0  # of its output

    def keep_to_layer(self, layers: Sequence[Tap], number: int) -> None:
        """Let a run be only the call that writes this one of the layers' outputs, and start walks from that output."""
        tap, self._layer_address = [(tap, address) for tap in layers for address in tap.addresses][number]
        self._layers = layers[: tap.number + 1]

    def run(
        self, case: Batch, counts: Array | None, conditions: Conditions | None = None, *, last_row_only: bool = False
    ) -> TracedRun:
        """`counts` are the instructions of the case's rows."""
        assert counts is not None
        if (count := int(counts.sum())) > MOST_INSTRUCTIONS:
            raise Unclear(f"it runs {count:,} instructions, and at most {MOST_INSTRUCTIONS:,} are traced")
        self.instructions += count
        room = count + count // 8 + 1000
        trace = self.rehearsal.trace(case, conditions or Conditions(), stream=self._stream, room=room)
        if trace is None or not len(trace.entries):
            raise Unclear("it ran differently when it was traced")
        if last_row_only or self._layers:
            trace = replace(trace, entries=trace.entries[np.flatnonzero(trace.entries[:, 0] & STARTS_ROW)[-1] :])
        return TracedRun(self._sites, _last_call(trace, self._layers) if self._layers else trace)

    def walk(
        self, alignment: Alignment, output: int, element: int, values: tuple[Array, Array], *, to_the_end: bool = False
    ) -> Walk:
        """Go back from an element of an output, which has `values` in the two runs."""
        dtype = values[0].dtype
        offset = element * dtype.itemsize if self._layers else self._offset(output, element)
        both = [int.from_bytes(value.tobytes(), "little") for value in values]
        view = View(0, 8 * min(dtype.itemsize, 4), _READINGS[dtype.kind])
        if dtype.itemsize == 2 and view.is_float:
            view = view._replace(reading=Reading.SIGNED)
        if dtype.itemsize == 8 and (view.is_float or abs(values[0].item() - values[1].item()) >> 31):
            offset += 4
            both = [value >> 32 for value in both]
            view = view._replace(reading=Reading.DOUBLE) if view.is_float else view
        elif dtype.itemsize == 8:
            crosses_zero = both[0] >> 32 != both[1] >> 32
            view = view._replace(reading=Reading.SIGNED if crosses_zero else Reading.UNSIGNED)
        walk = Walk(alignment, to_the_end=to_the_end)
        if self._layers:
            address = self._layer_address + offset
            walk.from_output(None, (address, address), view, (both[0] & 0xFFFF_FFFF, both[1] & 0xFFFF_FFFF))
            return walk
        homes = [home for run in alignment.runs for home in run.trace.homes if 0 <= offset - home.offset < home.nbytes]
        if len(homes) != 2:
            raise Unclear("the wrong output is a bit-field")
        shift = 0 if homes[0].register is None else 8 * (offset - homes[0].offset)
        words = both[0] << shift & 0xFFFF_FFFF, both[1] << shift & 0xFFFF_FFFF
        first, second = (home.address + offset - home.offset for home in homes)
        walk.from_output(homes[0].register, (first, second), view._replace(low=shift), words)
        return walk

    def _offset(self, output: int, element: int) -> int:
        """Where an element lies in a result record. It is read from records in which each byte tells its own place."""
        bound = self.rehearsal.bound
        places = np.arange(bound.plan.result.itemsize, dtype="<u4")
        records = np.ascontiguousarray(places.view(np.uint8).reshape(-1, 4).T).view(bound.plan.result).ravel()
        array = list(self.rehearsal.named_outputs(*unpack_results(bound, records, (4,))).values())[output]
        return int.from_bytes(array.reshape(4, -1)[:, element].tobytes()[:: array.itemsize], "little")


def _last_call(trace: Trace, layers: Sequence[Tap]) -> Trace:
    """The part of one row's trace that is the last of these layers. A layer ends at the instruction after its call."""
    addresses = trace.entries[:, 0] & ~np.uint32(STARTS_ROW)

    def next_at(address: int, start: int) -> int:
        hits = addresses[start:] == address
        return start + int(hits.argmax()) if hits.any() else len(addresses)

    start = end = 0
    for tap in layers:
        if (start := next_at(tap.function, end)) == len(addresses):
            raise Unclear("it ran differently when it was traced")
        end = next_at(trace.instructions[int(addresses[start - 1])].end, start) if start else len(addresses)
    entries = trace.entries[start:end].copy()
    entries[0, 0] |= STARTS_ROW
    return replace(trace, entries=entries)
