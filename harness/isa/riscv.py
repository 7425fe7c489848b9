"""RV32IMAC: its decoder, what each core refuses, and its registers and conventions.

Instructions are decoded from their bits, as Capstone hides operands behind aliases. Capstone supplies only the text.

Source: the RISC-V Instruction Set Manual, volume I, whose names for the fields of an encoding are kept. Unicorn's own
decoder (QEMU's) must agree on what is legal.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import capstone

from harness.isa.cores import Core
from harness.isa.instruction import X0, Access, Instruction
from harness.isa.instruction_set import CodeReader, InstructionSet, place
from harness.isa.riscv_extensions import decode_extension
from harness.isa.riscv_registers import A0, A1, NAMES, RA
from harness.isa.riscv_registers import SP as SP
from harness.isa.thumb import THUMB
from harness.isa.traits import Traits, numbered

ATOMIC = ("amo", "lr", "sc")
SYSTEM = ("csr", "ecall", "ebreak", "mret", "wfi")

# These four go by the field funct3.
_ARITHMETIC = ("add", "lsl", "slt", "sltu", "xor", "lsr", "or", "and")
_MULTIPLY = ("mul", "mulh", "mulhsu", "mulhu", "div", "divu", "rem", "remu")
_COMPARISONS = {0: "beq", 1: "bne", 4: "blt", 5: "bge", 6: "bltu", 7: "bgeu"}
_LOADS = {0: "lb", 1: "lh", 2: "lw", 4: "lbu", 5: "lhu"}
# These two go by funct5.
_ATOMIC_OPERATIONS = {0: "add", 1: "swap", 4: "xor", 8: "or", 12: "and", 16: "min", 20: "max", 24: "minu", 28: "maxu"}
_RESERVING = {2: "lr", 3: "sc"}

_WITHOUT_OPERANDS = {0x73: "ecall", 0x10_0073: "ebreak", 0x3020_0073: "mret", 0x1050_0073: "wfi"}  # by encoding
_UNIMP = 0xC000_1073  # a write to a read-only CSR, which assemblers use as the illegal instruction
_NAMES_WITH_RESULT = {"b": "bl", "bx": "blx", "auipc": "mov"}  # for those that write a register other than x0
_SKIP = -1  # see `_gather`


class _Fields(NamedTuple):
    """What an encoding says, wherever it lies. Registers are numbered from 0, as in the encoding."""

    name: str
    rd: int = 0
    sources: tuple[int, ...] = ()  # the base of a load or a store comes first
    immediate: int | None = None
    nbytes: int = 0  # of its access to memory, if it has one
    variant: str = ""


def decode(read: CodeReader, address: int) -> Iterator[Instruction]:
    """Yield the instructions from an address on, up to the first unknown encoding.

    An `addi` to a register that holds a known constant, as after `lui`, is given as a `mov` of the sum.
    """
    constants = {X0: 0}
    while (found := _decode_one(read(address, 4), address)) is not None:
        if found.name == "add" and found.immediate is not None and found.sources[0] in constants:
            found = replace(found, name="mov", immediate=_signed(constants[found.sources[0]] + found.immediate, 32))
        if found.access and found.access.step:
            constants.pop(found.access.base, None)
        for register in found.results:
            constants.pop(register, None)
            if found.name == "mov" and found.immediate is not None:
                constants[register] = found.immediate
        yield found
        address = found.end


def refusal(core: Core, instruction: Instruction) -> str | None:
    """Return why the core would trap on the instruction, or None if it has it."""
    if instruction.extension and not core.has_z_extensions:
        return f"it needs the {instruction.extension.capitalize()} extension"
    needs = {"c": instruction.size == 2, "m": instruction.name in _MULTIPLY, "a": instruction.name in ATOMIC}
    for letter, is_needed in needs.items():
        if is_needed and letter not in core.extensions:
            return f"it needs the {letter.upper()} extension"
    return None


@lru_cache(maxsize=1 << 16)
def _decode_one(code: bytes, address: int) -> Instruction | None:
    size = 4 if code and code[0] & 3 == 3 else 2
    if len(code) < size:
        return None
    word = int.from_bytes(code[:size], "little")
    fields = _wide(word) if size == 4 else _compressed(word)
    if fields is None:
        return decode_extension(word, size, address)

    name = fields.name
    results = (X0 + fields.rd,) if fields.rd else ()
    sources = tuple(X0 + number for number in fields.sources)
    immediate = fields.immediate
    access = None
    if name in ("b", "cb", "auipc"):  # their constant counts from their own address
        immediate = _signed(address + (immediate or 0), 32)
    if fields.nbytes:
        access = Access(name not in ("str", "sc", "amo"), base=sources[0], nbytes=fields.nbytes, offset=immediate or 0)
        sources = sources[1:]
        immediate = None
    return Instruction(
        address,
        size,
        _NAMES_WITH_RESULT.get(name, name) if results else name,
        _disassemble(code[:size], address) or name,
        word,
        fields.variant,
        results=results,
        sources=sources,
        immediate=immediate,
        access=access,
    )


def _disassemble(code: bytes, address: int) -> str | None:
    for _, _, mnemonic, operands in _disassembler(threading.get_ident()).disasm_lite(code, address):
        return f"{mnemonic} {operands}".strip()
    return None


@lru_cache(maxsize=64)
def _disassembler(thread: int) -> Any:
    """Return a thread's own Capstone decoder. Threads cannot share one, and making one is slow."""
    return capstone.Cs(capstone.CS_ARCH_RISCV, capstone.CS_MODE_RISCV32 | capstone.CS_MODE_RISCVC)


