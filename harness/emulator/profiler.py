"""Add up cycles by edge and call stack while a profile is open.

Both engines call `note` with all that they charge, so a profile sums to the very cycles that are reported. It keeps
one tally for each edge under each stack, and Python works out the stack when a tally is new.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from harness.firmware.image import Image
from harness.native import Hook, NativeRecord, address_of, at, call, compiled
from harness.target.profile import CallStack

if TYPE_CHECKING:
    from harness.emulator.code import Code, KnownEdge

_DEEPEST = 64  # frames of a stack
_NEW_TALLY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class _Tally(NativeRecord):
    used: int
    stack: int  # by its number
    what: int  # the slot of an edge, or the complement of an instruction's address
    next_stack: int
    count: int
    cycles: int


class _Profile(NativeRecord):
    stack: int
    cycles: int  # the meter at the last note
    tallies: int  # open-addressed hash table
    mask: int
    add: int  # the C function that adds a tally


_TALLY_BYTES = ctypes.sizeof(_Tally)


def _hash(stack: int, what: int) -> int:
    return (stack * 1021 + what & 0x7FFF_FFFF) * 0x9E37_79B1 >> 16


_compiled_hash = compiled(_hash)


@compiled
def _find(profile: _Profile, what: int) -> _Tally:
    slot = _compiled_hash(profile.stack, what)
    while True:
        tally: _Tally = at(profile.tallies + (slot & profile.mask) * _TALLY_BYTES, _Tally)
        if not tally.used or (tally.what == what and tally.stack == profile.stack):
            return tally
        slot += 1


@Hook
def note(address: int, what: int, cycles: int) -> int:
    """Put all cycles since the last note down to `what`. `cycles` is the meter's count."""
    profile = at(address, _Profile)
    if not _find(profile, what).used:
        call(profile.add, (what,))
    tally = _find(profile, what)
    tally.count += 1
    tally.cycles += cycles - profile.cycles
    profile.stack = tally.next_stack
    profile.cycles = cycles
    return 0


class Profiler:
    def __init__(self, image: Image, code: "Code", cycles: int, fail: Callable[[BaseException], None]) -> None:
        """`cycles` is the meter's count now, and `fail` takes an exception that must end the run."""
        self._image = image
        self._code = code
        self._fail = fail
        self._numbers: dict[CallStack, int] = {(): 0}
        self._stacks: list[CallStack] = [()]
        self._names: dict[int, str] = {}
        self._used = 0
        self._callback = _NEW_TALLY(self._add)
        self._record = _Profile(cycles=cycles, add=ctypes.cast(self._callback, ctypes.c_void_p).value)
        self._table = (_Tally * 0)()
        self._grow(1 << 12)
        self.address = address_of(self._record)

    def samples(self) -> Counter[tuple[CallStack, int]]:
        """The cycles of each instruction, under each stack."""
        samples: Counter[tuple[CallStack, int]] = Counter()

        def add(stack: int, address: int, cycles: int) -> None:
            if cycles:
                samples[_ending_in(self._stacks[stack], self._name(address)), address] += cycles

        for tally in (tally for tally in self._table if tally.used):
            if tally.what < 0:
                add(tally.stack, ~tally.what, tally.cycles)
                continue
            edge = self._code.edges[tally.what]
            branches = len(edge.price.charges) - len(edge.block.instructions)  # the first charge may be the branch's
            for number, (address, cycles) in enumerate(edge.price.charges):
                add(tally.stack if number < branches else tally.next_stack, address, tally.count * cycles)
            # What the edge's terms have added, such as a wait for flash, goes to the block's first instruction.
            rest = tally.cycles - tally.count * edge.price.cycles
            if edge.block.instructions:
                add(tally.next_stack, edge.block.address, rest)
            elif edge.before.instructions:
                add(tally.stack, edge.before.instructions[-1].address, rest)
        return samples

    def _add(self, what: int) -> int:
        try:
            stack = self._stacks[self._record.stack]
            stack = stack if what < 0 else self._entered(stack, self._code.edges[what])
            if stack not in self._numbers:
                self._numbers[stack] = len(self._stacks)
                self._stacks.append(stack)
            self._used += 1
            if 4 * self._used > len(self._table):
                self._grow(4 * len(self._table))
            self._insert(_Tally(used=1, stack=self._record.stack, what=what, next_stack=self._numbers[stack]))
        except BaseException as error:  # ctypes would print it and carry on
            self._fail(error)
        return 0

    def _entered(self, stack: CallStack, edge: "KnownEdge") -> CallStack:
        """The start of a function is a call, also as a tail call. Anywhere else in a caller is a return."""
        if not edge.block.instructions:
            return ()
        if edge.before.instructions and stack:  # an interrupt's handler may still be on top
            stack = _ending_in(stack, self._name(edge.before.instructions[-1].address))
        address = edge.block.address
        name = self._name(address)
        symbol = self._image.function_at(address)
        is_call = symbol is not None and symbol.address == address and stack[-1:] != (name,)
        return (*stack, name) if is_call and len(stack) < _DEEPEST else _ending_in(stack, name)

    def _name(self, address: int) -> str:
        if address not in self._names:
            symbol = self._image.function_at(address)
            self._names[address] = self._image.names.unique(symbol) if symbol else "unknown code"
        return self._names[address]

    def _grow(self, slots: int) -> None:
        old = self._table
        self._table = (_Tally * slots)()
        self._record.tallies = address_of(self._table)
        self._record.mask = slots - 1
        for tally in old:
            if tally.used:
                self._insert(tally)

    def _insert(self, tally: _Tally) -> None:
        slot = _hash(tally.stack, tally.what)
        while self._table[slot & self._record.mask].used:
            slot += 1
        self._table[slot & self._record.mask] = tally


def _ending_in(stack: CallStack, name: str) -> CallStack:
    return stack[: len(stack) - stack[::-1].index(name)] if name in stack else (*stack, name)
