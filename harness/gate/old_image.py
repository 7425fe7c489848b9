"""Tell a worse release from a luckier search, by trying the inputs that the search found on the baseline's image.

A search follows branches and cycles, so it takes another path through another image even with the same seed. An input
on which it finds a worse figure than the baseline has is a *suspect*. The release is worse only if the old image does
better on that very input.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from harness.errors import HarnessError
from harness.gate.history import Histories
from harness.gate.metrics import METRICS, Depends
from harness.gate.record import Entry, Figures, RowSet
from harness.gate.runner import ModelRunner
from harness.gate.totals import MetricPart
from harness.target.listening import Batch

Suspects = Mapping[MetricPart, Batch]


def find_suspects(old: Entry, new: Entry, worst_inputs: Mapping[MetricPart, Batch]) -> Suspects:
    """Return those of a search's `worst_inputs` that gave a worse figure than the baseline's search found."""
    found = new.sets[RowSet.TRIED].figures
    return {
        (metric, part): worst_inputs[metric, part]
        for metric, parts in old.sets[RowSet.TRIED].figures.items()
        for part, before in parts.items()
        if (metric, part) in worst_inputs and found[metric][part] > before
    }


def try_suspects(old: Entry, new: Entry, suspects: Suspects, runner: ModelRunner, elf: Path, steps: Histories) -> Entry:
    """Return `new` with what the old image in `elf` does on the suspects, or else with why that is unknown."""
    if not elf.is_file():
        return replace(new, no_old_image=f"the baseline's ELF file is not at {elf}; put it there")
    try:
        with steps.same_model_in(elf, runner.model) as old_model:
            old_runner = dataclasses.replace(runner, model=old_model)
            is_timed_alike = runner.repeats_exactly and old.timing_version == new.timing_version
            _confirm_cases(old, old_runner, is_timed_alike)
            figures = _figures(new, suspects, old_runner, runner)
    except Exception as error:  # the test's own stubs run here too, and may raise anything
        reason = str(error).partition("\n")[0] or type(error).__name__
        return replace(new, no_old_image=f"the baseline's image could not be tried on it ({reason})")
    if runner.repeats_exactly:
        return replace(new, on_old_image=figures)
    reason = "the baseline's image is tried in the emulator, which shows only its errors and not a board's figures"
    return replace(new, on_old_image=figures, no_old_image=reason)


def _confirm_cases(old: Entry, old_runner: ModelRunner, is_timed_alike: bool) -> None:
    """Raise unless the old image gives what the baseline recorded, which shows that it is set up as it was then."""
    replayed = old_runner.replay(old_runner.inputs_of(old.cases))
    for before, again in zip(old.cases, replayed.cases, strict=True):
        if before.outputs != again.outputs or (is_timed_alike and before.cycles != again.cycles):
            raise HarnessError("set up as this test does, it does not repeat what the baseline recorded")


def _figures(new: Entry, suspects: Suspects, old_runner: ModelRunner, new_runner: ModelRunner) -> Figures:
    """Return the old image's figure on each suspect. Where it is at least as bad, that is the search's own figure."""
    figures: Figures = {}
    for (metric, part), batch in suspects.items():
        if not (new_runner.repeats_exactly or METRICS[metric].depends is Depends.REFERENCE):
            continue  # the emulator cannot stand in for a board's cycles or stack
        # Both images run the same batch, since a reference may round otherwise in a batch of another size.
        on_old = old_runner.totals([batch]).figures[metric][part]
        on_new = new_runner.totals([batch]).figures[metric][part]
        found = new.sets[RowSet.TRIED].figures[metric][part]
        figures.setdefault(metric, {})[part] = found if on_old >= on_new else on_old
    return figures
