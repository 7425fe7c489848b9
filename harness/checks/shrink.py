"""Move a failing input towards zero, within its bounds, for as long as it still fails.

Where the bounds leave out zero, the value nearest to it takes its place.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array, Input
from harness.checks.trial import Trial
from harness.target.listening import Batch

MAX_SECONDS = 10  # nominal and not timed, so that one failure shrinks to one input on any machine
_MAX_RUNS = 4000
_MOST_CANDIDATES = 256  # in one run
_FEWEST_STEPS = 4  # between zero and a value, however few candidates a run takes
_HALVINGS_TOGETHER = 16  # of the longest step that all elements can take together
_PASSES_ONE_BY_ONE = 3  # if elements still move after so many passes, they hold each other back


class _Spent(Exception):
    """Ends the shrinking once its time or its runs are used up."""


def shrink(trial: Trial, case: Batch) -> Batch:
    """Return the simplest case that was found to fail as well."""
    shrinker = _Shrinker(trial, case)
    with contextlib.suppress(_Spent):
        for passes in itertools.count():
            before = shrinker.case
            if trial.stream:
                shrinker.drop_rows()
            for number in range(len(case)):
                shrinker.clear_spans(number)
            for number in range(len(case)):
                if passes >= _PASSES_ONE_BY_ONE:
                    shrinker.lower_together(number)
                shrinker.lower_values(number)
            if shrinker.case is before:
                break
    return shrinker.case


class _Shrinker:
    """Holds the simplest failing case so far. Its methods try simpler ones, and take an Input by its `number`."""

    def __init__(self, trial: Trial, case: Batch) -> None:
        self.case = case
        self._trial = trial
        self._last_second = trial.seconds + MAX_SECONDS
        self._runs_left = _MAX_RUNS
        self._per_run = 1 if trial.stream else min(_MOST_CANDIDATES, max(1, trial.chunk_rows() // 8))  # candidates

    def drop_rows(self) -> None:
        """Leave ever shorter spans of rows out of a sequence. The last row, which fails, stays."""
        for span in _halvings(len(self.case[0])):
            start = 0
            while start + span < len(self.case[0]):
                if not self._adopt(tuple(np.delete(array, slice(start, start + span), 0) for array in self.case)):
                    start += span

    def clear_spans(self, number: int) -> None:
        """Set ever shorter spans of one Input's elements to zero."""
        spec = self._trial.model.inputs[number]
        for span in _halvings(self.case[number].size):
            start = 0
            while True:
                flat = self.case[number].ravel()
                zeros = np.tile(_zeros(spec), flat.size // spec.size)
                uncleared_spans = np.unique(np.flatnonzero(flat[start:] != zeros[start:]) // span)
                starts = start + span * uncleared_spans[: self._per_run]
                if not len(starts):
                    break
                candidates = np.tile(flat, (len(starts), 1))
                for candidate, first in zip(candidates, starts, strict=True):
                    candidate[first : first + span] = zeros[first : first + span]
                adopted = self._try(number, candidates)
                start = starts[-1 if adopted is None else adopted] + span

    def lower_values(self, number: int) -> None:
        """Move each element of one Input as far towards zero as it will go."""
        spec = self._trial.model.inputs[number]
        zeros = _zeros(spec)
        _, highs = spec.rails()
        for index in np.flatnonzero(self.case[number].reshape(-1, spec.size) != zeros):
            zero = zeros[index % spec.size].item()
            high = highs[index % spec.size].item()
            while index < self.case[number].size:  # a sequence gets shorter if it fails earlier
                flat = self.case[number].ravel()
                values = _simpler(flat[index], zero, high, max(self._per_run, _FEWEST_STEPS))
                candidates = np.tile(flat, (len(values), 1))
                candidates[:, index] = values
                if self._try(number, candidates) is None:
                    break

    def lower_together(self, number: int) -> None:
        """Move all of one Input's elements that are not zero towards it by the same amount, as far as they will go.

        Where a failure needs its elements close together, as in a quiet signal on a large offset, each alone can only
        take a small step.
        """
        spec = self._trial.model.inputs[number]
        while True:
            flat = self.case[number].ravel()
            zeros = np.tile(_zeros(spec), flat.size // spec.size).astype(np.float64)
            offsets = flat - zeros
            if not offsets.any() or not np.isfinite(offsets).all():
                return
            amounts = abs(offsets[offsets != 0]).min() / 2.0 ** np.arange(_HALVINGS_TOGETHER)
            candidates = spec.nearest(flat - amounts[:, None] * np.sign(offsets))
            # Rounding may leave a candidate where it was.
            is_nearer = (abs(candidates - zeros) < abs(offsets)).any(1)
            if self._try(number, candidates[is_nearer]) is None:
                return

    def _try(self, number: int, candidates: Array) -> int | None:
        """Adopt the first of these flattened versions of one Input that fails, and return its index."""
        for start in range(0, len(candidates), self._per_run):
            part = candidates[start : start + self._per_run]
            batch = [np.repeat(array, len(part), 0) for array in self.case]
            batch[number] = part.reshape(-1, *self.case[number].shape[1:])
            if failed := self._adopt(tuple(batch)):
                return start + (0 if self._trial.stream else failed[0])
        return None

    def _adopt(self, batch: Batch) -> list[int]:
        """Run a batch, take its first failing row for the case, and return all that fail."""
        if self._trial.seconds > self._last_second or not self._runs_left:
            raise _Spent
        failed = self._trial.failures(batch)
        self._runs_left -= 1
        if failed:
            self.case = self._trial.case(batch, failed[0])
        return failed


def _zeros(spec: Input) -> Array:
    return np.full(spec.shape, spec.simplest, spec.dtype).ravel()


def _halvings(size: int) -> list[int]:
    """Return the powers of two from the first that covers `size` down to 1."""
    return [1 << bit for bit in range((size - 1).bit_length(), -1, -1)]


def _simpler(number: Any, zero: float, high: float, steps: int) -> Sequence[float]:
    """Return values between zero and a NumPy number, the nearest to zero first.

    They lie at `steps` equal distances, and at powers of two. A negative number is followed by its positive twin.
    """
    value = number.item()
    sign = 1 if value > zero else -1
    distance = abs(value - zero)
    if number.dtype.kind == "f":
        distances = {0.0, *(2.0**power for power in range(-8, 128, 1 + 64 // steps))}
        values = {zero + sign * each for each in distances if each < distance}
        evenly = [zero + sign * distance * (step / steps) for step in range(1, steps)]
        values |= {float(f"{each:.{digits}g}") for each in [*evenly, value] for digits in (1, 2, 3)}  # short to print
        values = {number.dtype.type(each).item() for each in values if 0 <= sign * (each - zero) < distance}
        values.discard(value)
    else:
        powers = [1 << bit for bit in range(int(distance).bit_length())]
        distances = {distance * step // steps for step in range(steps)}
        distances |= {*powers, *(distance - power for power in powers)}
        values = {zero + sign * each for each in distances if each < distance}
    simpler = sorted(values, key=lambda each: abs(each - zero))
    if zero == 0 and 0 < -value <= high:
        simpler.append(-value)
    return simpler