def _signed(value: int, bits: int) -> int:
    """Return the lowest `bits` bits of a value, read as two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def _gather(word: int, top: int, *positions: int) -> int:
    """Return a constant whose bits are scattered in an encoding.

    The bits of `word` from bit `top` down go to `positions` in the constant, and `_SKIP` leaves one out.
    """
    return sum((word >> (top - n) & 1) << position for n, position in enumerate(positions) if position != _SKIP)


def _wide(word: int) -> _Fields | None:
    """Decode a 32-bit instruction of RV32IMA, Zicsr or Zifencei."""
    rd = word >> 7 & 31
    funct3 = word >> 12 & 7
    rs1 = word >> 15 & 31
    rs2 = word >> 20 & 31
    funct7 = word >> 25
    funct5 = word >> 27
    immediate = _signed(word >> 20, 12)
    match word & 0x7F:
        case 0x37:  # LUI
            return _Fields("mov", rd, (), _signed(word & ~0xFFF, 32))
        case 0x17:  # AUIPC
            return _Fields("auipc", rd, (), _signed(word & ~0xFFF, 32))
        case 0x6F:  # JAL
            offset = _gather(word, 31, 20, *range(10, 0, -1), 11) | (word & 0xF_F000)
            return _Fields("b", rd, (), _signed(offset, 21))
        case 0x67 if funct3 == 0:  # JALR
            return _Fields("bx", rd, (rs1,), immediate)
        case 0x63 if funct3 in _COMPARISONS:  # BRANCH
            offset = _gather(word, 31, 12, 10, 9, 8, 7, 6, 5) | _gather(word, 11, 4, 3, 2, 1, 11)
            return _Fields("cb", 0, (rs1, rs2), _signed(offset, 13), variant=_COMPARISONS[funct3])
        case 0x03 if funct3 in _LOADS:  # LOAD
            return _Fields("ldr", rd, (rs1,), immediate, nbytes=1 << (funct3 & 3), variant=_LOADS[funct3])
        case 0x23 if funct3 < 3:  # STORE, which has the low bits of its offset in the place of rd
            return _Fields("str", 0, (rs1, rs2), (immediate & ~31) | rd, nbytes=1 << funct3)
        case 0x13 if funct3 not in (1, 5) or funct7 == 0:  # OP-IMM
            return _Fields(_ARITHMETIC[funct3], rd, (rs1,), immediate)
        case 0x13 if funct3 == 5 and funct7 == 32:  # SRAI
            return _Fields("asr", rd, (rs1,), rs2)
        case 0x33 if funct7 == 0:  # OP
            return _Fields(_ARITHMETIC[funct3], rd, (rs1, rs2))
        case 0x33 if funct7 == 1:  # the M extension
            return _Fields(_MULTIPLY[funct3], rd, (rs1, rs2))
        case 0x33 if funct7 == 32 and funct3 in (0, 5):  # SUB and SRA
            return _Fields("asr" if funct3 else "sub", rd, (rs1, rs2))
        case 0x0F if funct3 < 2:  # MISC-MEM
            return _Fields("fence.i" if funct3 else "fence")
        case 0x2F if funct3 == 2 and funct5 in _RESERVING:  # LR and SC
            return _Fields(_RESERVING[funct5], rd, (rs1, rs2), nbytes=4)
        case 0x2F if funct3 == 2 and funct5 in _ATOMIC_OPERATIONS:  # AMO
            return _Fields("amo", rd, (rs1, rs2), nbytes=4, variant=_ATOMIC_OPERATIONS[funct5])
        case 0x73 if word in _WITHOUT_OPERANDS:  # SYSTEM
            return _Fields(_WITHOUT_OPERANDS[word])
        case 0x73 if funct3 & 3 and word != _UNIMP:  # Zicsr
            return _Fields("csr", rd, (rs1,))  # Hazard3 waits for that register even where the field is a constant
    return None


def _compressed(word: int) -> _Fields | None:
    """Decode a 16-bit instruction of the C extension, as the 32-bit one that it stands for."""
    rd = word >> 7 & 31
    rs2 = word >> 2 & 31
    # Fields of three bits name x8 to x15.
    upper = 8 + (rd & 7)
    lower = 8 + (rs2 & 7)
    bit12 = word >> 12 & 1
    funct2 = word >> 10 & 3
    immediate = _signed(bit12 << 5 | rs2, 6)
    sp = place(SP)
    quadrant = word & 3
    funct3 = word >> 13
    match quadrant, funct3:
        case 0, 0 if word >> 5:  # C.ADDI4SPN
            return _Fields("add", lower, (sp,), _gather(word, 12, 5, 4, 9, 8, 7, 6, 2, 3))
        case 0, 2 | 6:  # C.LW and C.SW
            offset = _gather(word, 12, 5, 4, 3, _SKIP, _SKIP, _SKIP, 2, 6)
            if funct3 == 2:
                return _Fields("ldr", lower, (upper,), offset, nbytes=4)
            return _Fields("str", 0, (upper, lower), offset, nbytes=4)
        case 1, 0:  # C.ADDI
            return _Fields("add", rd, (rd,), immediate)
        case 1, 2:  # C.LI
            return _Fields("add", rd, (0,), immediate)
        case 1, 1 | 5:  # C.JAL and C.J
            offset = _gather(word, 12, 11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5)
            return _Fields("b", place(RA) if funct3 == 1 else 0, (), _signed(offset, 12))
        case 1, 3 if immediate and rd == sp:  # C.ADDI16SP
            return _Fields("add", sp, (sp,), _signed(bit12 << 9 | _gather(word, 6, 4, 6, 8, 7, 5), 10))
        case 1, 3 if immediate:  # C.LUI
            return _Fields("mov", rd, (), immediate << 12)
        case 1, 4 if funct2 == 2 or (funct2 < 2 and not bit12):  # C.SRLI, C.SRAI and C.ANDI
            return _Fields(("lsr", "asr", "and")[funct2], upper, (upper,), immediate)
        case 1, 4 if not bit12:  # C.SUB, C.XOR, C.OR and C.AND
            return _Fields(("sub", "xor", "or", "and")[rs2 >> 3], upper, (upper, lower))
        case 1, 6 | 7:  # C.BEQZ and C.BNEZ
            offset = _gather(word, 12, 8, 4, 3, _SKIP, _SKIP, _SKIP, 7, 6, 2, 1, 5)
            return _Fields("cb", 0, (upper, 0), _signed(offset, 9), variant=_COMPARISONS[funct3 & 1])
        case 2, 0 if not bit12:  # C.SLLI
            return _Fields("lsl", rd, (rd,), immediate)
        case 2, 2 if rd:  # C.LWSP
            return _Fields("ldr", rd, (sp,), bit12 << 5 | _gather(word, 6, 4, 3, 2, 7, 6), nbytes=4)
        case 2, 4 if rs2:  # C.ADD and C.MV
            return _Fields("add", rd, (rd, rs2)) if bit12 else _Fields("mov", rd, (rs2,))
        case 2, 4 if rd:  # C.JALR and C.JR
            return _Fields("bx", place(RA) if bit12 else 0, (rd,))
        case 2, 4 if bit12:  # C.EBREAK
            return _Fields("ebreak")
        case 2, 6:  # C.SWSP
            return _Fields("str", 0, (sp, rs2), _gather(word, 12, 5, 4, 3, 2, 7, 6), nbytes=4)
    return None


TRAITS = Traits(
    name="RISC-V",
    folder="riscv",
    interrupt_mask="mstatus.MIE",
    arguments=numbered("a", *range(8)),
    preserved=(*numbered("s", *range(12)), "sp", "mask"),
    first_argument="a0",
    first_result="a0",
    stacked_argument_bytes=32,
    has_unaligned_access=False,  # Hazard3 traps, as most cores do
    qemu=("qemu-system-riscv32", "-bios", "none"),
    qemu_package="qemu-system-misc",
)

RV32 = InstructionSet(
    name="rv32",
    traits=TRAITS,
    decode=decode,
    refusal=refusal,
    ending=frozenset({*SYSTEM, "fence.i"}),
    unknown="illegal",
    no_operation=b"\x01\x00",
    wait_bytes=4,
    start_pointers={"gp": "__global_pointer$", "tp": "__tls_base"},  # the second as picolibc names it
    registers={name: number for number, name in enumerate(NAMES)},
    core_registers=32,
    sp=place(SP),
    link=place(RA),
    arguments=(place(A0), place(A1)),
    callee_saved=numbered("s", *range(12)),
    scratch=(*numbered("t", 0, 1, 2), *numbered("a", *range(8)), *numbered("t", 3, 4, 5, 6)),
    stack_alignment=16,
    # RISC-V fixes no addresses. Many chips follow Arm's; the rest are those of SiFive, QEMU, Espressif and Nuclei.
    devices=(
        *THUMB.devices,
        (0x0200_0000, 1 << 16),
        (0x0C00_0000, 1 << 22),
        (0x1000_0000, 1 << 20),
        (0x6000_0000, 1 << 20),
        (0xD100_0000, 1 << 25),
    ),
    own_devices=range(0),
)
