"""Find the instruction set of a core."""

from harness.isa import avr, riscv, thumb
from harness.isa.cores import Core, core_named
from harness.isa.instruction_set import InstructionSet
from harness.isa.traits import Traits


def instruction_set_of(core: Core) -> InstructionSet:
    return riscv.RV32 if core.is_riscv else thumb.THUMB


def traits_of(core: str) -> Traits:
    """Return the traits of the core with this name. An AVR is named as by avr-gcc's `-mmcu`, and is not in `CORES`."""
    if core.startswith("atmega"):
        return avr.TRAITS
    return instruction_set_of(core_named(core)).traits
