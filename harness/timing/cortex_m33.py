"""Cortex-M33.

Source: pipeline measurements on an RP2350, in `pipeline cycle test/doc/cortex_m33.md` of jnk0le/random. What those
leave open is marked as assumed, and is taken from the Cortex-M4.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from harness.isa.instruction import LR, S0, Access, Instruction
from harness.isa.thumb import DSP, FLOAT_ACCUMULATE, FLOAT_SLOW, OPERAND2, has_shifted_constant, split_addends
from harness.timing.fetch_queue import QUEUE_BYTES
from harness.timing.model import Cost, OperandCost, Timing, cost_of, divide_cost, split_transfers

_SYSTEM = {"mrs": 2, "msr": 2, "cps": 2, "dmb": 2, "dsb": 2, "isb": 4}  # assumed
_FLOAT_SLOW_CYCLES = 14  # assumed

# What a taken branch adds to its one cycle, if not 1. POP with PC is measured; these are assumed.
_REFILL = {"cbz": 2, "cbnz": 2, "add": 3, "tbb": 5, "tbh": 5}

_MULTIPLY = re.compile(r"mul|ml[as]|[su]m(ull|lal)")
_FLAGS = -1  # tracked as one more register


class CortexM33(Timing):
    version = 6
    error = 0.04
    queue_bytes = QUEUE_BYTES  # assumed

    def costs(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> tuple[int, list[Cost]]:
        pipeline = _Pipeline()
        pipeline.run(before)
        refill = pipeline.jump(block[0] if block else None) if taken else 0
        return refill, pipeline.run(block)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        return divide_cost(instruction)  # assumed

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        return split_transfers(access)  # assumed


class _Pipeline:
    def __init__(self) -> None:
        self._now = 0
        self._ready: dict[int, int] = defaultdict(int)  # the first cycle in which each register can be read
        self._fpu_free = 0
        self._last: Instruction | None = None
        self._paired_with: Instruction | None = None  # the instruction whose cycle the last one shared

    def run(self, block: Sequence[Instruction]) -> list[Cost]:
        costs = [self._issue(instruction) for instruction in block]
        slow = [n for n, instruction in enumerate(block) if instruction.name in FLOAT_SLOW and not instruction.in_it]
        if slow and self._fpu_free > self._now:  # what follows the block is unknown, so assume that it waits
            costs[slow[-1]] = Cost(costs[slow[-1]].cycles + self._fpu_free - self._now)
            self._now = self._fpu_free
        return costs

    def jump(self, target: Instruction | None) -> int:
        branch = self._last
        assert branch is not None
        if branch.access:
            refill = branch.access.words + 2
        elif branch.name in ("bx", "blx", "mov") and branch.sources != (LR,):
            refill = 2  # assumed
        else:
            refill = _REFILL.get(branch.name, 1)
        refill += self._paired_with is not None and self._paired_with.sets_flags
        refill += target is not None and target.size == 4 and target.address % 4 == 2  # assumed
        self._now, self._last = self._now + refill, None
        return refill

    def _issue(self, instruction: Instruction) -> Cost:
        name, last = instruction.name, self._last
        start = max([self._now, *(self._ready[register] - late for register, late in _reads(instruction))])
        if instruction.is_float:
            start = max(start, self._fpu_free)
        follows = name in ("it", "nop", "b", "bx", "cbz", "cbnz") and instruction.size == 2 and start == self._now
        leads = last is not None and last.size == 2 and not last.is_branch and not self._paired_with
        self._last, self._paired_with = instruction, last if follows and leads else None
        if self._paired_with:
            return Cost(0)

        cycles, wait = _cycles(instruction), start - self._now
        self._now = start + cycles
        ready = self._now + _result_delay(instruction)
        loaded = instruction.results[:-1] if instruction.access else ()  # of several words, only the last is late
        self._ready.update(dict.fromkeys(instruction.results, ready) | dict.fromkeys(loaded, self._now))
        if instruction.sets_flags:
            self._ready[_FLAGS] = ready
        if name in FLOAT_ACCUMULATE or name in FLOAT_SLOW:
            self._fpu_free = ready - 1
        return cost_of(instruction, wait, cycles)


def _reads(instruction: Instruction) -> list[tuple[int, int]]:
    """Each register that is read, and how many cycles after the start it is needed."""
    name, sources, access = instruction.name, instruction.sources, instruction.access
    if access:
        stored = [(register, max(n, 1) if register < S0 else n) for n, register in enumerate(sources)]
        return [(register, 0) for register in access.address_registers] + stored
    sources, addends = split_addends(instruction)
    if name == "vmov" and max(sources, default=S0) < S0:
        sources, addends = (), sources
    if instruction.condition is not None or name in ("adc", "sbc"):
        sources += (_FLAGS,)
    return [(register, 0) for register in sources] + [(register, 1) for register in addends]


def _cycles(instruction: Instruction) -> int:
    name = instruction.name
    if instruction.is_branch:
        return 1
    if instruction.access:
        return instruction.access.words
    if name in FLOAT_SLOW and instruction.in_it:
        return _FLOAT_SLOW_CYCLES
    if instruction.sets_flags and (name == "mul" or has_shifted_constant(instruction)):
        return 2
    return (
        2 if name == "vmov" and len(instruction.results) == 2 and instruction.results[0] < S0 else _SYSTEM.get(name, 1)
    )


def _result_delay(instruction: Instruction) -> int:
    """How many cycles after the instruction's last its result is still out of reach."""
    name = instruction.name
    if instruction.access:
        return int(not instruction.is_float)
    if name in FLOAT_SLOW:
        return 0 if instruction.in_it else _FLOAT_SLOW_CYCLES
    if instruction.is_float:
        one_way = len(instruction.results) == 1 and instruction.results[0] >= S0
        return 3 if name in FLOAT_ACCUMULATE else int(name != "vmov" or not (one_way or _cycles(instruction) == 2))
    if _cycles(instruction) > 1:
        return 0
    shifted = name in OPERAND2 and (instruction.shift != 0 or has_shifted_constant(instruction))
    return int(shifted or bool(_MULTIPLY.fullmatch(name) or DSP.fullmatch(name)))
