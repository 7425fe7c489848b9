"""Run the Cpu, and do what each of its stops calls for: take an exception, sleep, run a stub or serve a peripheral.

The meter's *limit* brings the Cpu back here before the first basic block that would end after the next interrupt is
due. In a call or a model's row, the exception is taken there, between two blocks. In a run of the main thread, a tick
is taken inside that block, as on a chip.
"""

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu, Thread
from harness.emulator.machine import NEVER, Barred, Spinning, Step, Stop, Stopped
from harness.emulator.system import control
from harness.emulator.system.breakpoints import Breakpoints
from harness.emulator.system.exceptions import Exceptions
from harness.emulator.system.heap import Heap
from harness.emulator.system.instructions import Instructions
from harness.emulator.system.moments import Moment, Moments
from harness.emulator.system.peripherals import Peripherals, Permission
from harness.emulator.system.pico import rom
from harness.emulator.system.polls import Poll
from harness.emulator.system.sleep import Sleeper, too_long
from harness.emulator.system.stacks import Stacks
from harness.emulator.system.state import End, Sleep, Surroundings
from harness.emulator.system.ticks import TickStop
from harness.emulator.system.timeline import Timeline
from harness.emulator.unicorn.engine import PeripheralAccess
from harness.firmware.image import Image

# Every call needs these, and an enum is slow to give a member.
_DONE = End.DONE
_STOP_DONE = Stop.DONE
_SHARED_REGISTERS = list(r.MEMORY_MAPPED.values())  # a call changes these for the main thread too


