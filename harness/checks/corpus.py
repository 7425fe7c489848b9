"""What a search remembers: the inputs that are worth varying. `rule` defines goals and labels."""

from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.target.listening import Batch

_MOST_LABEL_VALUES = 64  # once a label has had more different values than this, a new one is no news
_MOST_NEW_BRANCH_ROWS = 64  # that are kept of one batch
_MOST_NOVEL_VALUES = 1 << 24  # elements of the novel inputs, which bounds the memory that large ones take
_FEWEST_NOVEL = 4
_USES_AT_BIRTH = 32  # added to each count of uses, so that the newest input does not take every turn


class Seen(NamedTuple):
    """What running some inputs has shown. The last axis of each array has one entry for each input."""

    goals: Array  # a row for each goal; larger is more suspicious
    labels: Array  # a row for each label, the first of which is the length of the path through the code
    new_branches: Array  # how many each input was the first to take


class Corpus:
    """The *best* input for each goal, and the *novel* inputs, which reached a new branch or label."""

    def __init__(self, size: int) -> None:
        """`size` is the number of elements in one input."""
        self.best: Batch = ()  # one row for each goal; empty until an input has met the precondition
        self._heights = np.empty(0)  # of each goal, at its best input
        self._novel: list[Batch] = []  # each with one row
        self._uses: list[int] = []  # for each of those, how many inputs like it have run
        self._most_novel = max(_MOST_NOVEL_VALUES // size, _FEWEST_NOVEL)
        self._label_values: list[set[float]] = []

    def add(self, inputs: Batch, seen: Seen) -> None:
        if not self.best:
            self.best = tuple(np.repeat(array[:1], len(seen.goals), 0) for array in inputs)
            self._heights = np.full(len(seen.goals), -np.inf)
            self._label_values = [set() for _ in seen.labels]
        self._keep_best(inputs, seen.goals)
        news = self._news(seen)
        self._novel += [tuple(array[row : row + 1].copy() for array in inputs) for row in news]
        self._uses += news.values()
        del self._novel[: -self._most_novel]
        del self._uses[: -self._most_novel]

    def parents(self, rng: np.random.Generator, rows: int) -> Batch:
        """Return inputs to vary. Half are novel ones, mostly those whose kind has run least.

        The others are the best: as often that for the first goal, which is nearness to failing, as that for any other.
        """
        weights = 1 / (np.array(self._uses, np.float64) + _USES_AT_BIRTH) ** 2
        uses = rng.multinomial(rows // 2, weights / weights.sum())
        self._uses = (self._uses + uses).tolist()
        goals = rng.integers(0, len(self._heights), rows - rows // 2)
        goals[rng.random(len(goals)) < 0.5] = 0
        novel = [np.concatenate(arrays) for arrays in zip(*self._novel, strict=True)]
        return tuple(
            np.concatenate([new.repeat(uses, 0), best.take(goals, 0)])
            for new, best in zip(novel, self.best, strict=True)
        )

    def nothing_seen(self, rows: int) -> Seen:
        """Return what stands for inputs outside the precondition.

        They reach no goal, and all have the same labels, so that the precondition's edge is a boundary like any other.
        """
        goals = np.full((len(self._heights), rows), -np.inf)
        return Seen(goals, np.full((len(self._label_values), rows), -1.0), np.zeros(rows))

    def _keep_best(self, inputs: Batch, goals: Array) -> None:
        """Take the last input that reaches each goal's height. A tie moves too, which crosses level ground."""
        heights = goals.max(1)
        better = heights >= self._heights
        winners = goals.shape[1] - 1 - goals[better, ::-1].argmax(1)
        self._heights[better] = heights[better]
        for best, array in zip(self.best, inputs, strict=True):
            best[better] = array[winners]

    def _news(self, seen: Seen) -> dict[int, int]:
        """Return the novel rows, each with the number of rows in the batch that are like it."""
        paths = seen.labels[0]
        first_to_branch = seen.new_branches.nonzero()[0][:_MOST_NEW_BRANCH_ROWS].tolist()
        news = {row: int((paths == paths[row]).sum()) for row in first_to_branch}
        for known, label in zip(self._label_values, seen.labels, strict=True):
            if len(known) > _MOST_LABEL_VALUES:
                continue
            ordered = np.sort(label)
            new_values = {ordered[0], *ordered[1:][ordered[1:] != ordered[:-1]].tolist()} - known
            known |= new_values
            if len(known) <= _MOST_LABEL_VALUES:
                for value in sorted(new_values):
                    has_it = label == value
                    news[int(has_it.argmax())] = int(has_it.sum())
        return news
