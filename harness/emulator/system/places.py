"""Find what a test names: a place to stop the firmware at, or an interrupt to raise."""

import numbers
import re

from harness.emulator.system import nvic
from harness.emulator.system.chip import System
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.firmware.symbols import last_word


def addresses(image: Image, place: object) -> list[int]:
    """Return the starts of a function, inlined copies included, or of the statements on `file:line`."""
    if not isinstance(place, str):
        raise HarnessError(f"expected a function's name or 'file.c:line', got {place!r}")
    if line := re.fullmatch(r"(.+):(\d+)", place):
        found = image.lines.starts(line[1], int(line[2]))
        if len(found) > 1:
            raise HarnessError(f"{place} could be in {' or '.join(found)}; give more of the path")
        if not found:
            raise HarnessError(f"{image.name} has no code for {place}; choose a line that starts a statement")
        return sorted(set(*found.values()))
    copies = image.debug.inlined(last_word(place))
    try:
        return [image.function(place).address, *copies]
    except HarnessError:
        if not copies:
            raise
        return copies


def exception_of(chip: System, image: Image, interrupt: object) -> int:
    """Return the exception's number for a handler's name, or for an interrupt's number as CMSIS counts them."""
    if not chip.cpu.isa.traits.has_vector_table:
        raise HarnessError("the emulator delivers no interrupt on RISC-V; call the handler's work as a function")
    handlers = _handlers(chip)
    if isinstance(interrupt, str):
        pointer = image.code_pointer(image.function(interrupt).address)
        found = [number for number, handler in handlers.items() if handler == pointer]
        if len(found) == 1:
            return found[0]
        if found:
            raise HarnessError(
                f"{interrupt} handles {len(found)} interrupts, as a default handler does; "
                "check that the firmware defines it, or give the interrupt's number"
            )
        raise HarnessError(
            f"{interrupt} is not in the vector table that {image.name} uses now; give the interrupt's number"
        )
    if isinstance(interrupt, bool) or not isinstance(interrupt, numbers.Integral):
        raise HarnessError(f"expected the name of an interrupt's handler, or its number, got {interrupt!r}")
    if int(interrupt) + nvic.FIRST_IRQ not in handlers:
        raise HarnessError(f"{image.name} has no handler for interrupt {interrupt}; they count from 0, as IRQn does")
    return int(interrupt) + nvic.FIRST_IRQ


def _handlers(chip: System) -> dict[int, int]:
    """Return the pointer to the handler of each exception that a test may raise, by the exception's number."""
    handlers = {}
    for number in (nvic.NMI, nvic.PENDSV, nvic.SYSTICK, *range(nvic.FIRST_IRQ, nvic.EXCEPTIONS)):
        entry = chip.peripherals.control.vector(number, chip.around.registers)
        if entry is None:
            break
        # The table does not state its length. It ends at the first word that is neither empty nor a pointer to code.
        if number >= nvic.FIRST_IRQ and entry and not (entry & 1 and chip.cpu.memory.holds_code(entry - 1)):
            break
        if entry & 1:
            handlers[number] = entry
    return handlers
