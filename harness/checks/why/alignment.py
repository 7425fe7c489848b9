"""Match the moments of two runs that take different ways through the code.

The runs part at a branch, and join again at the first instruction that every way from that branch must pass. Outside
such partings, each moment of one run has a twin in the other. A side is 0 for the first run, and 1 for the second.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.why.findings import Unclear
from harness.checks.why.runs import TracedRun

# These stand among the numbers of sites, for a function's return and for a call of another function.
_RETURN = -1
_CALL = -2

_MOST_PARTINGS = 100_000


class Parting(NamedTuple):
    """A stretch in which two runs took different ways. Each field has one moment for each run."""

    branch: tuple[int, int]  # the last that they shared
    join: tuple[int, int]  # the first that they share again


class Alignment:
    """Two runs of one image, with their partings in order."""

    def __init__(self, first: TracedRun, second: TracedRun) -> None:
        self.runs = first, second
        self.partings: list[Parting] = []
        self._joins: dict[int, int] = {}  # by the site of a branch
        at = 0, 0
        while (shared := self._shared_length(at)) < max(len(first) - at[0], len(second) - at[1]):
            if not shared or len(self.partings) == _MOST_PARTINGS:
                raise Unclear("the runs of two neighbouring inputs differ too much to be compared")
            branch = at[0] + shared - 1, at[1] + shared - 1
            join = self._join_of(int(first.numbers[branch[0]]))
            at = _rejoin(first, branch[0], join), _rejoin(second, branch[1], join)
            self.partings.append(Parting(branch, at))
        self._branches = tuple([parting.branch[side] for parting in self.partings] for side in (0, 1))

    def parting_around(self, side: int, moment: int) -> Parting | None:
        """Return the parting in which a moment lies, if it lies in one."""
        parting = self._latest_parting(side, moment)
        return parting if parting and moment < parting.join[side] else None

    def twin(self, side: int, moment: int) -> int | None:
        """Return the other run's moment that matches this one. A moment within a parting has none."""
        parting = self._latest_parting(side, moment)
        if parting is None:
            return moment
        return None if moment < parting.join[side] else moment - parting.join[side] + parting.join[1 - side]

    def _latest_parting(self, side: int, moment: int) -> Parting | None:
        count = bisect.bisect_left(self._branches[side], moment)
        return self.partings[count - 1] if count else None

    def _shared_length(self, at: tuple[int, int]) -> int:
        """Return for how many moments the runs pass the same sites, from these on."""
        first, second = (run.numbers[start:] for run, start in zip(self.runs, at, strict=True))
        return _first_where(0, min(len(first), len(second)), lambda span: first[span] != second[span])

    @cached_property
    def _successors(self) -> dict[int, set[int]]:
        """For each site, those that either run went on to within its function. A call goes on to where it returns."""
        sites = self.runs[0].sites.all
        by_address = {site.address: number for number, site in enumerate(sites)}
        successors = defaultdict(set)
        for run in self.runs:
            for number, to in _ways_taken(run):
                if to == _CALL:
                    to = by_address.get(sites[number].instruction.end, _RETURN)
                successors[number].add(to)
        return successors

    def _join_of(self, branch: int) -> int:
        """Return the first site that every way from a branch passes: its immediate post-dominator."""
        if branch not in self._joins:
            self._joins |= _post_dominators(self._successors, branch)
        return self._joins[branch]


def _ways_taken(run: TracedRun) -> list[tuple[int, int]]:
    """Return each site that has run with each site that came next, or with _CALL or _RETURN."""
    numbers = run.numbers
    deeper = np.diff(run.depths, append=np.int16(-1))
    deeper[np.array(run.row_starts) - 1] = -1  # the last moment of each row
    following = np.roll(numbers, -1)
    following[deeper < 0] = _RETURN
    following[deeper > 0] = _CALL
    # Most sites have one successor. Finding one for each site first leaves far fewer moments to sort.
    usual = np.zeros(len(run.sites.all), np.int32)
    usual[numbers] = following
    ran = np.flatnonzero(np.bincount(numbers))
    ways = list(zip(ran.tolist(), usual[ran].tolist(), strict=True))
    unusual = np.flatnonzero(usual[numbers] != following)
    pairs = np.column_stack([numbers[unusual], following[unusual]])
    distinct = np.unique(pairs.view(np.int64)).view(np.int32).reshape(-1, 2)  # each pair is sorted as one number
    return ways + [(number, to) for number, to in distinct.tolist()]


def _post_dominators(successors: dict[int, set[int]], start: int) -> dict[int, int]:
    """Return the immediate post-dominator of each site that can be reached from `start`."""
    order = [start]
    seen = {start, _RETURN}
    for site in order:
        order += successors[site] - seen
        seen |= successors[site]

    def bit(site: int) -> int:
        return 1 << site - _RETURN

    # For each site, the set of those that every way from it passes. A set is the bits of a number, and -1 has them all.
    passed = dict.fromkeys(order, -1) | {_RETURN: bit(_RETURN)}
    changed = True
    while changed:
        changed = False
        for site in reversed(order):
            common = -1
            for to in successors[site]:
                common &= passed[to]
            common |= bit(site)
            changed |= passed[site] != common
            passed[site] = common
    by_set = {sites: site for site, sites in passed.items()}
    return {site: by_set.get(passed[site] & ~bit(site), _RETURN) for site in order}


def _rejoin(run: TracedRun, branch: int, join: int) -> int:
    """Return the first moment after a branch at which the run reaches the site `join`, or has left the function."""
    depth = run.depths[branch]

    def meets(span: slice) -> Array:
        depths = run.depths[span]
        return (depths < depth) | (run.numbers[span] == join) & (depths == depth)  # type: ignore[no-any-return]

    return _first_where(branch + 1, run.row_of(branch).stop, meets)


def _first_where(start: int, stop: int, test: Callable[[slice], Array]) -> int:
    """Return the first index at which a test holds, or else `stop`. That is mostly near, so the slices start small."""
    width = 64
    while start < stop:
        hits = test(slice(start, min(start + width, stop)))
        index = int(hits.argmax())
        if hits[index]:
            return start + index
        start += width
        width *= 4
    return stop
