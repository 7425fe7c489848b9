"""What the report shows of one check, beyond what a baseline holds: the data of its charts, and its failure."""

import contextlib
from collections import Counter

import numpy as np
from msgspec import Struct

from harness.calling.values import Array
from harness.checks.headroom import ExtremeRows
from harness.errors import CheckFailed, HarnessError
from harness.gate.sampling import lowest
from harness.target.capability import Capability
from harness.target.device import Device
from harness.target.listening import Batch, Check, Scores
from harness.target.model import Model
from harness.target.results import Margin, Results, occurrences

BINS_PER_OCTAVE = 8  # errors from 2 ** (n / 8) up to 2 ** ((n + 1) / 8) fall into bin n
_OCTAVES = 100  # errors are binned from 2**-100, where the exact predictions go, to 2**100
_MOST_DRAWN_VALUES = 1 << 18  # of one failing input
_MOST_POINTS = 1000
_MOST_OUTLIERS = 200
_MOST_CLASSES = 32
_MOST_TRACED_INSTRUCTIONS = 500_000  # for the headroom of a model's first check
_FEWEST_TRACED_INSTRUCTIONS = 25_000
_TIGHTEST_LINES = 5


class Title(Struct, frozen=True, order=True):
    """What a section of the report is about."""

    model: str
    firmware: str
    target: str

    @classmethod
    def of(cls, function: str, device: Device) -> "Title":
        return cls(function, device.firmware, device.name)


class FailingInput(Struct):
    """The value that one Input of a model had when a check failed. Of a long stream, it is the end."""

    name: str
    shape: list[int]
    values: list[float]


class FailureDetails(Struct):
    """A check's failure, with the input that caused it."""

    headline: str
    entries: list[tuple[str, str]]  # as in `CheckFailed`
    inputs: list[FailingInput]  # empty if no single input is to blame
    stream: bool
    caught: bool = True  # by the test, which therefore expected it


class Details(Struct):
    """What the report shows of one check."""

    title: Title
    points: list[list[float]] = []  # pairs of the reference's value and the firmware's
    errors: dict[int, int] = {}  # how many rows have their largest error in each bin
    confusion: list[tuple[str, str, int]] = []  # the reference's class, the firmware's, and how many rows
    budget_cycles: float | None = None
    failure: FailureDetails | None = None
    headroom: list[Margin] = []  # the lines that came closest to overflowing


