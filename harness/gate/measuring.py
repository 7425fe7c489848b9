"""Run a model on inputs that the gate chooses, and add up the metrics."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.calling.packing import leaves
from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.inputs import enumerate_inputs
from harness.errors import HarnessError
from harness.gate.addresses import signature_of, without_addresses
from harness.gate.facts import image_of
from harness.gate.metrics import Rows
from harness.gate.record import Case, Totals, decode, encode
from harness.gate.totals import Adder
from harness.target.capability import Capability
from harness.target.listening import Batch, Check, Scores
from harness.target.model import Model
from harness.target.results import Results

_JITTER_RUNS = 3
_SWEEP_BYTES = 1 << 20  # of one batch


class Remeasurement(NamedTuple):
    """What running an entry's cases shows."""

    cases: list[Case]
    totals: Totals
    jitter_cycles: int
    function_cycles: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Subject:
    """A model, and the way in which its rows are run and rated."""

    model: Model
    check: Check | None  # None where the test runs the model itself
    stream: bool
    output_names: Sequence[str]

    @property
    def is_emulated(self) -> bool:
        return Capability.EXACT_REPEATS in self.model.target.has

    def add(self, adder: Adder, batch: Batch, results: Results, scores: Scores, labels: Array | None = None) -> None:
        image = image_of(self.model.target)
        adder.add(batch, Rows(results, image, self.model, self.output_names, scores, labels))
        returned = [] if results.values is None else [array for _, array in leaves("", results.values)]
        if returned and not any(returned[0] is output for output in results.outputs):
            signature = signature_of(image, self.model.name)
            values = without_addresses(results.values, signature.returns if signature else None)
            adder.digest("returned", [array for _, array in leaves("", values)])

    def totals(self, batches: Iterable[Batch]) -> Totals:
        adder = Adder(self.stream)
        for batch in batches:
            if len(batch[0]):
                results = self._run(batch)
                self.add(adder, batch, results, self._score(batch, results))
        return adder.totals()

    def fixed_set(self, draws: int) -> list[Batch]:
        """A broad spread of inputs that is the same for every image."""
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            batch = tuple(Candidates(s, s.shape, rng).fresh(draws).reshape(-1, *s.shape) for s in self.model.inputs)
        return [self._valid(batch)]

    def every_input(self, count: int) -> Iterator[Batch]:
        step = max(_SWEEP_BYTES // sum(spec.nbytes for spec in [*self.model.inputs, *self.model.outputs]), 1)
        for start in range(0, count, step):
            yield self._valid(enumerate_inputs(self.model.inputs, start, min(start + step, count)))

    def inputs_of(self, cases: Sequence[Case]) -> list[Batch]:
        try:
            pairs = [zip(case.inputs, self.model.inputs, strict=True) for case in cases]
            return [tuple(decode(text, spec.dtype, spec.shape) for text, spec in pair) for pair in pairs]
        except (ValueError, OverflowError) as error:
            raise HarnessError(f"the baseline is damaged ({error}); restore it") from None

    def replay(self, inputs: Sequence[Batch]) -> Remeasurement:
        """Run cases: with a profile in the emulator, and several times on a board, to see how its counts vary."""
        batches = inputs if self.stream or not inputs else [tuple(map(np.concatenate, zip(*inputs, strict=True)))]
        with self.model.target.profile() if self.is_emulated else contextlib.nullcontext() as profile:
            first = [self._run(batch) for batch in batches]
        adder = Adder(self.stream)
        cases: list[Case] = []
        jitter = 0
        for batch, results in zip(batches, first, strict=True):
            again = [self._run(batch).counts for _ in range(0 if self.is_emulated else _JITTER_RUNS - 1)]
            counts = np.array([results.counts, *again])
            jitter = max(jitter, int(np.ptp(counts, axis=0).max()))
            scores = self._score(batch, results)
            self.add(adder, batch, results, scores)
            parts = [slice(None)] if self.stream else [slice(row, row + 1) for row in range(len(inputs))]
            cases += [_case(batch, results, scores, counts.min(0), rows) for rows in parts]
        return Remeasurement(cases, adder.totals(), jitter, dict(sorted(profile.functions.items())) if profile else {})

    def _run(self, batch: Batch) -> Results:
        return self.model.stream(*batch) if self.stream else self.model.run(*batch)

    def _score(self, batch: Batch, results: Results) -> Scores:
        return self.check.score(batch, results) if self.check else Scores()

    def _valid(self, batch: Batch) -> Batch:
        return self.check.valid(batch) if self.check else batch


def _case(batch: Batch, results: Results, scores: Scores, counts: Array, rows: slice) -> Case:
    error: Any = None if scores.errors is None else np.nan_to_num(scores.errors[rows].max(), nan=sys.float_info.max)
    return Case(
        [encode(array[rows]) for array in batch],
        [encode(array[rows], must_decode=False) for array in results.outputs],
        None if scores.decisions is None else encode(scores.decisions[rows], must_decode=False),
        None if error is None else float(error),
        int(counts[rows].max()),
        int(results.stack_depths[rows].max()),
    )
