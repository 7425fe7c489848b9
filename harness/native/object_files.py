"""Object files for the host's processor: how they are made to fit it, kept on disk, and loaded."""

import contextlib
import hashlib
import os
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from harness.files import cache_folder

_DIGEST_BYTES = 32

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@cache
def host() -> str:
    """Return a text with all that decides whether an object file can run here."""
    return " ".join([llvm.get_process_triple(), *map(str, llvm.llvm_version_info), *_processor()])


@cache
def _processor() -> tuple[str, str]:
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell the features on every system
        return llvm.get_host_cpu_name(), ""


def target_machine() -> Any:
    """Return a new code generator for the host."""
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


class LoadedFunction:
    """One function of an object file, which stays in memory at `address` for as long as this object lives."""

    def __init__(self, object_file: bytes, name: str) -> None:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), target_machine())
        # The finalizer owns the engine. Inside a cycle of garbage, its context could be freed first, which crashes.
        weakref.finalize(self, engine.close).atexit = False
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        self.address = int(engine.get_function_address(name))


def read_cached(name: str, version: str) -> bytes | None:
    """Return what `write_cached` has kept, unless it is damaged, or is from another version, host or user."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            object_file = data[_DIGEST_BYTES:]
            if data[:_DIGEST_BYTES] == _digest(version, object_file) and _is_trusted(path):
                return object_file
    return None


def write_cached(name: str, version: str, object_file: bytes) -> None:
    """Keep an object file in the first place that can be written. If there is none, the next run compiles again."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            draft.write_bytes(_digest(version, object_file) + object_file)
            draft.replace(path)
            return


def _paths(name: str) -> Iterator[Path]:
    """The package's own folder comes first, as it serves every home folder."""
    file = f"{name}.{hashlib.sha256(host().encode()).hexdigest()[:12]}.o"
    yield Path(__file__).with_name("__pycache__") / file
    yield cache_folder("hooks") / file


def _digest(version: str, object_file: bytes) -> bytes:
    return hashlib.sha256(f"{version} {host()}".encode() + object_file).digest()


def _is_trusted(path: Path) -> bool:
    """Whether a file belongs to this user, or to the one who has installed the package."""
    return not hasattr(os, "getuid") or path.stat().st_uid in (os.getuid(), os.stat(__file__).st_uid)
