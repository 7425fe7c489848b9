"""The guided search: a broad spread of inputs first, then climbing from the best of them.

An input here is one flattened row per Input. For a stream, that row holds a whole sequence.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.signs import aligned_inputs
from harness.checks.trial import Found, Trial
from harness.errors import Fault
from harness.target.listening import Batch

_MOST_CORNERS = 20_000
_MOST_LABELS = 64  # past this many different values, a new one is no news
# These bound the memory that large inputs take. Both count elements of inputs.
_MOST_GOAL_VALUES = 1 << 22  # of the best inputs, one for each goal
_MOST_NOVEL_VALUES = 1 << 24


class _Spent(Exception):
    pass


class _Seen(NamedTuple):
    goals: Array  # one row per goal, one column per input; larger is more suspicious
    labels: Array  # likewise: the instructions run, then some outputs
    new_branches: Array


def search(
    trial: Trial, rng: np.random.Generator, length: int | None, allowed: Callable[[], int], effort: float
) -> None:
    """Raise `Found` at the first failure. `allowed` gives the rows that may yet run, and `length` is a stream's."""
    target = trial.model.target
    target.forget_branches()
    state = _Search(trial, rng, length, allowed)
    try:
        target.searching = True
        with np.errstate(all="ignore"):
            state.spread(effort)
            for turn in itertools.count():
                state.follow_slopes(turn)
                state.find_boundaries(turn, *state.mutate())
    except _Spent:
        pass
    finally:
        target.searching = False


