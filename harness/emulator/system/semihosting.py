"""Semihosting, as a console that can only be written to. No operation reaches the host's files or shell.

Source: "Semihosting for AArch32 and AArch64", in Arm's abi-aa. RISC-V uses the same operations.
"""

import struct

from harness.emulator.machine import Stopped
from harness.emulator.memory import Memory
from harness.isa.instruction import Instruction

# The numbers of the operations.
_OPEN, _CLOSE, _WRITEC, _WRITE0, _WRITE, _READ = range(1, 7)
_ISTTY = 0x09
_FLEN = 0x0C
_ERRNO = 0x13
_GET_CMDLINE = 0x15
_HEAPINFO = 0x16
_EXIT = 0x18
_EXIT_EXTENDED = 0x20

_CONSOLE = 1  # the only handle that the firmware can get
_EACCES = 13
_FAILED = -1
_FIXED_RESULTS = {_CLOSE: 0, _ISTTY: 1, _FLEN: 0, _ERRNO: _EACCES}
_KEPT_BYTES = 1 << 20  # of the output; what is older is dropped
_RISCV_CALL = struct.pack("<3I", 0x01F0_1013, 0x0010_0073, 0x4070_5013)


def is_call(instruction: Instruction, memory: Memory) -> bool:
    """Return whether this calls the host: `bkpt 0xAB` on Arm, or on RISC-V `ebreak` between two idle shifts."""
    if instruction.name == "ebreak":
        return memory.read(instruction.address - 4, 12) == _RISCV_CALL
    return instruction.name == "bkpt" and instruction.immediate == 0xAB


def serve(operation: int, block: int, memory: Memory, output: bytearray, site: int) -> int:
    """Do one operation, whose arguments lie at the address `block`, and return its result. Text goes to `output`."""

    def check(address: int, size: int, writable: bool) -> None:
        if not memory.holds(address, size, writable):
            raise Stopped(f"semihosting call {operation:#04x} with the bad address {address:#010x}", site)

    def read(address: int, size: int) -> bytes:
        check(address, size, writable=False)
        return memory.read(address, size)

    def words(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", read(block, 4 * count))

    def write(address: int, data: bytes) -> None:
        check(address, len(data), writable=True)
        memory.write(address, data)

    del output[:-_KEPT_BYTES]
    if operation in (_EXIT, _EXIT_EXTENDED):
        raise Stopped("the firmware exited through semihosting, as after a failed assertion or the end of main", site)
    if operation == _OPEN:
        name, _, length = words(3)
        return _CONSOLE if read(name, length) == b":tt" else _FAILED
    if operation == _WRITEC:
        output += read(block, 1)
    elif operation == _WRITE0:
        while (letter := read(block, 1)) != b"\0":
            output += letter
            block += 1
    elif operation == _WRITE and words(3)[0] == _CONSOLE:
        output += read(*words(3)[1:])
    elif operation in (_READ, _WRITE):
        return words(3)[2]  # how many bytes were left undone
    elif operation == _GET_CMDLINE:
        write(words(1)[0], b"\0")
        write(block + 4, bytes(4))
    elif operation == _HEAPINFO:  # zeros leave the heap to the linker script
        write(words(1)[0], struct.pack("<4I", 0, 0, memory.layout.stack_top, 0))
    else:
        return _FIXED_RESULTS.get(operation, _FAILED)
    return 0
