"""The cache of images and object files, which several processes can share.

Each way of building a file (compiler, flags and paths) has a folder. Its *manifest* lists the files that the last build
read. The product lies in a subfolder that is named after the contents of those files, so a path that was handed out
never changes under its user.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import FileLock

from harness.errors import HarnessError
from harness.files import cache_folder, is_writable


class Manifest(msgspec.Struct):
    """What went into an image or an object file."""

    files: set[str] = set()
    # Compilers do not report the files that `.incbin` and `.include` read. A source with either is compiled at every
    # build, and this holds the digest of its object file, by the source's path.
    embedding: dict[str, str] = {}

    def add(self, other: "Manifest") -> None:
        self.files |= other.files
        self.embedding |= other.embedding


def cached(
    key: object, file_name: str, make: Callable[[Path], Manifest], object_digest: Callable[[Path, Path], str]
) -> tuple[Path, Manifest]:
    """Return the path of a product and what went into it, building it only if one of those inputs has changed.

    The `repr` of `key` must hold all that decides the product, but for the contents of files. `make(path)` builds it
    in an empty scratch folder. `object_digest(source, scratch)` gives the present value for `Manifest.embedding`.
    """
    folder = build_folder(digest(repr([key, file_name]).encode()))
    manifest_file = folder / "manifest.json"
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory(dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        started_ns = scratch.stat().st_mtime_ns  # by the file system's own clock
        if last := _read(manifest_file):
            product = folder / _fingerprint(last) / file_name
            embeds_the_same = (object_digest(Path(source), scratch) == old for source, old in last.embedding.items())
            if product.exists() and all(embeds_the_same):
                return product, last

        manifest = make(scratch / file_name)
        # If a file was edited during the build, nobody knows which contents were read. That product is never reused.
        version = f"edited-{scratch.name}" if _edited_since(started_ns, manifest) else _fingerprint(manifest)
        product = folder / version / file_name
        product.parent.mkdir(exist_ok=True)
        (scratch / file_name).replace(product)
        draft = scratch / manifest_file.name
        draft.write_text(json.dumps(msgspec.to_builtins(manifest)))  # msgspec's JSON refuses paths that are not UTF-8
        draft.replace(manifest_file)
    return product, manifest


def build_folder(name: str) -> Path:
    """Return a writable folder in the cache, making it if it is missing."""
    folder = cache_folder(name)
    if not is_writable(folder):
        raise HarnessError(f"cannot write to the build cache {folder}; set MCU_HARNESS_CACHE to a writable folder")
    return folder


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _read(manifest_file: Path) -> Manifest | None:
    """A manifest that is missing or damaged only means that the product must be built."""
    try:
        return msgspec.convert(json.loads(manifest_file.read_bytes()), Manifest)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _edited_since(started_ns: int, manifest: Manifest) -> bool:
    """A time in the future comes from another machine's clock, and is no edit."""
    edit_times = [os.stat(file).st_mtime_ns for file in manifest.files if os.path.isfile(file)]
    return any(started_ns < edited_ns <= time.time_ns() for edited_ns in edit_times)


def _fingerprint(manifest: Manifest) -> str:
    contents = {file: digest(Path(file).read_bytes()) for file in sorted(manifest.files) if os.path.isfile(file)}
    return digest(repr([contents, manifest.embedding]).encode())
