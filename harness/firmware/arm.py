"""What an Arm image says of itself: its core, its float ABI and its vector table."""

import re
import struct
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware import vendors
from harness.firmware.architecture import Architecture, Vectors
from harness.firmware.arm_attributes import FP_ARCHS_V5, SINGLE_PRECISION_ONLY, CpuArch
from harness.firmware.contents import Contents
from harness.firmware.units import reading
from harness.isa import thumb
from harness.isa.cores import CORES, BaseArchitecture, Core

_BASES = {
    CpuArch.V7: BaseArchitecture.ARMV7M,
    CpuArch.V6M: BaseArchitecture.ARMV6M,
    CpuArch.V6SM: BaseArchitecture.ARMV6M,
    CpuArch.V7EM: BaseArchitecture.ARMV7M,
    CpuArch.V8M_BASELINE: BaseArchitecture.ARMV8M_BASELINE,
    CpuArch.V8M_MAINLINE: BaseArchitecture.ARMV8M_MAINLINE,
}
_HELIUM_CPUS = ("cortex-m52", "cortex-m55", "cortex-m85")  # an older GCC marks their code as Armv8-M
_EF_ARM_ABI_FLOAT_HARD = 0x400

_VECTOR_TABLES = ("_vector_table", "__vector_table", "__Vectors", "__vectors", "__isr_vector", "g_pfnVectors")
_FIRST_VECTORS = struct.Struct("<II")  # the stack pointer, and a pointer to the reset handler
_BOOT2_BYTES = 256  # of the boot stage that comes before an RP2040's vector table


class ArmArchitecture(Architecture):
    """An image for 32-bit Arm, which need not be for a core that the emulator has."""

    traits = thumb.TRAITS
    instruction_set = thumb.THUMB

    def __init__(self, elf: Any, path: Path) -> None:
        super().__init__(elf, path)
        self._attributes = self._read_attributes()
        is_flagged = bool(elf["e_flags"] & _EF_ARM_ABI_FLOAT_HARD)  # IAR and Keil do not set the flag
        self.is_hard_float = is_flagged or self._attributes.get("TAG_ABI_VFP_ARGS") == 1
        self.abi = "aapcs-vfp" if self.is_hard_float else "aapcs"

    def core(self) -> Core:
        self.check_emulable()
        tag = self._attributes.get("TAG_CPU_ARCH")
        if tag is None:
            raise HarnessError(f"{self._path} does not say which core it is for; pass core=, one of {', '.join(CORES)}")
        if tag == CpuArch.V7EM and self._is_cortex_m7():
            if self._attributes.get("TAG_ABI_HARDFP_USE") == SINGLE_PRECISION_ONLY:
                return CORES["cortex-m7+nofp.dp"]
            return CORES["cortex-m7" if "TAG_FP_ARCH" in self._attributes else "cortex-m7+nofp"]
        able = _cores_with(tag)
        named = [core for core in able if core.name in self._cpu_names]
        # Libraries may name another core than the user's code does. Then the slowest counts, with its FPU.
        cpus = [core.cpu for core in able]
        return min(named, key=lambda core: (-core.multiply_cycles, cpus.index(core.cpu), not core.fpu), default=able[0])

    def check_emulable(self) -> None:
        """An image that names no architecture passes, as the user may name its core."""
        tag = self._attributes.get("TAG_CPU_ARCH")
        if tag == CpuArch.V81M_MAINLINE or any(name.startswith(_HELIUM_CPUS) for name in self._cpu_names):
            reason = "Armv8.1-M, whose Helium and loop instructions the emulator cannot run"
            raise HarnessError(f"{self._path} is built for {reason}; build it for cortex-m33, or use a board")
        is_other_profile = tag == CpuArch.V7 and self._attributes.get("TAG_CPU_ARCH_PROFILE") != ord("M")
        if tag is not None and (tag not in _BASES or is_other_profile):
            name = self._attributes.get("TAG_CPU_NAME", tag)
            raise HarnessError(
                f"{self._path} is built for Arm {name}, and the emulator runs only the M profile; build it for Cortex-M"
            )

    def suits(self, core: Core) -> bool:
        """Images for Cortex-M0 and M0+ can often not be told apart."""
        return core.cpu.removesuffix("plus") == str(self.cpu()).removesuffix("plus")

    def vector_table(self, contents: Contents) -> int | None:
        code_pointers = {self.traits.pointer_to(symbol.address) for symbol in contents.symbols if symbol.is_code}
        loaded = [section for section in contents.sections if len(section.data) >= _FIRST_VECTORS.size]
        for section in loaded:
            stack_top, reset = _FIRST_VECTORS.unpack_from(section.data)
            follows_boot2 = loaded[0].size == _BOOT2_BYTES and section.address == loaded[0].end
            is_first = section is loaded[0] or follows_boot2
            is_likely = is_first or re.search("vec|isr", section.name) or reset == contents.entry_point
            if is_likely and reset in code_pointers and stack_top and stack_top % 4 == 0:
                return section.address
        # After a header for a boot loader, the table does not start its section.
        for address in filter(None, map(contents.address_of, _VECTOR_TABLES)):
            words = contents.read(address, _FIRST_VECTORS.size)
            if len(words) == _FIRST_VECTORS.size and _FIRST_VECTORS.unpack(words)[1] in code_pointers:
                return address
        return None

    def vectors(self, contents: Contents) -> Vectors | None:
        table = self.vector_table(contents)
        if table is None:
            return None
        stack_top, reset = _FIRST_VECTORS.unpack_from(contents.read(table, _FIRST_VECTORS.size))
        return Vectors(stack_top, self.traits.code_address(reset))

    def _is_cortex_m7(self) -> bool:
        """Of the Armv7E-M cores, only that one has FPv5."""
        has_fpv5 = self._attributes.get("TAG_FP_ARCH") in FP_ARCHS_V5
        return has_fpv5 or any(name.startswith("cortex-m7") for name in self._cpu_names)

    def _read_attributes(self) -> dict[str, Any]:
        """The command lines that IAR and Keil record stand in for missing attributes, and for a missing core's name."""
        stated = self._build_attributes("SHT_ARM_ATTRIBUTES", "aeabi")
        with reading(self._path):
            implied = vendors.implied_attributes(vendors.comments(self._elf))
        if stated and "TAG_CPU_NAME" in implied:
            return {"TAG_CPU_NAME": implied["TAG_CPU_NAME"]} | stated
        return stated or implied

    @cached_property
    def _cpu_names(self) -> set[str]:
        """The cores that the image names. Clang's is among the attributes, and GCC's -mcpu is in the DWARF."""
        with reading(self._path):
            strings = self._elf.get_section_by_name(".debug_str")
            flags = re.findall(rb"-mcpu=([\w.+-]+)", strings.data() if strings else b"")
        return {str(self._attributes.get("TAG_CPU_NAME")).lower(), *(flag.decode() for flag in flags)}


def _cores_with(tag: CpuArch) -> list[Core]:
    """Return the cores of an architecture, slowest first. Armv7E-M is Armv7-M with the DSP extension."""
    cores = [core for core in CORES.values() if core.architecture is _BASES[tag]]
    if _BASES[tag] is BaseArchitecture.ARMV7M:
        return [core for core in cores if core.has_dsp == (tag == CpuArch.V7EM)]
    return cores
