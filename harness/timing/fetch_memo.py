"""The engines' way into the models of slow memory, which it makes fast by remembering their steps.

Stepping the model in wait_states.py takes several times as long as running the instructions. But firmware repeats
itself, so each state of fetching gets a number, and each step along an edge is worked out once. Three integers pack a
state's number above `STATE_SHIFT`, and cycles below it:

- A key is the present state, with the cycles since it was reached.
- An answer is the state to which an edge leads from a key, with the cycles that the edge waits.
- The base is what the meter's count of cycles must be added to, to give the present key.

An edge keeps the last key that it met in a Hint, with the answer, and translated code looks there first.

Code with many paths through a large cache has more states than there is room for. The model is then stepped directly.
The model in caches.py always is, and the hooks here lead to it as well.
"""

import ctypes
import hashlib
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.isa.cores import Core
from harness.native import Hook, NativeRecord, address_of, at, compare, compiled, copy
from harness.timing import caches, wait_states
from harness.timing.caches import Caches
from harness.timing.prices import Fetch
from harness.timing.wait_states import ENTRY_BYTES, FetchEntry, Settings

STATE_SHIFT = 40

# Two states have fixed numbers.
_UNNUMBERED = 0  # the working copy, which stands for any state that has no number of its own
_COLD = 1  # nothing has been fetched

_POOL_BYTES = 16 << 20
_MOST_STATES = 1 << 15
_NUMBER_SLOTS = 2 * _MOST_STATES
_STEP_SLOTS = 1 << 16
_HASH_FACTOR = 0x2545_F491_4F6C_DD1D
_SEARCH_EVERY = 32  # after so many direct steps, look whether the working copy has a number again


class Hint(NativeRecord):
    """The last key that an edge met, and its answer."""

    key: int  # 0 if the answer cannot be used again
    answer: int


class _Step(NativeRecord):
    """A step of the model that has been worked out."""

    edge: int  # the digest in its `_EdgeHeader`
    key: int
    answer: int


class _EdgeHeader(NativeRecord):
    """The start of an edge's table. Its FetchEntry records follow."""

    digest: int  # of those records
    count: int


class Memo(NativeRecord):
    """The settings and the whole state of a machine's slow memory. Arrays are given by their host addresses."""

    settings: Settings
    caches: Caches
    states: int  # array of Fetchers, by number
    state_bytes: int  # the size of each, with its arrays
    state_count: int
    state_room: int  # how many fit
    numbers: int  # open-addressed hash table of the states' numbers
    steps: int  # hash table of _Step, in which a newer one replaces an older
    direct_steps: int  # how many steps have started from the working copy
    data_line: int  # the line that the data cache used last, or -1; using it again neither waits nor changes anything


_STEP_BYTES = ctypes.sizeof(_Step)
_HEADER_BYTES = ctypes.sizeof(_EdgeHeader)


class WaitStates:
    """The owner of one machine's Memo and its arrays. The hooks below take its `address`."""

    def __init__(self, core: Core, queue_bytes: int) -> None:
        flash = core.flash
        cache_record, cache_arrays = caches.caches_of(core)
        cold = wait_states.cold_fetcher(flash)
        room = min(_POOL_BYTES // cold.nbytes, _MOST_STATES)
        states = _lazy_zeros(room * cold.nbytes).reshape(room, len(cold))
        states[_COLD] = cold
        numbers = _lazy_zeros(4 * _NUMBER_SLOTS)
        steps = _lazy_zeros(_STEP_SLOTS * _STEP_BYTES)
        self._arrays = [*cache_arrays, states, numbers, steps]
        self._memo = Memo(
            settings=wait_states.settings_of(flash, queue_bytes),
            caches=cache_record,
            states=address_of(states),
            state_bytes=cold.nbytes,
            state_count=_COLD + 1,
            state_room=room,
            numbers=address_of(numbers),
            steps=address_of(steps),
            data_line=-1,
        )
        self._hint = Hint()
        self.address = address_of(self._memo)
        self.hint_address = address_of(self._hint)  # for the reference engine, which uses one Hint for all edges


def _lazy_zeros(nbytes: int) -> NDArray[np.int64]:
    """Return an array whose pages take up memory only once they are written."""
    return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.int64)


def edge_table(fetches: Sequence[Fetch]) -> NDArray[np.int64]:
    """Return the table that `fetch` takes for an edge: an `_EdgeHeader`, then a FetchEntry for each of `fetches`."""
    entries = np.array(fetches, np.int64)
    digest = int.from_bytes(hashlib.blake2b(entries.tobytes(), digest_size=8).digest(), "little", signed=True)
    return np.concatenate([np.array([digest, len(fetches)], np.int64), entries.ravel()])


