"""The report: one HTML file that needs nothing else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from harness.gate import charts
from harness.gate.details import Details
from harness.gate.record import Build, Entry, Key
from harness.gate.summary import tables
from harness.gate.verdict import Verdict

_MOST_FUNCTIONS = 10


def render(
    headline: str,
    verdict: Verdict | None,
    failed_tests: Sequence[str],
    checks: Sequence[Details],
    images: Mapping[str, Build],
    baseline: Mapping[Key, Entry],
) -> str:
    groups: dict[tuple[str, ...], list[Details]] = {}
    for check in sorted(checks, key=lambda check: (check.title, check.entry.key)):
        groups.setdefault((*check.title, check.entry.image), []).append(check)
    with charts.styled():
        models = [_model(group, images, baseline) for group in groups.values()]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    page: str = template.render(
        headline=headline, tables=tables(verdict) if verdict else [], failed=failed_tests, models=models
    )
    return page


def _model(checks: list[Details], images: Mapping[str, Build], baseline: Mapping[Key, Entry]) -> dict[str, Any]:
    entries = [check.entry for check in checks]
    first, measured = entries[0], [entry.worst.error for entry in entries if entry.worst.error is not None]
    # A check that was meant to fail may use any reference, so it is left out of the pictures.
    shown = [check for check in checks if not (check.failure and check.failure.caught)]
    errors = sum((Counter(check.errors) for check in shown), Counter[int]())
    points = [point for check in shown for point in check.points]
    now = [pair for entry in entries for pair in entry.histogram]
    before = [pair for entry in entries if entry.key in baseline for pair in baseline[entry.key].histogram]
    budget = min((check.budget_cycles for check in checks if check.budget_cycles is not None), default=None)

    pictures = []
    if points:
        pictures.append(("Firmware against reference", charts.agreement(np.array(points))))
    if errors and any(measured):
        pictures.append(("Error", charts.errors(errors)))
    if now and first.unit:
        pictures.append((first.unit.capitalize(), charts.cycles(now, before, budget, first.unit)))
    return {
        "title": checks[0].title,
        "entry": first,
        "build": images[first.image],
        "rows": sum(entry.worst.rows for entry in entries),
        "error": max(measured, default=None),
        "cycles": max(entry.worst.cycles for entry in entries),
        "stack": max(entry.worst.stack_bytes for entry in entries),
        "pictures": pictures,
        "profile": _profile(entries),
        "confusion": _confusion(shown),
        "failures": [
            (
                check.entry.test,
                failure,
                [
                    (name, *charts.failing_input(np.reshape(values, shape), failure.stream))
                    for name, shape, values in failure.inputs
                ],
            )
            for check in checks
            if (failure := check.failure)
        ],
    }


def _profile(entries: list[Entry]) -> list[tuple[str, float, float]]:
    """Each function's shares of the cycles: its own, and with what it calls."""
    own: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for entry in entries:
        for name, cycles in entry.function_cycles.items():
            own[name] += cycles[0]
            total[name] += cycles[1]
    return [
        (name, cycles / own.total(), total[name] / own.total()) for name, cycles in own.most_common(_MOST_FUNCTIONS)
    ]


def _confusion(checks: list[Details]) -> tuple[list[str], list[list[int]]] | None:
    counts: Counter[tuple[str, str]] = Counter()
    for right, ours, count in (row for check in checks for row in check.confusion):
        counts[right, ours] += count
    classes = sorted({name for pair in counts for name in pair}, key=lambda name: (len(name), name))
    return (classes, [[counts[right, ours] for ours in classes] for right in classes]) if classes else None
