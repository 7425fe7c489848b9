"""The gate's `Listener`: it hears all that tests do with firmware, and sorts that into measurements."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from harness.errors import CheckFailed
from harness.firmware.files import read_firmware
from harness.gate.details import Details
from harness.gate.facts import build_of, image_of
from harness.gate.history import Histories
from harness.gate.plain import PlainUse
from harness.gate.record import Build, Entry, Key
from harness.gate.watch import Brief, Measurement, Watch
from harness.target.device import Device
from harness.target.listening import Action, Batch, Check, Scores, TargetUse
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target


class Parcel(Struct):
    """What one test measured, with the images that no earlier parcel has described."""

    measurements: list[Measurement] = []
    builds: dict[str, Build] = {}
    elves: dict[str, bytes] = {}  # of the images that a later search may have to be compared with


@dataclass
class _Scope:
    """One test, or the set-up of one fixture that several tests share, with what is still being followed in it."""

    test: str
    target: str
    names: Counter[tuple[str, str]] = field(default_factory=Counter)
    runs: dict[tuple[Model, bool], Watch] = field(default_factory=dict)  # by model, and whether as a stream
    plain: dict[tuple[str, str, str, str], tuple[PlainUse, Details | None]] = field(default_factory=dict)

    def next_key(self, model: str, check: str) -> Key:
        self.names[model, check] += 1
        number = self.names[model, check]
        return Key(self.test, self.target, model, check if number == 1 else f"{check} #{number}")


class Recorder:
    """One serves a whole run, since targets and models may outlive a test."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._histories = Histories()
        self._test: _Scope | None = None
        self._fixture: _Scope | None = None
        self._depth = 0  # above 0 inside a step, a check, or the gate's own runs, where nothing is recorded by itself
        self._seen_images: set[str] = set()
        self._seen_elves: set[str] = set()
        self._parcel = Parcel()
        self._failures: list[tuple[CheckFailed, Measurement]] = []

    def begin_test(self, test: str, target: str) -> None:
        self._test = _Scope(test, target)

    def end_test(self) -> None:
        self._test = None

    def conclude(self) -> None:
        """Measure the test's own runs and calls so far."""
        if (scope := self._test) is None:
            return
        self._parcel.measurements += self._take_plain(scope)
        with self._nested():
            while scope.runs:
                scope.runs.pop(next(iter(scope.runs))).ended(None, False, None)

    def stopped_by(self, error: BaseException) -> None:
        """The test has failed or skipped. Its own runs and calls are incomplete, and so are not measured."""
        self._test = None
        for failure, found in self._failures:
            if failure is error and found.details and found.details.failure:
                found.details.failure.caught = False

    def take_parcel(self) -> Parcel:
        if not self._parcel.measurements:  # an image is sent only once, so it waits for the next measurement
            return Parcel()
        parcel = self._parcel
        self._parcel = Parcel()
        self._failures.clear()
        return parcel

    @contextlib.contextmanager
    def shared_fixture(self) -> Iterator[list[Measurement]]:
        """Gathers plain calls apart from the test's, as it is chance which test sets a shared fixture up."""
        outer = self._fixture
        self._fixture = scope = _Scope("", "")
        found: list[Measurement] = []
        try:
            yield found
        finally:
            self._fixture = outer
            found += self._take_plain(scope)

    def adopt(self, fixture: str, measurements: list[Measurement]) -> None:
        """Count the plain calls of a shared fixture as the test's."""
        assert self._test is not None
        for found in measurements:
            check = f"{found.entry.check} in fixture {fixture}"
            entry = replace(found.entry, test=self._test.test, target=self._test.target, check=check)
            self._parcel.measurements.append(Measurement(entry, entry, entry))

    def step(self, target: Target, step: TargetUse) -> Any:
        is_nested = self._depth > 0
        self._depth += 1
        try:
            result = self._histories.take(target, step, is_nested) if self._brief.entries else step.take(target)
            if not is_nested and (scope := self._fixture or self._test):
                if step.action is Action.CALL:
                    self._plain_use(scope, target, step.arguments[0], "call").called(step, result)
                elif step.action is Action.READ:
                    self._plain_use(scope, target, "memory", "read").read(target, step, result)
            return result
        finally:
            self._depth -= 1

    def ran(self, model: Model, batch: Batch, results: Results, stream: bool) -> None:
        if self._depth or (scope := self._test) is None:
            return
        if (model, stream) not in scope.runs:
            key = scope.next_key(model.name, "stream" if stream else "run")
            scope.runs[model, stream] = self._watch(key, model, None, stream)
        scope.runs[model, stream].counted(batch, results, Scores())

    @contextlib.contextmanager
    def checking(self, check: Check) -> Iterator[Watch | None]:
        watch = None
        if self._test and not self._depth:  # a check inside a check, as in a reference, is part of that
            key = self._test.next_key(check.model.name, check.name + " as a stream" * check.stream)
            watch = self._watch(key, check.model, check, check.stream)
        with self._nested():
            yield watch

    def closing(self, target: Target) -> None:
        runs = self._test.runs if self._test else {}
        with self._nested():
            for model, stream in [pair for pair in runs if pair[0].target is target]:
                runs.pop((model, stream)).ended(None, False, None)
        self._histories.forget(target)

    def _watch(self, key: Key, model: Model, check: Check | None, stream: bool) -> Watch:
        def deliver(found: Measurement, failure: CheckFailed | None) -> None:
            self._parcel.measurements.append(found)
            self._failures += [(failure, found)] if failure else []
            if found.own:
                self._keep_elf(model.target, found.own)

        self._keep_build(model.target)
        return Watch(key, model, check, stream, self._brief, self._histories, deliver)

    def _plain_use(self, scope: _Scope, target: Target, name: str, check: str) -> PlainUse:
        """Targets that hold the same image share an entry."""
        which = name, check, target.image.sha256, target.name
        if which not in scope.plain:
            self._keep_build(target)
            is_shown = self._brief.reporting and check == "call"
            details = Details((name, target.firmware, target.name)) if is_shown else None
            scope.plain[which] = PlainUse(scope.next_key(name, check), target), details
        return scope.plain[which][0]

    @staticmethod
    def _take_plain(scope: _Scope) -> list[Measurement]:
        entries = [(use.entry(), details) for use, details in scope.plain.values()]
        scope.plain.clear()
        return [Measurement(entry, entry, entry, details) for entry, details in entries]

    def _keep_build(self, device: Device) -> None:
        if (image := image_of(device)) and image.sha256 not in self._seen_images:
            self._seen_images.add(image.sha256)
            self._parcel.builds[image.sha256] = build_of(image)

    def _keep_elf(self, device: Device, entry: Entry) -> None:
        image = image_of(device)
        if image and self._brief.saving and entry.seed is not None and image.sha256 not in self._seen_elves:
            self._seen_elves.add(image.sha256)
            if image.path.exists():  # read now, as a later test may build another image in its place
                self._parcel.elves[image.sha256] = read_firmware(image.path)[1]

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
