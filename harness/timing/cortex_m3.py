"""The cycle models of Cortex-M3 and M4, which share a pipeline.

Sources, by the tags used below:
TRM    Arm's Technical Reference Manuals: 100165 (M3) and DDI 0439D (M4), sections 3.3 and 7.2.3.
cmemu  CYCCNT readings from an STM32F100 and a CC2652, in mimuw-distributed-systems-group/cmemu.
jnk0le Pipeline measurements on an STM32F103 and an STM32F407, in jnk0le/random.
ESC    SysTick readings of CMSIS-DSP on an LPC54114 and an LPC4370, in ehughes/ESC-M4.
"""

from dataclasses import replace
from typing import Any

from harness.isa.instruction import LR, SP, Access, Instruction
from harness.isa.thumb_groups import FLOAT_ACCUMULATE, FLOAT_SLOW
from harness.timing.fetch_queue import QUEUE_BYTES, FetchQueue
from harness.timing.model import Cost, OperandCost, StraightCode, Timing, cost_of, split_transfers

# TRM. The manuals give MRS, MSR and CPS as 1 or 2, and a barrier as 1 and more; the figures here lean high.
SYSTEM_CYCLES = {"mrs": 2, "msr": 2, "cps": 2, "dmb": 2, "dsb": 2, "isb": 4}
FLOAT_SLOW_CYCLES = 14  # TRM, 7.2.3
DIVIDES = {"udiv": OperandCost.UDIV, "sdiv": OperandCost.SDIV}

_LONG_MULTIPLIES = {
    "umull": OperandCost.UMULL,
    "smull": OperandCost.SMULL,
    "umlal": OperandCost.UMLAL,
    "smlal": OperandCost.SMLAL,
}
_LEAST_OPERAND_CYCLES = 3  # of an instruction with an `OperandCost`, except for a divide with a zero in it

# cmemu: the cycles that a branch executes for before it asks for its target. Three more pass until that executes.
_TARGET_KNOWN = {"add": 1, "ldr": 2, "tbb": 3, "tbh": 3}

# TRM, 7.2.3: the next instruction waits a cycle for the result of one of these.
_FLOAT_LATE_RESULT = (
    FLOAT_ACCUMULATE | FLOAT_SLOW | {"vadd", "vsub", "vmul", "vnmul", "vcvt", "vcvtr", "vcvtb", "vcvtt"}
)
_OVERLAP = -1  # as the gap between two instructions that share a cycle


class CortexM3(Timing):
    """The Cortex-M3."""

    version = 6
    error = 0.04
    queue_bytes = QUEUE_BYTES
    minds_where_data_lies = True
    is_m4 = False

    @property
    def has_narrow_flash(self) -> bool:
        """Whether a load from flash delays fetching.

        It does on an STM32F100 (cmemu), whose flash is a word wide, but not on an STM32L100 or an STM32F407
        (Ko-/aes-armcortexm). We know of no M4 with so narrow a flash.
        """
        return self.core.flash.line_bytes == 4 and not self.is_m4

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        pipeline = _Pipeline(self, (before or block)[0])
        pipeline.run(before)
        if taken:
            refill = pipeline.jump(block[0] if block else None)
        else:
            refill = 0
            pipeline.fall_through()
        return refill, pipeline.run(block)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        if instruction.name in _LONG_MULTIPLIES and not self.is_m4:
            return _LONG_MULTIPLIES[instruction.name]
        return DIVIDES.get(instruction.name)

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        return split_transfers(access)


class CortexM4(CortexM3):
    """The Cortex-M4, on which every integer multiply takes one cycle."""

    error = 0.07
    is_m4 = True


