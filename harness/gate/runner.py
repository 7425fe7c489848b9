"""Run a model on inputs that the gate chooses, and add up the metrics."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.calling.packing import leaves
from harness.calling.values import Array
from harness.checks.candidates import Candidates
from harness.checks.inputs import enumerate_inputs
from harness.errors import HarnessError
from harness.gate.addresses import signature_of, without_addresses
from harness.gate.facts import image_of
from harness.gate.metrics import Observation
from harness.gate.record import Case, Digest, Totals, decode, encode
from harness.gate.totals import Accumulator
from harness.target.capability import Capability
from harness.target.listening import Batch, Check, Scores
from harness.target.model import Model
from harness.target.results import Results

_RUNS_ON_A_BOARD = 3  # of each case, to see how far its counts vary
_SWEEP_BATCH_BYTES = 1 << 20


class ReplayedCases(NamedTuple):
    """What running the inputs of an entry's cases has shown."""

    cases: list[Case]
    totals: Totals
    jitter_cycles: int  # the most by which two runs of one row differed
    function_cycles: dict[str, tuple[int, int]]  # without and with callees; empty on a board
    worst_inputs: list[Batch]  # those that gave the worst figures


@dataclass(frozen=True)
class ModelRunner:
    """Runs a model and scores its rows in the same way as one check does."""

    model: Model
    check: Check | None  # None where the test runs the model itself, and nothing scores it
    stream: bool
    output_names: Sequence[str]

    @property
    def repeats_exactly(self) -> bool:
        return Capability.EXACT_REPEATS in self.model.target.has

    @property
    def row_bytes(self) -> int:
        """The size of one row's inputs and outputs."""
        return sum(spec.nbytes for spec in [*self.model.inputs, *self.model.outputs])

    def add(
        self, accumulator: Accumulator, batch: Batch, results: Results, scores: Scores, labels: Array | None = None
    ) -> None:
        """Give the accumulator a batch that has run, and the return values if they are not the output itself."""
        image = image_of(self.model.target)
        accumulator.add(batch, Observation(results, image, self.model, self.output_names, scores, labels))
        returned = [] if results.values is None else _arrays_in(results.values)
        if returned and not any(returned[0] is output for output in results.outputs):
            signature = signature_of(image, self.model.name)
            values = without_addresses(results.values, signature.returns if signature else None)
            accumulator.digest(Digest.RETURNED, _arrays_in(values))

    def totals(self, batches: Iterable[Batch]) -> Totals:
        """Run the batches, and return the figures over all of them."""
        accumulator = Accumulator(self.stream)
        for batch in batches:
            if len(batch[0]):
                results = self._run(batch)
                self.add(accumulator, batch, results, self._score(batch, results))
        return accumulator.totals()

    def fixed_set(self, draws: int) -> Batch:
        """Return a broad spread of valid inputs, which is the same for every image."""
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            batch = tuple(
                Candidates(spec, spec.shape, rng).fresh(draws).reshape(-1, *spec.shape) for spec in self.model.inputs
            )
        return self._valid(batch)

    def every_input(self, count: int) -> Iterator[Batch]:
        """Yield the valid ones among all `count` inputs that the model can take."""
        step = max(_SWEEP_BATCH_BYTES // self.row_bytes, 1)
        for start in range(0, count, step):
            yield self._valid(enumerate_inputs(self.model.inputs, start, min(start + step, count)))

    def inputs_of(self, cases: Sequence[Case]) -> list[Batch]:
        """Decode the inputs of a baseline's cases."""
        specs = self.model.inputs
        try:
            return [
                tuple(decode(text, spec.dtype, spec.shape) for text, spec in zip(case.inputs, specs, strict=True))
                for case in cases
            ]
        except (ValueError, OverflowError) as error:
            raise HarnessError(f"the baseline is damaged ({error}); restore it") from None

    def replay(self, inputs: Sequence[Batch]) -> ReplayedCases:
        """Run the inputs of some cases: once with a profile in the emulator, and several times on a board."""
        batches = inputs
        if inputs and not self.stream:  # single rows run faster together
            batches = [tuple(np.concatenate(arrays) for arrays in zip(*inputs, strict=True))]
        with self.model.target.profile() if self.repeats_exactly else contextlib.nullcontext() as profile:
            first_runs = [self._run(batch) for batch in batches]
        repeats = 0 if self.repeats_exactly else _RUNS_ON_A_BOARD - 1
        rows_of_cases = [slice(None)] if self.stream else [slice(row, row + 1) for row in range(len(inputs))]
        accumulator = Accumulator(self.stream)
        cases: list[Case] = []
        jitter = 0
        for batch, results in zip(batches, first_runs, strict=True):
            counts = np.array([results.counts, *(self._run(batch).counts for _ in range(repeats))])
            jitter = max(jitter, int(np.ptp(counts, axis=0).max()))
            scores = self._score(batch, results)
            self.add(accumulator, batch, results, scores)
            least_counts = counts.min(0)
            cases += [_case(batch, results, scores, least_counts, rows) for rows in rows_of_cases]
        functions = dict(sorted(profile.functions.items())) if profile else {}
        return ReplayedCases(cases, accumulator.totals(), jitter, functions, list(accumulator.worst_inputs.values()))

    def _run(self, batch: Batch) -> Results:
        return self.model.stream(*batch) if self.stream else self.model.run(*batch)

    def _score(self, batch: Batch, results: Results) -> Scores:
        return self.check.score(batch, results) if self.check else Scores()

    def _valid(self, batch: Batch) -> Batch:
        return self.check.valid(batch) if self.check else batch


def _arrays_in(values: object) -> list[Array]:
    """Return the arrays of a batch of return values, which for a struct are those of its fields."""
    return [array for _, array in leaves("", values)]


def _case(batch: Batch, results: Results, scores: Scores, counts: Array, rows: slice) -> Case:
    error = None
    if scores.errors is not None:
        error = float(np.nan_to_num(scores.errors[rows].max(), nan=sys.float_info.max))
    return Case(
        inputs=[encode(array[rows]) for array in batch],
        outputs=[encode(array[rows], must_decode=False) for array in results.outputs],
        decision=None if scores.decisions is None else encode(scores.decisions[rows], must_decode=False),
        error=error,
        cycles=int(counts[rows].max()),
        stack_bytes=int(results.stack_depths[rows].max()),
    )
