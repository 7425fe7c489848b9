"""A call taken apart into pieces, and those pieces put together as a plan, a row and constants."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.calling.plan import Form, Plan, Role, make_plan
from harness.calling.slots import Slot
from harness.calling.values import Kept, Output
from harness.firmware.image import Function
from harness.firmware.types import CType


class Column(NamedTuple):
    """An Input in a row, or an Output in a result."""

    name: str
    spec: Any
    offset: int
    type: CType  # as it is stored there; for an Input in a register that is wider than `spec`


@dataclass
class Piece:
    """A form with its data, and with what the test has said about it."""

    form: Form
    data: bytes | bytearray = b""
    inputs: tuple[Column, ...] = ()  # their offsets count from the start of this piece
    output: Column | None = None
    alignment: int = 8  # the least that its buffer may be given
    is_blank: bool = False  # an Output or a Scratch whose first contents the test does not state
    kept: Kept | None = None  # the memory of an instance that it stands for


class Bound(NamedTuple):
    """A call that is ready to run."""

    plan: Plan
    row: bytes  # with zeros for the Inputs
    constants: bytes
    inputs: list[Column]
    outputs: list[Column]
    returns: CType
    layout: "Layout"


@dataclass
class Layout:
    """The pieces of one call. A piece's number is its index, which is also that of its argument in the plan."""

    function: Function
    abi: str
    returns: CType
    returned_slot: Slot | None
    pieces: list[Piece] = field(default_factory=list)
    input_order: list[str] = field(default_factory=list)  # names, in the order that the test wrote them
    output_order: list[str] = field(default_factory=list)
    has_structs: bool = False  # behind a pointer, or kept buffers; only then can the call involve an instance

    def copy(self) -> "Layout":
        return replace(self, pieces=[replace(piece) for piece in self.pieces], output_order=[*self.output_order])

    def add(self, piece: Piece) -> int:
        self.pieces.append(piece)
        return len(self.pieces) - 1

    def add_first(self, pieces: list[Piece]) -> None:
        """Put pieces in front, so that a target writes them before the Inputs that may lie in the same variables."""
        for piece in self.pieces:
            parent, offset = piece.form.within
            piece.form = piece.form._replace(
                within=(None if parent is None else parent + len(pieces), offset),
                links=tuple(link._replace(piece=link.piece + len(pieces)) for link in piece.form.links),
            )
        self.pieces[:0] = pieces

    def read_back(self, number: int, port: Column | None = None) -> int:
        """Add a piece that returns what a buffer holds after the call."""
        form = self.pieces[number].form
        return self.add(Piece(Form(form.name, Role.OUTPUT, form.nbytes, within=(number, 0)), output=port))

    def return_in_place(self, number: int) -> None:
        """Make an output of what an Input's memory holds after the call."""
        piece = self.pieces[number]
        name, given, _, ctype = piece.inputs[0]
        port = Column(name, Output(given.dtype, given.shape, scale=given.scale, zero_point=given.zero_point), 0, ctype)
        self.output_order.append(name)
        if piece.form.by_pointer:
            self.read_back(number, port)
        else:
            self.add(Piece(piece.form._replace(role=Role.OUTPUT), output=port))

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
        plan = make_plan(self.function, tuple(piece.form for piece in self.pieces), self.returned_slot, self.abi)
        inputs: list[Column] = []
        outputs: list[Column] = []
        for piece, argument in zip(self.pieces, plan.arguments, strict=False):
            inputs += [port._replace(offset=argument.offset + port.offset) for port in piece.inputs]
            if piece.output:
                outputs.append(piece.output._replace(offset=argument.offset))
        inputs.sort(key=lambda port: self.input_order.index(port.name))
        outputs.sort(key=lambda port: self.output_order.index(port.name))
        return Bound(plan, self._data(Role.INPUT), self._data(Role.CONSTANT), inputs, outputs, self.returns, self)

    def _data(self, role: Role) -> bytes:
        return b"".join(piece.data for piece in self.pieces if piece.form.role is role)
