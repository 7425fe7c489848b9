"""The compiled model of flash with wait states: a line buffer, a prefetcher and two caches, each optional.

Source: section 3.5 of ST's RM0090 on the STM32F4's accelerator, as far as it goes. A read of the flash brings one
line and takes a cycle more than the wait states. Times are values of `machine.cycles` without the waits for data,
during which fetching stands still. A place in flash is its offset in the arena plus `ORIGIN`.

A cache is a ring of the lines that it holds, in the order of their use. Every line of the flash has its two links, so
nothing is ever searched.
"""

from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.emulator.native import at, compiled
from harness.emulator.records import EXECUTE, FLASH, PAGE, PAGE_BITS, PROBE, WRITE
from harness.firmware.cores import Flash

ORIGIN = PAGE  # leaves the first lines free for what follows
_HELD, _RING = 0, 1  # the link with the number of lines held, and the line at which the ring starts and ends
_NONE = -1
_LONG_AGO = -(2**62)
_FETCH_TO_EXECUTE = 3  # cycles, without wait states
_QUEUE_SLOTS = 8
_PROBE_BYTES = PROBE.itemsize


def new_state(flash: Flash, queue_bytes: int, flash_bytes: int) -> list[Array]:
    """A FLASH record, and the arrays that it points to."""
    record = np.zeros(1, FLASH)
    for name in ("wait_states", "prefetch", "cache_lines", "data_cache_lines"):
        record[name] = getattr(flash, name)
    record["line_bits"], record["queue_bytes"] = flash.line_bytes.bit_length() - 1, queue_bytes
    record["line"] = record["line_ahead"] = _NONE
    allowed, caches = (
        np.zeros(_QUEUE_SLOTS, np.int64),
        np.zeros((2, (flash_bytes + 2 * PAGE) // flash.line_bytes, 2), np.int32),
    )
    caches[:, _RING] = _RING
    record["allowed"], record["cache"], record["data_cache"] = (array.ctypes.data for array in (allowed, *caches))
    return [record, allowed, caches]


@compiled
def empty(machine: Any) -> None:
    flash = at(machine.flash, FLASH)
    flash.line = flash.line_ahead = _NONE
    flash.next_word = flash.last_word = 0
    flash.bus_free = flash.flash_free = _LONG_AGO
    for cache in (flash.cache, flash.data_cache):
        links = at(cache, np.int32)
        while links[_HELD]:
            _drop(links, links[2 * _RING])


@compiled
def _drop(links: Any, line: int) -> None:
    newer, older = links[2 * line], links[2 * line + 1]
    links[2 * older], links[2 * newer + 1], links[2 * line] = newer, older, 0
    links[_HELD] -= 1


@compiled
def _holds(cache: int, line: int) -> Any:
    return at(cache, np.int32)[2 * line] != 0


@compiled
def _use(cache: int, lines: int, line: int) -> Any:
    """Whether the cache held the line. It does now, as the newest; the line least recently used drops out."""
    links, held = at(cache, np.int32), _holds(cache, line)
    if lines and links[2 * _RING + 1] != line:
        if held or links[_HELD] == lines:
            _drop(links, line if held else links[2 * _RING])
        newest = links[2 * _RING + 1]
        links[2 * line], links[2 * line + 1], links[2 * newest], links[2 * _RING + 1] = _RING, newest, line, line
        links[_HELD] += 1
    return held


@compiled
def _fetch_word(flash: Any, start: int) -> int:
    """Fetch the next word, asked for in cycle `start`, and give its wait states."""
    line, wait = flash.next_word >> flash.line_bits, 0
    if line != flash.line:
        if _use(flash.cache, flash.cache_lines, line):
            pass
        elif line == flash.line_ahead:
            wait = max(flash.flash_free - start - 1, 0)
        else:
            wait = flash.wait_states + max(flash.flash_free - start, 0)  # a prefetch under way ends first
            flash.flash_free = start + 1 + wait
        flash.line, flash.line_ahead = line, _NONE
        if flash.prefetch and not _holds(flash.cache, line + 1):
            flash.line_ahead = line + 1
            flash.flash_free = max(flash.flash_free, start) + 1 + flash.wait_states
    flash.next_word, flash.bus_free = flash.next_word + 4, start + 1 + wait
    return wait


@compiled
def _next_start(flash: Any) -> Any:
    return max(at(flash.allowed, np.int64)[(flash.next_word >> 2) & _QUEUE_SLOTS - 1], flash.bus_free)


@compiled
def _allow(flash: Any, address: int, cycle: int) -> None:
    """All below `address` leaves the core's queue, which makes room for more words."""
    while flash.last_word + 4 <= address + flash.queue_bytes:
        flash.last_word += 4
        at(flash.allowed, np.int64)[(flash.last_word >> 2) & _QUEUE_SLOTS - 1] = cycle


@compiled
def _wait_unqueued(flash: Any, address: int, end: int, start: int, jumped: bool) -> int:
    wait = 0
    if jumped and flash.next_word:  # the word after the branch was on its way
        wait = _fetch_word(flash, max(start - _FETCH_TO_EXECUTE - 1, flash.bus_free))
    if jumped:
        flash.next_word = address & -4
    while flash.next_word < end:
        wait += _fetch_word(flash, max(start + wait - _FETCH_TO_EXECUTE, flash.bus_free))
    return wait


@compiled
def _wait_queued(flash: Any, address: int, end: int, start: int, jumped: bool) -> Any:
    if jumped:
        asked = start - _FETCH_TO_EXECUTE - (end - 1 >> 2 != address >> 2)
        while 0 < flash.next_word <= flash.last_word and _next_start(flash) < asked:  # too late to call these off
            _fetch_word(flash, _next_start(flash))
        flash.next_word, flash.last_word = address & -4, (address & -4) - 4
        _allow(flash, address, asked)
    while flash.next_word < end:
        _fetch_word(flash, _next_start(flash))
    wait = max(flash.bus_free - 1 + _FETCH_TO_EXECUTE - start, 0)
    _allow(flash, end, start + wait - 1)
    return wait


@compiled
def fetch(machine: Any, probes: int, probes_end: int) -> None:
    """Wait for the instructions of these FETCH probes."""
    flash = at(machine.flash, FLASH)
    now = machine.cycles - flash.data_waits
    while probes != probes_end:
        probe = at(probes, PROBE)
        if flash.queue_bytes:
            now += _wait_queued(flash, probe.site, probe.site + probe.shift, now - probe.offset, probe.value == 1)
        else:
            now += _wait_unqueued(flash, probe.site, probe.site + probe.shift, now - probe.offset, probe.value == 1)
        probes += _PROBE_BYTES
    machine.cycles = now + flash.data_waits


@compiled
def in_flash(machine: Any, address: int) -> Any:
    return at(machine.pages, np.uint32)[address >> PAGE_BITS] & (EXECUTE | WRITE) == EXECUTE


@compiled
def read(machine: Any, address: int, nbytes: int) -> None:
    """Wait for data, if it lies in flash."""
    if not in_flash(machine, address):
        return
    flash = at(machine.flash, FLASH)
    place = ORIGIN + (np.int64(at(machine.pages, np.uint32)[address >> PAGE_BITS]) & -PAGE) + (address & PAGE - 1)
    for word in range(place & -4, place + nbytes, 4):
        if not _use(flash.data_cache, flash.data_cache_lines, word >> flash.line_bits):
            machine.cycles += flash.wait_states
            flash.data_waits += flash.wait_states
