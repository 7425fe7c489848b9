"""Find the instruction set of a core or of an ELF file."""

from harness.isa import avr, riscv, thumb
from harness.isa.cores import Core, core_named
from harness.isa.instruction_set import InstructionSet
from harness.isa.traits import Traits

TRAITS_BY_ELF_MACHINE = {"EM_ARM": thumb.TRAITS, "EM_RISCV": riscv.TRAITS, "EM_AVR": avr.TRAITS}


def instruction_set_of(core: Core) -> InstructionSet:
    return riscv.RV32 if core.is_riscv else thumb.THUMB


def traits_of(core: str) -> Traits:
    """The traits of a core's name. AVR's cores are named as avr-gcc's `-mmcu` names them, and are not in `CORES`."""
    return avr.TRAITS if core.startswith("atmega") else instruction_set_of(core_named(core)).traits
