"""Gather the entries of a run, and at its end judge them and write the files that were asked for."""

import os
from pathlib import Path
from typing import NamedTuple

from harness.errors import HarnessError
from harness.files import lock_for, write_whole
from harness.gate import ratchet, storage, summary
from harness.gate.findings import Finding, Severity
from harness.gate.judgement import Headline, Judgement, judge
from harness.gate.record import VERSION, Entry, Key, Record, is_same_image
from harness.gate.recorder import Parcel
from harness.gate.watch import Brief
from harness.text import counted


class GateFiles(NamedTuple):
    """The paths that a run's options name."""

    baseline: Path | None = None
    save_baseline: Path | None = None
    results: Path | None = None
    report: Path | None = None

    @property
    def moves_baseline(self) -> bool:
        """Whether the run is judged against the file that it saves."""
        if self.baseline is None or self.save_baseline is None:
            return False
        return os.path.realpath(self.baseline) == os.path.realpath(self.save_baseline)

    def check(self) -> None:
        """Raise if the options do not fit together."""
        if self.results and not self.baseline:
            raise HarnessError("--mcu-results holds what a gated run measured; pass --mcu-baseline too")
        distinct = self._replace(save_baseline=None) if self.moves_baseline else self
        paths = [os.path.realpath(path) for path in distinct if path]
        if len(set(paths)) < len(paths):
            raise HarnessError("the baseline, the results and the report each need a file of their own")


