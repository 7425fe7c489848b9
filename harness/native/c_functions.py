"""C functions that compiled code defines or calls."""

import ctypes
import hashlib
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite.binding

from harness.native import object_files
from harness.native.language import External

_PACKAGE = Path(__file__).parents[1]
_SOURCES = {
    path.relative_to(_PACKAGE).as_posix(): path.read_bytes()
    for name in ("native", "isa", "timing", "emulator")
    for path in (_PACKAGE / name).rglob("*.py")
}
# Compiled code lies in the files that have its decorators, and takes constants and plain functions from these.
_COMPILED = re.compile(rb"@(compiled|[Hh]ook)")
_ALSO_COMPILED = ("native/", "isa/", "timing/", "emulator/registers.py")
# The names of Numba's own C functions. Code calls them if LLVM could not rule out that it raises an exception.
_NUMBA_RUNTIME = re.compile(rb"numba_|NRT_")
_NUMBA_VERSION = importlib.metadata.version("numba")  # another may compile otherwise, or lack one of those functions


def _digest(names: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(_SOURCES[name] for name in sorted(names))).hexdigest()[:12]


SOURCE_VERSION = _digest(_SOURCES)  # of all that the translator's output can depend on
_HOOK_VERSION = _digest(n for n, text in _SOURCES.items() if n.startswith(_ALSO_COMPILED) or _COMPILED.search(text))


class Hook:
    """A compiled C function whose arguments and result are 64-bit integers, unless `signature` says otherwise.

    Unicorn and translated code call it at `address`, Python calls `call`, and compiled code calls `external`.
    """

    def __init__(self, function: Any, signature: str | None = None) -> None:
        signature = signature or f"int64({', '.join(['int64'] * len(inspect.signature(function).parameters))})"
        self.name = f"{function.__module__}.{function.__name__}".replace(".", "_")
        self._loaded = object_files.LoadedFunction(_object_file(function, signature, self.name), self.name)
        self.address = self._loaded.address
        result, *arguments = map(_c_type, re.findall(r"\w+", signature))
        self.call: Any = ctypes.CFUNCTYPE(result, *arguments)(self.address)
        self.external = external(self.name, self.address, signature)


def _c_type(name: str) -> Any:
    return None if name == "void" else getattr(ctypes, f"c_{name}")


def _object_file(function: Any, signature: str, name: str) -> bytes:
    """Return the function's code, from the cache if it is there. Numba is imported only where it is needed."""
    version = f"{_HOOK_VERSION} {_NUMBA_VERSION}"
    object_file = object_files.read_cached(name, version)
    if object_file is None:
        from harness.native import building

        object_file = building.build(function, signature, name)
        object_files.write_cached(name, version, object_file)
    elif _NUMBA_RUNTIME.search(object_file):
        from harness.native import building

        building.load_runtime()
    return object_file


def hook(signature: str) -> Callable[[Any], Hook]:
    """Return a decorator that makes a `Hook` with a signature in Numba's notation, such as "void(int64, uint32)"."""
    return lambda function: Hook(function, signature)


def external(name: str, address: int | None, signature: str) -> External:
    """Let compiled code call the C function at a host address."""
    llvmlite.binding.add_symbol(name, address)
    return External(name, signature)
