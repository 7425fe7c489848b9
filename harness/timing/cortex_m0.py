"""Cortex-M0 and M0+.

Source: table 3-1 of Arm's Technical Reference Manuals, DDI 0432C (M0) and DDI 0484C (M0+). Neighbouring
instructions do not affect each other. POP counts PC among its words, which is what the published totals of
jnk0le/cortexm-AES and pornin/x25519-cm0 need.
"""

from collections.abc import Sequence

from harness.isa.instruction import Instruction
from harness.isa.thumb import SYSTEM
from harness.timing.model import Cost, Timing


class CortexM0(Timing):
    version = 3
    error = 0.01
    _refill = 2

    def costs(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> tuple[int, list[Cost]]:
        return self._taken(before[-1]) if taken else 0, [Cost(self._cycles(instruction)) for instruction in block]

    def _taken(self, branch: Instruction) -> int:
        if branch.access:  # POP with PC
            return branch.access.words + 1 + self._refill
        return self._refill + (branch.name == "bl")

    def _cycles(self, instruction: Instruction) -> int:
        if instruction.is_branch:
            return 1
        if instruction.access:
            return 1 + instruction.access.words
        if instruction.name in SYSTEM:
            return 2 + self._refill
        return self.core.multiply_cycles if instruction.name == "mul" else 1


class CortexM0Plus(CortexM0):
    """The Cortex-M0+, whose pipeline has two stages."""

    _refill = 1
