"""Find the predictions at which firmware acts on a counter, as it does to recalibrate at every 100,000th.

`counters` defines a counter and a prediction's age. A *turn* is an age at which two numbers that the code compares
become equal. While one row is repeated, the gap between them shrinks by a counter's step, so two traced rows show when
it will close.
"""

from collections import Counter
from itertools import combinations

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.counters import WARM_UP_ROWS, GrowingInteger
from harness.checks.rerun import Reruns
from harness.errors import HarnessError
from harness.isa.trace import STARTS_ROW, Trace, traced_places

_REPEATS = 16  # of one instruction that are traced in each row, as in a loop over some timers
_ROOM = 1 << 22  # entries of the trace
_WORD = 1 << 32

# The instructions that tell whether their operands are equal, or whether those add up to zero.
_COMPARING = {"cmp", "cb", "cbz", "cbnz", "sub", "rsb", "eor", "xor", "teq", "slt", "sltu", "udiv", "sdiv", "mls"}
_ADDING = {"cmn", "add"}

_Gaps = dict[tuple[int, int], list[int]]  # by an instruction's address, and how often it has run before in its row


def find_turns(reruns: Reruns, conditions: Conditions, pick: int, counters: list[GrowingInteger]) -> set[int]:
    """Return the turns of these counters, which one row of the sample moves."""
    rows = reruns.batch(np.full(WARM_UP_ROWS, pick))
    trace = reruns.rehearsal.trace(rows, conditions, stream=True, room=_ROOM, repeats=_REPEATS)
    if trace is None:
        raise HarnessError(
            f"{reruns.trial.model.name} could not be traced, to see what it compares {counters[0].name} with; "
            "look for a stub or a register that answers differently each time, or name the counter in state="
        )
    *_, earlier, later = np.split(trace.entries, np.flatnonzero(trace.entries[:, 0] & STARTS_ROW))
    earlier_gaps = _gaps_in(trace, earlier)
    steps = {abs(counter.step) for counter in counters}
    turns = set()
    for key, gaps in _gaps_in(trace, later).items():
        for before, gap in zip(earlier_gaps.get(key, ()), gaps, strict=False):
            for sign in (1, -1):
                step = sign * (before - gap) % _WORD
                if step in steps:
                    turns.add(WARM_UP_ROWS - 1 + sign * gap % _WORD // step)
    return turns


def _gaps_in(trace: Trace, entries: Array) -> _Gaps:
    """Return a number for each pair of operands that one row compares, which is zero where the two meet."""
    found: _Gaps = {}
    runs: Counter[int] = Counter()
    last_flip = (0, 0)  # the operands of the last exclusive or
    for first_word, *values in entries.tolist():
        instruction = trace.instructions[first_word & ~STARTS_ROW]
        if instruction.name not in _COMPARING and instruction.name not in _ADDING:
            continue
        operands = values[: len(traced_places(trace.isa, instruction))]
        if len(operands) == 1:  # a branch's immediate is its target, and it compares with zero
            operands.append(0 if instruction.is_branch else instruction.immediate or 0)
        if instruction.name == "eor":
            if operands[0] == last_flip[0] ^ last_flip[1]:  # a constant that is too wide for one instruction
                operands = [last_flip[0], last_flip[1] ^ operands[1]]
            last_flip = (operands[0], operands[1])
        sign = 1 if instruction.name in _ADDING else -1
        gaps = [first + sign * second for first, second in combinations(operands, 2)]
        found[instruction.address, runs[instruction.address]] = gaps
        runs[instruction.address] += 1
    return found
