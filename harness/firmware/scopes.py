"""The local variables and parameters that are in scope at an address."""

from typing import Any, NamedTuple

from harness.firmware.dwarf import DebugInfo
from harness.firmware.types import CType, read_type
from harness.firmware.units import Units, location_ranges, name_of, reading, type_of

RETURNED = "return"  # the name under which a function's result is listed

_DW_OP_REGISTERS = range(0x50, 0x70)  # DW_OP_reg0 to DW_OP_reg31


class Local(NamedTuple):
    """A local variable, a parameter, or a function's result."""

    name: str
    type: CType
    is_parameter: bool
    register: int | None  # DWARF's number of the core register that holds it whole, if any


def locals_at(units: Units, debug: DebugInfo, address: int, held_at: int | None = None) -> list[Local]:
    """Return what is in scope at an address, innermost scope first.

    Registers are given only with `held_at`, and are those that hold the values at that address.
    """
    found: list[Local] = []
    with reading(units.path):
        for scope in reversed(list(debug.scopes_at(address))):
            if scope.tag != "DW_TAG_lexical_block":
                found.append(Local(RETURNED, read_type(type_of(scope), units), False, None))
            for entry in scope.iter_children():
                is_parameter = entry.tag == "DW_TAG_formal_parameter"
                if (is_parameter or entry.tag == "DW_TAG_variable") and name_of(entry):
                    register = None if held_at is None else _register(entry, held_at)
                    found.append(Local(name_of(entry), read_type(type_of(entry), units), is_parameter, register))
    return found


def _register(variable: Any, address: int) -> int | None:
    current: list[int] = []
    for start, end, expression in location_ranges(variable):
        if start is None or end is None or start <= address < end:
            current = expression
    is_register = len(current) == 1 and current[0] in _DW_OP_REGISTERS
    return current[0] - _DW_OP_REGISTERS.start if is_register else None
