"""Add up how a model's outputs compare with its reference's over a data set, batch by batch.

In names here, *ours* are the firmware's values or classes and *theirs* the reference's. A row's *class* is the index of
the largest value in its last output, and its *label* is the class that it ought to have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array, convert, is_finite
from harness.errors import HarnessError
from harness.target.model import Model

_MOST_CLASSES_SHOWN = 16


@dataclass(repr=False)
class Statistics:
    """Figures of the last output over the whole data set. Those about classes are None if it is one number.

    Agreement, accuracy, recall and the false accepts and rejects are shares from 0 to 1.
    """

    inputs_tried: int
    cycle_source: str
    rmse: float
    cosine: float
    snr_db: float
    layers: dict[str, dict[str, float]]  # those three for every output, by its name
    top1_agreement: float | None = None
    accuracy: float | None = None  # of the firmware; these three need labels
    reference_accuracy: float | None = None
    accuracy_loss: float | None = None
    confusion: Array | None = None  # counts of inputs; rows are the reference's classes, columns the firmware's
    classes_reached: list[int] = field(default_factory=list)  # by the reference
    recall: dict[int, float] = field(default_factory=dict)  # of the firmware, for each class among the labels
    reference_recall: dict[int, float] = field(default_factory=dict)
    false_accepts: float | None = None  # these four need labels and a threshold; NaN if no input could be one
    false_rejects: float | None = None
    reference_false_accepts: float | None = None
    reference_false_rejects: float | None = None

    def classes_by_recall(self) -> list[int]:
        """Return the classes among the labels, from the one that the firmware recalls least."""
        return sorted(self.recall, key=self.recall.__getitem__)

    def __repr__(self) -> str:
        lines = [f"{self.inputs_tried:,} inputs, with cycles {self.cycle_source}"]
        lines += [
            f"{name}: rmse {figures['rmse']:.4g}, cosine {figures['cosine']:.6f}, snr {figures['snr_db']:.1f} dB"
            for name, figures in self.layers.items()
        ]
        if self.confusion is not None:
            reached = f"{len(self.classes_reached)} of {len(self.confusion)} classes reached: {self.classes_reached}"
            lines.append(f"top-1 agreement {self.top1_agreement:.2%}; {reached}")
        if self.accuracy is not None:
            lines.append(f"accuracy {self.accuracy:.2%}, the reference's {self.reference_accuracy:.2%}")
        if self.recall:
            shown = sorted(self.classes_by_recall()[:_MOST_CLASSES_SHOWN])
            recalls = ", ".join(f"{n}: {self.recall[n]:.1%} ({self.reference_recall[n]:.1%})" for n in shown)
            title = "recall" if len(shown) == len(self.recall) else "lowest recalls"
            lines.append(f"{title} by class (and the reference's): {recalls}")
        if self.false_accepts is not None:
            lines.append(
                f"false accepts {self.false_accepts:.2%}, the reference's {self.reference_false_accepts:.2%}; "
                f"false rejects {self.false_rejects:.2%}, the reference's {self.reference_false_rejects:.2%}"
            )
        if self.confusion is not None and len(self.confusion) <= _MOST_CLASSES_SHOWN:
            lines += ["confusion (rows: reference, columns: firmware):", *str(self.confusion).splitlines()]
        return "\n  ".join(lines)


class Classes(NamedTuple):
    """The class of each row on both sides."""

    ours: Array
    theirs: Array
    changed: Array  # whether the two differ by more than the margin


class Detector:
    """Counts the false accepts and rejects of the firmware and of the reference, where classes have a threshold."""

    def __init__(self, threshold: float, background: int | Sequence[int], size: int) -> None:
        """`size` is that of the last output. One of a single number detects the label 1."""
        ignored = np.ravel(convert(background, np.dtype(np.int64), "background"))
        classes = np.arange(size) if size > 1 else np.array([1])
        if not is_finite(threshold):
            raise HarnessError(f"threshold must be a finite number, got {threshold!r}")
        if not {*ignored.tolist()} < {*range(max(size, 2))} or np.isin(classes, ignored).all():
            raise HarnessError(f"background must be some of the class numbers below {size}, got {background!r}")
        self._threshold = threshold
        self._columns = ~np.isin(classes, ignored)  # of the output, those that can be detected
        self._classes = classes[self._columns]
        self._errors = np.zeros((2, 2), np.int64)  # for each side, false accepts and false rejects
        self._chances = np.zeros(2, np.int64)  # the inputs that could have been either

    def add(self, ours: Array, theirs: Array, labels: Array) -> None:
        is_own = labels[:, None] == self._classes
        self._chances += [(~is_own).any(1).sum(), is_own.any(1).sum()]
        for errors, values in zip(self._errors, (ours, theirs), strict=True):
            detected = values[:, self._columns] >= self._threshold
            errors += [(detected & ~is_own).any(1).sum(), (~detected & is_own).any(1).sum()]

    def fill_in(self, statistics: Statistics) -> None:
        with np.errstate(invalid="ignore"):
            ours, theirs = (self._errors / self._chances).tolist()
        statistics.false_accepts, statistics.false_rejects = ours
        statistics.reference_false_accepts, statistics.reference_false_rejects = theirs


class RunningFigures:
    """The sums over a data set from which its `Statistics` follow. Rows must be added in the data set's order."""

    def __init__(self, model: Model, labels: Array | None, detector: Detector | None) -> None:
        self._model = model
        self._labels = labels
        self._detector = detector
        self._rows = 0
        self._sums = np.zeros((len(model.outputs), 4))  # for each output: error^2, ours^2, theirs^2, ours * theirs
        self._squared_errors: list[Array] = []  # for each batch, of each row's last output
        self._classes: list[Classes] = []  # for each batch; empty if the last output has no classes

    def add(self, ours: list[Array], theirs: list[Array], classes: Classes | None) -> None:
        """Add a batch. Each side has an array for each output, with one flat row for each prediction."""
        for sums, our, their in zip(self._sums, ours, theirs, strict=True):
            error = our - their
            sums += np.array([np.vdot(error, error), np.vdot(our, our), np.vdot(their, their), np.vdot(our, their)])
        rows = len(ours[0])
        if self._detector and self._labels is not None:
            self._detector.add(ours[-1], theirs[-1], self._labels[self._rows : self._rows + rows])
        self._rows += rows
        self._squared_errors.append(((ours[-1] - theirs[-1]) ** 2).sum(1))
        if classes:
            self._classes.append(classes)

    def statistics(self) -> Statistics:
        model = self._model
        layers = {
            name: _closeness(self._rows * spec.size, *sums)
            for name, spec, sums in zip(model.output_names, model.outputs, self._sums.tolist(), strict=True)
        }
        last = layers[model.output_names[-1]]
        found = Statistics(self._rows, model.target.cycle_source, last["rmse"], last["cosine"], last["snr_db"], layers)
        if self._classes:
            self._fill_in_classes(found)
        if self._detector:
            self._detector.fill_in(found)
        return found

    def worst_row(self) -> int:
        """Return the row with the largest error among those whose class has changed, or else among all."""
        keys = [np.concatenate(self._squared_errors)]
        if self._classes:
            keys.append(np.concatenate([classes.changed for classes in self._classes]))
        return int(np.lexsort(keys)[-1])

    def _fill_in_classes(self, found: Statistics) -> None:
        ours, theirs, changed = map(np.concatenate, zip(*self._classes, strict=True))
        count = self._model.outputs[-1].size
        found.top1_agreement = int((~changed).sum()) / self._rows
        found.confusion = np.bincount(theirs * count + ours, minlength=count**2).reshape(count, count)
        found.classes_reached = np.unique(theirs).tolist()
        if self._labels is None:
            return
        our_hits = int((ours == self._labels).sum())
        their_hits = int((theirs == self._labels).sum())
        found.accuracy = our_hits / self._rows
        found.reference_accuracy = their_hits / self._rows
        found.accuracy_loss = (their_hits - our_hits) / self._rows
        found.recall = _recall(ours, self._labels)
        found.reference_recall = _recall(theirs, self._labels)


def _closeness(values: int, noise: float, our_power: float, their_power: float, product: float) -> dict[str, float]:
    """Return the figures of one output from its sums over so many values."""
    if not noise:
        return {"rmse": 0.0, "cosine": 1.0, "snr_db": math.inf}
    lengths = math.sqrt(our_power) * math.sqrt(their_power)
    ratio = their_power / noise
    return {
        "rmse": math.sqrt(noise / values),
        "cosine": product / lengths if lengths else 0.0,
        "snr_db": 10 * math.log10(ratio) if ratio else -math.inf,
    }


def _recall(classes: Array, labels: Array) -> dict[int, float]:
    counts = np.bincount(labels)
    hits = np.bincount(labels, classes == labels)
    return {int(label): float(hits[label] / counts[label]) for label in np.flatnonzero(counts)}
