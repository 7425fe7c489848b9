"""Keep some of a check's rows, to run them again under other conditions."""

import numpy as np

from harness.calling.values import Array
from harness.target.model import Model
from harness.target.results import Results

_MOST_ROWS, _MOST_BYTES = 8192, 8 << 20  # of the rows that are kept by chance
_FEWEST_ROWS = 8
_MOST_PATHS = 256
_FIRST_ROWS = 3  # a search starts with all zeros, all lowest and all highest

_Row = tuple[int, tuple[Array, ...]]  # its number among the rows seen, and a batch of that row alone


class Sample:
    """The extreme rows, one row for each way through the code, and others by chance. One check gives one sample."""

    def __init__(self, model: Model) -> None:
        self.seen = 0
        self._rng = np.random.default_rng(0)
        self._room = max(min(_MOST_ROWS, _MOST_BYTES // sum(spec.nbytes for spec in model.inputs)), _FEWEST_ROWS)
        self._extremes: dict[str, tuple[float, _Row]] = {}  # the most important first
        self._ends: list[_Row] = []  # the first rows, and the last
        self._paths: dict[int, _Row] = {}  # by count of cycles
        self._share = 1.0  # the chance that a row is kept
        self._by_chance: list[tuple[Array, ...]] = []  # the rows' numbers, then their batch
        self._held = 0

    def add(self, batch: tuple[Array, ...], results: Results, errors: Array | None) -> None:
        count = len(batch[0])

        def row(index: int) -> _Row:
            return self.seen + index, tuple(array[index : index + 1].copy() for array in batch)

        last = results.outputs[-1] if results.outputs else None
        for name, values, sign in (
            ("slowest", results.counts, 1),
            ("worst", errors, 1),
            ("lowest output", last, -1),
            ("highest output", last, 1),
            ("deepest", results.stack_depths, 1),
            ("quickest", results.counts, -1),
        ):
            if values is not None:
                index = int(values.argmax() if sign > 0 else values.argmin())
                height = sign * float(values.flat[index])
                if name not in self._extremes or height > self._extremes[name][0]:
                    self._extremes[name] = height, row(index // (values.size // count))
        firsts = self._ends[:-1] + [row(index) for index in range(min(count, _FIRST_ROWS - self.seen))]
        self._ends = [*firsts, row(count - 1)]
        if room := min(_MOST_PATHS, self._room) - len(self._paths):
            for cycles in sorted(results.histogram.keys() - self._paths.keys(), key=results.histogram.__getitem__)[
                :room
            ]:
                self._paths[cycles] = row(int((results.counts == cycles).argmax()))
        self._keep_by_chance(batch)
        self.seen += count

    def rows(self, most: int) -> tuple[Array, ...]:
        """Up to `most` different rows, in the order in which they ran."""
        chosen = dict([*(row for _, row in self._extremes.values()), *self._ends, *self._paths.values()])
        numbers = list(chosen)[:most]
        others, *arrays = map(np.concatenate, zip(*self._by_chance, strict=True))
        spare = np.flatnonzero(~np.isin(others, numbers))
        picks = np.random.default_rng(0).permutation(spare)[: most - len(numbers)]
        order = np.argsort([*numbers, *others[picks].tolist()])
        return tuple(
            np.concatenate([*(chosen[number][index] for number in numbers), array[picks]])[order]
            for index, array in enumerate(arrays)
        )

    def _keep_by_chance(self, batch: tuple[Array, ...]) -> None:
        count = len(batch[0])
        if self._share == 1:
            picks = np.arange(count)
        else:
            picks = np.unique(self._rng.integers(0, count, self._rng.binomial(count, self._share)))
        self._by_chance.append((picks + self.seen, *(array[picks] for array in batch)))
        self._held += len(picks)
        while self._held > self._room:
            stays = self._rng.random(self._held) < 0.5
            self._by_chance = [tuple(np.concatenate(parts)[stays] for parts in zip(*self._by_chance, strict=True))]
            self._held = int(stays.sum())
            self._share /= 2
