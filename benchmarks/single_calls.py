"""The cost of a single call, and growth in memory over a million of them. Linux only."""

import resource
import time
from pathlib import Path

import numpy as np
import unicorn
from unicorn import arm_const as arm

import harness
from harness.calling.values import Array
from harness.firmware.image import Image

SOURCE = Path(__file__).parents[1] / "fixtures" / "sprayer" / "firmware" / "integer.c"
CALLS = 1_000_000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def bare_call_seconds(image: Image, inputs: Array) -> float:
    """The same call in Unicorn alone: registers and input in, run to a breakpoint, output out. It counts nothing."""
    uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, arm.UC_CPU_ARM_CORTEX_M0)
    flash, ram = image.stored[0][0], 0x2000_0000
    back = flash + 0xFF00
    function = image.function("predict").address | 1
    for address in (flash, ram):
        uc.mem_map(address, 0x1_0000)
    for address, data in [*image.stored, (back, b"\0\xbe")]:
        uc.mem_write(address, data)
    uc.hook_add(unicorn.UC_HOOK_INTR, lambda uc, *_: uc.emu_stop())
    uc.ctl_exits_enabled(True)
    registers = {arm.UC_ARM_REG_R0: ram, arm.UC_ARM_REG_R1: ram + 4, arm.UC_ARM_REG_SP: ram + 0x1_0000}
    registers[arm.UC_ARM_REG_LR] = back | 1
    start = time.process_time()
    for bands in inputs:
        uc.mem_write(ram, bands.tobytes())
        for register, value in registers.items():
            uc.reg_write(register, value)
        uc.emu_start(function, 0)
        uc.mem_read(ram + 4, 4)
    return (time.process_time() - start) / len(inputs)


def main() -> None:
    inputs = np.random.default_rng(0).integers(0, 256, (CALLS, 3), np.uint8)
    output = harness.Output(np.int16, 2)
    with harness.Emulator(harness.build(SOURCE, "cortex-m0plus")) as mcu:
        for bands in inputs[:20_000]:  # until every path through the firmware has been decoded
            mcu.call("predict", bands, output)
        before, start = resident_bytes(), time.process_time()
        for bands in inputs:
            mcu.call("predict", bands, output)
        seconds = (time.process_time() - start) / CALLS
        grown = (resident_bytes() - before) / 1e6
        bare = bare_call_seconds(mcu.image, inputs[:100_000])
    print(f"{seconds * 1e6:.1f} us a call, {seconds / bare:.2f} times a bare Unicorn call's {bare * 1e6:.1f} us")
    print(f"Memory grew {grown:.2f} MB in {CALLS:,} calls")


if __name__ == "__main__":
    main()
