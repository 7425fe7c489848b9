"""Where scalars go under the Procedure Call Standard for the Arm Architecture (AAPCS32, "Parameter Passing")."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Word = str | int  # a register's name, or an offset from the stack pointer


def place(types: Sequence[np.dtype[Any]], hard_float: bool) -> tuple[list[tuple[Word, ...]], int]:
    """The home of each word of each argument, low word first, and the bytes of stack that they take.

    A return value is placed like a sole argument.
    """
    places: list[tuple[Word, ...]] = []
    next_core, stacked = 0, 0
    free_singles = list(range(16))
    for dtype in types:
        words = 2 if dtype.itemsize == 8 else 1
        if hard_float and dtype.kind == "f":
            # A float may fill the hole that a double's alignment left, until one has gone to the stack.
            first = next((s for s in free_singles if s % words == 0 and s + words - 1 in free_singles), None)
            if first is not None:
                free_singles = [s for s in free_singles if not first <= s < first + words]
                places.append(tuple(f"s{first + i}" for i in range(words)))
                continue
            free_singles = []
        else:
            next_core += next_core % words
            next_core += words
            if next_core <= 4:
                places.append(tuple(f"r{i}" for i in range(next_core - words, next_core)))
                continue
        stacked += -stacked % (4 * words)
        places.append(tuple(range(stacked, stacked + 4 * words, 4)))
        stacked += 4 * words
    return places, stacked + -stacked % 8
