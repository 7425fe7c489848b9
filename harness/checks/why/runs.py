"""Traces made ready to be asked: which instruction wrote this register or byte, and where two runs went apart.

A site is an instruction of the image, and a moment is an index in a run. A call of a library routine is one moment.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.why import meanings
from harness.checks.why.findings import Unclear as Unclear
from harness.checks.why.formulas import Formula, Loaded, Word, evaluate
from harness.firmware.image import Image
from harness.isa.instruction import Instruction
from harness.isa.instruction_set import place
from harness.isa.trace import ACCESS_WORD, STARTS_ROW, Trace, traced_places

# Places that Arm's register file leaves free. RISC-V has no flags.
FLAGS, FLOAT_FLAGS = 16, 17

_EXIT = -1  # stands for a function's return, among sites
_MOST_PARTINGS = 100_000


class Site:
    """An instruction, or with `routine`, a call of the library routine or the stub of that name."""

    def __init__(self, instruction: Instruction, trace: Trace, hard_float: bool, routine: str | None = None) -> None:
        self.instruction = instruction
        self.address = instruction.address
        self.routine = routine
        self.columns = {place: column for column, place in enumerate(traced_places(trace.isa, instruction), 1)}
        self._isa = trace.isa
        self._hard_float = hard_float
        access = instruction.access
        self.stored_bytes = access.nbytes if access and not access.loads else 0
        self.written = sum(1 << place for place in self.results if routine) if routine else self._written()
        self.written |= (1 << FLAGS) * bool(routine and trace.isa.code_bit)

    @cached_property
    def results(self) -> dict[int, Formula]:
        if self.routine:
            return meanings.results_of_routine(self.routine, self._isa, self._hard_float)
        return meanings.results_of(self.instruction)

    def _written(self) -> int:
        instruction, access = self.instruction, self.instruction.access
        places = {*map(place, instruction.results), *([place(access.base)] if access and access.step else [])}
        places |= {FLAGS} if instruction.sets_flags or instruction.name == "vmrs" else set()
        places |= {FLOAT_FLAGS} if instruction.name.startswith("vcmp") else set()
        return sum(1 << place for place in places)


class Sites:
    """The sites of all runs of one image, by numbers that those runs share."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.all: list[Site] = []
        self._numbers: dict[tuple[int, str | None], int] = {}
        self.starts = {symbol.address: symbol.name for symbol in image.symbols if symbol.is_code}
        self.routines = {s.address: s.name for s in image.symbols if s.is_code and self._is_routine(s.name)}
        # The names of Arm's run-time ABI tell most. Others are often aliases of them.
        self.routines |= {s.address: s.name for s in image.symbols if s.address in self.routines and "aeabi" in s.name}

    def number(self, trace: Trace, address: int, routine: str | None = None) -> int:
        if (address, routine) not in self._numbers:
            self._numbers[address, routine] = len(self.all)
            self.all.append(Site(trace.instructions[address], trace, self.image.abi.endswith("vfp"), routine))
        return self._numbers[address, routine]

    @staticmethod
    def _is_routine(name: str) -> bool:
        return name[0] != "$" and meanings.ROUTINE.fullmatch(name) is not None


