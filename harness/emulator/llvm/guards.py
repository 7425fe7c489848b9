"""Emit the guards of a block's accesses to memory. A guard leaves the unit unless the access lies in a window.

A window is a range of addresses in which a page allows reads, or writes: see pages.py. Accesses that lie at known
distances from each other form a group, which is guarded once, before its first. Each group has a hint in which it keeps
the window that it last fell in, so the page tables are read only when it leaves that.

An access is named by its site, which is the address of its instruction. Its predicate is the condition under which an
IT block runs it, or None if it always runs.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from harness.emulator import pages
from harness.emulator.llvm.frame import SCRATCH, Frame
from harness.emulator.llvm.ir import Terms, Value, signed_word

_READ_GROUP_BYTES = 2048  # the most that a group of loads may span

# The offsets of the fields in a group's hint.
_START = 0  # of the window
_SPAN = 4  # the number of addresses in the window at which the group may start
_DISTANCE = 8  # from guest addresses to the host's


@dataclass
class Group:
    """Accesses that share one guard."""

    first: Value  # the address of the first access
    writes: bool
    low: int  # the group covers the bytes from `first + low` up to `first + high`
    high: int
    host: str = ""  # the host's pointer for `first`
    hint: str = ""  # the pointer to its hint
    in_flash: Value | None = None  # the same for all of it, as it lies in one window; None if that does not matter

    def distance_to(self, address: Value) -> int:
        """Return the bytes from `first` to an address with the same terms."""
        return signed_word(address.offset - self.first.offset)

    def admits(self, address: Value, nbytes: int, writes: bool, may_grow: bool) -> bool:
        """Return whether the group covers an access, after growing if it must and may."""
        if address.terms != self.first.terms:
            return False
        start = self.distance_to(address)
        low = min(self.low, start)
        high = max(self.high, start + nbytes)
        if (low, high) == (self.low, self.high):
            return self.writes or not writes
        # Only stores widen a write window, so a group of stores must not take in a load beside them.
        most_bytes = pages.GROUP_BYTES if writes else _READ_GROUP_BYTES
        if not may_grow or self.writes != writes or high - low > most_bytes:
            return False
        self.low = low
        self.high = high
        return True


@dataclass
class Proofs:
    """What is known to hold in every lap of a loop, by site, and so needs no guard there."""

    # The groups that stay in one window, each with the distance from its addresses to the host's.
    distances: Mapping[int, Value] = field(default_factory=dict)
    aligned: Collection[int] = ()
    in_flash: Mapping[int, Value | None] = field(default_factory=dict)  # `Group.in_flash` of the same groups


class Guards:
    """The guards of one block. `leave_if` emits a way out to the reference engine, before the present instruction."""

    def __init__(self, frame: Frame, leave_if: Callable[[Value], None], proofs: Proofs | None) -> None:
        # These two hold what is guarded whenever the block runs, by site.
        self.groups: dict[int, Group] = {}  # by their first access
        self.alignments: dict[int, tuple[Value, int]] = {}  # an address, and its bits that must be clear
        self._frame = frame
        self._code = frame.code
        self._leave_if = leave_if
        self._proofs = proofs or Proofs()
        self._group_of: dict[int, Group] = {}  # for each access that has joined one
        self._known_aligned: set[tuple[Terms, int, int]] = set()

    def check_alignment(self, site: int, address: Value, mask: int, predicate: Value | None) -> None:
        """Leave unless the bits of `mask` are clear in the address."""
        fact = (address.terms, address.offset & mask, mask)
        if fact in self._known_aligned:
            return
        if site not in self._proofs.aligned:
            self._leave_if(address & mask != 0)
        if predicate is None:
            self._known_aligned.add(fact)
            self.alignments[site] = (address, mask)

    def pointer(self, site: int, address: Value, nbytes: int, writes: bool, predicate: Value | None) -> str:
        """Guard an access, and return a host pointer for it. If IT skips it, the pointer can be used to no effect."""
        for group in self.groups.values():
            if group.admits(address, nbytes, writes, may_grow=predicate is None):
                pointer = self._code.at(group.host, group.distance_to(address))
                self._group_of[site] = group
                break
        else:
            group = Group(address, writes, 0, nbytes)
            self._start_group(site, group, may_be_skipped=predicate is not None)
            pointer = group.host
        if predicate is None or not writes:
            return pointer
        return self._code.emit("ptr", f"select {predicate}, ptr {pointer}, ptr {SCRATCH}").name

    def in_flash(self, site: int, address: Value) -> Value:
        """Return whether an access that has been guarded goes to flash."""
        group = self._group_of.get(site)
        if group is None or group.in_flash is None:
            return self._frame.in_flash(address)
        return group.in_flash

    def laps_within(self, group: Group, stride: int) -> Value:
        """Return how often a group that has just been guarded can move by `stride` bytes, and stay in its window."""
        room_below = group.first + group.low - self._hinted(group, "i32", _START)
        room_above = self._hinted(group, "i32", _SPAN) - room_below - 1
        room = room_above if stride > 0 else room_below
        return room.binary("udiv", abs(stride))

    def distance(self, group: Group) -> Value:
        """Return what must be added to the addresses of a group that has been guarded, to give the host's."""
        return self._hinted(group, "i64", _DISTANCE)

    def _hinted(self, group: Group, kind: str, offset: int) -> Value:
        return self._code.load(kind, self._code.at(group.hint, offset))

    def _start_group(self, site: int, group: Group, may_be_skipped: bool) -> None:
        code = self._code
        # The group's extent is known only once the whole block has been seen, so the lines that use it are callables.
        lowest = code.emit_always("i32", lambda: f"add {group.first}, {group.low}")
        is_proved = site in self._proofs.distances
        distance = self._proofs.distances[site] if is_proved else self._guard(group, lowest, may_be_skipped)
        pointer = code.at(distance.as_pointer(), lowest.zero_extend(64))
        group.host = code.emit_always("ptr", lambda: f"getelementptr i8, ptr {pointer}, i64 {-group.low}").name
        if may_be_skipped:  # then its guard vouches for no other access
            return
        self.groups[site] = group
        self._group_of[site] = group
        if is_proved:
            group.in_flash = self._proofs.in_flash[site]
        elif self._frame.core.may_wait:
            group.in_flash = self._frame.in_flash(group.first)

    def _guard(self, group: Group, lowest: Value, may_be_skipped: bool) -> Value:
        """Emit the guard of a group that starts at the address `lowest`, and return its distance to the host."""
        group.hint = self._frame.new_hint()
        start = self._hinted(group, "i32", _START)
        span = self._hinted(group, "i32", _SPAN)
        with self._code.aside((lowest - start).compare("uge", span)):
            self._look_up(group, lowest, may_be_skipped)
        return self.distance(group)

    def _look_up(self, group: Group, lowest: Value, may_be_skipped: bool) -> None:
        """Fill a group's hint from the page tables, or leave if it lies in no window."""
        code = self._code
        length = code.emit_always("i32", lambda: f"add i32 0, {group.high - group.low}")
        start, size = self._frame.window(lowest, group.writes)
        is_outside = size.compare("ult", length) | (lowest - start).compare("ugt", size - length)
        self._leave_if(is_outside)
        span = size - length + 1
        distance = self._frame.distance(lowest)
        if may_be_skipped:  # a skipped access has not left, whatever its address, so lead it to harmless memory
            scratch = code.address_of(SCRATCH)
            span = is_outside.choose(0, span)
            distance = is_outside.choose(scratch - lowest.zero_extend(64), distance)
        for offset, value in ((_START, start), (_SPAN, span), (_DISTANCE, distance)):
            code.store(value, code.at(group.hint, offset))
