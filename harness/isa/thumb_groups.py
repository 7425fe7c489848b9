"""Groups of Thumb instructions that cores treat alike, for the cycle models and for telling what a core lacks."""

import re

from harness.isa.instruction import Instruction

FLOAT_ACCUMULATE = {"vmla", "vmls", "vnmla", "vnmls", "vfma", "vfms", "vfnma", "vfnms"}
FLOAT_SLOW = {"vdiv", "vsqrt"}
SYSTEM = {"mrs", "msr", "dmb", "dsb", "isb"}
# The instructions whose second operand may be shifted.
OPERAND2 = {"add", "adc", "sub", "sbc", "rsb", "and", "orr", "orn", "eor", "bic", "cmp", "cmn", "tst", "teq"}

# The DSP extension (Armv7-M Architecture Reference Manual, DDI 0403E, A1.3).
DSP = re.compile(
    r"(s|q|sh|u|uq|uh)(add|sub)(8|16)|(s|q|sh|u|uq|uh)(asx|sax)|qd?(add|sub)|[su]sat16|sel|pkh..|usada?8|umaal"
    r"|[su]xta[bh]|[su]xta?b16|sm(ul|la|lal)[bt][bt]|sm(ul|la)w[bt]|sm(ua|us|la|ls|lal|lsl)dx?|smm(ul|la|ls)r?"
)

_ADDS_LAST_SOURCE = re.compile(r"ml[as]|smla([btw][bt]|dx?)|smlsdx?|smml[as]r?|usada8")
_ADDS_RESULTS = re.compile(r"[su]mlal.*|smlsldx?|umaal")
_KEEPS_PART_OF_RESULT = ("movt", "bfi", "bfc")


def split_addends(instruction: Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the registers that an instruction needs at once, and those that it only adds at the end."""
    name = instruction.name
    sources = instruction.sources
    if _ADDS_LAST_SOURCE.fullmatch(name):
        return sources[:-1], sources[-1:]
    if name.startswith(("sxta", "uxta")):
        return sources[1:], sources[:1]
    if _ADDS_RESULTS.fullmatch(name) or name in FLOAT_ACCUMULATE:
        return sources, instruction.results
    if name in _KEEPS_PART_OF_RESULT:
        return instruction.results + sources, ()
    return sources, ()


def has_shifted_constant(instruction: Instruction) -> bool:
    """Return whether its constant is encoded as a rotated byte, unlike a plain byte, a repeated one or that of ADDW."""
    if instruction.name not in OPERAND2 or instruction.immediate is None or instruction.size == 2:
        return False
    value = instruction.immediate & 0xFFFF_FFFF
    is_repeated = value > 0xFFFF and value >> 16 == value & 0xFFFF
    return value > 0xFF and not is_repeated and not instruction.text.startswith(("addw", "subw"))
