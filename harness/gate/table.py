"""The table that closes a pytest run: one line per image, function and target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from harness.target.capability import Capability
from harness.target.profile import Coverage, add_coverage, write_lcov
from harness.target.results import Tally
from harness.target.target import Target

_TEXT_HEADINGS = ("model", "image", "target")
_NUMBER_HEADINGS = ("inputs", "worst error", "cycles min", "median", "max", "stack", "flash", "RAM")


@dataclass(frozen=True, order=True)
class _Subject:
    """What one line of the table is about. Lines are sorted by these fields."""

    image: str
    function: str
    target: str
    sha256: str
    flash_bytes: int
    ram_bytes: int
    cycle_source: str
    unit: str | None
    is_painted: bool  # the stack is measured by filling it with a pattern first, as on a board


class ClosingTable:
    """Gathers the figures and the coverage of all targets of a run."""

    def __init__(self) -> None:
        self._tallies: dict[_Subject, Tally] = {}
        self._coverages: list[Coverage] = []
        # An emulator counts from when it was opened, so its latest coverage replaces its earlier one.
        self._coverage_indices: WeakKeyDictionary[Target, int] = WeakKeyDictionary()

    def collect(self, target: Target) -> list[tuple[str, float]]:
        """Move a target's figures into the table, and return them as properties for JUnit."""
        image = target.image
        properties: list[tuple[str, float]] = []
        for function, tally in target.tallies.items():
            subject = _Subject(
                image=image.name,
                function=function,
                target=target.name,
                sha256=image.sha256,
                flash_bytes=image.flash_bytes,
                ram_bytes=image.ram_bytes,
                cycle_source=target.cycle_source,
                unit=target.unit,
                is_painted=Capability.STACK_PER_ROW not in target.has,
            )
            self._add(subject, tally)
            properties += [(f"mcu.{function}.{name}", value) for name, value in _properties(subject, tally)]
        target.tallies.clear()
        return properties

    def collect_coverage(self, target: Target) -> None:
        """Note which lines have run on a target since it was opened."""
        if target not in self._coverage_indices:
            self._coverage_indices[target] = len(self._coverages)
            self._coverages.append({})
        self._coverages[self._coverage_indices[target]] = target.coverage()

    def write_coverage(self, path: Path) -> None:
        write_lcov(path, self._all_coverage())

    def dump(self) -> dict[str, Any]:
        """Return the table as plain values, which a pytest-xdist worker can send."""
        lines = [
            (asdict(subject), vars(tally) | {"histogram": dict(tally.histogram)})
            for subject, tally in self._tallies.items()
        ]
        return {"lines": lines, "coverage": self._all_coverage()}

    def load(self, dumped: dict[str, Any]) -> None:
        """Add in what another process's table has dumped."""
        for subject, fields in dumped["lines"]:
            self._add(_Subject(**subject), replace(Tally(**fields), histogram=Counter(fields["histogram"])))
        self._coverages.append(dumped["coverage"])

    def lines(self) -> list[str]:
        """Return the table with the notes below it, or nothing if no firmware has run."""
        if not self._tallies:
            return []
        lines = sorted(self._tallies.items())
        rows = [_TEXT_HEADINGS + _NUMBER_HEADINGS, *(self._cells(*line) for line in lines)]
        remarks = [remark for line in lines for remark in _remarks(*line)]
        notes = sorted({note for line in lines for note in _shared_notes(*line)})
        return [
            *aligned(rows, len(_TEXT_HEADINGS)),
            *remarks,
            *notes,
            "Sizes are bytes; flash and RAM are the image's.",
        ]

    def _cells(self, subject: _Subject, tally: Tally) -> list[str]:
        # Builds for different cores share a name, and their target tells them apart. Others need their hash.
        namesakes = {
            each.sha256 for each in self._tallies if (each.image, each.target) == (subject.image, subject.target)
        }
        image = f"{subject.image} {subject.sha256[:6]}" if len(namesakes) > 1 else subject.image
        error = "-" if tally.worst_error is None else f"{tally.worst_error:.3g}"
        mark = "i" if subject.unit == "instructions" else ""
        counts = [f"{count:,}{mark}" if subject.unit else "-" for count in tally.spread()]
        sizes = [f"{size:,}" for size in (tally.stack_bytes, subject.flash_bytes, subject.ram_bytes)]
        return [subject.function, image, subject.target, f"{tally.inputs_tried:,}", error, *counts, *sizes]

    def _add(self, subject: _Subject, tally: Tally) -> None:
        if tally.inputs_tried:
            self._tallies.setdefault(subject, Tally()).merge(tally)

    def _all_coverage(self) -> Coverage:
        total: Coverage = {}
        for coverage in self._coverages:
            add_coverage(total, coverage)
        return total


def _properties(subject: _Subject, tally: Tally) -> Iterator[tuple[str, float]]:
    yield "inputs", tally.inputs_tried
    if subject.unit:
        yield f"max_{subject.unit}", max(tally.histogram, default=0)
    if tally.worst_error is not None:
        yield "worst_error", tally.worst_error
    yield "stack_bytes", tally.stack_bytes
    yield "flash_bytes", subject.flash_bytes
    yield "ram_bytes", subject.ram_bytes


def _remarks(subject: _Subject, tally: Tally) -> Iterator[str]:
    """Yield the sentences that concern one line alone."""
    which = f"{subject.function} of {subject.image} on {subject.target}"
    if tally.heap_bytes:
        yield f"With {which}, the heap has {tally.heap_bytes:,} bytes."
    if tally.stubs:
        yield f"{which} ran through stubs for {', '.join(sorted(tally.stubs))}."
    if tally.stack_excess_bytes:
        yield f"{which} uses {tally.stack_excess_bytes:,} bytes more stack than its linker script reserves."


def _shared_notes(subject: _Subject, tally: Tally) -> Iterator[str]:
    """Yield the sentences about a line's target and image, which other lines may yield too."""
    if subject.is_painted:
        mark = " (i)" if subject.unit == "instructions" else ""
        yield f"On {subject.target}, cycles are {subject.cycle_source}{mark}; the stack is found by painting."
    else:
        yield f"Cycles are {subject.cycle_source}."
    if tally.guesses:
        yield f"The start-up of {subject.image} needed guesses: {'; '.join(sorted(tally.guesses))}."


def aligned(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Return rows as lines with straight columns: the first `text_columns` flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(row)]
        lines.append("  ".join(cells))
    return lines
