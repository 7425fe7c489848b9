"""Tell the reference engine which memory is barred: by the MPU, or because DMA should have filled it.

A *bar* is a range of addresses with the accesses that it forbids. Only the reference engine checks bars. So code that
one of the MPU's applies to is not translated, and translated code hands over any access that comes to one of DMA's.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import BY_DMA, UNPRIVILEGED_SHIFT, Barred, Stopped
from harness.emulator.system.arrays import Variables
from harness.emulator.system.mpu import Bar, Mpu
from harness.emulator.system.state import Transfer
from harness.firmware.image import Image
from harness.native import address_of

_MOST_KNOWN_MPUS = 256
_VERBS = {Barred.READ: "read of", Barred.WRITE: "write to", Barred.EXECUTE: "jump to"}


class Bars:
    """The bars that are in force, as an array that the machine points to."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self.are_set = False
        self.has_mpu_bars = False
        self.filled: Sequence[tuple[int, int]] = ()  # the address and size of what the running model writes itself
        self._cpu = cpu
        self._image = image
        self._variables = Variables(image, cpu.memory)
        self._by_mpu: dict[Mpu, list[Bar]] = {}
        self._transfers: Sequence[Transfer] = ()
        self._bars: list[Bar] = []
        self._array = np.zeros(0, np.int64)

    def set(self, mpu: Mpu, transfers: Sequence[Transfer]) -> None:
        """Bar what the MPU forbids, and reading those of the transfers that the running model does not fill."""
        for address, size in self.filled:
            transfers = without(transfers, address, size)
        if transfers != self._transfers:
            self._cpu.memory.clear_hints()
        self._transfers = transfers
        of_mpu = self._of_mpu(mpu) if mpu.is_on else []
        self._bars = of_mpu + [Bar(start, end, _for_all_code(Barred.READ) | BY_DMA) for start, end, _ in transfers]
        self._array = np.array(self._bars, np.int64)
        bus = self._cpu.machine.bus
        bus.bars = address_of(self._array)
        bus.bar_count = len(self._bars)
        bus.protected = int(np.bitwise_or.reduce([BY_DMA if transfers else 0, *(bar.forbids for bar in of_mpu)]))
        self.has_mpu_bars = bool(of_mpu)
        self.are_set = bool(self._bars)
        self._cpu.batch.first_deadline = -1  # the next row must come to Python at once, to have its own put back

    def check(self, address: int, size: int, access: Barred, site: int) -> None:
        """Raise Stopped if a bar forbids an access that Python makes for the instruction at `site`."""
        registers = self._cpu.registers
        for bar in self._bars:
            is_unprivileged = registers[r.CONTROL] & r.NPRIV and not registers[r.IPSR]
            applies = bar.forbids & (access << UNPRIVILEGED_SHIFT if is_unprivileged else access)
            if applies and max(address, bar.start) < min(address + size, bar.end):
                raise Stopped(self.cause(max(address, bar.start), access | bar.forbids & BY_DMA), site)

    def cause(self, address: int, access: int) -> str:
        """Return the cause of the fault for a barred access. `access` is one of Barred, perhaps with BY_DMA."""
        place = f"{address:#010x}"
        if variable := self._variables.at(address):
            place += f", in the variable {variable.source_name}"
        if not access & BY_DMA:
            return forbidden(Barred(access), place)
        register = next(each.register for each in self._transfers if each.start <= address < each.end)
        return (
            f"read of {place}, whose address was given to the peripheral register at {register:#010x}, as for DMA, "
            "which the emulator does not model; put the data there with write(), or with an Input that has at=; "
            f"if the peripheral only reads that memory, say so with registers={{{register:#010x}: harness.Register()}}"
        )

    def _of_mpu(self, mpu: Mpu) -> list[Bar]:
        """Return the MPU's bars. What the engines refuse anyway is left out, as a needless bar slows the code."""
        if mpu not in self._by_mpu:
            if len(self._by_mpu) == _MOST_KNOWN_MPUS:
                self._by_mpu.clear()
            layout = self._cpu.memory.layout
            allowed: list[tuple[tuple[int, int], int]] = [(span, Barred.READ) for span in layout.flash]
            allowed += [(span, Barred.READ | Barred.WRITE) for span in layout.ram]
            allowed += [(span, Barred.EXECUTE) for span in self._code]
            bars = (
                bar._replace(forbids=bar.forbids & _for_all_code(accesses))
                for span, accesses in allowed
                for bar in mpu.bars(*span)
            )
            self._by_mpu[mpu] = [bar for bar in bars if bar.forbids]
        return self._by_mpu[mpu]

    @cached_property
    def _code(self) -> list[tuple[int, int]]:
        """For each section that has functions, the range from the start of its first to the end of its last."""
        functions = [symbol for symbol in self._image.symbols if symbol.is_code and symbol.size]
        spans = []
        for section in self._image.sections:
            if inside := [each for each in functions if section.address <= each.address < section.end]:
                spans.append((min(each.address for each in inside), max(each.address + each.size for each in inside)))
        return spans


def forbidden(access: Barred, place: str) -> str:
    """Return the cause of the fault for an access that the MPU forbids."""
    return f"{_VERBS[access]} {place}, which the MPU forbids"


def without(transfers: Sequence[Transfer], start: int, size: int) -> tuple[Transfer, ...]:
    """Return the transfers that are left once the test has put data at these addresses."""
    return tuple(each for each in transfers if each.end <= start or start + size <= each.start)


def _for_all_code(accesses: int) -> int:
    """Return the flags that bar accesses to privileged and to unprivileged code."""
    return accesses | accesses << UNPRIVILEGED_SHIFT
