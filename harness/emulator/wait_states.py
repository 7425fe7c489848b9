"""The compiled model of flash with wait states: a line buffer, a prefetcher and two caches, each optional.

Source: section 3.5 of ST's RM0090 on the STM32F4's accelerator, as far as it goes. A read of the flash brings one
line and takes a cycle more than the wait states. Times are values of `machine.cycles`.
"""

from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.emulator.native import at, compiled
from harness.emulator.records import EXECUTE, FLASH, PAGE_BITS, WRITE
from harness.firmware.cores import Flash

_NONE = -1
_LONG_AGO = -(2**62)
_FETCH_TO_EXECUTE = 3  # cycles, without wait states
_QUEUE_SLOTS = 8
_RECORD_BYTES = FLASH.itemsize


def new_state(flash: Flash, queue_bytes: int) -> Array:
    """A FLASH record, followed by the arrays that it points to."""
    words = _RECORD_BYTES // 8
    state = np.zeros(words + _QUEUE_SLOTS + flash.cache_lines + flash.data_cache_lines, np.int64)
    record = state[:words].view(FLASH)
    for name in ("wait_states", "prefetch", "cache_lines", "data_cache_lines"):
        record[name] = getattr(flash, name)
    record["line_bits"], record["queue_bytes"] = flash.line_bytes.bit_length() - 1, queue_bytes
    record["allowed"] = state.ctypes.data + _RECORD_BYTES
    record["cache"] = record["allowed"] + 8 * _QUEUE_SLOTS
    record["data_cache"] = record["cache"] + 8 * flash.cache_lines
    state[words + _QUEUE_SLOTS :] = record["line"] = record["line_ahead"] = _NONE
    return state


@compiled
def empty(machine: Any) -> None:
    flash = at(machine.flash, FLASH)
    flash.line = flash.line_ahead = _NONE
    flash.next_word = flash.last_word = 0
    flash.bus_free = flash.flash_free = _LONG_AGO
    for i in range(flash.cache_lines + flash.data_cache_lines):
        at(flash.cache, np.int64)[i] = _NONE


@compiled
def _find(cache: int, lines: int, line: int) -> int:
    for i in range(lines):
        if at(cache, np.int64)[i] == line:
            return i
    return _NONE


@compiled
def _use(cache: int, lines: int, line: int) -> bool:
    """Whether the cache held the line. It does now, in front; the line least recently used drops out."""
    place, tags = _find(cache, lines, line), at(cache, np.int64)
    for i in range(lines - 1 if place == _NONE else place, 0, -1):
        tags[i] = tags[i - 1]
    if lines:
        tags[0] = line
    return bool(place != _NONE)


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
        if flash.prefetch and _find(flash.cache, flash.cache_lines, line + 1) == _NONE:
            flash.line_ahead = line + 1
            flash.flash_free = max(flash.flash_free, start) + 1 + flash.wait_states
    flash.next_word, flash.bus_free = flash.next_word + 4, start + 1 + wait
    return wait


@compiled
def _next_start(flash: Any) -> Any:
    return max(at(flash.allowed, np.int64)[(flash.next_word >> 2) % _QUEUE_SLOTS], flash.bus_free)


@compiled
def _allow(flash: Any, address: int, cycle: int) -> None:
    """All below `address` leaves the core's queue, which makes room for more words."""
    while flash.last_word + 4 <= address + flash.queue_bytes:
        flash.last_word += 4
        at(flash.allowed, np.int64)[(flash.last_word >> 2) % _QUEUE_SLOTS] = cycle


@compiled
def fetch(machine: Any, address: int, end: int, to_go: int, jumped: bool) -> None:
    """Wait for an instruction that would start `to_go` cycles before the time already counted."""
    flash = at(machine.flash, FLASH)
    if not flash.queue_bytes:
        if jumped and flash.next_word:  # the word after the branch was on its way
            machine.cycles += _fetch_word(flash, max(machine.cycles - to_go - _FETCH_TO_EXECUTE - 1, flash.bus_free))
        if jumped:
            flash.next_word = address & -4
        while flash.next_word < end:
            machine.cycles += _fetch_word(flash, max(machine.cycles - to_go - _FETCH_TO_EXECUTE, flash.bus_free))
        return

    start = machine.cycles - to_go
    if jumped:
        asked = start - _FETCH_TO_EXECUTE - (end - 1 >> 2 != address >> 2)
        while 0 < flash.next_word <= flash.last_word and _next_start(flash) < asked:  # too late to call these off
            _fetch_word(flash, _next_start(flash))
        flash.next_word, flash.last_word = address & -4, (address & -4) - 4
        _allow(flash, address, asked)
    while flash.next_word < end:
        _fetch_word(flash, _next_start(flash))
    wait = max(flash.bus_free - 1 + _FETCH_TO_EXECUTE - start, 0)
    machine.cycles += wait
    _allow(flash, end, start + wait - 1)


@compiled
def in_flash(machine: Any, address: int) -> Any:
    return at(machine.pages, np.uint32)[address >> PAGE_BITS] & (EXECUTE | WRITE) == EXECUTE


@compiled
def read(machine: Any, address: int, nbytes: int) -> None:
    """Wait for data, if it lies in flash. Fetching stands still meanwhile."""
    flash = at(machine.flash, FLASH)
    if not in_flash(machine, address):
        return
    for word in range(address & -4, address + nbytes, 4):
        if not _use(flash.data_cache, flash.data_cache_lines, word >> flash.line_bits):
            machine.cycles += flash.wait_states
            flash.bus_free += flash.wait_states
            flash.flash_free += flash.wait_states
            for i in range(_QUEUE_SLOTS):
                at(flash.allowed, np.int64)[i] += flash.wait_states
