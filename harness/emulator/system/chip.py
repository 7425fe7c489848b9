"""Join a Cpu to all that surrounds a core, and run batches of rows or the main thread on it."""

import weakref
from collections.abc import Collection

from harness.calling.values import Array
from harness.emulator.cpu import Blueprint, Cpu, Thread
from harness.emulator.machine import NEVER
from harness.emulator.program import Program
from harness.emulator.system import nvic, paths
from harness.emulator.system.loop import RunLoop
from harness.emulator.system.mpu import Mpu
from harness.emulator.system.peripherals import Permission
from harness.emulator.system.state import End, Leg, Registers, State, Surroundings

__all__ = ["State", "Surroundings", "System"]

# Nominal seconds, by which a search sizes its work.
_EXCEPTION_SECONDS = 8e-5  # to enter and leave an exception
_ROUTINE_SECONDS = 1e-5  # to run a routine of a boot ROM
_BARRED_SECONDS = 8e-9  # for an instruction that the MPU keeps from being translated

_DONE = End.DONE  # every call needs it, and an enum is slow to give a member


class System:
    """One emulated chip. A *run* is a batch of rows or a stretch of the main thread, between `begin` and `end`."""

    def __init__(self, blueprint: Blueprint) -> None:
        this = weakref.proxy(self)  # a cycle would keep a closed emulator's memory until the next collection

        def device(address: int, size: int, value: int | None) -> int:
            return RunLoop.on_device(this._loop, address, size, value)  # noqa: SLF001 - `this` is self

        self.cpu = cpu = Cpu(blueprint, device)
        is_pico = bool(cpu.memory.layout.pico)
        self._priority_bits = nvic.priority_bits(cpu.core, blueprint.image.vector_table, is_pico)
        around = Surroundings(blueprint.layout.stack_top, registers=self.registers_at_reset())
        self._loop = loop = RunLoop(cpu, blueprint.image, around, device)
        self._timeline = loop.timeline
        self.peripherals = loop.peripherals
        self.stacks = loop.stacks
        self.moments = loop.moments
        self.stubs_run = loop.breakpoints.stubs_run  # by address, in the last run
        self.main_end = loop.main_end
        self.path_start = loop.path_start
        self._first_instructions = 0  # the meter's count as the run began
        self._path: paths.Legs | None = None  # the path that is running
        self._leg = Leg()  # the part of it that is running

    @property
    def around(self) -> Surroundings:
        """The present state of all but RAM and the register file."""
        return self._timeline.around

    @property
    def output(self) -> bytearray:
        """What the firmware has printed through semihosting."""
        return self._loop.instructions.output

    @output.setter
    def output(self, output: bytearray) -> None:
        self._loop.instructions.output = output

    @property
    def has_served(self) -> bool:
        """Whether Python had a part in the last run."""
        return self._timeline.has_served

    @property
    def is_asleep(self) -> bool:
        """Whether the core waits for an interrupt or an event."""
        return self._loop.sleep is not None

    @property
    def heap_start(self) -> int:
        """Where the heap began when sbrk last ran, or 0 if it never has."""
        return self._loop.heap.start

    @property
    def heap_bytes(self) -> int:
        """The largest that the heap was in the last run."""
        return self._loop.heap.most_bytes

    @property
    def python_seconds(self) -> float:
        """The nominal seconds that the last run took beyond what its cycles suggest."""
        loop = self._loop
        seconds = loop.exceptions.count * _EXCEPTION_SECONDS + loop.breakpoints.routines_run * _ROUTINE_SECONDS
        if self.peripherals.bars.has_mpu_bars:
            seconds += (self.cpu.meter.instructions - self._first_instructions) * _BARRED_SECONDS
        return seconds

    def registers_at_reset(self) -> Registers:
        """Return the state of the peripherals after a reset."""
        controller = nvic.Nvic(implemented=0xFF00 >> self._priority_bits & 0xFF)
        return Registers(nvic=controller, mpu=Mpu(is_v8=self.cpu.core.is_armv8m))

    def save(self) -> State:
        return self._timeline.save()

    def load(self, state: State) -> None:
        self._drop_path()  # a debugger may have left one halfway
        self.cpu.memory.ram[:] = state.ram
        self.cpu.registers[:] = state.registers
        self.surround(state.surroundings.copy())

    def surround(self, around: Surroundings) -> None:
        """Make these surroundings the present ones, without copying them."""
        has_other_stubs = around.stubs.keys() != self._timeline.around.stubs.keys()
        self._timeline.surround(around)
        if has_other_stubs:
            self._loop.breakpoints.update()

    def run(self, program: Program, rows: Array, undo_to: State | None = None) -> Array:
        """Run every row, and return the results. With `undo_to`, which must be the present state, each is undone."""
        self.peripherals.bars.filled = program.written
        self.begin(isolated=undo_to is not None)
        try:
            results = self.cpu.start_batch(program, rows, undo_to)
            self.advance()
            if program.plan.function.address != self.path_start:  # a path has noted the depth of its own stacks
                lowest = self.cpu.meter.lowest_sp if len(rows) == 1 else program.entry_sp - int(results["stack"].max())
                around = self._timeline.around
                if lowest < around.stacks[around.stack_in_use].lowest:
                    self.stacks.note(around, lowest)
                    self._timeline.has_served = True
        finally:
            self.end()
        if undo_to is not None:
            self.cpu.registers[:] = undo_to.registers
        return results

    def run_main(self, stops: Collection[int], until: int | None = None) -> int | None:
        """Run the main thread on to one of `stops` and return that address, or to the time `until` and return None.

        Later calls run below the main thread's stack.
        """
        cpu = self.cpu
        self.peripherals.access = Permission.IN_SERVICE if self.around.is_in_service else Permission.START_UP
        self.peripherals.bars.filled = ()
        self.begin(isolated=False)
        cpu.start_thread(cpu.memory.layout.stack_top)
        leaving = self._loop.resume_main()
        try:
            self.stop_at({*stops, self.main_end})
            end = self._loop.run(leaving, until, splits_blocks=True)
        finally:
            self.peripherals.access = Permission.CALL
            self.stop_at(())
            self.end()
        self._loop.suspend_main(end)
        self.place_stack(int(cpu.registers[cpu.isa.sp]))
        return cpu.position.pc if end is End.ARRIVED else None

    def resume(self, thread: Thread) -> None:
        """Put the core where a thread was stopped."""
        self._loop.resume(thread)

    def place_stack(self, pointer: int) -> None:
        """Have calls start with this stack pointer, which lies in the stack in use."""
        around = self.around
        if not around.stack_in_use:
            self.stacks.place_main(pointer, around)
        around.stack_pointer = pointer
        around.stack_floor = around.stacks[around.stack_in_use].floor

    def stop_at(self, addresses: Collection[int]) -> None:
        """Have `advance` return before the instructions at these addresses."""
        self._loop.breakpoints.stop_at(addresses)

    def begin(self, isolated: bool) -> None:
        """Start a run. If it is `isolated`, every row starts from the present surroundings, and leaves no trace."""
        timeline = self._timeline
        peripherals = self.peripherals
        around = timeline.around
        registers = around.registers
        meter = self.cpu.meter
        self._first_instructions = meter.instructions
        self._loop.begin()
        timeline.begin(isolated)
        if peripherals.bars.are_set or registers.transfers or registers.mpu.control:
            peripherals.set_bars()
            timeline.has_served = True
        meter.stack_floor = around.floor_below(around.stack_pointer)
        if isolated:  # the driver starts rows by itself, and each is to be interrupted at the same moment
            batch = self.cpu.batch
            batch.first_floor = meter.stack_floor
            if registers.nvic.pending & registers.nvic.enabled:
                batch.first_deadline = -1
            elif (due := peripherals.next_interrupt()) is not None:
                batch.first_deadline = max(due - around.clock, 0)
            else:
                batch.first_deadline = NEVER // 2

    def end(self) -> None:
        """Finish the run that `begin` started."""
        if self._path:
            self._drop_path()
        self._timeline.end()

    def advance(self) -> End:
        """Run until the batch is done, or to a place given to `stop_at`.

        A debugger's `Held` may end this halfway, and the next call then goes on with the same path.
        """
        loop = self._loop
        if self._path:
            end = loop.run(*self._leg)
        else:
            end = loop.run()
            if end is _DONE:
                return end
            if end is End.ARRIVED and self.cpu.position.pc == self.path_start:
                self._path = paths.legs(loop)
                self._leg = next(self._path)
                end = loop.run(*self._leg)
        while self._path:
            try:
                self._leg = self._path.send(end)
            except StopIteration:
                self._path = None
            else:
                end = loop.run(*self._leg)
        return end

    def _drop_path(self) -> None:
        if self._path:
            self._path.close()
            self._path = None
