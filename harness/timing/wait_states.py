"""The compiled model of fetching code from flash with wait states, through a line buffer, a prefetcher and a cache.

Source: section 3.5 of ST's RM0090 on the STM32F4's accelerator, as far as it goes. A read of the flash brings one
line and takes a cycle more than the wait states. Times leave out the waits for data, during which fetching stands
still.

A line is an address divided by the size of a line. The prefetcher and the cache are optional. The cache is small, and
any line can lie anywhere in it; caches with sets, and those for data, are in caches.py.

`step` is a pure function of a Fetcher, which is why fetch_memo.py can remember its results.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.isa.cores import Core
from harness.isa.memory import Flash
from harness.native import NativeRecord, at, compiled
from harness.timing.caches import words_touched

_NO_LINE = -1
_LONG_AGO = -(2**40)  # as a time
_FETCH_TO_EXECUTE = 3  # cycles, without wait states
_QUEUE_SLOTS = 8  # more words than any core fetches ahead


class Settings(NativeRecord):
    """What the model needs of an `isa.memory.Flash` and of the core."""

    wait_states: int
    line_bits: int  # the base-2 logarithm of a line's bytes
    prefetch: int
    cache_lines: int
    queue_bytes: int  # how far the core fetches ahead


class FetchEntry(NativeRecord):
    """A `prices.Fetch`, as compiled code reads it."""

    address: int
    size: int
    cycles_left: int
    after_jump: int


class Fetcher(NativeRecord):
    """The state of fetching. Times are cycles from the end of the last edge that fetched.

    Two arrays follow it in memory. The first is a ring that says since when each word may be fetched, as there is room
    for it in the core's queue. The second is the cache: the number of lines that it holds, then those lines from the
    newest to the oldest.
    """

    line: int  # the one in the buffer
    line_ahead: int  # the one that is being prefetched
    flash_free: int  # when the last read of the flash ends
    started: int  # anything has been fetched
    next_word: int  # the first and the last word that the core may fetch
    last_word: int
    bus_free: int  # when the core's last fetch ends


ENTRY_BYTES = ctypes.sizeof(FetchEntry)
# The offsets of the two arrays from the start of their Fetcher.
_ALLOWED = ctypes.sizeof(Fetcher)
_CACHE = _ALLOWED + 8 * _QUEUE_SLOTS


def settings_of(flash: Flash, queue_bytes: int) -> Settings:
    line_bits = flash.line_bytes.bit_length() - 1
    return Settings(flash.wait_states, line_bits, flash.prefetch, flash.cache_lines, queue_bytes)


def cold_fetcher(flash: Flash) -> NDArray[np.int64]:
    """Return the words of a Fetcher that has fetched nothing, with room for its arrays."""
    words = np.zeros(_CACHE // 8 + 1 + flash.cache_lines, np.int64)
    fetcher = Fetcher.from_buffer(words.data)
    fetcher.line = fetcher.line_ahead = _NO_LINE
    fetcher.flash_free = fetcher.bus_free = _LONG_AGO
    return words


def most_waits(core: Core, words: int) -> int:
    """Return a bound on the cycles that an edge waits if it fetches and reads this many words in all."""
    if not core.may_wait:
        return 0
    flash = core.chip.most_wait_states if core.chip else core.flash.wait_states
    slowest = max([flash, *(region.wait_states for region in core.ram)]) + core.flash.refill_cycles
    return 2 * (words + _QUEUE_SLOTS) * (slowest + 1)


@compiled
def used_bytes(state: int) -> int:
    """Return the size of the Fetcher at a host address and its arrays, without the empty part of its cache."""
    return int(_CACHE + 8 * (1 + at(state + _CACHE, np.int64)[0]))


@compiled
def _holds(cache: int, line: int) -> bool:
    lines = at(cache, np.int64)
    for place in range(1, lines[0] + 1):  # noqa: SIM110 (Numba cannot compile a generator here)
        if lines[place] == line:
            return True
    return False


@compiled
def _use(cache: int, capacity: int, line: int) -> bool:
    """Make a line the newest of a cache, and return whether the cache held it already. The oldest may drop out."""
    lines = at(cache, np.int64)
    held = lines[0]
    moved = line
    for place in range(1, held + 1):
        lines[place], moved = moved, lines[place]
        if moved == line:
            return True
    if held < capacity:
        lines[0] = held + 1
        lines[held + 1] = moved
    return False


@compiled
def _fetch_word(settings: Settings, state: int, start: int) -> int:
    """Fetch the next word, which is asked for in cycle `start`, and return its wait states."""
    fetcher = at(state, Fetcher)
    line = fetcher.next_word >> settings.line_bits
    wait = 0
    if line != fetcher.line:
        is_cached = _use(state + _CACHE, settings.cache_lines, line)
        if not is_cached and line == fetcher.line_ahead:
            wait = max(fetcher.flash_free - start - 1, 0)
        elif not is_cached:
            wait = settings.wait_states  # a prefetch of another line is abandoned, as the AES totals of jnk0le show
            fetcher.flash_free = start + 1 + wait
        fetcher.line = line
        fetcher.line_ahead = _NO_LINE
        if settings.prefetch and not _holds(state + _CACHE, line + 1):
            fetcher.line_ahead = line + 1
            fetcher.flash_free = max(fetcher.flash_free, start) + 1 + settings.wait_states
    fetcher.next_word += 4
    fetcher.bus_free = start + 1 + wait
    return wait


@compiled
def _slot(word: int) -> int:
    """Return where the ring has the time of the word at an address."""
    return (word >> 2) & (_QUEUE_SLOTS - 1)


@compiled
def _next_start(state: int) -> Any:
    """Return the first cycle in which the next word can be asked for."""
    fetcher = at(state, Fetcher)
    return max(at(state + _ALLOWED, np.int64)[_slot(fetcher.next_word)], fetcher.bus_free)


@compiled
def _allow(settings: Settings, state: int, address: int, cycle: int) -> None:
    """Note that all code below `address` leaves the core's queue in this cycle, which makes room for more words."""
    fetcher = at(state, Fetcher)
    while fetcher.last_word + 4 <= address + settings.queue_bytes:
        fetcher.last_word += 4
        at(state + _ALLOWED, np.int64)[_slot(fetcher.last_word)] = cycle


