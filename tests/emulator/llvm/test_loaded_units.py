"""The life of a compiled unit in memory."""

import ctypes
import gc
import weakref

import pytest

from harness.emulator.llvm import compiler
from harness.native.object_files import LoadedFunction

pytestmark = pytest.mark.quick


def test_unit_that_is_freed_in_a_cycle_of_garbage_does_not_crash_the_process():
    """A fault's traceback leaves an emulator in such a cycle, whose objects are finalised in any order."""
    object_file = compiler.compile_unit("define i64 @unit() { ret i64 7 }")
    freed = []
    for number in range(30):
        loaded = LoadedFunction(object_file, "unit")
        loaded.cycle = loaded
        freed.append(weakref.ref(loaded))
        if number % 3 == 0:  # this reorders the collector's list
            gc.collect(0)
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(loaded.address)() == 7
        del loaded
        gc.collect(1)
    gc.collect()
    assert not any(reference() for reference in freed)
