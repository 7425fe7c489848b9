"""The rules by which one entry of a run is compared with the baseline's."""

import enum
import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from harness.gate.facts import changed_facts
from harness.gate.limits import Outputs, allowance, in_force
from harness.gate.metrics import ANY_OUTPUT, CHANGED_DECISIONS, METRICS, WHOLE, Depends, Metric, Total
from harness.gate.record import Entry, Key, RowSet, Totals

_ROUNDING = 1e-6  # of a reference's values, from machine to machine and from one size of batch to another
_SUMMING = 1e-9  # of a mean, whose terms are added batch by batch
_ACCEPT = "to accept this, save the baseline again"
_REMEASURE = "run these tests on the old image with --mcu-save-baseline"


class Severity(enum.Enum):
    """What a finding means for the release. The gravest comes first."""

    WORSE = "worse"
    BETTER = "better"
    ALLOWED = "allowed"
    NEW = "new"
    NOTE = "note"


class Finding(NamedTuple):
    """One difference between a run and its baseline."""

    key: Key | None  # None is the whole run
    status: Severity
    what: str
    before: float | None = None
    after: float | None = None
    limit: str = ""
    of_image: bool = False  # every entry of the image has the same finding

    @property
    def figures(self) -> tuple[str, str, str]:
        """Before, after and the change, as text."""
        if self.before is None or self.after is None:
            return "", "", ""
        change = f"{self.after / self.before - 1:+.2%}" if self.before else "from 0"
        return _number(self.before), _number(self.after), change

    def __str__(self) -> str:
        before, after, change = self.figures
        return f"{self.what}: {before} to {after} ({change}; the limit is {self.limit})" if before else self.what


