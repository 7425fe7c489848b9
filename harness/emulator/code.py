"""The blocks and edges that a machine has met: decoded, priced, and laid out as records for compiled code."""

import contextlib
import ctypes
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.emulator import steps
from harness.emulator.machine import STEP_BYTES, BlockRecord, EdgeRecord, Machine, Spinning, Step, Stopped
from harness.emulator.memory import Memory, lazy_zeros
from harness.emulator.meter import edge_hash
from harness.isa.cores import Core
from harness.isa.instruction import Block, Instruction
from harness.native import address_of
from harness.timing import fetch_memo
from harness.timing.prices import InstructionTerms, Price, Prices

_FIRST_SLOTS = 256


@dataclass(eq=False)
class KnownBlock:
    """A basic block. The one that calls start from and the one that they return to have no instructions."""

    address: int
    instructions: Block = ()
    terms: list[InstructionTerms] = field(default_factory=list)
    ram_code: bytes = b""  # its bytes, if they can change
    record: BlockRecord = field(default_factory=BlockRecord)
    steps: Any = None  # the C array of Step that the record points to
    table: Any = None  # likewise, of EdgeRecord
    edges: dict[int, "KnownEdge"] = field(default_factory=dict)  # those that leave it, by their keys

    def step_at(self, number: int) -> int:
        """Return the host address of the Step for the instruction with this number."""
        return self.record.steps + number * STEP_BYTES


@dataclass(eq=False)
class KnownEdge:
    """The way from the block `before` into `block`, with its price."""

    before: KnownBlock
    block: KnownBlock
    taken: bool
    price: Price
    record: EdgeRecord
    arrays: tuple[Array | None, ...]  # that the record points to

    @property
    def branch_charges(self) -> Sequence[tuple[int, int]]:
        """The first of the price's charges, which belong to the branch and not to the block that it enters."""
        return self.price.charges[: len(self.price.charges) - len(self.block.instructions)]


