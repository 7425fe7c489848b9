"""Say where in the source a moment of a run is: its line, its callers, its variable and the pass of its loop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from harness.calling.values import Array
from harness.checks.why.routines import is_switch_helper
from harness.checks.why.runs import Site, TracedRun
from harness.firmware.image import Image
from harness.firmware.lines import Line
from harness.firmware.scopes import Local, locals_at
from harness.firmware.source import assigned_in, code_of, text_of
from harness.firmware.symbols import MEMORY_ROUTINE
from harness.isa.instruction_set import place
from harness.text import as_text

_MOST_CHARACTERS = 80  # of a line of source
_MOST_CALLERS = 6
_MOST_COPIES = 2  # of one instruction on one line; a loop with more has been unrolled
_IN_A_CALL = -1  # in place of a site's number


class SourcePlace(NamedTuple):
    """A line of source, with the moment and the instruction that have led to it."""

    moment: int  # that of the call, if the one that was asked about is in a library
    line: Line | None  # None without debug information
    function: str
    address: int

    @property
    def where(self) -> str:
        """The file and the line, or else the address."""
        return str(self.line) if self.line else f"{self.address:#010x} (build with -g for its line)"

    @property
    def text(self) -> str:
        """The text of the line, which is empty if the source is not at hand."""
        return as_text(text_of(self.line).encode()) if self.line else ""

    def __str__(self) -> str:
        text = self.text
        if len(text) > _MOST_CHARACTERS:
            text = text[: _MOST_CHARACTERS - 3] + "..."
        return f"{self.where} in {self.function}:  {text}" if text else f"{self.where} in {self.function}"


@dataclass
class _LookedUp:
    """What has been read of one image's debug information. That is slow, and every check asks the same again."""

    frames: dict[int, list[tuple[Line | None, str]]] = field(default_factory=dict)
    locals: dict[tuple[int, int | None], list[Local]] = field(default_factory=dict)


_looked_up: WeakKeyDictionary[Image, _LookedUp] = WeakKeyDictionary()


def place_of(run: TracedRun, moment: int) -> SourcePlace:
    """Return the place of a moment. Code in a library, or without lines, gives the place of its caller."""
    innermost = next(_places(run, moment))
    return next((place for place in _places(run, moment) if not _is_library(place)), innermost)


def callers_of(run: TracedRun, moment: int) -> list[str]:
    """Return a line for each call that leads to the place of a moment, innermost first, inlined ones included."""
    places = list(islice(dropwhile(_is_library, _places(run, moment)), _MOST_CALLERS + 1))
    return [
        f"{'inlined in' if outer.moment == inner.moment else 'called from'} {outer.function} at {outer.where}"
        for inner, outer in pairwise(places)
    ]


def locals_of(run: TracedRun, address: int, held_at: int | None = None) -> list[Local]:
    """Return the variables in scope at an address, innermost first, with the registers that they have at `held_at`."""
    image = run.sites.image
    known = _looked_up.setdefault(image, _LookedUp()).locals
    if (address, held_at) not in known:
        known[address, held_at] = locals_at(image.units, image.debug, address, held_at)
    return known[address, held_at]


def variable_of(run: TracedRun, at: SourcePlace) -> Local | None:
    """Return the local variable that gets an instruction's result: by the text of its line, or else by its register."""
    instruction = run.site(at.moment).instruction
    visible = locals_of(run, at.address, instruction.end)
    in_register = [
        local for local in visible if instruction.results and local.register == place(instruction.results[0])
    ]
    # The head of a `for` assigns to its counter, which is not the result.
    assigned = assigned_in(re.sub(r"\bfor\s*\(.*;.*;", "", code_of(at.line))) if at.line else []
    named = [local for name in reversed(assigned) for local in visible if local.name == name]
    both = [local for local in in_register if local in named]
    return next(iter(both or named or in_register), None)


