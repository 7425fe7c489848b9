"""The report: one HTML file that needs nothing else.

This module works out what the page shows, and report.html lays it out. The verdict comes first, then each failure with
its cause, then the comparison with the baseline, and then a section for each model of each image and target.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from harness.files import write_whole
from harness.gate import charts, summary
from harness.gate.details import Details, FailureDetails, Title
from harness.gate.facts import GUESSES, STAND_INS, unit_of
from harness.gate.findings import as_change, as_figure
from harness.gate.judgement import Headline, Judgement
from harness.gate.metrics import LAYER_CYCLES, METRICS, WORST_ERROR, Aggregate, Depends, Metric
from harness.gate.record import Build, Entry, Key, RowSet
from harness.gate.recorder import Parcel
from harness.gate.watch import CheckEntries
from harness.networks.table import LayerFigures, LayerTable
from harness.target.results import Margin

_MOST_FUNCTIONS = 10
_MOST_LINES = 10  # of headroom
_MOST_POINTS = 5000  # in one chart, however many checks a model has
_CAUSE_LABEL = "why"


class _Chart(NamedTuple):
    """A picture, with its caption and the text that stands in for it."""

    caption: str
    alt: str
    url: str


class _Tile(NamedTuple):
    """One of the main figures of a model."""

    name: str
    value: str
    remark: str = ""


class _LayerRow(NamedTuple):
    """One layer of a network."""

    name: str
    cycles: float  # the most that it took
    share: float  # of the sum of those
    old_cycles: float | None
    figures: LayerFigures | None  # how far its outputs are from the references, if that was measured


class _ProfileRow(NamedTuple):
    """One function's shares of the cycles."""

    function: str
    own: float
    with_callees: float


class _Confusion(NamedTuple):
    """A confusion matrix, with a row for each of the reference's classes."""

    classes: list[str]
    counts: list[list[int]]


@dataclass
class _FailureCard:
    """A failed check, as the page shows it."""

    key: Key
    headline: str
    cause: list[str]  # the lines of its `why`
    entries: list[tuple[str, list[str]]]  # the others, each a label with its lines
    inputs: list[_Chart]
    is_expected: bool


@dataclass
class _Section:
    """All that the page shows of one model, or of one function that was called."""

    title: Title
    first: Entry  # which stands for all the model's entries in what they have in common
    build: Build | None
    unit: str | None
    assumptions: list[str]
    tiles: list[_Tile]
    charts: list[_Chart]
    layers: list[_LayerRow]
    headroom: list[Margin]
    profile: list[_ProfileRow]
    confusion: _Confusion | None
    failures: list[_FailureCard]


def write_report(
    path: Path,
    headline: Headline,
    measured: Parcel,
    failed_tests: Sequence[str] = (),
    *,
    judgement: Judgement | None = None,
    baseline: Mapping[Key, Entry] | None = None,
    layer_table: LayerTable | None = None,
) -> None:
    """Write the report of a run. `layer_table` adds the errors of each layer, to a run that has only one model."""
    groups: dict[tuple[Title, str], list[CheckEntries]] = {}
    for check in sorted(measured.checks, key=lambda check: check.as_run.key):
        if check.details:
            groups.setdefault((check.details.title, check.as_run.image or ""), []).append(check)
    with charts.styled():
        sections = [_section(groups[name], measured.builds, baseline or {}, layer_table) for name in sorted(groups)]
    failures = [card for section in sections for card in section.failures if not card.is_expected]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": as_figure, "change": as_change}
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        headline=headline,
        failed_tests=failed_tests,
        failures=failures,
        findings=summary.by_check(summary.finding_rows(judgement)) if judgement else {},
        functions=summary.function_rows(judgement) if judgement else [],
        sections=sections,
    )
    write_whole(path, page)


def _section(
    checks: list[CheckEntries],
    images: Mapping[str, Build],
    baseline: Mapping[Key, Entry],
    layer_table: LayerTable | None,
) -> _Section:
    entries = [check.as_run for check in checks]
    old_entries = [baseline[entry.key] for entry in entries if entry.key in baseline]
    details = [check.details for check in checks if check.details]
    # A check that was meant to fail may use any reference, so its errors are left out.
    in_earnest = [check for check in checks if not _was_meant_to_fail(check)]
    earnest_details = [check.details for check in in_earnest if check.details]
    worst_error = _greatest([check.as_run for check in in_earnest], WORST_ERROR)
    first = entries[0]
    unit = unit_of(first)
    guesses = [f"guessed: {line}" for line in first.facts.get(GUESSES, [])]
    return _Section(
        title=details[0].title,
        first=first,
        build=images.get(first.image or ""),
        unit=unit,
        assumptions=[*first.facts.get(STAND_INS, []), *guesses],
        tiles=_tiles(entries, old_entries, worst_error),
        charts=_error_charts(earnest_details, worst_error) + _cycle_charts(entries, old_entries, details, unit),
        layers=_layers(entries, old_entries, layer_table),
        headroom=_headroom(details),
        profile=_profile([check.to_judge for check in checks if check.to_judge]),
        confusion=_confusion(earnest_details),
        failures=[
            _failure_card(entry.key, each.failure) for entry, each in zip(entries, details, strict=True) if each.failure
        ],
    )


def _was_meant_to_fail(check: CheckEntries) -> bool:
    return bool(check.details and check.details.failure and check.details.failure.caught)


def _greatest(entries: list[Entry], metric: Metric) -> float | None:
    """Return a metric's greatest figure over the rows that the entries tried, or None if none of them has it."""
    figures = (entry.sets[RowSet.TRIED].figures.get(metric.name, {}) for entry in entries)
    return max((value for parts in figures for value in parts.values()), default=None)


