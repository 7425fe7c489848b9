"""Decide whether a struct that a function takes by value is packed, where its layout does not show that.

A struct with a 64-bit field starts at an even word, in the registers and on the stack. A packed one may start at an odd
word, and DWARF does not mark it. So each way in which the arguments could lie is a *reading*, and a reading is ruled
out by what the function is seen to do. If several are left, the struct's source decides. If that cannot, the function
is refused, as a wrong guess would hand it other values than the test gave.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from harness.errors import HarnessError
from harness.firmware.abi import ABIS, Location, Locations, slot_of
from harness.firmware.callee import Callee, Obstacle, Parameter
from harness.firmware.types import CType, TypeKind
from harness.firmware.units import is_gcc, own
from harness.firmware.unwind import Unwinder
from harness.isa.instruction import Instruction
from harness.isa.instruction_set import InstructionSet, place

_DW_OP_REG0 = 0x50
_DW_OP_CALL_FRAME_CFA = 0x9C  # the stack pointer at the call

_Reading = list[CType]  # the parameters' types, of which some are marked as packed


class _Sighting(NamedTuple):
    """A statement in DWARF that one word of a parameter arrives in some location."""

    parameter: int  # its index
    word: int  # the index in that parameter
    location: Location


def passed_types(function: Callee, unwinder: Unwinder) -> list[CType] | Obstacle:
    """Return the parameters' types, with the structs marked that the function takes as packed, or why that is open."""
    declared = [parameter.type for parameter in function.parameters]
    isa = function.architecture.instruction_set
    if isa is None or not any(map(_is_aligned_struct, declared)):
        return declared
    try:
        readings = _readings(function)
    except HarnessError:  # a type that cannot be passed at all, which a call will report
        return declared
    if len(readings) == 1:
        return declared

    read = _words_read(function, isa)
    sightings = list(_sightings(function, isa, unwinder))
    possible = [each for each in readings if _agrees(function, each, read, sightings)] or readings
    if len(possible) > 1:
        possible = [each for each in possible if _source_allows(declared, each)] or possible
    if len(possible) == 1:
        return possible[0]
    in_doubt = next(p for i, p in enumerate(function.parameters) if len({each[i].packed for each in possible}) > 1)
    return Obstacle(
        f"takes {in_doubt.name} ({in_doubt.type.name}) by value, and neither its code nor its source shows whether "
        "that is packed, which decides where it goes",
        "keep the source at the path where it was built, with no macro in the declaration, or pass it by pointer",
    )


def _is_aligned_struct(ctype: CType) -> bool:
    return ctype.kind is TypeKind.STRUCT and ctype.size > 0 and ctype.alignment >= 8 and ctype.is_plain


def _readings(function: Callee) -> list[_Reading]:
    """Return the distinct ways in which the arguments could lie. A struct at an even word lies there either way."""
    readings: list[_Reading] = [[]]
    for parameter in function.parameters:
        as_packed = replace(parameter.type, packed=True) if _is_aligned_struct(parameter.type) else None
        longer = []
        for reading in readings:
            aligned = [*reading, parameter.type]
            longer.append(aligned)
            if as_packed and _places(function, [*reading, as_packed]) != _places(function, aligned):
                longer.append([*reading, as_packed])
        readings = longer
    return readings


def _places(function: Callee, reading: _Reading) -> list[Locations]:
    """Return the locations of the parameters, after those of the result's address. That has none if none is passed."""
    name = function.architecture.abi
    abi = ABIS[name]
    slots = [slot_of(ctype, name) for ctype in reading]
    if function.returns.kind is TypeKind.STRUCT and abi.place_result(slot_of(function.returns, name)) is None:
        return abi.place([abi.pointer, *slots])[0]
    return [(), *abi.place(slots)[0]]


def _agrees(function: Callee, reading: _Reading, read: set[Location], sightings: list[_Sighting]) -> bool:
    """Whether a reading has an argument in every word that the function reads, and has each where it was seen."""
    places = _places(function, reading)
    if not read <= {location for locations in places for location in locations}:
        return False
    return all(places[1 + parameter][word : word + 1] == (location,) for parameter, word, location in sightings)


def _source_allows(declared: list[CType], reading: _Reading) -> bool:
    return not any(taken.packed and ctype.is_declared_unpacked for ctype, taken in zip(declared, reading, strict=True))


def _argument_registers(isa: InstructionSet) -> dict[int, str]:
    """Return the names of the core registers that carry arguments, by their numbers, which are DWARF's too."""
    return {isa.registers[name]: name for name in isa.traits.arguments}


