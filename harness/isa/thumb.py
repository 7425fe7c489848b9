"""Thumb, as Cortex-M runs it: its decoder, what each core refuses, and its registers and conventions.

Capstone supplies names and operands. Its lists of registers read and written, and its group of jumps, have gaps, so
those are worked out here.
"""

import re
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import capstone
from capstone import arm

from harness.isa.cores import BaseArchitecture, Core
from harness.isa.instruction import BRANCHES, LR, PC, S0, SP, Access, Instruction, RegisterOperand
from harness.isa.instruction_set import CodeReader, InstructionSet
from harness.isa.thumb_groups import DSP, SYSTEM
from harness.isa.traits import Traits, numbered

_Register = tuple[int, ...]  # one number, or two for the halves of a double-precision register

# These three translate Capstone's constants.
_CORE_REGISTERS = {getattr(arm, f"ARM_REG_R{n}"): n for n in range(16)}
_REGISTERS: dict[int, _Register] = {
    **{code: (n,) for code, n in _CORE_REGISTERS.items()},
    **{getattr(arm, f"ARM_REG_S{n}"): (S0 + n,) for n in range(32)},
    **{getattr(arm, f"ARM_REG_D{n}"): (S0 + 2 * n, S0 + 2 * n + 1) for n in range(32)},
}
_SHIFTS = {getattr(arm, f"ARM_SFT_{name.upper()}"): name for name in ("lsl", "lsr", "asr", "ror", "rrx")}

_SYNONYMS = {"movs": "mov", "movw": "mov", "addw": "add", "subw": "sub", "trap": "udf"}
_COMPARISONS = {"cmp", "cmn", "tst", "teq"}
_NO_RESULT = BRANCHES | _COMPARISONS | {"msr", "vcmp", "vcmpe", "vmsr"}
# Written with two operands, these use their result register as the first source.
_IN_PLACE = {"add", "sub", "adc", "sbc", "and", "orr", "eor", "bic", "lsl", "lsr", "asr", "ror"}
# These three hold the starts of names.
_TWO_RESULTS = ("umull", "smull", "umlal", "smlal", "smlsld", "umaal")
_LIST_TRANSFERS = ("ldm", "stm", "push", "pop", "vldm", "vstm", "vpush", "vpop")
_PLAIN_TRANSFERS = ("ldr", "str", "vldr", "vstr", "lda", "stl")

_FPV5 = re.compile(r"vsel.*|vm(ax|in)nm|vrint.|vcvt[anpm]")  # what FPv5 adds to FPv4
_NEON_TOP_BYTES = (0xEF, 0xFF, 0xF9)  # of the encodings of its arithmetic, and of its loads and stores
# The 32-bit instructions that Armv8-M Baseline adds to Armv6-M.
_BASELINE = re.compile(r"(b|movw|movt|[su]div|clrex|(ldrex|strex|lda|stl|ldaex|stlex)[bh]?|tta?t?|sg)(\.w)?( .*)?")

_PIECE_BYTES = 32  # code is decoded in pieces, since Capstone decodes all that it is given and most blocks are short


def decode(read: CodeReader, address: int) -> Iterator[Instruction]:
    """Yield the instructions from an address on, up to the first unknown encoding."""
    it_state = 0
    while True:
        instructions, it_state = _decode_piece(read(address, _PIECE_BYTES), address, it_state)
        if not instructions:
            return
        yield from instructions
        address = instructions[-1].end


def next_it_state(it_state: int, instruction: Instruction) -> int:
    """Return EPSR's ITSTATE after an instruction, given its value before (DDI 0403E, A7.3.3)."""
    if instruction.name == "it":
        return instruction.word & 0xFF
    if not it_state & 7:
        return 0
    return (it_state & 0xE0) | (it_state << 1 & 0x1F)


@lru_cache(maxsize=1 << 14)
def _decode_piece(code: bytes, address: int, it_state: int) -> tuple[tuple[Instruction, ...], int]:
    """Return the instructions up to the first branch, and ITSTATE after them. `it_state` is ITSTATE before them."""
    prefix = bytes([it_state, 0xBF]) if it_state else b""  # ITSTATE is encoded like the IT that would set it
    instructions = []
    for raw in _decoder(threading.get_ident()).disasm(prefix + code, address - len(prefix)):
        if raw.address < address:
            continue
        instruction = _describe(raw, in_it=it_state != 0)
        instructions.append(instruction)
        it_state = next_it_state(it_state, instruction)
        if instruction.is_branch:
            break
    return tuple(instructions), it_state


@lru_cache(maxsize=64)
def _decoder(thread: int) -> Any:
    """Return a thread's own Capstone decoder. Threads cannot share one, and making one takes as long as a block."""
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    decoder.detail = True
    return decoder


