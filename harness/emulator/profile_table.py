"""The compiled side of a profile: a hash table that adds up cycles by call stack and by what they were charged for.

Both engines call `note` with all that they charge, so a profile sums to the very cycles that are reported. Python, in
profiler.py, works out the call stack whenever the table needs a new entry.
"""

import ctypes

from harness.native import Hook, NativeRecord, at, call, compiled


class ProfileEntry(NativeRecord):
    """The cycles of one edge, or of one instruction's terms, under one call stack."""

    used: int
    stack: int  # the number that the profiler has given the call stack
    what: int  # the slot of an edge, or the complement of an instruction's address
    next_stack: int  # the call stack after the edge
    count: int
    cycles: int


class ProfileTable(NativeRecord):
    """The open profile, as `Meter.profile` points to it."""

    stack: int  # the present call stack
    cycles: int  # the meter at the last note
    entries: int  # open-addressed hash table of ProfileEntry
    mask: int  # the table's length, less one
    add: int  # the C function that adds an entry for the present stack, given its `what`


_ENTRY_BYTES = ctypes.sizeof(ProfileEntry)


def entry_hash(stack: int, what: int) -> int:
    """Return where the search for an entry starts. Python and compiled code both use it."""
    return (stack * 1021 + what & 0x7FFF_FFFF) * 0x9E37_79B1 >> 16


_entry_hash = compiled(entry_hash)


@compiled
def _find(table: ProfileTable, what: int) -> ProfileEntry:
    slot = _entry_hash(table.stack, what)
    while True:
        entry: ProfileEntry = at(table.entries + (slot & table.mask) * _ENTRY_BYTES, ProfileEntry)
        if not entry.used or (entry.what == what and entry.stack == table.stack):
            return entry
        slot += 1


@Hook
def note(address: int, what: int, cycles: int) -> int:
    """Put all cycles since the last note down to `what`. `address` is the table's, and `cycles` the meter's count."""
    table = at(address, ProfileTable)
    if not _find(table, what).used:
        call(table.add, (what,))
    entry = _find(table, what)
    entry.count += 1
    entry.cycles += cycles - table.cycles
    table.stack = entry.next_stack
    table.cycles = cycles
    return 0
