"""Move a baseline after a release has passed against it, in such a way that small regressions cannot add up.

A figure has *slipped* if it is worse than the baseline's at all, though within its limit. An entry with such a figure
keeps the best of each figure, so the next release is still held to those.
"""

from msgspec.structs import replace

from harness.gate.comparing import Comparison
from harness.gate.metrics import METRICS, Aggregate
from harness.gate.record import Entry, Figures, RowSet


def moved(old: Entry, judged: Entry, fresh: Entry, same_image: bool) -> Entry:
    """Return the entry that replaces the baseline's `old`.

    `judged` is the run as it was compared with `old`, and `fresh` is what a plain save would write.
    """
    if old.timing_version != judged.timing_version or Comparison(old, judged, same_image).obstacle():
        return fresh  # the figures cannot be compared, and only the very same image passes like this
    if not any(_has_slipped(old, judged, name) for name in old.sets):
        return fresh
    if old.seed is None and fresh.seed is None and not old.from_format_1:
        # Both ran on the same given rows, so the best figures fit the fresh entry. Jitter could creep up like them.
        tried = fresh.sets[RowSet.TRIED]
        tried = replace(tried, figures=tried.figures | _best(old, judged, RowSet.TRIED))
        return replace(fresh, sets={RowSet.TRIED: tried}, jitter_cycles=old.jitter_cycles)

    # The best figures belong to the old entry's inputs, so that entry stays, with its image to try new inputs on.
    sets = {}
    for name, totals in old.sets.items():
        digests = totals.digests
        if not old.from_format_1:  # there the cases stand in for a digest, and must stay as the old image gave them
            digests = {kind: judged.sets[name].digests[kind] for kind in digests if kind in judged.sets[name].digests}
        sets[name] = replace(totals, figures=_best(old, judged, name), digests=digests)
    return replace(old, sets=sets)


def _best(old: Entry, judged: Entry, name: RowSet) -> Figures:
    """Return the better of the two entries' values for each figure of one set."""
    best: Figures = {}
    for metric, parts in old.sets[name].figures.items():
        if old.is_luck(name) and METRICS[metric].aggregate is Aggregate.WORST:
            best[metric] = parts  # a search that found less than the baseline's did may just have been unlucky
            continue
        better = max if METRICS[metric].higher_is_better else min
        now = judged.sets[name].figures[metric]
        best[metric] = {part: better(before, now[part]) for part, before in parts.items()}
    return best


def _has_slipped(old: Entry, judged: Entry, name: RowSet) -> bool:
    """Say whether any figure of a set is worse at all. An input on which the old image is as bad does not count."""
    for metric, parts in old.sets[name].figures.items():
        for part, before in parts.items():
            on_old_image = judged.on_old_image.get(metric, {}).get(part, 0) if name is RowSet.TRIED else 0
            if METRICS[metric].loss(max(before, on_old_image), judged.sets[name].figures[metric][part]) > 0:
                return True
    return False
