"""Find neighbours: two inputs that differ by one step in one element, of which one fails and the other passes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.rule import Ruling
from harness.checks.trial import Trial
from harness.checks.why.findings import Unclear
from harness.errors import Fault
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import LayerResults, Results

_MOST_AT_ONCE = 16  # inputs on the way between two others
_CYCLES_AT_ONCE = 400_000  # that those may take together
_MOST_ROUNDS = 200
_OTHER_ROWS = 32
_CLOSE_FLOATS = 1e-12  # halving would take hundreds of rounds to come next to zero, so floats are only brought so close


class NoAnswer(Unclear):
    """The reference knows only the check's own inputs, as an array of expected outputs does."""


class TriedInput(NamedTuple):
    """An input that has been run. It is one row, or the rows of a stream, of which the last is looked at."""

    case: Batch
    ruling: Ruling  # on the batch that it ran in
    row: int  # its index in that batch
    fails: bool

    def instructions(self) -> Array:
        """Return how many instructions each of its rows has run."""
        counts = self.ruling.results.instructions
        assert counts is not None
        return counts[self.row + 1 - len(self.case[0]) : self.row + 1]


class Judge:
    """Runs inputs for an explanation. The check's figures, the report and the gate see none of them.

    With `layer`, an index among the model's `layer_outputs`, that output stands in for the model's own. Without
    `applies_rule`, the inputs are only run, and every one passes.
    """

    def __init__(self, trial: Trial, rehearsal: Rehearsal, layer: int | None = None, applies_rule: bool = True) -> None:
        self.trial = trial
        self.outputs = trial.model.outputs if layer is None else [trial.model.layer_outputs[layer]]
        self.at_once = 1  # how many inputs it is worth running together
        self.instructions = 0  # that have run so far
        self.threshold: float | None = None  # if set, an input fails only by an error that is larger
        self._rehearsal = rehearsal
        self._layer = layer
        self._applies_rule = applies_rule

    def try_one(self, case: Batch) -> TriedInput | None:
        """Run and judge an input. Return None if it is not valid, or if the firmware faults."""
        return next(iter(self.try_all([case])), None)

    def try_all(self, cases: list[Batch]) -> list[TriedInput]:
        """Run and judge inputs, and return them in order, less those that are not valid or that fault."""
        trial = self.trial
        if not cases or (trial.stream and len(cases) > 1):
            return self._try_singly(cases)
        batch, valid = trial.valid(joined(cases))
        if not len(batch[0]) or (trial.stream and len(batch[0]) < len(cases[0][0])):
            return []
        try:
            results = self._run(batch)
        except Fault:
            return [] if len(cases) == 1 else self._try_singly(cases)
        self.instructions += int(results.counts.sum())
        ruling = self._rule_on(batch, results)
        if trial.stream:  # it is cut off at its first failing row
            row = int(ruling.failed.argmax()) if ruling.failed.any() else len(batch[0]) - 1
            return [TriedInput(tuple(array[: row + 1] for array in batch), ruling, row, bool(ruling.failed[row]))]
        self.at_once = int(np.clip(_CYCLES_AT_ONCE // results.counts.max(), 1, _MOST_AT_ONCE))
        kept = cases if valid is None else [cases[number] for number in valid.tolist()]
        return [TriedInput(case, ruling, row, bool(ruling.failed[row])) for row, case in enumerate(kept)]

    def simplest(self, case: Batch) -> Batch:
        """Return the input of a case's shape in which every element is as simple as its bounds allow."""
        specs = self.trial.model.inputs
        return tuple(np.full(array.shape, spec.simplest, array.dtype) for spec, array in zip(specs, case, strict=True))

    def others(self, case: Batch) -> Iterator[list[Batch]]:
        """Yield groups of inputs of a case's shape: the simplest, some that the check has run, and some new ones."""
        trial = self.trial
        rows = len(case[0])
        yield [self.simplest(case)]
        if trial.stream and rows > 1:  # the same stream a row later, so that it ends before it fails
            yield [tuple(np.concatenate([array[:1], array[:-1]]) for array in case)]
        if trial.sample.seen:
            yield _each_row(trial.sample.rows(_OTHER_ROWS), rows)
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            fresh = [Candidates(s, s.shape, rng).fresh(_OTHER_ROWS).reshape(-1, *s.shape) for s in trial.model.inputs]
        yield _each_row(tuple(fresh), rows)

    def _try_singly(self, cases: list[Batch]) -> list[TriedInput]:
        return [tried for case in cases for tried in self.try_all([case])]

    def _run(self, batch: Batch) -> Results:
        stream = self.trial.stream
        if self._layer is None:
            return self._rehearsal.run(batch, Conditions(), stream=stream)
        rows = len(batch[0])
        taps = self.trial.model.layers
        layers = [LayerResults(np.full(rows, -1), [np.zeros(rows, spec.whole) for spec in tap.outputs]) for tap in taps]
        with self._rehearsal.target.tapping(taps, layers):
            return replace(self._rehearsal.run(batch, Conditions(), stream=stream), layers=layers)

    def _rule_on(self, batch: Batch, results: Results) -> Ruling:
        if not self._applies_rule:
            return Ruling(results, np.zeros(len(batch[0]), bool), lambda _: ("", []), list)
        try:
            ruling = self.trial.rule.judge(batch, results, False)
        except Exception as error:  # the user's code, which may be written for its own data alone
            raise NoAnswer("the reference gives no answer for inputs near this one") from error
        if self._layer is not None:
            ruling = ruling.by_layer()[self._layer]
        if self.threshold is not None and ruling.errors is not None:
            ruling.failed = ruling.failed & ~(ruling.errors <= self.threshold)
        return ruling


def find(judge: Judge, failing: TriedInput, passing: TriedInput) -> tuple[TriedInput, TriedInput]:
    """Bring a failing and a passing input together. Where the precondition allows, they end as neighbours."""
    for _ in range(_MOST_ROUNDS):
        between = _between(failing.case, passing.case, judge.at_once)
        on_the_way = judge.try_all(between)
        if between and not on_the_way:  # none was valid, so look more closely
            on_the_way = judge.try_all(_between(failing.case, passing.case, _OTHER_ROWS))
        if not on_the_way:
            break
        for tried in on_the_way:
            if not tried.fails:
                passing = tried
                break
            failing = tried
            if judge.trial.stream:  # it may have become shorter than the others
                break
        passing = passing._replace(case=tuple(array[: len(failing.case[0])] for array in passing.case))
    if judge.trial.stream:
        passing = passing._replace(row=failing.row)
    return failing, passing


def along(judge: Judge, start: Batch, towards: Batch, factors: list[float]) -> list[TriedInput]:
    """Try the inputs at so many times the way from one input to another, held to the Inputs' bounds."""
    cases = {}
    for factor in factors:
        arrays = []
        for spec, first, second in zip(judge.trial.model.inputs, start, towards, strict=True):
            low, high = (np.reshape(rail, spec.shape) for rail in spec.rails())
            moved = first + factor * (second.astype(np.float64) - first)
            if first.dtype.kind != "f":
                moved = np.round(moved)
            arrays.append(np.clip(moved, low, high).astype(first.dtype))
        case = tuple(arrays)
        cases[_key(case)] = case
    return judge.try_all(list(cases.values()))


def passing_rows(judge: Judge, most: int) -> list[TriedInput]:
    """Return those that pass among a sample of the check's own rows."""
    if not judge.trial.sample.seen:
        return []
    return [tried for tried in judge.try_all(_each_row(judge.trial.sample.rows(most), 1)) if not tried.fails]


def passing_inputs(judge: Judge, case: Batch) -> Iterator[TriedInput]:
    """Yield inputs of a case's shape that pass. They are run only as they are asked for."""
    for group in judge.others(case):
        at_once = judge.at_once
        for start in range(0, len(group), at_once):
            yield from (tried for tried in judge.try_all(group[start : start + at_once]) if not tried.fails)


def joined(cases: list[Batch]) -> Batch:
    """Return one batch with the rows of all the cases."""
    return tuple(np.concatenate(arrays) for arrays in zip(*cases, strict=True))


def _key(case: Batch) -> bytes:
    return b"".join(array.tobytes() for array in case)


def _each_row(batch: Batch, repeats: int) -> list[Batch]:
    """Return a case for each row of a batch, in which that row is repeated."""
    return [tuple(array[row : row + 1].repeat(repeats, 0) for array in batch) for row in range(len(batch[0]))]


def _between(failing: Batch, passing: Batch, count: int) -> list[Batch]:
    """Return up to `count` inputs on the way from one to the other, in that order. Neighbours have none.

    All elements move together until they are one step apart. Then they take that step one after the other.
    """
    ends = [(first.ravel(), second.ravel()) for first, second in zip(failing, passing, strict=True)]
    fractions = np.arange(1, count + 1) / (count + 1)
    rows = [np.stack([_mixed(first, second, fraction) for fraction in fractions]) for first, second in ends]
    has_room = [((row != first) & (row != second)).any() for row, (first, second) in zip(rows, ends, strict=True)]
    if not any(has_room):
        rows = _one_after_the_other(ends, fractions)
    cases = {}
    for flat in zip(*rows, strict=True):
        cases[_key(flat)] = tuple(row.reshape(array.shape) for row, array in zip(flat, failing, strict=True))
    for end in (failing, passing):
        cases.pop(_key(end), None)
    return list(cases.values())


def _one_after_the_other(ends: list[tuple[Array, Array]], fractions: Array) -> list[Array]:
    """Return for each Input a row per fraction, in which that share of the differing elements has the second value."""
    differing = np.concatenate([first != second for first, second in ends])
    counts = np.unique((fractions * differing.sum()).round().clip(1, None))
    has_moved = differing.cumsum() <= counts[counts < differing.sum(), None]
    by_input = np.split(has_moved, np.cumsum([len(first) for first, _ in ends])[:-1], axis=1)
    return [np.where(moved, second, first) for moved, (first, second) in zip(by_input, ends, strict=True)]


def _mixed(first: Array, second: Array, fraction: float) -> Array:
    """Return the values at a fraction of the way from the first to the second, in their own type."""
    if first.dtype.kind == "f":
        mixed = (first + fraction * (second.astype(np.float64) - first)).astype(first.dtype)
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(mixed) & (abs(mixed - first) > _CLOSE_FLOATS), mixed, first)
    # The fraction is applied in 1024ths, since a float cannot hold every 64-bit integer. A half rounds down.
    wide = object if first.itemsize == 8 else np.int64
    distance = second.astype(wide) - first.astype(wide)
    steps = (abs(distance) * round(fraction * 1024) + 511) // 1024
    return np.asarray(first.astype(wide) + np.where(distance < 0, -steps, steps)).astype(first.dtype)
