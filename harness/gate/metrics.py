"""Every figure that the gate records and compares.

To add one, add a `Metric` to `METRICS`. Its limit, its place in the baseline and its comparison follow from that.
A metric may have *parts*, such as the outputs or the layers of a model, each of which is compared on its own.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.calling.values import Array
from harness.firmware.image import Image
from harness.target.listening import Scores
from harness.target.model import Model
from harness.target.results import Results

WHOLE = ""  # the only part of most metrics
ANY_OUTPUT = "any output"  # a row's largest error over all its outputs, which is the only error that format 1 recorded


class Observation(NamedTuple):
    """A batch of predictions or calls, with all that a metric may look at."""

    results: Results  # of plain calls, it has only the counts, the stack and the heap
    image: Image | None  # None for a device whose image we do not have
    model: Model | None = None  # None for plain calls
    output_names: Sequence[str] = ()
    scores: Scores = Scores()
    labels: Array | None = None  # the right class of each row


class Aggregate(enum.Enum):
    """How a metric's values for many rows become one figure."""

    WORST = enum.auto()  # the greatest
    MEAN = enum.auto()
    RMS = enum.auto()
    COUNT = enum.auto()  # the sum; a limit in per cent is then a share of the rows, since the count is often 0
    SIZE = enum.auto()  # one number that no input changes


class Depends(enum.Enum):
    """What a metric's values follow from. That says when two figures can be compared, and how exactly."""

    REFERENCE = enum.auto()  # the outputs, and a reference whose last digits vary with the machine
    DECISIONS = enum.auto()
    TIMING = enum.auto()  # the cycle model, or a board's jitter
    MEMORY = enum.auto()


class Limit(NamedTuple):
    """A name that `--mcu-limit` takes, with the growth that it allows by default. Several metrics may share one."""

    name: str
    default: str
    is_whole: bool = True  # an amount must be a whole number, so that 0.05 is not mistaken for 5%


@dataclass(frozen=True)
class Metric:
    """One figure of the gate, with the way to measure and to compare it."""

    name: str  # baselines hold it, so it must not change
    limit: Limit
    aggregate: Aggregate
    depends: Depends
    # This returns an array with a row per prediction, or one number for the batch, or a dict of those by part.
    # It returns None where the metric does not apply.
    values: Callable[[Observation], Any]
    higher_is_better: bool = False

    def parts(self, seen: Observation) -> Mapping[str, Any]:
        """Return the metric's values for a batch, by part. There are no parts where it does not apply."""
        values = self.values(seen)
        if values is None:
            return {}
        return values if isinstance(values, dict) else {WHOLE: values}

    def name_in(self, unit: str | None) -> str:
        """Return the metric's name as it is shown for a target that counts `unit`, which may be instructions."""
        return self.name.replace("cycles", unit or "cycles")

    def loss(self, before: float, after: float) -> float:
        """Return how much worse `after` is than `before`. An improvement is negative."""
        return before - after if self.higher_is_better else after - before


def _errors(seen: Observation) -> dict[str, Array] | None:
    scores = seen.scores
    if scores.errors is None or scores.differences is None:
        return None
    names = seen.output_names if len(scores.differences) > 1 else [WHOLE]
    return {**dict(zip(names, scores.differences, strict=True)), ANY_OUTPUT: scores.errors}


def _changed_decisions(seen: Observation) -> Array | None:
    return seen.scores.changed


def _right_labels(seen: Observation) -> Any:
    return None if seen.labels is None else seen.scores.decisions == seen.labels


def _counts(seen: Observation) -> Array | None:
    """Return each row's cycles, or else its instructions, or None on a target that has no counter."""
    return seen.results.instructions if seen.results.cycles is None else seen.results.cycles


def _layer_counts(seen: Observation) -> dict[str, Array]:
    taps = seen.model.layers if seen.model else []
    return {str(tap): layer.counts for tap, layer in zip(taps, seen.results.layers, strict=False)}


def _size(name: str, values: Callable[[Observation], Any]) -> Metric:
    return Metric(name, Limit(name.lower(), "1%"), Aggregate.SIZE, Depends.MEMORY, values)


def _most_bytes(name: str, limit: str, values: Callable[[Observation], Any]) -> Metric:
    return Metric(name, Limit(limit, "1%"), Aggregate.WORST, Depends.MEMORY, values)


_ERROR = Limit("error", "0", is_whole=False)
_CYCLES = Limit("cycles", "1%")
_DECISIONS = Limit("decisions", "0")
_ACCURACY = Limit("accuracy", "0")

# These metrics have names because other modules refer to them. A new one needs none.
WORST_ERROR = Metric("worst error", _ERROR, Aggregate.WORST, Depends.REFERENCE, _errors)
MEAN_ERROR = Metric("mean error", _ERROR, Aggregate.MEAN, Depends.REFERENCE, _errors)
CHANGED_DECISIONS = Metric("changed decisions", _DECISIONS, Aggregate.COUNT, Depends.DECISIONS, _changed_decisions)
WORST_CYCLES = Metric("worst cycles", _CYCLES, Aggregate.WORST, Depends.TIMING, _counts)
MEAN_CYCLES = Metric("mean cycles", _CYCLES, Aggregate.MEAN, Depends.TIMING, _counts)
LAYER_CYCLES = Metric("most cycles", _CYCLES, Aggregate.WORST, Depends.TIMING, _layer_counts)
ARENA = _size("arena", lambda seen: seen.model.arena_bytes if seen.model else None)
STACK = _most_bytes("worst stack", "stack", lambda seen: seen.results.stack_depths)
FLASH = _size("flash", lambda seen: seen.image.flash_bytes if seen.image else None)
RAM = _size("RAM", lambda seen: seen.image.ram_bytes if seen.image else None)

METRICS = {
    metric.name: metric
    for metric in (
        WORST_ERROR,
        MEAN_ERROR,
        Metric("rms error", _ERROR, Aggregate.RMS, Depends.REFERENCE, _errors),
        CHANGED_DECISIONS,
        Metric("accuracy in rows", _ACCURACY, Aggregate.COUNT, Depends.DECISIONS, _right_labels, higher_is_better=True),
        WORST_CYCLES,
        MEAN_CYCLES,
        LAYER_CYCLES,
        ARENA,
        STACK,
        _most_bytes("heap", "heap", lambda seen: seen.results.heap_bytes),
        FLASH,
        RAM,
    )
}
