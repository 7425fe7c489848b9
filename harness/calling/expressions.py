"""C expressions that name memory: a variable, then any of `.field`, `->field` and `[index]`, after `*` or `&`."""

import difflib
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.firmware.symbols import split_file
from harness.firmware.types import VOID, CType, Field, TypeKind

_EXPRESSION = re.compile(r"([\w:$]+(?:\.\d+)?)((?:\s*(?:(?:\.|->)\s*[\w$]+|\[\s*(?:0[xX][\da-fA-F]+|\d+)\s*\]))*)")


class Lvalue(NamedTuple):
    address: int
    type: CType
    field: Field | None = None  # a bit-field, which starts in the byte at `address`


class Expressions:
    """Finds places in one image, and reads the target's memory to follow pointers."""

    def __init__(self, image: Image, read: Callable[[int, int], bytes]) -> None:
        self.image = image
        self.read = read

    def place(self, text: str) -> Lvalue:
        if not isinstance(text, str):
            raise HarnessError(f"expected a C expression as text, such as 'config.gain', got {text!r:.60}")
        if text.lstrip().startswith("*"):
            return Lvalue(*self.pointer(text.lstrip()[1:], deref=True))
        file, rest = split_file(text)
        if not (parts := _EXPRESSION.fullmatch(rest)):
            raise HarnessError(f"cannot read {text!r}; expected a variable, then any of .field, ->field and [number]")
        so_far = f"{file}:{parts[1]}" if file else parts[1]
        symbol, ctype = self.image.names.variable(so_far)
        place = Lvalue(symbol.address % (1 << 8 * self.image.word_bytes), ctype)
        if self.image.traits.ram_offset and symbol not in self.image.variables():
            raise HarnessError(f"{so_far} is not in RAM, and on AVR only RAM can be reached")
        for step in re.findall(r"(?:\.|->)[\w$]+|\[\w+\]", re.sub(r"\s", "", parts[2])):
            place = self._item(place, step, so_far) if step[0] == "[" else self._field(place, step, so_far)
            so_far += step
        return place

    def pointer(self, text: str, deref: bool = False) -> tuple[int, CType]:
        """The address that an expression gives, and what lies there. Any but a pointer gives its own address."""
        bare = text.strip().removeprefix("&")
        if self.image.names.is_function(bare):
            return self.image.code_pointer(self.image.function(bare).address), VOID
        place = self.place(bare)
        if place.field:
            raise HarnessError(f"{bare} is a bit-field, which has no address")
        if place.type.kind is TypeKind.POINTER and bare == text.strip():
            return self._follow(place, bare, may_be_null=not deref), place.type.target
        if deref and place.type.kind is not TypeKind.ARRAY:
            raise HarnessError(f"{bare} is {place.type.name}, not a pointer; leave out the *")
        return place.address, place.type.target if place.type.kind is TypeKind.ARRAY else place.type

    def region(self, at: str | int, dtype: np.dtype[Any] | None, shape: tuple[int, ...], whole: bool) -> Lvalue:
        """Check that numbers of a type and shape fit at an expression. With `whole`, they must fill an array."""
        if isinstance(at, str) and not at.lstrip().startswith("&") and self.place(at).type.kind is not TypeKind.POINTER:
            address, ctype, field = self.place(at)
            room, exact = ctype.size, whole and ctype.kind is not TypeKind.OTHER
            if field:
                raise HarnessError(f"{at} is a bit-field; use read() and write() on it alone")
        else:
            address, ctype = self.pointer(at, "&" not in at) if isinstance(at, str) else (at, VOID)
            start = address + self.image.traits.ram_offset
            ends = [s.address + s.size for s in self.image.symbols if s.address <= start < s.address + s.size]
            room, exact = max(ends, default=start) - start, False
        element = ctype.element
        if dtype is None and element is None:
            raise HarnessError(f"{at} does not say which numbers it holds; give a NumPy type")
        if dtype is not None and element is not None and element != dtype:
            raise HarnessError(f"{at} holds {element}, but got {dtype}; use np.{element}")
        nbytes = math.prod(shape) * np.dtype(element if dtype is None else dtype).itemsize
        if room and (nbytes > room or (exact and nbytes != room)):
            part = f", or name a part of it as '&{at}[0]'" if nbytes < room and ctype.kind is TypeKind.ARRAY else ""
            raise HarnessError(f"{at} has room for {room:,} bytes, but got {nbytes:,}; correct the shape{part}")
        return Lvalue(address, ctype)

    def _follow(self, place: Lvalue, text: str, may_be_null: bool = False) -> int:
        address = int.from_bytes(self.read(place.address, place.type.size), "little")
        if not (address or may_be_null):
            raise HarnessError(f"{text} is a null pointer; first call the function that sets it, such as setup()")
        return address

    def _item(self, place: Lvalue, step: str, text: str) -> Lvalue:
        ctype, index = place.type, int(step[1:-1], 16 if "x" in step.lower() else 10)
        item = ctype.target.complete if ctype.kind in (TypeKind.POINTER, TypeKind.ARRAY) else VOID
        if not item.size:
            raise HarnessError(f"{text} is {ctype.name}, which cannot be indexed")
        if ctype.count is not None and index >= ctype.count:
            raise HarnessError(f"{text} has {ctype.count:,} items, so there is no {text}{step}")
        start = self._follow(place, text) if ctype.kind is TypeKind.POINTER else place.address
        return Lvalue(start + index * item.size, item)

    def _field(self, place: Lvalue, step: str, text: str) -> Lvalue:
        address, ctype, name = place.address, place.type, step.lstrip(".->")
        if ctype.kind is TypeKind.POINTER:
            address, ctype = self._follow(place, text), ctype.target
        if ctype.kind is not TypeKind.STRUCT:
            raise HarnessError(f"{text} is {place.type.name}, which has no fields")
        field = field_named(ctype, name, text)
        return Lvalue(address + field.offset, field.type, field if field.bits else None)


def field_named(ctype: CType, name: object, what: str) -> Field:
    if not isinstance(name, str) or name not in ctype.fields:
        near = difflib.get_close_matches(str(name), ctype.fields, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"its fields are {', '.join(ctype.fields)}"
        raise HarnessError(f"{what} has no field {name!r}; {advice}")
    return ctype.fields[name]
