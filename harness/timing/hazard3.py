"""The cycle model of Hazard3, the RISC-V core of the RP2350.

It is configured as in that chip: two bus ports, the fast multiplier, two divide bits a cycle and the branch predictor.

The predictor remembers only the last backward branch that was taken, and predicts it until it falls through. Whether a
predicted branch costs nothing depends on the level: how many halfwords the fetcher has buffered as the branch's block
starts. So the state that passes from edge to edge is the address of the predicted branch, and the level.

Source: doc/sections/instruction_timings.adoc of Wren6991/Hazard3, and where that is silent or differs, the behaviour
of its Verilog at v1.0.1 (hazard3_core.v, hazard3_frontend.v and hazard3_muldiv_seq.v).
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.isa.instruction import Instruction
from harness.isa.riscv import ATOMIC
from harness.timing.model import Cost, OperandCost, Prediction, StraightCode, Timing

_CYCLES = {"div": 19, "divu": 19, "rem": 19, "remu": 19, "amo": 4, "fence.i": 2, "mret": 3}  # where they are not 1
_BUFFER_HALFWORDS = 3
_UNSEEN = 0  # in place of a level: the predictor does not act on the block's branch
_NO_BRANCH = 1  # in place of a branch's address, which is never odd


class _Outcome(NamedTuple):
    """What an edge comes to for one state of the predictor."""

    cycles: int
    level: int  # at the start of the block that is entered


class Hazard3(Timing):
    """Hazard3, whose pipeline has three stages."""

    version = 4
    error = 0.01

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        costs = _costs(() if taken else before, block)
        # Where no jump has paid for a first instruction that lies in two words, the block does.
        if _starts_in_two_words(block) and (not before or before[-1].name == "fence.i"):
            costs[0] = Cost(costs[0].cycles + 1, wait=1)
        if taken and not _loops_back(before):  # a backward branch is left to `prediction`
            return _jump_cycles(block), costs
        return 0, costs

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        return OperandCost.SIGN_CORRECTION if instruction.name in ("div", "rem") else None

    def prediction(self, before: StraightCode, block: StraightCode, taken: bool) -> Prediction | None:
        if not (_loops_back(before) or _loops_back(block)):
            return None
        outcomes = _outcomes(before, block, taken)
        packed = sum((cycles | level << 2) << (4 * number) for number, (cycles, level) in enumerate(outcomes))
        if _loops_back(before):
            return Prediction(packed, before[-1].address, taken)
        return Prediction(packed, _NO_BRANCH, False)


def sign_cycles(dividend: int) -> int:
    """Return the cycles that a signed divide adds for its dividend, which is given as an unsigned word."""
    return dividend >> 31


def predict(outcomes: int, branch: int, taken: bool, predicted: Any, level: Any) -> tuple[Any, Any, Any]:
    """Step the predictor along an edge, and return the cycles, then the predicted branch and the level afterwards.

    `outcomes` has four bits for each level: two for the cycles, and above them two for the next level. `branch` is the
    address of the backward branch that the edge leaves, or `_NO_BRANCH`. Conditions are written as factors of 0 or 1,
    so that the translator can run this on its symbolic values, as Numba runs it on numbers.
    """
    level = level * (predicted == branch)
    outcome = outcomes >> (4 * level)
    still_predicted = predicted * (level == _UNSEEN) * (1 - taken)
    return outcome & 3, branch * taken + still_predicted, outcome >> 2 & 3


def _loops_back(block: StraightCode) -> bool:
    """Return whether the block ends in a conditional branch that leads backward."""
    return bool(block) and block[-1].name == "cb" and (block[-1].target or 0) < block[-1].address


def _starts_in_two_words(block: StraightCode) -> bool:
    return bool(block) and block[0].size == 4 and block[0].address % 4 == 2


def _jump_cycles(block: StraightCode) -> int:
    """Return the cycles in which a jump fetches the first instruction of a block: one for each word."""
    return 2 if _starts_in_two_words(block) else 1


def _costs(before: StraightCode, block: StraightCode) -> list[Cost]:
    """Return the cost of each instruction of `block`, which follows `before` with no jump between."""
    costs = []
    last = before[-1] if before else None
    for instruction in block:
        wait = 1 if last and _waits(last, instruction) else 0
        costs.append(Cost(wait + _cycles(instruction), wait=wait))
        last = instruction
    return costs


def _cycles(instruction: Instruction) -> int:
    if instruction.extension != "zcmp":
        return _CYCLES.get(instruction.name, 1)
    # Zcmp's instructions run as a series of plain ones: one for each register, and one for the stack pointer.
    if instruction.access is None:
        return 2
    cycles = instruction.access.words + 1
    waits_for_ra = instruction.variant == "popret" and instruction.access.words == 1
    return cycles + 1 if waits_for_ra or instruction.variant == "popretz" else cycles


def _waits(last: Instruction, instruction: Instruction) -> bool:
    """Return whether an instruction waits a cycle for the one before.

    A value from the bus is a cycle late, unless it is only the data of a store. Exclusive accesses do not overlap.
    """
    if last.name not in ("ldr", "lr", "sc"):
        return False
    needed = set() if instruction.name == "str" else set(instruction.sources)
    if instruction.access:
        needed |= instruction.access.address_registers
    return not needed.isdisjoint(last.results) or (last.name != "ldr" and instruction.name in ATOMIC)


def _outcomes(before: StraightCode, block: StraightCode, taken: bool) -> list[_Outcome]:
    """Return an edge's outcome for each level that `before` may have started with, from `_UNSEEN` up."""
    levels = range(1, _BUFFER_HALFWORDS + 1)
    if not _loops_back(before):  # the level has no say, and `costs` has paid for any jump
        outcome = _Outcome(0, _level_after_jump(block)) if taken or not before else _run_on(before, block, None)
        return [outcome] * (1 + len(levels))
    mispredicted = _Outcome(_jump_cycles(block), _level_after_jump(block))
    if taken:
        return [mispredicted, *(_run_on(before, block, level) for level in levels)]
    return [_run_on(before, block, None), *(mispredicted for _ in levels)]


