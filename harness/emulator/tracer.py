"""Hooks that stand in for the meter's while a profile is taken. They run the meter, and note what it has added.

They keep one entry per edge and call stack. Python works out the stack when an entry is new.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.emulator import meter, records
from harness.emulator.edges import Edges
from harness.emulator.native import at, compiled, external, hook
from harness.emulator.records import HOOKED, MACHINE, Stop
from harness.firmware.image import Image
from harness.profile import Stack

_ENTRY = records.record("stack previous block next_stack count cycles")
_TRACE = records.record("machine stack cycles entries mask")
_ENTRY_BYTES = _ENTRY.itemsize
_DEEPEST = 64

_tracers: dict[int, "Tracer"] = {}  # by the address of their record


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _on_new_entry(trace: int, previous: int, block: int) -> None:
    tracer = _tracers[trace]
    try:
        tracer.add(previous, block)
    except BaseException as error:  # ctypes would print it and carry on
        tracer.fail(error)


_new_entry = external(
    "harness_new_entry", ctypes.cast(_on_new_entry, ctypes.c_void_p).value, "void(int64, int64, int64)"
)
_meter_block = external("harness_meter_block", meter.on_block, "void(int64, int64, uint32, int64)")
_meter_instruction = external("harness_meter_instruction", meter.on_instruction, "void(int64, int64, uint32, int64)")
_edge_slot = compiled(records.edge_slot)


@compiled
def _find(trace: Any, previous: int, block: int) -> Any:
    slot = _edge_slot(previous + trace.stack, block, trace.mask)
    while True:
        entry = at(trace.entries + slot * _ENTRY_BYTES, _ENTRY)
        if entry.block == 0 or (entry.block == block and entry.previous == previous and entry.stack == trace.stack):
            return entry
        slot = slot + 1 & trace.mask


@compiled
def _note(data: int, previous: int, block: int) -> None:
    trace = at(data, _TRACE)
    if _find(trace, previous, block).block == 0:
        _new_entry(data, previous, block)
    entry, cycles = _find(trace, previous, block), at(trace.machine, MACHINE).cycles
    entry.count += 1
    entry.cycles += cycles - trace.cycles
    trace.stack, trace.cycles = entry.next_stack, cycles


@hook("void(int64, int64, uint32, int64)")
def on_block(uc: int, address: int, size: int, data: int) -> None:
    machine = at(at(data, _TRACE).machine, MACHINE)
    previous = machine.previous
    _meter_block(uc, address, size, machine.address)
    if machine.stop == Stop.NONE or machine.stop == Stop.DONE:  # or else the block was not entered
        _note(data, previous, address | np.int64(size) << 32)


@hook("void(int64, int64, uint32, int64)")
def on_instruction(uc: int, address: int, size: int, data: int) -> None:
    _meter_instruction(uc, address, size, at(data, _TRACE).machine)
    _note(data, HOOKED, address | 1 << 32)


class Tracer:
    def __init__(
        self, image: Image, edges: Edges, machine: Any, home: int, fail: Callable[[BaseException], None]
    ) -> None:
        """`home` is the address that calls return to."""
        self._image, self._edges, self._home, self.fail = image, edges, home, fail
        self._record = np.zeros(1, _TRACE)
        self._trace: Any = self._record[0]
        self._trace["machine"], self._trace["cycles"] = machine["address"], machine["cycles"]
        self.address = int(self._record.ctypes.data)
        self._stacks: dict[Stack, int] = {(): 0}
        self._by_number: list[Stack] = [()]
        self._charges: dict[tuple[int, int], list[tuple[int, int]]] = {}  # the engine may forget them meanwhile
        self._names: dict[int, str] = {}
        self._used = 0
        self._allocate(1 << 12)
        _tracers[self.address] = self

    def add(self, previous: int, block: int) -> None:
        number, address = int(self._trace["stack"]), block & 0xFFFF_FFFF
        stack = self._by_number[number]
        if previous != HOOKED:
            self._charges[previous, block] = self._edges.charges[previous, block]
            stack = () if address == self._home else self._entered(stack, previous, address)
        if stack not in self._stacks:
            self._stacks[stack] = len(self._by_number)
            self._by_number.append(stack)
        self._used += 1
        if 4 * self._used > len(self._table):
            rows = self._table[self._table["block"] != 0].tolist()
            self._allocate(4 * len(self._table))
            for row in rows:
                self._insert(row)
        self._insert((number, previous, block, self._stacks[stack], 0, 0))

    def close(self) -> None:
        del _tracers[self.address]

    def samples(self) -> Counter[tuple[Stack, int]]:
        """The cycles of each instruction, under each stack."""
        samples: Counter[tuple[Stack, int]] = Counter()
        for before, previous, block, after, count, cycles in self._table[self._table["block"] != 0].tolist():
            start, end = block & 0xFFFF_FFFF, (block & 0xFFFF_FFFF) + (block >> 32)
            shares = [(address, count * cost) for address, cost in self._charges.get((previous, block), ())]
            # What was added at run time, such as a divide's cycles or a wait for flash, goes to the first instruction.
            first = shares[0][0] if start == self._home and shares else start
            for address, share in [*shares, (first, cycles - sum(share for _, share in shares))]:
                if share:
                    stack = self._by_number[after if start <= address < end else before]
                    samples[self._ending_in(stack, self._name(address)), address] += share
        return samples

    def _entered(self, stack: Stack, previous: int, address: int) -> Stack:
        """The start of a function is a call, also as a tail call. Anywhere else in a caller is a return."""
        if previous > 0 and stack:  # an interrupt's handler may still be on top
            stack = self._ending_in(stack, self._name((previous & 0xFFFF_FFFF) + (previous >> 32) - 1))
        name, symbol = self._name(address), self._image.function_at(address)
        is_call = symbol is not None and symbol.address == address and stack[-1:] != (name,)
        return (*stack, name) if is_call and len(stack) < _DEEPEST else self._ending_in(stack, name)

    @staticmethod
    def _ending_in(stack: Stack, name: str) -> Stack:
        return stack[: len(stack) - stack[::-1].index(name)] if name in stack else (*stack, name)

    def _name(self, address: int) -> str:
        if address not in self._names:
            symbol = self._image.function_at(address)
            self._names[address] = symbol.display_name if symbol else "unknown code"
        return self._names[address]

    def _allocate(self, slots: int) -> None:
        self._table = np.zeros(slots, _ENTRY)
        self._trace["entries"], self._trace["mask"] = self._table.ctypes.data, slots - 1

    def _insert(self, row: tuple[int, ...]) -> None:
        mask = len(self._table) - 1
        slot = records.edge_slot(row[1] + row[0], row[2], mask)
        while self._table["block"][slot]:
            slot = slot + 1 & mask
        self._table[slot] = row
