"""Decide what to translate, and when.

Every so often, a review looks at how much each region of blocks has wasted: the time that the reference engine and the
driver have spent on it, which a unit would have saved. The regions that have wasted enough are compiled.

Apart from the time spent on compiling, the seconds here are nominal, and worked out from counts. They decide only which
engine runs a block, which changes no result. The modules that compile are imported late, as a short run needs none.
"""

import re
import time
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from harness.emulator.code import Code, KnownBlock, KnownEdge
from harness.emulator.llvm.installer import Installer, key_of
from harness.emulator.llvm.regions import HotBlocks, regions
from harness.emulator.machine import Machine
from harness.emulator.memory import Memory

if TYPE_CHECKING:
    from harness.emulator.llvm.cache import Shelf, Unit
    from harness.emulator.llvm.frame import VisibleFlags

_INSTRUCTION_SECONDS = 8e-9  # in the reference engine
_HANDOVER_SECONDS = 4e-7  # to start the reference engine
_EDGE_SECONDS = 1e-8  # in the driver
_UNIT_SECONDS = 0.02  # to compile a unit
_COMPILE_SECONDS = 4e-4  # more for each of its instructions

# A region is compiled once it has wasted this share of what that takes. The share doubles each time it is compiled.
_WORTH = 1 / 16
_HOTTEST = 1 / 50  # a block is among the hottest if it has run this share as often as the one that has run most
_LONGEST_REVIEW_SECONDS = 0.5  # Ctrl-C waits for its end

# The wait between reviews doubles from the first to the longest. It is counted as `ReferenceState.work`.
_FIRST_WAIT = 30_000
_LONGEST_WAIT = 2_000_000
_WAIT_PER_EDGE = 1000  # added to the longest, as a review looks at every edge

_READS_APSR = re.compile(rb"\xef\xf3[\x00-\x03][\x80-\x8e]")  # MRS Rd, APSR and its like
_READS_FPSCR = re.compile(rb"\xf1\xee\x10[\x0a\x1a\x2a\x3a\x4a\x5a\x6a\x7a\x8a\x9a\xaa\xba\xca\xea]")  # VMRS Rt, FPSCR


class _Candidate(NamedTuple):
    """A region that no unit covers whole."""

    region: HotBlocks
    wasted_seconds: float


