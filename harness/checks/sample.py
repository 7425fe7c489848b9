"""Keep some of a check's rows, to run them again under other conditions."""

from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

# The rows that are kept by chance.
_MOST_ROWS = 8192
_MOST_BYTES = 8 << 20
_FEWEST_ROWS = 8

_MOST_PATHS = 256
_FIRST_ROWS = 3  # a search starts with all zeros, all lowest and all highest


class _Row(NamedTuple):
    """One row that is kept for a reason."""

    number: int  # among all the rows seen
    batch: Batch  # with that row alone


class Sample:
    """Some of one check's rows: the extreme ones, the first and the last, one for each path, and others by chance.

    A *path* is a way through the code. Rows that take equally many cycles are taken to share one.
    """

    def __init__(self, model: Model) -> None:
        self.seen = 0  # rows
        self._extremes: dict[str, tuple[float, _Row]] = {}  # by kind, the most important first: a height and its row
        self._ends: list[_Row] = []  # the first rows, and the last
        self._paths: dict[int, _Row] = {}  # by count of cycles

        self._rng = np.random.default_rng(0)
        self._room = max(min(_MOST_ROWS, _MOST_BYTES // sum(spec.nbytes for spec in model.inputs)), _FEWEST_ROWS)
        self._chance = 1.0  # that a row is kept; it halves whenever the room is full
        self._by_chance: list[tuple[Array, ...]] = []  # for each batch: the kept rows' numbers, then their arrays
        self._held = 0  # rows in those

    def add(self, batch: Batch, results: Results, errors: Array | None) -> None:
        """Offer the rows of a batch, with their results and their errors if the check measures any."""
        count = len(batch[0])
        self._keep_extremes(batch, results, errors)
        first_rows = [self._row(batch, index) for index in range(min(count, _FIRST_ROWS - self.seen))]
        self._ends = [*self._ends[:-1], *first_rows, self._row(batch, count - 1)]
        if room := min(_MOST_PATHS, self._room) - len(self._paths):
            rarest_first = sorted(results.histogram.keys() - self._paths.keys(), key=results.histogram.__getitem__)
            for cycles in rarest_first[:room]:
                self._paths[cycles] = self._row(batch, int((results.counts == cycles).argmax()))
        self._keep_by_chance(batch)
        self.seen += count

    def rows(self, most: int) -> Batch:
        """Return up to `most` different rows, the most important ones, in the order in which they ran."""
        for_a_reason = dict([*(row for _, row in self._extremes.values()), *self._ends, *self._paths.values()])
        numbers = list(for_a_reason)[:most]
        other_numbers, *other_arrays = map(np.concatenate, zip(*self._by_chance, strict=True))
        spare = np.flatnonzero(~np.isin(other_numbers, numbers, kind="sort"))
        if len(spare) > most - len(numbers):
            spare = np.random.default_rng(0).permutation(spare)[: most - len(numbers)]
        order = np.argsort([*numbers, *other_numbers[spare].tolist()])
        return tuple(
            np.concatenate([*(for_a_reason[number][index] for number in numbers), others[spare]])[order]
            for index, others in enumerate(other_arrays)
        )

    def _row(self, batch: Batch, index: int) -> _Row:
        return _Row(self.seen + index, tuple(array[index : index + 1].copy() for array in batch))

    def _keep_extremes(self, batch: Batch, results: Results, errors: Array | None) -> None:
        last_output = results.outputs[-1] if results.outputs else None
        for kind, values, sign in (
            ("slowest", results.counts, 1),
            ("worst", errors, 1),
            ("lowest output", last_output, -1),
            ("highest output", last_output, 1),
            ("deepest", results.stack_depths, 1),
            ("quickest", results.counts, -1),
        ):
            if values is None:
                continue
            element = int(values.argmax() if sign > 0 else values.argmin())
            height = sign * float(values.flat[element])
            if kind not in self._extremes or height > self._extremes[kind][0]:
                self._extremes[kind] = height, self._row(batch, element // (values.size // len(values)))

    def _keep_by_chance(self, batch: Batch) -> None:
        count = len(batch[0])
        if self._chance == 1:
            picks = np.arange(count)
        elif draws := self._rng.binomial(count, self._chance):
            picks = np.unique(self._rng.integers(0, count, draws))
        else:
            return
        self._by_chance.append((picks + self.seen, *(array[picks] for array in batch)))
        self._held += len(picks)
        while self._held > self._room:
            stays = self._rng.random(self._held) < 0.5
            self._by_chance = [tuple(np.concatenate(parts)[stays] for parts in zip(*self._by_chance, strict=True))]
            self._held = int(stays.sum())
            self._chance /= 2
