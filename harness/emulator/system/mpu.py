"""Cortex-M's memory protection unit: its registers, and which accesses they forbid.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B3.5, and Armv8-M's (DDI 0553), B10.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.emulator.machine import UNPRIVILEGED_SHIFT, Barred

_TYPE, _CTRL, _RNR, _RBAR = range(0xE000_ED90, 0xE000_EDA0, 4)
_ENABLE = 1  # in CTRL, and in a region's RASR or RLAR
_PRIVDEFENA = 4  # in CTRL: privileged code may reach what no region covers
_VALID = 16  # in Armv7-M's RBAR: the lowest four bits choose the region
_REGIONS = 8  # that MPU_TYPE reports; firmware for a chip with 16 may still use them all
_MOST_REGIONS = 16
_GRAIN = 32  # the least size and alignment of a region, in bytes
_SUBREGIONS = 8
_ALL = Barred.READ | Barred.WRITE | Barred.EXECUTE
# By the field AP: what privileged code may not do, and what other code may not.
_V7_FORBIDS = [
    (_ALL, _ALL),
    (0, _ALL),
    (0, Barred.WRITE),
    (0, 0),
    (_ALL, _ALL),
    (Barred.WRITE, _ALL),
    (Barred.WRITE, Barred.WRITE),
    (Barred.WRITE, Barred.WRITE),
]
_V8_FORBIDS = [(0, _ALL), (0, 0), (Barred.WRITE, _ALL), (Barred.WRITE, Barred.WRITE)]

REGISTERS = frozenset(range(_TYPE, _RBAR + 32, 4))  # a region's two registers have three aliases each


class Bar(NamedTuple):
    """A range of addresses, and the accesses to it that are forbidden."""

    start: int
    end: int
    forbids: int  # Barred accesses, with those of unprivileged code shifted by UNPRIVILEGED_SHIFT


@dataclass(frozen=True)
class Mpu:
    """The MPU's registers. It is never changed, so that its bars can be kept by it."""

    is_v8: bool = False
    control: int = 0
    number: int = 0  # of the region that the registers show
    words: tuple[int, ...] = (0,) * 2 * _MOST_REGIONS  # RBAR, then RASR or RLAR, of each region

    @property
    def is_on(self) -> bool:
        return bool(self.control & _ENABLE)

    def read(self, address: int) -> int:
        if address < _RBAR:
            return {_TYPE: _REGIONS << 8, _CTRL: self.control, _RNR: self.number}[address]
        index = self._index(address)
        shows_number = not self.is_v8 and index % 2 == 0
        return self.words[index] | (self.number if shows_number else 0)

    def after_write(self, address: int, value: int) -> "Mpu":
        """Return the MPU as it is after a write to one of REGISTERS."""
        if address == _TYPE:
            return self
        if address == _CTRL:
            return replace(self, control=value & 7)
        if address == _RNR:
            return replace(self, number=value % _MOST_REGIONS)
        mpu = self
        if not self.is_v8 and (address - _RBAR) % 8 == 0:
            if value & _VALID:
                mpu = replace(self, number=value % _MOST_REGIONS)
            value &= -_GRAIN
        index = Mpu._index(mpu, address)
        return replace(mpu, words=(*mpu.words[:index], value, *mpu.words[index + 1 :]))

    def forbids(self, address: int) -> int:
        """Return the accesses that are forbidden at an address, as in `Bar.forbids`."""
        holding = [region.forbids for region in self._regions() if region.start <= address < region.end]
        if not holding and self.control & _PRIVDEFENA:
            return _ALL << UNPRIVILEGED_SHIFT
        if not holding or (self.is_v8 and len(holding) > 1):  # Armv8-M's regions must not overlap
            return _ALL | _ALL << UNPRIVILEGED_SHIFT
        return holding[-1]

    def bars(self, start: int, end: int) -> Iterator[Bar]:
        """Cut a range of addresses wherever a region starts or ends, and yield each piece with what it forbids."""
        edges = {edge for region in self._regions() for edge in (region.start, region.end) if start < edge < end}
        for low, high in itertools.pairwise(sorted({start, end, *edges})):
            yield Bar(low, high, self.forbids(low))

    def _index(self, address: int) -> int:
        """Return a register's place in `words`. Armv8-M's aliases reach the following regions, and Armv7-M's do not."""
        alias, half = divmod((address - _RBAR) // 4, 2)
        region = self.number & -4 | alias if self.is_v8 and alias else self.number
        return 2 * region + half

    def _regions(self) -> Iterator[Bar]:
        """Yield the enabled regions and subregions, in the order of their numbers."""
        for base, attributes in zip(self.words[::2], self.words[1::2], strict=True):
            if not attributes & _ENABLE:
                continue
            if self.is_v8:
                forbids = _flags(_V8_FORBIDS[base >> 1 & 3], never_executes=bool(base & 1))
                yield Bar(base & -_GRAIN, (attributes & -_GRAIN) + _GRAIN, forbids)
            else:
                yield from _v7_region(base, attributes)


def _v7_region(base: int, attributes: int) -> Iterator[Bar]:
    """Yield a region of Armv6-M or Armv7-M whole, or if it disables any of its subregions, each of the others."""
    size = 2 << (attributes >> 1 & 31)
    forbids = _flags(_V7_FORBIDS[attributes >> 24 & 7], never_executes=bool(attributes >> 28 & 1))
    disabled = attributes >> 8 & 0xFF if size >= _SUBREGIONS * _GRAIN else 0
    part = size // _SUBREGIONS if disabled else size
    first = base & -size
    for number, start in enumerate(range(first, first + size, part)):
        if not disabled >> number & 1:
            yield Bar(start, start + part, forbids)


def _flags(forbidden: tuple[int, int], never_executes: bool) -> int:
    privileged, others = (flags | Barred.EXECUTE if never_executes else flags for flags in forbidden)
    return privileged | others << UNPRIVILEGED_SHIFT