class _Pipeline:
    """The fetch, decode and execute stages, from a jump to the instruction `first`. Times are cycles since the jump."""

    def __init__(self, model: CortexM3, first: Instruction) -> None:
        self._model = model
        self._queue = FetchQueue(first.address, model.has_narrow_flash)
        # The instruction that executed last, and when it was decoded, started and ended.
        self._last: Instruction | None = None
        self._end = self._queue.ready(first.end)
        self._start = self._end - 1
        self._decoded = self._start
        self._is_forwarded = False  # that instruction is a branch which asked for its target while in decode

    def run(self, block: StraightCode) -> list[Cost]:
        """Execute the instructions, and return the cost of each."""
        costs: list[Cost] = []
        # Integer work goes on beside VDIV and VSQRT, and the next FPU instruction waits until the divider is free.
        divider_free = 0
        divide_index = 0
        for instruction in map(_as_on_the_bus, block):
            if self._folds(instruction):
                self._queue.release(instruction.end, self._start - 1)
                costs.append(Cost(0))
                continue
            costs.append(self._execute(instruction, earliest=divider_free if instruction.is_float else 0))
            if instruction.name in FLOAT_SLOW and not instruction.in_it:
                divide_index = len(costs) - 1
                divider_free = self._start + FLOAT_SLOW_CYCLES
        if divider_free > self._end:  # what follows the block is unknown, so assume that it waits
            costs[divide_index] = Cost(costs[divide_index].cycles + divider_free - self._end)
            self._end = divider_free
        return costs

    def jump(self, target: Instruction | None) -> int:
        """Take the last branch, and return the cycles that this adds. A `target` of None stands for the caller."""
        branch = self._last
        assert branch is not None
        if self._is_forwarded:
            asked = self._decoded
        elif branch.access and not branch.access.single:
            asked = self._start + 1 + branch.access.words
        else:
            asked = self._start + _TARGET_KNOWN.get(branch.name, 0)
        # The caller is taken to be a narrow instruction at the start of a word, in the same memory.
        address = target.address if target else branch.address & ~3
        end = target.end if target else address + 2
        self._queue.jump(address, asked)
        refill = max(self._queue.ready(end) - self._end, 0)
        self._last = None
        self._end += refill
        self._start = self._end - 1
        return refill

    def fall_through(self) -> None:
        """Pass the last branch without taking it."""
        if self._is_forwarded:
            self._queue.waste(self._decoded)  # the target was fetched in vain

    def _folds(self, instruction: Instruction) -> bool:
        """cmemu: IT shares the cycle of a narrow instruction before it, if the two reach decode together."""
        last = self._last
        if instruction.name != "it" or last is None or last.size == 4 or last.in_it:
            return False
        is_plain = not (last.access or last.is_branch or SP in last.results or last.name == "cps")
        return is_plain and self._queue.ready(instruction.end) <= self._start

    def _execute(self, instruction: Instruction, earliest: int) -> Cost:
        last = self._last
        fetched = self._queue.ready(instruction.end)
        gap = self._gap(last, instruction)
        start = max(self._end + gap, fetched, earliest)
        if access := instruction.access:
            bus_cycles = access.words + 1 if _is_buffered(access) else access.words
            start = self._queue.access(start, bus_cycles, access.in_flash)
        cycles = self._cycles(instruction)
        wait = start - self._end
        if instruction.in_it:  # within an IT block, neighbours meet only if they execute
            inner_gap = gap if last and last.in_it else 0
            cost = cost_of(instruction, max(wait - max(inner_gap, 0), 0), max(cycles + inner_gap, 1))
        else:
            cost = cost_of(instruction, wait, cycles)
            if self._model.operand_cost(instruction):
                cycles = _LEAST_OPERAND_CYCLES
        self._leave_decode(instruction, fetched, start)
        self._last = instruction
        self._start = start
        self._end = start + cycles
        return cost

    def _leave_decode(self, instruction: Instruction, fetched: int, start: int) -> None:
        """Note when the next instruction was decoded, and when it made room in the queue."""
        last = self._last
        after_access = last is not None and last.access is not None
        # The queue moves on a cycle early if the core can tell that this instruction will leave decode in time.
        is_on_time = not after_access and start <= max(self._start + 1, fetched)
        self._queue.release(instruction.end, start - 1 if is_on_time else start)
        self._is_forwarded = _is_forwarded(last, instruction)
        # A branch decodes beside a multiply or divide, but only in the last cycle of an access or of FPU work.
        if after_access or (last and last.is_float):
            self._decoded = start - 1
        else:
            self._decoded = max(self._start, fetched - 1)

    def _cycles(self, instruction: Instruction) -> int:
        name = instruction.name
        if instruction.is_branch:
            return 1
        if access := instruction.access:
            return 1 if _is_buffered(access) else 1 + access.words
        if name in FLOAT_SLOW and instruction.in_it:  # outside an IT block, `run` sees to these
            return FLOAT_SLOW_CYCLES
        if name in FLOAT_ACCUMULATE:
            return 3
        if name == "vmov" and len(instruction.results) == 2:
            return 2
        if name in ("mla", "mls") and not self._model.is_m4:
            return 2
        return SYSTEM_CYCLES.get(name, 1)

    def _gap(self, last: Instruction | None, instruction: Instruction) -> int:
        """Return the idle cycles between two neighbours, or `_OVERLAP`. TRM 3.3.2, as corrected by cmemu and jnk0le."""
        if last is None or last.is_branch:
            return 0
        if _waits_for_float_result(last, instruction):
            return 1
        earlier = last.access
        access = instruction.access
        if access is None:
            if instruction.name == "b" and instruction.condition is not None:
                return int(last.name == "mul" and last.sets_flags)
            hides_nop = earlier is not None and earlier.single and not _is_buffered(earlier)
            return _OVERLAP if instruction.name == "nop" and hides_nop else 0

        needs_result = not access.address_registers.isdisjoint(last.results)
        if earlier is None:
            return int(needs_result)
        needs_moved_base = bool(earlier.step) and earlier.base in access.address_registers
        if _is_buffered(earlier):
            return int(needs_moved_base or access.loads)  # the store still holds the bus
        is_pair = earlier.single and earlier.loads and access.single and not instruction.is_branch
        if not is_pair or last.condition != instruction.condition or earlier.in_flash != access.in_flash:
            return 0
        if needs_result or needs_moved_base or (access.step and not self._model.is_m4):
            return 0
        return _OVERLAP


