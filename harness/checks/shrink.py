"""Move a failing input towards zero, within its bounds, for as long as it still fails."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.calling.values import Array, Input
from harness.checks.trial import Trial
from harness.target.listening import Batch

# The seconds are nominal, not timed, so that one failure shrinks to one input on any machine.
MAX_SECONDS, _MAX_RUNS = 10, 4000


class _Spent(Exception):
    pass


def shrink(trial: Trial, case: Batch) -> Batch:
    shrinker = _Shrinker(trial, case)
    try:
        while True:
            before = shrinker.case
            if trial.stream:
                shrinker.drop_rows()
            for number in range(len(case)):
                shrinker.clear_spans(number)
            for number in range(len(case)):
                shrinker.lower_values(number)
            if shrinker.case is before:
                return before
    except _Spent:
        return shrinker.case


class _Shrinker:
    def __init__(self, trial: Trial, case: Batch) -> None:
        self.case = case
        self._trial = trial
        self._last_second, self._runs_left = trial.seconds + MAX_SECONDS, _MAX_RUNS
        self._width = 1 if trial.stream else min(256, max(1, trial.chunk_rows() // 8))  # candidates per run

    def drop_rows(self) -> None:
        for span in _halvings(len(self.case[0])):
            start = 0
            while start + span < len(self.case[0]):
                if not self._adopt(tuple(np.delete(array, slice(start, start + span), 0) for array in self.case)):
                    start += span

    def clear_spans(self, number: int) -> None:
        spec = self._trial.model.inputs[number]
        for span in _halvings(self.case[number].size):
            start = 0
            while True:
                flat = self.case[number].ravel()
                zeros = np.tile(_simplest(spec), flat.size // spec.size)
                starts = np.unique(np.flatnonzero(flat[start:] != zeros[start:]) // span)[: self._width] * span + start
                if not len(starts):
                    break
                candidates = np.tile(flat, (len(starts), 1))
                for candidate, first in zip(candidates, starts, strict=True):
                    candidate[first : first + span] = zeros[first : first + span]
                chosen = self._try(number, candidates)
                start = starts[-1 if chosen is None else chosen] + span

    def lower_values(self, number: int) -> None:
        spec = self._trial.model.inputs[number]
        zeros, highs = _simplest(spec), spec.rails()[1]
        for index in np.flatnonzero(self.case[number].reshape(-1, spec.size) != zeros):
            zero, high = zeros[index % spec.size].item(), highs[index % spec.size].item()
            while index < self.case[number].size:
                flat = self.case[number].ravel()
                values = _simpler(flat[index], zero, high, max(self._width, 4))
                candidates = np.tile(flat, (len(values), 1))
                candidates[:, index] = values
                if self._try(number, candidates) is None:
                    break

    def _try(self, number: int, candidates: Array) -> int | None:
        """Adopt the first of these flattened versions of one input that fails, and give its index."""
        for start in range(0, len(candidates), self._width):
            part = candidates[start : start + self._width]
            batch = [np.repeat(array, len(part), 0) for array in self.case]
            batch[number] = part.reshape(-1, *self.case[number].shape[1:])
            if failed := self._adopt(tuple(batch)):
                return start + (0 if self._trial.stream else failed[0])
        return None

    def _adopt(self, batch: Batch) -> list[int]:
        if self._trial.seconds > self._last_second or not self._runs_left:
            raise _Spent
        failed = self._trial.failures(batch)
        self._runs_left -= 1
        if failed:
            self.case = self._trial.case(batch, failed[0])
        return failed


def _simplest(spec: Input) -> Array:
    return np.full(spec.shape, spec.simplest, spec.dtype).ravel()


def _halvings(size: int) -> list[int]:
    return [1 << bit for bit in range((size - 1).bit_length(), -1, -1)]


def _simpler(value: Any, zero: float, high: float, steps: int) -> Sequence[float]:
    """Values between `zero` and `value`, nearest to zero first; last, the positive twin of a negative value."""
    dtype, value = value.dtype, value.item()
    sign, distance = (1 if value > zero else -1), abs(value - zero)
    if dtype.kind == "f":
        distances = {0.0, *(2.0**power for power in range(-8, 128, 1 + 64 // steps))}
        ladder = {zero + sign * d for d in distances if d < distance}
        rough = [zero + sign * distance * (k / steps) for k in range(1, steps)]
        ladder |= {float(f"{v:.{digits}g}") for v in [*rough, value] for digits in (1, 2, 3)}
        ladder = {dtype.type(v).item() for v in ladder if 0 <= sign * (v - zero) < distance}
        ladder.discard(value)
    else:
        powers = [1 << bit for bit in range(int(distance).bit_length())]
        distances = {*(distance * k // steps for k in range(steps)), *powers, *(distance - power for power in powers)}
        ladder = {zero + sign * d for d in distances if d < distance}
    return sorted(ladder, key=lambda v: abs(v - zero)) + ([-value] if zero == 0 < -value <= high else [])
