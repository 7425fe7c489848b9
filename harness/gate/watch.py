"""Follow one check, or one model that a test runs itself, and make its entries.

While the check runs, its rows are added up. When it has ended, the gate runs the model on some inputs of its own: on
the baseline's cases and fixed set, to judge the release, and on fresh cases, to save a new baseline.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from harness.checks.inputs import count_inputs
from harness.errors import CheckFailed, Fault, HarnessError
from harness.gate import facts, format1, old_image
from harness.gate.details import Details, Sketch
from harness.gate.history import Histories
from harness.gate.metrics import ANY_OUTPUT, METRICS, Aggregate
from harness.gate.record import Build, Entry, Key, RowSet, Totals
from harness.gate.runner import ModelRunner, ReplayedCases
from harness.gate.sampling import CaseSample, ranks_of
from harness.gate.storage import image_path
from harness.gate.totals import Accumulator
from harness.target.listening import Batch, Check, Scores, Source
from harness.target.model import Model
from harness.target.results import Results

# These seconds are nominal, as in `Costs`, so the same rows are chosen on any machine.
_CASES_SECONDS = 0.5
_FIXED_SET_SECONDS = 0.5
_SECONDS_PER_BYTE = 1e-8  # to make, compare and hash a row on the host
_MOST_FIXED_ROWS = 4096
_PER_ROW = [aggregate for aggregate in Aggregate if aggregate is not Aggregate.SIZE]


class _SampleSize(NamedTuple):
    """How many cases are recorded beside the worst ones."""

    most_cases: int
    most_bytes: int


_SAMPLE_SIZES = {
    Source.GIVEN: _SampleSize(8, 4 << 10),
    Source.SEARCH: _SampleSize(32, 16 << 10),
    Source.STRATEGY: _SampleSize(256, 64 << 10),  # a strategy has no fixed set, so its cases stand in for one
}


@dataclass
class Brief:
    """What the measuring side must know of a run: the baseline that it is judged against, and what it is to write."""

    path: Path | None = None  # of the baseline
    entries: Mapping[Key, Entry] = field(default_factory=dict)  # the baseline's, and likewise the images
    images: Mapping[str, Build] = field(default_factory=dict)
    seeds: Mapping[Key, int] = field(default_factory=dict)  # for searches that are to repeat an earlier run's
    saving: bool = False
    reporting: bool = False


class CheckEntries(Struct):
    """The entries that one check gives, each for another use."""

    as_run: Entry  # over the rows that the check tried, with no cases
    to_save: Entry | None = None  # with cases of its own choice; None if the check failed or nothing needs it
    to_judge: Entry | None = None  # with the baseline's cases, if the baseline has this check
    details: Details | None = None  # for the report


class Watch:
    """The `CheckListener` of one check. When that has ended, this hands its entries and its failure to `deliver`."""

    def __init__(
        self,
        key: Key,
        model: Model,
        check: Check | None,
        stream: bool,
        brief: Brief,
        histories: Histories,
        sketch: Sketch | None,
        deliver: Callable[[CheckEntries, CheckFailed | None], None],
    ) -> None:
        self.seed = brief.seeds.get(key)
        self._key = key
        self._model = model
        self._check = check
        self._brief = brief
        self._histories = histories
        self._deliver = deliver
        self._old = brief.entries.get(key)
        self._source = check.source if check else Source.GIVEN
        names = model.output_names
        if self._old and len(self._old.output_names) == len(names):
            names = self._old.output_names  # so that renaming a parameter changes nothing
        self._runner = ModelRunner(model, check, stream, names)
        self._tried = Accumulator(stream)
        self._sample = CaseSample(stream, *_SAMPLE_SIZES[self._source])
        self._sketch = sketch  # None unless there is to be a report
        self._fixed_totals_by_draws: dict[int, Totals] = {}
        self._worst_old_cases: Sequence[Batch] = ()

    def counted(self, batch: Batch, results: Results, scores: Scores) -> None:
        first = self._tried.rows
        count = len(batch[0])
        labels = None
        if self._check and self._check.labels is not None:
            labels = self._check.labels[first : first + count]
        self._runner.add(self._tried, batch, results, scores, labels)
        ranks = ranks_of(first, count)
        self._sample.add(batch, ranks)
        if self._sketch:
            self._sketch.add(batch, results, scores, ranks)

    def ended(self, seed: int | None = None, covered_all: bool = False, failure: CheckFailed | None = None) -> None:
        names = self._runner.output_names
        entry = replace(
            facts.blank_entry(self._key, self._model.target, self._model, self._check),
            output_names=list(names) if len(names) > 1 else [],
            seed=seed,
            sets={RowSet.TRIED: self._tried.totals()},
            histogram=self._tried.histogram(),
        )
        entries = CheckEntries(entry)
        if self._old:
            judged = replace(entry, failure=failure.headline if failure else None)
            try:
                entries.to_judge = self._measured_like(self._old, judged, covered_all)
            except HarnessError as error:
                verb = "faults on" if isinstance(error, Fault) else "cannot take"
                entries.to_judge = replace(judged, problem=f"it {verb} the baseline's inputs: {error}")
        if failure is None and (self._brief.saving or not self._old):
            entries.to_save = self._for_baseline(entry)
            entries.to_judge = entries.to_judge or entries.to_save
        if self._sketch:
            entries.details = self._sketch.details(failure)
        self._deliver(entries, failure)

    def _for_baseline(self, entry: Entry) -> Entry:
        """Return the entry with cases of its own, and with only the figures that a later run can be held to."""
        row_seconds = self._row_seconds(entry)
        worst = list(self._tried.worst_inputs.values())
        if entry.seed is not None:
            worst += self._worst_old_cases  # an earlier search may have found inputs that this one has missed
        inputs = self._sample.cases(worst, int(_CASES_SECONDS / row_seconds))
        if not self._check and not facts.image_of(self._model.target):
            inputs = []  # a device with no image tells nobody when it closes, and may have done so by the test's end
        replayed = self._runner.replay(inputs)
        entry = _with_cases(entry, replayed)
        tried = entry.sets[RowSet.TRIED]
        if entry.seed is None:
            return replace(entry, sets={RowSet.TRIED: _only(tried, list(Aggregate))})

        # Of rows that are partly luck, only the worst means anything. Means come from rows that are fixed.
        sets = {RowSet.TRIED: replace(_only(tried, [Aggregate.WORST, Aggregate.SIZE]), digests={})}
        draws = min(max(int(_FIXED_SET_SECONDS / row_seconds), 1), _MOST_FIXED_ROWS)
        if self._old and self._old.fixed_draws:
            draws = self._old.fixed_draws
        if self._source is Source.SEARCH and self._fixed_totals(draws).rows:
            sets[RowSet.FIXED] = _only(self._fixed_totals(draws), _PER_ROW)
            sets[RowSet.RECORDED] = _only(replayed.totals, [Aggregate.WORST])
            return replace(entry, sets=sets, fixed_draws=draws)
        sets[RowSet.RECORDED] = _only(replayed.totals, _PER_ROW)
        return replace(entry, sets=sets)

    def _measured_like(self, old: Entry, entry: Entry, covered_all: bool) -> Entry:
        """Return the entry with totals over each set of rows that the baseline's entry holds."""
        if any(facts.changes(old, entry)):
            return entry
        replayed = self._runner.replay(self._runner.inputs_of(old.cases))
        self._worst_old_cases = replayed.worst_inputs
        entry = _with_cases(entry, replayed)
        recorded = replayed.totals
        if old.from_format_1:
            recorded = replace(recorded, figures=recorded.figures | format1.figures_of(replayed.cases))
        if entry.failure:  # the check stopped early, so only the cases can be compared
            return replace(entry, sets={RowSet.RECORDED: recorded})

        sets = entry.sets | {RowSet.RECORDED: recorded}
        is_search = self._source is Source.SEARCH
        if RowSet.FIXED in old.sets:  # without a search, the fixed set of format 1 is the given rows
            sets[RowSet.FIXED] = self._fixed_totals(old.fixed_draws) if is_search else sets[RowSet.TRIED]
        if is_search and old.seed is None and not covered_all:
            # The baseline's search had time for every input, and this one had not.
            count = count_inputs(self._model.inputs)
            if count and (count == old.sets[RowSet.TRIED].rows or not old.from_format_1):
                sets[RowSet.TRIED] = self._runner.totals(self._runner.every_input(count))
        entry = replace(entry, sets=sets)
        return entry if old.seed is None else self._with_old_image(old, entry)

    def _with_old_image(self, old: Entry, entry: Entry) -> Entry:
        """Where this search found worse than the baseline's did, see whether the old image is as bad there."""
        suspects = old_image.find_suspects(old, entry, self._tried.worst_inputs)
        image = facts.image_of(self._model.target)
        if not (suspects and image and old.image) or image.flash_sha256 == self._brief.images[old.image].flash_sha256:
            return entry
        assert self._brief.path is not None
        elf = image_path(self._brief.path, old.image)
        return old_image.try_suspects(old, entry, suspects, self._runner, elf, self._histories)

    def _fixed_totals(self, draws: int) -> Totals:
        if draws not in self._fixed_totals_by_draws:
            self._fixed_totals_by_draws[draws] = self._runner.totals([self._runner.fixed_set(draws)])
        return self._fixed_totals_by_draws[draws]

    def _row_seconds(self, entry: Entry) -> float:
        """Return the nominal time of one of the entry's slowest rows."""
        costs = self._model.target.costs
        slowest_cycles, _ = max(entry.histogram)
        return costs.per_cycle * slowest_cycles + (costs.per_byte + _SECONDS_PER_BYTE) * self._runner.row_bytes


def _with_cases(entry: Entry, replayed: ReplayedCases) -> Entry:
    return replace(
        entry, cases=replayed.cases, jitter_cycles=replayed.jitter_cycles, function_cycles=replayed.function_cycles
    )


def _only(totals: Totals, aggregates: Collection[Aggregate]) -> Totals:
    """Return the figures with these aggregates, without what is measured only to judge a run and never saved."""
    figures = {
        name: {part: value for part, value in parts.items() if part != ANY_OUTPUT}
        for name, parts in totals.figures.items()
        if METRICS[name].aggregate in aggregates
    }
    return replace(totals, figures=figures, magnitude=0)
