"""Bind a call: check Python arguments against a function's C signature, and take them apart into a `Layout`.

Throughout, `what` names the argument or field for messages, as in "predict: config.gain".
"""

import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.calling.buffers import FULL_ALIGNMENT, check_element, least_alignment, numbers_for
from harness.calling.expressions import Expressions
from harness.calling.kept import Instance, Pointer
from harness.calling.layout import Bound, Column, Layout, Piece
from harness.calling.packing import DESCRIPTIONS, Packer, innermost
from harness.calling.parameters import BUFFER_TYPES, types_of_call
from harness.calling.plan import Form, InnerPointer, Role, Within
from harness.calling.values import InOut, Input, Output, Scratch, has_own_place, limits
from harness.errors import HarnessError
from harness.firmware.abi import ABIS, Slot, round_up, slot_of
from harness.firmware.image import Function
from harness.firmware.types import VOID, CType, TypeKind, number

_MOST_KNOWN_CALLS = 256

# Gives the bytes for another value of the same kind as one that was bound. It raises OverflowError or struct.error if
# the value needs a fresh look.
_Repacker = Callable[[Any], bytes]


class Calls:
    """Binds single calls. That takes longer than a small function runs, so it is reused for arguments of one kind."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[Bound, list[_Repacker]]] = {}

    def bind(
        self, expressions: Expressions, name: str, values: Sequence[Any], named: Mapping[str, object], returns: Any
    ) -> tuple[Bound, bytes]:
        """Return the bound call and the row that holds these values. `Bound.row` may be that of an earlier call."""
        is_simple = not named and returns is None and type(name) is str
        key = (name, *map(_kind_of, values)) if is_simple else None
        if key in self._known:
            bound, repackers = self._known[key]
            try:
                return bound, b"".join(map(operator.call, repackers, values))
            except (OverflowError, struct.error):  # binding afresh says what is wrong
                pass
        binder = Binder(expressions, expressions.image.function(name), Role.INPUT)
        bound = binder.bind(values, named, returns)
        if key is not None and None not in key and binder.is_flat and len(binder.repackers) == len(values):
            if len(self._known) == _MOST_KNOWN_CALLS:
                self._known.clear()
            self._known[key] = bound, binder.repackers
        return bound, bound.row


class Binder(Packer):
    """Binds one call.

    Plain values get `role`: they are the row of a single call, and the constants of a model. `align` is the alignment
    in bytes that the test promises for every buffer.
    """

    def __init__(self, expressions: Expressions, function: Function, role: Role, align: int | None = None) -> None:
        super().__init__(expressions)
        self._function = function
        self._role = role
        self._abi = expressions.image.abi
        self._align = (align or 1) if expressions.image.traits.needs_alignment else FULL_ALIGNMENT
        self._layout = Layout(function, self._abi, VOID, None)
        self._pieces = self._layout.pieces
        self.repackers: list[_Repacker] = []  # in order, but only for the arguments that can have one
        self.is_flat = True  # no argument holds a buffer, an Input or an Output

    def bind(self, values: Sequence[object], named: Mapping[str, object], returns: Any) -> Bound:
        """Return the call with these arguments. `returns` is the return type that the user states, or None."""
        passed = [value for value in values if not has_own_place(value)]
        parameters, returned = types_of_call(self._function, self.expressions.image.traits, passed, named, returns)
        positions = itertools.count()
        for value in values:
            if has_own_place(value):
                self._bind_at_variable(value)
            else:
                position = next(positions)
                self._bind_parameter(position, *parameters[position], value)
        for name, value in named.items():
            position = [parameter for parameter, _ in parameters].index(name)
            self._bind_parameter(position, *parameters[position], value)
        self._refuse_overlaps()
        self._layout.returns = returned
        self._layout.returned_slot = None if returned.kind is TypeKind.VOID else slot_of(returned, self._abi)
        return self._layout.bound()

    def attach(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        self.is_flat = False
        parent = next(index for index, piece in enumerate(self._pieces) if piece.data is data)
        name = what.removeprefix(f"{self._function.name}: ")
        form = Form(name, self._role, 0, within=Within(parent, offset))
        if isinstance(value, Pointer):
            piece = self._piece_behind(value) or self._add_kept(Form(name, self._role, 0, by_pointer=True), value)
            piece.link(InnerPointer(parent, offset, value.offset))
        elif ctype.kind is TypeKind.POINTER:
            self._bind_buffer(form, ctype, value, what)
        else:
            self._bind_field(self._pieces[parent], form, ctype, value, what)

    def _bind_parameter(self, position: int, name: str, ctype: CType, value: Any) -> None:
        what = f"{self._function.name}: {name}"
        form = Form(name, self._role, 0, position)
        if ctype.kind is TypeKind.POINTER:
            if isinstance(value, Input) and not value.shape and not ctype.is_reference:
                raise HarnessError(
                    f"{what} is a pointer, but its Input has no shape; give one, such as Input(np.{value.dtype}, 1)"
                )
            if isinstance(value, BUFFER_TYPES) or (ctype.is_reference and not isinstance(value, str)):
                self._bind_buffer(form, ctype, value, what)
                return
        if ctype.dtype is not None:
            self._bind_number(form, slot_of(ctype, self._abi), ctype, value, what)
        elif ctype.is_plain:
            self._bind_struct(form, slot_of(ctype, self._abi), ctype, value, what)
        else:
            raise HarnessError(f"{what} is {ctype.name}, which is not plain data; wrap the function to take a pointer")

    def _bind_number(self, form: Form, slot: Slot, ctype: CType, value: Any, what: str) -> None:
        """Bind a number or an address that is passed by value."""
        assert ctype.dtype is not None
        widened = ctype.dtype if ctype.size == slot.size else np.dtype(f"i{slot.size}")
        form = form._replace(nbytes=slot.size, slot=slot)
        if isinstance(value, Input) and not value.shape and not isinstance(value, InOut):
            _check_by_value(value, ctype.dtype, what)
            self._add_column(form, value, what, number(widened))
        elif isinstance(value, DESCRIPTIONS):
            raise HarnessError(f"{what} is passed by value, but got a buffer; pass a number, or an Input with no shape")
        else:
            self._layout.add(Piece(form, self.number(ctype, value, what).astype(widened).tobytes()))
            signature = self._function.signature
            if signature and signature.parameters:  # otherwise the type depends on the value
                self.repackers.append(partial(_repack_number, *limits(ctype.dtype), struct.Struct(widened.char)))

    def _bind_struct(self, form: Form, slot: Slot, ctype: CType, value: Any, what: str) -> None:
        """Bind a struct that is passed by value."""
        data = bytearray(round_up(slot.size, ABIS[self._abi].word.itemsize))
        form = form._replace(nbytes=len(data), slot=slot)
        if slot.by_reference:  # the callee may change its copy, so each row has one
            form = form._replace(role=Role.INPUT, by_pointer=True)
        self._layout.add(Piece(form, data))
        self.pack(ctype, value, what, data)

    def _bind_field(self, holder: Piece, form: Form, ctype: CType, spec: Any, what: str) -> None:
        """Bind an Input or an Output that stands for a number or an array inside a struct."""
        item, shape = innermost(ctype)
        if isinstance(spec, Scratch) or spec.at is not None or item.dtype is None:
            raise HarnessError(f"{what} is {ctype.name}, and cannot be {spec!r}; describe its numbers one by one")
        if spec.dtype != item.dtype or spec.nbytes != ctype.size:
            raise HarnessError(f"{what} holds {item.dtype} of shape {shape}, but got {spec!r}")
        if holder.form.slot is None:  # the struct has a buffer
            self._add_column(form, spec, what)
        elif isinstance(spec, Input) and not isinstance(spec, InOut):
            self._check_role(spec, what)
            holder.form = holder.form._replace(role=Role.INPUT)  # registers are filled from the row, struct and all
            holder.inputs += (Column(form.name, spec, form.within.offset, item),)
            self._layout.input_order.append(form.name)
        else:
            raise HarnessError(f"{what} is passed by value, so the function cannot fill it")

    def _bind_buffer(self, form: Form, pointer: CType, value: Any, what: str) -> None:
        """Bind a value that gets a buffer of its own, behind a parameter or a field of the type `pointer`."""
        if isinstance(value, InOut) and pointer.target.const:
            raise HarnessError(f"{what} is {pointer.name}, so the function cannot change it; make it an Input")
        self._layout.has_structs |= pointer.target.kind is TypeKind.STRUCT or isinstance(value, Pointer)
        index = len(self._pieces)  # the buffer's piece comes before any that it needs
        self._add_buffer(form._replace(by_pointer=True, read_only=pointer.target.const), pointer, value, what)
        promised = max(self._align, getattr(value, "align", None) or 1)
        self._pieces[index].alignment = min(max(least_alignment(pointer, value), promised), FULL_ALIGNMENT)

    def _add_buffer(self, form: Form, pointer: CType, value: Any, what: str) -> None:
        target = pointer.target
        points_at_numbers = pointer.element is not None and not pointer.is_reference
        if isinstance(value, Pointer):
            if value.offset or self._piece_behind(value):
                raise HarnessError(f"{what} must point at the start of an instance's buffer that is passed only once")
            self._add_kept(form, value)
        elif isinstance(value, Scratch):
            self._fill(self._layout.add(Piece(form._replace(role=Role.SCRATCH, nbytes=value.nbytes))), value)
        elif isinstance(value, Output) and value.is_struct:
            if target.kind is not TypeKind.STRUCT:
                raise HarnessError(f"{what} is {pointer.name}, which points at no struct; give the Output a NumPy type")
            self._add_column(form, value, what, target.complete)
        elif isinstance(value, Input | Output):
            if value.at is not None:
                raise HarnessError(f"{what} cannot be an Input or Output with at=; pass that apart from the arguments")
            check_element(pointer, value.dtype, what)
            self._add_column(form, value, what)
            self.repackers.append(lambda _: b"")
        elif isinstance(value, np.ndarray | bytes | bytearray) or points_at_numbers:
            data = numbers_for(pointer, value, what).tobytes()
            self._layout.add(Piece(form._replace(nbytes=len(data)), data))
            is_ready = isinstance(value, np.ndarray) and value.dtype.isnative
            self.repackers.append(np.ndarray.tobytes if is_ready else partial(_repack_list, pointer, what, len(data)))
        elif innermost(target)[0].kind in (TypeKind.STRUCT, TypeKind.POINTER) or pointer.is_reference:
            self._add_objects(form, pointer, value, what)
        else:
            raise HarnessError(f"{what} does not say what it points at ({pointer.name}); pass a NumPy array or bytes")

    def _add_objects(self, form: Form, pointer: CType, value: Any, what: str) -> None:
        """Add a buffer with one value of the type that is pointed at, or with a list of them."""
        target = pointer.target.complete
        is_list = isinstance(value, list | tuple) and not pointer.is_reference
        items = value if is_list else [value]
        data = bytearray(target.size * len(items))
        piece = Piece(form, data, item_type=target, kept=value.kept if isinstance(value, Instance) else None)
        self._layout.add(piece)
        for index, item in enumerate(items):
            self.pack(target, item, f"{what}[{index}]" if is_list else what, data, index * target.size)
        piece.form = piece.form._replace(nbytes=len(data))  # a flexible array may have made it longer

    def _bind_at_variable(self, spec: Any) -> None:
        address = self.expressions.region(spec.at, spec.dtype, spec.shape, whole=True).address
        name = spec.at if isinstance(spec.at, str) else f"{spec.at:#010x}"
        form = Form(name, self._role, 0, within=Within(None, address), item_bytes=spec.dtype.itemsize)
        self._add_column(form, spec, name)

    def _add_column(self, form: Form, spec: Input | Output, what: str, stored: CType | None = None) -> None:
        """Add the piece of an Input or an Output. `stored` is its C type, if that is not the numbers of `spec`."""
        self._check_role(spec, what)
        column = Column(form.name, spec, 0, stored or number(spec.dtype))
        form = form._replace(nbytes=stored.size if stored else spec.nbytes)
        if isinstance(spec, Output):
            self._layout.output_order.append(form.name)
            self._fill(self._layout.add(Piece(form._replace(role=Role.OUTPUT), output=column)), spec)
            return
        self._layout.input_order.append(form.name)
        index = self._layout.add(Piece(form._replace(role=Role.INPUT), bytes(form.nbytes), (column,)))
        if isinstance(spec, InOut):
            self._layout.return_in_place(index)

    def _fill(self, index: int, spec: Output | Scratch) -> None:
        """Give a piece the first contents that the test states, or mark it as blank if the test states none."""
        piece = self._pieces[index]
        if spec.fill is None:
            piece.is_blank = not has_own_place(spec)  # a variable holds what the firmware has left in it
        elif spec.fill or not piece.form.by_pointer:  # targets zero a buffer themselves
            count = piece.form.nbytes // spec.dtype.itemsize
            self._layout.preset(index, np.full(count, spec.fill, spec.dtype).tobytes())

    def _piece_behind(self, pointer: Pointer) -> Piece | None:
        return next((piece for piece in self._pieces if piece.kept is pointer.kept), None)

    def _add_kept(self, form: Form, pointer: Pointer) -> Piece:
        """Add a copy of the kept buffer that a pointer from an earlier call points into."""
        kept = pointer.kept
        self._layout.has_structs = True
        if kept.instance is not None:
            raise HarnessError(f"{form.name} points into an instance; pass that by pointer, as an earlier argument")
        piece = Piece(form._replace(nbytes=len(kept.data), read_only=kept.read_only), kept.data, kept=kept)
        self._layout.add(piece)
        return piece

    def _refuse_overlaps(self) -> None:
        """Two Outputs in the same memory would each be compared with the reference, though only one can be there."""
        forms = [piece.form for piece in self._pieces if piece.output and not piece.form.by_pointer]
        at_variables = sorted(
            (form for form in forms if form.within.piece is None), key=lambda form: form.within.offset
        )
        for first, second in itertools.pairwise(at_variables):
            if second.within.offset < first.within.offset + first.nbytes:
                raise HarnessError(
                    f"the Outputs at {first.name} and at {second.name} overlap, so they cannot hold two results; "
                    "correct their at= or their shapes"
                )

    def _check_role(self, spec: Input | Output, what: str) -> None:
        if isinstance(spec, Input) and self._role is Role.INPUT:
            raise HarnessError(f"{what} is an Input, which belongs to model(); pass call() the values themselves")


def _kind_of(value: Any) -> object:
    """Return all that binding depends on in an argument, or None unless it is a number, a flat array or an Output."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.size
    if kind is list or kind is tuple or kind is bytes:
        return (kind, len(value)) if value and not isinstance(value[0], dict | list | tuple | np.ndarray) else None
    if kind is Output and value.at is None and not value.is_struct and not value.fill:
        return Output, value.dtype, value.shape
    return kind if kind in (int, float, bool) or issubclass(kind, np.integer | np.floating) else None


def _repack_number(low: Any, high: Any, packing: struct.Struct, value: Any) -> bytes:
    if not low <= value <= high:
        raise OverflowError
    return packing.pack(value)


def _repack_list(pointer: CType, what: str, nbytes: int, value: Any) -> bytes:
    data = numbers_for(pointer, value, what).tobytes()
    if len(data) != nbytes:
        raise OverflowError
    return data


def _check_by_value(spec: Input, dtype: np.dtype[Any], what: str) -> None:
    if "f" in (spec.dtype.kind, dtype.kind):
        fits = np.can_cast(spec.dtype, dtype)
    else:
        low, high = limits(dtype)
        fits = low <= spec.min_value and spec.max_value <= high
    if not fits:
        raise HarnessError(f"{what} cannot hold every value of {spec!r}; use np.{dtype}")
