"""Find a store that runs off the end of one of the firmware's own variables, from a list of a row's stores.

The firmware may write to any of its variables, so an address alone proves nothing. What gives an overrun away is how
the address came about. There are three signs:

- An instruction that was stepping through an array takes one more step, by the same path through the code, and leaves
  it. Two arrays that are filled one after the other do not look like that, since another path leads to the second.
- One call of a routine like memcpy, or one unrolled statement, writes on both sides of a variable's end.
- A store to a model's Output reaches into padding, or into a part of the next variable.

Stores are an array of `machine.StoreRecord`. Stores and variables are both referred to by their numbers in their lists.
"""

import linecache
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from harness.calling.values import Array
from harness.firmware.image import Image
from harness.firmware.scopes import locals_at
from harness.firmware.source import code_of, stored_through
from harness.firmware.symbols import MEMORY_ROUTINE, Symbol

_MOST_STEPS = 64  # earlier steps that are compared with the one that leaves
_TELLING_BITS = 24  # a path with more has so many edges that a new one would not show
_MOST_PADDING = 8  # bytes; a wider gap between two variables may hold something that has no symbol
_FOR_HEAD = re.compile(r"\bfor\s*\(.*?;.*?;[^)]*\)")
_ASSIGNMENT = re.compile(r"(?<![=!<>])=(?!=)|\+\+\s*;|--\s*;")
_ARM_OF_CHOICE = re.compile(r"[?:]\W*(\w+)")  # the first name after each half of a `?:`


class Overrun(NamedTuple):
    """A store that has left its variable."""

    cause: str  # for the Fault
    store: int  # its number in the list


class _Suspect(NamedTuple):
    """A store whose address looks like an overrun, which the source may yet explain."""

    store: int
    variable: int  # the number of the one that it leaves


def find(stores: Array, rows: Array, image: Image, function: int, outputs: Sequence[range]) -> Overrun | None:
    """Return the first overrun in calls of the function at an address. `outputs` are where the model's Outputs lie.

    `rows` has a number for each store, which is the same for stores that may build on each other.
    """
    variables = _outermost(image.variables()) if len(stores) else []
    if not variables:
        return None
    search = _Search(stores, rows, image, function, variables)
    found = [*search.steps_out(), *search.sweeps_across(), *search.spills(outputs)]
    return search.describe(min(found)) if found else None


def _outermost(variables: Sequence[Symbol]) -> list[Symbol]:
    """Return the variables by address, without aliases and names for parts. Clang's merged globals count apart."""
    kept: list[Symbol] = []
    for symbol in sorted(variables, key=lambda symbol: (symbol.address, -symbol.size)):
        is_inside_last = kept and symbol.address < kept[-1].address + kept[-1].size
        if "_MergedGlobals" not in symbol.name and not is_inside_last:
            kept.append(symbol)
    return kept


