"""The interface that the cycle model of each core implements, and the rules that several cores share."""

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple

from harness.isa.cores import Core
from harness.isa.instruction import Access, Instruction
from harness.timing.predictor import GuessTerm

StraightCode = Sequence[Instruction]  # instructions that run one after the other; only the last may branch


class OperandCost(enum.IntEnum):
    """The rules by which an instruction's cycles depend on its operands. `terms.by_operands` evaluates them."""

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
    """The cycles of one instruction among its neighbours."""

    cycles: int  # a branch counts as not taken, and an instruction with an `OperandCost` as 1
    if_executed: int = 0  # more cycles for an instruction in an IT block whose condition holds; the same on every edge
    wait: int = 0  # how many of `cycles` pass before it starts; -1 if it overlaps the instruction before


class Prediction(NamedTuple):
    """The term of an edge for Hazard3's predictor. Its fields are the constant arguments of `hazard3.predict`."""

    outcomes: int
    branch: int
    taken: bool


class Timing(abc.ABC):
    """The pipeline of one core at zero wait states.

    Several methods take an edge: the block `before`, the `block` that is entered, and whether the branch that ends
    `before` was `taken`. `before` is empty at the start of a call, and `block` at its end.
    """

    version: int  # raise it whenever a count changes, so that no baseline is compared across the change
    # The largest error that has been seen against a chip, as a share of the chip's cycles, rounded up. It was measured
    # at zero wait states, or behind a cache where the core's chips have one.
    error: float
    queue_bytes = 0  # how far past an instruction the core fetches while it works; 0 if it waits for every fetch
    guesses = False  # whether it has the branch predictor of predictor.py
    minds_where_data_lies = False  # whether `Access.in_flash` changes any cost

    def __init__(self, core: Core) -> None:
        self.core = core

    @abc.abstractmethod
    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        """Return the cycles that the branch of an edge adds by being taken, and the cost of each of `block`."""

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        """Return the rule that adds cycles to the instruction according to its operands, if there is one."""
        return None

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        """Return the cycles that a halfword or a word adds at 1, 2 and 3 bytes past a multiple of 4."""
        return 0, 0, 0

    def guess(self, before: StraightCode, block: StraightCode, taken: bool) -> GuessTerm | None:
        """Return an edge's term for a predictor that remembers every branch, if it has such a term."""
        return None

    def prediction(self, before: StraightCode, block: StraightCode, taken: bool) -> Prediction | None:
        """Return an edge's term for a predictor that remembers only the last loop, if it has such a term."""
        return None


def cost_of(instruction: Instruction, wait: int, cycles: int) -> Cost:
    """Return the cost of an instruction that starts `wait` cycles late and takes `cycles`, or one if IT skips it."""
    if instruction.in_it:
        return Cost(wait + 1, if_executed=cycles - 1, wait=wait)
    return Cost(wait + cycles, wait=wait)


def split_transfers(access: Access) -> tuple[int, int, int]:
    """Return the unaligned cycles of a core that splits an access into aligned ones (DDI 0439D, 3.3.2)."""
    return (2, 1, 2) if access.nbytes == 4 else (1, 0, 1)
