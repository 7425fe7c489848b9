"""What an edge costs: the cycles that are fixed, and the probes that add the rest while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from harness.emulator import wait_states
from harness.emulator.memory import Memory
from harness.emulator.probes import Probe, Prober
from harness.emulator.records import Check
from harness.firmware.cores import Core
from harness.timing import timing_for
from harness.timing.hazard3 import Hazard3, loops_back
from harness.timing.instruction import Instruction
from harness.timing.model import Cost, divide_cost

Code = Sequence[Instruction]

# For EQ, CS, MI, VS, HI, GE and GT, bit NZCV says whether it holds (DDI 0403E, A7.3). The odd ones are their opposites.
_CONDITIONS = (0xF0F0, 0xCCCC, 0xFF00, 0xAAAA, 0x0C0C, 0xAA55, 0x0A05)

# Finding out where a pointer points takes as long as running a short block, so it must be worth this many cycles.
# A loop of one block finds out only once, and there any number will do.
_WORTH_A_PROBE = 3


@dataclass
class Price:
    charges: list[tuple[int, int]] = field(default_factory=list)  # an instruction's address, and fixed cycles
    early: list[Probe] = field(default_factory=list)  # for the block's start
    hooked: list[tuple[int, Probe]] = field(default_factory=list)  # for a code hook at an address
    reads: dict[int, list[Probe]] = field(default_factory=dict)  # for code hooks, but only in this block
    fetches: list[Probe] = field(default_factory=list)  # for the block's start, after all others
    repeats: bool = False  # it goes round a loop, and data in flash adds what it added on the way in


class Prices:
    def __init__(self, core: Core, memory: Memory, machine: Any) -> None:
        self._timing = timing_for(core)
        self._memory, self._ids = memory, memory.layout.isa.ids
        self.literal = partial(_literal, memory)
        self.prober = Prober(memory.layout.isa, self.literal)
        self._flash = None
        if core.flash.wait_states:
            self._flash = wait_states.new_state(core.flash, self._timing.queue_bytes, memory.flash_bytes)
            machine["flash"] = self._flash[0].ctypes.data

    def of_edge(self, before: Code, block: Code, address: int) -> Price:
        """The way from `before` to `block` at `address`. One is empty at a call's start, the other at its end."""
        last = before[-1] if before and before[-1].is_branch else None
        follows = bool(before) and address == before[-1].end
        taken = last is not None and not (follows and (last.condition is not None or last.name.startswith("cb")))
        if not (taken or follows):  # as into an interrupt handler
            before = ()
        price = Price()
        if not (before or block):
            return price

        pointers = self.prober.loads_by_pointer(block) if self._timing.minds_where_data_lies else {}
        for probe in [probe for probe in pointers if not probe.first]:  # constants need no probe
            sites = pointers.pop(probe)
            block = _reading_flash(block, sites) if self._memory.in_flash(probe.offset) else block
        refill, costs = self._timing.costs(before, block, taken)
        if taken:
            price.charges.append((before[-1].address, refill))
        elif last and last.condition is not None and _target(last) == address:
            # Taken or not, it arrives here. Only the flags can tell.
            holds = _CONDITIONS[last.condition >> 1] ^ (0xFFFF if last.condition & 1 else 0)
            more = self._total(before, block, True) - self._total(before, block, False)
            price.early.append(Probe(Check.CONDITION_CYCLES, last.address, offset=more, value=holds))
        for instruction, cost in zip(block, costs, strict=True):
            self._add_instruction(price, instruction, cost)
        if isinstance(self._timing, Hazard3) and (outcomes := self._timing.outcomes(before, block, taken)):
            table = sum((cycles | level << 2) << 4 * number for number, (cycles, level) in enumerate(outcomes))
            site = before[-1].address if loops_back(before) else -1
            price.early.append(Probe(Check.PREDICT, site, offset=taken and site >= 0, value=table))
        if pointers:
            self._add_pointers(price, before, block, taken, pointers)
        if self._flash is not None and block:
            self._add_wait_states(price, block, costs, taken or not follows)
        return price

    def _add_instruction(self, price: Price, instruction: Instruction, cost: Cost) -> None:
        site = instruction.address
        price.charges.append((site, cost.cycles))
        if cost.if_executed:
            price.hooked.append((site, Probe(Check.CYCLES, site, value=cost.if_executed)))
        counted = self._timing.operand_cost(instruction)
        if rule := counted or divide_cost(instruction):  # a divide is watched on every core, since it may trap
            first, second = (self._ids[register] for register in instruction.sources)
            probe = Probe(Check.OPERAND_CYCLES, site, first, second, offset=counted is not None, value=rule)
            price.hooked.append((site, probe))

    def _add_pointers(self, price: Price, before: Code, block: Code, taken: bool, loads: dict[Probe, set[int]]) -> None:
        """What the loads through each pointer add if it points into flash."""
        loops = _target(block[-1]) == block[0].address
        loops = loops and {probe.first for probe in loads} <= self.prober.stepped_registers(block)
        price.repeats = loops and bool(before) and (before[0].address, len(before)) == (block[0].address, len(block))
        if price.repeats:
            return
        plain = self._total(before, block, taken)
        for probe, sites in loads.items():
            more = self._total(before, _reading_flash(block, sites), taken) - plain
            if more >= (1 if loops else _WORTH_A_PROBE):
                price.early.append(probe._replace(value=more))

    def _add_wait_states(self, price: Price, block: Code, costs: list[Cost], jumped: bool) -> None:
        early, price.reads = self.prober.read_probes(block)
        price.early += early
        to_go = sum(cost.cycles for cost in costs)
        for instruction, cost in zip(block, costs, strict=True):
            site, size = instruction.address, instruction.size
            fetched = not self._timing.queue_bytes and instruction is not block[0] and (site % 4, size) == (2, 2)
            if self._memory.in_flash(site) and not fetched:
                place = wait_states.ORIGIN + self._memory.offset_of(site)
                price.fetches.append(Probe(Check.FETCH, place, shift=size, offset=to_go - cost.wait, value=jumped))
            to_go, jumped = to_go - cost.cycles, False

    def _total(self, before: Code, block: Code, taken: bool) -> int:
        refill, costs = self._timing.costs(before, block, taken)
        return refill + sum(cost.cycles for cost in costs)


def _literal(memory: Memory, address: int) -> int | None:
    """The word there, if it cannot change."""
    return memory.read_word(address) if memory.in_flash(address) else None


def _target(instruction: Instruction) -> int | None:
    return (instruction.immediate or 0) & 0xFFFF_FFFF if instruction.name == "b" else None


def _reading_flash(block: Code, sites: set[int]) -> Code:
    return [
        replace(i, access=replace(i.access, in_flash=True)) if i.access and i.address in sites else i for i in block
    ]
