"""Read a file of format 1, which release 0.2 wrote, as a `Record` of format 2.

Its entries lack many facts and figures, and are compared on those that they have.
"""

import re
from statistics import fmean
from typing import Any, Literal

import msgspec
from msgspec import Struct

from harness.gate.facts import STAND_INS, UNIT
from harness.gate.metrics import (
    ANY_OUTPUT,
    FLASH,
    MEAN_CYCLES,
    MEAN_ERROR,
    RAM,
    STACK,
    WHOLE,
    WORST_CYCLES,
    WORST_ERROR,
)
from harness.gate.record import VERSION, Build, Case, Count, Digest, Entry, Figures, Key, Record, RowSet, Totals
from harness.gate.totals import bin_width


class _Digests(Struct, forbid_unknown_fields=True):
    """The hashes over a search's fixed set, or else over all rows that were tried."""

    rows: Count
    inputs: str
    outputs: str
    decisions: str | None


class _Worst(Struct, forbid_unknown_fields=True):
    """The worst figures over all rows that were tried."""

    rows: Count
    error: float | None
    cycles: Count
    stack_bytes: Count


class _Entry(Struct, forbid_unknown_fields=True):
    """An entry as format 1 has it."""

    test: str
    target: str
    model: str
    check: str
    image: str
    core: str | None
    unit: str | None
    cycle_source: str
    timing_version: int | None
    assumptions: list[str]
    tensors: list[str]  # such as "in uint8 [4]"
    stream: bool
    seed: Count | None
    worst: _Worst
    digests: _Digests | None
    jitter_cycles: Count
    histogram: list[tuple[Count, Count]]
    function_cycles: dict[str, tuple[int, int]]
    cases: list[Case]
    limits: dict[str, str] = {}
    failure: str | None = None
    problem: str | None = None


class _Record(Struct, forbid_unknown_fields=True):
    """A file as format 1 has it."""

    version: Literal[1]
    kind: Literal["baseline", "results"]
    images: dict[str, Build]
    entries: list[_Entry]
    left_out: list[Key] = []
    problems: list[str] = []


def migrate(document: Any) -> Record:
    """Return the record that a parsed file of format 1 holds. Raise ValueError if the file is damaged."""
    old = msgspec.convert(document, _Record)
    if not all(entry.image in old.images and (entry.cases or entry.problem) for entry in old.entries):
        raise ValueError("an entry has no image or no cases")
    entries = [_entry(entry, old.images[entry.image]) for entry in old.entries]
    return Record(VERSION, old.kind, old.images, entries, old.left_out, old.problems)


def _entry(old: _Entry, build: Build) -> Entry:
    sets = {RowSet.TRIED: Totals(old.worst.rows, _tried(old, build))}
    if old.digests:
        digests: dict[str, str] = {Digest.INPUTS: old.digests.inputs, Digest.OUTPUTS: old.digests.outputs}
        if old.digests.decisions:
            digests[Digest.DECISIONS] = old.digests.decisions
        sets[RowSet.FIXED] = Totals(old.digests.rows, {}, digests)
    if old.cases:
        sets[RowSet.RECORDED] = Totals(len(old.cases), figures_of(old.cases))
    return Entry(
        test=old.test,
        target=old.target,
        model=old.model,
        check=old.check,
        image=old.image,
        cycle_source=old.cycle_source,
        timing_version=old.timing_version,
        facts=_facts(old),
        sets=sets,
        by_test=old.check in ("run", "stream"),
        seed=old.seed,
        fixed_draws=old.digests.rows if old.digests else 0,
        jitter_cycles=old.jitter_cycles,
        histogram=old.histogram,
        function_cycles=old.function_cycles,
        cases=old.cases,
        from_format_1=True,
        limits=old.limits,
        failure=old.failure,
        problem=old.problem,
    )


def _tried(old: _Entry, build: Build) -> Figures:
    """Return the figures over all rows that were tried."""
    figures: Figures = {} if old.worst.error is None else {WORST_ERROR.name: {ANY_OUTPUT: old.worst.error}}
    figures[WORST_CYCLES.name] = {WHOLE: old.worst.cycles}
    if old.seed is None and old.histogram:
        # The mean was not recorded. This is the most that it can have been, with each row at the top of its bin.
        width = bin_width(old.histogram[0][0], old.worst.cycles)
        tops = [min(edge + width - 1, old.worst.cycles) for edge, _ in old.histogram]
        figures[MEAN_CYCLES.name] = {WHOLE: fmean(tops, [rows for _, rows in old.histogram])}
    sizes = {STACK.name: old.worst.stack_bytes, FLASH.name: build.flash_bytes, RAM.name: build.ram_bytes}
    return figures | {name: {WHOLE: value} for name, value in sizes.items()}


def figures_of(cases: list[Case]) -> Figures:
    """Return the figures that format 1 has of its cases. It keeps only the worst of each, even of a whole stream."""
    cycles = [case.cycles for case in cases]
    figures: Figures = {WORST_CYCLES.name: {WHOLE: max(cycles)}}
    figures[STACK.name] = {WHOLE: max(case.stack_bytes for case in cases)}
    figures[MEAN_CYCLES.name] = {WHOLE: fmean(cycles)}
    if errors := [case.error for case in cases if case.error is not None]:
        figures[WORST_ERROR.name] = {ANY_OUTPUT: max(errors)}
        figures[MEAN_ERROR.name] = {ANY_OUTPUT: sum(error / len(errors) for error in errors)}
    return figures


def _facts(old: _Entry) -> dict[str, Any]:
    """Return an entry's facts. Format 1 put some into sentences, which never change and so can be taken apart."""
    source = old.cycle_source
    places = {"virtual board": "virtual", "QEMU": "qemu", "simavr": "simavr", "measured on a board": "board"}
    waits = re.search(r"at (\d+) wait state", source)
    facts: dict[str, Any] = {
        UNIT: old.unit,
        "place": next((place for words, place in places.items() if words in source), "emulator"),
        "core": old.core,
        "flash wait states": int(waits[1]) if waits else None,
        STAND_INS: old.assumptions,
    }
    if waits:
        facts["flash prefetch"] = True if "prefetch" in source else None
    tensors = [text.split(" ", 2) for text in old.tensors]
    for side, word in (("input", "in"), ("output", "out")):
        facts[f"{side} type"] = [dtype for which, dtype, _ in tensors if which == word]
        facts[f"{side} shape"] = [msgspec.json.decode(shape) for which, _, shape in tensors if which == word]
    return facts
