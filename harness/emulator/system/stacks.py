"""The main stack and the stack of each task: where each one ends, and how deep it has been.

A task is whatever runs on the process stack pointer. It is known by the memory that its stack has used, so no kernel
needs to be recognised. One that is recognised tells exactly where a task's stack ends.
"""

import struct
from collections.abc import Callable
from typing import TypeVar

from harness.calling import variables
from harness.calling.expressions import Expressions
from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.system.state import MAIN_STACK, Stack, Surroundings
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol
from harness.firmware.types import TypeKind

_Found = TypeVar("_Found")

# By a variable that shows the kernel: its record of the running task, and the fields of the stack's start and its name.
_KERNELS = {
    "pxCurrentTCB": ("pxCurrentTCB", "pxStack", "pcTaskName"),  # FreeRTOS
    "_kernel": ("_kernel.cpus[0].current", "stack_info.start", "name"),  # Zephyr
    "_tx_thread_current_ptr": ("_tx_thread_current_ptr", "tx_thread_stack_start", "tx_thread_name"),  # ThreadX
    "osRtxInfo": ("osRtxInfo.thread.run.curr", "stack_mem", "name"),  # Keil RTX
}
_LEAST_STACK_BYTES = 32  # one exception's frame
_LONGEST_NAME = 32
_MOST_SAVED_BYTES = 128  # that a kernel puts below a task's frame: r4 to r11, s16 to s31 and a few words of its own


class Stacks:
    def __init__(self, cpu: Cpu, image: Image) -> None:
        self.deepest = {MAIN_STACK: 0}  # bytes by the stack's name, since the chip was made
        self._cpu = cpu
        self._image = image
        self._in_row: dict[int, int] = {}  # the lowest address in this row, by the stack's top
        self._parked: tuple[int, int, bytes] | None = None  # the last task to be interrupted: its place, sp, r4 to r11

    def start_row(self) -> None:
        self._in_row.clear()
        self._parked = None

    def deepest_in_row(self, around: Surroundings) -> int:
        """The most bytes that any one stack has held, counted from its top."""
        self.note(around, self._cpu.meter.lowest_sp)
        return max(top - lowest for top, lowest in self._in_row.items())

    def note(self, around: Surroundings, lowest: int, number: int | None = None) -> None:
        """A stack, by default the one in use, has reached an address."""
        number = around.stack_in_use if number is None else number
        stack = around.stacks[number]
        self._in_row[stack.top] = min(lowest, self._in_row.get(stack.top, lowest))
        if lowest < stack.lowest:
            around.stacks = _with(around.stacks, number, stack._replace(lowest=lowest))
        if stack.top - lowest > self.deepest.get(stack.name, -1):
            self.deepest[stack.name] = stack.top - lowest

    def reach(self, address: int, around: Surroundings, what: str) -> None:
        """The core itself puts something on the stack in use."""
        meter = self._cpu.meter
        if address < max(meter.stack_floor, self._cpu.registers[r.SP_LIMIT]):
            raise Stopped(f"{self.overflow(address, around)}; there is no room for {what}", self._cpu.position.pc)
        meter.lowest_sp = min(meter.lowest_sp, address)

    def overflow(self, pointer: int, around: Surroundings) -> str:
        """The cause of a fault, for a pointer below the stack in use."""
        floor = max(self._cpu.meter.stack_floor, int(self._cpu.registers[r.SP_LIMIT]))
        return _overflow(around.stacks[around.stack_in_use], around.stack_in_use, pointer, floor)

    def swap(self, around: Surroundings, is_resumed: bool = False) -> None:
        """Change from the main stack pointer to the process's, or back, as an exception does."""
        registers, sp = self._cpu.registers, self._cpu.isa.sp
        if registers[r.CONTROL] & r.SPSEL:
            self._parked = around.stack_in_use, int(registers[sp]), registers[4:12].tobytes()
        registers[r.CONTROL] ^= r.SPSEL
        registers[sp], registers[r.OTHER_SP] = registers[r.OTHER_SP], registers[sp]
        registers[r.SP_LIMIT], registers[r.OTHER_SP_LIMIT] = registers[r.OTHER_SP_LIMIT], registers[r.SP_LIMIT]
        self.follow(around, is_resumed)
        if around.stack_in_use and self._parked and self._parked[0] != around.stack_in_use:
            self._note_saved_registers(around, *self._parked)

    def follow(self, around: Surroundings, is_resumed: bool = False) -> None:
        """The stack pointer may have moved to another stack. `is_resumed` says that it is back where it once was."""
        cpu, meter = self._cpu, self._cpu.meter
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
        meter.lowest_sp = min(pointer, self._in_row.get(stack.top, pointer))

    def place_main(self, pointer: int, around: Surroundings) -> None:
        """Find the main stack's floor, unless that is known for a pointer."""
        main = around.stacks[0]
        if main.floor and main.floor <= pointer <= main.top:
            return
        floor = self._floor(pointer)
        is_same = floor == self._floor(main.top) and pointer <= main.top
        around.stacks = _with(
            around.stacks, 0, main._replace(floor=floor) if is_same else Stack(MAIN_STACK, floor, pointer, pointer)
        )

    def _floor(self, pointer: int) -> int:
        if not self._cpu.memory.holds(pointer - 1, 1, writable=True):
            raise Stopped(
                f"the stack pointer is {pointer:#010x}, outside the image's RAM; if the chip has RAM there, pass ram="
            )
        return self._cpu.memory.layout.stack_floor(self._image, pointer)

    def _task_at(self, pointer: int, around: Surroundings, is_resumed: bool) -> int:
        """The place of the task's stack among `around.stacks`. A new one is added."""
        tasks = list(enumerate(around.stacks))[1:]
        known = next((n for n, stack in tasks if _is_in(pointer, stack)), None)
        if known is not None and pointer > around.stacks[known].top:
            around.stacks = _with(around.stacks, known, around.stacks[known]._replace(top=pointer))
        if known is not None and is_resumed:
            return known
        new = self._describe(pointer)
        if known is not None:
            if new.is_exact and new.floor != around.stacks[known].floor:  # a deleted task's memory is in use again
                around.stacks = _with(around.stacks, known, new)
            return known
        if any(stack.name == new.name for stack in around.stacks):
            new = new._replace(name=f"{new.name} at {pointer:#010x}")
        stacks = (*around.stacks, new)
        around.stacks = tuple(stack if stack.is_exact else _above_others(stack, stacks) for stack in stacks)
        return len(stacks) - 1

    def _describe(self, top: int) -> Stack:
        """A stack that starts at `top`, as the kernel's records or else the variable around it tell."""
        floor = self._floor(top)
        holder = next((v for v in self._image.variables() if v.address < top <= v.address + v.size), None)
        name = holder.source_name if holder else f"task at {top:#010x}"
        floor = max(floor, holder.address) if holder else floor
        if not self._image.has_debug:
            return Stack(name, floor, top, top, False)
        expressions = Expressions(self._image, self._cpu.memory.read_checked)
        kernel = next((fields for mark, fields in _KERNELS.items() if self._image.address_of(mark) is not None), None)
        if kernel:
            task, start_field, name_field = kernel
            start = _attempt(lambda: int(variables.read(expressions, f"{task}->{start_field}", None, None)))
            if start and floor <= start < top:
                text = _attempt(lambda: expressions.pointer(f"{task}->{name_field}")[0])
                label = self._cpu.memory.read(text or 0, _LONGEST_NAME).partition(b"\0")[0].decode("ascii", "replace")
                return Stack(label if text and label and label.isprintable() else name, start, top, top)
        part = _attempt(lambda: _innermost_array(expressions, holder, top)) if holder else None
        return Stack(*(part or (name, floor)), top, top, False)

    def _note_saved_registers(self, around: Surroundings, number: int, frame: int, saved: bytes) -> None:
        """A kernel saves a task's other registers below its frame, without moving any stack pointer there."""
        self._parked = None
        below = self._cpu.memory.read(frame - _MOST_SAVED_BYTES, _MOST_SAVED_BYTES)
        places = [below.rfind(saved[:16]), below.rfind(saved[16:])]  # a baseline core stores them four at a time
        if min(places) >= 0 and abs(places[0] - places[1]) <= 16 and any(struct.unpack("<8I", saved)):
            lowest = frame - _MOST_SAVED_BYTES + min(places)
            stack = around.stacks[number]
            if lowest < stack.floor:
                cause = _overflow(stack, number, lowest, stack.floor)
                raise Stopped(f"{cause}; there is no room for the registers that a task switch saves")
            self.note(around, lowest, number)


