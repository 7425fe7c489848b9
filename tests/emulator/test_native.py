"""Compiled code is kept on disk, and runs from there without Numba."""

import subprocess
import sys

import pytest

from harness.native import Hook, c_functions, object_files

pytestmark = pytest.mark.quick


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The place of every cached object file. The place before it cannot be written."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(object_files, "_paths", lambda name: [tmp_path / "file" / name, tmp_path / "kept"])
    return tmp_path / "kept"


def test_a_second_start_does_not_import_numba():
    import harness.emulator.emulator  # noqa: F401  # the first start

    program = "import sys, harness.emulator.emulator; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_only_a_whole_file_of_the_same_version_is_read(kept):
    object_files.write_cached("f", "1", b"code")
    assert object_files.read_cached("f", "1") == b"code"
    assert object_files.read_cached("f", "2") is None
    kept.write_bytes(kept.read_bytes()[:-1])
    assert object_files.read_cached("f", "1") is None


def test_another_numba_compiles_again(kept, monkeypatch):
    def twice(number):
        return 2 * number

    Hook(twice)
    before = kept.read_bytes()
    monkeypatch.setattr(c_functions, "_NUMBA_VERSION", "another")
    hook = Hook(twice)
    assert hook.call(3) == 6
    assert kept.read_bytes() != before


def test_cached_code_that_can_raise_gets_numbas_runtime(kept, monkeypatch):
    from harness.native import building

    def laps(step):
        return len(range(0, 12, step))  # raises for a step of 0

    loaded = []
    monkeypatch.setattr(building, "load_runtime", lambda load=building.load_runtime: loaded.append(load()))
    compiled, cached = Hook(laps), Hook(laps)
    assert (compiled.call(3), cached.call(3), len(loaded)) == (4, 4, 1)
