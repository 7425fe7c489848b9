"""Keep track of the call stack while a profile is open, and share the cycles out among the instructions."""

import ctypes
from collections import Counter
from collections.abc import Callable

from harness.emulator.code import Code, KnownEdge
from harness.emulator.profile_table import ProfileEntry, ProfileTable, entry_hash
from harness.firmware.image import Image
from harness.native import address_of
from harness.target.profile import CallStack

_MOST_FRAMES = 64  # of a call stack
_FIRST_SLOTS = 1 << 12
_SLOTS_PER_ENTRY = 4
_ADD_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class Profiler:
    """The owner of the table of profile_table.py, which compiled code finds at `address`."""

    def __init__(self, image: Image, code: Code, cycles: int, fail: Callable[[BaseException], None]) -> None:
        """`cycles` is the meter's count now, and `fail` takes an exception that must end the run."""
        self.users = 0  # the open profiles that share it, as when a failed budget takes one inside the user's
        self._image = image
        self._code = code
        self._fail = fail
        self._stacks: list[CallStack] = [()]  # by number
        self._numbers: dict[CallStack, int] = {(): 0}
        self._names: dict[int, str] = {}  # of the function that holds an address
        self._used = 0
        self._callback = _ADD_ENTRY(self._add)
        self._table = ProfileTable(cycles=cycles, add=ctypes.cast(self._callback, ctypes.c_void_p).value)
        self._entries = (ProfileEntry * 0)()
        self._grow(_FIRST_SLOTS)
        self.address = address_of(self._table)

    def samples(self) -> Counter[tuple[CallStack, int]]:
        """Return the cycles so far, by call stack and instruction address."""
        samples: Counter[tuple[CallStack, int]] = Counter()

        def add(stack: int, address: int, cycles: int) -> None:
            if cycles:
                samples[_ending_in(self._stacks[stack], self._name(address)), address] += cycles

        for entry in self._entries:
            if not entry.used:
                continue
            if entry.what < 0:
                add(entry.stack, ~entry.what, entry.cycles)
                continue
            edge = self._code.edges[entry.what]
            of_branch = len(edge.branch_charges)
            for number, (address, cycles) in enumerate(edge.price.charges):
                add(entry.stack if number < of_branch else entry.next_stack, address, entry.count * cycles)
            # What the edge's terms have added, such as a wait for flash, goes to the block's first instruction.
            rest = entry.cycles - entry.count * edge.price.cycles
            if edge.block.instructions:
                add(entry.next_stack, edge.block.address, rest)
            elif edge.before.instructions:
                add(entry.stack, edge.before.instructions[-1].address, rest)
        return samples

    def _add(self, what: int) -> int:
        try:
            stack = self._stacks[self._table.stack]
            if what >= 0:
                stack = self._stack_after(stack, self._code.edges[what])
            if stack not in self._numbers:
                self._numbers[stack] = len(self._stacks)
                self._stacks.append(stack)
            self._used += 1
            if _SLOTS_PER_ENTRY * self._used > len(self._entries):
                self._grow(4 * len(self._entries))
            self._insert(ProfileEntry(used=1, stack=self._table.stack, what=what, next_stack=self._numbers[stack]))
        except BaseException as error:  # ctypes would print it and carry on
            self._fail(error)
        return 0

    def _stack_after(self, stack: CallStack, edge: KnownEdge) -> CallStack:
        """An edge to a function's start is a call, even as a tail call. One to elsewhere in a caller is a return."""
        if not edge.block.instructions:
            return ()
        if edge.before.instructions and stack:  # an interrupt's handler may still be on top
            stack = _ending_in(stack, self._name(edge.before.instructions[-1].address))
        address = edge.block.address
        name = self._name(address)
        symbol = self._image.function_at(address)
        is_call = symbol is not None and symbol.address == address and stack[-1:] != (name,)
        return (*stack, name) if is_call and len(stack) < _MOST_FRAMES else _ending_in(stack, name)

    def _name(self, address: int) -> str:
        if address not in self._names:
            symbol = self._image.function_at(address)
            self._names[address] = self._image.names.unique(symbol) if symbol else "unknown code"
        return self._names[address]

    def _grow(self, slots: int) -> None:
        old = self._entries
        self._entries = (ProfileEntry * slots)()
        self._table.entries = address_of(self._entries)
        self._table.mask = slots - 1
        for entry in old:
            if entry.used:
                self._insert(entry)

    def _insert(self, entry: ProfileEntry) -> None:
        slot = entry_hash(entry.stack, entry.what)
        while self._entries[slot & self._table.mask].used:
            slot += 1
        self._entries[slot & self._table.mask] = entry


def _ending_in(stack: CallStack, name: str) -> CallStack:
    """Return the stack up to the innermost call of a function, which is added if it is not there."""
    return stack[: len(stack) - stack[::-1].index(name)] if name in stack else (*stack, name)