@compiled
def _number(memo: Memo, state: int) -> int:
    """Return the number of the state at a host address. A new state gets one, or `_UNNUMBERED` if there is no room."""
    size = wait_states.used_bytes(state)
    digest = 0
    for index in range(size >> 3):
        digest = (digest + at(state, np.int64)[index]) * _HASH_FACTOR + (digest >> 29)
    numbers = at(memo.numbers, np.int32)
    slot = (digest >> 32) & (_NUMBER_SLOTS - 1)
    while numbers[slot] and compare(memo.states + numbers[slot] * memo.state_bytes, state, size):
        slot = (slot + 1) & (_NUMBER_SLOTS - 1)
    if not numbers[slot] and memo.state_count < memo.state_room:
        numbers[slot] = memo.state_count
        copy(memo.states + memo.state_count * memo.state_bytes, state, size)
        memo.state_count += 1
    return np.int64(numbers[slot])  # type: ignore[return-value]


@compiled
def _fetch_through_sets(memo: Memo, table: int) -> int:
    """Return the cycles that an edge waits for its code, where the caches have sets."""
    entries = table + _HEADER_BYTES
    first = at(entries, FetchEntry)
    last = at(entries + (at(table, _EdgeHeader).count - 1) * ENTRY_BYTES, FetchEntry)
    if memo.caches.code.tags == memo.caches.data.tags:  # the code may drive the data out
        memo.data_line = -1
    return caches.fetch(memo.caches, first.address, last.address + last.size)


@compiled
def _work_out(memo: Memo, table: int, key: int) -> int:
    """Step the model along an edge, in the working copy of the state, and return the answer."""
    working = memo.states
    number = key >> STATE_SHIFT
    if number == _UNNUMBERED:
        memo.direct_steps += 1
    else:
        state = memo.states + number * memo.state_bytes
        copy(working, state, wait_states.used_bytes(state))
    elapsed = key - (number << STATE_SHIFT)
    waits = wait_states.step(memo.settings, working, table + _HEADER_BYTES, at(table, _EdgeHeader).count, elapsed)
    reached = _UNNUMBERED
    if number != _UNNUMBERED or memo.direct_steps % _SEARCH_EVERY == 0:
        reached = _number(memo, working)
    return (reached << STATE_SHIFT) + waits


@Hook
def fetch(address: int, table: int, key: int, hint_address: int) -> int:
    """Put the answer for a key into an edge's Hint. `table` is the host address of the edge's `edge_table`."""
    memo = at(address, Memo)
    hint = at(hint_address, Hint)
    if memo.caches.code.ways:
        hint.key = 0
        hint.answer = (_COLD << STATE_SHIFT) + _fetch_through_sets(memo, table)
        return 0
    if not memo.settings.wait_states:
        hint.key = key
        hint.answer = _COLD << STATE_SHIFT
        return 0

    edge = at(table, _EdgeHeader).digest
    slot = ((edge + key + (key >> 24)) * _HASH_FACTOR >> 40) & (_STEP_SLOTS - 1)
    known = at(memo.steps + slot * _STEP_BYTES, _Step)
    if known.key == key and known.edge == edge:
        hint.key = key
        hint.answer = known.answer
        return 0

    hint.key = 0
    hint.answer = _work_out(memo, table, key)
    if key >> STATE_SHIFT != _UNNUMBERED and hint.answer >> STATE_SHIFT != _UNNUMBERED:
        hint.key = key
        known.edge = edge
        known.key = key
        known.answer = hint.answer
    return 0


def advance(answer: Any, cycles: Any) -> tuple[Any, Any]:
    """Return the cycles that an answer says to wait, and the new base. `cycles` is the meter's count before the wait.

    The translator runs this on its symbolic values, as Numba runs it on numbers.
    """
    waits = answer & ((1 << STATE_SHIFT) - 1)
    return waits, answer - waits - (cycles + waits)


@Hook
def read(address: int, data_address: int, nbytes: int) -> int:
    """Return the cycles that a load from flash waits. Take them off the base, as fetching stands still meanwhile."""
    memo = at(address, Memo)
    if memo.caches.data.ways:
        memo.data_line = (data_address + nbytes - 1) >> memo.settings.line_bits
    return caches.read_flash(memo.caches, data_address, nbytes)


@Hook
def reach_ram(address: int, data_address: int, nbytes: int, writes: int) -> int:
    """Return the cycles that a load or store in RAM waits. Take them off the base, as for `read`."""
    memo = at(address, Memo)
    ram_wait_states = caches.ram_wait_states(memo.caches, data_address)
    if not ram_wait_states:
        return 0
    if memo.caches.caches_ram:
        memo.data_line = (data_address + nbytes - 1) >> memo.settings.line_bits
    return caches.reach_ram(memo.caches, ram_wait_states, data_address, nbytes, writes)


@compiled
def cool(address: int, cycles: int) -> int:
    """Forget all that has been fetched or read, and return the base for a meter whose count is `cycles`."""
    memo = at(address, Memo)
    memo.data_line = -1
    caches.empty(memo.caches)
    return (_COLD << STATE_SHIFT) - cycles
