"""A Cpu with all that surrounds a core: exceptions, sleep, peripherals, stubs and the heap.

All of this is Python, and costs nothing until the firmware uses it. An exception is taken between two blocks.
"""

import weakref
from collections.abc import Collection

from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.cpu import Blueprint, Cpu, Thread
from harness.emulator.machine import NEVER, Barred, Spinning, Step, Stop, Stopped
from harness.emulator.program import Program
from harness.emulator.system import control, nvic, paths
from harness.emulator.system.exceptions import Exceptions
from harness.emulator.system.heap import Heap
from harness.emulator.system.instructions import Instructions
from harness.emulator.system.moments import Moment, Moments
from harness.emulator.system.mpu import Mpu
from harness.emulator.system.peripherals import Peripherals, Permission, Poll
from harness.emulator.system.pico import rom
from harness.emulator.system.sleep import Sleeper, too_long
from harness.emulator.system.stacks import Stacks
from harness.emulator.system.state import End, Leg, Registers, Sleep, State, Surroundings

__all__ = ["State", "Surroundings", "System"]

# Nominal, so that a search can size its work: what Python takes for an exception, and for a routine of a boot ROM.
_EXCEPTION_SECONDS, _ROUTINE_SECONDS = 8e-5, 1e-5
_BARRED_SECONDS = 8e-9  # for an instruction that a bar keeps from being translated
_DONE, _STOP_DONE = End.DONE, Stop.DONE  # every call needs these, and an enum is slow to give a member
_SHARED_REGISTERS = list(r.MEMORY_MAPPED.values())  # a call changes these for the main thread too


