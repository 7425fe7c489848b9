"""Check arguments against a function's C signature, and plan where each one goes."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from harness.calling import aapcs, avr
from harness.calling.values import MAX_BUFFER_BYTES, Array, Input, Output, convert, limits, number_type, scalar
from harness.errors import HarnessError
from harness.firmware.dwarf import VOID, WORD, CType
from harness.firmware.image import Function

VALUE_OFFSET = 24  # in a result, after its counts

_ARRAYS = (np.ndarray, list, tuple, bytes, bytearray)
_ABIS: dict[str, tuple[np.dtype[Any], Any]] = {  # a pointer's type, and the rule for placing
    "aapcs": (np.dtype(np.uint32), partial(aapcs.place, hard_float=False)),
    "aapcs-vfp": (np.dtype(np.uint32), partial(aapcs.place, hard_float=True)),
    "avr": (np.dtype(np.uint16), avr.place),
}
_ANY_POINTER = CType("void *", WORD.dtype, is_pointer=True)


class Role(enum.IntEnum):
    INPUT = enum.auto()  # comes from each row of the batch
    OUTPUT = enum.auto()
    CONSTANT = enum.auto()


# One argument before it has a place: name, role, by pointer or not, type and shape of its data.
Form = tuple[str, Role, bool, np.dtype[Any], tuple[int, ...]]


@dataclass(frozen=True)
class Argument:
    name: str
    role: Role
    by_pointer: bool
    nbytes: int  # of the buffer, or of the value once it is widened to whole words
    words: tuple[aapcs.Word, ...]
    offset: int  # of its data in an input row, a result row or the constants, by its role
    read_only: bool


@dataclass(frozen=True, eq=False)
class Plan:
    """How to call one function with arguments of given types and sizes. A target needs nothing else."""

    function: Function
    arguments: tuple[Argument, ...]
    stacked_bytes: int
    value_words: tuple[aapcs.Word, ...]  # empty for void
    row: np.dtype[Any]  # one prediction's inputs
    result: np.dtype[Any]  # cycles, instructions, stack bytes, new branches, the return value, then each output


@lru_cache(maxsize=1024)
def make_plan(function: Function, forms: tuple[Form, ...], returns: np.dtype[Any] | None, abi: str) -> Plan:
    word, place = _ABIS[abi]
    places, stacked_bytes = place([word if pointer else dtype for _, _, pointer, dtype, _ in forms])
    offsets = {Role.INPUT: 0, Role.OUTPUT: VALUE_OFFSET + 8, Role.CONSTANT: 0}
    fields: dict[Role, dict[str, Any]] = {role: {} for role in Role}
    fields[Role.OUTPUT] = {"cycles": ("i8", 0), "instructions": ("i8", 8), "stack": ("i4", 16)}
    fields[Role.OUTPUT]["new_branches"] = ("i4", 20)
    fields[Role.OUTPUT]["value"] = (word if returns is None else returns, VALUE_OFFSET)
    arguments = []
    declared = (function.signature and function.signature.parameters) or ()
    for number, ((name, role, by_pointer, dtype, shape), words) in enumerate(zip(forms, places, strict=True)):
        field, read_only = np.dtype((dtype, shape)), bool(declared) and declared[number][1].read_only
        arguments.append(Argument(name, role, by_pointer, field.itemsize, words, offsets[role], read_only))
        fields[role][f"argument{number}"] = (field, offsets[role])
        offsets[role] += field.itemsize
    if (total := sum(argument.nbytes for argument in arguments if argument.by_pointer)) > MAX_BUFFER_BYTES:
        raise HarnessError(f"the buffers for {function.name} need {total:,} bytes; the limit is {MAX_BUFFER_BYTES:,}")

    def record(role: Role) -> np.dtype[Any]:
        formats, starts = [f for f, _ in fields[role].values()], [start for _, start in fields[role].values()]
        return np.dtype({"names": list(fields[role]), "formats": formats, "offsets": starts, "itemsize": offsets[role]})

    value_words = () if returns is None else place([returns])[0][0]
    return Plan(function, tuple(arguments), stacked_bytes, value_words, record(Role.INPUT), record(Role.OUTPUT))


def bind(function: Function, values: Sequence[object], returns: Any, abi: str, role: Role) -> tuple[Plan, bytes]:
    """The plan for a call, and the bytes of the arguments that are neither `Input` nor `Output`, which get `role`."""
    if abi == "avr" and not (function.signature and function.signature.parameters is not None):
        raise HarnessError(
            f"there is no debug information for {function.name}; write it in C and build it with -gdwarf-4"
        )
    parameters, return_type = _types(function, values, returns)
    forms: list[Form] = []
    data = []
    for (name, ctype), value in zip(parameters, values, strict=True):
        what = f"argument {name} ({ctype.name}) of {function.name}"
        if ctype.dtype is None:
            raise HarnessError(f"{what} is not a number or a pointer; wrap the function in one that takes those")
        if isinstance(value, Input) and role is Role.INPUT:
            raise HarnessError(f"{what} is an Input, which belongs to model(); pass call() the values themselves")
        if isinstance(value, Input) and not value.shape:
            _check_by_value(value, ctype, what)
            forms.append((name, Role.INPUT, False, _widened(ctype.dtype, abi), ()))
        elif isinstance(value, Input | Output):
            _check_by_pointer(value.dtype, ctype, what)
            forms.append(
                (name, Role.INPUT if isinstance(value, Input) else Role.OUTPUT, True, value.dtype, value.shape)
            )
        elif ctype.is_pointer and isinstance(value, _ARRAYS):
            array = _buffer(value, ctype, what)
            forms.append((name, role, True, array.dtype, (array.size,)))
            data.append(array.tobytes())
        else:
            dtype = _widened(ctype.dtype, abi)
            forms.append((name, role, False, dtype, ()))
            data.append(_scalar_bytes(value, ctype, dtype, what))
    return make_plan(function, tuple(forms), return_type, abi), b"".join(data)


def _types(function: Function, values: Sequence[object], returns: Any) -> tuple[Sequence[tuple[str, CType]], Any]:
    """The parameters and the return type: from DWARF, or where it has none, as the caller states them."""
    signature, name = function.signature, function.name
    stated = None if returns is None else VOID if returns == "void" else CType("as stated", number_type(returns))
    if signature is None:
        if stated is None:
            raise HarnessError(
                f"there is no debug information for {name}; build it with -g and do not strip it, or state its types: "
                'NumPy values as arguments, and returns=np.int32, returns="void" or the like'
            )
        return [(f"#{i + 1}", _stated(value, name)) for i, value in enumerate(values)], stated.dtype
    if signature.obstacle:
        raise HarnessError(f"{name} {signature.obstacle}")
    if signature.parameters is None:
        return [(f"#{i + 1}", _stated(v, name)) for i, v in enumerate(values)], (stated or signature.returns).dtype
    if len(values) != len(signature.parameters):
        listed = ", ".join(f"{ctype.name} {parameter}" for parameter, ctype in signature.parameters)
        raise HarnessError(f"{name}({listed}) takes {len(signature.parameters)} argument(s), got {len(values)}")
    declared = signature.returns
    if declared.dtype is None and declared is not VOID:
        raise HarnessError(f"{name} returns {declared.name}, not a number or a pointer; wrap it to fill an Output")
    if stated and str(stated.dtype) != str(declared.dtype):
        raise HarnessError(f"{name} returns {declared.name}, not {stated.dtype or 'void'}; leave out returns=")
    return signature.parameters, declared.dtype


def _stated(value: object, function: str) -> CType:
    if isinstance(value, np.generic) or (isinstance(value, Input) and not value.shape):
        return CType(str(value.dtype), number_type(value.dtype))
    if value is None or isinstance(value, (*_ARRAYS, Input, Output)):
        return _ANY_POINTER
    if isinstance(value, int):
        return WORD if value >= 0 else CType(WORD.name, np.dtype(np.int32))
    raise HarnessError(f"the types of {function} are unknown; pass {value!r} as a NumPy value, such as np.float32(...)")


def _widened(dtype: np.dtype[Any], abi: str) -> np.dtype[Any]:
    """The caller extends a narrow integer to a word."""
    if dtype.kind == "f" and dtype.itemsize < 4:
        raise HarnessError("half-precision floats can be passed only in arrays; wrap the function to take a float")
    word_bytes = _ABIS[abi][0].itemsize
    return dtype if dtype.itemsize >= word_bytes else np.dtype(f"i{word_bytes}")


def _scalar_bytes(value: object, ctype: CType, widened: np.dtype[Any], what: str) -> bytes:
    assert ctype.dtype is not None
    low, high = limits(ctype.dtype)
    if type(value) is int and widened.kind != "f" and low <= value <= high:
        return value.to_bytes(widened.itemsize, "little", signed=value < 0)
    number = 0 if value is None and ctype.is_pointer else scalar(value, ctype.dtype, what)
    return bytes(widened.type(number).tobytes())


def _buffer(value: Any, ctype: CType, what: str) -> Array:
    if isinstance(value, bytes | bytearray):
        # A string is ended, and padded since newlib's strlen reads eight bytes at a time.
        array = np.frombuffer(value + bytes(8 - len(value) % 8) if ctype.is_text else value, np.uint8)
        if ctype.element is not None and ctype.element.itemsize > 1:
            _check_by_pointer(array.dtype, ctype, what)
        return array
    if isinstance(value, np.ndarray):
        dtype = number_type(value.dtype)
        _check_by_pointer(dtype, ctype, what)
        return value.astype(dtype, copy=False)
    if ctype.element is None:
        raise HarnessError(f"{what} does not say what it points at; pass a NumPy array or bytes")
    return convert(value, ctype.element, what)


def _check_by_pointer(dtype: np.dtype[Any], ctype: CType, what: str) -> None:
    if not ctype.is_pointer:
        raise HarnessError(f"{what} is passed by value, but got a buffer; pass a number, or an Input with no shape")
    if ctype.element is not None and ctype.element != dtype:
        raise HarnessError(f"{what} points at {ctype.element}, but got {dtype}; use np.{ctype.element}")


def _check_by_value(spec: Input, ctype: CType, what: str) -> None:
    assert ctype.dtype is not None
    if ctype.is_pointer:
        raise HarnessError(
            f"{what} is a pointer, but its Input has no shape; give one, such as Input(np.{spec.dtype}, 1)"
        )
    low, high = limits(ctype.dtype)
    floats = "f" in (spec.dtype.kind, ctype.dtype.kind)
    fits = np.can_cast(spec.dtype, ctype.dtype) if floats else low <= spec.min_value and spec.max_value <= high
    if not fits:
        raise HarnessError(f"{what} cannot hold every value of {spec!r}; use np.{ctype.dtype}")
