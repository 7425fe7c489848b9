"""Make a trace ready for questions, such as which instruction last wrote a register or a byte.

A site is an instruction of the image. A moment is one execution of a site, and is given as its index in a run. A call
of a library routine is a single moment, although the trace has an entry for each instruction inside it.
"""

import bisect
from collections.abc import Callable
from functools import cached_property

import numpy as np

from harness.calling.values import Array
from harness.checks.why import meanings, routines
from harness.checks.why.formulas import Formula, Loaded, Word, evaluate
from harness.firmware.image import Image
from harness.isa.instruction import Instruction
from harness.isa.instruction_set import place
from harness.isa.trace import ACCESS_WORD, STARTS_ROW, Trace, traced_places

# The flags count as registers here, at places that Arm's register file leaves free. RISC-V has no flags.
FLAGS = 16
FLOAT_FLAGS = 17


class Site:
    """An instruction, or with `routine`, a call of the library routine or the stub of that name."""

    def __init__(self, instruction: Instruction, trace: Trace, hard_float: bool, routine: str | None = None) -> None:
        self.instruction = instruction
        self.address = instruction.address
        self.routine = routine
        # The column of the trace that holds each register, by the register's place.
        self.columns = {place: column for column, place in enumerate(traced_places(trace.isa, instruction), 1)}
        self._isa = trace.isa
        self._hard_float = hard_float
        access = instruction.access
        self.stored_bytes = access.nbytes if access and not access.loads else 0
        self.written = sum(1 << place for place in self._written_places())  # one bit for each register

    @cached_property
    def results(self) -> dict[int, Formula]:
        """The formula of each register that the site writes, by its place."""
        if self.routine:
            return routines.results_of(self.routine, self._isa, self._hard_float)
        return meanings.results_of(self.instruction)

    @property
    def first_result(self) -> Formula:
        """The formula of the first register that the site writes, or 0 if it writes none."""
        return next(iter(self.results.values()), 0)

    def _written_places(self) -> set[int]:
        if self.routine:
            is_arm = bool(self._isa.code_bit)
            return {*self.results, FLAGS} if is_arm else set(self.results)
        instruction = self.instruction
        places = set(map(place, instruction.results))
        if instruction.access and instruction.access.step:
            places.add(place(instruction.access.base))
        if instruction.sets_flags or instruction.name == "vmrs":
            places.add(FLAGS)
        if instruction.name.startswith("vcmp"):
            places.add(FLOAT_FLAGS)
        return places


class Sites:
    """The sites of all runs of one image, by numbers that those runs share."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.all: list[Site] = []
        self._numbers: dict[tuple[int, str | None], int] = {}
        code = [symbol for symbol in image.symbols if symbol.is_code]
        self.functions = {symbol.address: symbol.name for symbol in code}
        self.routines = {symbol.address: symbol.name for symbol in code if routines.is_routine(symbol.name)}
        # The names of Arm's run-time ABI tell most. Others are often aliases of them.
        self.routines |= {s.address: s.name for s in image.symbols if s.address in self.routines and "aeabi" in s.name}

    def number(self, trace: Trace, address: int, routine: str | None = None) -> int:
        """Return the number of a site, and add the site if it is new."""
        if (address, routine) not in self._numbers:
            self._numbers[address, routine] = len(self.all)
            self.all.append(Site(trace.instructions[address], trace, self.image.architecture.is_hard_float, routine))
        return self._numbers[address, routine]

    def is_called_at(self, address: int) -> bool:
        """Return whether a `bl` to this address is a call. Its other uses are long jumps, and Thumb-1's switch."""
        return address in self.functions and not routines.is_switch_helper(self.functions[address])


