"""Where values go under avr-gcc's calling convention. A word is a pair of registers, named by the lower."""

import math
from collections.abc import Sequence

import numpy as np

from harness.calling.slots import Locations, Slot
from harness.errors import HarnessError


class Avr:
    word = np.dtype(np.uint16)
    most_by_value = math.inf

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        """Arguments fill r25 down to r8, each with its low byte lowest."""
        places: list[Locations] = []
        register = 26
        for slot in slots:
            register -= slot.size + slot.size % 2
            if register < 8:
                raise HarnessError("on AVR the arguments may take 18 bytes at most; pass the rest in an array")
            places.append(tuple(f"r{register + offset}" for offset in range(0, slot.size, 2)))
        return places, 0

    def place_result(self, slot: Slot) -> Locations | None:
        size = 8 if slot.size > 4 else slot.size
        return self.place([slot._replace(size=size)])[0][0] if slot.size <= 8 else None