class System:
    def __init__(self, blueprint: Blueprint) -> None:
        this = weakref.proxy(self)  # a cycle would keep a closed emulator's memory until the next collection
        image = blueprint.image

        def device(address: int, size: int, value: int | None) -> int:
            return System._on_device(this, address, size, value)

        self.cpu = cpu = Cpu(blueprint, device)
        self.peripherals = Peripherals(cpu, image)
        self.stacks = Stacks(cpu, image)
        self.exceptions = Exceptions(cpu, self.peripherals, self.stacks)
        self.output = bytearray()  # through semihosting
        self.stubs_run: set[int] = set()  # by address, in the last run
        self.moments = Moments()
        self.sleeper = Sleeper(cpu, self.peripherals)
        self.sleep: Sleep | None = None
        self.takes_exceptions = True
        self.has_served = False  # Python had a part in the last run; most calls give it none, and are quicker for it
        self.main_end = cpu.memory.return_address + 8  # where the reset handler returns to
        self.path_start = cpu.memory.return_address + 16  # where the rows of a path start
        self._priority_bits = nvic.priority_bits(cpu.core, image.vector_table, bool(cpu.memory.layout.pico))
        self._heap = Heap(cpu, image)
        self._instructions = Instructions(cpu)
        self._routines = rom.install(cpu, device) if cpu.memory.layout.pico else {}
        self._row_start: Surroundings | None = None  # while every row starts afresh
        self._row = 0  # that the surroundings belong to
        self._epoch = self._retired = 0  # the meter's counts when the surroundings' clocks were right
        self._first_stack = 0  # the one in use as the run began
        self._lets_block_run = False  # although it ends after the deadline
        self._routines_run = self._first_instructions = 0
        self._path: paths.Legs | None = None  # while one is running
        self._leg = Leg()  # of that path
        self._stops: Collection[int] = ()
        self.around = Surroundings(blueprint.layout.stack_top, registers=self.registers_at_reset())
        self.peripherals.registers = self.around.registers
        self._set_breakpoints()

    @property
    def heap_bytes(self) -> int:
        """The most that the last run had."""
        return self._heap.most_bytes

    @property
    def python_seconds(self) -> float:
        """Nominal ones, that the last run took beyond what its cycles suggest."""
        exceptions = self.exceptions.count
        barred = self.cpu.meter.instructions - self._first_instructions if self.peripherals.bars.are_set else 0
        return exceptions * _EXCEPTION_SECONDS + self._routines_run * _ROUTINE_SECONDS + barred * _BARRED_SECONDS

    def registers_at_reset(self) -> Registers:
        controller = nvic.Nvic(implemented=0xFF00 >> self._priority_bits & 0xFF)
        return Registers(nvic=controller, mpu=Mpu(is_v8=self.cpu.core.family == "cortex-m33"))

    def save(self) -> State:
        return State(self.cpu.memory.ram.copy(), self.cpu.registers.copy(), self.around.copy())

    def load(self, state: State) -> None:
        if self._path:  # a debugger has left it halfway
            self._drop_path()
        self.cpu.memory.ram[:] = state.ram
        self.cpu.registers[:] = state.registers
        self.surround(state.surroundings.copy())

    def surround(self, around: Surroundings) -> None:
        changed = around.stubs.keys() != self.around.stubs.keys()
        self.around = around
        self.peripherals.registers = around.registers
        if changed:
            self._set_breakpoints()

    def run(self, program: Program, rows: Array, undo_to: State | None = None) -> Array:
        """Run every row. With `undo_to`, which must be the present state, each row is undone."""
        self.peripherals.bars.filled = program.written
        self.begin(isolated=undo_to is not None)
        try:
            results = self.cpu.start_batch(program, rows, undo_to)
            self.advance()
            if program.plan.function.address != self.path_start:  # a path has noted its own
                deepest = self.cpu.meter.lowest_sp if len(rows) == 1 else program.entry_sp - int(results["stack"].max())
                if deepest < self.around.stacks[self.around.stack_in_use].lowest:
                    self.stacks.note(self.around, deepest)
                    self.has_served = True
        finally:
            self.end()
        if undo_to is not None:
            self.cpu.registers[:] = undo_to.registers
        return results

    def run_main(self, stops: Collection[int], until: int | None = None) -> int | None:
        """Let the main thread go on to one of `stops` and give the address, or until a time and give None.

        Later calls go below its stack.
        """
        cpu = self.cpu
        self.peripherals.access = Permission.IN_SERVICE if self.around.is_in_service else Permission.START_UP
        self.peripherals.bars.filled = ()
        self.begin(isolated=False)
        cpu.start_thread(cpu.memory.layout.stack_top)
        leaving = self.resume_main()
        try:
            self.stop_at({*stops, self.main_end})
            end = self.advance(leaving, until)
        finally:
            self.peripherals.access = Permission.CALL
            self.stop_at(())
            self.end()
        self.suspend_main(end)
        self.place_stack(int(cpu.registers[cpu.isa.sp]))
        return cpu.position.pc if end is End.ARRIVED else None

    def resume(self, thread: Thread) -> None:
        cpu = self.cpu
        shared = cpu.registers[_SHARED_REGISTERS]
        cpu.resume(thread)
        cpu.registers[_SHARED_REGISTERS] = shared
        cpu.meter.lowest_sp = pointer = int(cpu.registers[cpu.isa.sp])
        cpu.meter.stack_floor = self.around.floor_below(pointer)

    def resume_main(self) -> bool:
        """It gives whether the thread is to leave the place where it is."""
        assert self.around.main is not None
        self.has_served = True
        self.resume(self.around.main)
        self.sleep = self.around.main_sleep
        return self.around.main_has_arrived

    def suspend_main(self, end: End) -> None:
        around = self.around
        self.stacks.note(around, self.cpu.meter.lowest_sp)
        around.main = self.cpu.suspend()
        around.main_sleep = self.sleep
        around.main_has_arrived = end is End.ARRIVED
        self.sleep = None

    def place_stack(self, pointer: int) -> None:
        """Have calls start at a pointer into the stack in use."""
        around = self.around
        if not around.stack_in_use:
            self.stacks.place_main(pointer, around)
        around.stack_pointer = pointer
        around.stack_floor = around.stacks[around.stack_in_use].floor

    def stop_at(self, addresses: Collection[int]) -> None:
        """Have `advance` return before these instructions."""
        self._stops = addresses
        self._set_breakpoints()

    def begin(self, isolated: bool) -> None:
        around, meter, batch, peripherals = self.around, self.cpu.meter, self.cpu.batch, self.peripherals
        registers = around.registers
        self._row_start = around.copy() if isolated else None
        self._row = batch.row = -1
        self._epoch = meter.cycles
        self._retired = self._first_instructions = meter.instructions
        self._first_stack = around.stack_in_use
        if self.has_served:
            self._forget_last_run()
        peripherals.registers = registers
        if peripherals.bars.are_set or registers.transfers or registers.mpu.control:
            peripherals.set_bars()
            self.has_served = True
        self._heap.most_bytes = around.heap[1] - around.heap[0]
        meter.stack_floor = around.floor_below(around.stack_pointer)
        if isolated:  # the driver starts rows by itself, and each is to be interrupted at the same moment
            due = peripherals.next_interrupt()
            batch.first_floor = meter.stack_floor
            batch.first_deadline = NEVER // 2 if due is None else max(due - around.clock, 0)
            if registers.nvic.pending & registers.nvic.enabled:
                batch.first_deadline = -1

    def _forget_last_run(self) -> None:
        self.has_served = self._lets_block_run = False
        self.sleeper.wakes = self._routines_run = 0
        self.exceptions.count = 0
        self.moments.kept = []
        self.sleep = None
        self.stubs_run.clear()
        self.stacks.start_row()
        self.peripherals.begin(self.around.registers)

    def end(self) -> None:
        """Finish what `begin` began."""
        if self._path:
            self._drop_path()
        if self._row_start is None:
            self.around.clock += self.cpu.meter.cycles - self._epoch
            self.around.retired += self.cpu.meter.instructions - self._retired
        else:
            self.around = self._row_start
            self.peripherals.registers = self.around.registers
            self._row_start = None
            self.cpu.batch.undoes = False

    def advance(self, leaving: bool = False, until: int | None = None) -> End:
        """Run until the batch is done, or up to a place given to `stop_at`. When `leaving` one, that is no arrival.

        It also returns at the first block after the time `until`.
        """
        if self._path:
            end = self._run(*self._leg)
        elif (end := self._run(leaving, until, False)) is _DONE:
            return end
        if self._path is None and end is End.ARRIVED and self.cpu.position.pc == self.path_start:
            self._path = paths.legs(self)
            self._leg = next(self._path)
            end = self._run(*self._leg)
        while self._path:
            try:
                self._leg = self._path.send(end)
            except StopIteration:
                self._path = None
            else:
                end = self._run(*self._leg)
        return end

    def _run(self, leaving: bool, until: int | None, to_sleep: bool) -> End:
        cpu, position = self.cpu, self.cpu.position
        departure = (position.pc, cpu.registers[cpu.isa.sp]) if leaving else None
        while True:
            if self.sleep:
                if end := self.sleeper.wait(self.sleep, self.now(), until, to_sleep):
                    return end
                was_spinning = self.sleep is Sleep.SPIN
                self.sleep = None
                if was_spinning:  # the engines would not get as far as the limit
                    self._take_exception(self.now())
            if until is not None and not position.step and self.now() >= until:
                return End.TIME
            self._set_limit(until)
            try:
                stop = cpu.advance()
            except Stopped as stopped:
                self._on_stopped(stopped)
                continue
            if stop == _STOP_DONE:
                return _DONE
            now = self.now()
            if stop == Stop.LIMIT:
                self._on_limit(now)
            elif stop == Stop.SERVE:
                self._serve(now)
            elif stop == Stop.NEW_STACK:
                self.stacks.follow(self.around)
            elif position.pc in self.exceptions.returns:
                self._leave_handler(now)
            elif position.pc == self.path_start:
                return End.ARRIVED
            elif departure == (position.pc, cpu.registers[cpu.isa.sp]):
                departure = None
                self._on_breakpoint(position.pc)
            elif position.step or not self._take_exception(now):
                if position.pc in self._stops:
                    return End.ARRIVED
                self._on_breakpoint(position.pc)

    def now(self) -> int:
        """The time. It also notices that the driver has started a row, and does the same."""
        batch = self.cpu.batch
        self.has_served = True
        if batch.row != self._row:
            self._row = batch.row
            self.sleeper.wakes = 0
            self.stacks.start_row()
            if self._row_start is not None:
                self._start_afresh(self._row_start)
        return self.around.clock + self.cpu.meter.cycles - self._epoch

    def _drop_path(self) -> None:
        assert self._path
        self._path.close()
        self._path = None

    def _start_afresh(self, start: Surroundings) -> None:
        last = self.around.registers
        self._epoch = self.cpu.batch.start_cycles
        self._retired = self.cpu.batch.start_instructions
        self.around = start.copy()
        self.peripherals.begin(self.around.registers)
        if last.mpu is not start.registers.mpu or last.transfers is not start.registers.transfers:
            self.peripherals.set_bars()

    def _set_breakpoints(self) -> None:
        returns = self.exceptions.returns if self.cpu.isa.traits.has_vector_table else ()
        self.cpu.set_breakpoints(
            {self.path_start, *self._stops, *self.around.stubs, *returns, *self._heap.breakpoints, *self._routines}
        )

    def _on_breakpoint(self, address: int) -> None:
        cpu = self.cpu
        if self._heap.on_breakpoint(address, self.around):
            self._set_breakpoints()
        if stub := self.around.stubs.get(address):
            self.stubs_run.add(address)
            stub.run(cpu)
        elif routine := self._routines.get(address):
            self._routines_run += 1
            routine(cpu)
        else:
            cpu.position.passing = True
            return
        cpu.branch(int(cpu.registers[cpu.isa.link]) & ~1)

    def _on_device(self, address: int, size: int, value: int | None) -> int:
        cpu, peripherals = self.cpu, self.peripherals
        site = Step.from_address(cpu.position.running).address
        now = self.now() - cpu.code.cycles_from(site)
        if peripherals.registers.mpu.control or cpu.registers[r.CONTROL] & r.NPRIV:
            peripherals.check_access(address, Barred.READ if value is None else Barred.WRITE, site)
        result = 0
        if value is None:
            result = peripherals.read(address, size, site, now)
        else:
            changes = peripherals.bars.changes
            peripherals.write(address, size, value, site, now)
            if peripherals.bars.changes != changes:  # the next row must come here at once, to have its own put back
                cpu.batch.first_deadline = -1
        if peripherals.needs_pause:
            peripherals.needs_pause = False
            cpu.meter.limit = -1
        return result

    def _on_stopped(self, stopped: Stopped) -> None:
        """Raise it, with what only the surroundings know, unless it is no fault after all."""
        cpu, machine = self.cpu, self.cpu.machine
        now = self.now()
        around = self.around
        if isinstance(stopped, Spinning):
            is_called_code = self.peripherals.access is Permission.CALL and around.stack_in_use == self._first_stack
            if is_called_code or cpu.registers[[r.IPSR, r.PRIMASK, r.FAULTMASK]].any():
                raise stopped
            self.sleep = Sleep.SPIN
        elif stopped.cause is not None:
            raise stopped
        elif (
            machine.stop == Stop.NO_THUMB
            and machine.detail in self.exceptions.returns
            and cpu.core.family == "cortex-m33"
        ):
            self._leave_handler(now)  # the lowest bit of its EXC_RETURN is clear in the Non-secure state
        elif machine.stop == Stop.STACK_OVERFLOW and around.has_tasks:
            raise Stopped(self.stacks.overflow(machine.detail, around), machine.site)
        elif machine.stop == Stop.BARRED:
            access, address = divmod(machine.detail, 1 << 32)
            raise Stopped(self.peripherals.bars.cause(address, access, around.registers), machine.site)
        else:
            raise stopped

    def _set_limit(self, until: int | None) -> None:
        """Tell the meter when Python must next have a turn."""
        cpu, meter, peripherals = self.cpu, self.cpu.meter, self.peripherals
        registers = self.around.registers
        deadline = NEVER
        is_timed = registers.timers.control or registers.nvic.pending or registers.alarms or until is not None
        if (is_timed or self._row_start is not None or peripherals.poll) and self.takes_exceptions:
            now = self.now()
            if peripherals.poll:
                self._keep_moment(peripherals.poll, now)
            controller = self.around.registers.nvic
            cpu.machine.wakes_on_unmask = bool(controller.pending & controller.enabled)
            due = peripherals.next_interrupt()
            due = until if due is None else due if until is None else min(due, until)
            if controller.due(cpu.registers) is not None:
                deadline = -1
            elif due is not None:
                deadline = meter.cycles + max(due - now, 0)
        meter.deadline = deadline
        if self._lets_block_run:
            self._lets_block_run = False
            edge = cpu.code.edge(cpu.code.current, cpu.position.pc, bool(cpu.position.taken))
            deadline = max(deadline, meter.cycles + edge.price.cycles)
        meter.limit = min(deadline, cpu.batch.start_cycles + meter.max_cycles)

    def _on_limit(self, now: int) -> None:
        """The next block would end after the limit. A tick comes before it, unless it is long beside the period."""
        cpu, meter, timers = self.cpu, self.cpu.meter, self.around.registers.timers
        if meter.limit >= cpu.batch.start_cycles + meter.max_cycles:
            raise too_long(cpu, self.peripherals.access)
        cpu.machine.wakes_on_unmask = False
        early = max(meter.limit - meter.cycles, 0)
        ticks_early = timers.next_interrupt() == now + early and early <= timers.period // 2
        is_taken = self._take_exception(now + early * ticks_early)
        self._lets_block_run = meter.limit >= 0 and not (is_taken or ticks_early)

    def _keep_moment(self, poll: Poll, now: int) -> None:
        state = self.save()
        state.surroundings.clock = now
        self.peripherals.poll = None
        moment = Moment(poll, state, self.cpu.suspend(), self.peripherals.polls_beside(poll))
        self.moments.note(moment, self.peripherals.access is Permission.START_UP)

    def _take_exception(self, now: int) -> bool:
        """Enter the handler of the exception that is due, if there is one."""
        registers = self.around.registers
        if not self.takes_exceptions:
            return False
        if registers.timers.control or registers.alarms:
            self.peripherals.settle(now)
        if (number := registers.nvic.due(self.cpu.registers)) is None:
            return False
        self.exceptions.enter(number, self.around)
        return True

    def _leave_handler(self, now: int) -> None:
        self.peripherals.settle(now)
        has_returned = self.exceptions.leave(self.around) and not self.cpu.registers[r.IPSR]
        if has_returned and control.setting(self.around.registers, control.SCR) & control.SLEEPONEXIT:
            self.sleep = Sleep.WFI

    def _serve(self, now: int) -> None:
        """Run an instruction that neither engine does. The position is already past it."""
        cpu, around = self.cpu, self.around
        instruction = next(found for found in cpu.code.current.instructions if found.end == cpu.position.pc)
        if instruction.name in ("wfi", "wfe"):
            self.sleep = Sleep.WFI if instruction.name == "wfi" else Sleep.WFE
        elif instruction.name == "sev":
            around.registers.has_event = True
        elif instruction.name == "svc":
            if cpu.position.step or not around.registers.nvic.preempts(nvic.SVCALL, cpu.registers):
                why = (
                    "inside an IT block" if cpu.position.step else "while its priority is masked, which is a HardFault"
                )
                raise Stopped(f"supervisor call `{instruction.text}` {why}", instruction.address)
            if not (self.peripherals.control.vector(nvic.SVCALL, around.registers) or 0) & 1:
                raise Stopped(
                    f"supervisor call `{instruction.text}`, for which there is no handler", instruction.address
                )
            self.exceptions.enter(nvic.SVCALL, around)
        else:
            retired = around.retired + cpu.meter.instructions - self._retired
            self._instructions.run(instruction, around.registers, (now, retired), self.output)