class _Operands:
    """The operands of one of Capstone's instructions, sorted by kind."""

    def __init__(self, raw: Any) -> None:
        self.all = raw.operands
        self.registers = [_REGISTERS.get(each.reg, ()) for each in self.all if each.type == arm.ARM_OP_REG]
        self.immediate: int | None = next((each.imm for each in self.all if each.type == arm.ARM_OP_IMM), None)
        self.memory = next((each.mem for each in self.all if each.type == arm.ARM_OP_MEM), None)
        self.shift: int | None = 0  # as in `Instruction.shift`
        shift = next((each.shift for each in self.all if each.shift.type), None)
        if shift is not None:
            self.shift = shift.value if shift.type == arm.ARM_SFT_LSL else None


def _describe(raw: Any, in_it: bool) -> Instruction:
    """Turn one of Capstone's instructions into ours."""
    is_conditional = arm.ARM_CC_EQ <= raw.cc < arm.ARM_CC_AL and raw.id != arm.ARM_INS_IT
    name = _name_of(raw, is_conditional)
    operands = _Operands(raw)

    registers = operands.registers
    access = table = None
    if name.startswith(_LIST_TRANSFERS):
        access, registers = _list_transfer(name, registers, raw.writeback)
    elif operands.memory is not None and name.startswith(_PLAIN_TRANSFERS):
        access = _plain_transfer(name, operands, raw.writeback)
    elif operands.memory is not None and name in ("tbb", "tbh"):
        table = _table_read(name, operands.memory)

    written = _count_results(name, registers, access)
    results = sum(registers[:written], ())
    sources = sum(registers[written:], ())
    if name in _IN_PLACE and len(operands.all) == 2:
        sources = results + sources

    halfwords = bytes(raw.bytes)
    return Instruction(
        raw.address,
        raw.size,
        name,
        text=f"{raw.mnemonic} {raw.op_str}".strip(),
        word=int.from_bytes(halfwords[2:] + halfwords[:2], "little"),
        variant=raw.mnemonic.partition(".")[2] if name.startswith("v") else "",
        in_it=in_it,
        condition=raw.cc - arm.ARM_CC_EQ if is_conditional else None,
        operands=tuple(operand for operand in map(_operand, operands.all) if operand is not None),
        results=results,
        sources=sources,
        immediate=operands.immediate,
        shift=operands.shift,
        access=access,
        table=table,
        sets_flags=name in _COMPARISONS or raw.mnemonic.startswith(f"{name}s"),
    )


def _name_of(raw: Any, is_conditional: bool) -> str:
    name: str = raw.insn_name()
    if name == "hint" or raw.mnemonic.startswith("v"):  # only the mnemonic tells these apart
        name = raw.mnemonic.split(".")[0]
        if is_conditional:
            name = name[:-2]
    return _SYNONYMS.get(name, name)


def _list_transfer(name: str, registers: list[_Register], writes_back: bool) -> tuple[Access, list[_Register]]:
    """Return the access of LDM, STM, PUSH, POP or one of their float forms, and the registers in its list."""
    if name.endswith(("push", "pop")):
        base = SP
        writes_back = True
    else:
        base = registers[0][0]
        registers = registers[1:]
    nbytes = 4 * sum(map(len, registers))
    descends = name.endswith(("push", "db"))
    step = -nbytes if descends else nbytes
    access = Access(
        loads="ldm" in name or "pop" in name,
        base=base,
        nbytes=nbytes,
        offset=-nbytes if descends else 0,
        single=False,
        step=step if writes_back else 0,
    )
    return access, registers


def _plain_transfer(name: str, operands: _Operands, writes_back: bool) -> Access:
    """Return the access of a load or store that has its address in brackets."""
    memory = operands.memory
    assert memory is not None
    moved = operands.registers[1:] if _is_exclusive_store(name) else operands.registers
    size_suffix = name.removesuffix("t")[-1]
    nbytes = {"b": 1, "h": 2}.get(size_suffix) or 4 * sum(map(len, moved))
    step = memory.disp if operands.immediate is None else operands.immediate  # pre-indexed, or post-indexed
    base = _CORE_REGISTERS[memory.base]
    return Access(
        loads="ld" in name,
        base=base,
        nbytes=nbytes,
        offset=memory.disp,
        index=_CORE_REGISTERS.get(memory.index),
        shift=operands.shift or 0,
        single=nbytes <= 4 and not name.startswith("v"),
        step=step if writes_back else 0,
        in_flash=base == PC,
    )


def _table_read(name: str, memory: Any) -> Access:
    shift = 1 if name == "tbh" else 0
    index = _CORE_REGISTERS[memory.index]
    return Access(loads=True, base=_CORE_REGISTERS[memory.base], nbytes=1 << shift, index=index, shift=shift)


def _is_exclusive_store(name: str) -> bool:
    """Return whether it is a store whose first register is a result, which tells of its success."""
    return name.startswith(("strex", "stlex"))


