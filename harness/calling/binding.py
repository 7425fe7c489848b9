"""Check Python arguments against a function's C signature, and take them apart into the pieces of a plan."""

import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from harness.calling.expressions import Expressions
from harness.calling.layout import Bound, Column, Layout, Piece
from harness.calling.packing import DESCRIPTIONS, Packer, innermost
from harness.calling.plan import ABIS, Form, InnerPointer, Role
from harness.calling.slots import Slot
from harness.calling.values import (
    Array,
    InOut,
    Input,
    Instance,
    Output,
    Pointer,
    Scratch,
    convert,
    has_own_place,
    limits,
    number_type,
)
from harness.errors import HarnessError
from harness.firmware.dwarf import WORD
from harness.firmware.image import Function
from harness.firmware.types import VOID, CType, TypeKind, number
from harness.firmware.units import own

_ARRAYS = (np.ndarray, list, tuple, bytes, bytearray)
_BUFFERS = (*_ARRAYS, dict, Pointer, *DESCRIPTIONS)
_MOST_KNOWN = 256
_ANY_POINTER = CType("void *", TypeKind.POINTER, 4, WORD.dtype)


class Calls:
    """Binds calls. Binding takes longer than a small function runs, so it is kept for arguments of the same types."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[Bound, list[Callable[[Any], bytes]]]] = {}

    def bind(
        self, expressions: Expressions, name: str, values: Sequence[Any], named: Mapping[str, object], returns: Any
    ) -> tuple[Bound, bytes]:
        """With the row of these values."""
        key = None if named or returns is not None or type(name) is not str else (name, *map(_likeness, values))
        if key in self._known:
            bound, packers = self._known[key]
            try:
                return bound, b"".join(map(operator.call, packers, values))
            except (OverflowError, struct.error):  # binding afresh says what is wrong
                pass
        binder = Binder(expressions, expressions.image.function(name), Role.INPUT)
        bound = binder.bind(values, named, returns)
        if key is not None and None not in key and binder.is_flat and len(binder.packers) == len(values):
            if len(self._known) == _MOST_KNOWN:
                self._known.clear()
            self._known[key] = bound, binder.packers
        return bound, bound.row


class Binder(Packer):
    """Binds one call. Arguments that are neither `Input` nor `Output` get `role`, and every buffer at least `align`."""

    def __init__(self, expressions: Expressions, function: Function, role: Role, align: int | None = None) -> None:
        super().__init__(expressions)
        self._function = function
        self._role = role
        self._abi = expressions.image.abi
        self._align = (align or 1) if expressions.image.traits.needs_alignment else 8
        self._layout = Layout(function, self._abi, VOID, None)
        self._pieces = self._layout.pieces
        self.packers: list[Callable[[Any], bytes]] = []  # for the arguments whose like could be packed again
        self.is_flat = True  # no argument holds another

    def bind(self, values: Sequence[object], named: Mapping[str, object], returns: Any) -> Bound:
        parameters, returned = self._signature(values, named, returns)
        positions = iter(range(len(parameters)))
        for value in values:
            if has_own_place(value):
                self._at_variable(value)
            else:
                position = next(positions)
                self._parameter(position, *parameters[position], value)
        for name, value in named.items():
            position = [parameter for parameter, _ in parameters].index(name)
            self._parameter(position, *parameters[position], value)
        self._refuse_overlaps()
        self._layout.returns = returned
        self._layout.returned_slot = None if returned.kind is TypeKind.VOID else slot_of(returned, self._abi)
        return self._layout.bound()

    def attach(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        self.is_flat = False
        parent = next(number for number, piece in enumerate(self._pieces) if piece.data is data)
        holder, name = self._pieces[parent], what.rpartition(": ")[2]
        if isinstance(value, Pointer):
            piece = self._holding(value) or self._add_kept(Form(name, self._role, 0, by_pointer=True), value)
            piece.form = piece.form._replace(links=(*piece.form.links, InnerPointer(parent, offset, value.offset)))
            return
        if ctype.kind is TypeKind.POINTER:
            self._buffer(Form(name, self._role, 0, within=(parent, offset)), ctype, value, what)
            return
        item, shape = innermost(ctype)
        if isinstance(value, Scratch) or value.at is not None or item.dtype is None:
            raise HarnessError(f"{what} is {ctype.name}, and cannot be {value!r}; describe its numbers one by one")
        if value.dtype != item.dtype or value.nbytes != ctype.size:
            raise HarnessError(f"{what} holds {item.dtype} of shape {shape}, but got {value!r}")
        if holder.form.slot is None:
            self._port(Form(name, self._role, 0, within=(parent, offset)), value, what)
        elif isinstance(value, Input) and not isinstance(value, InOut):
            self._check_role(value, what)
            holder.form = holder.form._replace(role=Role.INPUT)  # registers are filled from the row, struct and all
            holder.inputs += (Column(name, value, offset, item),)
            self._layout.input_order.append(name)
        else:
            raise HarnessError(f"{what} is passed by value, so the function cannot fill it")

    def _signature(
        self, values: Sequence[object], named: Mapping[str, object], returns: Any
    ) -> tuple[Sequence[tuple[str, CType]], CType]:
        """The parameters and the return type: from DWARF, or where it has none, as the caller states them."""
        signature, name = self._function.signature, self._function.name
        values = [value for value in values if not has_own_place(value)]
        stated = None if returns is None else VOID if returns == "void" else number(number_type(returns))
        if signature and signature.obstacle:
            raise HarnessError(f"{name} {signature.obstacle}")
        if signature is None or signature.parameters is None:
            if self._abi == "avr":
                raise HarnessError(f"there is no debug information for {name}; write it in C and build with -gdwarf-4")
            if named or not (returned := stated or (signature and signature.returns)):
                raise HarnessError(
                    f"there is no debug information for {name}; build it with -g and do not strip it, or state its "
                    'types: NumPy values as arguments in order, and returns=np.int32, returns="void" or the like'
                )
            return [(f"#{i + 1}", _stated(value, name)) for i, value in enumerate(values)], returned

        parameters, declared = signature.parameters, signature.returns
        if len(values) != len(parameters) or named:
            rest = [parameter for parameter, _ in parameters[len(values) :]]
            if len(values) > len(parameters) or set(named) != set(rest):
                wrong = [f"{key!r} is unknown or given twice" for key in named if key not in rest]
                wrong += [f"{key!r} is missing" for key in rest if key not in named]
                hint = "; name the object first, such as '&model'" if parameters and parameters[0][0] == "this" else ""
                raise HarnessError(
                    f"{signature.spell(name)} takes {len(parameters)} argument(s), got {len(values) + len(named)}"
                    f"{': ' * bool(wrong)}{', '.join(wrong)}{hint}"
                )
        if declared.dtype is None and declared.kind is not TypeKind.VOID and not declared.is_plain:
            raise HarnessError(f"{name} returns {declared.name}, which is not plain data; wrap it to fill an Output")
        if stated and str(stated.dtype) != str(declared.dtype):
            raise HarnessError(f"{name} returns {declared.name}, not {stated.name}; leave out returns=")
        return parameters, VOID if declared.kind is TypeKind.VOID else declared

    def _parameter(self, position: int, name: str, ctype: CType, value: Any) -> None:
        what = f"{self._function.name}: {name}"
        if ctype.kind is TypeKind.POINTER:
            if isinstance(value, Input) and not value.shape and not ctype.is_reference:
                raise HarnessError(
                    f"{what} is a pointer, but its Input has no shape; give one, such as Input(np.{value.dtype}, 1)"
                )
            if isinstance(value, _BUFFERS) or (ctype.is_reference and not isinstance(value, str)):
                self._buffer(Form(name, self._role, 0, position), ctype, value, what)
                return
        slot = slot_of(ctype, self._abi) if ctype.dtype is not None or ctype.is_plain else None
        if slot is None:
            raise HarnessError(f"{what} is {ctype.name}, which is not plain data; wrap the function to take a pointer")
        if ctype.dtype is None:
            data = bytearray(slot.size + -slot.size % ABIS[self._abi].word.itemsize)
            role = (
                Role.INPUT if slot.by_reference else self._role
            )  # the callee may change its copy, so each row has one
            self._add(Form(name, role, len(data), position, slot, slot.by_reference), data)
            self.pack(ctype, value, what, data)
            return
        widened = ctype.dtype if ctype.size == slot.size else np.dtype(f"i{slot.size}")
        form = Form(name, self._role, slot.size, position, slot)
        if isinstance(value, Input) and not value.shape and not isinstance(value, InOut):
            _check_by_value(value, ctype.dtype, what)
            self._port(form, value, what, number(widened))
        elif isinstance(value, DESCRIPTIONS):
            raise HarnessError(f"{what} is passed by value, but got a buffer; pass a number, or an Input with no shape")
        else:
            self._add(form, self.number(ctype, value, what).astype(widened).tobytes())
            if self._function.signature and self._function.signature.parameters:
                packing = struct.Struct(widened.char)
                self.packers.append(partial(_pack_number, *limits(ctype.dtype), packing))

    def _buffer(self, form: Form, ctype: CType, value: Any, what: str) -> None:
        number = len(self._pieces)
        self._layout.has_structs |= ctype.target.kind is TypeKind.STRUCT or isinstance(value, Pointer)
        self._add_buffer(form._replace(by_pointer=True, read_only=ctype.target.const), ctype, value, what)
        promised = max(self._align, getattr(value, "align", None) or 1)
        self._pieces[number].alignment = min(max(_least_alignment(ctype, value), promised), 8)

    def _add_buffer(self, form: Form, ctype: CType, value: Any, what: str) -> None:
        target = ctype.target
        if isinstance(value, InOut) and target.const:
            raise HarnessError(f"{what} is {ctype.name}, so the function cannot change it; make it an Input")
        if isinstance(value, Pointer):
            if value.offset or self._holding(value):
                raise HarnessError(f"{what} must point at the start of an instance's buffer that is passed only once")
            self._add_kept(form, value)
        elif isinstance(value, Scratch):
            self._fill(self._add(form._replace(role=Role.SCRATCH, nbytes=value.nbytes), b""), value)
        elif isinstance(value, Output) and value.is_struct:
            if target.kind is not TypeKind.STRUCT:
                raise HarnessError(f"{what} is {ctype.name}, which points at no struct; give the Output a NumPy type")
            self._port(form, value, what, target.complete)
        elif isinstance(value, Input | Output):
            if value.at is not None:
                raise HarnessError(f"{what} cannot be an Input or Output with at=; pass that apart from the arguments")
            _check_element(value.dtype, ctype, what)
            self._port(form, value, what)
            self.packers.append(lambda _: b"")
        elif isinstance(value, np.ndarray | bytes | bytearray) or (
            ctype.element is not None and not ctype.is_reference
        ):
            data = _numbers(value, ctype, what).tobytes()
            self._add(form._replace(nbytes=len(data)), data)
            as_it_is = isinstance(value, np.ndarray) and value.dtype.isnative
            self.packers.append(np.ndarray.tobytes if as_it_is else partial(_pack_numbers, ctype, what, len(data)))
        elif innermost(target)[0].kind in (TypeKind.STRUCT, TypeKind.POINTER) or ctype.is_reference:
            target, many = target.complete, isinstance(value, list | tuple) and not ctype.is_reference
            packed = bytearray(target.size * (len(value) if many else 1))
            piece = self._pieces[self._add(form, packed)]
            piece.kept = value.kept if isinstance(value, Instance) else None
            for index, each in enumerate(value if many else [value]):
                self.pack(target, each, f"{what}[{index}]" if many else what, packed, index * target.size)
            piece.form = piece.form._replace(nbytes=len(packed))
        else:
            raise HarnessError(f"{what} does not say what it points at ({ctype.name}); pass a NumPy array or bytes")

    def _at_variable(self, spec: Any) -> None:
        at = spec.at
        address = self.expressions.region(at, spec.dtype, spec.shape, whole=True).address
        name = at if isinstance(at, str) else f"{at:#010x}"
        self._port(Form(name, self._role, 0, within=(None, address), item_bytes=spec.dtype.itemsize), spec, name)

    def _port(self, form: Form, spec: Input | Output, what: str, stored: CType | None = None) -> None:
        self._check_role(spec, what)
        port = Column(form.name, spec, 0, stored or number(spec.dtype))
        form = form._replace(nbytes=stored.size if stored else spec.nbytes)
        if isinstance(spec, Output):
            self._layout.output_order.append(form.name)
            self._fill(self._layout.add(Piece(form._replace(role=Role.OUTPUT), output=port)), spec)
            return
        self._layout.input_order.append(form.name)
        piece = self._layout.add(Piece(form._replace(role=Role.INPUT), bytes(form.nbytes), (port,)))
        if isinstance(spec, InOut):
            self._layout.return_in_place(piece)

    def _fill(self, number: int, spec: Output | Scratch) -> None:
        """Targets zero a buffer themselves. A variable holds what the firmware left in it, and so is never blank."""
        piece = self._pieces[number]
        if spec.fill is None:
            piece.is_blank = not has_own_place(spec)
        elif spec.fill or not piece.form.by_pointer:
            count = piece.form.nbytes // spec.dtype.itemsize
            self._layout.preset(number, np.full(count, spec.fill, spec.dtype).tobytes())

    def _holding(self, pointer: Pointer) -> Piece | None:
        return next((piece for piece in self._pieces if piece.kept is pointer.kept), None)

    def _add_kept(self, form: Form, pointer: Pointer) -> Piece:
        kept = pointer.kept
        self._layout.has_structs = True
        if kept.instance is not None:
            raise HarnessError(f"{form.name} points into an instance; pass that by pointer, as an earlier argument")
        form = form._replace(nbytes=len(kept.data), read_only=kept.read_only)
        return self._pieces[self._layout.add(Piece(form, kept.data, kept=kept))]

    def _refuse_overlaps(self) -> None:
        """Each would be compared with its own part of the reference, though only one can hold what was computed."""
        forms = [p.form for p in self._pieces if p.output and not p.form.by_pointer and p.form.within[0] is None]
        for first, second in itertools.pairwise(sorted(forms, key=lambda form: form.within[1])):
            if second.within[1] < first.within[1] + first.nbytes:
                raise HarnessError(
                    f"the Outputs at {first.name} and at {second.name} overlap, so they cannot hold two results; "
                    "correct their at= or their shapes"
                )

    def _check_role(self, spec: Input | Output, what: str) -> None:
        if isinstance(spec, Input) and self._role is Role.INPUT:
            raise HarnessError(f"{what} is an Input, which belongs to model(); pass call() the values themselves")

    def _add(self, form: Form, data: bytes | bytearray) -> int:
        return self._layout.add(Piece(form, data))


def _least_alignment(pointer: CType, value: Any) -> int:
    """Behind `void *`, only an Input or an Output says what the bytes are. Others get what malloc would give."""
    item = innermost(pointer.target)[0]
    if isinstance(value, Instance | Pointer) or (item.kind is TypeKind.STRUCT and own(item.entry, "DW_AT_declaration")):
        return 8
    if item.kind is TypeKind.STRUCT:
        return max(item.alignment, own(item.entry, "DW_AT_alignment") or 1)
    if isinstance(value, Input | Output) or (isinstance(value, np.ndarray) and item.dtype is not None):
        return max(int(value.dtype.itemsize), item.size)
    return 8 if item.dtype is None else item.size


@lru_cache(maxsize=1024)
def slot_of(ctype: CType, abi: str) -> Slot:
    """The caller extends a narrow integer to a word."""
    if ctype.kind is TypeKind.STRUCT:
        if not ctype.fields:
            raise HarnessError(f"{ctype.name} is empty, and compilers differ on how to pass it; wrap the function")
        size = ctype.complete.size
        return Slot(size, ctype.alignment, ctype.float_bytes, True, by_reference=size > ABIS[abi].most_by_value)
    if ctype.float_bytes == 2:
        raise HarnessError("half-precision floats can be passed only in arrays; wrap the function to take a float")
    size = max(ctype.size, ABIS[abi].word.itemsize)
    return Slot(size, size, ctype.float_bytes)


def _likeness(value: Any) -> object:
    """What binding depends on, for the plainest arguments; else None."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.size
    if kind is list or kind is tuple or kind is bytes:
        return (kind, len(value)) if value and not isinstance(value[0], dict | list | tuple | np.ndarray) else None
    if kind is Output and value.at is None and not value.is_struct and not value.fill:
        return Output, value.dtype, value.shape
    return kind if kind is int or kind is float or issubclass(kind, np.integer | np.floating) else None


