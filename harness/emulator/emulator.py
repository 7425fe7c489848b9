"""The emulator as a target: start-up, saved states and calls."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from unicorn.arm_const import UC_ARM_REG_SP

from harness.calling.plan import Plan, make_plan
from harness.calling.values import Array
from harness.emulator.edges import Stopped
from harness.emulator.engine import Engine
from harness.emulator.faults import explain
from harness.emulator.memory_map import memory_map
from harness.emulator.program import Program, make_program
from harness.emulator.records import CPACR, FPU_ACCESS, PAGE, READ, WRITE, Stop
from harness.errors import Fault, HarnessError
from harness.firmware.boards import Platform, core_at, platform_named
from harness.firmware.image import Function, Image
from harness.target import Costs, Setup, Target

Regions = tuple[int, int] | Sequence[tuple[int, int]]

_NO_ARGUMENTS = np.zeros((1, 0), np.uint8)
_FIRST_PERIPHERAL = 0x4000_0000
_MAX_REGISTER_PAGES = 256
_MAX_PROGRAMS = 64


@dataclass(frozen=True, eq=False)
class _State:
    ram: Array
    registers: Any


class Emulator(Target):
    """Runs the functions of a Cortex-M ELF file in Unicorn, and models their cycles.

    `core`, `flash` and `ram` default to what the ELF says; the last two are (origin, length) or lists of such pairs.
    A call that takes more than `max_cycles` has hung. `boot=False` skips the image's start-up code.
    """

    def __init__(
        self,
        elf: str | os.PathLike[str],
        *,
        core: str | Platform | None = None,
        flash: Regions | None = None,
        ram: Regions | None = None,
        max_cycles: int = 1_000_000_000,
        boot: bool = True,
    ) -> None:
        if not (isinstance(max_cycles, numbers.Real) and 1 <= max_cycles <= 2**60):
            raise HarnessError(f"max_cycles is a positive number of cycles up to 2**60, got {max_cycles!r}")
        image = Image(elf)
        image.architecture.check_emulable()
        chosen = image.architecture.core() if core is None else core_at(core)
        name = f"{chosen.name if core is None else platform_named(core).name}@emulator"
        has = {"instructions", "emulator"} | ({"cycles"} if chosen.is_modelled else set())
        super().__init__(image, name, chosen.cycle_source, has, Costs())
        self.core = chosen.name
        self._engine: Engine = Engine(image, chosen, memory_map(image, flash, ram), int(max_cycles))
        self._programs: dict[tuple[Plan, bytes], Program] = {}
        self._state: _State | None = None  # a saved state that equals the present one, if there is any
        self._stack_pointer: int = self._engine.memory.layout.stack_top
        self._start_up(boot)
        self.mark()

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                super().close()
                del self._engine, self._programs, self._state, self._reset_point

    def forget_branches(self) -> None:
        with self._lock:
            self._check_open()
            self._engine.edges.forget_counts()

    def branch_constants(self) -> set[int]:
        with self._lock:
            return self._engine.edges.constants()

    def _start_up(self, boot: bool) -> None:
        engine, image = self._engine, self.image
        main = image.address_of("main")
        reset = self._function_at(image.vectors[1]) if image.vectors else None
        # Where the compiler has merged main into the reset handler, there is no place to stop.
        if boot and reset and main is not None and not image.debug.inlines(reset.name, reset.address, "main"):
            self._boot(reset, main)
            self._stack_pointer = engine.register(UC_ARM_REG_SP)
            constructors = []
        else:
            for section in image.sections:
                engine.memory.write(section.address, section.data)
            engine.memory.write(CPACR, FPU_ACCESS.to_bytes(4, "little"))
            constructors = image.constructors()
        engine.machine["stack_floor"] = engine.memory.layout.stack_floor(image, self._stack_pointer)
        for address in constructors:
            self._execute(make_plan(self._function_at(address), (), None, self.image.abi), _NO_ARGUMENTS)

    def _boot(self, reset: Function, main: int) -> None:
        """Run from reset to main. Until then, a peripheral's registers act as RAM."""
        engine, memory = self._engine, self._engine.memory
        power_on, plan = self._save(), make_plan(reset, (), None, self.image.abi)
        pages: list[int] = []
        while True:
            try:
                self._execute(plan, _NO_ARGUMENTS, until=main)
                break
            except Fault as fault:
                stop, page = engine.machine["stop"], int(engine.machine["detail"])
                register = stop in (Stop.BAD_READ, Stop.BAD_WRITE) and page >= _FIRST_PERIPHERAL
                if not register or memory.permissions(page) or len(pages) == _MAX_REGISTER_PAGES:
                    fault.args = (f"{fault}\n  before main; boot=False loads the data and skips the start-up code",)
                    raise
            pages.append(page)
            memory.map(page, page + PAGE, READ | WRITE)
            for page in pages:
                memory.write(page, bytes(PAGE))
            self._programs.clear()
            self._load(power_on)
        if engine.machine["stop"] == Stop.DONE:
            raise HarnessError(f"{reset.name} in {self.image.path.name} returned before main; boot=False skips it")
        for page in pages:
            memory.unmap(page, page + PAGE)

    def _function_at(self, address: int) -> Function:
        symbol = self.image.function_at(address)
        return Function(symbol.name if symbol else f"{address:#x}", address, None)

    def _run(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        try:
            if setup is None:
                return self._execute(plan, rows)
            start, constants = setup.start, setup.constants
            present = self._save()
            self._load(start)
            results = self._execute(plan, rows, constants, None if stream else start.registers)
            self._state = None if stream else start
            self._load(present)
            return results
        except BaseException as error:  # Ctrl-C too leaves the firmware halfway
            if not isinstance(error, Fault):
                self._engine.forget_code()  # an edge may be only half learnt
            self._engine.forget_program()
            self.reset()
            raise

    def _execute(
        self, plan: Plan, rows: Array, constants: bytes = b"", undo_to: Any = None, until: int | None = None
    ) -> Array:
        engine = self._engine
        program = self._programs.get((plan, constants))
        if program is None:
            if len(self._programs) == _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            program = make_program(plan, constants, engine.memory, self._stack_pointer)
            if program.entry_sp < engine.machine["stack_floor"]:
                raise HarnessError(f"the stack has no room for the arguments of {plan.function.name}")
            self._programs[plan, constants] = program
        self._state = None
        try:
            return engine.run(program, rows, undo_to, until)
        except Stopped as stopped:
            raise explain(stopped, engine, self.image, plan.function, self.name) from None

    def _save(self) -> _State:
        if self._state is None:
            self._state = _State(self._engine.memory.ram.copy(), self._engine.uc.context_save())
        return self._state

    def _load(self, state: _State) -> None:
        if state is not self._state:
            self._state = None
            self._engine.memory.ram[:] = state.ram
            self._engine.uc.context_restore(state.registers)
            self._state = state
