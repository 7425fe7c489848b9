"""A boot ROM of our own for the RP2040 and the RP2350. It has the real one's tables, and its routines run in Python.

Sources: the RP2040 datasheet, 2.8.3, and the RP2350's, 5.4. They give no cycles for the memory routines, which are
priced here as loops of Cortex-M0+ instructions.
"""

import struct
from collections.abc import Callable
from functools import partial

from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stop, Stopped
from harness.emulator.memory_map import Pico
from harness.emulator.pages import PAGE, PageKind
from harness.emulator.system.pico import floats
from harness.emulator.unicorn.engine import PeripheralAccess

Routine = Callable[[Cpu], None]

_HEADER = 0x10  # the magic number and the version, then halfwords that point at the tables and at the look-up
_RISCV_HEADER = 0x7DF8
_FLOAT_TABLE, _DOUBLE_TABLE, _FIRST_ROUTINE = 0x100, 0x200, 0x400
_CHIP_INFO = 1
_LOOK_UP_CYCLES = 60
_CALL_CYCLES = 30  # of a memory routine, beside its loop
# Four words go by one STM, or an LDM and an STM, in a loop. Bytes go by LDRB and STRB, unrolled.
_SET_CYCLES_PER_16, _COPY_CYCLES_PER_16, _BYTE_CYCLES = 8, 13, 4
_BIT_ROUTINES: dict[str, tuple[Callable[[int], int], int]] = {
    "P3": (int.bit_count, 20),
    "R3": (lambda word: int(f"{word:032b}"[::-1], 2), 22),
    "L3": (lambda word: 32 - word.bit_length(), 10),
    "T3": (lambda word: ((word | 1 << 32) & -(word | 1 << 32)).bit_length() - 1, 11),
}


def install(cpu: Cpu, device: PeripheralAccess) -> dict[int, Routine]:
    """Write the ROM's tables into memory, and give its routines by their addresses."""
    memory, is_first = cpu.memory, cpu.memory.layout.pico is Pico.RP2040
    routines: dict[int, Routine] = {}
    known: dict[str, int] = {}  # what a look-up gives, by its code of two letters

    def add(routine: Routine) -> int:
        address = _FIRST_ROUTINE + 4 * len(routines)
        routines[address] = routine
        return address | cpu.isa.code_bit

    def look_up(cpu: Cpu) -> None:
        code = int(cpu.registers[cpu.isa.arguments[is_first]])
        cpu.registers[cpu.isa.arguments[0]] = known.get(chr(code & 255) + chr(code >> 8 & 255), missing)
        cpu.meter.cycles += _LOOK_UP_CYCLES

    missing = add(_missing)
    finder = add(look_up)
    memory.write(_FIRST_ROUTINE, cpu.isa.no_operation * 512)
    # These set up the way to the flash, or the ROM's own state.
    known |= dict.fromkeys(("IF", "EX", "FC", "CX", *(() if is_first else ("SR", "SS"))), add(lambda _: None))
    if not is_first:
        known["GS"] = add(_tell_chip_info)
        memory.write(_HEADER, struct.pack("<2s2B3H", b"Mu", 2, 2, 0, finder, finder))
        if cpu.core.is_riscv:
            memory.write(_RISCV_HEADER, struct.pack("<2H", finder, finder))
        return routines

    memory.write(_HEADER, struct.pack("<2s2B3H", b"Mu", 1, 3, _FLOAT_TABLE, _FLOAT_TABLE, finder))
    for code, (function, cycles) in _BIT_ROUTINES.items():
        known[code] = add(_on_words(lambda words, function=function: [function(words[0])], cycles))  # type: ignore[misc]
    known["MS"] = known["S4"] = add(partial(_set, device))
    known["MC"] = known["C4"] = add(partial(_copy, device))
    for code, address in (("SF", _FLOAT_TABLE), ("SD", _DOUBLE_TABLE)):
        entries = {offset: add(_on_words(*priced)) for offset, priced in floats.table(code == "SD").items()}
        pointers = [entries.get(4 * number, missing) for number in range(floats.TABLE_ENTRIES)]
        memory.write(address - 2, struct.pack(f"<H{len(pointers)}I", len(pointers), *pointers))
        known[code] = address
    return routines


def _on_words(routine: floats.Routine, cycles: int) -> Routine:
    def run(cpu: Cpu) -> None:
        result = routine(cpu.registers[:4].tolist())
        cpu.registers[: len(result)] = result
        cpu.meter.cycles += cycles

    return run


def _missing(cpu: Cpu) -> None:
    raise Stopped("it calls a routine of the boot ROM that the emulator lacks, such as one that writes flash; stub it")


def _tell_chip_info(cpu: Cpu) -> None:
    """The RP2350's get_sys_info, for the serial number that the SDK reads at start-up. Ours is zero."""
    first = cpu.isa.arguments[0]
    buffer, words, flags = cpu.registers[first : first + 3].tolist()
    if flags != _CHIP_INFO or words < 4:
        _missing(cpu)
    _check(cpu, buffer, 16, writes=True)
    cpu.memory.write(buffer, struct.pack("<4I", _CHIP_INFO, 0, 0, 0))
    cpu.registers[first] = 4


def _set(device: PeripheralAccess, cpu: Cpu) -> None:
    start, byte, size = cpu.registers[:3].tolist()
    _check(cpu, start, size, writes=True)
    _store(device, cpu, start, bytes([byte & 255]) * size)
    cpu.meter.cycles += _CALL_CYCLES + size // 16 * _SET_CYCLES_PER_16 + size % 16


def _copy(device: PeripheralAccess, cpu: Cpu) -> None:
    start, source, size = cpu.registers[:3].tolist()
    _check(cpu, source, size, writes=False)
    _check(cpu, start, size, writes=True)
    if cpu.memory.kind(source) == PageKind.DEVICE:
        _store(device, cpu, start, bytes(device(address, 1, None) for address in range(source, source + size)))
    else:
        _store(device, cpu, start, cpu.memory.read(source, size))
    by_words = 0 if (start ^ source) & 3 else size & -16
    cpu.meter.cycles += _CALL_CYCLES + by_words // 16 * _COPY_CYCLES_PER_16 + (size - by_words) * _BYTE_CYCLES


def _store(device: PeripheralAccess, cpu: Cpu, start: int, data: bytes) -> None:
    """The USB controller's memory counts as a peripheral."""
    if cpu.memory.kind(start) != PageKind.DEVICE:
        cpu.memory.write(start, data)
        return
    for address, byte in enumerate(data, start):
        device(address, 1, byte)


def _check(cpu: Cpu, start: int, size: int, writes: bool) -> None:
    """Fault as the engines would, at the call."""
    memory, machine = cpu.memory, cpu.machine
    is_device = memory.kind(start) == PageKind.DEVICE and size <= PAGE
    if not (is_device or memory.holds(start, size, writes)):
        machine.stop = Stop.BAD_WRITE if writes else Stop.BAD_READ
        machine.site = (int(cpu.registers[cpu.isa.link]) & ~1) - 2
        machine.detail = start if writes and memory.in_flash(start) else start + memory.room(start)
        raise Stopped