def pass_of(run: TracedRun, moment: int) -> str:
    """Return a phrase that says on which pass of its loop an instruction runs. It is empty outside a loop."""
    numbers, index = _own_call(run, moment)
    passes = np.flatnonzero(numbers == numbers[index])
    if len(passes) < 2:
        return ""
    body = np.unique(numbers[passes[0] : passes[1]])
    # What ran last before the first pass, and is no part of the loop, runs again whenever the loop starts anew.
    earlier = numbers[: passes[0]]
    outside = earlier[~np.isin(earlier, [*body, _IN_A_CALL])]
    started = np.flatnonzero(numbers[:index] == outside[-1])[-1] if len(outside) else -1
    count = np.count_nonzero((started < passes) & (passes <= index))
    site = run.site(moment)
    copies = sum(_are_copies(run.sites.image, site, run.sites.all[number]) for number in body[body != _IN_A_CALL])
    return f", on pass {count:,} of the {'unrolled loop' if copies > _MOST_COPIES else 'loop'}"


def _own_call(run: TracedRun, moment: int) -> tuple[Array, int]:
    """Return the site numbers of the one call of a function that a moment lies in, and the moment's index in them."""
    row = run.row_of(moment)
    depth = run.depths[moment]
    in_callers = np.flatnonzero(run.depths[row.start : row.stop] < depth) + row.start
    after = int(in_callers.searchsorted(moment))
    start = int(in_callers[after - 1]) + 1 if after else row.start
    stop = int(in_callers[after]) if after < len(in_callers) else row.stop
    return np.where(run.depths[start:stop] == depth, run.numbers[start:stop], _IN_A_CALL), moment - start


def _are_copies(image: Image, first: Site, second: Site) -> bool:
    """Return whether two sites look like one instruction that the compiler has repeated."""
    one = first.instruction
    other = second.instruction
    return (
        one.name == other.name
        and one.is_branch == other.is_branch
        and (one.immediate is None) == (other.immediate is None)
        and image.lines.of_instruction(one.address) == image.lines.of_instruction(other.address)
    )


def _places(run: TracedRun, moment: int) -> Iterator[SourcePlace]:
    """Yield the place of a moment, and then those of all the calls that are open."""
    image = run.sites.image
    while (symbol := image.function_at(run.site(moment).address)) and is_switch_helper(symbol.name):
        moment -= 1
    known = _looked_up.setdefault(image, _LookedUp()).frames
    at: int | None = moment
    while at is not None:
        address = run.site(at).address
        if address not in known:
            known[address] = list(_frames_at(image, address))
        for line, function in known[address]:
            yield SourcePlace(at, line, function, address)
        at = run.caller(at)


def _frames_at(image: Image, address: int) -> Iterator[tuple[Line | None, str]]:
    """Yield the line and the function of an address, and then those of each function that it was inlined in."""
    line = _line_of(image, address)
    for name, call in image.lines.inlined_at(address):
        is_assembly = line and re.search(r"(?i)\b_*asm_*\b", code_of(line))
        if not is_assembly:  # an inline function around assembly stands for one instruction of its caller
            yield line, name
        line = call
    symbol = image.function_at(address)
    yield line, symbol.source_name if symbol else "unknown code"


def _line_of(image: Image, address: int) -> Line | None:
    """GCC gives a function's last instructions the line of its closing brace. They get the statement before it."""
    line = image.lines.of_instruction(address)
    if line and code_of(line).strip() == "}":
        line = image.lines.at(address) or line
        while line.number > 1 and not re.search(r"\w", code_of(line)):
            line = line._replace(number=line.number - 1)
    return line


def _is_library(place: SourcePlace) -> bool:
    """Return whether a place is no code of the user's. Intrinsics such as __SSAT, and C++'s own templates, are not."""
    if place.line is None or place.function.startswith("__") or MEMORY_ROUTINE.fullmatch(place.function):
        return True
    return re.search(r"/include/c\+\+/|/libcxx/|^/rustc/", place.line.path) is not None
