"""Check the options of an `Emulator`, and work out those that the user has left to the image."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from harness.emulator.memory_map import pico_of
from harness.errors import HarnessError
from harness.firmware.boards import Platform, core_at
from harness.firmware.chips import fitted
from harness.firmware.image import Image
from harness.isa.cores import Core
from harness.target.device import Costs

# Nominal seconds for a cycle.
_TRANSLATED_SECONDS = 4e-10
_WAIT_STATE_SECONDS = 1e-9  # translated, where the flash has wait states
_REFERENCE_SECONDS = 5e-9


def check_types(max_cycles: Any, registers: Any, stubs: Any, stub_cycles: Any) -> None:
    """Raise a HarnessError for a mistake that shows before the image is read."""
    if not (isinstance(max_cycles, numbers.Real) and 1 <= float(max_cycles) <= 2**60):
        raise HarnessError(f"max_cycles is a positive number of cycles up to 2**60, got {max_cycles!r}")
    if not all(given is None or isinstance(given, Mapping) for given in (registers, stubs)):
        raise HarnessError("registers and stubs are dicts, such as {0x40021000: 2} and {'HAL_Delay': None}")
    if stub_cycles is None:
        return
    if not (isinstance(stub_cycles, Mapping) and stub_cycles.keys() <= (stubs or {}).keys()):
        raise HarnessError(f"stub_cycles maps names that are in stubs= to their cycles, got {stub_cycles!r}")


def core_for(image: Image, named: str | Platform | None) -> Core:
    """Return the core that the user has named, or else the image's own. It must be able to run the image."""
    image.architecture.check_emulable()
    if named is not None:
        core = fitted(core_at(named), image)
    else:
        core = image.architecture.core()
        if core.is_minimal and pico_of(image):  # an ELF may name only the architecture, which reads as Cortex-M0
            core = core_at("cortex-m0plus")
    image.architecture.check_core(core)
    return core


def translates(wanted: object) -> bool:
    """Whether to translate hot code, which the environment can forbid for a whole run."""
    return bool(wanted) and os.environ.get("MCU_HARNESS_TRANSLATE") != "0"


def costs_of(core: Core, translate: bool) -> Costs:
    """Return the nominal speed by which checks size their work."""
    if not translate:
        return Costs(_REFERENCE_SECONDS)
    return Costs(_WAIT_STATE_SECONDS if core.flash.wait_states else _TRANSLATED_SECONDS)


def cycle_count(given: Any, name: str, max_cycles: int) -> int:
    """Return the argument called `name` as a whole number of cycles, which must be below `max_cycles`."""
    if isinstance(given, bool) or not (isinstance(given, numbers.Real) and 0 <= float(given) < max_cycles):
        raise HarnessError(f"{name} is a number of cycles from 0 to below max_cycles, {max_cycles:,}; got {given!r}")
    return int(float(given))
