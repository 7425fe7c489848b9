"""The check that a whole network stays close to its float original over a data set.

No single input need be within a step of the reference. The limits are on figures over all of them, from `figures`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.values import Array, convert, is_finite
from harness.checks.arguments import comparable
from harness.checks.explore import is_strategy
from harness.checks.figures import Classes, Detector, RunningFigures, Statistics
from harness.checks.given import given_batch
from harness.checks.reference import changed_decisions, expected_outputs
from harness.checks.rule import Rule, Ruling
from harness.checks.run import run_check
from harness.errors import CheckFailed, HarnessError
from harness.networks.references import as_reference
from harness.sensors.datasets import Dataset
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results

_MOST_CLASSES = 4096  # a larger output is taken for a signal or a picture


@dataclass(frozen=True)
class _Limit:
    """What one of the limits takes, and what it needs."""

    is_share: bool = False
    needs_classes: bool = False
    needs_labels: bool = False
    needs_threshold: bool = False


_LIMITS = {
    "max_rmse": _Limit(),
    "min_cosine": _Limit(),
    "min_snr_db": _Limit(),
    "min_top1_agreement": _Limit(is_share=True, needs_classes=True),
    "max_accuracy_loss": _Limit(is_share=True, needs_classes=True, needs_labels=True),
    "max_confusion": _Limit(is_share=True, needs_classes=True),
    "min_classes_reached": _Limit(needs_classes=True),
    "min_recall": _Limit(is_share=True, needs_classes=True, needs_labels=True),
    "max_false_accepts": _Limit(is_share=True, needs_labels=True, needs_threshold=True),
    "max_false_rejects": _Limit(is_share=True, needs_labels=True, needs_threshold=True),
}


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
    reset_every: int | None = None,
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
    _validate(limits, margin)
    size = model.outputs[-1].size
    has_classes = 1 < size <= _MOST_CLASSES
    detector = None if threshold is None else Detector(threshold, background, size)
    if detector is None and (np.size(background) or any(_LIMITS[name].needs_threshold for name in limits)):
        raise HarnessError("false accepts and rejects need threshold=, the value at which a class is detected")
    needs_classes = any(_LIMITS[name].needs_classes for name in limits) or (labels is not None and detector is None)
    if needs_classes and not has_classes:
        raise HarnessError(f"classes need a last output of 2 to {_MOST_CLASSES:,} values, but it has {size:,}")
    if inputs is None or is_strategy(inputs):
        raise HarnessError("statistics need a fixed data set; pass an array or a file, or use assert_agrees to search")
    reference, inputs = as_reference(model, reference, inputs, raw=raw, stream=stream)
    data = given_batch(model, inputs)
    if has_classes or detector:
        needed_by = [name for name in limits if _LIMITS[name].needs_labels]
        if detector:
            needed_by.append("threshold")
        labels = _labels(labels, data[0], max(size, 2), needed_by)  # one number tells two classes apart

    figures = RunningFigures(model, labels, detector)
    rule = _AddsUp(model, reference, raw, margin if has_classes else None, figures)
    rule.tolerances = {**limits, "margin": margin, "threshold": threshold, "background": np.ravel(background).tolist()}
    rule.labels = labels
    run_check(
        model,
        rule,
        lambda: _hold_to_limits(model, data, figures, limits),
        inputs=data if len(data) > 1 else data[0],
        stream=stream,
        reset_every=reset_every,
        executor=executor,
    )
    return figures.statistics()


def _validate(limits: dict[str, float], margin: float) -> None:
    if not limits or not limits.keys() <= _LIMITS.keys():
        raise HarnessError(f"pass one or more of the limits {', '.join(_LIMITS)}; got {', '.join(limits) or 'none'}")
    for name, value in limits.items():
        if _LIMITS[name].is_share and not (is_finite(value) and abs(value) <= 1):  # a loss may be negative
            raise HarnessError(f"{name} must be a share from 0 to 1, got {value!r}")
        if not is_finite(value):
            raise HarnessError(f"{name} must be a finite number, got {value!r}")
    if not (is_finite(margin) and margin >= 0):
        raise HarnessError(f"margin must be a finite number of at least 0, got {margin!r}")


def _labels(stated: Any, rows: Array | Dataset, classes: int, needed_by: list[str]) -> Array | None:
    """Return the label of each row: as stated, or else from a data set's folders. `needed_by` names what needs them."""
    if stated is None and isinstance(rows, Dataset):
        stated = rows.labels_for(classes)
    if stated is None:
        if needed_by:
            raise HarnessError(
                f"{needed_by[0]} needs labels=, the right class of each input; "
                f"or a folder for each of the {classes:,} classes, or sensors.Dataset(..., classes=)"
            )
        return None
    labels = convert(stated, np.dtype(np.int64), "labels")
    if labels.shape != (len(rows),) or not np.all((labels >= 0) & (labels < classes)):
        raise HarnessError(f"labels must be {len(rows):,} class numbers from 0 to {classes - 1}, one per input")
    return labels


