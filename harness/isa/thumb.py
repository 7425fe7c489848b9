"""Thumb, as Cortex-M runs it: its registers, its decoder, and what each core refuses.

Capstone supplies names and operands. Its lists of registers read and written, and its jump group, have gaps, so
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
from harness.isa.traits import Traits, numbered

_CORE_REGISTERS = {getattr(arm, f"ARM_REG_R{n}"): n for n in range(16)}
_REGISTERS: dict[int, tuple[int, ...]] = {
    **{code: (n,) for code, n in _CORE_REGISTERS.items()},
    **{getattr(arm, f"ARM_REG_S{n}"): (S0 + n,) for n in range(32)},
    **{getattr(arm, f"ARM_REG_D{n}"): (S0 + 2 * n, S0 + 2 * n + 1) for n in range(32)},
}
_SHIFTS = {getattr(arm, f"ARM_SFT_{name.upper()}"): name for name in ("lsl", "lsr", "asr", "ror", "rrx")}

FLOAT_ACCUMULATE = {"vmla", "vmls", "vnmla", "vnmls", "vfma", "vfms", "vfnma", "vfnms"}
FLOAT_SLOW = {"vdiv", "vsqrt"}
SYSTEM = {"mrs", "msr", "dmb", "dsb", "isb"}

# The DSP extension (Armv7-M Architecture Reference Manual, DDI 0403E, A1.3).
DSP = re.compile(
    r"(s|q|sh|u|uq|uh)(add|sub)(8|16)|(s|q|sh|u|uq|uh)(asx|sax)|qd?(add|sub)|[su]sat16|sel|pkh..|usada?8|umaal"
    r"|[su]xta[bh]|[su]xta?b16|sm(ul|la|lal)[bt][bt]|sm(ul|la)w[bt]|sm(ua|us|la|ls|lal|lsl)dx?|smm(ul|la|ls)r?"
)
_ADDS_LAST_SOURCE = re.compile(r"ml[as]|smla([btw][bt]|dx?)|smlsdx?|smml[as]r?|usada8")
_ADDS_RESULTS = re.compile(r"[su]mlal.*|smlsldx?|umaal")
# The instructions whose second operand may be shifted.
OPERAND2 = {"add", "adc", "sub", "sbc", "rsb", "and", "orr", "orn", "eor", "bic", "cmp", "cmn", "tst", "teq"}
_FPV5 = re.compile(r"vsel.*|vm(ax|in)nm|vrint.|vcvt[anpm]")
# The 32-bit instructions that Armv8-M Baseline adds to Armv6-M.
_BASELINE = re.compile(r"(b|movw|movt|[su]div|clrex|(ldrex|strex|lda|stl|ldaex|stlex)[bh]?|tta?t?|sg)(\.w)?( .*)?")

_NO_RESULT = BRANCHES | {"cmp", "cmn", "tst", "teq", "msr", "vcmp", "vcmpe", "vmsr"}
_TWO_RESULTS = ("umull", "smull", "umlal", "smlal", "smlsld", "umaal")
_IN_PLACE = {"add", "sub", "adc", "sbc", "and", "orr", "eor", "bic", "lsl", "lsr", "asr", "ror"}
_LISTS = ("ldm", "stm", "push", "pop", "vldm", "vstm", "vpush", "vpop")
_PIECE_BYTES = 32  # Capstone decodes all that it is given, and most blocks are short


def decode(read: CodeReader, address: int) -> Iterator[Instruction]:
    """The instructions from an address on, up to the first unknown encoding."""
    it_state = 0
    while True:
        instructions, it_state = _decode_piece(read(address, _PIECE_BYTES), address, it_state)
        if not instructions:
            return
        yield from instructions
        address = instructions[-1].end


@lru_cache(maxsize=1 << 14)
def _decode_piece(code: bytes, address: int, it_state: int) -> tuple[tuple[Instruction, ...], int]:
    """Decode up to a branch. It takes EPSR's ITSTATE at the start, and gives the one at the end."""
    prefix = bytes([it_state, 0xBF]) if it_state else b""  # ITSTATE is encoded like the IT that would set it
    instructions = []
    for raw in _decoder(threading.get_ident()).disasm(prefix + code, address - len(prefix)):
        if raw.address < address:
            continue
        instructions.append(_describe(raw, in_it=it_state != 0))
        it_state = next_it_state(it_state, instructions[-1])
        if instructions[-1].is_branch:
            break
    return tuple(instructions), it_state


