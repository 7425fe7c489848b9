"""Each strategy draws a few parameters and expands them with NumPy, so its arrays can be of any size.

The parameters are what shrinks, and a failure's notes list them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from hypothesis import note
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from harness.calling import values
from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.shapes import IMAGES, NOTE, SIGNALS, SignalShape

FAILURES = ("stuck", "dropout", "spike")

_STEPS = 1 << 12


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
        levels = draw(st.lists(level, min_size=1, max_size=min(channels, 64)))  # more channels repeat them
        noise = draw(st.integers(0, max_noise))
        counts = np.resize(levels, spec.shape[-1:]) + _noise(draw, noise, spec.shape)
        note(f"{NOTE}levels {levels}, noise {noise}")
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
    parts = st.lists(st.tuples(_shapes(SIGNALS, kinds), _sizes(max_amplitude, True)), min_size=1, max_size=max_parts)
    samples, channels = (*spec.shape, 1)[:2]

    @st.composite
    def signals(draw: st.DrawFn) -> Array:
        columns = []
        for channel in range(min(channels, 16)):  # more channels repeat these
            drawn = draw(parts)
            t = np.arange(samples)
            columns.append(sum(size * SIGNALS[kind].function(t, **options) for (kind, options), size in drawn))
            label = f"channel {channel}: " if channels > 1 else ""
            note(NOTE + label + " + ".join(f"{size:.4g} * {_spell(*shape)}" for shape, size in drawn))
        waves = np.stack(columns, 1)[:, np.arange(channels) % len(columns)].reshape(spec.shape)
        return spec.from_unit(waves + _noted_noise(draw, max_noise, spec.shape))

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

    @st.composite
    def images(draw: st.DrawFn) -> Array:
        kind, options = draw(patterns)
        contrast, exposure = draw(_between(1, 0)), draw(_between(1, 0) | _between(1, max_exposure))
        cast = [1 + draw(_sizes(max_cast, True)) if channels > 1 else 1 for _ in range(min(channels, 16))]
        y, x = np.indices((height, width))
        light = (
            (1 + contrast * IMAGES[kind].function(y, x, **options))[..., None] * exposure * np.resize(cast, channels)
        )
        gains = ", ".join(f"{gain:.3g}" for gain in cast)
        note(f"{NOTE}{_spell(kind, options)}, contrast {contrast:.3g}, exposure {exposure:.3g}, cast [{gains}]")
        return spec.from_unit(light.reshape(spec.shape) - 1 + _noted_noise(draw, max_noise, spec.shape))

    return images()


def failures(
    readings: st.SearchStrategy[Any],
    *,
    kinds: Iterable[str] = FAILURES,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Array]:
    """Arrays from `readings` in which a sensor fails along the first axis, in one channel (the last axis) or in all.

    A stuck sensor repeats its last value, a dropout reads zero, and a spike touches a rail for one sample. The rails
    default to the limits of an integer type, and to -1 and 1 for floats.
    """
    chosen = _kinds(FAILURES, kinds)

    @st.composite
    def failures(draw: st.DrawFn) -> Array:
        array: Array = np.array(draw(readings))
        spec = _spec(array.dtype, array.shape, min_value, max_value, (-1, 1), "at least one axis", range(1, 33))
        kind, start = draw(chosen), draw(st.integers(0, len(array) - 1))
        stop = start + 1 if kind == "spike" else draw(st.integers(start + 1, len(array)))
        channel = draw(st.integers(0, array.shape[-1] - 1) | st.none()) if array.ndim > 1 else None
        failing = array if channel is None else array[..., channel]
        if kind == "stuck":
            failing[start:stop] = failing[max(start - 1, 0)]
        else:
            rails = st.sampled_from([spec.max_value, spec.min_value])
            failing[start:stop] = draw(rails) if kind == "spike" else spec.simplest
        note(f"{NOTE}{kind} at {start}..{stop - 1}" + ("" if channel is None else f" of channel {channel}"))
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

    @st.composite
    def variations(draw: st.DrawFn) -> Array:
        row = draw(st.integers(0, len(recordings) - 1))
        gain = draw(_between(1, max_gain) | _between(1, 1 / max_gain))
        offset, shift = draw(_sizes(max_offset, True)) * half_span, draw(st.integers(-max_shift, max_shift))
        note(f"{NOTE}recording {row}, gain {gain:.4g}, offset {offset:.4g}, shift {shift}")
        rolled = np.roll(recordings[row], shift, 0) if spec.shape else recordings[row]
        noise = _noted_noise(draw, max_noise, spec.shape) * half_span
        return spec.nearest(rolled.astype(np.float64) * gain + offset + noise)

    return variations()


def _spec(
    dtype: DTypeLike,
    shape: values.Shape,
    low: Any,
    high: Any,
    floats: tuple[int, int],
    wanted: str,
    ranks: Sequence[int],
) -> Input:
    if values.number_type(dtype).kind == "f":
        low, high = floats[0] if low is None else low, floats[1] if high is None else high
    spec = Input(dtype, shape, min_value=low, max_value=high)
    if len(spec.shape) not in ranks:
        raise HarnessError(f"expected a shape of {wanted}, got {spec.shape}")
    return spec


def _kinds(known: Iterable[str], kinds: Iterable[str]) -> st.SearchStrategy[str]:
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    if not chosen or not set(chosen) <= set(known):
        raise HarnessError(f"kinds must be some of {', '.join(known)}; got {kinds!r}")
    return st.sampled_from([kind for kind in known if kind in chosen])


def _shapes(table: dict[str, SignalShape], kinds: Iterable[str]) -> st.SearchStrategy[tuple[str, dict[str, float]]]:
    def with_parameters(kind: str) -> st.SearchStrategy[tuple[str, dict[str, float]]]:
        ranges = {name: _between(*bounds) for name, bounds in table[kind].parameters.items()}
        return st.tuples(st.just(kind), st.fixed_dictionaries(ranges))

    return _kinds(table, kinds).flatmap(with_parameters)


def _between(simplest: float, other: float) -> st.SearchStrategy[float]:
    """Spread evenly, where `floats` would crowd at the ends."""
    return st.integers(0, _STEPS).map(lambda step: simplest + (other - simplest) * step / _STEPS)


def _sizes(most: float, signed: bool = False) -> st.SearchStrategy[float]:
    """Up to `most`, loud or at any scale down to a millionth of it."""
    if not (values.is_finite(most) and most >= 0):
        raise HarnessError(f"expected a finite limit of at least 0, got {most!r}")
    signs = st.sampled_from([1, -1] if signed else [1])
    sizes = _between(0, most) | _between(-20, 0).map(lambda octaves: most * 2**octaves)
    return st.builds(lambda size, sign: size * sign, sizes, signs)


def _noise(draw: st.DrawFn, size: float, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(draw(st.integers(0, 2**32))).uniform(-size, size, shape) if size else np.zeros(shape)


def _noted_noise(draw: st.DrawFn, most: float, shape: tuple[int, ...]) -> Any:
    if size := draw(st.just(0.0) | _sizes(most)):
        note(f"{NOTE}noise {size:.3g}")
    return _noise(draw, size, shape)


def _spell(kind: str, options: dict[str, float]) -> str:
    return f"{kind}({', '.join(f'{name}={value:.4g}' for name, value in options.items())})"