class TracedRun:
    """One trace."""

    def __init__(self, sites: Sites, trace: Trace) -> None:
        self.sites = sites
        self.trace = trace
        addresses = np.ascontiguousarray(trace.entries[:, 0])
        row_starts = np.flatnonzero(addresses & STARTS_ROW)
        addresses[row_starts] -= STARTS_ROW
        known = np.array(sorted(trace.instructions), np.uint32)
        indices = np.searchsorted(known, addresses)
        used = np.flatnonzero(np.bincount(indices, minlength=len(known)))
        table = np.zeros(len(known), np.int32)
        table[used] = [sites.number(trace, address) for address in known[used].tolist()]
        numbers = table[indices]
        depths, hidden = self._follow_calls(addresses, numbers, row_starts)
        # For each moment: its entry in the trace, its site's number, and how many calls are open.
        self.entries: Array | None = np.flatnonzero(~hidden) if hidden.any() else None
        self.numbers = numbers if self.entries is None else numbers[self.entries]
        self.depths = depths if self.entries is None else depths[self.entries]
        starts = row_starts if self.entries is None else np.searchsorted(self.entries, row_starts)
        self.row_starts: list[int] = starts.tolist()
        self._written = np.array([site.written for site in sites.all], np.uint64)

    def __len__(self) -> int:
        return len(self.numbers)

    def site(self, moment: int) -> Site:
        return self.sites.all[self.numbers[moment]]  # type: ignore[no-any-return]

    def entry_of(self, moment: int) -> int:
        """Also the count of instructions that ran before it."""
        if moment >= len(self):
            return len(self.trace.entries)
        return moment if self.entries is None else int(self.entries[moment])

    def words(self, moments: Array, column: int) -> Array:
        found: Array = self.trace.entries[moments if self.entries is None else self.entries[moments], column]
        return found.astype(np.int64)

    def register(self, moment: int, place: int) -> int | None:
        """What the instruction found in a register, if the trace holds that."""
        column = self.site(moment).columns.get(place)
        return None if column is None else int(self.trace.entries[self.entry_of(moment), column])

    def evaluate(self, formula: Formula, number: int, moments: Array) -> Array:
        """A formula of the site with this number, at some of its moments. It must not load from memory."""
        columns = self.sites.all[number].columns

        def leaf(word: Word | Loaded) -> Array:
            assert isinstance(word, Word)
            return self.words(moments, columns[word.place])

        return np.broadcast_to(evaluate(formula, leaf), moments.shape)

    def address(self, moment: int) -> int:
        """The lowest that a load or a store reached."""
        return int(self.trace.entries[self.entry_of(moment), ACCESS_WORD])

    def row_of(self, moment: int) -> range:
        after = bisect.bisect_right(self.row_starts, moment)
        return range(self.row_starts[after - 1], self.row_starts[after] if after < len(self.row_starts) else len(self))

    def writer(self, before: int, place: int) -> int | None:
        """The last moment of the same row that wrote a register."""
        bit = np.uint64(1 << place)
        first = self.row_of(min(before, len(self) - 1)).start
        return _last(first, before, lambda span: self._written[self.numbers[span]] & bit)

    def storer(self, before: int, address: int) -> int | None:
        """The last moment that stored to a byte."""
        moments, starts, ends = self._stores
        found = _last(0, int(moments.searchsorted(before)), lambda s: (starts[s] <= address) & (address < ends[s]))
        return None if found is None else int(moments[found])

    def caller(self, moment: int) -> int | None:
        """The moment of the call that is open."""
        return _last(self.row_of(moment).start, moment, lambda span: self.depths[span] < self.depths[moment])

    @cached_property
    def _stores(self) -> tuple[Array, Array, Array]:
        sizes = np.array([site.stored_bytes for site in self.sites.all], np.uint8)[self.numbers]
        moments = np.flatnonzero(sizes)
        starts = self.words(moments, ACCESS_WORD)
        return moments, starts, starts + sizes[moments]

    def _follow_calls(self, addresses: Array, numbers: Array, row_starts: Array) -> tuple[Array, Array]:
        """For each entry, how many calls are open and whether it is inside a routine. Their calls get new numbers."""
        sites = self.sites
        instructions = [site.instruction for site in sites.all]
        may_leave = [
            i.is_branch and (i.target is None or i.name == "bl" or i.target in sites.routines) for i in instructions
        ]
        leaves = np.array(may_leave)[numbers]
        leaves[row_starts - 1] = False
        events = np.flatnonzero(leaves)
        steps = np.zeros(len(numbers) + 1, np.int16)
        hides = np.zeros(len(numbers) + 1, np.int8)
        ends = [*row_starts[1:].tolist(), len(numbers)]
        for end, row in zip(ends, np.split(events, events.searchsorted(ends[:-1])), strict=True):
            returns: list[int] = []  # where the open calls return to
            hidden_from: int | None = None  # the count of open calls below which the routine has returned
            for entry, number, to in zip(row.tolist(), numbers[row].tolist(), addresses[row + 1].tolist(), strict=True):
                instruction = instructions[number]
                is_call = instruction.name in ("bl", "blx")
                if is_call and to == instruction.end:
                    numbers[entry] = sites.number(self.trace, instruction.address, "stub")
                elif is_call and to in sites.starts and "_case_" not in sites.starts[to]:
                    returns.append(instruction.end)  # other uses of `bl` are long jumps, and Thumb-1's switch
                    steps[entry + 1] += 1
                elif instruction.target is None and to in returns:  # assembly may return past several calls
                    kept = len(returns) - 1 - returns[::-1].index(to)
                    steps[entry + 1] -= len(returns) - kept
                    del returns[kept:]
                    if hidden_from is not None and kept < hidden_from:
                        hidden_from = None
                        hides[entry + 1] -= 1
                if hidden_from is None and to in sites.routines:
                    numbers[entry] = sites.number(self.trace, instruction.address, sites.routines[to])
                    hidden_from = len(returns)
                    hides[entry + 1] += 1
            steps[end] -= len(returns)
            hides[end] -= hidden_from is not None
        return steps[:-1].cumsum(dtype=np.int16), hides[:-1].cumsum(dtype=np.int8).view(bool)


class Parting(NamedTuple):
    """A stretch in which two runs took different ways. Each field has a moment of either run."""

    branch: tuple[int, int]  # the last that they shared
    join: tuple[int, int]  # the next


