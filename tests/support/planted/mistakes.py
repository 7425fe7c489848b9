"""For each routine of mistakes.c: its model, its reference and an input that fails. It also rates an explanation."""

import enum
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness
from harness import Input, Output

SOURCE = Path(__file__).with_suffix(".c")
WEIGHTS = np.array(
    [
        [91, -77, 120, 64, -101, 88, 115, -93, 70, 127, -85, 99, -110, 81, 105, -66],
        [-12, 30, 7, -25, 18, -3, 22, -9, 14, -28, 5, 11, -17, 26, -6, 20],
        [40, 35, -52, 8, 61, -44, 13, -29, 57, -2, 33, -48, 19, 46, -37, 24],
    ]
)
TAPS = np.array([-900, 1500, -2600, 4800, 9900, 14000, 14000, 9900, 4800, -2600, 1500, -900])
ALIGNED = np.sign(WEIGHTS[0])
WIDE = Input(np.int32, 16, min_value=-(2**21), max_value=2**21)


class Mistake(NamedTuple):
    """How to check one routine."""

    arguments: tuple  # of mcu.model
    reference: Callable  # of float64 rows
    atol: float
    witness: object  # a row on which it fails


def one(spec, reference, atol, witness):
    """Return the Mistake of a routine that has one input and returns its result."""
    return Mistake((spec,), reference, atol, witness)


def narrow_argument(x):
    deviations = x - np.floor(x.sum(1, keepdims=True) / 4)
    return (deviations**2 / 64 + deviations * 8).sum(1)


def tree(x):
    right = np.where(x[:, 2] > 2000, 4, np.where(x[:, 1] > 50, 2, 3))
    return np.where(x[:, 0] > 300, right, x[:, 3] > -40)


def biquad(x):
    x = np.pad(x, ((0, 0), (2, 0)))
    y = np.zeros((len(x), 12))
    for n in range(2, 12):
        y[:, n] = (x[:, n] + 2 * x[:, n - 1] + x[:, n - 2] + 3 * y[:, n - 1] - y[:, n - 2]) / 4
    return y[:, -1]


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, 12, axis=1)


