"""What a decoder tells of an instruction.

The names are Arm's. RISC-V's decoder uses them too wherever the meaning is the same, and `cb` for all instructions that
compare and branch.
"""

from dataclasses import dataclass
from typing import NamedTuple

SP, LR, PC = 13, 14, 15  # on Arm
S0 = 32  # single-precision registers are numbered from here

BRANCHES = {"b", "bl", "bx", "blx", "bxns", "blxns", "cb", "cbz", "cbnz", "tbb", "tbh"}

# For EQ, CS, MI, VS, HI, GE, GT and AL, bit NZCV says whether the condition holds (DDI 0403E, A7.3).
_HOLDS = (0xF0F0, 0xCCCC, 0xFF00, 0xAAAA, 0x0C0C, 0xAA55, 0x0A05, 0xFFFF)
ALWAYS = _HOLDS[-1]


class RegisterOperand(NamedTuple):
    """A register as an operand. A double-precision one has the number of its lower half."""

    number: int
    is_double: bool = False
    shift: str = "lsl"  # or lsr, asr, ror or rrx
    amount: int = 0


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
    in_flash: bool = False  # as decoded, only a literal is; the cycle model works out the rest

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
    word: int  # its encoding; the first halfword of a 32-bit Thumb instruction is the upper one
    variant: str = ""  # what the name leaves open: the types of a float instruction, or RISC-V's own name
    in_it: bool = False  # it belongs to an IT block
    condition: int | None = None  # the architecture's number, 0 for EQ
    operands: tuple[RegisterOperand | int, ...] = ()  # as an assembler lists them, but for the address of an access
    results: tuple[int, ...] = ()  # registers written, but for a base that is written back
    sources: tuple[int, ...] = ()  # registers named as data, in order
    immediate: int | None = None
    shift: int | None = 0  # the left shift of the last source; None for any other kind of shift
    access: Access | None = None
    table: Access | None = None  # what a table branch reads
    sets_flags: bool = False
    extension: str = ""  # the RISC-V extension that it belongs to, if that is none of I, M, A and C

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def is_branch(self) -> bool:
        return self.name in BRANCHES or PC in self.results

    @property
    def target(self) -> int | None:
        """Where it branches to, if the instruction itself says so."""
        return (self.immediate or 0) & 0xFFFF_FFFF if self.name in ("b", "bl", "cb", "cbz", "cbnz") else None

    @property
    def literal_address(self) -> int | None:
        """Where a PC-relative load reads."""
        return (self.address + 4 & -4) + self.access.offset if self.access and self.access.base == PC else None

    @property
    def is_float(self) -> bool:
        return self.name.startswith("v")

    @property
    def runs_on(self) -> int:
        """A mask of 16 bits, one for each value of the flags NZCV, that says whether its condition holds."""
        if self.condition is None:
            return ALWAYS
        return _HOLDS[self.condition >> 1] ^ (ALWAYS if self.condition & 1 else 0)


Block = tuple[Instruction, ...]
