"""One core with its memory and its two engines. It runs until the system around it has something to do."""

import contextlib
import ctypes
import signal
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.plan import linked
from harness.calling.slots import Location
from harness.calling.values import Array
from harness.emulator import driver
from harness.emulator import registers as r
from harness.emulator.code import Code
from harness.emulator.llvm.translator import Translator
from harness.emulator.machine import Held, Machine, Position, Stop, Stopped
from harness.emulator.memory import Memory
from harness.emulator.memory_map import MemoryMap, Pico
from harness.emulator.profiler import Profiler
from harness.emulator.program import Program
from harness.emulator.unicorn.engine import PeripheralAccess, UnicornEngine
from harness.firmware.chips import as_set_up
from harness.firmware.image import Image
from harness.isa.cores import Core
from harness.native import address_of
from harness.timing import predictor
from harness.timing.fetch_memo import WaitStates

_SLICE_CYCLES = 50_000_000  # between returns to Python, which is where Ctrl-C is seen
_UNTRANSLATED_SLICE_CYCLES = 4_000_000
_FOR_THE_SYSTEM = (Stop.DONE, Stop.LIMIT, Stop.BREAKPOINT, Stop.SERVE, Stop.NEW_STACK)
_NO_BYTES = ctypes.c_char * 0


@dataclass(frozen=True)
class Blueprint:
    """All that a machine is made from. It can be pickled, if its image is one without debug information."""

    image: Image
    core: Core
    layout: MemoryMap
    max_cycles: int
    translate: bool


@dataclass(frozen=True, eq=False)
class Thread:
    """Code that was stopped, and can go on in the same machine."""

    position: Position
    registers: Array


