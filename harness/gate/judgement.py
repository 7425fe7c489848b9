"""Judge a whole run's results against a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.gate.comparing import Comparison, Finding, Severity
from harness.gate.record import Build, Entry, Key, Record, RowSet

_MOST_FUNCTIONS = 8  # of each unit


class FunctionChange(NamedTuple):
    """How one function's cycles or bytes changed. It explains a finding, and fails nothing."""

    name: str
    unit: str
    before: int
    after: int


@dataclass
class Judgement:
    """What the gate says of a run."""

    findings: list[Finding] = field(default_factory=list)
    functions: list[FunctionChange] = field(default_factory=list)
    compared: int = 0
    left_out: int = 0

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status is Severity.WORSE]

    @property
    def headline(self) -> str:
        word = "FAILED" if self.failures else "PASSED"
        partial = f"; partial, as the command line left out {self.left_out:,}" if self.left_out else ""
        return f"{word}: {counted(self.compared, 'check')} compared with the baseline{partial}"


def judge(baseline: Record, results: Record) -> Judgement:
    judgement = Judgement([Finding(None, Severity.WORSE, problem) for problem in results.problems])
    now = {entry.key: entry for entry in results.entries}
    left_out = set(results.left_out)
    fresh = now.keys() - {entry.key for entry in baseline.entries}
    # A check that ran on none of the baseline's targets, but on another, has moved there.
    ran = {_on_any_target(key) for key in now.keys() - fresh}
    moved = {_on_any_target(key): key.target for key in fresh if _on_any_target(key) not in ran}
    changes: list[FunctionChange] = []
    for old in baseline.entries:
        new = now.get(old.key)
        if new is None and (target := moved.get(_on_any_target(old.key))):
            text = f"not comparable: it was recorded on {old.target}, and ran on {target}; save a baseline there"
            judgement.findings.append(Finding(old.key, Severity.WORSE, text))
        elif new is None and old.key in left_out:
            judgement.left_out += 1
        elif new is None:
            text = "it did not run, or did not pass; if it is gone, save the baseline again"
            judgement.findings.append(Finding(old.key, Severity.WORSE, text))
        else:
            old_build = baseline.images.get(old.image or "")
            new_build = results.images.get(new.image or "")
            comparison = Comparison(old, new, is_same_image(old_build, new_build))
            obstacle = comparison.obstacle()
            judgement.findings += [obstacle] if obstacle else comparison.findings()
            judgement.compared += not (obstacle and obstacle.status is Severity.WORSE)
            if old_build and new_build and not obstacle:
                changes += _function_changes(old, new, old_build, new_build)
    judgement.findings += [Finding(key, Severity.NEW, "it has no baseline") for key in sorted(fresh)]
    if any(entry.from_format_1 for entry in baseline.entries):
        text = "the baseline has entries of format 1, which lack the heap, scales and most totals; save it again"
        judgement.findings.append(Finding(None, Severity.NOTE, text))
    if not judgement.compared and not judgement.failures:
        judgement.findings.append(Finding(None, Severity.WORSE, "nothing was measured that the baseline holds"))
    judgement.functions = _largest(changes)
    return judgement


def is_same_image(old: Build | None, new: Build | None) -> bool:
    return old is not None and new is not None and old.flash_sha256 == new.flash_sha256


def has_other_inputs(old: Entry, new: Entry) -> bool:
    """Whether `new` was measured against some other baseline than the one that holds `old`."""
    is_replayed = RowSet.RECORDED in old.sets and RowSet.RECORDED in new.sets
    return is_replayed and [case.inputs for case in old.cases] != [case.inputs for case in new.cases]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _on_any_target(key: Key) -> Key:
    return key._replace(target="")


def _function_changes(old: Entry, new: Entry, old_build: Build, new_build: Build) -> Iterator[FunctionChange]:
    sides = {"bytes": [old_build.function_bytes, new_build.function_bytes]}
    if old.timing_version == new.timing_version:
        sides[new.facts.get("unit") or "cycles"] = [
            {name: round(own / max(len(entry.cases), 1)) for name, (own, _) in entry.function_cycles.items()}
            for entry in (old, new)
        ]
    for unit, (before, after) in sides.items():
        for name in sorted(before.keys() | after.keys()) if before != after else ():
            if before.get(name, 0) != after.get(name, 0):
                yield FunctionChange(name, unit, before.get(name, 0), after.get(name, 0))


def _largest(changes: list[FunctionChange]) -> list[FunctionChange]:
    """The functions that changed most in each unit, each with its largest change."""
    by_unit: dict[str, dict[str, FunctionChange]] = {}
    for change in sorted(changes, key=lambda change: -abs(change.after - change.before)):
        by_unit.setdefault(change.unit, {}).setdefault(change.name, change)
    return [c for unit in sorted(by_unit, reverse=True) for c in list(by_unit[unit].values())[:_MOST_FUNCTIONS]]