@compiled
def _wait_unqueued(settings: Settings, state: int, entry: FetchEntry, start: int) -> int:
    """Return how long an instruction that is due at `start` waits, on a core that does not fetch ahead."""
    fetcher = at(state, Fetcher)
    wait = 0
    if entry.after_jump and fetcher.started:  # the word after the branch was on its way
        wait = _fetch_word(settings, state, max(start - _FETCH_TO_EXECUTE - 1, fetcher.bus_free))
    if entry.after_jump:
        fetcher.next_word = entry.address & ~3
    while fetcher.next_word < entry.address + entry.size:
        wait += _fetch_word(settings, state, max(start + wait - _FETCH_TO_EXECUTE, fetcher.bus_free))
    return wait


@compiled
def _wait_queued(settings: Settings, state: int, entry: FetchEntry, start: int) -> Any:
    """Return how long an instruction that is due at `start` waits, on a core that fetches ahead into a queue."""
    fetcher = at(state, Fetcher)
    address = entry.address
    end = address + entry.size
    if entry.after_jump:
        asked = start - _FETCH_TO_EXECUTE - (words_touched(address, entry.size) - 1)
        while fetcher.started and fetcher.next_word <= fetcher.last_word and _next_start(state) < asked:
            _fetch_word(settings, state, _next_start(state))  # too late to call it off
        fetcher.next_word = address & ~3
        fetcher.last_word = fetcher.next_word - 4
        _allow(settings, state, address, asked)
    while fetcher.next_word < end:
        _fetch_word(settings, state, _next_start(state))
    wait = max(fetcher.bus_free - 1 + _FETCH_TO_EXECUTE - start, 0)
    _allow(settings, state, end, start + wait - 1)
    return wait


@compiled
def step(settings: Settings, state: int, entries: int, count: int, elapsed: int) -> int:
    """Take the Fetcher at a host address along an edge, and return the cycles that the edge waits for its code.

    `entries` is the host address of the edge's `count` FetchEntry records. Without the waits, the edge would end
    `elapsed` cycles after the last one that fetched.
    """
    fetcher = at(state, Fetcher)
    now = elapsed
    for number in range(count):
        entry = at(entries + number * ENTRY_BYTES, FetchEntry)
        if settings.queue_bytes:
            now += _wait_queued(settings, state, entry, now - entry.cycles_left)
        else:
            now += _wait_unqueued(settings, state, entry, now - entry.cycles_left)
        fetcher.started = 1

    # Nothing starts before the bus is free, so earlier times are moved up to then. States that act alike become equal.
    allowed = at(state + _ALLOWED, np.int64)
    for ahead in range(_QUEUE_SLOTS):
        slot = _slot(fetcher.next_word + 4 * ahead)
        waiting = fetcher.next_word + 4 * ahead <= fetcher.last_word
        allowed[slot] = max(allowed[slot], fetcher.bus_free) - now if waiting else 0
    fetcher.flash_free = max(fetcher.flash_free, fetcher.bus_free) - now
    fetcher.bus_free -= now
    return now - elapsed
