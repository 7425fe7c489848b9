"""What is kept of the predictions of one check, in memory that does not grow with their number."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import Batch, Verdict
from harness.gate.record import Digests, Worst

_MOST_CASES = 32  # beside the worst
_CASES_BYTES = 16 << 10
_STREAM_BYTES = 16 << 10  # a longer one is cut
_MOST_POINTS, _MOST_OUTLIERS = 1000, 200
_MOST_CLASSES = 32
_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)


class Sample:
    def __init__(self, stream: bool, for_report: bool) -> None:
        self._stream, self._for_report = stream, for_report
        self.worst = Worst(0, None, 0, 0)
        self.counts: Counter[int] = Counter()
        self._extremes: dict[str, Batch] = {}
        self._others: list[tuple[int, Batch]] = []  # those of the lowest rank
        self.digest = Digest()
        self.points: Array = np.empty((0, 3))  # rank, the reference's value and the firmware's
        self.outliers: list[tuple[float, float]] = []  # the same two values, for the worst of each batch
        self.errors: Counter[int] = Counter()  # by eighths of an octave
        self.confusion: Counter[tuple[str, str]] = Counter()

    def add(self, batch: Batch, verdict: Verdict, digest: bool) -> None:
        results, worst, first = verdict.results, self.worst, not self.worst.rows
        figures = {"error": verdict.errors, "cycles": results.counts, "stack_bytes": results.stack_depths}
        for name, values in figures.items():
            if values is not None and (first or values.max() > getattr(worst, name)):
                setattr(worst, name, values.max().item())
                self._extremes[name] = self._case(batch, int(values.argmax()))

        # Ranks that look random but follow from a row's number, so that how rows are batched does not matter.
        ranks = np.arange(worst.rows + 1, worst.rows + 1 + len(batch[0]), dtype=np.uint64) * _GOLDEN
        worst.rows += len(ranks)
        rows = np.array([len(ranks) - 1]) if self._stream else _lowest(ranks, _MOST_CASES)
        bar = self._others[-1][0] if len(self._others) == _MOST_CASES else 2**64
        fresh = [
            (rank, self._case(batch, row)) for rank, row in zip(ranks[rows].tolist(), rows, strict=True) if rank < bar
        ]
        self._others = sorted(self._others + fresh, key=lambda pair: pair[0])[:_MOST_CASES]

        self.counts.update(dict(zip(*(a.tolist() for a in np.unique(results.counts, return_counts=True)), strict=True)))
        if digest:
            self.digest.add(batch, verdict)
        if self._for_report:
            self._add_details(verdict, ranks)

    def cases(self, most_rows: int) -> list[Batch]:
        """The worst, and as many others as are small and quick to run again."""
        chosen = {b"".join(array.tobytes() for array in case): case for case in self._extremes.values()}
        for _, case in self._others:
            rows = sum(len(each[0]) for each in [*chosen.values(), case])
            if rows <= most_rows and rows * sum(array[0].nbytes for array in case) <= _CASES_BYTES:
                chosen.setdefault(b"".join(array.tobytes() for array in case), case)
        return list(chosen.values())

    def _case(self, batch: Batch, row: int) -> Batch:
        most = max(_STREAM_BYTES // sum(array[0].nbytes for array in batch), 1)
        return tuple((array[: min(row + 1, most)] if self._stream else array[row : row + 1]).copy() for array in batch)

    def _add_details(self, verdict: Verdict, ranks: Array) -> None:
        if verdict.compared is not None:
            rows = _lowest(ranks, _MOST_POINTS)
            ours, theirs = (np.asarray(side).reshape(len(ranks), -1) for side in verdict.compared)
            columns = (ranks[rows] >> np.uint64(8)).astype(np.int64) % ours.shape[1]
            points = np.vstack([self.points, np.c_[ranks[rows], theirs[rows, columns], ours[rows, columns]]])
            self.points = points[_lowest(points[:, 0], _MOST_POINTS)]
            row = int(np.argmax(ranks if verdict.errors is None else verdict.errors))
            column = int(abs(ours[row].astype(np.float64) - theirs[row]).argmax())
            self.outliers.append((float(theirs[row, column]), float(ours[row, column])))
            if len(self.outliers) == 2 * _MOST_OUTLIERS:
                self.outliers = sorted(self.outliers, key=lambda pair: -abs(pair[0] - pair[1]))[:_MOST_OUTLIERS]
        if verdict.errors is not None:
            eighths = np.floor(8 * np.log2(np.clip(verdict.errors, 2.0**-100, 2.0**100))).astype(np.int64)
            bins = np.bincount(eighths + 800)
            self.errors.update({int(index) - 800: int(bins[index]) for index in np.flatnonzero(bins)})
        if verdict.decisions is not None and verdict.right is not None and verdict.decisions.ndim == 1:
            classes, indices = np.unique(np.stack([verdict.right, verdict.decisions]), return_inverse=True)
            if len(classes) <= _MOST_CLASSES and len(self.confusion) <= _MOST_CLASSES**2:
                right, ours = indices.reshape(2, -1)
                pairs = np.bincount(right * len(classes) + ours)
                for pair in np.flatnonzero(pairs):
                    self.confusion[str(classes[pair // len(classes)]), str(classes[pair % len(classes)])] += int(
                        pairs[pair]
                    )


class Digest:
    def __init__(self) -> None:
        self._rows = 0
        self._hashes: dict[tuple[str, int], Any] = {}

    def add(self, batch: Batch, verdict: Verdict) -> None:
        self._rows += len(batch[0])
        decisions = [] if verdict.decisions is None else [verdict.decisions]
        for name, arrays in (("inputs", batch), ("outputs", verdict.results.outputs), ("decisions", decisions)):
            for number, array in enumerate(arrays):
                data = array.tobytes() if array.dtype.kind in "biuf" else "".join(f"{x}\n" for x in array.flat).encode()
                self._hashes.setdefault((name, number), hashlib.sha256()).update(data)

    def result(self) -> Digests | None:
        def joined(wanted: str) -> str:
            parts = [found.digest() for (name, _), found in self._hashes.items() if name == wanted]
            return hashlib.sha256(b"".join(parts)).hexdigest()[:32] if parts else ""

        return (
            Digests(self._rows, joined("inputs"), joined("outputs"), joined("decisions") or None)
            if self._rows
            else None
        )


def _lowest(values: Array, count: int) -> Array:
    return np.arange(len(values)) if len(values) <= count else np.argpartition(values, count)[:count]
