"""Choose the few rows of a check that a baseline records."""

from collections.abc import Iterable

import numpy as np

from harness.calling.values import Array
from harness.target.listening import Batch

_STREAM_BYTES = 16 << 10  # a longer one is cut
_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)


def ranks_of(first_row: int, count: int) -> Array:
    """Numbers that look random but follow from each row's position. The rows of the lowest are a fair sample."""
    return np.arange(first_row + 1, first_row + 1 + count, dtype=np.uint64) * _GOLDEN


def lowest(values: Array, count: int) -> Array:
    """The positions of the `count` lowest values."""
    return np.arange(len(values)) if len(values) <= count else np.argpartition(values, count)[:count]


class CaseSample:
    """Keeps up to `most_cases` cases, each a row or a stream, and gives as many as fit into `most_bytes`."""

    def __init__(self, stream: bool, most_cases: int, most_bytes: int) -> None:
        self._stream = stream
        self._most_cases = most_cases
        self._most_bytes = most_bytes
        self._kept: list[tuple[int, Batch]] = []  # by rank

    def add(self, batch: Batch, ranks: Array) -> None:
        bar = self._kept[-1][0] if len(self._kept) == self._most_cases else 2**64
        for row in [len(ranks) - 1] if self._stream else lowest(ranks, self._most_cases).tolist():
            if (rank := int(ranks[row])) < bar:
                self._kept.append((rank, self._cut(batch if self._stream else tuple(a[row:] for a in batch))))
        self._kept = sorted(self._kept, key=lambda pair: pair[0])[: self._most_cases]

    def cases(self, worst: Iterable[Batch], most_rows: int) -> list[Batch]:
        """The worst cases, and as many others as are small and quick to run again."""
        chosen = {_as_bytes(case): case for case in map(self._cut, worst)}
        rows = sum(len(case[0]) for case in chosen.values())
        for _, case in self._kept:
            more = rows + len(case[0])
            if more <= most_rows and more * _row_bytes(case) <= self._most_bytes and _as_bytes(case) not in chosen:
                chosen[_as_bytes(case)] = case
                rows = more
        return list(chosen.values())

    def _cut(self, batch: Batch) -> Batch:
        rows = max(_STREAM_BYTES // _row_bytes(batch), 1) if self._stream else 1
        return tuple(array[:rows].copy() for array in batch)


def _row_bytes(batch: Batch) -> int:
    return sum(array[:1].nbytes for array in batch)


def _as_bytes(case: Batch) -> bytes:
    return b"".join(array.tobytes() for array in case)
