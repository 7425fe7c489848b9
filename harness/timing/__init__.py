"""Instructions to cycles, at zero wait states. No emulator is involved."""

from collections.abc import Callable, Sequence
from typing import Protocol

from harness.firmware.cores import Core
from harness.timing.cortex_m0 import CortexM0
from harness.timing.cortex_m3 import CortexM3
from harness.timing.thumb import Instruction, OperandCost


class Timing(Protocol):
    """One core: what it runs, and in how many cycles."""

    unaligned_singles: bool  # whether LDR, STR and their halfword forms take any address

    def refusal(self, instruction: Instruction) -> str | None:
        """Why the core would fault on the instruction, if it would."""

    def cycles(self, previous: Instruction | None, block: Sequence[Instruction]) -> list[int]:
        """The cost of each instruction of straight-line code, if it executes. A branch counts 1."""

    def refill(self, previous: Instruction | None, branch: Instruction, target: Instruction) -> int:
        """What a branch costs beyond that 1 when it is taken."""

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        """The rule that adds cycles to the instruction according to its operands."""


_MODELS: dict[str, Callable[[Core], Timing]] = {
    "cortex-m0": CortexM0,
    "cortex-m0plus": CortexM0,
    "cortex-m3": CortexM3,
    "cortex-m4": CortexM3,
}


def timing_for(core: Core) -> Timing:
    return _MODELS[core.family](core)
