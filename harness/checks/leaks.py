"""Tell a heap that grows with every prediction from one that grows for a while and then stays."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.checks.failure import failure
from harness.checks.rerun import Attempt, Reruns, at_data_address
from harness.errors import CheckFailed, Fault, NoRoom
from harness.firmware.symbols import Symbol
from harness.target.capability import Capability
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

# Where the _sbrk of newlib, of STM32CubeIDE and of picolibc, and the malloc of avr-libc, keep the heap's end.
_HEAP_ENDS = ("heap_end", "__sbrk_heap_end", "brk", "__brkval")

# newlib takes 4 kB at a time, and loses at least 8 bytes to a leak. So a leak shows for certain after this many rows,
# which take two such pages. They are run if they fit in the nominal seconds below.
_TWO_PAGES_ROWS = 1100
_TWO_PAGES_SECONDS = 0.25

# The longest run that follows a growing heap.
_MOST_SECONDS = 5  # nominal
_MOST_ROWS = 1 << 18
_MOST_BYTES = 64 << 20  # of its inputs
_FEWEST_REPEATS = 2  # longer runs that are made whatever they cost


class _Growth(NamedTuple):
    """How far a heap was followed while it kept growing."""

    rows: int
    heap_bytes: int


def heap_end(rehearsal: Rehearsal) -> Symbol | None:
    """Return the variable that shows the heap's size, for a target that does not measure it."""
    image = rehearsal.target.image
    for variable in image.variables():
        if variable.size == image.word_bytes and any(word in _HEAP_ENDS for word in variable.name.split(".")):
            return at_data_address(image, variable)
    return None


def fail_if_heap_keeps_growing(reruns: Reruns, attempt: Attempt, results: Results | None = None) -> None:
    """Repeat an attempt's rows while the heap grows, and raise if it never stops. `results` are the attempt's own."""
    if attempt.conditions.heap_end or (results or reruns.clean).heap_bytes:
        with contextlib.suppress(NoRoom):
            if growth := _endless_growth(reruns, attempt, results.heap_bytes if results else None):
                raise _leak(reruns, attempt, growth)


def fail_if_heap_ran_out(reruns: Reruns, attempt: Attempt) -> None:
    """Raise if the heap grew all along an attempt, after which a row has failed. The leak is then the real cause."""
    with contextlib.suppress(NoRoom):
        if growth := _steady_growth(reruns, attempt):
            raise _leak(reruns, attempt, growth)


def _leak(reruns: Reruns, attempt: Attempt, growth: _Growth) -> CheckFailed:
    trial = reruns.trial
    picks = _leaking_rows(reruns, attempt, growth.rows)
    headline = f"{trial.model.name} leaks memory: its heap grows from one prediction to the next"
    lines = [
        ("heap", f"{growth.heap_bytes:,} bytes after {growth.rows:,} predictions in a row, and it asks for more"),
        ("remedy", "free what a prediction allocates, on every path, or allocate it once"),
    ]
    found = "with rows run one after another"
    return failure(trial, headline, reruns.batch(picks), lines, found, trial.again, paste=len(picks) == 1)


def _resized(attempt: Attempt, rows: int) -> Attempt:
    """Return the attempt with its rows cut or repeated to make up `rows`."""
    return replace(attempt, picks=np.resize(attempt.picks, rows))


def _heap_after(reruns: Reruns, attempt: Attempt, rows: int) -> int | Fault:
    """Return the heap's size in bytes after so many of the attempt's rows."""
    outcome = reruns.run(_resized(attempt, rows))
    return outcome if isinstance(outcome, Fault) else outcome.heap_bytes or 0


def _steady_growth(reruns: Reruns, attempt: Attempt) -> _Growth | None:
    """Return the heap's growth over an attempt, if it grew in the second quarter of the rows and in the second half."""
    rows = len(attempt.picks)
    sizes: list[int] = []
    for count in (rows, rows // 2, max(rows // 4, 1)):
        size = _heap_after(reruns, attempt, count)
        if isinstance(size, Fault) or not size or (sizes and size >= sizes[-1]):
            return None
        sizes.append(size)
    return _Growth(rows, sizes[0])


def _growth_until(reruns: Reruns, attempt: Attempt, fault: Fault) -> _Growth | None:
    """Return the steady growth over the rows before a fault, which a full heap may have caused."""
    return _steady_growth(reruns, _resized(attempt, max(fault.row, 2)))


def _endless_growth(reruns: Reruns, attempt: Attempt, size: int | None) -> _Growth | None:
    """Run ever more rows while the heap grows, and return how far it got if it never stops.

    `size` is the heap's after the attempt's own rows, if that is known.
    """
    per_row = reruns.trial.seconds_per_further_row()
    most = min(_MOST_ROWS, int(_MOST_SECONDS / per_row), _MOST_BYTES // reruns.rehearsal.bound.plan.row_bytes)
    enough = min(_TWO_PAGES_ROWS, int(_TWO_PAGES_SECONDS / per_row), most)
    clean_size = reruns.clean.heap_bytes or 0
    rows = len(attempt.picks)
    if size is None:
        first = _heap_after(reruns, attempt, rows)
        size = 0 if isinstance(first, Fault) else first
    elif rows >= enough and size <= clean_size:
        return None

    repeats = 0
    longer = max(2 * rows, enough)
    while repeats < _FEWEST_REPEATS or longer <= most:
        grown = _heap_after(reruns, attempt, longer)
        if isinstance(grown, Fault):
            return _growth_until(reruns, attempt, grown)
        if grown <= size:
            if size <= clean_size:
                return None
            # A board does not show whether its heap is full, so there it is enough to have grown for long.
            is_full = repeats >= _FEWEST_REPEATS if attempt.conditions.heap_end else _is_full(reruns, attempt, rows)
            return _Growth(rows, size) if is_full else None
        rows = longer
        size = grown
        longer = 4 * rows
        repeats += 1
    return _Growth(rows, size)


def _is_full(reruns: Reruns, attempt: Attempt, rows: int) -> bool:
    """Tell whether a heap that has stopped growing after `rows` still asks for memory. Only a profile shows that."""
    target = reruns.trial.model.target
    if Capability.PROFILES not in target.has:
        return False

    def cycles_in_sbrk(count: int) -> int:
        with target.profile() as profile:
            _heap_after(reruns, attempt, count)
        return sum(cycles for name, (cycles, _) in profile.functions.items() if "sbrk" in name)

    return cycles_in_sbrk(rows) < cycles_in_sbrk(rows + len(attempt.picks))


def _leaking_rows(reruns: Reruns, attempt: Attempt, rows: int) -> Array:
    """Return as few rows of the sample as still leak when they are repeated."""
    rows = min(rows, 2 * _TWO_PAGES_ROWS)

    def leaks(picks: Array) -> bool:
        repeated = replace(attempt, picks=np.resize(picks, rows))
        outcome = reruns.run(repeated)
        if isinstance(outcome, Fault):
            return _growth_until(reruns, repeated, outcome) is not None
        return _steady_growth(reruns, repeated) is not None or _is_full(reruns, repeated, rows)

    picks = np.unique(attempt.picks)
    last_second = reruns.seconds + _MOST_SECONDS
    while len(picks) > 1 and reruns.seconds < last_second:
        half = next(filter(leaks, np.array_split(picks, 2)), None)
        if half is None:
            break
        picks = half
    return picks
