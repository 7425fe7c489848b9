"""Guess arguments for a function from the types of its parameters, for a user's first test."""

import math
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Input, Output
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.firmware.types import CType, TypeKind


class Guess(NamedTuple):
    """One argument, as a value and as Python source."""

    value: Any
    source: str
    varies: bool = False  # it is an Input, or a struct with one


class Guesser:
    """Guesses the arguments of one function.

    Buffers that are const are taken for inputs, or else the first one is. The others are outputs. A function without
    buffers has its numbers as inputs. Beside a buffer, a number is often its length, so there it is the constant 1.
    """

    def __init__(self, image: Image, function: str) -> None:
        signature = image.function(function).signature
        if signature is None or signature.parameters is None:
            raise HarnessError(f"there is no debug information for {function}; build it with -g")
        self._image = image
        self._function = function
        self._parameters = signature.parameters
        buffers = {name: ctype for name, ctype in self._parameters if _is_buffer(ctype)}
        self._has_buffers = bool(buffers)
        self._inputs = [name for name, ctype in buffers.items() if ctype.target.const] or list(buffers)[:1]

    def guess(self, sizes: dict[str, int]) -> list[tuple[str, Guess]]:
        """Return each parameter's name and argument.

        `sizes` has the bytes of each buffer by its name. A buffer that is not in it yet is added, with one byte.
        """
        return [(name, self._guess(name, ctype, sizes, may_vary=True)) for name, ctype in self._parameters]

    def _guess(self, name: str, ctype: CType, sizes: dict[str, int], *, may_vary: bool) -> Guess:
        """`may_vary` is false where no Input or Output can stand, as in an array or behind a struct's pointer."""
        if name == "this":
            expression = "&" + self._object_of(ctype.target)
            return Guess(expression, repr(expression))
        if _is_buffer(ctype):
            dtype = ctype.element or np.dtype(np.uint8)
            count = math.ceil(sizes.setdefault(name, 1) / dtype.itemsize)
            if not may_vary:
                return Guess(np.zeros(count, dtype), f"np.zeros({count}, np.{dtype})")
            if name in self._inputs:
                return _input(dtype, count)
            return Guess(Output(dtype, count), f"Output(np.{dtype}, {count})")
        if ctype.kind is TypeKind.POINTER:
            if ctype.target.kind is TypeKind.STRUCT and may_vary:
                return self._struct(name, ctype.target, sizes, may_vary)
            return Guess(None, "None")
        if ctype.kind is TypeKind.STRUCT:
            return self._struct(name, ctype, sizes, may_vary)
        is_input = may_vary and not self._has_buffers
        if ctype.kind is TypeKind.ARRAY:
            if is_input and ctype.element is not None and ctype.size:
                return _input(ctype.element, ctype.size // ctype.element.itemsize)
            item = self._guess(f"{name}[0]", ctype.target, sizes, may_vary=False)
            count = ctype.count or 0
            return Guess([item.value] * count, f"[{item.source}] * {count}")
        if ctype.enumerators:
            first = next(iter(ctype.enumerators))
            return Guess(first, repr(first))
        if is_input and ctype.dtype is not None:
            return Guess(Input(ctype.dtype), f"Input(np.{ctype.dtype})", varies=True)
        return Guess(1, "1")

    def _struct(self, name: str, ctype: CType, sizes: dict[str, int], may_vary: bool) -> Guess:
        fields = {}
        end_bit = 0
        for field in ctype.fields.values():
            if field.first_bit >= end_bit:  # a union gets only its first member
                is_plain = not field.bits and field.type.kind is not TypeKind.POINTER
                fields[field.name] = self._guess(
                    f"{name}.{field.name}", field.type, sizes, may_vary=may_vary and is_plain
                )
                end_bit = field.end_bit
        return Guess(
            {key: guess.value for key, guess in fields.items()},
            "{" + ", ".join(f"{key!r}: {guess.source}" for key, guess in fields.items()) + "}",
            any(guess.varies for guess in fields.values()),
        )

    def _object_of(self, ctype: CType) -> str:
        """Return the name of a variable of a method's class."""
        for symbol in self._image.variables():
            described = self._image.names.described(symbol) if symbol.size == ctype.complete.size else None
            if described and described.type.bare_name == ctype.bare_name:
                return symbol.source_name
        raise HarnessError(f"{self._function} is a method, and {self._image.name} has no variable of {ctype.name}")


def _input(dtype: np.dtype[Any], count: int) -> Guess:
    return Guess(Input(dtype, count), f"Input(np.{dtype}, {count})", varies=True)


def _is_buffer(ctype: CType) -> bool:
    """Return whether a type points at numbers, or at bytes as `void *` and `char *` do."""
    if ctype.kind is not TypeKind.POINTER:
        return False
    return ctype.element is not None or ctype.target.kind is TypeKind.VOID or ctype.target.bare_name == "char"
