"""Compare a value of the failing run with the same value of the passing run."""

import math
from typing import Any

from harness.checks.why.formulas import Reading, View

Pair = tuple[Any, Any]  # something of the failing run, and the same of the passing one


def read_both(view: View | None, words: Pair) -> Pair:
    """Return the numbers that a view sees in two words. Without a view, they are exact numbers already."""
    return words if view is None else (view.read(int(words[0])), view.read(int(words[1])))


def movement(view: View | None, words: Pair) -> Any:
    """Return the failing run's number less the passing run's."""
    failing, passing = read_both(view, words)
    return failing - passing


def least_movement(view: View, words: Pair) -> int:
    """Return the movement by the shorter way round. In a signed byte, 127 to -128 is one step up."""
    return int(View(0, view.width, Reading.SIGNED).read(movement(view, words)))


def wraps_around(view: View, words: Pair) -> bool:
    """Return whether the shorter way from one word to the other passes the end of the view's range."""
    return bool(movement(view, words) != least_movement(view, words))


def constant_of(values: Pair) -> Any:
    """Return the value that both runs have, or None if they differ."""
    return values[0] if values[0] == values[1] else None


def size_of(difference: float) -> float:
    """Return the absolute value, with NaN counted as infinite."""
    return math.inf if difference != difference else abs(difference)