def _overflow(stack: Stack, number: int, pointer: int, floor: int) -> str:
    which = f"the stack of the task {stack.name}" if number else "the main stack"
    return f"stack overflow: {which} grows to {stack.top - pointer:,} bytes, and has room for {stack.top - floor:,}"


def _is_in(pointer: int, stack: Stack) -> bool:
    """Whether a pointer lies in what a stack has used, or too near its top to be another's."""
    return stack.lowest < pointer <= stack.top or abs(pointer - stack.top) < _LEAST_STACK_BYTES


def _with(stacks: tuple[Stack, ...], number: int, stack: Stack) -> tuple[Stack, ...]:
    return (*stacks[:number], stack, *stacks[number + 1 :])


def _above_others(stack: Stack, stacks: tuple[Stack, ...]) -> Stack:
    """Where tasks share one pool of memory, each stack ends at the top of the next one down."""
    return stack._replace(
        floor=max([stack.floor, *(other.top for other in stacks if other.top <= stack.lowest and other is not stack)])
    )


def _innermost_array(expressions: Expressions, holder: Symbol, top: int) -> tuple[str, int]:
    """The name and the start of the array that holds the byte below `top`, such as `tasks[2].stack`."""
    name = holder.source_name
    address, ctype, _ = expressions.place(holder.name)
    while True:
        offset = top - 1 - address
        if ctype.kind is TypeKind.ARRAY and ctype.target.kind in (TypeKind.ARRAY, TypeKind.STRUCT):
            item = ctype.target.complete
            if item.size <= 8:  # Zephyr wraps each byte of a stack in a struct
                return name, address
            name += f"[{offset // item.size}]"
            address += offset - offset % item.size
            ctype = item
            continue
        fields = ctype.complete.fields.values() if ctype.kind is TypeKind.STRUCT else ()
        field = next((f for f in fields if f.offset <= offset < f.offset + f.type.size), None)
        if field is None or field.type.kind not in (TypeKind.ARRAY, TypeKind.STRUCT):
            return name, address
        name += f".{field.name}"
        address += field.offset
        ctype = field.type


def _attempt(look_up: Callable[[], _Found]) -> _Found | None:
    """Debug information may be missing, and a kernel may be built without a field."""
    try:
        return look_up()
    except HarnessError:
        return None
