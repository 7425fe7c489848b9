"""The rules by which one entry of a run is compared with the baseline's. Throughout, "old" is the baseline's."""

import math
import textwrap
from collections.abc import Iterator

from harness.gate import facts
from harness.gate.findings import Finding, Severity, as_figure
from harness.gate.limits import OUTPUTS, OutputChanges, allowance, in_force
from harness.gate.metrics import ANY_OUTPUT, CHANGED_DECISIONS, METRICS, WHOLE, Aggregate, Depends, Metric
from harness.gate.record import Case, Digest, Entry, RowSet, Totals, is_readable

_ROUNDING = 1e-6  # the share by which a reference's values vary with the machine and with the size of a batch
_MOST_ASSUMED_MAGNITUDE = 1e3  # of the reference's values, where only the error hints at their size
_SUMMING = 1e-9  # the share by which a mean varies, as its terms are added batch by batch
_MOST_INPUT_LETTERS = 60
_GRAVEST_FIRST = [Severity.WORSE, Severity.ALLOWED, Severity.BETTER]
_ACCEPT = "to accept this, save the baseline again"
_REMEASURE = "run these tests on the old image with --mcu-save-baseline"


class Comparison:
    """Compares an entry of the baseline with the run's. Ask for the `obstacle` first, and if there is none, `findings`.

    `same_image` says that the two images have the same flash.
    """

    def __init__(self, old: Entry, new: Entry, same_image: bool) -> None:
        self._old = old
        self._new = new
        self._same_image = same_image
        self._is_timed_alike = old.timing_version == new.timing_version
        self._sets = {name: (totals, new.sets[name]) for name, totals in old.sets.items() if name in new.sets}
        if old.from_format_1 and old.seed is not None and facts.is_of_strategy(new):
            self._sets.pop(RowSet.FIXED, None)  # format 1 hashed what the strategy drew, which no run draws again

    def obstacle(self) -> Finding | None:
        """Return the reason why the two entries cannot be compared, or None if they can."""
        if self._new.problem:
            return self._finding(Severity.WORSE, self._new.problem)
        changed_facts = list(facts.changes(self._old, self._new))
        reason = "; ".join(changed_facts) or self._other_rows()
        if not reason:
            return None
        if self._new.by_test and self._same_image and not changed_facts:
            advice = "the image is the same, but another would fail; seed the test's data, and save the baseline again"
            return self._finding(Severity.NOTE, f"not comparable: {reason}; {advice}")
        return self._finding(Severity.WORSE, f"not comparable: {reason}; to compare, {_REMEASURE}; {_ACCEPT}")

    def findings(self, model_is_scored: bool) -> Iterator[Finding]:
        """Yield every difference. `model_is_scored` says that some check holds this entry's model to a reference."""
        if self._new.failure:  # the test may have caught the failure, or be marked to expect it
            yield self._finding(Severity.WORSE, f"it no longer passes: {self._new.failure}")
        if not self._is_timed_alike:
            versions = f"from version {self._old.timing_version} to {self._new.timing_version}"
            yield self._finding(
                Severity.NOTE if self._same_image else Severity.WORSE,
                f"cycles were not compared, as the core's timing version went {versions}; {_REMEASURE}",
            )
        if where := self._where_changed(Digest.OUTPUTS):
            is_scored = model_is_scored and not self._new.by_test
            yield self._changed_bits(f"outputs changed {where}", is_scored)
        if where := self._where_changed(Digest.RETURNED):
            yield self._changed_bits(f"the return value changed {where}", is_scored=False)
        on_figures = self._findings_on_figures()
        # Decisions may move if fewer are then wrong, so a change in that number is the only finding on them.
        if (CHANGED_DECISIONS.name, WHOLE) not in on_figures and (where := self._where_changed(Digest.DECISIONS)):
            yield self._moved_decisions(where)
        yield from on_figures.values()

    def _other_rows(self) -> str | None:
        """Say how the rows differ in a set that should have the same rows in every run."""
        for name, (before, after) in self._sets.items():
            if self._old.is_luck(name) or name is RowSet.RECORDED:
                continue
            if before.rows != after.rows:
                return f"it had {before.rows:,} rows of data, and has {after.rows:,}"
            if _differs(before, after, Digest.INPUTS):
                return "it ran on other data" if name is RowSet.TRIED else "its fixed inputs are other data"
            if _differs(before, after, Digest.LABELS):
                return "it has other labels"
        return None

    def _changed_bits(self, what: str, is_scored: bool) -> Finding:
        """Judge a change in outputs or return values by the limit `outputs`."""
        limit = in_force(OUTPUTS, self._new.limits)
        if limit == OutputChanges.IDENTICAL:
            return self._finding(Severity.WORSE, what)
        if limit == OutputChanges.SCORED and not is_scored and not self._same_image:
            reason = "no reference says whether that is better or worse"
            return self._finding(Severity.WORSE, f"{what}; {reason}; {_ACCEPT}")
        return self._finding(Severity.ALLOWED, what)

    def _moved_decisions(self, where: str) -> Finding:
        """Judge decisions that have changed although the number of wrong ones has not."""
        limit = in_force(CHANGED_DECISIONS.limit, self._new.limits)
        is_allowed = allowance(limit, 1) > 0
        if self._old.from_format_1:  # it did not count the wrong decisions, so each of them may have been right
            for _, after in self._sets.values():
                wrong = after.figures.get(CHANGED_DECISIONS.name, {}).get(WHOLE, 0)
                is_allowed &= wrong <= allowance(limit, after.rows)
        return self._finding(Severity.ALLOWED if is_allowed else Severity.WORSE, f"the decision changed {where}")

    def _where_changed(self, digest: Digest) -> str | None:
        """Say on which inputs the hashed values have changed, with an example if the cases have one."""
        sets = [before for before, after in self._sets.values() if _differs(before, after, digest)]
        pairs = list(zip(self._old.cases, self._new.cases, strict=False))
        cases = [old for old, new in pairs if _case_differs(old, new, digest)]
        # The digests decide, and the cases only explain. Format 1 has no digest of its cases, so there they decide.
        if cases and (sets or self._old.from_format_1):
            where = f"on {len(cases)} of {len(pairs)} recorded inputs"
            readable = filter(is_readable, cases[0].inputs)
            example = "; ".join(textwrap.shorten(text, _MOST_INPUT_LETTERS, placeholder=" ...") for text in readable)
            return f"{where}, such as [{example}]" if example else where
        return f"on some of {sets[0].rows:,} inputs" if sets else None

    def _findings_on_figures(self) -> dict[tuple[str, str], Finding]:
        """Return the gravest finding on each part of each metric.

        Of equally grave ones, that over the most telling set is kept: all rows, then the cases, then a search's rows.
        """
        found: dict[tuple[str, str], Finding] = {}
        for name in sorted(self._sets, key=lambda name: (self._old.is_luck(name), name is RowSet.RECORDED)):
            for metric, parts in self._old.sets[name].figures.items():
                for part in parts:
                    finding = self._finding_on_figure(name, METRICS[metric], part)
                    if finding:
                        known = found.get((metric, part), finding)
                        found[metric, part] = min(known, finding, key=lambda each: _GRAVEST_FIRST.index(each.severity))
        return found

    def _finding_on_figure(self, name: RowSet, metric: Metric, part: str) -> Finding | None:
        """Compare one part of one metric over one set of rows. Return None if it has not really changed."""
        old, new = self._sets[name]
        what = self._name_of(metric, part)
        before = old.figures[metric.name][part]
        after = new.figures.get(metric.name, {}).get(part)
        if after is None:
            return self._finding(Severity.WORSE, f"it no longer measures the {what}; restore that, or {_ACCEPT}")
        if metric.depends is Depends.TIMING and not self._is_timed_alike:
            return None

        noise = self._noise(metric, old, new, before)
        is_luck = self._old.is_luck(name) and metric.aggregate is Aggregate.WORST
        on_old_image = self._new.on_old_image.get(metric.name, {}).get(part) if is_luck else None
        if on_old_image is not None:
            before = max(before, on_old_image)
        loss = metric.loss(before, after)
        if abs(loss) <= noise:
            return None
        if is_luck and (loss < 0 or self._same_image):
            return None  # only the searches differ
        if loss < 0 and self._old.from_format_1 and name is RowSet.TRIED and metric.aggregate is Aggregate.MEAN:
            return None  # format 1 gives only an upper bound of this mean

        limit = in_force(metric.limit, self._new.limits)
        whole = old.rows if metric.aggregate is Aggregate.COUNT else before
        if loss < 0:
            severity = Severity.BETTER
        elif loss <= allowance(limit, whole) + noise:
            severity = Severity.ALLOWED
        elif is_luck and on_old_image is None:
            return self._undecided(what, before, after)
        else:
            severity = Severity.WORSE
        if is_luck:
            what += ", on a new input"
        elif name is RowSet.RECORDED:
            what += " on the recorded inputs"
        return Finding(self._new.key, severity, what, before, after, limit, metric.aggregate is Aggregate.SIZE)

    def _name_of(self, metric: Metric, part: str) -> str:
        name = metric.name_in(facts.unit_of(self._new))
        return name if part in (WHOLE, ANY_OUTPUT) else f"{name} of {part}"

    def _undecided(self, what: str, before: float, after: float) -> Finding:
        """Return the finding on a search that found something worse, which could not be tried on the old image."""
        found = f"the search found a {what} of {as_figure(after)}, and the baseline's one of {as_figure(before)}"
        reason = self._new.no_old_image or "the baseline's image was not tried on that input"
        return self._finding(Severity.WORSE, f"undecided: {found}; that may be luck, but {reason}; {_ACCEPT}")

    def _noise(self, metric: Metric, old: Totals, new: Totals, before: float) -> float:
        """Return how far a figure may differ for the very same firmware."""
        noise = _SUMMING * before if metric.aggregate in (Aggregate.MEAN, Aggregate.RMS) else 0
        if metric.depends is Depends.TIMING:
            return noise + self._jitter_cycles()
        if metric.depends is Depends.REFERENCE and not self._where_changed(Digest.OUTPUTS):
            magnitude = min(1 + before, _MOST_ASSUMED_MAGNITUDE)
            # The reference's true size counts only where each row's outputs are known to be the same.
            if Digest.OUTPUTS in old.digests or (self._old.from_format_1 and self._old.seed is None):
                magnitude = max(magnitude, new.magnitude)
            return noise + _ROUNDING * magnitude
        return noise

    def _jitter_cycles(self) -> float:
        """Return how far a board's counts may differ from the baseline's by chance."""
        old = self._old.jitter_cycles
        new = self._new.jitter_cycles
        if not self._same_image:
            return old or 0  # a release whose timing has become erratic must not widen its own limit
        return math.inf if old is None or new is None else max(old, new)

    def _finding(self, severity: Severity, what: str) -> Finding:
        return Finding(self._new.key, severity, what)


def _differs(before: Totals, after: Totals, digest: Digest) -> bool:
    return digest in before.digests and before.digests[digest] != after.digests.get(digest)


def _case_differs(old: Case, new: Case, digest: Digest) -> bool:
    """Say whether a case shows a change in what the digest covers. Cases hold only outputs and decisions."""
    if digest is Digest.DECISIONS:
        return old.decision is not None and old.decision != new.decision
    return digest is Digest.OUTPUTS and old.outputs != new.outputs
