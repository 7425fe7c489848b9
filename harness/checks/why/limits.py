"""Find where a value saturates. That makes no jump: the error starts at the limit and then grows."""

import numpy as np

from harness.calling.values import Array
from harness.checks.why import formulas as f
from harness.checks.why.alignment import Alignment
from harness.checks.why.cursor import Cursor
from harness.checks.why.findings import Cause, Clue
from harness.checks.why.formulas import Formula, Operation, OperationKind
from harness.checks.why.places import place_of
from harness.checks.why.runs import TracedRun

_MOST_BRANCHES = 200
_MOST_LINES = 3  # with clues on more lines than this, only one at the end of a type's range is named
_LEAST_TYPE_END = 100  # the smallest type ends at 127


def find(alignment: Alignment, is_stalled: bool) -> Clue | None:
    """Return what holds a value back in the first run and not in the second.

    `is_stalled` says that the output stands still while the error grows. Otherwise a limit near 0 may be a ReLU.
    """
    clues = _clipping_instructions(*alignment.runs) + _limiting_branches(alignment)
    clues = [clue for clue in clues if abs(clue.limit or 0) > 1 or is_stalled]
    if len({place_of(alignment.runs[0], clue.moment).line for clue in clues}) > _MOST_LINES:
        clues = [clue for clue in clues if _is_end_of_a_type(clue)][:1]
    # An instruction is better evidence than a branch, and the end of a type than any other limit.
    return max(clues, key=lambda c: (c.cause is not Cause.LIMIT, _is_end_of_a_type(c), c.moment), default=None)


def _clipping_instructions(failing: TracedRun, passing: TracedRun) -> list[Clue]:
    """Return a clue for each instruction that clips more often in the failing run."""
    clues = []
    for number, site in enumerate(failing.sites.all):
        for clip in _clips_in(site.first_result):
            moments, values = _clipped(failing, number, clip)
            _, passing_values = _clipped(passing, number, clip)
            if len(values) > len(passing_values):
                index = int(np.argmin(np.isin(values, passing_values)))  # the first that the passing run lacks
                value = values[index].item()
                cause = Cause.SATURATION if clip.kind is OperationKind.SATURATION else Cause.CONVERSION
                limit = f.apply(clip, [value, *clip.arguments[1:]])
                clues.append(Clue(cause, int(moments[index]), value, value, limit=limit))
    return clues


def _clips_in(formula: Formula) -> list[Operation]:
    return [part for part in f.parts(formula) if isinstance(part, Operation) and part.kind in f.CLIPPING]


def _clipped(run: TracedRun, number: int, clip: Operation) -> tuple[Array, Array]:
    """Return the moments at which a site clips, and the values that it is given there."""
    moments = run.moments_of(number)
    value, low, high = clip.arguments
    if _clips_in(value):  # the inner clip takes one number at a time
        return moments[:0], moments[:0]
    with np.errstate(all="ignore"):
        values = run.evaluate(value, number, moments)
        if values.dtype.kind == "f":
            values = values.astype(np.float64)
        is_clipped = (values <= low - 1) | (values >= high + 1)  # type: ignore[operator]
    return moments[is_clipped], values[is_clipped]


def _limiting_branches(alignment: Alignment) -> list[Clue]:
    """Return a clue for each branch that goes another way because a value has grown past a constant."""
    clues = []
    for parting in alignment.partings[:_MOST_BRANCHES]:
        cursor = Cursor(alignment)
        operand = cursor.move_to_comparison(parting)
        if operand and operand.limit is not None:
            value, earlier = operand.values
            if abs(value) > abs(earlier) or abs(operand.limit) <= 1:
                clues.append(Clue(Cause.LIMIT, cursor.moment, value, earlier, limit=operand.limit))
    return clues


def _is_end_of_a_type(clue: Clue) -> bool:
    """Return whether a clue's limit is within one of a large power of two, as 127 and -32,768 are."""
    size = abs(int(clue.limit)) if clue.limit and np.isfinite(clue.limit) else 0
    return size > _LEAST_TYPE_END and any((size + step).bit_count() == 1 for step in (-1, 0, 1))
