"""The compiled hooks that Unicorn calls for every access to a peripheral.

Python takes microseconds for an access, so these hooks serve the common ones themselves: those of the RP2040's divider,
and those for which Python has left a *shortcut*, a record that says how one register behaves. Whatever a shortcut does
not cover goes to Python, which has the last word. `system/shortcuts.py` makes the shortcuts and reads them back.
"""

import ctypes
from typing import Any

import numpy as np

from harness.emulator import registers as r
from harness.emulator.machine import Machine, Step
from harness.emulator.pages import PAGE, PageKind, kind_of
from harness.emulator.unicorn import divider
from harness.emulator.unicorn.divider import Divider
from harness.native import NativeRecord, at, call, compiled, hook

SHORTCUTS = 61  # a prime, so that registers at the same offset of different peripherals get different slots
READS_OF_A_HANG = 50_000

# Python must see a wait in order to give advice on it. So it gets two runs of idle reads: one soon, and the last ones.
_FIRST_WATCHED_READ = 32
_WATCHED_READS = 96
_WORD = 0xFFFF_FFFF
_DECLINED = -1


class Samples(NativeRecord):
    """The values of an Input that arrives through a register, one at each read."""

    words: int  # array of 32-bit words, row after row
    per_row: int
    row: int  # the row that `taken` belongs to
    taken: int  # how many values that row has read


class Shortcut(NativeRecord):
    """A register that keeps what is written, but for a simple rule; or one through which samples arrive."""

    address: int  # 0 in an empty slot
    samples: int  # the Samples that it gives; if there are any, the fields below are unused
    has_rule: int
    ones: int  # these three are the fields of its rule
    zeros: int
    step: int
    value: int  # the word that it holds, or -1 if it was never written
    first_value: int  # the same, as a row that is undone finds it
    row: int  # the row that `value` belongs to
    flipped: int  # the bits that the last new value changed, or 0 if Python knows of that value


class ClockShortcut(NativeRecord):
    """A timer that one instruction polls. It shows `value + direction * ((cycles - since) // cycles_per_count)`."""

    reader: int  # the Step of that instruction, or 0 if there is no such shortcut
    address: int
    row: int
    value: int
    direction: int  # 1 or -1
    cycles_per_count: int
    since: int  # in the meter's cycles, like the next
    until: int  # from then on, the formula is wrong


class Devices(NativeRecord):
    """All that the hooks work with."""

    machine: int
    read: int  # the C functions by which Python serves an access
    write: int
    has_divider: int
    shortcuts: int  # array of Shortcut, by `slot_of` the address; none while Python is to see every access
    is_ahead: int  # the hooks have changed something that Python has not read back
    row: int  # the row that the next four belong to
    idle_reads: int  # the reads that gave nothing new, since the firmware last wrote or was given something new
    last_site: int  # the instruction of the last read that a shortcut served, or 0 if Python knows of that read
    last_address: int
    last_value: int
    clock: ClockShortcut
    divider: Divider


SHORTCUT_BYTES = ctypes.sizeof(Shortcut)


def slot_of(address: int) -> int:
    """Return the place of a register's shortcut in the array. Python and compiled code both use this."""
    return (address >> 2) % SHORTCUTS


_slot_of = compiled(slot_of)


@compiled
def _address(machine: Machine, offset: int) -> int:
    """Unicorn sees all peripherals in one page, so the page's true address comes from the guard of the instruction."""
    first: int = machine.bus.device_address
    return first + (offset - first) % PAGE


@compiled
def _may_take_shortcut(devices: Devices, machine: Machine, address: int, size: int) -> bool:
    """Return whether shortcuts apply to this access. Python checks what unprivileged code may reach."""
    if devices.row != machine.batch.row:
        devices.row = machine.batch.row
        devices.idle_reads = 0
        devices.last_site = 0
    is_privileged = not at(machine.registers, np.uint32)[r.CONTROL] & r.NPRIV
    return devices.shortcuts != 0 and is_privileged and not machine.stop and (address & 3) + size <= 4


@compiled
def _shortcut(devices: Devices, machine: Machine, address: int) -> Shortcut:
    """Return the shortcut in an address's slot, which may be another register's, as the running row sees it."""
    shortcut: Shortcut = at(devices.shortcuts + _slot_of(address) * SHORTCUT_BYTES, Shortcut)
    if shortcut.row != machine.batch.row:
        shortcut.row = machine.batch.row
        if machine.batch.undoes:
            shortcut.value = shortcut.first_value
            shortcut.flipped = 0
    return shortcut


