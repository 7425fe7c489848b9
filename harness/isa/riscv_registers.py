"""The numbers and ABI names of RISC-V's registers, which both of its decoders use."""

from harness.isa.instruction import X0
from harness.isa.traits import numbered

RA = X0 + 1
SP = X0 + 2
A0 = X0 + 10
A1 = X0 + 11

# From x0 to x31.
NAMES = (
    *("zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1"),
    *numbered("a", *range(8)),
    *numbered("s", *range(2, 12)),
    *numbered("t", *range(3, 7)),
)
