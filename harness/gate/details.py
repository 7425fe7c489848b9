"""What the report draws of one check, beyond what a baseline holds."""

import numpy as np
from msgspec import Struct

from harness.checks.trial import Rule
from harness.errors import CheckFailed
from harness.gate.record import Entry
from harness.gate.sampling import Sample
from harness.target import Model

_MOST_DRAWN = 1 << 18  # values of one failing input


class Failure(Struct):
    message: str
    inputs: list[tuple[str, list[int], list[float]]]  # name, shape and values
    stream: bool
    caught: bool = True  # by the test, which therefore expected it


class Details(Struct):
    entry: Entry
    title: tuple[str, str, str]  # model, image and target
    points: list[list[float]]  # the reference's value and the firmware's
    errors: dict[int, int]  # by eighths of an octave
    confusion: list[tuple[str, str, int]]  # the reference's class and the firmware's
    budget_cycles: float | None
    failure: Failure | None = None


def describe(
    entry: Entry, model: Model, rule: Rule | None, sample: Sample, error: CheckFailed | None, stream: bool
) -> Details:
    pairs = np.vstack([sample.points[:, 1:], np.reshape(sample.outliers, (-1, 2))])
    points = pairs[np.isfinite(pairs).all(1)].tolist()
    confusion = [(*pair, count) for pair, count in sample.confusion.items()]
    title = model.name, model.target.firmware, model.target.name
    details = Details(entry, title, points, dict(sample.errors), confusion, getattr(rule, "budget_cycles", None))
    if error is not None:
        values = error.input if len(model.inputs) > 1 else (error.input,)
        arrays = [np.nan_to_num(np.atleast_1d(np.asarray(value, np.float64)), posinf=0, neginf=0) for value in values]
        cut = [array[-max(_MOST_DRAWN // array[0].size, 1) :] for array in arrays]
        inputs = [(name, list(a.shape), a.ravel().tolist()) for name, a in zip(model.input_names, cut, strict=True)]
        details.failure = Failure(str(error), inputs, stream)
    return details
