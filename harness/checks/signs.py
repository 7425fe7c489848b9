"""Learn the signs of a wide layer's weights from its reference, where the firmware is too slow to be asked.

An accumulator overflows on the input whose signs match one neuron's weights. Finding that takes one *probe* for each
element of the input: a prediction with only that element moved to its highest value. How far an output then rises is
its *slope*. NumPy makes thousands of predictions in the time that the firmware makes a few.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.calling.values import Array
from harness.checks.candidates import Candidates, split_by_input
from harness.checks.reference import by_element, expected_outputs
from harness.checks.trial import Trial
from harness.target.listening import Batch

_MOST_VALUES = 80_000_000  # that the reference is given and returns, at an effort of 1
_CHUNK_VALUES = 1 << 20  # that it is given at once
_MOST_SLOPES = 1 << 22  # that are held; beyond this, some outputs are left out
_MOST_OUTPUTS = 4096
_MOST_CYCLES_PER_WEIGHT = 64  # beyond this the model is no single layer, and its reference is slow too

# The noise that probes start from, as a share of full scale. Near the middle, nothing saturates. If a rectifier then
# hides a neuron, louder noise in one direction or the other may wake it.
_LOUDNESSES = (0.002, 0.1, -0.1)


def aligned_inputs(trial: Trial, spaces: list[Candidates], rng: np.random.Generator, effort: float) -> Iterator[Batch]:
    """Yield batches of flattened inputs that drive the outputs to their extremes, the most extreme first."""
    size = sum(space.size for space in spaces)
    outputs = sum(spec.size for spec in trial.model.outputs)
    cycles = max(trial.summary.histogram, default=0)
    if trial.rule.reference is None or outputs > _MOST_OUTPUTS or cycles > _MOST_CYCLES_PER_WEIGHT * size * outputs:
        return
    stride = -(-size * outputs // _MOST_SLOPES)
    probes_left = int(_MOST_VALUES * effort) // (size + outputs)
    noise = [rng.uniform(-1, 1, (1, space.size)) for space in spaces]
    for loudness in _LOUDNESSES:
        base = tuple(space.spec.from_unit(loudness * shares) for space, shares in zip(spaces, noise, strict=True))
        probed = rng.permutation(size)[:probes_left]
        probes_left -= len(probed)
        slopes = _slopes(trial, spaces, base, probed, stride) if len(probed) else None
        if slopes is None:
            return
        reach = abs(slopes).sum(1)
        if reach.any():
            furthest_first = np.argsort(-reach, kind="stable")[: np.count_nonzero(reach)]
            yield _to_rails(spaces, base, probed, slopes[furthest_first] > 0)
        if reach.all():
            return


def _to_rails(spaces: list[Candidates], base: Batch, probed: Array, rises: Array) -> Batch:
    """Return two inputs for each row of `rises`: one with those elements highest and the rest lowest, and its opposite.

    An element that did nothing at its highest goes to its lowest, where it may act behind a rectifier. One that was not
    probed keeps its value in `base`.
    """
    size = rises.shape[1]
    to_high = split_by_input(spaces, np.stack([rises, ~rises], 1).reshape(-1, size))
    was_probed = split_by_input(spaces, np.isin(np.arange(size), probed))
    return tuple(
        np.where(moves, np.where(is_high, space.highs, space.lows), array)
        for space, array, is_high, moves in zip(spaces, base, to_high, was_probed, strict=True)
    )


def _slopes(trial: Trial, spaces: list[Candidates], base: Batch, probed: Array, stride: int) -> Array | None:
    """Return the slope of every `stride`-th output along each element, or None if `base` is no valid input."""
    reference = trial.rule.reference
    assert reference is not None

    def predict(inputs: Sequence[Array]) -> tuple[Array | None, Array | slice]:
        """Return the reference's outputs for the valid inputs, if there are any, and which those are."""
        shaped = tuple(array.reshape(-1, *space.shape) for space, array in zip(spaces, inputs, strict=True))
        batch, rows = trial.valid(shaped)
        values = by_element(expected_outputs(trial.model, reference, batch), stride) if len(batch[0]) else None
        return values, slice(None) if rows is None else rows

    level, _ = predict(base)
    if level is None:
        return None
    size = sum(space.size for space in spaces)
    slopes = np.zeros((len(level), size), np.float32)
    chunks = min(-(-len(probed) * size // _CHUNK_VALUES), len(probed))
    for elements in np.array_split(probed, chunks):
        inputs = [np.repeat(array, len(elements), 0) for array in base]
        start = 0  # of each Input, among the elements of all
        for array, space in zip(inputs, spaces, strict=True):
            rows = np.flatnonzero((start <= elements) & (elements < start + space.size))
            array[rows, elements[rows] - start] = space.highs[elements[rows] - start]
            start += space.size
        values, valid = predict(inputs)
        if values is not None:
            slopes[:, elements[valid]] = values - level
    return np.nan_to_num(slopes, posinf=0, neginf=0)
