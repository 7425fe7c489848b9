"""What the model of a core must tell."""

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple

from harness.isa.cores import Core
from harness.isa.instruction import Access, Instruction
from harness.timing.predictor import Guess


class OperandCost(enum.IntEnum):
    """The rules by which an instruction's cycles depend on its operands."""

    UDIV = enum.auto()
    SDIV = enum.auto()
    UMULL = enum.auto()
    SMULL = enum.auto()
    UMLAL = enum.auto()
    SMLAL = enum.auto()
    SIGN_CORRECTION = enum.auto()  # of Hazard3's divider
    M7_UDIV = enum.auto()
    M7_SDIV = enum.auto()


class Cost(NamedTuple):
    cycles: int  # a branch counts as not taken, and an instruction with an operand cost as 1
    if_executed: int = 0  # more for an instruction in an IT block whose condition holds; the same on every edge
    wait: int = 0  # how many of `cycles` pass before it starts; -1 if it overlaps the one before


class Timing(abc.ABC):
    """One core at zero wait states."""

    version: int  # raise it whenever a count changes, as a baseline must not be compared across that
    error: float  # the largest that has been seen against a chip, as a share of the chip's cycles, rounded up
    queue_bytes = 0  # how far past an instruction the core fetches while it works; 0 if it waits for every fetch
    guesses = False  # whether it has the predictor of predictor.py
    minds_where_data_lies = False  # whether `Access.in_flash` changes any cost

    def __init__(self, core: Core) -> None:
        self.core = core

    @abc.abstractmethod
    def costs(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> tuple[int, list[Cost]]:
        """What the branch that ends `before` adds if it is `taken`, and the cost of each instruction of `block`.

        Both are straight-line code. `before` is empty at the start of a call, and `block` at its end.
        """

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        """The rule that adds cycles to the instruction according to its operands."""
        return None

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        """What a halfword or a word adds at 1, 2 and 3 bytes past a multiple of 4, on a core that allows that."""
        return 0, 0, 0

    def guess(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> Guess | None:
        """What the branch that ends `before` adds according to its own past."""
        return None


def cost_of(instruction: Instruction, wait: int, cycles: int) -> Cost:
    """An instruction that starts `wait` cycles late and runs for `cycles`, or for one if IT skips it."""
    return Cost(wait + 1, cycles - 1, wait) if instruction.in_it else Cost(wait + cycles, 0, wait)


def split_transfers(access: Access) -> tuple[int, int, int]:
    """The unaligned cycles of a core that splits an access into aligned ones, at a cycle each (DDI 0439D, 3.3.2)."""
    return (2, 1, 2) if access.nbytes == 4 else (1, 0, 1)


def divide_cost(instruction: Instruction) -> OperandCost | None:
    return OperandCost[instruction.name.upper()] if instruction.name in ("udiv", "sdiv") else None