def _as_on_the_bus(instruction: Instruction) -> Instruction:
    """ESC: VLDR and VSTR of one word overlap their neighbours as LDR and STR do, so mark them as `single`."""
    access = instruction.access
    if access is None or instruction.name not in ("vldr", "vstr") or access.words > 1:
        return instruction
    return replace(instruction, access=replace(access, single=True))


def _is_forwarded(last: Instruction | None, instruction: Instruction) -> bool:
    """cmemu: whether it is a branch whose target is known in decode. LR is not known if it has just been written."""
    if instruction.is_branch and instruction.name in ("bx", "blx", "mov") and instruction.sources == (LR,):
        return last is None or not (LR in last.results or (last.access and last.access.step and last.access.base == LR))
    return instruction.name in ("b", "bl")


def _is_buffered(access: Access) -> bool:
    """Whether it is a store with an immediate offset, which ends in the write buffer while the core goes on."""
    return access.single and not access.loads and access.index is None


def _waits_for_float_result(last: Instruction, instruction: Instruction) -> bool:
    # An addend is read a cycle late, and so does not wait. It is the result register, and not among the sources.
    return last.name in _FLOAT_LATE_RESULT and not set(last.results).isdisjoint(instruction.sources)


def divide_cycles(signed: bool, first: Any, second: Any) -> Any:
    """Return all the cycles of a divide, given its two operands as unsigned words (cmemu).

    A zero operand makes it 2, and a dividend shorter than the divisor 3. Otherwise it takes 5, and one more for every
    four bits by which the dividend is longer. Conditions are written as factors of 0 or 1, so that the translator can
    run this on its symbolic values, as Numba runs it on numbers.
    """
    dividend_is_negative = (first >> 31) * int(signed)
    divisor_is_negative = (second >> 31) * int(signed)
    dividend = first + dividend_is_negative * (2**32 - 2 * first)  # the magnitudes
    divisor = second + divisor_is_negative * (2**32 - 2 * second)
    is_power_of_two = (divisor & (divisor - 1)) == 0
    correction = divisor_is_negative * is_power_of_two - divisor_is_negative * (dividend == 2**31)
    excess_bits = dividend.bit_length() - divisor.bit_length() + correction
    is_not_shorter = (excess_bits + 64) >> 6
    return 2 + (1 + is_not_shorter * (2 + (excess_bits >> 2))) * (first != 0) * (second != 0)


def multiply_cycles(rule: int, first: int, second: int) -> int:
    """Return all the cycles of a long multiply on the M3, given its `OperandCost` and two unsigned words (cmemu).

    The multiplier works on 16-bit halves, and skips those that are zero.
    """
    accumulates = rule == OperandCost.UMLAL or rule == OperandCost.SMLAL
    signed = rule == OperandCost.SMULL or rule == OperandCost.SMLAL
    first_is_short = first >> 16 == 0
    second_is_short = second >> 16 == 0
    if first == 0 or second == 0 or (first_is_short and second_is_short):
        return 3
    if first_is_short or second_is_short:
        return (5 if accumulates else 4) + int(signed and second >> 31 == 1)
    first_ends_in_zeros = first & 0xFFFF == 0
    second_ends_in_zeros = second & 0xFFFF == 0
    cycles = (7 if accumulates else 5) - int(first_ends_in_zeros) - int(second_ends_in_zeros)
    return cycles + int(signed and second_ends_in_zeros and (first | second) >> 31 == 1)