def _sightings(function: Callee, isa: InstructionSet, unwinder: Unwinder) -> Iterator[_Sighting]:
    registers = _argument_registers(isa)
    for index, parameter in enumerate(function.parameters):
        if slot_of(parameter.type, function.architecture.abi).by_reference:
            continue
        operations = function.location_on_entry(parameter)
        if [operation.op_name for operation in operations] == ["DW_OP_fbreg"]:
            base = _frame_base(function, unwinder)
            if base is not None:
                yield from _seen_in_frame(index, parameter, base + operations[0].args[0])
        for offset, number in _pieces_in_registers(operations):
            if number in registers and _is_there_on_entry(function, isa, number):
                yield _Sighting(index, offset // 4, registers[number])


def _is_there_on_entry(function: Callee, isa: InstructionSet, register: int) -> bool:
    """Clang may give a register as the location on entry though the function has yet to load the value into it."""
    if is_gcc(function.entry.cu):
        return True
    return all(register not in map(place, instruction.results) for instruction in _instructions(function, isa))


def _instructions(function: Callee, isa: InstructionSet) -> Iterator[Instruction]:
    return isa.decode(lambda address, size: function.code[address - function.address :][:size], function.address)


def _seen_in_frame(index: int, parameter: Parameter, start: int) -> Iterator[_Sighting]:
    """A parameter that lies wholly below the stack pointer of the call is a copy, and shows nothing.

    One that reaches above it is where the caller put it. Any part below came in registers, and was stored beside that.
    """
    if start + parameter.type.size > 0 and start % 4 == 0:
        yield _Sighting(index, max(-start, 0) // 4, max(start, 0))


def _frame_base(function: Callee, unwinder: Unwinder) -> int | None:
    """Return the offset from the stack pointer of the call that DW_OP_fbreg counts from, if that is known."""
    expression = own(function.entry, "DW_AT_frame_base")
    if not isinstance(expression, list) or len(expression) != 1:
        return None
    if expression[0] == _DW_OP_CALL_FRAME_CFA:
        return 0
    depth = unwinder.frame_depth(function.address, expression[0] - _DW_OP_REG0)
    return None if depth is None else -depth


def _pieces_in_registers(operations: list[Any]) -> Iterator[tuple[int, int]]:
    """Yield the byte offsets of a value's pieces that lie in core registers, each with the register's number."""
    offset = 0
    for operation in operations:
        if operation.op_name == "DW_OP_piece":
            offset += operation.args[0]
        elif 0 <= operation.op - _DW_OP_REG0 < 32:
            yield offset, operation.op - _DW_OP_REG0


def _words_read(function: Callee, isa: InstructionSet) -> set[Location]:
    """Return words of the arguments that the function certainly reads, on the path on which no branch is taken.

    Registers count only up to the first branch, as a later read may be on a path that never runs.
    """
    read: set[Location] = set()
    untouched = _argument_registers(isa)
    pointers = {isa.sp: 0}  # the registers that point into the stack, with their offsets from that of the call
    for instruction in _instructions(function, isa):
        access = instruction.access
        is_push = access and place(access.base) == isa.sp and access.step < 0  # its registers may be mere padding
        used = {*instruction.sources, *(access.address_registers if access else ())}
        if not is_push:
            read.update(untouched[register] for register in map(place, used) if register in untouched)
        for register in instruction.results:
            untouched.pop(place(register), None)
        if access and access.loads and access.index is None and place(access.base) in pointers:
            start = pointers[place(access.base)] + access.offset
            read.update(offset for offset in range(start - start % 4, start + access.nbytes, 4) if offset >= 0)
        _follow_pointers(pointers, instruction)
        if instruction.is_branch:
            if instruction.name not in ("bl", "blx", "cb", "cbz", "cbnz") and instruction.condition is None:
                break
            untouched.clear()
            for name in isa.scratch:  # a call may change them
                pointers.pop(isa.registers[name], None)
    return read


def _follow_pointers(pointers: dict[int, int], instruction: Instruction) -> None:
    """Bring the offsets of the registers that point into the stack up to date, forgetting any that is in doubt."""
    access = instruction.access
    sources = [place(register) for register in instruction.sources]
    changed: dict[int, int | None] = dict.fromkeys(map(place, instruction.results))
    if access and access.step and place(access.base) in pointers:
        changed.setdefault(place(access.base), pointers[place(access.base)] + access.step)
    elif len(changed) == len(sources) == 1 and sources[0] in pointers and instruction.shift == 0:
        sign = {"add": 1, "sub": -1, "mov": 0}.get(instruction.name)
        if sign is not None:
            changed = dict.fromkeys(changed, pointers[sources[0]] + sign * (instruction.immediate or 0))
    for register, offset in changed.items():
        if offset is None or instruction.in_it:
            pointers.pop(register, None)
        else:
            pointers[register] = offset
