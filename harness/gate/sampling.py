"""Choose the few rows of a check that a baseline records as its cases.

Each row has a *rank*, a number that looks random but follows from its position. The rows of the lowest ranks are a fair
sample, and the same one however the rows are cut into batches.
"""

from collections.abc import Iterable

import numpy as np

from harness.calling.values import Array
from harness.target.listening import Batch

_MOST_STREAM_BYTES = 16 << 10  # a longer stream is cut
_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)  # 2**64 over the golden ratio, whose multiples spread evenly


def ranks_of(first_row: int, count: int) -> Array:
    """Return the ranks of `count` rows, from the position `first_row` on."""
    return np.arange(first_row + 1, first_row + 1 + count, dtype=np.uint64) * _GOLDEN


def lowest(values: Array, count: int) -> Array:
    """Return the positions of the `count` lowest values, in no particular order."""
    return np.arange(len(values)) if len(values) <= count else np.argpartition(values, count)[:count]


class CaseSample:
    """Keeps the `most_cases` rows or streams of the lowest ranks, and gives as many as fit into `most_bytes`."""

    def __init__(self, stream: bool, most_cases: int, most_bytes: int) -> None:
        self._stream = stream
        self._most_cases = most_cases
        self._most_bytes = most_bytes
        self._kept: list[tuple[int, Batch]] = []  # with the lowest rank first

    def add(self, batch: Batch, ranks: Array) -> None:
        """Offer a batch, with the ranks of its rows. A stream is one case, and has the rank of its last row."""
        rank_to_beat = self._kept[-1][0] if len(self._kept) == self._most_cases else 2**64
        if self._stream:
            starts = {0: int(ranks[-1])}
        else:
            starts = {row: int(ranks[row]) for row in lowest(ranks, self._most_cases).tolist()}
        for row, rank in starts.items():
            if rank < rank_to_beat:
                self._kept.append((rank, self._first_case(tuple(array[row:] for array in batch))))
        self._kept = sorted(self._kept, key=lambda pair: pair[0])[: self._most_cases]

    def cases(self, worst: Iterable[Batch], most_rows: int) -> list[Batch]:
        """Return all the `worst` cases, and others from the sample while all together have at most `most_rows`."""
        chosen = {_as_bytes(case): case for case in map(self._first_case, worst)}
        rows = sum(len(case[0]) for case in chosen.values())
        for _, case in self._kept:
            more = rows + len(case[0])
            if more <= most_rows and more * _row_bytes(case) <= self._most_bytes and _as_bytes(case) not in chosen:
                chosen[_as_bytes(case)] = case
                rows = more
        return list(chosen.values())

    def _first_case(self, batch: Batch) -> Batch:
        """Return a copy of a batch's first row, or of as much of a stream as is recorded."""
        rows = max(_MOST_STREAM_BYTES // _row_bytes(batch), 1) if self._stream else 1
        return tuple(array[:rows].copy() for array in batch)


def _row_bytes(batch: Batch) -> int:
    return sum(array[:1].nbytes for array in batch)


def _as_bytes(case: Batch) -> bytes:
    return b"".join(array.tobytes() for array in case)
