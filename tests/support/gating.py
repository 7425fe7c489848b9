"""Run the gate on a Python function, with no pytest run around it."""

import json

from msgspec.structs import replace

import harness
from harness.checks.context import context
from harness.gate.outcome import Files, Outcome
from harness.gate.recorder import Recorder
from harness.target import listening


class Releases:
    """Builds of one C text, which differ in the numbers that are filled into it."""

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
        assert self._run(Files(save_baseline=self.path), "", 1, changes), self.text
        return self

    def gate(self, limits="", seed=None, **changes):
        """Whether the release passes. Its searches take `seed`, or else the baseline's."""
        return self._run(Files(baseline=self.path), limits, seed, changes)

    def move(self, limits="", seed=None, **changes):
        return self._run(Files(baseline=self.path, save_baseline=self.path), limits, seed, changes)

    def lines(self, status):
        return [" ".join(line.split()[1:]) for line in self.text.splitlines() if line.startswith(f"  {status} ")]

    def worse(self):
        """What got worse, without the figures."""
        return [finding.what for finding in self.findings]

    def edit(self, change):
        document = json.loads(self.path.read_text())
        for entry in document["entries"]:
            change(entry)
        self.path.write_text(json.dumps(document))

    def _run(self, files, limits, seed, changes):
        outcome = Outcome(files)
        recorder = Recorder(outcome.brief(keep_seeds=seed is None))
        recorder.begin_test("test_fw.py::test_it", "emulator")
        outer = context.seed, context.searches, context.saved
        context.seed, context.searches, context.saved = seed, 0, None
        try:
            with listening.attached(recorder), harness.Emulator(self.image(**changes), **self.options) as mcu:
                self.test(mcu)
                recorder.conclude()
        finally:
            context.seed, context.searches, context.saved = outer
        parcel = recorder.take_parcel()
        for found in parcel.measurements:
            given = dict(limit.split("=") for limit in limits.split())
            found.result = found.result and replace(found.result, limits=given)
        outcome.receive(parcel)
        self.findings = outcome.conclude([], 0)
        self.text = "\n".join(outcome.lines)
        return not self.findings
