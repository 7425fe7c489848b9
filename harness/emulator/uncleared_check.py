"""Find out whether a model's results depend on a variable that start-up code has not cleared. See uncleared.py."""

from dataclasses import replace

import numpy as np

from harness.calling.values import Array
from harness.emulator import reruns, uncleared
from harness.emulator.batches import Batches, ModelRows
from harness.errors import Fault
from harness.firmware.symbols import Symbol

_ADVICE = "which start-up code does not clear, so on a chip it holds anything; clear .bss before main"


def check(batches: Batches, run: ModelRows, results: Array) -> None:
    """Raise a Fault if noise in the uncleared bytes would change these results. The chip is at the model's start."""
    left = run.setup.start.surroundings.uncleared
    variables = batches.image.variables()

    def matters(variable: Symbol) -> bool:
        flags: Array = np.zeros_like(left.flags)
        part = batches.chip.cpu.memory.in_ram(variable.address, variable.size)
        flags[part] = left.flags[part]
        return bool(flags.any()) and _first_changed_row(batches, run, results, flags) is not None

    if left.first_read:
        row = 0
        culprits = (each for each in variables if each.address <= left.first_read < each.address + each.size)
        what = "the model's state comes from reading"
    elif (changed := _first_changed_row(batches, run, results, left.flags)) is not None:
        row = changed
        culprits = (each for each in variables if matters(each))
        what = "the result depends on"
    else:
        return
    name = next((f"the variable {culprit.source_name}" for culprit in culprits), "memory in .bss")
    fault = batches.image.fault(f"{what} {name}, {_ADVICE}", None, run.plan.function, batches.target_name)
    fault.row = row
    raise fault


def _first_changed_row(batches: Batches, run: ModelRows, results: Array, flags: Array) -> int | None:
    """Return the first row that faults or gives other values with noise in the flagged bytes, if any does."""
    chip = batches.chip
    start = run.setup.start
    noisy = replace(run.setup, start=replace(start, ram=uncleared.with_noise(start.ram, flags)))
    chip.load(noisy.start)
    outcome = reruns.outcome(batches, run._replace(setup=noisy), bool(chip.cpu.machine.translates))
    chip.load(start)
    if isinstance(outcome, Fault):
        return outcome.row
    changed = np.flatnonzero((reruns.values_of(outcome) != reruns.values_of(results)).any(axis=1))
    return int(changed[0]) if len(changed) else None
