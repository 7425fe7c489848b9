"""Signals and pictures as functions of a few parameters, with values from -1 to 1.

The strategies draw one set of parameters; the search passes columns of them, and gets a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array


class SignalShape(NamedTuple):
    """One kind of signal or picture."""

    function: Callable[..., Array]  # takes the positions along each axis, then the parameters by name
    parameters: dict[str, tuple[float, float]]  # the range of each, from its simplest value


def _tone(t: Array, frequency: Any, phase: Any) -> Array:
    return np.asarray(np.cos(2 * np.pi * (frequency * t + phase)))


def _chirp(t: Array, start: Any, end: Any) -> Array:
    return _tone(t, start + (end - start) * t / (2 * len(t)), 0)


def _across(y: Array, x: Array, turns: Any) -> Array:
    """Return each pixel's distance from the picture's centre along the direction `turns`, in pixels."""
    return np.asarray((x - x.mean()) * np.cos(2 * np.pi * turns) + (y - y.mean()) * np.sin(2 * np.pi * turns))


def _radius(y: Array, x: Array) -> float:
    """Return half the picture's longer side, in pixels."""
    return max(float(y.max()), float(x.max()), 1) / 2


# Functions of the sample number. Frequencies are cycles per sample, and `at` is a share of the length.
SIGNALS = {
    "silence": SignalShape(lambda t: 0.0 * t, {}),
    "step": SignalShape(lambda t, at: 1.0 * (t >= at * (len(t) - 1)), {"at": (0, 1)}),
    "impulse": SignalShape(lambda t, at: 1.0 * (t == np.rint(at * (len(t) - 1))), {"at": (0, 1)}),
    "drift": SignalShape(lambda t: 2 * t / max(len(t) - 1, 1) - 1, {}),
    "tone": SignalShape(_tone, {"frequency": (0, 0.5), "phase": (0, 1)}),
    "chirp": SignalShape(_chirp, {"start": (0, 0.5), "end": (0, 0.5)}),
}

# Functions of each pixel's row and column. Directions are in turns, and frequencies in cycles per pixel.
IMAGES = {
    "flat": SignalShape(lambda y, x: 0.0 * x, {}),
    "gradient": SignalShape(
        lambda y, x, turns: np.clip(_across(y, x, turns) / _radius(y, x), -1, 1), {"turns": (0, 1)}
    ),
    "edge": SignalShape(
        lambda y, x, turns, at: np.where(_across(y, x, turns) >= (2 * at - 1) * _radius(y, x), 1.0, -1.0),
        {"turns": (0, 1), "at": (0, 1)},
    ),
    "stripes": SignalShape(
        lambda y, x, turns, frequency: np.where(_tone(_across(y, x, turns), frequency, 0.125) >= 0, 1.0, -1.0),
        {"turns": (0, 1), "frequency": (0, 0.5)},
    ),
}
