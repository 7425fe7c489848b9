"""Decide what to translate and when, and give a machine's blocks their way into units.

Times here are nominal seconds, worked out from counts. They decide only which engine runs a block, which changes no
result.
"""

import re
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from harness.emulator.code import Code, KnownBlock, KnownEdge
from harness.emulator.llvm.regions import HotBlocks, regions
from harness.emulator.machine import Exit, Machine, Stopped, UnitEntry
from harness.emulator.memory import Memory
from harness.native import address_of

if TYPE_CHECKING:
    from harness.emulator.llvm.cache import Shelf, Unit

# What the reference engine takes for an instruction and to be started, and the driver for an edge.
_INSTRUCTION_SECONDS, _HANDOVER_SECONDS, _EDGE_SECONDS = 8e-9, 4e-7, 1e-8
# What compiling takes for a unit, and for each of its instructions.
_UNIT_SECONDS, _COMPILE_SECONDS = 0.02, 4e-4
# A region is compiled once it has wasted this share of what that takes. The share doubles with each time.
_WORTH = 1 / 16
_NOT_ENTERED = -1  # as a block's mode
_LONGEST_REVIEW_SECONDS = 0.5  # Ctrl-C waits for its end
_HOTTEST = 1 / 50
_FIRST_REVIEW, _LONGEST_WAIT = 30_000, 2_000_000  # in the reference engine's work
_READS_APSR = re.compile(rb"\xef\xf3[\x00-\x03][\x80-\x8e]")  # MRS Rd, APSR and its like
_READS_FPSCR = re.compile(rb"\xf1\xee\x10[\x0a\x1a\x2a\x3a\x4a\x5a\x6a\x7a\x8a\x9a\xaa\xba\xca\xea]")  # VMRS Rt, FPSCR


@dataclass
class _Installed:
    """What a machine keeps for a unit."""

    blocks: dict[int, KnownBlock]
    first_slot: int
    first_hint: int
    exits: Any  # a C array


