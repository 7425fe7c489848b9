"""What a decoder tells of an instruction.

The names are Arm's. RISC-V's decoder uses them too wherever the meaning is the same, and `cb` for all that compare
and branch.
"""

import enum
from dataclasses import dataclass

SP, LR, PC = 13, 14, 15  # on Arm

BRANCHES = {"b", "bl", "bx", "blx", "bxns", "blxns", "cb", "cbz", "cbnz", "tbb", "tbh"}


class OperandCost(enum.IntEnum):
    UDIV = enum.auto()
    SDIV = enum.auto()
    UMULL = enum.auto()
    SMULL = enum.auto()
    UMLAL = enum.auto()
    SMLAL = enum.auto()
    SIGN_CORRECTION = enum.auto()  # of Hazard3's divider


@dataclass(frozen=True)
class Access:
    """A load or store, whose lowest address is base + (index << shift) + offset."""

    loads: bool
    base: int
    index: int | None
    shift: int
    offset: int
    nbytes: int
    single: bool  # one core register; otherwise the address must be a multiple of 4
    step: int  # added to the base afterwards
    in_flash: bool = False  # as decoded, only a literal is; the emulator finds out about the rest

    @property
    def address_registers(self) -> set[int]:
        return {self.base} if self.index is None else {self.base, self.index}

    @property
    def words(self) -> int:
        return (self.nbytes + 3) // 4


@dataclass(frozen=True)
class Instruction:
    address: int
    size: int
    name: str  # without condition, flag and width suffixes
    text: str
    in_it: bool  # it belongs to an IT block
    condition: int | None  # the architecture's number, 0 for EQ
    results: tuple[int, ...] = ()  # registers written, but for a base that is written back
    sources: tuple[int, ...] = ()  # registers named as data, in order
    immediate: int | None = None
    shift: int | None = 0  # the left shift of the last source; None for any other kind of shift
    access: Access | None = None
    sets_flags: bool = False

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def is_branch(self) -> bool:
        return self.name in BRANCHES or PC in self.results

    @property
    def literal_address(self) -> int | None:
        """Where a PC-relative load reads."""
        return (self.address + 4 & -4) + self.access.offset if self.access and self.access.base == PC else None

    @property
    def is_float(self) -> bool:
        return self.name.startswith("v")