class _Search:
    """The inputs worth varying, and the ways to vary them."""

    def __init__(self, trial: Trial, rng: np.random.Generator, length: int | None, allowed: Callable[[], int]) -> None:
        self._trial = trial
        self._rng = rng
        self._length = length
        self._allowed = allowed
        lead = (length,) if length else ()
        self._spaces = [Candidates(spec, lead + spec.shape, rng) for spec in trial.model.inputs]
        self._size = sum(space.size for space in self._spaces)
        self._best: Batch = ()  # one input per goal
        self._best_goals = np.empty(0)
        self._novel: list[Batch] = []  # inputs that reached a new branch or a new label
        self._uses: list[int] = []  # of each of those: how many like it have run
        self._labels: dict[int, set[float]] = {}
        self._total = 0  # how many inputs the search may run
        self._most_goals = max(_MOST_GOAL_VALUES // self._size, 5)

    def spread(self, effort: float) -> None:
        for corner in range(3):  # all zero, all low, all high; these also tell what a row costs
            self._try(tuple(space.corner(corner) for space in self._spaces))
        self._total = self._allowed() // (self._length or 1)
        if self._length is None and self._size > self._total // 48:  # `follow_slopes` would take too many of the runs
            for inputs in aligned_inputs(self._trial, self._spaces, self._rng, effort):
                self._try(tuple(array[: max(self._total // 8, 2)] for array in inputs))
        most = min(self._total // 8, _MOST_CORNERS)
        for count in (7, 5, 3):  # every combination of as many corner values as there is room for
            if self._size < 32 and count**self._size <= most:
                self._try(self._combinations([s.corners_of(i)[:count] for s in self._spaces for i in range(s.size)]))
                break
        for _ in range(16):
            self._try(tuple(space.fresh(self._round()) for space in self._spaces))
            constants = self._trial.model.target.branch_constants()
            for space in self._spaces:
                space.learn_constants(constants)

    def mutate(self) -> tuple[Batch, Batch, _Seen]:
        """Vary the best inputs, and the novel ones whose kind has run least."""
        rows, rng = self._round(), self._rng
        if not self._novel:  # no input has met the precondition yet
            fresh = tuple(space.fresh(rows) for space in self._spaces)
            return fresh, fresh, self._try(fresh)
        weights = 1 / (np.array(self._uses) + 32.0) ** 2
        picks = rng.choice(len(weights), rows // 2, p=weights / weights.sum())
        self._uses = (self._uses + np.bincount(picks, minlength=len(weights))).tolist()
        goals = np.where(
            rng.random(rows - len(picks)) < 0.5, 0, rng.integers(0, len(self._best_goals), rows - len(picks))
        )
        novel = [np.concatenate(arrays) for arrays in zip(*self._novel, strict=True)]
        parents = tuple(np.concatenate([new[picks], best[goals]]) for new, best in zip(novel, self._best, strict=True))

        changed = rng.integers(0, len(parents), rows)
        children = tuple(
            np.where(
                ((changed == i) | (rng.random(rows) < 0.1))[:, None], space.mutate(array, rng.permutation(array)), array
            )
            for i, (space, array) in enumerate(zip(self._spaces, parents, strict=True))
        )
        return parents, children, self._try(children)

    def follow_slopes(self, turn: int) -> None:
        """Move each element in turn to its farther rail, then move them all the way that helped each goal.

        That finds the input whose signs match a neuron's weights, which noise never does.
        """
        rng = self._rng
        if not self._best:
            return
        if turn % 3 == 2:
            base = tuple(space.fresh(1) for space in self._spaces)
        elif turn == 0:
            base = tuple(s.spec.from_unit(rng.uniform(-0.01, 0.01, (1, s.size))) for s in self._spaces)
        else:
            goal = 0 if turn % 3 == 1 else rng.integers(len(self._best_goals))
            base = tuple(array[goal : goal + 1].copy() for array in self._best)
        far: list[Array] = []
        near: list[Array] = []
        for space, array in zip(self._spaces, base, strict=True):
            low, high = space.rails
            is_high = array > low / 2 + high / 2
            far.append(np.where(is_high, low, high))
            near.append(np.where(is_high, high, low))

        # A large input is probed in part, and the rest keeps its value.
        probed = rng.permutation(self._size)[: max(self._total // 6, 1)]
        level = self._try(base).goals
        if np.isneginf(level[0, 0]):  # outside the precondition
            return
        steps = range(0, len(probed), self._round())
        masks = (probed[start : start + steps.step, None] == np.arange(self._size) for start in steps)
        gains = np.zeros((len(level), self._size))
        moved = np.hstack([self._try(self._blend(base, far, mask)).goals for mask in masks])
        gains[:, probed] = np.where(np.isneginf(moved), 0, np.nan_to_num(moved - level))

        gains = gains[gains.any(1)]
        if len(gains):
            leap = self._blend(self._blend(base, near, gains < 0), far, gains > 0)
            self._try(tuple(array[: max(self._total // 8, 1)] for array in leap))
            # Shorter leaps, for goals that do not rise all the way: fewer elements, or part of the distance.
            picks = rng.integers(0, len(gains), min(self._round(), 64))
            ranks = (-abs(gains[picks])).argsort(1).argsort(1)
            part = self._blend(
                base, [a[picks] for a in leap], ranks < self._size ** rng.uniform(0.2, 1.5, (len(picks), 1))
            )
            shares = np.minimum(rng.uniform(0, 2, (len(picks), 1)), 1)
            self._try(
                tuple(
                    s.spec.nearest(b * (1 - shares) + p * shares)
                    for s, b, p in zip(self._spaces, base, part, strict=True)
                )
            )

    def find_boundaries(self, turn: int, parents: Batch, children: Batch, seen: _Seen) -> None:
        """Halve the way between inputs that behave differently, down to neighbours. Off-by-one faults live there."""
        # Each halving is a batch, which costs more than hundreds of quick rows. So a long search takes more at once.
        period = max(self._round() // 256, 1)
        if parents is children or turn % period:
            return
        picks = self._rng.permutation(len(parents[0]))[: max(period * self._round() // 16, 1)]
        inside, outside = tuple(array[picks] for array in children), tuple(array[picks] for array in parents)
        labels = seen.labels[:, picks]
        # Half follow the path through the code, and half the edge of a level stretch of the output, such as a clamp.
        ignored = (np.arange(len(labels))[:, None] > 0) & (self._rng.random(len(picks)) < 0.5)
        open_ = ~((self._try(outside).labels == labels) | ignored).all(0)
        for _ in range(8 * max(space.spec.dtype.itemsize for space in self._spaces)):
            inside, outside = tuple(a[open_] for a in inside), tuple(a[open_] for a in outside)
            labels, ignored = labels[:, open_], ignored[:, open_]
            if not open_.any():
                return
            middle = tuple(map(_midpoint, inside, outside))
            open_ = _differs(middle, inside) & _differs(middle, outside)
            same = ((self._try(middle).labels == labels) | ignored).all(0)[:, None]
            inside = tuple(np.where(same, m, a) for m, a in zip(middle, inside, strict=True))
            outside = tuple(np.where(same, a, m) for m, a in zip(middle, outside, strict=True))

    def _round(self) -> int:
        return max(2, min(self._total // 96, 2048, (1 << 20) // self._size))

    def _split(self, columns: Array) -> list[Array]:
        return np.split(columns, np.cumsum([space.size for space in self._spaces[:-1]], dtype=int), axis=1)

    def _combinations(self, columns: list[Array]) -> Batch:
        picks = np.array(list(itertools.product(*(range(len(column)) for column in columns))))
        values = (column[picks[:, i]] for i, column in enumerate(columns))
        return tuple(np.stack(list(itertools.islice(values, space.size)), 1) for space in self._spaces)

    def _blend(self, base: Batch, other: list[Array], mask: Array) -> Batch:
        return tuple(map(np.where, self._split(mask), other, base))

    def _try(self, inputs: Batch) -> _Seen:
        rows, room = len(inputs[0]), self._allowed() // (self._length or 1)
        shaped = tuple(array.reshape(rows, *space.shape) for space, array in zip(self._spaces, inputs, strict=True))
        step = 1 if self._length else self._trial.chunk_rows()
        parts = [self._run(tuple(a[i : min(i + step, room)] for a in shaped)) for i in range(0, min(rows, room), step)]
        if rows > room:
            raise _Spent
        ran = [part for part, _ in parts if part]
        valid = np.concatenate([mask for _, mask in parts])
        if ran:
            seen = _Seen(*(np.concatenate(arrays, -1) for arrays in zip(*ran, strict=True)))
            self._remember(inputs if valid.all() else tuple(array[valid] for array in inputs), seen)
            if valid.all():
                return seen
        # Inputs outside the precondition reach no goal, and all have the same label, so that its edge is a boundary.
        whole = _Seen(
            np.full((len(self._best_goals), rows), -np.inf), np.full((len(self._labels), rows), -1.0), np.zeros(rows)
        )
        for array, known in zip(whole, seen if ran else (), strict=False):
            array[..., valid] = known
        return whole

    def _run(self, batch: Batch) -> tuple[_Seen | None, Array]:
        """What was seen of the inputs that meet the precondition, and which those are."""
        valid = np.zeros(len(batch[0]), bool)
        batch, rows = self._trial.admit(tuple(array[0] for array in batch) if self._length else batch)
        if not len(batch[0]):
            return None, valid
        valid[slice(None) if rows is None or self._length else rows] = True
        outcome = self._trial.run(batch, counts=True)
        if failed := self._trial.failed_rows(outcome):
            raise Found(self._trial.case(batch, failed[0]))
        assert not isinstance(outcome, Fault)
        goals, labels, new = outcome.goals(), outcome.labels(), outcome.results.new_branches
        if len(goals) > self._most_goals:  # the first is nearness to failing, and the last two are cycles and stack
            goals = goals[[*np.linspace(0, len(goals) - 3, self._most_goals - 2, dtype=int), -2, -1]]
        if self._length:
            return _Seen(goals.max(1, keepdims=True), labels.max(1, keepdims=True), new.sum(keepdims=True)), valid
        return _Seen(goals, labels, new), valid

    def _remember(self, inputs: Batch, seen: _Seen) -> None:
        if not self._best:
            self._best = tuple(np.repeat(array[:1], len(seen.goals), 0) for array in inputs)
            self._best_goals = np.full(len(seen.goals), -np.inf)
        better = seen.goals.max(1) >= self._best_goals  # a tie moves too, which crosses level ground
        winners = seen.goals[better][:, ::-1].argmax(1)
        self._best_goals[better] = seen.goals[better].max(1, initial=-np.inf)
        for best, array in zip(self._best, inputs, strict=True):
            best[better] = array[::-1][winners]

        instructions = seen.labels[0]
        news = {
            int(row): int((instructions == instructions[row]).sum()) for row in np.flatnonzero(seen.new_branches)[:64]
        }
        for number, column in enumerate(seen.labels):
            known = self._labels.setdefault(number, set())
            if len(known) <= _MOST_LABELS:
                values, rows, counts = (a.tolist() for a in np.unique(column, return_index=True, return_counts=True))
                if len(known | set(values)) <= _MOST_LABELS:
                    news |= {
                        row: count for value, row, count in zip(values, rows, counts, strict=True) if value not in known
                    }
                known.update(values)
        self._novel += [tuple(array[row : row + 1].copy() for array in inputs) for row in news]
        self._uses += news.values()
        most = max(_MOST_NOVEL_VALUES // self._size, 4)
        del self._novel[:-most], self._uses[:-most]


def _midpoint(first: Array, second: Array) -> Array:
    if first.dtype.kind == "f":
        return np.clip(first / 2 + second / 2, np.minimum(first, second), np.maximum(first, second))
    return np.asarray((first >> 1) + (second >> 1) + (first & second & 1), first.dtype)


def _differs(first: Batch, second: Batch) -> Array:
    return np.asarray(np.any([(a != b).any(1) for a, b in zip(first, second, strict=True)], axis=0))
