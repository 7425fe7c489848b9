"""How often a failure's `why` names the right line of a planted mistake, and how long that takes.

Arguments choose among the builds and the routines, such as `gcc -Os cortex-m4f fir_q15`. With `search`, the failing
inputs are searched for and shrunk, and with `show`, right answers are printed too.
"""

import itertools
import runpy
import sys
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace

import harness

planted = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "planted" / "mistakes.py"))
)


def chosen(options: Collection[str]) -> list[str]:
    return [option for option in options if option in sys.argv] or list(options)


GCCS = {"cortex-m0plus": "arm-none-eabi-gcc", "cortex-m4f": "arm-none-eabi-gcc", "hazard3": "riscv64-unknown-elf-gcc"}


def main() -> None:
    ratings: Counter[tuple[bool, object]] = Counter()
    seconds = []
    for compiler, level, core in itertools.product(
        chosen(["gcc", "clang"]), chosen(["-O0", "-Os", "-O2"]), chosen(GCCS)
    ):
        elf = harness.build(planted.SOURCE, core, flags=[level], compiler=GCCS[core] if compiler == "gcc" else None)
        with harness.Emulator(elf, core=core) as mcu:
            for name in chosen(planted.MISTAKES | planted.BLAMELESS):
                started = time.process_time()
                why = planted.explanation(mcu, name, search="search" in sys.argv)
                seconds.append(time.process_time() - started)
                rating = why and planted.rate(name, why)
                ratings[name in planted.MISTAKES, rating] += 1
                if rating is not planted.Rating.RIGHT or "show" in sys.argv:
                    print(compiler, level, core, name, rating.name if rating else "PASSES", why or "", flush=True)

    for has_line, title in ((True, "With a line to blame"), (False, "With none")):
        counts = ", ".join(f"{ratings[has_line, rating]} {rating.value}" for rating in planted.Rating)
        print(f"{title}: {counts}; {ratings[has_line, None]} did not fail")
    print(f"CPU seconds of a whole check: median {sorted(seconds)[len(seconds) // 2]:.3f}, most {max(seconds):.2f}")


if __name__ == "__main__":
    main()
