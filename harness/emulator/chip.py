"""The engine with all that surrounds a core: peripherals, the SysTick interrupt, semihosting, stubs and the heap.

All of it is Python, and costs nothing until the firmware uses it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from harness.calling.values import Array
from harness.emulator import csrs
from harness.emulator.engine import Engine
from harness.emulator.memory_map import MemoryMap
from harness.emulator.peripherals import Peripherals, Poll, Registers
from harness.emulator.program import Program
from harness.emulator.records import NOWHERE, Stop, Stopped
from harness.emulator.stubs import Stub
from harness.firmware.cores import Core
from harness.firmware.image import Image

_VTOR, _SHPR3 = 0xE000_ED08, 0xE000_ED20
_SYSTICK, _FPCA = 15, 4
# Cycles to enter an exception, from Arm's Technical Reference Manuals. Leaving it is taken to cost the same.
_ENTRY_CYCLES = {"cortex-m0": 16, "cortex-m0plus": 15}


@dataclass(frozen=True)
class Thread:
    """Code that was stopped, and can go on."""

    address: int
    previous: int  # block
    context: Any


@dataclass
class Surroundings:
    """The firmware's state, but for RAM and the core's registers."""

    stack_pointer: int  # where calls start
    stack_floor: int = 0
    registers: Registers = field(default_factory=Registers)
    stubs: dict[int, Stub] = field(default_factory=dict)
    clock: int = 0  # cycles since reset
    retired: int = 0  # and instructions
    heap: tuple[int, int] = (0, 0)  # start and end
    main: Thread | None = None
    interrupted: Thread | None = None

    def copy(self) -> "Surroundings":
        return replace(self, registers=self.registers.copy())

    @property
    def calls_python(self) -> bool:
        """The user's callbacks may keep state of their own, so their rows must run here and in order."""
        rules = (self.registers.rules or {}).values()
        return any(rule.read or rule.write for rule in rules) or any(callable(s.result) for s in self.stubs.values())


@dataclass(frozen=True, eq=False)
class State:
    ram: Array
    context: Any
    surroundings: Surroundings


