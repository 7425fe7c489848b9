"""Time and peak memory of checking the sprayer's integer build on all 2^24 inputs."""

import resource
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import harness

SPRAYER = Path(__file__).parents[1] / "fixtures" / "sprayer"


def main() -> None:
    network = runpy.run_path(str(SPRAYER / "network.py"))
    elf = harness.build(SPRAYER / "firmware" / "integer.c", "cortex-m0plus")
    start = time.perf_counter()
    with harness.Emulator(elf) as mcu:
        model = mcu.model("predict", harness.Input(np.uint8, 3), harness.Output(np.int16, 2, scale=2**-12))
        reference, sprays = network["reference"]("tanh"), network["sprays"]
        print(harness.assert_agrees(model, reference, atol=0.06, decision=sprays, max_changed=300, inputs="all"))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{time.perf_counter() - start:.1f} s, peak memory {peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
