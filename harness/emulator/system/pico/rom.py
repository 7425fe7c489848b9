"""A boot ROM of our own for the RP2040 and the RP2350. It has the real one's tables, and its routines run in Python.

Firmware finds a routine by calling the ROM's look-up function with a *code* of two letters.
Sources: the RP2040 datasheet, 2.8.3, and the RP2350's, 5.4. They give no cycles for the memory routines, which are
priced here as loops of Cortex-M0+ instructions.
"""

import struct
from collections.abc import Callable

from harness.emulator.cpu import Cpu
from harness.emulator.machine import Barred, Stop, Stopped
from harness.emulator.memory_map import Pico
from harness.emulator.pages import PAGE, PageKind
from harness.emulator.system.bars import Bars
from harness.emulator.system.pico import floats
from harness.emulator.unicorn.engine import PeripheralAccess

Routine = Callable[[], None]  # it takes its arguments from the Cpu's registers, and leaves its result there

# Addresses in the ROM.
_HEADER = 0x10  # the magic number and the version, then halfwords that point at the tables and at the look-up
_RISCV_HEADER = 0x7DF8
_FLOAT_TABLE = 0x100
_DOUBLE_TABLE = 0x200
_FIRST_ROUTINE = 0x400

_HEADER_FORMAT = struct.Struct("<2s2B3H")
_FLASH_CODES = ("IF", "EX", "FC", "CX")  # these routines set up the way to the flash, and have nothing to do here
_STATE_CODES = ("SR", "SS")  # nor have those that set the RP2350's ROM up
_CHIP_INFO = 1  # a flag of get_sys_info

_LOOK_UP_CYCLES = 60
_CALL_CYCLES = 30  # of a memory routine, beside its loop
# Four words go by one STM, or an LDM and an STM, in a loop. Bytes go by LDRB and STRB, unrolled.
_SET_CYCLES_PER_16 = 8
_COPY_CYCLES_PER_16 = 13
_BYTE_CYCLES = 4

# Count the ones, reverse the bits, and count the leading and the trailing zeros; each with its cycles.
_BIT_ROUTINES: dict[str, tuple[floats.Routine, int]] = {
    "P3": (lambda words: [words[0].bit_count()], 20),
    "R3": (lambda words: [int(f"{words[0]:032b}"[::-1], 2)], 22),
    "L3": (lambda words: [32 - words[0].bit_length()], 10),
    "T3": (lambda words: [(words[0] & -words[0]).bit_length() - 1 if words[0] else 32], 11),
}


def install(cpu: Cpu, device: PeripheralAccess, bars: Bars) -> dict[int, Routine]:
    """Write the ROM's tables into memory, and return its routines by their addresses."""
    memory = cpu.memory
    is_rp2040 = memory.layout.pico is Pico.RP2040
    on_memory = _MemoryRoutines(cpu, device, bars)
    routines: dict[int, Routine] = {}
    by_code: dict[str, int] = {}  # what a look-up gives

    def add(routine: Routine) -> int:
        address = _FIRST_ROUTINE + 4 * len(routines)
        routines[address] = routine
        return address | cpu.isa.code_bit

    def look_up() -> None:
        code = int(cpu.registers[cpu.isa.arguments[1 if is_rp2040 else 0]])  # the RP2040's first takes a table
        cpu.registers[cpu.isa.arguments[0]] = by_code.get(chr(code & 255) + chr(code >> 8 & 255), missing)
        cpu.meter.cycles += _LOOK_UP_CYCLES

    missing = add(_missing)
    finder = add(look_up)
    nothing = add(lambda: None)
    memory.write(_FIRST_ROUTINE, cpu.isa.no_operation * 512)
    by_code |= dict.fromkeys(_FLASH_CODES, nothing)
    if not is_rp2040:
        by_code |= dict.fromkeys(_STATE_CODES, nothing)
        by_code["GS"] = add(on_memory.tell_chip_info)
        memory.write(_HEADER, _HEADER_FORMAT.pack(b"Mu", 2, 2, 0, finder, finder))
        if cpu.core.is_riscv:
            memory.write(_RISCV_HEADER, struct.pack("<2H", finder, finder))
        return routines

    memory.write(_HEADER, _HEADER_FORMAT.pack(b"Mu", 1, 3, _FLOAT_TABLE, _FLOAT_TABLE, finder))
    for code, priced in _BIT_ROUTINES.items():
        by_code[code] = add(_on_words(cpu, *priced))
    by_code["MS"] = by_code["S4"] = add(on_memory.set)
    by_code["MC"] = by_code["C4"] = add(on_memory.copy)
    for code, address in (("SF", _FLOAT_TABLE), ("SD", _DOUBLE_TABLE)):
        entries = {offset: add(_on_words(cpu, *priced)) for offset, priced in floats.table(code == "SD").items()}
        pointers = [entries.get(4 * number, missing) for number in range(floats.TABLE_ENTRIES)]
        memory.write(address - 2, struct.pack(f"<H{len(pointers)}I", len(pointers), *pointers))  # its length first
        by_code[code] = address
    return routines