@compiled
def _next_sample(samples: Samples, row: int) -> int:
    if samples.row != row:
        samples.row = row
        samples.taken = 0
    if samples.taken == samples.per_row:
        return _DECLINED
    samples.taken += 1
    return np.int64(at(samples.words, np.uint32)[row * samples.per_row + samples.taken - 1])  # type: ignore[return-value]


@compiled
def _is_watched(idle_reads: int) -> bool:
    return 0 <= idle_reads - _FIRST_WATCHED_READ < _WATCHED_READS or idle_reads >= READS_OF_A_HANG - _WATCHED_READS


@compiled
def _read_word(devices: Devices, machine: Machine, address: int) -> int:
    """Return what a register shows, or _DECLINED if Python must say."""
    clock = devices.clock
    cycles = machine.meter.cycles
    is_clock = clock.reader == machine.position.running and clock.address == address
    if is_clock and clock.row == machine.batch.row and clock.since <= cycles < clock.until:
        return clock.value + clock.direction * ((cycles - clock.since) // clock.cycles_per_count) & _WORD

    shortcut = _shortcut(devices, machine, address)
    if shortcut.address != address:
        return _DECLINED
    if shortcut.samples:
        devices.idle_reads = 0
        return _next_sample(at(shortcut.samples, Samples), machine.batch.row)
    if shortcut.value < 0 and not shortcut.has_rule:
        return _DECLINED
    if shortcut.step:
        shortcut.value = max(shortcut.value, 0) + shortcut.step & _WORD
    elif _is_watched(devices.idle_reads):
        return _DECLINED
    else:
        devices.idle_reads += 1
    devices.is_ahead = 1
    devices.last_site = at(machine.position.running, Step).address
    devices.last_address = address
    devices.last_value = (max(shortcut.value, 0) | shortcut.ones) & ~shortcut.zeros
    return devices.last_value


@compiled
def _write(devices: Devices, machine: Machine, address: int, size: int, value: int) -> bool:
    """Write to a register by its shortcut. Return False if Python must do it."""
    shortcut = _shortcut(devices, machine, address & -4)
    if shortcut.address != address & -4 or shortcut.samples:
        return False
    shift = 8 * (address & 3)
    mask = (1 << 8 * size) - 1 << shift
    old = max(shortcut.value, 0)
    new = old & ~mask | value << shift & mask
    if size == 4 and not shortcut.has_rule and kind_of(machine, new) >= PageKind.RAM:  # it may be a buffer for DMA
        return False
    shortcut.value = new
    devices.is_ahead = 1
    if new != old:
        shortcut.flipped = new ^ old
        devices.idle_reads = 0
    return True


@compiled
def _time_of_access(devices: Devices, machine: Machine, uc: int, offset: int) -> int:
    """Return the cycle at which the running instruction started. It is one that reaches for the divider."""
    timing = divider.timing_of(devices.divider, machine.position.running)
    if timing.step != machine.position.running:
        call(devices.read, (uc, offset, np.int64(4), np.int64(0)))  # Python answers by filling that record in
    return machine.meter.cycles - timing.cycles_left


@hook("int64(int64, int64, uint32, int64)")
def on_read(uc: int, offset: int, size: int, data: int) -> Any:
    devices = at(data, Devices)
    machine = at(devices.machine, Machine)
    address = _address(machine, offset)
    nbytes: Any = np.int64(size)
    if devices.has_divider and divider.FIRST <= address <= divider.CSR:
        now = _time_of_access(devices, machine, uc, offset)
        if divider.is_read_too_soon(devices.divider, address, now):
            return call(devices.read, (uc, offset, nbytes, np.int64(0)))  # Python raises the fault
        word = divider.read(devices.divider, machine, address, now)
        divider.note_access(devices.divider, address)
        return word
    divider.note_access(devices.divider, address)
    if _may_take_shortcut(devices, machine, address, nbytes):
        word = _read_word(devices, machine, address & -4)
        if word != _DECLINED:
            return word >> 8 * (address & 3) & (1 << 8 * nbytes) - 1
    return call(devices.read, (uc, offset, nbytes, np.int64(0)))


@hook("void(int64, int64, uint32, int64, int64)")
def on_write(uc: int, offset: int, size: int, value: int, data: int) -> None:
    devices = at(data, Devices)
    machine = at(devices.machine, Machine)
    address = _address(machine, offset)
    nbytes: Any = np.int64(size)
    if devices.has_divider and divider.FIRST <= address < divider.CSR:
        divider.write(devices.divider, machine, address, value, _time_of_access(devices, machine, uc, offset))
        return
    divider.note_access(devices.divider, address)
    if not (_may_take_shortcut(devices, machine, address, nbytes) and _write(devices, machine, address, nbytes, value)):
        call(devices.write, (uc, offset, nbytes, value))
