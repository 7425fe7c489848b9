"""The guest's memory: one host array, the arena, and a page table that the hooks read."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.values import MAX_BUFFER_BYTES, Array
from harness.emulator import bus
from harness.emulator.isa import Riscv
from harness.emulator.memory_map import WINDOW_BYTES, MemoryMap
from harness.emulator.records import DEVICE, EXECUTE, PAGE, PAGE_BITS, READ, SCB_PAGE, TAIL, WRITE
from harness.errors import HarnessError
from harness.firmware.image import Image

_GUARD = np.full(Riscv.page, 0xA5, np.uint8)
_BUFFER_GAP = 64 << 10  # unmapped, so that a wild index lands in no other buffer
_FIRST_BUFFER = 1 << 20  # within the window
_SPARE_PAGES = 2048  # for those that buffers use in part
# Pages 64 apart can share a TLB slot. Code and data tend to start at multiples of that, and stacks to end there.
_QUIET_PAGE = 37


@dataclass(frozen=True)
class Buffer:
    """An argument's memory. Its last whole word ends a page, so the byte after it is on another one.

    Up to three further bytes, the tail, start that next page, where a hook checks every access. That keeps the
    buffer word-aligned, as firmware expects, and still catches an overrun by one byte whatever value it writes.
    """

    name: str
    address: int
    offset: int  # in the arena
    size: int
    guard_bytes: int  # the rest of its first page


class Memory:
    def __init__(self, layout: MemoryMap, image: Image, machine: Any) -> None:
        self.layout, self._page = layout, layout.isa.page
        page, return_code = self._page, layout.isa.jump_to_scratch  # where the hook has put the next row's function
        self.return_address = layout.window + (_QUIET_PAGE - 1) * page
        self.buffers: tuple[Buffer, ...] = ()
        self._machine = machine
        size = sum(end - start for start, end in layout.flash + layout.ram) + MAX_BUFFER_BYTES + _SPARE_PAGES * page
        self.arena = _zeros(size, np.uint8)
        self._pages = _zeros(1 << 32 - PAGE_BITS, np.uint32)
        self._backup = _zeros(size, np.uint8)  # each written page as it was before
        self._dirty = _zeros(size // PAGE, np.uint8)
        self._written = _zeros(size // PAGE, np.int64)
        self._tails = _zeros(size // PAGE, np.uint8)
        self._used = 0

        for start, end in [*layout.flash, (self.return_address, self.return_address + page)]:
            self.map(start, end, READ | EXECUTE)
        self.arena[: self._used] = 0xFF  # erased flash
        self.flash_bytes = self._used
        for start, end in layout.ram:
            self.map(start, end, READ | WRITE | EXECUTE)
        for start in layout.isa.own_memory:
            self.map(start, start + page, READ | WRITE)
        self.ram = self.arena[self.flash_bytes : self._used]
        self._next_buffer = _FIRST_BUFFER
        self._code = [(self.return_address, self.return_address + len(return_code)), *layout.ram]
        self._code += [(section.address, section.end) for section in image.sections]

        self.write(self.return_address, return_code)
        for address, data in image.stored:
            self.write(address, data)
        tables = {"pages": self._pages, "dirty": self._dirty, "written": self._written, "tails": self._tails}
        for name, array in {"arena": self.arena, "backup": self._backup, "guard": _GUARD, **tables}.items():
            machine[name] = array.ctypes.data
        machine["scb"], machine["page"] = self.host_address(SCB_PAGE), page

    def map(self, start: int, end: int, permissions: int) -> None:
        self._point(start, end, self._used, permissions)
        self._used += end - start

    def unmap(self, start: int, end: int) -> None:
        self._covering(start, end)[:] = 0

    def permissions(self, address: int) -> int:
        return int(self._pages[address >> PAGE_BITS]) % PAGE & ~DEVICE

    def in_flash(self, address: int) -> bool:
        return self.permissions(address) & (EXECUTE | WRITE) == EXECUTE

    def map_devices(self, start: int, end: int) -> None:
        """Leave to the peripherals whatever is not memory there."""
        pages = self._covering(start, end)
        pages[pages == 0] = DEVICE

    def is_device(self, address: int) -> bool:
        return bool(self._pages[address >> PAGE_BITS] == DEVICE)

    def holds(self, address: int, size: int, writable: bool = False) -> bool:
        pages = self._pages[address >> PAGE_BITS : address + size + PAGE - 1 >> PAGE_BITS]
        return address + size <= 1 << 32 and bool((pages & (WRITE if writable else READ)).all())

    def read_checked(self, address: int, size: int) -> bytes:
        if not self.holds(address, size):
            raise HarnessError(f"cannot read {size:,} byte(s) at {address:#010x}, which is neither flash nor RAM")
        return self.read(address, size)

    def write_checked(self, address: int, data: bytes) -> None:
        overruns = any(b.address <= address <= b.address + b.size < address + len(data) for b in self.buffers)
        if overruns or not self.holds(address, len(data), writable=True):
            raise HarnessError(f"cannot write {len(data):,} byte(s) at {address:#010x}, as not all of that is RAM")
        self.write(address, data)

    def note_write(self, address: int, size: int) -> None:
        """While rows are undone, so must be what the host writes."""
        if self._machine["context"]:
            for page in range(address & -PAGE, address + size, PAGE):
                bus.note_write(int(self._machine["address"]), self.offset_of(page))

    def host_address(self, address: int) -> int:
        return int(self.arena.ctypes.data) + self.offset_of(address)

    def holds_code(self, address: int) -> bool:
        """False in the erased flash between and after the image's sections."""
        return any(start <= address < end for start, end in self._code)

    def read(self, address: int, size: int) -> bytes:
        return b"".join(view.tobytes() for view in self._views(address, size))

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def write(self, address: int, data: bytes) -> None:
        self.note_write(address, len(data))
        done = 0
        for view in self._views(address, len(data)):
            view[:] = np.frombuffer(data, np.uint8, len(view), done)
            done += len(view)

    def forget_writes(self) -> None:
        """Start a new list of written pages. The TLB must be flushed too, or it lets writes pass unseen."""
        self._dirty[self._written[: self._machine["written_count"]] >> PAGE_BITS] = 0
        self._machine["written_count"] = 0

    def never_undo(self, buffers: list[Buffer]) -> None:
        """Of those that are shown. What is zeroed before every row need not be put back after it."""
        for buffer in buffers:
            self._dirty[buffer.offset >> PAGE_BITS : buffer.offset + buffer.size + PAGE - 1 >> PAGE_BITS] = 1

    def allocate(self, sizes: list[tuple[str, int]]) -> tuple[Buffer, ...]:
        """Lay out one call's buffers. Addresses move on, so that a pointer kept from another call faults."""
        if self._next_buffer + sum(size + 3 * _BUFFER_GAP for _, size in sizes) > WINDOW_BYTES:
            self._next_buffer = _FIRST_BUFFER
        self._next_buffer += (_QUIET_PAGE * self._page - self._next_buffer) % _BUFFER_GAP
        buffers, offset = [], self._used
        for name, size in sizes:
            guard_bytes = -(size & -4) % self._page
            address = self.layout.window + self._next_buffer + guard_bytes
            buffers.append(Buffer(name, address, offset + guard_bytes, size, guard_bytes))
            offset += guard_bytes + (size & -4) + self._page
            self._next_buffer += guard_bytes + (size & -4) + self._page + _BUFFER_GAP
        return tuple(buffers)

    def show(self, buffers: tuple[Buffer, ...]) -> None:
        """Map these buffers in place of the last ones. The TLB must be flushed after."""
        for old in self.buffers:
            self.unmap(old.address, old.address + old.size)
            self._dirty[old.offset >> PAGE_BITS : old.offset + old.size + PAGE - 1 >> PAGE_BITS] = 0
        self.buffers = buffers
        for new in buffers:
            tail, tail_offset = new.address + (new.size & -4), new.offset + (new.size & -4)
            self.arena[new.offset - new.guard_bytes : new.offset] = _GUARD[0]
            self._point(new.address - new.guard_bytes, tail, new.offset - new.guard_bytes, READ | WRITE)
            if new.size % 4:
                self.arena[tail_offset : tail_offset + 4] = _GUARD[0]
                self._tails[tail_offset >> PAGE_BITS] = new.size % 4
                self._point(tail, tail + self._page, tail_offset, READ | WRITE | TAIL)

    def _covering(self, start: int, end: int) -> Array:
        """The table's entries for all of Unicorn's pages that the addresses touch."""
        return self._pages[(start & -self._page) >> PAGE_BITS : end + -end % self._page >> PAGE_BITS]

    def _point(self, start: int, end: int, offset: int, permissions: int) -> None:
        self._pages[start >> PAGE_BITS : end >> PAGE_BITS] = np.arange(offset, offset + end - start, PAGE) | permissions

    def offset_of(self, address: int) -> int:
        return int(self._pages[address >> PAGE_BITS]) & -PAGE | address % PAGE

    def _views(self, address: int, size: int) -> list[Array]:
        starts = [address, *range(address + PAGE & -PAGE, address + size, PAGE)]
        ends = [*starts[1:], address + size]
        return [self.arena[self.offset_of(start) :][: end - start] for start, end in zip(starts, ends, strict=True)]


def _zeros(count: int, dtype: type[np.generic]) -> Array:
    """Page-aligned, and backed by host memory only where it is touched. A forked process gets its own copy."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY), dtype)