def _count_results(name: str, registers: list[_Register], access: Access | None) -> int:
    """Return how many of an instruction's registers it writes. An assembler lists those first."""
    if access:
        return len(registers) if access.loads else int(_is_exclusive_store(name))
    if name == "vmov" and len(registers) > 2:  # two core registers, to or from a double or two singles
        return 1 if len(registers[0]) == 2 else 2
    if name in _NO_RESULT:
        return 0
    return 2 if name.startswith(_TWO_RESULTS) else 1


def _operand(operand: Any) -> RegisterOperand | int | None:
    """Return a constant or a register in our form, and None for any other kind of operand."""
    if operand.type == arm.ARM_OP_IMM:
        return int(operand.imm)
    if operand.type != arm.ARM_OP_REG or operand.reg not in _REGISTERS:
        return None
    numbers = _REGISTERS[operand.reg]
    return RegisterOperand(numbers[0], len(numbers) == 2, _SHIFTS.get(operand.shift.type, "lsl"), operand.shift.value)


def refusal(core: Core, instruction: Instruction) -> str | None:
    """Return why the core would fault on the instruction, or None if it has it. Unicorn's cores accept too much."""
    name = instruction.name
    if core.is_baseline and not _is_in_baseline(core.architecture, instruction):
        return f"it is not in {core.architecture.value}"
    if instruction.is_float and not core.fpu:
        return "it needs an FPU"
    if instruction.is_float and _needs_neon(instruction):
        return "it needs Neon, which no Cortex-M core has"
    if "f64" in instruction.variant and core.fpu != "fpv5-d16":
        return "it needs a double-precision FPU"
    if core.fpu == "fpv4-sp-d16" and _FPV5.fullmatch(name):
        return "it needs an FPv5 unit"
    if not core.has_dsp and DSP.fullmatch(name):
        return "it needs the DSP extension"
    if name in ("mrs", "msr") and "splim" in instruction.text and not core.is_armv8m:
        return "stack limits need Armv8-M"
    return None


def _needs_neon(instruction: Instruction) -> bool:
    """Return whether it is an Advanced SIMD instruction or names d16 to d31. Capstone decodes those for any core."""
    top_byte = instruction.word >> 24
    moves_small_lane = instruction.name == "vmov" and instruction.variant.endswith(("8", "16"))
    highest_register = max((*instruction.results, *instruction.sources), default=0)
    return top_byte in _NEON_TOP_BYTES or instruction.name == "vdup" or moves_small_lane or highest_register >= S0 + 32


def _is_in_baseline(architecture: BaseArchitecture, instruction: Instruction) -> bool:
    """Return whether the instruction exists in this architecture, which is Armv6-M or Armv8-M Baseline."""
    name = instruction.name
    text = instruction.text
    uses_other_masks = "basepri" in text or "faultmask" in text or (name == "cps" and "f" in text)  # than PRIMASK
    if name == "it" or uses_other_masks:
        return False
    is_thumb2 = instruction.size == 4 and name not in {*SYSTEM, "bl", "udf"}
    if architecture is BaseArchitecture.ARMV6M:
        return not is_thumb2 and name not in ("cbz", "cbnz")
    return not is_thumb2 or bool(_BASELINE.fullmatch(text))


TRAITS = Traits(
    name="Arm",
    folder="cortex-m",
    interrupt_mask="PRIMASK, FAULTMASK or BASEPRI",
    arguments=numbered("r", *range(4)),
    preserved=(*numbered("r", *range(4, 12)), "sp", "mask"),
    first_argument="r0",
    first_result="r0",
    stacked_argument_bytes=48,
    preserved_floats=numbered("s", *range(16, 32)),
    float_arguments=numbered("s", *range(16)),
    code_bit=1,
    has_vector_table=True,
    has_unaligned_access=True,
    may_issue_two=True,
    qemu=("qemu-system-arm",),
    qemu_package="qemu-system-arm",
)

THUMB = InstructionSet(
    name="thumb",
    traits=TRAITS,
    decode=decode,
    refusal=refusal,
    ending=frozenset({"cps", "isb", "msr", "vmsr", "wfi", "wfe", "yield", "svc", "bkpt", "udf"}),
    unknown="undefined",
    no_operation=b"\x00\xbf",
    wait_bytes=2,
    start_pointers={},
    registers={**{f"r{n}": n for n in range(13)}, "sp": SP, "lr": LR, **{f"s{n}": S0 + n for n in range(32)}},
    core_registers=16,
    sp=SP,
    link=LR,
    arguments=(0, 1),
    callee_saved=(*numbered("r", *range(4, 12)), *numbered("s", *range(16, 32))),
    scratch=(*numbered("r", 0, 1, 2, 3, 12), *numbered("s", *range(16))),
    stack_alignment=8,
    devices=(
        (0x4000_0000, 1 << 29),  # peripherals
        (0xA000_0000, 1 << 16),  # external memory controllers
        (0xD000_0000, 1 << 20),  # the RP2040's single-cycle port
        (0xE000_0000, 1 << 20),  # the core's own
        (0xF000_0000, 1 << 16),  # ROM tables
    ),
    own_devices=range(0xE000_0000, 0xE004_2000),
)
