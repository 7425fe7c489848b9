"""Read and write the firmware's variables by C expression, and resolve those that a model names as its state."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.calling.expressions import Expressions, Lvalue, takes_address
from harness.calling.layout import Layout
from harness.calling.packing import Packer, unpack, unpack_bits
from harness.calling.plan import Role
from harness.calling.values import Input, Shape, convert, number_type
from harness.errors import HarnessError
from harness.firmware.symbols import Symbol
from harness.firmware.types import TypeKind


def read(expressions: Expressions, at: str | int, shape: Shape | None, dtype: Any) -> Any:
    """Return the value of an expression by its declared type, or with a `shape` or `dtype`, the numbers there."""
    if shape is not None or dtype is not None:
        return _read_numbers(expressions, at, () if shape is None else shape, dtype)
    if isinstance(at, str) and takes_address(at):
        return expressions.pointer(at)[0]
    place = expressions.place(at) if isinstance(at, str) else None
    if place is None or not _size(place) or place.type.kind is TypeKind.OTHER:
        raise HarnessError(f"the type or size of {at!r} is unknown; pass a shape and a NumPy type too")
    raw = np.frombuffer(expressions.read(place.address, _size(place)), np.uint8)
    return unpack_bits(place.field, raw) if place.field else unpack(place.type.complete, raw)


def _read_numbers(expressions: Expressions, at: str | int, shape: Shape, dtype: Any) -> Any:
    sizes = Input(np.uint8, shape).shape  # an Input checks a shape, and the limit on its bytes
    stated = None if dtype is None else number_type(dtype)
    address, ctype, _ = expressions.region(at, stated, sizes, whole=False)
    spec = Input(number_type(ctype.element) if stated is None else stated, sizes)
    array = np.frombuffer(expressions.read(address, spec.nbytes), spec.dtype).reshape(sizes).copy()
    return array if sizes else array.item()


def to_write(expressions: Expressions, at: str | int, value: Any) -> tuple[int, bytes]:
    """Return the address and the bytes that store a value at an expression. An array for a pointer goes behind it."""
    if not isinstance(at, str) or takes_address(at):
        return _numbers_to_write(expressions, at, value)
    place = expressions.place(at)
    is_array = isinstance(value, np.ndarray | list | tuple | bytes)
    if place.type.kind is TypeKind.OTHER or (place.type.kind is TypeKind.POINTER and is_array):
        return _numbers_to_write(expressions, at, value)
    if place.field:
        data = bytearray(expressions.read(place.address, _size(place)))
        Packer(expressions).pack_bits(place.field, value, at, data, 0)
    else:
        data = bytearray(_size(place))
        Packer(expressions).pack(place.type.complete, value, at, data)
    return place.address, bytes(data)


def _numbers_to_write(expressions: Expressions, at: str | int, value: Any) -> tuple[int, bytes]:
    element = expressions.pointer(at)[1].element if isinstance(at, str) else None
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.int8 if element == np.int8 else np.uint8)
    if element is None and not isinstance(value, np.ndarray | np.generic):
        raise HarnessError(f"{at} does not say which numbers it holds; pass a NumPy value, such as np.int32(1)")
    array = convert(value, number_type(value.dtype) if element is None else element, str(at))
    return expressions.region(at, array.dtype, array.shape, whole=False).address, array.tobytes()


def state_of(expressions: Expressions, names: Any, layout: Layout) -> tuple[list[Symbol] | None, frozenset[int]]:
    """Return what `state=` names: regions of RAM, and the numbers of constant buffers, which go by their parameters.

    A region is a symbol with the address that a pointer would hold. The list is None if the test gave no `state=`.
    """
    if names is None:
        return None, frozenset()
    regions: list[Symbol] = []
    buffers: set[int] = set()
    for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
        named_buffers = {
            number
            for number, piece in enumerate(layout.pieces)
            if piece.form.by_pointer and piece.form.role is Role.CONSTANT
            if piece.form.name == name or piece.form.name.startswith((f"{name}.", f"{name}["))
        }
        buffers |= named_buffers
        try:
            regions += _regions(expressions, name)
        except HarnessError:
            if not named_buffers:  # otherwise no variable need have the same name
                raise
    return regions, frozenset(buffers)


def _regions(expressions: Expressions, name: object) -> list[Symbol]:
    if isinstance(name, Symbol):  # for memory that has no name with a size, such as a tensor in an arena
        return [name]
    if not isinstance(name, str):
        raise HarnessError(f"state= takes names of variables, such as ['line', 'filter.history']; got {name!r:.60}")
    image = expressions.image
    with contextlib.suppress(HarnessError):  # a plain name covers every static so called, and the parts of a split one
        return [replace(found, address=found.address - image.traits.ram_offset) for found in image.variables(name)]
    place = expressions.place(name.strip().removeprefix("&"))
    if not _size(place):
        raise HarnessError(
            f"the size of {name!r} is unknown, so it cannot be restored; name the variable that holds it"
        )
    address = place.address + image.traits.ram_offset
    if any(section.address <= address < section.end for section in image.sections if not section.in_ram):
        raise HarnessError(f"{name!r} is not in RAM, so no prediction changes it; leave it out of state=")
    return [Symbol(name, place.address, _size(place), is_code=False, is_variable=True)]


def _size(place: Lvalue) -> int:
    return place.field.nbytes if place.field else place.type.complete.size
