"""What a core refuses to run although Unicorn's model of it would."""

import re

from harness.firmware.cores import Core
from harness.timing.instruction import Instruction
from harness.timing.riscv import ATOMIC, MULTIPLY

SYSTEM = {"mrs", "msr", "dmb", "dsb", "isb"}

# The DSP extension (Armv7-M Architecture Reference Manual, DDI 0403E, A1.3).
DSP = re.compile(
    r"(s|q|sh|u|uq|uh)(add|sub)(8|16)|(s|q|sh|u|uq|uh)(asx|sax)|qd?(add|sub)|[su]sat16|sel|pkh..|usada?8|umaal"
    r"|[su]xta[bh]|[su]xta?b16|sm(ul|la|lal)[bt][bt]|sm(ul|la)w[bt]|sm(ua|us|la|ls|lal|lsl)dx?|smm(ul|la|ls)r?"
)

# The 32-bit instructions that Armv8-M Baseline adds to Armv6-M.
_BASELINE = re.compile(r"(b|movw|movt|[su]div|clrex|(ldrex|strex|lda|stl|ldaex|stlex)[bh]?|tta?t?|sg)(\.w)?( .*)?")


def refusal(core: Core, instruction: Instruction) -> str | None:
    """Why the core would fault on the instruction, if it would."""
    name, text = instruction.name, instruction.text
    if core.is_riscv:
        needed = "c" * (instruction.size == 2) + "m" * (name in MULTIPLY) + "a" * (name in ATOMIC)
        return next(
            (f"it needs the {letter.upper()} extension" for letter in needed if letter not in core.extensions), None
        )
    if core.is_baseline:
        armv6m = core.cpu != "cortex-m23"
        wide = instruction.size == 4 and name not in {*SYSTEM, "bl", "udf"}
        thumb2 = wide or name in ("cbz", "cbnz") if armv6m else wide and not _BASELINE.fullmatch(text)
        masks = "basepri" in text or "faultmask" in text or (name == "cps" and "f" in text)
        if thumb2 or masks or name == "it":
            return f"it is not in {'Armv6-M' if armv6m else 'Armv8-M Baseline'}"
    if instruction.is_float and not core.fpu:
        return "it needs an FPU"
    if ".f64" in text and core.fpu != "fpv5-d16":
        return "it needs a double-precision FPU"
    if core.cpu == "cortex-m3" and DSP.fullmatch(name):
        return "it needs the DSP extension"
    return None