class Cpu:
    def __init__(self, blueprint: Blueprint, device: PeripheralAccess) -> None:
        """`device` answers every access to the pages of `Memory.map_devices`."""
        self.core = self._assumed_core = core = blueprint.core
        self.isa = blueprint.layout.isa
        self.registers = np.zeros(r.COUNT, np.uint32)
        self._first_registers = np.zeros(r.COUNT, np.uint32)
        self.machine = machine = Machine(registers=address_of(self.registers), translates=blueprint.translate)
        # ctypes makes a new object whenever a nested record is reached through its parent, so these are kept.
        self.meter = machine.meter
        self.batch = machine.batch
        self.position = machine.position
        self._address = address_of(machine)
        self.meter.max_cycles = blueprint.max_cycles
        self.batch.sp = self.isa.sp
        self.batch.first_registers = address_of(self._first_registers)
        self._slice = _SLICE_CYCLES if blueprint.translate else _UNTRANSLATED_SLICE_CYCLES

        self.memory = Memory(blueprint.layout, blueprint.image, machine)
        self.code = Code(core, self.memory, machine)
        self.translator = Translator(self.code, self.memory, machine)
        has_divider = blueprint.layout.pico is Pico.RP2040
        self._unicorn = UnicornEngine(
            core, machine, self.memory.arena, _guarded(weakref.proxy(self), device), has_divider
        )
        self.devices = self._unicorn.devices
        if core.may_wait:
            self._set_wait_states(core)
        if self.code.prices.guesses:
            self._guesses = np.zeros(predictor.SLOTS, np.uint8)
            self.meter.guesses = address_of(self._guesses)
        self.profiler: Profiler | None = None
        self.observers: Mapping[int, Callable[[int], None]] = {}
        # The driver ends a row as it returns. A return to this address is observed first, and costs the same.
        self.detour = self.memory.return_address + 12
        self._stops: Collection[int] = ()  # the breakpoints that the system around has set
        self._program: Program | None = None
        self._backed_up: object = None
        self._error: BaseException | None = None

    def start_batch(self, program: Program, rows: Array, undo_to: object) -> Array:
        """Get ready to run the rows, and give the array that their results will go to.

        With `undo_to`, every row starts from the present state, for which that object must stand.
        """
        batch, arena = self.batch, self.memory.arena
        if program is not self._program:
            self._lay_out(program)
        for offset, contents in program.constants:
            arena[offset : offset + len(contents)] = contents
        for place, value in program.leftovers.items():
            self.registers[place] = self.registers[place] if program.kept[place] and self.registers[place] else value
        if undo_to is not None:
            self._prepare_undo(program, undo_to)
        rows = linked(rows, program.pointers)
        results = np.zeros(len(rows) * program.plan.result.itemsize, np.uint8)
        self._arrays = rows, results  # the diagnosis of a fault may run on
        batch.inputs = _address(rows)
        batch.results = _address(results)
        batch.row = -1
        batch.rows = len(rows)
        self.results: Array = np.ndarray(len(rows), program.plan.result, results)
        return self.results

    @property
    def program(self) -> Program:
        """Of the batch that is running."""
        assert self._program
        return self._program

    def start_thread(self, entry_sp: int) -> None:
        """Get ready to run on from the present position, outside any batch."""
        self.batch.row = 0
        self.batch.entry_sp = entry_sp
        self.batch.start_cycles = self.meter.cycles
        self.forget_program()
        driver.cool.call(self._address)

    def advance(self) -> int:
        """Run until one of the stops in `_FOR_THE_SYSTEM`, and give it. A fault raises Stopped."""
        meter = self.meter
        while True:
            meter.pause_at = meter.cycles + self._slice
            stop: int = driver.run.call(self._address)
            if self._error:
                error, self._error = self._error, None
                raise error
            position = self.position
            if stop == Stop.BREAKPOINT and position.pc in self.observers:
                self.observers[position.pc](position.pc)
                if position.pc not in self._stops:
                    position.passing = True
                    continue
            if stop == Stop.NEW_EDGE and position.pc == self.detour and self.detour in self.observers:
                self.observers[self.detour](self.detour)
                position.pc = self.memory.return_address
                continue
            if stop in _FOR_THE_SYSTEM:
                return stop
            if stop == Stop.HELD:
                raise Held
            if stop == Stop.NEW_EDGE and position.pc in self._stops and not position.passing:
                return Stop.BREAKPOINT  # a stub's code need not be fit to run
            with _uninterrupted():
                self._catch_up(stop)

    def _catch_up(self, stop: int) -> None:
        """Learn or translate the code that the driver has stopped for."""
        position = self.position
        if stop == Stop.PAUSE:
            self.translator.review()
        elif stop == Stop.NEW_CODE:
            self.code.forget(position.pc)
        elif stop == Stop.NEW_EDGE:
            block = self.code.edge(self.code.current, position.pc, bool(position.taken)).block
            if block.ram_code:
                self._unicorn.forget_code(block.address, block.record.end)
        else:
            raise Stopped

    def jump(self, address: int) -> None:
        """Go on at an address as a call or an interrupt does: with nothing in the pipeline."""
        self.position.block = self.machine.nowhere
        self.branch(address)

    def branch(self, address: int) -> None:
        """Go on at an address as if the last block had branched there."""
        position = self.position
        position.pc = address
        position.taken = True
        position.step = position.passing = 0

    def suspend(self) -> Thread:
        return Thread(Position.from_buffer_copy(self.position), self.registers.copy())

    def resume(self, thread: Thread) -> None:
        self.machine.position = thread.position
        self.registers[:] = thread.registers

    def set_breakpoints(self, addresses: Collection[int]) -> None:
        self._stops = addresses
        if self.code.breakpoints != (halts := {*addresses, *self.observers}):
            self.translator.withdraw(self.code.set_breakpoints(halts))

    def observe(self, observers: Mapping[int, Callable[[int], None]]) -> None:
        """Call each with its address before the instruction there runs. That changes no count."""
        self.observers = observers
        self.set_breakpoints(self._stops)

    def argument_word(self, word: Location) -> bytes:
        """At a function's first instruction."""
        if isinstance(word, str):
            return bytes(self.registers[self.isa.registers[word]].tobytes())
        return self.memory.read_checked(int(self.registers[self.isa.sp]) + word, 4)

    def follow_flash_controller(self, registers: Mapping[int, int]) -> None:
        """Between runs, take on what the firmware has written to these peripheral registers, given by address."""
        if self.core.chip and (core := as_set_up(self._assumed_core, registers)) != self.core:
            self.core = core
            self._set_wait_states(core)
            self.memory.add_hints(0)  # which clears those that there are
            driver.cool.call(self._address)

    def set_profiler(self, profiler: Profiler | None) -> None:
        self.profiler = profiler
        self.meter.profile = profiler.address if profiler else 0

    def fail(self, error: BaseException) -> None:
        """From a callback: end the run with this exception."""
        self._error = error
        self.machine.stop = Stop.ERROR

    def cancel(self, error: BaseException) -> None:
        """From another thread: the run raises this at its next pause."""
        self._error = error

    def forget_program(self) -> None:
        """Lay out the next call's buffers afresh."""
        self._program = None

    def _set_wait_states(self, core: Core) -> None:
        self._wait_states = WaitStates(core, self.code.prices.queue_bytes)
        self.meter.wait_states = self._wait_states.address
        self.meter.fetch_hint = self._wait_states.hint_address

    def _lay_out(self, program: Program) -> None:
        self._program = None
        self.memory.show(program.buffers)
        self._unicorn.forget_pages()
        batch = self.batch
        batch.moves, batch.moves_varying, batch.moves_after, batch.moves_end = program.marks
        batch.input_bytes = program.plan.row_bytes
        batch.result_bytes = program.plan.result.itemsize
        batch.function = program.plan.function.address
        batch.entry_sp = program.entry_sp
        batch.kept = address_of(program.kept)
        self._program = program
        self._backed_up = None

    def _prepare_undo(self, program: Program, undo_to: object) -> None:
        memory = self.memory
        self.batch.undoes = True
        if undo_to is not self._backed_up:
            self._backed_up = None
            memory.close_write_windows()
            memory.back_up(memory.flash_bytes, len(memory.ram))
            for offset, contents in program.constants:
                memory.back_up(offset, len(contents))
            for address, size in program.written:
                memory.note_write(address, size)
            self._backed_up = undo_to


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the with block ends. It would leave tables half made, or be lost in a finaliser."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _guarded(cpu: Any, device: PeripheralAccess) -> Callable[[int, int, int | None], int]:
    """The callback holds the Cpu weakly, so that a Cpu is freed as soon as it is dropped."""

    def reach(address: int, size: int, value: int | None) -> int:
        try:
            return 0 if cpu.machine.stop else device(address, size, value)
        except BaseException as error:  # ctypes would print it and carry on
            cpu.fail(error)
            return 0

    return reach


def _address(array: Any) -> int:
    """Four times as fast as `array.ctypes.data`. The array must be writable."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))
