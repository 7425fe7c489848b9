"""Profiles, which say where the cycles go, and line coverage, which says how often each line ran."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from harness.errors import HarnessError
from harness.files import write_whole
from harness.firmware.image import Image

CallStack = tuple[str, ...]  # function names, outermost first
Coverage = dict[str, dict[int, int]]  # runs, by path and line


class Profile:
    """The cycles of all that ran inside `with mcu.profile()`. It is filled in when the block ends."""

    def __init__(self, image: Image, unit: str, cycle_source: str) -> None:
        self.samples: Counter[tuple[CallStack, int]] = Counter()  # by stack and instruction
        self._image = image
        self._unit = unit  # what is counted: cycles or instructions
        self._cycle_source = cycle_source

    @property
    def cycles(self) -> int:
        return self.samples.total()

    @property
    def functions(self) -> dict[str, tuple[int, int]]:
        """Each function's own cycles, and its cycles with all that it calls, sorted by its own from the largest."""
        own: Counter[str] = Counter()
        total: Counter[str] = Counter()
        for (stack, _), cycles in self.samples.items():
            own[stack[-1]] += cycles
            total.update(dict.fromkeys(stack, cycles))
        return {name: (own[name], total[name]) for name in sorted(total, key=lambda name: (-own[name], name))}

    @property
    def lines(self) -> dict[str, int]:
        """The cycles of each `file:line`, largest first. Code with no line counts under its function's name."""
        found: Counter[str] = Counter()
        for (stack, address), cycles in self.samples.items():
            found[str(self._image.lines.at(address) or stack[-1])] += cycles
        return dict(found.most_common())

    def table(self, rows: int = 10) -> str:
        """Return the functions and the lines that take most, `rows` of each, as text."""
        total = self._nonzero()
        width = max(len(f"{total:,}"), 5)
        return "\n".join(
            [
                f"{total:,} {self._unit}; cycles are {self._cycle_source}",
                f"{'self':>{width + 8}}  {'total':>{width}}  function",
                *(
                    f"{own:>{width},} {own / total:7.1%}  {all_:>{width},}  {name}"
                    for name, (own, all_) in list(self.functions.items())[:rows]
                ),
                f"{'self':>{width + 8}}  line",
                *(
                    f"{cycles:>{width},} {cycles / total:7.1%}  {line}"
                    for line, cycles in list(self.lines.items())[:rows]
                ),
            ]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile in speedscope's format, with each source line as a frame below its function."""
        total = self._nonzero()
        frames: dict[str, int] = {}
        weights: Counter[tuple[int, ...]] = Counter()
        for (stack, address), cycles in sorted(self.samples.items()):
            line = self._image.lines.at(address)
            names = [*stack, str(line)] if line else stack
            weights[tuple(frames.setdefault(name, len(frames)) for name in names)] += cycles
        profile = {"type": "sampled", "name": f"{self._unit} of {self._image.name}", "unit": "none"}
        counts = {"startValue": 0, "endValue": total, "samples": list(weights), "weights": list(weights.values())}
        document = {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "shared": {"frames": [{"name": name} for name in frames]},
            "profiles": [profile | counts],
        }
        write_whole(Path(path), json.dumps(document))

    def __str__(self) -> str:
        return self.table()

    def _nonzero(self) -> int:
        if not self.cycles:
            raise HarnessError("the profile is empty; run something inside its with block, and read it after that")
        return self.cycles


def line_coverage(image: Image, runs: Mapping[int, int]) -> Coverage:
    """How often each line ran, given how often each instruction did. A line counts as its busiest statement."""
    found: Coverage = {}
    for rows in image.lines.rows():
        for address, _, line in rows:
            if line:
                lines = found.setdefault(line.path, {})
                lines[line.number] = max(lines.get(line.number, 0), runs.get(address, 0))
    return found


def add_coverage(total: Coverage, more: Coverage) -> None:
    """Add the counts of `more` to `total`."""
    for path, lines in more.items():
        known = total.setdefault(path, {})
        known |= {number: known.get(number, 0) + runs for number, runs in lines.items()}


def write_lcov(path: Path, coverage: Coverage) -> None:
    """Write coverage in the format that lcov and genhtml read."""
    if not coverage:
        raise HarnessError(
            f"there is no coverage for {path}; it needs a test in the emulator, and firmware built with -g"
        )
    # genhtml stops at a source that it cannot read, as those of precompiled libraries are. Where none can be read, the
    # image was built elsewhere, and the report is for that machine.
    at_hand = {source: lines for source, lines in coverage.items() if os.path.isfile(source)}
    records = []
    for source, lines in sorted((at_hand or coverage).items()):
        records += [f"SF:{source}", *(f"DA:{number},{runs}" for number, runs in sorted(lines.items()))]
        records += [f"LF:{len(lines)}", f"LH:{sum(map(bool, lines.values()))}", "end_of_record"]
    write_whole(path, "\n".join(records) + "\n")
