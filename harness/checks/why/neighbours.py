"""Find two inputs that are next to each other, of which one fails and the other passes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.trial import Ruling, Trial
from harness.checks.why.runs import Unclear
from harness.errors import Fault
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import LayerResults, Results

_MOST_POINTS = 16  # on the way between two inputs, that are run at once
_POINT_CYCLES = 400_000  # that they may take together
_MOST_ROUNDS = 200
_OTHER_ROWS = 32


class NoAnswer(Unclear):
    """The reference knows only the check's own inputs, as an array does."""


class TriedInput(NamedTuple):
    """An input that has been run. It is one row, or the rows of a stream, of which the last is looked at."""

    case: Batch
    verdict: Ruling
    row: int  # in the verdict
    fails: bool

    def instructions(self) -> Array:
        """Those of each of its rows."""
        counts = self.verdict.results.instructions
        assert counts is not None
        return counts[self.row + 1 - len(self.case[0]) : self.row + 1]


class Judge:
    """Runs inputs for an explanation. The check's figures, the report and the gate see none of them."""

    def __init__(self, trial: Trial, rehearsal: Rehearsal, layer: int | None = None) -> None:
        """With `layer`, a number among the model's `layer_outputs`, that stands for the model's outputs."""
        self.trial = trial
        self.outputs = trial.model.outputs if layer is None else [trial.model.layer_outputs[layer]]
        self._layer = layer
        self.rehearsal = rehearsal
        self.width = 1  # how many inputs to run at once
        self.instructions = 0  # that have run so far
        self.threshold: float | None = None  # if set, an input fails only by an error that is larger

    def point(self, case: Batch, judges: bool = True) -> TriedInput | None:
        """None if the input is not valid, or if the firmware faults."""
        return self.points([case], judges)[0]

    def points(self, cases: list[Batch], judges: bool = True) -> list[TriedInput | None]:
        """Unless it `judges`, every input passes."""
        trial = self.trial
        if trial.stream and len(cases) > 1:
            return [self.point(case, judges) for case in cases]
        found: list[TriedInput | None] = [None] * len(cases)
        batch, valid = trial.valid(tuple(np.concatenate(arrays) for arrays in zip(*cases, strict=True)))
        if not len(batch[0]) or (trial.stream and len(batch[0]) < len(cases[0][0])):
            return found
        try:
            results = self._run(batch)
        except Fault:
            return found if len(cases) == 1 else [self.point(case, judges) for case in cases]
        self.instructions += int(results.counts.sum())
        self.width = 1 if trial.stream else int(np.clip(_POINT_CYCLES // results.counts.max(), 1, _MOST_POINTS))
        verdict = Ruling(results, np.zeros(len(batch[0]), bool), lambda _: ("", []), list)
        try:
            verdict = trial.rule.judge(batch, results, False) if judges else verdict
        except Exception as error:  # the user's code, which may be written for its own data alone
            raise NoAnswer("the reference gives no answer for inputs near this one") from error
        if judges and self._layer is not None:
            verdict = verdict.by_layer()[self._layer]
        if self.threshold is not None and verdict.errors is not None:
            verdict.failed = verdict.failed & ~(verdict.errors <= self.threshold)
        if trial.stream:
            row = int(verdict.failed.argmax()) if verdict.failed.any() else len(batch[0]) - 1
            return [TriedInput(tuple(array[: row + 1] for array in batch), verdict, row, bool(verdict.failed[row]))]
        for row, number in enumerate(range(len(cases)) if valid is None else valid.tolist()):
            found[number] = TriedInput(cases[number], verdict, row, bool(verdict.failed[row]))
        return found

    def _run(self, batch: Batch) -> Results:
        stream = self.trial.stream
        if self._layer is None:
            return self.rehearsal.run(batch, Conditions(), stream=stream)
        rows, taps = len(batch[0]), self.trial.model.layers
        layers = [LayerResults(np.full(rows, -1), [np.zeros(rows, spec.whole) for spec in tap.outputs]) for tap in taps]
        with self.rehearsal.target.tapping(taps, layers):
            return replace(self.rehearsal.run(batch, Conditions(), stream=stream), layers=layers)

    def others(self, case: Batch) -> Iterator[list[Batch]]:
        """Groups of inputs of a case's shape: the simplest, some that the check has run, and some new ones."""
        trial, rows = self.trial, len(case[0])
        specs = trial.model.inputs
        yield [tuple(np.full(a.shape, spec.simplest, a.dtype) for spec, a in zip(specs, case, strict=True))]
        if trial.stream and rows > 1:
            yield [tuple(np.concatenate([array[:1], array[:-1]]) for array in case)]
        if trial.sample.seen:
            yield _each_row(trial.sample.rows(_OTHER_ROWS), rows)
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            fresh = [Candidates(s, s.shape, rng).fresh(_OTHER_ROWS).reshape(-1, *s.shape) for s in specs]
        yield _each_row(tuple(fresh), rows)


def find(judge: Judge, failing: TriedInput, passing: TriedInput) -> tuple[TriedInput, TriedInput]:
    """Bring two inputs together. Where the precondition allows, they end one step apart in one element."""
    for _ in range(_MOST_ROUNDS):
        between = _between(failing.case, passing.case, judge.width)
        points = [point for point in judge.points(between) if point] if between else []
        if not points and between:
            points = [point for point in judge.points(_between(failing.case, passing.case, _OTHER_ROWS)) if point]
        if not points:
            break
        for point in points:
            if not point.fails:
                passing = point
                break
            failing = point
            if judge.trial.stream:
                break
        passing = passing._replace(case=tuple(array[: len(failing.case[0])] for array in passing.case))
    if judge.trial.stream:
        passing = passing._replace(row=failing.row)
    return failing, passing


def along(judge: Judge, start: Batch, towards: Batch, factors: list[float]) -> list[TriedInput]:
    """The valid inputs at so many times the way from one input to another, held to the Inputs' bounds."""
    cases = {}
    for factor in factors:
        arrays = []
        for spec, first, second in zip(judge.trial.model.inputs, start, towards, strict=True):
            low, high = (np.reshape(rail, spec.shape) for rail in spec.rails())
            moved = first + factor * (second.astype(np.float64) - first)
            arrays.append(np.clip(moved if first.dtype.kind == "f" else np.round(moved), low, high).astype(first.dtype))
        cases[b"".join(array.tobytes() for array in arrays)] = tuple(arrays)
    return [point for point in judge.points(list(cases.values())) if point]


def passing_rows(judge: Judge, most: int) -> list[TriedInput]:
    """Some of the check's own rows that pass."""
    points = judge.points(_each_row(judge.trial.sample.rows(most), 1)) if judge.trial.sample.seen else []
    return [point for point in points if point and not point.fails]


def passing_inputs(judge: Judge, case: Batch) -> Iterator[TriedInput]:
    for group in judge.others(case):
        for start in range(0, len(group), judge.width):
            yield from (
                point for point in judge.points(group[start : start + judge.width]) if point and not point.fails
            )


def _each_row(batch: Batch, repeats: int) -> list[Batch]:
    return [tuple(array[row : row + 1].repeat(repeats, 0) for array in batch) for row in range(len(batch[0]))]


def _between(failing: Batch, passing: Batch, count: int) -> list[Batch]:
    """Up to `count` inputs on the way from one to the other, in that order. Neighbours have none.

    All elements move together until they are one step apart. Then they take that step one after the other.
    """
    ends = [(first.ravel(), second.ravel()) for first, second in zip(failing, passing, strict=True)]
    fractions = np.arange(1, count + 1) / (count + 1)
    rows = [np.stack([_mixed(first, second, fraction) for fraction in fractions]) for first, second in ends]
    are_inner = [((row != first) & (row != second)).any() for row, (first, second) in zip(rows, ends, strict=True)]
    if not any(are_inner):
        differing = np.concatenate([first != second for first, second in ends])
        steps = np.unique((fractions * differing.sum()).round().clip(1, None))
        moves = differing.cumsum() <= steps[steps < differing.sum(), None]
        parts = np.split(moves, np.cumsum([len(first) for first, _ in ends])[:-1], axis=1)
        rows = [np.where(part, second, first) for part, (first, second) in zip(parts, ends, strict=True)]
    cases = {}
    for case in zip(*rows, strict=True):
        cases[b"".join(row.tobytes() for row in case)] = tuple(
            row.reshape(array.shape) for row, array in zip(case, failing, strict=True)
        )
    for end in (failing, passing):
        cases.pop(b"".join(array.tobytes() for array in end), None)
    return list(cases.values())


def _mixed(first: Array, second: Array, fraction: float) -> Array:
    if first.dtype.kind == "f":
        # Halving would take hundreds of rounds to come next to zero, so floats are only brought very close.
        mixed = (first + fraction * (second.astype(np.float64) - first)).astype(first.dtype)
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(mixed) & (abs(mixed - first) > 1e-12), mixed, first)
    wide = object if first.itemsize == 8 else np.int64
    distance = second.astype(wide) - first.astype(wide)
    steps = (abs(distance) * round(fraction * 1024) + 511) // 1024
    return np.asarray(first.astype(wide) + np.where(distance < 0, -steps, steps)).astype(first.dtype)
