"""The guided search: a broad spread of inputs first, then climbing from the best of them.

An input here is one flattened row for each Input. For a stream, that row holds a whole sequence. The climb goes in
*turns*, each of which follows slopes, mutates one *round* of inputs, and now and then looks for boundaries. `rule`
defines goals and labels, `candidates` rails and corners, and `corpus` the best and the novel inputs.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from harness.calling.values import Array
from harness.checks.candidates import Candidates, split_by_input
from harness.checks.corpus import Corpus, Seen
from harness.checks.rule import Ruling
from harness.checks.signs import aligned_inputs
from harness.checks.trial import Found, Trial, failed_rows
from harness.target.listening import Batch

# A search is cut into about this many rounds. Each batch costs some Python, though, whatever its size. So where rows
# are quick, a round grows until its rows take as long as that, as far as the fewest rounds allow.
_USUAL_ROUNDS = 96
_FEWEST_ROUNDS = 24
_SECONDS_PER_BATCH = 5e-4  # nominal
_MOST_ROUND_ROWS = 4096
_MOST_ROUND_VALUES = 1 << 20

# The most that each step may take of a search's inputs.
_SPREAD_SHARE = 1 / 6
_CORNER_SHARE = 1 / 8
_PROBE_SHARE = 1 / 6
_LEAP_SHARE = 1 / 8
_MOST_SPREAD_INPUTS = 1 << 15
_MOST_CORNERS = 20_000
_SHORT_LEAPS = 64  # inputs in each turn

_FEWEST_PROBES_PER_ELEMENT = 48  # if a search cannot afford so many, the reference is asked for the slopes instead
_PAIRS_PER_ROUND = 1 / 16  # of a round's parents and children, those between which a boundary is looked for
_MOST_TURNS_BETWEEN_BOUNDARIES = 8
_MOST_GOAL_VALUES = 1 << 22  # elements of the best inputs together, which bounds the memory that large ones take
_FEWEST_GOALS = 5


class _Spent(Exception):
    """Ends the search once its allowance of rows is used up."""


def search(
    trial: Trial, rng: np.random.Generator, length: int | None, rows_left: Callable[[], int], effort: float
) -> Found | None:
    """Return the first failure that the search finds, if any. For a stream, `length` is the rows in one sequence."""
    target = trial.model.target
    target.forget_branches()
    state = _Search(trial, rng, length, rows_left)
    try:
        target.searching = True
        with np.errstate(all="ignore"):
            state.spread(effort)
            for turn in itertools.count():
                state.climb(turn)
    except Found as found:
        return found
    except _Spent:
        pass
    finally:
        target.searching = False
    return None


class _Search:
    """The ways to make new inputs from those in the corpus. Each raises `Found` or `_Spent` to end the search."""

    def __init__(
        self, trial: Trial, rng: np.random.Generator, length: int | None, rows_left: Callable[[], int]
    ) -> None:
        self._trial = trial
        self._rng = rng
        self._length = length
        self._rows_left = rows_left
        sequence = (length,) if length else ()
        self._spaces = [Candidates(spec, sequence + spec.shape, rng) for spec in trial.model.inputs]
        self._size = sum(space.size for space in self._spaces)  # elements of one input
        self._corpus = Corpus(self._size)
        self._most_goals = max(_MOST_GOAL_VALUES // self._size, _FEWEST_GOALS)
        self._constants: set[int] = set()  # of the code that has run
        # These two are set once the first inputs have shown what one costs.
        self._total = 0  # inputs that the search may run
        self._round = 0  # inputs in a round

    def spread(self, effort: float) -> None:
        """Try inputs that need no guidance: corners, the signs of a wide layer's weights, and fresh ones."""
        all_alike = [space.all_alike() for space in self._spaces]
        for row in range(len(all_alike[0])):  # one at a time, as a row may be slow
            self._try(tuple(array[row : row + 1] for array in all_alike))
        self._total = self._inputs_left()
        self._round = self._round_size()
        if self._length is None and self._size > self._total // _FEWEST_PROBES_PER_ELEMENT:
            for inputs in aligned_inputs(self._trial, self._spaces, self._rng, effort):
                self._try(tuple(array[: max(self._share(_LEAP_SHARE), 2)] for array in inputs))
        self._try_corners()
        for _ in range(max(min(self._share(_SPREAD_SHARE), _MOST_SPREAD_INPUTS) // self._round, 1)):
            self._try(self._fresh(self._round))
            self._learn_constants()

    def climb(self, turn: int) -> None:
        if not self._corpus.best:  # no input has met the precondition yet
            self._try(self._fresh(self._round))
            return
        self._follow_slopes(turn)
        parents = self._corpus.parents(self._rng, self._round)
        children = self._mutated(parents)
        labels = self._try(children).labels
        # Each halving is a batch, which costs more than hundreds of quick rows. So large rounds save their pairs up.
        turns = min(max(self._round // 256, 1), _MOST_TURNS_BETWEEN_BOUNDARIES)
        if turn % turns == 0:
            pairs = self._rng.permutation(self._round)[: max(int(turns * self._round * _PAIRS_PER_ROUND), 1)]
            self._find_boundaries(_rows(children, pairs), _rows(parents, pairs), labels[:, pairs])
            self._learn_constants()

    def _inputs_left(self) -> int:
        return self._rows_left() // (self._length or 1)

    def _share(self, share: float) -> int:
        return max(int(self._total * share), 1)

    def _round_size(self) -> int:
        worth_a_batch = int(_SECONDS_PER_BATCH / self._trial.seconds_per_row() / (self._length or 1))
        inputs = max(self._total // _USUAL_ROUNDS, min(worth_a_batch, self._total // _FEWEST_ROUNDS))
        return max(min(inputs, _MOST_ROUND_ROWS, _MOST_ROUND_VALUES // self._size), 2)

    def _fresh(self, rows: int) -> Batch:
        return tuple(space.fresh(rows) for space in self._spaces)

    def _learn_constants(self) -> None:
        constants = self._trial.model.target.branch_constants()
        if constants != self._constants:
            self._constants = set(constants)
            for space in self._spaces:
                space.learn_constants(constants)

    def _try_corners(self) -> None:
        """Try every combination of as many of each element's corners as there is room for."""
        most = min(self._share(_CORNER_SHARE), _MOST_CORNERS)
        if self._size > most.bit_length():  # too many even for two corners each
            return
        for count in (7, 5, 3):
            if count**self._size <= most:
                corners = [space.corners_of(i)[:count] for space in self._spaces for i in range(space.size)]
                grids = (grid.ravel() for grid in np.meshgrid(*corners, indexing="ij"))
                self._try(tuple(np.stack(list(itertools.islice(grids, space.size)), 1) for space in self._spaces))
                return

    def _mutated(self, parents: Batch) -> Batch:
        """Return a child of each parent, with one of its Inputs mutated, and each of the others one time in ten."""
        rows = len(parents[0])
        mutants = [
            space.mutate(array, array.take(self._rng.permutation(rows), 0))
            for space, array in zip(self._spaces, parents, strict=True)
        ]
        if len(parents) == 1:
            return tuple(mutants)
        chosen = self._rng.integers(0, len(parents), (rows, 1))
        return tuple(
            np.where((chosen == number) | (self._rng.random((rows, 1)) < 0.1), mutant, parent)
            for number, (mutant, parent) in enumerate(zip(mutants, parents, strict=True))
        )

    def _follow_slopes(self, turn: int) -> None:
        """Probe each element of one input at its farther rail, then leap: move them all the way that helped each goal.

        That finds the input whose signs match a neuron's weights, which noise never does.
        """
        base = self._base_for_slopes(turn)
        far = []
        near = []
        for space, array in zip(self._spaces, base, strict=True):
            is_high = array > space.lows / 2 + space.highs / 2
            far.append(np.where(is_high, space.lows, space.highs))
            near.append(np.where(is_high, space.highs, space.lows))
        gains = self._gains(base, far)
        if not len(gains):
            return
        leaps = self._blend(self._blend(base, near, gains < 0), far, gains > 0)
        whole = _rows(leaps, slice(self._share(_LEAP_SHARE)))
        self._try(tuple(map(np.concatenate, zip(whole, self._short_leaps(base, leaps, gains), strict=True))))

    def _base_for_slopes(self, turn: int) -> Batch:
        """Return quiet noise at first; then in turn the input nearest to failing, a fresh one, and any goal's best."""
        if turn == 0:
            return tuple(
                space.spec.from_unit(self._rng.uniform(-0.01, 0.01, (1, space.size))) for space in self._spaces
            )
        if turn % 3 == 2:
            return self._fresh(1)
        goal = 0 if turn % 3 == 1 else int(self._rng.integers(len(self._corpus.best[0])))
        return _rows(self._corpus.best, [goal])

    def _gains(self, base: Batch, far: list[Array]) -> Array:
        """Return how much each goal rises when each element alone moves to `far`, for the goals that move at all.

        A large input is probed in part, and its other elements get a gain of 0.
        """
        probed = self._rng.permutation(self._size)[: self._share(_PROBE_SHARE)]
        level = self._try(base).goals
        if np.isneginf(level[0, 0]):  # outside the precondition
            return np.empty((0, self._size))
        heights = []
        for start in range(0, len(probed), self._round):
            one_each = probed[start : start + self._round, None] == np.arange(self._size)
            heights.append(self._try(self._blend(base, far, one_each)).goals)
        moved = np.hstack(heights)
        gains = np.zeros((len(level), self._size))
        gains[:, probed] = np.where(np.isneginf(moved), 0, np.nan_to_num(moved - level))
        return np.asarray(gains[gains.any(1)])

    def _short_leaps(self, base: Batch, leaps: Batch, gains: Array) -> Batch:
        """Return leaps for goals that do not rise all the way: only the steepest elements move, or part of the way."""
        count = min(self._round, _SHORT_LEAPS)
        picks = self._rng.integers(0, len(gains), count)
        ranks = (-abs(gains[picks])).argsort(1).argsort(1)
        ends = self._blend(base, _rows(leaps, picks), ranks < self._size ** self._rng.uniform(0.2, 1.5, (count, 1)))
        shares = np.minimum(self._rng.uniform(0, 2, (count, 1)), 1)
        return tuple(
            space.spec.nearest(start * (1 - shares) + end * shares)
            for space, start, end in zip(self._spaces, base, ends, strict=True)
        )

    def _find_boundaries(self, inside: Batch, outside: Batch, labels: Array) -> None:
        """Halve the way between pairs that behave differently, down to neighbours. Off-by-one faults live there.

        `labels` are those of the inputs `inside`.
        """
        # Half follow the path through the code, and half the edge of a level stretch of the output, such as a clamp.
        ignored = (np.arange(len(labels))[:, None] > 0) & (self._rng.random(labels.shape[1]) < 0.5)
        is_open = ~((self._try(outside).labels == labels) | ignored).all(0)
        for _ in range(8 * max(space.spec.dtype.itemsize for space in self._spaces)):
            (pairs,) = is_open.nonzero()
            if not len(pairs):
                return
            inside = _rows(inside, pairs)
            outside = _rows(outside, pairs)
            labels = labels[:, pairs]
            ignored = ignored[:, pairs]
            middle = tuple(map(_midpoint, inside, outside))
            is_open = _differs(middle, inside) & _differs(middle, outside)
            is_inside = ((self._try(middle).labels == labels) | ignored).all(0)[:, None]
            inside = tuple(np.where(is_inside, new, old) for new, old in zip(middle, inside, strict=True))
            outside = tuple(np.where(is_inside, old, new) for new, old in zip(middle, outside, strict=True))

    def _blend(self, base: Batch, other: Sequence[Array], mask: Array) -> Batch:
        """Return `other` where a mask over the elements of all Inputs is set, and `base` elsewhere."""
        return tuple(map(np.where, split_by_input(self._spaces, mask), other, base))

    def _try(self, inputs: Batch) -> Seen:
        """Run inputs, offer them to the corpus, and return what was seen of each."""
        count = len(inputs[0])
        allowed = min(count, self._inputs_left())
        shaped = tuple(array.reshape(count, *space.shape) for space, array in zip(self._spaces, inputs, strict=True))
        step = 1 if self._length else self._trial.chunk_rows()
        parts = []
        is_valid = np.zeros(count, bool)
        for start in range(0, allowed, step):
            chunk = slice(start, min(start + step, allowed))
            if part := self._run(_rows(shaped, chunk), is_valid[chunk]):
                parts.append(part)
        if allowed < count:
            raise _Spent
        if not parts:
            return self._corpus.nothing_seen(count)
        seen = parts[0] if len(parts) == 1 else Seen(*(np.hstack(arrays) for arrays in zip(*parts, strict=True)))
        if is_valid.all():
            self._corpus.add(inputs, seen)
            return seen
        self._corpus.add(_rows(inputs, is_valid), seen)
        whole = self._corpus.nothing_seen(count)
        for array, known in zip(whole, seen, strict=True):
            array[..., is_valid] = known
        return whole

    def _run(self, inputs: Batch, is_valid: Array) -> Seen | None:
        """Run the inputs that meet the precondition, mark them in `is_valid`, and return what was seen of them.

        Of a stream, this takes one sequence. Its rows outside the precondition are left out, and it reaches the
        greatest goals and labels of any of the others.
        """
        batch, rows = self._trial.admit(tuple(array[0] for array in inputs) if self._length else inputs)
        if not len(batch[0]):
            return None
        is_valid[slice(None) if rows is None or self._length else rows] = True
        ruling = self._trial.run(batch, counts=True)
        if failed := failed_rows(ruling):
            raise Found(self._trial.case(batch, failed[0]))
        assert isinstance(ruling, Ruling)
        goals = ruling.goals()
        if len(goals) > self._most_goals:  # the first is nearness to failing, and the last two are cycles and stack
            goals = goals[[*np.linspace(0, len(goals) - 3, self._most_goals - 2, dtype=int), -2, -1]]
        labels = ruling.labels()
        new_branches = ruling.results.new_branches
        if self._length:
            return Seen(goals.max(1, keepdims=True), labels.max(1, keepdims=True), new_branches.sum(keepdims=True))
        return Seen(goals, labels, new_branches)


def _rows(inputs: Batch, index: Array | slice | list[int]) -> Batch:
    return tuple(array[index] for array in inputs)


def _midpoint(first: Array, second: Array) -> Array:
    """Return the values halfway between two arrays, computed so that nothing overflows."""
    if first.dtype.kind == "f":
        return np.clip(first / 2 + second / 2, np.minimum(first, second), np.maximum(first, second))
    return np.asarray((first >> 1) + (second >> 1) + (first & second & 1), first.dtype)


def _differs(first: Batch, second: Batch) -> Array:
    return np.asarray(np.any([(one != other).any(1) for one, other in zip(first, second, strict=True)], axis=0))
