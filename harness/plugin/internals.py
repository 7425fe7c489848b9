"""Every use of a private name of pytest or Hypothesis. A new release of either can break only this module.

Each function says why no public name will do. tests/plugin/test_internals.py tries each on the installed releases.
"""

from collections.abc import Container
from typing import Any

import pytest
from _pytest.mark import KeywordMatcher, MarkMatcher
from _pytest.mark.expression import Expression


def matches_keywords(item: pytest.Item, expression: str) -> bool:
    """Say whether `-k expression` selects a test. pytest tells that a test was deselected, but not by which filter."""
    return Expression.compile(expression).evaluate(KeywordMatcher.from_item(item))


def matches_marks(item: pytest.Item, expression: str) -> bool:
    """Say whether `-m expression` selects a test. This is needed for the same reason."""
    matcher: Any = MarkMatcher  # its constructor differs from one release of pytest to another
    marks = matcher.from_item(item) if hasattr(matcher, "from_item") else matcher.from_markers(item.iter_markers())
    return Expression.compile(expression).evaluate(marks)


def last_failed(cache: pytest.Cache) -> Container[str]:
    """Return the ids of the tests that --lf runs again. Only its own entry in the cache shows whether it has any."""
    failed: dict[str, bool] = cache.get("cache/lastfailed", {})
    return failed


def stepwise_start(cache: pytest.Cache) -> str | None:
    """Return the id of the test at which --sw resumes, likewise from its own entry in the cache."""
    saved = cache.get("cache/stepwise", None)
    test: str | None = saved.get("last_failed") if isinstance(saved, dict) else saved
    return test


def fixtures_of(item: pytest.Function) -> dict[str, object]:
    """Return the definition of each fixture that a test uses. Public names alone do not tell overrides apart."""
    return {name: definitions[-1] for name, definitions in item._fixtureinfo.name2fixturedefs.items()}


def settings_of(test: Any) -> Any:
    """Return the settings of a @given function. Hypothesis has no way to read them, or to apply @settings twice."""
    return test._hypothesis_internal_use_settings


def replace_settings(test: Any, settings: Any, patch: pytest.MonkeyPatch) -> None:
    """Give a @given function other settings, until the patch is undone."""
    patch.setattr(test, "_hypothesis_internal_use_settings", settings)


def fix_examples(patch: pytest.MonkeyPatch) -> None:
    """Make every @given function, even one that a test defines, draw the same examples in every run.

    Hypothesis's own `derandomize` will not do. Its seed changes with the test's source, and it draws constants from
    whichever of the project's modules happen to have been imported.
    """
    from hypothesis import core
    from hypothesis.internal.conjecture import providers

    random_for = core.get_random_for_wrapped_test

    def seeded(inner: Any, test: Any) -> Any:
        if test._hypothesis_internal_use_seed is None:
            patch.setattr(test, "_hypothesis_internal_use_seed", 0)
        return random_for(inner, test)

    patch.setattr(core, "get_random_for_wrapped_test", seeded)
    patch.setattr(core, "global_force_seed", 0)  # which turns off the database of earlier failures
    no_constants = type(providers._local_constants)
    patch.setattr(providers, "_get_local_constants", no_constants)
    patch.setattr(providers, "CONSTANTS_CACHE", {})
