"""Decode the RISC-V extensions that the Pico SDK uses on Hazard3: Zba, Zbb, Zbs, Zbkb, Zcb and Zcmp.

Source: the RISC-V Instruction Set Manual, volume I, on the B and Zc extensions. An instruction that computes is named
`bits`, with its own name as the variant, unless it is the short form of one that RV32IM has.
"""

from harness.isa.instruction import X0, Access, Instruction
from harness.isa.riscv_registers import A0, A1, NAMES, RA, SP

EXTENSIONS = ("zba", "zbb", "zbs", "zbkb", "zcb", "zcmp")

# The major opcodes of arithmetic on two registers, and on a register and a constant.
_OP = 0x33
_OP_IMM = 0x13

# The instructions with two sources, by the fields funct7 and funct3. Those of Zbs, and `ror`, also take a constant.
_BINARY = {
    "zba": {(0x10, 2): "sh1add", (0x10, 4): "sh2add", (0x10, 6): "sh3add"},
    "zbb": {(0x20, 7): "andn", (0x20, 6): "orn", (0x20, 4): "xnor", (0x30, 1): "rol", (0x30, 5): "ror"}
    | {(5, 4): "min", (5, 5): "minu", (5, 6): "max", (5, 7): "maxu"},
    "zbs": {(0x24, 1): "bclr", (0x24, 5): "bext", (0x34, 1): "binv", (0x14, 1): "bset"},
    "zbkb": {(4, 4): "pack", (4, 7): "packh"},
}
# The instructions with one source, by their upper twelve bits and funct3.
_UNARY = {
    "zbb": {(0x600, 1): "clz", (0x601, 1): "ctz", (0x602, 1): "cpop", (0x604, 1): "sext.b", (0x605, 1): "sext.h"}
    | {(0x287, 5): "orc.b", (0x698, 5): "rev8"},
    "zbkb": {(0x687, 5): "brev8", (0x08F, 1): "zip", (0x08F, 5): "unzip"},
}
# Zcb's instructions with one source, by bits 4 to 2: the mnemonic, then its long form's name, variant and constant.
_SHORT_UNARY = {
    0: ("c.zext.b", "and", "", 0xFF),
    1: ("c.sext.b", "bits", "sext.b", 0),
    2: ("c.zext.h", "and", "", 0xFFFF),
    3: ("c.sext.h", "bits", "sext.h", 0),
    5: ("c.not", "xor", "", -1),
}
# Zcb's loads and stores, by bits 12 to 10 and bit 6.
_SHORT_ACCESSES = {(0, 0): "lbu", (0, 1): "lbu", (1, 0): "lhu", (1, 1): "lh", (2, 0): "sb", (2, 1): "sb", (3, 0): "sh"}
# Zcmp's instructions with a list of registers, by bits 12 to 8.
_LIST_TRANSFERS = {0x18: "push", 0x1A: "pop", 0x1C: "popretz", 0x1E: "popret"}
_SAVED = [X0 + NAMES.index(f"s{n}") for n in range(12)]


def decode_extension(word: int, size: int, address: int) -> Instruction | None:
    """Return the instruction for an encoding of `size` bytes, or None if it belongs to none of `EXTENSIONS`."""
    if size == 4:
        return _wide(word, address)
    quadrant = word & 3
    funct3 = word >> 13
    bits_12_to_10 = word >> 10 & 7
    match quadrant, funct3, bits_12_to_10:
        case 0, 4, _:
            return _short_access(word, address)
        case 1, 4, 7:
            return _short_arithmetic(word, address)
        case 2, 5, 3:
            return _move_two(word, address)
        case 2, 5, _:
            return _push_or_pop(word, address)
    return None


def _wide(word: int, address: int) -> Instruction | None:
    opcode = word & 0x7F
    funct3 = word >> 12 & 7
    rd, rs1, rs2 = (X0 + (word >> bit & 31) for bit in (7, 15, 20))
    sources: tuple[int, ...] = (rs1,)
    immediate = None
    for extension in EXTENSIONS:
        binary = _BINARY.get(extension, {}).get((word >> 25, funct3))
        unary = _UNARY.get(extension, {}).get((word >> 20, funct3))
        if opcode == _OP and binary:
            variant = binary
            sources = (rs1, rs2)
            text = f"{binary} {_listed(rd, rs1, rs2)}"
        elif opcode == _OP_IMM and unary:
            variant = unary
            immediate = 0
            text = f"{unary} {_listed(rd, rs1)}"
        elif opcode == _OP_IMM and binary and (extension == "zbs" or binary == "ror"):
            variant = binary
            immediate = rs2 - X0
            text = f"{binary}i {_listed(rd, rs1)}, {immediate}"
        else:
            continue
        results = () if rd == X0 else (rd,)
        return Instruction(
            address,
            4,
            "bits",
            text,
            word,
            variant,
            results=results,
            sources=sources,
            immediate=immediate,
            extension=extension,
        )
    return None


