"""Read and write the firmware's variables by C expression."""

from typing import Any

import numpy as np

from harness.calling.expressions import Expressions, Place
from harness.calling.packing import Packer, unpack, unpack_bits
from harness.calling.values import Input, Shape, convert, number_type
from harness.errors import HarnessError
from harness.firmware.types import Kind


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
    if place is None or not _size(place) or place.type.kind is Kind.OTHER:
        raise HarnessError(f"the type or size of {at!r} is unknown; pass a shape and a NumPy type too")
    raw = np.frombuffer(expressions.read(place.address, _size(place)), np.uint8)
    return unpack_bits(place.field, raw) if place.field else unpack(place.type.complete, raw)


def to_write(expressions: Expressions, at: str | int, value: Any) -> tuple[int, bytes]:
    """The address and the bytes. Given numbers for a pointer, they go where it points."""
    by_address = not isinstance(at, str) or at.lstrip().startswith("&")
    kind = Kind.OTHER if by_address else expressions.place(str(at)).type.kind
    if kind is Kind.OTHER or (kind is Kind.POINTER and isinstance(value, np.ndarray | list | tuple | bytes)):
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


def _size(place: Place) -> int:
    return (place.field.first_bit % 8 + place.field.bits + 7) // 8 if place.field else place.type.complete.size
