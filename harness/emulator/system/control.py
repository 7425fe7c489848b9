"""Cortex-M's own registers: the NVIC, SysTick, the cycle counter, the MPU and the system control block.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B3.2 to B3.5. Those that are not named here act as RAM.
"""

from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.machine import Stopped
from harness.emulator.memory import Memory
from harness.emulator.system import mpu, nvic
from harness.emulator.system.state import Registers
from harness.emulator.system.timers import CYCLE_COUNTER, TIMER_REGISTERS, Ramp
from harness.isa.cores import Core

SETTINGS = range(0xE000_E100, 0xE000_F000)  # the host may read and write these like memory

SCR = 0xE000_ED10
SLEEPONEXIT = 1 << 1  # in SCR, like the next
SEVONPEND = 1 << 4
FPCCR = 0xE000_EF34
ASPEN = 1 << 31  # in FPCCR, like the next two
LSPEN = 1 << 30
_LSPACT = 1
FPCAR = 0xE000_EF38

_CPUID = 0xE000_ED00
_VTOR = 0xE000_ED08
_TABLE_ALIGNMENT = 128
_DEMCR = 0xE000_EDFC
_TRCENA = 1 << 24  # in DEMCR
_AT_RESET = {FPCCR: ASPEN | LSPEN}
_MVFRS = (0xE000_EF40, 0xE000_EF44)  # these tell start-up code which FPU there is
_MVFRS_BY_FPU = {
    "fpv4-sp-d16": (0x1011_0021, 0x1100_0011),
    "fpv5-sp-d16": (0x1011_0021, 0x1100_0011),
    "fpv5-d16": (0x1011_0221, 0x1200_0011),
}


class ResetRequested(Stopped):
    """The firmware has asked the chip to reset itself."""


class Control:
    """Reads and writes the core's own registers. Their state is in the `Registers` that each method is given."""

    def __init__(self, core: Core, memory: Memory, register_file: Array, vector_table: int | None) -> None:
        self._memory = memory
        self._register_file = register_file
        self._first_table = vector_table
        self._constants = dict(zip(_MVFRS, _MVFRS_BY_FPU.get(core.fpu or "", (0, 0)), strict=True))
        self._constants[_CPUID] = core.cpuid
        self._absent = _absent_registers(core)
        if memory.layout.pico:
            self._absent.discard(_VTOR)

    def read(self, address: int, registers: Registers, now: int) -> int:
        if address in self._absent:
            return 0
        if address in TIMER_REGISTERS:
            return registers.timers.read(address, now)
        if address in nvic.REGISTERS:
            return registers.nvic.read(address, int(self._register_file[r.IPSR]))
        if address in mpu.REGISTERS:
            return registers.mpu.read(address)
        if address == FPCCR:
            return setting(registers, FPCCR) & ~_LSPACT | bool(self._register_file[r.LAZY_FRAME])
        if address == _VTOR:
            return self._table(registers) or 0
        return self._constants.get(address, setting(registers, address))

    def write(self, address: int, value: int, mask: int, registers: Registers, now: int) -> bool:
        """Write the bits of `mask`. Return True if that may have changed when the next exception comes."""
        if address in self._absent:
            return False
        if address in nvic.REGISTERS:
            if nvic.asks_for_reset(address, value):
                raise ResetRequested("the firmware resets the chip (AIRCR.SYSRESETREQ), as after a fatal error")
            registers.nvic.write(address, value, mask)
            return True
        if address in mpu.REGISTERS:
            registers.mpu = registers.mpu.after_write(address, registers.mpu.read(address) & ~mask | value)
            return False
        new = registers.values[address] = setting(registers, address) & ~mask | value
        file = self._register_file
        if address in r.MEMORY_MAPPED:
            file[r.MEMORY_MAPPED[address]] = new
            if r.MEMORY_MAPPED[address] == r.FPDSCR and not file[r.CONTROL] & r.FPCA:
                file[r.FPSCR] = new & r.FLOAT_MODES
        elif address == FPCCR and not new & _LSPACT:  # a kernel drops the context of a task that has ended
            file[r.LAZY_FRAME] = 0
        elif address == _DEMCR:
            registers.timers.set_tracing(bool(new & _TRCENA), now)
        elif address in TIMER_REGISTERS:
            registers.timers.write(address, new, now)
            return True
        return False

    def ramp(self, address: int, registers: Registers) -> Ramp | None:
        """Return how a register goes on that has just been read, if it belongs to a timer that runs."""
        return registers.timers.ramp(address)

    def can_be_stuck(self, address: int) -> bool:
        """Return whether a loop that reads one value from a register may wait for something that is not modelled."""
        return address not in SETTINGS and address not in TIMER_REGISTERS

    def vector(self, number: int, registers: Registers) -> int | None:
        """Return an exception's entry in the vector table that is in use, if there is one."""
        table = self._table(registers)
        if table is None or not self._memory.holds(table + 4 * number, 4):
            return None
        return self._memory.read_word(table + 4 * number)

    def _table(self, registers: Registers) -> int | None:
        """Return the vector table's address. Chips show their boot flash at 0, so that stands for the image's table."""
        return registers.values.get(_VTOR, 0) & -_TABLE_ALIGNMENT or self._first_table


def setting(registers: Registers, address: int) -> int:
    """Return what one of the core's plain registers holds."""
    return registers.values.get(address, _AT_RESET.get(address, 0))


def _absent_registers(core: Core) -> set[int]:
    """Return the registers that this core lacks or cannot change. They read as zero, and ignore what is written."""
    address_by_place = {place: address for address, place in r.MEMORY_MAPPED.items()}
    absent = set()
    if not core.fpu:
        absent |= {address_by_place[r.CPACR], address_by_place[r.FPDSCR], FPCCR, FPCAR}
    if core.is_baseline:
        absent |= {address_by_place[r.CCR], *CYCLE_COUNTER}
    if core.is_minimal:
        absent |= {_VTOR, *mpu.REGISTERS}
    return absent
