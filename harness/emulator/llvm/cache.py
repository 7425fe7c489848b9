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
from harness.emulator.llvm.frame import ExitPoint
from harness.emulator.llvm.unit import NAME
from harness.files import cache_folder
from harness.native import SOURCE_VERSION
from harness.native.object_files import LoadedFunction

_MOST_FILES = 500
_DIGEST_BYTES = 32


class Unit(msgspec.Struct, eq=False, dict=True):
    """Compiled code, and all that a machine must know to use it. Blocks are given by their addresses."""

    mode: int
    entries: list[int]
    edges: list[tuple[int, int, bool]]  # from, to and whether taken, in the order of their counters
    exits: list[ExitPoint]
    ram_code: dict[int, bytes]  # of the blocks whose bytes can change
    margin: int
    hints: int  # how many
    object_file: bytes

    @cached_property
    def loaded(self) -> LoadedFunction:
        return LoadedFunction(self.object_file, NAME)

    @cached_property
    def blocks(self) -> set[int]:
        return {*self.entries, *(address for edge in self.edges for address in edge[:2])}


class Shelf:
    """The units for one key. Of two that have the same entry in the same mode, the later one serves it."""

    def __init__(self, key: bytes, folder: Path) -> None:
        self.lock = threading.Lock()  # held by the machine that is compiling
        self._key = key
        self._path = folder / key.hex()[:32]
        self.units = self._read()

    def add(self, unit: Unit) -> None:
        served: set[tuple[int, int]] = set()
        kept: list[Unit] = []
        for each in [unit, *reversed(self.units)]:
            if not served.issuperset(entries := {(each.mode, address) for address in each.entries}):
                kept.insert(0, each)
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
        digest, contents = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if not is_ours or digest != hashlib.sha256(self._key + contents).digest():
            return []
        return msgspec.msgpack.decode(contents, type=list[Unit])

    def _write(self) -> None:
        contents = msgspec.msgpack.encode(self.units)
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{self._path.name}.{os.getpid()}"
        draft.write_bytes(hashlib.sha256(self._key + contents).digest() + contents)
        draft.replace(self._path)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()


_shelves: weakref.WeakValueDictionary[tuple[bytes, Path], Shelf] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def shelf_for(*facts: bytes) -> Shelf:
    """`facts` are all that translated code depends on in the firmware and its core."""
    parts = [SOURCE_VERSION.encode(), compiler.host().encode(), *facts]
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
    folder = cache_folder("units")
    with _lock:
        shelf = _shelves[key, folder] = _shelves.get((key, folder)) or Shelf(key, folder)
        return shelf