class TracedRun:
    """The moments of some rows that ran one after the other."""

    def __init__(self, sites: Sites, trace: Trace) -> None:
        self.sites = sites
        self.trace = trace
        addresses = np.ascontiguousarray(trace.entries[:, 0])
        row_starts = np.flatnonzero(addresses & STARTS_ROW)
        addresses[row_starts] -= STARTS_ROW
        numbers = self._site_numbers(addresses)
        depths, is_hidden = self._follow_calls(addresses, numbers, row_starts)
        self.entries: Array | None = None  # each moment's entry in the trace; None if every entry is a moment
        if is_hidden.any():
            self.entries = np.flatnonzero(~is_hidden)
            numbers = numbers[self.entries]
            depths = depths[self.entries]
            row_starts = np.searchsorted(self.entries, row_starts)
        self.numbers = numbers  # of each moment's site
        self.depths = depths  # how many calls are open at each moment
        self.row_starts: list[int] = row_starts.tolist()
        self._written = np.array([site.written for site in sites.all], np.uint64)

    def __len__(self) -> int:
        return len(self.numbers)

    def site(self, moment: int) -> Site:
        return self.sites.all[self.numbers[moment]]  # type: ignore[no-any-return]

    def moments_of(self, number: int) -> Array:
        """Return all the moments of the site with this number."""
        return np.flatnonzero(self.numbers == number)

    def entry_of(self, moment: int) -> int:
        """Return a moment's index in the trace, which is also the count of instructions that ran before it."""
        if moment >= len(self):
            return len(self.trace.entries)
        return moment if self.entries is None else int(self.entries[moment])

    def register(self, moment: int, place: int) -> int | None:
        """Return what the instruction found in a register, if the trace holds that."""
        column = self.site(moment).columns.get(place)
        return None if column is None else int(self.trace.entries[self.entry_of(moment), column])

    def evaluate(self, formula: Formula, number: int, moments: Array) -> Array:
        """Return the values of a formula of one site, at some of its moments. It must not load from memory."""
        columns = self.sites.all[number].columns

        def leaf(word: Word | Loaded) -> Array:
            assert isinstance(word, Word)
            return self._words(moments, columns[word.place])

        return np.broadcast_to(evaluate(formula, leaf), moments.shape)

    def address(self, moment: int) -> int:
        """Return the lowest address that a load or a store reached."""
        return int(self.trace.entries[self.entry_of(moment), ACCESS_WORD])

    def row_of(self, moment: int) -> range:
        """Return the moments of the row that a moment belongs to."""
        after = bisect.bisect_right(self.row_starts, moment)
        stop = self.row_starts[after] if after < len(self.row_starts) else len(self)
        return range(self.row_starts[after - 1], stop)

    def writer(self, before: int, place: int) -> int | None:
        """Return the last earlier moment of the same row that wrote a register."""
        bit = np.uint64(1 << place)
        first = self.row_of(min(before, len(self) - 1)).start
        return _last_where(first, before, lambda span: self._written[self.numbers[span]] & bit)

    def storer(self, before: int, address: int) -> int | None:
        """Return the last earlier moment, of any row, that stored to a byte."""
        moments, starts, ends = self._stores
        earlier = int(moments.searchsorted(before))
        found = _last_where(0, earlier, lambda span: (starts[span] <= address) & (address < ends[span]))
        return None if found is None else int(moments[found])

    def caller(self, moment: int) -> int | None:
        """Return the moment of the innermost call that is open."""
        return _last_where(self.row_of(moment).start, moment, lambda span: self.depths[span] < self.depths[moment])

    def _words(self, moments: Array, column: int) -> Array:
        found: Array = self.trace.entries[moments if self.entries is None else self.entries[moments], column]
        return found.astype(np.int64)

    @cached_property
    def _stores(self) -> tuple[Array, Array, Array]:
        """The moment of each store, with the start and the end of the bytes that it wrote."""
        sizes = np.array([site.stored_bytes for site in self.sites.all], np.uint8)[self.numbers]
        moments = np.flatnonzero(sizes)
        starts = self._words(moments, ACCESS_WORD)
        return moments, starts, starts + sizes[moments]

    def _site_numbers(self, addresses: Array) -> Array:
        known = np.array(sorted(self.trace.instructions), np.uint32)
        indices = np.searchsorted(known, addresses)
        used = np.flatnonzero(np.bincount(indices, minlength=len(known)))
        table = np.zeros(len(known), np.int32)
        table[used] = [self.sites.number(self.trace, address) for address in known[used].tolist()]
        return table[indices]

    def _follow_calls(self, addresses: Array, numbers: Array, row_starts: Array) -> tuple[Array, Array]:
        """Return for each entry how many calls are open, and whether it lies inside a routine.

        Calls of routines and of stubs get sites of their own, which are written into `numbers`.
        """
        sites = self.sites
        instructions = [site.instruction for site in sites.all]
        may_leave = [
            i.is_branch and (i.target is None or i.name == "bl" or i.target in sites.routines) for i in instructions
        ]
        leaves = np.array(may_leave)[numbers]
        leaves[row_starts - 1] = False  # nothing follows a row's last instruction
        events = np.flatnonzero(leaves)  # only these need a look from Python
        depth_changes = np.zeros(len(numbers) + 1, np.int16)
        hidden_changes = np.zeros(len(numbers) + 1, np.int8)
        ends = [*row_starts[1:].tolist(), len(numbers)]
        for end, row in zip(ends, np.split(events, events.searchsorted(ends[:-1])), strict=True):
            returns: list[int] = []  # where the open calls return to
            hidden_from: int | None = None  # the count of open calls below which the routine has returned
            for entry, number, to in zip(row.tolist(), numbers[row].tolist(), addresses[row + 1].tolist(), strict=True):
                instruction = instructions[number]
                is_call = instruction.name in ("bl", "blx")
                if is_call and to == instruction.end:  # a stub runs no instruction
                    numbers[entry] = sites.number(self.trace, instruction.address, "stub")
                elif is_call and sites.is_called_at(to):
                    returns.append(instruction.end)
                    depth_changes[entry + 1] += 1
                elif instruction.target is None and to in returns:  # assembly may return past several calls
                    kept = len(returns) - 1 - returns[::-1].index(to)
                    depth_changes[entry + 1] -= len(returns) - kept
                    del returns[kept:]
                    if hidden_from is not None and kept < hidden_from:
                        hidden_from = None
                        hidden_changes[entry + 1] -= 1
                if hidden_from is None and to in sites.routines:
                    numbers[entry] = sites.number(self.trace, instruction.address, sites.routines[to])
                    hidden_from = len(returns)
                    hidden_changes[entry + 1] += 1
            depth_changes[end] -= len(returns)
            if hidden_from is not None:
                hidden_changes[end] -= 1
        return depth_changes[:-1].cumsum(dtype=np.int16), hidden_changes[:-1].cumsum(dtype=np.int8).view(bool)


def _last_where(start: int, stop: int, test: Callable[[slice], Array]) -> int | None:
    """Return the last index at which a test holds. That is mostly near the end, so the slices start small."""
    width = 32
    while start < stop:
        low = max(stop - width, start)
        hits = test(slice(low, stop)).nonzero()[0]
        if len(hits):
            return low + int(hits[-1])
        stop = low
        width *= 4
    return None
