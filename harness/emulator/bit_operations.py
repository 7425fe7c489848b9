"""What the RISC-V instructions mean that Hazard3 has and Unicorn lacks: those of Zba, Zbb, Zbs, Zbkb, Zcb and Zcmp.

Source: the RISC-V Instruction Set Manual, volume I, on the B and Zc extensions.
"""

import enum
from typing import Any

from harness.isa.instruction import Instruction
from harness.native import compiled

_WORD = 0xFFFF_FFFF


class BitOperation(enum.IntEnum):
    """What an instruction of these extensions does. `compute` and the engines rely on the order."""

    NONE = 0
    # These move words, and each engine does that in its own way.
    LOAD = enum.auto()
    LOAD_SIGNED = enum.auto()
    STORE = enum.auto()
    PUSH = enum.auto()
    POP = enum.auto()
    POPRET = enum.auto()
    POPRETZ = enum.auto()
    MOVE_TWO = enum.auto()
    # The rest are for `compute`.
    AND = enum.auto()
    XOR = enum.auto()
    MUL = enum.auto()
    SH1ADD = enum.auto()
    SH2ADD = enum.auto()
    SH3ADD = enum.auto()
    ANDN = enum.auto()
    ORN = enum.auto()
    XNOR = enum.auto()
    MIN = enum.auto()
    MINU = enum.auto()
    MAX = enum.auto()
    MAXU = enum.auto()
    ROL = enum.auto()
    ROR = enum.auto()
    PACK = enum.auto()
    PACKH = enum.auto()
    BCLR = enum.auto()
    BEXT = enum.auto()
    BINV = enum.auto()
    BSET = enum.auto()
    SEXT_B = enum.auto()
    SEXT_H = enum.auto()
    CLZ = enum.auto()
    CTZ = enum.auto()
    CPOP = enum.auto()
    ORC_B = enum.auto()
    REV8 = enum.auto()
    BREV8 = enum.auto()
    ZIP = enum.auto()
    UNZIP = enum.auto()


def operation_of(instruction: Instruction) -> BitOperation:
    """Return what an instruction does, or NONE if Unicorn can run it."""
    if not instruction.extension:
        return BitOperation.NONE
    if instruction.name == "ldr":
        return BitOperation.LOAD if instruction.variant.endswith("u") else BitOperation.LOAD_SIGNED
    if instruction.name == "str":
        return BitOperation.STORE
    return BitOperation[(instruction.variant or instruction.name).upper().replace(".", "_")]


def compute(operation: int, x: Any, y: Any) -> Any:
    """Return a number whose low word is the operation's result. `x` and `y` are unsigned words, held in 64 bits.

    No `if` looks at the operands, so the translator can run this on its symbolic values, as Numba does on numbers.
    """
    one = x & 0 | 1  # of the operands' type
    bit = one << (y & 31)
    if operation == BitOperation.AND:
        return x & y
    if operation == BitOperation.XOR:
        return x ^ y
    if operation == BitOperation.MUL:
        return x * y
    if BitOperation.SH1ADD <= operation <= BitOperation.SH3ADD:
        return (x << operation - BitOperation.SH1ADD.value + 1) + y
    if operation == BitOperation.ANDN:
        return x & ~y
    if operation == BitOperation.ORN:
        return x | ~y
    if operation == BitOperation.XNOR:
        return x ^ ~y
    if BitOperation.MIN <= operation <= BitOperation.MAXU:
        bias = 0x8000_0000 if operation == BitOperation.MIN or operation == BitOperation.MAX else 0
        ones_if_less = (x ^ bias) - (y ^ bias) >> 32
        change_if_less = (x ^ y) & ones_if_less
        return change_if_less ^ (y if operation <= BitOperation.MINU else x)
    if operation == BitOperation.ROL:
        return (x << 32 | x) << (y & 31) >> 32
    if operation == BitOperation.ROR:
        return (x << 32 | x) >> (y & 31)
    if operation == BitOperation.PACK:
        return x & 0xFFFF | y << 16
    if operation == BitOperation.PACKH:
        return x & 0xFF | (y & 0xFF) << 8
    if operation == BitOperation.BCLR:
        return x & ~bit
    if operation == BitOperation.BEXT:
        return x >> (y & 31) & 1
    if operation == BitOperation.BINV:
        return x ^ bit
    if operation == BitOperation.BSET:
        return x | bit
    if operation == BitOperation.SEXT_B:
        return (x & 0xFF ^ 0x80) - 0x80
    if operation == BitOperation.SEXT_H:
        return (x & 0xFFFF ^ 0x8000) - 0x8000
    if operation == BitOperation.ORC_B:
        return (((x & 0x7F7F_7F7F) + 0x7F7F_7F7F | x) >> 7 & 0x0101_0101) * 0xFF
    if operation <= BitOperation.CPOP:
        # CLZ and CTZ first turn the zeros that they count into the only ones. Then the ones are added up in pairs.
        if operation == BitOperation.CLZ:
            for distance in (1, 2, 4, 8, 16):
                x = x | x >> distance
            x = x ^ _WORD
        elif operation == BitOperation.CTZ:
            x = x - 1 & ~x & _WORD
        x = x - (x >> 1 & 0x5555_5555)
        x = (x & 0x3333_3333) + (x >> 2 & 0x3333_3333)
        return (x + (x >> 4) & 0x0F0F_0F0F) * 0x0101_0101 >> 24 & 0x3F

    # The rest are a series of exchanges, each of the bits under a mask with those a distance above them.
    if operation == BitOperation.REV8:
        exchanges = (0x00FF_00FF, 8), (0x0000_FFFF, 16), (0, 0), (0, 0)
    elif operation == BitOperation.BREV8:
        exchanges = (0x5555_5555, 1), (0x3333_3333, 2), (0x0F0F_0F0F, 4), (0, 0)
    elif operation == BitOperation.ZIP:
        exchanges = (0x0000_FF00, 8), (0x00F0_00F0, 4), (0x0C0C_0C0C, 2), (0x2222_2222, 1)
    else:
        exchanges = (0x2222_2222, 1), (0x0C0C_0C0C, 2), (0x00F0_00F0, 4), (0x0000_FF00, 8)
    for mask, distance in exchanges:
        changed = (x ^ x >> distance) & mask
        x = x ^ changed ^ changed << distance
    return x


compute_compiled = compiled(compute)


@compiled
def listed_register(number: int) -> int:
    """Return the register that a push or a pop keeps in this word of its memory: ra, then s0, s1 and so on."""
    if number == 0:
        return 1
    return 7 + number if number < 3 else 15 + number  # s0 and s1 are x8 and x9, and s2 is x18
