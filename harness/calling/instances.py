"""Let a struct that an init function has filled outlive that call, together with the buffers that it points at.

A buffer gets a new address in every call. So the call returns where its buffers were and what they held, and each
pointer into one of them becomes a `Pointer`, which a later call links to a copy of that buffer.
"""

from typing import Any

import numpy as np

from harness.calling.layout import Bound, Layout, Piece
from harness.calling.packing import innermost, unpack
from harness.calling.plan import ABIS, Form, InnerPointer, Role
from harness.calling.values import Array, Instance, Kept, Pointer
from harness.firmware.types import CType, TypeKind


def is_involved(layout: Layout) -> bool:
    """Whether a call is given an instance, or could make one."""
    return layout.has_structs and any(
        piece.kept or (piece.output and piece.output.spec.is_struct and _has_pointers(piece.output.type))
        for piece in layout.pieces
    )


class Keeper:
    """One call that makes or changes instances. Run `bound` in place of the plain call, then `keep` its result."""

    def __init__(self, plain: Layout) -> None:
        layout = plain.copy()
        self._word = ABIS[layout.abi].word
        self._pieces = {number: piece for number, piece in enumerate(layout.pieces) if piece.form.by_pointer}
        nbytes = len(self._pieces) * self._word.itemsize
        table = layout.add(Piece(Form("the buffers' addresses", Role.INPUT, nbytes, by_pointer=True), bytes(nbytes)))
        self._table = layout.read_back(table)
        self._sources = {}  # the piece that returns each buffer that the function may write
        for index, (number, piece) in enumerate(self._pieces.items()):
            piece.form = piece.form._replace(
                links=(*piece.form.links, InnerPointer(table, index * self._word.itemsize, 0))
            )
            if not piece.form.read_only:
                self._sources[number] = number if piece.form.role is Role.OUTPUT else layout.read_back(number)
        self.bound: Bound = layout.bound()

    def keep(self, record: Array, outputs: list[Any]) -> None:
        """Bring the instances that were passed up to date, and make one of each output that points into a buffer."""
        places = []
        addresses = self._returned(record, self._table).view(self._word).tolist()
        for address, (number, piece) in zip(addresses, self._pieces.items(), strict=True):
            kept = piece.kept or Kept(read_only=piece.form.read_only)
            source = self._sources.get(number)
            kept.data = bytes(piece.data) if source is None else self._returned(record, source).tobytes()
            places.append((address, kept))
        for (_, kept), piece in zip(places, self._pieces.values(), strict=True):
            if kept.instance is not None:
                fields = unpack(kept.type, np.frombuffer(kept.data, np.uint8))
                kept.instance.update(_linked(kept.type, fields, places, []))
            for index, port in enumerate(self.bound.outputs):
                if piece.output and port.name == piece.output.name and port.spec.is_struct:
                    found: list[Pointer] = []
                    fields = _linked(port.type, outputs[index], places, found)
                    if found:
                        outputs[index] = Instance(fields, kept, port.type)

    def _returned(self, record: Array, piece: int) -> Array:
        argument = self.bound.plan.arguments[piece]
        return record.view(np.uint8)[argument.offset :][: argument.form.nbytes].copy()


def _linked(ctype: CType, value: Any, places: list[tuple[int, Kept]], found: list[Pointer]) -> Any:
    """`value` with a `Pointer` for each address in one of the buffers, or just past its end. They go to `found` too."""
    if not _has_pointers(ctype):
        return value
    if ctype.kind is TypeKind.STRUCT:
        return {name: _linked(field.type, value[name], places, found) for name, field in ctype.fields.items()}
    if ctype.kind is TypeKind.ARRAY:
        return [_linked(ctype.target, item, places, found) for item in value]
    for start, kept in places:
        if start <= value <= start + len(kept.data):
            found.append(Pointer(int(value), kept, int(value) - start))
            return found[-1]
    return int(value)


def _has_pointers(ctype: CType) -> bool:
    item = innermost(ctype)[0]
    if item.kind is TypeKind.STRUCT:
        return any(_has_pointers(field.type) for field in item.fields.values())
    return item.kind is TypeKind.POINTER
