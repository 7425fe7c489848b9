"""Make and mutate values of one Input for the search. Every array here has one flattened input in each row.

A *rail* is the lowest or the highest value that an element may have. A *corner* is zero, a rail, or a neighbour of one
of those. Where the bounds leave out zero, the value nearest to it takes its place.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.calling.values import Array, Input
from harness.sensors.shapes import IMAGES, SIGNALS, SignalShape

_ROUND_NUMBERS = [2**power for power in range(64)] + [digit * 10**power for digit in (1, 2, 5) for power in range(10)]
_FRACTION_OCTAVES = 16  # how far below 1 the scales of a float go
_NEAR_ONE_OCTAVES = 32  # above the smallest scale

_Maker = Callable[[Array], Array]  # takes the indices of some rows, and returns a new value for each


class Candidates:
    """Draws values for one Input. They are made within the widest of its elements' bounds, then fitted to each one's.

    Baselines hold digests of what firmware gives for `fresh` rows from a fixed seed. So `fresh`, and all that it calls,
    must keep making the same draws in the same order. `mutate` is free to change.
    """

    def __init__(self, spec: Input, shape: tuple[int, ...], rng: np.random.Generator) -> None:
        """`shape` is the Input's, or for a stream, that of a sequence."""
        self.spec = spec
        self.shape = shape
        self.size = math.prod(shape)
        self.lows, self.highs = (np.tile(rail, self.size // spec.size) for rail in spec.rails())
        self._rng = rng
        self._widest = spec
        if not spec.is_uniform:
            self._widest = Input(spec.dtype, min_value=self.lows.min(), max_value=self.highs.max())
        self._low = self._widest.min_value
        self._high = self._widest.max_value
        self._zero = self._widest.simplest
        # Each bound is halved first, since the sum or the difference of a float's limits would overflow.
        self._middle = self._low / 2 + self._high / 2
        self._half_range = self._high / 2 - self._low / 2
        self._octaves = math.log2(max(self._half_range, 1)) + (_FRACTION_OCTAVES if spec.dtype.kind == "f" else 1)
        self._corners = _corners(self._low, self._high, spec.dtype)
        self._round_numbers = self._around(_ROUND_NUMBERS)
        self._constants = self._around([])

    def all_alike(self) -> Array:
        """Return three inputs, which have every element at zero, at its lowest and at its highest."""
        return np.stack([self.spec.nearest(np.zeros(self.size)), self.lows, self.highs])

    def corners_of(self, element: int) -> Array:
        """Return the corners of one element, with zero and the rails first."""
        return _corners(self.lows[element].item(), self.highs[element].item(), self.spec.dtype)

    def learn_constants(self, constants: Iterable[int]) -> None:
        """Draw also on these 32-bit words from the firmware's code, since it may compare an input with them."""
        words = sorted(constants)
        values: list[Any] = [word - (word >> 31 << 32) for word in words] + words  # as signed, and as unsigned
        if self.spec.dtype.kind == "f":
            values += np.array(words, np.uint32).view(np.float32).tolist()
        self._constants = self._around(values)

    def fresh(self, rows: int) -> Array:
        """Return new inputs: corners, rails, uniform noise, noise at every scale, special values and sensor shapes."""
        kinds = [self._cornered, self._railed, self._uniform, self._scaled, self._special, self._shaped, self._shaped]
        return self._fitted(self._mix(rows, [partial(_of_as_many, kind) for kind in kinds]))

    def mutate(self, parents: Array, others: Array) -> Array:
        """Return a variation of each parent. Some take a span of their elements from the same row of `others`."""
        changes = [self._set_one, self._set_one, self._nudge_one, self._amplify]
        if self.size > 1:
            changes += [self._set_one, self._add_noise, self._fill_span, self._reorder, self._echo_one]
        makers: list[_Maker] = [partial(_of_those, change, parents) for change in dict.fromkeys(changes)]
        weights = [changes.count(change) for change in dict.fromkeys(changes)]
        makers.append(lambda part: np.where(self._spans(len(part)), others[part], parents[part]))
        return self._fitted(self._mix(len(parents), makers, [*weights, 1]))

    def _mix(self, rows: int, makers: Sequence[_Maker], weights: Sequence[int] | int = 1) -> Array:
        """Give each row to one of the makers by chance."""
        choices = self._pick(np.repeat(np.arange(len(makers)), weights), rows)
        mixed = np.empty((rows, self.size), self.spec.dtype)
        for number, make in enumerate(makers):
            (part,) = (choices == number).nonzero()
            if len(part):
                mixed[part] = make(part)
        return mixed

    def _fitted(self, rows: Array) -> Array:
        """Move each value outside its element's range to the same share of that range as it has of the widest."""
        if self.spec.is_uniform:
            return rows
        shares = (rows - self._middle) / self._half_range
        return np.where((self.lows <= rows) & (rows <= self.highs), rows, self.spec.from_unit(shares))

    def _pick(self, values: Any, shape: int | tuple[int, ...]) -> Array:
        """Draw what `Generator.choice` would, without its checks, which take longer than the draw."""
        return np.asarray(np.asarray(values)[self._rng.integers(0, len(values), shape)])

    def _within(self, values: Iterable[Any]) -> Array:
        """Return those of the values that lie within the bounds, each once."""
        kept = dict.fromkeys(value for value in values if self._low <= value <= self._high)
        return np.array(list(kept), self.spec.dtype)

    def _around(self, values: Iterable[Any]) -> Array:
        """Return zero, and the values with either sign and with their neighbours, as far as the bounds allow."""
        nearby = (sign * value + step for value in values for sign in (1, -1) for step in (-1, 0, 1))
        return self._within([self._zero, *nearby])

    # The kinds of fresh rows.

    def _cornered(self, rows: int) -> Array:
        return self._leaning(rows, self._corners)

    def _railed(self, rows: int) -> Array:
        return self._leaning(rows, self._within([self._low, self._high]))

    def _special(self, rows: int) -> Array:
        return self._leaning(rows, np.concatenate([self._round_numbers, self._constants]))

    def _leaning(self, rows: int, values: Array) -> Array:
        """Fill rows with these values. Each leans to one of them by its own amount, so long rows can be all alike."""
        leans = self._rng.random((rows, self.size), np.float32) < self._rng.random((rows, 1)) * 1.25
        return np.where(leans, self._pick(values, (rows, 1)), self._pick(values, (rows, self.size)))

    def _uniform(self, rows: int, size: int | None = None) -> Array:
        shape = (rows, size or self.size)
        if self.spec.dtype.kind == "f":
            return self._widest.from_unit(self._rng.uniform(-1, 1, shape))
        return self._rng.integers(self._low, self._high, shape, self.spec.dtype, endpoint=True)

    def _scaled(self, rows: int, size: int | None = None) -> Array:
        noise = self._rng.uniform(-1, 1, (rows, size or self.size))
        return self._widest.nearest(self._centres(rows) + self._scales(rows) * noise)

    def _shaped(self, rows: int) -> Array:
        """Make signals along the whole input or its first axis, and pictures if it has two axes or more."""
        signals = [*SIGNALS.values(), SIGNALS["tone"]]  # tones twice, as filters and transforms answer to them
        lengths = (self.size, self.shape[0] if self.shape else 1)
        makers = [partial(self._waves, signal, [np.arange(length)]) for signal in signals for length in lengths]
        if len(self.shape) > 1:
            pixels = list(np.indices(self.shape[:2]).reshape(2, -1))
            makers += [partial(self._waves, image, pixels) for image in IMAGES.values()] * 2
        return self._mix(rows, makers)

    def _waves(self, shape: SignalShape, axes: list[Array], part: Array) -> Array:
        """Make rows of one shape along the given axes. The other axes are channels, each with a gain of its own."""
        rng = self._rng
        rows = len(part)
        length = len(axes[0])
        parameters = {name: rng.uniform(low, high, (rows, 1)) for name, (low, high) in shape.parameters.items()}
        if "frequency" in parameters:  # half sit on a bin of a transform of this length
            on_bin = np.rint(parameters["frequency"] * length) / length
            parameters["frequency"] = np.where(rng.random((rows, 1)) < 0.5, on_bin, parameters["frequency"])
        wave = np.broadcast_to(shape.function(*axes, **parameters), (rows, length))
        gains = np.where(rng.random((rows, 1, 1)) < 0.5, 1, rng.uniform(-1, 1, (rows, 1, self.size // length)))
        loud = self._half_range * self._pick([0.5, 0.9, 1, 1, 2, 8], (rows, 1))  # above 1, it clips
        amplitudes = np.where(rng.random((rows, 1)) < 0.6, loud, self._scales(rows)) * self._pick([1, -1], (rows, 1))
        return self._widest.nearest(self._centres(rows) + amplitudes * (wave[:, :, None] * gains).reshape(rows, -1))

    def _scales(self, rows: int) -> Array:
        """Return a column of sizes, from full scale down to one count.

        Unbounded floats span so many octaves that half of the sizes are kept near 1.
        """
        anywhere = self._rng.uniform(0, self._octaves, (rows, 1))
        near_one = self._octaves - self._rng.uniform(0, min(self._octaves, _NEAR_ONE_OCTAVES), (rows, 1))
        octaves = np.where(self._rng.random((rows, 1)) < 0.5, anywhere, near_one)
        return np.asarray(self._half_range * 2.0**-octaves)

    def _centres(self, rows: int) -> Array:
        """Return a column of levels: half are zero, a quarter the middle of the range, and a quarter anywhere."""
        anywhere = self._uniform(rows, 1).astype(np.float64)
        kinds = self._rng.integers(0, 4, (rows, 1))
        return np.where(kinds == 3, anywhere, np.array([self._zero, self._zero, self._middle, 0], np.float64)[kinds])

    # The mutations. Each may change the rows that it is given, and returns the new ones.

    def _set_one(self, rows: Array) -> Array:
        rows[self._spots(len(rows))] = self._any_values(len(rows))
        return rows

    def _nudge_one(self, rows: Array) -> Array:
        spots = self._spots(len(rows))
        steps = self._scales(len(rows))[:, 0] * self._pick([1, -1], len(rows))
        rows[spots] = self._widest.nearest(rows[spots] + steps)
        return rows

    def _echo_one(self, rows: Array) -> Array:
        """Copy one element to another, or swap the two."""
        first = self._spots(len(rows))
        second = self._spots(len(rows))
        overwritten = rows[first]
        rows[first] = rows[second]
        rows[second] = np.where(self._rng.random(len(rows)) < 0.5, overwritten, rows[second])
        return rows

    def _add_noise(self, rows: Array) -> Array:
        chosen = self._rng.random(rows.shape, np.float32) < self._rng.random((len(rows), 1))
        return self._widest.nearest(rows + chosen * self._scales(len(rows)) * self._rng.uniform(-1, 1, rows.shape))

    def _amplify(self, rows: Array) -> Array:
        """Change each row's gain by a little or a lot. A quarter are inverted too, and half get an offset."""
        column = (len(rows), 1)
        gains = 2 ** (self._rng.normal(0, 1, column) * self._pick([0.02, 0.3, 2], column))
        gains *= self._pick([1, 1, 1, -1], column)
        offsets = self._scales(len(rows)) * self._pick([0, 0, 1, -1], column)
        return self._widest.nearest((rows.astype(np.float64) - self._zero) * gains + self._zero + offsets)

    def _fill_span(self, rows: Array) -> Array:
        return np.where(self._spans(len(rows)), self._any_values(len(rows))[:, None], rows)

    def _reorder(self, rows: Array) -> Array:
        """Sort each row upwards or downwards, or reverse it, or rotate it."""
        rising, falling, backwards, rotated = self._shares(len(rows), 4)
        rows[rising] = np.sort(rows[rising], 1)
        rows[falling] = np.sort(rows[falling], 1)[:, ::-1]
        rows[backwards] = rows[backwards][:, ::-1]
        rows[rotated] = np.roll(rows[rotated], self._rng.integers(1, self.size), 1)
        return rows

    def _any_values(self, count: int) -> Array:
        """Return single values: a third uniform, and a sixth each scaled, corners, round numbers and constants."""
        values = self._uniform(count, 1)[:, 0]
        scaled, *pooled, _, _ = self._shares(count, 6)
        values[scaled] = self._scaled(len(scaled), 1)[:, 0]
        for part, pool in zip(pooled, (self._corners, self._round_numbers, self._constants), strict=True):
            values[part] = self._pick(pool, len(part))
        return values

    def _shares(self, rows: int, count: int) -> list[Array]:
        """Deal the indices of rows out by chance, into `count` shares."""
        choices = self._rng.integers(0, count, rows)
        return [(choices == share).nonzero()[0] for share in range(count)]

    def _spots(self, rows: int) -> tuple[Array, Array]:
        """Return an index that picks one element of each row."""
        return np.arange(rows), self._rng.integers(0, self.size, rows)

    def _spans(self, rows: int) -> Array:
        """Return a mask with one run of elements in each row, which may go round the end. Most runs are short."""
        starts = self._rng.integers(0, self.size, (rows, 1))
        ends = starts + np.ceil(self.size ** self._rng.random((rows, 1))).astype(int)
        elements = np.arange(self.size)
        return np.asarray(((starts <= elements) & (elements < ends)) | (elements < ends - self.size))


def split_by_input(spaces: Sequence[Candidates], columns: Array) -> list[Array]:
    """Cut an array whose last axis runs over the elements of all Inputs into one array for each Input."""
    ends = itertools.accumulate(space.size for space in spaces)
    return [columns[..., end - space.size : end] for space, end in zip(spaces, ends, strict=True)]


def _of_as_many(make: Callable[[int], Array], part: Array) -> Array:
    return make(len(part))


def _of_those(change: Callable[[Array], Array], parents: Array, part: Array) -> Array:
    return change(parents.take(part, 0))


def _corners(low: Any, high: Any, dtype: np.dtype[Any]) -> Array:
    zero = min(max(0, low), high)
    values = [zero, low, high, zero + 1, zero - 1, low + 1, high - 1]
    return np.array(list(dict.fromkeys(value for value in values if low <= value <= high)), dtype)
