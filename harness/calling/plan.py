"""Plan where each argument of a call goes."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from harness.calling.aapcs import Aapcs
from harness.calling.avr import Avr
from harness.calling.riscv import Ilp32
from harness.calling.slots import Locations, Slot
from harness.calling.values import MAX_BUFFER_BYTES, Array
from harness.errors import HarnessError
from harness.firmware.image import Function

VALUE_OFFSET = 24  # in a result, after its counts

ABIS: dict[str, Any] = {
    "aapcs": Aapcs(hard_float=False),
    "aapcs-vfp": Aapcs(hard_float=True),
    "avr": Avr(),
    "ilp32": Ilp32(),
}


class Role(enum.IntEnum):
    INPUT = enum.auto()  # comes from each row of the batch
    OUTPUT = enum.auto()
    CONSTANT = enum.auto()
    SCRATCH = enum.auto()


class InnerPointer(NamedTuple):
    """A pointer in another piece's data, to some place in a buffer."""

    piece: int
    at: int  # the pointer's offset in that piece
    offset: int  # of the place in the buffer


class Form(NamedTuple):
    """A piece of a call's data: an argument, or what an argument's field points at, or a variable."""

    name: str
    role: Role
    nbytes: int
    position: int | None = None  # among the parameters; None if it, or the pointer to it, lies at `within`
    slot: Slot | None = None  # of what is passed by value
    by_pointer: bool = False  # it has a buffer of its own
    read_only: bool = False
    within: tuple[int | None, int] = (None, 0)  # another piece's number and an offset, or None and an address
    item_bytes: int = 1
    skew: int = 0  # its own buffer starts this many bytes past a multiple of 8
    links: tuple[InnerPointer, ...] = ()  # pointers into its buffer, besides any that `position` or `within` gives


@dataclass(frozen=True, eq=False)
class Argument:
    form: Form
    words: Locations  # where it, or the pointer to it, is passed
    offset: int  # of its data in an input row, a result row or the constants, by its role


@dataclass(frozen=True, eq=False)
class Plan:
    """How to call one function with arguments of given types and sizes. A target needs nothing else."""

    function: Function
    arguments: tuple[Argument, ...]
    stacked_bytes: int
    value_words: Locations  # empty for void, and where the value comes back in the first output's buffer
    value_bytes: int
    row_bytes: int
    result: np.dtype[Any]  # cycles, instructions, stack bytes and new branches; then the value and the outputs
    word_bytes: int
    # Every row finds these bytes just below its stack pointer, and other leftovers in the registers that it is not
    # given. A target that cannot place them uses other bytes that are not zero.
    dead_stack: bytes = b""

    @property
    def buffers(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.form.by_pointer]

    @property
    def in_place(self) -> list[Argument]:
        """The inputs and outputs that lie in a variable, or in another argument's buffer."""
        return [a for a in self.arguments if a.form.position is None and not a.form.by_pointer]

    def joined(self, results: Iterable[Array]) -> Array:
        """Joined as bytes, since NumPy would keep only the named fields."""
        return np.concatenate([part.view(np.uint8) for part in results]).view(self.result)

    def address(self, argument: Argument, buffers: Mapping[Argument, int]) -> int:
        """Where a target that has placed the buffers has an argument's data."""
        if argument.form.by_pointer:
            return buffers[argument]
        parent, offset = argument.form.within
        return offset if parent is None else buffers[self.arguments[parent]] + offset

    def pointers(self, role: Role, buffers: Mapping[Argument, int]) -> list[tuple[int, Array]]:
        """The fields that point at buffers: each one's offset in the data of a role, and its bytes."""
        found = []
        for argument, address in buffers.items():
            parent, at = argument.form.within
            for link in [*([] if parent is None else [InnerPointer(parent, at, 0)]), *argument.form.links]:
                if self.arguments[link.piece].form.role is role:
                    pointer = np.frombuffer((address + link.offset).to_bytes(self.word_bytes, "little"), np.uint8)
                    found.append((self.arguments[link.piece].offset + link.at, pointer))
        return found


def linked(data: Array, pointers: list[tuple[int, Array]]) -> Array:
    """Rows or constants, with the result of `Plan.pointers` filled in."""
    data = data.copy() if pointers else data
    for offset, pointer in pointers:
        data[..., offset : offset + len(pointer)] = pointer
    return data


@lru_cache(maxsize=1024)
def make_plan(function: Function, forms: tuple[Form, ...], returned: Slot | None, abi: str) -> Plan:
    rules = ABIS[abi]
    word = Slot(rules.word.itemsize, rules.word.itemsize)
    value_words = () if returned is None else rules.place_result(returned)
    if value_words is None:
        assert returned is not None
        forms = (*forms, Form("return value", Role.OUTPUT, returned.size, position=-1, by_pointer=True))
    passed = sorted((form.position, number) for number, form in enumerate(forms) if form.position is not None)
    places, stacked_bytes = rules.place([forms[number].slot or word for _, number in passed])
    words = {number: place for (_, number), place in zip(passed, places, strict=True)}

    ends = dict.fromkeys(Role, 0)
    value_bytes = returned.size if returned else 0
    ends[Role.OUTPUT] = VALUE_OFFSET + value_bytes + -value_bytes % 8
    arguments = []
    for number, form in enumerate(forms):
        arguments.append(
            Argument(form, words.get(number, ()), VALUE_OFFSET if form.position == -1 else ends[form.role])
        )
        ends[form.role] += form.nbytes * (form.position != -1)
    if (total := sum(form.nbytes for form in forms)) > MAX_BUFFER_BYTES + 1024:
        raise HarnessError(f"the buffers for {function.name} need {total:,} bytes; the limit is {MAX_BUFFER_BYTES:,}")
    names, formats = ["cycles", "instructions", "stack", "new_branches"], ["i8", "i8", "i4", "i4"]
    result = np.dtype({"names": names, "formats": formats, "itemsize": ends[Role.OUTPUT]})
    return Plan(
        function, tuple(arguments), stacked_bytes, value_words or (), value_bytes, ends[Role.INPUT], result, word.size
    )
