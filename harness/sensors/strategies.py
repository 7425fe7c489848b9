"""Hypothesis strategies for what sensors deliver: readings, signals, pictures, and their faults.

Each draws a few parameters and expands them with NumPy, so its arrays can be of any size. The parameters are what
shrinks, and a failure's message describes them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from hypothesis import note
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from harness.calling import values
from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.shapes import IMAGES, SIGNALS, SignalShape

_FAILURES = ("stuck", "dropout", "spike")

_STEPS = 1 << 12  # into which the range of a parameter is cut
_QUIET_OCTAVES = 20  # how far below its limit a size may be
# Channels beyond these repeat the first ones, so that a wide input takes no more draws.
_MOST_LEVELS = 64
_MOST_CHANNELS = 16

_descriptions: ContextVar[list[str] | None] = ContextVar("descriptions", default=None)


@contextlib.contextmanager
def collecting_descriptions() -> Iterator[list[str]]:
    """Give a list that gets a line of text for each thing that these strategies draw inside the with block."""
    descriptions: list[str] = []
    token = _descriptions.set(descriptions)
    try:
        yield descriptions
    finally:
        _descriptions.reset(token)


def adc_readings(
    shape: values.Shape, *, bits: int = 12, max_noise: int = 4, dtype: DTypeLike | None = None
) -> st.SearchStrategy[Array]:
    """Counts of a `bits`-bit converter, of shape `channels` or `(samples, channels)`.

    Each channel holds a level, often at a rail or next to one, plus up to `max_noise` counts of noise.
    """
    if not (isinstance(bits, int) and 1 <= bits <= 32 and isinstance(max_noise, int) and max_noise >= 0):
        raise HarnessError(f"expected 1 to 32 bits and a max_noise of at least 0, got {bits!r} and {max_noise!r}")
    top = 2**bits - 1
    spec = Input(np.min_scalar_type(top) if dtype is None else dtype, shape, min_value=0, max_value=top)
    channels = spec.shape[-1] if spec.shape else 1
    level = st.integers(0, top) | st.sampled_from([0, top, top - 1, top // 2, top // 2 + 1])

    @st.composite
    def adc_readings(draw: st.DrawFn) -> Array:
        levels = draw(st.lists(level, min_size=1, max_size=min(channels, _MOST_LEVELS)))
        noise = draw(st.integers(0, max_noise))
        counts = np.resize(levels, spec.shape[-1:]) + _noise(draw, noise, spec.shape)
        _describe(f"levels {levels}, noise {noise}")
        return spec.nearest(counts)

    return adc_readings()


def signals(
    dtype: DTypeLike,
    shape: values.Shape,
    *,
    min_value: float | None = None,
    max_value: float | None = None,
    kinds: Iterable[str] = tuple(SIGNALS),
    max_parts: int = 3,
    max_amplitude: float = 2,
    max_noise: float = 0.25,
) -> st.SearchStrategy[Array]:
    """Waveforms of shape `samples` or `(samples, channels)`: sums of `kinds`, and noise, round the middle of the range.

    Amplitudes and noise are shares of full scale, so an amplitude above 1 clips. Floats default to -1..1.
    """
    spec = _spec(dtype, shape, min_value, max_value, (-1, 1), "(samples,) or (samples, channels)", (1, 2))
    part = st.tuples(_shapes(SIGNALS, kinds), _sizes(max_amplitude, signed=True))
    parts = st.lists(part, min_size=1, max_size=max_parts)
    noises = _noise_sizes(max_noise)
    samples, channels = (*spec.shape, 1)[:2]

    @st.composite
    def signals(draw: st.DrawFn) -> Array:
        columns = []
        for channel in range(min(channels, _MOST_CHANNELS)):
            drawn = draw(parts)
            times = np.arange(samples)
            columns.append(sum(size * SIGNALS[kind].function(times, **options) for (kind, options), size in drawn))
            label = f"channel {channel}: " if channels > 1 else ""
            _describe(label + " + ".join(f"{size:.4g} * {_spell(*shape)}" for shape, size in drawn))
        waves = np.stack(columns, 1)[:, np.arange(channels) % len(columns)].reshape(spec.shape)
        return spec.from_unit(waves + _described_noise(draw, noises, spec.shape))

    return signals()


def images(
    dtype: DTypeLike,
    shape: values.Shape,
    *,
    min_value: float | None = None,
    max_value: float | None = None,
    kinds: Iterable[str] = tuple(IMAGES),
    max_exposure: float = 4,
    max_cast: float = 0.5,
    max_noise: float = 1,
) -> st.SearchStrategy[Array]:
    """Pictures of shape `(height, width)` or `(height, width, channels)`: one of `kinds`, at some contrast.

    Exposure multiplies the brightness, from black to burnt out, and a colour cast multiplies each channel by
    1 +- `max_cast`. Floats default to 0..1.
    """
    spec = _spec(dtype, shape, min_value, max_value, (0, 1), "(height, width) or (height, width, channels)", (2, 3))
    height, width, channels = (*spec.shape, 1)[:3]
    patterns = _shapes(IMAGES, kinds)
    contrasts = _between(1, 0)
    exposures = _between(1, 0) | _between(1, max_exposure)
    casts = _sizes(max_cast, signed=True)
    noises = _noise_sizes(max_noise)

    @st.composite
    def images(draw: st.DrawFn) -> Array:
        kind, options = draw(patterns)
        contrast = draw(contrasts)
        exposure = draw(exposures)
        cast = [1 + draw(casts) for _ in range(min(channels, _MOST_CHANNELS))] if channels > 1 else [1]
        y, x = np.indices((height, width))
        brightness = 1 + contrast * IMAGES[kind].function(y, x, **options)  # from 0 to 2
        light = brightness[..., None] * exposure * np.resize(cast, channels)
        gains = ", ".join(f"{gain:.3g}" for gain in cast)
        _describe(f"{_spell(kind, options)}, contrast {contrast:.3g}, exposure {exposure:.3g}, cast [{gains}]")
        return spec.from_unit(light.reshape(spec.shape) - 1 + _described_noise(draw, noises, spec.shape))

    return images()


def failures(
    readings: st.SearchStrategy[Any],
    *,
    kinds: Iterable[str] = _FAILURES,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Array]:
    """Arrays from `readings` in which a sensor fails along the first axis, in one channel (the last axis) or in all.

    A stuck sensor repeats its last value, a dropout reads zero, and a spike touches a rail for one sample. The rails
    default to the limits of an integer type, and to -1 and 1 for floats.
    """
    chosen = _kinds(_FAILURES, kinds)

    @st.composite
    def failures(draw: st.DrawFn) -> Array:
        array: Array = np.array(draw(readings))
        spec = _spec(array.dtype, array.shape, min_value, max_value, (-1, 1), "at least one axis", range(1, 33))
        kind = draw(chosen)
        start = draw(st.integers(0, len(array) - 1))
        stop = start + 1 if kind == "spike" else draw(st.integers(start + 1, len(array)))
        channel = draw(st.integers(0, array.shape[-1] - 1) | st.none()) if array.ndim > 1 else None
        failing = array if channel is None else array[..., channel]
        if kind == "stuck":
            failing[start:stop] = failing[max(start - 1, 0)]
        elif kind == "spike":
            failing[start:stop] = draw(st.sampled_from([spec.max_value, spec.min_value]))
        else:
            failing[start:stop] = spec.simplest
        _describe(f"{kind} at {start}..{stop - 1}" + ("" if channel is None else f" of channel {channel}"))
        return array

    return failures()


def variations(
    recordings: Array,
    *,
    min_value: float | None = None,
    max_value: float | None = None,
    max_gain: float = 2,
    max_offset: float = 0.1,
    max_noise: float = 0.1,
    max_shift: int = 0,
) -> st.SearchStrategy[Array]:
    """One row of `recordings`: louder or quieter by up to `max_gain`, offset, noisy, and rolled along its first axis.

    Offset and noise are shares of half the recordings' own span. It shrinks towards a row as it was recorded.
    """
    if not (isinstance(recordings, np.ndarray) and recordings.ndim and recordings.size):
        raise HarnessError("variations needs a NumPy array with one recording per row, such as sensors.load returns")
    spec = Input(recordings.dtype, recordings.shape[1:], min_value=min_value, max_value=max_value)
    half_span = (float(recordings.max()) - float(recordings.min())) / 2
    gains = _between(1, max_gain) | _between(1, 1 / max_gain)
    offsets = _sizes(max_offset, signed=True)
    noises = _noise_sizes(max_noise)

    @st.composite
    def variations(draw: st.DrawFn) -> Array:
        row = draw(st.integers(0, len(recordings) - 1))
        gain = draw(gains)
        offset = draw(offsets) * half_span
        shift = draw(st.integers(-max_shift, max_shift))
        _describe(f"recording {row}, gain {gain:.4g}, offset {offset:.4g}, shift {shift}")
        rolled = np.roll(recordings[row], shift, 0) if spec.shape else recordings[row]
        noise = _described_noise(draw, noises, spec.shape) * half_span
        return spec.nearest(rolled.astype(np.float64) * gain + offset + noise)

    return variations()


def _describe(text: str) -> None:
    """Say what was drawn: to Hypothesis, which prints it under `@given`, and to a check that is collecting."""
    note(f"sensor: {text}")
    descriptions = _descriptions.get()
    if descriptions is not None:
        descriptions.append(text)


def _spec(
    dtype: DTypeLike,
    shape: values.Shape,
    low: Any,
    high: Any,
    float_bounds: tuple[int, int],
    wanted_shape: str,
    ranks: Sequence[int],
) -> Input:
    """Return the Input that a strategy fills. `float_bounds` are a float's defaults, and `ranks` the axes allowed."""
    if values.number_type(dtype).kind == "f":
        low = float_bounds[0] if low is None else low
        high = float_bounds[1] if high is None else high
    spec = Input(dtype, shape, min_value=low, max_value=high)
    if len(spec.shape) not in ranks:
        raise HarnessError(f"expected a shape of {wanted_shape}, got {spec.shape}")
    return spec


