"""Timed predictions a second on one core: the harness beside QEMU, on the same image and the same inputs.

Arguments choose the workloads whose names contain them.
"""

import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers

import harness
from harness.firmware.boards import BoardFolder, Platform, platform_named
from harness.isa.memory import Flash

HERE = Path(__file__).parent
SPRAYER = HERE.parent / "fixtures" / "sprayer" / "firmware"


class Workload(NamedTuple):
    """One image to time, with the number of predictions that it is given."""

    name: str
    source: Path
    core: str
    predictions: int
    output_bytes: int = 4
    compiler: str | None = None  # Clang, unless it is given
    flags: tuple[str, ...] = ()

    def build(self) -> Path:
        script = peers.MACHINES[self.core].linker_script
        sources = [self.source, HERE / "qemu_loop.c"]
        return harness.build(sources, self.core, linker_script=script, compiler=self.compiler, flags=self.flags)

    def inputs(self) -> Any:
        """The same as in qemu_loop.c."""
        words = np.arange(self.predictions, dtype=np.uint32) * np.uint32(2654435761) >> 8
        return words.view(np.uint8).reshape(-1, 4)[:, :3].copy()


GCC = "arm-none-eabi-gcc"
WORKLOADS = [
    Workload("sprayer", SPRAYER / "integer.c", "cortex-m0plus", 500_000),
    Workload("sprayer", SPRAYER / "integer.c", "cortex-m4", 500_000),
    Workload("sprayer", SPRAYER / "integer.c", "hazard3", 500_000),
    Workload("sprayer, float", SPRAYER / "float_table.c", "cortex-m4", 400_000, 8),
    Workload("soft float", SPRAYER / "float_table.c", "cortex-m0plus", 40_000, 8),
    Workload("dense int8", HERE / "dense.c", "cortex-m4", 60_000),
    Workload("dense int8, GCC", HERE / "dense.c", "cortex-m4", 40_000, compiler=GCC),
    Workload("dense int8", HERE / "dense.c", "hazard3", 40_000),
    Workload("dense float, GCC", HERE / "dense_float.c", "cortex-m4", 30_000, 16, GCC),
    Workload("time delay", HERE / "delay_line.c", "cortex-m4", 100_000),
    Workload("forest, GCC", HERE / "forest.c", "cortex-m4", 200_000, compiler=GCC),
    Workload("Q31 filters, GCC", HERE / "filters.c", "cortex-m4", 50_000, compiler=GCC),
    Workload("CIFAR", HERE / "cnn.c", "cortex-m4", 32),
    Workload("CIFAR, SIMD", HERE / "cnn.c", "cortex-m4", 48, flags=("-DSIMD",)),
]
# The flash of an STM32G0 at 64 MHz and of an STM32F407 at 168 MHz.
FLASHES = {"cortex-m0plus": Flash(2, 8, True, 2), "cortex-m4": Flash(5, 16, True, 64, 8)}
HEADINGS = ("harness /s", "QEMU /s", "x QEMU", "wait states", "Unicorn alone", "host's C")


def checksum(results: Any) -> int:
    return int(results.outputs[0].view(np.uint32)[:, 0].sum(dtype=np.uint32))


def model_of(elf: Path, core: str | Platform, output_bytes: int, translate: bool = True) -> Any:
    mcu = harness.Emulator(elf, core=core, translate=translate)
    dtype: Any = mcu.image.function("predict").signature.parameters[1][1].element  # type: ignore[index, union-attr]
    return mcu.model("predict", harness.Input(np.uint8, 3), harness.Output(dtype, output_bytes // dtype.itemsize))


def warm_rate(model: Any, inputs: Any) -> float:
    for _ in range(4):
        model.run(inputs)
    return len(inputs) / peers.best_of(lambda: checksum(model.run(inputs)))[0]


def with_flash(core: str) -> Platform:
    folder = BoardFolder(HERE, core, clock_hz=1, flash=FLASHES[core])
    return replace(platform_named(core), folder=folder)


def compare(workload: Workload) -> list[float | None]:
    """The two rates, then each column's rate over QEMU's."""
    name, source, core, count, output_bytes, _, flags = workload
    elf = workload.build()
    inputs = workload.inputs()
    model = model_of(elf, core, output_bytes)
    ours = warm_rate(model, inputs)
    seconds, expected = peers.qemu(elf, core, count)
    if expected != checksum(model.stream(inputs)):  # QEMU carries state from one prediction to the next
        sys.exit(f"{name} on {core}: the outputs differ from QEMU's")
    qemu = count / seconds

    few = inputs[: count // 16]
    waiting = warm_rate(model_of(elf, with_flash(core), output_bytes), inputs) if core in FLASHES else None
    slow = model_of(elf, core, output_bytes, translate=False)
    alone = len(few) / peers.best_of(lambda: checksum(slow.run(few)), 2)[0]
    host = None if flags else count / peers.host(source, flags, count)
    return [ours, qemu, *(rate and rate / qemu for rate in (ours, waiting, alone, host))]


def main() -> None:
    if not (shutil.which("qemu-system-arm") and shutil.which("qemu-system-riscv32") and shutil.which(GCC)):
        sys.exit("this needs Debian's qemu-system-arm, qemu-system-misc and gcc-arm-none-eabi")
    os.environ["MCU_HARNESS_THREADS"] = "1"
    command = [sys.executable, "-m", "fixtures.cifar.build", "plain"]  # it writes the network's weights.h
    subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True)
    print(f"{'firmware':<17} {'core':<14}", *(f"{heading:>13}" for heading in HEADINGS))
    rows = []
    for workload in WORKLOADS:
        if not sys.argv[1:] or any(word in f"{workload.name} {workload.core}" for word in sys.argv[1:]):
            rows.append(compare(workload))
            cells = ["" if x is None else f"{x:,.{0 if n < 2 else 2}f}" for n, x in enumerate(rows[-1])]
            print(f"{workload.name:<17} {workload.core:<14}", *(f"{cell:>13}" for cell in cells), flush=True)
    columns = [[x for x in column if x] for column in list(zip(*rows, strict=True))[2:]]
    print(f"{'geometric mean':<60}", *(f"{statistics.geometric_mean(c):13.2f}" if c else " " * 13 for c in columns))


if __name__ == "__main__":
    main()