def _level_after_jump(block: StraightCode) -> int:
    # The predictor does not look at the first word that is fetched.
    if not _loops_back(block) or block[-1].address >> 2 == block[0].address >> 2:
        return _UNSEEN
    if block[0].address % 4 == 0:
        return 2
    return 3 if block[0].size == 4 else 1


def _run_on(before: StraightCode, block: StraightCode, level: int | None) -> _Outcome:
    """Follow the fetcher's buffer from `before` into `block`, with no jump between.

    With a `level`, the branch between the two is predicted, and the fetcher joins them. With None, they are neighbours.
    """
    if not block:
        return _Outcome(0, _UNSEEN)
    if level is None:
        level = 2 if before[0].address % 4 == 0 else 3
        fetches = [_halfwords(before[0].address, block[-1].end)]
    else:
        fetches = [_halfwords(code[0].address, code[-1].end) for code in (before, block)]
    onward = (block[-1].target or 0) if _loops_back(block) else block[-1].end
    buffer = _FetchBuffer(itertools.chain(*fetches, _halfwords(onward, onward + 16)), level)

    for instruction, cost in zip(before, _costs((), before), strict=True):
        for _ in range(cost.cycles - 1):
            buffer.pass_cycle(used=0)
        buffer.pass_cycle(used=instruction.size // 2)
    if buffer.level >= block[0].size // 2:
        return _Outcome(0, buffer.level)
    buffer.pass_cycle(used=0)
    return _Outcome(1, buffer.level)


def _halfwords(start: int, end: int) -> Iterator[int]:
    """Yield the number of useful halfwords in each word that is fetched for the code between two addresses."""
    for word in range(start & ~3, end, 4):
        yield (min(word + 4, end) - max(word, start)) // 2


class _FetchBuffer:
    """The halfwords that wait to be decoded. It takes in one fetched word a cycle, if that fits."""

    def __init__(self, fetches: Iterator[int], least_level: int) -> None:
        self._fetches = fetches
        self.level = 0
        while self.level < least_level:
            self.level += next(fetches)
        self._coming = next(fetches)

    def pass_cycle(self, used: int) -> None:
        self.level -= used
        if self.level + self._coming <= _BUFFER_HALFWORDS:
            self.level += self._coming
            self._coming = next(self._fetches, 2)
