"""Compiled code: Python functions that Numba turns into host code, and the records that they share with Python.

`language` has the words in which such code is written. `c_functions` makes it callable. Compiling takes seconds and
even importing Numba is slow, so `object_files` keeps the result on disk, and `building` is imported only without it.
"""

from harness.native.c_functions import SOURCE_VERSION, Hook, external, hook
from harness.native.language import NativeRecord, address_of, at, call, compare, compiled, copy, offset_of

__all__ = [
    "SOURCE_VERSION",
    "Hook",
    "NativeRecord",
    "address_of",
    "at",
    "call",
    "compare",
    "compiled",
    "copy",
    "external",
    "hook",
    "offset_of",
]
