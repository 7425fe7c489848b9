"""Gather the measurements of a run, and at its end judge them and write the files that were asked for."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.errors import HarnessError
from harness.files import lock_for, write_whole
from harness.gate import ratchet, storage, summary
from harness.gate.comparing import Finding, Severity
from harness.gate.judgement import Judgement, counted, is_same_image, judge
from harness.gate.record import VERSION, Entry, Key, Record
from harness.gate.recorder import Parcel
from harness.gate.watch import Brief


class Files(NamedTuple):
    """The paths that a run's options name."""

    baseline: Path | None = None
    save_baseline: Path | None = None
    results: Path | None = None
    report: Path | None = None

    @property
    def moves_baseline(self) -> bool:
        """Whether the run is judged against the file that it saves."""
        both = self.baseline and self.save_baseline
        return bool(both) and os.path.realpath(str(self.baseline)) == os.path.realpath(str(self.save_baseline))


class Outcome:
    """Its public attributes are filled in while the tests run."""

    def __init__(self, files: Files) -> None:
        if files.results and not files.baseline:
            raise HarnessError("--mcu-results holds what a gated run measured; pass --mcu-baseline too")
        paths = [os.path.realpath(path) for path in files if path]
        if len(set(paths)) < len(paths) - files.moves_baseline:
            raise HarnessError("the baseline, the results and the report each need a file of their own")
        self._files = files
        self.problems: list[str] = []  # with the files
        self._baseline = self._load(files.baseline)
        overwrites = _has_contents(files.save_baseline) and not files.moves_baseline
        self._overwritten = self._load(files.save_baseline) if overwrites else None
        self._entries = _by_key(self._baseline)
        self._received = Parcel()
        self.earlier_keys = list(self._entries | _by_key(self._overwritten))
        self.left_out: set[Key] = set()  # by the command line
        self.filtered: set[Key] = set()  # those that some filter, typed or not, may have kept from running
        self.skipped_tests: set[str] = set()
        self.failed_tests: list[str] = []
        self.lines: list[str] = []  # for the terminal

    def brief(self, keep_seeds: bool) -> Brief:
        earlier = _by_key(self._baseline or self._overwritten)
        return Brief(
            self._files.baseline,
            self._entries,
            self._baseline.images if self._baseline else {},
            {key: entry.seed for key, entry in earlier.items() if keep_seeds and entry.seed is not None},
            saving=self._files.save_baseline is not None,
            reporting=self._files.report is not None,
        )

    def receive(self, parcel: Parcel) -> None:
        self._received.measurements += parcel.measurements
        self._received.builds |= parcel.builds
        self._received.elves |= parcel.elves

    def conclude(self, troubles: list[str], failures: int) -> list[Finding]:
        """Gives the findings that are to fail the run. `troubles` and failed tests have made it incomplete."""
        files = self._files
        said_by_pytest = [*troubles, f"{counted(failures, 'test')} failed"] if failures else []
        troubles = self.problems + (said_by_pytest or troubles)
        results = self._results(troubles)
        judgement = None
        findings = [Finding(None, Severity.WORSE, problem) for problem in self.problems]
        if files.baseline:
            judgement = judge(self._baseline, results) if self._baseline else Judgement(list(findings))
            self.lines += summary.as_table(judgement)
            findings = [finding for finding in judgement.failures if finding.what not in said_by_pytest]
        try:
            if files.results:
                write_whole(files.results, storage.dump(results))
            if files.report:
                self._report(files.report, judgement, troubles)
            if files.save_baseline and (failures or (judgement and findings)):
                reasons = troubles + ["the gate failed"] * bool(judgement and findings)
                self.lines.append(f"{files.save_baseline} was not written: {'; '.join(reasons)}")
            elif files.save_baseline and troubles:
                raise HarnessError(f"{files.save_baseline} was not written: {'; '.join(troubles)}")
            elif files.save_baseline:
                self._save(files.save_baseline)
        except HarnessError as error:
            self.lines.append(f"FAILED: {error}")
            findings.append(Finding(None, Severity.WORSE, str(error)))
        return findings

    def _load(self, path: Path | None) -> Record | None:
        try:
            return storage.load(path, "baseline") if path else None
        except HarnessError as error:
            self.problems.append(str(error))
            return None

    def _results(self, troubles: list[str]) -> Record:
        entries = {found.result.key: found.result for found in self._received.measurements if found.result}
        left_out = sorted(self.left_out & self._entries.keys())
        return Record(VERSION, "results", self._received.builds, list(entries.values()), left_out, troubles)

    def _report(self, path: Path, judgement: Judgement | None, troubles: Sequence[str]) -> None:
        from harness.gate.report import render  # Matplotlib takes half a second to import

        measurements = self._received.measurements
        if judgement:
            headline = judgement.headline
        elif troubles or not measurements:
            headline = f"FAILED: {'; '.join(troubles) or 'nothing was measured'}"
        else:
            headline = f"PASSED: {counted(len(measurements), 'check')}, with no baseline"
        failed = list(dict.fromkeys(self.failed_tests))
        write_whole(path, render(headline, judgement, failed, measurements, self._received.builds, self._entries))
        self.lines.append(f"Wrote the report {path}.")

    def _save(self, path: Path) -> None:
        fresh = self._fresh_entries()
        if not fresh:
            raise HarnessError(
                f"nothing was measured, so {path} was not written; a baseline needs a check, a model's run or a call"
            )
        targets = {key.target for key in fresh}
        tests = {key.test for key in fresh}
        with lock_for(path):
            # Read anew, since a run on another target may have saved to it meanwhile.
            earlier = storage.load(path, "baseline") if _has_contents(path) else Record(VERSION, "baseline", {}, [])
            kept = {
                key: entry
                for key, entry in _by_key(earlier).items()
                if key not in fresh and (key.target not in targets or (key.test not in tests and self._is_absent(key)))
            }
            images = (self._baseline.images if self._baseline else {}) | earlier.images | self._received.builds
            record = Record(VERSION, "baseline", images, [*fresh.values(), *kept.values()])
            elves = storage.save_baseline(path, record, self._received.elves)
        others = f", and kept {len(kept):,} that did not run" * bool(kept)
        self.lines.append(f"Saved {counted(len(fresh), 'check')} in {path}{others}.")
        if elves:
            self.lines.append(f"Keep {elves[0].parent} with it: it has a copy of the firmware that was searched.")
        self.lines += [f"Dropped, as it is gone: {key}" for key in _by_key(earlier) if key not in fresh | kept]

    def _is_absent(self, key: Key) -> bool:
        """Whether the test may well exist, though it did not run."""
        return key.test in self.skipped_tests or key in self.left_out or key in self.filtered

    def _fresh_entries(self) -> dict[Key, Entry]:
        entries = {}
        for found in self._received.measurements:
            if not (own := found.own):
                continue
            old = self._entries.get(own.key)
            if self._files.moves_baseline and self._baseline and old and found.result:
                builds = self._baseline.images.get(old.image or ""), self._received.builds.get(own.image or "")
                own = ratchet.moved(old, found.result, own, is_same_image(*builds))
            entries[own.key] = own
        return entries


def _by_key(record: Record | None) -> dict[Key, Entry]:
    return {entry.key: entry for entry in record.entries} if record else {}


def _has_contents(path: Path | None) -> bool:
    return path is not None and path.exists() and path.stat().st_size > 0
