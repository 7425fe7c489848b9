"""The file of a baseline, or of a gated run's results."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from harness.calling.values import Array
from harness.errors import HarnessError

VERSION = 1
MAX_FILE_BYTES = 1 << 30
_MOST_AS_TEXT = 64  # numbers
_MOST_OUTPUT_BYTES = 1024

Count = Annotated[int, Meta(ge=0)]


class Key(NamedTuple):
    test: str
    target: str
    model: str
    check: str

    def __str__(self) -> str:
        return f"{self.test}: {self.check} of {self.model}" + (f" on {self.target}" * (self.target != "emulator"))


class Build(Struct, forbid_unknown_fields=True):
    """An image. `flash_sha256` leaves out the debug information, which differs from folder to folder."""

    flash_sha256: str
    compiler: str
    flash_bytes: Count
    ram_bytes: Count
    function_bytes: dict[str, Count]


class Case(Struct, forbid_unknown_fields=True):
    """One prediction, or one stream with the most of each figure."""

    inputs: list[str]
    outputs: list[str]
    decision: str | None
    error: float | None
    cycles: Count
    stack_bytes: Count


class Digests(Struct, forbid_unknown_fields=True):
    """Of far more predictions than can be listed."""

    rows: Count
    inputs: str
    outputs: str
    decisions: str | None


class Worst(Struct, forbid_unknown_fields=True):
    """Over all that the check tried."""

    rows: Count
    error: float | None
    cycles: Count
    stack_bytes: Count


class Entry(Struct, forbid_unknown_fields=True, omit_defaults=True):
    test: str
    target: str
    model: str
    check: str
    image: str  # its SHA-256
    core: str | None
    unit: str | None  # of what is called cycles here
    cycle_source: str
    timing_version: int | None
    assumptions: list[str]  # stubs and register rules
    tensors: list[str]
    stream: bool
    seed: Count | None
    worst: Worst
    digests: Digests | None
    jitter_cycles: Count
    histogram: list[tuple[Count, Count]]  # cycles, and how many predictions
    function_cycles: dict[str, tuple[int, int]]  # self and total, summed over the cases
    cases: list[Case]
    limits: dict[str, str] = {}  # these three only in results
    failure: str | None = None  # of the check itself
    problem: str | None = None  # why there are no cases

    @property
    def key(self) -> Key:
        return Key(self.test, self.target, self.model, self.check)


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    kind: Literal["baseline", "results"]
    images: dict[str, Build]
    entries: list[Entry]
    left_out: list[Key] = []  # by the command line; these two only in results
    problems: list[str] = []


def load(path: Path, kind: str) -> Record:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise HarnessError(f"{path} is larger than the {MAX_FILE_BYTES:,} bytes that a {kind} file may have")
        document = json.loads(path.read_bytes())
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise HarnessError(f"{path} has the newer format {version}, and this release reads {VERSION}; upgrade it")
        record = msgspec.convert(document, Record)
    except FileNotFoundError:
        option = "--mcu-save-baseline" if kind == "baseline" else "--mcu-results"
        raise HarnessError(f"the {kind} file {path} is missing; correct the path, or write it with {option}") from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise HarnessError(
            f"the {kind} file {path} is damaged ({error}); restore it, or delete it and save anew"
        ) from None
    if record.kind != kind and kind == "baseline":
        raise HarnessError(
            f"{path} holds a run's results, which may have failed; save a baseline with --mcu-save-baseline"
        )
    keys = [entry.key for entry in record.entries]
    whole = all(entry.image in record.images and (entry.cases or entry.problem) for entry in record.entries)
    if record.version != VERSION or not whole or len(set(keys)) < len(keys) or (record.kind == "baseline" and not keys):
        raise HarnessError(f"the {kind} file {path} is damaged (entries are missing, empty or doubled); restore it")
    return record


def dump(record: Record) -> str:
    """Sorted, and with a line for each case and function, so that a change reads well in a review."""
    entries = sorted(record.entries, key=lambda entry: entry.key)
    images = {sha: record.images[sha] for sha in sorted({entry.image for entry in entries})}
    return _spread(msgspec.to_builtins(msgspec.structs.replace(record, entries=entries, images=images)), "", 0) + "\n"


def _spread(value: Any, name: str, depth: int) -> str:
    if depth > 3 or name in ("worst", "digests", "histogram") or not (value and isinstance(value, dict | list)):
        return json.dumps(value)
    if isinstance(value, dict):
        parts, ends = [f"{json.dumps(key)}: {_spread(inner, key, depth + 1)}" for key, inner in value.items()], "{}"
    else:
        parts, ends = [_spread(inner, "", depth + 1) for inner in value], "[]"
    return ends[0] + ",".join(f"\n{' ' * (depth + 1)}{part}" for part in parts) + f"\n{' ' * depth}{ends[1]}"


def encode(array: Array, must_decode: bool = True) -> str:
    if array.size <= _MOST_AS_TEXT or array.dtype.kind not in "biuf":
        return " ".join(map(str, array.astype(np.uint8).flat if array.dtype.kind == "b" else array.flat))
    if must_decode or array.nbytes <= _MOST_OUTPUT_BYTES:
        return f"base64:{base64.b64encode(array.tobytes()).decode()}"
    return f"sha256:{hashlib.sha256(array.tobytes()).hexdigest()[:32]}"


def decode(text: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """With a leading axis for the rows."""
    if text.startswith("base64:"):
        return np.frombuffer(base64.b64decode(text[7:], validate=True), dtype).reshape(-1, *shape)
    return np.array(list(map(float if dtype.kind == "f" else int, text.split())), dtype).reshape(-1, *shape)