def _on_words(cpu: Cpu, routine: floats.Routine, cycles: int) -> Routine:
    """Return a routine of the ROM that only works on r0 to r3."""

    def run() -> None:
        result = routine(cpu.registers[:4].tolist())
        cpu.registers[: len(result)] = result
        cpu.meter.cycles += cycles

    return run


def _missing() -> None:
    raise Stopped("it calls a routine of the boot ROM that the emulator lacks, such as one that writes flash; stub it")


class _MemoryRoutines:
    """The routines that reach memory. They are guarded like the firmware's own accesses."""

    def __init__(self, cpu: Cpu, device: PeripheralAccess, bars: Bars) -> None:
        self._cpu = cpu
        self._device = device
        self._bars = bars

    def tell_chip_info(self) -> None:
        """The RP2350's get_sys_info, for the serial number that the SDK reads at start-up. Ours is zero."""
        cpu = self._cpu
        first = cpu.isa.arguments[0]
        buffer, room, flags = cpu.registers[first : first + 3].tolist()
        words = (_CHIP_INFO, 0, 0, 0)
        if flags != _CHIP_INFO or room < len(words):
            _missing()
        self._check(buffer, 4 * len(words), Barred.WRITE)
        cpu.memory.write(buffer, struct.pack("<4I", *words))
        cpu.registers[first] = len(words)

    def set(self) -> None:
        """The ROM's memset."""
        start, byte, size = self._cpu.registers[:3].tolist()
        self._check(start, size, Barred.WRITE)
        self._store(start, bytes([byte & 255]) * size)
        self._cpu.meter.cycles += _CALL_CYCLES + size // 16 * _SET_CYCLES_PER_16 + size % 16

    def copy(self) -> None:
        """The ROM's memcpy."""
        cpu = self._cpu
        start, source, size = cpu.registers[:3].tolist()
        self._check(source, size, Barred.READ)
        self._check(start, size, Barred.WRITE)
        self._store(start, self._load(source, size))
        is_aligned_alike = (start ^ source) & 3 == 0
        by_words = size & -16 if is_aligned_alike else 0
        cpu.meter.cycles += _CALL_CYCLES + by_words // 16 * _COPY_CYCLES_PER_16 + (size - by_words) * _BYTE_CYCLES

    def _load(self, start: int, size: int) -> bytes:
        if self._cpu.memory.kind(start) == PageKind.DEVICE:  # the USB controller's memory counts as a peripheral
            return bytes(self._device(address, 1, None) for address in range(start, start + size))
        return self._cpu.memory.read(start, size)

    def _store(self, start: int, data: bytes) -> None:
        if self._cpu.memory.kind(start) == PageKind.DEVICE:
            for address, byte in enumerate(data, start):
                self._device(address, 1, byte)
        else:
            self._cpu.memory.write(start, data)

    def _check(self, start: int, size: int, access: Barred) -> None:
        """Fault as the engines would, at the instruction that has called the routine."""
        cpu = self._cpu
        memory = cpu.memory
        writes = access is Barred.WRITE
        site = (int(cpu.registers[cpu.isa.link]) & ~1) - 2
        is_device = memory.kind(start) == PageKind.DEVICE and size <= PAGE
        if not (is_device or memory.holds(start, size, writes)):
            cpu.machine.stop = Stop.BAD_WRITE if writes else Stop.BAD_READ
            cpu.machine.site = site
            cpu.machine.detail = start if writes and memory.in_flash(start) else start + memory.room(start)
            raise Stopped
        self._bars.check(start, size, access, site)
