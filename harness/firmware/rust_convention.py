"""Notice a Rust function that may pass a value otherwise than C would.

DWARF does not say whether a Rust function is `extern "C"`. That matters only for values that are not *scalars*, which
are numbers and pointers. Rust passes each of two scalars in a register of its own, and larger values by their address.
"""

import re

from harness.firmware.callee import Callee, Parameter
from harness.firmware.types import CType, TypeKind
from harness.firmware.units import name_of
from harness.isa import thumb


def unclear_value(function: Callee) -> str | None:
    """Return words such as "takes p" for the first value that is in doubt, or None if the function can be called."""
    if not _is_returned_alike(function.returns):
        return f"returns {function.returns.name}"
    for parameter in function.parameters:
        scalars = _scalars(parameter.type)
        is_known = all(scalar.kind is not TypeKind.OTHER for scalar in scalars)
        if not (is_known and (_is_passed_alike(parameter.type) or _is_seen_as_in_c(function, parameter))):
            return f"takes {parameter.name}"
    return None


def _is_returned_alike(ctype: CType) -> bool:
    """Whether both conventions return a type in the same place."""
    scalars = _scalars(ctype)
    if any(scalar.kind is TypeKind.OTHER for scalar in scalars):
        return False
    if ctype.kind not in (TypeKind.STRUCT, TypeKind.ARRAY):
        return True
    is_one_word = len(scalars) == 1 and ctype.size <= 4
    return is_one_word or (_is_large(ctype) and not ctype.fits_fpu)


def _is_passed_alike(ctype: CType) -> bool:
    """Whether both conventions pass a type in the same place: one scalar, or two words of one kind, such as a slice."""
    scalars = _scalars(ctype)
    if ctype.kind is TypeKind.ARRAY or len({scalar.float_bytes for scalar in scalars}) != 1:
        return False
    return len(scalars) == 1 or [scalar.size for scalar in scalars] == [4, 4]


def _is_seen_as_in_c(function: Callee, parameter: Parameter) -> bool:
    """Whether an exported Arm function has a parameter, as it starts, in a way that Rust's convention would not."""
    is_exported = not name_of(function.entry, "DW_AT_linkage_name")  # by #[no_mangle]
    if not (is_exported and _scalars(parameter.type) and function.architecture.traits is thumb.TRAITS):
        return False
    names = [operation.op_name for operation in function.location_on_entry(parameter)]
    if _is_large(parameter.type):
        is_behind_register = len(names) == 1 and re.fullmatch(r"DW_OP_breg[0-3]", names[0])
        return not is_behind_register and "DW_OP_deref" not in names
    is_split_or_stacked = {"DW_OP_piece", "DW_OP_fbreg", "DW_OP_breg13"}.intersection(names)
    return parameter.type.size <= 4 and bool(names) and not is_split_or_stacked


def _is_large(ctype: CType) -> bool:
    """Whether Rust passes and returns a type through its address."""
    return len(_scalars(ctype)) > 2 and ctype.size > 8


def _scalars(ctype: CType) -> list[CType]:
    """Return the scalars in a type, but of an array only those of three items, which tells it from a pair."""
    if ctype.kind is TypeKind.STRUCT:
        return [scalar for field in ctype.fields.values() for scalar in _scalars(field.type)]
    if ctype.kind is TypeKind.ARRAY:
        return _scalars(ctype.target) * min(ctype.count or 0, 3)
    return [ctype]
