"""The RP2350's coprocessor instructions, as far as the Pico SDK's start-up code and its GPIO functions use them."""

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.memory_map import Pico
from harness.isa.instruction import PC, Instruction

# The coprocessors' numbers.
_GPIO = 0
_DOUBLES = (4, 5)
_REDUNDANCY = 7

_CLEAR_ENGAGED = 0xEE10_0430  # RCMP, with which start-up code resets the double-precision coprocessor
_NEGATIVE = 1 << 31  # in APSR


def run(instruction: Instruction, cpu: Cpu) -> None:
    """Run a coprocessor instruction, or raise Stopped if it is not one of the few that are modelled."""
    word = instruction.word
    number = word >> 8 & 15
    register = word >> 12 & 15
    writes = instruction.name.startswith("mc")
    advice = "which it lacks or the emulator does not model"
    if cpu.memory.layout.pico is Pico.RP2350:
        if number in (_GPIO, _REDUNDANCY) and writes:  # the pins lead nowhere, and no glitch is there to be detected
            return
        if number == _REDUNDANCY and register == PC:  # its status: the boot ROM has seeded it
            cpu.registers[r.APSR] = int(cpu.registers[r.APSR]) & 0x0FFF_FFFF | _NEGATIVE
            return
        if word & ~0xF000 == _CLEAR_ENGAGED and register != PC:
            cpu.registers[register] = 0
            return
        if number in _DOUBLES:
            advice += "; use float, or build with pico_set_double_implementation(TARGET compiler)"
    raise Stopped(
        f"the core refuses the instruction `{instruction.text}`: it needs a coprocessor, {advice}", instruction.address
    )
