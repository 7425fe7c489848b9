"""The guest's memory as Python sees it: one host array, the arena, and the page tables of pages.py that map it."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.calling.values import MAX_BUFFER_BYTES, Array
from harness.emulator import pages
from harness.emulator.machine import Machine
from harness.emulator.memory_map import HARNESS_BYTES, Extent, MemoryMap
from harness.emulator.pages import PAGE, PAGE_BITS, PAGES, PageKind
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.native import address_of
from harness.text import counted

_BUFFER_GAP = 64 << 10  # unmapped, so that a wild index lands in no other buffer
_FIRST_BUFFER = 1 << 20  # within the harness's addresses
_MOST_BUFFERS = 1000  # of one call
_FIRST_LEAD = 64  # bytes from the start of its page to the first buffer
_LEAD_STEP = 256  # each buffer starts so much further in, as those that start alike would share the host's cache sets
_BESIDE_BUFFERS = 0xA5  # what a read of a whole word finds beside a buffer's first or last byte
_ERASED = 0xFF
_LANDING_BYTES = 64  # from the return address on; Unicorn must be able to fetch there, though nothing there is run


@dataclass(frozen=True)
class Buffer:
    """An argument's memory, which has its pages to itself."""

    name: str
    address: int
    offset: int  # in the arena
    size: int  # in bytes
    is_const: bool  # a prediction must leave it as it was
    is_refilled: bool  # before every row, so what a row writes to it need not be undone


