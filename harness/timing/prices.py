"""Price an edge: the way from one basic block into the next, with the branch that leads there and the block entered.

A price is a fixed number of cycles, plus terms that depend on what happens when the edge runs. Both engines evaluate
the same terms, so neither knows anything about a core.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from harness.isa.cores import Core
from harness.isa.instruction import PC, SP, Access, Block, Instruction
from harness.timing import pointers, timing_for
from harness.timing.hazard3 import Hazard3, loops_back
from harness.timing.model import Cost, OperandCost
from harness.timing.predictor import Guess

# Outside a loop of one block, a pointer's memory is taken into account only if this many cycles depend on it.
_LEAST_BY_ADDRESS = 3


class ImageMemory(Protocol):
    """What the model must know of an image's memory."""

    def in_flash(self, address: int) -> bool: ...

    def literal(self, address: int) -> int | None:
        """The word at an address, or None if it can change."""


class InstructionTerms(NamedTuple):
    """What an instruction adds when it executes. It is the same on every edge into its block."""

    if_executed: int  # cycles, for an instruction in an IT block
    by_operands: OperandCost | None
    reads_flash: bool  # it must wait if its address turns out to be in flash
    reaches_ram: bool  # it matters if its address turns out to be in a RAM with wait states
    unaligned: int  # the cycles to add for each value of its address's last two bits, in four bits each


class ByAddress(NamedTuple):
    """Cycles to add if a register points into flash as the block starts."""

    register: int
    cycles: int


class Prediction(NamedTuple):
    """The constant arguments of `hazard3.predict`."""

    outcomes: int
    branch: int
    taken: bool


class Fetch(NamedTuple):
    """An instruction that comes from flash with wait states."""

    address: int
    size: int
    cycles_left: int  # from its start to the end of the edge, at zero wait states
    after_jump: bool


@dataclass
class Price:
    charges: list[tuple[int, int]] = field(default_factory=list)  # an instruction's address, and its fixed cycles
    by_address: list[ByAddress] = field(default_factory=list)
    prediction: Prediction | None = None
    guess: Guess | None = None
    fetches: list[Fetch] = field(default_factory=list)

    @property
    def cycles(self) -> int:
        return sum(cycles for _, cycles in self.charges)


class Prices:
    """The prices of one image's code on one core."""

    def __init__(self, core: Core, flash: ImageMemory) -> None:
        self._timing = timing_for(core)
        self._flash = flash
        self._waits = core.may_wait
        self._has_slow_ram = bool(core.ram)
        self._caches_ram = bool(core.ram and core.chip and core.chip.caches_ram)
        self.guesses = self._timing.guesses
        self.queue_bytes = self._timing.queue_bytes

    def of_instructions(self, block: Block) -> list[InstructionTerms]:
        conditional = any(instruction.in_it for instruction in block)
        costs = self._timing.costs((), block, False)[1] if conditional else [Cost(0)] * len(block)
        terms = []
        for instruction, cost in zip(block, costs, strict=True):
            access = instruction.access or instruction.table
            reads = self._waits and access is not None and access.loads
            reaches_ram = access is not None and (self._has_slow_ram if access.loads else self._caches_ram)
            by_operands = self._timing.operand_cost(instruction)
            terms.append(InstructionTerms(cost.if_executed, by_operands, reads, reaches_ram, self._unaligned(access)))
        return terms

    def _unaligned(self, access: Access | None) -> int:
        if access is None or not access.single or access.nbytes == 1:
            return 0
        if access.base in (SP, PC) and access.index is None and access.offset % access.nbytes == 0:
            return 0
        return sum(cycles << 4 * offset for offset, cycles in enumerate(self._timing.unaligned_cycles(access), 1))

    def of_edge(self, before: Block, block: Block, taken: bool) -> Price:
        """`before` is empty where a call or an interrupt starts, and `block` where a call returns.

        `taken` says whether the last instruction of `before` has branched.
        """
        price = Price()
        if taken and not (before and before[-1].is_branch):  # as on a return from a trap
            before, taken = (), False
        if not (before or block):
            return price
        traced = None
        if self._timing.minds_where_data_lies and block:
            traced = pointers.trace(block, self._flash.literal)
            block = _reading_flash(block, {site for site, at in traced.by_constant.items() if self._flash.in_flash(at)})

        refill, costs = self._timing.costs(before, block, taken)
        if taken:
            price.charges.append((before[-1].address, refill))
        price.charges += [(instruction.address, cost.cycles) for instruction, cost in zip(block, costs, strict=True)]

        if traced:
            loops = block[-1].name == "b" and block[-1].target == block[0].address
            least = 1 if loops and traced.by_register.keys() <= traced.stepped else _LEAST_BY_ADDRESS
            for register, sites in traced.by_register.items():
                refill, in_flash = self._timing.costs(before, _reading_flash(block, sites), taken)
                if (more := refill + sum(cost.cycles for cost in in_flash) - price.cycles) >= least:
                    price.by_address.append(ByAddress(register, more))
        if isinstance(self._timing, Hazard3) and (outcomes := self._timing.outcomes(before, block, taken)):
            table = sum((cycles | level << 2) << 4 * number for number, (cycles, level) in enumerate(outcomes))
            backward = loops_back(before)
            price.prediction = Prediction(table, before[-1].address if backward else 1, taken and backward)
        price.guess = self._timing.guess(before, block, taken)
        if self._waits:
            price.fetches = self._fetches(block, costs, jumped=taken or not before)
        return price

    def _fetches(self, block: Block, costs: Sequence[Cost], jumped: bool) -> list[Fetch]:
        fetches = []
        left = sum(cost.cycles for cost in costs)
        for instruction, cost in zip(block, costs, strict=True):
            address, first = instruction.address, instruction is block[0]
            came_with_last = not self.queue_bytes and not first and (address % 4, instruction.size) == (2, 2)
            if self._flash.in_flash(address) and not came_with_last:
                fetches.append(Fetch(address, instruction.size, left - cost.wait, jumped and first))
            left -= cost.cycles
        return fetches


def _reading_flash(block: Block, sites: set[int]) -> Block:
    def marked(instruction: Instruction) -> Instruction:
        if instruction.access is None or instruction.address not in sites:
            return instruction
        return replace(instruction, access=replace(instruction.access, in_flash=True))

    return tuple(map(marked, block))
