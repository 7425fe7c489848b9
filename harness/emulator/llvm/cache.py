"""The compiled units of each image, shared by the machines of a process and kept on disk for later runs.

A file is the SHA-256 of its key and contents, then those contents. The key covers the flash, the core, this package's
sources, LLVM and the host's processor. So a file that is damaged, or was written for anything else, is never run.
"""

import contextlib
import hashlib
import os
import threading
import weakref
from functools import cached_property
from pathlib import Path

import msgspec

from harness.emulator.llvm import compiler
from harness.emulator.llvm.frame import FUNCTION_NAME, ExitPoint
from harness.files import cache_folder
from harness.native import SOURCE_VERSION
from harness.native.object_files import LoadedFunction

_MOST_FILES = 500  # in the folder; the oldest go first
_DIGEST_BYTES = 32

EdgeKey = tuple[int, int, bool]  # the addresses of the blocks that an edge leaves and enters, and whether it is taken


class Unit(msgspec.Struct, eq=False, dict=True):
    """Compiled code, and all that a machine must know to use it. Blocks are given by their addresses."""

    mode: int  # the state of the core in which it is valid: see meter.py
    entries: list[int]  # the blocks at which it can start, by the number that its function takes
    edges: list[EdgeKey]  # in the order of their counters
    exits: list[ExitPoint]  # by the number that its function returns
    ram_code: dict[int, bytes]  # the bytes that were translated, for each block whose bytes can change
    margin: int  # the most cycles that it can run past its budget
    hint_count: int
    object_file: bytes

    @cached_property
    def loaded(self) -> LoadedFunction:
        return LoadedFunction(self.object_file, FUNCTION_NAME)

    @cached_property
    def blocks(self) -> set[int]:
        return {*self.entries, *(address for edge in self.edges for address in edge[:2])}


class Shelf:
    """The units for one key, and their file. Of two units with the same entry in the same mode, the later serves it."""

    def __init__(self, key: bytes, folder: Path) -> None:
        self.lock = threading.Lock()  # held by the machine that is compiling
        self._key = key
        self._path = folder / key.hex()[:32]
        self.units = self._read()

    def add(self, unit: Unit) -> None:
        """Keep a unit, and drop the older ones that are left with no entry to serve."""
        served: set[tuple[int, int]] = set()
        kept: list[Unit] = []
        for candidate in [unit, *reversed(self.units)]:
            entries = {(candidate.mode, address) for address in candidate.entries}
            if not entries <= served:
                kept.insert(0, candidate)
                served |= entries
        self.units = kept
        with contextlib.suppress(OSError):  # without a cache, the next run compiles again
            self._write()

    def _read(self) -> list[Unit]:
        try:
            data = self._path.read_bytes()
            is_ours = not hasattr(os, "getuid") or self._path.stat().st_uid == os.getuid()
        except OSError:
            return []
        contents = data[_DIGEST_BYTES:]
        if not is_ours or data[:_DIGEST_BYTES] != self._digest(contents):
            return []
        return msgspec.msgpack.decode(contents, type=list[Unit])

    def _write(self) -> None:
        contents = msgspec.msgpack.encode(self.units)
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{self._path.name}.{os.getpid()}"
        draft.write_bytes(self._digest(contents) + contents)
        draft.replace(self._path)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()

    def _digest(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._key + contents).digest()


_shelves: weakref.WeakValueDictionary[tuple[bytes, Path], Shelf] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def shelf_for(*facts: bytes) -> Shelf:
    """Return the shelf for some firmware. `facts` are all that translated code depends on in it and in its core."""
    parts = [SOURCE_VERSION.encode(), compiler.host().encode(), *facts]
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
    folder = cache_folder("units")
    with _lock:
        shelf = _shelves.get((key, folder)) or Shelf(key, folder)
        _shelves[key, folder] = shelf
        return shelf
