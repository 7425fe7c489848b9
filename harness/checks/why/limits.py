"""Find where a value saturates. That makes no jump: the error starts at the limit and then grows."""

import numpy as np

from harness.checks.why import formulas as f
from harness.checks.why.cursor import Cursor
from harness.checks.why.findings import Cause, Explanation
from harness.checks.why.formulas import Operation, OperationKind
from harness.checks.why.places import place_of
from harness.checks.why.runs import Alignment, TracedRun

_MOST_BRANCHES = 200
_MOST_LINES = 3  # with more suspects than this, none is named


def find(alignment: Alignment, is_stalled: bool) -> Explanation | None:
    """What holds a value back in the first run and not in the second. With `is_stalled`, the output stands still."""
    suspects = _clips(*alignment.runs) + _branches(alignment)
    suspects = [suspect for suspect in suspects if abs(suspect.limit or 0) > 1 or is_stalled]  # or it may be a ReLU
    if len({place_of(alignment.runs[0], suspect.moment).line for suspect in suspects}) > _MOST_LINES:
        suspects = [suspect for suspect in suspects if _is_end_of_a_type(suspect.limit or 0)][:1]
    return max(
        suspects, key=lambda s: (s.cause is not Cause.LIMIT, _is_end_of_a_type(s.limit or 0), s.moment), default=None
    )


def _clips(failing: TracedRun, passing: TracedRun) -> list[Explanation]:
    found = []
    for number, site in enumerate(failing.sites.all):
        formula = next(iter(site.results.values()), 0)
        for clip in f.parts(formula):
            if isinstance(clip, Operation) and clip.kind in f.CLIPPING:
                moments, values = _clipped(failing, number, clip)
                others = _clipped(passing, number, clip)[1]
                if len(values) > len(others):
                    index = int(np.argmin(np.isin(values, others)))
                    value = values[index].item()
                    cause = Cause.SATURATION if clip.kind is OperationKind.SATURATION else Cause.CONVERSION
                    limit = f.apply(clip, [value, *clip.arguments[1:]])
                    found.append(Explanation(cause, int(moments[index]), value, value, limit=limit))
    return found


def _clipped(run: TracedRun, number: int, clip: Operation) -> tuple[np.ndarray, np.ndarray]:
    """The moments at which a site clips, and the values that it is given there."""
    moments = np.flatnonzero(run.numbers == number)
    value, low, high = clip.arguments
    if any(isinstance(part, Operation) and part.kind in f.CLIPPING for part in f.parts(value)):
        return moments[:0], moments[:0]
    with np.errstate(all="ignore"):
        values = run.evaluate(value, number, moments)
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        is_clipped = (values <= low - 1) | (values >= high + 1)  # type: ignore[operator]
    return moments[is_clipped], values[is_clipped]


def _branches(alignment: Alignment) -> list[Explanation]:
    found = []
    for parting in alignment.partings[:_MOST_BRANCHES]:
        cursor = Cursor(alignment)
        if (compared := cursor.comparison(parting)) and compared.limit is not None:
            value, earlier = compared.values
            if abs(value) > abs(earlier) or abs(compared.limit) <= 1:
                found.append(Explanation(Cause.LIMIT, cursor.path[-1], value, earlier, limit=compared.limit))
    return found


def _is_end_of_a_type(limit: float) -> bool:
    size = abs(int(limit)) if np.isfinite(limit) else 0
    return size > 100 and 1 in (size.bit_count(), (size + 1).bit_count(), (size - 1).bit_count())
