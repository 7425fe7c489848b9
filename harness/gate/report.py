"""The report: one HTML file that needs nothing else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from harness.gate import charts
from harness.gate.details import Details
from harness.gate.facts import GUESSES, STAND_INS
from harness.gate.judgement import Judgement, counted
from harness.gate.metrics import ARENA, LAYER_CYCLES, STACK, WORST_CYCLES, WORST_ERROR, Metric
from harness.gate.record import Build, Entry, Key, RowSet
from harness.gate.summary import tables
from harness.gate.watch import Measurement
from harness.target.results import Margin

_MOST_FUNCTIONS = 10


def render(
    headline: str,
    judgement: Judgement | None,
    failed_tests: Sequence[str],
    measurements: Sequence[Measurement],
    images: Mapping[str, Build],
    baseline: Mapping[Key, Entry],
) -> str:
    groups: dict[tuple[str, ...], list[Measurement]] = {}  # one for each model of each image and target
    for found in sorted(measurements, key=lambda found: found.entry.key):
        if found.details:
            groups.setdefault((*found.details.title, found.entry.image or ""), []).append(found)
    with charts.styled():
        models = [_model(groups[title], images, baseline) for title in sorted(groups)]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    page: str = template.render(
        headline=headline, tables=tables(judgement) if judgement else [], failed=failed_tests, models=models
    )
    return page


def _model(group: list[Measurement], images: Mapping[str, Build], baseline: Mapping[Key, Entry]) -> dict[str, Any]:
    """What the template shows of one model."""
    checks = [found.details for found in group if found.details]
    entries = [found.entry for found in group]
    first = entries[0]
    unit = first.facts.get("unit")
    worst_error = _worst(entries, WORST_ERROR)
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
    if errors and worst_error:
        pictures.append(("Error", charts.errors(errors)))
    if now and unit:
        pictures.append((unit.capitalize(), charts.cycles(now, before, budget, unit)))
    old_entries = [baseline[entry.key] for entry in entries if entry.key in baseline]
    if layers := _by_layer(entries):
        pictures.append(("Layers", charts.layers(layers, _by_layer(old_entries), str(unit))))
    return {
        "title": checks[0].title,
        "entry": first,
        "unit": unit,
        "assumptions": [
            *first.facts.get(STAND_INS, []),
            *(f"guessed: {line}" for line in first.facts.get(GUESSES, [])),
        ],
        "build": images.get(first.image or ""),
        "inputs": counted(sum(entry.sets[RowSet.TRIED].rows for entry in entries), "input"),
        "error": worst_error,
        "cycles": _worst(entries, WORST_CYCLES) or 0,
        "stack": _worst(entries, STACK) or 0,
        "arena": _worst(entries, ARENA),
        "old_arena": _worst(old_entries, ARENA),
        "pictures": pictures,
        "profile": _profile([found.result for found in group if found.result]),
        "headroom": _headroom(checks),
        "confusion": _confusion(shown),
        "failures": [
            (
                entry.test,
                failure,
                [
                    (name, *charts.failing_input(np.reshape(values, shape), failure.stream))
                    for name, shape, values in failure.inputs
                ],
            )
            for entry, check in zip(entries, checks, strict=True)
            if (failure := check.failure)
        ],
    }


def _worst(entries: list[Entry], metric: Metric) -> float | None:
    parts = [entry.sets[RowSet.TRIED].figures.get(metric.name, {}) for entry in entries if RowSet.TRIED in entry.sets]
    return max((value for each in parts for value in each.values()), default=None)


def _by_layer(entries: list[Entry]) -> dict[str, float]:
    """The most cycles of each layer, in the order of the layers."""
    most: dict[str, float] = {}
    for totals in (totals for entry in entries for totals in entry.sets.values()):
        for layer, cycles in totals.figures.get(LAYER_CYCLES.name, {}).items():
            most[layer] = max(cycles, most.get(layer, 0))
    return most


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


def _headroom(checks: list[Details]) -> list[Margin]:
    """Each line with the least that any check has left it."""
    margins = sorted((margin for check in checks for margin in check.headroom), key=lambda margin: -margin.spare_bits)
    return sorted({margin.place: margin for margin in margins}.values(), key=lambda margin: margin.spare_bits)


def _confusion(checks: list[Details]) -> tuple[list[str], list[list[int]]] | None:
    counts: Counter[tuple[str, str]] = Counter()
    for right, ours, count in (row for check in checks for row in check.confusion):
        counts[right, ours] += count
    classes = sorted({name for pair in counts for name in pair}, key=lambda name: (len(name), name))
    return (classes, [[counts[right, ours] for ours in classes] for right in classes]) if classes else None