def _hold_to_limits(model: Model, data: tuple[Any, ...], figures: RunningFigures, limits: dict[str, float]) -> None:
    statistics = figures.statistics()
    broken: dict[str, str] = {}  # for each limit, only the first figure that breaks it
    for name, of_what, value in _limited_figures(statistics):
        for limit, sign in ((f"max_{name}", 1), (f"min_{name}", -1)):
            if limit in limits and not sign * value <= sign * limits[limit]:  # so that NaN breaks it too
                seen = "unknown, as no input could show it" if math.isnan(value) else f"{value:.6g}"
                broken.setdefault(limit, f"{name}{of_what} is {seen}, against {limit}={limits[limit]}")
    if not broken:
        return
    row = figures.worst_row()
    file = f" ({data[0].source(row)})" if isinstance(data[0], Dataset) else ""
    error = CheckFailed(
        f"{model.name}: {'; '.join(broken.values())}\n"
        f"  over {statistics}\n"
        f"  row {row:,}{file} is the worst, in {model.target}"
    )
    error.input = tuple(part[row] for part in data) if len(data) > 1 else data[0][row]
    raise error


def _limited_figures(statistics: Statistics) -> Iterator[tuple[str, str, Any]]:
    """Yield each figure that a limit may be set on: its name, words that say what it is of, and its value."""
    for output, figures in statistics.layers.items():
        for name, value in figures.items():
            yield name, f" of {output}" if len(statistics.layers) > 1 else "", value
    if statistics.confusion is not None:
        shares = statistics.confusion / np.maximum(statistics.confusion.sum(1, keepdims=True), 1)
        np.fill_diagonal(shares, 0)
        source, taken_for = np.unravel_index(shares.argmax(), shares.shape)
        yield "top1_agreement", "", statistics.top1_agreement
        yield "accuracy_loss", "", statistics.accuracy_loss
        yield "confusion", f" of class {source} with {taken_for}", shares.max()
        yield "classes_reached", "", len(statistics.classes_reached)
    for number in statistics.classes_by_recall():
        yield "recall", f" of class {number}", statistics.recall[number]
    yield "false_accepts", "", statistics.false_accepts
    yield "false_rejects", "", statistics.false_rejects


class _AddsUp(Rule):
    """Adds each batch to the figures, and fails a row only for NaN or infinity."""

    name = "statistics"
    call = "harness.assert_agrees(model, reference"  # which fails on such a row too, and needs no data set
    reference: Callable[..., Any]

    def __init__(
        self, model: Model, reference: Callable[..., Any], raw: bool, margin: float | None, figures: RunningFigures
    ) -> None:
        """`margin` is None if the last output has no classes."""
        self.reference = reference
        self.raw = raw
        self._model = model
        self._margin = margin
        self._figures = figures

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        rows = len(batch[0])
        theirs = [
            output.reshape(rows, -1).astype(np.float64)
            for output in expected_outputs(self._model, self.reference, batch)
        ]
        ours = [
            (output.astype(np.float64) if self.raw else spec.real(output)).reshape(rows, -1)
            for spec, output in zip(self._model.outputs, results.outputs, strict=True)
        ]
        finite = np.all([np.isfinite(output).all(1) for output in ours + theirs], axis=0)
        headline = f"{self._model.name} or its reference gives NaN or infinity, which agrees with nothing"
        ruling = Ruling(results, failed=~finite, explain=lambda row: (headline, []), compared=(ours[-1], theirs[-1]))
        with np.errstate(all="ignore"):
            ruling.differences = [abs(our - their) for our, their in zip(ours, theirs, strict=True)]
            ruling.errors = np.where(finite, ruling.differences[-1].max(1), np.inf)
        classes = None
        if self._margin is not None:
            ruling.decisions = _top_class(ours[-1])
            ruling.right = _top_class(theirs[-1])
            ruling.changed = changed_decisions(_top_class, ruling.decisions, ruling.right, theirs[-1:], self._margin)
            classes = Classes(ruling.decisions, ruling.right, ruling.changed)
        if counts and finite.all():
            self._figures.add(ours, theirs, classes)
        return ruling


def _top_class(values: Array) -> Array:
    return np.asarray(values.argmax(1))
