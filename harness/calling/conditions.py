"""Vary a model's call so that it meets what it would meet on a chip that has been running for a while.

There, memory is *dirty*: it holds leftovers and not zeros. A buffer may also be *skewed*: it lies at an address that
has no more alignment than its type needs.
"""

from dataclasses import dataclass, replace

import numpy as np

from harness.calling.layout import Bound, Column, Layout, Piece
from harness.calling.plan import Form, Role, Within
from harness.calling.values import Output
from harness.firmware.symbols import Symbol
from harness.firmware.types import number

# What dirty memory holds: noise, then bytes that are NaN or -1, a type's largest values, and its lowest.
PATTERNS = (None, 0xFF, 0x7F, 0x80)
HEAP_END = "end of the heap"  # the name of the output that `Conditions.heap_end` adds


@dataclass(frozen=True)
class Conditions:
    """How rows are run. By default, just as `Model.run` and `Model.stream` do. Buffers go by their piece's number."""

    pattern: int = 0  # an index in PATTERNS, which also picks the skews
    dirty: frozenset[int] = frozenset()  # Outputs and Scratch that start as the pattern
    dirty_stack_bytes: int = 0  # so many below the stack pointer start as the pattern
    skewed: frozenset[int] = frozenset()  # buffers that get no more alignment than they are promised
    # The rest is for a stream.
    kept: frozenset[int] = frozenset()  # Outputs and Scratch that start as the row before left them
    renewed: frozenset[int] = frozenset()  # constant buffers that are put back before each row
    restored: tuple[Symbol, ...] = ()  # variables that are put back before each row
    heap_end: Symbol | None = None  # a variable to return as a last output

    @property
    def is_dirty(self) -> bool:
        """Whether any memory is dirty or any buffer is skewed."""
        return bool(self.dirty or self.dirty_stack_bytes or self.skewed)

    def skew(self, layout: Layout, piece: int) -> int:
        """Return how many bytes past a multiple of 8 a skewed buffer starts.

        The first pattern gives each buffer its least alignment. The others also shift them against each other.
        """
        return layout.pieces[piece].alignment * (1 + self.pattern * (piece + 1)) % 8


def dirt(pattern: int, nbytes: int) -> bytes:
    """Return the bytes of a pattern. They are the same for every row, so that a row that fails does so alone too."""
    byte = PATTERNS[pattern]
    if byte is None:
        return np.random.default_rng(0).integers(1, 256, nbytes, np.uint8).tobytes()
    return bytes([byte]) * nbytes


def vary(original: Layout, conditions: Conditions, contents: list[bytes]) -> Bound:
    """Return a call as it is under some conditions. `contents` are what the restored variables are put back to."""
    layout = original.copy()
    for index, piece in enumerate(layout.pieces[:]):
        if index in conditions.skewed:
            piece.form = piece.form._replace(skew=conditions.skew(layout, index))
        if index in conditions.dirty:
            layout.preset(index, dirt(conditions.pattern, piece.form.nbytes))
        elif index in conditions.kept:
            layout.preset(index, bytes(piece.form.nbytes), Role.CONSTANT)
        elif index in conditions.renewed:
            piece.form = piece.form._replace(role=Role.INPUT)
    if end := conditions.heap_end:
        spec = Output(f"u{end.size}")
        layout.output_order.append(HEAP_END)
        layout.add(Piece(_at(end, Role.OUTPUT), output=Column(HEAP_END, spec, 0, number(spec.dtype))))
    restored = zip(conditions.restored, contents, strict=True)
    layout.add_first([Piece(_at(variable, Role.INPUT), data) for variable, data in restored])
    bound = layout.bound()
    if not conditions.dirty_stack_bytes:
        return bound
    return bound._replace(plan=replace(bound.plan, dead_stack=dirt(conditions.pattern, conditions.dirty_stack_bytes)))


def _at(variable: Symbol, role: Role) -> Form:
    return Form(variable.name, role, variable.size, within=Within(None, variable.address))
