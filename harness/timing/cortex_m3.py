"""Cortex-M3 and M4, which share a pipeline.

Sources, by the tags used below:
TRM    Arm's Technical Reference Manuals: 100165 (M3) and DDI 0439D (M4), sections 3.3 and 7.2.3.
cmemu  CYCCNT readings from an STM32F100 and a CC2652, in mimuw-distributed-systems-group/cmemu.
jnk0le Pipeline measurements on an STM32F103 and an STM32F407, in jnk0le/random.
"""

import re
from collections.abc import Sequence

from harness.firmware.cores import Core
from harness.timing.thumb import LR, PC, SP, Instruction, OperandCost

# The Armv7E-M DSP extension (Armv7-M Architecture Reference Manual, DDI 0403E, A1.3).
_DSP = re.compile(
    r"(s|q|sh|u|uq|uh)(add|sub)(8|16)|(s|q|sh|u|uq|uh)(asx|sax)|qd?(add|sub)|[su]sat16|sel|pkh..|usada?8|umaal"
    r"|[su]xta[bh]|[su]xta?b16|sm(ul|la|lal)[bt][bt]|sm(ul|la)w[bt]|sm(ua|us|la|ls|lal|lsl)dx?|smm(ul|la|ls)r?"
)

# TRM. The manuals give MRS, MSR and CPS as 1 or 2, and a barrier as 1 and more; the figures here lean high.
_SYSTEM = {"mrs": 2, "msr": 2, "cps": 2, "dmb": 2, "dsb": 2, "isb": 4}

# cmemu: whole cost of a taken branch. Any other write to PC costs 3.
_TAKEN = {"b": 2, "bl": 2, "add": 4, "ldr": 5, "tbb": 6, "tbh": 6}

# TRM, 7.2.3.
_FLOAT_ACCUMULATE = {"vmla", "vmls", "vnmla", "vnmls", "vfma", "vfms", "vfnma", "vfnms"}
_FLOAT_SLOW = {"vdiv", "vsqrt"}
_FLOAT_LATE_RESULT = (
    _FLOAT_ACCUMULATE | _FLOAT_SLOW | {"vadd", "vsub", "vmul", "vnmul", "vcvt", "vcvtr", "vcvtb", "vcvtt"}
)
_FLOAT_SLOW_CYCLES = 14


class CortexM3:
    unaligned_singles = True

    def __init__(self, core: Core) -> None:
        self._m4 = core.family == "cortex-m4"
        self._fpu = core.fpu

    def refusal(self, instruction: Instruction) -> str | None:
        if instruction.is_float and not self._fpu:
            return "it needs an FPU"
        if not self._m4 and _DSP.fullmatch(instruction.name):
            return "it needs the DSP extension"
        return None

    def cycles(self, previous: Instruction | None, block: Sequence[Instruction]) -> list[int]:
        costs: list[int] = []
        divider_busy = 0  # integer work goes on beside VDIV and VSQRT; the next FPU instruction waits
        for instruction in block:
            cost = self._cycles(previous, instruction)
            if instruction.is_float:
                cost, divider_busy = cost + divider_busy, 0
            divider_busy = max(divider_busy - cost, 0)
            if instruction.name in _FLOAT_SLOW and instruction.in_it:
                cost += _FLOAT_SLOW_CYCLES - 1
            elif instruction.name in _FLOAT_SLOW:
                divider, divider_busy = len(costs), _FLOAT_SLOW_CYCLES - 1
            costs.append(cost)
            previous = instruction
        if divider_busy:  # what follows the block is unknown, so assume that it waits
            costs[divider] += divider_busy
        return costs

    def refill(self, previous: Instruction | None, branch: Instruction, target: Instruction) -> int:
        """cmemu."""
        if branch.access and not branch.access.single:
            total = 4 + branch.access.words
        elif branch.name in ("bx", "blx", "mov") and branch.sources == (LR,):
            total = 2 + (previous is not None and previous.access is None and LR in previous.results)
        else:
            total = _TAKEN.get(branch.name, 3)
        return total - 1 + (target.size == 4 and target.address % 4 == 2)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        varies = ("udiv", "sdiv") if self._m4 else ("udiv", "sdiv", "umull", "smull", "umlal", "smlal")
        return OperandCost[instruction.name.upper()] if instruction.name in varies else None

    def _cycles(self, previous: Instruction | None, instruction: Instruction) -> int:
        name = instruction.name
        if instruction.is_branch:
            return 1
        if instruction.access:
            return self._access_cycles(previous, instruction) + _float_stall(previous, instruction)
        if instruction.is_float:
            pair = name == "vmov" and len(instruction.results) == 2
            return (3 if name in _FLOAT_ACCUMULATE else 1 + pair) + _float_stall(previous, instruction)
        if previous is None or previous.in_it or previous.is_branch:
            pass
        elif name == "it":  # cmemu: folded onto a narrow instruction before it
            return int(previous.size == 4 or previous.access is not None or SP in previous.results)
        elif name == "nop" and previous.access and previous.access.single:  # jnk0le
            return int(not previous.access.loads and previous.access.index is None)
        return 2 if name in ("mla", "mls") and not self._m4 else _SYSTEM.get(name, 1)

    def _access_cycles(self, previous: Instruction | None, instruction: Instruction) -> int:
        """TRM 3.3.2, as corrected by cmemu and jnk0le."""
        access = instruction.access
        assert access is not None
        buffered = access.single and not access.loads and access.index is None
        cost = 1 if buffered else 1 + access.words
        if previous is None or previous.is_branch:
            return cost
        before = previous.access
        depends = bool(access.address_registers.intersection(previous.results))
        if before is None:
            return cost + depends
        if before.single and not before.loads and before.index is None:
            return cost + access.loads  # the buffered store still holds the bus
        if not (before.single and before.loads and access.single) or previous.in_it or instruction.in_it:
            return cost
        moved_base = before.step and before.base in access.address_registers
        other_memory = (before.base == PC) != (access.base == PC)  # all but literals are taken to be in SRAM
        return cost if depends or moved_base or other_memory or (access.step and not self._m4) else cost - 1


def _float_stall(previous: Instruction | None, instruction: Instruction) -> int:
    """An addend is read a cycle late. It is the result register, so it is not among the sources."""
    late = previous is not None and previous.name in _FLOAT_LATE_RESULT
    return int(late and previous is not None and not set(previous.results).isdisjoint(instruction.sources))


def operand_cycles(rule: int, first: int, second: int) -> int:
    """cmemu: the whole cost of a divide or an M3 long multiply, given its two operands as unsigned words.

    The emulator compiles this function with Numba.
    """
    if rule <= OperandCost.SDIV:
        if first == 0 or second == 0:
            return 2
        negative_divisor = rule == OperandCost.SDIV and second >> 31 == 1
        if rule == OperandCost.SDIV:
            first, second = min(first, 2**32 - first), min(second, 2**32 - second)
        bits = 0  # how much longer the dividend is than the divisor
        if negative_divisor:
            bits = int(second & (second - 1) == 0) - int(first == 2**31)
        for width in (16, 8, 4, 2, 1):
            longer, shorter = int(first >> width != 0), int(second >> width != 0)
            first, second = first >> width * longer, second >> width * shorter
            bits += width * (longer - shorter)
        return 3 if bits < 0 else 5 + bits // 4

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
