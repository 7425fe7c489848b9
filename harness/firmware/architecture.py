"""The questions about an image whose answers depend on its instruction set. `arm`, `riscv` and `avr` answer them."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import HarnessError
from harness.firmware.contents import Contents
from harness.firmware.units import reading
from harness.isa.cores import Core
from harness.isa.instruction_set import InstructionSet
from harness.isa.sets import instruction_set_of
from harness.isa.traits import Traits


class Vectors(NamedTuple):
    """How an image with start-up code starts."""

    stack_top: int  # the first stack pointer, or 0 if that is unknown
    reset_handler: int  # its address


class Architecture(ABC):
    """What an ELF file's header and build attributes say about the machine that it is for."""

    traits: Traits
    instruction_set: InstructionSet | None = None  # None if the package has no decoder for it
    abi: str  # a key of `harness.firmware.abi.ABIS`
    is_hard_float = False  # floats are passed in FPU registers
    is_riscv = False
    memory_end = 1 << 32  # sections from this address on are neither flash nor RAM

    def __init__(self, elf: Any, path: Path) -> None:
        self._elf = elf
        self._path = path

    @abstractmethod
    def core(self) -> Core:
        """Return the core that the image was built for. If it names only an architecture, that is its slowest core."""

    def check_emulable(self) -> None:
        """Raise if no core of the emulator can run the image."""
        self.core()

    def cpu(self) -> str | None:
        """Return the name of `core()` without its options, or None if the emulator cannot run it. A board may."""
        try:
            return self.core().cpu
        except HarnessError:
            return None

    def runs_on(self, core: Core) -> bool:
        """Whether a core has the image's instruction set. It may still lack some of its instructions."""
        return instruction_set_of(core).traits is self.traits

    def suits(self, core: Core) -> bool:
        """Whether the image may have been built for this very core."""
        return self.runs_on(core)

    def check_core(self, core: Core) -> None:
        """Raise if a core has another instruction set."""
        if not self.runs_on(core):
            raise HarnessError(
                f"{self._path} is built for {self.traits.name}, which {core.name} cannot run; name another core"
            )

    def vector_table(self, contents: Contents) -> int | None:
        """Return the address of the image's Cortex-M vector table, if it has one."""
        return None

    def vectors(self, contents: Contents) -> Vectors | None:
        """Return how the image starts, or None if it has no start-up code that the emulator could run."""
        return None

    def _build_attributes(self, section_type: str, vendor_name: str) -> dict[str, Any]:
        with reading(self._path):
            return {
                attribute.tag: attribute.value
                for section in self._elf.iter_sections(section_type)
                for vendor in section.iter_subsections(vendor_name)
                for scope in vendor.iter_subsubsections()
                for attribute in scope.iter_attributes()
            }
