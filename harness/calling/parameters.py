"""Match the arguments of a call with a function's parameters, or with the types that the caller states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.calling.kept import Pointer
from harness.calling.values import Input, Output, Scratch, number_type
from harness.errors import HarnessError
from harness.firmware.dwarf import WORD, Signature
from harness.firmware.image import Function
from harness.firmware.types import VOID, CType, TypeKind, number
from harness.isa.traits import Traits
from harness.text import counted

# The Python values for which a pointer parameter gets a buffer.
BUFFER_TYPES = (np.ndarray, list, tuple, bytes, bytearray, dict, Pointer, Input, Output, Scratch)

_ANY_POINTER = CType("void *", TypeKind.POINTER, WORD.size, WORD.dtype)

Parameters = Sequence[tuple[str, CType]]  # names and types


def types_of_call(
    function: Function, traits: Traits, values: Sequence[object], named: Mapping[str, object], returns: Any
) -> tuple[Parameters, CType]:
    """Return the parameters and the return type, having checked that each parameter gets exactly one argument.

    They come from DWARF. Where it has none, the values and the user's `returns=` state them.
    """
    name = function.name
    signature = function.signature
    stated = _stated_result(returns)
    if signature and signature.obstacle:
        raise HarnessError(f"{name} {signature.obstacle}")
    if signature is None or signature.parameters is None:
        if traits.word_bytes != WORD.size:  # the stated types assume 32-bit words
            raise HarnessError(f"there is no debug information for {name}; write it in C and build with -gdwarf-4")
        returned = stated or (signature.returns if signature else None)
        if named or returned is None:
            raise HarnessError(
                f"there is no debug information for {name}; build it with -g and do not strip it, or state its "
                'types: NumPy values as arguments in order, and returns=np.int32, returns="void" or the like'
            )
        return [(f"#{index + 1}", _stated_parameter(value, name)) for index, value in enumerate(values)], returned

    _check_arguments(signature, name, len(values), named)
    declared = signature.returns
    if declared.dtype is None and declared.kind is not TypeKind.VOID and not declared.is_plain:
        raise HarnessError(f"{name} returns {declared.name}, which is not plain data; wrap it to fill an Output")
    if stated and str(stated.dtype) != str(declared.dtype):  # as text, since NumPy takes None for float64
        raise HarnessError(f"{name} returns {declared.name}, not {stated.name}; leave out returns=")
    return signature.parameters, VOID if declared.kind is TypeKind.VOID else declared


def _check_arguments(signature: Signature, function: str, in_order: int, named: Mapping[str, object]) -> None:
    names = [name for name, _ in signature.parameters or ()]
    remaining = names[in_order:]
    if in_order <= len(names) and set(named) == set(remaining):
        return
    message = f"{signature.spell(function)} takes {counted(len(names), 'argument')}, got {in_order + len(named)}"
    mistakes = [f"{name!r} is unknown or given twice" for name in named if name not in remaining]
    mistakes += [f"{name!r} is missing" for name in remaining if name not in named]
    if mistakes:
        message += f": {', '.join(mistakes)}"
    if names[:1] == ["this"]:
        message += "; name the object first, such as '&model'"
    raise HarnessError(message)


def _stated_result(returns: Any) -> CType | None:
    if returns is None:
        return None
    return VOID if returns == "void" else number(number_type(returns))


def _stated_parameter(value: object, function: str) -> CType:
    if isinstance(value, np.generic) or (isinstance(value, Input) and not value.shape):
        return number(number_type(value.dtype))
    if value is None or isinstance(value, (*BUFFER_TYPES, str)):
        return _ANY_POINTER
    if isinstance(value, int):
        return WORD if value >= 0 else number(np.dtype(np.int32), WORD.name)
    raise HarnessError(f"the types of {function} are unknown; pass {value!r} as a NumPy value, such as np.float32(...)")
