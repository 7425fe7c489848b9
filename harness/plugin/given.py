"""Fit Hypothesis's @given to targets and to the gate. Hypothesis has no public way to do either."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

import pytest

from harness.checks.context import context

if TYPE_CHECKING:
    from harness.target.target import Target


def adapt_given(test: Any, targets: list["Target"], patch: pytest.MonkeyPatch) -> None:
    """Start every example from the state that the test's fixtures left, and waive the checks that this answers."""
    import hypothesis

    inner = test.hypothesis.inner_test
    # Taken once, at the first example, when every fixture has run.
    starts = functools.cache(lambda: [(target, target.mark()) for target in targets if not target.closed])

    @functools.wraps(inner)
    def from_start(*args: Any, **kwargs: Any) -> Any:
        for target, start in starts():
            if not target.closed:
                target.reset(start)
        if context.saved:
            context.saved.start_again()
        return inner(*args, **kwargs)

    patch.setattr(test.hypothesis, "inner_test", from_start)
    settings = test._hypothesis_internal_use_settings
    waived = [*settings.suppress_health_check, hypothesis.HealthCheck.function_scoped_fixture]
    adapted = hypothesis.settings(settings, deadline=None, suppress_health_check=waived)
    patch.setattr(test, "_hypothesis_internal_use_settings", adapted)


def without_deadline() -> contextlib.AbstractContextManager[object]:
    """For a @given or a state machine inside a test. An example during which code is translated can take seconds."""
    if "hypothesis" not in sys.modules:
        return contextlib.nullcontext()
    from hypothesis._settings import local_settings, settings

    return local_settings(settings(deadline=None))


def repeat_examples(patch: pytest.MonkeyPatch) -> None:
    """Make a test draw the same examples in every run, so that the gate compares like with like."""
    if "hypothesis" not in sys.modules:
        return
    from hypothesis import core
    from hypothesis.internal.conjecture import providers

    random_for = core.get_random_for_wrapped_test

    def seeded(inner: Any, test: Any) -> Any:
        if test._hypothesis_internal_use_seed is None:
            patch.setattr(test, "_hypothesis_internal_use_seed", 0)
        return random_for(inner, test)

    patch.setattr(core, "get_random_for_wrapped_test", seeded)
    patch.setattr(core, "global_force_seed", 0)  # which turns off the database of earlier failures
    if hasattr(providers, "_get_local_constants"):
        # Hypothesis also draws the constants of whatever modules the project has imported so far.
        patch.setattr(providers, "_get_local_constants", type(providers._local_constants))
        patch.setattr(providers, "CONSTANTS_CACHE", {})
