"""Timed predictions a second: the harness beside QEMU, Renode and Unicorn, on the same image and the same inputs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peers

import harness

HERE = Path(__file__).parent
SPRAYER = HERE.parent / "fixtures" / "sprayer" / "firmware"
CASES = [  # source, core, output, predictions
    (SPRAYER / "integer.c", "cortex-m0plus", harness.Output(np.int16, 2), 1_000_000),
    (SPRAYER / "integer.c", "cortex-m4", harness.Output(np.int16, 2), 1_000_000),
    (SPRAYER / "float_table.c", "cortex-m4", harness.Output(np.float32, 2), 500_000),
    (SPRAYER / "float_table.c", "cortex-m0plus", harness.Output(np.float32, 2), 40_000),
    (HERE / "dense.c", "cortex-m4", harness.Output(np.int8, 4), 60_000),
    (HERE / "delay_line.c", "cortex-m4", harness.Output(np.int32, 1), 200_000),
    (HERE / "cnn.c", "cortex-m4", harness.Output(np.uint16, 2), 32),
]
HEADINGS = ("harness /s", "QEMU /s", "x QEMU", "on all cores", "x Renode", "x Python hook", "x no hook")


def checksum(results: Any) -> int:
    return int(results.outputs[0].view(np.uint32)[:, 0].sum(dtype=np.uint32))


def compare(elf: Path, core: str, output: harness.Output, count: int) -> list[str]:
    words = np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 8
    inputs = words.view(np.uint8).reshape(-1, 4)[:, :3].copy()
    model = harness.Emulator(elf).model("predict", harness.Input(np.uint8, 3), output)
    on_all = count / peers.best_of(lambda: checksum(model.run(inputs)))[0]

    def rate(name: str, rows: int, timed: tuple[float, int]) -> float:
        # The others carry state from one prediction to the next, as a stream does.
        if timed[1] != checksum(model.stream(inputs[:rows])):
            sys.exit(f"{elf.name} on {core}: the outputs differ from those of {name}")
        return rows / timed[0]

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    ours = count / peers.best_of(lambda: checksum(model.run(inputs)))[0]
    qemu = rate("QEMU", count, peers.qemu(elf, core, count))
    few = max(count // 100, 1)
    hooked = rate("Unicorn", few, peers.plain_unicorn(elf, few, on_block=True))
    bare = rate("Unicorn", count, peers.plain_unicorn(elf, count, on_block=False))
    os.sched_setaffinity(0, cores)  # Renode needs more than one thread
    renode = rate("Renode", count // 4, peers.renode(elf, core, count // 4)) if shutil.which("renode") else None
    ratios = [ours / qemu, on_all / qemu, renode and ours / renode, ours / hooked, ours / bare]
    return [f"{ours:,.0f}", f"{qemu:,.0f}", *("absent" if ratio is None else f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    if not shutil.which("qemu-system-arm"):
        sys.exit("qemu-system-arm is not installed; on Debian it is in the package of that name")
    subprocess.run(
        [sys.executable, "-m", "fixtures.cifar.build", "plain"], cwd=HERE.parent, check=True, capture_output=True
    )
    print(f"{'firmware':<12} {'core':<14}", *(f"{heading:>13}" for heading in HEADINGS))
    for source, core, output, count in CASES:
        elf = harness.build([source, HERE / "qemu_loop.c"], core, linker_script=HERE / "qemu.ld")
        print(
            f"{source.stem:<12} {core:<14}", *(f"{cell:>13}" for cell in compare(elf, core, output, count)), flush=True
        )


if __name__ == "__main__":
    main()
