"""Have the reference engine run rows again that translated code has run, and require the same results."""

import numpy as np

from harness.calling.plan import Role
from harness.calling.values import Array
from harness.emulator import overruns, reruns
from harness.emulator.batches import Batches, ModelRows
from harness.emulator.machine import StoreRecord
from harness.errors import Fault, HarnessError
from harness.native import address_of

# Audits are paid for from a credit, which is counted in instructions of the reference engine. That engine runs one in
# the time that translated code takes for about 50.
_SHARE = 1 / 1500  # of all instructions that run is credited, which is about a thirtieth of the time
_PER_ROW = 100  # what a row costs beside its instructions
_PER_AUDIT = 20_000  # what an audit costs beside its rows
_FOR_A_NEW_UNIT = 100_000  # is credited at once, so that new code is audited before its results are used
_MOST_DEBT = 20_000_000  # a row that is no longer than this is audited first, and paid for later

_MOST_ROWS = 256  # of one sample
_MOST_STORES = 1 << 20  # that are searched for overruns


class Auditor:
    """Compares the two engines. It needs the chip at the model's start, and leaves it there but after a stream."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._cpu = batches.chip.cpu
        self._credit = 0.0
        self._units = 0  # that credit has been granted for
        self._samples = 0  # taken so far; it moves the choice of rows on

    def sample(self, run: ModelRows, results: Array, elsewhere: bool = False) -> None:
        """Audit as many of the rows that have just run as there is credit for. `elsewhere` is in an executor."""
        units = self._cpu.translator.installs
        if elsewhere and self._cpu.machine.translates:  # the worker's units are unknown, so assume that it has one
            units += 1
        if not units or run.setup.start.surroundings.calls_python:
            return
        rows = run.rows
        row_cost = _PER_ROW + int(results["instructions"][-1])
        count = self._afford(len(rows), row_cost, units)
        if not count:
            return
        self._samples += 1
        if run.stream:  # its first rows may have run before there was any unit
            paid_for = results["instructions"][:count].cumsum() <= max(count * row_cost, _MOST_DEBT)
            sampled = run._replace(rows=rows[: max(int(paid_for.sum()), 1)].copy())  # one may be far longer
            fast = reruns.outcome(self._batches, sampled, translates=True)
        else:
            stride = len(rows) // count
            chosen = len(rows) - 1 - stride * np.arange(count) - self._samples % stride
            sampled = run._replace(rows=rows[chosen])
            fast = results.view(np.uint8).reshape(len(rows), -1)[chosen].ravel().view(run.plan.result)
        self._compare(run, fast, reruns.outcome(self._batches, sampled, translates=False))

    def examine(self, run: ModelRows) -> None:
        """Run all of the rows in both engines, and search the stores of the reference engine's run for overruns."""
        bus = self._cpu.machine.bus
        stores = np.empty(_MOST_STORES, StoreRecord)
        bus.stores = address_of(stores)
        bus.stores_left = len(stores)
        first_clock = self._cpu.meter.instructions
        try:
            exact = reruns.outcome(self._batches, run, translates=False)
        finally:
            stores = stores[: len(stores) - bus.stores_left]
            bus.stores_left = 0
        if self._cpu.translator.installs and not run.setup.start.surroundings.calls_python:
            self._compare(run, reruns.outcome(self._batches, run, translates=True), exact)
        if isinstance(exact, Fault):
            raise exact
        row_ends = first_clock + exact["instructions"].cumsum()
        self._refuse_overruns(run, stores, np.searchsorted(row_ends, stores["clock"]))

    def _afford(self, rows: int, row_cost: int, units: int) -> int:
        """Add the credit for a batch, and return the number of its rows that this has then paid for."""
        self._credit += rows * row_cost * _SHARE + max(units - self._units, 0) * _FOR_A_NEW_UNIT
        self._units = max(units, self._units)
        spare = self._credit - _PER_AUDIT
        if spare < max(row_cost - _MOST_DEBT, 0):
            return 0
        count = min(max(int(spare // row_cost), 1), rows, _MOST_ROWS)
        self._credit = min(spare - count * row_cost, _FOR_A_NEW_UNIT)
        return count

    def _refuse_overruns(self, run: ModelRows, stores: Array, row_of_store: Array) -> None:
        image = self._batches.image
        function = run.plan.function
        outputs = [
            range(form.within.offset, form.within.offset + form.nbytes)
            for form in (argument.form for argument in run.plan.in_place)
            if form.role is Role.OUTPUT and form.within.piece is None
        ]
        groups = np.zeros_like(row_of_store) if run.stream else row_of_store
        if found := overruns.find(stores, groups, image, function.address, outputs):
            fault = image.fault(found.cause, int(stores["site"][found.store]), function, self._batches.target_name)
            fault.row = int(row_of_store[found.store])
            raise fault

    def _compare(self, run: ModelRows, fast: Array | Fault, exact: Array | Fault) -> None:
        if difference := _difference(fast, exact):
            where = f"{run.plan.function.name} in {self._batches.image.name}"
            raise HarnessError(
                f"the emulator's two engines disagree on {where}: {difference}\n"
                "  this is a fault of mcu-harness, not of the firmware; please report it, with the ELF if you can\n"
                "  meanwhile, Emulator(..., translate=False) or MCU_HARNESS_TRANSLATE=0 uses Unicorn alone"
            )


def _difference(fast: Array | Fault, exact: Array | Fault) -> str | None:
    """Describe how the outcome of translated code differs from the reference engine's, or return None."""
    if isinstance(fast, Fault) or isinstance(exact, Fault):
        if _ending(fast) == _ending(exact):
            return None
        return f"translated code gives {_ending(fast)}, and Unicorn {_ending(exact)}"
    for name in ("cycles", "instructions", "stack"):
        rows = np.flatnonzero(fast[name] != exact[name])
        if len(rows):
            return f"translated code gives {name} = {fast[name][rows[0]]:,}, and Unicorn {exact[name][rows[0]]:,}"
    if not np.array_equal(reruns.values_of(fast), reruns.values_of(exact)):
        return "translated code gives other outputs than Unicorn"
    return None


def _ending(outcome: Array | Fault) -> str:
    if isinstance(outcome, Fault):
        return f"`{outcome.cause}` at {outcome.address or 0:#x} in row {outcome.row}"
    return "no fault"
