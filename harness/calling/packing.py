"""Turn Python values into the bytes of a C type, and back. A struct is a dict."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.calling.expressions import Expressions, field_named
from harness.calling.kept import Pointer
from harness.calling.values import Array, Input, Output, Scratch, convert, integer_limits, scalar
from harness.errors import HarnessError
from harness.firmware.types import CType, Field, TypeKind

DESCRIPTIONS = (Input, Output, Scratch)  # they describe data and hold none


class Packer:
    """Packs plain data. Throughout, `what` names the value for messages."""

    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions

    def attach(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        """Deal with a part of `data` that needs a buffer or changes from row to row. Only a call can have those."""
        raise HarnessError(
            f"{what} ({ctype.name}) takes no {type(value).__name__} here, as a buffer lasts for one call only; "
            "point it at a variable by naming that, such as '&buffer'"
        )

    def pack(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int = 0) -> None:
        """Put `value` into `data`, which grows to hold a flexible array at its end."""
        needs_buffer = isinstance(value, Pointer) or not isinstance(value, str | numbers.Number | np.generic | None)
        if isinstance(value, DESCRIPTIONS) or (ctype.kind is TypeKind.POINTER and needs_buffer):
            self.attach(ctype, value, what, data, offset)
        elif ctype.kind is TypeKind.STRUCT:
            self._pack_struct(ctype, value, what, data, offset)
        elif ctype.kind is TypeKind.ARRAY:
            self._pack_array(ctype, value, what, data, offset)
        else:
            packed = self.number(ctype, value, what).tobytes()
            data[offset : offset + len(packed)] = packed

    def number(self, ctype: CType, value: Any, what: str) -> Any:
        """Return a number, an enumerator's name or an address as a NumPy value of the C type."""
        if ctype.dtype is None:
            raise HarnessError(f"{what} has a type that cannot be made from Python ({ctype.name})")
        if ctype.kind is TypeKind.POINTER and value is None:
            value = 0
        elif ctype.kind is TypeKind.POINTER and isinstance(value, str):
            value = self._address(ctype, value, what)
        elif isinstance(value, str) and ctype.enumerators:
            if value not in ctype.enumerators:
                raise HarnessError(f"{what} is one of {', '.join(ctype.enumerators)}, got {value!r}")
            value = ctype.enumerators[value]
        return ctype.dtype.type(scalar(value, ctype.dtype, what))

    def pack_bits(self, field: Field, value: Any, what: str, data: bytearray, offset: int) -> None:
        """Put `value` into a bit-field that starts in the byte `data[offset]`, and leave the bits around it."""
        number = int(self.number(field.type, value, what))
        low, high = integer_limits(field.bits, _is_signed(field))
        if not low <= number <= high:
            raise HarnessError(f"{what} has {field.bits} bits, so {low}..{high}; got {number}")
        shift = field.first_bit % 8
        mask = ((1 << field.bits) - 1) << shift
        old = int.from_bytes(data[offset : offset + field.nbytes], "little")
        new = (old & ~mask) | ((number << shift) & mask)
        data[offset : offset + field.nbytes] = new.to_bytes(field.nbytes, "little")

    def _address(self, pointer: CType, text: str, what: str) -> int:
        """Return the address that a C expression gives, if a pointer of this type may hold it."""
        wanted = pointer.target
        if wanted.bare_name == "char" and not text.startswith("&"):
            raise HarnessError(f"{what} takes text as bytes, such as {text.encode()!r}, or a variable after an &")
        address, found = self.expressions.pointer(text)
        offset = _offset_as(wanted, found)
        if offset is None:
            raise HarnessError(f"{what} points at {wanted.name}, but {text} gives the address of {found.name}")
        return address + offset if address else 0

    def _pack_struct(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        if not isinstance(value, Mapping):
            raise HarnessError(f"{what} takes a dict with {', '.join(ctype.fields)}; got {value!r:.60}")
        given = [field_named(ctype, name, what) for name in value]
        for field in ctype.fields.values():
            sharing = [other.name for other in given if other.overlaps(field)]
            if field.name in value and len(sharing) > 1:
                raise HarnessError(f"{what} has {' and '.join(sharing)} in one union; give only one of them")
            if not sharing and field.end_bit > field.first_bit:
                raise HarnessError(f"{what} lacks the field {field.name!r} ({field.type.name}); give every field")
        for field in given:
            if field.bits:
                self.pack_bits(field, value[field.name], f"{what}.{field.name}", data, offset + field.offset)
            else:
                self.pack(field.type, value[field.name], f"{what}.{field.name}", data, offset + field.offset)

    def _pack_array(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        item, shape = innermost(ctype)
        if isinstance(value, bytes | bytearray) and item.size == 1:
            packed = bytes(value).ljust(ctype.size, b"\0") if item.bare_name == "char" else bytes(value)
            seen = f"{len(packed):,} bytes"
            fits = len(packed) == ctype.size
        elif item.kind is TypeKind.NUMBER and item.dtype is not None and not item.enumerators:
            array = convert(value, item.dtype, what)
            packed = array.tobytes()
            seen = f"shape {array.shape}"
            fits = array.shape in (shape, (ctype.size // item.size,))
        elif isinstance(value, Sequence | np.ndarray) and ctype.count in (None, len(value)):
            data.extend(bytes(max(offset + len(value) * ctype.target.size - len(data), 0)))
            for index, each in enumerate(value):
                self.pack(ctype.target, each, f"{what}[{index}]", data, offset + index * ctype.target.size)
            return
        else:
            raise HarnessError(f"{what} takes a list of {ctype.count} items; got {value!r:.60}")
        if not fits and ctype.count is not None:
            raise HarnessError(f"{what} has the shape {shape}, but got {seen}")
        data[offset : offset + len(packed)] = packed


def _offset_as(wanted: CType, found: CType) -> int | None:
    """Return where an object of the type `found` holds one of the type `wanted`, or None if it cannot pass for one."""
    if wanted.kind is found.kind is TypeKind.STRUCT:
        for candidate, offset in [(found, 0), *found.bases]:
            if candidate.bare_name == wanted.bare_name and (wanted.bare_name or candidate.size == wanted.size):
                return offset
        return None
    if wanted.element is not None and found.element is not None and wanted.element != found.element:
        return None
    if wanted.kind is TypeKind.NUMBER and wanted.size == 1:  # bytes may be any object's
        return 0
    kinds = {wanted.kind, found.kind}
    mixes_struct_and_scalar = TypeKind.STRUCT in kinds and kinds & {TypeKind.NUMBER, TypeKind.POINTER}
    return None if mixes_struct_and_scalar else 0


def innermost(ctype: CType) -> tuple[CType, tuple[int, ...]]:
    """Return what an array of any dimensions holds, and its shape. Any other type gives itself and ()."""
    shape: tuple[int, ...] = ()
    while ctype.kind is TypeKind.ARRAY:
        shape += (ctype.count or 0,)
        ctype = ctype.target
    return ctype, shape


def unpack(ctype: CType, raw: Array) -> Any:
    """Return the values in `raw`, whose last axis is bytes. If it has no other axis, single numbers are Python's."""
    item, shape = innermost(ctype)
    if item.dtype is not None:
        array = raw[..., : ctype.size].copy().view(item.dtype).reshape(raw.shape[:-1] + shape)
        return array if array.ndim else array.item()
    if ctype.kind is TypeKind.ARRAY:
        return [unpack(ctype.target, raw[..., index * ctype.target.size :]) for index in range(shape[0])]
    if ctype.kind is not TypeKind.STRUCT:
        return raw[..., : ctype.size].copy()
    return {name: _unpack_field(field, raw[..., field.offset :]) for name, field in ctype.fields.items()}


def _unpack_field(field: Field, raw: Array) -> Any:
    return unpack_bits(field, raw) if field.bits else unpack(field.type, raw)


def unpack_bits(field: Field, raw: Array) -> Any:
    """Return the values of a bit-field that starts in the first byte of the last axis of `raw`."""
    shift = field.first_bit % 8
    bits = np.unpackbits(raw[..., : field.nbytes], axis=-1, bitorder="little")[..., shift : shift + field.bits]
    sign = bits[..., -1:] if _is_signed(field) else np.zeros_like(bits[..., -1:])
    extended = np.concatenate([bits, np.repeat(sign, 64 - field.bits, axis=-1)], axis=-1)
    array = np.packbits(extended, axis=-1, bitorder="little").view(np.int64)[..., 0].astype(field.type.dtype)
    return array if array.ndim else array.item()


def leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Yield the arrays in a value from `unpack`, each with its path, such as `name.points[2].x`."""
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from leaves(f"{name}.{field}", inner)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from leaves(f"{name}[{index}]", inner)
    else:
        yield name, value


def unsteady_leaves(name: str, ctype: CType, unsteady: bool = False) -> Iterator[str]:
    """Yield the paths, as `leaves` gives them, of what sound firmware may return differently from call to call.

    Those are addresses, and the members of a union that are larger than another, which may be the one that was set.
    """
    item, _ = innermost(ctype)
    if item.kind is not TypeKind.STRUCT:
        if unsteady or item.kind is TypeKind.POINTER:
            yield name
    elif ctype.kind is TypeKind.ARRAY:
        for index in range(ctype.count or 0):
            yield from unsteady_leaves(f"{name}[{index}]", ctype.target, unsteady)
    else:
        fields = ctype.fields.values()
        for field in fields:
            outgrows = any(field.first_bit <= other.first_bit < other.end_bit < field.end_bit for other in fields)
            yield from unsteady_leaves(f"{name}.{field.name}", field.type, unsteady or outgrows)


def _is_signed(field: Field) -> bool:
    return field.type.dtype is not None and field.type.dtype.kind == "i"
