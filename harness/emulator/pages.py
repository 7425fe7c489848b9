"""The page tables, by which both engines guard and find every access to memory.

Each page of 4 KiB has a kind, the distance from its guest addresses to the host's, and two windows. A window is a range
of addresses, exact to the byte, and an access that starts in the page is allowed at once if it lies inside.

The read window is the whole region or buffer that the page belongs to. The write window of RAM starts empty and is
widened by the stores that miss it, so it also tells what must be copied back to undo a row.
"""

import enum

import numpy as np

from harness.emulator.machine import Machine, Stop, halt
from harness.native import Hook, at, compare, compiled, copy

PAGE_BITS = 12
PAGE = 1 << PAGE_BITS
PAGES = 1 << 32 - PAGE_BITS

# The offsets of the arrays in the tables' memory. They are staggered, or a page's entries would share one cache set.
_STAGGER = 320
DISTANCES = 0
READ_STARTS = DISTANCES + 8 * PAGES + _STAGGER
READ_SIZES = READ_STARTS + 4 * PAGES + _STAGGER
WRITE_STARTS = READ_SIZES + 4 * PAGES + _STAGGER
WRITE_SIZES = WRITE_STARTS + 4 * PAGES + _STAGGER
KINDS = WRITE_SIZES + 4 * PAGES + _STAGGER
TABLE_BYTES = KINDS + PAGES

# Translated code guards neighbouring stores together, by the page of the lowest. They lie within so many bytes.
GROUP_BYTES = 128
_GRAIN = 32  # bytes by which a write window grows at least
_DOUBLES_FROM = 256  # a larger window doubles, so that filling an array leaves translated code only a few times


class PageKind(enum.IntEnum):
    """What lies in a page. The order matters: from FLASH on it is memory, and from RAM on a store can change it."""

    NOTHING = 0
    DEVICE = enum.auto()  # peripherals
    FLASH = enum.auto()
    RAM = enum.auto()
    BUFFER = enum.auto()  # an argument of the running call
    CONST_BUFFER = enum.auto()  # one that a prediction must leave as it was


@compiled
def kind_of(machine: Machine, address: int) -> int:
    return int(at(machine.bus.tables + KINDS, np.uint8)[address >> PAGE_BITS])


@compiled
def host_of(machine: Machine, address: int) -> int:
    """Return the host address of a byte of guest memory."""
    return int(at(machine.bus.tables + DISTANCES, np.int64)[address >> PAGE_BITS] + address)


@compiled
def _window(machine: Machine, starts: int, sizes: int, page: int) -> tuple[int, int]:
    """Return the start and the end of a page's window, from the two tables at these offsets."""
    start = np.int64(at(machine.bus.tables + starts, np.uint32)[page])
    return start, start + np.int64(at(machine.bus.tables + sizes, np.uint32)[page])  # type: ignore[return-value]


@compiled
def guard(machine: Machine, site: int, address: int, nbytes: int, writes: int) -> None:
    """Halt the machine unless the instruction at `site` may make this access."""
    page = address >> PAGE_BITS
    start, end = _window(machine, WRITE_STARTS if writes else READ_STARTS, WRITE_SIZES if writes else READ_SIZES, page)
    if start <= address and address + nbytes <= end:
        return
    kind = kind_of(machine, address)
    start, end = _window(machine, READ_STARTS, READ_SIZES, page)
    if kind == PageKind.DEVICE:
        machine.bus.device_address = address
    elif not writes:
        # Optimised string and vector routines read the whole of a word that holds a buffer's first or last byte.
        touches = address < end and (address >= start or address == start & -4)
        if not (kind >= PageKind.BUFFER and touches and address + nbytes <= end + 3 & -4):
            halt(machine, Stop.BAD_READ, site, max(address, end) if start <= address < end else address)
    elif kind < PageKind.RAM or address < start or address + nbytes > end:
        halt(machine, Stop.BAD_WRITE, site, end if kind >= PageKind.RAM and start <= address < end else address)
    elif kind == PageKind.CONST_BUFFER:
        if not machine.bus.const_site:
            _back_up_consts(machine)
        machine.bus.const_site = site
    else:
        _widen(machine, address, nbytes)


@compiled
def _back_up_consts(machine: Machine) -> None:
    """Copy the const buffers, as a function may cast const away as long as it leaves the bytes as they were."""
    bus = machine.bus
    consts = at(bus.consts, np.int64)
    for number in range(bus.const_count):
        host = host_of(machine, consts[2 * number])
        copy(host + bus.backup_distance, host, consts[2 * number + 1])


@compiled
def check_consts(machine: Machine) -> None:
    """Halt the machine if a const buffer has changed. It is for the end of a row that has written to one."""
    bus = machine.bus
    consts = at(bus.consts, np.int64)
    for number in range(bus.const_count):
        host = host_of(machine, consts[2 * number])
        if compare(host + bus.backup_distance, host, consts[2 * number + 1]):
            halt(machine, Stop.CONST_CHANGED, bus.const_site, consts[2 * number])


@compiled
def _widen(machine: Machine, address: int, nbytes: int) -> None:
    """Make the page's write window take in a store, and somewhat more."""
    bus = machine.bus
    page = address >> PAGE_BITS
    page_start = page << PAGE_BITS
    page_end = page_start + PAGE
    start, end = _window(machine, WRITE_STARTS, WRITE_SIZES, page)
    low = address & -_GRAIN
    high = address + nbytes + _GRAIN - 1 & -_GRAIN
    if start == end:
        at(bus.opened, np.int64)[bus.opened_count] = page
        bus.opened_count += 1
    else:
        more = end - start if end - start >= _DOUBLES_FROM else 0
        low = min(low, max(start - more, page_start)) if low < start else start
        high = max(high, min(end + more, page_end)) if high > end else end
    if high > page_end - GROUP_BYTES:  # a group of stores that starts in this page may end in the next
        high = max(high, page_end + GROUP_BYTES)
    first, last = _window(machine, READ_STARTS, READ_SIZES, page)
    at(bus.tables + WRITE_STARTS, np.uint32)[page] = max(low, first)
    at(bus.tables + WRITE_SIZES, np.uint32)[page] = min(high, last) - max(low, first)


@Hook
def note_write(machine: int, address: int, nbytes: int) -> int:
    """Have a write by the host undone like the firmware's own. It must lie in one region or buffer."""
    for page in range(address & -PAGE, address + nbytes, PAGE):
        start = max(page, address)
        guard(at(machine, Machine), 1, start, min(page + PAGE, address + nbytes) - start, 1)
    return 0


@compiled
def undo_writes(machine: Machine) -> int:
    """Copy every write window that stores have opened back from the backup, and return the number of bytes."""
    bus = machine.bus
    total = 0
    for number in range(bus.opened_count):
        page = at(bus.opened, np.int64)[number]
        start, end = _window(machine, WRITE_STARTS, WRITE_SIZES, page)
        host = start + at(bus.tables + DISTANCES, np.int64)[page]
        copy(host, host + bus.backup_distance, end - start)
        total += end - start
    return total
