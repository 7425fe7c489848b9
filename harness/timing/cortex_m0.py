"""The cycle models of Cortex-M0 and M0+, on which neighbouring instructions do not affect each other.

Source: table 3-1 of Arm's Technical Reference Manuals, DDI 0432C (M0) and DDI 0484C (M0+). POP counts PC among its
words, which is what the published totals of jnk0le/cortexm-AES and pornin/x25519-cm0 need.
"""

from harness.isa.instruction import Instruction
from harness.isa.thumb_groups import SYSTEM
from harness.timing.model import Cost, StraightCode, Timing


class CortexM0(Timing):
    """The Cortex-M0, whose pipeline has three stages."""

    version = 3
    error = 0.01
    _refill_cycles = 2  # to fill the pipeline again after a branch

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        refill = self._added_if_taken(before[-1]) if taken else 0
        return refill, [Cost(self._cycles(instruction)) for instruction in block]

    def _added_if_taken(self, branch: Instruction) -> int:
        if branch.access:  # POP with PC
            return branch.access.words + 1 + self._refill_cycles
        if branch.name == "bl":
            return 1 + self._refill_cycles
        return self._refill_cycles

    def _cycles(self, instruction: Instruction) -> int:
        if instruction.is_branch:
            return 1
        if instruction.access:
            return 1 + instruction.access.words
        if instruction.name in SYSTEM:
            return 2 + self._refill_cycles
        return self.core.multiply_cycles if instruction.name == "mul" else 1


class CortexM0Plus(CortexM0):
    """The Cortex-M0+, whose pipeline has two stages."""

    _refill_cycles = 1
