"""Limits, which say how much worse than its baseline a release may be. They are kept as the text that users write."""

import enum
import re
from collections.abc import Mapping

from harness.errors import HarnessError
from harness.gate.metrics import METRICS, Limit

OUTPUTS = Limit("outputs", "scored")  # the one limit that belongs to no metric


class OutputChanges(enum.StrEnum):
    """The values of the limit `outputs`, which says where output bits may change."""

    SCORED = "scored"  # only where a reference says whether the change is for the better
    ANY = "any"
    IDENTICAL = "identical"  # nowhere


def checked(given: Mapping[str, object]) -> dict[str, str]:
    """Return the limits in their usual spelling. An unknown name or a malformed value is an error."""
    known = {metric.limit.name: metric.limit for metric in METRICS.values()} | {OUTPUTS.name: OUTPUTS}
    limits = {name.strip().lower(): str(value).replace(" ", "") for name, value in given.items()}
    for name, text in limits.items():
        if name not in known:
            raise HarnessError(f"there is no limit called {name!r}; choose from {', '.join(known)}")
        pattern, wanted = _syntax(known[name])
        if not re.fullmatch(pattern, text):
            raise HarnessError(f"the limit {name} takes {wanted}, got {text!r}")
    return limits


def in_force(limit: Limit, given: Mapping[str, str]) -> str:
    """Return the user's value for a limit, or else its default."""
    return given.get(limit.name, limit.default)


def allowance(limit: str, whole: float) -> float:
    """Return the amount that a limit allows. A limit in per cent is a share of `whole`."""
    return float(limit[:-1]) * whole / 100 if limit.endswith("%") else float(limit)


def _syntax(limit: Limit) -> tuple[str, str]:
    """Return the pattern of a limit's values, and the same in words."""
    if limit is OUTPUTS:
        return "|".join(OutputChanges), "'identical', 'scored' or 'any'"
    if limit.is_whole:
        return r"\d*\.?\d+%|\d+", "a share such as '2.5%', or a whole number"
    return r"\d*\.?\d+(e-?\d+)?%?", "a growth such as '5%' or 0.001"
