"""Say where in the source a moment of a run is."""

import re
from collections.abc import Iterator
from itertools import dropwhile, islice, pairwise
from typing import NamedTuple

import numpy as np

from harness.checks.why.runs import TracedRun
from harness.firmware.image import Image
from harness.firmware.lines import Line
from harness.firmware.scopes import Local, locals_at
from harness.firmware.source import assigned_in, code_of, text_of
from harness.firmware.symbols import MEMORY_ROUTINE
from harness.isa.instruction_set import place
from harness.text import as_text

_MOST_CHARACTERS = 80  # of a line of source
_MOST_FRAMES = 6


class SourcePlace(NamedTuple):
    moment: int  # that of the call, if the one that was asked about is in a library
    line: Line | None
    function: str
    address: int

    @property
    def where(self) -> str:
        return str(self.line) if self.line else f"{self.address:#010x} (build with -g for its line)"

    @property
    def text(self) -> str:
        """Empty if the source is not at hand."""
        return as_text(text_of(self.line).encode()) if self.line else ""

    def __str__(self) -> str:
        text = self.text if len(self.text) <= _MOST_CHARACTERS else self.text[: _MOST_CHARACTERS - 3] + "..."
        return f"{self.where} in {self.function}" + f":  {text}" * bool(text)


def place_of(run: TracedRun, moment: int) -> SourcePlace:
    """Code in a library, or without lines, gives the place of its caller."""
    first = next(_places(run, moment))
    return next((place for place in _places(run, moment) if not _is_library(place)), first)


def callers_of(run: TracedRun, moment: int) -> list[str]:
    """The calls that lead to `place_of` the moment, innermost first, with those that were inlined."""
    places = list(islice(dropwhile(_is_library, _places(run, moment)), _MOST_FRAMES + 1))
    return [
        f"{'inlined in' if outer.moment == inner.moment else 'called from'} {outer.function} at {outer.where}"
        for inner, outer in pairwise(places)
    ]


def _places(run: TracedRun, moment: int) -> Iterator[SourcePlace]:
    """That of the moment, and then those of all the calls that are open."""
    image = run.sites.image
    while "_case_" in getattr(image.function_at(run.site(moment).address), "name", ""):  # Thumb-1's switch is no call
        moment -= 1
    at: int | None = moment
    while at is not None:
        address = run.site(at).address
        line = _line_of(image, address)
        for name, call in image.lines.inlined_at(address):
            if not (line and re.search(r"(?i)\b_*asm_*\b", code_of(line))):  # such a function stands for an instruction
                yield SourcePlace(at, line, name, address)
            line = call
        symbol = image.function_at(address)
        yield SourcePlace(at, line, symbol.source_name if symbol else "unknown code", address)
        at = run.caller(at)


def _line_of(image: Image, address: int) -> Line | None:
    """GCC gives a function's last instructions the line of its closing brace. They get the statement before it."""
    line = image.lines.of_instruction(address)
    if line and code_of(line).strip() == "}":
        line = image.lines.at(address) or line
        while line.number > 1 and not re.search(r"\w", code_of(line)):
            line = line._replace(number=line.number - 1)
    return line


def _is_library(place: SourcePlace) -> bool:
    """Intrinsics, such as __SSAT, and the templates of C++'s own library count too."""
    if place.line is None or place.function.startswith("__") or MEMORY_ROUTINE.fullmatch(place.function):
        return True
    return re.search(r"/include/c\+\+/|/libcxx/|^/rustc/", place.line.path) is not None


def variable_of(run: TracedRun, at: SourcePlace) -> Local | None:
    """The local variable that gets an instruction's result: by the text of its line, or else by its register."""
    image = run.sites.image
    instruction = run.site(at.moment).instruction
    visible = locals_at(image.units, image.debug, at.address, instruction.end)
    held = [local for local in visible if local.register in [*map(place, instruction.results[:1])]]
    assigned = assigned_in(re.sub(r"\bfor\s*\(.*;.*;", "", code_of(at.line))) if at.line else []
    named = [local for name in reversed(assigned) for local in visible if local.name == name]
    return next(iter([local for local in held if local in named] or named or held), None)


def pass_of(run: TracedRun, moment: int) -> str:
    """On which pass of its loop an instruction runs, as a phrase. It is empty outside a loop."""
    row, depth = run.row_of(moment), run.depths[moment]
    outside = np.flatnonzero(run.depths[row.start : row.stop] < depth) + row.start
    after = int(outside.searchsorted(moment))
    start = int(outside[after - 1]) + 1 if after else row.start
    stop = int(outside[after]) if after < len(outside) else row.stop
    numbers = np.where(run.depths[start:stop] == depth, run.numbers[start:stop], -1)
    times = np.flatnonzero(numbers == run.numbers[moment])
    if len(times) < 2:
        return ""
    # What ran last before the first pass, and is no part of the loop, runs again whenever the loop starts anew.
    body = np.unique(numbers[times[0] : times[1]])
    before = numbers[: times[0]][~np.isin(numbers[: times[0]], [*body, -1])]
    begun = np.flatnonzero(numbers[: moment - start] == before[-1])[-1] if len(before) else -1
    count = np.count_nonzero((begun < times) & (times <= moment - start))
    lines, site = run.sites.image.lines, run.site(moment)
    alike = [
        other
        for other in map(run.sites.all.__getitem__, body[body >= 0])
        if other.instruction.is_branch == site.instruction.is_branch
    ]
    copies = sum(
        other.instruction.name == site.instruction.name
        and (other.instruction.immediate is None) == (site.instruction.immediate is None)
        and lines.of_instruction(other.address) == lines.of_instruction(site.address)
        for other in alike
    )
    return f", on pass {count:,} of the loop" + " as compiled" * (copies > 2)
