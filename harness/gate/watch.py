"""Follow one check, or one model that a test runs itself, and make its entries."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from harness.checks.headroom import ExtremeRows
from harness.checks.inputs import count_inputs
from harness.errors import CheckFailed, Fault, HarnessError
from harness.gate import format1
from harness.gate.details import Details, Sketch
from harness.gate.facts import blank_entry, changed_facts, image_of
from harness.gate.history import Histories
from harness.gate.measuring import Remeasurement, Subject
from harness.gate.metrics import ANY_OUTPUT, METRICS, Depends, Total
from harness.gate.record import Build, Entry, Figures, Key, RowSet, Totals
from harness.gate.sampling import CaseSample, ranks_of
from harness.gate.storage import image_path
from harness.gate.totals import Adder
from harness.target.capability import Capability
from harness.target.listening import Batch, Check, Scores, Source
from harness.target.model import Model
from harness.target.results import Results

_CASES_SECONDS = 0.5  # nominal, like the next
_FIXED_SECONDS = 0.5
_MOST_FIXED_ROWS = 4096
_TRACED_INSTRUCTIONS, _TIGHTEST_LINES = 500_000, 5  # for the headroom of one check
# How many cases are recorded beside the worst, and in how many bytes. A strategy's cases are its only fixed rows.
_SAMPLES = {Source.GIVEN: (8, 4 << 10), Source.SEARCH: (32, 16 << 10), Source.STRATEGY: (256, 64 << 10)}


@dataclass
class Brief:
    """What a run is measured against, and for what."""

    path: Path | None = None  # of the baseline
    entries: Mapping[Key, Entry] = field(default_factory=dict)
    images: Mapping[str, Build] = field(default_factory=dict)
    seeds: Mapping[Key, int] = field(default_factory=dict)
    saving: bool = False
    reporting: bool = False


class Measurement(Struct):
    """The entries of one check."""

    entry: Entry  # of the rows that were tried
    own: Entry | None = None  # for a new baseline, with cases of its own choice
    result: Entry | None = None  # for the verdict, with the baseline's cases if it has any
    details: Details | None = None


class Watch:
    """A `CheckListener`. When it has ended, it hands its measurement and the check's failure to `deliver`."""

    def __init__(
        self,
        key: Key,
        model: Model,
        check: Check | None,
        stream: bool,
        brief: Brief,
        histories: Histories,
        deliver: Callable[[Measurement, CheckFailed | None], None],
    ) -> None:
        self.model = model
        self.seed = brief.seeds.get(key)
        self._key = key
        self._brief = brief
        self._histories = histories
        self._deliver = deliver
        self._old = brief.entries.get(key)
        self._source = check.source if check else Source.GIVEN
        # Outputs keep the names that the baseline gave them, so that renaming a parameter changes nothing.
        keeps_names = self._old and len(self._old.output_names) == len(model.outputs)
        names = self._old.output_names if self._old and keeps_names else model.output_names
        self._subject = Subject(model, check, stream, names)
        self._tried = Adder(stream)
        self._sample = CaseSample(stream, *_SAMPLES[self._source])
        self._sketch = Sketch() if brief.reporting else None
        # For the headroom in the report.
        self._extremes = (
            ExtremeRows(model) if brief.reporting and check and Capability.TRACES in model.target.has else None
        )
        self._fixed: dict[int, Totals] = {}  # by the number of draws

    def counted(self, batch: Batch, results: Results, scores: Scores) -> None:
        check, first = self._subject.check, self._tried.rows
        labels = None if check is None or check.labels is None else check.labels[first : first + len(batch[0])]
        self._subject.add(self._tried, batch, results, scores, labels)
        ranks = ranks_of(first, len(batch[0]))
        self._sample.add(batch, ranks)
        if self._sketch:
            self._sketch.add(scores, ranks)
        if self._extremes:
            self._extremes.add(batch, results)

    def ended(self, seed: int | None, covered_all: bool, failure: CheckFailed | None) -> None:
        subject = self._subject
        entry = replace(
            blank_entry(self._key, self.model.target, self.model, subject.check),
            output_names=list(subject.output_names) if len(subject.output_names) > 1 else [],
            seed=seed,
            sets={RowSet.TRIED: self._tried.totals()},
            histogram=self._tried.histogram(),
        )
        found = Measurement(entry)
        if failure is None and (self._brief.saving or self._old is None):
            found.own = found.result = self._for_baseline(entry)
        if self._old is not None:
            entry = replace(entry, failure=None if failure is None else str(failure).splitlines()[0])
            try:
                found.result = self._against(self._old, entry, covered_all)
            except HarnessError as error:
                verb = "faults on" if isinstance(error, Fault) else "cannot take"
                found.result = replace(entry, problem=f"it {verb} the baseline's inputs: {error}")
        if self._sketch:
            budget = subject.check.budget_cycles if subject.check else None
            found.details = self._sketch.details(self.model, budget, failure, subject.stream)
            if self._extremes and self._tried.rows and failure is None:
                with contextlib.suppress(HarnessError):  # the report does without it
                    found.details.headroom = [
                        *self._extremes.headroom(subject.stream, _TRACED_INSTRUCTIONS, _TIGHTEST_LINES)
                    ]
        self._deliver(found, failure)

    def _for_baseline(self, entry: Entry) -> Entry:
        row_seconds = self._row_seconds(entry)
        cases = self._sample.cases(self._tried.worst_inputs.values(), int(_CASES_SECONDS / row_seconds))
        # A device with no image tells nobody when it closes, and may have done so by the end of the test.
        replay = self._subject.replay(cases if self._subject.check or image_of(self.model.target) else [])
        entry = _with_cases(entry, replay)
        tried = entry.sets[RowSet.TRIED]
        if entry.seed is None:
            return replace(entry, sets={RowSet.TRIED: _only(tried, *Total)})

        # Of rows that are partly luck, only the worst means anything. Means come from rows that are fixed.
        sets = {RowSet.TRIED: replace(_only(tried, Total.WORST, Total.SIZE), digests={})}
        of_rows = [total for total in Total if total is not Total.SIZE]
        draws = int(np.clip(_FIXED_SECONDS / row_seconds, 1, _MOST_FIXED_ROWS))
        draws = (self._old and self._old.fixed_draws) or draws
        if self._source is Source.SEARCH and self._fixed_totals(draws).rows:
            sets[RowSet.FIXED] = _only(self._fixed_totals(draws), *of_rows)
            sets[RowSet.RECORDED] = _only(replay.totals, Total.WORST)
            return replace(entry, sets=sets, fixed_draws=draws)
        return replace(entry, sets=sets | {RowSet.RECORDED: _only(replay.totals, *of_rows)})

    def _against(self, old: Entry, entry: Entry, covered_all: bool) -> Entry:
        """Measure each set of rows that the baseline's entry holds."""
        if any(changed_facts(old, entry)):
            return entry
        replay = self._subject.replay(self._subject.inputs_of(old.cases))
        entry = _with_cases(entry, replay)
        recorded = replay.totals
        if old.from_format_1:
            recorded = replace(recorded, figures=recorded.figures | format1.figures_of(replay.cases))
        if entry.failure:  # the check stopped early, so only the cases can be compared
            return replace(entry, sets={RowSet.RECORDED: recorded})
        sets = entry.sets | {RowSet.RECORDED: recorded}
        searches = self._source is Source.SEARCH
        if RowSet.FIXED in old.sets:  # which in format 1 is the given rows, where there is no search
            sets[RowSet.FIXED] = self._fixed_totals(old.fixed_draws) if searches else sets[RowSet.TRIED]
        count = count_inputs(self.model.inputs) if searches and old.seed is None and not covered_all else None
        if count and (count == old.sets[RowSet.TRIED].rows or not old.from_format_1):
            # The baseline's search had time for every input, and this one had not.
            sets[RowSet.TRIED] = self._subject.totals(self._subject.every_input(count))
        entry = replace(entry, sets=sets)
        return entry if old.seed is None else self._with_old_image(old, entry)

    def _with_old_image(self, old: Entry, entry: Entry) -> Entry:
        """Where this search found worse than the baseline's did, see whether the old image is as bad there."""
        found = entry.sets[RowSet.TRIED].figures
        suspects = {
            (name, part): self._tried.worst_inputs[name, part]
            for name, parts in old.sets[RowSet.TRIED].figures.items()
            for part, before in parts.items()
            if (name, part) in self._tried.worst_inputs and found[name][part] > before
        }
        image = image_of(self.model.target)
        if not (suspects and image and old.image) or image.flash_sha256 == self._brief.images[old.image].flash_sha256:
            return entry
        assert self._brief.path is not None
        path = image_path(self._brief.path, old.image)
        if not path.is_file():
            return replace(entry, no_old_image=f"the baseline's ELF file is not at {path}; put it there")
        try:
            with self._histories.same_model_in(path, self.model) as model:
                figures = self._on(replace_field(self._subject, model=model), old, entry, suspects)
        except Exception as error:  # the test's own stubs run here too, and may raise anything
            reason = str(error).partition("\n")[0] or type(error).__name__
            return replace(entry, no_old_image=f"the baseline's image could not be tried on it ({reason})")
        reason = "the baseline's image is tried in the emulator, which shows only its errors and not a board's figures"
        return replace(entry, on_old_image=figures, no_old_image=None if self._subject.is_emulated else reason)

    def _on(self, other: Subject, old: Entry, entry: Entry, suspects: Mapping[tuple[str, str], Batch]) -> Figures:
        emulated = self._subject.is_emulated
        timed = emulated and old.timing_version == entry.timing_version
        for before, again in zip(old.cases, other.replay(other.inputs_of(old.cases)).cases, strict=True):
            if before.outputs != again.outputs or (timed and before.cycles != again.cycles):
                raise HarnessError("set up as this test does, it does not repeat what the baseline recorded")
        figures: Figures = {}
        for (name, part), batch in suspects.items():
            if emulated or METRICS[name].depends is Depends.REFERENCE:
                # Both run the same batch, since a reference may round otherwise in a batch of another size.
                theirs, ours = (side.totals([batch]).figures[name][part] for side in (other, self._subject))
                found = entry.sets[RowSet.TRIED].figures[name][part]
                figures.setdefault(name, {})[part] = found if theirs >= ours else theirs
        return figures

    def _fixed_totals(self, draws: int) -> Totals:
        if draws not in self._fixed:
            self._fixed[draws] = self._subject.totals(self._subject.fixed_set(draws))
        return self._fixed[draws]

    def _row_seconds(self, entry: Entry) -> float:
        """The nominal time of the slowest rows."""
        costs = self.model.target.costs
        nbytes = sum(spec.nbytes for spec in [*self.model.inputs, *self.model.outputs])
        return costs.per_cycle * max(entry.histogram)[0] + (costs.per_byte + 1e-8) * nbytes


def _with_cases(entry: Entry, replay: Remeasurement) -> Entry:
    return replace(
        entry, cases=replay.cases, jitter_cycles=replay.jitter_cycles, function_cycles=replay.function_cycles
    )


def _only(totals: Totals, *kinds: Total) -> Totals:
    """The figures of these kinds, without what is measured only to be compared with format 1."""
    figures = {
        name: {part: value for part, value in parts.items() if part != ANY_OUTPUT}
        for name, parts in totals.figures.items()
        if METRICS[name].total in kinds
    }
    return replace(totals, figures=figures, magnitude=0)
