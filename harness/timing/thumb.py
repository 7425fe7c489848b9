"""Decode Thumb code into the facts that timing needs.

Capstone supplies names and operands. Its lists of registers read and written, and its jump group, have gaps, so
those are worked out here.
"""

from functools import lru_cache
from typing import Any

import capstone
from capstone import arm

from harness.timing.instruction import BRANCHES, PC, SP, Access, Instruction

S0 = 32  # single-precision registers are numbered from here

_CORE_REGISTERS = {getattr(arm, f"ARM_REG_R{n}"): n for n in range(16)}
_REGISTERS: dict[int, tuple[int, ...]] = {
    **{code: (n,) for code, n in _CORE_REGISTERS.items()},
    **{getattr(arm, f"ARM_REG_S{n}"): (S0 + n,) for n in range(32)},
    **{getattr(arm, f"ARM_REG_D{n}"): (S0 + 2 * n, S0 + 2 * n + 1) for n in range(32)},
}

FLOAT_ACCUMULATE = {"vmla", "vmls", "vnmla", "vnmls", "vfma", "vfms", "vfnma", "vfnms"}
FLOAT_SLOW = {"vdiv", "vsqrt"}

_NO_RESULT = BRANCHES | {"cmp", "cmn", "tst", "teq", "msr", "vcmp", "vcmpe", "vmsr"}
_TWO_RESULTS = ("umull", "smull", "umlal", "smlal", "smlsld", "umaal")
_IN_PLACE = {"add", "sub", "adc", "sbc", "and", "orr", "eor", "bic", "lsl", "lsr", "asr", "ror"}
_LISTS = ("ldm", "stm", "push", "pop", "vldm", "vstm", "vpush", "vpop")


@lru_cache(maxsize=1 << 14)
def decode(code: bytes, address: int, it_state: int = 0) -> tuple[Instruction, ...]:
    """Decode up to the first unknown encoding. `it_state` is EPSR's ITSTATE, for code that starts inside IT."""
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    decoder.detail = True
    prefix = bytes([it_state, 0xBF]) if it_state else b""  # ITSTATE is encoded like the IT that would set it
    instructions, left = [], 0
    for raw in decoder.disasm(prefix + code, address - len(prefix)):
        instructions.append(_describe(raw, in_it=left > 0))
        mask = raw.bytes[0] & 15
        left = 5 - (mask & -mask).bit_length() if raw.id == arm.ARM_INS_IT else max(left - 1, 0)
    return tuple(instructions[1:] if prefix else instructions)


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

    access = None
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
    elif name == "vmov" and len(named) > 2:  # two core registers, to or from a double or two singles
        outputs = 1 if len(named[0]) == 2 else 2
    else:
        outputs = 0 if name in _NO_RESULT else 2 if name.startswith(_TWO_RESULTS) else 1

    results, sources = sum(named[:outputs], ()), sum(named[outputs:], ())
    if name in _IN_PLACE and len(operands) == 2:
        sources = results + sources
    text = f"{raw.mnemonic} {raw.op_str}".strip()
    condition = raw.cc - arm.ARM_CC_EQ if conditional else None
    flags = name in ("cmp", "cmn", "tst", "teq") or raw.mnemonic.startswith(f"{name}s")
    operation = results, sources, immediate, shift, access, flags
    return Instruction(raw.address, raw.size, name, text, in_it, condition, *operation)