MISTAKES = {
    "dense_wide": Mistake(
        (WIDE, Output(np.int16, 3)), lambda x: np.clip(x @ WEIGHTS.T / 2**14, -32768, 32767), 1, ALIGNED * 2_000_000
    ),
    "mean_power": one(Input(np.int16, 32), lambda x: (x**2).mean(1), 1, np.arange(32) * 500 - 200),
    "millivolts": one(
        Input(np.int32, 2, min_value=0, max_value=2**23), lambda x: (x @ [1, -1]) * 3300 / 4096 + 12, 1, [900_000, 77]
    ),
    "ratio_q16": one(
        Input(np.int32, 2, min_value=1, max_value=65535), lambda x: x[:, 0] * 65536 / x.sum(1), 1, [50_000, 9000]
    ),
    "requantize": Mistake((Input(np.int32, 4), Output(np.int16, 4)), lambda x: x / 2**17, 1, [5, -9000, 2**31 - 9, 0]),
    "midpoint": one(Input(np.int32, 2), lambda x: x.mean(1), 1, [2_000_000_000, 1_500_000_000]),
    "late_widening": one(
        Input(np.int32, 12, min_value=-(2**18), max_value=2**18),
        lambda x: x @ TAPS / 2**15,
        1,
        np.arange(12) * 23_000 + 70_000 - np.arange(12) ** 2 * 600,
    ),
    "magnitude": one(Input(np.int16, 3), lambda x: np.sqrt((x**2).sum(1)), 1, [30_000, -29_000, 25_000]),
    "two_layers": one(WIDE, lambda x: np.maximum(x @ WEIGHTS.T / 4096, 0) @ [3, -1, 2], 6, ALIGNED * 1_900_000),
    "best_class": one(WIDE, lambda x: (x @ WEIGHTS.T).argmax(1), 0, ALIGNED * 1_800_000),
    "microseconds": one(Input(np.uint32, 4, max_value=2**24), lambda x: x.sum(1) * 250 / 48, 70, [5e6, 6e6, 7e6, 4e6]),
    "peak_level": one(Input(np.int32, 4), lambda x: abs(x).sum(1) / 16, 4, [70, -(2**31), -300, 12]),
    "soft_score": one(WIDE, lambda x: x @ WEIGHTS[0] / 65536 * 0.75 + 3.5, 1.1, ALIGNED * -1_700_000),
    "fir_q15": Mistake(
        (Input(np.int16, 15), Output(np.int16, 4)),
        lambda x: np.clip(windows(x) @ TAPS / 2**15, -32768, 32767),
        1,
        np.arange(15) * 500 + 19_000,
    ),
    "short_sum": one(Input(np.uint8, 200), lambda x: x.sum(1) / 8, 1, np.arange(200) % 90 + 160),
    "late_offset": Mistake(
        (Input(np.int8, 16), Output(np.int8, 3)),
        lambda x: np.minimum(np.maximum(x @ WEIGHTS.T / 512, -128) + 9, 127),
        1,
        ALIGNED * 100,
    ),
    "brighten": Mistake(
        (Input(np.uint8, 8), Output(np.uint8, 8)), lambda x: np.minimum(x * 300 / 256, 255), 1, np.arange(8) * 33
    ),
    "gain_q31": one(
        Input(np.int32, 2, min_value=-(2**28), max_value=2**28), lambda x: x.prod(1) / 2**26, 1.5, [2.5e8, 2e8]
    ),
    "slope_sum": one(Input(np.int16, 8), lambda x: np.diff(x) @ np.arange(1, 8), 0, [9, 80, -2e4, 2e4, 5, 0, -7, 1]),
    "narrow_argument": one(Input(np.int16, 4), narrow_argument, 4, [-30_000, 31_000, -28_000, -25_000]),
    "features": Mistake(
        (Input(np.int16, 6, min_value=0), Output(np.int8, 6)),
        lambda x: np.minimum((x * 0.01 + 4) * 2.5 - 128, 127),
        1.1,
        [100, 4000, 12_000, 900, 7000, 3],
    ),
    "count_loud": one(Input(np.uint8, 300), lambda x: (x >= 128).sum(1) * 10, 0, np.arange(300) % 130 + 120),
    "above_dark": one(
        Input(np.uint16, 5), lambda x: np.maximum(x[:, :4] - x[:, 4:], 0).sum(1) / 16, 4, [900, 800, 90, 4000, 120]
    ),
    "excess_green": Mistake(
        (Input(np.uint8, 9), Output(np.uint8, 3)),
        lambda x: np.maximum(x[:, 1::3] - x[:, ::3], 0),
        0,
        [10, 90, 3, 200, 40, 9, 50, 60, 70],
    ),
    "mean_of": one(Input(np.int16, 6), lambda x: x.mean(1), 1, [40, -900, 17, 300, -55, 8]),
    "plain_char": one(Input(np.int8, 16), lambda x: x @ WEIGHTS[1], 0, np.arange(16) * 7 - 20),
    "early_clamp": one(Input(np.int16, 12), lambda x: x @ TAPS / 2**13, 2, np.arange(12) * 300 + 15_000),
    "to_q16": one(Input(np.float32, 3, min_value=-2e4, max_value=2e4), lambda x: x.sum(1) * 256, 3, [15e3, 19e3, 9e3]),
    "to_counts": one(Input(np.float32, 2, min_value=-40, max_value=85), lambda x: x.sum(1) * 8 + 1000, 1.1, [-20, 3]),
    "scaled_norm": one(
        Input(np.float32, 3, min_value=-1e20, max_value=1e20), lambda x: (x**2).sum(1) * 1e-30, 1e4, [3e18, 5e19, 7]
    ),
    "leaky": one(Input(np.int16, 6), lambda x: np.where(x < 0, x, 4 * x).sum(1), 0, [-70, 500, 60, 2000, -3, 101]),
    "segments": one(
        Input(np.int16, 2),
        lambda x: np.interp(x.sum(1), [0, 1000, 5000, 70_000], [0, 3000, 11_000, 76_000]),
        1,
        [4e3, 3e3],
    ),
    "tree": one(Input(np.int16, 4), tree, 0, [320, 70, 9000, 5]),
    "curve": one(Input(np.uint16, 2), lambda x: x.sum(1) // 2**14 * 800 + 5, 0, [30_000, 40_000]),
    "biquad": one(Input(np.int16, 10), biquad, 4, np.arange(10) * 1500 + 9000),
    "rms": one(Input(np.int16, 16), lambda x: np.sqrt((x**2).mean(1)), 1.1, np.arange(16) * -700 - 14_000),
    "rescale": Mistake(
        (Input(np.int32, 3, min_value=-4e7, max_value=4e7), Output(np.int16, 3)),
        lambda x: x * 0.5**10.5,
        1,
        [9, -3.9e7, 5e5],
    ),
    "pool": Mistake(
        (Input(np.int8, 12), Output(np.int8, 3)), lambda x: x.reshape(-1, 3, 4).mean(2), 1, np.arange(12) * 7 - 20
    ),
    "interpolate": one(
        Input(np.int16, 2, min_value=0, max_value=16_000),
        lambda x: np.interp(x.sum(1), np.arange(5) * 8192, [0, 90_000, 250_000, 520_000, 600_000]),
        1,
        [12_500, 12_000],
    ),
    "variance": one(Input(np.uint16, 8), lambda x: x.var(1), 1, np.arange(8) * 800 + 7000),
    "ndvi": one(Input(np.uint16, 2), lambda x: (x @ [-1000, 1000]) / np.maximum(x.sum(1), 1), 1, [30_000, 50_000]),
    "bytes_of": Mistake(
        (Input(np.uint8, 4), Output(np.int16, 2)),
        lambda x: np.clip((x[:, ::2] * 256 + x[:, 1::2] - 32768) * 1.5, -32768, 32767),
        1,
        [128, 3, 250, 77],
    ),
    "normalise": one(Input(np.int16, 4), lambda x: (x[:, 0] - x.mean(1)) * 2.5 + 100, 1, [20_000, -9000, 40, 700]),
    "by_mode": one(Input(np.int16, 2), lambda x: (x[:, 0] % 8 + 1) * x[:, 1], 0, [4, 9000]),
    "long_energy": one(Input(np.int32, 4), lambda x: (x * x[:, ::-1]).sum(1) / 2**20, 2, [2e9, 1.9e9, 1.8e9, 2.1e9]),
}
# These only round, or have a wrong scale, so no line is to blame.
BLAMELESS = {
    "percent": one(Input(np.uint16, 3), lambda x: x.sum(1) * 0.37, 300, [400, 300, 1250]),
    "truncating": one(Input(np.int16, 12), lambda x: x @ TAPS / 2**15, 5, np.arange(12) * 1711 - 9000),
    "wide_and_sound": one(Input(np.int32, 12), lambda x: x @ TAPS / 2**17, 0.6, np.full(12, -8)),
    "wrong_gain": one(Input(np.int16, 4), lambda x: np.maximum(x, 0).sum(1), 3, [900, -40, 3000, 17]),
}


class Rating(enum.Enum):
    """How good an explanation is."""

    RIGHT = "the right line"
    SILENT = "no line"
    DOUBTED = "a wrong line, as probable"
    WRONG = "a wrong line, as certain"


def why_of(failure):
    """Return the `why` entry of a failure's message, on one line."""
    found = re.search(r"^  why:(.*(?:\n {5}.*)*)", str(failure), re.MULTILINE)
    return " ".join(found[1].split())


def why_it_disagrees(model, reference, **options):
    """Return the `why` entry of a check of agreement, or None if that passes."""
    try:
        harness.assert_agrees(model, reference, seed=1, **options)
    except harness.CheckFailed as failure:
        return why_of(failure)
    return None


def explanation(mcu, name, search=False):
    """Return why a routine fails. None if it does not: signed overflow is undefined, so a compiler may mend it."""
    mistake = (MISTAKES | BLAMELESS)[name]
    model = mcu.model(name, *mistake.arguments, **({} if mistake.arguments[1:] else {"status": None}))
    inputs = None if search else np.array([mistake.witness]).astype(mistake.arguments[0].dtype)
    return why_it_disagrees(model, lambda x: mistake.reference(x.astype(np.float64)), atol=mistake.atol, inputs=inputs)


def rate(name, why):
    """Hold the line that an explanation names against those that mistakes.c marks for the routine."""
    blamed = [n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if f"/* blame {name} */" in line]
    named = re.match(r"mistakes\.c:(\d+)", why)
    if not named:
        return Rating.SILENT if blamed else Rating.RIGHT
    if int(named[1]) in blamed:
        return Rating.RIGHT
    return Rating.DOUBTED if "probably" in why else Rating.WRONG
