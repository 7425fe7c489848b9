"""The plan of a call, which says where each piece of its data goes. It is all that a target needs to make the call.

A *piece* is an argument, or what a field of an argument points at, or a variable that is set or read with the call.
Pieces go by their *number*, which is their index in `Plan.arguments`. Their data travels in three kinds of record: a
*row* with the inputs of one call, the *constants* that all rows share, and a *result* for each row.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import MAX_BUFFER_BYTES, Array
from harness.errors import HarnessError
from harness.firmware.abi import ABIS, Locations, Slot, round_up
from harness.firmware.image import Function

# A result starts with these counts. The return value follows at VALUE_OFFSET, and then the outputs.
_COUNTS = {"cycles": "i8", "instructions": "i8", "stack": "i4", "new_branches": "i4"}
VALUE_OFFSET = 24

_RESULT_POSITION = -1  # of the hidden first argument that points at a struct which is returned in memory
_BYTES_BY_VALUE = 1024  # allowed beyond the limit on buffers, so that a buffer of just that size can have company
_MOST_PLANS = 1024  # that are kept for one function


class Role(enum.IntEnum):
    """Where the data of a piece comes from or goes to."""

    INPUT = enum.auto()  # comes from each row of the batch
    OUTPUT = enum.auto()  # goes into each result
    CONSTANT = enum.auto()  # comes from the constants
    SCRATCH = enum.auto()  # is neither sent nor returned


class Within(NamedTuple):
    """A place in another piece's data, or in the firmware's own memory."""

    piece: int | None  # None for the firmware's memory
    offset: int  # in bytes from the start of that piece, or else an address


class InnerPointer(NamedTuple):
    """A pointer in the data of one piece to some place in the buffer of another."""

    piece: int  # the one that holds the pointer
    at: int  # the pointer's offset in that piece, in bytes
    offset: int  # of the place in the buffer


class Form(NamedTuple):
    """All that a plan depends on in one piece: its size and how it is passed, but not its data."""

    name: str
    role: Role
    nbytes: int
    position: int | None = None  # among the parameters; None if it, or the pointer to it, lies at `within`
    slot: Slot | None = None  # of what is passed by value
    by_pointer: bool = False  # it has a buffer of its own
    read_only: bool = False
    within: Within = Within(None, 0)
    item_bytes: int = 1  # of each number of an Input or Output at a variable, which may be a peripheral's register
    skew: int = 0  # its own buffer starts this many bytes past a multiple of 8
    links: tuple[InnerPointer, ...] = ()  # pointers into its buffer, besides any that `position` or `within` gives


@dataclass(frozen=True, eq=False)
class Argument:
    """A piece with its place in the call."""

    form: Form
    words: Locations  # where it, or the pointer to it, is passed; empty if it is no parameter
    offset: int  # in bytes, of its data in a row, a result or the constants, by its role


@dataclass(frozen=True, eq=False)
class Plan:
    """How to call one function with arguments of given types and sizes."""

    function: Function
    arguments: tuple[Argument, ...]
    stacked_bytes: int  # that the arguments take on the stack, with padding
    value_words: Locations  # empty for void, and where the value comes back in the buffer of the last argument
    value_bytes: int
    row_bytes: int
    result: np.dtype[Any]  # has a field for each count, and room for the return value and the outputs
    word_bytes: int
    # Every row finds these bytes just below its stack pointer, and other leftovers in the registers that it is not
    # given. A target that cannot place them uses other bytes that are not zero.
    dead_stack: bytes = b""

    @property
    def buffers(self) -> list[Argument]:
        """The pieces for which the target must find room."""
        return [argument for argument in self.arguments if argument.form.by_pointer]

    @property
    def in_place(self) -> list[Argument]:
        """The inputs and outputs that lie in a variable, or in another argument's buffer."""
        return [each for each in self.arguments if each.form.position is None and not each.form.by_pointer]

    def joined(self, results: Iterable[Array]) -> Array:
        """Return several arrays of results as one. They are joined as bytes, as NumPy would keep only the counts."""
        return np.concatenate([part.view(np.uint8) for part in results]).view(self.result)

    def address(self, argument: Argument, buffers: Mapping[Argument, int]) -> int:
        """Return the address of an argument's data, given the addresses at which a target has placed the buffers."""
        if argument.form.by_pointer:
            return buffers[argument]
        parent, offset = argument.form.within
        return offset if parent is None else buffers[self.arguments[parent]] + offset

    def pointers(self, role: Role, buffers: Mapping[Argument, int]) -> list[tuple[int, Array]]:
        """Return the fields in the data of a role that point into the buffers: each one's offset, and its bytes."""
        found = []
        for argument, address in buffers.items():
            parent, at = argument.form.within
            links = argument.form.links if parent is None else (InnerPointer(parent, at, 0), *argument.form.links)
            for link in links:
                holder = self.arguments[link.piece]
                if holder.form.role is role:
                    pointer = np.frombuffer((address + link.offset).to_bytes(self.word_bytes, "little"), np.uint8)
                    found.append((holder.offset + link.at, pointer))
        return found


def linked(data: Array, pointers: list[tuple[int, Array]]) -> Array:
    """Return rows or constants with the fields from `Plan.pointers` filled in. `data` itself is not changed."""
    data = data.copy() if pointers else data
    for offset, pointer in pointers:
        data[..., offset : offset + len(pointer)] = pointer
    return data


def make_plan(function: Function, forms: tuple[Form, ...], returned: Slot | None, abi: str) -> Plan:
    """Return the plan of a call. Equal calls get the same object, by which a target finds what it has prepared."""
    key = (forms, returned, abi)
    plan: Plan | None = function.plans.get(key)
    if plan is None:
        if len(function.plans) >= _MOST_PLANS:
            function.plans.clear()
        plan = function.plans[key] = _new_plan(function, forms, returned, abi)
    return plan


def _new_plan(function: Function, forms: tuple[Form, ...], returned: Slot | None, abi: str) -> Plan:
    rules = ABIS[abi]
    value_bytes = returned.size if returned else 0
    value_words = rules.place_result(returned) if returned else ()
    if value_words is None:
        forms = (*forms, Form("return value", Role.OUTPUT, value_bytes, _RESULT_POSITION, by_pointer=True))

    passed = sorted((form.position, number) for number, form in enumerate(forms) if form.position is not None)
    places, stacked_bytes = rules.place([forms[number].slot or rules.pointer for _, number in passed])
    words = {number: place for (_, number), place in zip(passed, places, strict=True)}

    total = sum(form.nbytes for form in forms)
    if total > MAX_BUFFER_BYTES + _BYTES_BY_VALUE:
        raise HarnessError(f"the buffers for {function.name} need {total:,} bytes; the limit is {MAX_BUFFER_BYTES:,}")
    ends = dict.fromkeys(Role, 0)  # of the data of each role so far
    ends[Role.OUTPUT] = VALUE_OFFSET + round_up(value_bytes, 8)
    arguments = []
    for number, form in enumerate(forms):
        if form.position == _RESULT_POSITION:
            offset = VALUE_OFFSET
        else:
            offset = ends[form.role]
            ends[form.role] += form.nbytes
        arguments.append(Argument(form, words.get(number, ()), offset))
    return Plan(
        function=function,
        arguments=tuple(arguments),
        stacked_bytes=stacked_bytes,
        value_words=value_words or (),
        value_bytes=value_bytes,
        row_bytes=ends[Role.INPUT],
        result=np.dtype({"names": list(_COUNTS), "formats": list(_COUNTS.values()), "itemsize": ends[Role.OUTPUT]}),
        word_bytes=rules.word.itemsize,
    )
