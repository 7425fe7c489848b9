"""Values of Arm's build attributes. Source: "Addenda to, and Errata in, the ABI for the Arm Architecture"."""

import enum


class CpuArch(enum.IntEnum):
    """The values of Tag_CPU_arch that an image for Cortex-M may have."""

    V7 = 10  # of any profile
    V6M = 11
    V6SM = 12
    V7EM = 13
    V8M_BASELINE = 16
    V8M_MAINLINE = 17
    V81M_MAINLINE = 21


# Tag_FP_arch
FP_ARCH_V4_D16 = 6
FP_ARCH_V5_D16 = 8
FP_ARCHS_V5 = (7, FP_ARCH_V5_D16)

SINGLE_PRECISION_ONLY = 1  # Tag_ABI_HardFP_use
