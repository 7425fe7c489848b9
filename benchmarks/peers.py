"""Time `predict` in QEMU, and compiled for the host. Times are CPU seconds, which other work disturbs least."""

import ctypes
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Machine(NamedTuple):
    """A QEMU machine, and how to link an image for it."""

    command: list[str]
    linker_script: Path
    ram_origin: int


MACHINES = {
    "cortex-m0plus": Machine(["qemu-system-arm", "-M", "microbit"], HERE / "qemu_arm.ld", 0x2000_0000),
    "cortex-m4": Machine(["qemu-system-arm", "-M", "mps2-an386"], HERE / "qemu_arm.ld", 0x2000_0000),
    "hazard3": Machine(["qemu-system-riscv32", "-M", "virt", "-bios", "none"], HERE / "qemu_riscv.ld", 0x8100_0000),
}


def best_of(run: Callable[[], int], times: int = 5) -> tuple[float, int]:
    """The least CPU time of a run, its child processes included, and what it returns."""

    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    seconds = []
    for _ in range(times):
        start = now()
        checksum = run()
        seconds.append(now() - start)
    return min(seconds), checksum


def qemu_checksum(elf: Path, core: str, count: int) -> int:
    """Run an image that has qemu_loop.c in it, and give the sum of its outputs."""
    machine = MACHINES[core]
    command = [*machine.command, "-kernel", str(elf), "-icount", "shift=7", "-semihosting"]
    command += ["-display", "none", "-serial", "null", "-monitor", "none", "-nic", "none"]
    command += ["-device", f"loader,addr={machine.ram_origin},data={count},data-len=4"]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stderr.split()[-1], 16)


def qemu(elf: Path, core: str, count: int) -> tuple[float, int]:
    """The time without start-up, and the checksum."""
    seconds, checksum = best_of(lambda: qemu_checksum(elf, core, count), 3)
    return seconds - best_of(lambda: qemu_checksum(elf, core, 0), 3)[0], checksum


def host(source: Path, flags: Sequence[str], count: int) -> float:
    """The time of the same C at -O2, which no emulator can be expected to beat."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "predict.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-fno-semantic-interposition", *flags, "-o", str(library)]
        subprocess.run([*command, str(source), str(HERE / "host_loop.c")], check=True)
        loop = ctypes.CDLL(str(library)).run
        return best_of(lambda: int(loop(count)), 3)[0]