class Sketch:
    """Gathers the `Details` of a check batch by batch, in memory that does not grow with the rows.

    `number` counts this model's checks, from 1. Tracing for headroom takes longer than a small check does, and the
    report merges the checks of a model, so each further one is traced less. Its most extreme rows are traced first.
    """

    def __init__(self, model: Model, check: Check | None, stream: bool, number: int) -> None:
        self._traced_instructions = max(_MOST_TRACED_INSTRUCTIONS // number, _FEWEST_TRACED_INSTRUCTIONS)
        self._model = model
        self._stream = stream
        self._budget_cycles = check.budget_cycles if check else None
        self._extremes = ExtremeRows(model) if check and Capability.TRACES in model.target.has else None
        self._has_rows = False
        self._points: Array = np.empty((0, 3))  # a sample; each has its rank, the reference's value and the firmware's
        self._outliers: list[tuple[float, float]] = []  # the same two values, for the worst of each batch
        self._errors: Counter[int] = Counter()
        self._confusion: Counter[tuple[str, str]] = Counter()

    def add(self, batch: Batch, results: Results, scores: Scores, ranks: Array) -> None:
        """Add a batch that has run. `ranks` are from `sampling.ranks_of`."""
        self._has_rows = True
        if self._extremes:
            self._extremes.add(batch, results)
        if scores.compared is not None:
            firmware, reference = (np.asarray(side).reshape(len(ranks), -1) for side in scores.compared)
            self._add_points(firmware, reference, ranks)
            worst_row = int(np.argmax(ranks if scores.errors is None else scores.errors))
            self._add_outlier(firmware[worst_row], reference[worst_row])
        if scores.errors is not None:
            octaves = np.log2(np.clip(scores.errors, 2.0**-_OCTAVES, 2.0**_OCTAVES))
            self._errors.update(occurrences(np.floor(BINS_PER_OCTAVE * octaves).astype(np.int64)))
        if scores.decisions is not None and scores.right is not None and scores.decisions.ndim == 1:
            self._add_classes(scores.decisions, scores.right)

    def details(self, failure: CheckFailed | None) -> Details:
        """Return what has been gathered. For a check that passed, this also traces some rows for their headroom."""
        pairs = np.vstack([self._points[:, 1:], np.reshape(self._outliers, (-1, 2))])
        details = Details(
            title=Title.of(self._model.name, self._model.target),
            points=pairs[np.isfinite(pairs).all(1)].tolist(),
            errors=dict(self._errors),
            confusion=[(*pair, count) for pair, count in self._confusion.items()],
            budget_cycles=self._budget_cycles,
        )
        if failure:
            details.failure = self._failure_details(failure)
        elif self._extremes and self._has_rows:
            with contextlib.suppress(HarnessError):  # the report does without the headroom
                tightest = self._extremes.headroom(self._stream, self._traced_instructions, _TIGHTEST_LINES)
                details.headroom = list(tightest)
        return details

    def _add_points(self, firmware: Array, reference: Array, ranks: Array) -> None:
        """Keep one element, chosen by the rank, of each of the rows with the lowest ranks so far."""
        rows = lowest(ranks, _MOST_POINTS)
        columns = (ranks[rows] >> np.uint64(8)).astype(np.int64) % firmware.shape[1]
        points = np.vstack([self._points, np.c_[ranks[rows], reference[rows, columns], firmware[rows, columns]]])
        self._points = points[lowest(points[:, 0], _MOST_POINTS)]

    def _add_outlier(self, firmware: Array, reference: Array) -> None:
        """Keep the element of one row that is furthest off, as a sample would rarely hold it."""
        column = int(abs(firmware.astype(np.float64) - reference).argmax())
        self._outliers.append((float(reference[column]), float(firmware[column])))
        if len(self._outliers) == 2 * _MOST_OUTLIERS:
            self._outliers = sorted(self._outliers, key=lambda pair: -abs(pair[0] - pair[1]))[:_MOST_OUTLIERS]

    def _add_classes(self, decided: Array, right: Array) -> None:
        """Count each pair of classes, unless there are too many classes for a table."""
        if len(self._confusion) > _MOST_CLASSES**2:
            return
        right, decided = np.stack([right, decided])  # in one type, so that a class has one name
        agrees = right == decided
        on_diagonal = occurrences(right[agrees])
        others = np.stack([right[~agrees], decided[~agrees]])
        classes, indices = np.unique(others, return_inverse=True)
        if len(on_diagonal.keys() | set(classes.tolist())) > _MOST_CLASSES:
            return
        self._confusion.update({(str(name), str(name)): count for name, count in on_diagonal.items()})
        names = [str(name) for name in classes.tolist()]
        rows, columns = indices.reshape(2, -1)
        for cell, count in occurrences(rows * len(names) + columns).items():
            row, column = divmod(cell, len(names))
            self._confusion[names[row], names[column]] += count

    def _failure_details(self, failure: CheckFailed) -> FailureDetails:
        entries = list(failure.entries) or [("", line.strip()) for line in str(failure).splitlines()[1:]]
        inputs = []
        if failure.input is not None:
            values = failure.input if len(self._model.inputs) > 1 else (failure.input,)
            inputs = [_failing_input(*pair) for pair in zip(self._model.input_names, values, strict=True)]
        return FailureDetails(failure.headline, entries, inputs, self._stream)


def _failing_input(name: str, value: object) -> FailingInput:
    array = np.nan_to_num(np.atleast_1d(np.asarray(value, np.float64)), posinf=0, neginf=0)
    rows = max(_MOST_DRAWN_VALUES // array[0].size, 1)
    array = array[-rows:]
    return FailingInput(name, list(array.shape), array.ravel().tolist())
