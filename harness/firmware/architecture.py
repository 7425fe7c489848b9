"""Which core an ELF file was built for, and whether the emulator can run it."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware.cores import CORES, Core
from harness.firmware.dwarf import reading

# Tag_CPU_arch in Arm's "Addenda to the ABI" (ABI-addenda32), and the cores of each. The first is the slowest.
_FAMILIES = {
    10: ["cortex-m3"],
    11: ["cortex-m0", "cortex-m0plus"],
    12: ["cortex-m0", "cortex-m0plus"],
    13: ["cortex-m4"],
}
_ARMV7, _ARMV7EM, _FPV5 = 10, 13, (7, 8)
_EF_ARM_ABI_FLOAT_HARD = 0x400


class Architecture:
    def __init__(self, elf: Any, path: Path) -> None:
        if elf["e_machine"] not in ("EM_ARM", "EM_AVR") or elf.elfclass != 32 or not elf.little_endian:
            order = "" if elf.little_endian else "big-endian "
            raise HarnessError(
                f"{path} is built for {order}{elf.get_machine_arch()}; "
                "expected little-endian Arm Cortex-M or AVR, so pass the cross-compiled firmware"
            )
        self._elf = elf
        self._path = path
        self.is_avr = bool(elf["e_machine"] == "EM_AVR")
        self.abi = "avr" if self.is_avr else "aapcs-vfp" if elf["e_flags"] & _EF_ARM_ABI_FLOAT_HARD else "aapcs"

    def core(self) -> Core:
        """The core that the image was built for; where it names only an architecture, that one's slowest core."""
        self.check_emulable()
        architecture = self._attributes.get("TAG_CPU_ARCH")
        named = {str(self._attributes.get("TAG_CPU_NAME")).lower(), *self._mcpu_flags()}
        fpv5 = self._attributes.get("TAG_FP_ARCH") in _FPV5
        if architecture == _ARMV7EM and (fpv5 or any(name.startswith("cortex-m7") for name in named)):
            raise HarnessError(f"{self._path} is built for Cortex-M7, which has no cycle model; build it for cortex-m4")
        if architecture is None:
            raise HarnessError(f"{self._path} does not say which core it is for; pass core=, one of {', '.join(CORES)}")
        families = _FAMILIES[architecture]
        cores = [core for core in CORES.values() if core.name in named and core.family in families]
        return min(cores, key=lambda c: (-c.multiply_cycles, families.index(c.family)), default=CORES[families[0]])

    def family(self) -> str | None:
        """The family of `core()`, or None for one that has no cycle model. A board needs none."""
        try:
            return self.core().family
        except HarnessError:
            return None

    def check_emulable(self) -> None:
        if self.is_avr:
            raise HarnessError(
                f"{self._path} is built for AVR, which the emulator cannot run; use BOARD@simavr or a board"
            )
        architecture = self._attributes.get("TAG_CPU_ARCH")
        microcontroller = architecture != _ARMV7 or self._attributes.get("TAG_CPU_ARCH_PROFILE") == ord("M")
        if architecture is not None and not (architecture in _FAMILIES and microcontroller):
            name = self._attributes.get("TAG_CPU_NAME", architecture)
            raise HarnessError(
                f"{self._path} is built for Arm {name}, which has no cycle model; build it for Cortex-M0, M0+, M3 or M4"
            )

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        with reading(self._path):
            return {
                attribute.tag: attribute.value
                for section in self._elf.iter_sections("SHT_ARM_ATTRIBUTES")
                for vendor in section.iter_subsections("aeabi")
                for scope in vendor.iter_subsubsections()
                for attribute in scope.iter_attributes()
            }

    def _mcpu_flags(self) -> set[str]:
        """GCC records its -mcpu here; the ELF's attributes name only the architecture."""
        with reading(self._path):
            strings = self._elf.get_section_by_name(".debug_str")
            return {name.decode() for name in re.findall(rb"-mcpu=([\w.+-]+)", strings.data() if strings else b"")}
