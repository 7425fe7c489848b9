"""Let one machine use compiled units. To install a unit is to point the records of its entry blocks at it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.emulator.code import Code, KnownBlock, KnownEdge
from harness.emulator.machine import Exit, Machine, Stopped, UnitEntry
from harness.emulator.memory import Memory
from harness.native import address_of

if TYPE_CHECKING:  # a short run never needs the module
    from harness.emulator.llvm.cache import EdgeKey, Unit

_NOT_ENTERED = -1  # as a block's mode


@dataclass
class _Bound:
    """What ties a unit, which any machine can share, to this machine."""

    blocks: dict[int, KnownBlock]  # by address
    first_slot: int  # of its counters
    first_hint: int
    exits: Any  # a C array of Exit


class Installer:
    """The units that one machine uses."""

    def __init__(self, code: Code, memory: Memory, machine: Machine) -> None:
        self._code = code
        self._memory = memory
        self._machine = machine
        self._bound: dict[Unit, _Bound] = {}
        self._serving: dict[KnownBlock, Unit] = {}  # the unit that the driver calls for each entry block

    def install(self, unit: "Unit") -> list[KnownBlock]:
        """Have the unit serve its entries, if it fits the machine and one of them has been reached in its mode.

        Return the unit's blocks if it is new to the machine, and otherwise none.
        """
        known = self._code.blocks
        if not any(address in known and known[address].record.mode == unit.mode for address in unit.entries):
            return []
        old = self._bound.get(unit)
        is_current = old is not None and all(known.get(address) is block for address, block in old.blocks.items())
        bound = old if is_current else self._bind(unit)
        if bound is None:
            return []
        if all(map(self.can_translate, bound.blocks.values())):
            self._point_entries_at(unit, bound)
        return [] if is_current else list(bound.blocks.values())

    def withdraw(self, blocks: Collection[KnownBlock]) -> None:
        """Stop using the units that hold any of these blocks."""
        addresses = {block.address for block in blocks}
        for block, unit in list(self._serving.items()):
            if not unit.blocks.isdisjoint(addresses):
                block.record.entry.function = 0
                del self._serving[block]

    def can_translate(self, block: KnownBlock) -> bool:
        """Return whether a unit may hold the block: it has instructions, is up to date and has no breakpoint."""
        if self._code.blocks.get(block.address) is not block or not block.instructions:
            return False
        return not any(block.address <= address < block.record.end for address in self._code.breakpoints)

    def serves(self, block: KnownBlock) -> bool:
        """Return whether a unit starts at the block, in the mode in which that was last entered."""
        return block in self._serving and self._serving[block].mode == block.record.mode

    def has_built_in(self, edge: KnownEdge, mode: int) -> bool:
        key = key_of(edge)
        return any(
            unit.mode == mode and edge.block.address in unit.blocks and key in unit.edges for unit in self._bound
        )

    def _bind(self, unit: "Unit") -> _Bound | None:
        """Decode and price what the unit holds, so that the reference engine can take over anywhere in it.

        Return None if the machine's code is not what the unit was translated from.
        """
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
        for number, point in enumerate(unit.exits):
            block = blocks[point.block]
            step = 0 if point.step is None else block.step_at(point.step)
            exits[number] = Exit(pc=point.pc, block=address_of(block.record), step=step, taken=point.taken)
        self._bound[unit] = _Bound(blocks, code.add_counters(edges), self._memory.add_hints(unit.hint_count), exits)
        if self._machine.meter.seen:  # a search is under way, which must watch the new counters too
            code.list_unseen()
        return self._bound[unit]

    def _point_entries_at(self, unit: "Unit", bound: _Bound) -> None:
        for number, address in enumerate(unit.entries):
            block = bound.blocks[address]
            if block.record.mode in (unit.mode, _NOT_ENTERED):
                block.record.entry = UnitEntry(
                    function=unit.loaded.address,
                    number=number,
                    mode=unit.mode,
                    margin=unit.margin,
                    first_slot=bound.first_slot,
                    first_hint=bound.first_hint,
                    exits=address_of(bound.exits),
                )
                self._serving[block] = unit


def key_of(edge: KnownEdge) -> "EdgeKey":
    return edge.before.address, edge.block.address, edge.taken
