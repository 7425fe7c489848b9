"""How many planted faults are found by the search, by stock Hypothesis and by random inputs, in the same time."""

import runpy
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import hypothesis
import numpy as np
from hypothesis.extra.numpy import arrays

import harness

PLANTED = Path(__file__).parents[1] / "tests" / "support" / "planted"
SEEDS = 5


def fails(check: Callable[..., object], **options: Any) -> bool:
    try:
        check(**options)
    except harness.CheckFailed:
        return True
    return False


def random_inputs(check: Callable[..., object], spec: harness.Input, seed: int, seconds: float) -> bool:
    rng, end = np.random.default_rng(seed), time.perf_counter() + seconds
    while time.perf_counter() < end:
        if fails(check, inputs=rng.integers(spec.min_value, spec.max_value, (8192, *spec.shape), spec.dtype, True)):
            return True
    return False


def stock_hypothesis(wrong: Callable[[Any], bool], spec: harness.Input, seed: int, seconds: float) -> bool:
    end = time.perf_counter() + seconds

    def done(row: Any) -> bool:
        return wrong(row) or time.perf_counter() > end

    settings = hypothesis.settings(max_examples=10**9, database=None, phases=[hypothesis.Phase.generate])
    return wrong(hypothesis.find(arrays(spec.dtype, spec.shape), done, settings=settings, random=Random(seed)))


def compare(targets: list[Any], name: str, spec: harness.Input, atol: float, reference: Any) -> list[int]:
    faulty, fixed = (target.model(name, spec) for target in targets)

    def check(**options: Any) -> object:
        return harness.assert_agrees(faulty, reference, atol=atol, **options)

    def wrong(row: Any) -> bool:
        return bool(abs(faulty.run([row]).outputs[0] - reference(row[None]))[0] > atol)

    # The others get as long as the search takes when it finds nothing.
    start = time.perf_counter()
    harness.assert_agrees(fixed, reference, atol=atol)
    seconds = time.perf_counter() - start
    found = [
        sum(fails(check, seed=seed) for seed in range(SEEDS)),
        sum(stock_hypothesis(wrong, spec, seed, seconds) for seed in range(SEEDS)),
        sum(random_inputs(check, spec, seed, seconds) for seed in range(SEEDS)),
    ]
    print(f"{name:<16} {seconds:>7.1f} {found[0]:>7} {found[1]:>11} {found[2]:>7}")
    return found


def main() -> None:
    cases = runpy.run_path(str(PLANTED / "cases.py"))["CASES"]
    builds = [harness.build(PLANTED / "planted.c", "cortex-m4", flags=flags) for flags in ([], ["-DFIXED"])]
    targets = list(map(harness.Emulator, builds))
    print(f"{f'of {SEEDS} seeds':<16} seconds  search  Hypothesis  random")
    means = np.sum([compare(targets, name, *case) for name, case in cases.items()], 0) / SEEDS
    print(f"{f'mean, of {len(cases)}':<24} {means[0]:>7.1f} {means[1]:>11.1f} {means[2]:>7.1f}")


if __name__ == "__main__":
    main()