class Outcome:
    """The verdict and the files of one run. The caller fills in the public attributes while the tests run."""

    def __init__(self, files: GateFiles) -> None:
        files.check()
        self.received = Parcel()
        self.left_out: set[Key] = set()  # the entries that the command line kept from running
        self.filtered: set[Key] = set()  # those that some filter, typed or not, may have kept from running
        self.skipped_tests: set[str] = set()
        self.failed_tests: list[str] = []
        self.file_problems: list[str] = []  # why a baseline could not be read
        self.lines: list[str] = []  # for the terminal, from `conclude`
        self._files = files
        self._baseline = self._load(files.baseline)
        self._overwritten = _empty_baseline()  # what the save is to replace, if that is not the baseline itself
        if _has_contents(files.save_baseline) and not files.moves_baseline:
            self._overwritten = self._load(files.save_baseline)
        self._old_entries = self._baseline.by_key()

    @property
    def earlier_keys(self) -> list[Key]:
        """The entries of the baselines that this run reads or replaces."""
        return list(self._old_entries | self._overwritten.by_key())

    def brief(self, keep_seeds: bool) -> Brief:
        """Return what a `Recorder` must know. With `keep_seeds`, each search takes the seed that it last had."""
        earlier = self._baseline.entries or self._overwritten.entries
        seeds = {entry.key: entry.seed for entry in earlier if entry.seed is not None}
        return Brief(
            path=self._files.baseline,
            entries=self._old_entries,
            images=self._baseline.images,
            seeds=seeds if keep_seeds else {},
            saving=self._files.save_baseline is not None,
            reporting=self._files.report is not None,
        )

    def conclude(self, troubles: list[str], failures: int) -> list[Finding]:
        """Judge the run, write its files, and return the findings that are to fail it.

        `troubles` say why the run is incomplete, and `failures` is how many tests have failed. If any has, the run is
        red already, and these two are not returned again.
        """
        files = self._files
        if failures:
            troubles = [*troubles, f"{counted(failures, 'test')} failed"]
        already_shown = _as_findings(troubles) if failures else []
        troubles = self.file_problems + troubles
        results = self._results(troubles)
        findings = _as_findings(self.file_problems)
        judgement = None
        if files.baseline:
            judgement = judge(self._baseline, results) if self._baseline.entries else Judgement(findings)
            self.lines += summary.as_table(judgement)
            findings = [finding for finding in judgement.failures if finding not in already_shown]
        gate_failed = judgement is not None and bool(findings)
        try:
            if files.results:
                write_whole(files.results, storage.dump(results))
            if files.report:
                self._write_report(files.report, judgement, troubles)
            if files.save_baseline:
                reasons = [*troubles, "the gate failed"] if gate_failed else troubles
                self._save_unless(files.save_baseline, reasons, is_red=gate_failed or failures > 0)
        except HarnessError as error:
            self.lines.append(f"FAILED: {error}")
            findings += _as_findings([str(error)])
        return findings

    def _load(self, path: Path | None) -> Record:
        """Return the baseline in a file, or an empty one if there is none to be had."""
        try:
            if path:
                return storage.load(path, "baseline")
        except HarnessError as error:
            self.file_problems.append(str(error))
        return _empty_baseline()

    def _results(self, troubles: list[str]) -> Record:
        # A test that a plugin runs again gives its entries twice, and the last count.
        entries = {check.to_judge.key: check.to_judge for check in self.received.checks if check.to_judge}
        left_out = sorted(self.left_out & self._old_entries.keys())
        return Record(VERSION, "results", self.received.builds, list(entries.values()), left_out, troubles)

    def _write_report(self, path: Path, judgement: Judgement | None, troubles: list[str]) -> None:
        from harness.gate.report import write_report  # Matplotlib takes half a second to import

        if judgement:
            headline = judgement.headline
        elif troubles or not self.received.checks:
            headline = Headline(passed=False, summary="; ".join(troubles) or "nothing was measured")
        else:
            headline = Headline(passed=True, summary=f"{counted(len(self.received.checks), 'check')}, with no baseline")
        failed_tests = list(dict.fromkeys(self.failed_tests))
        write_report(path, headline, self.received, failed_tests, judgement=judgement, baseline=self._old_entries)
        self.lines.append(f"Wrote the report {path}.")

    def _save_unless(self, path: Path, reasons: list[str], is_red: bool) -> None:
        """Save the baseline, unless there are reasons not to. Those fail the run, if nothing else has."""
        if not reasons:
            self._save(path)
            return
        message = f"{path} was not written: {'; '.join(reasons)}"
        if not is_red:
            raise HarnessError(message)
        self.lines.append(message)

    def _save(self, path: Path) -> None:
        fresh = self._entries_to_save()
        if not fresh:
            raise HarnessError(
                f"nothing was measured, so {path} was not written; a baseline needs a check, a model's run or a call"
            )
        with lock_for(path):
            # Read anew, since a run on another target may have saved to the file meanwhile.
            earlier = storage.load(path, "baseline") if _has_contents(path) else _empty_baseline()
            kept = self._entries_to_keep(earlier, fresh)
            images = self._baseline.images | earlier.images | self.received.builds
            record = Record(VERSION, "baseline", images, [*fresh.values(), *kept.values()])
            elves = storage.save_baseline(path, record, self.received.elves)
        others = f", and kept {len(kept):,} that did not run" if kept else ""
        self.lines.append(f"Saved {counted(len(fresh), 'check')} in {path}{others}.")
        if elves:
            self.lines.append(f"Keep {elves[0].parent} with it: it has a copy of the firmware that was searched.")
        saved = record.by_key()
        self.lines += [f"Dropped, as it is gone: {key}" for key in earlier.by_key() if key not in saved]

    def _entries_to_save(self) -> dict[Key, Entry]:
        entries = {}
        for check in self.received.checks:
            if (entry := check.to_save) is None:
                continue
            old = self._old_entries.get(entry.key)
            if self._files.moves_baseline and old and check.to_judge:
                old_build = self._baseline.images.get(old.image or "")
                new_build = self.received.builds.get(entry.image or "")
                entry = ratchet.moved(old, check.to_judge, entry, is_same_image(old_build, new_build))
            entries[entry.key] = entry
        return entries

    def _entries_to_keep(self, earlier: Record, fresh: dict[Key, Entry]) -> dict[Key, Entry]:
        """Return the earlier entries that did not run, but whose check may well still exist."""
        targets_run = {key.target for key in fresh}
        tests_run = {key.test for key in fresh}

        def may_exist(key: Key) -> bool:
            if key.target not in targets_run:
                return True
            was_passed_over = key.test in self.skipped_tests or key in self.left_out or key in self.filtered
            return was_passed_over and key.test not in tests_run

        return {key: entry for key, entry in earlier.by_key().items() if key not in fresh and may_exist(key)}


def _as_findings(problems: list[str]) -> list[Finding]:
    return [Finding(None, Severity.WORSE, problem) for problem in problems]


def _empty_baseline() -> Record:
    return Record(VERSION, "baseline", {}, [])


def _has_contents(path: Path | None) -> bool:
    return path is not None and path.exists() and path.stat().st_size > 0