class Translator:
    def __init__(self, code: Code, memory: Memory, machine: Machine) -> None:
        self.installs = 0  # how many units it has put to use
        self._code = code
        self._memory = memory
        self._machine = machine
        self._installed: dict[Unit, _Installed] = {}
        self._serving: dict[KnownBlock, Unit] = {}
        self._compiling_seconds = 0.0  # measured
        self._settled: Counter[object] = Counter()  # the counts of edges and hand-overs when their unit was installed
        self._compilations: Counter[KnownBlock] = Counter()
        self._wait = _FIRST_REVIEW
        machine.reference.review_at = _FIRST_REVIEW

    def review(self) -> None:
        """If the reference engine has worked for a while, relieve it of what has proved hot."""
        reference = self._machine.reference
        if reference.work < reference.review_at:
            return
        self._wait = min(2 * self._wait, _LONGEST_WAIT + 1000 * len(self._code.edges))
        reference.review_at = reference.work + self._wait
        if self._machine.translates and self._code.is_counting:
            self.translate()

    def translate(self, everything: bool = False) -> None:
        """Use the units that exist, and compile more as far as that pays. `everything` is all that has run."""
        if not self._shelf.lock.acquire(blocking=False):  # another thread is compiling the same code
            return
        try:
            for unit in self._shelf.units:
                self._install(unit)
            # A whole region may cost more than is allowed yet. Its hottest blocks then go first, and earn the rest.
            for least_heat in (0, _HOTTEST) if everything or self._allowance() > _UNIT_SECONDS else ():
                if self._compile_all(self._candidates(least_heat), everything):
                    break
        finally:
            self._shelf.lock.release()

    def withdraw(self, blocks: Collection[KnownBlock]) -> None:
        """Stop using the units that hold these blocks, whose breakpoints have changed."""
        addresses = {block.address for block in blocks}
        for block, unit in list(self._serving.items()):
            if not unit.blocks.isdisjoint(addresses):
                block.record.entry.function = 0
                del self._serving[block]

    @cached_property
    def _shelf(self) -> "Shelf":
        from harness.emulator.llvm import cache  # a small run never needs the compiler

        layout = self._memory.layout
        return cache.shelf_for(self._flash, repr((self._code.core, layout.flash, layout.ram)).encode())

    @property
    def _flash(self) -> bytes:
        return bytes(self._memory.arena[: self._memory.flash_bytes])

    @cached_property
    def _shows_flags(self) -> tuple[bool, bool]:
        """Whether the firmware has instructions that read APSR, and FPSCR. Without them, some flags cannot matter.

        Code in RAM comes from the flash, or is there already.
        """
        memory = self._flash + self._memory.ram.tobytes()
        return bool(_READS_APSR.search(memory)), bool(_READS_FPSCR.search(memory))

    def _allowance(self) -> float:
        """Compiling may take as long in all as the reference engine alone would have taken so far."""
        return self._machine.meter.instructions * _INSTRUCTION_SECONDS - self._compiling_seconds

    def _can_translate(self, block: KnownBlock) -> bool:
        is_current = self._code.blocks.get(block.address) is block and bool(block.instructions)
        return is_current and not any(block.address <= at < block.record.end for at in self._code.breakpoints)

    def _compile_all(self, candidates: list[tuple[float, HotBlocks]], everything: bool) -> bool:
        """Compile the regions that are worth it, and say whether all of those could be afforded."""
        until = self._compiling_seconds + _LONGEST_REVIEW_SECONDS
        for waste, region in candidates:
            if self._compiling_seconds > until and not everything:
                self._machine.reference.review_at = 0
                break
            cost = _UNIT_SECONDS + _COMPILE_SECONDS * region.size
            again = max(self._compilations[block] for block in region.blocks)
            if everything or waste >= cost * _WORTH * 2**again:
                if cost > self._allowance() and not everything:
                    return False
                self._compile(region)
        return True

    def _candidates(self, least_heat: float) -> list[tuple[float, HotBlocks]]:
        """The regions that no unit covers whole, each with the time that this has cost. The most urgent come first.

        A block takes part if it has run at least `least_heat` times as often as the one that has run most.
        """
        totals, by_driver = (counts.tolist() for counts in self._code.counts())
        counts = {edge: total for edge, total in zip(self._code.edges, totals, strict=True) if total}
        runs: Counter[KnownBlock] = Counter()
        entered: Counter[KnownBlock] = Counter()  # by the driver, since the block was last translated
        for edge, total in counts.items():
            runs[edge.block] += total
            entered[edge.block] += by_driver[edge.record.slot] - self._settled[edge]
        least = least_heat * max(runs.values(), default=0)
        blocks = [block for block, count in runs.items() if count >= least and self._can_translate(block)]
        found = []
        for region in regions(counts, blocks):
            waste = 0.0
            for block in region.blocks:
                if block not in self._serving or self._serving[block].mode != block.record.mode:
                    waste += entered[block] * len(block.instructions) * _INSTRUCTION_SECONDS
                    waste += (block.record.handovers - self._settled[block]) * _HANDOVER_SECONDS
            waste += sum(by_driver[edge.record.slot] - self._settled[edge] for edge in region.edges) * _EDGE_SECONDS
            if waste:
                found.append((waste, region))
        return sorted(found, key=lambda pair: -pair[0] / pair[1].size)

    def _compile(self, region: HotBlocks) -> None:
        from harness.emulator.llvm import cache, compiler, frame, unit

        started = time.thread_time()
        mode = region.blocks[0].record.mode
        # Where a unit has given way inside a block, the next block is reached from outside.
        resumed = [edge.block for edge in region.edges if self._is_built_in(edge, mode) and self._driver_runs(edge)]
        entries = list(dict.fromkeys([*region.entries, *resumed]))
        source = unit.translate(
            frame.Frame(self._code.core, self._memory, mode, *self._shows_flags), entries, region.edges
        )
        edges = [(edge.before.address, edge.block.address, edge.taken) for edge in region.edges]
        ram_code = {block.address: block.ram_code for block in region.blocks if block.ram_code}
        shape = mode, set(source.entries), set(edges), ram_code
        if not any(shape == (old.mode, set(old.entries), set(old.edges), old.ram_code) for old in self._shelf.units):
            compiled = compiler.compile_unit(source.text)
            self._shelf.add(
                cache.Unit(mode, source.entries, edges, source.exits, ram_code, source.margin, source.hints, compiled)
            )
            self._install(self._shelf.units[-1])
        self._compilations.update(region.blocks)
        self._settle(region.blocks)
        self._compiling_seconds += time.thread_time() - started

    def _is_built_in(self, edge: KnownEdge, mode: int) -> bool:
        key = edge.before.address, edge.block.address, edge.taken
        return any(
            unit.mode == mode and edge.block.address in unit.blocks and key in unit.edges for unit in self._installed
        )

    def _driver_runs(self, edge: KnownEdge) -> bool:
        return self._code.driver_count(edge) > self._settled[edge]

    def _settle(self, blocks: Collection[KnownBlock]) -> None:
        for block in blocks:
            self._settled[block] = block.record.handovers
        inside = set(blocks)
        for edge in self._code.edges:
            if edge.block in inside:
                self._settled[edge] = self._code.driver_count(edge)

    def _install(self, unit: "Unit") -> None:
        """Have the unit serve its entries, if it fits the machine and one of them has been reached in its mode."""
        code = self._code
        if not any(
            address in code.blocks and code.blocks[address].record.mode == unit.mode for address in unit.entries
        ):
            return
        known = self._installed.get(unit)
        if known is None or any(code.blocks.get(address) is not block for address, block in known.blocks.items()):
            known = self._learn(unit)
        if known is None or not all(map(self._can_translate, known.blocks.values())):
            return
        for number, address in enumerate(unit.entries):
            block = known.blocks[address]
            if block.record.mode not in (unit.mode, _NOT_ENTERED):
                continue
            exits = address_of(known.exits)
            block.record.entry = UnitEntry(
                unit.loaded.address, number, unit.mode, unit.margin, known.first_slot, known.first_hint, exits
            )
            self._serving[block] = unit

    def _learn(self, unit: "Unit") -> _Installed | None:
        """Decode and price what the unit holds, so that the reference engine can take over anywhere in it."""
        code = self._code
        if any(self._memory.read(address, len(data)) != data for address, data in unit.ram_code.items()):
            return None
        try:
            blocks = {address: code.block(address) for address in unit.blocks}
        except Stopped:
            return None
        if any(blocks[address].ram_code != data for address, data in unit.ram_code.items()):
            return None
        edges = [code.edge(blocks[before], address, taken) for before, address, taken in unit.edges]
        exits = (Exit * len(unit.exits))()
        for number, (address, step, pc, taken) in enumerate(unit.exits):
            block = blocks[address]
            exits[number] = Exit(pc, address_of(block.record), 0 if step is None else block.step_at(step), taken)
        self._installed[unit] = _Installed(blocks, code.add_counters(edges), self._memory.add_hints(unit.hints), exits)
        if self._machine.meter.seen:
            code.list_unseen()
        self._settle(blocks.values())
        self.installs += 1
        return self._installed[unit]