class RunLoop:
    """Owns the parts around a Cpu, and gives each its turn while the firmware runs."""

    def __init__(self, cpu: Cpu, image: Image, around: Surroundings, device: PeripheralAccess) -> None:
        """`device` must lead to `on_device`."""
        self.cpu = cpu
        # These two addresses hold no code.
        self.main_end = cpu.memory.return_address + 8  # where the reset handler returns to
        self.path_start = cpu.memory.return_address + 16  # where the rows of a path start
        self.peripherals = Peripherals(cpu, image)
        self.stacks = Stacks(cpu, image)
        self.heap = Heap(cpu, image)
        self.moments = Moments()
        self.sleeper = Sleeper(cpu, self.peripherals)
        self.exceptions = Exceptions(cpu, self.peripherals, self.stacks)
        self.timeline = Timeline(cpu, around, self.peripherals, self.stacks, self.sleeper)
        self.instructions = Instructions(cpu, self.timeline, self.exceptions)
        routines = rom.install(cpu, device, self.peripherals.bars) if cpu.memory.layout.pico else {}
        returns = self.exceptions.returns if cpu.isa.traits.has_vector_table else ()
        self.breakpoints = Breakpoints(cpu, self.timeline, self.heap, routines, {self.path_start, *returns})
        self.sleep: Sleep | None = None  # how the core waits, if it does
        self.takes_exceptions = True
        self._tick_stop = TickStop(cpu)
        self._first_stack = 0  # the stack that was in use as the run began
        self._lets_block_run = False  # the next block runs, although it ends after the next interrupt is due

    def begin(self) -> None:
        """Forget the last run. This comes before the timeline's `begin`."""
        around = self.timeline.around
        self._first_stack = around.stack_in_use
        self.heap.most_bytes = around.heap[1] - around.heap[0]
        if self.timeline.has_served:
            if self._tick_stop.step:  # Ctrl-C may have ended the last run just after it was set
                self._tick_stop.clear()
            self._lets_block_run = False
            self.sleep = None
            self.exceptions.count = 0
            self.moments.kept = []
            self.breakpoints.forget_last_run()

    def resume(self, thread: Thread) -> None:
        """Put the core where a thread was stopped."""
        cpu = self.cpu
        shared = cpu.registers[_SHARED_REGISTERS]
        cpu.resume(thread)
        cpu.registers[_SHARED_REGISTERS] = shared
        pointer = int(cpu.registers[cpu.isa.sp])
        cpu.meter.lowest_sp = pointer
        cpu.meter.stack_floor = self.timeline.around.floor_below(pointer)

    def resume_main(self) -> bool:
        """Put the core where the main thread was stopped. Return whether it must first leave that place."""
        around = self.timeline.around
        assert around.main is not None
        self.timeline.has_served = True
        self.resume(around.main)
        self.sleep = around.main_sleep
        return around.main_has_arrived

    def suspend_main(self, end: End) -> None:
        """Save the core as the main thread, whose run has ended in this way."""
        around = self.timeline.around
        self.stacks.note(around, self.cpu.meter.lowest_sp)
        around.main = self.cpu.suspend()
        around.main_sleep = self.sleep
        around.main_has_arrived = end is End.ARRIVED
        self.sleep = None

    def run(
        self, leaving: bool = False, until: int | None = None, to_sleep: bool = False, splits_blocks: bool = False
    ) -> End:
        """Run one `Leg`, whose fields are the first arguments, and return how it ended. A fault raises Stopped.

        With `splits_blocks`, a tick may come inside a block, and so may an exception that is due as the leg starts.
        Such a run meets races that others cannot, but a debugger could not step backwards through it.
        """
        cpu = self.cpu
        position = cpu.position
        departure = (position.pc, cpu.registers[cpu.isa.sp]) if leaving else None
        if splits_blocks and position.step and not Step.from_address(position.step).it_state:
            self._take_exception(self.timeline.now())
        while True:
            if self.sleep and (end := self._wait(self.sleep, until, to_sleep)):
                return end
            if until is not None and not position.step and self.timeline.now() >= until:
                return End.TIME
            self._set_limit(until)
            try:
                stop = self._advance_to_tick() if self._tick_stop.step else cpu.advance()
            except Stopped as stopped:
                self._on_stopped(stopped)
                continue
            if stop == _STOP_DONE:
                return _DONE
            if stop is None:
                continue
            now = self.timeline.now()
            if stop == Stop.LIMIT:
                self._on_limit(now, splits_blocks)
            elif stop == Stop.SERVE:
                self.sleep = self.instructions.run(now)
            elif stop == Stop.NEW_STACK:
                self.stacks.follow(self.timeline.around)
            # Any other stop is at a breakpoint.
            elif position.pc in self.exceptions.returns:
                self._leave_handler(now)
            elif position.pc == self.path_start:
                return End.ARRIVED
            elif departure == (position.pc, cpu.registers[cpu.isa.sp]):
                departure = None
                self.breakpoints.serve(position.pc)
            elif position.step or not self._take_exception(now):
                if position.pc in self.breakpoints.stops:
                    return End.ARRIVED
                self.breakpoints.serve(position.pc)

    def on_device(self, address: int, size: int, value: int | None) -> int:
        """Serve the running instruction's access to a peripheral. A read has no `value`, and returns one."""
        cpu = self.cpu
        peripherals = self.peripherals
        site = Step.from_address(cpu.position.running).address
        now = self.timeline.now() - cpu.code.cycles_from(site)
        if peripherals.registers.mpu.control or cpu.registers[r.CONTROL] & r.NPRIV:
            peripherals.check_access(address, Barred.READ if value is None else Barred.WRITE, site)
        result = 0
        if value is None:
            result = peripherals.read(address, size, site, now)
        else:
            peripherals.write(address, size, value, site, now)
        if peripherals.needs_pause:
            peripherals.needs_pause = False
            cpu.meter.limit = -1
        return result

    def _wait(self, sleep: Sleep, until: int | None, to_sleep: bool) -> End | None:
        """Sleep until the core wakes. If the leg ends first, return how."""
        now = self.timeline.now()
        cycles_before = self.cpu.meter.cycles
        end = self.sleeper.wait(sleep, now, until, to_sleep)
        self.timeline.around.slept += self.cpu.meter.cycles - cycles_before
        if end:
            return end
        self.sleep = None
        if sleep is Sleep.SPIN:  # the engines would stop at the endless loop again, before they reach the limit
            self._take_exception(self.timeline.now())
        return None

    def _advance_to_tick(self) -> int | None:
        """Run the Cpu while a tick's breakpoint is set. Return None if it stopped there, and otherwise its stop."""
        cpu = self.cpu
        try:
            stop = cpu.advance()
        finally:
            step = self._tick_stop.clear()
        if stop != Stop.BREAKPOINT or cpu.position.step != step:
            return stop
        if not self._tick_stop.move_on(self.timeline.now()):
            self._take_exception(self._tick_stop.time)
        return None

    def _on_stopped(self, stopped: Stopped) -> None:
        """Raise a fault again, with what only the surroundings know. Return if it is no fault after all."""
        cpu = self.cpu
        machine = cpu.machine
        now = self.timeline.now()
        around = self.timeline.around
        if isinstance(stopped, Spinning):
            is_called_code = self.peripherals.access is Permission.CALL and around.stack_in_use == self._first_stack
            if is_called_code or cpu.registers[[r.IPSR, r.PRIMASK, r.FAULTMASK]].any():
                raise stopped
            self.sleep = Sleep.SPIN
        elif stopped.cause is not None:
            raise stopped
        elif machine.stop == Stop.NO_THUMB and machine.detail in self.exceptions.returns and cpu.core.is_armv8m:
            self._leave_handler(now)  # the lowest bit of EXC_RETURN is clear in the Non-secure state
        elif machine.stop == Stop.STACK_OVERFLOW and around.has_tasks:
            raise Stopped(self.stacks.overflow(machine.detail, around), machine.site)
        elif machine.stop == Stop.BARRED:
            access, address = divmod(machine.detail, 1 << 32)
            raise Stopped(self.peripherals.bars.cause(address, access), machine.site)
        else:
            raise stopped

    def _set_limit(self, until: int | None) -> None:
        """Tell the meter when Python must next have a turn."""
        cpu = self.cpu
        meter = cpu.meter
        registers = self.timeline.around.registers
        is_timed = registers.timers.control or registers.nvic.pending or registers.alarms or until is not None
        needs_look = is_timed or self.timeline.row_start is not None or self.peripherals.polls.long_poll
        deadline = self._deadline(until) if needs_look and self.takes_exceptions else NEVER
        meter.deadline = deadline
        if self._lets_block_run:
            self._lets_block_run = False
            edge = cpu.code.edge(cpu.code.current, cpu.position.pc, bool(cpu.position.taken))
            deadline = max(deadline, meter.cycles + edge.price.cycles)
        meter.limit = min(deadline, cpu.batch.start_cycles + meter.max_cycles)

    def _deadline(self, until: int | None) -> int:
        """Return the meter's count at the next interrupt or at the time `until`, or -1 if an exception is due now."""
        cpu = self.cpu
        now = self.timeline.now()
        if poll := self.peripherals.polls.long_poll:
            self._keep_moment(poll, now)
        controller = self.timeline.around.registers.nvic
        cpu.machine.wakes_on_unmask = bool(controller.pending & controller.enabled)
        if controller.due(cpu.registers) is not None:
            return -1
        due = self.peripherals.next_interrupt()
        if due is None or (until is not None and until < due):
            due = until
        return NEVER if due is None else cpu.meter.cycles + max(due - now, 0)

    def _on_limit(self, now: int, splits_blocks: bool) -> None:
        """The next block would end after the limit. Take the exception that is due, or else let that block run.

        Unless the run `splits_blocks`, a tick that falls inside the block comes before it, or if that would be early by
        over half of its period, after it.
        """
        cpu = self.cpu
        meter = cpu.meter
        timers = self.timeline.around.registers.timers
        if meter.limit >= cpu.batch.start_cycles + meter.max_cycles:
            raise too_long(cpu, self.peripherals.access)
        cpu.machine.wakes_on_unmask = False
        early = max(meter.limit - meter.cycles, 0)
        is_tick = timers.next_interrupt() == now + early
        if is_tick and early and splits_blocks and self._tick_stop.set_in_next_block(now + early):
            self._lets_block_run = True
            return
        ticks_early = is_tick and early <= timers.period // 2
        is_taken = self._take_exception(now + early if ticks_early else now)
        self._lets_block_run = meter.limit >= 0 and not (is_taken or ticks_early)

    def _keep_moment(self, poll: Poll, now: int) -> None:
        polls = self.peripherals.polls
        polls.long_poll = None
        state = self.timeline.save()
        state.surroundings.clock = now
        moment = Moment(poll, state, self.cpu.suspend(), polls.beside(poll))
        self.moments.note(moment, self.peripherals.access is Permission.START_UP)

    def _take_exception(self, now: int) -> bool:
        """Enter the handler of the exception that is due. Return False if none is."""
        if not self.takes_exceptions:
            return False
        around = self.timeline.around
        if around.registers.timers.control or around.registers.alarms:
            self.peripherals.settle(now)
        number = around.registers.nvic.due(self.cpu.registers)
        if number is None:
            return False
        self.exceptions.enter(number, around)
        return True

    def _leave_handler(self, now: int) -> None:
        around = self.timeline.around
        self.peripherals.settle(now)
        is_back_in_thread = self.exceptions.leave(around) and not self.cpu.registers[r.IPSR]
        if is_back_in_thread and control.setting(around.registers, control.SCR) & control.SLEEPONEXIT:
            self.sleep = Sleep.WFI
