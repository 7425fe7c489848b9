"""Make the model of wait states fast, by remembering where each edge leads from each state of fetching.

Stepping the model takes several times as long as running the instructions. But firmware repeats itself, so states get
numbers, and each step is worked out once. A key is a state's number, shifted up, plus the cycles since it was reached.
An edge keeps the last key that it met in a Hint, with the answer, and the engines look there first.

Code with many paths through a large cache has more states than there is room for. The model is then stepped directly.
Caches with sets always are, and the hooks here lead to their model in caches.py as well.
"""

import ctypes
import hashlib
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.isa.cores import Core
from harness.native import Hook, NativeRecord, address_of, at, compare, compiled, copy
from harness.timing import caches, wait_states
from harness.timing.caches import Caches
from harness.timing.prices import Fetch
from harness.timing.wait_states import FetchEntry, Settings

STATE_SHIFT = 40
_UNNUMBERED, _COLD = 0, 1  # the first is the working copy of the state
_POOL_BYTES, _MOST_STATES, _STEP_SLOTS = 16 << 20, 1 << 15, 1 << 16
_SEARCH_EVERY = 32  # direct steps, for a numbered state to go on from


class Hint(NativeRecord):
    key: int  # 0 while it holds nothing
    answer: int  # the key of the state reached, plus the waits


class _Step(NativeRecord):
    edge: int
    key: int
    answer: int


class Memo(NativeRecord):
    settings: Settings
    caches: Caches
    states: int  # host address of the pool of Fetchers, by number
    state_bytes: int
    state_count: int
    state_room: int
    numbers: int  # open-addressed hash table of those numbers, with twice `_MOST_STATES` slots
    steps: int  # hash table of _Step, in which a newer one replaces an older
    direct_steps: int
    data_cache: int
    data_line: int  # the line that the data cache used last, or -1


_STEP_BYTES = ctypes.sizeof(_Step)
_ENTRY_BYTES = ctypes.sizeof(FetchEntry)


class WaitStates:
    """The slow memory of one machine. The hooks below take its `address`."""

    def __init__(self, core: Core, queue_bytes: int) -> None:
        flash = core.flash
        with_sets, self._cache_arrays = caches.caches_of(core)
        cold = wait_states.cold_fetcher(flash)
        room = min(_POOL_BYTES // cold.nbytes, _MOST_STATES)
        sizes = room * cold.nbytes, 8 * _MOST_STATES, _STEP_SLOTS * _STEP_BYTES, 8 * (1 + flash.data_cache_lines)
        self._arrays = [np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.int64) for size in sizes]
        states, numbers, steps, data_cache = map(address_of, self._arrays)
        self._arrays[0][_COLD * len(cold) :][: len(cold)] = cold
        settings = wait_states.settings_of(flash, queue_bytes)
        self._memo = Memo(settings, with_sets, states, cold.nbytes, _COLD + 1, room, numbers, steps, 0, data_cache, -1)
        self._hint = Hint()
        self.address = address_of(self._memo)
        self.hint_address = address_of(self._hint)


def edge_table(fetches: Sequence[Fetch]) -> NDArray[np.int64]:
    """What `fetch` takes for an edge: a number that stands for it, how many FetchEntry records follow, and those."""
    entries = np.array(fetches, np.int64)
    name = int.from_bytes(hashlib.blake2b(entries.tobytes(), digest_size=8).digest(), "little", signed=True)
    return np.concatenate([np.array([name, len(fetches)], np.int64), entries.ravel()])


@compiled
def _number(memo: Memo, state: int) -> int:
    """The number of the state at a host address, which gets one if there is room."""
    size = wait_states.used_bytes(state)
    mixed = 0
    for index in range(size >> 3):
        mixed = (mixed + at(state, np.int64)[index]) * 0x2545_F491_4F6C_DD1D + (mixed >> 29)
    numbers = at(memo.numbers, np.int32)
    slot = mixed >> 32 & 2 * _MOST_STATES - 1
    while numbers[slot] and compare(memo.states + numbers[slot] * memo.state_bytes, state, size):
        slot = slot + 1 & 2 * _MOST_STATES - 1
    if not numbers[slot] and memo.state_count < memo.state_room:
        numbers[slot] = memo.state_count
        copy(memo.states + memo.state_count * memo.state_bytes, state, size)
        memo.state_count += 1
    return np.int64(numbers[slot])  # type: ignore[return-value]


