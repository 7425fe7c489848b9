"""Cortex-M0 and M0+.

Source: table 3-1 of Arm's Technical Reference Manuals, DDI 0432C (M0) and DDI 0484C (M0+). Neighbouring
instructions do not affect each other. POP counts PC among its words, which is what the published totals of
jnk0le/cortexm-AES and pornin/x25519-cm0 need.
"""

from collections.abc import Sequence

from harness.firmware.cores import Core
from harness.timing.thumb import Instruction

_SYSTEM = {"mrs", "msr", "dmb", "dsb", "isb"}


class CortexM0:
    unaligned_singles = False

    def __init__(self, core: Core) -> None:
        self._multiply_cycles = core.multiply_cycles
        self._refill = 1 if core.family == "cortex-m0plus" else 2  # the pipeline has two stages or three

    def refusal(self, instruction: Instruction) -> str | None:
        name, text = instruction.name, instruction.text
        thumb2 = name in ("cbz", "cbnz", "it") or (instruction.size == 4 and name not in {*_SYSTEM, "bl", "udf"})
        masks = "basepri" in text or "faultmask" in text or (name == "cps" and "f" in text)
        return "it is not in Armv6-M" if thumb2 or masks else None

    def cycles(self, previous: Instruction | None, block: Sequence[Instruction]) -> list[int]:
        return [self._cycles(instruction) for instruction in block]

    def refill(self, previous: Instruction | None, branch: Instruction, target: Instruction) -> int:
        if branch.access:  # POP with PC
            return branch.access.words + 1 + self._refill
        return self._refill + (branch.name == "bl")

    def operand_cost(self, instruction: Instruction) -> None:
        return None

    def _cycles(self, instruction: Instruction) -> int:
        if instruction.is_branch:
            return 1
        if instruction.access:
            return 1 + instruction.access.words
        if instruction.name in _SYSTEM:
            return 2 + self._refill
        return self._multiply_cycles if instruction.name == "mul" else 1
