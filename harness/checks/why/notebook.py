"""Keep the clues of a walk, and decide which of them are sure."""

from dataclasses import replace
from typing import Any

from harness.checks.why.cursor import Cursor
from harness.checks.why.findings import OVERFLOWS, Cause, Clue
from harness.checks.why.formulas import SIGNED, OperationKind, Reading, View
from harness.checks.why.pairs import Pair, least_movement, movement

SURE_GROWTH = 4  # an overflow that makes the difference so many times larger is taken for the cause
_ECHO_WEIGHT = 2  # the most for an overflow that may only pass on an earlier one; too little to be sure


class Notebook:
    """The clues that a walk has found at its cursor, the latest in the run first.

    A narrowing is at first only pending. A value is often cut to the same width several times, as by a cast and then
    by a store, and the earliest cut is the one to blame. The walk meets that one last.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.clues: list[Clue] = []
        self.has_sure_clue = False
        self.pending: Clue | None = None
        self.last_cast: int | None = None  # the moment of the last cast that the walk has met
        # These three describe the later instruction that takes the followed value for signed or unsigned.
        self.reader: int | None = None  # its moment
        self.read_field = SIGNED  # the bits that it takes
        self.reader_proves = True  # false for comparisons that compilers make up, which may wrap on purpose
        self.is_direct = True  # the jump has come all the way as a number, and was never cancelled
        self.expects_carry = False  # the next overflow is that of a lower half, and so is no clue
        self._cursor = cursor

    def set_reader(self, field: View, *, proves: bool) -> None:
        """Make the instruction at the cursor the reader of the value that is followed from here."""
        self.reader = self._cursor.moment
        self.read_field = field
        self.reader_proves = proves

    def note(self, cause: Cause, values: Pair, view: View = SIGNED, weight: float = 0, **more: Any) -> None:
        """Keep a clue at the cursor. `more` are further fields of it."""
        self._keep(self._clue(cause, values, view, weight, **more))

    def check_range(
        self,
        cause: Cause,
        view: View,
        words: Pair,
        exact: int,
        kind: OperationKind | None = None,
        *,
        is_echo: bool = False,
    ) -> None:
        """Note an overflow if a result's `words` do not differ by `exact`, as they would with unlimited bits.

        With `is_echo`, an operand has wrapped already, so this may only be the effect of an earlier overflow.
        """
        moved = movement(view, words)
        if moved != exact:
            passing = view.read(words[1])
            weight = _growth(moved, exact)
            if is_echo:
                weight = min(weight, _ECHO_WEIGHT)
            self.note(cause, (passing + exact, passing), view, weight, kind=kind)

    def check_cast(self, view: View, words: Pair) -> None:
        """Look at an instruction that drops the bits of `words` above the view. If that loses any, it is pending."""
        if view.top in (8, 16):
            view = View(0, view.top, view.reading)
        if self.pending and self.pending.view.width != view.width:
            self.settle()
        self.pending = None
        self.last_cast = self._cursor.moment
        uncut = View(view.low, 32 - view.low, Reading.SIGNED)
        moved = movement(view, words)
        exact = least_movement(uncut, words)
        passing = view.read(words[1])
        if moved != exact and (abs(exact) < abs(moved) or passing == uncut.read(words[1])):
            self.blame_last_cast(view, passing, exact, moved)

    def blame_last_cast(self, view: View, passing: int, exact: int, moved: int) -> None:
        """Make the last cast the pending narrowing: its result has `moved`, where it should have moved by `exact`."""
        assert self.last_cast is not None
        clue = self._clue(Cause.NARROWING, (passing + exact, passing), view, _growth(moved, exact))
        self.pending = replace(clue, moment=self.last_cast)

    def settle(self, source: int | None = None) -> None:
        """Keep the pending narrowing, as no earlier cast can replace it. `source` is the moment that made its value."""
        if self.pending:
            self._keep(replace(self.pending, source=source))
            self.pending = None

    def _clue(self, cause: Cause, values: Pair, view: View, weight: float, **more: Any) -> Clue:
        is_sure = cause in OVERFLOWS and weight >= SURE_GROWTH and self.reader_proves and self.is_direct
        moment = self._cursor.moment
        return Clue(cause, moment, *values, view, is_sure, weight, reader=self.reader, field=self.read_field, **more)

    def _keep(self, clue: Clue) -> None:
        if clue.cause in OVERFLOWS and self.expects_carry:
            self.expects_carry = False
            return
        self.clues.append(clue)
        self.has_sure_clue |= clue.is_sure


def _growth(moved: int, exact: int) -> float:
    return abs(moved / (exact or 1))
