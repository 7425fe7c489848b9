"""The record in which a decoder describes an instruction, whatever its instruction set.

Instructions go by Arm's names. RISC-V's decoder uses those names too wherever the meaning is the same, and `cb` for all
instructions that compare and branch. Arm's core registers have their own numbers, its single-precision registers are
numbered from `S0`, and RISC-V's registers from `X0`.
"""

from dataclasses import dataclass
from typing import NamedTuple

# Arm's registers with a role.
SP = 13
LR = 14
PC = 15

S0 = 32
X0 = 128  # so that no RISC-V register is taken for one of Arm's

BRANCHES = {"b", "bl", "bx", "blx", "bxns", "blxns", "cb", "cbz", "cbnz", "tbb", "tbh"}
_DIRECT_BRANCHES = ("b", "bl", "cb", "cbz", "cbnz")

# A truth table for each of the conditions EQ, CS, MI, VS, HI, GE, GT and AL. Read the flags NZCV as a number: that bit
# of the table says whether the condition holds (DDI 0403E, A7.3). Each odd condition is the inverse of the one before.
_TRUTH_TABLES = (0xF0F0, 0xCCCC, 0xFF00, 0xAAAA, 0x0C0C, 0xAA55, 0x0A05, 0xFFFF)
ALWAYS = _TRUTH_TABLES[-1]


class RegisterOperand(NamedTuple):
    """A register as an operand, with the shift that is applied to it."""

    number: int  # a double-precision register has the number of its lower half
    is_double: bool = False
    shift: str = "lsl"  # or lsr, asr, ror or rrx
    amount: int = 0  # of the shift, in bits


@dataclass(frozen=True)
class Access:
    """A load or store, whose lowest address is base + (index << shift) + offset."""

    loads: bool
    base: int  # a register, like `index`
    nbytes: int
    offset: int = 0  # in bytes
    index: int | None = None
    shift: int = 0
    single: bool = True  # it moves one core register; any other access needs an address that is a multiple of 4
    step: int = 0  # the bytes that are added to the base afterwards
    in_flash: bool = False  # the decoder knows this only of a literal; the cycle model works out the rest

    @property
    def address_registers(self) -> set[int]:
        return {self.base} if self.index is None else {self.base, self.index}

    @property
    def words(self) -> int:
        """How many words it moves, where a part of a word counts as one."""
        return (self.nbytes + 3) // 4


@dataclass(frozen=True)
class Instruction:
    """One decoded instruction at its address."""

    address: int
    size: int  # in bytes
    name: str  # without the suffixes for a condition, flags and width
    text: str  # as a disassembler shows it
    word: int  # its encoding; the first halfword of a 32-bit Thumb instruction is the upper one
    variant: str = ""  # what the name leaves open: the types of a float instruction, or RISC-V's own name
    in_it: bool = False  # it belongs to an IT block
    condition: int | None = None  # the architecture's number, 0 for EQ
    operands: tuple[RegisterOperand | int, ...] = ()  # as an assembler lists them, without the address of an access
    results: tuple[int, ...] = ()  # the registers that it writes, without a base that is written back
    sources: tuple[int, ...] = ()  # the registers that it names as data, in order
    immediate: int | None = None
    shift: int | None = 0  # the left shift of the last source, in bits; None for any other kind of shift
    access: Access | None = None
    table: Access | None = None  # what a table branch reads
    sets_flags: bool = False
    extension: str = ""  # the RISC-V extension that it belongs to, if that is none of I, M, A and C

    @property
    def end(self) -> int:
        """The address of the next instruction."""
        return self.address + self.size

    @property
    def is_branch(self) -> bool:
        return self.name in BRANCHES or PC in self.results

    @property
    def target(self) -> int | None:
        """The address that it branches to, or None if the encoding holds no such address."""
        if self.name not in _DIRECT_BRANCHES:
            return None
        return (self.immediate or 0) & 0xFFFF_FFFF

    @property
    def literal_address(self) -> int | None:
        """The address that a PC-relative load reads, or None for any other instruction."""
        if self.access is None or self.access.base != PC:
            return None
        return ((self.address + 4) & ~3) + self.access.offset

    @property
    def is_float(self) -> bool:
        return self.name.startswith("v")

    @property
    def runs_on(self) -> int:
        """The truth table of its condition: a mask of 16 bits, one for each value of the flags NZCV."""
        if self.condition is None:
            return ALWAYS
        table = _TRUTH_TABLES[self.condition >> 1]
        return table ^ ALWAYS if self.condition & 1 else table


Block = tuple[Instruction, ...]  # a basic block, as `InstructionSet.block_at` defines it
