"""Let a struct that an init function has filled outlive that call, together with the buffers that it points at.

A buffer gets a new address in every call. So the call returns where its buffers were and what they held, and each
pointer into one of them becomes a `Pointer`, which a later call links to a copy of that buffer.
"""

from typing import Any

import numpy as np

from harness.calling.kept import Instance, Kept, Pointer
from harness.calling.layout import Bound, Layout, Piece
from harness.calling.packing import innermost, unpack
from harness.calling.plan import Form, InnerPointer, Role
from harness.calling.values import Array
from harness.firmware.abi import ABIS
from harness.firmware.types import CType, TypeKind

_Placed = list[tuple[int, Kept]]  # the buffers of one call, each with the address that it had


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
        self._buffers = {number: piece for number, piece in enumerate(layout.pieces) if piece.form.by_pointer}
        # One more buffer holds a pointer to each of the others. The target fills it in, and it is read back.
        nbytes = len(self._buffers) * self._word.itemsize
        table = layout.add(Piece(Form("the buffers' addresses", Role.INPUT, nbytes, by_pointer=True), bytes(nbytes)))
        self._table_output = layout.read_back(table)
        self._outputs = {}  # by the number of each buffer that the function may write, that of the piece returning it
        for index, (number, piece) in enumerate(self._buffers.items()):
            piece.link(InnerPointer(table, index * self._word.itemsize, 0))
            if not piece.form.read_only:
                self._outputs[number] = number if piece.form.role is Role.OUTPUT else layout.read_back(number)
        self.bound: Bound = layout.bound()

    def keep(self, record: Array, outputs: list[Any]) -> None:
        """Bring the instances that were passed up to date, and make one of each output that points into a buffer.

        `record` is the call's result, and `outputs` are its unpacked outputs, which are replaced in the list.
        """
        addresses = self._returned(record, self._table_output).view(self._word).tolist()
        placed: _Placed = []
        for address, (number, piece) in zip(addresses, self._buffers.items(), strict=True):
            kept = piece.kept or Kept(read_only=piece.form.read_only)
            output = self._outputs.get(number)
            kept.data = bytes(piece.data) if output is None else self._returned(record, output).tobytes()
            placed.append((address, kept))
        for (_, kept), piece in zip(placed, self._buffers.values(), strict=True):
            if kept.instance is not None:
                fields = unpack(kept.type, np.frombuffer(kept.data, np.uint8))
                kept.instance.update(_with_pointers(kept.type, fields, placed, []))
            for index, column in enumerate(self.bound.outputs):
                if piece.output and column.name == piece.output.name and column.spec.is_struct:
                    made: list[Pointer] = []
                    fields = _with_pointers(column.type, outputs[index], placed, made)
                    if made:
                        outputs[index] = Instance(fields, kept, column.type)

    def _returned(self, record: Array, piece: int) -> Array:
        argument = self.bound.plan.arguments[piece]
        return record.view(np.uint8)[argument.offset :][: argument.form.nbytes].copy()


def _with_pointers(ctype: CType, value: Any, placed: _Placed, made: list[Pointer]) -> Any:
    """Return `value` with a `Pointer` for each address in a buffer or just past its end, and add those to `made`."""
    if not _has_pointers(ctype):
        return value
    if ctype.kind is TypeKind.STRUCT:
        return {name: _with_pointers(field.type, value[name], placed, made) for name, field in ctype.fields.items()}
    if ctype.kind is TypeKind.ARRAY:
        return [_with_pointers(ctype.target, item, placed, made) for item in value]
    for start, kept in placed:
        if start <= value <= start + len(kept.data):
            made.append(Pointer(int(value), kept, int(value) - start))
            return made[-1]
    return int(value)


def _has_pointers(ctype: CType) -> bool:
    item, _ = innermost(ctype)
    if item.kind is TypeKind.STRUCT:
        return any(_has_pointers(field.type) for field in item.fields.values())
    return item.kind is TypeKind.POINTER
