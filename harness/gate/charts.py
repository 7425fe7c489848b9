"""The report's charts. Each is an SVG image in a data URL, as an image cannot run a script, whatever text is in it."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from harness.calling.values import Array
from harness.gate.details import BINS_PER_OCTAVE

_BLUE = "#2563a8"
_GREY = "#8a8f98"
_RED = "#b3261e"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mcu-harness",  # the same data then gives the same file
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BINS = 24  # of a histogram
_FLOOR_ROWS = 0.3  # where the logarithmic scale of rows starts, so that a single row has a bar
_FURTHEST_BUDGET = 3  # times the slowest row; a budget beyond that is only named
_FEW_POINTS = 50  # so few are drawn larger
_MOST_BARS = 24
_MOST_LABELLED_BARS = 6
_MOST_CHANNELS = 8
_MOST_VECTOR_POINTS = 1000  # a longer waveform is drawn as pixels, which take fewer bytes

Histogram = Sequence[tuple[int, int]]  # pairs of a count of cycles and its number of rows


def styled() -> AbstractContextManager[Any]:
    """Return the context that charts are drawn in. It leaves the user's own Matplotlib settings as they were."""
    return matplotlib.rc_context(_STYLE)


def agreement(points: Array) -> str:
    """Plot pairs of the reference's value and the firmware's, over the line on which they are equal."""
    axes = _axes("reference", "firmware")
    axes.axline((points[0, 0], points[0, 0]), slope=1, color=_GREY, linewidth=0.8)
    size = 8 if len(points) <= _FEW_POINTS else 3
    axes.plot(points[:, 0], points[:, 1], ".", color=_BLUE, markersize=size, alpha=0.6, rasterized=True)
    return _url(axes)


def errors(rows_by_bin: Counter[int]) -> str:
    """Draw a histogram of errors from the bins of `Details`. Rows are on a log scale, as rare errors matter most."""
    bins = sorted(rows_by_bin)
    # Those bins are logarithmic and these are linear, so each bin's rows are spread evenly over its width.
    ends = [2 ** ((number + side) / BINS_PER_OCTAVE) for number in bins for side in (0, 1)]
    rows_below = np.cumsum([0, *(rows_by_bin[number] for number in bins)])
    edges = np.linspace(0, ends[-1], _BINS + 1)
    heights = np.diff(np.interp(edges, ends, np.repeat(rows_below, 2)[1:-1]).round())
    axes = _axes("largest error of a prediction", "predictions")
    powers = np.log10(np.maximum(heights, _FLOOR_ROWS))
    axes.stairs(powers, edges, baseline=np.log10(_FLOOR_ROWS), fill=True, color=_BLUE)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda power, _: EngFormatter(sep="")(10**power))
    return _url(axes)


def cycles(now: Histogram, before: Histogram, budget: float | None, unit: str) -> str:
    """Draw this run's histogram of cycles, with the baseline's and the budget if there are any."""
    counts = [count for count, _ in [*now, *before]]
    least = min(counts)
    most = max(counts)
    width = (most - least) // _BINS + 1
    edges = least - 0.5 + width * np.arange(-1, _BINS + 2)
    axes = _axes(unit, "share of predictions")
    axes.stairs(_shares(now, edges), edges, fill=True, color=_BLUE, label="this run")
    if before:
        axes.stairs(_shares(before, edges), edges, color="black", label="baseline")
    if budget is not None and budget <= _FURTHEST_BUDGET * most:
        axes.axvline(budget, color=_RED, linestyle="--", label="budget")
    elif budget is not None:
        axes.set_xlabel(f"{unit} (the budget is {budget:,.0f})")
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if before or len(axes.lines):
        spacing = {"handlelength": 1.2, "columnspacing": 1, "borderaxespad": 0}
        axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), **spacing)
    return _url(axes)


def failing_input(values: Array, stream: bool) -> tuple[str, str]:
    """Draw an input as its shape suggests. Return "bars", "waveform" or "image", and the chart."""
    if stream:
        values = values.reshape(len(values), -1)
        is_one_vector = len(values) == 1
        is_signal = values.shape[1] <= _MOST_CHANNELS
    else:
        values = np.atleast_1d(values.squeeze())
        is_one_vector = values.ndim == 1
        has_few_channels = values.ndim == 2 and values.shape[1] <= _MOST_CHANNELS and len(values) > 2 * values.shape[1]
        is_signal = is_one_vector or has_few_channels
    if is_one_vector and values.size <= _MOST_BARS:
        return "bars", _bars(values.ravel())
    if is_signal:
        axes = _axes("step" if stream else "sample", "value")
        axes.plot(values, linewidth=0.9, rasterized=len(values) > _MOST_VECTOR_POINTS)
        return "waveform", _url(axes)
    return "image", _image(values)


def _shares(histogram: Histogram, edges: Array) -> Array:
    counts, rows = zip(*histogram, strict=True)
    heights: Array = np.histogram(counts, edges, weights=rows)[0]
    return heights / sum(rows)


def _bars(values: Array) -> str:
    axes = _axes("element", "value")
    bars = axes.bar(range(len(values)), values, color=_RED)
    if len(values) <= _MOST_LABELLED_BARS:
        axes.bar_label(bars, fmt="%.6g")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.margins(y=0.1)
    return _url(axes)


def _image(values: Array) -> str:
    """Draw three channels, first or last, in colour, and anything else in grey."""
    if values.ndim == 3 and len(values) == 3 and values.shape[2] != 3:
        values = values.transpose(1, 2, 0)
    if values.shape[2:] != (3,):
        values = values.reshape(len(values), -1)
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    is_narrow = max(values.shape) >= 4 * min(values.shape[:2])
    axes = _axes("", "")
    axes.imshow(scaled, cmap="gray", interpolation="nearest", aspect="auto" if is_narrow else "equal")
    return _url(axes)


def _axes(x_label: str, y_label: str) -> Any:
    axes = Figure((3.5, 2.5)).add_axes((0.2, 0.18, 0.73, 0.73), xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=4)
    return axes


def _url(axes: Any) -> str:
    file = io.BytesIO()
    axes.figure.savefig(file, format="svg", dpi=150, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
