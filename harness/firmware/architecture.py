"""Which core an ELF file was built for, and whether the emulator can run it."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware import riscv, vendors
from harness.firmware.units import reading
from harness.isa.cores import CORES, Core
from harness.isa.sets import TRAITS_BY_ELF_MACHINE, instruction_set_of

# Tag_CPU_arch in Arm's "Addenda to the ABI" (ABI-addenda32), and the cores of each. The first is the slowest.
_CPUS = {
    10: ["cortex-m3"],
    11: ["cortex-m0", "cortex-m0plus"],
    12: ["cortex-m0", "cortex-m0plus"],
    13: ["cortex-m4", "cortex-m7"],
    16: ["cortex-m23"],
    17: ["cortex-m33"],
}
_ARMV7, _ARMV7EM, _ARMV81M = 10, 13, 21
_FPV5, _SINGLE_ONLY = (7, 8), 1  # Tag_FP_arch, and Tag_ABI_HardFP_use
_HELIUM_CPUS = ("cortex-m52", "cortex-m55", "cortex-m85")  # an older GCC marks their code as Armv8-M
_EF_ARM_ABI_FLOAT_HARD = 0x400


class Architecture:
    """The instruction set and the core that an ELF file's header and attributes name."""

    def __init__(self, elf: Any, path: Path) -> None:
        self.is_riscv = bool(elf["e_machine"] == "EM_RISCV")
        if self.is_riscv:
            riscv.check_abi(elf, path)
        if elf["e_machine"] not in TRAITS_BY_ELF_MACHINE or elf.elfclass != 32 or not elf.little_endian:
            order = "" if elf.little_endian else "big-endian "
            raise HarnessError(
                f"{path} is built for {order}{elf.get_machine_arch()}; "
                "expected little-endian Arm Cortex-M, RISC-V or AVR, so pass the cross-compiled firmware"
            )
        self._elf = elf
        self._path = path
        self.traits = TRAITS_BY_ELF_MACHINE[elf["e_machine"]]
        hard_float = elf["e_flags"] & _EF_ARM_ABI_FLOAT_HARD or self._attributes.get("TAG_ABI_VFP_ARGS") == 1
        arm = "aapcs-vfp" if hard_float else "aapcs"  # IAR and Keil do not set the flag
        self.abi = {"EM_AVR": "avr", "EM_RISCV": "ilp32"}.get(elf["e_machine"], arm)

    def core(self) -> Core:
        """The core that the image was built for; where it names only an architecture, that one's slowest core."""
        if self.is_riscv:
            return riscv.core_for(self._attributes.get("TAG_ARCH"), self._path)
        self.check_emulable()
        architecture = self._attributes.get("TAG_CPU_ARCH")
        if architecture is None:
            raise HarnessError(f"{self._path} does not say which core it is for; pass core=, one of {', '.join(CORES)}")
        cpus = _CPUS[architecture]
        fpv5 = self._attributes.get("TAG_FP_ARCH") in _FPV5
        if architecture == _ARMV7EM and (fpv5 or any(name.startswith("cortex-m7") for name in self._names)):
            single = self._attributes.get("TAG_ABI_HARDFP_USE") == _SINGLE_ONLY
            if single or "TAG_FP_ARCH" not in self._attributes:
                return CORES["cortex-m7+nofp.dp" if single else "cortex-m7+nofp"]
            return CORES["cortex-m7"]
        cores = [core for core in CORES.values() if core.name in self._names and core.cpu in cpus]
        return min(cores, key=lambda c: (-c.multiply_cycles, cpus.index(c.cpu), not c.fpu), default=CORES[cpus[0]])

    def family(self) -> str | None:
        """The name of `core()` without its options, or None if the emulator cannot run it. A board may."""
        try:
            return self.core().cpu
        except HarnessError:
            return None

    def runs_on(self, core: Core) -> bool:
        """Whether a core has the image's instruction set. It may still lack some of its instructions."""
        return instruction_set_of(core).traits is self.traits

    def suits(self, core: Core) -> bool:
        """Whether the image may have been built for this core."""
        same_cpu = core.cpu.removesuffix("plus") == str(self.family()).removesuffix("plus")
        return self.runs_on(core) and (self.is_riscv or same_cpu)

    def check_core(self, core: Core) -> None:
        if not self.runs_on(core):
            own = self.traits.name
            raise HarnessError(f"{self._path} is built for {own}, which {core.name} cannot run; name another core")

    def check_emulable(self) -> None:
        if self.is_riscv:
            self.core()
            return
        if not self.traits.is_emulated:
            raise HarnessError(
                f"{self._path} is built for AVR, which the emulator cannot run; use BOARD@simavr or a board"
            )
        architecture = self._attributes.get("TAG_CPU_ARCH")
        if architecture == _ARMV81M or any(name.startswith(_HELIUM_CPUS) for name in self._names):
            reason = "Armv8.1-M, whose Helium and loop instructions the emulator cannot run"
            raise HarnessError(f"{self._path} is built for {reason}; build it for cortex-m33, or use a board")
        microcontroller = architecture != _ARMV7 or self._attributes.get("TAG_CPU_ARCH_PROFILE") == ord("M")
        if architecture is not None and not (architecture in _CPUS and microcontroller):
            name = self._attributes.get("TAG_CPU_NAME", architecture)
            raise HarnessError(
                f"{self._path} is built for Arm {name}, and the emulator runs only the M profile; build it for Cortex-M"
            )

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        kind, name = ("SHT_RISCV_ATTRIBUTES", "riscv") if self.is_riscv else ("SHT_ARM_ATTRIBUTES", "aeabi")
        with reading(self._path):
            stated = {
                attribute.tag: attribute.value
                for section in self._elf.iter_sections(kind)
                for vendor in section.iter_subsections(name)
                for scope in vendor.iter_subsubsections()
                for attribute in scope.iter_attributes()
            }
            implied = vendors.implied_attributes(vendors.comments(self._elf))
        if stated and "TAG_CPU_NAME" in implied:
            return {"TAG_CPU_NAME": implied["TAG_CPU_NAME"]} | stated
        return stated or implied

    @cached_property
    def _names(self) -> set[str]:
        """The cores that the image names. Clang's is among the attributes, and GCC's -mcpu in the DWARF."""
        with reading(self._path):
            strings = self._elf.get_section_by_name(".debug_str")
            flags = re.findall(rb"-mcpu=([\w.+-]+)", strings.data() if strings else b"")
        return {str(self._attributes.get("TAG_CPU_NAME")).lower(), *(flag.decode() for flag in flags)}
