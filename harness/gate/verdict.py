"""Judge a run's results against a baseline."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from harness.gate.limits import DEFAULTS, allowance
from harness.gate.record import Build, Entry, Key, Record

_LUCK = 1.5  # how far the worst errors of two searches of one function are taken to differ
_ROUNDING = 1e-6  # of a reference's value from machine to machine, relative to an error of 1
_MOST_FUNCTIONS = 8


class Status(enum.Enum):
    WORSE = "worse"
    BETTER = "better"
    ALLOWED = "allowed"
    NEW = "new"


class Finding(NamedTuple):
    key: Key | None  # None is the whole run
    status: Status
    what: str
    before: float | None = None
    after: float | None = None
    limit: str = ""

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


class FunctionChange(NamedTuple):
    name: str
    unit: str
    before: int
    after: int


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    functions: list[FunctionChange] = field(default_factory=list)
    compared: int = 0
    left_out: int = 0

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status is Status.WORSE]

    @property
    def headline(self) -> str:
        word = "FAILED" if self.failures else "PASSED"
        partial = f"; partial, as the command line left out {self.left_out:,}" if self.left_out else ""
        return f"{word}: {self.compared:,} check(s) compared with the baseline{partial}"


def judge(baseline: Record, results: Record) -> Verdict:
    verdict = Verdict([Finding(None, Status.WORSE, problem) for problem in results.problems])
    now, left_out = {entry.key: entry for entry in results.entries}, set(results.left_out)
    fresh = now.keys() - {entry.key for entry in baseline.entries}
    moved = {key._replace(target=""): key.target for key in fresh}
    ran = {key._replace(target="") for key in now.keys() - fresh}
    changes: dict[tuple[str, str], FunctionChange] = {}
    for old in baseline.entries:
        key, new = old.key, now.get(old.key)
        if new is None and key._replace(target="") in moved.keys() - ran:
            text = f"not comparable: it was recorded on {key.target}, and ran on {moved[key._replace(target='')]}"
            verdict.findings.append(Finding(key, Status.WORSE, text))
        elif new is None and key in left_out:
            verdict.left_out += 1
        elif new is None:
            verdict.findings.append(
                Finding(key, Status.WORSE, "it did not run, or did not pass; if it is gone, save a new baseline")
            )
        elif obstacle := new.problem or _incomparable(old, new):
            verdict.findings.append(Finding(key, Status.WORSE, obstacle))
        else:
            builds = baseline.images[old.image], results.images[new.image]
            verdict.compared += 1
            verdict.findings += _compare(old, new, *builds)
            for change in _function_changes(old, new, *builds):
                known = changes.setdefault(change[:2], change)
                changes[change[:2]] = max(known, change, key=_size)
    verdict.findings += [Finding(key, Status.NEW, "it has no baseline") for key in sorted(fresh)]
    if not verdict.compared and not verdict.failures:
        verdict.findings.append(Finding(None, Status.WORSE, "nothing was measured that the baseline holds"))
    for unit in sorted({unit for _, unit in changes}, reverse=True):
        verdict.functions += sorted((c for c in changes.values() if c.unit == unit), key=_size, reverse=True)[
            :_MOST_FUNCTIONS
        ]
    return verdict


def has_other_inputs(old: Entry, new: Entry) -> bool:
    return not new.problem and [case.inputs for case in old.cases] != [case.inputs for case in new.cases]


def _incomparable(old: Entry, new: Entry) -> str | None:
    for name in ("core", "cycle_source", "timing_version", "assumptions", "tensors"):
        if (before := getattr(old, name)) != (after := getattr(new, name)):
            return f"not comparable: its {name.replace('_', ' ')} was {before!r}, and is {after!r}; save a new baseline"
    for name in ("error", "decision"):
        if getattr(old.cases[0], name) is not None and getattr(new.cases[0], name) is None:
            return f"it no longer measures the {name}; restore that, or save a new baseline"
    return None


def _compare(old: Entry, new: Entry, old_build: Build, new_build: Build) -> Iterator[Finding]:
    limits, key, pairs = DEFAULTS | new.limits, new.key, list(zip(old.cases, new.cases, strict=True))
    digests = old.digests and new.digests and old.digests.inputs == new.digests.inputs and (old.digests, new.digests)
    searched = old_build.flash_sha256 != new_build.flash_sha256  # or else what a search adds is only its luck
    searched &= bool(digests) or new.check not in ("run", "stream")  # a test's own inputs have no seed of ours

    def growth(metric: str, what: str, before: float, after: float, noise: float = 0) -> Iterator[Finding]:
        if abs(after - before) > noise:
            allowed = after - before <= allowance(limits[metric], before) + noise
            status = Status.BETTER if after < before else Status.ALLOWED if allowed else Status.WORSE
            yield Finding(key, status, what, before, after, limits[metric])

    def changed(what: str, found: list[int], unlisted: bool, allowed: bool) -> Iterator[Finding]:
        status = Status.ALLOWED if allowed else Status.WORSE
        if found:
            shown = "; ".join(text[:60] for text in old.cases[found[0]].inputs if ":" not in text)
            yield Finding(
                key,
                status,
                f"{what} on {len(found)} of {len(pairs)} recorded inputs{f', such as [{shown}]' * bool(shown)}",
            )
        elif unlisted and old.digests:
            yield Finding(key, status, f"{what} on some of {old.digests.rows:,} inputs")

    if new.failure:  # which the test may have caught, or be marked to expect
        yield Finding(key, Status.WORSE, f"it no longer passes: {new.failure}")
    outputs = [number for number, (a, b) in enumerate(pairs) if a.outputs != b.outputs]
    other_outputs = bool(digests and digests[0].outputs != digests[1].outputs)
    yield from changed("outputs changed", outputs, other_outputs, limits["outputs"] == "any")
    decisions = [number for number, (a, b) in enumerate(pairs) if a.decision is not None and a.decision != b.decision]
    other_decisions = bool(digests and digests[0].decisions not in (None, digests[1].decisions))
    most = allowance(limits["decisions"], len(pairs))
    yield from changed("the decision changed", decisions, other_decisions, most > 0 and len(decisions) <= most)

    if old.cases[0].error is not None:
        before, after = ([case.error or 0.0 for case in side] for side in (old.cases, new.cases))
        same = not outputs and not other_outputs
        noise = _ROUNDING * min(1 + max(before), 1e3) if same else 0
        # The search follows cycles too, so with equal outputs but other cycles it finds other inputs by chance.
        lucky = same and any(a.cycles != b.cycles for a, b in pairs)
        old_worst, found = max(old.worst.error or 0, *before), (new.worst.error or 0) * searched
        if found > max(after) and found > old_worst * (_LUCK if lucky else 1):
            yield from growth("error", "worst error, on a new input", old_worst, found, noise)
        else:
            yield from growth("error", "worst error", max(before), max(after), noise)
        yield from growth("error", "mean error", fmean(before), fmean(after), noise)

    jitter, unit = max(old.jitter_cycles, new.jitter_cycles), new.unit or "cycles"
    for metric, name, what, noise in (("cycles", "cycles", unit, jitter), ("stack", "stack_bytes", "stack", 0)):
        before, after = ([getattr(case, name) for case in side] for side in (old.cases, new.cases))
        old_worst, found = max(getattr(old.worst, name), *before), getattr(new.worst, name) * searched
        if found > max(*after, old_worst) + noise:
            yield from growth(metric, f"worst {what}, on a new input", old_worst, found, noise)
        else:
            yield from growth(metric, f"worst {what}", max(before), max(after), noise)
        if metric == "cycles":
            yield from growth(metric, f"mean {what}", fmean(before), fmean(after), noise)
    yield from growth("flash", "flash", old_build.flash_bytes, new_build.flash_bytes)
    yield from growth("ram", "RAM", old_build.ram_bytes, new_build.ram_bytes)


def _function_changes(old: Entry, new: Entry, old_build: Build, new_build: Build) -> Iterator[FunctionChange]:
    cycles = [{name: round(own / len(e.cases)) for name, (own, _) in e.function_cycles.items()} for e in (old, new)]
    for unit, (before, after) in {
        new.unit or "cycles": cycles,
        "bytes": [old_build.function_bytes, new_build.function_bytes],
    }.items():
        for name in sorted(before.keys() | after.keys()) if before != after else ():
            if before.get(name, 0) != after.get(name, 0):
                yield FunctionChange(name, unit, before.get(name, 0), after.get(name, 0))


def _size(change: FunctionChange) -> int:
    return abs(change.after - change.before)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) < 1e15 else f"{value:,.1f}" if 100 <= value < 1e15 else f"{value:.4g}"
