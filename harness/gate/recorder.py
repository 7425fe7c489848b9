"""The gate's `Listener`: it hears all that tests do with firmware, and sorts that into entries."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from harness.errors import CheckFailed
from harness.firmware.files import read_firmware
from harness.gate.details import Details, FailureDetails, Sketch, Title
from harness.gate.facts import build_of, image_of
from harness.gate.history import Histories
from harness.gate.plain import PlainCalls, PlainReads, PlainUse, TimedUse
from harness.gate.record import Build, Key
from harness.gate.watch import Brief, CheckEntries, Watch
from harness.target.device import Device
from harness.target.listening import Action, Batch, Check, Scores, TargetUse
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

_Plain = TypeVar("_Plain", bound=PlainUse)


class Parcel(Struct):
    """What has been measured, in a form that a pytest-xdist worker can send. Each image travels in only one parcel."""

    checks: list[CheckEntries] = []
    builds: dict[str, Build] = {}  # by SHA-256
    elves: dict[str, bytes] = {}  # the files of the images that a later search may have to be compared with

    def extend(self, other: "Parcel") -> None:
        self.checks += other.checks
        self.builds |= other.builds
        self.elves |= other.elves


class _Use(NamedTuple):
    """What tells one plain use from another in a test. Targets that hold the same image share an entry."""

    check: str
    name: str
    image: str
    target: str


@dataclass
class _Scope:
    """One test, or the set-up of one fixture that several tests share, with what is still being followed in it."""

    test: str
    target: str
    uses_of_name: Counter[tuple[str, str]] = field(default_factory=Counter)
    runs: dict[tuple[Model, bool], Watch] = field(default_factory=dict)  # by model, and whether as a stream
    plain: dict[_Use, tuple[PlainUse, Details | None]] = field(default_factory=dict)

    def next_key(self, model: str, check: str) -> Key:
        """Return a key for a new entry. The second and later ones of the same name are numbered."""
        self.uses_of_name[model, check] += 1
        number = self.uses_of_name[model, check]
        return Key(self.test, self.target, model, check if number == 1 else f"{check} #{number}")

    def take_plain(self) -> list[CheckEntries]:
        """End the plain uses so far, and return their entries."""
        taken = []
        for use, details in self.plain.values():
            entry = use.entry()
            taken.append(CheckEntries(entry, to_save=entry, to_judge=entry, details=details))
        self.plain.clear()
        return taken


class Recorder:
    """Measures what each test does. One recorder serves a whole run, since targets and models may outlive a test."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._histories = Histories()
        self._test: _Scope | None = None
        self._fixture: _Scope | None = None
        self._depth = 0  # above 0 inside a step, a check, or the gate's own runs, where nothing is recorded by itself
        self._sent_builds: set[str] = set()
        self._sent_elves: set[str] = set()
        self._sketches: Counter[Title] = Counter()  # how many each model has had
        self._parcel = Parcel()
        self._failures: list[tuple[CheckFailed, FailureDetails]] = []

    def begin_test(self, test: str, target: str) -> None:
        self._test = _Scope(test, target)

    def end_test(self) -> None:
        self._test = None

    def conclude(self) -> None:
        """Make the entries of the test's own runs and calls so far."""
        if self._test:
            self._parcel.checks += self._test.take_plain()
            self._end_runs(self._test, list(self._test.runs))

    def stopped_by(self, error: BaseException) -> None:
        """Note that the test has failed or skipped. Its own runs and calls are incomplete, and so are not measured."""
        self._test = None
        for failure, details in self._failures:
            if failure is error:
                details.caught = False

    def take_parcel(self) -> Parcel:
        """Return what has been measured since this was last called."""
        if not self._parcel.checks:  # an empty parcel is not sent, so any images wait for the next entry
            return Parcel()
        parcel = self._parcel
        self._parcel = Parcel()
        self._failures.clear()
        return parcel

    @contextlib.contextmanager
    def shared_fixture(self) -> Iterator[list[CheckEntries]]:
        """Gather a fixture's plain calls apart from the test's, as it is chance which test sets a shared fixture up.

        The list that this gives is filled at the end of the block. Pass it to `adopt` for each test of the fixture.
        """
        outer = self._fixture
        self._fixture = scope = _Scope("", "")
        calls: list[CheckEntries] = []
        try:
            yield calls
        finally:
            self._fixture = outer
            calls += scope.take_plain()

    def adopt(self, fixture: str, calls: list[CheckEntries]) -> None:
        """Count the plain calls of a shared fixture as the test's."""
        assert self._test is not None
        for each in calls:
            check = f"{each.as_run.check} in fixture {fixture}"
            entry = replace(each.as_run, test=self._test.test, target=self._test.target, check=check)
            self._parcel.checks.append(CheckEntries(entry, to_save=entry, to_judge=entry))

    # The next four methods are those of `Listener`.

    def step(self, target: Target, step: TargetUse) -> Any:
        is_nested = self._depth > 0
        self._depth += 1  # not through `_nested`, which would slow every call
        try:
            # Histories are of use only with a baseline, whose image they are repeated on.
            result = self._histories.take(target, step, is_nested) if self._brief.entries else step.take(target)
            scope = self._fixture or self._test
            if scope and not is_nested:
                self._record(scope, target, step, result)
            return result
        finally:
            self._depth -= 1

    def ran(self, model: Model, batch: Batch, results: Results, stream: bool) -> None:
        if self._depth or not self._test:
            return
        runs = self._test.runs
        if (model, stream) not in runs:
            key = self._test.next_key(model.name, "stream" if stream else "run")
            runs[model, stream] = self._watch(key, model, None, stream)
        runs[model, stream].counted(batch, results, Scores())

    @contextlib.contextmanager
    def checking(self, check: Check) -> Iterator[Watch | None]:
        watch = None
        if self._test and not self._depth:  # a check inside a check, as in a reference, is part of that
            key = self._test.next_key(check.model.name, f"{check.name} as a stream" if check.stream else check.name)
            watch = self._watch(key, check.model, check, check.stream)
        with self._nested():
            yield watch

    def closing(self, target: Target) -> None:
        if self._test:
            self._end_runs(self._test, [(model, stream) for model, stream in self._test.runs if model.target is target])
        self._histories.forget(target)

    def _end_runs(self, scope: _Scope, runs: list[tuple[Model, bool]]) -> None:
        with self._nested():
            for run in runs:
                scope.runs.pop(run).ended()

    def _watch(self, key: Key, model: Model, check: Check | None, stream: bool) -> Watch:
        def deliver(entries: CheckEntries, failure: CheckFailed | None) -> None:
            self._parcel.checks.append(entries)
            if failure and entries.details and entries.details.failure:
                self._failures.append((failure, entries.details.failure))
            if self._brief.saving and entries.to_save and entries.to_save.seed is not None:
                self._keep_elf(model.target)

        self._keep_build(model.target)
        sketch = None
        if self._brief.reporting:
            title = Title.of(model.name, model.target)
            self._sketches[title] += 1
            sketch = Sketch(model, check, stream, self._sketches[title])
        return Watch(key, model, check, stream, self._brief, self._histories, sketch, deliver)

    def _record(self, scope: _Scope, target: Target, step: TargetUse, result: Any) -> None:
        """Add a step that the test has taken to the entries that it belongs to, if there are any."""
        if step.action is Action.CALL:
            self._plain_use(scope, target, PlainCalls, step.arguments[0], "call").add(target, step, result)
        elif step.action is Action.READ:
            self._plain_use(scope, target, PlainReads, "memory", "read").add(target, step, result)
        elif step.action is Action.RUN_FOR:
            (cycles,) = *step.arguments, *step.named.values()
            runs = self._plain_use(scope, target, TimedUse, "firmware", "run_for")
            runs.add_timed(target, [int(cycles)], [], target.last_run.awake_cycles)
        elif step.action is Action.RUN_TO:
            (place,) = *step.arguments, *step.named.values()
            name = re.sub(r":\d+$", "", place)  # a line's number changes from release to release
            last = target.last_run
            for check, count in (("run_to", last.awake_cycles), ("latency", last.latency_cycles)):
                if count is not None:
                    self._plain_use(scope, target, TimedUse, name, check).add_timed(target, [], [], count)

    def _plain_use(self, scope: _Scope, target: Target, kind: type[_Plain], name: str, check: str) -> _Plain:
        """Return what gathers the steps for the entry of this name and check, which is new if there are none yet."""
        use = _Use(check, name, target.image.sha256, target.name)
        if use not in scope.plain:
            self._keep_build(target)
            details = Details(Title.of(name, target)) if kind is PlainCalls and self._brief.reporting else None
            scope.plain[use] = kind(scope.next_key(name, check), target), details
        return cast(_Plain, scope.plain[use][0])

    def _keep_build(self, device: Device) -> None:
        image = image_of(device)
        if image and image.sha256 not in self._sent_builds:
            self._sent_builds.add(image.sha256)
            self._parcel.builds[image.sha256] = build_of(image)

    def _keep_elf(self, device: Device) -> None:
        image = image_of(device)
        if image and image.sha256 not in self._sent_elves:
            self._sent_elves.add(image.sha256)
            if image.path.exists():  # read at once, as a later test may build another image in its place
                self._parcel.elves[image.sha256] = read_firmware(image.path)[1]

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
