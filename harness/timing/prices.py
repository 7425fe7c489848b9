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
from harness.timing.model import Cost, OperandCost, Prediction
from harness.timing.predictor import GuessTerm

# Outside a loop of one block, a pointer's memory is taken into account only if this many cycles depend on it.
_LEAST_BY_ADDRESS = 3


class ImageMemory(Protocol):
    """What the cycle model must know of an image's memory."""

    def in_flash(self, address: int) -> bool: ...

    def literal(self, address: int) -> int | None:
        """Return the word at an address, or None if that word can change."""


class InstructionTerms(NamedTuple):
    """What an instruction adds to a price when it executes. It is the same on every edge into its block."""

    if_executed: int  # cycles, for an instruction in an IT block
    by_operands: OperandCost | None
    reads_flash: bool  # it must wait if its address turns out to be in flash
    reaches_ram: bool  # it waits, or changes a cache, if its address turns out to be in a RAM with wait states
    unaligned: int  # the cycles to add for each value of its address's last two bits, in four bits each


class ByAddress(NamedTuple):
    """A term that adds cycles if a register points into flash as the block starts."""

    register: int
    cycles: int


class Fetch(NamedTuple):
    """An instruction that comes from flash with wait states."""

    address: int
    size: int  # in bytes
    cycles_left: int  # from its start to the end of the edge, at zero wait states
    after_jump: bool


@dataclass
class Price:
    """The fixed cycles of an edge, and the terms that an engine evaluates as it takes the edge."""

    charges: list[tuple[int, int]] = field(default_factory=list)  # an instruction's address, and its fixed cycles
    by_address: list[ByAddress] = field(default_factory=list)
    prediction: Prediction | None = None
    guess: GuessTerm | None = None
    fetches: list[Fetch] = field(default_factory=list)

    @property
    def cycles(self) -> int:
        """The sum of the fixed cycles."""
        return sum(cycles for _, cycles in self.charges)


class Prices:
    """The prices of one image's code on one core."""

    def __init__(self, core: Core, memory: ImageMemory) -> None:
        self._timing = timing_for(core)
        self._memory = memory
        self._may_wait = core.may_wait
        self._has_slow_ram = bool(core.ram)
        self._caches_ram = bool(core.ram and core.chip and core.chip.caches_ram)
        self.guesses = self._timing.guesses
        self.queue_bytes = self._timing.queue_bytes

    def of_instructions(self, block: Block) -> list[InstructionTerms]:
        """Return the terms of each instruction of a block."""
        costs = [Cost(0)] * len(block)
        if any(instruction.in_it for instruction in block):  # no other block needs its pipeline run for this
            _, costs = self._timing.costs((), block, False)
        return [self._terms(instruction, cost) for instruction, cost in zip(block, costs, strict=True)]

    def of_edge(self, before: Block, block: Block, taken: bool) -> Price:
        """Return the price of going from `before` into `block`, and of running that.

        `before` is empty where a call or an interrupt starts, and `block` where a call returns. `taken` says whether
        the last instruction of `before` has branched.
        """
        price = Price()
        if taken and not (before and before[-1].is_branch):  # as on a return from a trap
            before = ()
            taken = False
        if not (before or block):
            return price
        traced = None
        if self._timing.minds_where_data_lies and block:
            traced = pointers.trace(block, self._memory.literal)
            sites = {site for site, address in traced.by_constant.items() if self._memory.in_flash(address)}
            block = _reading_flash(block, sites)

        refill, costs = self._timing.costs(before, block, taken)
        if taken:
            price.charges.append((before[-1].address, refill))
        price.charges += [(instruction.address, cost.cycles) for instruction, cost in zip(block, costs, strict=True)]

        if traced:
            price.by_address = self._by_address(before, block, taken, traced, price.cycles)
        price.prediction = self._timing.prediction(before, block, taken)
        price.guess = self._timing.guess(before, block, taken)
        if self._may_wait:
            price.fetches = self._fetches(block, costs, jumped=taken or not before)
        return price

    def _terms(self, instruction: Instruction, cost: Cost) -> InstructionTerms:
        access = instruction.access or instruction.table
        return InstructionTerms(
            if_executed=cost.if_executed,
            by_operands=self._timing.operand_cost(instruction),
            reads_flash=self._may_wait and access is not None and access.loads,
            reaches_ram=access is not None and (self._has_slow_ram if access.loads else self._caches_ram),
            unaligned=self._unaligned(access),
        )

    def _unaligned(self, access: Access | None) -> int:
        if access is None or not access.single or access.nbytes == 1:
            return 0
        if access.base in (SP, PC) and access.index is None and access.offset % access.nbytes == 0:
            return 0  # these two bases are always aligned
        return sum(cycles << (4 * offset) for offset, cycles in enumerate(self._timing.unaligned_cycles(access), 1))

    def _by_address(
        self, before: Block, block: Block, taken: bool, traced: pointers.Pointers, fixed_cycles: int
    ) -> list[ByAddress]:
        """Return a term for each pointer that makes the edge cost more than `fixed_cycles` if it points into flash."""
        is_loop = block[-1].name == "b" and block[-1].target == block[0].address
        least = 1 if is_loop and traced.by_register.keys() <= traced.stepped else _LEAST_BY_ADDRESS
        terms = []
        for register, sites in traced.by_register.items():
            refill, costs = self._timing.costs(before, _reading_flash(block, sites), taken)
            added = refill + sum(cost.cycles for cost in costs) - fixed_cycles
            if added >= least:
                terms.append(ByAddress(register, added))
        return terms

    def _fetches(self, block: Block, costs: Sequence[Cost], jumped: bool) -> list[Fetch]:
        fetches = []
        cycles_left = sum(cost.cycles for cost in costs)
        for instruction, cost in zip(block, costs, strict=True):
            is_first = instruction is block[0]
            is_upper_halfword = instruction.size == 2 and instruction.address % 4 == 2
            # Without a queue, an instruction that came in one word with the last changes nothing.
            came_with_last = is_upper_halfword and not is_first and not self.queue_bytes
            if self._memory.in_flash(instruction.address) and not came_with_last:
                fetches.append(
                    Fetch(instruction.address, instruction.size, cycles_left - cost.wait, jumped and is_first)
                )
            cycles_left -= cost.cycles
        return fetches


def _reading_flash(block: Block, sites: set[int]) -> Block:
    """Return a copy of the block in which the loads at these addresses are marked as reading flash."""

    def marked(instruction: Instruction) -> Instruction:
        if instruction.access is None or instruction.address not in sites:
            return instruction
        return replace(instruction, access=replace(instruction.access, in_flash=True))

    return tuple(map(marked, block))
