"""Tell a heap that grows with every prediction from one that grows for a while and then stays."""

from dataclasses import replace

import numpy as np

from harness.calling.values import Array
from harness.checks.failure import failure
from harness.checks.rerun import Attempt, Reruns
from harness.errors import Fault, NoRoom
from harness.firmware.symbols import Symbol
from harness.target.capability import Capability
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

# Where the _sbrk of newlib, of STM32CubeIDE and of picolibc, and the malloc of avr-libc, keep the heap's end.
_HEAP_ENDS = ("heap_end", "__sbrk_heap_end", "brk", "__brkval")
_PAGE_ROWS = 1100  # newlib takes 4 kB at a time, and loses at least 8 bytes to a leak, so this many rows take two pages
_PAGE_SECONDS = 0.25  # nominal ones, like the next, that may be spent to reach that many rows
_MOST_SECONDS = 5
_MOST_ROWS = 1 << 18
_MOST_BYTES = 64 << 20


def heap_end(rehearsal: Rehearsal) -> Symbol | None:
    """The variable that shows the heap's size, for a target that does not measure it."""
    image = rehearsal.target.image
    for symbol in image.variables():
        if symbol.size == image.word_bytes and any(word in _HEAP_ENDS for word in symbol.name.split(".")):
            return replace(symbol, address=symbol.address % (1 << 8 * image.word_bytes))
    return None


def report_leak(reruns: Reruns, attempt: Attempt, results: Results | None, runs_out: bool = False) -> None:
    """Raise if the heap keeps growing. `results` are the attempt's, if any; `runs_out` says that a next row fails."""
    assert reruns.clean is not None
    if not (attempt.conditions.heap_end or (results or reruns.clean).heap_bytes or runs_out):
        return
    try:
        growth = _last_growth(reruns, attempt) if runs_out else _endless_growth(reruns, attempt, results)
        if growth is None:
            return
        picks = _leaking_rows(reruns, attempt, growth[0])
    except NoRoom:
        return
    rows, nbytes = growth
    trial = reruns.trial
    lines = [
        ("heap", f"{nbytes:,} bytes after {rows:,} predictions in a row, and it asks for more"),
        ("remedy", "free what a prediction allocates, on every path, or allocate it once"),
    ]
    headline = f"{trial.model.name} leaks memory: its heap grows from one prediction to the next"
    found = "with rows run one after another"
    raise failure(trial, headline, reruns.batch(picks), lines, found, trial.again, paste=len(picks) == 1)


def _heap(reruns: Reruns, attempt: Attempt, rows: int) -> int | Fault:
    """Its size after the attempt's rows, cut or repeated to make up `rows`."""
    outcome = reruns.run(replace(attempt, picks=np.resize(attempt.picks, rows)))
    return outcome if isinstance(outcome, Fault) else outcome.heap_bytes or 0


def _last_growth(reruns: Reruns, attempt: Attempt) -> tuple[int, int] | None:
    """The attempt's rows and the heap after them, if it grew in their second quarter and in their second half."""
    rows = len(attempt.picks)
    sizes: list[int] = []
    for count in (rows, rows // 2, max(rows // 4, 1)):
        size = _heap(reruns, attempt, count)
        if isinstance(size, Fault) or not size or (sizes and size >= sizes[-1]):
            return None
        sizes.append(size)
    return rows, sizes[0]


def _endless_growth(reruns: Reruns, attempt: Attempt, results: Results | None) -> tuple[int, int] | None:
    """Run ever more rows while the heap grows. Give their number and its size if it never stops."""
    assert reruns.clean is not None
    per_row = reruns.trial.seconds_per_further_row()
    most = min(_MOST_ROWS, int(_MOST_SECONDS / per_row), _MOST_BYTES // reruns.rehearsal.bound.plan.row_bytes)
    rows, size = len(attempt.picks), results.heap_bytes if results else None
    enough = min(_PAGE_ROWS, int(_PAGE_SECONDS / per_row), most)
    if size is not None and rows >= enough and size <= (reruns.clean.heap_bytes or 0):
        return None
    if size is None:
        size = first if isinstance(first := _heap(reruns, attempt, rows), int) else 0
    for step in range(64):
        longer = max(2 * rows if step == 0 else 4 * rows, enough)
        if step > 1 and longer > most:
            break
        grown = _heap(reruns, attempt, longer)
        if isinstance(grown, Fault):
            return _last_growth(reruns, replace(attempt, picks=np.resize(attempt.picks, max(grown.row, 2))))
        if grown <= size:
            if size <= (reruns.clean.heap_bytes or 0):
                return None
            # A board does not show whether its heap is full, so there it is enough to have grown for long.
            is_full = step > 1 if attempt.conditions.heap_end else _is_full(reruns, attempt, rows)
            return (rows, size) if is_full else None
        rows, size = longer, grown
    return rows, size


def _is_full(reruns: Reruns, attempt: Attempt, rows: int) -> bool:
    """Whether a heap that has stopped growing after `rows` still asks for memory. Only a profile shows that."""
    target = reruns.trial.model.target
    if Capability.PROFILES not in target.has:
        return False
    asked = []
    for count in (rows, rows + len(attempt.picks)):
        with target.profile() as profile:
            _heap(reruns, attempt, count)
        asked.append(sum(cycles for name, (cycles, _) in profile.functions.items() if "sbrk" in name))
    return asked[1] > asked[0]


def _leaking_rows(reruns: Reruns, attempt: Attempt, rows: int) -> Array:
    """As few rows of the sample as still leak when they are repeated."""
    picks = np.unique(attempt.picks)
    rows = min(rows, 2 * _PAGE_ROWS)
    last_second = reruns.seconds + _MOST_SECONDS
    while len(picks) > 1 and reruns.seconds < last_second:
        for half in np.array_split(picks, 2):
            fewer = replace(attempt, picks=np.resize(half, rows))
            size = _heap(reruns, fewer, rows)
            cut = replace(fewer, picks=fewer.picks[: max(size.row, 2)]) if isinstance(size, Fault) else fewer
            if _last_growth(reruns, cut) or (isinstance(size, int) and _is_full(reruns, fewer, rows)):
                picks = half
                break
        else:
            break
    return picks
