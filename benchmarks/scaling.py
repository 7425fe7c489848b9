"""Start-up, and how time grows from a usual size to ten times that. The sources and tests are generated. Linux only."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from peers import best_of

import harness

SUM = "int sum(const signed char *x, int n) { int s = 0; while (n--) s += *x++; return s; }\n"
TEST = """
import harness, numpy as np, pytest

@pytest.mark.parametrize("number", range(%d))
def test_sum(mcu, number):
    model = mcu.model("sum", harness.Input(np.int8, 4), 4)
    harness.assert_agrees(model, lambda x: x.sum(1), inputs=np.arange(100).reshape(25, 4))
"""
SWEEP = """
import harness, numpy as np, sys
model = harness.Emulator(sys.argv[1]).model("sum", harness.Input(np.int8, 4, min_value=0, max_value=%d), 4)
harness.assert_agrees(model, lambda x: x.sum(1), inputs="all")
print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) // 1000)
"""


def seconds(action: Callable[[], object], times: int = 3) -> float:
    return best_of(lambda: id(action()), times)[0]


def python(folder: Path, *arguments: object) -> str:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


def large_image(folder: Path, files: int) -> Path:
    for number in range(files):
        names = [f"{number}_{index}" for index in range(200)]
        lines = [
            f"struct s{n} {{ int a, b[3]; }}; int f{n}(struct s{n} *p, int x) {{ return p->b[x] * x; }}" for n in names
        ]
        (folder / f"{number}.c").write_text("\n".join(lines))
    return harness.build([*(folder / f"{number}.c" for number in range(files)), folder / "sum.c"], "cortex-m4")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sum.c").write_text(SUM)
        elf = harness.build(folder / "sum.c", "cortex-m4")
        mcu, pytest = harness.Emulator(elf), ["-m", "pytest", "-q", f"--mcu-firmware={elf}"]

        def batch(rows: int, size: int) -> float:
            model = mcu.model("sum", harness.Input(np.int8, size), size)
            return seconds(
                lambda: harness.assert_agrees(model, lambda x: x.sum(1), inputs=np.ones((rows, size), np.int8))
            )

        def first_call(files: int) -> float:
            image = large_image(folder, files)
            print(f"  (an ELF of {image.stat().st_size / 1e6:.1f} MB)")
            return seconds(lambda: harness.Emulator(image).call("sum", [1], 1))

        def gate(tests: int) -> float:
            (folder / "test_sum.py").write_text(TEST % tests)
            python(folder, *pytest, f"--mcu-save-baseline={tests}.json")
            return seconds(lambda: python(folder, *pytest, f"--mcu-baseline={tests}.json"), 1)

        def sweep(most: int) -> float:
            start = time.perf_counter()
            print(f"  ({(most + 1) ** 4:,} inputs, peak memory {python(folder, '-c', SWEEP % most, elf).strip()} MB)")
            return time.perf_counter() - start

        cases: dict[str, tuple[Callable[[int], float], int, int]] = {
            "inputs: 100,000": (lambda rows: batch(rows, 4), 100_000, 1_000_000),
            "tensor: 3 kB": (lambda size: batch(1000, size), 3000, 30_000),
            "first call on an ELF": (first_call, 30, 300),
            "gate: 30 tests": (gate, 30, 300),
            "sweep": (sweep, 39, 70),
        }
        for title, (measure, usual, large) in cases.items():
            small, big = measure(usual), measure(large)
            print(
                f"{title:<22} {small:7.3f} s; at ten times {big:7.3f} s, or {big / small:.1f} times as long", flush=True
            )

        (folder / "test_sum.py").write_text(TEST % 1)
        print(f"one test on given inputs, start to verdict: {seconds(lambda: python(folder, *pytest), 5):.2f} s")
        (folder / "test_sum.py").write_text("def test_other(): assert True")
        used = seconds(lambda: python(folder, "-m", "pytest"), 20)
        unused = seconds(lambda: python(folder, "-m", "pytest", "-p", "no:mcu-harness"), 20)
        print(f"added to a pytest run that does not use the plugin: {(used - unused) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