class Memory:
    """One machine's memory. Its arena holds the flash, then the RAM, then the buffers of the call that is running."""

    def __init__(self, layout: MemoryMap, image: Image, machine: Machine) -> None:
        self.layout = layout
        self.return_address = layout.harness_base
        self.buffers: tuple[Buffer, ...] = ()
        self._machine = machine
        self._next_buffer = _FIRST_BUFFER
        self._hints = np.zeros((0, 2), np.int64)

        flash = [*layout.flash, (self.return_address, self.return_address + _LANDING_BYTES)]
        size = sum(_whole_pages(*region) for region in (*flash, *layout.ram))
        size += MAX_BUFFER_BYTES + (2 * _MOST_BUFFERS + 1) * PAGE  # each buffer may waste a page at either end
        self.arena = lazy_zeros(size)
        self._backup = lazy_zeros(size)
        self._opened = lazy_zeros(8 * size // PAGE).view(np.int64)
        tables = lazy_zeros(pages.TABLE_BYTES)
        self._kinds = np.frombuffer(tables, np.uint8, PAGES, pages.KINDS)
        self._distances = np.frombuffer(tables, np.int64, PAGES, pages.DISTANCES)
        self._read_starts = np.frombuffer(tables, np.uint32, PAGES, pages.READ_STARTS)
        self._read_sizes = np.frombuffer(tables, np.uint32, PAGES, pages.READ_SIZES)
        self._write_starts = np.frombuffer(tables, np.uint32, PAGES, pages.WRITE_STARTS)
        self._write_sizes = np.frombuffer(tables, np.uint32, PAGES, pages.WRITE_SIZES)
        self._base = address_of(self.arena)
        machine.bus.tables = address_of(tables)
        machine.bus.arena = self._base
        machine.bus.backup_distance = address_of(self._backup) - self._base
        machine.bus.opened = address_of(self._opened)

        self.flash_bytes = self._map_regions(flash, 0, PageKind.FLASH)
        self._used = self._map_regions(layout.ram, self.flash_bytes, PageKind.RAM)  # the buffers start here
        self.arena[: self.flash_bytes] = _ERASED
        self.ram = self.arena[self.flash_bytes : self._used]
        self.ram[:] = noise(0, len(self.ram))
        self._code = [*layout.ram, *((section.address, section.end) for section in image.sections)]
        self.write(self.return_address, layout.isa.no_operation * (_LANDING_BYTES // 2))
        for address, data in image.stored:
            self.write(address, data)

    def kind(self, address: int) -> int:
        """Return the PageKind at an address. Between a region's end and its page's, there is nothing."""
        page = address >> PAGE_BITS
        kind = int(self._kinds[page])
        inside = 0 <= address - int(self._read_starts[page]) < int(self._read_sizes[page])
        return kind if inside or kind == PageKind.DEVICE else PageKind.NOTHING

    def in_flash(self, address: int) -> bool:
        return bool(self._kinds[address >> PAGE_BITS] == PageKind.FLASH)

    def literal(self, address: int) -> int | None:
        """Return the word at an address, or None if it can change."""
        return self.read_word(address) if self.in_flash(address) and self.holds(address, 4) else None

    def shares_page_with_memory(self, address: int) -> bool:
        return bool(self._kinds[address >> PAGE_BITS] > PageKind.DEVICE)

    def map_devices(self, start: int, end: int) -> None:
        """Give the peripherals every page between two addresses that holds no memory."""
        kinds = self._kinds[_pages(start, end)]
        kinds[kinds == PageKind.NOTHING] = PageKind.DEVICE

    def room(self, address: int) -> int:
        """Return how many bytes of one region or buffer lie from an address on."""
        page = address >> PAGE_BITS
        if page >= PAGES:
            return 0
        offset = address - int(self._read_starts[page])
        return 0 if offset < 0 else max(int(self._read_sizes[page]) - offset, 0)

    def holds(self, address: int, size: int, writable: bool = False) -> bool:
        """Whether these bytes lie in one region or buffer, which if `writable` is not flash."""
        return self.room(address) >= size and not (writable and size and self.in_flash(address))

    def holds_code(self, address: int) -> bool:
        """Whether an instruction may lie at an address. None does in the erased flash around the image's sections."""
        return any(start <= address < end for start, end in self._code) or self.kind(address) >= PageKind.BUFFER

    def offset_of(self, address: int) -> int:
        """Return where an address lies in the arena."""
        return address + int(self._distances[address >> PAGE_BITS]) - self._base

    def in_ram(self, address: int, size: int) -> slice:
        """Return where some bytes lie in `ram`."""
        start = self.offset_of(address) - self.flash_bytes
        return slice(start, start + size)

    def host_address(self, address: int) -> int:
        return self._base + self.offset_of(address)

    def read(self, address: int, size: int) -> bytes:
        """Return `size` bytes, or fewer where the memory ends."""
        size = min(size, self.room(address))
        return bytes(self.arena[self.offset_of(address) :][:size]) if size else b""

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def read_checked(self, address: int, size: int) -> bytes:
        """Return exactly `size` bytes from an address that the user has given, or raise a HarnessError."""
        if not self.holds(address, size):
            raise HarnessError(
                f"cannot read {counted(size, 'byte')} at {address:#010x}, which is neither flash nor RAM"
            )
        return self.read(address, size)

    def write(self, address: int, data: bytes) -> None:
        self.note_write(address, len(data))
        self.arena[self.offset_of(address) :][: len(data)] = np.frombuffer(data, np.uint8)

    def write_checked(self, address: int, data: bytes) -> None:
        if not self.holds(address, len(data), writable=True):
            raise HarnessError(
                f"cannot write {counted(len(data), 'byte')} at {address:#010x}, as not all of that is RAM"
            )
        self.write(address, data)

    def note_write(self, address: int, size: int) -> None:
        """While rows are being undone, have a write by the host undone too."""
        if self._machine.batch.undoes and size:
            pages.note_write.call(address_of(self._machine), address, size)

    def back_up(self, offset: int, size: int) -> None:
        """Make this part of the arena, as it is now, what undoing a row returns to."""
        self._backup[offset : offset + size] = self.arena[offset : offset + size]

    def close_write_windows(self) -> None:
        """Forget what stores have written, so that the next undo copies back only what is written from now on."""
        self._write_sizes[self._opened[: self._machine.bus.opened_count]] = 0
        self._machine.bus.opened_count = 0
        self.clear_hints()

    def clear_hints(self) -> None:
        """Make translated code look up again whatever it has remembered."""
        self._hints.fill(0)

    def add_hints(self, count: int) -> int:
        """Make room for a unit's hints, and return the number of the first. All hints are cleared."""
        first = len(self._hints)
        self._hints = np.zeros((first + count, 2), np.int64)
        self._machine.bus.hints = address_of(self._hints)
        return first

    def allocate(self, wanted: Iterable[Buffer]) -> tuple[Buffer, ...]:
        """Return one call's buffers with their places. As given, each address is how far to start past a multiple of 8.

        Addresses move on from call to call, so that a pointer kept from another call faults.
        """
        wanted = list(wanted)
        if len(wanted) > _MOST_BUFFERS:
            raise HarnessError(f"this call needs {len(wanted):,} buffers, and the limit is {_MOST_BUFFERS:,}")
        if self._next_buffer + sum(buffer.size + 2 * _BUFFER_GAP for buffer in wanted) > HARNESS_BYTES:
            self._next_buffer = _FIRST_BUFFER
        placed = []
        offset = self._used
        for number, buffer in enumerate(wanted):
            lead = _FIRST_LEAD + _LEAD_STEP * (number % 8) + buffer.address
            address = self.layout.harness_base + self._next_buffer + lead
            placed.append(Buffer(buffer.name, address, offset + lead, buffer.size, buffer.is_const, buffer.is_refilled))
            span = _whole_pages(address, address + buffer.size + 4)
            offset += span
            self._next_buffer += span + _BUFFER_GAP
        return tuple(placed)

    def show(self, buffers: tuple[Buffer, ...]) -> None:
        """Map these buffers in place of the last ones."""
        self.close_write_windows()
        for old in self.buffers:
            touched = _pages(old.address, old.address + old.size)
            self._kinds[touched] = self._read_sizes[touched] = self._write_sizes[touched] = 0
        self.buffers = buffers
        self._consts = np.array([(new.address, new.size) for new in buffers if new.is_const and new.size], np.int64)
        self._machine.bus.consts = address_of(self._consts)
        self._machine.bus.const_count = len(self._consts)
        for new in buffers:
            end = new.address + new.size
            self._map(new.address, end, new.offset, PageKind.CONST_BUFFER if new.is_const else PageKind.BUFFER)
            self.arena[new.offset - 4 : new.offset] = self.arena[new.offset + new.size :][:4] = _BESIDE_BUFFERS
            if new.is_refilled and not new.is_const:
                self._write_starts[_pages(new.address, end)] = new.address
                self._write_sizes[_pages(new.address, end)] = new.size

    def _map_regions(self, regions: Iterable[Extent], offset: int, kind: PageKind) -> int:
        """Give each region whole pages of the arena from an offset on, and return the offset after them."""
        for start, end in regions:
            self._map(start, end, offset + start % PAGE, kind)
            offset += _whole_pages(start, end)
        return offset

    def _map(self, start: int, end: int, offset: int, kind: PageKind) -> None:
        touched = _pages(start, end)
        self._kinds[touched] = kind
        self._distances[touched] = self._base + offset - start
        self._read_starts[touched] = start
        self._read_sizes[touched] = end - start


def _pages(start: int, end: int) -> slice:
    return slice(start >> PAGE_BITS, end + PAGE - 1 >> PAGE_BITS)


def _whole_pages(start: int, end: int) -> int:
    """Return the bytes in all pages that the addresses touch."""
    return (end + PAGE - 1 & -PAGE) - (start & -PAGE)


def noise(start: int, size: int) -> Array:
    """Return what this part of `Memory.ram` holds at power-on. No byte is zero, and it is the same in every run."""
    period = _noise_period()
    return np.resize(np.roll(period, -start), size)


@cache
def _noise_period() -> Array:
    mixed = np.arange(1, 1 + (1 << 16), dtype=np.uint32) * np.uint32(0x9E37_79B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EB_CA6B)
    return ((mixed >> 16) % 255 + 1).astype(np.uint8)


def lazy_zeros(size: int) -> Array:
    """Return page-aligned bytes that take host memory only where touched. A forked process gets its own copy."""
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
