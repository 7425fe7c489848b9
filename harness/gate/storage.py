"""Read and write the files of a baseline and of results.

Beside a baseline lies a folder with the ELF files that its searches ran on, for `old_image` to try new inputs on.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from harness.errors import HarnessError
from harness.files import write_whole
from harness.gate import format1
from harness.gate.metrics import METRICS
from harness.gate.record import VERSION, Entry, Record, RowSet

_MOST_FILE_BYTES = 1 << 30
_DICTS_ON_ONE_LINE = ("facts", "digests")  # and the parts of each metric
_LISTS_OVER_MANY_LINES = ("entries", "cases", "left_out", "problems")
_IMAGE_NAME = re.compile(r"[0-9a-f]{16}\.elf")

_Kind = Literal["baseline", "results"]


def load(path: Path, kind: _Kind) -> Record:
    """Read a file of either format, and check that it is whole. A baseline is accepted in the place of results."""
    record = _read(path, kind)
    if kind == "baseline" and record.kind != kind:
        raise HarnessError(
            f"{path} holds a run's results, which may have failed; save a baseline with --mcu-save-baseline"
        )
    if not _is_whole(record):
        raise HarnessError(f"the {kind} file {path} is damaged (entries are missing, empty or doubled); restore it")
    metrics = {name for entry in record.entries for totals in entry.sets.values() for name in totals.figures}
    if unknown := sorted(metrics - METRICS.keys()):
        raise HarnessError(f"{path} holds the metric {unknown[0]!r}, which this release does not know; upgrade it")
    return record


def dump(record: Record) -> str:
    """Return a record as sorted JSON, with a line for each figure, case and function, so that its diff reads well."""
    entries = sorted(record.entries, key=lambda entry: entry.key)
    images = {sha: record.images[sha] for sha in sorted({entry.image for entry in entries if entry.image})}
    return _laid_out(msgspec.to_builtins(replace(record, entries=entries, images=images)), "", 0) + "\n"


def save_baseline(path: Path, record: Record, elves: Mapping[str, bytes]) -> list[Path]:
    """Write a baseline, and beside it the ELF files that its searches ran on. Return the paths of those files.

    `elves` has their contents by SHA-256. They are files of their own so that users see them, and can keep them out of
    a repository.
    """
    searched = {entry.image for entry in record.entries if entry.image and entry.seed is not None}
    wanted = {image_path(path, sha): sha for sha in searched}
    folder = _image_folder(path)
    try:
        for file, sha in wanted.items():
            if sha in elves:
                folder.mkdir(parents=True, exist_ok=True)
                file.write_bytes(elves[sha])
        write_whole(path, dump(record))
        for file in folder.glob("*.elf"):
            if _IMAGE_NAME.fullmatch(file.name) and file not in wanted:
                file.unlink()
    except OSError as error:
        raise HarnessError(f"cannot write to {folder}: {error.strerror}; choose another path for {path}") from None
    return sorted(file for file in wanted if file.is_file())


def image_path(baseline: Path, sha256: str) -> Path:
    """Return where a baseline keeps its copy of an image."""
    digits = re.sub("[^0-9a-f]", "", sha256)  # the hash comes from a file, and must not lead out of the folder
    return _image_folder(baseline) / f"{digits:.16}.elf"


def _image_folder(baseline: Path) -> Path:
    return baseline.with_name(f"{baseline.name}.images")


def _read(path: Path, kind: _Kind) -> Record:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise HarnessError(f"{path} is larger than the {_MOST_FILE_BYTES:,} bytes that a {kind} file may have")
        document = json.loads(path.read_bytes())
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise HarnessError(f"{path} has the newer format {version}, and this release reads {VERSION}; upgrade it")
        return format1.migrate(document) if version == 1 else msgspec.convert(document, Record)
    except FileNotFoundError:
        option = "--mcu-save-baseline" if kind == "baseline" else "--mcu-results"
        raise HarnessError(f"the {kind} file {path} is missing; correct the path, or write it with {option}") from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise HarnessError(
            f"the {kind} file {path} is damaged ({error}); restore it, or delete it and save anew"
        ) from None


def _is_whole(record: Record) -> bool:
    """Say whether a record has nothing missing or doubled. A baseline that held nothing would pass any release."""
    entries = record.entries
    if record.version != VERSION or len(record.by_key()) != len(entries):
        return False
    if record.kind == "baseline" and not (entries and all(map(_has_rows, entries))):
        return False
    return all(entry.image is None or entry.image in record.images for entry in entries)


def _has_rows(entry: Entry) -> bool:
    return RowSet.TRIED in entry.sets and entry.sets[RowSet.TRIED].rows > 0


def _laid_out(value: Any, name: str, depth: int) -> str:
    """Return the JSON of the field `name`, which lies `depth` levels deep."""
    if value and isinstance(value, dict) and name not in _DICTS_ON_ONE_LINE and name not in METRICS:
        items = [f"{json.dumps(key)}: {_laid_out(inner, key, depth + 1)}" for key, inner in value.items()]
        return "{" + _one_per_line(items, depth) + "}"
    if value and isinstance(value, list) and name in _LISTS_OVER_MANY_LINES:
        items = [_laid_out(inner, "", depth + 1) if name == "entries" else json.dumps(inner) for inner in value]
        return "[" + _one_per_line(items, depth) + "]"
    return json.dumps(value)


def _one_per_line(items: list[str], depth: int) -> str:
    indent = " " * depth
    return ",".join(f"\n{indent} {item}" for item in items) + f"\n{indent}"
