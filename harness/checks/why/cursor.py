"""A place in two aligned runs, from which one can look at values and step back to what wrote them."""

import math
from typing import Any, NamedTuple

from harness.checks.why import formulas as f
from harness.checks.why import meanings
from harness.checks.why.formulas import Formula, Loaded, Reading, View, Word
from harness.checks.why.runs import FLAGS, FLOAT_FLAGS, Alignment, Parting

Pair = tuple[Any, Any]  # something of the failing run, and the same of the passing one

_UNSIGNED_CONDITIONS, _EQUALITY_CONDITIONS = (2, 3, 8, 9), (0, 1)  # CS, CC, HI and LS; EQ and NE
_SIGN_CONDITIONS = (4, 5, 6, 7)  # MI, PL, VS and VC


class DecidingOperand(NamedTuple):
    """The operand that has moved most, of the two that decide a branch."""

    formula: Formula
    view: View | None
    values: Pair
    limit: float | None  # the other operand, if that is the same in both runs
    is_signed: bool  # compilers make up the other kinds, which may then wrap on purpose


class Cursor:
    """It starts at the ends of the runs."""

    def __init__(self, alignment: Alignment) -> None:
        self.path: list[int] = []  # the failing run's moments on the way
        self._runs = alignment.runs
        self._at: Pair = len(self._runs[0]), len(self._runs[1])
        self._words: Pair = 0, 0  # what the instruction at hand has produced

    def comparison(self, parting: Parting) -> DecidingOperand | None:
        """Move to the comparison that has decided a branch."""
        failing, passing = self._runs
        self._move_to(parting.branch)
        branch = failing.site(parting.branch[0]).instruction
        if branch.name.startswith("cb"):
            is_equality = branch.variant in ("", "beq", "bne")
            is_unsigned = branch.variant.endswith("u")
            condition = None
        else:
            # Inside an IT block, the runs part before the instruction that has the condition.
            after = [
                run.site(min(m + 1, len(run) - 1)).instruction for run, m in zip(self._runs, self._at, strict=True)
            ]
            deciding = [branch] if branch.is_branch else [i for i in after if i.in_it]
            if not deciding or (condition := deciding[0].condition) is None:
                return None
            is_equality = condition in _EQUALITY_CONDITIONS
            is_unsigned = condition in _UNSIGNED_CONDITIONS
            self._at = self._at[0] + 1, self._at[1] + 1
            for flags in (FLAGS, FLOAT_FLAGS):
                writers = self._writers(flags)
                if None in writers or failing.site(writers[0]) is not passing.site(writers[1]):
                    return None
                self._move_to(writers)
                if failing.site(writers[0]).instruction.name != "vmrs":
                    break
            if self._has_equal_upper_halves():
                self._move_to(self._writers(FLAGS))
                is_unsigned = True
        site = failing.site(self._at[0])
        compared = (next(iter(site.results.values())), 0) if site.routine else meanings.compared_by(site.instruction)
        if compared is None:
            return None
        is_float = site.instruction.is_float
        if not is_float and site.instruction.name == "sub" and condition in _SIGN_CONDITIONS:
            compared = f.difference(*compared), 0
        words = [self._values(operand) for operand in compared]
        view = None if is_float else f.UNSIGNED if is_unsigned else f.SIGNED
        number = max((0, 1), key=lambda n: size_of(movement(view, words[n])))
        if is_equality and view and movement(view, words[number]) != least_movement(view, words[number]):
            view = f.UNSIGNED
        limits = read_both(view, words[1 - number])
        limit = limits[0] if limits[0] == limits[1] else None
        return DecidingOperand(
            compared[number], view, read_both(view, words[number]), limit, not (is_equality or is_unsigned)
        )

    def _has_equal_upper_halves(self) -> bool:
        """Whether the instruction ends a 64-bit comparison that the lower halves have decided."""
        instruction = self._runs[0].site(self._at[0]).instruction
        if instruction.name != "sbc" or None in self._writers(FLAGS):
            return False
        return not any(movement(None, self._values(operand)) for operand in meanings.compared_by(instruction) or ())

    def _values(self, formula: Formula) -> Pair:
        def on(side: int) -> Any:
            def leaf(word: Word | Loaded) -> int:
                held = self._runs[side].register(self._at[side], word.place) if isinstance(word, Word) else None
                return self._words[side] if held is None else held

            return f.evaluate(formula, leaf)

        return on(0), on(1)

    def _move_to(self, moments: Pair) -> None:
        self._at = moments
        self.path.append(moments[0])

    def _writers(self, register: int) -> Pair:
        failing, passing = self._runs
        return failing.writer(self._at[0], register), passing.writer(self._at[1], register)


def read_both(view: View | None, words: Pair) -> Pair:
    return words if view is None else (view.read(int(words[0])), view.read(int(words[1])))


def movement(view: View | None, words: Pair) -> Any:
    failing, passing = read_both(view, words)
    return failing - passing


def least_movement(view: View, words: Pair) -> int:
    """The difference by the shorter way round."""
    return int(View(0, view.width, Reading.SIGNED).read(movement(view, words)))


def size_of(difference: float) -> float:
    return math.inf if difference != difference else abs(difference)
