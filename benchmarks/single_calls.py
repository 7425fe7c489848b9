"""The cost of a single call, and growth in memory over a million of them. Linux only."""

import resource
import time
from pathlib import Path

import numpy as np

import harness

SOURCE = Path(__file__).parents[1] / "fixtures" / "sprayer" / "firmware" / "integer.c"
CALLS = 1_000_000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    inputs = np.random.default_rng(0).integers(0, 256, (CALLS, 3), np.uint8)
    output = harness.Output(np.int16, 2)
    with harness.Emulator(harness.build(SOURCE, "cortex-m0plus")) as mcu:
        for bands in inputs[:20_000]:  # until every path through the firmware has been decoded
            mcu.call("predict", bands, output)
        before, start = resident_bytes(), time.perf_counter()
        for bands in inputs:
            mcu.call("predict", bands, output)
        microseconds = (time.perf_counter() - start) / CALLS * 1e6
        grown = (resident_bytes() - before) / 1e6
        print(f"{microseconds:.1f} us a call; memory grew {grown:.2f} MB in {CALLS:,} calls")


if __name__ == "__main__":
    main()
