"""The emulator as a target: start-up, saved states and calls."""

import contextlib
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.calling.plan import Plan, make_plan
from harness.calling.values import Array
from harness.emulator import copies, places, polling
from harness.emulator.chip import Chip, State
from harness.emulator.faults import explain
from harness.emulator.feeds import Feed
from harness.emulator.memory_map import memory_map
from harness.emulator.program import Program, make_program
from harness.emulator.records import Stopped
from harness.emulator.rules import as_rule
from harness.emulator.stubs import make_stub
from harness.errors import Fault, HarnessError
from harness.firmware.boards import Platform, core_at, platform_named
from harness.firmware.image import Function, Image
from harness.profile import Coverage, Profile, line_coverage
from harness.target import Costs, Setup, Target, as_text

Regions = tuple[int, int] | Sequence[tuple[int, int]]

_NO_ARGUMENTS = np.zeros((1, 0), np.uint8)
_MAX_PROGRAMS = 64


class Emulator(Target):
    """Runs the functions of a Cortex-M or RV32 ELF file in Unicorn, and models their cycles.

    `core`, `flash` and `ram` default to what the ELF says; the last two are (origin, length) or lists of such pairs.
    A call that takes more than `max_cycles` has hung. `boot` is True to run from reset to main, a function or
    "file.c:line" to run to, or False to skip the start-up code. `registers` and `stubs` hold from reset: see
    `register` and `stub`. `symbols` is the ELF that goes with a .hex or .bin file.
    """

    def __init__(
        self,
        elf: str | os.PathLike[str],
        *,
        core: str | Platform | None = None,
        flash: Regions | None = None,
        ram: Regions | None = None,
        max_cycles: int = 1_000_000_000,
        boot: bool | str = True,
        registers: Mapping[int, Any] | None = None,
        stubs: Mapping[str, Any] | None = None,
        symbols: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(max_cycles, numbers.Real) and 1 <= max_cycles <= 2**60):
            raise HarnessError(f"max_cycles is a positive number of cycles up to 2**60, got {max_cycles!r}")
        if not all(given is None or isinstance(given, Mapping) for given in (registers, stubs)):
            raise HarnessError("registers and stubs are dicts, such as {0x40021000: 2} and {'HAL_Delay': None}")
        image = Image(elf, symbols)
        image.architecture.check_emulable()
        chosen = image.architecture.core() if core is None else core_at(core)
        image.architecture.check_core(chosen)
        name = f"{chosen.name if core is None else platform_named(core).name}@emulator"
        has = {"instructions", "emulator"} | ({"cycles"} if chosen.is_modelled else set())
        super().__init__(image, name, chosen.cycle_source, has, Costs())
        self.core = chosen.name
        options = chosen, memory_map(image, flash, ram), int(max_cycles)
        self._engine: Chip = Chip(image, *options)
        self._copies: copies.Copies = copies.Copies(partial(Chip, image.without_debug(), *options))
        self._row_seconds: dict[Plan, float] = {}  # nominal, as each model last ran
        self._packed: tuple[Setup, Program, bytes] | None = None  # the model that an executor was last given
        self._programs: dict[tuple[Plan, bytes, int], Program] = {}
        self._state: State | None = None  # a saved state that equals the present one, if there is any
        self._running: bool = False
        self._engine.around.registers.rules = None if registers is None else {}
        for address, rule in (registers or {}).items():
            self.register(address, rule)
        for function, result in (stubs or {}).items():
            self.stub(function, result)
        self._start_up(boot)
        self.mark()

    def run_to(self, place: str) -> None:
        with self._lock:
            self._check_idle()
            if self._engine.around.main is None:
                raise HarnessError(f"{self.firmware} was not run from reset, so there is nothing to run on; use call()")
            stops = places.addresses(self.image, place)
            try:
                self._run_main(stops, place)
            except BaseException as error:
                self._recover(error)
                raise

    def register(self, address: int, rule: Any) -> None:
        with self._lock:
            self._check_idle()
            checked, memory = as_rule(address, rule), self._engine.memory
            if memory.permissions(address):
                raise HarnessError(f"{address:#010x} is memory, not a peripheral's register; set it with write()")
            memory.map_devices(address, address + 4)
            registers, self._state = self._engine.around.registers, None
            registers.rules = {**(registers.rules or {}), int(address): checked}

    def stub(self, function: str, result: Any = None) -> None:
        with self._lock:
            self._check_idle()
            stub, around, self._state = make_stub(self._expressions(), function, result), self._engine.around, None
            self._engine.surround(replace(around, stubs={**around.stubs, stub.address: stub}))

    def take_output(self) -> str:
        if self.closed:
            return ""
        text = self.output
        self._engine.output.clear()
        return text

    @property
    def output(self) -> str:
        """What the firmware has printed through semihosting."""
        self._check_open()
        return as_text(self._engine.output)

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        profile = Profile(self.image, str(self.unit), self.cycle_source)
        with self._lock:
            self._check_idle()
            engine = self._engine
            before = engine.start_profile(self.image)
        try:
            yield profile
        finally:
            with self._lock:
                profile.samples = engine.end_profile() - before

    def coverage(self) -> Coverage:
        with self._lock:
            self._check_open()
            return line_coverage(
                self.image, sum((chip.edges.runs() for chip in self._copies.chips), self._engine.edges.runs())
            )

    def _release(self) -> None:
        del self._engine, self._copies, self._programs, self._state, self._reset_point

    def forget_branches(self) -> None:
        with self._lock:
            self._check_open()
            self._engine.edges.forget_counts()

    def branch_constants(self) -> set[int]:
        with self._lock:
            return self._engine.edges.constants()

    def _start_up(self, boot: bool | str) -> None:
        engine, image = self._engine, self.image
        main = image.address_of("main")
        reset = image.vectors[1] if image.vectors else None
        if isinstance(boot, str) and reset is None:
            lacking = "start-up code" if image.architecture.is_riscv else "vector table"
            raise HarnessError(f"{self.firmware} has no {lacking}, so it cannot run from reset; leave out boot=")
        # Where the compiler has merged main into the reset handler, there is no place to stop.
        to_main = bool(boot) and reset is not None and main is not None and not image.debug.inlined("main", reset)
        if reset is not None and (isinstance(boot, str) or to_main):
            engine.set_register("sp", engine.memory.layout.stack_top)
            engine.set_register(engine.isa.link, engine.main_end | engine.isa.code_bit)
            engine.around.main = engine.thread_at(reset)
            place = boot if isinstance(boot, str) else "main"
            try:
                self._run_main(places.addresses(image, boot) if isinstance(boot, str) else [main or 0], place)
            except Fault as fault:
                fault.args = (f"{fault}\n  boot=False loads the data and skips the start-up code",)
                raise
            return
        for section in image.sections:
            engine.memory.write(section.address, section.data)
        engine.isa.skip_start_up(engine.uc, engine.memory.write, image)
        engine.place_stack(engine.memory.layout.stack_top)
        for address in image.constructors():
            self._execute(make_plan(self._function_at(address), (), None, image.abi), _NO_ARGUMENTS)

    def _run_main(self, stops: list[int], place: str) -> None:
        engine, schedulers = self._engine, places.schedulers(self.image)
        self._state, self._running = None, True
        try:
            reached = engine.run_main({*stops, *schedulers})
        except Stopped as stopped:
            fault = self._fault(stopped, self._function_at(self.image.vectors[1] if self.image.vectors else 0))
            fault.args = (f"{fault}\n  on the way to {place}",)
            raise fault from None
        finally:
            self._running = False
        if reached in schedulers and reached not in stops:
            raise HarnessError(
                f"{self.firmware} starts an RTOS scheduler before {place}, and the emulator does not switch tasks; "
                f'stop before it with boot="{schedulers[reached]}", then call the function that sets the model up'
            )
        if reached == engine.main_end:
            raise HarnessError(f"the reset handler of {self.firmware} returned before {place}; boot=False skips it")

    def _function_at(self, address: int) -> Function:
        symbol = self.image.function_at(address)
        return Function(symbol.display_name if symbol else f"{address:#x}", address, None)

    def _run(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        self._check_idle()
        try:
            if setup is None:
                return self._execute(plan, rows)
            start, constants = setup.start, setup.constants
            present = self._save()
            self._load(start)
            results = self._execute(plan, rows, constants) if stream else self._predict(plan, rows, setup)
            self._state = None if stream else start
            self._load(present)
            return results
        except BaseException as error:  # Ctrl-C too leaves the firmware halfway
            self._recover(error)
            raise

    def _recover(self, error: BaseException) -> None:
        if not isinstance(error, Fault):
            self._engine.forget_code()  # an edge may be only half learnt
            self._copies.chips.clear()
        for chip in (self._engine, *self._copies.chips):
            chip.forget_program()
        self._state = None
        self.reset()

    def _predict(self, plan: Plan, rows: Array, setup: Setup) -> Array:
        """Rows that each start afresh. Once there is enough work, other cores share it."""
        engine, start, threads = self._engine, setup.start, 1
        program = self._program(plan, setup.constants)
        if len(rows) > 1 and not (self.searching or engine.is_profiling or program.feeds):
            if plan not in self._row_seconds:
                return self._predict_after_first(plan, rows, setup)
            threads = self._copies.threads_for(len(rows), len(rows) * self._row_seconds[plan])
        if threads > 1 and (task := copies.task_for(engine, program, setup.constants, start)):
            self._state = None
            try:
                parts = self._copies.run(task, rows, threads, engine, program, start.context)
            except copies.Failed as failed:
                fault = self._fault(failed.stopped, plan.function, failed.chip)
                fault.row += failed.first_row
                raise fault from None
            results = self._joined(plan, program, parts)
        else:
            results = self._execute(plan, rows, setup.constants, start.context)
        if len(self._row_seconds) > _MAX_PROGRAMS:
            self._row_seconds.clear()
        self._row_seconds[plan] = self.costs.per_cycle * (int(results["cycles"][-1]) + 100)
        return results

    def _predict_after_first(self, plan: Plan, rows: Array, setup: Setup) -> Array:
        """The first row tells what one costs."""
        first, heap_bytes = self._predict(plan, rows[:1], setup), self._heap_bytes
        try:
            rest = self._predict(plan, rows[1:], setup)
        except Fault as fault:
            fault.row += 1
            raise
        self._heap_bytes = max(self._heap_bytes or 0, heap_bytes or 0)
        return plan.joined([first, rest])

    def _submit(self, executor: Executor, plan: Plan, rows: Array, setup: Setup) -> Callable[[], Array | None]:
        if self._packed is None or self._packed[0] is not setup:
            present = self._save()
            self._load(setup.start)
            program = self._program(plan, setup.constants)
            task = copies.task_for(self._engine, program, setup.constants, setup.start)
            self._load(present)
            if task is None:
                raise HarnessError(
                    "a model with callbacks, register Inputs or a stack limit must run here; drop executor="
                )
            self._packed = setup, program, self._copies.pack(task)
        _, program, packed = self._packed
        future = executor.submit(copies.run_elsewhere, packed, rows)

        def wait() -> Array | None:
            try:
                part = future.result()
            except Exception as error:
                raise HarnessError(f"the executor failed to run {plan.function.name}: {error!r}") from error
            return None if part is None else self._joined(plan, program, [part])

        weakref.finalize(wait, future.cancel)  # a check that has failed waits for no more
        return wait

    def _joined(self, plan: Plan, program: Program, parts: list[copies.Part]) -> Array:
        self._engine.output += b"".join(part.output for part in parts)
        self._note_memory(program, max(part.heap_bytes for part in parts))
        return plan.joined(part.records for part in parts)

    def _program(self, plan: Plan, constants: bytes) -> Program:
        around = self._engine.around
        key = plan, constants, around.stack_pointer
        if key not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            if around.stack_pointer - plan.stacked_bytes < around.stack_floor:
                raise HarnessError(f"the stack has no room for the arguments of {plan.function.name}")
            self._programs[key] = make_program(plan, constants, self._engine.memory, around.stack_pointer)
        return self._programs[key]

    def _execute(self, plan: Plan, rows: Array, constants: bytes = b"", undo_to: Any = None) -> Array:
        engine, program = self._engine, self._program(plan, constants)
        feeds = {}
        for argument in program.feeds:
            feeds[argument.form.within[1] & -4] = Feed(argument, rows, engine.machine)
        engine.peripherals.feeds = feeds
        self._state, self._running = None, True
        try:
            results = engine.run(program, rows, undo_to)
        except Stopped as stopped:
            raise self._fault(stopped, plan.function) from None
        finally:
            self._running, engine.peripherals.feeds = False, {}
        for feed in feeds.values():
            if not feed.was_read:
                raise HarnessError(f"{plan.function.name} never read {feed.form.name}, so it saw no input; correct at=")
        self._note_memory(program, engine.heap_bytes)
        return results

    def _note_memory(self, program: Program, heap_bytes: int) -> None:
        reserved, used = self.image.stack_reserved, self._engine.memory.layout.stack_top - program.entry_sp
        self._heap_bytes, self._stack_room = heap_bytes, None if reserved is None else reserved - used

    def _fault(self, stopped: Stopped, called: Function, chip: Chip | None = None) -> Fault:
        fault = explain(stopped, chip or self._engine, self.image, called, self.name)
        if fault.cause.startswith("hang"):
            fault.args = (f"{fault}{polling.advice(chip or self._engine, self.image)}",)
        return fault

    def _read(self, address: int, size: int) -> bytes:
        return self._engine.memory.read_checked(address, size)

    def _write(self, address: int, data: bytes) -> None:
        self._state = None
        self._engine.memory.write_checked(address, data)

    def _assumptions(self) -> list[str]:
        around = self._engine.around
        rules = around.registers.rules
        return [
            *sorted(stub.description for stub in around.stubs.values()),
            *(f"register {address:#010x}: {rule!r}" for address, rule in sorted((rules or {}).items())),
            *([] if rules is None else ["other peripherals act as RAM"]),
        ]

    def _check_idle(self) -> None:
        self._check_open()
        if self._running:
            raise HarnessError("a stub or a register's callback may only read and write; the firmware is still running")

    def _save(self) -> State:
        self._check_idle()
        if self._state is None:
            self._state = self._engine.save()
        return self._state

    def _load(self, state: State) -> None:
        self._check_idle()
        if state is not self._state:
            self._state = None
            self._engine.load(state)
            self._state = state
