"""Run pytest on a small project inside this process, which is many times quicker than starting another.

pytester can do that too, but it unloads every module that the run imported, and compiled ones cannot be loaded twice.
"""

import importlib
import sys
import textwrap
from pathlib import Path

import pytest

# Looking for installed plugins takes longer than most of these runs do.
_PLUGINS = ["-p", "harness.plugin", "-p", "_hypothesis_pytestplugin", "-p", "no:unraisableexception"]


class PytestProject:
    """A folder of tests, which is the working directory for the rest of the test that makes it."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder = folder
        self._capsys = capsys
        monkeypatch.chdir(folder)

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text))
        return path

    def run(self, *arguments):
        """Run pytest, and return its `RunResult`. For workers, pass `-p xdist.plugin` too."""
        self._capsys.readouterr()
        importlib.invalidate_caches()
        loaded = set(sys.modules)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            patch.delenv("PYTEST_ADDOPTS", raising=False)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "dont_write_bytecode", True)  # a file may change twice within its time stamp's second
            try:
                status = pytest.main([*map(str, arguments), *_PLUGINS])
            finally:
                for name in sys.modules.keys() - loaded:
                    if Path(getattr(sys.modules[name], "__file__", None) or "/").is_relative_to(self.folder):
                        del sys.modules[name]
        printed = self._capsys.readouterr()
        return pytest.RunResult(status, printed.out.splitlines(), printed.err.splitlines(), 0)


def workers(count):
    """Return the options for so many pytest-xdist workers."""
    return ["-p", "xdist.plugin", f"-n{count}"] if count else []
