"""Throughput through a simulated debug probe whose round trip takes a millisecond.

The probe and its board are the stand-in of the tests.
"""

import runpy
import sys
import time
from pathlib import Path

import numpy as np

import harness
from harness import Input, Output

ROOT = Path(__file__).parents[1]
ProbeStandIn = runpy.run_path(str(ROOT / "tests" / "support" / "probe_stand_in.py"))["ProbeStandIn"]
ROWS = 50_000
LATENCY_SECONDS = 0.001


def main() -> None:
    elf = harness.build(ROOT / "fixtures" / "sprayer" / "firmware" / "integer.c", "stm32f4")
    arguments = "predict", Input(np.uint8, 3), Output(np.int16, 2)
    inputs = np.random.default_rng(0).integers(0, 256, (ROWS, 3), np.uint8)
    with ProbeStandIn(elf, latency=LATENCY_SECONDS) as probe, harness.Board(elf, probe.url, board="stm32f4") as board:
        model = board.model(*arguments)
        requests = probe.requests
        start = time.perf_counter()
        cpu_start = time.process_time()
        results = model.run(inputs)
        seconds = time.perf_counter() - start
        requests = probe.requests - requests
        idle_seconds = time.process_time() - cpu_start + requests * LATENCY_SECONDS
    with harness.Emulator(elf) as emulator:
        if not np.array_equal(results.outputs, emulator.model(*arguments).run(inputs).outputs):
            sys.exit("a wrong result came through the probe")
    print(f"sprayer: {ROWS / seconds:,.0f} predictions a second, and {ROWS / requests:.0f} for each round trip")
    print(f"by CPU time and latency alone, which other programs do not disturb: {ROWS / idle_seconds:,.0f} a second")


if __name__ == "__main__":
    main()
