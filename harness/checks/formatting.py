"""Write numbers and arrays for the message of a failure."""

from collections.abc import Iterable
from typing import Any

import numpy as np

# The lines below a message's headline, each a label and a text. An empty label continues the line above.
MessageLines = list[tuple[str, str]]

_USUAL_DIGITS = 7  # about what a float32 holds
_MOST_DIGITS = 17  # enough to tell any two float64 apart
_MOST_SHOWN = 100  # elements of an array that is written out whole
_MOST_UNMARKED = 4  # elements; among so few, the reader needs no mark
_NEIGHBOURS = 3  # elements on each side of a marked one
_EXCERPT = 8  # elements of an array that is too long to write out


def labelled(label: str, texts: Iterable[str]) -> MessageLines:
    """Return the texts as one entry of a message, in which only the first line has the label."""
    return [("" if number else label, text) for number, text in enumerate(texts)]


def show(values: Any, mark: int | None = None, digits: int = _USUAL_DIGITS) -> str:
    """Return an array as short text. With `mark`, a flat index, only that element and its neighbours are shown."""
    array = np.asarray(values)
    if mark is not None and array.size > _MOST_UNMARKED:
        start = max(mark - _NEIGHBOURS, 0)
        stop = mark + _NEIGHBOURS + 1
        texts = [show(value, digits=digits) for value in array.ravel()[start:stop]]
        texts[mark - start] = f">>{texts[mark - start]}<<"
        if start > 0:
            texts.insert(0, "...")
        if stop < array.size:
            texts.append("...")
        return f"[{', '.join(texts)}]"
    if array.size <= _MOST_SHOWN:
        formatter: Any = {"float_kind": f"{{:.{digits}g}}".format, "int_kind": str}
        return " ".join(np.array2string(array, separator=", ", formatter=formatter).split())
    nonzero = np.flatnonzero(array)
    start = min(int(nonzero[0]), array.size - _EXCERPT) if len(nonzero) else 0
    excerpt = show(array.ravel()[start : start + _EXCERPT]).removesuffix("]")
    return (
        f"shape {array.shape}, {len(nonzero):,} non-zero, {show(array.min())} to {show(array.max())}; "
        f"from element {start:,}: {excerpt}, ...]"
    )


def digits_apart(first: Any, second: Any) -> int:
    """Return how many significant digits it takes to show that two numbers differ, and by about how much."""
    gap = abs(float(first) - float(second))
    if not gap or not np.isfinite(gap):
        return _USUAL_DIGITS
    shared_digits = np.ceil(np.log10(max(abs(float(first)), abs(float(second))) / gap))
    return int(np.clip(shared_digits + 2, _USUAL_DIGITS, _MOST_DIGITS))