class Comparison:
    """Of an entry of the baseline with the run's. `same_image` says that the two images have the same flash."""

    def __init__(self, old: Entry, new: Entry, same_image: bool) -> None:
        self._old = old
        self._new = new
        self._same_image = same_image
        # Format 1 hashed what a strategy drew, which no later run draws again.
        redrawn = old.from_format_1 and old.seed is not None and new.facts.get("source of rows") == "strategy"
        self._sets = {
            name: (totals, new.sets[name])
            for name, totals in old.sets.items()
            if name in new.sets and not (redrawn and name is RowSet.FIXED)
        }

    def obstacle(self) -> Finding | None:
        """Why the two cannot be compared, if they cannot."""
        if self._new.problem:
            return self._finding(Severity.WORSE, self._new.problem)
        facts = list(changed_facts(self._old, self._new))
        reason = "; ".join(facts) or self._other_rows()
        if not reason:
            return None
        if self._new.by_test and self._same_image and not facts:
            advice = "the image is the same, but another would fail; seed the test's data, and save the baseline again"
            return self._finding(Severity.NOTE, f"not comparable: {reason}; {advice}")
        return self._finding(Severity.WORSE, f"not comparable: {reason}; to compare, {_REMEASURE}; {_ACCEPT}")

    def findings(self) -> Iterator[Finding]:
        if self._new.failure:  # which the test may have caught, or be marked to expect
            yield self._finding(Severity.WORSE, f"it no longer passes: {self._new.failure}")
        if not self._is_timed_alike:
            versions = f"from version {self._old.timing_version} to {self._new.timing_version}"
            yield self._finding(
                Severity.NOTE if self._same_image else Severity.WORSE,
                f"cycles were not compared, as the core's timing version went {versions}; {_REMEASURE}",
            )
        yield from self._outputs()
        figures = self._figures()
        yield from self._decisions(figures.get((CHANGED_DECISIONS.name, WHOLE)))
        yield from figures.values()

    @property
    def _is_timed_alike(self) -> bool:
        return self._old.timing_version == self._new.timing_version

    def _is_luck(self, name: RowSet) -> bool:
        """Whether the baseline's rows in this set were searched for, so that another run has others."""
        return name is RowSet.TRIED and self._old.seed is not None

    def _other_rows(self) -> str | None:
        for name, (before, after) in self._sets.items():
            if self._is_luck(name) or name is RowSet.RECORDED:
                continue
            if before.rows != after.rows:
                return f"it had {before.rows:,} rows of data, and has {after.rows:,}"
            if _differs(before, after, "inputs"):
                return "it ran on other data" if name is RowSet.TRIED else "its fixed inputs are other data"
            if _differs(before, after, "labels"):
                return "it has other labels"
        return None

    def _outputs(self) -> Iterator[Finding]:
        limit = self._new.limits.get("outputs", Outputs.SCORED)
        changes = [("outputs changed", self._where_changed("outputs", "outputs"), self._new.by_test)]
        changes.append(("the return value changed", self._where_changed("returned", None), True))
        for what, where, is_unscored in changes:
            if not where:
                continue
            if limit == Outputs.IDENTICAL:
                yield self._finding(Severity.WORSE, f"{what} {where}")
            elif limit == Outputs.SCORED and is_unscored and not self._same_image:
                reason = "no reference says whether that is better or worse"
                yield self._finding(Severity.WORSE, f"{what} {where}; {reason}; {_ACCEPT}")
            else:
                yield self._finding(Severity.ALLOWED, f"{what} {where}")

    def _decisions(self, count: Finding | None) -> Iterator[Finding]:
        """Decisions may move if fewer are then wrong. `count` is the finding on their number, if that changed."""
        where = self._where_changed("decisions", "decision")
        if count or not where:
            return
        limit = in_force(CHANGED_DECISIONS.limit, self._new.limits)
        allowed = allowance(limit, 1) > 0
        if self._old.from_format_1:  # which did not count them, so each that is wrong now may have been right
            for _, after in self._sets.values():
                wrong = after.figures.get(CHANGED_DECISIONS.name, {}).get(WHOLE, 0)
                allowed &= wrong <= allowance(limit, after.rows)
        yield self._finding(Severity.ALLOWED if allowed else Severity.WORSE, f"the decision changed {where}")

    def _where_changed(self, digest: str, field: str | None) -> str | None:
        """Says on which inputs a digest, or the field of a case that goes with it, has changed."""
        pairs = list(zip(self._old.cases, self._new.cases, strict=False))
        values = [(old, getattr(old, field), getattr(new, field)) for old, new in pairs] if field else []
        cases = [old for old, before, after in values if before is not None and before != after]
        sets = [before for before, after in self._sets.values() if _differs(before, after, digest)]
        if cases and (sets or self._old.from_format_1):  # format 1 has no digest of its cases
            shown = "; ".join(
                textwrap.shorten(text, 60, placeholder=" ...")
                for text in cases[0].inputs
                if not text.startswith("base64:")
            )
            return f"on {len(cases)} of {len(pairs)} recorded inputs" + f", such as [{shown}]" * bool(shown)
        return f"on some of {sets[0].rows:,} inputs" if sets else None

    def _figures(self) -> dict[tuple[str, str], Finding]:
        """The gravest finding on each part of each metric. Among equals, that over the most telling set."""
        order = [Severity.WORSE, Severity.ALLOWED, Severity.BETTER]
        found: dict[tuple[str, str], Finding] = {}
        for name in sorted(self._sets, key=lambda name: (self._is_luck(name), name is RowSet.RECORDED)):
            for metric, parts in self._sets[name][0].figures.items():
                for part in parts:
                    finding = self._figure(name, METRICS[metric], part)
                    known = found.get((metric, part))
                    if finding and (not known or order.index(finding.status) < order.index(known.status)):
                        found[metric, part] = finding
        return found

    def _figure(self, name: RowSet, metric: Metric, part: str) -> Finding | None:
        old, new = self._sets[name]
        what = metric.name.replace("cycles", self._new.facts.get("unit") or "cycles")
        what += "" if part in (WHOLE, ANY_OUTPUT) else f" of {part}"
        before = old.figures[metric.name][part]
        after = new.figures.get(metric.name, {}).get(part)
        if after is None:
            return self._finding(Severity.WORSE, f"it no longer measures the {what}; restore that, or {_ACCEPT}")
        if metric.depends is Depends.TIMING and not self._is_timed_alike:
            return None

        noise = self._noise(metric, old, new, before)
        is_luck = self._is_luck(name) and metric.total is Total.WORST
        on_old_image = self._new.on_old_image.get(metric.name, {}).get(part) if is_luck else None
        before = max(before, on_old_image or 0)
        loss = metric.loss(before, after)
        if abs(loss) <= noise or (is_luck and (loss < 0 or self._same_image)):
            return None
        if loss < 0 and self._old.from_format_1 and (name, metric.total) == (RowSet.TRIED, Total.MEAN):
            return None  # format 1 gives only an upper bound of this mean

        limit = in_force(metric.limit, self._new.limits)
        allowed = loss <= allowance(limit, old.rows if metric.total is Total.COUNT else before) + noise
        status = Severity.BETTER if loss < 0 else Severity.ALLOWED if allowed else Severity.WORSE
        if is_luck and on_old_image is None and status is Severity.WORSE:
            found = f"the search found a {what} of {_number(after)}, and the baseline's one of {_number(before)}"
            reason = self._new.no_old_image or "the baseline's image was not tried on that input"
            return self._finding(status, f"undecided: {found}; that may be luck, but {reason}; {_ACCEPT}")
        what += ", on a new input" if is_luck else " on the recorded inputs" * (name is RowSet.RECORDED)
        return Finding(self._new.key, status, what, before, after, limit, metric.total is Total.SIZE)

    def _noise(self, metric: Metric, old: Totals, new: Totals, before: float) -> float:
        """How far a figure may differ for the very same firmware."""
        noise = _SUMMING * before if metric.total in (Total.MEAN, Total.RMS) else 0
        if metric.depends is Depends.TIMING:
            jitters = self._old.jitter_cycles, self._new.jitter_cycles
            if None in jitters and self._same_image:
                return math.inf
            return noise + max(jitter or 0 for jitter in jitters)
        if metric.depends is Depends.REFERENCE and not self._where_changed("outputs", "outputs"):
            # The reference's size counts only where each row's outputs are known to be the same.
            is_known = "outputs" in old.digests or (self._old.from_format_1 and self._old.seed is None)
            return noise + _ROUNDING * max(min(1 + before, 1e3), new.magnitude * is_known)
        return noise

    def _finding(self, status: Severity, what: str) -> Finding:
        return Finding(self._new.key, status, what)


def _differs(before: Totals, after: Totals, digest: str) -> bool:
    return digest in before.digests and before.digests[digest] != after.digests.get(digest)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) < 1e15 else f"{value:,.1f}" if 100 <= value < 1e15 else f"{value:.4g}"
