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

_VARIABLE = r"[\w:$]+(?:\.\d+)?"  # GCC adds a number to the name of a function's static
_STEP = r"(?:\.|->)\s*[\w$]+|\[\s*(?:0[xX][\da-fA-F]+|\d+)\s*\]"
_EXPRESSION = re.compile(rf"(?P<variable>{_VARIABLE})(?P<steps>(?:\s*(?:{_STEP}))*)")


class Lvalue(NamedTuple):
    """A place in the target's memory, with the type of what lies there."""

    address: int  # as a pointer would hold it
    type: CType
    field: Field | None = None  # set if it is a bit-field, which starts in the byte at `address`


class Expressions:
    """Finds places in one image. `read(address, nbytes)` reads the target's memory, to follow pointers."""

    def __init__(self, image: Image, read: Callable[[int, int], bytes]) -> None:
        self.image = image
        self.read = read

    def place(self, text: str) -> Lvalue:
        """Return the place that an expression without `&` names."""
        if not isinstance(text, str):
            raise HarnessError(f"expected a C expression as text, such as 'config.gain', got {text!r:.60}")
        if text.lstrip().startswith("*"):
            return Lvalue(*self.pointer(text.lstrip()[1:], deref=True))
        file, rest = split_file(text)
        parts = _EXPRESSION.fullmatch(rest)
        if parts is None:
            raise HarnessError(f"cannot read {text!r}; expected a variable, then any of .field, ->field and [number]")
        so_far = f"{file}:{parts['variable']}" if file else parts["variable"]
        symbol, ctype = self.image.names.variable(so_far)
        traits = self.image.traits
        if traits.ram_offset and symbol not in self.image.variables():  # flash is another space of addresses
            raise HarnessError(f"{so_far} is not in RAM, and on {traits.name} only RAM can be reached")
        place = Lvalue(symbol.address - traits.ram_offset, ctype)
        for step in re.findall(_STEP, re.sub(r"\s", "", parts["steps"])):
            place = self._item(place, step, so_far) if step.startswith("[") else self._field(place, step, so_far)
            so_far += step
        return place

    def pointer(self, text: str, deref: bool = False) -> tuple[int, CType]:
        """Return the address that an expression gives when it is used as a pointer, and the type of what lies there.

        A pointer gives its value, and anything else its own address. With `deref`, the expression must be an array or
        a pointer that is not null.
        """
        bare = text.strip().removeprefix("&")
        if self.image.names.is_function(bare):
            return self.image.code_pointer(self.image.function(bare).address), VOID
        place = self.place(bare)
        if place.field:
            raise HarnessError(f"{bare} is a bit-field, which has no address")
        if place.type.kind is TypeKind.POINTER and not takes_address(text):
            return self._follow(place, bare, may_be_null=not deref), place.type.target
        if deref and place.type.kind is not TypeKind.ARRAY:
            raise HarnessError(f"{bare} is {place.type.name}, not a pointer; leave out the *")
        return place.address, place.type.target if place.type.kind is TypeKind.ARRAY else place.type

    def region(self, at: str | int, dtype: np.dtype[Any] | None, shape: tuple[int, ...], whole: bool) -> Lvalue:
        """Return where an array of numbers lies, having checked that they fit there and have the declared type.

        `at` is an address, a pointer or a variable. With `whole`, they must fill a variable that is named directly.
        A `dtype` of None stands for the declared type.
        """
        must_fill = False
        if isinstance(at, str) and not takes_address(at) and self.place(at).type.kind is not TypeKind.POINTER:
            address, ctype, field = self.place(at)
            if field:
                raise HarnessError(f"{at} is a bit-field; use read() and write() on it alone")
            room = ctype.size
            must_fill = whole and ctype.kind is not TypeKind.OTHER
        else:
            address, ctype = self.pointer(at, deref=not takes_address(at)) if isinstance(at, str) else (at, VOID)
            room = self._room_from(address)
        element = ctype.element
        if dtype is None and element is None:
            raise HarnessError(f"{at} does not say which numbers it holds; give a NumPy type")
        if dtype is not None and element is not None and element != dtype:
            raise HarnessError(f"{at} holds {element}, but got {dtype}; use np.{element}")
        nbytes = math.prod(shape) * np.dtype(element if dtype is None else dtype).itemsize
        if room and (nbytes > room or (must_fill and nbytes != room)):
            part = f", or name a part of it as '&{at}[0]'" if nbytes < room and ctype.kind is TypeKind.ARRAY else ""
            raise HarnessError(f"{at} has room for {room:,} bytes, but got {nbytes:,}; correct the shape{part}")
        return Lvalue(address, ctype)

    def _room_from(self, address: int) -> int:
        """Return the bytes from an address to the end of the symbol that holds it, or 0 if none does."""
        start = address + self.image.traits.ram_offset
        ends = [each.address + each.size for each in self.image.symbols if 0 <= start - each.address < each.size]
        return max(ends, default=start) - start

    def _follow(self, place: Lvalue, text: str, may_be_null: bool = False) -> int:
        address = int.from_bytes(self.read(place.address, place.type.size), "little")
        if not (address or may_be_null):
            raise HarnessError(f"{text} is a null pointer; first call the function that sets it, such as setup()")
        return address

    def _item(self, place: Lvalue, step: str, text: str) -> Lvalue:
        ctype = place.type
        index = int(step.strip("[]"), 16 if "x" in step.lower() else 10)
        item = ctype.target.complete if ctype.kind in (TypeKind.POINTER, TypeKind.ARRAY) else VOID
        if not item.size:
            raise HarnessError(f"{text} is {ctype.name}, which cannot be indexed")
        if ctype.count is not None and index >= ctype.count:
            raise HarnessError(f"{text} has {ctype.count:,} items, so there is no {text}{step}")
        start = self._follow(place, text) if ctype.kind is TypeKind.POINTER else place.address
        return Lvalue(start + index * item.size, item)

    def _field(self, place: Lvalue, step: str, text: str) -> Lvalue:
        """`.` and `->` are taken for each other, as a debugger takes them."""
        is_pointer = place.type.kind is TypeKind.POINTER
        address = self._follow(place, text) if is_pointer else place.address
        struct = place.type.target if is_pointer else place.type
        if struct.kind is not TypeKind.STRUCT:
            raise HarnessError(f"{text} is {place.type.name}, which has no fields")
        field = field_named(struct, step.lstrip(".->"), text)
        return Lvalue(address + field.offset, field.type, field if field.bits else None)


def takes_address(text: str) -> bool:
    """Whether an expression starts with `&`."""
    return text.lstrip().startswith("&")


def field_named(ctype: CType, name: object, what: str) -> Field:
    """Return a struct's field, or raise with the names that were perhaps meant."""
    if not isinstance(name, str) or name not in ctype.fields:
        near = difflib.get_close_matches(str(name), ctype.fields, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"its fields are {', '.join(ctype.fields)}"
        raise HarnessError(f"{what} has no field {name!r}; {advice}")
    return ctype.fields[name]
