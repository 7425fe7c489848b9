"""Add up every metric over a set of rows, in memory that does not grow with their number."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.gate.metrics import METRICS, Aggregate, Metric, Observation
from harness.gate.record import DIGEST_LETTERS, Digest, Figures, Totals
from harness.target.listening import Batch

_HISTOGRAM_BINS = 32

MetricPart = tuple[str, str]  # the names of a metric and of one of its parts


class Accumulator:
    """Takes a set of rows batch by batch, and gives its `Totals`. Where the batches are cut changes no digest."""

    def __init__(self, stream: bool = False) -> None:
        self.rows = 0
        self.worst_inputs: dict[MetricPart, Batch] = {}  # the row, or the stream up to the row, that was worst
        self._stream = stream
        self._running: dict[MetricPart, float] = {}  # the greatest value so far, or the sum, by the metric's aggregate
        self._terms: Counter[MetricPart] = Counter()  # how many values each sum has
        self._hashes: dict[tuple[Digest, int], Any] = {}  # one for each array, such as each output
        self._rows_by_cycles: Counter[int] = Counter()
        self._magnitude = 0.0

    def add(self, batch: Batch, seen: Observation) -> None:
        """Add the inputs in `batch`, with what was seen of them."""
        results = seen.results
        scores = seen.scores
        self.rows += len(results.counts)
        with np.errstate(all="ignore"):
            for metric in METRICS.values():
                for part, values in metric.parts(seen).items():
                    if metric.aggregate in (Aggregate.WORST, Aggregate.SIZE):
                        self._keep_greatest(metric, part, np.asarray(values), batch)
                    else:
                        self._add_to_sum(metric, part, np.asarray(values))
        if scores.compared is not None:
            _, reference = scores.compared
            self._magnitude = max(self._magnitude, _finite(float(np.abs(reference).max()), instead=0))
        self._rows_by_cycles.update(results.histogram)
        self.digest(Digest.INPUTS, batch)
        self.digest(Digest.OUTPUTS, results.outputs)
        if scores.decisions is not None:
            self.digest(Digest.DECISIONS, [scores.decisions])
        if seen.labels is not None:
            self.digest(Digest.LABELS, [seen.labels])

    def digest(self, name: Digest, arrays: Sequence[Array]) -> None:
        """Hash more rows of some arrays, which must come in the same order each time."""
        for number, array in enumerate(arrays):
            is_numeric = array.dtype.kind in "biuf"
            data = array.tobytes() if is_numeric else "".join(f"{value}\n" for value in array.flat).encode()
            self._hashes.setdefault((name, number), hashlib.sha256()).update(data)

    def totals(self) -> Totals:
        figures: Figures = {}
        for (name, part), value in self._running.items():
            aggregate = METRICS[name].aggregate
            if aggregate in (Aggregate.MEAN, Aggregate.RMS):
                value /= self._terms[name, part]
            if aggregate is Aggregate.RMS:
                value = math.sqrt(value)
            figures.setdefault(name, {})[part] = _finite(value)
        joined: dict[str, Any] = {}
        for (digest, _), of_array in self._hashes.items():
            joined.setdefault(digest.value, hashlib.sha256()).update(of_array.digest())
        digests = {name: sha.hexdigest()[:DIGEST_LETTERS] for name, sha in joined.items()}
        return Totals(self.rows, figures, digests, self._magnitude)

    def histogram(self) -> list[tuple[int, int]]:
        """Return the lower edge of each bin of cycles, with its number of rows."""
        least = min(self._rows_by_cycles, default=0)
        width = bin_width(least, max(self._rows_by_cycles, default=0))
        bins: Counter[int] = Counter()
        for cycles, rows in self._rows_by_cycles.items():
            bins[cycles - (cycles - least) % width] += rows
        return sorted(bins.items())

    def _add_to_sum(self, metric: Metric, part: str, values: Array) -> None:
        key = metric.name, part
        terms = np.square(values, dtype=np.float64) if metric.aggregate is Aggregate.RMS else values
        self._running[key] = self._running.get(key, 0.0) + float(terms.sum(dtype=np.float64))
        self._terms[key] += values.size

    def _keep_greatest(self, metric: Metric, part: str, values: Array, batch: Batch) -> None:
        key = metric.name, part
        greatest = _finite(float(values.max()))
        if key in self._running and greatest <= self._running[key]:
            return
        self._running[key] = greatest
        if metric.aggregate is not Aggregate.WORST:
            return
        rows = slice(None)  # one number for the batch does not say which row caused it
        if values.ndim:
            row = int(values.argmax()) // (values.size // len(values))
            rows = slice(0 if self._stream else row, row + 1)
        self.worst_inputs[key] = tuple(array[rows].copy() for array in batch)


def bin_width(least: int, most: int) -> int:
    """Return how many cycles wide the bins of a histogram are that spans these counts."""
    return (most - least) // _HISTOGRAM_BINS + 1


def _finite(value: float, instead: float = sys.float_info.max) -> float:
    """Replace infinity and NaN, which JSON does not have."""
    return value if math.isfinite(value) else instead
