"""How to start each simulator that can stand in for a board. `firmware/target_kinds.py` lists these functions.

Each checks that its simulator is installed and can run the image, and returns a `Launch`.
"""

import ctypes.util
import shutil
from dataclasses import dataclass

from harness.errors import HarnessError
from harness.firmware.boards import Platform, core_at
from harness.firmware.chips import fitted
from harness.firmware.image import Image
from harness.isa import avr
from harness.isa.cores import Core


@dataclass(frozen=True)
class Launch:
    """The command that starts a simulator, and what the firmware's counter counts there."""

    command: list[str]  # "{elf}" stands for the image, and "{fd}" for the listening socket of the serial line
    cycle_source: str | None = None  # None for QEMU, whose text `Port.count_instructions` has
    ticks_per_instruction: float | None = None  # None if the counter counts cycles
    modelled: Core | None = None  # the core whose cycle model gives the counts, if they are ours
    is_module: bool = False  # the command's first word is a Python module, whose `main` takes the other words


def virtual(platform: Platform, image: Image) -> Launch:
    """Launch our own emulator, which runs the agent in a child process."""
    _check_family(platform, image, runs_avr=False)
    if image.address_of("mcu_port_write") is None or not image.vectors:
        raise HarnessError(f"{image.path.name} has no start-up code and port; build it for a board")
    core = core_at(platform) if platform.core else image.architecture.core()
    image.architecture.check_emulable()
    core = fitted(core, image)
    image.architecture.check_core(core)
    board = str(platform.folder.path) if platform.folder else platform.name or core.name
    command = ["harness.board.virtual", "{elf}", "{fd}", board]
    source = f"{core.cycle_source}, on a virtual board"
    if core.is_modelled:
        return Launch(command, source, modelled=core, is_module=True)
    return Launch(command, source, ticks_per_instruction=1, is_module=True)


def qemu(platform: Platform, image: Image) -> Launch:
    """Launch QEMU with the machine that the board's folder names. Its clock follows the number of instructions."""
    _check_family(platform, image, runs_avr=False)
    table = platform.folder and platform.folder.qemu
    if not table:
        raise HarnessError(f"{platform.name} has no QEMU machine; choose a board whose board.toml has a [qemu] table")
    image.architecture.check_core(core_at(platform))
    traits = image.traits
    if not shutil.which(traits.qemu[0]):
        raise HarnessError(f"{traits.qemu[0]} is not installed; on Debian, install the package {traits.qemu_package}")
    command = [*traits.qemu, "-M", table.machine, "-kernel", "{elf}", "-icount", f"shift={table.icount_shift}"]
    command += ["-display", "none", "-monitor", "none", "-nic", "none"]
    for _ in range(table.serial):  # the UARTs before the one that the port uses
        command += ["-serial", "null"]
    command += ["-chardev", "socket,id=link,fd={fd},server=on,wait=on,nodelay=on", "-serial", "chardev:link"]
    return Launch(command, ticks_per_instruction=table.ticks_per_instruction)


def simavr(platform: Platform, image: Image) -> Launch:
    """Launch simavr's library, which counts an AVR's cycles."""
    _check_family(platform, image, runs_avr=True)
    if not ctypes.util.find_library("simavr"):
        raise HarnessError("simavr's library is not installed; on Debian, install simavr")
    command = ["harness.board.simavr", "{elf}", "{fd}", str(platform.core)]
    return Launch(command, f"counted by simavr for {platform.core}", is_module=True)


def _check_family(platform: Platform, image: Image, runs_avr: bool) -> None:
    if (image.traits is avr.TRAITS) != runs_avr:
        raise HarnessError(f"{platform} cannot run {image.path.name}; use simavr for AVR, and only for AVR")
