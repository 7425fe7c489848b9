"""Cortex-M3 and M4, which share a pipeline.

Sources, by the tags used below:
TRM    Arm's Technical Reference Manuals: 100165 (M3) and DDI 0439D (M4), sections 3.3 and 7.2.3.
cmemu  CYCCNT readings from an STM32F100 and a CC2652, in mimuw-distributed-systems-group/cmemu.
jnk0le Pipeline measurements on an STM32F103 and an STM32F407, in jnk0le/random.
ESC    SysTick readings of CMSIS-DSP on an LPC54114 and an LPC4370, in ehughes/ESC-M4.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness.isa.instruction import LR, SP, Access, Instruction
from harness.isa.thumb import FLOAT_ACCUMULATE, FLOAT_SLOW
from harness.timing.fetch_queue import QUEUE_BYTES, FetchQueue
from harness.timing.model import Cost, OperandCost, Timing, cost_of, divide_cost, split_transfers

# TRM. The manuals give MRS, MSR and CPS as 1 or 2, and a barrier as 1 and more; the figures here lean high.
_SYSTEM = {"mrs": 2, "msr": 2, "cps": 2, "dmb": 2, "dsb": 2, "isb": 4}

# cmemu: the cycles that a branch executes for before it asks for its target. Three more pass until that executes.
_TARGET_KNOWN = {"add": 1, "ldr": 2, "tbb": 3, "tbh": 3}

# TRM, 7.2.3.
_FLOAT_LATE_RESULT = (
    FLOAT_ACCUMULATE | FLOAT_SLOW | {"vadd", "vsub", "vmul", "vnmul", "vcvt", "vcvtr", "vcvtb", "vcvtt"}
)
_FLOAT_SLOW_CYCLES = 14

_LONG_MULTIPLIES = ("umull", "smull", "umlal", "smlal")
_LEAST_OPERAND_CYCLES = 3  # but for a divide with a zero in it


class CortexM3(Timing):
    version = 6
    error = 0.04
    queue_bytes = QUEUE_BYTES
    minds_where_data_lies = True
    is_m4 = False

    @property
    def has_narrow_flash(self) -> bool:
        # Loads delay fetches on an STM32F100 (cmemu), whose flash is a word wide, but not on an STM32L100 or an
        # STM32F407 (Ko-/aes-armcortexm). We know of no M4 with so narrow a flash.
        return self.core.flash.line_bytes == 4 and not self.is_m4

    def costs(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> tuple[int, list[Cost]]:
        pipeline = _Pipeline(self, (before or block)[0])
        pipeline.run(before)
        refill = pipeline.jump(block[0] if block else None) if taken else 0
        if not taken:
            pipeline.fall_through()
        return refill, pipeline.run(block)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        if instruction.name in _LONG_MULTIPLIES and not self.is_m4:
            return OperandCost[instruction.name.upper()]
        return divide_cost(instruction)

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        return split_transfers(access)


class CortexM4(CortexM3):
    error = 0.07
    is_m4 = True


class _Pipeline:
    """Fetch, decode and execute, from a jump to `first`. Times are cycles since that jump."""

    def __init__(self, core: CortexM3, first: Instruction) -> None:
        self._core = core
        self._queue = FetchQueue(first.address, core.has_narrow_flash)
        self._last: Instruction | None = None  # the instruction in execute, and these are its times
        self._end = self._queue.ready(first.end)
        self._decoded = self._start = self._end - 1
        self._forwarded = False  # it is a branch that asked for its target while in decode

    def run(self, block: Sequence[Instruction]) -> list[Cost]:
        costs: list[Cost] = []
        divider_free = 0  # integer work goes on beside VDIV and VSQRT; the next FPU instruction waits
        for instruction in map(_as_on_the_bus, block):
            if self._folds(instruction):
                self._queue.release(instruction.end, self._start - 1)
                costs.append(Cost(0))
                continue
            costs.append(self._execute(instruction, divider_free if instruction.is_float else 0))
            if instruction.name in FLOAT_SLOW and not instruction.in_it:
                divider, divider_free = len(costs) - 1, self._start + _FLOAT_SLOW_CYCLES
        if divider_free > self._end:  # what follows the block is unknown, so assume that it waits
            costs[divider] = Cost(costs[divider].cycles + divider_free - self._end)
            self._end = divider_free
        return costs

    def jump(self, target: Instruction | None) -> int:
        """Take the last branch, and give what that adds. No `target` stands for the caller."""
        branch = self._last
        assert branch is not None
        if self._forwarded:
            asked = self._decoded
        elif branch.access and not branch.access.single:
            asked = self._start + 1 + branch.access.words
        else:
            asked = self._start + _TARGET_KNOWN.get(branch.name, 0)
        address, size = (target.address, target.size) if target else (branch.address & -4, 2)
        self._queue.jump(address, asked)
        refill = max(self._queue.ready(address + size) - self._end, 0)
        self._last, self._end = None, self._end + refill
        self._start = self._end - 1
        return refill

    def fall_through(self) -> None:
        if self._forwarded:
            self._queue.waste(self._decoded)  # the target was fetched in vain

    def _folds(self, instruction: Instruction) -> bool:
        """cmemu: IT shares the cycle of a narrow instruction before it, if the two reach decode together."""
        last = self._last
        if instruction.name != "it" or last is None or last.size == 4 or last.in_it:
            return False
        plain = not (last.access or last.is_branch or SP in last.results or last.name == "cps")
        return plain and self._queue.ready(instruction.end) <= self._start

    def _execute(self, instruction: Instruction, earliest: int) -> Cost:
        last, access = self._last, instruction.access
        fetched = self._queue.ready(instruction.end)
        gap = self._gap(last, instruction)
        start = max(self._end + gap, fetched, earliest)
        if access:  # a buffered store holds the bus a cycle longer
            start = self._queue.access(start, access.words + _is_buffered(access), access.in_flash)
        cycles = self._cycles(instruction)
        wait = start - self._end
        if instruction.in_it:  # within an IT block, neighbours meet only if they execute
            inner = gap if last and last.in_it else 0
            cost = cost_of(instruction, max(wait - max(inner, 0), 0), max(cycles + inner, 1))
        else:
            cost = cost_of(instruction, wait, cycles)

        # The queue moves on a cycle early if the core can tell that this instruction will leave decode in time.
        after_access = last is not None and last.access is not None
        self._queue.release(instruction.end, start - (not after_access and start <= max(self._start + 1, fetched)))
        # A branch decodes beside a multiply or divide, but only in the last cycle of an access or of FPU work.
        self._forwarded = _is_forwarded(last, instruction)
        self._decoded = start - 1 if after_access or (last and last.is_float) else max(self._start, fetched - 1)
        if self._core.operand_cost(instruction) and not instruction.in_it:
            cycles = _LEAST_OPERAND_CYCLES
        self._last, self._start, self._end = instruction, start, start + cycles
        return cost

    def _cycles(self, instruction: Instruction) -> int:
        name, access = instruction.name, instruction.access
        if instruction.is_branch:
            return 1
        if access:
            return 1 if _is_buffered(access) else 1 + access.words
        if name in FLOAT_SLOW and instruction.in_it:
            return _FLOAT_SLOW_CYCLES
        if instruction.is_float:
            return 3 if name in FLOAT_ACCUMULATE else 1 + (name == "vmov" and len(instruction.results) == 2)
        return 2 if name in ("mla", "mls") and not self._core.is_m4 else _SYSTEM.get(name, 1)

    def _gap(self, last: Instruction | None, instruction: Instruction) -> int:
        """The cycles between two neighbours; -1 if they overlap. TRM 3.3.2, as corrected by cmemu and jnk0le."""
        if last is None or last.is_branch:
            return 0
        if _float_stall(last, instruction):
            return 1
        before, access = last.access, instruction.access
        if access is None:
            if instruction.name == "b" and instruction.condition is not None:
                return int(last.name == "mul" and last.sets_flags)
            return -int(instruction.name == "nop" and before is not None and before.single and not _is_buffered(before))
        depends = not access.address_registers.isdisjoint(last.results)
        if before is None:
            return int(depends)
        moved_base = bool(before.step) and before.base in access.address_registers
        other_memory = before.in_flash != access.in_flash
        if _is_buffered(before):
            return int(moved_base or access.loads)  # the store still holds the bus
        pair = before.single and before.loads and access.single and not instruction.is_branch
        if not pair or last.condition != instruction.condition:
            return 0
        return 0 if depends or moved_base or other_memory or (access.step and not self._core.is_m4) else -1


def _as_on_the_bus(instruction: Instruction) -> Instruction:
    """ESC: VLDR and VSTR of one word overlap their neighbours as LDR and STR do."""
    access = instruction.access
    if access is None or instruction.name not in ("vldr", "vstr") or access.words > 1:
        return instruction
    return replace(instruction, access=replace(access, single=True))


def _is_forwarded(last: Instruction | None, instruction: Instruction) -> bool:
    """cmemu: whether it is a branch whose target is known in decode. LR is not if it has just been written."""
    if instruction.is_branch and instruction.name in ("bx", "blx", "mov") and instruction.sources == (LR,):
        return last is None or not (LR in last.results or (last.access and last.access.step and last.access.base == LR))
    return instruction.name in ("b", "bl")


def _is_buffered(access: Access) -> bool:
    """A store with an immediate offset ends in the write buffer, while the next instruction runs."""
    return access.single and not access.loads and access.index is None


def _float_stall(last: Instruction, instruction: Instruction) -> bool:
    """An addend is read a cycle late. It is the result register, so it is not among the sources."""
    return last.name in _FLOAT_LATE_RESULT and not set(last.results).isdisjoint(instruction.sources)


def divide_cycles(signed: bool, first: Any, second: Any) -> Any:
    """cmemu: the whole cost of a divide, given its two operands as unsigned words.

    There is no `if`, so that the translator can run this on its symbolic values, as Numba runs it on numbers.
    """
    negative_divisor = (second >> 31) * int(signed)
    dividend = first + (first >> 31) * int(signed) * (2**32 - 2 * first)
    divisor = second + negative_divisor * (2**32 - 2 * second)
    bits = dividend.bit_length() - divisor.bit_length()  # how much longer the dividend is than the divisor
    bits = bits + negative_divisor * (divisor & divisor - 1 == 0) - negative_divisor * (dividend == 2**31)
    is_longer = bits + 64 >> 6
    return 2 + (1 + is_longer * (2 + (bits >> 2))) * (first != 0) * (second != 0)


def multiply_cycles(rule: int, first: int, second: int) -> int:
    """cmemu: the whole cost of a long multiply on the M3. The emulator compiles this function with Numba."""
    # The multiplier works on 16-bit halves and skips those that are zero.
    accumulates = rule >= OperandCost.UMLAL
    signed = rule == OperandCost.SMULL or rule == OperandCost.SMLAL
    first_low, second_low = first >> 16 == 0, second >> 16 == 0
    first_high, second_high = first & 0xFFFF == 0, second & 0xFFFF == 0
    if first == 0 or second == 0 or (first_low and second_low):
        return 3
    if first_low or second_low:
        return (5 if accumulates else 4) + int(signed and second >> 31 == 1)
    cycles = (7 if accumulates else 5) - int(first_high) - int(second_high)
    return cycles + int(signed and second_high and (first | second) >> 31 == 1)
