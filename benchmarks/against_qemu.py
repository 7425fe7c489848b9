"""Timed predictions a second on one host core: the harness and QEMU, on the same image and the same inputs."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import harness

HERE = Path(__file__).parent
FIRMWARE = HERE.parent / "fixtures" / "sprayer" / "firmware"
MACHINES = {"cortex-m0plus": "microbit", "cortex-m4": "mps2-an386"}
CASES = [  # variant, core, predictions
    ("integer", "cortex-m0plus", 1_000_000),
    ("integer", "cortex-m4", 1_000_000),
    ("float_table", "cortex-m4", 500_000),
    ("float_table", "cortex-m0plus", 40_000),
]


def best_of_five(run: Callable[[], int]) -> tuple[float, int]:
    """The shortest time, and a checksum of the outputs."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        checksum = run()
        seconds.append(time.perf_counter() - start)
    return min(seconds), checksum


def time_qemu(elf: Path, core: str, count: int) -> tuple[float, int]:
    command = ["qemu-system-arm", "-M", MACHINES[core], "-kernel", str(elf), "-icount", "shift=7", "-semihosting"]
    command += ["-display", "none", "-serial", "null", "-monitor", "none", "-nic", "none"]
    command += ["-device", f"loader,addr=0x20000000,data={count},data-len=4"]

    def run() -> int:
        return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stderr.split()[-1], 16)

    return best_of_five(run)


def time_harness(elf: Path, variant: str, count: int) -> tuple[float, int]:
    words = np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 8
    inputs = words.view(np.uint8).reshape(-1, 4)[:, :3].copy()
    output = harness.Output(np.int16 if variant == "integer" else np.float32, 2)
    with harness.Emulator(elf) as mcu:
        model = mcu.model("predict", harness.Input(np.uint8, 3), output)
        return best_of_five(lambda: int(model.run(inputs).outputs[0].view(np.uint32)[:, 0].sum(dtype=np.uint32)))


def main() -> None:
    if not shutil.which("qemu-system-arm"):
        sys.exit("qemu-system-arm is not installed; on Debian it is in the package of that name")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{'variant':<12} {'core':<14} {'harness /s':>11} {'QEMU /s':>11} {'ratio':>6}")
    for variant, core, count in CASES:
        elf = harness.build([FIRMWARE / f"{variant}.c", HERE / "qemu_loop.c"], core, linker_script=HERE / "qemu.ld")
        ours, our_checksum = time_harness(elf, variant, count)
        theirs, their_checksum = time_qemu(elf, core, count)
        theirs -= time_qemu(elf, core, 1)[0]  # QEMU's start-up
        if our_checksum != their_checksum:
            sys.exit(f"{variant} on {core}: the outputs differ from QEMU's")
        print(f"{variant:<12} {core:<14} {count / ours:>11,.0f} {count / theirs:>11,.0f} {theirs / ours:>6.2f}")


if __name__ == "__main__":
    main()
