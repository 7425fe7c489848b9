"""RV32IMAC: its registers and its decoder.

Instructions are decoded from their bits, as Capstone hides operands behind aliases. Capstone supplies only the text.

Source: the RISC-V Instruction Set Manual, volume I. Unicorn's own decoder (QEMU's) must agree on what is legal.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import capstone

from harness.isa.cores import Core
from harness.isa.instruction import Access, Instruction
from harness.isa.instruction_set import CodeReader, InstructionSet
from harness.isa.riscv_extensions import NAMES, decode_extension
from harness.isa.riscv_extensions import RA as RA
from harness.isa.riscv_extensions import SP as SP
from harness.isa.riscv_extensions import X0 as X0
from harness.isa.thumb import THUMB
from harness.isa.traits import Traits, numbered

MULTIPLY = ("mul", "mulh", "mulhsu", "mulhu", "div", "divu", "rem", "remu")
ATOMIC = ("amo", "lr", "sc")
SYSTEM = ("csr", "ecall", "ebreak", "mret", "wfi")

_ARITHMETIC = ("add", "lsl", "slt", "sltu", "xor", "lsr", "or", "and")
_COMPARISONS = {0: "beq", 1: "bne", 4: "blt", 5: "bge", 6: "bltu", 7: "bgeu"}
_LOADS = {0: "lb", 1: "lh", 2: "lw", 4: "lbu", 5: "lhu"}
_ATOMICS = {0: "add", 1: "swap", 4: "xor", 8: "or", 12: "and", 16: "min", 20: "max", 24: "minu", 28: "maxu"}
_WHOLE_WORDS = {0x73: "ecall", 0x10_0073: "ebreak", 0x3020_0073: "mret", 0x1050_0073: "wfi"}
_UNIMP = 0xC000_1073  # a write to a read-only CSR, which assemblers use as the illegal instruction


class _Fields(NamedTuple):
    name: str
    rd: int = 0
    sources: tuple[int, ...] = ()  # a load's or a store's base comes first
    immediate: int | None = None
    nbytes: int = 0
    variant: str = ""


def decode(read: CodeReader, address: int) -> Iterator[Instruction]:
    """The instructions from an address on, up to the first unknown encoding.

    A sum of constants, as from `lui` and `addi`, is given as one `mov`.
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


@lru_cache(maxsize=1 << 16)
def _decode_one(code: bytes, address: int) -> Instruction | None:
    size = 4 if code and code[0] & 3 == 3 else 2
    word = int.from_bytes(code[:size], "little")
    if len(code) < size:
        return None
    if (fields := _wide(word) if size == 4 else _compressed(word)) is None:
        return decode_extension(word, size, address)
    decoder = capstone.Cs(capstone.CS_ARCH_RISCV, capstone.CS_MODE_RISCV32 | capstone.CS_MODE_RISCVC)
    text = next((f"{m} {o}".strip() for _, _, m, o in decoder.disasm_lite(code[:size], address)), fields.name)

    name, immediate, access = fields.name, fields.immediate, None
    results = (X0 + fields.rd,) * bool(fields.rd)
    sources = tuple(X0 + number for number in fields.sources)
    if name in ("b", "cb", "auipc"):
        immediate = _signed(address + (immediate or 0), 32)
    if fields.nbytes:
        access = Access(name not in ("str", "sc", "amo"), sources[0], None, 0, immediate or 0, fields.nbytes, True, 0)
        sources = sources[1:]
        immediate = None
    name = {"b": "bl", "bx": "blx", "auipc": "mov"}.get(name, name) if results else name
    return Instruction(
        address,
        size,
        name,
        text,
        word,
        fields.variant,
        results=results,
        sources=sources,
        immediate=immediate,
        access=access,
    )


def refusal(core: Core, instruction: Instruction) -> str | None:
    name = instruction.name
    if instruction.extension and not core.has_z_extensions:
        return f"it needs the {instruction.extension.capitalize()} extension"
    needed = "c" * (instruction.size == 2) + "m" * (name in MULTIPLY) + "a" * (name in ATOMIC)
    return next(
        (f"it needs the {letter.upper()} extension" for letter in needed if letter not in core.extensions), None
    )


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _gather(word: int, top: int, *places: int) -> int:
    """An immediate whose bits lie in `word` from bit `top` down, each with its place in the value. -1 skips one."""
    return sum((word >> top - n & 1) << place for n, place in enumerate(places) if place >= 0)


