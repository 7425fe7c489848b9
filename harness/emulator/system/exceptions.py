"""Enter and leave Cortex-M's exceptions: the frame on the stack, EXC_RETURN, and what both cost.

This works on the register file while neither engine runs, so it is the same for both.
Source: Armv7-M Architecture Reference Manual (DDI 0403E), B1.5.6 to B1.5.8. The cycles are from Arm's Technical
Reference Manuals, and leaving is taken to cost as much as entering.
"""

import struct

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Barred, Position, Stopped
from harness.emulator.meter import FLOAT_FRAME_CYCLES
from harness.emulator.system import nvic
from harness.emulator.system.control import ASPEN, FPCAR, FPCCR, LSPEN, setting
from harness.emulator.system.peripherals import Peripherals
from harness.emulator.system.stacks import Stacks
from harness.emulator.system.state import Surroundings
from harness.isa.cores import Core
from harness.isa.instruction import LR, S0, SP

_TAIL_CHAIN_CYCLES = 6  # in place of leaving one handler and entering the next; a baseline core is charged an entry

_FRAME = struct.Struct("<8I")  # r0 to r3, r12, lr, the return address and xPSR
_FLOATS = struct.Struct("<17I")  # s0 to s15 and FPSCR, which may follow those
_FLOAT_FRAME_BYTES = _FRAME.size + _FLOATS.size + 4  # with a spare word

# The fields of the xPSR in a frame.
_FLAGS = 0xF80F_0000
_IT_STATE = 0x0600_FC00
_THUMB = 1 << 24
_PADDED = 1 << 9  # a word was skipped to align the frame
_NUMBER = 0x1FF  # of the exception whose handler was interrupted

# EXC_RETURN, the value in a handler's link register, and the bits in it that say where to return to.
_EXC_RETURN = 0xFFFF_FFE1
_TO_PROCESS_STACK = 4
_TO_THREAD = 8
_NO_FLOATS = 16
_SECURE = 0x40  # Armv8-M clears this bit and the lowest in firmware for the Non-secure state


