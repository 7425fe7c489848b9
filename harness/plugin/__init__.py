"""The pytest plugin. pytest finds its hooks and fixtures here. Nothing heavy is imported until a test needs it.

Every run has the `options`, the `fixtures` that give a test its targets, and the `hooks` that set up and close the run.
They share what is in `state`. `gate` and `debugging` are plugins of their own, which are loaded only if an option asks
for them. `internals` holds every use of a private name of pytest or Hypothesis.
"""

from harness.plugin.fixtures import (
    board,
    console,
    firmware,
    mcu,
    mcu_connect,
    mcu_count,
    mcu_options,
    mcus,
    pytest_generate_tests,
)
from harness.plugin.hooks import (
    pytest_configure,
    pytest_configure_node,
    pytest_runtest_call,
    pytest_runtest_makereport,
    pytest_sessionfinish,
    pytest_terminal_summary,
    pytest_testnodedown,
)
from harness.plugin.options import pytest_addoption

__all__ = [
    "board",
    "console",
    "firmware",
    "mcu",
    "mcu_connect",
    "mcu_count",
    "mcu_options",
    "mcus",
    "pytest_addoption",
    "pytest_configure",
    "pytest_configure_node",
    "pytest_generate_tests",
    "pytest_runtest_call",
    "pytest_runtest_makereport",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_testnodedown",
]
