"""Where scalars go under avr-gcc's calling convention. A word is a pair of registers, named by the lower."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.aapcs import Word
from harness.errors import HarnessError


def place(types: Sequence[np.dtype[Any]]) -> tuple[list[tuple[Word, ...]], int]:
    """Arguments fill r25 down to r8, each with its low byte lowest. A return value is placed like a sole argument."""
    places: list[tuple[Word, ...]] = []
    register = 26
    for dtype in types:
        size = max(dtype.itemsize, 2)
        register -= size
        if register < 8:
            raise HarnessError("on AVR the arguments may take 18 bytes at most; pass the rest in an array")
        places.append(tuple(f"r{register + offset}" for offset in range(0, size, 2)))
    return places, 0
