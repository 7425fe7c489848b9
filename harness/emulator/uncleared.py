"""Variables in .bss that start-up code has failed to clear.

A plain call or run finds zeros in them, so that an image with makeshift start-up code can be tried out. A chip would
not, so a check also runs with noise in every such byte that nothing has written since: see uncleared_check.py.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.calling.values import Array
from harness.emulator.cpu import Cpu
from harness.emulator.memory import noise
from harness.firmware.image import Image
from harness.native import address_of


@dataclass(frozen=True, eq=False)
class Uncleared:
    """The bytes of .bss that nothing has written since power-on."""

    flags: Array  # 1 for each such byte of `Memory.ram`
    first_read: int = 0  # the address of one that was read before a model was made; its state then cannot be known


def find(cpu: Cpu, image: Image) -> Uncleared | None:
    """Return the bytes of .bss in which start-up code has left the noise of power-on, and put zeros there."""
    memory = cpu.memory
    found = None
    for section in image.sections:
        if "bss" in section.name.lower() and not section.data:
            part = memory.in_ram(section.address, section.size)
            contents = memory.ram[part]
            untouched = contents == noise(part.start, section.size)
            # One byte in 255 that a constructor writes equals the noise by chance.
            if untouched.sum() > max(np.count_nonzero(contents) // 2, 1) or untouched.all():
                found = found or Uncleared(np.zeros(len(memory.ram), np.uint8))
                found.flags[part] = untouched
                contents[untouched] = 0
    return found


class Tracker:
    """Inside its with block, all code runs in the reference engine, which notes accesses to the uncleared bytes."""

    def __init__(self, cpu: Cpu, before: Uncleared) -> None:
        self._machine = cpu.machine
        self._flags = before.flags.copy()
        self._distance = address_of(self._flags) - address_of(cpu.memory.ram)
        self._first_read = before.first_read
        self._translates = cpu.machine.translates

    def __enter__(self) -> Self:
        self._machine.bus.uncleared_distance = self._distance
        self._machine.bus.uncleared_read = self._first_read
        self._machine.translates = False
        return self

    def __exit__(self, *_: object) -> None:
        self._first_read = self._machine.bus.uncleared_read
        self._machine.bus.uncleared_distance = 0
        self._machine.translates = self._translates

    @property
    def outcome(self) -> Uncleared | None:
        """What is uncleared after the with block, or None if every byte was written before it was read."""
        return Uncleared(self._flags, self._first_read) if self._flags.any() or self._first_read else None


def after_write(before: Uncleared, cpu: Cpu, address: int, size: int) -> Uncleared:
    """Return what is still uncleared after the host has written to these bytes of RAM."""
    flags = before.flags.copy()
    flags[cpu.memory.in_ram(address, size)] = 0
    return Uncleared(flags, before.first_read)


def with_noise(ram: Array, flags: Array) -> Array:
    """Return a copy of the RAM in which the flagged bytes hold what they did at power-on."""
    return np.where(flags, noise(0, len(ram)), ram)
