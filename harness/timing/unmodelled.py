"""A core whose cycles we cannot model. Each instruction counts one, which serves only to notice a hang."""

from collections.abc import Sequence

from harness.isa.instruction import Instruction
from harness.timing.model import Cost, Timing


class Unmodelled(Timing):
    version = 0
    error = 0.0  # no cycles are reported

    def costs(self, before: Sequence[Instruction], block: Sequence[Instruction], taken: bool) -> tuple[int, list[Cost]]:
        return 0, [Cost(1)] * len(block)
