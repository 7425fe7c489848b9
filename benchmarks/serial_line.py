"""Throughput over a simulated line of 115200 baud with 16 ms of latency, and results over a faulty one.

The board is a virtual one, behind the relay of the tests.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import harness
from harness import Input, Output

ROOT = Path(__file__).parents[1]
Relay = runpy.run_path(str(ROOT / "tests" / "support" / "relay.py"))["Relay"]
BAUD = 115_200


def seconds_for(elf: Path, arguments: list[object], rows: int, **line: float) -> tuple[float, int]:
    """The time of one batch, and the faults that the line made. Its results must equal the emulator's."""
    with Relay(elf, **line) as relay, harness.Board(elf, relay.url) as board, harness.Emulator(elf) as emulator:
        model = board.model("predict", *arguments)
        inputs = np.random.default_rng(0).integers(0, 256, (rows, *model.inputs[0].shape), np.uint8)
        start = time.perf_counter()
        results = model.run(inputs)
        seconds = time.perf_counter() - start
        expected = emulator.model("predict", *arguments).run(inputs)
        if not (np.array_equal(results.outputs, expected.outputs) and np.array_equal(results.counts, expected.counts)):
            sys.exit("a wrong result came over the line")
        return seconds, relay.faults


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "large.c")
        source.write_text(
            "int predict(const unsigned char *x) { int s = 0; for (int i = 0; i < 3072; i++) s += x[i]; return s; }"
        )
        large = harness.build(source, "microbit")
    sprayer = harness.build(ROOT / "fixtures" / "sprayer" / "firmware" / "integer.c", "microbit")
    small: list[object] = [Input(np.uint8, 3), Output(np.int16, 2)]

    seconds, _ = seconds_for(large, [Input(np.uint8, 3072)], 20, baud=BAUD, latency=0.016)
    print(f"3 kB inputs: {20 * 3072 * 10 / BAUD / seconds:.0%} of the line rate is payload")
    seconds, _ = seconds_for(sprayer, small, 5000, baud=BAUD, latency=0.016)
    print(f"sprayer: {5000 / seconds:.0f} predictions a second")
    seconds, _ = seconds_for(sprayer, small, 1000, baud=BAUD, latency=0.016, burst=64)
    print(f"sprayer, 64 bytes at a time: {1000 / seconds:.0f} predictions a second")
    seconds, faults = seconds_for(sprayer, small, 100_000, damage=2e-4)
    print(f"faulty line: 100,000 predictions right through {faults} faults, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
