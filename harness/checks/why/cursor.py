"""A position in two aligned runs, from which one can look at values and step back to what wrote them."""

from typing import Any, NamedTuple

from harness.checks.why import formulas as f
from harness.checks.why import meanings
from harness.checks.why.alignment import Alignment, Parting
from harness.checks.why.formulas import Formula, Loaded, View, Word
from harness.checks.why.pairs import Pair, constant_of, movement, read_both, size_of, wraps_around
from harness.checks.why.runs import FLAGS, FLOAT_FLAGS, Site

# Arm's condition codes, by their numbers.
_EQUALITY_CONDITIONS = (0, 1)  # EQ and NE
_UNSIGNED_CONDITIONS = (2, 3, 8, 9)  # CS, CC, HI and LS
_SIGN_CONDITIONS = (4, 5, 6, 7)  # MI, PL, VS and VC


class DecidingOperand(NamedTuple):
    """Of the two operands that decide a branch, the one that differs most between the runs."""

    formula: Formula
    view: View | None  # None for a float
    values: Pair
    limit: float | None  # the other operand, if that is the same in both runs
    is_signed: bool  # compilers make up unsigned tests and tests for equality, which may then wrap on purpose


class _Test(NamedTuple):
    """What a branch asks of the two numbers that were compared."""

    is_equality: bool
    is_unsigned: bool
    is_of_sign: bool = False  # it looks only at the sign or the overflow of their difference


class Cursor:
    """A moment of the failing run and the matching moment of the passing run. It starts at their ends."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment
        self.failing, self.passing = alignment.runs
        self.at: Pair = len(self.failing), len(self.passing)
        self.words: Pair = 0, 0  # what the instruction at the cursor has produced
        self.path: list[int] = []  # every moment of the failing run that the cursor has moved to

    @property
    def moment(self) -> int:
        """The position in the failing run."""
        return int(self.at[0])

    @property
    def site(self) -> Site:
        return self.failing.site(self.moment)

    def move_to(self, moments: Pair) -> None:
        self.at = moments
        self.path.append(moments[0])

    def writers(self, register: int) -> Pair:
        """Return the last moment before the cursor that wrote a register, or None, for each run."""
        return self.failing.writer(self.at[0], register), self.passing.writer(self.at[1], register)

    def are_twins(self, moments: Pair) -> bool:
        """Return whether both moments exist, and match each other."""
        return None not in moments and self.alignment.twin(0, moments[0]) == moments[1]

    def values(self, formula: Formula) -> Pair:
        """Return what a formula of the instruction at the cursor comes to in each run."""
        return self._value(formula, 0), self._value(formula, 1)

    def move_to_comparison(self, parting: Parting) -> DecidingOperand | None:
        """Move to the comparison that made two runs part, and return its deciding operand. None if there is none."""
        self.move_to(parting.branch)
        branch = self.site.instruction
        test: _Test | None
        if branch.name.startswith("cb"):  # compares and branches in one instruction
            test = _Test(is_equality=branch.variant in ("", "beq", "bne"), is_unsigned=branch.variant.endswith("u"))
        else:
            test = self._move_to_flag_setter()
        return None if test is None else self._deciding_operand(test)

    def _value(self, formula: Formula, side: int) -> Any:
        run = self.alignment.runs[side]

        def leaf(word: Word | Loaded) -> int:
            # A trace does not hold what a load found, but the instruction that used it has told.
            held = run.register(self.at[side], word.place) if isinstance(word, Word) else None
            return self.words[side] if held is None else held

        return f.evaluate(formula, leaf)

    def _move_to_flag_setter(self) -> _Test | None:
        """Move from an Arm branch to the instruction that set its flags, and return what the branch tests."""
        condition = self._condition()
        if condition is None:
            return None
        self.at = self.at[0] + 1, self.at[1] + 1  # the last shared instruction may itself have set the flags
        for flags in (FLAGS, FLOAT_FLAGS):
            writers = self.writers(flags)
            if None in writers or self.failing.site(writers[0]) is not self.passing.site(writers[1]):
                return None
            self.move_to(writers)
            if self.site.instruction.name != "vmrs":  # which only copies the FPU's flags
                break
        is_unsigned = condition in _UNSIGNED_CONDITIONS
        if self._has_equal_upper_halves():
            self.move_to(self.writers(FLAGS))
            is_unsigned = True
        return _Test(condition in _EQUALITY_CONDITIONS, is_unsigned, condition in _SIGN_CONDITIONS)

    def _condition(self) -> int | None:
        """Return the condition code on which the runs part at the cursor."""
        if self.site.instruction.is_branch:
            return self.site.instruction.condition
        # Inside an IT block, the runs part before the instruction that has the condition.
        for run, moment in zip(self.alignment.runs, self.at, strict=True):
            following = run.site(min(moment + 1, len(run) - 1)).instruction
            if following.in_it:
                return following.condition
        return None

    def _has_equal_upper_halves(self) -> bool:
        """Return whether the instruction ends a 64-bit comparison that the lower halves have decided."""
        instruction = self.site.instruction
        if instruction.name != "sbc" or None in self.writers(FLAGS):
            return False
        return not any(movement(None, self.values(operand)) for operand in meanings.compared_by(instruction) or ())

    def _deciding_operand(self, test: _Test) -> DecidingOperand | None:
        site = self.site
        compared = (site.first_result, 0) if site.routine else meanings.compared_by(site.instruction)
        if compared is None:
            return None
        if site.instruction.name == "sub" and test.is_of_sign:
            compared = f.difference(*compared), 0
        words = [self.values(operand) for operand in compared]
        view = None
        if not site.instruction.is_float:
            view = f.UNSIGNED if test.is_unsigned else f.SIGNED
        number = max((0, 1), key=lambda n: size_of(movement(view, words[n])))
        if test.is_equality and view and wraps_around(view, words[number]):  # equality has no sign of its own
            view = f.UNSIGNED
        return DecidingOperand(
            formula=compared[number],
            view=view,
            values=read_both(view, words[number]),
            limit=constant_of(read_both(view, words[1 - number])),
            is_signed=not (test.is_equality or test.is_unsigned),
        )
