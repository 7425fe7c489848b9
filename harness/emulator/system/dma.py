"""Find the memory that firmware hands to a peripheral for direct memory access (DMA).

No DMA controller is modelled, so such memory would keep its old contents, and a test would pass on data that no sensor
gave. Nor does a register tell which way its data goes. So whenever a register without a rule is given the address of a
variable, the buffer there becomes a `Transfer`. To read it is a fault until the test has filled it.

Two things show that no data is on its way. A buffer that holds text is a message for the peripheral to send. And a
register that is also given *data*, which is any word but 0 that is the address of nothing, takes no pointers: it may be
a port's pins or a CRC unit, whose words look like addresses by chance.
"""

import bisect
import re

import numpy as np

from harness.calling.values import Array
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.memory import noise
from harness.emulator.pages import PageKind
from harness.emulator.system.arrays import Variables
from harness.emulator.system.state import Registers, Transfer
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol

_BLANK_BYTES = 16  # so many show that the memory at an address is blank
_TEXT = re.compile(rb"[ -~\t\r\n\x1b]+")
_TEXT_BYTES = 16  # so many show that a buffer holds text
_WORD_BYTES = 4


class Dma:
    """Works out how much memory a pointer in a peripheral's register stands for."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self._cpu = cpu
        self._image = image
        self._variables = Variables(image, cpu.memory)

    def is_data(self, word: int) -> bool:
        """Return whether a word that a register is given cannot be a pointer."""
        return word != 0 and self._cpu.memory.kind(word) == PageKind.NOTHING

    def refuse_if_short_lived(self, pointer: int, register: int, site: int) -> None:
        """Raise Stopped if a call hands over an argument or a local variable, which the test has no way to fill."""
        cpu = self._cpu
        is_local = cpu.registers[cpu.isa.sp] <= pointer < cpu.batch.entry_sp
        if is_local or cpu.memory.kind(pointer) == PageKind.BUFFER:
            raise Stopped(
                f"it gives the address of {'a local variable' if is_local else 'an argument'} to the peripheral "
                f"register at {register:#010x}, as for DMA, which the emulator does not model; stub the driver, or "
                "give the register a rule: Register(write=f) can do the transfer",
                site,
            )

    def new_transfer(self, pointer: int, register: int, registers: Registers) -> Transfer | None:
        """Return the transfer that a pointer in a register starts, unless it is known or the test has filled it."""
        known = [transfer.start for transfer in registers.transfers if transfer.register == register]
        if pointer in known or self._cpu.memory.kind(pointer) != PageKind.RAM:
            return None
        # A driver that sends a command may then have the reply put in its place, through another register.
        if self._holds_text(pointer) and list(registers.values.values()).count(pointer) == 1:
            return None
        variable = self._variables.at(pointer)
        if variable is None:
            is_in_heap = pointer < self._cpu.meter.stack_floor
            # A block of the heap is given out again, so only one that was never used can be told to be DMA's.
            end = pointer + 4 if is_in_heap and self._is_blank(pointer, _BLANK_BYTES) else None
        else:
            end = self._end_of_buffer(pointer, variable)
            # A driver that moves through a ring buffer would otherwise add a bar for every place in it.
            is_further_on = any(variable.address <= start < pointer for start in known)
            is_flag = pointer.bit_count() == 1  # RAM often starts at 0x20000000, which is also bit 29
            if end is None and not is_further_on and not is_flag:
                is_blank = pointer + _BLANK_BYTES <= variable.address + variable.size
                end = pointer + (4 if is_blank and self._is_blank(pointer, _BLANK_BYTES) else 1)
        if end is None or _overlaps(registers.filled, pointer, end):
            return None
        return Transfer(pointer, end, register)

    def _end_of_buffer(self, pointer: int, variable: Symbol) -> int | None:
        """Return the end of the variable or array that starts at a pointer, or None if it points into the middle."""
        if pointer == variable.address and (not self._image.has_debug or self._is_blank(pointer, variable.size)):
            return variable.address + variable.size
        part = self._variables.innermost(variable, pointer)
        return pointer + part.size if part and part.is_array and part.address == pointer else None

    def _holds_text(self, address: int) -> bool:
        """Return whether an address holds a string that is too varied to be one word, repeated to fill a buffer."""
        start = self._held(address, _TEXT_BYTES).tobytes().partition(b"\0")[0]
        if not _TEXT.fullmatch(start) or self._is_blank(address, len(start)):
            return False
        variety = len(set(start))
        return variety > _WORD_BYTES or (variety > 2 and start.endswith(b"\n"))

    def _held(self, address: int, size: int) -> Array:
        return self._cpu.memory.ram[self._place_in_ram(address) :][:size]

    def _place_in_ram(self, address: int) -> int:
        return self._cpu.memory.offset_of(address) - self._cpu.memory.flash_bytes

    def _is_blank(self, address: int, size: int) -> bool:
        """Return whether memory holds only zeros, or only the noise of power-on."""
        held = self._held(address, size)
        return not held.any() or np.array_equal(held, noise(self._place_in_ram(address), len(held)))


def with_range(edges: tuple[int, ...], start: int, end: int) -> tuple[int, ...]:
    """Return a set of addresses with a range added. `edges` holds the start and the end of each range, in order."""
    low = bisect.bisect_left(edges, start)
    high = bisect.bisect_right(edges, end)
    # An even place lies between two ranges, so the new range has an edge of its own there.
    new_start = () if low % 2 else (start,)
    new_end = () if high % 2 else (end,)
    return edges[:low] + new_start + new_end + edges[high:]


def _overlaps(edges: tuple[int, ...], start: int, end: int) -> bool:
    place = bisect.bisect_right(edges, start)
    return place % 2 == 1 or (place < len(edges) and edges[place] < end)