def _kinds(known: Iterable[str], kinds: Iterable[str]) -> st.SearchStrategy[str]:
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    if not chosen or not set(chosen) <= set(known):
        raise HarnessError(f"kinds must be some of {', '.join(known)}; got {kinds!r}")
    return st.sampled_from([kind for kind in known if kind in chosen])


def _shapes(table: dict[str, SignalShape], kinds: Iterable[str]) -> st.SearchStrategy[tuple[str, dict[str, float]]]:
    """Return a strategy for one of these kinds of shape, with values for its parameters."""

    def with_parameters(kind: str) -> st.SearchStrategy[tuple[str, dict[str, float]]]:
        ranges = {name: _between(*bounds) for name, bounds in table[kind].parameters.items()}
        return st.tuples(st.just(kind), st.fixed_dictionaries(ranges))

    strategies = {kind: with_parameters(kind) for kind in table}  # made once, as making one is slower than drawing
    return _kinds(table, kinds).flatmap(strategies.__getitem__)


def _between(simplest: float, other: float) -> st.SearchStrategy[float]:
    """Return a strategy that spreads evenly between two values, where `floats` would crowd at the ends."""
    return st.integers(0, _STEPS).map(lambda step: simplest + (other - simplest) * step / _STEPS)


def _sizes(most: float, *, signed: bool = False) -> st.SearchStrategy[float]:
    """Return a strategy for sizes up to `most`: loud ones, and quiet ones at any scale down to a millionth of it."""
    if not (values.is_finite(most) and most >= 0):
        raise HarnessError(f"expected a finite limit of at least 0, got {most!r}")
    signs = st.sampled_from([1, -1] if signed else [1])
    sizes = _between(0, most) | _between(-_QUIET_OCTAVES, 0).map(lambda octaves: most * 2**octaves)
    return st.builds(lambda size, sign: size * sign, sizes, signs)


def _noise(draw: st.DrawFn, size: float, shape: tuple[int, ...]) -> Any:
    """Return uniform noise of up to `size`. Only its seed is drawn."""
    if not size:
        return np.zeros(shape)
    return np.random.default_rng(draw(st.integers(0, 2**32))).uniform(-size, size, shape)


def _noise_sizes(most: float) -> st.SearchStrategy[float]:
    return st.just(0.0) | _sizes(most)


def _described_noise(draw: st.DrawFn, sizes: st.SearchStrategy[float], shape: tuple[int, ...]) -> Any:
    if size := draw(sizes):
        _describe(f"noise {size:.3g}")
    return _noise(draw, size, shape)


def _spell(kind: str, options: dict[str, float]) -> str:
    return f"{kind}({', '.join(f'{name}={value:.4g}' for name, value in options.items())})"
