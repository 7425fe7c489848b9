"""What IAR's and Keil's tools say about an image.

They often leave out the build attributes and the float flag that GCC and Clang write, and copy their command lines
into `.comment` instead.
"""

import re
from typing import Any

from harness.firmware.arm_attributes import FP_ARCH_V4_D16, FP_ARCH_V5_D16, CpuArch

_TOOL = re.compile(r"^(?:Component: (.+?) Tool: armlink|(IAR ELF Linker V[\d.]+))", re.MULTILINE | re.IGNORECASE)
_CPU = re.compile(r"--cpu[= ]Cortex-M(?P<number>\d+)(?P<plus>\+|plus)?(?P<options>\S*)", re.IGNORECASE)
_ARCHITECTURES = {  # by the core's number; any other is a later core
    "0": CpuArch.V6SM,
    "1": CpuArch.V6SM,
    "3": CpuArch.V7,
    "4": CpuArch.V7EM,
    "7": CpuArch.V7EM,
    "23": CpuArch.V8M_BASELINE,
    "33": CpuArch.V8M_MAINLINE,
}


def comments(elf: Any) -> str:
    """Return the `.comment` section, with one entry on each line."""
    section = elf.get_section_by_name(".comment")
    return str(section.data().decode(errors="replace")).replace("\0", "\n") if section else ""


def vendor_tool(text: str) -> str | None:
    """Return the name and version of IAR's or Keil's tools, if the comments `text` are theirs."""
    found = _TOOL.search(text)
    return found[1] or found[2] if found else None


def implied_attributes(text: str) -> dict[str, Any]:
    """Return the build attributes that the comments `text` imply, or none if they are not IAR's or Keil's.

    The first command line that names a core counts. It is the linker's, or that of the user's own code.
    """
    cpu = _CPU.search(text) if vendor_tool(text) else None
    if cpu is None:
        return {}
    command = text[text.rfind("\n", 0, cpu.start()) + 1 :].partition("\n")[0].lower()
    number = cpu["number"]
    attributes: dict[str, Any] = {
        "TAG_CPU_ARCH": _ARCHITECTURES.get(number, CpuArch.V81M_MAINLINE),
        "TAG_CPU_ARCH_PROFILE": ord("M"),
        "TAG_CPU_NAME": f"cortex-m{number}{'plus' if cpu['plus'] else ''}",
    }
    fpu = _fpu(command, cpu["options"].lower())
    if fpu not in ("none", "softvfp"):
        attributes["TAG_FP_ARCH"] = FP_ARCH_V4_D16 if number == "4" else FP_ARCH_V5_D16
        attributes["TAG_ABI_HARDFP_USE"] = int(number == "4" or "sp" in fpu)
        attributes["TAG_ABI_VFP_ARGS"] = int(not re.search("softvfp|/softfp|--aapcs[= ]std", command))
    return attributes


def _fpu(command: str, cpu_options: str) -> str:
    """The FPU is named by --fpu, or else in the core's name, as in Cortex-M4F and Cortex-M4.fp.sp."""
    if stated := re.search(r"--fpu[= ](\S+)", command):
        return stated[1]
    return cpu_options if cpu_options.startswith(("f", ".fp")) else "none"