@compiled
def _fetch_through_sets(memo: Memo, table: int) -> int:
    first = at(table + 16, FetchEntry)
    last = at(table + 16 + (at(table, np.int64)[1] - 1) * _ENTRY_BYTES, FetchEntry)
    if memo.caches.code.tags == memo.caches.data.tags:
        memo.data_line = -1
    return caches.fetch(memo.caches, first.address, last.address + last.size)


@Hook
def fetch(address: int, table: int, key: int, hint_address: int) -> int:
    """Put into an edge's Hint the answer for a key that it did not hold. `table` is from `edge_table`."""
    memo = at(address, Memo)
    hint = at(hint_address, Hint)
    if memo.caches.code.ways or not memo.settings.wait_states:
        hint.key = 0 if memo.caches.code.ways else key
        hint.answer = (_COLD << STATE_SHIFT) + (_fetch_through_sets(memo, table) if memo.caches.code.ways else 0)
        return 0
    edge = at(table, np.int64)[0]
    number = key >> STATE_SHIFT
    slot = (edge + key + (key >> 24)) * 0x2545_F491_4F6C_DD1D >> 40 & _STEP_SLOTS - 1
    known = at(memo.steps + slot * _STEP_BYTES, _Step)
    if known.key == key and known.edge == edge:
        hint.key = key
        hint.answer = known.answer
        return 0

    if number != _UNNUMBERED:
        state = memo.states + number * memo.state_bytes
        copy(memo.states, state, wait_states.used_bytes(state))
    elapsed = key - (number << STATE_SHIFT)
    waits = wait_states.step(memo.settings, memo.states, table + 16, at(table, np.int64)[1], elapsed)
    memo.direct_steps += number == _UNNUMBERED
    reached = _number(memo, memo.states) if number != _UNNUMBERED or memo.direct_steps % _SEARCH_EVERY == 0 else 0
    hint.key = 0
    hint.answer = (reached << STATE_SHIFT) + waits
    if number != _UNNUMBERED and reached != _UNNUMBERED:
        known.edge = edge
        known.key = hint.key = key
        known.answer = hint.answer
    return 0


def advance(answer: int, cycles: int) -> tuple[int, int]:
    """The waits in an answer, and the base to which the meter's cycles are added from then on to make a key.

    `cycles` are those before the waits. The translator runs this on its symbolic values, as Numba does on numbers.
    """
    waits = answer & (1 << STATE_SHIFT) - 1
    return waits, answer - waits - (cycles + waits)


@Hook
def read(address: int, data_address: int, nbytes: int) -> int:
    """The waits for data in flash. They must be taken off the base, as fetching stands still meanwhile."""
    memo = at(address, Memo)
    if memo.settings.data_cache_lines or memo.caches.data.ways:
        memo.data_line = data_address + nbytes - 1 >> memo.settings.line_bits
    if memo.caches.code.ways:
        return caches.read_flash(memo.caches, data_address, nbytes)
    return wait_states.read(memo.settings, memo.data_cache, data_address, nbytes)


@Hook
def reach_ram(address: int, data_address: int, nbytes: int, writes: int) -> int:
    """The waits for data in RAM, which must be taken off the base too."""
    memo = at(address, Memo)
    slowness = caches.ram_wait_states(memo.caches, data_address)
    if not slowness:
        return 0
    if memo.caches.caches_ram:
        memo.data_line = data_address + nbytes - 1 >> memo.settings.line_bits
    return caches.reach_ram(memo.caches, slowness, data_address, nbytes, writes)


@compiled
def cool(address: int, cycles: int) -> int:
    """Forget all that has been fetched or read, and give the base."""
    memo = at(address, Memo)
    at(memo.data_cache, np.int64)[0] = 0
    memo.data_line = -1
    caches.empty(memo.caches)
    return (_COLD << STATE_SHIFT) - cycles
