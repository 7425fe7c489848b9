"""The table of edges that the meter reads: what each costs, and what to check on it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.emulator.hook_ranges import HookRanges
from harness.emulator.isa import Block, Decoder
from harness.emulator.memory import Memory
from harness.emulator.prices import Prices
from harness.emulator.probes import Probe
from harness.emulator.records import (
    CPACR,
    EDGE,
    FORGOTTEN,
    FPU_ACCESS,
    HOOKED,
    NOWHERE,
    PROBE,
    WRITE,
    Check,
    Stopped,
    edge_slot,
)
from harness.firmware.cores import Core
from harness.timing.instruction_sets import refusal


class Edges:
    def __init__(self, core: Core, memory: Memory, machine: Any) -> None:
        self._core, self._isa = core, memory.layout.isa
        self._prices = Prices(core, memory, machine)
        self._memory = memory
        self._machine = machine
        self.hooked: dict[int, dict[Check, Probe]] = defaultdict(dict)
        self.blocks: dict[int, Block] = {}
        self._runs: Counter[tuple[int, ...]] = Counter()  # that the table no longer counts
        self._allocate(1)
        self.clear()

    def clear(self) -> None:
        self.forget_counts()
        # The last block's branch is still to be paid for. It stays, under a key that no block can have.
        last = self.blocks.get(int(self._machine["previous"]))
        self.blocks = {FORGOTTEN: last} if last else {}
        self._machine["previous"] = FORGOTTEN if last else NOWHERE
        self.hooked.clear()
        self._ranges = HookRanges()
        self.traps_unaligned = self._isa.checks_alignment(self._core, self._memory.read_word)
        self._ram_code: dict[int, Array] = {}
        self._probes: dict[tuple[int, int], Array] = {}  # the table holds only their addresses
        self.charges: dict[tuple[int, int], list[tuple[int, int]]] = {}  # each edge's fixed cycles, by instruction
        self._allocate(1 << 10)

    def forget_counts(self) -> None:
        self._runs += self._counted()
        self._table["count"] = 0

    def runs(self) -> Counter[int]:
        """How often each instruction has been reached, by address."""
        found: Counter[int] = Counter()
        for block, count in (self._runs + self._counted()).items():
            found.update(dict.fromkeys(block, count))
        return found

    def _counted(self) -> Counter[tuple[int, ...]]:
        found: Counter[tuple[int, ...]] = Counter()
        for key, count in self._table[self._table["count"] > 0][["block", "count"]].tolist():
            found[tuple(instruction.address for instruction in self.blocks[key])] += count
        return found

    def constants(self) -> set[int]:
        """The immediates and literals in the blocks that have been counted, as unsigned words."""
        found = set()
        for key in self._table["block"][self._table["count"] > 0].tolist():
            for instruction in self.blocks[key]:
                if instruction.literal_address is not None:
                    found.add(self._prices.literal(instruction.literal_address))
                elif not (instruction.is_branch or instruction.access):
                    found.add(instruction.immediate)
        return {value & 0xFFFF_FFFF for value in found if value is not None}

    def outdated(self) -> bool:
        """Whether the firmware has changed the alignment rule, or code in RAM, since the table was made."""
        return self.traps_unaligned != self._isa.checks_alignment(self._core, self._memory.read_word) or any(
            self._memory.read(block & 0xFFFF_FFFF, len(code)) != code.tobytes()
            for block, code in self._ram_code.items()
        )

    def learn(self, previous: int, key: int, decode: Decoder, add_hook: Callable[[int, int], None]) -> None:
        """Add the edge between two blocks. `add_hook` is given the first and last address of each new code hook."""
        address = key & 0xFFFF_FFFF
        block = self.blocks[key] = self.blocks.get(key) or self._decode(key, decode)
        returning = address == self._memory.return_address
        before = self.blocks.get(previous, ())
        if before and before[0].address == self._memory.return_address:
            before = ()

        early = []
        if key in self._ram_code:
            code, host = self._ram_code[key], self._memory.host_address(address)
            early.append(Probe(Check.SAME_CODE, address, shift=len(code), offset=host, value=code.ctypes.data))
        price = self._prices.of_edge(before, () if returning else block, address)
        self.charges[previous, key] = price.charges
        cycles, early, hooked = sum(cycles for _, cycles in price.charges), early + price.early, price.hooked
        if returning:
            self._put(previous, key, cycles, 0, [*early, Probe(Check.NEXT_ROW, address)])
            return

        if floating := next((instruction for instruction in block if instruction.is_float), None):
            probe = Probe(Check.FPU_ON, floating.address)
            if self._memory.read_word(CPACR) & FPU_ACCESS:
                early.append(probe)
            else:  # the block itself may turn it on
                hooked.append((floating.address, probe))
        if block[-1].name == "yield":
            early.append(Probe(Check.YIELD, address, value=block[-1].end))

        more_early, more_hooked = self._prices.prober.memory_probes(block, self.traps_unaligned)
        more_hooked += [(i.address, Probe(Check.SERVE, i.address)) for i in block if i.name in self._isa.served]
        self._put(previous, key, cycles, len(block), early + more_early + price.fetches, price.repeats)
        for first, last in self._ranges.cover(block, {*price.reads, *(site for site, _ in hooked + more_hooked)}):
            add_hook(first, last)
        for site, probes in price.reads.items():
            self._put(-key, site | 1 << 32, 0, 0, probes)
        for site, probe in hooked + more_hooked:
            self.hooked[site][probe.check] = probe
            self._put(HOOKED, site | 1 << 32, 0, 0, list(self.hooked[site].values()))

    def _decode(self, key: int, decode: Decoder) -> Block:
        address, size = key & 0xFFFF_FFFF, key >> 32
        if not self._memory.holds_code(address):
            raise Stopped(f"jump to {address:#010x}, which is empty flash")
        code = self._memory.read(address, size)
        block = decode(code, address)
        for instruction in block:
            if reason := refusal(self._core, instruction):
                raise Stopped(f"the core refuses the instruction `{instruction.text}`: {reason}", instruction.address)
        end = block[-1].end if block else address
        if not self._memory.holds_code(address + size - 1):
            raise Stopped("the code runs on into empty flash", block[-1].address if block else None)
        if end != address + size or not block:
            rest = code[end - address :][:4] or self._memory.read(end, 2)
            raise Stopped(f"{self._isa.unknown} instruction (bytes {rest.hex(' ')})", end)
        if block[0].name == "b" and block[0].condition is None and (block[0].immediate or 0) & 0xFFFF_FFFF == address:
            raise Stopped("hang: endless loop (a branch to itself)", address)
        if self._memory.permissions(address) & WRITE:
            self._ram_code[key] = np.frombuffer(code, np.uint8)
        return block

    def _put(
        self, previous: int, block: int, cycles: int, instructions: int, probes: list[Probe], repeats: bool = False
    ) -> None:
        self._probes[previous, block] = array = np.array(list(map(tuple, probes)), PROBE)
        if 16 * len(self._probes) > len(self._table):  # few collisions, since the meter's fast path tries one slot
            rows = self._table[self._table["block"] != 0].tolist()
            self._allocate(4 * len(self._table))
            for row in rows:
                self._insert(row)
        start = array.ctypes.data
        self._insert((previous, block, cycles, instructions, start, start + array.nbytes, 0, -repeats))

    def _allocate(self, slots: int) -> None:
        self._table = np.zeros(slots, EDGE)
        self._machine["edges"], self._machine["edge_mask"] = self._table.ctypes.data, slots - 1

    def _insert(self, row: tuple[int, ...]) -> None:
        mask = len(self._table) - 1
        slot = edge_slot(row[0], row[1], mask)
        while self._table[slot].item()[:2] not in ((0, 0), row[:2]):
            slot = slot + 1 & mask
        self._table[slot] = row
