"""A finding: one difference between a run and its baseline, with what it means for the release."""

import enum
from typing import NamedTuple

from harness.gate.record import Key

_LARGEST_IN_FULL = 1e15  # from here on, a number is shown with an exponent


class Severity(enum.Enum):
    """What a finding means for the release, in the order in which findings are listed. Only WORSE fails it."""

    WORSE = "worse"
    BETTER = "better"
    ALLOWED = "allowed"  # worse or changed, but within its limit
    NEW = "new"
    NOTE = "note"


class Finding(NamedTuple):
    """One difference between a run and its baseline. Only a finding on a metric has figures and a limit."""

    key: Key | None  # None for the whole run
    severity: Severity
    what: str
    before: float | None = None
    after: float | None = None
    limit: str = ""
    of_image: bool = False  # the figure is a size of the image, so every entry of that image has the same finding

    @property
    def figures(self) -> tuple[str, str, str]:
        """The baseline's figure, this run's and the change, as text. All are empty if the finding has no figures."""
        if self.before is None or self.after is None:
            return "", "", ""
        return as_figure(self.before), as_figure(self.after), as_change(self.before, self.after)

    def __str__(self) -> str:
        before, after, change = self.figures
        return f"{self.what}: {before} to {after} ({change}; the limit is {self.limit})" if before else self.what


def as_figure(value: float) -> str:
    """Return a metric's value as text: a whole number in full, and any other with at least four digits."""
    if value < _LARGEST_IN_FULL:
        if value == int(value):
            return f"{value:,.0f}"
        if value >= 100:
            return f"{value:,.1f}"
    return f"{value:.4g}"


def as_change(before: float, after: float) -> str:
    """Return the growth from one figure to another, in per cent."""
    return f"{after / before - 1:+.2%}" if before else "from 0"
