"""Hazard3, the RISC-V core of the RP2350: two bus ports, fast multiplier, two divide bits a cycle, branch predictor.

Source: doc/sections/instruction_timings.adoc of Wren6991/Hazard3, and where that is silent or differs, the behaviour
of its Verilog at v1.0.1 (hazard3_core.v, hazard3_frontend.v and hazard3_muldiv_seq.v).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.isa.instruction import Instruction
from harness.isa.riscv import ATOMIC
from harness.timing.model import Cost, OperandCost, Timing

_Code = Sequence[Instruction]

_CYCLES = {"div": 19, "divu": 19, "rem": 19, "remu": 19, "amo": 4, "fence.i": 2, "mret": 3}
_BUFFER_HALFWORDS = 3
UNSEEN = 0  # in place of a level: the predictor does not act on the block's branch


class BranchOutcome(NamedTuple):
    cycles: int
    level: int  # how many halfwords are buffered as the next block starts, if its own branch is predicted


class Hazard3(Timing):
    version = 4
    error = 0.01

    def costs(self, before: _Code, block: _Code, taken: bool) -> tuple[int, list[Cost]]:
        """A backward branch is left to `outcomes`. A function pays for its own start if that lies in two words."""
        costs = _costs(() if taken else before, block)
        if _straddles(block) and (not before or before[-1].name == "fence.i"):
            costs[0] = Cost(costs[0].cycles + 1, 0, 1)
        return 1 + _straddles(block) if taken and not loops_back(before) else 0, costs

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        return OperandCost.SIGN_CORRECTION if instruction.name in ("div", "rem") else None

    def outcomes(self, before: _Code, block: _Code, taken: bool) -> list[BranchOutcome]:
        """For each level that `before` may have started with. Empty where the predictor has no say.

        It predicts the last backward branch that was taken, until that falls through.
        """
        if not (loops_back(before) or loops_back(block)):
            return []
        jumped = BranchOutcome((1 + _straddles(block)) * loops_back(before), _level_after_jump(block))
        if not loops_back(before):
            return [jumped if taken or not before else _run_on(before, block, None)] * (_BUFFER_HALFWORDS + 1)
        levels = range(1, _BUFFER_HALFWORDS + 1)
        if taken:
            return [jumped, *(_run_on(before, block, level) for level in levels)]
        return [_run_on(before, block, None), *(jumped for _ in levels)]


def sign_cycles(dividend: int) -> int:
    """What a signed divide adds for its dividend, an unsigned word. The emulator compiles this with Numba."""
    return dividend >> 31


def predict(outcomes: int, branch: int, taken: bool, predicted: Any, level: Any) -> tuple[Any, Any, Any]:
    """Step the predictor along an edge. It gives the cycles, then the predicted branch and the level afterwards.

    `outcomes` has four bits for each level, and `branch` is the address of the backward branch that the edge leaves, or
    1. There is no `if`, so that the translator can run this on its symbolic values, as Numba runs it on numbers.
    """
    level = level * (predicted == branch)
    outcome = outcomes >> 4 * level
    return outcome & 3, branch * taken + predicted * (level == UNSEEN) * (1 - taken), outcome >> 2 & 3


def loops_back(block: _Code) -> bool:
    return bool(block) and block[-1].name == "cb" and (block[-1].immediate or 0) % 2**32 < block[-1].address


def _straddles(block: _Code) -> bool:
    """A jump takes a cycle to fetch its target, and another if that lies in two words."""
    return bool(block) and block[0].size == 4 and block[0].address & 2 != 0


def _costs(before: _Code, block: _Code) -> list[Cost]:
    costs = []
    for last, instruction in zip([before[-1] if before else None, *block], block, strict=False):
        wait = int(last is not None and _waits(last, instruction))
        costs.append(Cost(wait + _cycles(instruction), 0, wait))
    return costs


def _cycles(instruction: Instruction) -> int:
    """Zcmp's instructions run as a series of plain ones: one for each register, and one for the stack pointer."""
    if instruction.extension != "zcmp":
        return _CYCLES.get(instruction.name, 1)
    if instruction.access is None:
        return 2
    words = instruction.access.words
    waits_for_ra = instruction.variant == "popret" and words == 1
    return 1 + words + (waits_for_ra or instruction.variant == "popretz")


def _waits(last: Instruction, instruction: Instruction) -> bool:
    """What comes from the bus is a cycle late, but for the data of a store. Exclusive accesses do not overlap."""
    if last.name not in ("ldr", "lr", "sc"):
        return False
    needed = {*(() if instruction.name == "str" else instruction.sources)}
    needed |= instruction.access.address_registers if instruction.access else set()
    return not needed.isdisjoint(last.results) or (last.name != "ldr" and instruction.name in ATOMIC)


def _level_after_jump(block: _Code) -> int:
    """The predictor does not look at the first word that is fetched."""
    if not loops_back(block) or block[-1].address >> 2 == block[0].address >> 2:
        return UNSEEN
    return 2 if block[0].address & 2 == 0 else 3 if block[0].size == 4 else 1


def _fetches(start: int, end: int) -> Iterator[int]:
    """The useful halfwords in each word."""
    return ((min(word + 4, end) - max(word, start)) // 2 for word in range(start & -4, end, 4))


def _run_on(before: _Code, block: _Code, level: int | None) -> BranchOutcome:
    """Follow the buffer from `before` into `block`, with no jump between. It takes in one fetched word a cycle.

    With a `level`, the branch between them is predicted, and the fetcher joins the two pieces.
    """
    if level is None:
        level, pieces = 2 + (before[0].address >> 1 & 1), [(before[0].address, block[-1].end if block else 0)]
    else:
        pieces = [(code[0].address, code[-1].end) for code in (before, block) if code]
    if not block:
        return BranchOutcome(0, UNSEEN)
    again = (block[-1].immediate or 0) % 2**32 if loops_back(block) else block[-1].end
    words = itertools.chain(*(_fetches(*piece) for piece in pieces), _fetches(again, again + 16))
    held = 0
    while held < level:
        held += next(words)
    coming = next(words)

    def step(used: int) -> None:
        nonlocal held, coming
        held -= used
        if held + coming <= _BUFFER_HALFWORDS:
            held, coming = held + coming, next(words, 2)

    for instruction, cost in zip(before, _costs((), before), strict=True):
        for _ in range(cost.cycles - 1):
            step(0)
        step(instruction.size // 2)
    starved = held < block[0].size // 2
    if starved:
        step(0)
    return BranchOutcome(int(starved), held)
