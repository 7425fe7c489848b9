"""CPU seconds of each feature through the library, pytest and the command line, on a small and a large network.

The networks are synthetic, and are generated from the seed that is the only argument. Each figure is that of a second
run, so builds and translated code come from the cache. Linux only.
"""

import contextlib
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

SIZES = {"small": (8, 4), "large": (1024, 64)}  # the inputs and outputs of one dense layer
SOURCE = """#include <stdint.h>
static const int8_t weights[{outputs}][{inputs}] = {{{weights}}};
uint32_t predictions;
void predict(const int8_t x[{inputs}], int32_t y[{outputs}]) {{
    for (int n = 0; n < {outputs}; n++) {{
        SUM sum = 0;
        for (int i = 0; i < {inputs}; i++) sum += weights[n][i] * x[i];
        y[n] = sum;
    }}
    predictions++;
}}
"""
TESTS = """import harness, numpy as np, pytest
W = np.load("weights.npy").astype(float)
ROWS = np.random.default_rng(0).integers(-128, 128, (1000, W.shape[1]), np.int8)

def model(kind="int32_t", core="cortex-m4"):
    mcu = harness.Emulator(harness.build("net.c", "cortex-m4", flags=[f"-DSUM={kind}"]), core=core)
    return mcu.model("predict", harness.Input(np.int8, W.shape[1]), harness.Output(np.int32, len(W)))

def test_given_rows():
    harness.assert_agrees(model(), lambda x: x @ W.T, inputs=ROWS)

def test_search():
    harness.assert_agrees(model(), lambda x: x @ W.T, seed=1)

def test_failure_with_its_cause():
    with pytest.raises(harness.CheckFailed, match="why:"):
        harness.assert_agrees(model("int16_t"), lambda x: x @ W.T, seed=1)

def test_budget_on_a_chip():
    harness.assert_budget(model(core="stm32l4r5"), seconds=0.1, seed=1)

def test_headroom():
    harness.find_headroom(model(), seed=1)
"""


def command_seconds(*command: str) -> float:
    """Run a program of this environment twice, and return the CPU time of the second run with its children."""
    for _ in range(2):
        Path("test_predict.py").unlink(missing_ok=True)  # `init` overwrites nothing
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([Path(sys.executable).with_name(command[0]), *command[1:]], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(inputs: int, outputs: int, seed: int) -> dict[str, float]:
    """Write a network and its tests into the working directory, and time each way to use them."""
    weights = np.random.default_rng(seed).integers(-127, 128, (outputs, inputs))
    np.save("weights.npy", weights)
    rows = ", ".join("{" + ", ".join(map(str, row)) + "}" for row in weights)
    Path("net.c").write_text(SOURCE.format(inputs=inputs, outputs=outputs, weights=rows))
    Path("test_net.py").write_text(TESTS)
    names = runpy.run_path("test_net.py")
    seconds = {}
    for name in [name for name in names if name.startswith("test_")]:
        feature = name.removeprefix("test_").replace("_", " ")
        names[name]()
        start = time.process_time()
        names[name]()
        seconds[f"library: {feature}"] = time.process_time() - start
        seconds[f"pytest: {feature}"] = command_seconds("pytest", f"test_net.py::{name}")

    search = partial(command_seconds, "pytest", "test_net.py::test_search")
    seconds["pytest: search, saving a baseline"] = search("--mcu-save-baseline=old.json")
    seconds["pytest: search, gated"] = search("--mcu-baseline=old.json", "--mcu-results=new.json")
    seconds["pytest: search, gated, with a report"] = search("--mcu-baseline=old.json", "--mcu-report=report.html")
    elf = str(names["model"]().target.image.path)
    seconds["command: inspect"] = command_seconds("mcu-harness", "inspect", elf)
    seconds["command: init"] = command_seconds("mcu-harness", "init", elf, "predict")
    seconds["command: compare"] = command_seconds("mcu-harness", "compare", "old.json", "new.json")
    return seconds


def main() -> None:
    os.environ["TQDM_DISABLE"] = "1"
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    columns = []
    for inputs, outputs in SIZES.values():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            columns.append(measure(inputs, outputs, seed))
    print(f"{'':40}", *(f"{size:>7}" for size in SIZES))
    for name in sorted(columns[0]):
        print(f"{name:40}", *(f"{column[name]:7.2f}" for column in columns))


if __name__ == "__main__":
    main()
