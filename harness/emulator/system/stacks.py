"""The main stack and the stack of each task: where each one ends, and how deep it has been.

A *task* is whatever runs on the process stack pointer. It is known by the memory that its stack has used, so no kernel
needs to be recognised. A stack's *number* is its place in `Surroundings.stacks`, where the main stack's is 0.
"""

from typing import NamedTuple

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.system.state import MAIN_STACK, Stack, Surroundings
from harness.emulator.system.tasks import describe_stack
from harness.firmware.image import Image

_LEAST_STACK_BYTES = 32  # one exception's frame
_MOST_SAVED_BYTES = 128  # that a kernel puts below a task's frame: r4 to r11, s16 to s31 and a few words of its own


class _Interrupted(NamedTuple):
    """The task that an exception has interrupted last."""

    number: int  # of its stack
    frame: int  # the address of the exception's frame
    registers: bytes  # r4 to r11, which a kernel saves if it switches to another task


class Stacks:
    """Follows the stack pointer from one stack to another, and keeps the meter's floor at that stack's end."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self.deepest = {MAIN_STACK: 0}  # the most bytes that each stack has held since the chip was made, by name
        self._cpu = cpu
        self._image = image
        self._lowest_in_row: dict[int, int] = {}  # by the stack's top
        self._interrupted: _Interrupted | None = None

    def start_row(self) -> None:
        self._lowest_in_row.clear()
        self._interrupted = None

    def deepest_in_row(self, around: Surroundings) -> int:
        """Return the most bytes that any one stack has held in this row, counted from its top."""
        self.note(around, self._cpu.meter.lowest_sp)
        return max(top - lowest for top, lowest in self._lowest_in_row.items())

    def note(self, around: Surroundings, lowest: int, number: int | None = None) -> None:
        """Record that a stack, by default the one in use, has reached the address `lowest`."""
        number = around.stack_in_use if number is None else number
        stack = around.stacks[number]
        self._lowest_in_row[stack.top] = min(lowest, self._lowest_in_row.get(stack.top, lowest))
        if lowest < stack.lowest:
            _replace_stack(around, number, stack._replace(lowest=lowest))
        if stack.top - lowest > self.deepest.get(stack.name, -1):
            self.deepest[stack.name] = stack.top - lowest

    def reach(self, address: int, around: Surroundings, what: str) -> None:
        """Let the core itself put `what` at an address of the stack in use. Raise Stopped if there is no room."""
        meter = self._cpu.meter
        if address < max(meter.stack_floor, self._cpu.registers[r.SP_LIMIT]):
            raise Stopped(f"{self.overflow(address, around)}; there is no room for {what}", self._cpu.position.pc)
        meter.lowest_sp = min(meter.lowest_sp, address)

    def overflow(self, pointer: int, around: Surroundings) -> str:
        """Return the cause of the fault for a stack pointer that lies below the stack in use."""
        floor = max(self._cpu.meter.stack_floor, int(self._cpu.registers[r.SP_LIMIT]))
        return _overflow(around.stacks[around.stack_in_use], around.stack_in_use, pointer, floor)

    def swap(self, around: Surroundings, is_resumed: bool = False) -> None:
        """Change from the main stack pointer to the process's, or back, as an exception does."""
        registers = self._cpu.registers
        sp = self._cpu.isa.sp
        if registers[r.CONTROL] & r.SPSEL:
            self._interrupted = _Interrupted(around.stack_in_use, int(registers[sp]), registers[4:12].tobytes())
        registers[r.CONTROL] ^= r.SPSEL
        registers[sp], registers[r.OTHER_SP] = registers[r.OTHER_SP], registers[sp]
        registers[r.SP_LIMIT], registers[r.OTHER_SP_LIMIT] = registers[r.OTHER_SP_LIMIT], registers[r.SP_LIMIT]
        self.follow(around, is_resumed)
        if around.stack_in_use and self._interrupted and self._interrupted.number != around.stack_in_use:
            self._note_saved_registers(around, self._interrupted)

    def follow(self, around: Surroundings, is_resumed: bool = False) -> None:
        """Find the stack that the stack pointer is in now. `is_resumed` says that it is back where it once was."""
        cpu = self._cpu
        meter = cpu.meter
        pointer = int(cpu.registers[cpu.isa.sp])
        self.note(around, meter.lowest_sp)
        if cpu.registers[r.CONTROL] & r.SPSEL:
            around.stack_in_use = self._task_at(pointer, around, is_resumed)
        else:
            around.stack_in_use = 0
            self.place_main(pointer, around)
        stack = around.stacks[around.stack_in_use]
        around.stack_floor = stack.floor
        meter.stack_floor = around.floor_below(pointer)
        meter.lowest_sp = min(pointer, self._lowest_in_row.get(stack.top, pointer))

    def place_main(self, pointer: int, around: Surroundings) -> None:
        """Make the main stack the one that holds a pointer. Start-up code may have moved it from its first place."""
        main = around.stacks[0]
        if main.floor and main.floor <= pointer <= main.top:
            return
        floor = self._floor(pointer)
        is_same = floor == self._floor(main.top) and pointer <= main.top
        _replace_stack(around, 0, main._replace(floor=floor) if is_same else Stack(MAIN_STACK, floor, pointer, pointer))

    def _floor(self, pointer: int) -> int:
        if not self._cpu.memory.holds(pointer - 1, 1, writable=True):
            raise Stopped(
                f"the stack pointer is {pointer:#010x}, outside the image's RAM; if the chip has RAM there, pass ram="
            )
        return self._cpu.memory.layout.stack_floor(self._image, pointer)

    def _task_at(self, pointer: int, around: Surroundings, is_resumed: bool) -> int:
        """Return the number of the task's stack that holds a pointer. A stack that is new is added."""
        known = next((number for number, stack in enumerate(around.stacks) if number and _holds(stack, pointer)), None)
        if known is not None and pointer > around.stacks[known].top:
            _replace_stack(around, known, around.stacks[known]._replace(top=pointer))
        if known is not None and is_resumed:
            return known
        new = describe_stack(self._image, self._cpu.memory, pointer, self._floor(pointer))
        if known is not None:
            if new.is_exact and new.floor != around.stacks[known].floor:  # a deleted task's memory is in use again
                _replace_stack(around, known, new)
            return known
        if any(stack.name == new.name for stack in around.stacks):
            new = new._replace(name=f"{new.name} at {pointer:#010x}")
        stacks = (*around.stacks, new)
        around.stacks = tuple(stack if stack.is_exact else _above_others(stack, stacks) for stack in stacks)
        return len(stacks) - 1

    def _note_saved_registers(self, around: Surroundings, task: _Interrupted) -> None:
        """Count the registers that a kernel has saved below a task's frame.

        It does so without moving any stack pointer there, so they are found by their values.
        """
        self._interrupted = None
        start = task.frame - _MOST_SAVED_BYTES
        below = self._cpu.memory.read(start, _MOST_SAVED_BYTES)
        # A baseline core stores them four at a time, in either order.
        places = [below.rfind(task.registers[:16]), below.rfind(task.registers[16:])]
        if min(places) >= 0 and abs(places[0] - places[1]) <= 16 and any(task.registers):
            lowest = start + min(places)
            stack = around.stacks[task.number]
            if lowest < stack.floor:
                cause = _overflow(stack, task.number, lowest, stack.floor)
                raise Stopped(f"{cause}; there is no room for the registers that a task switch saves")
            self.note(around, lowest, task.number)


def _overflow(stack: Stack, number: int, pointer: int, floor: int) -> str:
    which = f"the stack of the task {stack.name}" if number else "the main stack"
    return f"stack overflow: {which} grows to {stack.top - pointer:,} bytes, and has room for {stack.top - floor:,}"


def _holds(stack: Stack, pointer: int) -> bool:
    """Return whether a pointer lies in what a stack has used, or too near its top to be another's."""
    return stack.lowest < pointer <= stack.top or abs(pointer - stack.top) < _LEAST_STACK_BYTES


def _replace_stack(around: Surroundings, number: int, stack: Stack) -> None:
    around.stacks = (*around.stacks[:number], stack, *around.stacks[number + 1 :])


def _above_others(stack: Stack, stacks: tuple[Stack, ...]) -> Stack:
    """Return a stack with its floor raised to the top of the next one down, as tasks may share one pool of memory."""
    tops_below = [other.top for other in stacks if other.top <= stack.lowest and other is not stack]
    return stack._replace(floor=max([stack.floor, *tops_below]))