class Code:
    """All the code that one machine knows, with the counts of how often it has run.

    Each edge has a counter in a numbered *slot*, which is its first, and one more for each unit that it is built into.
    """

    def __init__(self, core: Core, memory: Memory, machine: Machine) -> None:
        self.core = core
        self.prices = Prices(core, memory)
        self.blocks: dict[int, KnownBlock] = {}  # by address
        self.edges: list[KnownEdge] = []  # by slot
        self.breakpoints: frozenset[int] = frozenset()
        self._is_debugged = False
        self._memory = memory
        self._machine = machine
        self._by_record: dict[int, KnownBlock] = {}
        self._cycles_from: dict[tuple[KnownBlock, int], int] = {}
        # The Meter points to these four, and its fields say what they hold.
        self._counts: Array = np.zeros(0, np.int64)
        self._owners: Array = np.zeros(0, np.int64)
        self._unseen: Array = np.zeros(0, np.int64)
        self._seen: Array = np.zeros(0, np.uint8)
        self._earlier: Array = np.zeros(0, np.int64)  # the counts from before `_counts` was last cleared
        self._grow(_FIRST_SLOTS)
        # A count for each halfword of flash and RAM, and a second set that takes those of reruns and is never read.
        halfwords = (memory.flash_bytes + len(memory.ram)) // 2
        self._executions = lazy_zeros(8 * halfwords).view(np.int64)
        self._rerun_executions = lazy_zeros(8 * halfwords)
        self.is_counting = True
        self.set_counting(True)
        nowhere = self._register(KnownBlock(-1))
        self.blocks[memory.return_address] = self._register(KnownBlock(memory.return_address))
        machine.nowhere = machine.position.block = address_of(nowhere.record)

    @property
    def current(self) -> KnownBlock:
        """The block that the machine has entered last."""
        return self._by_record[self._machine.position.block]

    def block(self, address: int) -> KnownBlock:
        """Return the block that starts at an address, or raise Stopped if a core could not run it."""
        if address not in self.blocks:
            self.blocks[address] = self._decode(address)
        return self.blocks[address]

    def edge(self, before: KnownBlock, address: int, taken: bool) -> KnownEdge:
        """Return the edge from a block to an address, which is priced if it is new."""
        taken = taken or address != before.record.end
        if address + taken not in before.edges:
            self._learn(before, self.block(address), taken)
        return before.edges[address + taken]

    def instruction_at(self, address: int) -> Instruction | None:
        """Return the instruction at an address, if a known block holds one there."""
        blocks = (self.current, *self.blocks.values())
        return next((found for block in blocks for found in block.instructions if found.address == address), None)

    def forget(self, address: int) -> None:
        """Decode the block at an address afresh when it is next reached."""
        old = self.blocks.pop(address)
        for before in {edge.before for edge in self.edges if edge.block is old}:
            before.edges = {key: edge for key, edge in before.edges.items() if edge.block is not old}
            self._lay_out_edges(before)

    def set_breakpoints(self, addresses: Collection[int]) -> list[KnownBlock]:
        """Stop before these instructions, and no others. Return the known blocks that this changes."""
        changed = sorted(self.breakpoints.symmetric_difference(addresses))
        self.breakpoints = frozenset(addresses)
        blocks = [
            block
            for block in self.blocks.values()
            if block.instructions and bisect_left(changed, block.address) != bisect_left(changed, block.record.end)
        ]
        for block in blocks:
            block.steps[:] = self._steps_of(block)
        return blocks

    def set_debugged(self, debugged: bool) -> None:
        """Say whether the reference engine must be able to stop before every instruction, which slows it."""
        self._is_debugged = debugged
        for block in self.blocks.values():
            if block.instructions:
                block.steps[:] = self._steps_of(block)

    def cycles_from(self, site: int) -> int:
        """Return the cycles of the current block from `site` on, which were paid in advance as it was entered."""
        block = self.current
        if (block, site) not in self._cycles_from:
            charges = self.prices.of_edge((), block.instructions, False).charges
            self._cycles_from[block, site] = sum(cycles for address, cycles in charges if address >= site)
        return self._cycles_from[block, site]

    def add_counters(self, edges: list[KnownEdge]) -> int:
        """Give each edge one more counter, and return the slot of the first of them."""
        first = len(self.edges)
        if first + len(edges) > len(self._counts):
            self._grow(2 * (first + len(edges)))
        self._owners[first : first + len(edges)] = [edge.record.slot for edge in edges]
        self.edges += edges
        return first

    def counts(self) -> tuple[Array, Array]:
        """Return two arrays by an edge's first slot: how often it has run in all, and outside translated code."""
        used = len(self.edges)
        counts = self._counts[:used] + self._earlier[:used]
        return np.bincount(self._owners[:used], counts, used).astype(np.int64), counts

    def driver_count(self, edge: KnownEdge) -> int:
        """Return how often the edge has run outside translated code."""
        return int(self._counts[edge.record.slot] + self._earlier[edge.record.slot])

    def executions(self, address: int) -> int:
        """Return how often the instruction at an address, which lies in an IT block, has run and was not skipped."""
        return int(self._executions[self._halfword(address)])

    def set_counting(self, counting: bool) -> None:
        """Say whether what runs from now on counts. Rows that are run again, as for an audit, must not."""
        self._put_counts_aside()
        self.is_counting = counting
        self._machine.meter.executions = address_of(self._executions if counting else self._rerun_executions)

    def seen_edges(self) -> Array:
        """Return the first slots of the edges that the search has taken."""
        return np.flatnonzero(self._seen)

    def forget_seen(self, but: Array | None = None) -> None:
        """Count every edge as new to the search, but for those in these slots."""
        self._seen[:] = 0
        if but is not None:
            self._seen[but] = 1

    @contextlib.contextmanager
    def watching_for_new_edges(self, searching: bool) -> Iterator[None]:
        """If `searching`, have each row in the with block report how many edges it was the first to take.

        Units only count their edges. So after each row, the driver looks at the counters of those not yet seen.
        """
        meter = self._machine.meter
        if searching:
            meter.seen = address_of(self._seen)
            self._put_counts_aside()
            self.list_unseen()
        try:
            yield
        finally:
            meter.seen = meter.unseen_count = 0

    def list_unseen(self) -> None:
        """Tell the driver which of the units' counters belong to edges that the search has not taken."""
        owners = self._owners[: len(self.edges)]
        self._unseen = np.flatnonzero((owners != np.arange(len(owners))) & (self._seen[owners] == 0)).astype(np.int64)
        self._machine.meter.unseen = address_of(self._unseen)
        self._machine.meter.unseen_count = len(self._unseen)

    def constants(self) -> set[int]:
        """Return the immediates and literals in the blocks that the search has seen, as unsigned words."""
        found = set()
        for block in {self.edges[slot].block for slot in np.flatnonzero(self._seen).tolist()}:
            for instruction in block.instructions:
                if instruction.literal_address is not None:
                    found.add(self._memory.literal(instruction.literal_address))
                elif not (instruction.is_branch or instruction.access):
                    found.add(instruction.immediate)
        return {value & 0xFFFF_FFFF for value in found if value is not None}

    def _put_counts_aside(self) -> None:
        if self.is_counting:
            self._earlier += self._counts
        self._counts[:] = 0

    def _grow(self, slots: int) -> None:
        def longer(array: Array) -> Array:
            return np.concatenate([array, np.zeros(slots - len(array), array.dtype)])

        self._counts = longer(self._counts)
        self._earlier = longer(self._earlier)
        self._owners = longer(self._owners)
        self._seen = longer(self._seen)
        meter = self._machine.meter
        meter.counts = address_of(self._counts)
        meter.owners = address_of(self._owners)
        if meter.seen:
            meter.seen = address_of(self._seen)

    def _decode(self, address: int) -> KnownBlock:
        memory = self._memory
        instructions = _runnable_block(self.core, memory, address)
        end = instructions[-1].end
        block = KnownBlock(address, instructions, self.prices.of_instructions(instructions))
        block.steps = (Step * (len(instructions) + 1))(*self._steps_of(block))
        block.record.steps = address_of(block.steps)
        if not memory.in_flash(address):
            block.ram_code = memory.read(address, end - address)
            block.record.code = ctypes.cast(ctypes.c_char_p(block.ram_code), ctypes.c_void_p).value or 0
            block.record.host = memory.host_address(address)
            block.record.nbytes = end - address
        return self._register(block)

    def _steps_of(self, block: KnownBlock) -> list[Step]:
        described = steps.describe(self.core, block.instructions, block.terms, self.breakpoints, self._is_debugged)
        for instruction, step in zip(block.instructions, described, strict=False):
            if instruction.in_it:
                step.counter = 8 * self._halfword(instruction.address)
                step.has_work = True
        return described

    def _halfword(self, address: int) -> int:
        """Return an instruction's index into the counts of executions. It is 0, which is unused, in a buffer."""
        index = self._memory.offset_of(address) // 2
        return index if index < len(self._executions) else 0

    def _register(self, block: KnownBlock) -> KnownBlock:
        block.record.end = block.instructions[-1].end if block.instructions else -1
        block.record.mode = -1
        self._by_record[address_of(block.record)] = block
        self._lay_out_edges(block)
        return block

    def _learn(self, before: KnownBlock, block: KnownBlock, taken: bool) -> None:
        price = self.prices.of_edge(before.instructions, block.instructions, taken)
        by_address = np.array(price.by_address, np.int64)
        fetches = fetch_memo.edge_table(price.fetches) if price.fetches else None
        record = EdgeRecord(
            key=block.address + taken,
            block=address_of(block.record),
            slot=len(self.edges),
            cycles=price.cycles,
            instructions=len(block.instructions),
            by_address=address_of(by_address),
            by_address_count=len(by_address),
            fetches=0 if fetches is None else address_of(fetches),
        )
        if price.prediction:
            record.outcomes, record.branch, record.taken = price.prediction
        if price.guess:
            record.guess_slot, record.guess_rule = price.guess
        edge = KnownEdge(before, block, taken, price, record, (by_address, fetches))
        self.add_counters([edge])
        before.edges[record.key] = edge
        if 2 * len(before.edges) > len(before.table):
            self._lay_out_edges(before)
        else:
            _insert(before.table, record)

    @staticmethod
    def _lay_out_edges(block: KnownBlock) -> None:
        """Make the block's hash table of edges afresh, with room to spare."""
        table = (EdgeRecord * (4 << len(block.edges).bit_length()))()
        for edge in block.edges.values():
            _insert(table, edge.record)
        block.record.edges = address_of(table)
        block.record.edge_mask = len(table) - 1
        block.table = table


