"""The register file: one array of 32-bit words that holds the whole state of the core but for its PC.

The core registers come first, at their own numbers, then the FPU's from `S0`, then the words named here. Saving a
core is copying the array. RISC-V uses its 32 core registers, and keeps mstatus.MIE in PRIMASK.
"""

from harness.isa.instruction import S0
from harness.native import compiled

APSR = S0 + 32
FPSCR = APSR + 1  # while CONTROL.FPCA is clear, this holds what the first float instruction would load from FPDSCR
PRIMASK = APSR + 2
BASEPRI = APSR + 3
FAULTMASK = APSR + 4
CONTROL = APSR + 5
OTHER_SP = APSR + 6  # the process stack pointer while the main one is in use, and the other way round
SP_LIMIT = APSR + 7  # MSPLIM or PSPLIM, whichever belongs to the stack in use
OTHER_SP_LIMIT = APSR + 8
IPSR = APSR + 9
# These registers of the system control block decide how instructions run, so the engines need them at hand.
CCR = APSR + 10
CPACR = APSR + 11
FPDSCR = APSR + 12
# An exception leaves room for s0 to s15 and FPSCR in its frame, and the next float instruction saves them there.
LAZY_FRAME = APSR + 13  # the address of that room, or 0 if nothing waits to be saved
LAZY_FPSCR = APSR + 14
DIVIDER = APSR + 16  # the five words of the RP2040's divider: see unicorn/divider.py
COUNT = APSR + 24

MASKS = {"PRIMASK": PRIMASK, "BASEPRI": BASEPRI, "FAULTMASK": FAULTMASK}

# Armv7-M Architecture Reference Manual (DDI 0403E), B1.4, B3.2.2 and A2.5.3.
MEMORY_MAPPED = {0xE000_ED14: CCR, 0xE000_ED88: CPACR, 0xE000_EF3C: FPDSCR}

# In xPSR.
NZCV = 0xF << 28
Q = 1 << 27
GE = 0xF << 16
APSR_BITS = NZCV | Q | GE
THUMB = 1 << 24
# In CONTROL.
NPRIV = 1
SPSEL = 2
FPCA = 4
# In CCR.
UNALIGN_TRP = 1 << 3
DIV_0_TRP = 1 << 4
# In CPACR.
FPU_ACCESS = 0xF << 20
# In FPSCR and FPDSCR.
ROUNDING = 3 << 22
FLUSH_TO_ZERO = 1 << 24
DEFAULT_NAN = 1 << 25
OTHER_HALF = 1 << 26  # the alternative format of half precision
FLOAT_MODES = ROUNDING | FLUSH_TO_ZERO | DEFAULT_NAN | OTHER_HALF


@compiled
def holds(condition: int, apsr: int) -> bool:
    """Whether a condition, in the form of `Instruction.runs_on`, holds for the flags in APSR."""
    return condition >> (apsr >> 28) & 1 != 0
