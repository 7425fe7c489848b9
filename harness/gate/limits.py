"""How much worse a release may be than its baseline."""

import re
from collections.abc import Mapping

from harness.errors import HarnessError

DEFAULTS = {"error": "0", "decisions": "0", "cycles": "1%", "stack": "1%", "flash": "1%", "ram": "1%", "outputs": "any"}


def checked(given: Mapping[str, object]) -> dict[str, str]:
    limits = {name.strip().lower(): str(value).replace(" ", "") for name, value in given.items()}
    for name, text in limits.items():
        if name not in DEFAULTS:
            raise HarnessError(f"there is no limit called {name!r}; choose from {', '.join(DEFAULTS)}")
        if name == "outputs":
            pattern, wanted = "any|identical", "'identical' or 'any'"
        elif name == "error":
            pattern, wanted = r"\d*\.?\d+(e-?\d+)?%?", "a growth such as '5%' or 0.001"
        else:  # 0.05 could be meant as a share
            pattern, wanted = r"\d*\.?\d+%|\d+", "a share such as '2.5%', or a whole number"
        if not re.fullmatch(pattern, text):
            raise HarnessError(f"the limit {name} takes {wanted}, got {text!r}")
    return limits


def allowance(limit: str, before: float) -> float:
    return float(limit[:-1]) * before / 100 if limit.endswith("%") else float(limit)
