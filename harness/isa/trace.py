"""A trace: every instruction that some rows ran, with the values that it read.

The emulator writes a trace. The checks read it to explain a failure, and to see what a counter is compared with.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.isa.instruction import PC, S0, Instruction
from harness.isa.instruction_set import InstructionSet, place

# An entry is a row of 32-bit words: the instruction's address, then the registers that `traced_places` lists.
ENTRY_WORDS = 6
ACCESS_WORD = 5  # in the entry of a load or a store, this word is the lowest address that it reaches
STARTS_ROW = 1  # is added to the address in the first entry of each row

# The starts of the names of the instructions that read the registers which they write.
_READ_THEIR_RESULTS = ("movt", "bfi", "bfc", "umlal", "umaal", "smlal", "smlsld", "vml", "vnml", "vfm", "vfnm")


class Home(NamedTuple):
    """The register, or the memory, in which the firmware leaves some bytes of a row's record of results."""

    offset: int  # of those bytes in the record
    nbytes: int
    register: int | None  # its place in the register file; None if they lie at `address`
    address: int = 0


@dataclass(frozen=True, eq=False)
class Trace:
    """An entry for each instruction that ran, in order. A whole trace leaves out interrupt handlers."""

    entries: NDArray[np.uint32]  # what an IT block skips has none
    instructions: Mapping[int, Instruction]  # by address; it may hold some that did not run
    isa: InstructionSet
    homes: list[Home]


def traced_places(isa: InstructionSet, instruction: Instruction) -> list[int]:
    """Return the places of the registers whose values an instruction's entry holds, as they were before it ran.

    A branch that may be a call has the first four argument registers. After them comes the register with its target,
    or else, on Arm, the first float argument.
    """
    sources = [place(register) for register in instruction.sources if register != PC]
    if access := instruction.access or instruction.table:
        addressing = [place(register) for register in sorted(access.address_registers) if register != PC]
        return list(dict.fromkeys(addressing + sources))[: ACCESS_WORD - 1]
    if instruction.name in ("b", "bl", "bx", "blx") and (instruction.condition is None or instruction.in_it):
        first = isa.arguments[0]
        if not sources and isa.traits.float_arguments:
            sources = [S0]
        return [*range(first, first + 4), *sources]
    if instruction.name.startswith(_READ_THEIR_RESULTS):
        sources += map(place, instruction.results)
    return list(dict.fromkeys(sources))[: ENTRY_WORDS - 1]
