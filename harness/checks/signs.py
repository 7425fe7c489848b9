"""Learn the signs of a wide layer's weights from its reference, where the firmware is too slow to be asked.

An accumulator overflows on the input whose signs match one neuron's weights. Finding that takes one prediction per
element of the input, and NumPy makes thousands of those in the time that the firmware makes a few.
"""

from collections.abc import Iterator

import numpy as np

from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.reference import by_element, expected_outputs
from harness.checks.trial import Trial
from harness.target.listening import Batch

_MOST_VALUES = 80_000_000  # that the reference is given and returns, at an effort of 1
_CHUNK_VALUES = 1 << 20
_MOST_SLOPES = 1 << 22
_MOST_OUTPUTS = 4096
_MOST_CYCLES_PER_WEIGHT = 64  # beyond this the model is no single layer, and its reference is slow too


def aligned_inputs(trial: Trial, spaces: list[Candidates], rng: np.random.Generator, effort: float) -> Iterator[Batch]:
    """Batches of flattened inputs that drive the outputs to their extremes, the most extreme first."""
    model = trial.model
    size = sum(space.size for space in spaces)
    outputs = sum(spec.size for spec in model.outputs)
    cycles = max(trial.summary.histogram, default=0)
    if trial.rule.reference is None or outputs > _MOST_OUTPUTS or cycles > _MOST_CYCLES_PER_WEIGHT * size * outputs:
        return
    stride = -(-size * outputs // _MOST_SLOPES)
    probes_left = int(_MOST_VALUES * effort) // (size + outputs)
    # Near the middle, nothing saturates. If a rectifier then hides a neuron, noise in either direction may wake it.
    noise = [rng.uniform(-1, 1, (1, space.size)) for space in spaces]
    for loudness in (0.002, 0.1, -0.1):
        base = tuple(space.spec.from_unit(loudness * shares) for space, shares in zip(spaces, noise, strict=True))
        probed = rng.permutation(size)[:probes_left]
        probes_left -= len(probed)
        if not len(probed) or (slopes := _slopes(trial, spaces, base, probed, stride)) is None:
            return
        reach = abs(slopes).sum(1)
        order = np.argsort(-reach, kind="stable")[: np.count_nonzero(reach)]
        if len(order):
            # An element that did nothing at its highest may belong at its lowest, behind a rectifier.
            unknown = ~np.isin(np.arange(size), probed)
            up = slopes[order] > 0
            masks = np.split(np.stack([up, ~up], 1).reshape(-1, size), _ends(spaces), axis=1)
            yield tuple(
                np.where(keep, array, np.where(mask, space.rails[1], space.rails[0]))
                for space, array, mask, keep in zip(spaces, base, masks, np.split(unknown, _ends(spaces)), strict=True)
            )
        if reach.all():
            return


def _slopes(trial: Trial, spaces: list[Candidates], base: Batch, probed: Array, stride: int) -> Array | None:
    """How much each output rises when one element goes to its highest value. None if `base` is no valid input."""
    model, reference = trial.model, trial.rule.reference
    assert reference is not None

    def predict(inputs: list[Array] | Batch) -> tuple[Array | None, Array | slice]:
        batch, rows = trial.valid(tuple(a.reshape(-1, *s.shape) for s, a in zip(spaces, inputs, strict=True)))
        values = by_element(expected_outputs(model, reference, batch), stride) if len(batch[0]) else None
        return values, slice(None) if rows is None else rows

    level, _ = predict(base)
    if level is None:
        return None
    size = sum(space.size for space in spaces)
    slopes = np.zeros((len(level), size), np.float32)
    for elements in np.array_split(probed, min(-(-len(probed) * size // _CHUNK_VALUES), len(probed))):
        inputs = [np.repeat(array, len(elements), 0) for array in base]
        for array, space, start in zip(inputs, spaces, [0, *_ends(spaces)], strict=True):
            rows = np.flatnonzero((start <= elements) & (elements < start + space.size))
            array[rows, elements[rows] - start] = space.rails[1][elements[rows] - start]
        values, valid = predict(inputs)
        if values is not None:
            slopes[:, elements[valid]] = values - level
    return np.nan_to_num(slopes, posinf=0, neginf=0)


def _ends(spaces: list[Candidates]) -> list[int]:
    """Where each Input but the first starts, among the elements of all."""
    return list(np.cumsum([space.size for space in spaces[:-1]], dtype=int))
