"""Bring a new chip to the place that `boot=` asks for: by running its start-up code, or by standing in for that."""

import numpy as np

from harness.calling.plan import make_plan
from harness.emulator import start_up
from harness.emulator.batches import Batches
from harness.emulator.faults import function_at
from harness.emulator.main_thread import MainThread
from harness.emulator.system import places
from harness.emulator.system.chip import System
from harness.emulator.system.peripherals import Permission
from harness.errors import Fault, HarnessError
from harness.firmware.image import Image

_NO_ARGUMENTS = np.zeros((1, 0), np.uint8)


def start(chip: System, main: MainThread, batches: Batches, image: Image, boot: bool | str) -> None:
    """Power the chip on, and run it to the place that `boot` names, or to main if it is True and that can be done."""
    start_up.power_on(chip, image)
    if isinstance(boot, str):
        if not image.vectors:
            lacking = "vector table" if image.traits.has_vector_table else "start-up code"
            raise HarnessError(f"{image.name} has no {lacking}, so it cannot run from reset; leave out boot=")
        _run_from_reset(main, image, list(places.addresses(image, boot)), boot)
        return
    main_address = image.address_of("main")
    reset = image.vectors.reset_handler if image.vectors else None
    # Where the compiler has merged main into the reset handler, there is no place to stop.
    if boot and reset is not None and main_address is not None and not image.debug.inlined("main", reset):
        _run_from_reset(main, image, [main_address], "main")
    elif image.needs_start_up:
        raise HarnessError(
            f"only the start-up code of {image.name} can give its variables their values, as its linker has "
            "packed them; leave out boot=False, or name a function to run to with boot="
        )
    else:
        start_up.skip_start_up_code(chip, image)
        _run_constructors(chip, batches, image)


def _run_from_reset(main: MainThread, image: Image, stops: list[int], place: str) -> None:
    assert image.vectors
    main.reset()
    try:
        main.run(stops, None, f"on the way to {place}")
    except Fault as fault:
        advice = "boot=False loads the data and skips the start-up code"
        is_in_reset_handler = image.function_at(fault.address or 0) == image.function_at(image.vectors.reset_handler)
        if fault.function and not is_in_reset_handler:
            advice = f"stubs={{{fault.function!r}: 0}} skips that function, and {advice}"
        fault.args = (f"{fault}\n  {advice}",)
        raise


def _run_constructors(chip: System, batches: Batches, image: Image) -> None:
    """Give static objects their first values, as loading the data does for plain variables.

    A constructor is skipped only if the user says so, since a model could pass wrongly on an object that is all zeros.
    """
    chip.peripherals.access = Permission.START_UP
    for address in image.constructors():
        constructor = function_at(image, address)
        try:
            batches.call(make_plan(constructor, (), None, image.abi), _NO_ARGUMENTS)
        except Fault as fault:
            advice = "constructors run even where start-up code is skipped"
            if symbol := image.function_at(address):
                advice += f"; stubs={{{image.names.unique(symbol)!r}: None}} skips this one"
            fault.args = (f"{fault}\n  {advice}",)
            raise
    chip.peripherals.access = Permission.CALL
