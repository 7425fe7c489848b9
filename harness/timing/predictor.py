"""A branch predictor that remembers something of each branch, as the Cortex-M7's branch target cache does.

Each branch has a state from 0 to 7 in one byte of a table, and 0 means that it has not been taken. An edge carries a
rule that gives, for each state, the cycles to add and the state to go to. So the engines only look up and store.

Arm publishes neither the cache's size nor its policy. It is taken to hold every branch, with the usual counter of two
bits for the direction, and the last target for a branch through a register.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from harness.isa.instruction import Instruction

SLOTS = 4096  # the size of the table; branches that lie a multiple of 8 KiB apart share a state
_STATE_BITS = 3
_STATES = 1 << _STATE_BITS
_UNSEEN, _STRONGLY_NOT_TAKEN, _WEAKLY_NOT_TAKEN, _WEAKLY_TAKEN, _STRONGLY_TAKEN = range(5)


class GuessTerm(NamedTuple):
    """The term of an edge that leaves a predicted branch."""

    slot: int  # where the table has the branch's state
    rule: int  # a byte for each state, lowest first: the next state, and above its three bits the cycles


def by_direction(branch: Instruction, taken: bool, penalty: int) -> GuessTerm:
    """Return the term for a branch that goes this way, which costs `penalty` cycles if the other was expected."""

    def outcome(state: int) -> tuple[int, int]:
        expects_taken = state >= _WEAKLY_TAKEN
        cycles = 0 if expects_taken == taken else penalty
        if state == _UNSEEN:
            return cycles, _WEAKLY_TAKEN if taken else _UNSEEN
        if taken:
            return cycles, min(state + 1, _STRONGLY_TAKEN)
        return cycles, max(state - 1, _STRONGLY_NOT_TAKEN)

    return _guess(branch, map(outcome, range(_STATES)))


def by_target(branch: Instruction, target: int, penalty: int) -> GuessTerm:
    """Return the term for a branch to `target`, which costs `penalty` cycles if it went elsewhere the last time.

    The state is a digest of the last target, so one change of target in seven goes unnoticed.
    """
    digest = 1 + target // 2 % (_STATES - 1)
    return _guess(branch, ((0 if state == digest else penalty, digest) for state in range(_STATES)))


def step(rule: Any, state: Any) -> tuple[Any, Any]:
    """Return the cycles and the next state. Numba runs this on numbers, and the translator on its symbolic values."""
    outcome = rule >> (8 * state) & 0xFF
    return outcome >> _STATE_BITS, outcome & (_STATES - 1)


def _guess(branch: Instruction, outcomes: Iterable[tuple[int, int]]) -> GuessTerm:
    rule = bytes(cycles << _STATE_BITS | state for cycles, state in outcomes)
    return GuessTerm(branch.address // 2 % SLOTS, int.from_bytes(rule, "little"))