def _pack_number(low: Any, high: Any, form: struct.Struct, value: Any) -> bytes:
    if not low <= value <= high:
        raise OverflowError
    return form.pack(value)


def _pack_numbers(ctype: CType, what: str, nbytes: int, value: Any) -> bytes:
    if len(data := _numbers(value, ctype, what).tobytes()) != nbytes:
        raise OverflowError
    return data


def _stated(value: object, function: str) -> CType:
    if isinstance(value, np.generic) or (isinstance(value, Input) and not value.shape):
        return number(number_type(value.dtype))
    if value is None or isinstance(value, (*_BUFFERS, str)):
        return _ANY_POINTER
    if isinstance(value, int):
        return WORD if value >= 0 else number(np.dtype(np.int32), WORD.name)
    raise HarnessError(f"the types of {function} are unknown; pass {value!r} as a NumPy value, such as np.float32(...)")


def _numbers(value: Any, ctype: CType, what: str) -> Array:
    if isinstance(value, bytes | bytearray):
        # A string is ended, and padded since newlib's strlen reads eight bytes at a time.
        is_text = ctype.target.const and ctype.target.bare_name == "char"
        array = np.frombuffer(value + bytes(8 - len(value) % 8) if is_text else value, np.uint8)
        if ctype.element is not None and ctype.element.itemsize > 1:
            _check_element(array.dtype, ctype, what)
        return array
    if isinstance(value, np.ndarray):
        dtype = number_type(value.dtype)
        _check_element(dtype, ctype, what)
        return value.astype(dtype, copy=False)
    assert ctype.element is not None
    return convert(value, ctype.element, what)


def _check_element(dtype: np.dtype[Any], ctype: CType, what: str) -> None:
    if ctype.element is not None and ctype.element != dtype:
        raise HarnessError(f"{what} points at {ctype.element}, but got {dtype}; use np.{ctype.element}")


def _check_by_value(spec: Input, dtype: np.dtype[Any], what: str) -> None:
    low, high = limits(dtype)
    floats = "f" in (spec.dtype.kind, dtype.kind)
    fits = np.can_cast(spec.dtype, dtype) if floats else low <= spec.min_value and spec.max_value <= high
    if not fits:
        raise HarnessError(f"{what} cannot hold every value of {spec!r}; use np.{dtype}")