def _wide(word: int) -> _Fields | None:
    rd, kind, rs1, rs2, high = word >> 7 & 31, word >> 12 & 7, word >> 15 & 31, word >> 20 & 31, word >> 25
    immediate = _signed(word >> 20, 12)
    match word & 127:
        case 0x37 | 0x17:
            return _Fields("mov" if word & 0x20 else "auipc", rd, (), _signed(word & -4096, 32))
        case 0x6F:
            return _Fields("b", rd, (), _signed(_gather(word, 31, 20, *range(10, 0, -1), 11) | word & 0xF_F000, 21))
        case 0x67 if kind == 0:
            return _Fields("bx", rd, (rs1,), immediate)
        case 0x63 if kind in _COMPARISONS:
            offset = _gather(word, 31, 12, 10, 9, 8, 7, 6, 5) | _gather(word, 11, 4, 3, 2, 1, 11)
            return _Fields("cb", 0, (rs1, rs2), _signed(offset, 13), variant=_COMPARISONS[kind])
        case 0x03 if kind in _LOADS:
            return _Fields("ldr", rd, (rs1,), immediate, 1 << kind % 4, _LOADS[kind])
        case 0x23 if kind < 3:
            return _Fields("str", 0, (rs1, rs2), immediate & -32 | rd, 1 << kind)
        case 0x13 if kind not in (1, 5) or high == 0:
            return _Fields(_ARITHMETIC[kind], rd, (rs1,), immediate)
        case 0x13 if kind == 5 and high == 32:
            return _Fields("asr", rd, (rs1,), rs2)
        case 0x33 if high < 2:
            return _Fields((MULTIPLY if high else _ARITHMETIC)[kind], rd, (rs1, rs2))
        case 0x33 if high == 32 and kind in (0, 5):
            return _Fields("asr" if kind else "sub", rd, (rs1, rs2))
        case 0x0F if kind < 2:
            return _Fields("fence.i" if kind else "fence")
        case 0x2F if kind == 2 and (high >> 2 < 4 or high >> 2 & 3 == 0):
            return _Fields({2: "lr", 3: "sc"}.get(high >> 2, "amo"), rd, (rs1, rs2), 0, 4, _ATOMICS.get(high >> 2, ""))
        case 0x73 if word in _WHOLE_WORDS:
            return _Fields(_WHOLE_WORDS[word])
        case 0x73 if kind % 4 and word != _UNIMP:
            return _Fields("csr", rd, (rs1,))  # Hazard3 waits for that register even where the field is a constant
    return None


def _compressed(word: int) -> _Fields | None:
    rd, rs2, high, low = word >> 7 & 31, word >> 2 & 31, 8 + (word >> 7 & 7), 8 + (word >> 2 & 7)
    flag = word >> 12 & 1
    small = _signed(flag << 5 | rs2, 6)
    match word & 3, word >> 13:
        case 0, 0 if word >> 5:
            return _Fields("add", low, (2,), _gather(word, 12, 5, 4, 9, 8, 7, 6, 2, 3))
        case 0, (2 | 6) as kind:
            offset = _gather(word, 12, 5, 4, 3, -1, -1, -1, 2, 6)
            return _Fields("ldr", low, (high,), offset, 4) if kind == 2 else _Fields("str", 0, (high, low), offset, 4)
        case 1, (0 | 2) as kind:
            return _Fields("add", rd, (0 if kind else rd,), small)
        case 1, (1 | 5) as kind:
            return _Fields("b", int(kind == 1), (), _signed(_gather(word, 12, 11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5), 12))
        case 1, 3 if small and rd == 2:
            return _Fields("add", 2, (2,), _signed(flag << 9 | _gather(word, 6, 4, 6, 8, 7, 5), 10))
        case 1, 3 if small:
            return _Fields("mov", rd, (), small << 12)
        case 1, 4 if rd >> 3 == 2 or (rd >> 3 < 2 and not flag):
            return _Fields(("lsr", "asr", "and")[rd >> 3], high, (high,), small)
        case 1, 4 if not flag:
            return _Fields(("sub", "xor", "or", "and")[rs2 >> 3], high, (high, low))
        case 1, 6 | 7:
            offset = _signed(_gather(word, 12, 8, 4, 3, -1, -1, -1, 7, 6, 2, 1, 5), 9)
            return _Fields("cb", 0, (high, 0), offset, variant=_COMPARISONS[word >> 13 & 1])
        case 2, 0 if not flag:
            return _Fields("lsl", rd, (rd,), small)
        case 2, 2 if rd:
            return _Fields("ldr", rd, (2,), flag << 5 | _gather(word, 6, 4, 3, 2, 7, 6), 4)
        case 2, 4 if rs2:
            return _Fields("add", rd, (rd, rs2)) if flag else _Fields("mov", rd, (rs2,))
        case 2, 4 if rd or flag:
            return _Fields("bx", flag, (rd,)) if rd else _Fields("ebreak")
        case 2, 6:
            return _Fields("str", 0, (2, rs2), _gather(word, 12, 5, 4, 3, 2, 7, 6), 4)
    return None


TRAITS = Traits(
    name="RISC-V",
    folder="riscv",
    interrupt_mask="mstatus.MIE",
    arguments=numbered("a", *range(8)),
    preserved=(*numbered("s", *range(12)), "sp", "mask"),
    first_argument="a0",
    first_result="a0",
    interrupt_frame_bytes=32,
    has_unaligned_access=False,  # Hazard3 traps, as most cores do
    qemu=("qemu-system-riscv32", "-bios", "none"),
    qemu_package="qemu-system-misc",
)

RV32 = InstructionSet(
    traits=TRAITS,
    wait_bytes=4,
    start_pointers={"gp": "__global_pointer$", "tp": "__tls_base"},  # the second as picolibc names it
    name="rv32",
    decode=decode,
    refusal=refusal,
    ending=frozenset({*SYSTEM, "fence.i"}),
    unknown="illegal",
    no_operation=b"\x01\x00",
    registers={name: number for number, name in enumerate(NAMES)},
    core_registers=32,
    sp=SP - X0,
    link=RA - X0,
    arguments=(10, 11),
    callee_saved=tuple(f"s{n}" for n in range(12)),
    scratch=tuple(name for name in NAMES if name[0] in "at" and name != "tp"),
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
