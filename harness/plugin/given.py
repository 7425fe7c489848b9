"""Fit users' own Hypothesis tests to targets."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from harness.checks.context import context
from harness.plugin import internals

if TYPE_CHECKING:
    from harness.target.target import Target

_PROFILE = "mcu-harness"


def is_imported() -> bool:
    """Say whether Hypothesis has been imported. If not, no test uses it, and importing it would only take time."""
    return "hypothesis" in sys.modules


def adapt(test: Any, targets: list["Target"], patch: pytest.MonkeyPatch) -> None:
    """Start every example of a @given test from the state in which its fixtures left the targets.

    That answers Hypothesis's health check on function-scoped fixtures, so it is waived, and so is the deadline.
    """
    import hypothesis

    inner = test.hypothesis.inner_test

    @functools.cache  # taken once, at the first example, when every fixture has run
    def starts() -> list[tuple["Target", object]]:
        return [(target, target.mark()) for target in targets if not target.closed]

    @functools.wraps(inner)
    def from_start(*args: Any, **kwargs: Any) -> Any:
        for target, start in starts():
            if not target.closed:
                target.reset(start)
        if context.saved:
            context.saved.start_again()
        return inner(*args, **kwargs)

    patch.setattr(test.hypothesis, "inner_test", from_start)
    settings = internals.settings_of(test)
    waived = [*settings.suppress_health_check, hypothesis.HealthCheck.function_scoped_fixture]
    internals.replace_settings(test, hypothesis.settings(settings, deadline=None, suppress_health_check=waived), patch)


@contextlib.contextmanager
def without_deadline() -> Iterator[None]:
    """Lift the deadline of a @given or a state machine inside a test. An example that translates code takes seconds."""
    if not is_imported():
        yield
        return
    from hypothesis import settings

    outer = settings.get_current_profile_name()
    settings.register_profile(_PROFILE, settings.get_profile(outer), deadline=None)
    settings.load_profile(_PROFILE)
    try:
        yield
    finally:
        settings.load_profile(outer)