class Translator:
    """Watches one machine, and has its hot code compiled and installed."""

    def __init__(self, code: Code, memory: Memory, machine: Machine) -> None:
        self.installs = 0  # how many units it has put to use
        self._code = code
        self._memory = memory
        self._machine = machine
        self._installer = Installer(code, memory, machine)
        self._compiling_seconds = 0.0  # measured
        self._compilations: Counter[KnownBlock] = Counter()
        # The counts as they stood when a block was last translated. Only what has come since is waste.
        self._settled_handovers: Counter[KnownBlock] = Counter()
        self._settled_runs: Counter[KnownEdge] = Counter()  # in the driver
        self._wait = _FIRST_WAIT
        machine.reference.review_at = _FIRST_WAIT

    def review(self) -> None:
        """If the reference engine has worked for a while, relieve it of what has proved hot."""
        reference = self._machine.reference
        if reference.work < reference.review_at:
            return
        self._wait = min(2 * self._wait, _LONGEST_WAIT + _WAIT_PER_EDGE * len(self._code.edges))
        reference.review_at = reference.work + self._wait
        if self._machine.translates and self._code.is_counting:
            self.translate()

    def translate(self, everything: bool = False) -> None:
        """Use the units that exist, and compile more as far as that pays. `everything` compiles all that has run."""
        if not self._shelf.lock.acquire(blocking=False):  # another thread is compiling the same code
            return
        try:
            for unit in self._shelf.units:
                self._install(unit)
            if everything:
                for candidate in self._candidates(least_heat=0):
                    self._compile(candidate.region)
            elif self._allowance() > _UNIT_SECONDS and not self._compile_what_pays(least_heat=0):
                # A whole region costs more than is allowed yet. Its hottest blocks go first, and earn the rest.
                self._compile_what_pays(_HOTTEST)
        finally:
            self._shelf.lock.release()

    def withdraw(self, blocks: Collection[KnownBlock]) -> None:
        """Stop using the units that hold these blocks, whose breakpoints have changed."""
        self._installer.withdraw(blocks)

    @cached_property
    def _shelf(self) -> "Shelf":
        from harness.emulator.llvm import cache

        layout = self._memory.layout
        return cache.shelf_for(self._flash, repr((self._code.core, layout.flash, layout.ram)).encode())

    @property
    def _flash(self) -> bytes:
        return bytes(self._memory.arena[: self._memory.flash_bytes])

    @cached_property
    def _visible_flags(self) -> "VisibleFlags":
        from harness.emulator.llvm.frame import VisibleFlags

        memory = self._flash + self._memory.ram.tobytes()  # code in RAM comes from the flash, or is there already
        return VisibleFlags(bool(_READS_APSR.search(memory)), bool(_READS_FPSCR.search(memory)))

    def _allowance(self) -> float:
        """Return the seconds left for compiling, which may take as long in all as the reference engine alone would."""
        return self._machine.meter.instructions * _INSTRUCTION_SECONDS - self._compiling_seconds

    def _compile_what_pays(self, least_heat: float) -> bool:
        """Compile the regions that have wasted enough. Return False if one of them costs more than is allowed."""
        until = self._compiling_seconds + _LONGEST_REVIEW_SECONDS
        for region, wasted_seconds in self._candidates(least_heat):
            if self._compiling_seconds > until:
                self._machine.reference.review_at = 0  # go on at the next pause
                break
            cost = _UNIT_SECONDS + _COMPILE_SECONDS * region.size
            times_compiled = max(self._compilations[block] for block in region.blocks)
            if wasted_seconds >= cost * _WORTH * 2**times_compiled:
                if cost > self._allowance():
                    return False
                self._compile(region)
        return True

    def _candidates(self, least_heat: float) -> list[_Candidate]:
        """Return the regions that have wasted any time, with the most for each of their instructions first.

        A block takes part if it has run at least `least_heat` times as often as the one that has run most.
        """
        totals, by_driver = (counts.tolist() for counts in self._code.counts())
        counts = {edge: total for edge, total in zip(self._code.edges, totals, strict=True) if total}
        new_in_driver = {edge: by_driver[edge.record.slot] - self._settled_runs[edge] for edge in counts}
        runs: Counter[KnownBlock] = Counter()
        entered_by_driver: Counter[KnownBlock] = Counter()
        for edge, total in counts.items():
            runs[edge.block] += total
            entered_by_driver[edge.block] += new_in_driver[edge]
        least_runs = least_heat * max(runs.values(), default=0)
        blocks = [
            block for block, count in runs.items() if count >= least_runs and self._installer.can_translate(block)
        ]

        candidates = []
        for region in regions(counts, blocks):
            seconds = sum(new_in_driver[edge] for edge in region.edges) * _EDGE_SECONDS
            for block in region.blocks:
                if not self._installer.serves(block):
                    seconds += entered_by_driver[block] * len(block.instructions) * _INSTRUCTION_SECONDS
                    seconds += (block.record.handovers - self._settled_handovers[block]) * _HANDOVER_SECONDS
            if seconds:
                candidates.append(_Candidate(region, seconds))
        return sorted(candidates, key=lambda candidate: -candidate.wasted_seconds / candidate.region.size)

    def _compile(self, region: HotBlocks) -> None:
        """Make a unit of the region and install it, unless the shelf has just such a unit."""
        from harness.emulator.llvm import cache, compiler, frame, unit

        started = time.thread_time()
        mode = region.blocks[0].record.mode
        # Where a unit has left inside a block, the driver has taken the next edge, so its block must be an entry.
        resumed = [edge.block for edge in region.edges if self._driver_runs_in_place_of_unit(edge, mode)]
        entries = list(dict.fromkeys([*region.entries, *resumed]))
        function = frame.Frame(self._code.core, self._memory, mode, self._visible_flags)
        source = unit.translate(function, entries, region.edges)

        edges = [key_of(edge) for edge in region.edges]
        ram_code = {block.address: block.ram_code for block in region.blocks if block.ram_code}
        shape = (mode, set(source.entries), set(edges), ram_code)
        if not any(shape == (old.mode, set(old.entries), set(old.edges), old.ram_code) for old in self._shelf.units):
            compiled = cache.Unit(
                mode=mode,
                entries=source.entries,
                edges=edges,
                exits=source.exits,
                ram_code=ram_code,
                margin=source.margin,
                hint_count=source.hint_count,
                object_file=compiler.compile_unit(source.text),
            )
            self._shelf.add(compiled)
            self._install(compiled)
        self._compilations.update(region.blocks)
        self._settle(region.blocks)
        self._compiling_seconds += time.thread_time() - started

    def _driver_runs_in_place_of_unit(self, edge: KnownEdge, mode: int) -> bool:
        return self._installer.has_built_in(edge, mode) and self._code.driver_count(edge) > self._settled_runs[edge]

    def _install(self, unit: "Unit") -> None:
        if new_blocks := self._installer.install(unit):
            self.installs += 1
            self._settle(new_blocks)

    def _settle(self, blocks: Collection[KnownBlock]) -> None:
        """Count the waste of these blocks, and of the edges into them, from zero again."""
        for block in blocks:
            self._settled_handovers[block] = block.record.handovers
        inside = set(blocks)
        for edge in self._code.edges:
            if edge.block in inside:
                self._settled_runs[edge] = self._code.driver_count(edge)
