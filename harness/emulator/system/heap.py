"""Watch the calls of sbrk, as most versions of it give out memory that does not exist, or that the stack is in."""

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.system.state import Surroundings
from harness.firmware.image import Image

_FAILED = 0xFFFF_FFFF  # what sbrk returns if it has no memory


class Heap:
    """Follows the heap's size, by a breakpoint at sbrk and at each address that it returns to."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self.start = 0
        self.most_bytes = 0  # the largest that the heap has been in this run
        self._cpu = cpu
        self._sbrk = image.address_of("_sbrk") or image.address_of("sbrk")
        # By the address that sbrk returns to: the bytes that it was asked for, or None once it has returned.
        self._requests: dict[int, int | None] = {}

    @property
    def breakpoints(self) -> list[int]:
        return [] if self._sbrk is None else [self._sbrk, *self._requests]

    def on_breakpoint(self, address: int, around: Surroundings) -> bool:
        """Note a call of sbrk or its return. Return True if `breakpoints` may have changed."""
        cpu = self._cpu
        if address in self._requests:
            self._after_sbrk(address, around)
        if address != self._sbrk:
            return False
        return_address = int(cpu.registers[cpu.isa.link]) & ~1
        self._requests[return_address] = int(cpu.registers.view("i4")[cpu.isa.arguments[0]])
        return True

    def _after_sbrk(self, address: int, around: Surroundings) -> None:
        cpu = self._cpu
        growth = self._requests[address]
        self._requests[address] = None
        old_end = int(cpu.registers[cpu.isa.arguments[0]])
        if growth is None or old_end == _FAILED:
            return
        start = self.start = around.heap[0] or old_end
        end = old_end + growth
        around.heap = (start, end)
        self.most_bytes = max(self.most_bytes, end - start)
        pointer = int(cpu.registers[cpu.isa.sp])
        main_pointer = int(cpu.registers[r.OTHER_SP]) if around.stack_in_use else pointer
        meets_stack = old_end <= main_pointer < end
        if meets_stack or (growth > 0 and not cpu.memory.holds(old_end, growth, writable=True)):
            where = "into the stack" if meets_stack else "past the end of RAM"
            raise Stopped(f"heap overflow: the heap grows to {end - start:,} bytes, {where}", address - 1)
        cpu.meter.stack_floor = around.floor_below(pointer)