class Alignment:
    """Matches the moments of two runs. After a branch, they meet again where every way from that branch must pass."""

    def __init__(self, first: TracedRun, second: TracedRun) -> None:
        self.runs = first, second
        self.partings: list[Parting] = []
        self._joins: dict[int, int] = {}
        at = 0, 0
        while (same := self._same_for(at)) < max(len(first) - at[0], len(second) - at[1]):
            if not same or len(self.partings) == _MOST_PARTINGS:
                raise Unclear("the runs of two neighbouring inputs differ too much to be compared")
            branch = at[0] + same - 1, at[1] + same - 1
            join = self._join_of(int(first.numbers[branch[0]]))
            at = _rejoin(first, branch[0], join), _rejoin(second, branch[1], join)
            self.partings.append(Parting(branch, at))
        self._branches = tuple([parting.branch[side] for parting in self.partings] for side in (0, 1))

    def parting_around(self, side: int, moment: int) -> Parting | None:
        parting = self._latest(side, moment)
        return parting if parting and moment < parting.join[side] else None

    def twin(self, side: int, moment: int) -> int | None:
        """The other run's moment that matches this one."""
        if (parting := self._latest(side, moment)) is None:
            return moment
        return None if moment < parting.join[side] else moment - parting.join[side] + parting.join[1 - side]

    def _latest(self, side: int, moment: int) -> Parting | None:
        count = bisect.bisect_left(self._branches[side], moment)
        return self.partings[count - 1] if count else None

    def _same_for(self, at: tuple[int, int]) -> int:
        ours, theirs = (run.numbers[start:] for run, start in zip(self.runs, at, strict=True))
        most = min(len(ours), len(theirs))
        return _first(0, most, lambda span: ours[span] != theirs[span])

    @cached_property
    def _successors(self) -> dict[int, set[int]]:
        """The ways that either run took from each site, within its function."""
        sites = self.runs[0].sites.all
        by_address = {site.address: number for number, site in enumerate(sites)}
        successors = defaultdict(set)
        for run in self.runs:
            numbers = run.numbers
            deeper = np.diff(run.depths, append=np.int16(-1))
            deeper[np.array(run.row_starts) - 1] = -1
            following = np.roll(numbers, -1)
            following[deeper < 0] = _EXIT
            following[deeper > 0] = _EXIT - 1
            usual = np.zeros(len(sites), np.int32)
            usual[numbers] = following
            odd = np.flatnonzero(usual[numbers] != following)
            ways = set(np.unique(numbers[odd].astype(np.int64) << 32 | following[odd].view(np.uint32)).tolist())
            ran = np.flatnonzero(np.bincount(numbers))
            for number, to in [*zip(ran.tolist(), usual[ran].tolist(), strict=True), *map(_unpacked, ways)]:
                successors[number].add(by_address.get(sites[number].instruction.end, _EXIT) if to < _EXIT else to)
        return successors

    def _join_of(self, branch: int) -> int:
        """The branch's immediate post-dominator. A set of sites is the bits of a number, with the exit as bit 0."""
        if branch not in self._joins:
            successors = self._successors
            order, seen = [branch], {branch, _EXIT}
            for site in order:
                order += successors[site] - seen
                seen |= successors[site]
            passed = dict.fromkeys(order, -1) | {_EXIT: 1}  # for each site, those that every way from it passes
            changed = True
            while changed:
                changed = False
                for site in reversed(order):
                    common = -1
                    for to in successors[site]:
                        common &= passed[to]
                    changed |= passed[site] != common | 2 << site
                    passed[site] = common | 2 << site
            by_set = {sites: site for site, sites in passed.items()}
            self._joins |= {site: by_set.get(passed[site] & ~(2 << site), _EXIT) for site in order}
        return self._joins[branch]


def _unpacked(way: int) -> tuple[int, int]:
    return way >> 32, (way + (1 << 31)) % (1 << 32) - (1 << 31)


def _rejoin(run: TracedRun, branch: int, join: int) -> int:
    depth = run.depths[branch]

    def meets(span: slice) -> Array:
        depths = run.depths[span]
        return (depths < depth) | (run.numbers[span] == join) & (depths == depth)  # type: ignore[no-any-return]

    return _first(branch + 1, run.row_of(branch).stop, meets)


def _first(start: int, stop: int, test: Callable[[slice], Array]) -> int:
    """The first index at which a test of slices holds, or else `stop`. The answer is mostly near."""
    width = 64
    while start < stop:
        hits = test(slice(start, min(start + width, stop)))
        if hits[index := int(hits.argmax())]:
            return start + index
        start += width
        width *= 4
    return stop


def _last(start: int, stop: int, test: Callable[[slice], Array]) -> int | None:
    width = 32
    while start < stop:
        low = max(stop - width, start)
        if len(hits := test(slice(low, stop)).nonzero()[0]):
            return low + int(hits[-1])
        stop = low
        width *= 4
    return None