class _Search:
    """Looks for each of the three signs in one list of stores. A store's *holder* is the variable it starts in."""

    def __init__(self, stores: Array, rows: Array, image: Image, function: int, variables: list[Symbol]) -> None:
        self._stores = stores
        self._rows = rows
        self._image = image
        self._function = function
        self._variables = variables
        self._starts = np.array([symbol.address for symbol in variables])
        self._ends = self._starts + [symbol.size for symbol in variables]
        self._store_ends = stores["address"] + stores["nbytes"]
        self._holders = self._holders_of(stores["address"])

    def describe(self, suspect: _Suspect) -> Overrun:
        left = self._variables[suspect.variable]
        address = int(self._stores["address"][suspect.store])
        is_past = self._store_ends[suspect.store] > left.address + left.size
        reached = max(address, left.address + left.size) if is_past else address
        neighbour = int(self._holders_of(np.array([reached]))[0])
        into = f", into {self._variables[neighbour].source_name}" if neighbour >= 0 else ""
        where = "past the end" if is_past else "before the start"
        cause = f"overrun: write {where} of the variable {left.source_name} ({left.size:,} bytes){into}"
        return Overrun(cause, suspect.store)

    def steps_out(self) -> Iterator[_Suspect]:
        """Yield the stores by which an instruction that was stepping through a variable leaves it."""
        stores = self._stores
        # In this order, each instruction's stores stand together. Each array below compares one with the one before.
        order = np.argsort(stores["site"], kind="stable")
        held = self._holders[order]
        strides = np.diff(stores["address"][order], prepend=0)
        follows = (np.diff(stores["site"][order], prepend=-1) == 0) & (np.diff(self._rows[order], prepend=-1) == 0)
        steps_within = follows & (strides != 0) & (held >= 0) & (np.diff(held, prepend=-1) == 0)
        leaves = steps_within[:-1] & follows[1:] & (np.diff(strides) == 0) & (np.diff(held) != 0)
        judged = set()
        for step in (1 + np.flatnonzero(leaves)).tolist():
            first = step - 1
            while steps_within[first - 1] and strides[first - 1] == strides[step] and step - first < _MOST_STEPS:
                first -= 1
            suspect = _Suspect(int(order[step]), int(held[step - 1]))
            key = int(stores["site"][suspect.store]), suspect.variable
            if key not in judged and self._keeps_its_way(order[first - 1 : step + 1]):
                judged.add(key)
                if self._is_step_wrong(suspect, int(held[step]), int(order[step - 1])):
                    yield suspect

    def sweeps_across(self) -> Iterator[_Suspect]:
        """Yield the stores that write just past a variable, in one sweep with a store to its last byte."""
        stores = self._stores
        addresses = stores["address"]
        nearest = self._ends.searchsorted(addresses).clip(max=len(self._ends) - 1)
        ends = self._ends[nearest]
        crossing = np.flatnonzero((addresses <= ends) & (ends < self._store_ends))
        if not len(crossing):
            return
        # The partner of such a store is one of the same call that writes the variable's last byte.
        last_bytes = np.flatnonzero((self._holders >= 0) & (self._store_ends >= self._ends[self._holders]))
        keys = stores["returns"][last_bytes] << 32 | self._ends[self._holders[last_bytes]]
        partners = dict(zip(keys.tolist(), last_bytes.tolist(), strict=True))
        wanted = stores["returns"][crossing] << 32 | ends[crossing]
        judged = set()
        for store, key in zip(crossing.tolist(), wanted.tolist(), strict=True):
            if key not in partners:
                continue
            suspect = _Suspect(store, int(nearest[store]))
            partner_site = int(stores["site"][partners[key]])
            case = int(stores["site"][store]), partner_site, suspect.variable
            if case not in judged:
                judged.add(case)
                if self._is_one_sweep(suspect, partner_site):
                    yield suspect

    def spills(self, outputs: Sequence[range]) -> Iterator[_Suspect]:
        """Yield the stores that reach from an Output into padding, or into a part of the next variable.

        A compiler may merge the stores to small neighbours, but then each is written whole.
        """
        addresses = self._stores["address"]
        store_ends = self._store_ends
        for number in np.flatnonzero(np.isin(self._ends, [output.stop for output in outputs])).tolist():
            end = self._ends[number]
            crosses = (addresses < end) & (store_ends > end) & (self._stores["nbytes"] <= 4)
            crosses &= ~np.isin(store_ends, self._ends)
            padding = self._starts[number + 1] - end if number + 1 < len(self._starts) else 0
            in_padding = (store_ends > end) & (addresses < end + padding) & (0 < padding < _MOST_PADDING)
            for store in np.flatnonzero(crosses | in_padding)[:1].tolist():
                if not self._clears_a_section(_Suspect(store, number)):
                    yield _Suspect(store, number)

    def _holders_of(self, addresses: Array) -> Array:
        """Return the number of the variable that holds each address, or -1."""
        nearest = self._starts.searchsorted(addresses, "right") - 1
        return np.where((nearest >= 0) & (addresses < self._ends[nearest]), nearest, -1)

    def _keeps_its_way(self, steps: Array) -> bool:
        """Whether the last of an instruction's stores is reached just as the others were."""
        stores = self._stores
        usual = int(np.bitwise_or.reduce(stores["path"][steps[0] + 1 : steps[-2] + 1]))
        path = int(np.bitwise_or.reduce(stores["path"][steps[-2] + 1 : steps[-1] + 1]))
        gaps = np.diff(stores["clock"][steps])
        returns = np.diff(stores["returns"][steps])
        is_as_long = gaps[-1] <= gaps[:-1].max() if usual.bit_count() < _TELLING_BITS else gaps[-1] in gaps[:-1]
        return not path & ~usual and is_as_long and returns[-1] in returns[:-1]

    def _is_step_wrong(self, suspect: _Suspect, entered: int, store_before: int) -> bool:
        """Whether a step out of a variable, into the one numbered `entered`, is no deliberate change of buffer.

        Code can change to the other of two buffers without a branch, so a neighbour of equal size needs more proof.
        """
        site = int(self._stores["site"][suspect.store])
        left = self._variables[suspect.variable]
        code = self._code_at(site)
        if entered >= 0 and self._variables[entered].word in stored_through(code) + _ARM_OF_CHOICE.findall(code):
            return False
        if left.word in stored_through(code) or re.search(rf"\b{re.escape(left.word)} \+ [^=]*=(?!=)", code):
            return True
        if entered >= 0 and self._variables[entered].size == left.size:
            is_one_call = self._stores["returns"][store_before] == self._stores["returns"][suspect.store]
            if not (self._is_memory_routine(site) or self._stores_through_parameter(site)) or not is_one_call:
                return False
        return not self._clears_a_section(suspect)

    def _is_one_sweep(self, suspect: _Suspect, partner_site: int) -> bool:
        """Whether the suspect and the store at `partner_site` belong to one memory routine, or to one statement."""
        image = self._image
        site = int(self._stores["site"][suspect.store])
        if self._is_memory_routine(site):
            return image.function_at(site) == image.function_at(partner_site) and not self._clears_a_section(suspect)
        left = self._variables[suspect.variable]
        is_scalar = left.size <= self._stores["nbytes"][suspect.store]
        is_merged = self._stores["address"][suspect.store] < left.address + left.size  # by the compiler
        if is_scalar or is_merged:
            return False
        if site == partner_site or image.lines.of_instruction(site) != image.lines.of_instruction(partner_site):
            return False
        code = self._code_at(site)
        assignments = _ASSIGNMENT.findall(_FOR_HEAD.sub("", code))
        if len(assignments) != 1 or image.lines.inlined_at(site) != image.lines.inlined_at(partner_site):
            return False
        if left.word in stored_through(code):
            return True
        # Copies of one call, inlined in a loop that was unrolled, have the same lines. They fill whole buffers.
        entered = self._holders[suspect.store]
        is_buffer = entered >= 0 and self._variables[entered].size > _MOST_PADDING
        is_copy = is_buffer and bool(image.lines.inlined_at(site))
        return not is_copy and self._stores_through_parameter(site) and not self._clears_a_section(suspect)

    def _code_at(self, site: int) -> str:
        line = self._image.lines.of_instruction(site)
        return code_of(line) if line else ""

    def _is_memory_routine(self, site: int) -> bool:
        symbol = self._image.function_at(site)
        return symbol is not None and MEMORY_ROUTINE.fullmatch(symbol.name) is not None

    def _stores_through_parameter(self, site: int) -> bool:
        """Whether the site's line assigns through a pointer to numbers that its function was given."""
        visible = {local.name: local for local in reversed(locals_at(self._image.units, self._image.debug, site))}
        pointers = [visible.get(name) for name in stored_through(self._code_at(site))]
        return any(pointer and pointer.is_parameter and pointer.type.element is not None for pointer in pointers)

    def _clears_a_section(self, suspect: _Suspect) -> bool:
        """Whether the store's call writes all from one label of the linker script to another, as start-up code does."""
        stores = self._stores
        is_same_call = stores["returns"] == stores["returns"][suspect.store]
        is_same_call |= stores["site"] == stores["site"][suspect.store]  # its loop may make calls of its own
        order = stores["address"][is_same_call].argsort()
        starts = stores["address"][is_same_call][order]
        ends = np.maximum.accumulate(self._store_ends[is_same_call][order])
        # Number the stretches that the call writes without a gap, and take the one with the suspect.
        stretches = np.concatenate([[0], np.cumsum(starts[1:] > ends[:-1])])
        here = stretches == stretches[starts.searchsorted(stores["address"][suspect.store])]
        low = starts[here].min()
        high = ends[here].max()
        end = self._ends[suspect.variable]
        labels = [symbol for symbol in self._image.symbols if not (symbol.is_code or symbol.size)]
        before = [label.name for label in labels if low <= label.address <= self._starts[suspect.variable]]
        if not before or not any(end < label.address <= high for label in labels):
            return False
        # A small image has labels on both sides of any overrun, so the source must name one, if it is at hand.
        lines = map(self._image.lines.of_instruction, (int(stores["site"][suspect.store]), self._function))
        text = "".join(text for line in lines if line for text in linecache.getlines(line.path))
        return not text or any(re.search(rf"\b{re.escape(name)}\b", text) for name in before)
