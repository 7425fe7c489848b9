"""The benchmarks are not timed here, but each must still find the modules and the files that it loads."""

import runpy

import pytest
from folders import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda path: path.stem)
def test_benchmark_loads_and_says_what_it_measures(script, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert runpy.run_path(str(script))["__doc__"]
