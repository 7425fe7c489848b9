"""Run the gate on a Python function, with no pytest run around it."""

import json

import pytest
from msgspec.structs import replace

import harness
from harness.checks.context import context
from harness.gate.outcome import GateFiles, Outcome
from harness.gate.recorder import Recorder
from harness.target import listening


class Releases:
    """Builds of one C text, which differ in the numbers that are filled into it.

    `test` is a function of a target. After each run, `text` has what the gate printed and `findings` what failed it.
    """

    def __init__(self, compile_text, folder, source, defaults, test, **options):
        self._compile_text = compile_text
        self._source = source
        self._defaults = defaults
        self.options = options
        self.test = test
        self.path = folder / "baseline.json"

    def image(self, core="cortex-m0plus", **changes):
        return self._compile_text("#include <stdint.h>\n" + self._source % (self._defaults | changes), core)

    def save(self, **changes):
        assert self._run(GateFiles(save_baseline=self.path), "", 1, changes), self.text
        return self

    def gate(self, limits="", seed=None, **changes):
        """Say whether the release passes. Its searches take `seed`, or else the baseline's."""
        return self._run(GateFiles(baseline=self.path), limits, seed, changes)

    def move(self, limits="", seed=None, **changes):
        """Gate the release, and move the baseline if it passes."""
        return self._run(GateFiles(baseline=self.path, save_baseline=self.path), limits, seed, changes)

    def report(self, limits="", **changes):
        """Return the HTML report of a run, which is gated if a baseline has been saved. Its check may fail."""
        baseline = self.path if self.path.exists() else None
        files = GateFiles(baseline=baseline, report=self.path.with_name("report.html"))
        self._run(files, limits, None if baseline else 1, changes)
        return files.report.read_text("utf-8")

    def lines(self, verdict):
        """Return the printed findings that have this verdict."""
        return [" ".join(line.split()[1:]) for line in self.text.splitlines() if line.startswith(f"  {verdict} ")]

    def worse(self):
        """Return what got worse, without the figures."""
        return [finding.what for finding in self.findings]

    def edit(self, change):
        """Apply a function to the JSON of each entry of the baseline."""
        document = json.loads(self.path.read_text())
        for entry in document["entries"]:
            change(entry)
        self.path.write_text(json.dumps(document))

    def _run(self, files, limits, seed, changes):
        outcome = Outcome(files)
        recorder = Recorder(outcome.brief(keep_seeds=seed is None))
        recorder.begin_test("test_fw.py::test_it", "emulator")
        failures = 0
        with pytest.MonkeyPatch.context() as patch, listening.attached(recorder):
            for name, value in {"seed": seed, "searches": 0, "saved": None}.items():
                patch.setattr(context, name, value)
            try:
                with harness.Emulator(self.image(**changes), **self.options) as mcu:
                    self.test(mcu)
                    recorder.conclude()
            except harness.CheckFailed as failure:
                if not files.report:
                    raise
                recorder.stopped_by(failure)
                failures = 1
        parcel = recorder.take_parcel()
        given = dict(limit.split("=") for limit in limits.split())
        for check in parcel.checks:
            if check.to_judge:
                check.to_judge = replace(check.to_judge, limits=given)
        outcome.received.extend(parcel)
        self.findings = outcome.conclude([], failures)
        self.text = "\n".join(outcome.lines)
        return not self.findings