def _tiles(entries: list[Entry], old_entries: list[Entry], worst_error: float | None) -> list[_Tile]:
    """Return the number of inputs, and each worst figure and size that is not zero."""
    tiles = [_Tile("inputs", f"{sum(entry.sets[RowSet.TRIED].rows for entry in entries):,}")]
    if worst_error is not None:
        tiles.append(_Tile(WORST_ERROR.name, as_figure(worst_error)))
    for metric in METRICS.values():
        if metric in (WORST_ERROR, LAYER_CYCLES) or metric.aggregate not in (Aggregate.WORST, Aggregate.SIZE):
            continue
        value = _greatest(entries, metric)
        # Only sizes are set beside the baseline's, as a worst figure may differ by the luck of a search.
        before = _greatest(old_entries, metric) if metric.aggregate is Aggregate.SIZE else None
        if value:
            text = f"{as_figure(value)} bytes" if metric.depends is Depends.MEMORY else as_figure(value)
            remark = f"was {as_figure(before)}" if before is not None and before != value else ""
            tiles.append(_Tile(metric.name_in(unit_of(entries[0])), text, remark))
    return tiles


def _error_charts(checks: list[Details], worst_error: float | None) -> list[_Chart]:
    found = []
    if points := [point for check in checks for point in check.points]:
        found.append(_chart("Firmware against reference", charts.agreement(_thinned(points))))
    rows_by_bin: Counter[int] = Counter()
    for check in checks:
        rows_by_bin.update(check.errors)
    if rows_by_bin and worst_error:
        found.append(_chart("Error", charts.errors(rows_by_bin)))
    return found


def _thinned(points: list[list[float]]) -> np.ndarray:
    """Return few enough points to draw quickly: those furthest from agreeing, and evenly spaced ones of the rest."""
    array = np.array(points)
    if len(array) <= _MOST_POINTS:
        return array
    half = _MOST_POINTS // 2
    furthest = np.argsort(-abs(array[:, 0] - array[:, 1]))[:half]
    return np.vstack([array[furthest], array[np.linspace(0, len(array) - 1, half, dtype=int)]])


def _cycle_charts(
    entries: list[Entry], old_entries: list[Entry], checks: list[Details], unit: str | None
) -> list[_Chart]:
    now = [pair for entry in entries for pair in entry.histogram]
    if not (now and unit):
        return []
    before = [pair for entry in old_entries for pair in entry.histogram]
    budget = min((check.budget_cycles for check in checks if check.budget_cycles is not None), default=None)
    return [_chart(unit.capitalize(), charts.cycles(now, before, budget, unit))]


def _chart(caption: str, url: str) -> _Chart:
    return _Chart(caption, caption, url)


def _layers(entries: list[Entry], old_entries: list[Entry], table: LayerTable | None) -> list[_LayerRow]:
    now = _cycles_by_layer(entries)
    before = _cycles_by_layer(old_entries)
    total = sum(now.values()) or 1
    return [
        _LayerRow(name, cycles, cycles / total, before.get(name), table.layers[number] if table else None)
        for number, (name, cycles) in enumerate(now.items())
    ]


def _cycles_by_layer(entries: list[Entry]) -> dict[str, float]:
    """Return the most cycles of each layer, in the order of the layers."""
    most: dict[str, float] = {}
    for entry in entries:
        for totals in entry.sets.values():
            for layer, cycles in totals.figures.get(LAYER_CYCLES.name, {}).items():
                most[layer] = max(cycles, most.get(layer, 0))
    return most


def _headroom(checks: list[Details]) -> list[Margin]:
    """Return the tightest lines, each with the least that any check has left it."""
    tightest: dict[str, Margin] = {}
    for margin in sorted((each for check in checks for each in check.headroom), key=lambda each: each.spare_bits):
        tightest.setdefault(margin.place, margin)
    return list(tightest.values())[:_MOST_LINES]


def _profile(entries: list[Entry]) -> list[_ProfileRow]:
    """Return the functions that spend most cycles themselves, over the entries' cases."""
    own: Counter[str] = Counter()
    with_callees: Counter[str] = Counter()
    for entry in entries:
        for name, (own_cycles, all_cycles) in entry.function_cycles.items():
            own[name] += own_cycles
            with_callees[name] += all_cycles
    total = own.total() or 1
    return [
        _ProfileRow(name, cycles / total, with_callees[name] / total)
        for name, cycles in own.most_common(_MOST_FUNCTIONS)
    ]


def _confusion(checks: list[Details]) -> _Confusion | None:
    counts: Counter[tuple[str, str]] = Counter()
    for check in checks:
        for right, decided, count in check.confusion:
            counts[right, decided] += count
    if not counts:
        return None
    classes = sorted({name for pair in counts for name in pair}, key=lambda name: (len(name), name))  # 9 before 10
    return _Confusion(classes, [[counts[right, decided] for decided in classes] for right in classes])


def _failure_card(key: Key, failure: FailureDetails) -> _FailureCard:
    entries: list[tuple[str, list[str]]] = []
    for label, text in failure.entries:
        if label or not entries:
            entries.append((label, []))
        entries[-1][1].append(text)
    inputs = []
    for each in failure.inputs:
        kind, url = charts.failing_input(np.reshape(each.values, each.shape), failure.stream)
        inputs.append(_Chart(f"Failing input: {each.name}", f"{each.name} as {kind}", url))
    return _FailureCard(
        key=key,
        headline=failure.headline,
        cause=[line for label, lines in entries if label == _CAUSE_LABEL for line in lines],
        entries=[(label, lines) for label, lines in entries if label != _CAUSE_LABEL],
        inputs=inputs,
        is_expected=failure.caught,
    )
