"""Notice a function that does not take its arguments in the way that its C types and the image's ABI imply.

DWARF rarely states a calling convention. Mostly it has to be told from where the debug information finds a parameter
as the function starts, or from the registers that the function's own instructions use.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import capstone
from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.firmware.types import CType, TypeKind
from harness.firmware.units import Language, holder, language_of, name_of, own, producer_of

# The values of DW_AT_calling_convention that we implement.
_NORMAL = 1
_LLVM_AAPCS = 0xC3
_LLVM_AAPCS_VFP = 0xC4
_CORE_ARGUMENTS = ("r0", "r1", "r2", "r3")
_CORE_RESULT = frozenset({"r0"})
_FPU_FIRST = frozenset({"s0", "d0"})  # the first float argument, and a float result
_WRAP = "call it from an ordinary function"


class Parameter(NamedTuple):
    name: str
    type: CType
    entry: Any  # its DWARF entry in this copy of the function, or None


class Callee(NamedTuple):
    """A function whose convention is in question."""

    entry: Any
    address: int
    code: bytes
    abi: str  # the image's
    returns: CType
    parameters: Sequence[Parameter]


def obstacle(function: Callee) -> str | None:
    """Why the function cannot be called by its signature, and what to do. The words follow its name."""
    unit = (holder(function.entry, "DW_AT_name") or function.entry).cu
    language = language_of(unit)
    is_gcc_or_clang = re.match("GNU |.*clang", producer_of(unit))  # Keil and IAR mark no function as prototyped
    takes_float = any(p.type.kind is TypeKind.NUMBER and p.type.float_bytes == 4 for p in function.parameters)
    if language is Language.C and is_gcc_or_clang and takes_float and not holder(function.entry, "DW_AT_prototyped"):
        return "has no prototype, so it may take its float as a double; define it with the types in the parentheses"
    if language is Language.RUST and (unclear := _unclear_rust_value(function)):
        return (
            f"{unclear} by value, and does not show that it does so as C would; "
            'declare it extern "C", and pass that by reference'
        )
    stated = holder(function.entry, "DW_AT_calling_convention")
    convention = own(stated, "DW_AT_calling_convention") if stated else _NORMAL
    if convention not in (_NORMAL, _LLVM_AAPCS, _LLVM_AAPCS_VFP):
        return f"has a calling convention of its own (DWARF's {convention:#x}); {_WRAP}"
    if function.abi.startswith("aapcs") and _has_other_float_convention(function, convention):
        here, elsewhere = ("core", "FPU") if function.abi == "aapcs-vfp" else ("FPU", "core")
        return f"passes floats in {here} registers (the pcs attribute), where the image uses {elsewhere} ones; {_WRAP}"
    return None


def passed_types(function: Callee) -> list[CType]:
    """The parameters' types. A struct is marked as packed if the function takes it at an odd word."""
    types = [parameter.type for parameter in function.parameters]
    if not function.abi.startswith("aapcs"):
        return types
    hard_float = function.abi == "aapcs-vfp"
    returns = function.returns
    in_memory = returns.kind is TypeKind.STRUCT and returns.size > 4 and not (hard_float and _is_floats(returns))
    register = int(in_memory)  # the next core register; the result's address takes the first
    for index, parameter in enumerate(function.parameters):
        ctype = parameter.type
        if hard_float and _is_floats(ctype):
            continue
        if ctype.kind is TypeKind.STRUCT and ctype.size and ctype.alignment == 8:
            skipped = f"r{register}" if register in (1, 3) else None  # an aligned struct would leave this unused
            if _starts_at_odd_word(function, parameter) or (skipped and skipped in _read_on_entry(function)):
                types[index] = ctype = replace(ctype, packed=True)
        if ctype.size >= 8 and ctype.alignment >= 8:
            register += register % 2
        register += -(-ctype.size // 4)
    return types


def _starts_at_odd_word(function: Callee, parameter: Parameter) -> bool:
    operations = _location_on_entry(function, parameter)
    if [op.op_name for op in operations] == ["DW_OP_fbreg"]:  # GCC counts from the caller's aligned stack pointer
        from_caller = own(function.entry, "DW_AT_frame_base") == [0x9C]  # DW_OP_call_frame_cfa
        return bool(from_caller and operations[0].args[0] % 8)
    registers = [
        (offset, _CORE_ARGUMENTS.index(name)) for offset, name in _pieces(operations) if name in _CORE_ARGUMENTS
    ]
    return any((number - offset // 4) % 2 for offset, number in registers)


def _is_floats(ctype: CType) -> bool:
    """Whether the hard-float ABI passes it in FPU registers."""
    return 0 < ctype.size <= 4 * ctype.float_bytes


def _has_other_float_convention(function: Callee, convention: int) -> bool:
    first = next((parameter for parameter in function.parameters if _is_floats(parameter.type)), None)
    if first is None and not _is_floats(function.returns):
        return False
    hard_float = function.abi == "aapcs-vfp"
    if convention != _NORMAL:  # Clang states the attribute, and GCC does not
        return hard_float != (convention == _LLVM_AAPCS_VFP)
    if first is not None:
        operations = _location_on_entry(function, first)
        if registers := [name for _, name in _pieces(operations)]:
            return hard_float == (registers[0] in _CORE_ARGUMENTS)
        if operations and operations[0].op_name == "DW_OP_fbreg" and producer_of(function.entry.cu).startswith("GNU "):
            read = _read_on_entry(function)
            if _FPU_FIRST & read:
                return not hard_float
            # Unoptimised code stores every argument at once. Other code stores a struct that came in core registers.
            levels = re.findall(r" -O(\w*)", producer_of(function.entry.cu))
            core_words = sum(
                -(-p.type.size // 4) + p.type.size // 8 for p in function.parameters if not _is_floats(p.type)
            )
            spare = _CORE_ARGUMENTS[core_words + (function.returns.kind is TypeKind.STRUCT) :]
            if hard_float and (levels[-1:] in ([], ["0"]) or read.intersection(spare)):
                return True
    if not _is_floats(function.returns):
        return False
    expected, other = (_FPU_FIRST, _CORE_RESULT) if hard_float else (_CORE_RESULT, _FPU_FIRST)
    return any(unused & other and not written & expected for written, unused in _writes_before_returns(function))


def _unclear_rust_value(function: Callee) -> str | None:
    """DWARF does not say whether a Rust function is extern "C". That matters only for what is not a scalar."""
    result = _scalars(function.returns)
    if any(scalar.kind is TypeKind.OTHER for scalar in result):
        return f"returns {function.returns.name}"
    is_one_word = len(result) == 1 and function.returns.size <= 4
    in_memory = len(result) > 2 and function.returns.size > 8 and not _is_floats(function.returns)
    if function.returns.kind in (TypeKind.STRUCT, TypeKind.ARRAY) and not (is_one_word or in_memory):
        return f"returns {function.returns.name}"
    is_exported = not name_of(function.entry, "DW_AT_linkage_name")  # by #[no_mangle]
    for parameter in function.parameters:
        ctype = parameter.type
        scalars = _scalars(ctype)
        if any(scalar.kind is TypeKind.OTHER for scalar in scalars):
            return f"takes {parameter.name}"
        alike = len({scalar.float_bytes for scalar in scalars}) == 1
        if (
            alike
            and (len(scalars) == 1 or [scalar.size for scalar in scalars] == [4, 4])
            and ctype.kind != TypeKind.ARRAY
        ):
            continue  # both conventions agree on these, which include slices
        operations = _location_on_entry(function, parameter)
        names = [op.op_name for op in operations]
        if len(scalars) > 2 and ctype.size > 8:  # Rust passes the address of these
            as_in_c = "DW_OP_deref" not in names and not (
                len(names) == 1 and re.fullmatch(r"DW_OP_breg[0-3]", names[0])
            )
        else:  # and each field of a pair in its own register
            as_in_c = (
                ctype.size <= 4 and bool(names) and not {"DW_OP_piece", "DW_OP_fbreg", "DW_OP_breg13"} & set(names)
            )
        if not (is_exported and scalars and as_in_c and function.abi.startswith("aapcs")):
            return f"takes {parameter.name}"
    return None


def _scalars(ctype: CType) -> list[CType]:
    """The first few numbers and pointers in a type."""
    if ctype.kind is TypeKind.STRUCT:
        return [scalar for field in ctype.fields.values() for scalar in _scalars(field.type)]
    if ctype.kind is TypeKind.ARRAY:
        return _scalars(ctype.target) * min(ctype.count or 0, 3)
    return [ctype]


def _location_on_entry(function: Callee, parameter: Parameter) -> list[Any]:
    """The DWARF operations that say where a parameter is at the function's first instruction, if any do."""
    attribute = parameter.entry.attributes.get("DW_AT_location") if parameter.entry else None
    if attribute is None:
        return []
    unit = parameter.entry.cu
    expression = attribute.value
    if not isinstance(expression, list):
        base = own(unit.get_top_DIE(), "DW_AT_low_pc") or 0
        expression = []
        for item in unit.dwarfinfo.location_lists().get_location_list_at_offset(attribute.value, parameter.entry):
            if hasattr(item, "base_address"):
                base = item.base_address
            elif (
                hasattr(item, "loc_expr")
                and (item.begin_offset + base * (not item.is_absolute)) & ~1 == function.address
            ):
                expression = item.loc_expr
                break
    return list(DWARFExprParser(unit.structs).parse_expr(expression))


def _pieces(operations: list[Any]) -> Iterator[tuple[int, str]]:
    """The offsets in a value that lie in Arm's argument registers, each with its register."""
    offset = 0
    for operation in operations:
        if operation.op_name == "DW_OP_piece":
            offset += operation.args[0]
        elif re.fullmatch("DW_OP_reg[0-3]", operation.op_name):
            yield offset, f"r{operation.op_name[-1]}"
        elif operation.op_name == "DW_OP_regx" and operation.args[0] in (64, 256):  # DWARF's numbers of s0 and d0
            yield offset, "s0"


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
        reads, writes = ({instruction.reg_name(number) for number in numbers} for numbers in instruction.regs_access())
        mnemonic = instruction.mnemonic.partition(".")[0]
        is_return = (mnemonic, instruction.op_str) == ("bx", "lr") or (mnemonic == "pop" and "pc" in writes)
        is_jump = is_return or "pc" in writes or instruction.group(capstone.CS_GRP_JUMP)
        yield _Step(mnemonic, reads, writes, is_jump, is_return)


def _read_on_entry(function: Callee) -> set[str]:
    """The registers whose incoming values are used before the first jump. A push may be mere padding."""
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
    """For the straight code before each return: what it writes, and which of those values can only be the result."""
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
        if len(step.writes - {"cpsr"}) == 1 and not step.mnemonic.startswith(("str", "vst", "vld", "pop")):
            unused |= step.writes  # any other may be a by-product, such as an address that was advanced
        elif step.mnemonic in ("vmov", "vldr", "ldrd"):
            unused |= step.writes
