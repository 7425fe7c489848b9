"""The emulator as a target: its options, its start-up and its saved states."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from harness.calling.layers import Tap
from harness.calling.plan import Plan, make_plan
from harness.calling.values import Array, has_own_place
from harness.emulator import main_thread, replay, start_up, uncleared
from harness.emulator.audit import Auditor
from harness.emulator.batches import Batches
from harness.emulator.cpu import Blueprint
from harness.emulator.main_thread import MainThread
from harness.emulator.memory_map import memory_map, pico_of
from harness.emulator.pages import PageKind
from harness.emulator.profiler import Profiler
from harness.emulator.system import nvic, places
from harness.emulator.system.chip import State, Surroundings, System
from harness.emulator.system.paths import InterruptPath
from harness.emulator.system.peripherals import Permission
from harness.emulator.system.rules import Register, as_rule
from harness.emulator.system.stubs import make_stub
from harness.emulator.taps import tapped
from harness.errors import Fault, HarnessError
from harness.firmware.boards import Platform, core_at, platform_named
from harness.firmware.chips import fitted, registers_at_reset
from harness.firmware.dwarf import Signature
from harness.firmware.image import Function, Image
from harness.firmware.types import VOID
from harness.isa.trace import Trace
from harness.target.backend import Setup
from harness.target.capability import Capability
from harness.target.device import Costs
from harness.target.listening import Action, step
from harness.target.profile import Coverage, Profile, line_coverage
from harness.target.results import LayerResults
from harness.target.target import Target
from harness.text import as_text

Regions = tuple[int, int] | Sequence[tuple[int, int]]

_NO_ARGUMENTS = np.zeros((1, 0), np.uint8)


class Emulator(Target):
    """Runs the functions of a Cortex-M or RV32 ELF file, and models their cycles.

    `core` is a core, a chip or a board. It, `flash` and `ram` default to what the ELF says;
    the last two are (origin, length) or lists of such pairs.
    A call that takes more than `max_cycles` has hung. `boot` is True to run from reset to main, a function or
    "file.c:line" to run to, or False to skip the start-up code. `registers`, `stubs` and `stub_cycles` hold from
    reset: see `register` and `stub`. `symbols` is the ELF that goes with a .hex or .bin file. `translate=False`
    leaves all code to Unicorn, which gives the same results more slowly.
    """

    @step(Action.OPEN)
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
        stub_cycles: Mapping[str, int] | None = None,
        symbols: str | os.PathLike[str] | None = None,
        translate: bool = True,
    ) -> None:
        if not (isinstance(max_cycles, numbers.Real) and 1 <= max_cycles <= 2**60):
            raise HarnessError(f"max_cycles is a positive number of cycles up to 2**60, got {max_cycles!r}")
        if not all(given is None or isinstance(given, Mapping) for given in (registers, stubs)):
            raise HarnessError("registers and stubs are dicts, such as {0x40021000: 2} and {'HAL_Delay': None}")
        if not (
            stub_cycles is None or (isinstance(stub_cycles, Mapping) and stub_cycles.keys() <= (stubs or {}).keys())
        ):
            raise HarnessError(f"stub_cycles maps names that are in stubs= to their cycles, got {stub_cycles!r}")
        image = Image(elf, symbols)
        image.architecture.check_emulable()
        chosen = image.architecture.core() if core is None else fitted(core_at(core), image)
        if core is None and chosen.cpu == "cortex-m0" and pico_of(image):  # an ELF may name only the architecture
            chosen = core_at("cortex-m0plus")
        image.architecture.check_core(chosen)
        name = f"{chosen.name if core is None else platform_named(core).name}@emulator"
        has = {each for each in Capability if each is not Capability.CYCLES or chosen.is_modelled}
        translate = translate and os.environ.get("MCU_HARNESS_TRANSLATE") != "0"
        per_cycle = (1e-9 if chosen.flash.wait_states else 4e-10) if translate else 5e-9
        super().__init__(image, name, chosen.cycle_source, has, Costs(per_cycle))
        self.core = chosen.name
        self.modelled = chosen
        layout = memory_map(image, chosen, flash, ram)
        blueprint = Blueprint(image, chosen, layout, int(max_cycles), bool(translate))
        self._chip: System = System(blueprint)
        self._batches: Batches = Batches(self._chip, blueprint, image, name)
        self._auditor: Auditor = Auditor(self._batches, self._chip, image, name)
        self._main: MainThread = MainThread(self._chip, self._batches, image)
        self._open_profiles: int = 0  # a failed budget takes one inside the user's
        self._state: State | None = None  # a saved state that equals the present one, if there is any
        self._running: bool = False
        self._chip.around.registers.values.update(registers_at_reset(chosen))
        self._chip.around.registers.rules = None if registers is None else {}
        for address, rule in (registers or {}).items():
            self.register(address, rule)
        for function, result in (stubs or {}).items():
            self.stub(function, result, cycles=(stub_cycles or {}).get(function))
        self._start_up(boot)
        self._running = False
        self._follow_flash_controller()
        self.mark()

    @classmethod
    def open(cls, elf: Path, platform: Platform, options: dict[str, Any]) -> Self:
        return cls(elf, **(options | {"core": platform} if platform.core else options))

    @step(Action.CHANGE)
    def run_to(self, place: str) -> None:
        with self.lock:
            self._check_main()
            self._run_on(places.addresses(self.image, place), None, f"on the way to {place}")

    @step(Action.CHANGE)
    def run_for(self, cycles: float) -> None:
        with self.lock:
            self._check_main()
            count = self._cycles(cycles, "cycles")
            self._run_on((), count, f"while running for {count:,} cycles")

    @step(Action.CHANGE)
    def interrupt(self, handler: str | int) -> None:
        with self.lock:
            self._check_idle()
            number = places.exception_of(self._chip, self.image, handler)
            self._state = None
            self._chip.around.registers.nvic.pending |= 1 << number
            self._chip.around.is_in_service = self._chip.around.has_started

    @step(Action.CHANGE)
    def register(self, address: int, rule: Any) -> None:
        with self.lock:
            self._check_idle()
            checked, memory = as_rule(address, rule), self._chip.cpu.memory
            if memory.shares_page_with_memory(address):
                raise HarnessError(f"{address:#010x} is memory, not a peripheral's register; set it with write()")
            memory.map_devices(address, address + 4)
            registers, self._state = self._chip.around.registers, None
            registers.rules = {**(registers.rules or {}), int(address): checked}
            registers.guesses = {at: guess for at, guess in registers.guesses.items() if at != address}

    @step(Action.CHANGE)
    def stub(self, function: str, result: Any = None, *, cycles: int | None = None) -> None:
        with self.lock:
            self._check_idle()
            stub = make_stub(self.expressions(), function, result, cycles)
            around = self._chip.around
            self._state = None
            self._chip.surround(replace(around, stubs={**around.stubs, stub.address: stub}))

    @property
    def start_up_rules(self) -> dict[int, Register]:
        """The rules that start-up has worked out, as `registers=` would take them."""
        self.check_open()
        return dict(sorted(self._chip.around.registers.guesses.items()))

    def stack_depths(self) -> dict[str, int]:
        with self.lock:
            self.check_open()
            chips = [self._chip, *self._batches.copies.chips]
            return {name: max(chip.stacks.deepest.get(name, 0) for chip in chips) for name in self._chip.stacks.deepest}

    def take_output(self) -> str:
        if self.closed:
            return ""
        text = self.output
        self._chip.output.clear()
        return text

    @property
    def output(self) -> str:
        """What the firmware has printed through semihosting."""
        self.check_open()
        return as_text(self._chip.output)

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        profile = Profile(self.image, str(self.unit), self.cycle_source)
        with self.lock:
            self._check_idle()
            cpu = self._chip.cpu
            profiler = cpu.profiler or Profiler(self.image, cpu.code, cpu.meter.cycles, cpu.fail)
            cpu.set_profiler(profiler)
            before = profiler.samples()
            self._open_profiles += 1
        try:
            yield profile
        finally:
            with self.lock:
                profile.samples = profiler.samples() - before
                self._open_profiles -= 1
                if not self._open_profiles:
                    cpu.set_profiler(None)

    @contextlib.contextmanager
    def tapping(self, taps: Sequence[Tap], layers: Sequence[LayerResults]) -> Iterator[None]:
        with self.lock:
            self._check_idle()
            with tapped(self._chip.cpu, taps, layers):
                yield

    def coverage(self) -> Coverage:
        with self.lock:
            self.check_open()
            return line_coverage(self.image, self._batches.runs())

    def release(self) -> None:
        del self._chip, self._main, self._batches, self._auditor, self._state, self._reset_point

    def forget_branches(self) -> None:
        with self.lock:
            self.check_open()
            self._batches.forget_seen()

    def branch_constants(self) -> set[int]:
        with self.lock:
            return self._chip.cpu.code.constants()

    def _start_up(self, boot: bool | str) -> None:
        image = self.image
        self._running = True
        main = image.address_of("main")
        reset = image.vectors[1] if image.vectors else None
        if isinstance(boot, str) and reset is None:
            lacking = "vector table" if image.traits.has_vector_table else "start-up code"
            raise HarnessError(f"{self.firmware} has no {lacking}, so it cannot run from reset; leave out boot=")
        start_up.power_on(self._chip, image)
        # Where the compiler has merged main into the reset handler, there is no place to stop.
        to_main = bool(boot) and reset is not None and main is not None and not image.debug.inlined("main", reset)
        if reset is not None and (isinstance(boot, str) or to_main):
            self._main.reset()
            stops = places.addresses(image, boot) if isinstance(boot, str) else [main or 0]
            try:
                self._main.run(stops, None, f"on the way to {boot if isinstance(boot, str) else 'main'}")
            except Fault as fault:
                can_stub = fault.function and image.function_at(fault.address or 0) != image.function_at(reset)
                skip = f"stubs={{{fault.function!r}: 0}} skips that function, and " if can_stub else ""
                fault.args = (f"{fault}\n  {skip}boot=False loads the data and skips the start-up code",)
                raise
            return
        if image.needs_start_up:
            raise HarnessError(
                f"only the start-up code of {self.firmware} can give its variables their values, as its linker has "
                "packed them; leave out boot=False, or name a function to run to with boot="
            )
        start_up.skip_start_up_code(self._chip, image)
        self._chip.peripherals.access = Permission.START_UP
        for address in image.constructors():
            self._batches.call(make_plan(self._function_at(address), (), None, image.abi), _NO_ARGUMENTS)
        self._chip.peripherals.access = Permission.CALL

    def _check_main(self) -> None:
        self._check_idle()
        if self._chip.around.main is None:
            raise HarnessError(f"{self.firmware} was not run from reset, so there is nothing to run on; use call()")

    def _cycles(self, count: Any, name: str) -> int:
        most = self._chip.cpu.meter.max_cycles
        if isinstance(count, bool) or not (isinstance(count, numbers.Real) and 0 <= float(count) < most):
            raise HarnessError(f"{name} is a number of cycles from 0 to below max_cycles, {most:,}; got {count!r}")
        return int(float(count))

    def _run_on(self, stops: Sequence[int], cycles: int | None, goal: str) -> None:
        self._state = None
        self._running = True
        try:
            self._main.run(stops, cycles, goal)
        except BaseException as error:
            self._recover(error)
            raise
        self._running = False
        self._follow_flash_controller()

    def path_function(self, place: str, arguments: Sequence[object], interrupt: Any, period: Any) -> Function:
        with self.lock:
            self._check_main()
            number = places.exception_of(self._chip, self.image, interrupt)
            stops = frozenset(places.addresses(self.image, place))
            if not all(map(has_own_place, arguments)):
                raise HarnessError(f"the path to {place} takes no arguments; give each Input and Output its at=")
            if not self._chip.around.registers.nvic.enabled >> number & 1:
                raise HarnessError(
                    f"{self.firmware} has not enabled {nvic.name_of(number)} yet; first let it run to where it waits "
                    "for that interrupt, with boot=, run_to() or run_for()"
                )
            cycles = None if period is None else self._cycles(period, "period")
            return InterruptPath(place, self._chip.path_start, Signature(VOID, ()), stops, number, cycles)

    def _follow_flash_controller(self) -> None:
        cpu = self._chip.cpu
        if cpu.core.chip:
            cpu.follow_flash_controller(self._chip.around.registers.values)
            self.modelled = cpu.core
            self.cycle_source = cpu.core.cycle_source

    def _function_at(self, address: int) -> Function:
        symbol = self.image.function_at(address)
        return Function(symbol.display_name if symbol else f"{address:#x}", address, None)

    def run_rows(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        self._check_idle()
        if replay.recorder:
            start, constants = (setup.start, setup.constants) if setup else (self.save_state(), None)
            replay.recorder(
                replay.RepeatableRows(self._chip, self._batches, self.image, plan, rows, start, constants, stream)
            )
        try:
            self._running = True
            if setup is None:
                self._state = None
                if self._chip.around.uncleared is None:
                    results = self._batches.call(plan, rows)
                else:
                    with self._main.setting_up():
                        results = self._batches.call(plan, rows)
                self._follow_flash_controller()
            else:
                with self._starting_from(setup.start, stream):
                    results = self._batches.predict(plan, rows, setup, stream, self.searching)
                    self._auditor.sample(plan, rows, setup, stream, results)
                    if plan.dead_stack and setup.start.surroundings.uncleared:
                        self._auditor.try_uncleared(plan, rows, setup, stream, results)
        except BaseException as error:  # Ctrl-C too leaves the firmware halfway
            self._recover(error)
            raise
        self._running = False
        self._note_use(setup.start.surroundings if setup else self._chip.around)
        return results

    def audit_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool) -> None:
        self._check_idle()
        try:
            self._running = True
            with self._starting_from(setup.start, stream):
                self._auditor.examine(plan, rows, setup, stream)
        except BaseException as error:
            self._recover(error)
            raise
        self._running = False

    def trace_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool, room: int) -> Trace | None:
        self._check_idle()
        try:
            self._running = True
            with self._starting_from(setup.start, stream):
                trace = self._auditor.trace(plan, rows, setup, stream, room)
        except BaseException as error:
            self._recover(error)
            raise
        self._running = False
        return trace

    @contextlib.contextmanager
    def _starting_from(self, start: State, changes_it: bool) -> Iterator[None]:
        """Run a model's rows, and return to the present state unless that fails."""
        present = self._state or self._chip.save()
        self._state = None
        if start is not present:
            self._chip.load(start)
        yield
        if changes_it or start is not present:
            self._chip.load(present)
        self._state = present

    def _recover(self, error: BaseException) -> None:
        self._running = False
        self._batches.stubs_run.clear()
        self._batches.python_seconds = 0.0
        self._batches.recover(interrupted=not isinstance(error, Fault))
        self._state = None
        self.reset()

    def submit_rows(self, executor: Executor, plan: Plan, rows: Array, setup: Setup) -> Callable[[], Array | None]:
        started = self._batches.submit(executor, plan, rows, setup)

        def wait() -> Array | None:
            results = started()
            self._note_use(setup.start.surroundings)
            if results is not None:
                with self._starting_from(setup.start, False):
                    self._auditor.sample(plan, rows, setup, False, results, elsewhere=True)
            return results

        return wait

    def _note_use(self, around: Surroundings) -> None:
        """What the last run has used. The linker script's reserve is the main stack's, and says nothing of a task's."""
        batches = self._batches
        reserved = self.image.stack_reserved
        self.last_run.heap_bytes = batches.heap_bytes
        self.last_run.stack_room = None if reserved is None or around.has_tasks else reserved - batches.stack_above
        self.last_run.extra_seconds = batches.python_seconds
        batches.python_seconds = 0.0
        if batches.stubs_run or self.last_run.stubs:
            self.last_run.stubs = {
                stub.name: stub.cycles for at, stub in around.stubs.items() if at in batches.stubs_run
            }
            batches.stubs_run.clear()

    def read_memory(self, address: int, size: int) -> bytes:
        if self._chip.peripherals.are_settings(address, size):
            return self._chip.peripherals.read_settings(address, size)
        return self._chip.cpu.memory.read_checked(address, size)

    def write_memory(self, address: int, data: bytes) -> None:
        self._state = None
        if self._chip.peripherals.are_settings(address, len(data)):
            self._chip.peripherals.write_settings(address, data)
        else:
            self._chip.cpu.memory.write_checked(address, data)
            self._chip.peripherals.note_filled(address, len(data))
            if (before := self._chip.around.uncleared) and self._chip.cpu.memory.kind(address) == PageKind.RAM:
                self._chip.around.uncleared = uncleared.after_write(before, self._chip.cpu, address, len(data))

    def assumptions(self) -> list[str]:
        around = self._chip.around
        rules = around.registers.rules
        return [
            *sorted(stub.description for stub in around.stubs.values() if not stub.is_guess),
            *(f"register {address:#010x}: {rule!r}" for address, rule in sorted((rules or {}).items())),
            *([] if rules is None else ["other peripherals act as RAM"]),
        ]

    def guesses(self) -> list[str]:
        self.check_open()
        return main_thread.described(self._chip)

    def _check_idle(self) -> None:
        self.check_open()
        if self._running:
            raise HarnessError("a stub or a register's callback may only read and write; the firmware is still running")

    def save_state(self) -> State:
        self._check_idle()
        if self._state is None:
            self._state = self._chip.save()
        return self._state

    def load_state(self, state: State) -> None:
        self._check_idle()
        if state is not self._state:
            self._state = None
            self._chip.load(state)
            self._state = state
            self._follow_flash_controller()