def _runnable_block(core: Core, memory: Memory, address: int) -> Block:
    """Decode the block at an address, or raise Stopped if the core could not get to its end."""
    isa = memory.layout.isa
    if not memory.holds_code(address):
        raise Stopped(f"jump to {address:#010x}, which is empty flash or holds no code")
    instructions, is_whole = isa.block_at(memory.read, address)
    for instruction in instructions:
        if not memory.holds_code(instruction.end - 1):
            raise Stopped("the code runs on into empty flash", instruction.address)
        if reason := isa.refusal(core, instruction):
            raise Stopped(f"the core refuses the instruction `{instruction.text}`: {reason}", instruction.address)
    end = instructions[-1].end if instructions else address
    if not is_whole and not memory.holds_code(end):
        raise Stopped("the code runs on into empty flash", instructions[-1].address)
    if not is_whole:
        shown = memory.read(end, 4).hex(" ")
        raise Stopped(f"{isa.unknown} instruction (bytes {shown}), as from __builtin_trap or a bad jump", end)
    if instructions[0].name == "b" and instructions[0].condition is None and instructions[0].target == address:
        raise Spinning("hang: endless loop (a branch to itself)", address)
    return instructions


def _insert(table: Any, record: EdgeRecord) -> None:
    slot = edge_hash(record.key)
    while table[slot % len(table)].block:
        slot += 1
    table[slot % len(table)] = record
