"""The compiled model of data caches, of code caches with sets, and of RAM with wait states.

The core stands still while a line of such a cache is refilled. So unlike in wait_states.py, only the order of accesses
matters, and not their times. Within a set, the line least recently used drops out. A data cache in which any line can
lie anywhere is a cache of one set.
"""

import numpy as np

from harness.isa.cores import Core
from harness.native import NativeRecord, address_of, at, compiled

_REGION_WORDS = 3  # in `Caches.ram`


class CacheTags(NativeRecord):
    """Which lines one cache holds.

    A line is an address divided by the size of a line, and its tag is that number plus 1.
    """

    tags: int  # host address of an array: for each set, its tags from the newest to the oldest, and 0 for an empty way
    set_mask: int  # the number of sets, less one
    ways: int  # 0 if there is no such cache


class Caches(NativeRecord):
    """A chip's caches, and the speed of the memories behind them. `isa.memory.Flash` describes the timing's fields."""

    code: CacheTags
    data: CacheTags  # the same as `code` where they are shared
    all_tags: int  # host address of the tags of both, and how many there are
    tag_count: int
    line_bits: int  # the base-2 logarithm of a line's bytes
    wait_states: int
    refill_cycles: int
    burst_saving: int
    next_line: int  # the one after the last that was read from flash
    caches_ram: int  # the data cache also stands before every RAM that has wait states
    ram: int  # host address of an array of each region's start, end and wait states; the last holds every address


def caches_of(core: Core) -> tuple[Caches, list[object]]:
    """Return the record for a core, and the arrays that it points to, which the caller must keep alive."""
    flash = core.flash
    # Without sets, wait_states.py models the code's cache. With that cache off, code still has a buffer of one line.
    code_lines = max(flash.cache_lines, 1) if flash.has_sets else 0
    data_lines = flash.data_cache_lines
    data_ways = flash.data_cache_ways if flash.has_sets else data_lines
    tags = np.zeros(code_lines + data_lines, np.int32)
    code = _cache(address_of(tags), code_lines, flash.cache_ways)
    data = _cache(address_of(tags) + tags.itemsize * code_lines, data_lines, data_ways)
    regions = [(region.start, region.end, region.wait_states) for region in core.ram]
    ram = np.array([*regions, (0, 2**32, core.ram[0].wait_states if core.ram else 0)], np.int64)
    record = Caches(
        code=code,
        data=code if flash.shared_cache and flash.cache_lines else data,
        all_tags=address_of(tags),
        tag_count=len(tags),
        line_bits=flash.line_bytes.bit_length() - 1,
        wait_states=flash.wait_states,
        refill_cycles=flash.refill_cycles if flash.has_sets else 0,
        burst_saving=flash.burst_saving if flash.has_sets else 0,
        caches_ram=bool(core.chip and core.chip.caches_ram and data_lines and flash.has_sets),
        ram=address_of(ram),
    )
    return record, [tags, ram]


def _cache(tags: int, lines: int, ways: int) -> CacheTags:
    ways = min(ways, lines)
    return CacheTags(tags, lines // ways - 1 if ways else 0, ways)


@compiled
def empty(caches: Caches) -> None:
    tags = at(caches.all_tags, np.int32)
    for number in range(caches.tag_count):
        tags[number] = 0
    caches.next_line = -1


@compiled
def _use(cache: CacheTags, line: int) -> bool:
    """Make a line the newest of its set, and return whether the cache held it already."""
    tags = at(cache.tags + 4 * (line & cache.set_mask) * cache.ways, np.int32)
    moved = np.int32(line + 1)
    for way in range(cache.ways):
        tags[way], moved = moved, tags[way]
        if moved == line + 1:
            return True
    return False


@compiled
def _from_flash(caches: Caches, cache: CacheTags, start: int, end: int) -> int:
    waits = 0
    for line in range(start >> caches.line_bits, ((end - 1) >> caches.line_bits) + 1):
        if not _use(cache, line):
            waits += caches.wait_states + caches.refill_cycles
            if line == caches.next_line:
                waits -= caches.burst_saving
            caches.next_line = line + 1
    return waits


@compiled
def fetch(caches: Caches, start: int, end: int) -> int:
    """Fetch the code between two addresses, and return the cycles that the core waits."""
    return _from_flash(caches, caches.code, start, end)


@compiled
def read_flash(caches: Caches, address: int, nbytes: int) -> int:
    """Read data from flash, and return the cycles that the core waits."""
    if not caches.data.ways:
        return caches.wait_states * words_touched(address, nbytes)
    return _from_flash(caches, caches.data, address, address + nbytes)


@compiled
def ram_wait_states(caches: Caches, address: int) -> int:
    regions = at(caches.ram, np.int64)
    first = 0
    while not regions[first] <= address < regions[first + 1]:
        first += _REGION_WORDS
    return int(regions[first + 2])


@compiled
def reach_ram(caches: Caches, wait_states: int, address: int, nbytes: int, writes: int) -> int:
    """Load or store in a RAM that has wait states, and return the cycles that the core waits.

    A store does not wait, as it goes into a buffer, but it does bring its line into the cache.
    """
    if not caches.caches_ram:
        return 0 if writes else wait_states * words_touched(address, nbytes)
    misses = 0
    for line in range(address >> caches.line_bits, ((address + nbytes - 1) >> caches.line_bits) + 1):
        if not _use(caches.data, line):
            misses += 1
    return 0 if writes else misses * (wait_states + caches.refill_cycles)


@compiled
def words_touched(address: int, nbytes: int) -> int:
    """Return how many aligned words hold the bytes of an access."""
    return ((address & 3) + nbytes + 3) >> 2
