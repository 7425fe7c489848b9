"""A call taken apart into pieces, which can still be changed, and put together as a plan, a row and constants.

`harness.calling.plan` defines those terms.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.calling.kept import Kept
from harness.calling.plan import Form, InnerPointer, Plan, Role, Within, make_plan
from harness.calling.values import Output
from harness.firmware.abi import Slot
from harness.firmware.image import Function
from harness.firmware.types import CType


class Column(NamedTuple):
    """An Input in a row, or an Output in a result."""

    name: str
    spec: Any  # the Input or Output
    offset: int  # in bytes
    type: CType  # as it is stored there; in a register, that may be wider than `spec`


@dataclass
class Piece:
    """One piece of a call: its form, its data, and what the test has said about it."""

    form: Form
    data: bytes | bytearray = b""
    inputs: tuple[Column, ...] = ()  # their offsets count from the start of this piece
    output: Column | None = None
    alignment: int = 8  # in bytes; the least that its buffer may be given
    is_blank: bool = False  # an Output or a Scratch whose first contents the test does not state
    item_type: CType | None = None  # of the structs or pointers that its buffer holds
    kept: Kept | None = None  # the buffer from an earlier call of which it is a copy

    def link(self, pointer: InnerPointer) -> None:
        """Have a field of another piece point into this piece's buffer."""
        self.form = self.form._replace(links=(*self.form.links, pointer))


class Bound(NamedTuple):
    """A call that is ready to run."""

    plan: Plan
    row: bytes  # with zeros for the Inputs
    constants: bytes
    inputs: list[Column]  # in the order that the test wrote them, as are the outputs
    outputs: list[Column]
    returns: CType
    layout: "Layout"  # that it was made from


@dataclass
class Layout:
    """The pieces of one call. A piece's number is its index, which is also that of its argument in the plan."""

    function: Function
    abi: str
    returns: CType
    returned_slot: Slot | None  # None for void
    pieces: list[Piece] = field(default_factory=list)
    input_order: list[str] = field(default_factory=list)  # names, in the order that the test wrote them
    output_order: list[str] = field(default_factory=list)
    has_structs: bool = False  # it points at a struct or a kept buffer; only then can it involve an instance

    def copy(self) -> "Layout":
        """Return a copy in which pieces can be changed and outputs added."""
        return replace(self, pieces=[replace(piece) for piece in self.pieces], output_order=[*self.output_order])

    def add(self, piece: Piece) -> int:
        """Append a piece and return its number."""
        self.pieces.append(piece)
        return len(self.pieces) - 1

    def add_first(self, pieces: list[Piece]) -> None:
        """Put pieces in front, so that a target writes them before the Inputs that may lie in the same variables."""
        for piece in self.pieces:
            parent, offset = piece.form.within
            piece.form = piece.form._replace(
                within=Within(None if parent is None else parent + len(pieces), offset),
                links=tuple(link._replace(piece=link.piece + len(pieces)) for link in piece.form.links),
            )
        self.pieces[:0] = pieces

    def read_back(self, number: int, column: Column | None = None) -> int:
        """Add an output piece with what a buffer holds after the call, and return its number."""
        form = self.pieces[number].form
        return self.add(Piece(Form(form.name, Role.OUTPUT, form.nbytes, within=Within(number, 0)), output=column))

    def return_in_place(self, number: int) -> None:
        """Make an output of what an Input's memory holds after the call."""
        piece = self.pieces[number]
        name, given, _, ctype = piece.inputs[0]
        output = Output(given.dtype, given.shape, scale=given.scale, zero_point=given.zero_point)
        column = Column(name, output, 0, ctype)
        self.output_order.append(name)
        if piece.form.by_pointer:
            self.read_back(number, column)
        else:
            self.add(Piece(piece.form._replace(role=Role.OUTPUT), output=column))

    def preset(self, number: int, data: bytes, role: Role = Role.INPUT) -> None:
        """Let an Output or a Scratch start as `data`: in every row, or with Role.CONSTANT, in a stream's first."""
        piece = self.pieces[number]
        if not piece.form.by_pointer:
            self.add(Piece(piece.form._replace(role=role), data))
            return
        if piece.output:
            self.read_back(number, piece.output)
        piece.form = piece.form._replace(role=role)
        piece.data = data
        piece.output = None

    def bound(self) -> Bound:
        """Put the pieces together."""
        plan = make_plan(self.function, tuple(piece.form for piece in self.pieces), self.returned_slot, self.abi)
        inputs: list[Column] = []
        outputs: list[Column] = []
        # The plan has one more argument if a struct is returned in memory.
        for piece, argument in zip(self.pieces, plan.arguments, strict=False):
            inputs += [column._replace(offset=argument.offset + column.offset) for column in piece.inputs]
            if piece.output:
                outputs.append(piece.output._replace(offset=argument.offset))
        inputs.sort(key=lambda column: self.input_order.index(column.name))
        outputs.sort(key=lambda column: self.output_order.index(column.name))
        return Bound(plan, self._data(Role.INPUT), self._data(Role.CONSTANT), inputs, outputs, self.returns, self)

    def _data(self, role: Role) -> bytes:
        return b"".join(piece.data for piece in self.pieces if piece.form.role is role)