class Chip(Engine):
    def __init__(self, image: Image, core: Core, layout: MemoryMap, max_cycles: int) -> None:
        super().__init__(image, core, layout, max_cycles)
        self._image, self._entry_cycles = image, _ENTRY_CYCLES.get(core.family, 12)
        self.peripherals = Peripherals(self.memory, bit_banding=core.family in ("cortex-m3", "cortex-m4"))
        self.around = Surroundings(layout.stack_top)
        self.heap_bytes = 0  # the most that the last run had
        self.last_poll: tuple[Poll, State, Thread] | None = None  # and a moment in it
        self._row_start: Surroundings | None = None  # while every row starts afresh
        self._row = self._epoch = self._retired = 0
        self._handler_end, self.main_end = self.memory.return_address + 4, self.memory.return_address + 8
        self._rests: dict[tuple[int, int], int] = {}
        self._unmaskers: dict[int, object] = {}
        self._heap_steps: dict[int, int | None] = {}  # by the address that sbrk returns to
        sbrk = image.address_of("_sbrk") or image.address_of("sbrk")
        if sbrk is not None:
            self.watch(sbrk, Chip._on_sbrk)

    def save(self) -> State:
        return State(self.memory.ram.copy(), self.uc.context_save(), self.around.copy())

    def load(self, state: State) -> None:
        self.memory.ram[:] = state.ram
        self.uc.context_restore(state.context)
        self.surround(state.surroundings.copy())

    def surround(self, around: Surroundings) -> None:
        if around.stubs.keys() - self.around.stubs.keys():
            self.forget_code()  # a stub is noticed only on an edge that is new
        self.around = around

    def run(self, program: Program, rows: Array, undo_to: Any = None) -> Array:
        self.begin(isolated=undo_to is not None)
        try:
            return super().run(program, rows, undo_to)
        finally:
            self._end()

    def run_main(self, stops: Collection[int]) -> int:
        """Let the main thread go on to one of `stops`, and give the address. Later calls go below its stack."""
        machine, thread = self.machine, self.around.main
        assert thread is not None
        self.begin(isolated=False)
        self.forget_program()
        machine["row"], machine["row_cycles"] = 0, machine["cycles"]
        machine["entry_sp"], self.peripherals.starting_up = self.memory.layout.stack_top, True
        leaving = thread.address in stops  # which is no arrival

        def arrive(chip: Engine, address: int) -> None:
            nonlocal leaving
            if not leaving:
                chip.stop_here(address)
            leaving = False

        watches = [self.watch(address, arrive) for address in stops]
        try:
            self.advance(self.resume(thread), {*stops, self.main_end} - {thread.address})
        finally:
            self.peripherals.starting_up = False
            for watch in watches:
                self.unwatch(watch)
            self._end()
        address = self.register("pc")
        self.around.main = Thread(address, NOWHERE, self.uc.context_save())
        self.isa.leave_it(self.uc)  # calls do not start inside its IT block
        self.place_stack(self.register("sp"))
        return address

    def place_stack(self, pointer: int) -> None:
        self.around.stack_pointer = pointer
        self.around.stack_floor = self.memory.layout.stack_floor(self._image, pointer)

    def thread_at(self, address: int) -> Thread:
        return Thread(address, int(self.machine["previous"]), self.uc.context_save())

    def resume(self, thread: Thread) -> int:
        self.uc.context_restore(thread.context)
        self.machine["previous"] = thread.previous
        return thread.address

    def begin(self, isolated: bool) -> None:
        around, machine = self.around, self.machine
        self._row_start = around.copy() if isolated else None
        self._row, self._epoch, self.last_poll = -1, int(machine["cycles"]), None
        if self.isa.served:  # only a CSR shows instructions, and a small call feels every read of the record
            self._retired = int(machine["instructions"])
        self.peripherals.begin(around.registers)
        self.heap_bytes = around.heap[1] - around.heap[0]
        machine["stack_floor"] = self._floor(around.stack_pointer) if self.heap_bytes else around.stack_floor
        if isolated:
            machine["first_floor"] = machine["stack_floor"]
        # The meter starts rows by itself. Where each is to be interrupted at the same moment, it is told to stop then.
        due = around.registers.timers.next_interrupt() if isolated else None
        machine["max_cycles"] = self.max_cycles if due is None else min(max(due - around.clock, 0), self.max_cycles)

    def advance(self, address: int, stops: Collection[int]) -> int:
        while True:
            stubs = self.around.stubs
            try:
                address = super().advance(address, (*stops, *stubs, self._handler_end))
            except Stopped as stopped:
                if stopped.cause or int(self.machine["stop"]) != Stop.NONE or (after := self._serve()) is None:
                    raise
                address = after
                continue
            if address in stops or int(self.machine["stop"]) != Stop.NEW_EDGE:
                return address
            self._now()
            if address != self._handler_end:
                stubs[address].run(self)
                address = self.register(self.isa.link) & ~1
            elif (thread := self.around.interrupted) is not None:
                self.machine["cycles"] += self._entry_cycles
                self.around.interrupted, address = None, self.resume(thread)
            else:
                raise Stopped("jump to the return address of an interrupt that has ended")

    def on_device(self, address: int, size: int, value: int | None, site: int) -> int:
        now, peripherals = self._now() - self._rest_of_block(site), self.peripherals
        result = 0
        if value is None:
            result = peripherals.read(address, size, site, now)
        else:
            peripherals.write(address, size, value, site, now)
        if peripherals.needs_pause:
            peripherals.needs_pause, self.machine["limit"] = False, -1
        return result

    def csr_state(self) -> tuple[dict[int, int], csrs.Counts]:
        now, retired = self._now(), int(self.machine["instructions"]) - self._retired
        return self.around.registers.csrs, (now, self.around.retired + retired)

    def deadline(self, address: int) -> int | None:
        timers = self.around.registers.timers
        if self._row_start is None and self.peripherals.poll is None and not timers.control and not timers.masked:
            return None
        now, poll = self._now(), self.peripherals.poll
        if poll is not None and (self.last_poll is None or self.last_poll[0] is not poll):
            state = self.save()
            state.surroundings.clock = now
            self.last_poll = poll, state, self.thread_at(address)
        if self.around.registers.timers.masked:  # blocks end at these instructions
            for last in (block[-1] for block in self.edges.blocks.values()):
                if last.name in ("cps", "msr") and last.address not in self._unmaskers:
                    self._unmaskers[last.address] = self.watch(last.address, Chip._on_unmask)
        due = self._next_interrupt()
        if due is None:
            return None
        deadline = int(self.machine["cycles"]) + max(due - now, 0)
        if self._row_start is None:  # time runs on from row to row
            self.machine["pause_at"] = min(self.machine["pause_at"], deadline)
        return deadline

    def on_deadline(self, address: int) -> int:
        """Enter the SysTick handler, unless it is masked. The next block would have run past the tick."""
        machine, timers, now = self.machine, self.around.registers.timers, self._now()
        due = timers.next_interrupt()
        assert due is not None
        timers.settle(max(due, now))
        priority = self.memory.read_word(_SHPR3) >> 24
        if self.register("primask") or self.register("faultmask") or 0 < self.register("basepri") <= priority:
            timers.masked = True
            return address
        timers.pending_since = None
        self.around.interrupted = self.thread_at(address)
        pointer = self.register("sp") - (104 if self.register("control") & _FPCA else 32) & -8
        if pointer < machine["stack_floor"]:
            raise Stopped("stack overflow: there is no room for the SysTick interrupt's frame", address)
        table = self.memory.read_word(_VTOR) or self._image.vector_table
        if table is None or not self.memory.holds(table + 4 * _SYSTICK, 4):
            raise Stopped("the SysTick interrupt is enabled, but the image has no vector table", address)
        machine["lowest_sp"], machine["previous"] = min(machine["lowest_sp"], pointer), NOWHERE
        machine["cycles"] += self._entry_cycles
        self.isa.leave_it(self.uc)
        self.set_register("sp", pointer)
        self.set_register("lr", self._handler_end | 1)
        return self.memory.read_word(table + 4 * _SYSTICK) & ~1

    def _next_interrupt(self) -> int | None:
        """The handler does not interrupt itself."""
        return None if self.around.interrupted else self.around.registers.timers.next_interrupt()

    def _end(self) -> None:
        if self._row_start is None:
            self.around.clock += int(self.machine["cycles"]) - self._epoch
            if self.isa.served:
                self.around.retired += int(self.machine["instructions"]) - self._retired
        else:
            self.around, self._row_start = self._row_start, None

    def _now(self) -> int:
        """The time. It also notices that the meter has started a row afresh, and does the same."""
        machine = self.machine
        if self._row_start is not None and machine["row"] != self._row:
            self._row, self._epoch = int(machine["row"]), int(machine["row_cycles"])
            self._retired, self.around = int(machine["row_instructions"]), self._row_start.copy()
            self.peripherals.begin(self.around.registers)
        return self.around.clock + int(machine["cycles"]) - self._epoch

    def _rest_of_block(self, site: int) -> int:
        """The meter counts a block as it enters it. This much of that is still to come."""
        key = int(self.machine["previous"])
        if (key, site) not in self._rests:
            charges = next((found for (_, block), found in self.edges.charges.items() if block == key), [])
            own = charges[len(charges) - len(self.edges.blocks.get(key, ())) :]  # the first may be the branch to it
            self._rests[key, site] = sum(cycles for address, cycles in own if address >= site)
        return self._rests[key, site]

    def _serve(self) -> int | None:
        """Where to go on after a semihosting call, or a sleep that SysTick ends. None if it stopped for neither."""
        block, pc = self.edges.blocks.get(int(self.machine["previous"])), self.register("pc")
        last, now = block[-1] if block else None, self._now()
        if last and last.name == "bkpt" and last.immediate == 0xAB and last.address == pc:
            self.semihost(pc)
            return last.end
        due = self._next_interrupt()
        if last and last.name in ("wfi", "wfe") and last.end == pc and due is not None:
            self.machine["cycles"] += max(due - now, 0)
            return pc
        return None

    def _on_unmask(self, _: int) -> None:
        self._now()
        if self.around.registers.timers.masked:
            self.around.registers.timers.masked, self.machine["limit"] = False, -1

    def _floor(self, pointer: int) -> int:
        end = self.around.heap[1]
        return max(self.around.stack_floor, end if end <= pointer else 0)

    def _on_sbrk(self, _: int) -> None:
        back = self.register(self.isa.link) & ~1
        if back not in self._heap_steps:
            self.watch(back, Chip._after_sbrk)
        self._heap_steps[back] = (self.register(self.isa.arguments[0]) + 2**31) % 2**32 - 2**31

    def _after_sbrk(self, address: int) -> None:
        """Most versions of sbrk give out memory that does not exist, or that the stack is in."""
        step, self._heap_steps[address] = self._heap_steps[address], None
        old, pointer = self.register(self.isa.arguments[0]), self.register("sp")
        if step is None or old == 0xFFFF_FFFF:
            return
        self._now()
        start, end = self.around.heap = self.around.heap[0] or old, old + step
        self.heap_bytes = max(self.heap_bytes, end - start)
        if old <= pointer < end or (step > 0 and not self.memory.holds(old, step, writable=True)):
            where = "into the stack" if old <= pointer < end else "past the end of RAM"
            raise Stopped(f"heap overflow: the heap grows to {end - start:,} bytes, {where}", address - 1)
        self.machine["stack_floor"] = self._floor(pointer)
