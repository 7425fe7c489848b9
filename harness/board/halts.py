"""Work out where a Cortex-M behind a probe has crashed or hung, from its registers and its stack.

Source: Armv7-M Architecture Reference Manual (DDI 0403E), B1.5.6 to B1.5.8, and B3.2.15 for CFSR.
"""

import itertools
import struct
from typing import NamedTuple

from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.gdb.client import Client
from harness.gdb.packets import Refused
from harness.isa.instruction import LR, PC, SP

FAULTS = range(3, 8)  # the exceptions from HardFault to SecureFault
EXCEPTION_BITS = 0x1FF  # of xPSR, which hold the number of the active exception

_CFSR, _MMFAR, _BFAR = 0xE000_ED28, 0xE000_ED34, 0xE000_ED38
_ADDRESS_REGISTERS = {1 << 7: _MMFAR, 1 << 15: _BFAR}  # by the bit of CFSR that says that each is valid
_CAUSES = {  # by bits of CFSR
    1 << 4 | 1 << 12 | 1 << 20: "stack overflow",
    1 << 0: "a jump to memory that may not be executed",
    1 << 1: "an access that the MPU forbids",
    1 << 8: "a jump to where there is no memory",
    1 << 9: "an access to where there is no memory",
    1 << 10: "a write to where there is no memory, by this instruction or one shortly before",
    1 << 16: "an undefined instruction, as from __builtin_trap or a failed assertion",
    1 << 17: "a jump without the Thumb bit, as through a null or damaged pointer",
    1 << 19: "a floating-point instruction while the FPU is off",
    1 << 24: "an unaligned access",
    1 << 25: "a division by zero",
}
_STACKED = (0, 1, 2, 3, 12, LR, PC)  # what the core pushes as it enters a handler, and then xPSR
_FRAME = struct.Struct("<8I")
_FPU_FRAME_BYTES = 104
_WAS_ALIGNED = 1 << 9  # in the stacked xPSR: the core has added a word of padding
_ON_PROCESS_STACK = 1 << 2  # this and the next are in the LR of a handler
_WITHOUT_FPU_FRAME = 1 << 4
_MOST_STACK_BYTES = 1 << 20  # that the unwinder may read


class Whereabouts(NamedTuple):
    """Where the firmware was when the core halted, or if that was on entering a handler, just before."""

    exception: int  # the number of the one that is active, or 0
    site: int | None  # the address of the instruction; None if the stack is lost
    stack_pointer: int
    callers: list[int]  # innermost first


def whereabouts(client: Client, image: Image, has_just_entered: bool) -> Whereabouts:
    """Unwind the stack of a halted core. `has_just_entered` says that it is at a handler's first instruction."""
    names = [*(f"r{number}" for number in range(SP)), "sp", "lr", "pc"]
    registers = {number: client.register(name) for number, name in enumerate(names)}
    exception = client.register("xpsr") & EXCEPTION_BITS
    if exception and has_just_entered:
        way_back = registers[LR]
        try:
            frame = client.register("psp") if way_back & _ON_PROCESS_STACK else registers[SP]
            *stacked, status = _FRAME.unpack(client.read(frame, _FRAME.size))
        except (Refused, KeyError):  # QEMU does not show the process stack pointer
            return Whereabouts(exception, None, registers[SP], [])
        registers |= dict(zip(_STACKED, stacked, strict=True))
        registers[SP] = frame + (_FRAME.size if way_back & _WITHOUT_FPU_FRAME else _FPU_FRAME_BYTES)
        if status & _WAS_ALIGNED:
            registers[SP] += 4

    def word_at(address: int) -> int | None:
        """Only the stack is read, since a read of a peripheral could change it."""
        try:
            return client.read_word(address) if 0 <= address - registers[SP] < _MOST_STACK_BYTES else None
        except Refused:
            return None

    def is_firmware(address: int) -> bool:
        return any(section.address <= address < section.end and section.data for section in image.sections)

    try:
        callers = image.unwinder.callers(registers[PC], registers, SP, LR, word_at)
    except HarnessError:  # damaged debug information must not hide the fault
        callers = []
    return Whereabouts(exception, registers[PC], registers[SP], list(itertools.takewhile(is_firmware, callers)))


def fault_cause(client: Client, image: Image) -> str:
    """Describe a fault by what the fault status register says, on a core that has one."""
    status = 0 if image.architecture.core().is_baseline else client.read_word(_CFSR)
    cause = next((f": {text}" for bits, text in _CAUSES.items() if status & bits), "")
    for bit, register in _ADDRESS_REGISTERS.items():
        if status & bit:
            cause += f", at {client.read_word(register):#010x}"
    return f"the core faulted{cause}"