class Exceptions:
    """Stacks and unstacks the core's registers as an exception does."""

    def __init__(self, cpu: Cpu, peripherals: Peripherals, stacks: Stacks) -> None:
        self.returns = _return_addresses(cpu.core)  # where a branch to a valid EXC_RETURN arrives
        self.count = 0  # how many this run has entered
        self.taken = 0  # a bit for each exception's number that was entered since the caller last cleared this
        self._cpu = cpu
        self._peripherals = peripherals
        self._stacks = stacks
        self._entry_cycles = cpu.core.exception_entry_cycles
        self._chain_cycles = self._entry_cycles if cpu.core.is_baseline else _TAIL_CHAIN_CYCLES

    def has_handler(self, number: int) -> bool:
        return bool((self._peripherals.control.vector(number, self._peripherals.registers) or 0) & 1)

    def enter(self, number: int, around: Surroundings) -> None:
        """Take an exception before the next instruction."""
        self._cpu.meter.cycles += self._entry_cycles + self._push(number, around)

    def leave(self, around: Surroundings) -> bool:
        """Leave a handler that has branched to one of `returns`. Return False if the core goes on into another."""
        cpu = self._cpu
        unstacking_cycles = self._pop(cpu.position.pc, around)
        number = around.registers.nvic.due(cpu.registers)
        if number is None:
            cpu.meter.cycles += self._entry_cycles + unstacking_cycles
            return True
        # A core skips the unstacking and the stacking. To do both leaves the same registers and the same frame.
        stacking_cycles = self._push(number, around)
        if unstacking_cycles and not stacking_cycles:
            self._save_floats_now()
        cpu.meter.cycles += self._chain_cycles
        return False

    def _push(self, number: int, around: Surroundings) -> int:
        """Stack a frame and go to an exception's handler. Return the cycles that the FPU's registers have cost."""
        cpu = self._cpu
        registers = cpu.registers
        handler = self._handler(number)
        control = int(registers[r.CONTROL])
        has_floats = bool(control & r.FPCA and setting(around.registers, FPCCR) & ASPEN)
        frame = self._write_frame(number, _FLOAT_FRAME_BYTES if has_floats else _FRAME.size, around)
        cycles = self._push_floats(frame + _FRAME.size, around) if has_floats else 0

        exc_return = _EXC_RETURN if has_floats else _EXC_RETURN | _NO_FLOATS
        if not registers[r.IPSR]:
            exc_return |= _TO_THREAD | (_TO_PROCESS_STACK if control & r.SPSEL else 0)
        registers[LR] = exc_return
        registers[r.IPSR] = number
        registers[r.CONTROL] = control & ~r.FPCA
        if control & r.SPSEL:
            self._stacks.swap(around)
        controller = around.registers.nvic
        controller.pending &= ~(1 << number)
        controller.active |= 1 << number
        around.registers.has_event = True
        self.taken |= 1 << number
        self.count += 1
        cpu.jump(handler)
        return cycles

    def _write_frame(self, number: int, size: int, around: Surroundings) -> int:
        """Put the core's registers into a new frame of `size` bytes, and return its address."""
        cpu = self._cpu
        registers = cpu.registers
        pointer = int(registers[SP])
        frame = pointer - size & -8
        self._stacks.reach(frame, around, f"the frame of {nvic.name_of(number)}")
        self._check_frame(frame, size, Barred.WRITE)
        status = int(registers[r.APSR]) | _THUMB | (_PADDED if pointer & 4 else 0) | int(registers[r.IPSR])
        words = *registers[:4].tolist(), registers[12], registers[LR], cpu.position.pc, status
        cpu.memory.write(frame, _FRAME.pack(*words))
        around.interrupted[frame] = Position.from_buffer_copy(cpu.position)
        registers[SP] = frame
        return frame

    def _push_floats(self, address: int, around: Surroundings) -> int:
        """Save the FPU's registers at an address, or leave that to the next float instruction. Return the cycles."""
        registers = self._cpu.registers
        registers[r.LAZY_FRAME] = around.registers.values[FPCAR] = address
        registers[r.LAZY_FPSCR] = registers[r.FPSCR]
        registers[r.FPSCR] = registers[r.FPDSCR]
        if setting(around.registers, FPCCR) & LSPEN:
            return 0
        self._save_floats_now()
        return FLOAT_FRAME_CYCLES

    def _pop(self, code: int, around: Surroundings) -> int:
        """Unstack the frame that the EXC_RETURN `code` names. Return the cycles that the FPU's registers have cost."""
        cpu = self._cpu
        registers = cpu.registers
        controller = around.registers.nvic
        number = int(registers[r.IPSR])
        if not number:
            raise Stopped(f"jump to {code:#010x}, which returns from an exception, outside any handler")
        controller.active &= ~(1 << number)
        if number != nvic.NMI:
            registers[r.FAULTMASK] = 0
        frame = int(registers[r.OTHER_SP if code & _TO_PROCESS_STACK else SP])
        size = _FRAME.size if code & _NO_FLOATS else _FLOAT_FRAME_BYTES
        self._check_frame(frame, size, Barred.READ)
        *saved, pc, status = _FRAME.unpack(cpu.memory.read(frame, _FRAME.size))
        resumed = status & _NUMBER
        fits = not (resumed or controller.active) if code & _TO_THREAD else controller.active >> resumed & 1
        if not fits or status & (_THUMB | _IT_STATE) != _THUMB:
            raise Stopped(
                f"the handler of {nvic.name_of(number)} returns with EXC_RETURN {code | 1:#010x} to a frame at "
                f"{frame:#010x} whose xPSR, {status:#010x}, does not fit it; the frame or the link register is damaged"
            )
        registers[:4] = saved[:4]
        registers[12], registers[LR] = saved[4:]
        registers[r.APSR] = status & _FLAGS
        registers[r.IPSR] = resumed
        cycles = self._pop_floats(None if code & _NO_FLOATS else frame + _FRAME.size)

        pointer = frame + size + (4 if status & _PADDED else 0)
        position = around.interrupted.pop(frame, None)
        if code & _TO_PROCESS_STACK:
            registers[r.OTHER_SP] = pointer
            self._stacks.swap(around, is_resumed=position is not None)
        else:
            registers[SP] = pointer
        around.registers.has_event = True
        if position is not None and position.pc == pc:  # go on as if nothing had come between, paying nothing twice
            cpu.machine.position = position
        else:
            cpu.jump(pc & ~1)
        return cycles

    def _pop_floats(self, address: int | None) -> int:
        """Restore the FPU's registers from an address, or with None go back to code without any. Return the cycles."""
        registers = self._cpu.registers
        if address is None:
            registers[r.CONTROL] &= r.NPRIV | r.SPSEL
            if setting(self._peripherals.registers, FPCCR) & ASPEN:
                registers[r.FPSCR] = registers[r.FPDSCR]
            return 0
        registers[r.CONTROL] |= r.FPCA
        if registers[r.LAZY_FRAME]:  # no handler has touched them
            registers[r.LAZY_FRAME] = 0
            registers[r.FPSCR] = registers[r.LAZY_FPSCR]
            return 0
        *registers[S0 : S0 + 16], registers[r.FPSCR] = _FLOATS.unpack(self._cpu.memory.read(address, _FLOATS.size))
        return FLOAT_FRAME_CYCLES

    def _save_floats_now(self) -> None:
        registers = self._cpu.registers
        if address := int(registers[r.LAZY_FRAME]):
            self._cpu.memory.write(address, registers[S0 : S0 + 16].tobytes() + registers[r.LAZY_FPSCR].tobytes())
            registers[r.LAZY_FRAME] = 0

    def _check_frame(self, frame: int, size: int, access: Barred) -> None:
        if not self._cpu.memory.holds(frame, size, writable=True):
            raise Stopped(f"an exception's frame at {frame:#010x} lies outside RAM; the stack pointer is damaged")
        if self._peripherals.registers.mpu.is_on:
            for address in (frame, frame + size - 1):
                self._peripherals.check_access(address, access, None)

    def _handler(self, number: int) -> int:
        """Return the address of an exception's handler, or raise Stopped."""
        entry = self._peripherals.control.vector(number, self._peripherals.registers)
        if entry is None:
            raise Stopped(f"{nvic.name_of(number)} is raised, but there is no vector table with an entry for it")
        if not entry & 1 or not self._cpu.memory.holds_code(entry - 1):
            raise Stopped(f"{nvic.name_of(number)} is raised, but its vector, {entry:#010x}, points at no handler")
        return entry - 1


def _return_addresses(core: Core) -> frozenset[int]:
    """Return every EXC_RETURN that is valid on a core, without its lowest bit."""
    codes = [_EXC_RETURN - 1 | _NO_FLOATS | way for way in (0, _TO_THREAD, _TO_THREAD | _TO_PROCESS_STACK)]
    if core.fpu:
        codes += [code & ~_NO_FLOATS for code in codes]
    if core.is_armv8m:
        codes += [code & ~_SECURE for code in codes]
    return frozenset(codes)
