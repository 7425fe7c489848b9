"""Where values go under the Procedure Call Standard for the Arm Architecture (AAPCS32, "Parameter Passing")."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.slots import Locations, Slot


class Aapcs:
    word = np.dtype(np.uint32)
    registers = 4
    most_by_value = math.inf

    def __init__(self, hard_float: bool) -> None:
        self._hard_float = hard_float

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        """The home of each argument, and the bytes of stack that they take."""
        places: list[Locations] = []
        next_core, stacked = 0, 0
        free_singles = set(range(16))
        for slot in slots:
            words, registers = -(-slot.size // 4), []
            if self._in_fpu(slot):
                # A float may fill the hole that a double's alignment left, until one has gone to the stack.
                runs = (range(first, first + words) for first in range(0, 16, slot.float_bytes // 4))
                run = next(filter(free_singles.issuperset, runs), range(0))
                free_singles -= set(run or range(16))
                registers = [f"s{number}" for number in run]
            else:
                next_core += next_core % 2 * (slot.alignment >= 8)
                if next_core + words <= 4 or not stacked:  # only the first on the stack may be split
                    registers = [f"r{number}" for number in range(next_core, min(next_core + words, 4))]
                next_core += words
            if not registers:
                stacked += -stacked % (8 if slot.alignment >= 8 else 4)
            end = stacked + 4 * (words - len(registers))
            places.append((*registers, *range(stacked, end, 4)))
            stacked = end
        return places, stacked + -stacked % 8

    def place_result(self, slot: Slot) -> Locations | None:
        """None if it comes back in memory, whose address the caller passes first."""
        in_registers = self._in_fpu(slot) or not slot.is_struct or slot.size <= 4
        return self.place([slot])[0][0] if in_registers else None

    def _in_fpu(self, slot: Slot) -> bool:
        return self._hard_float and 0 < slot.size <= 4 * slot.float_bytes
