"""Add up every metric over a set of rows, in memory that does not grow with their number."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.gate.metrics import METRICS, Metric, Rows, Total
from harness.gate.record import Figures, Totals
from harness.target.listening import Batch

_HISTOGRAM_BINS = 32


class Adder:
    """Takes a set of rows batch by batch. How the rows are cut into batches changes no digest."""

    def __init__(self, stream: bool = False) -> None:
        self._stream = stream
        self.rows = 0
        self.worst_inputs: dict[tuple[str, str], Batch] = {}  # by metric and part
        self._sums: dict[tuple[str, str], float] = {}  # or the greatest value, for a metric that wants that
        self._value_counts: Counter[tuple[str, str]] = Counter()
        self._hashes: dict[tuple[str, int], Any] = {}
        self._cycles: Counter[int] = Counter()
        self._magnitude = 0.0

    def add(self, batch: Batch, rows: Rows) -> None:
        results, scores = rows.results, rows.scores
        self.rows += len(results.counts)
        with np.errstate(all="ignore"):
            for metric in METRICS.values():
                for part, values in metric.parts(rows).items():
                    self._add_values(metric, part, np.asarray(values), batch)
        if scores.compared is not None:
            self._magnitude = max(self._magnitude, _finite(float(np.abs(scores.compared[1]).max()), instead=0))
        counts, times = np.unique(results.counts, return_counts=True)
        self._cycles.update(dict(zip(counts.tolist(), times.tolist(), strict=True)))
        self.digest("inputs", batch)
        self.digest("outputs", results.outputs)
        self.digest("decisions", [] if scores.decisions is None else [scores.decisions])
        self.digest("labels", [] if rows.labels is None else [rows.labels])

    def digest(self, name: str, arrays: Sequence[Array]) -> None:
        for number, array in enumerate(arrays):
            data = array.tobytes() if array.dtype.kind in "biuf" else "".join(f"{x}\n" for x in array.flat).encode()
            self._hashes.setdefault((name, number), hashlib.sha256()).update(data)

    def totals(self) -> Totals:
        figures: Figures = {}
        for (name, part), value in self._sums.items():
            total = METRICS[name].total
            if total in (Total.MEAN, Total.RMS):
                value /= self._value_counts[name, part]
            figures.setdefault(name, {})[part] = _finite(math.sqrt(value) if total is Total.RMS else value)
        hashes: dict[str, Any] = {}
        for (name, _), one in self._hashes.items():
            hashes.setdefault(name, hashlib.sha256()).update(one.digest())
        digests = {name: joined.hexdigest()[:32] for name, joined in hashes.items()}
        return Totals(self.rows, figures, digests, self._magnitude)

    def histogram(self) -> list[tuple[int, int]]:
        """The lower edge of each bin of cycles, and its number of rows."""
        least = min(self._cycles, default=0)
        width = bin_width(least, max(self._cycles, default=0))
        bins: Counter[int] = Counter()
        for cycles, times in self._cycles.items():
            bins[cycles - (cycles - least) % width] += times
        return sorted(bins.items())

    def _add_values(self, metric: Metric, part: str, values: Array, batch: Batch) -> None:
        key = metric.name, part
        if metric.total not in (Total.WORST, Total.SIZE):
            terms = np.square(values, dtype=np.float64) if metric.total is Total.RMS else values
            self._sums[key] = self._sums.get(key, 0.0) + float(terms.sum(dtype=np.float64))
            self._value_counts[key] += values.size
            return
        worst = _finite(float(values.max()))
        if worst <= self._sums.get(key, -1.0):
            return
        self._sums[key] = worst
        if metric.total is Total.WORST and values.ndim:
            row = int(values.reshape(len(values), -1).max(1).argmax())
            self.worst_inputs[key] = tuple(array[0 if self._stream else row : row + 1].copy() for array in batch)
        elif metric.total is Total.WORST:  # one number for the batch does not say which row caused it
            self.worst_inputs[key] = tuple(array.copy() for array in batch)


def bin_width(least: int, most: int) -> int:
    return (most - least) // _HISTOGRAM_BINS + 1


def _finite(value: float, instead: float = sys.float_info.max) -> float:
    """JSON has neither infinity nor NaN."""
    return value if math.isfinite(value) else instead