@lru_cache(maxsize=64)
def _decoder(thread: int) -> Any:
    """Making one takes as long as decoding a block, and threads cannot share one."""
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    decoder.detail = True
    return decoder


def next_it_state(it_state: int, instruction: Instruction) -> int:
    """EPSR's ITSTATE after an instruction (DDI 0403E, A7.3.3)."""
    if instruction.name == "it":
        return instruction.word & 0xFF
    return it_state & 0xE0 | it_state << 1 & 0x1F if it_state & 7 else 0


def _describe(raw: Any, in_it: bool) -> Instruction:
    conditional = arm.ARM_CC_EQ <= raw.cc < arm.ARM_CC_AL and raw.id != arm.ARM_INS_IT
    name = raw.insn_name()
    if name == "hint" or raw.mnemonic.startswith("v"):
        name = raw.mnemonic.split(".")[0][: -2 if conditional else None]
    name = {"movs": "mov", "movw": "mov", "addw": "add", "subw": "sub", "trap": "udf"}.get(name, name)
    operands = raw.operands
    named = [_REGISTERS.get(operand.reg, ()) for operand in operands if operand.type == arm.ARM_OP_REG]
    immediate = next((operand.imm for operand in operands if operand.type == arm.ARM_OP_IMM), None)
    shifted = next((operand.shift for operand in operands if operand.shift.type), None)
    shift = 0 if shifted is None else shifted.value if shifted.type == arm.ARM_SFT_LSL else None
    memory = next((operand.mem for operand in operands if operand.type == arm.ARM_OP_MEM), None)

    access = table = None
    if name.startswith(_LISTS):
        base = SP if name.endswith(("push", "pop")) else named.pop(0)[0]
        nbytes = 4 * sum(map(len, named))
        down = name.endswith(("push", "db"))
        step = (-nbytes if down else nbytes) if raw.writeback or name.endswith(("push", "pop")) else 0
        access = Access("ldm" in name or "pop" in name, base, None, 0, -nbytes if down else 0, nbytes, False, step)
        outputs = len(named) if access.loads else 0
    elif memory is not None and name.startswith(("ldr", "str", "vldr", "vstr", "lda", "stl")):
        loads, exclusive = "ld" in name, name.startswith(("strex", "stlex"))
        size = name.removesuffix("t")[-1]
        nbytes = {"b": 1, "h": 2}.get(size) or 4 * sum(map(len, named[exclusive:]))
        step = (memory.disp if immediate is None else immediate) if raw.writeback else 0
        single = nbytes <= 4 and not name.startswith("v")
        base, index = _CORE_REGISTERS[memory.base], _CORE_REGISTERS.get(memory.index)
        access = Access(loads, base, index, shift or 0, memory.disp, nbytes, single, step, base == PC)
        outputs = len(named) if loads else int(exclusive)
    elif name in ("tbb", "tbh") and memory is not None:
        base, index = _CORE_REGISTERS[memory.base], _CORE_REGISTERS[memory.index]
        table = Access(True, base, index, int(name == "tbh"), 0, 1 + (name == "tbh"), True, 0)
        outputs = 0
    elif name == "vmov" and len(named) > 2:  # two core registers, to or from a double or two singles
        outputs = 1 if len(named[0]) == 2 else 2
    else:
        outputs = 0 if name in _NO_RESULT else 2 if name.startswith(_TWO_RESULTS) else 1

    results, sources = sum(named[:outputs], ()), sum(named[outputs:], ())
    if name in _IN_PLACE and len(operands) == 2:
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
        condition=raw.cc - arm.ARM_CC_EQ if conditional else None,
        operands=tuple(found for operand in operands if (found := _operand(operand)) is not None),
        results=results,
        sources=sources,
        immediate=immediate,
        shift=shift,
        access=access,
        table=table,
        sets_flags=name in ("cmp", "cmn", "tst", "teq") or raw.mnemonic.startswith(f"{name}s"),
    )


