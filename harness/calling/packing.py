"""Python values to the bytes of a C type, and back. Structs are dicts."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.calling.expressions import Expressions, field_named
from harness.calling.values import Array, Input, Output, Pointer, Scratch, convert, limits, scalar
from harness.errors import HarnessError
from harness.firmware.types import CType, Field, TypeKind

DESCRIPTIONS = (Input, Output, Scratch)


class Packer:
    """Packs plain data. What needs a buffer, or changes from row to row, goes to `attach`."""

    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions

    def attach(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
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
        """A number or an address, as a NumPy value of the C type."""
        if ctype.dtype is None:
            raise HarnessError(f"{what} has a type that cannot be made from Python ({ctype.name})")
        if ctype.kind is TypeKind.POINTER:
            value = 0 if value is None else self._address(ctype, value, what) if isinstance(value, str) else value
        elif isinstance(value, str) and ctype.enumerators:
            if value not in ctype.enumerators:
                raise HarnessError(f"{what} is one of {', '.join(ctype.enumerators)}, got {value!r}")
            return np.array(ctype.enumerators[value] % 2**64, np.uint64).astype(ctype.dtype)
        return ctype.dtype.type(scalar(value, ctype.dtype, what))

    def pack_bits(self, field: Field, value: Any, what: str, data: bytearray, offset: int) -> None:
        """`offset` is that of the byte in which the bit-field starts."""
        number, shift = int(self.number(field.type, value, what)), field.first_bit % 8
        low = -(1 << field.bits - 1) if _is_signed(field) else 0
        if not low <= number < low + (1 << field.bits):
            raise HarnessError(f"{what} has {field.bits} bits, so {low}..{low + (1 << field.bits) - 1}; got {number}")
        size, mask = (shift + field.bits + 7) // 8, (1 << field.bits) - 1 << shift
        merged = int.from_bytes(data[offset : offset + size], "little") & ~mask | number << shift & mask
        data[offset : offset + size] = merged.to_bytes(size, "little")

    def _address(self, ctype: CType, text: str, what: str) -> int:
        wanted = ctype.target
        if wanted.bare_name == "char" and not text.startswith("&"):
            raise HarnessError(f"{what} takes text as bytes, such as {text.encode()!r}, or a variable after an &")
        address, found = self.expressions.pointer(text)
        if wanted.kind is found.kind is TypeKind.STRUCT:
            for candidate, offset in [(found, 0), *found.bases]:
                if candidate.bare_name == wanted.bare_name and (wanted.bare_name or candidate.size == wanted.size):
                    return address and address + offset
        elif wanted.element is None or found.element is None or wanted.element == found.element:
            if {wanted.kind, found.kind} not in (
                {TypeKind.STRUCT, TypeKind.NUMBER},
                {TypeKind.STRUCT, TypeKind.POINTER},
            ):
                return address
            if wanted.kind is TypeKind.NUMBER and wanted.size == 1:  # bytes may be any object's
                return address
        raise HarnessError(f"{what} points at {wanted.name}, but {text} gives the address of {found.name}")

    def _pack_struct(self, ctype: CType, value: Any, what: str, data: bytearray, offset: int) -> None:
        if not isinstance(value, Mapping):
            raise HarnessError(f"{what} takes a dict with {', '.join(ctype.fields)}; got {value!r:.60}")
        given = [field_named(ctype, name, what) for name in value]
        for field in ctype.fields.values():
            sharing = [g.name for g in given if g.first_bit < field.end_bit and field.first_bit < g.end_bit]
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
            packed = bytes(value).ljust(ctype.size if item.bare_name == "char" else 0, b"\0")
            seen, fits = f"{len(packed):,} bytes", len(packed) == ctype.size
        elif item.kind is TypeKind.NUMBER and item.dtype is not None and not item.enumerators:
            array = convert(value, item.dtype, what)
            packed, seen = array.tobytes(), f"shape {array.shape}"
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


def innermost(ctype: CType) -> tuple[CType, tuple[int, ...]]:
    """What an array of any dimensions holds, and its shape."""
    shape: tuple[int, ...] = ()
    while ctype.kind is TypeKind.ARRAY:
        ctype, shape = ctype.target, (*shape, ctype.count or 0)
    return ctype, shape


def unpack(ctype: CType, raw: Array) -> Any:
    """The values in `raw`, whose last axis is bytes. With no other axis, numbers are Python's own."""
    item, shape = innermost(ctype)
    if item.dtype is not None:
        array = raw[..., : ctype.size].copy().view(item.dtype).reshape(raw.shape[:-1] + shape)
        return array if array.ndim else array.item()
    if ctype.kind is TypeKind.ARRAY:
        return [unpack(ctype.target, raw[..., index * ctype.target.size :]) for index in range(shape[0])]
    if ctype.kind is not TypeKind.STRUCT:
        return raw[..., : ctype.size].copy()
    return {
        name: unpack_bits(field, raw[..., field.offset :])
        if field.bits
        else unpack(field.type, raw[..., field.offset :])
        for name, field in ctype.fields.items()
    }


def unpack_bits(field: Field, raw: Array) -> Any:
    shift = field.first_bit % 8
    bits = np.unpackbits(raw[..., :9], axis=-1, bitorder="little")[..., shift : shift + field.bits]
    fill = np.repeat(bits[..., -1:] * _is_signed(field), 64 - field.bits, axis=-1)
    wide = np.packbits(np.concatenate([bits, fill], axis=-1), axis=-1, bitorder="little")
    array = wide.view(np.int64)[..., 0].astype(field.type.dtype)
    return array if array.ndim else array.item()


def leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """The arrays in what `unpack` gives, each with its path."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}", inner)
    else:
        yield name, value


def unsteady_leaves(name: str, ctype: CType, unsteady: bool = False) -> Iterator[str]:
    """The paths, as `leaves` gives them, of what sound firmware may return differently from one call to the next.

    Those are addresses, and the members of a union that are larger than another, which may be the one that was set.
    """
    item = innermost(ctype)[0]
    if item.kind is not TypeKind.STRUCT:
        yield from [name] * (unsteady or item.kind is TypeKind.POINTER)
    elif ctype.kind is TypeKind.ARRAY:
        for index in range(ctype.count or 0):
            yield from unsteady_leaves(f"{name}[{index}]", ctype.target, unsteady)
    else:
        fields = ctype.fields.values()
        for field in fields:
            covers = any(field.first_bit <= other.first_bit < other.end_bit < field.end_bit for other in fields)
            yield from unsteady_leaves(f"{name}.{field.name}", field.type, unsteady or covers)


def _is_signed(field: Field) -> bool:
    return field.type.dtype is not None and limits(field.type.dtype)[0] < 0
