"""Every figure that the gate records and compares. Adding one is one entry in `METRICS`."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.calling.values import Array
from harness.firmware.image import Image
from harness.target.listening import Scores
from harness.target.model import Model
from harness.target.results import Results

# A metric may have parts, such as the outputs of a model, which are compared each on its own.
WHOLE = ""  # the only part of most metrics
ANY_OUTPUT = "any output"  # a row's largest error over its outputs, which is all that format 1 recorded


class Rows(NamedTuple):
    """A batch of predictions or calls, with all that a metric may look at."""

    results: Results
    image: Image | None  # None for a device whose image we do not have
    model: Model | None = None  # None for plain calls
    output_names: Sequence[str] = ()
    scores: Scores = Scores()
    labels: Array | None = None


class Total(enum.Enum):
    """How a metric's values become one figure."""

    WORST = enum.auto()
    MEAN = enum.auto()
    RMS = enum.auto()
    COUNT = enum.auto()  # a limit in per cent is then a share of the rows, since the count is often 0
    SIZE = enum.auto()  # one number that no input changes


class Depends(enum.Enum):
    """What a metric's values follow from. That says when two figures can be compared, and how exactly."""

    REFERENCE = enum.auto()  # the outputs, and a reference whose last digits vary with the machine
    DECISIONS = enum.auto()
    TIMING = enum.auto()  # the cycle model, or a board's jitter
    MEMORY = enum.auto()


class Limit(NamedTuple):
    """A name that `--mcu-limit` takes, with the growth that it allows by default."""

    name: str
    default: str
    is_whole: bool = True  # an amount must be a whole number, so that 0.05 is not mistaken for 5%


@dataclass(frozen=True)
class Metric:
    """`values` gives an array with a row per prediction, or one number for the batch, or a dict of those by part.

    It gives None where the metric does not apply.
    """

    name: str  # baselines hold it
    limit: Limit
    total: Total
    depends: Depends
    values: Callable[[Rows], Any]
    higher_is_better: bool = False

    def parts(self, rows: Rows) -> Mapping[str, Any]:
        values = self.values(rows)
        return {} if values is None else values if isinstance(values, Mapping) else {WHOLE: values}

    def loss(self, before: float, after: float) -> float:
        """How much worse `after` is. It is negative for an improvement."""
        return before - after if self.higher_is_better else after - before


def _errors(rows: Rows) -> dict[str, Array] | None:
    errors, differences = rows.scores.errors, rows.scores.differences
    if errors is None or differences is None:
        return None
    names = rows.output_names if len(differences) > 1 else [WHOLE]
    return {**dict(zip(names, differences, strict=True)), ANY_OUTPUT: errors}


def _hits(rows: Rows) -> Any:
    return None if rows.labels is None else rows.scores.decisions == rows.labels


def _layer_cycles(rows: Rows) -> dict[str, Array]:
    taps = rows.model.layers if rows.model else []
    return {str(tap): layer.counts for tap, layer in zip(taps, rows.results.layers, strict=False)}


def _counts(rows: Rows) -> Any:
    """None on a target that has no counter."""
    return rows.results.instructions if rows.results.cycles is None else rows.results.cycles


_ERROR = Limit("error", "0", is_whole=False)
_CYCLES = Limit("cycles", "1%")

WORST_ERROR = Metric("worst error", _ERROR, Total.WORST, Depends.REFERENCE, _errors)
MEAN_ERROR = Metric("mean error", _ERROR, Total.MEAN, Depends.REFERENCE, _errors)
CHANGED_DECISIONS = Metric(
    "changed decisions", Limit("decisions", "0"), Total.COUNT, Depends.DECISIONS, lambda rows: rows.scores.changed
)
WORST_CYCLES = Metric("worst cycles", _CYCLES, Total.WORST, Depends.TIMING, _counts)
MEAN_CYCLES = Metric("mean cycles", _CYCLES, Total.MEAN, Depends.TIMING, _counts)
LAYER_CYCLES = Metric("most cycles", _CYCLES, Total.WORST, Depends.TIMING, _layer_cycles)
ARENA = Metric(
    "arena", Limit("arena", "1%"), Total.SIZE, Depends.MEMORY, lambda rows: rows.model and rows.model.arena_bytes
)
STACK = Metric("worst stack", Limit("stack", "1%"), Total.WORST, Depends.MEMORY, lambda rows: rows.results.stack_depths)
FLASH = Metric(
    "flash", Limit("flash", "1%"), Total.SIZE, Depends.MEMORY, lambda rows: rows.image and rows.image.flash_bytes
)
RAM = Metric("RAM", Limit("ram", "1%"), Total.SIZE, Depends.MEMORY, lambda rows: rows.image and rows.image.ram_bytes)

# Those above have names because format 1 or the report refers to them. Others need none.
METRICS = {
    metric.name: metric
    for metric in (
        WORST_ERROR,
        MEAN_ERROR,
        Metric("rms error", _ERROR, Total.RMS, Depends.REFERENCE, _errors),
        CHANGED_DECISIONS,
        Metric("accuracy in rows", Limit("accuracy", "0"), Total.COUNT, Depends.DECISIONS, _hits, True),
        WORST_CYCLES,
        MEAN_CYCLES,
        LAYER_CYCLES,
        ARENA,
        STACK,
        Metric("heap", Limit("heap", "1%"), Total.WORST, Depends.MEMORY, lambda rows: rows.results.heap_bytes),
        FLASH,
        RAM,
    )
}
