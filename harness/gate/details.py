"""What the report draws of one check, beyond what a baseline holds."""

from collections import Counter

import numpy as np
from msgspec import Struct

from harness.calling.values import Array
from harness.errors import CheckFailed
from harness.gate.sampling import lowest
from harness.target.listening import Scores
from harness.target.model import Model
from harness.target.results import Margin

_MOST_DRAWN = 1 << 18  # values of one failing input
_MOST_POINTS = 1000
_MOST_OUTLIERS = 200
_MOST_CLASSES = 32
_OCTAVES = 100  # errors are binned from 2**-100 to 2**100


class Failure(Struct):
    """A failing input, and the message that the check gave."""

    message: str
    inputs: list[tuple[str, list[int], list[float]]]  # name, shape and values
    stream: bool
    caught: bool = True  # by the test, which therefore expected it


class Details(Struct):
    """The data of one check's pictures."""

    title: tuple[str, str, str]  # model, image and target
    points: list[list[float]] = []  # the reference's value and the firmware's
    errors: dict[int, int] = {}  # rows by eighths of an octave
    confusion: list[tuple[str, str, int]] = []  # the reference's class, the firmware's, and how many rows
    budget_cycles: float | None = None
    failure: Failure | None = None
    headroom: list[Margin] = []


class Sketch:
    """Gathers the `Details` of a check batch by batch, in memory that does not grow with the rows."""

    def __init__(self) -> None:
        self._points: Array = np.empty((0, 3))  # rank, the reference's value and the firmware's
        self._outliers: list[tuple[float, float]] = []  # the same two values, for the worst of each batch
        self._errors: Counter[int] = Counter()
        self._confusion: Counter[tuple[str, str]] = Counter()

    def add(self, scores: Scores, ranks: Array) -> None:
        if scores.compared is not None:
            ours, theirs = (np.asarray(side).reshape(len(ranks), -1) for side in scores.compared)
            self._add_points(ours, theirs, ranks, int(np.argmax(ranks if scores.errors is None else scores.errors)))
        if scores.errors is not None:
            eighths = np.floor(8 * np.log2(np.clip(scores.errors, 2.0**-_OCTAVES, 2.0**_OCTAVES))).astype(np.int64)
            bins = np.bincount(eighths + 8 * _OCTAVES)
            self._errors.update({int(index) - 8 * _OCTAVES: int(bins[index]) for index in np.flatnonzero(bins)})
        if scores.decisions is not None and scores.right is not None and scores.decisions.ndim == 1:
            self._add_classes(scores.decisions, scores.right)

    def details(self, model: Model, budget_cycles: float | None, error: CheckFailed | None, stream: bool) -> Details:
        pairs = np.vstack([self._points[:, 1:], np.reshape(self._outliers, (-1, 2))])
        return Details(
            (model.name, model.target.firmware, model.target.name),
            pairs[np.isfinite(pairs).all(1)].tolist(),
            dict(self._errors),
            [(*pair, count) for pair, count in self._confusion.items()],
            budget_cycles,
            None if error is None else _failure(model, error, stream),
        )

    def _add_points(self, ours: Array, theirs: Array, ranks: Array, worst_row: int) -> None:
        rows = lowest(ranks, _MOST_POINTS)
        columns = (ranks[rows] >> np.uint64(8)).astype(np.int64) % ours.shape[1]
        points = np.vstack([self._points, np.c_[ranks[rows], theirs[rows, columns], ours[rows, columns]]])
        self._points = points[lowest(points[:, 0], _MOST_POINTS)]
        column = int(abs(ours[worst_row].astype(np.float64) - theirs[worst_row]).argmax())
        self._outliers.append((float(theirs[worst_row, column]), float(ours[worst_row, column])))
        if len(self._outliers) == 2 * _MOST_OUTLIERS:
            self._outliers = sorted(self._outliers, key=lambda pair: -abs(pair[0] - pair[1]))[:_MOST_OUTLIERS]

    def _add_classes(self, ours: Array, right: Array) -> None:
        classes, indices = np.unique(np.stack([right, ours]), return_inverse=True)
        if len(classes) <= _MOST_CLASSES and len(self._confusion) <= _MOST_CLASSES**2:
            right_indices, our_indices = indices.reshape(2, -1)
            counts = np.bincount(right_indices * len(classes) + our_indices)
            for pair in np.flatnonzero(counts):
                row, column = divmod(pair, len(classes))
                self._confusion[str(classes[row]), str(classes[column])] += int(counts[pair])


def _failure(model: Model, error: CheckFailed, stream: bool) -> Failure:
    if error.input is None:  # no single input is to blame
        return Failure(str(error), [], stream)
    values = error.input if len(model.inputs) > 1 else (error.input,)
    arrays = [np.nan_to_num(np.atleast_1d(np.asarray(value, np.float64)), posinf=0, neginf=0) for value in values]
    cut = [array[-max(_MOST_DRAWN // array[0].size, 1) :] for array in arrays]
    inputs = [(name, list(a.shape), a.ravel().tolist()) for name, a in zip(model.input_names, cut, strict=True)]
    return Failure(str(error), inputs, stream)
