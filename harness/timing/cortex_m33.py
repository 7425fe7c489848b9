"""The cycle model of Cortex-M33.

Source: pipeline measurements on an RP2350, in `pipeline cycle test/doc/cortex_m33.md` of jnk0le/random. What those
leave open is marked as assumed, and is taken from the Cortex-M4.
"""

import re
from collections import defaultdict

from harness.isa.instruction import LR, S0, Access, Instruction
from harness.isa.thumb_groups import DSP, FLOAT_ACCUMULATE, FLOAT_SLOW, OPERAND2, has_shifted_constant, split_addends
from harness.timing.cortex_m3 import DIVIDES, FLOAT_SLOW_CYCLES, SYSTEM_CYCLES  # all three assumed
from harness.timing.fetch_queue import QUEUE_BYTES
from harness.timing.model import Cost, OperandCost, StraightCode, Timing, cost_of, split_transfers

# The cycles that a taken branch adds to its own one, where that is not 1. POP with PC is measured; these are assumed.
_REFILL = {"cbz": 2, "cbnz": 2, "add": 3, "tbb": 5, "tbh": 5}
# In its 16-bit form, one of these can share the cycle of a 16-bit instruction before it.
_CAN_FOLLOW = ("it", "nop", "b", "bx", "cbz", "cbnz")

_MULTIPLY = re.compile(r"mul|ml[as]|[su]m(ull|lal)")
_FLAGS = -1  # tracked as one more register


class CortexM33(Timing):
    """The Cortex-M33, on which an instruction waits for its operands, and a few can share a cycle."""

    version = 6
    error = 0.04
    queue_bytes = QUEUE_BYTES  # assumed

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        pipeline = _Pipeline()
        pipeline.run(before)
        refill = 0
        if taken:
            refill = pipeline.jump(block[0] if block else None)
        return refill, pipeline.run(block)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        return DIVIDES.get(instruction.name)

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        return split_transfers(access)  # assumed


class _Pipeline:
    """Keeps track of when each register is ready. Times are cycles since the first instruction started."""

    def __init__(self) -> None:
        self._now = 0  # the first cycle in which the next instruction can start
        self._ready: dict[int, int] = defaultdict(int)  # the first cycle in which each register can be read
        self._fpu_free = 0
        self._last: Instruction | None = None
        self._paired_with: Instruction | None = None  # the instruction whose cycle the last one shared

    def run(self, block: StraightCode) -> list[Cost]:
        """Execute the instructions, and return the cost of each."""
        costs = [self._issue(instruction) for instruction in block]
        slow = [n for n, instruction in enumerate(block) if instruction.name in FLOAT_SLOW and not instruction.in_it]
        if slow and self._fpu_free > self._now:  # what follows the block is unknown, so assume that it waits
            costs[slow[-1]] = Cost(costs[slow[-1]].cycles + self._fpu_free - self._now)
            self._now = self._fpu_free
        return costs

    def jump(self, target: Instruction | None) -> int:
        """Take the last branch, and return the cycles that this adds. A `target` of None stands for the caller."""
        branch = self._last
        assert branch is not None
        if branch.access:
            refill = branch.access.words + 2
        elif branch.name in ("bx", "blx", "mov") and branch.sources != (LR,):
            refill = 2  # assumed
        else:
            refill = _REFILL.get(branch.name, 1)
        if self._paired_with and self._paired_with.sets_flags:
            refill += 1
        if target and target.size == 4 and target.address % 4 == 2:  # assumed: it takes two fetches
            refill += 1
        self._now += refill
        self._last = None
        return refill

    def _issue(self, instruction: Instruction) -> Cost:
        start = max([self._now, *(self._ready[register] - slack for register, slack in _reads(instruction))])
        if instruction.is_float:
            start = max(start, self._fpu_free)
        is_paired = start == self._now and self._can_share_a_cycle(instruction)
        self._paired_with = self._last if is_paired else None
        self._last = instruction
        if is_paired:
            return Cost(0)

        wait = start - self._now
        cycles = _cycles(instruction)
        self._now = start + cycles
        ready = self._now + _result_delay(instruction)
        self._ready.update(dict.fromkeys(instruction.results, ready))
        if instruction.access:  # of several words that are loaded, only the last is late
            self._ready.update(dict.fromkeys(instruction.results[:-1], self._now))
        if instruction.sets_flags:
            self._ready[_FLAGS] = ready
        if instruction.name in FLOAT_ACCUMULATE or instruction.name in FLOAT_SLOW:
            self._fpu_free = ready - 1
        return cost_of(instruction, wait, cycles)

    def _can_share_a_cycle(self, instruction: Instruction) -> bool:
        last = self._last
        if last is None or last.size != 2 or last.is_branch or self._paired_with:
            return False
        return instruction.name in _CAN_FOLLOW and instruction.size == 2


def _reads(instruction: Instruction) -> list[tuple[int, int]]:
    """Return each register that is read, with the cycles after the instruction's start at which it is needed."""
    if instruction.access:
        addressing = [(register, 0) for register in instruction.access.address_registers]
        # A store takes one word in each cycle, and no core register before its second cycle.
        stored = [(register, max(n, 1) if register < S0 else n) for n, register in enumerate(instruction.sources)]
        return addressing + stored
    at_once, later = split_addends(instruction)
    if instruction.name == "vmov" and max(at_once, default=S0) < S0:  # from core registers
        later = at_once
        at_once = ()
    if instruction.condition is not None or instruction.name in ("adc", "sbc"):
        at_once += (_FLAGS,)
    return [(register, 0) for register in at_once] + [(register, 1) for register in later]


def _cycles(instruction: Instruction) -> int:
    name = instruction.name
    if instruction.is_branch:
        return 1
    if instruction.access:
        return instruction.access.words
    if name in FLOAT_SLOW and instruction.in_it:  # outside an IT block, these hold up only the FPU
        return FLOAT_SLOW_CYCLES
    if instruction.sets_flags and (name == "mul" or has_shifted_constant(instruction)):
        return 2
    if name == "vmov" and len(instruction.results) == 2 and instruction.results[0] < S0:
        return 2
    return SYSTEM_CYCLES.get(name, 1)


def _result_delay(instruction: Instruction) -> int:
    """Return for how many cycles after the instruction's last its result is still out of reach."""
    name = instruction.name
    if instruction.access:
        return 0 if instruction.is_float else 1
    if _cycles(instruction) > 1:
        return 0
    if name in FLOAT_SLOW:
        return FLOAT_SLOW_CYCLES
    if name in FLOAT_ACCUMULATE:
        return 3
    if instruction.is_float:
        moves_to_one_single = name == "vmov" and len(instruction.results) == 1 and instruction.results[0] >= S0
        return 0 if moves_to_one_single else 1
    is_shifted = name in OPERAND2 and (instruction.shift != 0 or has_shifted_constant(instruction))
    return 1 if is_shifted or _MULTIPLY.fullmatch(name) or DSP.fullmatch(name) else 0
