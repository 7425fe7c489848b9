"""Notice a function that does not take its arguments in the way that its C types and the image's ABI imply.

DWARF rarely states a calling convention. Mostly it has to be told from where the debug information finds a parameter
as the function starts, or from the registers that the function's own instructions use. `float_convention` does that for
Arm's floats, and `rust_convention` for Rust's structs.
"""

from typing import Any

from harness.firmware.callee import Callee, Obstacle
from harness.firmware.float_convention import uses_other_registers
from harness.firmware.rust_convention import unclear_value
from harness.firmware.symbols import Symbol
from harness.firmware.types import TypeKind
from harness.firmware.units import Language, holder, inherited, is_gcc_or_clang, language_of, parameters_of, producer_of
from harness.isa import thumb

# Values of DW_AT_calling_convention.
_NORMAL = 1
_NOCALL = 3
_LLVM_AAPCS = 0xC3
_LLVM_AAPCS_VFP = 0xC4

_WRAP = "call it from an ordinary function"

VARIADIC = Obstacle("takes a variable number of arguments", "wrap it in a function with fixed ones")


def changed_arguments(symbol: Symbol) -> Obstacle:
    export = "export it with #[unsafe(no_mangle)]" if symbol.is_rust else "make it non-static"
    return Obstacle("had its arguments changed by the compiler", f"{export}, or call its caller")


def is_marked_as_changed(function: Any) -> bool:
    """Whether a function's entry shows that the compiler, knowing every caller, has dropped or replaced an argument."""
    if inherited(function, "DW_AT_calling_convention") == _NOCALL:
        return True
    return any("DW_AT_const_value" in parameter.attributes for parameter in parameters_of(function))


def has_lost_a_pointer(function: Callee) -> bool:
    """Whether a pointer parameter has no location, in code from Clang or rustc.

    They may pass the fields that a function reads in place of the pointer, and leave no other mark.
    """
    pointers = [parameter.entry for parameter in function.parameters if parameter.type.kind is TypeKind.POINTER]
    is_lost = any(entry is None or "DW_AT_location" not in entry.attributes for entry in pointers)
    return is_lost and "clang" in producer_of(function.entry.cu)


def obstacle(function: Callee) -> Obstacle | None:
    """Return how the function's calling convention differs from the image's, or None if nothing shows that it does."""
    # After link-time optimisation, only the unit of its declaration has the language.
    unit = (holder(function.entry, "DW_AT_name") or function.entry).cu
    if _takes_float_without_prototype(function, unit):
        reason = "has no prototype, so it may take its float as a double"
        return Obstacle(reason, "define it with the types in the parentheses")
    if language_of(unit) is Language.RUST and (unclear := unclear_value(function)):
        reason = f"{unclear} by value, and does not show that it does so as C would"
        return Obstacle(reason, 'declare it extern "C", and pass that by reference')
    convention = inherited(function.entry, "DW_AT_calling_convention")
    if convention not in (None, _NORMAL, _LLVM_AAPCS, _LLVM_AAPCS_VFP):
        return Obstacle(f"has a calling convention of its own (DWARF's {convention:#x})", _WRAP)
    # Clang states a pcs attribute, and GCC does not.
    stated_hard_float = {_LLVM_AAPCS: False, _LLVM_AAPCS_VFP: True}.get(convention)
    if function.architecture.traits is thumb.TRAITS and uses_other_registers(function, stated_hard_float):
        here, elsewhere = ("core", "FPU") if function.architecture.is_hard_float else ("FPU", "core")
        reason = f"passes floats in {here} registers (the pcs attribute), where the image uses {elsewhere} ones"
        return Obstacle(reason, _WRAP)
    return None


def _takes_float_without_prototype(function: Callee, unit: Any) -> bool:
    """Keil and IAR mark no function as prototyped, so theirs are trusted."""
    if language_of(unit) is not Language.C or not is_gcc_or_clang(unit) or holder(function.entry, "DW_AT_prototyped"):
        return False
    types = [parameter.type for parameter in function.parameters]
    return any(ctype.kind is TypeKind.NUMBER and ctype.float_bytes == 4 for ctype in types)
