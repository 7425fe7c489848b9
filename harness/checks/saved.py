"""Failing inputs, kept in a JSON file beside the test module and replayed before any search.

The standard library reads and writes the text, since an input may be NaN or infinite, which msgspec's JSON does not
allow. msgspec then checks what was read against the types below.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from harness.errors import HarnessError
from harness.files import lock_for, write_whole

VERSION = 1


class SavedFailure(TypedDict):
    """One line of the file."""

    test: str  # its name without the target
    check: str  # from `SavedFailures.next_check`
    reason: str  # the failure's headline
    inputs: list[Any]  # one list of rows for each Input


class _Document(TypedDict):
    """A whole file of this version."""

    version: int
    failures: list[SavedFailure]


class SavedFailures:
    """The file of one test module, as one of its tests reads and extends it."""

    def __init__(self, module: Path, test: str, only: int | None = None) -> None:
        """With `only`, just the failure at that index in the file is replayed."""
        self.path = module.with_suffix(".failures.json")
        self._test = test
        self._only = only
        self._checks: Counter[str] = Counter()  # how many of each name the test has made

    def next_check(self, name: str) -> str:
        """Return the key under which the test's next check of this name keeps its failures.

        Two like checks in one test may draw from different ranges, so each gets a key of its own.
        """
        self._checks[name] += 1
        return name if self._checks[name] == 1 else f"{name} #{self._checks[name]}"

    def start_again(self) -> None:
        """Number the checks from the first again, as each example of a test with `@given` repeats them."""
        self._checks.clear()

    def inputs_of(self, check: str) -> list[list[Any]]:
        """Return the inputs of each failure that this test has saved under a check's key."""
        entries = self.entries()
        if self._only is not None:
            entries = entries[self._only :][:1]
        return [entry["inputs"] for entry in entries if entry["test"] == self._test and entry["check"] == check]

    def add(self, check: str, inputs: list[Any], reason: str) -> None:
        """Write a failure to the file, unless it is there already."""
        with lock_for(self.path):
            if json.dumps(inputs) in map(json.dumps, self.inputs_of(check)):  # as text, since NaN differs from itself
                return
            entries = [*self.entries(), SavedFailure(test=self._test, check=check, reason=reason, inputs=inputs)]
            entries.sort(key=lambda entry: (entry["test"], entry["check"]))
            lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
            write_whole(self.path, f'{{"version": {VERSION}, "failures": [\n{lines}\n]}}\n')

    def entries(self) -> list[SavedFailure]:
        """Return the failures of all the module's tests, in the file's order. A missing file has none."""
        try:
            document = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise HarnessError(f"cannot read the saved failures in {self.path}: {error}; mend the file") from None
        if isinstance(document, dict) and document.get("version") != VERSION:
            raise HarnessError(
                f"{self.path} has format version {document.get('version')}, and this release reads {VERSION}; "
                "upgrade it"
            )
        try:
            msgspec.convert(document, _Document)
        except msgspec.ValidationError as error:
            fields = ", ".join(SavedFailure.__annotations__)
            raise HarnessError(f"{self.path}: expected failures with {fields} ({error}); mend the file") from None
        return list(document["failures"])  # not msgspec's copy, which would drop a field that a user has added