def _short_access(word: int, address: int) -> Instruction | None:
    variant = _SHORT_ACCESSES.get((word >> 10 & 7, word >> 6 & 1))
    if variant is None:
        return None
    base, data = _short_registers(word)
    loads = variant.startswith("l")
    nbytes = 1 if "b" in variant else 2
    offset = word >> 4 & 2
    if nbytes == 1:
        offset += word >> 6 & 1
    return Instruction(
        address,
        2,
        "ldr" if loads else "str",
        f"c.{variant} {_listed(data)}, {offset}({_listed(base)})",
        word,
        variant,
        results=(data,) if loads else (),
        sources=() if loads else (data,),
        access=Access(loads, base, nbytes, offset),
        extension="zcb",
    )


def _short_arithmetic(word: int, address: int) -> Instruction | None:
    rd, rs2 = _short_registers(word)
    funct2 = word >> 5 & 3
    if funct2 == 2:
        text = f"c.mul {_listed(rd, rs2)}"
        return Instruction(address, 2, "mul", text, word, results=(rd,), sources=(rd, rs2), extension="zcb")
    unary = _SHORT_UNARY.get(word >> 2 & 7)
    if funct2 != 3 or unary is None:
        return None
    mnemonic, name, variant, constant = unary
    text = f"{mnemonic} {_listed(rd)}"
    return Instruction(
        address, 2, name, text, word, variant, results=(rd,), sources=(rd,), immediate=constant, extension="zcb"
    )


def _move_two(word: int, address: int) -> Instruction | None:
    """Decode a move between a0 and a1 and two of the saved registers."""
    funct2 = word >> 5 & 3
    saved = (_SAVED[word >> 7 & 7], _SAVED[word >> 2 & 7])
    if funct2 == 3:
        text = f"cm.mva01s {_listed(*saved)}"
        return Instruction(address, 2, "move_two", text, word, results=(A0, A1), sources=saved, extension="zcmp")
    if funct2 == 1 and saved[0] != saved[1]:
        text = f"cm.mvsa01 {_listed(*saved)}"
        return Instruction(address, 2, "move_two", text, word, results=saved, sources=(A0, A1), extension="zcmp")
    return None


def _push_or_pop(word: int, address: int) -> Instruction | None:
    variant = _LIST_TRANSFERS.get(word >> 8 & 31)
    rlist = word >> 4 & 15
    if variant is None or rlist < 4:
        return None
    saved_count = 12 if rlist == 15 else rlist - 4  # no list ends at s10
    registers = (RA, *_SAVED[:saved_count])
    nbytes = 4 * len(registers)
    frame_bytes = ((nbytes + 15) & ~15) + 16 * (word >> 2 & 3)
    results: tuple[int, ...] = ()
    if variant == "push":
        access = Access(False, SP, nbytes, offset=-nbytes, single=False, step=-frame_bytes)
    else:
        access = Access(True, SP, nbytes, offset=frame_bytes - nbytes, single=False, step=frame_bytes)
        results = (*registers, A0) if variant == "popretz" else registers
    return Instruction(
        address,
        2,
        "bx" if variant.startswith("popret") else variant,
        f"cm.{variant} {{{_listed(*registers)}}}, {access.step}",
        word,
        variant,
        results=results,
        sources=() if access.loads else registers,
        access=access,
        extension="zcmp",
    )


def _short_registers(word: int) -> tuple[int, int]:
    """Return the registers in the upper and the lower field of three bits, which name x8 to x15."""
    return X0 + 8 + (word >> 7 & 7), X0 + 8 + (word >> 2 & 7)


def _listed(*registers: int) -> str:
    return ", ".join(NAMES[register - X0] for register in registers)
