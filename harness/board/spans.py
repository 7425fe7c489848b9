"""Stretches of a board's memory, and arithmetic on sets of them."""

from collections.abc import Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of memory."""

    address: int
    size: int  # in bytes

    @property
    def end(self) -> int:
        """The first address after the span."""
        return self.address + self.size


EMPTY = Span(0, 0)


def between(start: int, end: int) -> Span:
    return Span(start, end - start)


def merged(spans: Iterable[Span]) -> list[Span]:
    """Return the same bytes in order of address, with spans that touch or overlap joined."""
    result: list[Span] = []
    for span in sorted(span for span in spans if span.size > 0):
        if result and span.address <= result[-1].end:
            result[-1] = between(result[-1].address, max(result[-1].end, span.end))
        else:
            result.append(span)
    return result


def without(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """Return the bytes of `spans` that lie in no hole."""
    ordered_holes = merged(holes)
    result = []
    for span in merged(spans):
        start = span.address
        for hole in ordered_holes:
            if hole.address < span.end and start < hole.end:
                result.append(between(start, hole.address))
                start = hole.end
        result.append(between(start, span.end))
    return [span for span in result if span.size > 0]


def in_pieces(span: Span, most_bytes: int) -> list[Span]:
    """Cut a span into pieces of `most_bytes`, of which the last may be shorter."""
    return [between(start, min(start + most_bytes, span.end)) for start in range(span.address, span.end, most_bytes)]
