"""Judge a whole run's results against a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.gate.comparing import Comparison
from harness.gate.facts import unit_of
from harness.gate.findings import Finding, Severity
from harness.gate.metrics import METRICS, Depends
from harness.gate.record import Build, Digest, Entry, Key, Record, RowSet, is_same_image
from harness.text import counted

_MOST_FUNCTIONS = 8  # listed for each unit


class Headline(NamedTuple):
    """The verdict on a run, in one line."""

    passed: bool
    summary: str

    def __str__(self) -> str:
        return f"{'PASSED' if self.passed else 'FAILED'}: {self.summary}"


class FunctionChange(NamedTuple):
    """How one function's cycles or bytes changed. It explains a finding, and fails nothing."""

    name: str
    unit: str  # "bytes", or the unit of the function's own time in a mean case
    before: int
    after: int


@dataclass
class Judgement:
    """All that the gate says of a run."""

    findings: list[Finding] = field(default_factory=list)
    functions: list[FunctionChange] = field(default_factory=list)  # those that changed most
    compared: int = 0  # how many of the baseline's entries were compared
    left_out: int = 0  # how many the command line kept from running

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.WORSE]

    @property
    def headline(self) -> Headline:
        summary = f"{counted(self.compared, 'check')} compared with the baseline"
        if self.left_out:
            summary += f"; partial, as the command line left out {self.left_out:,}"
        return Headline(not self.failures, summary)


def judge(baseline: Record, results: Record) -> Judgement:
    """Compare every entry of the baseline with the run's. One that the run lacks fails, unless it was left out."""
    judgement = Judgement([Finding(None, Severity.WORSE, problem) for problem in results.problems])
    findings = judgement.findings
    now = results.by_key()
    left_out = set(results.left_out)
    new_keys = now.keys() - baseline.by_key().keys()
    moved = _moved_checks(set(now), new_keys)
    scored_models = {(entry.target, entry.model) for entry in baseline.entries if _is_scored(entry)}
    changes: list[FunctionChange] = []
    for old in baseline.entries:
        new = now.get(old.key)
        if new is None:
            if target := moved.get(_on_any_target(old.key)):
                text = f"not comparable: it was recorded on {old.target}, and ran on {target}; save a baseline there"
                findings.append(Finding(old.key, Severity.WORSE, text))
            elif old.key in left_out:
                judgement.left_out += 1
            else:
                text = "it did not run, or did not pass; if it is gone, save the baseline again"
                findings.append(Finding(old.key, Severity.WORSE, text))
            continue
        old_build = baseline.images.get(old.image or "")
        new_build = results.images.get(new.image or "")
        comparison = Comparison(old, new, is_same_image(old_build, new_build))
        if obstacle := comparison.obstacle():
            findings.append(obstacle)
            if obstacle.severity is not Severity.WORSE:
                judgement.compared += 1
            continue
        judgement.compared += 1
        findings += comparison.findings(model_is_scored=(old.target, old.model) in scored_models)
        if old_build and new_build:
            changes += _function_changes(old, new, old_build, new_build)

    findings += [Finding(key, Severity.NEW, "it has no baseline") for key in sorted(new_keys)]
    if any(entry.from_format_1 for entry in baseline.entries):
        text = "the baseline has entries of format 1, which lack the heap, scales and most totals; save it again"
        findings.append(Finding(None, Severity.NOTE, text))
    if not judgement.compared and not judgement.failures:
        findings.append(Finding(None, Severity.WORSE, "nothing was measured that the baseline holds"))
    judgement.functions = _largest(changes)
    return judgement


def has_other_inputs(old: Entry, new: Entry) -> bool:
    """Say whether `new` was measured against some other baseline than the one that holds `old`."""
    is_replayed = RowSet.RECORDED in old.sets and RowSet.RECORDED in new.sets
    return is_replayed and [case.inputs for case in old.cases] != [case.inputs for case in new.cases]


def _is_scored(entry: Entry) -> bool:
    """Say whether an entry's check holds the outputs to a reference. A budget does not."""
    return any(
        Digest.DECISIONS in totals.digests  # the only sign of a decision in format 1
        or any(METRICS[name].depends in (Depends.REFERENCE, Depends.DECISIONS) for name in totals.figures)
        for totals in entry.sets.values()
    )


def _moved_checks(keys: set[Key], new_keys: set[Key]) -> dict[Key, str]:
    """Return the checks that ran on none of the baseline's targets but on another, each with that target."""
    on_known_target = {_on_any_target(key) for key in keys - new_keys}
    return {_on_any_target(key): key.target for key in new_keys if _on_any_target(key) not in on_known_target}


def _on_any_target(key: Key) -> Key:
    return key._replace(target="")


def _function_changes(old: Entry, new: Entry, old_build: Build, new_build: Build) -> Iterator[FunctionChange]:
    yield from _changes("bytes", old_build.function_bytes, new_build.function_bytes)
    if old.timing_version == new.timing_version:
        yield from _changes(unit_of(new) or "cycles", _own_cycles_per_case(old), _own_cycles_per_case(new))


def _own_cycles_per_case(entry: Entry) -> dict[str, int]:
    cases = max(len(entry.cases), 1)
    return {name: round(own / cases) for name, (own, _) in entry.function_cycles.items()}


def _changes(unit: str, before: dict[str, int], after: dict[str, int]) -> Iterator[FunctionChange]:
    if before == after:  # the usual case, for an image that may have thousands of functions
        return
    for name in sorted(before.keys() | after.keys()):
        if before.get(name, 0) != after.get(name, 0):
            yield FunctionChange(name, unit, before.get(name, 0), after.get(name, 0))


def _largest(changes: list[FunctionChange]) -> list[FunctionChange]:
    """Return the functions that changed most in each unit, each with its largest change. Time comes before bytes."""
    by_unit: dict[str, dict[str, FunctionChange]] = {}
    for change in sorted(changes, key=lambda change: -abs(change.after - change.before)):
        by_unit.setdefault(change.unit, {}).setdefault(change.name, change)
    largest: list[FunctionChange] = []
    for unit in sorted(by_unit, reverse=True):
        largest += list(by_unit[unit].values())[:_MOST_FUNCTIONS]
    return largest
