"""The state of a chip at power-on, and what stands in for start-up code that is skipped."""

import re

from harness.emulator import registers as r
from harness.emulator.system.chip import System
from harness.firmware.image import Image

_CPACR = 0xE000_ED88
_LEFT_AS_FOUND = re.compile(r"no_?init|uninit|heap", re.IGNORECASE)  # in the name of a section without contents


def power_on(chip: System, image: Image) -> None:
    """Clear the free stack, which checks dirty themselves when they mean to. All other RAM keeps its noise."""
    cpu = chip.cpu
    top = cpu.memory.layout.stack_top
    floor = cpu.memory.layout.stack_floor(image, top)
    if any(image.address_of(name) is not None for name in ("_sbrk", "sbrk", "malloc")):
        floor = (floor + top) // 2  # the heap grows up into the lower half, and must find noise
    cpu.memory.write(floor, bytes(top - floor))
    _set_stack_and_link(chip)


def go_to_reset_handler(chip: System, image: Image) -> None:
    """Reset the core, and have the main thread start at the reset handler when it next runs."""
    assert image.vectors
    chip.cpu.registers[:] = 0
    _set_stack_and_link(chip)
    chip.cpu.jump(image.vectors.reset_handler)
    chip.around.main = chip.cpu.suspend()


def _set_stack_and_link(chip: System) -> None:
    cpu = chip.cpu
    cpu.registers[cpu.isa.sp] = cpu.memory.layout.stack_top
    cpu.registers[cpu.isa.link] = chip.main_end | cpu.isa.code_bit


def skip_start_up_code(chip: System, image: Image) -> None:
    """Do what compiled code expects of start-up code, but for running constructors."""
    cpu = chip.cpu
    for section in image.sections:
        if section.data or not _LEFT_AS_FOUND.search(section.name):
            cpu.memory.write(section.address, section.data or bytes(section.size))
    for register, symbol in cpu.isa.start_pointers.items():
        cpu.registers[cpu.isa.registers[register]] = image.address_of(symbol) or 0
    if image.traits.has_vector_table:
        chip.peripherals.write_settings(_CPACR, r.FPU_ACCESS.to_bytes(4, "little"))
    chip.around.has_started = True
    chip.place_stack(cpu.memory.layout.stack_top)
