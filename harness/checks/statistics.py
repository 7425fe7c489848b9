"""Does a whole network stay close to its float original over a data set? No single input need be within a step."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.calling.values import Array, convert, is_finite
from harness.checks.reference import changed_decisions, comparable, expected_outputs
from harness.checks.run import given_batch, is_strategy, run_check
from harness.checks.trial import MessageLines, Rule, Ruling
from harness.errors import CheckFailed, HarnessError
from harness.networks.references import as_reference
from harness.sensors.datasets import Dataset
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_MOST_CLASSES = 4096
_MOST_CLASSES_SHOWN = 16
_PER_OUTPUT = ("rmse", "cosine", "snr_db")
_LIMITS = (
    "max_rmse",
    "min_cosine",
    "min_snr_db",
    "min_top1_agreement",
    "max_accuracy_loss",
    "max_confusion",
    "min_classes_reached",
    "min_recall",
    "max_false_accepts",
    "max_false_rejects",
)
_OF_DETECTIONS = ("max_false_accepts", "max_false_rejects")
_OF_LABELS = ("max_accuracy_loss", "min_recall", *_OF_DETECTIONS)
_SHARES = ("min_top1_agreement", "max_confusion", *_OF_LABELS)


@dataclass(repr=False)
class Statistics:
    """Figures of the last output over the whole data set. Those about classes are None if it is one number."""

    inputs_tried: int
    cycle_source: str
    rmse: float
    cosine: float
    snr_db: float
    layers: dict[str, dict[str, float]]  # those three for every output
    top1_agreement: float | None = None
    accuracy: float | None = None  # of the firmware; these three need labels
    reference_accuracy: float | None = None
    accuracy_loss: float | None = None
    confusion: Array | None = None  # rows are the reference's classes, columns the firmware's
    classes_reached: list[int] = field(default_factory=list)  # by the reference
    recall: dict[int, float] = field(default_factory=dict)  # of the firmware, for each class among the labels
    reference_recall: dict[int, float] = field(default_factory=dict)
    false_accepts: float | None = None  # these four need labels and a threshold; NaN if no input could be one
    false_rejects: float | None = None
    reference_false_accepts: float | None = None
    reference_false_rejects: float | None = None

    def __repr__(self) -> str:
        lines = [
            f"{name}: rmse {figures['rmse']:.4g}, cosine {figures['cosine']:.6f}, snr {figures['snr_db']:.1f} dB"
            for name, figures in self.layers.items()
        ]
        if self.confusion is not None:
            reached = f"{len(self.classes_reached)} of {len(self.confusion)} classes reached: {self.classes_reached}"
            lines.append(f"top-1 agreement {self.top1_agreement:.2%}; {reached}")
        if self.accuracy is not None:
            lines.append(f"accuracy {self.accuracy:.2%}, the reference's {self.reference_accuracy:.2%}")
        if self.recall:
            worst = sorted(sorted(self.recall, key=self.recall.__getitem__)[:_MOST_CLASSES_SHOWN])
            recalls = ", ".join(f"{n}: {self.recall[n]:.1%} ({self.reference_recall[n]:.1%})" for n in worst)
            title = "recall" if len(worst) == len(self.recall) else "lowest recalls"
            lines.append(f"{title} by class (and the reference's): {recalls}")
        if self.false_accepts is not None:
            lines.append(
                f"false accepts {self.false_accepts:.2%}, the reference's {self.reference_false_accepts:.2%}; "
                f"false rejects {self.false_rejects:.2%}, the reference's {self.reference_false_rejects:.2%}"
            )
        if self.confusion is not None and len(self.confusion) <= _MOST_CLASSES_SHOWN:
            lines += ["confusion (rows: reference, columns: firmware):", *str(self.confusion).splitlines()]
        return "\n  ".join([f"{self.inputs_tried:,} inputs, with cycles {self.cycle_source}", *lines])


def assert_statistics(
    model: Model,
    reference: Any,
    inputs: Any,
    *,
    labels: Any = None,
    margin: float = 0,
    threshold: float | None = None,
    background: int | Sequence[int] = (),
    raw: bool = False,
    stream: bool = False,
    executor: Executor | None = None,
    **limits: float,
) -> Statistics:
    """Hold figures over the data set `inputs` to `limits`.

    The limits are max_rmse, min_cosine and min_snr_db, on every output; and, on the class with the largest value in
    the last output, min_top1_agreement, max_accuracy_loss (against `labels`), max_confusion and min_classes_reached.
    A class agrees too if the reference puts it within `margin` of its best. With `raw`, the reference returns raw
    values, and the figures are of those.

    With labels, min_recall holds for every class. With a `threshold` too, a class is detected where its value reaches
    that, unless it is a `background` class, and max_false_accepts and max_false_rejects apply. An output of one number
    detects the label 1.
    """
    model = comparable(model)
    if not limits or not limits.keys() <= set(_LIMITS):
        raise HarnessError(f"pass one or more of the limits {', '.join(_LIMITS)}; got {', '.join(limits) or 'none'}")
    for name, value in {**limits, "margin": margin}.items():
        share = name in _SHARES
        if not is_finite(value) or (share and abs(value) > 1) or (name == "margin" and value < 0):
            raise HarnessError(f"{name} must be {'a share from 0 to 1' if share else 'a finite number'}, got {value!r}")
    classes = model.outputs[-1].size
    classifies = 1 < classes <= _MOST_CLASSES
    detector = None if threshold is None else _Detector(threshold, background, classes)
    if detector is None and (np.size(background) or limits.keys() & set(_OF_DETECTIONS)):
        raise HarnessError("false accepts and rejects need threshold=, the value at which a class is detected")
    needs_classes = any(name[4:] not in _PER_OUTPUT and name not in _OF_DETECTIONS for name in limits)
    if not classifies and (needs_classes or (labels is not None and detector is None)):
        raise HarnessError(f"classes need a last output of 2 to {_MOST_CLASSES:,} values, but it has {classes:,}")
    if inputs is None or is_strategy(inputs):
        raise HarnessError("statistics need a fixed data set; pass an array or a file, or use assert_agrees to search")
    reference, inputs = as_reference(model, reference, inputs, raw=raw, stream=stream)
    data = given_batch(model, inputs)
    first: Any = data[0]
    classes = max(classes, 2)  # one number tells two classes apart
    if labels is None and (classifies or detector) and isinstance(first, Dataset):
        labels = first.labels_for(classes)
    if labels is None and (needy := [name for name in limits if name in _OF_LABELS] + ["threshold"] * bool(detector)):
        raise HarnessError(
            f"{needy[0]} needs labels=, the right class of each input; "
            f"or a folder for each of the {classes:,} classes, or sensors.Dataset(..., classes=)"
        )
    if labels is not None:
        labels = convert(labels, np.dtype(np.int64), "labels")
        if labels.shape != (len(data[0]),) or not np.all((labels >= 0) & (labels < classes)):
            raise HarnessError(f"labels must be {len(data[0]):,} class numbers from 0 to {classes - 1}, one per input")

    tally = _Tally(model, reference, margin, classifies, detector)
    tally.raw = raw
    tally.tolerances = {**limits, "margin": margin, "threshold": threshold, "background": np.ravel(background).tolist()}
    tally.labels = labels

    def hold_to_limits() -> None:
        statistics = tally.statistics(len(data[0]), labels)
        if broken := _broken_limits(statistics, limits):
            row = tally.worst_row()
            worst = f"row {row:,}" + (f" ({first.source(row)})" if isinstance(first, Dataset) else "")
            error = CheckFailed(
                f"{model.name}: {'; '.join(broken)}\n  over {statistics}\n  {worst} is the worst, in {model.target}"
            )
            error.input = tuple(array[row] for array in data) if len(data) > 1 else data[0][row]
            raise error

    run_check(model, tally, hold_to_limits, inputs=data if len(data) > 1 else data[0], stream=stream, executor=executor)
    return tally.statistics(len(data[0]), labels)


def _broken_limits(statistics: Statistics, limits: dict[str, float]) -> list[str]:
    figures: list[tuple[str, str, Any]] = [
        (name, f" of {layer}" * (len(statistics.layers) > 1), value)
        for layer, values in statistics.layers.items()
        for name, value in values.items()
    ]
    if statistics.confusion is not None:
        shares = statistics.confusion / np.maximum(statistics.confusion.sum(1, keepdims=True), 1)
        np.fill_diagonal(shares, 0)
        source, taken_for = np.unravel_index(shares.argmax(), shares.shape)
        figures += [
            ("top1_agreement", "", statistics.top1_agreement),
            ("accuracy_loss", "", statistics.accuracy_loss),
            ("confusion", f" of class {source} with {taken_for}", shares.max()),
            ("classes_reached", "", len(statistics.classes_reached)),
        ]
    figures += [
        ("recall", f" of class {n}", statistics.recall[n])
        for n in sorted(statistics.recall, key=statistics.recall.__getitem__)
    ]
    figures += [("false_accepts", "", statistics.false_accepts), ("false_rejects", "", statistics.false_rejects)]
    broken: dict[str, str] = {}  # of each limit, only the first layer
    for name, where, value in figures:
        for bound, sign in ((f"max_{name}", 1), (f"min_{name}", -1)):
            if bound in limits and not sign * value <= sign * limits[bound]:
                seen = "unknown, as no input could show it" if math.isnan(value) else f"{value:.6g}"
                broken.setdefault(bound, f"{name}{where} is {seen}, against {bound}={limits[bound]}")
    return list(broken.values())


class _Detector:
    """Counts the firmware's and the reference's errors at a threshold, batch by batch."""

    def __init__(self, threshold: float, background: int | Sequence[int], size: int) -> None:
        """`size` is that of the last output."""
        ignored = np.ravel(convert(background, np.dtype(np.int64), "background"))
        classes = np.arange(size) if size > 1 else np.array([1])
        if not is_finite(threshold):
            raise HarnessError(f"threshold must be a finite number, got {threshold!r}")
        if not {*ignored.tolist()} < {*range(max(size, 2))} or np.isin(classes, ignored).all():
            raise HarnessError(f"background must be some of the class numbers below {size}, got {background!r}")
        self._threshold = threshold
        self._columns = ~np.isin(classes, ignored)
        self._classes = classes[self._columns]
        self._errors = np.zeros((2, 2), np.int64)  # for each side, false accepts and false rejects
        self._chances = np.zeros(2, np.int64)  # the inputs that could have been either

    def add(self, ours: Array, theirs: Array, labels: Array) -> None:
        is_own = labels[:, None] == self._classes
        self._chances += [(~is_own).any(1).sum(), is_own.any(1).sum()]
        for errors, values in zip(self._errors, (ours, theirs), strict=True):
            detected = values[:, self._columns] >= self._threshold
            errors += [(detected & ~is_own).any(1).sum(), (~detected & is_own).any(1).sum()]

    def fill(self, statistics: Statistics) -> None:
        with np.errstate(invalid="ignore"):
            ours, theirs = (self._errors / self._chances).tolist()
        statistics.false_accepts, statistics.false_rejects = ours
        statistics.reference_false_accepts, statistics.reference_false_rejects = theirs


class _Tally(Rule):
    """A rule that adds up, and fails a row only for NaN or infinity."""

    name = "statistics"
    call = "harness.assert_agrees(model, reference"

    def __init__(
        self, model: Model, reference: Callable[..., Any], margin: float, classifies: bool, detector: _Detector | None
    ) -> None:
        self._detector = detector
        self._counted = 0  # rows
        self._model = model
        self.reference = self._reference = reference
        self._margin = margin
        self._classifies = classifies
        self._sums = np.zeros((len(model.outputs), 4))  # of error^2, firmware^2, reference^2, firmware * reference
        # For each batch: the squared errors, the firmware's classes, the reference's, and whether they differ.
        self._rows: list[list[Array]] = []

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        rows = len(batch[0])
        theirs = [
            array.reshape(rows, -1).astype(np.float64)
            for array in expected_outputs(self._model, self._reference, batch)
        ]
        ours = [
            (raw.astype(np.float64) if self.raw else spec.real(raw)).reshape(rows, -1)
            for spec, raw in zip(self._model.outputs, results.outputs, strict=True)
        ]
        finite = np.all([np.isfinite(array).all(1) for array in ours + theirs], axis=0)
        chosen, right = _top(ours[-1]), _top(theirs[-1])
        changed = changed_decisions(_top, chosen, right, theirs[-1:], self._margin * self._classifies)
        if counts and finite.all():
            for sums, a, b in zip(self._sums, ours, theirs, strict=True):
                sums += np.array([np.vdot(a - b, a - b), np.vdot(a, a), np.vdot(b, b), np.vdot(a, b)])
            if self._detector and self.labels is not None:
                self._detector.add(ours[-1], theirs[-1], self.labels[self._counted : self._counted + rows])
            self._counted += rows
            self._rows.append([((ours[-1] - theirs[-1]) ** 2).sum(1), chosen, right, changed])

        def explain(row: int) -> tuple[str, MessageLines]:
            return f"{self._model.name} or its reference gives NaN or infinity, which agrees with nothing", []

        with np.errstate(all="ignore"):
            differences = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
            errors = np.where(finite, differences[-1].max(1), np.inf)
        verdict = Ruling(
            results, ~finite, explain, list, errors=errors, compared=(ours[-1], theirs[-1]), differences=differences
        )
        if self._classifies:
            verdict.decisions = chosen
            verdict.right = right
            verdict.changed = changed
        return verdict

    def statistics(self, rows: int, labels: Array | None) -> Statistics:
        layers = {}
        for name, spec, (noise, ours, theirs, product) in zip(
            self._model.output_names, self._model.outputs, self._sums.tolist(), strict=True
        ):
            lengths = math.sqrt(ours) * math.sqrt(theirs)
            layers[name] = {
                "rmse": math.sqrt(noise / rows / spec.size),
                "cosine": 1.0 if not noise else product / lengths if lengths else 0.0,
                "snr_db": math.inf if not noise else 10 * math.log10(theirs / noise) if theirs / noise else -math.inf,
            }
        last = layers[self._model.output_names[-1]]
        found = Statistics(rows, self._model.target.cycle_source, last["rmse"], last["cosine"], last["snr_db"], layers)
        if self._classifies:
            _, chosen, right, changed = map(np.concatenate, zip(*self._rows, strict=True))
            classes = self._model.outputs[-1].size
            found.top1_agreement = int((~changed).sum()) / rows
            found.confusion = np.bincount(right * classes + chosen, minlength=classes**2).reshape(classes, classes)
            found.classes_reached = np.unique(right).tolist()
            if labels is not None:
                hits, reference_hits = int((chosen == labels).sum()), int((right == labels).sum())
                found.accuracy, found.reference_accuracy = hits / rows, reference_hits / rows
                found.accuracy_loss = (reference_hits - hits) / rows
                found.recall = _recall(chosen, labels)
                found.reference_recall = _recall(right, labels)
        if self._detector:
            self._detector.fill(found)
        return found

    def worst_row(self) -> int:
        """The largest error among the changed classes, or else among all rows."""
        errors, _, _, changed = map(np.concatenate, zip(*self._rows, strict=True))
        return int(np.lexsort([errors, changed & self._classifies])[-1])


def _recall(chosen: Array, labels: Array) -> dict[int, float]:
    counts = np.bincount(labels)
    hits = np.bincount(labels, chosen == labels)
    return {int(label): float(hits[label] / counts[label]) for label in np.flatnonzero(counts)}


def _top(values: Array) -> Array:
    return np.asarray(values.argmax(1))
