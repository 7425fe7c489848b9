"""Time other emulators on an image with qemu_loop.c in it. Each gives seconds, and the checksum of the outputs."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import unicorn
from unicorn import arm_const

from harness.firmware.image import Image

MACHINES = {"cortex-m0plus": "microbit", "cortex-m4": "mps2-an386"}
RENODE_PLATFORM = """
flash: Memory.MappedMemory @ sysbus 0 { size: 0x100000 }
ram: Memory.MappedMemory @ sysbus 0x20000000 { size: 0x10000 }
nvic: IRQControllers.NVIC @ sysbus 0xE000E000 { IRQ -> cpu@0 }
cpu: CPU.CortexM @ sysbus { cpuType: "%s"; nvic: nvic }
"""


def best_of(run: Callable[[], int], times: int = 5) -> tuple[float, int]:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        checksum = run()
        seconds.append(time.perf_counter() - start)
    return min(seconds), checksum


def qemu(elf: Path, core: str, count: int) -> tuple[float, int]:
    def run(predictions: int) -> int:
        command = ["qemu-system-arm", "-M", MACHINES[core], "-kernel", str(elf), "-icount", "shift=7", "-semihosting"]
        command += ["-display", "none", "-serial", "null", "-monitor", "none", "-nic", "none"]
        command += ["-device", f"loader,addr=0x20000000,data={predictions},data-len=4"]
        return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stderr.split()[-1], 16)

    seconds, checksum = best_of(lambda: run(count))
    return seconds - best_of(lambda: run(0))[0], checksum


def renode(elf: Path, core: str, count: int) -> tuple[float, int]:
    """Hooks read the host's clock at both ends, which leaves out its start-up."""
    image = Image(elf)
    note = "import time; print 'NOTE %.6f %s' % (time.time(), cpu.GetRegister(0).RawValue)"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.repl").write_text(RENODE_PLATFORM % core.replace("plus", "+"))
        script = [
            "mach create",
            f"machine LoadPlatformDescription @{folder}/chip.repl",
            f"sysbus LoadELF @{elf}",
            f"sysbus WriteDoubleWord 0x20000000 {count}",
            "emulation SetGlobalAdvanceImmediately true",
            f'cpu AddHook {image.function("main").address} "{note}"',
            f'cpu AddHook {image.function("finish").address} "{note}"',
            "start",
        ]
        Path(folder, "run.resc").write_text("\n".join(script))
        command = ["renode", "--disable-gui", "--console", "--plain", f"{folder}/run.resc"]
        # It quits when its input ends, so that stays open.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            notes = []
            for line in process.stdout:
                if "error" in line.lower():
                    process.kill()
                    raise SystemExit(f"Renode failed: {line}{process.stdout.readline()}")
                notes += re.findall(r"NOTE ([\d.]+) (\d+)", line)
                if len(notes) == 2:
                    process.communicate("quit\n", timeout=60)
                    break
    (start, _), (end, checksum) = notes
    return float(end) - float(start), int(checksum)


def plain_unicorn(elf: Path, count: int, on_block: bool) -> tuple[float, int]:
    """With a Python hook that adds up block sizes; or with none, which is the most that the harness could reach."""

    def fill_tlb(uc: Any, address: int, access: int, entry: Any, _: object) -> bool:
        fetch = access == unicorn.UC_MEM_FETCH
        entry.paddr = address
        entry.perms = unicorn.UC_PROT_READ | (unicorn.UC_PROT_EXEC if fetch else unicorn.UC_PROT_WRITE)
        if not fetch:
            uc.reg_write(arm_const.UC_ARM_REG_EPSR, 1 << 24)  # or the IT state leaks
        return True

    def add_up(_: Any, address: int, size: int, total: list[int]) -> None:
        total[0] += size

    image = Image(elf)
    assert image.vectors
    stack, reset = image.vectors
    uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, arm_const.UC_CPU_ARM_CORTEX_M4)
    uc.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
    uc.hook_add(unicorn.UC_HOOK_TLB_FILL, fill_tlb)
    if on_block:
        uc.hook_add(unicorn.UC_HOOK_BLOCK, add_up, [0])
    for address in (0, 0x2000_0000, 0xE000_0000):
        uc.mem_map(address, 1 << 20)
    uc.mem_write(0, image.sections[0].data)

    def run() -> int:
        uc.mem_write(0x2000_0000, count.to_bytes(4, "little") + bytes(0xFFFC))
        uc.reg_write(arm_const.UC_ARM_REG_SP, stack)
        uc.emu_start(reset | 1, image.function("finish").address)
        return int(uc.reg_read(arm_const.UC_ARM_REG_R0))

    return best_of(run, 2)
