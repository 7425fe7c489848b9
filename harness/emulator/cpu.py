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
from harness.firmware.abi import Location
from harness.firmware.chips import as_set_up
from harness.firmware.image import Image
from harness.isa.cores import Core
from harness.native import address_of
from harness.timing import predictor
from harness.timing.fetch_memo import WaitStates

_SLICE_CYCLES = 50_000_000  # between returns to Python, which is where Ctrl-C is seen
_UNTRANSLATED_SLICE_CYCLES = 4_000_000
_FOR_THE_SYSTEM = (Stop.DONE, Stop.LIMIT, Stop.BREAKPOINT, Stop.SERVE, Stop.NEW_STACK)
_DONE = Stop.DONE.value  # every call needs it, and an enum is slow to give a member
_DETOUR_OFFSET = 12  # from the return address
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
    """A core, its memory and its engines. It decodes and translates code, and leaves all other stops to its caller."""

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
        self.detour = self.memory.return_address + _DETOUR_OFFSET
        self._stops: Collection[int] = ()  # the breakpoints that the system around has set
        self._program: Program | None = None
        self._backed_up: object = None  # the state that the memory's backup holds
        self._error: BaseException | None = None  # to raise when the driver next returns

    def start_batch(self, program: Program, rows: Array, undo_to: object) -> Array:
        """Get ready to run the rows, and return the array that their results will go to.

        With `undo_to`, every row starts from the present state, for which that object must stand.
        """
        batch = self.batch
        if program is not self._program:
            self._lay_out(program)
        for offset, contents in program.constants:
            self.memory.arena[offset : offset + len(contents)] = contents
        for place, value in program.leftovers.items():
            if not (program.kept[place] and self.registers[place]):  # a caller's own value is as good as a leftover
                self.registers[place] = value
        if undo_to is not None:
            self._prepare_undo(program, undo_to)
        if program.pointers:
            rows = linked(rows, program.pointers)
        count = len(rows)
        record = program.plan.result
        results = np.zeros(count * record.itemsize, np.uint8)
        self._rows = rows  # kept alive, as the diagnosis of a fault may run on
        batch.inputs = _address(rows)
        batch.results = _address(results)
        batch.row = -1
        batch.rows = count
        self.results: Array = np.ndarray(count, record, results)
        return self.results

    @property
    def program(self) -> Program:
        """The program of the batch that is running."""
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
        """Run until one of the stops in `_FOR_THE_SYSTEM`, and return it. A fault raises Stopped."""
        meter = self.meter
        while True:
            meter.pause_at = meter.cycles + self._slice
            stop: int = driver.run.call(self._address)
            if self._error:
                error = self._error
                self._error = None
                raise error
            if stop == _DONE:
                return stop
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
        """Return the position and the registers, from which `resume` goes on."""
        return Thread(Position.from_buffer_copy(self.position), self.registers.copy())

    def resume(self, thread: Thread) -> None:
        self.machine.position = thread.position
        self.registers[:] = thread.registers

    def set_breakpoints(self, addresses: Collection[int]) -> None:
        """Have `advance` return before the instructions at these addresses."""
        self._stops = addresses
        halts = {*addresses, *self.observers}
        if self.code.breakpoints != halts:
            self.translator.withdraw(self.code.set_breakpoints(halts))

    def observe(self, observers: Mapping[int, Callable[[int], None]]) -> None:
        """Call each observer with its address, before the instruction there runs. That changes no count."""
        self.observers = observers
        self.set_breakpoints(self._stops)

    def argument_word(self, word: Location) -> bytes:
        """Return one word of a function's arguments, while the core is at its first instruction."""
        if isinstance(word, str):
            return bytes(self.registers[self.isa.registers[word]].tobytes())
        return self.memory.read_checked(int(self.registers[self.isa.sp]) + word, 4)

    def follow_flash_controller(self, registers: Mapping[int, int]) -> None:
        """Between runs, take on what the firmware has written to these peripheral registers, given by address."""
        if not self.core.chip:
            return
        core = as_set_up(self._assumed_core, registers)
        if core != self.core:
            self.core = core
            self._set_wait_states(core)
            self.memory.clear_hints()
            driver.cool.call(self._address)

    def set_profiler(self, profiler: Profiler | None) -> None:
        self.profiler = profiler
        self.meter.profile = profiler.address if profiler else 0

    def fail(self, error: BaseException) -> None:
        """End the run with this exception. It is for a callback, which cannot raise through compiled code."""
        self._error = error
        self.machine.stop = Stop.ERROR

    def cancel(self, error: BaseException) -> None:
        """Have the run raise this exception at its next pause. Any thread may call it."""
        self._error = error

    def forget_program(self) -> None:
        """Lay out the next call's buffers afresh."""
        self._program = None

    def _set_wait_states(self, core: Core) -> None:
        self._wait_states = WaitStates(core, self.code.prices.queue_bytes)
        self.meter.wait_states = self._wait_states.address
        self.meter.fetch_hint = self._wait_states.hint_address

    def _lay_out(self, program: Program) -> None:
        """Map a program's buffers, and give the driver its moves."""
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
        """Back up the memory that rows return to, unless the backup holds that state already."""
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
    """Wrap `device` so that what it raises ends the run. `cpu` is a weak proxy, so that it is freed once dropped."""

    def reach(address: int, size: int, value: int | None) -> int:
        try:
            return 0 if cpu.machine.stop else device(address, size, value)
        except BaseException as error:  # ctypes would print it and carry on
            cpu.fail(error)
            return 0

    return reach


def _address(array: Any) -> int:
    """Return the host address of a writable array, four times as fast as `array.ctypes.data` does."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))