def _operand(operand: Any) -> RegisterOperand | int | None:
    if operand.type == arm.ARM_OP_IMM:
        return int(operand.imm)
    if operand.type != arm.ARM_OP_REG or not (numbers := _REGISTERS.get(operand.reg)):
        return None
    return RegisterOperand(numbers[0], len(numbers) == 2, _SHIFTS.get(operand.shift.type, "lsl"), operand.shift.value)


def split_addends(instruction: Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The registers that an instruction computes with: first those it needs at once, then those it only adds."""
    name, sources = instruction.name, instruction.sources
    if _ADDS_LAST_SOURCE.fullmatch(name):
        return sources[:-1], sources[-1:]
    if name.startswith(("sxta", "uxta")):
        return sources[1:], sources[:1]
    if _ADDS_RESULTS.fullmatch(name) or name in FLOAT_ACCUMULATE:
        return sources, instruction.results
    return instruction.results + sources if name in ("movt", "bfi", "bfc") else sources, ()


def has_shifted_constant(instruction: Instruction) -> bool:
    """Whether its constant is encoded as a rotated byte, unlike a plain byte, a repeated one or that of ADDW."""
    if instruction.name not in OPERAND2 or instruction.immediate is None or instruction.size == 2:
        return False
    value = instruction.immediate & 0xFFFF_FFFF
    repeated = value > 0xFFFF and value >> 16 == value & 0xFFFF
    return value > 0xFF and not repeated and not instruction.text.startswith(("addw", "subw"))


def refusal(core: Core, instruction: Instruction) -> str | None:
    name, text = instruction.name, instruction.text
    if core.is_baseline:
        armv6m = core.architecture is BaseArchitecture.ARMV6M
        wide = instruction.size == 4 and name not in {*SYSTEM, "bl", "udf"}
        thumb2 = wide or name in ("cbz", "cbnz") if armv6m else wide and not _BASELINE.fullmatch(text)
        masks = "basepri" in text or "faultmask" in text or (name == "cps" and "f" in text)
        if thumb2 or masks or name == "it":
            return f"it is not in {core.architecture.value}"
    if instruction.is_float and not core.fpu:
        return "it needs an FPU"
    if "f64" in instruction.variant and core.fpu != "fpv5-d16":
        return "it needs a double-precision FPU"
    if core.fpu == "fpv4-sp-d16" and _FPV5.fullmatch(name):
        return "it needs an FPv5 unit"
    if not core.has_dsp and DSP.fullmatch(name):
        return "it needs the DSP extension"
    if name in ("mrs", "msr") and "splim" in text and not core.is_armv8m:
        return "stack limits need Armv8-M"
    return None


TRAITS = Traits(
    name="Arm",
    folder="cortex-m",
    interrupt_mask="PRIMASK, FAULTMASK or BASEPRI",
    arguments=numbered("r", *range(4)),
    preserved=(*numbered("r", *range(4, 12)), "sp", "mask"),
    first_argument="r0",
    first_result="r0",
    interrupt_frame_bytes=48,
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
    traits=TRAITS,
    wait_bytes=2,
    start_pointers={},
    name="thumb",
    decode=decode,
    refusal=refusal,
    ending=frozenset({"cps", "isb", "msr", "vmsr", "wfi", "wfe", "yield", "svc", "bkpt", "udf"}),
    unknown="undefined",
    no_operation=b"\x00\xbf",
    registers={**{f"r{n}": n for n in range(13)}, "sp": SP, "lr": LR, **{f"s{n}": S0 + n for n in range(32)}},
    core_registers=16,
    sp=SP,
    link=LR,
    arguments=(0, 1),
    callee_saved=(*(f"r{n}" for n in range(4, 12)), *(f"s{n}" for n in range(16, 32))),
    scratch=("r0", "r1", "r2", "r3", "r12", *(f"s{n}" for n in range(16))),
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
