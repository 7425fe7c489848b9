"""Tell the tests that the command line left out from those that are missing for any other reason.

Only the first kind makes a run partial, since a filter in a configuration file could hide a check for good. An option
is *typed* if it stands on the command line itself, and not in `addopts` or in PYTEST_ADDOPTS.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from harness.gate.record import Key
from harness.plugin import internals
from harness.plugin.names import name_in_baseline, root, target_name
from harness.plugin.state import RUN


class _Option(NamedTuple):
    """One of pytest's options that take a value."""

    name: str  # for `Config.getoption`
    spelling: str  # a pattern for the word on the command line; a short option may end a cluster such as -xk


_LAST_FAILED = {"--lf", "--last-failed"}
_STEPWISE = {"--sw", "--stepwise", "--sw-skip", "--stepwise-skip"}
_IGNORES = (_Option("ignore", "--ignore"), _Option("ignore_glob", "--ignore-glob"))
# The options that deselect tests, each with a function that says whether a value of it lets a test run.
_FILTERS: dict[_Option, Callable[[pytest.Item, str], bool]] = {
    _Option("keyword", r"-\w*k"): internals.matches_keywords,
    _Option("markexpr", r"-\w*m"): internals.matches_marks,
    _Option("deselect", "--deselect"): lambda item, prefix: not item.nodeid.startswith(prefix),
}


class SelectionWatcher:
    """A plugin that watches collection. Under pytest-xdist each worker has one, since only workers collect."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._typed = [str(argument) for argument in config.invocation_params.args]
        self._selected: set[str] = set()
        self._deselected: dict[str, list[pytest.Item]] = {}
        self._contents: dict[Path, set[str]] = {}  # the functions and classes of each module that was collected
        self._reruns_failed = False  # --lf was typed, and has a test to run again
        self._resumes = False  # --sw was typed, and has a test to resume at

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Module) and report.result:  # --lf empties the modules that it skips
            self._contents[collector.path] = {_outermost(node.name) for node in report.result}
        return report

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            self._deselected.setdefault(name_in_baseline(item), []).append(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = set(map(name_in_baseline, session.items))
        cache = getattr(self._config, "cache", None)
        running = {item.nodeid for item in session.items}
        if cache and _LAST_FAILED.intersection(self._typed):
            failed = internals.last_failed(cache)
            self._reruns_failed = any(test in failed for test in running)
        if cache and _STEPWISE.intersection(self._typed):
            self._resumes = internals.stepwise_start(cache) in running

    def left_out(self, keys: Iterable[Key]) -> list[Key]:
        """Return the keys whose test something typed keeps from running."""
        return [key for key in keys if self._is_left_out(key)]

    def filtered(self, keys: Iterable[Key]) -> list[Key]:
        """Return the keys whose test some filter, typed or not, may have kept from running."""
        has_filter = any(self._values(option) for option in _FILTERS)
        return [key for key in keys if has_filter or key.test in self._deselected]

    def _is_left_out(self, key: Key) -> bool:
        file, _, name = key.test.partition("::")
        path = Path(os.path.abspath(root(self._config) / file))
        if not path.exists() or (path in self._contents and _outermost(name) not in self._contents[path]):
            return False  # the test was deleted
        platforms = self._config.stash[RUN].platforms
        if self._config.getoption("mcu_target") and key.target not in map(target_name, platforms):
            return True
        if key.test in self._selected:
            return False
        if key.test in self._deselected:
            return self._typed_option_deselects(self._deselected[key.test])
        if self._ignores(path, typed=True) or self._paths_leave_out(path, name):
            return True
        return self._reruns_failed and not self._ignores(path, typed=False)  # --lf does not collect what passed

    def _typed_option_deselects(self, items: list[pytest.Item]) -> bool:
        """Say whether a typed filter rejects a deselected test, or if no filter does, whether --lf or --sw did."""
        rejecting = [
            (option, value)
            for option, lets_run in _FILTERS.items()
            for value in self._values(option)
            if not all(lets_run(item, value) for item in items)
        ]
        if rejecting:
            return any(self._is_typed(option, value) for option, value in rejecting)
        return self._reruns_failed or self._resumes

    def _ignores(self, path: Path, typed: bool) -> bool:
        """Say whether a file is ignored by an option that was typed, or else by one that was not."""
        here = self._config.invocation_params.dir
        patterns = [
            os.path.abspath(here / value)
            for option in _IGNORES
            for value in self._values(option)
            if self._is_typed(option, value) == typed
        ]
        return any(fnmatch.fnmatch(str(place), pattern) for pattern in patterns for place in (path, *path.parents))

    def _paths_leave_out(self, path: Path, name: str) -> bool:
        """Say whether paths were typed, and neither they nor those of the ini file take this test in."""
        config = self._config
        if config.args_source is not pytest.Config.ArgsSource.ARGS or not set(config.args) & set(self._typed):
            return False
        for argument in config.args:
            file, _, wanted = argument.partition("::")
            is_within = Path(os.path.abspath(config.invocation_params.dir / file)) in (path, *path.parents)
            if is_within and (not wanted or name == wanted or name.startswith((f"{wanted}::", f"{wanted}["))):
                return False
        return True

    def _values(self, option: _Option) -> list[str]:
        """Return the values that an option has, wherever they come from."""
        value = self._config.getoption(option.name) or []
        values = [value] if isinstance(value, str) else value
        return [text for text in values if text.strip()]

    def _is_typed(self, option: _Option, value: str) -> bool:
        """Say whether the command line gives this value to the option, in one word or in two."""
        one_word = re.compile(f"{option.spelling}=?{re.escape(value)}")
        return any(
            one_word.fullmatch(word) or (word == value and re.fullmatch(option.spelling, word_before))
            for word_before, word in zip(["", *self._typed], self._typed, strict=False)
        )


def _outermost(name: str) -> str:
    """Return the name of the function or class that a test's name starts with."""
    return re.split(r"::|\[", name)[0]
