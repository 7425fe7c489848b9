"""A function as `conventions` and `packed` examine it, and the finding that it cannot be called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.firmware.architecture import Architecture
from harness.firmware.types import CType
from harness.firmware.units import location_ranges


class Obstacle(NamedTuple):
    """Why a function cannot be called by its signature."""

    reason: str  # words that follow the function's name
    advice: str

    def __str__(self) -> str:
        return f"{self.reason}; {self.advice}"


class Parameter(NamedTuple):
    """A parameter as its function declares it."""

    name: str
    type: CType
    entry: Any  # its DWARF entry in this copy of the function, or None if the compiler wrote none


class Callee(NamedTuple):
    """A compiled function: its declaration, its DWARF entry and its code."""

    entry: Any
    address: int
    code: bytes
    architecture: Architecture  # the image's
    returns: CType
    parameters: Sequence[Parameter]

    def location_on_entry(self, parameter: Parameter) -> list[Any]:
        """Return the DWARF operations that locate a parameter at the first instruction, or in the whole function."""
        for start, _, expression in location_ranges(parameter.entry) if parameter.entry else ():
            if start in (None, self.address):
                return list(DWARFExprParser(parameter.entry.cu.structs).parse_expr(expression))
        return []
