"""The contents of a baseline, or of a gated run's results. This is format 2, so the names of fields must not change.

An *entry* holds all that is known of one check. A test's own runs of a model, its calls of a function and its reads of
memory are *plain use*, and get an entry each too. A *case* is one of the few inputs that an entry records in full.
"""

import base64
import enum
import hashlib
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from harness.calling.values import Array

VERSION = 2
DIGEST_LETTERS = 32  # how many hexadecimal digits of a SHA-256 are kept
_MOST_NUMBERS_AS_TEXT = 64
_MOST_UNHASHED_BYTES = 1024
_BASE64 = "base64:"

Count = Annotated[int, Meta(ge=0)]
Figures = dict[str, dict[str, Annotated[float, Meta(ge=0)]]]  # by metric, then by part


class Key(NamedTuple):
    """The name of an entry, by which a run's entry is matched with the baseline's."""

    test: str
    target: str
    model: str  # or the function that was called
    check: str  # such as "agreement", "budget #2" or "call"

    def __str__(self) -> str:
        name = f"{self.test}: {self.check} of {self.model}"
        return name if self.target == "emulator" else f"{name} on {self.target}"


class Build(Struct, forbid_unknown_fields=True):
    """What is recorded of one firmware image."""

    flash_sha256: str  # leaves out the debug information, which differs from folder to folder
    compiler: str
    flash_bytes: Count
    ram_bytes: Count
    function_bytes: dict[str, Count]


class Case(Struct, forbid_unknown_fields=True):
    """One recorded prediction, call or stream. The figures of a stream are those of its worst rows."""

    inputs: list[str]  # one text from `encode` for each input, and likewise for the outputs
    outputs: list[str]
    decision: str | None
    error: float | None
    cycles: Count
    stack_bytes: Count


class RowSet(enum.StrEnum):
    """The sets of rows that totals are taken over."""

    TRIED = "tried"  # all rows that the check or the test ran
    FIXED = "fixed"  # a spread of inputs that stands in for a search's, and is the same for every image
    RECORDED = "recorded"  # the entry's cases


class Digest(enum.StrEnum):
    """The things that are hashed over all rows of a set, to show whether any of them has changed."""

    INPUTS = "inputs"
    OUTPUTS = "outputs"
    DECISIONS = "decisions"
    LABELS = "labels"
    RETURNED = "returned"  # the return value of a model that has Outputs too


class Totals(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The figures over every row of one set."""

    rows: Count
    figures: Figures
    digests: dict[str, str] = {}  # by `Digest`
    magnitude: float = 0  # the reference's largest absolute value, with which its rounding errors grow


class Entry(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """All that is known of one check, or of the plain use of one model or function."""

    test: str
    target: str
    model: str
    check: str
    image: str | None  # the image's SHA-256; None for a device whose image we do not have
    cycle_source: str  # shown, and never compared
    timing_version: int | None  # of the core's cycle model, if one gave the counts
    facts: dict[str, Any]  # these must be equal for two entries to be compared
    sets: dict[RowSet, Totals]
    by_test: bool = False  # this is plain use, in which the test judges the outputs itself
    output_names: list[str] = []  # empty if there is only one output
    seed: Count | None = None  # None unless the rows tried were searched for or drawn, and so are partly luck
    fixed_draws: Count = 0  # how many rows were drawn for the fixed set, before `where=` dropped any
    jitter_cycles: Count | None = 0  # how far repeats of a case differ; None for calls on a board, which run only once
    histogram: list[tuple[Count, Count]] = []  # each bin's least cycles, and its number of rows
    function_cycles: dict[str, tuple[int, int]] = {}  # without and with callees, summed over the cases
    cases: list[Case] = []
    from_format_1: bool = False  # such an entry lacks many facts and figures

    # The rest is only in results.
    limits: dict[str, str] = {}  # those that the user has set
    failure: str | None = None  # the first line of the check's own failure
    problem: str | None = None  # why the check could not be measured on the baseline's inputs
    on_old_image: Figures = {}  # what the baseline's image does at the worst inputs of this run's search
    no_old_image: str | None = None  # why those figures could not be had

    @property
    def key(self) -> Key:
        return Key(self.test, self.target, self.model, self.check)

    def is_luck(self, rows: RowSet) -> bool:
        """Say whether the rows of a set were searched for or drawn, so that another run has other rows."""
        return rows is RowSet.TRIED and self.seed is not None


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A whole file: a baseline, or the results of a gated run."""

    version: int
    kind: Literal["baseline", "results"]
    images: dict[str, Build]  # by SHA-256
    entries: list[Entry]

    # The rest is only in results.
    left_out: list[Key] = []  # the baseline's entries that the command line kept from running
    problems: list[str] = []  # why the run is incomplete

    def by_key(self) -> dict[Key, Entry]:
        return {entry.key: entry for entry in self.entries}


def is_same_image(old: Build | None, new: Build | None) -> bool:
    """Say whether both images are known, and put the same bytes into flash."""
    return old is not None and new is not None and old.flash_sha256 == new.flash_sha256


def encode(array: Array, must_decode: bool = True) -> str:
    """Return an array as text for a case: its numbers if they are few, or else its bytes in base 64.

    A large array that need not be decoded again is only hashed.
    """
    if array.size <= _MOST_NUMBERS_AS_TEXT or array.dtype.kind not in "biuf":
        if array.dtype.kind == "b":
            array = array.astype(np.uint8)
        # Python's integers print faster than NumPy's. Its floats would show digits that a float32 does not have.
        return " ".join(map(str, array.ravel().tolist() if array.dtype.kind in "iu" else array.flat))
    if must_decode or array.nbytes <= _MOST_UNHASHED_BYTES:
        return _BASE64 + base64.b64encode(array.tobytes()).decode()
    return f"sha256:{hashlib.sha256(array.tobytes()).hexdigest()[:DIGEST_LETTERS]}"


def decode(text: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Return the array that `encode` was given, with a leading axis for the rows."""
    if is_readable(text):
        number = float if dtype.kind == "f" else int
        values = np.array([number(word) for word in text.split()], dtype)
    else:
        values = np.frombuffer(base64.b64decode(text.removeprefix(_BASE64), validate=True), dtype)
    return values.reshape(-1, *shape)


def is_readable(encoded_input: str) -> bool:
    """Say whether `encode` wrote an input as numbers, which can be shown in a message."""
    return not encoded_input.startswith(_BASE64)
