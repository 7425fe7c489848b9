"""Notice an Arm function that passes floats in core registers in a hard-float image, or the reverse.

The `pcs` attribute makes one. GCC leaves no mark of it, so it is told from the locations of the parameters and from
the function's code.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import capstone

from harness.firmware.abi import word_count
from harness.firmware.callee import Callee, Parameter
from harness.firmware.types import TypeKind
from harness.firmware.units import is_gcc, producer_of

_CORE_ARGUMENTS = ("r0", "r1", "r2", "r3")
_CORE_RESULT = frozenset({"r0"})
_FPU_FIRST = frozenset({"s0", "d0"})  # hold the first float argument, and a float result
_DWARF_FPU_FIRST = (64, 256)  # DWARF's numbers for those


def uses_other_registers(function: Callee, stated_hard_float: bool | None) -> bool:
    """Whether the function takes or returns floats elsewhere than the image's ABI has them.

    `stated_hard_float` is the function's own convention if DWARF states one, and otherwise None.
    """
    first_float = next((parameter for parameter in function.parameters if parameter.type.fits_fpu), None)
    if first_float is None and not function.returns.fits_fpu:
        return False
    hard_float = function.architecture.is_hard_float
    if stated_hard_float is not None:
        return stated_hard_float != hard_float
    if first_float is not None and (in_fpu := _arrives_in_fpu(function, first_float)) is not None:
        return in_fpu != hard_float
    if not function.returns.fits_fpu:
        return False
    expected, other = (_FPU_FIRST, _CORE_RESULT) if hard_float else (_CORE_RESULT, _FPU_FIRST)
    return any(unused & other and not written & expected for written, unused in _writes_before_returns(function))


def _arrives_in_fpu(function: Callee, first_float: Parameter) -> bool | None:
    """Whether the first float parameter arrives in an FPU register, or None if nothing shows it."""
    operations = function.location_on_entry(first_float)
    for operation in operations:
        if re.fullmatch("DW_OP_reg[0-3]", operation.op_name):
            return False
        if operation.op_name == "DW_OP_regx" and operation.args[0] in _DWARF_FPU_FIRST:
            return True
    if not (operations and operations[0].op_name == "DW_OP_fbreg" and is_gcc(function.entry.cu)):
        return None
    # DWARF has it in the frame, so the function's first instructions store it there.
    read = _read_on_entry(function)
    if read & _FPU_FIRST:
        return True
    # Unoptimised code stores every argument at once, so it would have read s0 by then. Optimised code may store a float
    # later, but it gives a struct away by reading a core register that no other parameter can be in.
    if function.architecture.is_hard_float and (_is_unoptimised(function) or read & _spare_registers(function)):
        return False
    return None


def _is_unoptimised(function: Callee) -> bool:
    levels = re.findall(r" -O(\w*)", producer_of(function.entry.cu))
    return not levels or levels[-1] == "0"


def _spare_registers(function: Callee) -> set[str]:
    """Return the core registers that the parameters other than floats cannot reach, even with padding."""
    sizes = [parameter.type.size for parameter in function.parameters if not parameter.type.fits_fpu]
    used = sum(word_count(size) + size // 8 for size in sizes)
    if function.returns.kind is TypeKind.STRUCT:  # its address may come first
        used += 1
    return set(_CORE_ARGUMENTS[used:])


class _Step(NamedTuple):
    """An instruction, as far as it matters here."""

    mnemonic: str
    reads: set[str]
    writes: set[str]
    is_jump: bool  # or a call or a return
    is_return: bool


@functools.cache
def _decoder() -> Any:
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8)
    decoder.detail = True
    return decoder


def _steps(function: Callee) -> Iterator[_Step]:
    for instruction in _decoder().disasm(function.code, function.address):
        reads, writes = (set(map(instruction.reg_name, numbers)) for numbers in instruction.regs_access())
        mnemonic = instruction.mnemonic.partition(".")[0]
        is_return = (mnemonic, instruction.op_str) == ("bx", "lr") or (mnemonic == "pop" and "pc" in writes)
        is_jump = is_return or "pc" in writes or instruction.group(capstone.CS_GRP_JUMP)
        yield _Step(mnemonic, reads, writes, is_jump, is_return)


def _read_on_entry(function: Callee) -> set[str]:
    """Return the registers whose incoming values are used before the first jump. A push may be mere padding."""
    read: set[str] = set()
    written: set[str] = set()
    for step in _steps(function):
        if step.is_jump:
            break
        if step.mnemonic != "push":
            read |= step.reads - written
            written |= step.writes
    return read


def _writes_before_returns(function: Callee) -> Iterator[tuple[set[str], set[str]]]:
    """For the straight code before each return, yield the registers that it writes, and those that it leaves unused.

    A value that is computed and not used can only be the result.
    """
    written: set[str] = set()
    unused: set[str] = set()
    for step in _steps(function):
        if step.is_return:
            yield written, unused
        if step.is_jump or step.mnemonic.startswith("it"):
            written = set()
            unused = set()
            continue
        written |= step.writes
        unused -= step.reads | step.writes
        if _writes_on_purpose(step):
            unused |= step.writes


def _writes_on_purpose(step: _Step) -> bool:
    """Whether none of the registers that it writes can be a by-product, such as an address that was advanced."""
    if step.mnemonic in ("vmov", "vldr", "ldrd"):
        return True
    return len(step.writes - {"cpsr"}) == 1 and not step.mnemonic.startswith(("str", "vst", "vld", "pop"))
