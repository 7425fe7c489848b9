"""The emulator as a target: the class that users open, which hands each job to a module beside this one."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from harness.calling.layers import Tap
from harness.calling.plan import Plan
from harness.calling.values import Array, has_own_place
from harness.emulator import boot as booting
from harness.emulator import guessing, opening, replay, reruns, uncleared, uncleared_check
from harness.emulator.audit import Auditor
from harness.emulator.batches import Batches, ModelRows
from harness.emulator.coverage import coverage_of
from harness.emulator.cpu import Blueprint
from harness.emulator.main_thread import MainThread
from harness.emulator.memory_map import memory_map
from harness.emulator.pages import PageKind
from harness.emulator.present import PresentState
from harness.emulator.profiler import Profiler
from harness.emulator.system import nvic, places
from harness.emulator.system.chip import State, System
from harness.emulator.system.paths import InterruptPath
from harness.emulator.system.rules import Register, as_rule
from harness.emulator.system.stubs import make_stub
from harness.emulator.taps import tapped
from harness.errors import Fault, HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.firmware.chips import registers_at_reset
from harness.firmware.dwarf import Signature
from harness.firmware.image import Function, Image
from harness.firmware.types import VOID
from harness.isa.trace import Trace
from harness.target.backend import Setup
from harness.target.capability import Capability
from harness.target.listening import Action, step
from harness.target.profile import Coverage, Profile
from harness.target.results import LayerResults
from harness.target.target import Target
from harness.text import as_text

Regions = tuple[int, int] | Sequence[tuple[int, int]]


class Emulator(Target):
    """Runs the functions of a Cortex-M or RV32 ELF file, and models their cycles.

    `core` is a core, a chip or a board. It, `flash` and `ram` default to what the ELF says;
    the last two are (origin, length) or lists of such pairs.
    A call that takes more than `max_cycles` has hung. `boot` is True to run from reset to main, a function or
    "file.c:line" to run to, or False to load the data and run only the constructors. `registers`, `stubs` and
    `stub_cycles` hold from reset: see `register` and `stub`. `symbols` is the ELF that goes with a .hex or .bin file.
    `translate=False` leaves all code to Unicorn, which gives the same results more slowly.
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
        opening.check_types(max_cycles, registers, stubs, stub_cycles)
        image = Image(elf, symbols)
        chosen = opening.core_for(image, core)
        translate = opening.translates(translate)
        name = f"{chosen.name if core is None else platform_named(core).name}@emulator"
        has = {each for each in Capability if each is not Capability.CYCLES or chosen.is_modelled}
        super().__init__(image, name, chosen.cycle_source, has, opening.costs_of(chosen, translate))
        self.core = chosen.name
        self.modelled = chosen
        blueprint = Blueprint(image, chosen, memory_map(image, chosen, flash, ram), int(max_cycles), translate)
        self._chip: System = System(blueprint)
        self._present: PresentState = PresentState(self._chip)
        self._batches: Batches = Batches(self._chip, blueprint, name)
        self._auditor: Auditor = Auditor(self._batches)
        self._main: MainThread = MainThread(self._batches)
        self._is_running: bool = False

        self._chip.around.registers.values.update(registers_at_reset(chosen))
        self._chip.around.registers.rules = None if registers is None else {}
        for address, rule in (registers or {}).items():
            self.register(address, rule)
        for function, result in (stubs or {}).items():
            self.stub(function, result, cycles=(stub_cycles or {}).get(function))
        self._is_running = True
        booting.start(self._chip, self._main, self._batches, image, boot)
        self._is_running = False
        self._follow_flash_controller()
        self.mark()

    @classmethod
    def open(cls, elf: Path, platform: Platform, options: dict[str, Any]) -> Self:
        return cls(elf, **(options | {"core": platform} if platform.core else options))

    @step(Action.RUN_TO)
    def run_to(self, place: str) -> None:
        with self.lock:
            self._check_main()
            self._run_on(places.addresses(self.image, place), None, f"on the way to {place}")

    @step(Action.RUN_FOR)
    def run_for(self, cycles: float) -> None:
        with self.lock:
            self._check_main()
            count = opening.cycle_count(cycles, "cycles", self._chip.cpu.meter.max_cycles)
            self._run_on((), count, f"while running for {count:,} cycles")

    @step(Action.CHANGE)
    def interrupt(self, handler: str | int) -> None:
        with self.lock:
            self._check_idle()
            number = places.exception_of(self._chip, self.image, handler)
            self._present.saved = None
            self._chip.around.registers.nvic.pending |= 1 << number
            self._chip.around.raised_at = self._chip.around.clock
            self._chip.around.is_in_service = self._chip.around.has_started

    @step(Action.CHANGE)
    def register(self, address: int, rule: Any) -> None:
        with self.lock:
            self._check_idle()
            checked = as_rule(address, rule)
            memory = self._chip.cpu.memory
            if memory.shares_page_with_memory(address):
                raise HarnessError(f"{address:#010x} is memory, not a peripheral's register; set it with write()")
            memory.map_devices(address, address + 4)
            self._present.saved = None
            registers = self._chip.around.registers
            registers.rules = {**(registers.rules or {}), int(address): checked}
            registers.guesses = {at: guess for at, guess in registers.guesses.items() if at != address}

    @step(Action.CHANGE)
    def stub(self, function: str, result: Any = None, *, cycles: int | None = None) -> None:
        with self.lock:
            self._check_idle()
            stub = make_stub(self.expressions(), function, result, cycles)
            around = self._chip.around
            self._present.saved = None
            self._chip.surround(replace(around, stubs={**around.stubs, stub.address: stub}))

    @property
    def start_up_rules(self) -> dict[int, Register]:
        """The rules that start-up has worked out, as `registers=` would take them."""
        self.check_open()
        return dict(sorted(self._chip.around.registers.guesses.items()))

    def stack_depths(self) -> dict[str, int]:
        with self.lock:
            self.check_open()
            chips = self._batches.chips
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
            profiler.users += 1
        try:
            yield profile
        finally:
            with self.lock:
                profile.samples = profiler.samples() - before
                profiler.users -= 1
                if not profiler.users:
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
            return coverage_of(self.image, (chip.cpu.code for chip in self._batches.chips))

    def release(self) -> None:
        del self._chip, self._main, self._batches, self._auditor, self._present, self._reset_point

    def forget_branches(self) -> None:
        with self.lock:
            self.check_open()
            for chip in self._batches.chips:
                chip.cpu.code.forget_seen()

    def branch_constants(self) -> set[int]:
        with self.lock:
            return self._chip.cpu.code.constants()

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
            max_cycles = self._chip.cpu.meter.max_cycles
            cycles = None if period is None else opening.cycle_count(period, "period", max_cycles)
            return InterruptPath(place, self._chip.path_start, Signature(VOID, ()), stops, number, cycles)

    def run_rows(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        self._check_idle()
        if replay.recorder:
            start = setup.start if setup else self.save_state()
            constants = setup.constants if setup else None
            replay.recorder(replay.RepeatableRows(self._batches, plan, rows, start, constants, stream))
        if setup is None:
            return self._call(plan, rows)
        run = ModelRows(plan, rows, setup, stream)
        with self._running(), self._present.visiting(setup.start, changes_it=stream):
            results = self._batches.predict(run, self.searching)
            self._auditor.sample(run, results)
            if plan.dead_stack and setup.start.surroundings.uncleared:  # only a check's reruns dirty the stack
                uncleared_check.check(self._batches, run, results)
        self._batches.report_use(self.last_run, setup.start.surroundings)
        return results

    def audit_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool) -> None:
        with self._running(), self._present.visiting(setup.start, changes_it=stream):
            self._auditor.examine(ModelRows(plan, rows, setup, stream))

    def trace_rows(
        self, plan: Plan, rows: Array, setup: Setup, *, stream: bool, room: int, repeats: int = 0
    ) -> Trace | None:
        with self._running(), self._present.visiting(setup.start, changes_it=stream):
            return reruns.trace(self._batches, ModelRows(plan, rows, setup, stream), room, repeats)

    def submit_rows(self, executor: Executor, plan: Plan, rows: Array, setup: Setup) -> Callable[[], Array | None]:
        run = ModelRows(plan, rows, setup, stream=False)
        started = self._batches.submit(executor, run)

        def wait() -> Array | None:
            results = started()
            self._batches.report_use(self.last_run, setup.start.surroundings)
            if results is not None:
                with self._present.visiting(setup.start, changes_it=False):
                    self._auditor.sample(run, results, elsewhere=True)
            return results

        return wait

    def read_memory(self, address: int, size: int) -> bytes:
        if self._chip.peripherals.are_settings(address, size):
            return self._chip.peripherals.read_settings(address, size)
        return self._chip.cpu.memory.read_checked(address, size)

    def write_memory(self, address: int, data: bytes) -> None:
        chip = self._chip
        self._present.saved = None
        if chip.peripherals.are_settings(address, len(data)):
            chip.peripherals.write_settings(address, data)
            return
        chip.cpu.memory.write_checked(address, data)
        chip.peripherals.note_filled(address, len(data))
        if chip.around.uncleared and chip.cpu.memory.kind(address) == PageKind.RAM:
            chip.around.uncleared = uncleared.after_write(chip.around.uncleared, chip.cpu, address, len(data))

    def assumptions(self) -> list[str]:
        around = self._chip.around
        lines = sorted(stub.description for stub in around.stubs.values() if not stub.is_guess)
        if around.registers.rules is not None:
            lines += [f"register {address:#010x}: {rule!r}" for address, rule in sorted(around.registers.rules.items())]
            lines.append("other peripherals act as RAM")
        return lines

    def guesses(self) -> list[str]:
        self.check_open()
        return guessing.described(self._chip)

    def save_state(self) -> State:
        self._check_idle()
        return self._present.save()

    def load_state(self, state: State) -> None:
        self._check_idle()
        self._present.load(state)
        self._follow_flash_controller()

    def _call(self, plan: Plan, rows: Array) -> Array:
        """Run a plain call. It does the work of `_running` itself, as a with block would add a tenth to its time."""
        self._present.saved = None
        self._is_running = True
        try:
            if self._chip.around.uncleared is None:
                results = self._batches.call(plan, rows)
            else:
                with self._main.tracking_uncleared():
                    results = self._batches.call(plan, rows)
            self._follow_flash_controller()
        except BaseException as error:
            self._recover(error)
            raise
        self._is_running = False
        self._batches.report_use(self.last_run, self._chip.around)
        return results

    def _run_on(self, stops: Sequence[int], cycles: int | None, goal: str) -> None:
        self._present.saved = None
        clock_before = self._chip.around.clock
        slept_before = self._chip.around.slept
        with self._running():
            self._main.run(stops, cycles, goal)
        self._follow_flash_controller()
        around = self._chip.around
        elapsed = around.clock - clock_before
        if cycles is not None:  # how far the last basic block passes the time is chance
            elapsed = min(elapsed, cycles)
        self.last_run.awake_cycles = elapsed - (around.slept - slept_before)
        self.last_run.latency_cycles = None if around.raised_at is None else around.clock - around.raised_at

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Mark the firmware as running, and reset it if the with block raises."""
        self._check_idle()
        self._is_running = True
        try:
            yield
        except BaseException as error:  # Ctrl-C too leaves the firmware halfway
            self._recover(error)
            raise
        self._is_running = False

    def _recover(self, error: BaseException) -> None:
        self._is_running = False
        self._batches.recover(interrupted=not isinstance(error, Fault))
        self._present.saved = None
        self.reset()

    def _follow_flash_controller(self) -> None:
        """Count cycles with the wait states and caches that the firmware has set up by now."""
        cpu = self._chip.cpu
        if cpu.core.chip:
            cpu.follow_flash_controller(self._chip.around.registers.values)
            self.modelled = cpu.core
            self.cycle_source = cpu.core.cycle_source

    def _check_idle(self) -> None:
        self.check_open()
        if self._is_running:
            raise HarnessError("a stub or a register's callback may only read and write; the firmware is still running")

    def _check_main(self) -> None:
        self._check_idle()
        if self._chip.around.main is None:
            raise HarnessError(f"{self.firmware} was not run from reset, so there is nothing to run on; use call()")
