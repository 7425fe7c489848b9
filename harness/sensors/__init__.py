"""Inputs as sensors deliver them: drawn by Hypothesis, or read from recordings.

`strategies` draws the signals and pictures that `shapes` defines, and which the search uses too. `datasets` has the two
ways in to files: `load`, which hands a single file to `recordings`, and `Dataset`, which reads a folder on demand,
with one of the `readers`. `audio` and the three `csv_` modules know those formats.
"""

from typing import TYPE_CHECKING

from harness.sensors.datasets import Dataset, load

if TYPE_CHECKING:
    from harness.sensors.strategies import adc_readings, failures, images, signals, variations

__all__ = ["Dataset", "adc_readings", "failures", "images", "load", "signals", "variations"]


def __getattr__(name: str) -> object:
    """Import a strategy on first use, as Hypothesis takes longer to import than a check on recordings takes to run."""
    if name not in __all__:
        raise AttributeError(f"module 'harness.sensors' has no attribute {name!r}")
    from harness.sensors import strategies

    return getattr(strategies, name)
