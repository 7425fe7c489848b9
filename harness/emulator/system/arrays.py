"""Find the variable that holds an address, and the array inside it, such as a task's stack or a buffer for DMA."""

from functools import cached_property
from typing import NamedTuple

from harness.calling.expressions import Expressions
from harness.emulator.memory import Memory
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol
from harness.firmware.types import TypeKind

_NESTED = (TypeKind.ARRAY, TypeKind.STRUCT)
_LARGEST_WRAPPER = 8  # bytes; an item of this size counts as a number, as Zephyr wraps each byte of a stack in a struct


class VariablePart(NamedTuple):
    """An array or a struct inside a variable, or the whole variable."""

    name: str  # as in C, such as `tasks[2].stack`
    address: int
    size: int  # in bytes
    is_array: bool


class Variables:
    """Looks the variables of an image up by address."""

    def __init__(self, image: Image, memory: Memory) -> None:
        self._image = image
        self._memory = memory

    def at(self, address: int) -> Symbol | None:
        return next((each for each in self._symbols if each.address <= address < each.address + each.size), None)

    def innermost(self, variable: Symbol, address: int) -> VariablePart | None:
        """Return the innermost array or struct of a variable that holds an address. It needs debug information."""
        if not self._image.has_debug:
            return None
        try:
            return self._descend(variable, address)
        except HarnessError:  # this variable's type is not known
            return None

    @cached_property
    def _symbols(self) -> list[Symbol]:
        return self._image.variables()

    def _descend(self, variable: Symbol, address: int) -> VariablePart:
        name = variable.source_name
        start, ctype, _ = Expressions(self._image, self._memory.read_checked).place(variable.name)
        while True:
            offset = address - start
            if ctype.kind is TypeKind.ARRAY and ctype.target.kind in _NESTED:
                item = ctype.target.complete
                if item.size <= _LARGEST_WRAPPER:
                    break
                name += f"[{offset // item.size}]"
                start += offset - offset % item.size
                ctype = item
                continue
            fields = ctype.complete.fields.values() if ctype.kind is TypeKind.STRUCT else ()
            field = next((each for each in fields if each.offset <= offset < each.offset + each.type.size), None)
            if field is None or field.type.kind not in _NESTED:
                break
            name += f".{field.name}"
            start += field.offset
            ctype = field.type
        return VariablePart(name, start, ctype.size, ctype.kind is TypeKind.ARRAY)
