"""The stand-in for the model of a core whose cycles are unknown."""

from harness.timing.model import Cost, StraightCode, Timing


class Unmodelled(Timing):
    """Counts one cycle for each instruction. That serves only to notice a hang, and is never reported as cycles."""

    version = 0
    error = 0.0

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        return 0, [Cost(1)] * len(block)
