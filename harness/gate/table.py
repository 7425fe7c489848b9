"""The table that closes a pytest run: one line per image, function and target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from harness.target.capability import Capability
from harness.target.profile import Coverage, add_coverage, write_lcov
from harness.target.results import Tally
from harness.target.target import Target

_HEADINGS = (
    "model",
    "image",
    "target",
    "inputs",
    "worst error",
    "cycles min",
    "median",
    "max",
    "stack",
    "flash",
    "RAM",
)


@dataclass(frozen=True, order=True)
class _Subject:
    """What one line of the table is about."""

    image: str
    function: str
    target: str
    sha256: str
    flash_bytes: int
    ram_bytes: int
    cycle_source: str
    unit: str | None
    painted: bool

    def note(self) -> str:
        if not self.painted:
            return f"Cycles are {self.cycle_source}."
        mark = " (i)" if self.unit == "instructions" else ""
        return f"On {self.target}, cycles are {self.cycle_source}{mark}; the stack is found by painting."


class Table:
    """Gathers the figures and the coverage of all targets of a run."""

    def __init__(self) -> None:
        self._tallies: dict[_Subject, Tally] = {}
        self._coverages: list[Coverage] = []
        # An emulator counts from when it was opened, so its latest coverage replaces its earlier one.
        self._places: WeakKeyDictionary[Target, int] = WeakKeyDictionary()

    def collect(self, target: Target) -> list[tuple[str, float]]:
        """Move the target's figures here, and give them by name for JUnit."""
        image = target.image
        named = []
        for function, tally in target.tallies.items():
            facts = (
                image.flash_bytes,
                image.ram_bytes,
                target.cycle_source,
                target.unit,
                Capability.STACK_PER_ROW not in target.has,
            )
            self._add(_Subject(image.name, function, target.name, image.sha256, *facts), tally)
            figures = {"inputs": tally.inputs_tried}
            figures |= {f"max_{target.unit}": max(tally.histogram, default=0)} if target.unit else {}
            sizes = {"stack_bytes": tally.stack_bytes, "flash_bytes": image.flash_bytes, "ram_bytes": image.ram_bytes}
            errors = {} if tally.worst_error is None else {"worst_error": tally.worst_error}
            named += [(f"mcu.{function}.{name}", value) for name, value in (figures | errors | sizes).items()]
        target.tallies.clear()
        return named

    def cover(self, target: Target) -> None:
        if target not in self._places:
            self._places[target] = len(self._coverages)
            self._coverages.append({})
        self._coverages[self._places[target]] = target.coverage()

    def write_coverage(self, path: Path) -> None:
        write_lcov(path, self._all_coverage())

    def dump(self) -> Any:
        """Plain values, which a pytest-xdist worker can send."""
        rest = {subject: astuple(replace(t, histogram=Counter()))[1:] for subject, t in self._tallies.items()}
        return [(astuple(s), dict(t.histogram), rest[s]) for s, t in self._tallies.items()], self._all_coverage()

    def load(self, dumped: Any) -> None:
        for subject, histogram, rest in dumped[0]:
            self._add(_Subject(*subject), Tally(Counter(histogram), *rest))
        self._coverages.append(dumped[1])

    def _all_coverage(self) -> Coverage:
        total: Coverage = {}
        for coverage in self._coverages:
            add_coverage(total, coverage)
        return total

    def lines(self) -> list[str]:
        if not self._tallies:
            return []
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for subject, tally in sorted(self._tallies.items()):
            # Builds for different cores share a name, and their target tells them apart. Others need their hash.
            twins = {s.sha256 for s in self._tallies if (s.image, s.target) == (subject.image, subject.target)}
            image = subject.image + (f" {subject.sha256[:6]}" if len(twins) > 1 else "")
            error = "-" if tally.worst_error is None else f"{tally.worst_error:.3g}"
            counts = [f"{count:,}{'i' * (subject.unit == 'instructions')}" for count in tally.spread()]
            counts = counts if subject.unit else ["-"] * len(counts)
            sizes = [f"{size:,}" for size in (tally.stack_bytes, subject.flash_bytes, subject.ram_bytes)]
            rows.append((subject.function, image, subject.target, f"{tally.inputs_tried:,}", error, *counts, *sizes))
        lines = aligned(rows, 3)
        notes = {subject.note() for subject in self._tallies}
        for subject, tally in sorted(self._tallies.items()):
            which = f"{subject.function} of {subject.image} on {subject.target}"
            if tally.heap_bytes:
                lines.append(f"With {which}, the heap has {tally.heap_bytes:,} bytes.")
            if tally.stubs:
                lines.append(f"{which} ran through stubs for {', '.join(sorted(tally.stubs))}.")
            if tally.guesses:
                notes.add(f"The start-up of {subject.image} needed guesses: {'; '.join(sorted(tally.guesses))}.")
            if tally.stack_excess_bytes:
                lines.append(
                    f"{which} uses {tally.stack_excess_bytes:,} bytes more stack than its linker script reserves."
                )
        return [*lines, *sorted(notes), "Sizes are bytes; flash and RAM are the image's."]

    def _add(self, subject: _Subject, tally: Tally) -> None:
        if tally.inputs_tried:
            self._tallies.setdefault(subject, Tally()).merge(tally)


def aligned(rows: Sequence[Sequence[str]], texts: int) -> list[str]:
    """The first `texts` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(w) if n < texts else cell.rjust(w) for n, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
