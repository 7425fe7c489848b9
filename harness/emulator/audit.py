"""Have the reference engine run rows again that translated code has run, and require the same results."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.calling.plan import VALUE_OFFSET, Plan, Role
from harness.calling.values import Array
from harness.emulator import overruns, uncleared
from harness.emulator.batches import Batches
from harness.emulator.system.chip import System
from harness.errors import Fault, HarnessError
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol
from harness.isa.trace import ENTRY_WORDS, Home, Trace
from harness.native import address_of
from harness.target.backend import Setup

# All in instructions of the reference engine, which runs one in the time that translated code takes for about 50.
_SHARE = 1 / 1500  # of what has run, and so about a thirtieth of the time
_PER_ROW, _PER_AUDIT = 100, 20_000  # what those cost beside their instructions
_FOR_A_NEW_UNIT = 100_000  # is granted at once, so that new code is audited before its results are used
_MOST_DEBT = 20_000_000  # a row that is no longer than this is audited first, and paid for later
_MOST_ROWS = 256  # of one sample
_MOST_STORES = 1 << 20


class Auditor:
    """Its methods need the chip at the model's start, and leave it there unless the rows are a stream."""

    def __init__(self, batches: Batches, chip: System, image: Image, target: str) -> None:
        self._batches = batches
        self._chip = chip
        self._image = image
        self._target = target
        self._credit = 0.0
        self._units = 0  # that credit has been granted for
        self._samples = 0

    def sample(
        self, plan: Plan, rows: Array, setup: Setup, stream: bool, results: Array, elsewhere: bool = False
    ) -> None:
        """Audit as many of the rows that have just run as there is time for. `elsewhere` is in an executor."""
        cpu = self._chip.cpu
        units = cpu.translator.installs + (elsewhere and cpu.machine.translates)
        if not units or setup.start.surroundings.calls_python:
            return
        row_cost = _PER_ROW + int(results["instructions"][-1])
        self._credit += len(rows) * row_cost * _SHARE + max(units - self._units, 0) * _FOR_A_NEW_UNIT
        self._units = max(units, self._units)
        spare = self._credit - _PER_AUDIT
        if spare < max(row_cost - _MOST_DEBT, 0):
            return
        count = min(max(int(spare // row_cost), 1), len(rows), _MOST_ROWS)
        self._credit = min(spare - count * row_cost, _FOR_A_NEW_UNIT)
        self._samples += 1
        if stream:  # its first rows may have run before there was any unit
            chosen = np.arange(count)
            fast = self._outcome(plan, rows[chosen], setup, stream, translates=True)
        else:
            stride = len(rows) // count
            chosen = len(rows) - 1 - stride * np.arange(count) - self._samples % stride
            fast = results.view(np.uint8).reshape(len(rows), -1)[chosen].ravel().view(plan.result)
        self._compare(plan, fast, self._outcome(plan, rows[chosen], setup, stream, translates=False))

    def examine(self, plan: Plan, rows: Array, setup: Setup, stream: bool) -> None:
        """Run all of the rows in both engines, and watch the stores of the reference engine's run for overruns."""
        bus = self._chip.cpu.machine.bus
        stores = np.empty(_MOST_STORES, overruns.STORE)
        bus.stores = address_of(stores)
        bus.stores_left = len(stores)
        start = self._chip.cpu.meter.instructions
        try:
            exact = self._outcome(plan, rows, setup, stream, translates=False)
        finally:
            stores = stores[: len(stores) - bus.stores_left]
            bus.stores_left = 0
        if self._chip.cpu.translator.installs and not setup.start.surroundings.calls_python:
            self._compare(plan, self._outcome(plan, rows, setup, stream, translates=True), exact)
        if isinstance(exact, Fault):
            raise exact
        forms = [argument.form for argument in plan.in_place if argument.form.role is Role.OUTPUT]
        outputs = [range(form.within[1], form.within[1] + form.nbytes) for form in forms if form.within[0] is None]
        in_rows = np.searchsorted(start + exact["instructions"].cumsum(), stores["clock"])
        if found := overruns.find(stores, in_rows * (not stream), self._image, plan.function.address, outputs):
            fault = self._image.fault(found.cause, int(stores["site"][found.store]), plan.function, self._target)
            fault.row = int(in_rows[found.store])
            raise fault

    def trace(self, plan: Plan, rows: Array, setup: Setup, stream: bool, room: int) -> Trace | None:
        """None if the rows fault, or run more instructions than there is `room` for."""
        cpu = self._chip.cpu
        bus = cpu.machine.bus
        entries = np.empty((room + 1, ENTRY_WORDS), np.uint32)
        bus.trace = address_of(entries)
        bus.trace_left = len(entries)
        bus.traced_row = -1
        try:
            outcome = self._outcome(plan, rows, setup, stream, translates=False)
        finally:
            left = bus.trace_left
            bus.trace_left = 0
        if isinstance(outcome, Fault) or not left:
            return None
        buffers = self._batches.program(plan, setup.constants, setup.start.surroundings).buffers
        addresses = {argument: buffer.address for argument, buffer in zip(plan.buffers, buffers, strict=True)}
        homes = [Home(VALUE_OFFSET + 4 * n, 4, cpu.isa.registers[str(word)]) for n, word in enumerate(plan.value_words)]
        outputs = [argument for argument in plan.arguments if argument.form.role is Role.OUTPUT]
        homes += [Home(output.offset, output.form.nbytes, None, plan.address(output, addresses)) for output in outputs]
        instructions = {i.address: i for block in cpu.code.blocks.values() for i in block.instructions}
        return Trace(entries[:-left], instructions, cpu.isa, homes)

    def try_uncleared(self, plan: Plan, rows: Array, setup: Setup, stream: bool, results: Array) -> None:
        """Raise a Fault if the results depend on a variable that start-up code has left as it found it."""
        memory, start = self._chip.cpu.memory, setup.start
        left = start.surroundings.uncleared

        def first_change(bytes_: Array) -> int | None:
            noisy = replace(setup, start=replace(start, ram=uncleared.with_noise(start.ram, bytes_)))
            self._chip.load(noisy.start)
            outcome = self._outcome(plan, rows, noisy, stream, translates=bool(self._chip.cpu.machine.translates))
            self._chip.load(start)
            if isinstance(outcome, Fault):
                return outcome.row
            return next(iter(np.flatnonzero((_values(outcome) != _values(results)).any(1)).tolist()), None)

        def part_of(variable: Symbol) -> Array:
            bytes_: Array = np.zeros_like(left.bytes_)
            first = memory.offset_of(variable.address) - memory.flash_bytes
            bytes_[first : first + variable.size] = left.bytes_[first : first + variable.size]
            return bytes_

        variables = self._image.variables()
        if left.first_read:
            row: int | None = 0
            culprits = (v for v in variables if v.address <= left.first_read < v.address + v.size)
            what = "the model's state comes from reading"
        elif (row := first_change(left.bytes_)) is not None:
            culprits = (v for v in variables if part_of(v).any() and first_change(part_of(v)) is not None)
            what = "the result depends on"
        else:
            return
        name = next((f"the variable {culprit.source_name}" for culprit in culprits), "memory in .bss")
        fault = self._image.fault(f"{what} {name}, {uncleared.ADVICE}", None, plan.function, self._target)
        fault.row = row or 0
        raise fault

    def _outcome(self, plan: Plan, rows: Array, setup: Setup, stream: bool, translates: bool) -> Array | Fault:
        chip = self._chip
        if stream:
            chip.load(setup.start)
        program = self._batches.program(plan, setup.constants, setup.start.surroundings)
        with self._unnoticed(translates):
            try:
                return self._batches.run_here(program, rows, None if stream else setup.start)
            except Fault as fault:
                chip.cpu.forget_program()
                chip.load(setup.start)
                return fault

    @contextlib.contextmanager
    def _unnoticed(self, translates: bool) -> Iterator[None]:
        """What runs here adds nothing to coverage, to a profile or to the firmware's output."""
        chip, cpu = self._chip, self._chip.cpu
        before = cpu.machine.translates, cpu.machine.reference.work, cpu.meter.cycles, cpu.meter.profile, chip.output
        cpu.machine.translates = translates
        cpu.meter.profile = 0
        chip.output = bytearray()
        cpu.code.set_counting(False)
        try:
            yield
        finally:
            cpu.code.set_counting(True)
            cpu.machine.translates, cpu.machine.reference.work, cpu.meter.cycles, cpu.meter.profile, chip.output = (
                before
            )

    def _compare(self, plan: Plan, fast: Array | Fault, exact: Array | Fault) -> None:
        if difference := _difference(fast, exact):
            raise HarnessError(
                f"the emulator's two engines disagree on {plan.function.name} in {self._image.name}: {difference}\n"
                "  this is a fault of mcu-harness, not of the firmware; please report it, with the ELF if you can\n"
                "  meanwhile, Emulator(..., translate=False) or MCU_HARNESS_TRANSLATE=0 uses Unicorn alone"
            )


def _difference(fast: Array | Fault, exact: Array | Fault) -> str | None:
    if isinstance(fast, Fault) or isinstance(exact, Fault):
        first, second = (
            f"`{end.cause}` at {end.address or 0:#x} in row {end.row}" if isinstance(end, Fault) else "no fault"
            for end in (fast, exact)
        )
        return None if first == second else f"translated code gives {first}, and Unicorn {second}"
    for name in ("cycles", "instructions", "stack"):
        if len(rows := np.flatnonzero(fast[name] != exact[name])):
            return f"translated code gives {name} = {fast[name][rows[0]]:,}, and Unicorn {exact[name][rows[0]]:,}"
    return None if np.array_equal(_values(fast), _values(exact)) else "translated code gives other outputs than Unicorn"


def _values(results: Array) -> Array:
    """The bytes of each row's return value and outputs."""
    return results.view(np.uint8).reshape(len(results), -1)[:, VALUE_OFFSET:]
