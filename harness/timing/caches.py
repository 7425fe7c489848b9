"""The compiled model of caches with sets, and of RAM with wait states.

Such a cache is large, and the core stands still while a line is refilled. So unlike in wait_states.py, only the order
of accesses matters, and not their times. Within a set, the line least recently used drops out.
"""

import numpy as np

from harness.isa.cores import Core
from harness.native import NativeRecord, address_of, at, compiled


class _Cache(NativeRecord):
    tags: int  # host address of an array: for each set, its lines plus 1, the one used last first
    set_mask: int
    ways: int  # 0 if there is no such cache


class Caches(NativeRecord):
    code: _Cache
    data: _Cache  # the same as `code` where they are shared
    all_tags: int  # host address of the tags of both, and how many there are
    tag_count: int
    line_bits: int
    wait_states: int
    refill_cycles: int
    burst_saving: int
    next_line: int  # the one after the last that was read from flash
    caches_ram: int
    ram: int  # host address of an array of start, end and wait states; the last region holds every address


def caches_of(core: Core) -> tuple[Caches, list[object]]:
    """The record for a core, and the arrays that it points to."""
    flash = core.flash
    # With its cache off, code still has the flash's buffer of one line.
    code_lines = max(flash.cache_lines, 1) * flash.has_sets
    data_lines = flash.data_cache_lines * flash.has_sets
    tags = np.zeros(code_lines + data_lines, np.int32)
    code = _cache(address_of(tags), code_lines, flash.cache_ways)
    data = _cache(address_of(tags) + 4 * code_lines, data_lines, flash.data_cache_ways)
    regions = [(region.start, region.end, region.wait_states) for region in core.ram]
    ram = np.array([*regions, (0, 2**32, core.ram[0].wait_states if core.ram else 0)], np.int64)
    record = Caches(
        code=code,
        data=code if flash.shared_cache and flash.cache_lines else data,
        all_tags=address_of(tags),
        tag_count=len(tags),
        line_bits=flash.line_bytes.bit_length() - 1,
        wait_states=flash.wait_states,
        refill_cycles=flash.refill_cycles,
        burst_saving=flash.burst_saving,
        caches_ram=bool(core.chip and core.chip.caches_ram and data_lines),
        ram=address_of(ram),
    )
    return record, [tags, ram]


def _cache(tags: int, lines: int, ways: int) -> _Cache:
    ways = min(ways, lines)
    return _Cache(tags, lines // ways - 1 if ways else 0, ways)


@compiled
def empty(caches: Caches) -> None:
    tags = at(caches.all_tags, np.int32)
    for number in range(caches.tag_count):
        tags[number] = 0
    caches.next_line = -1


@compiled
def _use(cache: _Cache, line: int) -> bool:
    """Whether the cache held the line. It does now, as the newest of its set."""
    tags = at(cache.tags + 4 * (line & cache.set_mask) * cache.ways, np.int32)
    moved = np.int32(line + 1)
    for way in range(cache.ways):
        tags[way], moved = moved, tags[way]
        if moved == line + 1:
            return True
    return False


@compiled
def _from_flash(caches: Caches, cache: _Cache, start: int, end: int) -> int:
    waits = 0
    for line in range(start >> caches.line_bits, (end - 1 >> caches.line_bits) + 1):
        if not _use(cache, line):
            waits += caches.wait_states + caches.refill_cycles - caches.burst_saving * (line == caches.next_line)
            caches.next_line = line + 1
    return waits


@compiled
def fetch(caches: Caches, start: int, end: int) -> int:
    """The waits for the code between two addresses."""
    return _from_flash(caches, caches.code, start, end)


@compiled
def read_flash(caches: Caches, address: int, nbytes: int) -> int:
    if not caches.data.ways:
        return caches.wait_states * _words(address, nbytes)
    return _from_flash(caches, caches.data, address, address + nbytes)


@compiled
def ram_wait_states(caches: Caches, address: int) -> int:
    regions = at(caches.ram, np.int64)
    first = 0
    while not regions[first] <= address < regions[first + 1]:
        first += 3
    return int(regions[first + 2])


@compiled
def reach_ram(caches: Caches, wait_states: int, address: int, nbytes: int, writes: int) -> int:
    """The waits for data in a RAM that has wait states. A store has none, as it goes into a buffer."""
    if not caches.caches_ram:
        return 0 if writes else wait_states * _words(address, nbytes)
    misses = 0
    for line in range(address >> caches.line_bits, (address + nbytes - 1 >> caches.line_bits) + 1):
        misses += not _use(caches.data, line)
    return 0 if writes else misses * (wait_states + caches.refill_cycles)


@compiled
def _words(address: int, nbytes: int) -> int:
    return (address & 3) + nbytes + 3 >> 2
