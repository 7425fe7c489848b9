"""Say which loop or branch makes an input slower than a typical one."""

from collections import Counter

import numpy as np

from harness.calling.values import Array
from harness.checks.trial import Trial
from harness.checks.why.alignment import Alignment
from harness.checks.why.findings import Unclear
from harness.checks.why.neighbours import Judge, TriedInput
from harness.checks.why.places import callers_of, place_of
from harness.checks.why.runs import TracedRun
from harness.checks.why.tracer import Tracer
from harness.firmware.lines import Line
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal

# How many other inputs are run to find a typical one.
_MOST_ROWS = 32
_FEWEST_ROWS = 5


def explain(trial: Trial, rehearsal: Rehearsal, case: Batch) -> list[str]:
    """Return the lines that explain why the last row of a case runs more instructions than others do."""
    judge = Judge(trial, rehearsal, applies_rule=False)
    slow = judge.try_one(case)
    if slow is None:
        raise Unclear("the emulator does not run this input")
    groups = list(judge.others(case))
    cases = [*groups[-2], *groups[-1], *groups[0]]  # the check's own inputs, then new ones, then the simplest
    count = max(min(2 * judge.at_once, _MOST_ROWS), _FEWEST_ROWS)
    others = sorted(judge.try_all(cases[:count]), key=_instructions)
    if not others:
        return []
    # A search is drawn to slow inputs, so the middle one of all that it has tried may be as slow as this.
    quicker = [tried for tried in others if _instructions(tried) < _instructions(slow)]
    if not quicker:
        return [
            f"no loop or branch makes this input slow, as none of {len(others)} other inputs runs fewer instructions"
        ]
    typical = quicker[len(quicker) // 2]
    tracer = Tracer(rehearsal, trial.stream)
    slow_run = tracer.run(slow.case, slow.instructions(), last_row_only=True)
    typical_run = tracer.run(typical.case, typical.instructions(), last_row_only=True)
    return _describe(slow_run, typical_run)


def _instructions(tried: TriedInput) -> int:
    return int(tried.instructions()[-1])


def _describe(slow: TracedRun, typical: TracedRun) -> list[str]:
    moment, extra = _costliest_line(slow, typical)
    site = slow.site(moment)
    slow_passes, typical_passes = (np.count_nonzero(run.numbers == slow.numbers[moment]) for run in (slow, typical))
    if site.routine:
        what = f"its calls of {site.routine} take longer"
    elif slow_passes > typical_passes:
        what = f"this loop's test runs {slow_passes:,} times, against {typical_passes:,} for a typical input"
    else:
        what = "this branch takes its longer way more often than for a typical input"
    totals = f"the whole prediction takes {len(slow.trace.entries):,} instead of {len(typical.trace.entries):,}"
    place = place_of(slow, moment)
    return [str(place), f"{what}, which costs {extra:,} more instructions; {totals}", *callers_of(slow, place.moment)]


def _costliest_line(slow: TracedRun, typical: TracedRun) -> tuple[int, int]:
    """Return a moment on the line that costs the slow run most extra instructions, and how many those are."""
    by_line: Counter[Line | int] = Counter()  # a site that has no line counts under its number
    moments: dict[Line | int, int] = {}
    for number, extra in _extra_by_site(Alignment(slow, typical)).most_common():
        moment = int((slow.numbers == number).argmax())
        line = place_of(slow, moment).line or number
        by_line[line] += extra
        moments.setdefault(line, moment)
    if not any(extra > 0 for extra in by_line.values()):
        raise Unclear("this input takes the same way through the code as a typical one")
    line, extra = by_line.most_common(1)[0]
    return moments[line], extra


def _extra_by_site(alignment: Alignment) -> Counter[int]:
    """Return how many more instructions the first run has than the second, by the branch or call that is to blame."""
    extra: Counter[int] = Counter()
    runs = alignment.runs
    signs = (1, -1)
    shared = [np.ones(len(run), bool) for run in runs]
    for parting in alignment.partings:
        for run, sign, branch, join, is_shared in zip(runs, signs, parting.branch, parting.join, shared, strict=True):
            extra[int(run.numbers[branch])] += sign * (run.entry_of(join) - run.entry_of(branch + 1))
            is_shared[branch + 1 : join] = False
    for run, sign, is_shared in zip(runs, signs, shared, strict=True):
        extra.update({number: sign * count for number, count in _inside_routines(run, is_shared).items()})
    return Counter({number: count for number, count in extra.items() if count})


def _inside_routines(run: TracedRun, is_counted: Array) -> dict[int, int]:
    """Return the instructions that library routines take at the chosen moments, by the site that calls them."""
    if run.entries is None:
        return {}
    hidden = np.diff(run.entries, append=len(run.trace.entries)) - 1
    totals = np.bincount(run.numbers[is_counted], hidden[is_counted])
    return {number: int(totals[number]) for number in np.flatnonzero(totals).tolist()}
