"""Timed predictions a second on one host core: the harness and QEMU, on the same image and the same inputs.

Unicorn with no block hook, and so no cycles, is timed too: it is the most that the harness could reach.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import unicorn
from unicorn import arm_const

import harness
from harness.firmware.image import Image

HERE = Path(__file__).parent
FIRMWARE = HERE.parent / "fixtures" / "sprayer" / "firmware"
MACHINES = {"cortex-m0plus": "microbit", "cortex-m4": "mps2-an386"}
CASES = [  # source, core, output, predictions
    (FIRMWARE / "integer.c", "cortex-m0plus", harness.Output(np.int16, 2), 1_000_000),
    (FIRMWARE / "integer.c", "cortex-m4", harness.Output(np.int16, 2), 1_000_000),
    (FIRMWARE / "float_table.c", "cortex-m4", harness.Output(np.float32, 2), 500_000),
    (FIRMWARE / "float_table.c", "cortex-m0plus", harness.Output(np.float32, 2), 40_000),
    (HERE / "dense.c", "cortex-m4", harness.Output(np.int8, 4), 60_000),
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


def time_harness(elf: Path, output: harness.Output, count: int) -> tuple[float, int]:
    words = np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 8
    inputs = words.view(np.uint8).reshape(-1, 4)[:, :3].copy()
    with harness.Emulator(elf) as mcu:
        model = mcu.model("predict", harness.Input(np.uint8, 3), output)
        return best_of_five(lambda: int(model.run(inputs).outputs[0].view(np.uint32)[:, 0].sum(dtype=np.uint32)))


def time_bare_unicorn(elf: Path, count: int) -> float:
    def fill_tlb(uc: Any, address: int, access: int, entry: Any, _: object) -> bool:
        fetch = access == unicorn.UC_MEM_FETCH
        entry.paddr, entry.perms = (
            address,
            unicorn.UC_PROT_READ | (unicorn.UC_PROT_EXEC if fetch else unicorn.UC_PROT_WRITE),
        )
        if not fetch:
            uc.reg_write(arm_const.UC_ARM_REG_EPSR, 1 << 24)  # or the IT state leaks
        return True

    image = Image(elf)
    assert image.vectors
    stack, reset = image.vectors
    uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, arm_const.UC_CPU_ARM_CORTEX_M4)
    uc.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
    uc.hook_add(unicorn.UC_HOOK_TLB_FILL, fill_tlb)
    uc.hook_add(unicorn.UC_HOOK_INTR, lambda uc, *_: uc.emu_stop())  # the BKPT that prints the checksum
    for address in (0, 0x2000_0000, 0xE000_0000):
        uc.mem_map(address, 1 << 16)
    uc.mem_write(0, image.sections[0].data)
    uc.mem_write(0x2000_0000, count.to_bytes(4, "little"))

    def run() -> int:
        uc.reg_write(arm_const.UC_ARM_REG_SP, stack)
        uc.emu_start(reset | 1, 0xFFFF_0000)
        return 0

    return best_of_five(run)[0]


def main() -> None:
    if not shutil.which("qemu-system-arm"):
        sys.exit("qemu-system-arm is not installed; on Debian it is in the package of that name")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{'firmware':<12} {'core':<14} {'harness /s':>11} {'QEMU /s':>11} {'ratio':>6} {'bare Unicorn /s':>16}")
    for source, core, output, count in CASES:
        elf = harness.build([source, HERE / "qemu_loop.c"], core, linker_script=HERE / "qemu.ld")
        ours, our_checksum = time_harness(elf, output, count)
        theirs, their_checksum = time_qemu(elf, core, count)
        theirs -= time_qemu(elf, core, 1)[0]  # QEMU's start-up
        bare = time_bare_unicorn(elf, count)
        if our_checksum != their_checksum:
            sys.exit(f"{source.name} on {core}: the outputs differ from QEMU's")
        rates = f"{count / ours:>11,.0f} {count / theirs:>11,.0f} {theirs / ours:>6.2f} {count / bare:>16,.0f}"
        print(f"{source.stem:<12} {core:<14} {rates}")


if __name__ == "__main__":
    main()
