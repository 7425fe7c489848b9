"""Read and write the firmware's variables by C expression."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.calling.expressions import Expressions, Lvalue
from harness.calling.layout import Layout
from harness.calling.packing import Packer, unpack, unpack_bits
from harness.calling.plan import Role
from harness.calling.values import Input, Shape, convert, number_type
from harness.errors import HarnessError
from harness.firmware.symbols import Symbol
from harness.firmware.types import TypeKind


def read(expressions: Expressions, at: str | int, shape: Shape | None, dtype: Any) -> Any:
    if shape is not None or dtype is not None:
        sizes = Input(np.uint8, () if shape is None else shape).shape
        stated = None if dtype is None else number_type(dtype)
        address, ctype, _ = expressions.region(at, stated, sizes, whole=False)
        spec = Input(number_type(ctype.element) if stated is None else stated, sizes)
        array = np.frombuffer(expressions.read(address, spec.nbytes), spec.dtype).reshape(sizes).copy()
        return array if sizes else array.item()
    if isinstance(at, str) and at.lstrip().startswith("&"):
        return expressions.pointer(at)[0]
    place = expressions.place(at) if isinstance(at, str) else None
    if place is None or not _size(place) or place.type.kind is TypeKind.OTHER:
        raise HarnessError(f"the type or size of {at!r} is unknown; pass a shape and a NumPy type too")
    raw = np.frombuffer(expressions.read(place.address, _size(place)), np.uint8)
    return unpack_bits(place.field, raw) if place.field else unpack(place.type.complete, raw)


def to_write(expressions: Expressions, at: str | int, value: Any) -> tuple[int, bytes]:
    """The address and the bytes. Given numbers for a pointer, they go where it points."""
    by_address = not isinstance(at, str) or at.lstrip().startswith("&")
    kind = TypeKind.OTHER if by_address else expressions.place(str(at)).type.kind
    if kind is TypeKind.OTHER or (kind is TypeKind.POINTER and isinstance(value, np.ndarray | list | tuple | bytes)):
        element = expressions.pointer(at)[1].element if isinstance(at, str) else None
        if isinstance(value, bytes):
            value = np.frombuffer(value, np.int8 if element == np.int8 else np.uint8)
        if element is None and not isinstance(value, np.ndarray | np.generic):
            raise HarnessError(f"{at} does not say which numbers it holds; pass a NumPy value, such as np.int32(1)")
        array = convert(value, number_type(value.dtype) if element is None else element, str(at))
        return expressions.region(at, array.dtype, array.shape, whole=False).address, array.tobytes()
    place = expressions.place(str(at))
    if place.field:
        data = bytearray(expressions.read(place.address, _size(place)))
        Packer(expressions).pack_bits(place.field, value, str(at), data, 0)
    else:
        data = bytearray(_size(place))
        Packer(expressions).pack(place.type.complete, value, str(at), data)
    return place.address, bytes(data)


def state_of(expressions: Expressions, names: Any, layout: Layout) -> tuple[list[Symbol] | None, frozenset[int]]:
    """What `state=` names: regions of RAM, and the numbers of constant buffers, which go by their parameters' names.

    A region has a name, a size, and the address that a pointer would hold.
    """
    if names is None:
        return None, frozenset()
    regions: list[Symbol] = []
    buffers: set[int] = set()
    for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
        named = {
            number
            for number, piece in enumerate(layout.pieces)
            if piece.form.by_pointer and piece.form.role is Role.CONSTANT
            if piece.form.name == name or piece.form.name.startswith((f"{name}.", f"{name}["))
        }
        buffers |= named
        with contextlib.suppress(*[HarnessError] * bool(named)):  # a variable may have the same name
            regions += _regions(expressions, name)
    return regions, frozenset(buffers)


def _regions(expressions: Expressions, name: object) -> list[Symbol]:
    if isinstance(name, Symbol):  # for memory that has no name with a size, such as a tensor in an arena
        return [name]
    if not isinstance(name, str):
        raise HarnessError(f"state= takes names of variables, such as ['line', 'filter.history']; got {name!r:.60}")
    image = expressions.image
    with contextlib.suppress(HarnessError):  # a plain name covers every static so called, and the parts of a split one
        return [replace(found, address=found.address % (1 << 8 * image.word_bytes)) for found in image.variables(name)]
    place = expressions.place(name.strip().removeprefix("&"))
    if not _size(place):
        raise HarnessError(
            f"the size of {name!r} is unknown, so it cannot be restored; name the variable that holds it"
        )
    if not image.traits.ram_offset and any(s.address <= place.address < s.end for s in image.sections if not s.in_ram):
        raise HarnessError(f"{name!r} is not in RAM, so no prediction changes it; leave it out of state=")
    return [Symbol(name, place.address, _size(place), is_code=False, is_variable=True)]


def _size(place: Lvalue) -> int:
    return (place.field.first_bit % 8 + place.field.bits + 7) // 8 if place.field else place.type.complete.size
