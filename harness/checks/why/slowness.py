"""Say which loop or branch makes an input slower than a typical one."""

from collections import Counter

import numpy as np

from harness.checks.trial import Trial
from harness.checks.why.neighbours import Judge, TriedInput
from harness.checks.why.places import callers_of, place_of
from harness.checks.why.replay import Tracer
from harness.checks.why.runs import Alignment, TracedRun, Unclear
from harness.firmware.lines import Line
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

_MOST_ROWS = 32  # from which the typical one is taken
_FEWEST_ROWS = 5


def explain(trial: Trial, rehearsal: Rehearsal, case: Batch) -> list[str]:
    judge = Judge(trial, rehearsal)
    slow = judge.point(case, judges=False)
    if slow is None:
        raise Unclear("the emulator does not run this input")
    groups = list(judge.others(case))
    cases = [*groups[-2], *groups[-1], *groups[0]][: max(min(2 * judge.width, _MOST_ROWS), _FEWEST_ROWS)]
    others = sorted(filter(None, judge.points(cases, judges=False)), key=_count)
    quicker = [point for point in others if _count(point) < _count(slow)]
    if not quicker:
        tried = f"none of {len(others)} other inputs runs fewer instructions"
        return [f"no loop or branch makes this input slow, as {tried}"] if others else []
    # A search is drawn to slow inputs, so the middle one of all that it has tried may be as slow as this.
    typical = quicker[len(quicker) // 2]
    replay = Tracer(rehearsal, trial.stream)
    slow_run, typical_run = (replay.run(p.case, p.instructions(), last_row_only=True) for p in (slow, typical))
    extra = _extra_by_site(Alignment(slow_run, typical_run))

    by_line: Counter[Line | int] = Counter()
    moments: dict[Line | int, int] = {}
    for number, instructions in extra.most_common():
        moment = int((slow_run.numbers == number).argmax())
        key = place_of(slow_run, moment).line or number
        by_line[key] += instructions
        moments.setdefault(key, moment)
    if not (+by_line):
        raise Unclear("this input takes the same way through the code as a typical one")
    key, instructions = by_line.most_common(1)[0]
    place, site = place_of(slow_run, moments[key]), slow_run.site(moments[key])
    passes = [np.count_nonzero(run.numbers == slow_run.numbers[moments[key]]) for run in (slow_run, typical_run)]
    if site.routine:
        what = f"its calls of {site.routine} take longer"
    elif passes[0] > passes[1]:
        what = f"this loop's test runs {passes[0]:,} times, against {passes[1]:,} for a typical input"
    else:
        what = "this branch takes its longer way more often than for a typical input"
    lengths = len(slow_run.trace.entries), len(typical_run.trace.entries)
    share = f"which costs {instructions:,} instructions; this input runs {lengths[0]:,}, and that one {lengths[1]:,}"
    return [str(place), f"{what}, {share}", *callers_of(slow_run, place.moment)]


def _count(point: TriedInput) -> int:
    return int(point.instructions()[-1])


def _extra_by_site(alignment: Alignment) -> Counter[int]:
    """The instructions that the first run has more than the second, by the branch or the call that is to blame."""
    extra: Counter[int] = Counter()
    runs = alignment.runs
    shared = [np.ones(len(run), bool) for run in runs]
    for parting in alignment.partings:
        for run, sign, branch, join, mask in zip(runs, (1, -1), parting.branch, parting.join, shared, strict=True):
            extra[int(run.numbers[branch])] += sign * (run.entry_of(join) - run.entry_of(branch + 1))
            mask[branch + 1 : join] = False
    for run, sign, mask in zip(runs, (1, -1), shared, strict=True):
        extra.update({number: sign * count for number, count in _inside_routines(run, mask).items()})
    return Counter({number: count for number, count in extra.items() if count})


def _inside_routines(run: TracedRun, mask: np.ndarray) -> dict[int, int]:
    if run.entries is None:
        return {}
    hidden = np.diff(run.entries, append=len(run.trace.entries)) - 1
    totals = np.bincount(run.numbers[mask], hidden[mask])
    return {number: int(totals[number]) for number in np.flatnonzero(totals).tolist()}
